"""Stop, then calibrate: freeze a label-free gate, and apply split conformal to the exit that a row takes."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.scores import at_label
from eexit.methods.base import Answer, Claim, Record, Rule, State, fill_empty, first_true
from eexit.methods.method import Method
from eexit.methods.scoring import ScoredRule
from eexit.methods.settings import CAPS, OnEmpty


def gate_features(probability: Tensor, cutoff: float) -> Tensor:
    """[..., labels] -> [..., 3]: the top probability, the spread, and its logarithm.

    The spread counts each label above the cutoff as 1, and each other as its share of the cutoff.
    """
    spread = probability.clamp(max=cutoff).sum(-1) / cutoff
    return torch.stack([probability.amax(-1), spread, spread.log()], -1)


class Gate(Record):
    """A row stops where its signal reaches that position's level. It never sees a label or a threshold."""

    levels: tuple[float, ...] = ()
    """One for each scheduled exit but the last."""
    weights: tuple[tuple[float, ...], ...] = ()
    """Of `gate_features`, for each level. Without them the signal is the top probability."""
    cutoff: float = 0.5

    @cached_property
    def matrix(self) -> Tensor:
        return torch.tensor(self.weights, dtype=torch.float64)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.model_dump() == other.model_dump()

    def stops(self, position: int, logits: Tensor) -> Tensor:
        if position == len(self.levels):
            return torch.ones(logits.shape[0], dtype=torch.bool)
        probability = logits.softmax(-1, dtype=torch.float64)
        if not self.weights:
            return probability.amax(-1) >= self.levels[position]
        signal = (gate_features(probability, self.cutoff) * self.matrix[position]).sum(-1)
        return signal >= self.levels[position]


class GatedRule(ScoredRule):
    """Return the set of the exit at which the gate stops the row. Its size has no cap."""

    name: ClassVar[str] = "gated"
    calibrated: ClassVar[tuple[str, ...]] = ("threshold",)

    threshold: float
    gate: Gate = Gate()
    on_empty: OnEmpty = "best_label"

    def start(self, rows: Rows) -> State:
        return self.scoring.start(rows) | {"scores": torch.empty(len(rows), 0, dtype=torch.float64)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        exit_index = self.schedule[position]
        stop = self.gate.stops(position, self.scoring.tempered(logits, exit_index))
        return state | {"scores": self.scoring.at_exit(state, logits, exit_index)}, stop

    def answer(self, state: State) -> Answer:
        return fill_empty(state["scores"] <= self.threshold, state["scores"], self.on_empty)


def scores_where_stopped(rule: GatedRule, chunk: Chunk) -> Tensor:
    """[rows]: the true label's score at the exit that the rule itself takes."""
    state, scores, stops = rule.start(chunk.rows), [], []
    for position, exit_index in enumerate(rule.schedule):
        state, stop = rule.step(state, position, chunk.logits[:, exit_index])
        scores.append(at_label(state["scores"], chunk.labels))
        stops.append(stop)
    return torch.stack(scores, 1).gather(1, first_true(torch.stack(stops, 1))[:, None]).squeeze(1)


@dataclass(frozen=True)
class StopThenCalibrate(Method):
    name = "stop_then_calibrate"
    rule_type: ClassVar[type[Rule]] = GatedRule
    options: ClassVar[tuple[str, ...]] = ("score", "schedule", "guarantee", "stop", *CAPS)

    gate: Gate = field(default_factory=Gate)

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        confidence = self.settings.stop.confidence
        levels = () if confidence is None else (confidence,) * (len(self.schedule) - 1)
        return replace(self, gate=Gate(levels=levels))

    def scope(self, depths: tuple[int, ...]) -> str:
        return ", under this run's own stopping rule only"

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        rule = partial(
            GatedRule,
            schedule=self.schedule,
            gate=self.gate,
            on_empty=self.settings.on_empty,
            scoring=self.scoring,
        )
        scores = calibration.gather(partial(scores_where_stopped, rule(threshold=torch.nan)))
        threshold, claim = self.split_conformal(calibration, scores, self.scope(calibration.costs.depths))
        return rule(threshold=threshold), claim


class SingleExit(StopThenCalibrate):
    """Split conformal on one exit: a gate that stops every row there."""

    name = "single_exit"
    options = ("score", "schedule", "guarantee", *CAPS)

    def scope(self, depths: tuple[int, ...]) -> str:
        return f". Every row stops after block {depths[self.schedule[-1]]}"


class Auto(SingleExit):
    """Stands for the search while its options are checked. The winner's own method is what is calibrated."""

    name = "auto"
