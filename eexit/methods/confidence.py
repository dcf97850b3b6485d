"""What the error promise knows of rows: each exit's confidence, and what every threshold would answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.methods.base import first_true
from eexit.methods.out_of_scope import STRANGENESS_ROUNDING, ScopeTest
from eexit.records import Record

LEVELS = torch.sinh(torch.arange(300, -121, -1, dtype=torch.float64) / 40).float()
"""Every threshold that is tested, in log-odds, from strict to loose. Stored methods refer to their places."""
MOST_ODDS = 1e4
ROWS_AT_ONCE = 4096
CURVE_POINTS = 100


def log_odds(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """[..., labels] -> [...]: ln(p / (1 - p)) of the best label. Unlike p, it does not saturate into ties."""
    scaled = logits.float() / temperature
    gaps = (scaled - scaled.amax(-1, keepdim=True)).clamp(min=-MOST_ODDS)
    best = torch.arange(logits.shape[-1]) == logits.argmax(-1, keepdim=True)
    others = gaps.masked_fill(best, -2 * MOST_ODDS)
    runner_up = others.amax(-1, keepdim=True)
    return -runner_up[..., 0] - (others - runner_up).exp().sum(-1).log()


class Gate(Record):
    """How each scheduled exit's log-odds are read."""

    cautions: tuple[float, ...]
    """Subtracted before they meet the threshold, so that an early exit needs more confidence."""
    give_up_below: tuple[float, ...]
    """A row with less stops here without an answer."""

    @classmethod
    def plain(cls, n_exits: int) -> Self:
        return cls(cautions=(0.0,) * n_exits, give_up_below=(-math.inf,) * n_exits)


@dataclass(frozen=True)
class Confidences:
    """One sample's rows at every exit. Each tensor is [rows, exits]."""

    odds: Tensor
    wrong: Tensor
    margin: Tensor
    """Of the best logit over the second."""
    temperatures: Tensor
    """[exits]."""
    strangeness: Tensor | None = None
    leaked: Tensor | None = None
    """[rows] bool: these count as answered and wrong."""

    @classmethod
    def of(cls, outputs: ExitOutputs, temperatures: Sequence[float]) -> Self:
        scale = torch.tensor(temperatures or [1.0] * outputs.n_exits)

        def of_chunk(chunk: Chunk) -> Tensor:
            logits = chunk.logits.float()
            wrong, best = logits.argmax(-1) != chunk.labels[:, None], logits.topk(2).values
            return torch.stack([log_odds(logits, scale[:, None]), wrong, best[..., 0] - best[..., 1]], 1)

        odds, wrong, margin = outputs.gather(of_chunk).unbind(1)
        return cls(odds, wrong.bool(), margin, scale, outputs.rows.strangeness, outputs.leaked)

    def __len__(self) -> int:
        return len(self.odds)

    def paths(
        self, schedule: Sequence[int], gate: Gate, test: ScopeTest | None, rounding: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The highest threshold that each row has passed by each position, and the last position of each.

        `rounding` moves every comparison by that much: towards an answer, or if negative away from one.
        """
        exits, reach = list(schedule), torch.arange(len(schedule))
        odds = self.odds[:, exits] + rounding / self.temperatures[exits]
        may_answer = may_give_up = torch.ones_like(odds, dtype=torch.bool)
        if test is not None:
            assert self.strangeness is not None
            limits = torch.tensor([*(test.hold_above[at] for at in exits[:-1]), test.flag_above[exits[-1]]])
            slack = rounding * STRANGENESS_ROUNDING
            may_answer, may_give_up = (
                self.strangeness[:, exits] <= limits + each for each in (slack, -slack)
            )
        end = first_true(may_give_up & (odds < torch.tensor(gate.give_up_below)))
        passed = (odds - torch.tensor(gate.cautions)).masked_fill(
            ~may_answer | (reach > end[:, None]), -math.inf
        )
        return passed.cummax(1).values, end

    def tallies(
        self, schedule: Sequence[int], gate: Gate, test: ScopeTest | None, rounding: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """[levels] twice: how many rows each of `LEVELS` answers, and how many of those are wrong.

        A row that rounding could change counts at its worst: as an error if it could be one, and otherwise
        as answered only if it surely is.
        """
        soonest, end = self.paths(schedule, gate, test, rounding)
        latest = self.paths(schedule, gate, test, -rounding)[0]
        errors = (self.wrong | (self.margin < rounding))[:, list(schedule)]
        errors_before = torch.nn.functional.pad(errors.cumsum(1), (1, 0))
        leaked = torch.zeros(len(self), dtype=torch.bool) if self.leaked is None else self.leaked
        answered, wrong = torch.zeros(2, len(LEVELS), dtype=torch.int64)
        for rows in torch.arange(len(self)).split(ROWS_AT_ONCE):
            first, last = (answering_positions(each[rows], LEVELS) for each in (soonest, latest))
            beyond = torch.minimum(last, end[rows, None]) + 1
            may_err = errors_before[rows].gather(1, beyond) > errors_before[rows].gather(1, first)
            may_err |= leaked[rows, None]
            answered += (may_err | (last < len(schedule))).sum(0)
            wrong += may_err.sum(0)
        return answered, wrong


def answering_positions(passed: Tensor, levels: Tensor) -> Tensor:
    """[rows, levels]: where each row is answered, from `Confidences.paths`. One past the last if nowhere."""
    return torch.searchsorted(passed.contiguous(), levels.expand(len(passed), -1).contiguous(), right=True)


def curve(answered: Tensor, wrong: Tensor, n: int) -> list[dict[str, float]]:
    """The share answered and its error, from the counts at each threshold. A point for each 1% at most."""
    points = {
        count * CURVE_POINTS // n: {"answered_rate": count / n, "answered_error": errors / count}
        for count, errors in zip(answered.tolist(), wrong.tolist(), strict=True)
        if count
    }
    return list(points.values())
