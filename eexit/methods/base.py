"""What every method shares: the rule that it is calibrated into, and the claim that the rule supports."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods.out_of_scope import NOT_MEASURED, ScopeTest
from eexit.methods.settings import OnEmpty
from eexit.records import Bound, Claim, Metrics, Record

__all__ = ["Answer", "Claim", "Decisions", "Rule", "State"]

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
    score: Tensor | None = None
    """[rows]: the probability of `label`. It and `answered` are given only when they are asked for."""
    answered: Tensor | None = None
    out_of_scope: Tensor | None = None
    """Given with those two, by a rule that has the test."""


class Rule(Record, ABC):
    """A row-wise state machine on the CPU. Offline routing and every engine drive it.

    A rule also says what it needs and allows, so that no other code has to know its kind.
    """

    name: ClassVar[str]
    calibrated: ClassVar[tuple[str, ...]] = ()
    """The fields that calibration sets. Each holds thresholds, and raising any keeps the guarantee."""
    free_policy: ClassVar[bool] = False
    """Whether the guarantee survives another stopping policy."""
    gives_sets: ClassVar[bool] = True
    """If not, it answers with one label, and its guarantee is not about coverage."""
    follows_model: ClassVar[bool] = False
    """Whether rows' labels are a reference model's answers to it, and not true ones."""
    thresholds_by: ClassVar[Literal["label", "group"] | None] = None
    """What has a threshold of its own. Under "group", every row must come with its group."""
    sections: ClassVar[str] = "eexit.report.coverage:CoverageSections"
    """Names the `PromiseSections` that reports on its promise."""

    schedule: tuple[int, ...]
    """The exits it reads, as increasing indices from 0. Every row stops at the last one."""
    head_temperatures: tuple[float, ...] = ()
    """For each of the model's exits, what its logits are divided by for `probabilities`. By default, 1."""
    scope_test: ScopeTest | None = None
    """With one, callers give `advance` each row's strangeness."""

    @abstractmethod
    def start(self, rows: Rows) -> State:
        """The state before the first exit."""

    @abstractmethod
    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        """Take the logits [rows, labels] of exit `schedule[position]`, and say which rows stop."""

    @abstractmethod
    def answer(self, state: State) -> Answer:
        """What rows that have stopped return."""

    def probabilities(self, state: State, position: int, logits: Tensor) -> Tensor:
        """[rows, labels] float32: what rows that stop at this position report as their scores.

        `state` is the one that `step` gave for these logits.
        """
        if self.head_temperatures:
            logits = logits.float() / self.head_temperatures[self.schedule[position]]
        return logits.softmax(-1, dtype=torch.float32)

    def answered(self, state: State, answer: Answer) -> Tensor:
        """[rows] bool: whether a stopped row's label may be acted on. By default, if it is its whole set."""
        return (answer.sets.sum(-1) == 1) & ~answer.empty

    def verdicts(self, state: State, answer: Answer) -> dict[str, Tensor]:
        """What callers report of stopped rows: `answered` after any out-of-scope test, and its flags."""
        answered = self.answered(state, answer)
        if self.scope_test is None:
            return {"answered": answered}
        return {"answered": answered & ~state["flagged"], "out_of_scope": state["flagged"]}

    def advance(
        self, state: State, position: int, logits: Tensor, strangeness: Tensor | None = None
    ) -> tuple[State, Tensor]:
        """`step`, under any out-of-scope test, and with every row stopping at the last scheduled exit.

        This is what callers drive. `strangeness` [rows] is that of the same exit.
        """
        state, stop = self.step(state, position, logits)
        if self.scope_test is not None:
            if strangeness is None:
                raise EexitError(NOT_MEASURED)
            final = position >= self.last_position
            flagged, stop = self.scope_test.applied(self.schedule[position], strangeness, stop, final)
            state = state | {"flagged": flagged}
        return state, torch.ones_like(stop) if position + 1 == len(self.schedule) else stop

    @property
    def last_position(self) -> int:
        """The deepest position that a row can reach."""
        return len(self.schedule) - 1

    def under(self, policy: Mapping[str, Any]) -> Self:
        """The rule with these changes to its policy. An option left at None changes nothing."""
        changes = {name: value for name, value in policy.items() if value is not None}
        return self.with_policy(**changes) if changes else self

    def with_policy(self, **policy: Any) -> Self:
        """The same calibration under another stopping policy, where the guarantee survives that."""
        if policy.keys() <= {"budget"} and policy.get("budget") in (None, getattr(self, "budget", None)):
            return self
        raise EexitError(
            f"This run's method is calibrated for its own stopping policy, so {' and '.join(policy)} cannot "
            "change. Recalibrate with `eexit certify`, or use --method pathwise, whose policy is free."
        )

    def stricter(self, other: Self) -> Self:
        """A rule with the higher thresholds of two calibrations, which keeps the guarantees of both."""
        if self.without_thresholds() != other.without_thresholds():
            raise EexitError(
                f"Inputs repeat, and the rule {self.name} cannot hold for both traffic and copies, since it "
                "does not list its thresholds in `calibrated`. Say which they are with --data.repeats."
            )
        return self.with_fields({name: higher(self[name], other[name]) for name in self.calibrated})

    def with_fields(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(**{name: self[name] for name in type(self).model_fields} | dict(changes))

    def widened(self, rounding: float) -> Self:
        """The rule with room for logits that serving moves by this much.

        A threshold is one calibration row's own score. If that input is common, and serving rounds its score
        upward, all its copies are missed together. Raising the threshold by more than rounding can move a
        score prevents that, and only ever adds labels to a set.
        """

        def raised(value: Any, exits: Sequence[int]) -> Any:
            if isinstance(value, dict):
                return {name: raised(each, exits) for name, each in value.items()}
            if isinstance(value, tuple):  # One for each scheduled exit.
                return [raised(each, [index]) for each, index in zip(value, exits, strict=True)]
            return (
                max(self.raised(value, index, rounding) for index in exits) if math.isfinite(value) else value
            )

        changes = {name: raised(self[name], self.schedule) for name in self.calibrated}
        return self.with_fields(changes) if rounding else self

    @property
    def leaves_room(self) -> bool:
        """Whether it allows for rounding, by listing its thresholds or by its own `widened`."""
        return bool(self.calibrated) or type(self).widened is not Rule.widened

    def raised(self, threshold: float, exit_index: int, rounding: float) -> float:
        """A threshold with room for rounding at one exit. By default scores move no more than logits do."""
        return threshold + rounding

    @property
    def abstains(self) -> bool:
        """Whether `answered` tells rows apart, so that the answered rows get figures of their own."""
        return self.gives_sets

    @property
    def groups(self) -> list[str] | None:
        """The groups that have a threshold, for a rule that needs each row's group."""
        return None

    @property
    def randomised(self) -> bool:
        """Whether it draws at random. Draws are hashes of the rows' keys, so by default `start` shows it."""
        one, other = (self.start(self.example_rows(16, first)) for first in (0, 16))
        return not all(torch.equal(one[name], other[name]) for name in one)

    @property
    def free_budget(self) -> bool:
        """Whether a budget alone says when rows stop, and may change."""
        return False

    @property
    def stops_by_set_size(self) -> bool:
        """Whether it is a plain path, which a fused kernel can run: see `PathRule`."""
        return False

    def example_rows(self, count: int, first_key: int = 0) -> Rows:
        """Rows that `start` takes, with the rule's groups in turn."""
        names = self.groups
        groups = None if names is None else [names[row % len(names)] for row in range(count)]
        return Rows(torch.arange(count) + first_key, groups)

    def start_of_each_group(self) -> State:
        """The first state of a row of each of `groups`, and then that of any other row."""
        return self.start(self.example_rows(1))

    def bounds_in_force(self, calibrated: "Rule", bounds: Sequence[Bound]) -> tuple[Bound, ...]:
        """Those of the calibrated rule's bounds that hold for this one: none, under another policy."""
        return tuple(bounds) if self == calibrated else ()

    def exit_chances(self, chunk: Chunk) -> Tensor | None:
        """[rows, scheduled exits]: P(D = k | x), for a rule that knows it. Others are taken as served."""
        return None

    def without_thresholds(self) -> dict[str, Any]:
        """All that decides its sets and was settled before calibration, as plain data."""
        return self.model_dump(exclude={*self.calibrated, "head_temperatures", "scope_test"})

    def notes(self, state: State) -> State:
        """What `observe` needs to know about stopped rows, besides their answers."""
        return {}

    def observe(self, chunk: Chunk, decisions: Decisions) -> dict[str, Tensor]:
        """The method's own measurements, one value a row. Metrics are their means, without the NaNs."""
        return {}

    def summarised(self, metrics: Metrics, labels: Tensor, outputs: ExitOutputs) -> Metrics:
        """The standard figures in the terms of the rule's promise. `labels` [rows] are those returned."""
        return metrics

    def diagnostics(self, outputs: Mapping[str, ExitOutputs]) -> dict[str, Any]:
        """The rule's own entries of diagnostics.json, from the main samples of the held-out roles."""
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
