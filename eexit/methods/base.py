"""What every method shares: the rule that it is calibrated into, and the claim that the rule supports."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods.settings import OnEmpty

State = dict[str, Tensor]
"""A rule's memory. Every tensor has one entry a row, so callers may select and join rows freely."""


def select(state: State, rows: Tensor | slice) -> State:
    return {name: value[rows] for name, value in state.items()}


@dataclass(frozen=True)
class Answer:
    sets: Tensor
    """[rows, labels] bool: what is returned."""
    label: Tensor
    """[rows]: the best label."""
    empty: Tensor
    """[rows] bool: the set was empty before the fallback filled it."""


@dataclass(frozen=True)
class Decisions(Answer):
    exit: Tensor
    """[rows]: the index of the last exit that ran."""
    notes: State = field(default_factory=dict)
    """What `Rule.notes` said of each row when it stopped."""


class Record(BaseModel):
    """Plain, unchanging data that a run folder stores as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Rule(Record, ABC):
    """A row-wise state machine on the CPU. Offline routing and the live predictor both drive it."""

    name: ClassVar[str]
    calibrated: ClassVar[tuple[str, ...]] = ()
    """The fields that calibration sets. Each holds thresholds, and raising any keeps the guarantee."""

    schedule: tuple[int, ...]
    """The exits it reads, as increasing indices from 0. Every row stops at the last one."""

    @abstractmethod
    def start(self, rows: Rows) -> State:
        """The state before the first exit."""

    @abstractmethod
    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        """Take the logits [rows, labels] of exit `schedule[position]`, and say which rows stop."""

    @abstractmethod
    def answer(self, state: State) -> Answer:
        """What rows that have stopped return."""

    def with_policy(self, **policy: Any) -> Self:
        """The same calibration under another stopping policy, where the guarantee survives that."""
        if policy.keys() <= {"budget"} and policy.get("budget") in (None, getattr(self, "budget", None)):
            return self
        raise EexitError(
            f"This run's method is calibrated for its own stopping policy, so {' and '.join(policy)} cannot "
            "change. Recalibrate with `eexit certify`, or use --method pathwise, whose policy is free."
        )

    def stricter(self, other: Self) -> Self:
        """A rule that keeps the guarantees of two calibrations of one method: it has the higher
        thresholds.
        """
        if self.without_thresholds() != other.without_thresholds():
            raise EexitError(
                f"Inputs repeat, and the rule {self.name} cannot hold for both traffic and copies, since it "
                "does not list its thresholds in `calibrated`. Say which they are with --data.repeats."
            )
        raised = {name: higher(getattr(self, name), getattr(other, name)) for name in self.calibrated}
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | raised)

    def without_thresholds(self) -> dict[str, Any]:
        """All of the rule that was settled before calibration, as plain data."""
        return self.model_dump(exclude=set(self.calibrated))

    def notes(self, state: State) -> State:
        """What `observe` needs to know about stopped rows, besides their answers."""
        return {}

    def observe(self, chunk: Chunk, decisions: Decisions) -> dict[str, Tensor]:
        """The method's own measurements, one value a row. Metrics are their means, without the NaNs."""
        return {}

    def groups_of(self, outputs: ExitOutputs) -> Sequence[str] | None:
        """The group under which each row is measured."""
        return outputs.rows.groups


def higher(first: Any, second: Any) -> Any:
    """The larger of two thresholds, or of each pair.

    A name that one of two tables lacks stands for infinity.
    """
    if isinstance(first, dict):
        return {name: max(value, second[name]) for name, value in first.items() if name in second}
    return tuple(map(max, first, second)) if isinstance(first, tuple) else max(first, second)


def fill_empty(sets: Tensor, scores: Tensor, on_empty: OnEmpty) -> Answer:
    """Answer with sets that hold their least-scored label unless they are empty."""
    label, empty = scores.argmin(-1), ~sets.any(-1)
    filled = sets | empty[:, None] if on_empty == "all_labels" else sets.scatter(1, label[:, None], True)
    return Answer(filled, label, empty)


def prefer_members(sets: Tensor, scores: Tensor) -> Tensor:
    """Scores under which the best label of a non-empty set is one of its members."""
    outside = ~sets & sets.any(-1, keepdim=True)
    return scores.clamp(max=torch.finfo(scores.dtype).max).masked_fill(outside, torch.inf)


def is_eligible(size: Tensor, budget: int, on_empty: OnEmpty) -> Tensor:
    """Whether a set of this size may be returned early. Under all_labels an empty one runs on."""
    return (size <= budget) & (size > 0) if on_empty == "all_labels" else size <= budget


def first_true(flags: Tensor) -> Tensor:
    """The first position along the last axis that is flagged, or the last position if none is."""
    return (flags.cumsum(-1) == 0).sum(-1).clamp(max=flags.shape[-1] - 1)


class CoverageFloor(Record):
    """With probability 1 - delta over the calibration rows, coverage is at least each floor."""

    delta: float
    beta: float
    dkw: float


class Claim(Record):
    """The statistical part of a certificate."""

    method: str
    certified: bool
    statement: str
    assumptions: tuple[str, ...]
    alpha: float
    n_calibration: int
    rank: int | None = None
    threshold: float | None = None
    coverage_floor: CoverageFloor | None = None
    warnings: tuple[str, ...] = ()
    details: dict[str, Any] = {}
    frontier: dict[str, Any] | None = Field(default=None, exclude=True)
    """What a search saw, on its way to diagnostics.json. It is no part of a certificate."""
