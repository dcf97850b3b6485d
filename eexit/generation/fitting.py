"""Prompts cut from documents, the full model's generations from them, the signals fitted on those, and
trials of a rule.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from eexit.data.rows import ROLES
from eexit.generation.loop import Copy, Decoding, Row
from eexit.generation.modes import AdaptiveDecoding, TokenExitTest
from eexit.generation.plan import Measurement
from eexit.generation.settings import GenerationSettings
from eexit.generation.signals import (
    COPIED,
    LISTED,
    NEITHER,
    Draft,
    ExitReading,
    Saturation,
    TokenSignal,
    Weights,
    unit,
)
from eexit.models.decoders import ExitDecoder
from eexit.progress import progress

logger = logging.getLogger("eexit")

Prompt = list[int]


def lengths(longest: int, role: str, seed: int) -> Iterator[int]:
    """Independent draws that never look at a document."""
    draws = np.random.default_rng([seed % 2**32, ROLES.index(role)])
    return (int(draws.integers(longest)) + 1 for _ in count())


def openings(documents: Sequence[Tensor], most: int, sizes: Iterator[int]) -> list[Prompt]:
    """One prompt a document, so that the prompts are independent if the documents are."""
    return [document[: next(sizes)].tolist() for document in documents[:most]]


def passages(
    documents: Sequence[Tensor], most: int, sizes: Iterator[int], longest: int, start_token: int | None
) -> list[Prompt]:
    """The openings and, where those are too few, later passages. Nothing is certified from these."""

    def cut() -> Iterator[Prompt]:
        for first in range(0, max(map(len, documents), default=0), longest):
            for document in documents:
                if passage := document[first : first + longest].tolist():
                    opening = [start_token] if first and int(document[0]) == start_token else []
                    yield [*opening, *passage][: next(sizes)]

    return list(islice(cut(), most))


def batches(prompts: Sequence[Prompt], size: int, purpose: str) -> Iterator[Sequence[Prompt]]:
    with progress(total=len(prompts), desc=purpose, unit="prompt") as bar:
        for first in range(0, len(prompts), size):
            yield prompts[first : first + size]
            bar.update(len(prompts[first : first + size]))


TOKENS_AT_ONCE = 256


class Recording(Decoding):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.states: dict[int, list[Tensor]] = {depth: [] for depth in (0, *Draft.depths(self.model))}
        self.copies, self.cells = list[Copy](), list[tuple[int, int, int]]()

    def step(self, rows: list[Row]) -> None:
        (hidden, span), done = self.enter(rows), 0
        for depth, states in self.states.items():
            hidden, done = self.cache.run(hidden, span, done, depth), depth
            states.append(hidden[0])
        self.copies += [row.copier.find() for row in rows]
        self.emit(rows, self.logits(hidden[0]), self.n_blocks)
        self.cells += [(row.index, len(row.depths) - 1, row.tokens[-1]) for row in rows]


class Outcomes(NamedTuple):
    """Both are [prompts, steps]. Where no token can leave, the confidence is minus infinity."""

    confidence: Tensor
    agrees: Tensor


@dataclass(frozen=True)
class Trace:
    """Each generated token but a prompt's first, which never leaves early."""

    states: dict[int, Tensor]
    """By depth: [tokens, width]."""
    copies: list[Copy]
    cells: tuple[Tensor, Tensor]
    """Each token's prompt, and its step."""
    chosen: Tensor
    prompts: Sequence[Prompt]
    generations: list[list[int]]

    @property
    def lengths(self) -> Tensor:
        return torch.tensor(list(map(len, self.generations)))

    def table(self, values: Tensor, missing: float) -> Tensor:
        """[prompts, steps], on the CPU."""
        table = torch.full((len(self.lengths), int(self.lengths.max())), missing, dtype=values.dtype)
        return table.index_put(self.cells, values.cpu())

    def readings(self, signal: TokenSignal, depth: int) -> Iterator[ExitReading]:
        before = [each for each in signal.model.depths if each < depth]
        for first in range(0, max(1, len(self.copies)), TOKENS_AT_ONCE):
            part = slice(first, first + TOKENS_AT_ONCE)
            previous = self.states[before[-1]][part] if before else None
            yield signal.read(depth, self.states[depth][part], previous, self.copies[part])

    def outcomes(self, signal: TokenSignal, depth: int, known: Tensor | None = None) -> Outcomes:
        """`known` is `agrees` from another signal with the same logits."""
        confidence = torch.cat([reading.confidence for reading in self.readings(signal, depth)])
        agrees = self.table(self.agreement(signal, depth), True) if known is None else known
        return Outcomes(self.table(confidence, -torch.inf), agrees)

    def agreement(self, signal: TokenSignal, depth: int) -> Tensor:
        """[tokens]: whether a token that left there would be the full model's."""
        readings = self.readings(signal, depth)
        best = [logits([*range(len(confidence))]).max(1).indices for confidence, logits in readings]
        return torch.cat(best) == self.chosen


def trace(model: ExitDecoder, prompts: Sequence[Prompt], new_tokens: int, size: int, role: str) -> Trace:
    nothing = torch.empty(0, model.decoder.width, device=model.device)
    states = {depth: [nothing] for depth in (0, *Draft.depths(model))}
    copies, cells, generations = list[Copy](), list[tuple[int, int, int]](), list[list[int]]()
    for batch in batches(prompts, size, f"generating from {role} prompts"):
        recording = Recording(model, batch, new_tokens).finish()
        for depth, parts in states.items():
            parts += recording.states[depth]
        copies += recording.copies
        cells += [(len(generations) + row, step, token) for row, step, token in recording.cells]
        generations += [row.new_tokens for row in recording.rows]
    rows, steps, chosen = torch.tensor(cells, dtype=torch.int64).view(-1, 3).unbind(1)
    joined = {depth: torch.cat(parts) for depth, parts in states.items()}
    return Trace(joined, copies, (rows, steps), chosen.to(model.device), prompts, generations)


