"""The two ways to skip layers: adaptive decoding lets tokens leave early; exact decoding checks drafts."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from eexit.generation.loop import Decoding, Place, Row
from eexit.generation.signals import TokenSignal

DECAYING_SHARE, DECAY_RATE = 0.1, 4.0


def decay(step: int, horizon: int | None) -> float:
    """What multiplies the threshold at this step: 0.9 + 0.1 exp(-4 t / N). With no horizon, 1."""
    return 1 - DECAYING_SHARE * (1 - math.exp(-DECAY_RATE * step / horizon)) if horizon else 1.0


@dataclass(frozen=True)
class TokenExitTest:
    signal: TokenSignal
    exits: tuple[int, ...]
    threshold: float
    horizon: int | None
    """N of the decay. It is the calibrated length, whatever length is asked for."""

    def flops(self, depth: int | None) -> int:
        """Of a token that leaves at this depth or, with None, at none. Attention's scores are left out."""
        decoder = self.signal.model.decoder
        tests = sum(self.signal.test_flops(each) for each in self.exits if depth is None or each <= depth)
        if depth is None:
            return tests + decoder.n_blocks * decoder.block_flops() + decoder.head_flops
        fills = (decoder.n_blocks - depth) * decoder.fill_flops
        return tests + depth * decoder.block_flops() + fills + self.signal.leaving_flops(depth)

    def flops_fraction(self, depth: int | None) -> float:
        """Over those of the plain full model."""
        return self.flops(depth) / replace(self, exits=()).flops(None)


class AdaptiveDecoding(Decoding):
    """Each row decides for itself.

    A skipped block's keys and values are computed when a token next reaches that block, for all that have
    skipped it since. The result is the same, and a run of early exits reads the block's weights once.
    """

    def __init__(self, rule: TokenExitTest, *args: Any, **options: Any) -> None:
        super().__init__(rule.signal.model, *args, **options)
        self.rule = rule
        self.skipped: list[list[tuple[Place, Tensor]]] = [[] for _ in range(self.n_blocks)]
        self.left = list[int | None]()
        """Where each token after a row's first left, in no order."""

    def step(self, rows: list[Row]) -> None:
        (hidden, span), previous = self.enter(rows), None
        for depth in range(1, self.n_blocks + 1):
            self.fill(depth - 1)
            hidden = self.cache.run(hidden, span, depth - 1, depth)
            staying = self.test(rows, depth, hidden[0], previous) if depth in self.rule.exits else None
            previous = hidden[0] if depth in self.model.depths else previous
            if staying == []:
                return
            if staying is not None and len(staying) < len(rows):
                rows, hidden = [rows[number] for number in staying], hidden[:, staying]
                previous = None if previous is None else previous[staying]
                span = self.cache.span([row.place() for row in rows])
        self.left += [None] * len(rows)
        self.emit(rows, self.logits(hidden[0]), self.n_blocks)

    def test(self, rows: list[Row], depth: int, hidden: Tensor, previous: Tensor | None) -> list[int]:
        """Emit the tokens that leave here, and give the numbers of the other rows."""
        reading = self.rule.signal.read(depth, hidden, previous, [row.copier.find() for row in rows])
        leaves = [
            confidence >= self.rule.threshold * decay(len(row.depths), self.rule.horizon)
            for row, confidence in zip(rows, reading.confidence.tolist(), strict=True)
        ]
        if leaving := [number for number, sure in enumerate(leaves) if sure]:
            entries = [(rows[number].place(), hidden[number]) for number in leaving]
            for waiting in self.skipped[depth:]:
                waiting += entries
            self.left += [depth] * len(leaving)
            self.emit([rows[number] for number in leaving], reading.logits(leaving), depth)
        return [number for number, sure in enumerate(leaves) if not sure]

    def fill(self, index: int) -> None:
        if self.skipped[index]:
            places, states = zip(*self.skipped[index], strict=True)
            self.cache.fill(index, torch.stack(states)[None], self.cache.span(places))
            self.skipped[index].clear()


