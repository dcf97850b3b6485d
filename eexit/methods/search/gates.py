"""Candidates for stop_then_calibrate. A gate is fitted by working back from the last exit, for many prices of
a label at once, and judged on rows that it was not fitted on.

A fitter takes `gate_features` [rows, positions, 3] and the loss of stopping [rows, positions, gates].
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk
from eexit.conformal.scores import at_label
from eexit.methods.base import first_true
from eexit.methods.scoring import Scoring
from eexit.methods.search.candidates import Candidate, SearchSpace
from eexit.methods.search.choices import Schedule
from eexit.methods.search.estimates import ScoreTable, shuffled
from eexit.methods.stopping import Gate, gate_features
from eexit.progress import progress

RIDGE = 1e-3
SWEEPS = 2


@dataclass(frozen=True)
class Gates:
    levels: Tensor
    """[positions, gates]."""
    weights: Tensor | None = None
    """[positions, 3, gates]. Without them the signal is the top probability."""

    def stops(self, features: Tensor) -> Tensor:
        """[rows, positions, gates] bool."""
        if self.weights is None:
            return features[..., :1] >= self.levels
        return torch.einsum("rpf,pfg->rpg", features, self.weights) >= self.levels


def best_levels(confidence: Tensor, gain: Tensor) -> Tensor:
    """[gates]: the confidence from which stopping gains most, given each row's gain [rows, gates]."""
    values, index = confidence.unique(return_inverse=True)
    totals = gain.new_zeros(len(values) + 1, gain.shape[1]).index_add_(0, index, gain).flip(0).cumsum(0)
    between = torch.cat([values.new_zeros(1), (values[1:] + values[:-1]) / 2, values.new_tensor([torch.inf])])
    return between.flip(0)[totals.argmax(0)]


def fit_by_exit(features: Tensor, losses: Tensor) -> Gates:
    """A confidence for each exit. After the first sweep, each is fitted on the rows that get that far."""
    levels = torch.full_like(losses[0], torch.inf)
    for _ in range(SWEEPS):
        stops = Gates(levels).stops(features)
        arrives, later = stops.cumsum(1) == stops, losses[:, -1]
        for position in reversed(range(len(levels) - 1)):
            confidence, now = features[:, position, 0], losses[:, position]
            levels[position] = best_levels(confidence, (later - now) * arrives[:, position])
            later = now.where(confidence[:, None] >= levels[position], later)
    return Gates(levels)


def fit_learned(features: Tensor, losses: Tensor) -> Gates:
    """Regress what stopping gains over running on, and stop where that is positive."""
    levels, later = torch.zeros_like(losses[0]), losses[:, -1]
    weights = losses.new_zeros(len(levels), features.shape[-1], losses.shape[-1])
    for position in reversed(range(len(levels) - 1)):
        inputs, now = features[:, position], losses[:, position]
        centred, gain = inputs - inputs.mean(0), later - now
        gram = centred.T @ centred
        ridge = torch.diag(RIDGE * gram.diagonal() + torch.finfo(torch.float32).eps)
        weights[position] = torch.linalg.solve(gram + ridge, centred.T @ gain)
        levels[position] = inputs.mean(0) @ weights[position] - gain.mean(0)
        later = now.where(inputs @ weights[position] >= levels[position], later)
    return Gates(levels, weights)


FOLDS = 4
GATES = 32
"""How many confidences, or prices of a label, are tried."""
PRICES = (0.03, 20.0)
"""The range of what the last exit's mean set is worth, in full models."""
CUTOFFS = (1e-6, 0.5)
LEAST_SHARE = 0.005
"""An exit that stops fewer of the design rows is left out."""
FITTERS: dict[str, Callable[[Tensor, Tensor], Gates]] = {"by_exit": fit_by_exit, "learned": fit_learned}


