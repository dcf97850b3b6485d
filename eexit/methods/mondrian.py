"""Pathwise calibration within fixed groups (Proposition 2 of arXiv 2610.20773)."""

import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.conformal.ranks import order_statistic, rank_for, rows_needed
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Rule, State, fill_empty, prefer_members
from eexit.methods.method import FROZEN, KNOWN_LABELS, count_unseen
from eexit.methods.pathwise import ANY_POLICY, PathRule, Pathwise

logger = logging.getLogger("eexit")

UNSEEN_GROUP = "(a label that the model lacks)"
ASSUMPTIONS = (
    "Within each group, new rows and calibration rows are exchangeable; the floors and a high-probability "
    "guarantee need them independent too. The groups' shares may change.",
    KNOWN_LABELS,
    FROZEN,
    "Coverage is an average over a group's rows, not a promise for one row or one exit.",
)


def some_of(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


class LabelMondrianRule(PathRule):
    """Each candidate label is held to its own threshold."""

    name: ClassVar[str] = "mondrian_label"
    thresholds_by: ClassVar[Literal["label", "group"] | None] = "label"
    plain_path: ClassVar[bool] = True
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: dict[str, float]
    """In the order of the labels."""

    @cached_property
    def by_label(self) -> array:
        """A buffer, not a tensor, so that rules still compare with ==."""
        return array("d", self.thresholds.values())

    def limit(self, state: State) -> Tensor:
        return torch.frombuffer(self.by_label, dtype=torch.float64)

    def answer(self, state: State) -> Answer:
        sets = state["path_score"] <= self.limit(state)
        return fill_empty(sets, prefer_members(sets, state["path_score"]), self.on_empty)

    def groups_of(self, outputs: ExitOutputs) -> list[str]:
        return label_groups(outputs.labels, list(self.thresholds))


class GroupMondrianRule(PathRule):
    """Each row is held to the threshold of its group. A group without one gets every label."""

    name: ClassVar[str] = "mondrian_group"
    thresholds_by: ClassVar[Literal["label", "group"] | None] = "group"
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: dict[str, float]

    @cached_property
    def reported(self) -> set[str]:
        return set()

    def start(self, rows: Rows) -> State:
        if rows.groups is None:
            raise EexitError(
                "This run is calibrated by group, so each row needs its group, and none was given."
            )
        groups = [str(group) for group in rows.groups]
        if new := sorted({group for group in groups if group not in self.thresholds} - self.reported):
            self.reported.update(new)
            logger.warning("No calibration row is in group %s, so its rows get every label.", some_of(new))
        limits = torch.tensor([self.thresholds.get(group, math.inf) for group in groups], dtype=torch.float64)
        return super().start(rows) | {"threshold": limits[:, None]}

    def limit(self, state: State) -> Tensor:
        return state["threshold"]

    @property
    def groups(self) -> list[str]:
        return list(self.thresholds)

    def start_of_each_group(self) -> State:
        state = self.start(self.example_rows(len(self.thresholds) + 1))
        state["threshold"][-1] = math.inf
        return state


def label_groups(labels: Tensor, names: Sequence[str]) -> list[str]:
    return [UNSEEN_GROUP if label == UNSEEN else names[label] for label in labels.tolist()]


class GroupMondrian(Pathwise):
    name = "mondrian_group"
    rule_type: ClassVar[type[PathRule]] = GroupMondrianRule
    options = ("budget", "score", "schedule", "policy", "guarantee")
    noun: ClassVar[str] = "group"

    def groups(self, calibration: ExitOutputs) -> tuple[Sequence[str], Sequence[str]]:
        """The groups that get a threshold, and each row's group."""
        if calibration.rows.groups is None:
            raise EexitError(
                f"--method {self.name} needs a group for each row of {calibration.name}: "
                "give --data.group_column, or ROLE_groups in a logits file."
            )
        members = [str(group) for group in calibration.rows.groups]
        return sorted(set(members)), members

    def calibrate_group(self, scores: Tensor, delta: float | None) -> dict[str, Any]:
        n = len(scores)
        rank = rank_for(n, self.settings.alpha, delta)
        threshold = order_statistic(scores, rank)
        floor = self.floor(n, rank).model_dump() if math.isfinite(threshold) else None
        return {"n_calibration": n, "rank": rank, "threshold": threshold, "coverage_floor": floor}

    def calibrate(self, calibration: ExitOutputs) -> tuple[PathRule, Claim]:
        names, members = self.groups(calibration)
        scores, rows = self.terminal_scores(calibration), defaultdict(list)
        for row, group in enumerate(members):
            rows[group].append(row)
        # A statement with probability 1 - delta is about all groups at once, so they share delta.
        delta = self.rank_delta and self.rank_delta / len(names)
        groups = {name: self.calibrate_group(scores[rows[name]], delta) for name in names}
        thresholds = {name: group["threshold"] for name, group in groups.items()}
        infinite = [name for name in names if math.isinf(thresholds[name])]
        problem = self.problem(len(names), len(infinite), count_unseen(calibration))
        scope = f" within each {self.noun}{ANY_POLICY}, however the shares of the {self.noun}s change"
        return self.rule(self.rule_type, calibration.costs.depths, thresholds=thresholds), self.claim(
            calibration,
            certified=not problem,
            statement=f"Nothing is certified: {problem}." if problem else self.coverage_statement(scope),
            assumptions=() if problem else ASSUMPTIONS,
            warnings=(self.infinite_warning(infinite, delta),) if infinite else (),
            details={"groups": groups},
        )

    def joined_details(self, rule: Rule, main: Claim, second: Claim) -> dict[str, Any]:
        """Each group takes the higher of its two thresholds, and the lower of its two floors."""
        groups = {}
        for name, group in main.details["groups"].items():
            other = second.details["groups"].get(name, {"threshold": math.inf, "coverage_floor": None})
            floors = [each["coverage_floor"] for each in (group, other)]
            groups[name] = group | {
                "threshold": max(group["threshold"], other["threshold"]),
                "coverage_floor": min(floors, key=lambda floor: floor["beta"]) if all(floors) else None,
            }
        return main.details | {"groups": groups}

    def problem(self, groups: int, infinite: int, unseen: int) -> str | None:
        """Why the guarantee fails. "Every label" covers a row only if the model has its label."""
        if infinite == groups:
            return f"every {self.noun} has an infinite threshold"
        if unseen and infinite:
            return "some rows have a label that the model lacks, and some thresholds are infinite"
        return None

    def infinite_warning(self, names: list[str], delta: float | None) -> str:
        return (
            f"The threshold is infinite for {self.noun} {some_of(names)}, so it rules nothing out. A "
            f"finite one needs at least {rows_needed(self.settings.alpha, delta)} calibration rows "
            f"of the {self.noun}, and few enough whose label the model lacks or rules out."
        )


class LabelMondrian(GroupMondrian):
    name = "mondrian_label"
    rule_type = LabelMondrianRule
    noun = "label"

    def groups(self, calibration: ExitOutputs) -> tuple[Sequence[str], Sequence[str]]:
        names = calibration.label_names or [str(label) for label in range(calibration.n_labels)]
        return names, label_groups(calibration.labels, names)

    def problem(self, groups: int, infinite: int, unseen: int) -> str | None:
        if unseen:
            return "some rows have a label that the model lacks, and no set can cover that label"
        return super().problem(groups, infinite, unseen)