STATE_PRECISION, EVIDENCE_PRECISION = 1000.0, 0.1
"""Of normal priors on the weights of standardised features. A state has many, and each says little."""
ITERATIONS, HABITUAL_GENERATIONS = 100, 4


def short_list(documents: Sequence[Tensor], trace: Trace, size: int, vocabulary: int) -> Tensor:
    """The tokens that many generations use, then the documents' most frequent.

    A token of only one or two generations gains nothing, or the list would seem to hold every answer.
    """
    counts = torch.cat(list(documents)).cpu().bincount(minlength=vocabulary)
    used = torch.stack([trace.cells[0], trace.chosen.cpu()]).unique(dim=1)[1]
    habitual = used.bincount(minlength=vocabulary) >= HABITUAL_GENERATIONS
    ranked = (counts + habitual * (1 + counts.max())).argsort(descending=True, stable=True)
    return ranked[:size].to(trace.chosen.device)


def fit_drafts(model: ExitDecoder, trace: Trace, listed: Tensor) -> Weights:
    weights = {"short_list": listed}
    draft = Draft(model, weights)
    for depth, states in trace.states.items():
        found = draft.candidates(depth, states, trace.copies)
        right = found.tokens == trace.chosen[:, None]
        outcome = torch.where(right[:, COPIED], COPIED, torch.where(right[:, LISTED], LISTED, NEITHER))
        fitted = logistic(found.features, outcome, NEITHER, model.decoder.width)
        weights[f"draft.{depth}.weight"], weights[f"draft.{depth}.bias"] = fitted
    return weights


def fit_classifier(model: ExitDecoder, trace: Trace) -> Weights:
    """As in CALM: all exits share it, and each outcome is weighted by the other's share."""
    depths, exits = model.depths[:-1], Saturation(model, {})
    features = torch.cat([unit(trace.states[depth]) for depth in depths])
    differs = torch.cat([~trace.agreement(exits, depth) for depth in depths]).long()
    shares = differs.bincount(minlength=2) / max(1, len(differs))
    weight, bias = logistic(features, differs, 1, model.decoder.width, 2 * shares.flip(0))
    return {"classifier.weight": weight, "classifier.bias": bias}


def logistic(
    features: Tensor, outcome: Tensor, n_odds: int, width: int, balance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A map to the log odds of each outcome against the last. The first `width` features are a state."""
    count = max(1, len(features))
    mean = features.sum(0) / count
    scale = ((features - mean).square().sum(0) / count).sqrt().clamp(min=1e-2)
    standard = F.pad((features - mean) / scale, (0, 1), value=1.0)
    precision = features.new_full(standard.shape[1:], EVIDENCE_PRECISION)
    precision[:width] = STATE_PRECISION
    step = (1 + precision * 10 / count).rsqrt()  # Evens out the curvature, for the optimiser's sake.
    free = features.new_zeros(n_odds, standard.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([free], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        odds = F.pad(standard @ (free * step).T, (0, 1))
        prior = (precision * (free * step).square()).sum() / 2
        value = (F.cross_entropy(odds, outcome, balance, reduction="sum") + prior) / count
        value.backward()
        return value.detach()

    optimiser.step(loss)
    fitted = free.detach() * step
    weight = fitted[:, :-1] / scale
    return weight, fitted[:, -1] - weight @ mean


def disagreement(tokens: Sequence[int], full: Sequence[int]) -> float:
    return Levenshtein.normalized_distance(tokens, full)


class PromptTrial:
    """One role's prompts, on which rules are compared with the full model."""

    def __init__(
        self, model: ExitDecoder, prompts: Sequence[Prompt], role: str, settings: GenerationSettings
    ) -> None:
        self.model, self.prompts, self.role = model, prompts, role
        self.new_tokens, self.batch_size = settings.new_tokens, settings.batch_size

    @cached_property
    def full(self) -> list[list[int]]:
        parts = batches(self.prompts, self.batch_size, f"{self.role} prompts at full depth")
        return [
            row.new_tokens
            for part in parts
            for row in Decoding(self.model, part, self.new_tokens).finish().rows
        ]

    def measure(self, rule: TokenExitTest) -> Measurement:
        generated, depths, left = list[list[int]](), list[int](), Counter[int | None]()
        for part in batches(self.prompts, self.batch_size, f"{self.role} prompts at {rule.threshold:g}"):
            decoding = AdaptiveDecoding(rule, part, self.new_tokens).finish()
            generated += [row.new_tokens for row in decoding.rows]
            depths += [depth for row in decoding.rows for depth in row.depths]
            left.update(decoding.left)
        losses = [disagreement(*pair) for pair in zip(generated, self.full, strict=True)]
        saved = sum(count * (1 - rule.flops_fraction(depth)) for depth, count in left.items())
        found = Measurement(
            threshold=rule.threshold,
            prompts=len(losses),
            disagreement=fmean(losses),
            identical_rate=losses.count(0) / len(losses),
            early_exit_rate=(left.total() - left[None]) / len(depths),
            expected_depth=fmean(depths),
            flops_fraction=1 - saved / len(depths),
        )
        logger.info(
            "Adaptive generation at threshold %g: disagreement %.3f on %d %s prompts, at %.2f of the FLOPs.",
            *(rule.threshold, found.disagreement, len(losses), self.role, found.flops_fraction),
        )
        return found