MOST_GREEDY_ROWS, LEAST_SAMPLING_GATE = 3, 0.8


@dataclass(frozen=True)
class DraftRule:
    signal: TokenSignal
    exit: int
    length: int
    gate: float
    """Drafting goes on while the signal is at least this. The signal never sees the token that is drawn."""
    most_rows: int | None = None
    """While more rows than this are unfinished, none drafts."""

    def cautious(self, greedy: bool) -> Self:
        """The rule was timed on one greedy prompt, and drafts pay less elsewhere.

        A batch waits for its slowest row, and sampling refuses more drafts. A sampled row drafts in any
        batch, or its draws would depend on the other rows.
        """
        if greedy:
            return replace(self, most_rows=MOST_GREEDY_ROWS)
        return replace(self, gate=max(self.gate, LEAST_SAMPLING_GATE))


@dataclass
class Round:
    """One row's drafts. `states` is after the drafting blocks, of its last token and then of each draft."""

    row: Row
    tokens: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)


class ExactDecoding(Decoding):
    """Each row drafts and accepts for itself."""

    def __init__(self, rule: DraftRule, *args: Any, **options: Any) -> None:
        super().__init__(rule.signal.model, *args, **options)
        self.rule = rule

    def step(self, rows: list[Row]) -> None:
        if len(rows) > (self.rule.most_rows or len(rows)):
            super().step(rows)
            return
        drafting = rounds = [Round(row) for row in rows]
        while drafting:
            drafting = self.draft(drafting)
        span = self.cache.span(
            [each.row.place(ahead) for each in rounds for ahead in range(len(each.states))]
        )
        hidden = torch.stack([state for each in rounds for state in each.states])[None]
        logits = self.logits(self.cache.run(hidden, span, self.rule.exit, self.n_blocks)[0])
        for each, own in zip(rounds, logits.split([len(each.states) for each in rounds]), strict=True):
            self.check(each, own)

    def draft(self, rounds: list[Round]) -> list[Round]:
        """Run each round's newest token through the drafting blocks. Gives those that drafted another."""
        span = self.cache.span([each.row.place(len(each.tokens)) for each in rounds])
        hidden = self.cache.embed([(each.tokens or each.row.tokens)[-1] for each in rounds], span)
        for each, state in zip(rounds, self.cache.run(hidden, span, 0, self.rule.exit)[0], strict=True):
            each.states.append(state)
        if not (rounds := list(filter(self.has_room, rounds))):
            return []
        states = torch.stack([each.states[-1] for each in rounds])
        copies = [each.row.copier.find(each.tokens) for each in rounds]
        reading = self.rule.signal.read(self.rule.exit, states, None, copies)
        sure = [number for number, value in enumerate(reading.confidence.tolist()) if value >= self.rule.gate]
        rounds = [rounds[number] for number in sure]
        for each, logits in zip(rounds, reading.logits(sure), strict=True):
            each.tokens.append(self.sampling.choose(logits, each.row.draws))
            each.logits.append(logits)
        return rounds

    def has_room(self, each: Round) -> bool:
        ended = each.tokens and each.tokens[-1] in self.decoder.shape.end_tokens
        return not ended and len(each.tokens) < min(self.rule.length, each.row.remaining - 1)

    def check(self, each: Round, logits: Tensor) -> None:
        """Keep the drafts up to the first that is refused. The full model gives the token after them."""
        row = each.row
        row.drafted += len(each.tokens)
        for draft, drafted, full in zip(each.tokens, each.logits, logits, strict=False):
            token = self.sampling.judge(full, draft, drafted, row.draws)
            self.append(row, token, self.n_blocks)
            row.accepted += token == draft
            if token != draft or row.stop:
                return
        self.emit([row], logits[-1:], self.n_blocks)
