"""The frozen score of every exit: r_l = T_l(a_l) in section 3.1 of arXiv 2610.20773."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.scores import adaptive_score, at_label, negative_log_probability
from eexit.methods.base import Record, Rule, State
from eexit.methods.settings import ScoreKind

BLOCK_ELEMENTS = 2**16


def log_loss_in_blocks(logits: Tensor) -> Tensor:
    """-ln p, a few rows at a time. Temporaries that stay in the cache make it about twice as quick."""
    scores = torch.empty(logits.shape, dtype=torch.float64)
    rows = max(1, BLOCK_ELEMENTS // logits.shape[1:].numel())
    for part, block in zip(scores.split(rows), logits.split(rows), strict=True):
        part.copy_(negative_log_probability(block))
    return scores


class ScoreMap(Record):
    """An increasing, piecewise linear map through (knots, levels), with slope `slope` beyond the knots."""

    knots: tuple[float, ...]
    levels: tuple[float, ...]
    slope: float

    @cached_property
    def pieces(self) -> Tensor:
        """[3, knots + 1]: the origin, level and slope of each piece, the two outer ones included."""
        knots, levels = torch.tensor([self.knots, self.levels], dtype=torch.float64)
        outer = knots.new_tensor([self.slope])
        slopes = torch.cat([outer, levels.diff() / knots.diff(), outer])
        return torch.stack([torch.cat([knots[:1], knots]), torch.cat([levels[:1], levels]), slopes])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScoreMap) and self.model_dump() == other.model_dump()

    def __call__(self, scores: Tensor) -> Tensor:
        origins, levels, slopes = self.pieces
        piece = torch.searchsorted(origins[1:], scores.contiguous(), right=True)
        return levels[piece] + slopes[piece] * (scores - origins[piece])


class Scoring(Record):
    """The default is -ln p with no map. Temperatures, maps and offsets have one entry for every exit."""

    kind: ScoreKind = "log_loss"
    randomised: bool = False
    penalty: float = 0.0
    free_ranks: int = 0
    seed: int = 0
    temperatures: tuple[float, ...] = ()
    maps: tuple[ScoreMap, ...] = ()
    offsets: tuple[float, ...] = ()
    """Subtracted last. An exit with a larger one rules out fewer labels."""

    def start(self, rows: Rows) -> State:
        """One draw a row, shared by its labels and exits."""
        return {"score_draw": uniform(rows.keys, self.seed, "score")} if self.randomised else {}

    def tempered(self, logits: Tensor, exit_index: int) -> Tensor:
        return logits.double() / self.temperatures[exit_index] if self.temperatures else logits

    def at_exit(self, state: State, logits: Tensor, exit_index: int) -> Tensor:
        """[rows, labels] float64, from one exit's logits and a state that holds `start`'s entries."""
        logits = self.tempered(logits, exit_index)
        if self.kind == "log_loss":
            scores = negative_log_probability(logits)
        else:
            scores = adaptive_score(logits, state.get("score_draw"), self.penalty, self.free_ranks)
        scores = self.maps[exit_index](scores) if self.maps else scores
        return scores - self.offsets[exit_index] if self.offsets else scores

    def of_chunk(self, chunk: Chunk, schedule: Sequence[int]) -> Tensor:
        """[rows, scheduled exits, labels]."""
        if self == Scoring() and len(schedule) == chunk.logits.shape[1]:
            return log_loss_in_blocks(chunk.logits)
        state = self.start(chunk.rows)
        return torch.stack([self.at_exit(state, chunk.logits[:, index], index) for index in schedule], 1)

    def of_true_labels(self, outputs: ExitOutputs, schedule: Sequence[int]) -> Tensor:
        """[rows, scheduled exits]."""
        return outputs.gather(lambda chunk: at_label(self.of_chunk(chunk, schedule), chunk.labels))


LAST_DIGITS = 1e-14


def sensitivity(scoring: Scoring, score: float) -> float:
    """The most that an unmapped score moves with its log-odds. A saturated score hardly moves."""
    if scoring.kind == "log_loss":
        return min(1.0, abs(score))
    beyond = score - 1
    return min(1.0, abs(math.remainder(beyond, scoring.penalty) if beyond > 0 < scoring.penalty else beyond))


def raised_at(scoring: Scoring, threshold: float, exit_index: int, rounding: float) -> float:
    offset = scoring.offsets[exit_index] if scoring.offsets else 0.0
    rounding /= scoring.temperatures[exit_index] if scoring.temperatures else 1.0
    score = torch.tensor(threshold + offset, dtype=torch.float64)
    if not scoring.maps:
        return threshold + rounding * sensitivity(scoring, float(score))
    forward = scoring.maps[exit_index]
    score = ScoreMap(knots=forward.levels, levels=forward.knots, slope=1 / forward.slope)(score)
    return float(forward(score + rounding * sensitivity(scoring, float(score)))) - offset


class ScoredRule(Rule):
    """A rule whose thresholds are conformal scores."""

    scoring: Scoring = Scoring()

    def raised(self, threshold: float, exit_index: int, rounding: float) -> float:
        return LAST_DIGITS + raised_at(self.scoring, threshold, exit_index, rounding)