@dataclass(frozen=True)
class GateSearch:
    space: SearchSpace
    schedule: Schedule

    @cached_property
    def table(self) -> ScoreTable:
        return ScoreTable.of(self.space.design, self.space.fitted_map[1], self.schedule, along_path=False)

    @cached_property
    def cutoff(self) -> float:
        """About the least probability that gets a label into the last exit's set."""
        tempered = Scoring(temperatures=self.space.fitted_map[1].temperatures)
        threshold = self.space.thresholds(tempered.of_true_labels(self.space.design, self.schedule[-1:]))
        return min(max(math.exp(-threshold.median()), CUTOFFS[0]), CUTOFFS[1])

    def probability(self, chunk: Chunk) -> Tensor:
        """[rows, positions, labels]."""
        scoring = self.space.fitted_map[1]
        logits = torch.stack([scoring.tempered(chunk.logits[:, index], index) for index in self.schedule], 1)
        return logits.softmax(-1, dtype=torch.float64)

    @cached_property
    def features(self) -> Tensor:
        """[rows, positions, 3]."""
        return self.space.design.gather(lambda chunk: gate_features(self.probability(chunk), self.cutoff))

    def set_losses(self, chunk: Chunk) -> Tensor:
        """[rows, positions]: the set's size, plus 1 / cutoff labels for a miss, as the threshold trades them.

        Half of the miss is judged by the true label and half by the last exit, which is far less noisy.
        """
        probability = self.probability(chunk)
        sets = (probability >= probability.amax(-1, keepdim=True).clamp(max=self.cutoff)).double()
        held = at_label(sets, chunk.labels).clamp(max=1) + (sets * probability[:, -1:]).sum(-1)
        return sets.sum(-1) + (1 - held / 2) / self.cutoff

    @cached_property
    def losses(self) -> Tensor:
        """[rows, positions, prices]: cost plus a price times `set_losses`."""
        labels = self.space.design.gather(self.set_losses) / self.space.last_exit_size
        prices = torch.logspace(math.log10(PRICES[0]), math.log10(PRICES[1]), GATES, dtype=torch.float64)
        return self.space.spent(self.schedule)[..., None] + labels[..., None] * prices

    def by_confidence(self) -> Iterator[Candidate]:
        """One confidence for every exit, on the schedule cut after each anchor."""
        for cut in self.space.anchors(self.schedule)[1:]:
            confidences = self.features[:, :cut, 0]
            levels = confidences.amax(1).quantile(torch.linspace(0.02, 0.98, GATES, dtype=torch.float64))
            levels = between_values(levels, confidences).unique()
            gates = Gates(levels.expand(len(self.schedule), -1))
            stops = gates.stops(self.features)
            stops[:, cut] = True
            yield from self.candidates("confidence", gates, stops, stops)

    def fitted(self, kind: str) -> Iterator[Candidate]:
        fit, features, losses = FITTERS[kind], self.features, self.losses
        fold, held_out = shuffled(len(losses)) % FOLDS, torch.empty_like(losses, dtype=torch.bool)
        for out in (fold == number for number in range(FOLDS)):
            held_out[out] = fit(features[~out], losses[~out]).stops(features[out])
        gates = fit(features, losses)
        return self.candidates(kind, gates, gates.stops(features), held_out)

    def candidates(self, kind: str, gates: Gates, stops: Tensor, held_out: Tensor) -> Iterator[Candidate]:
        """Each gate on the exits that it uses by `stops`, judged by `held_out` [rows, positions, gates]."""
        used = [used_positions(column) for column in first_true(stops.transpose(1, 2)).T]
        schedules = [tuple(self.schedule[position] for position in each) for each in used]
        taken = [first_true(held_out[:, each, number])[:, None] for number, each in enumerate(used)]
        positions = torch.stack([torch.tensor(each)[at] for each, at in zip(used, taken, strict=True)], 1)
        spent = [self.space.spent(each).gather(1, at) for each, at in zip(schedules, taken, strict=True)]
        scores = self.table.true.gather(1, positions[..., 0])
        thresholds, (name, scoring) = self.space.thresholds(scores), self.space.fitted_map
        estimates = self.space.estimate(self.table, scores, thresholds, positions, torch.stack(spent, 1))
        for number, (schedule, estimate) in enumerate(zip(schedules, estimates, strict=True)):
            gate = self.gate(gates, number, used[number][:-1])
            yield Candidate("stop_then_calibrate", name, scoring, schedule, estimate, None, kind, gate)

    def gate(self, gates: Gates, number: int, positions: list[int]) -> Gate:
        levels = tuple(gates.levels[positions, number].tolist())
        if gates.weights is None:
            return Gate(levels=levels)
        weights = tuple(map(tuple, gates.weights[positions, :, number].tolist()))
        return Gate(levels=levels, weights=weights, cutoff=self.cutoff)


def between_values(levels: Tensor, values: Tensor) -> Tensor:
    """Levels that the same positive values reach, but that equal none, so that rounding decides no exit."""
    ordered = torch.cat([values.new_zeros(1), values.unique()])
    above = torch.searchsorted(ordered, levels).clamp(1, len(ordered) - 1)
    return (ordered[above - 1] + ordered[above]) / 2


def used_positions(stopped_at: Tensor) -> list[int]:
    return (stopped_at.bincount() >= LEAST_SHARE * len(stopped_at)).nonzero()[:, 0].tolist()


def gated(space: SearchSpace, kinds: Sequence[str]) -> Iterator[Candidate]:
    for schedule in space.thinned():
        search = GateSearch(space, schedule)
        for kind in progress(kinds, desc="searching gates", unit="gate", delay=1):
            yield from search.by_confidence() if kind == "confidence" else search.fitted(kind)
