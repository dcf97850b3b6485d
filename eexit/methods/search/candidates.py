"""The predictors that a search compares, and the maps and schedules from which they are built."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, Self

import numpy as np
import torch

from eexit.config import load_plugins
from eexit.methods import METHODS
from eexit.methods.method import Method, size_and_exit
from eexit.methods.pathwise import tight_scores
from eexit.methods.scoring import Scoring
from eexit.methods.search.choices import (
    Schedule,
    base_scoring,
    design_schedule,
    design_scoring,
    fit_temperatures,
    fixed_schedule,
    lenient,
)
from eexit.methods.search.estimates import Estimate, Estimator, ScoreTable, shuffled, standard_error
from eexit.methods.stopping import Gate
from eexit.progress import progress

SIMPLEST_FIRST = (
    "single_exit",
    "pathwise",
    "tight",
    "stop_then_calibrate",
    "confidence",
    "by_exit",
    "learned",
)
DEAR_HEADS = 0.02
"""Where all the heads together cost this share of the model, sparser schedules are tried."""
LOSS_TOLERANCE = 1.25


@dataclass(frozen=True)
class Candidate:
    method: str
    map: str
    scoring: Scoring
    schedule: Schedule
    estimate: Estimate
    budget: int | None = None
    gate_kind: str | None = None
    gate: Gate = field(default_factory=Gate)

    @property
    def complexity(self) -> tuple[int, bool]:
        name = self.gate_kind or self.method
        return (*SIMPLEST_FIRST, name).index(name), self.map != "none"

    def choices(self) -> dict[str, Any]:
        own = {"budget": self.budget, "gate": self.gate_kind}
        return {
            "method": self.method,
            "map": self.map,
            "exits": [index + 1 for index in self.schedule],
            **{name: value for name, value in own.items() if value is not None},
        }

    def describe(self) -> dict[str, Any]:
        return self.choices() | {
            "estimated_set_size": self.estimate.size,
            "estimated_cost": self.estimate.cost,
            "set_size_error": self.estimate.size_error,
            "cost_error": self.estimate.cost_error,
        }


@dataclass(frozen=True)
class SearchSpace(Estimator):
    """The maps and schedules that the settings leave open, and how finely they are searched."""

    leniencies: tuple[int, ...] = (1, 2, 4, 8, 16)
    most_anchors: int = 12

    def coarse(self) -> Self:
        return replace(self, leniencies=(2, 8), most_anchors=4)

    def anchors(self, schedule: Schedule) -> list[int]:
        """The positions at which a schedule may begin or end: all of a few, or some evenly spaced."""
        spaced = np.linspace(0, len(schedule) - 1, min(len(schedule), self.most_anchors))
        return spaced.round().astype(int).tolist()

    @cached_property
    def maps(self) -> dict[str, Scoring]:
        """Those that suit any method."""
        given, base = self.settings.score.map, base_scoring(self.settings)
        if given != "auto":
            return {given: design_scoring(self.settings, self.design)}
        if self.settings.plain:
            return {"none": base}
        temperatures = fit_temperatures(self.design)
        return {"none": base, "temperature": base.model_copy(update={"temperatures": temperatures})}

    @property
    def path_maps(self) -> dict[str, Scoring]:
        """Also those under which a shallow exit rules out fewer labels than a deep one."""
        if len(self.maps) == 1 or self.settings.score.kind != "log_loss":
            return self.maps
        tempered, depths = self.maps["temperature"], self.design.costs.depths
        return self.maps | {f"lenient {slope}": lenient(tempered, depths, slope) for slope in self.leniencies}

    @property
    def fitted_map(self) -> tuple[str, Scoring]:
        return list(self.maps.items())[-1]

    @property
    def free_schedule(self) -> bool:
        """Settings for each exit, or a depth cap, were written with every exit in mind."""
        policy = self.settings.policy
        by_exit = isinstance(policy.slack, list) or isinstance(policy.continuation, list)
        return self.settings.schedule.exits == "auto" and not (
            self.settings.plain or by_exit or policy.max_depth
        )

    @cached_property
    def exits(self) -> Schedule:
        if self.settings.schedule.exits == "designed":
            return design_schedule(self.settings, self.fitted_map[1], self.design)
        return fixed_schedule(self.settings.schedule, self.design.n_exits)

    @cached_property
    def sound_exits(self) -> Schedule:
        """The last exit, and the others whose loss is not far above an earlier exit's."""
        scores = Scoring(temperatures=self.fitted_map[1].temperatures).of_true_labels(self.design, self.exits)
        losses = scores.clamp(max=scores.nan_to_num(posinf=0.0).max()).mean(0)
        sound = (losses <= LOSS_TOLERANCE * losses.cummin(0).values).tolist()
        return (*(index for index, kept in zip(self.exits[:-1], sound, strict=False) if kept), self.exits[-1])

    def thinned(self) -> list[Schedule]:
        """Schedules that end at the last exit: every sound exit, and if heads are dear, fewer."""
        if not self.free_schedule:
            return [self.exits]
        dear = self.costs.heads.sum() > DEAR_HEADS * self.costs.full.mean()
        return unique([self.sound_exits[::-stride][::-1] for stride in ((1, 2, 4) if dear else (1,))])

    def path_schedules(self) -> list[Schedule]:
        """Every exit, and the thinned schedules less some of their first exits."""
        if not self.free_schedule:
            return [self.exits]
        return unique(
            [self.exits, *(each[first:] for each in self.thinned() for first in self.anchors(each))]
        )


def unique(schedules: Sequence[Schedule]) -> list[Schedule]:
    return list(dict.fromkeys(schedules))


def single_exits(space: SearchSpace) -> Iterator[Candidate]:
    exits = space.exits
    positions = torch.arange(len(exits))[None, :, None]
    spent = torch.stack([space.spent([index]) for index in exits], 1)
    for name, scoring in space.maps.items():
        table = ScoreTable.of(space.design, scoring, exits, along_path=False)
        estimates = space.estimate(table, table.true, space.thresholds(table.true), positions, spent)
        for index, estimate in zip(exits, estimates, strict=True):
            yield Candidate("single_exit", name, scoring, (index,), estimate)


PATH_METHODS = ("pathwise", "tight")
BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
BUDGETS_TRIED = 5


def budgets_for(space: SearchSpace) -> list[int]:
    """1, and the largest budgets that are at most twice the set size in view."""
    size = space.settings.max_set_size or space.last_exit_size
    within = [budget for budget in BUDGETS if budget <= 2 * size and budget < space.design.n_labels]
    return sorted({1, *within[1 - BUDGETS_TRIED :]})


def estimate_cuts(
    space: SearchSpace, table: ScoreTable, schedule: Schedule, method: str, budget: int, cuts: Sequence[int]
) -> list[Estimate]:
    """An estimate for the schedule cut after each of these positions."""
    overflow, ends = table.overflow(budget), torch.tensor(cuts)[:, None]
    scores = (tight_scores(table.true, overflow) if method == "tight" else table.true)[:, list(cuts)]
    thresholds, rows = space.thresholds(scores), len(scores)
    first_small = torch.searchsorted(overflow, thresholds.flatten().repeat(rows, 1), right=True)
    positions = reached = first_small.view(rows, *thresholds.shape).minimum(ends)
    if space.settings.on_empty == "all_labels":
        empty = table.ordered[..., 0].gather(1, positions.flatten(1)).view_as(positions) > thresholds
        reached = positions.where(~empty, ends)
    spent = space.spent(schedule).gather(1, reached.flatten(1)).view_as(reached)
    return space.estimate(table, scores, thresholds, positions, spent)


def paths(
    space: SearchSpace, methods: Sequence[str], budgets: Sequence[int], may_cut: bool
) -> Iterator[Candidate]:
    tried = list(product(space.path_maps.items(), space.path_schedules()))
    for (name, scoring), schedule in progress(tried, desc="searching paths", unit="path", delay=1):
        if len(schedule) == 1 and scoring.offsets:
            continue
        table = ScoreTable.of(space.design, scoring, schedule, along_path=True)
        cuts = space.anchors(schedule) if may_cut else [len(schedule) - 1]
        for method, budget in product(methods, budgets):
            estimates = estimate_cuts(space, table, schedule, method, budget, cuts)
            for cut, estimate in zip(cuts, estimates, strict=True):
                yield Candidate(method, name, scoring, schedule[: cut + 1], estimate, budget)


def offered(space: SearchSpace) -> Iterator[Candidate]:
    """Candidates of the registered methods that ask to be tried, with each map and schedule."""
    load_plugins()
    kinds = [kind for kind in METHODS.values() if kind.offered_to_auto]
    for kind, (name, scoring), schedule in product(kinds, space.maps.items(), space.thinned()):
        method = kind(replace(space.settings, method=kind.name), schedule, scoring)
        if estimate := cross_validated(space, method):
            yield Candidate(kind.name, name, scoring, schedule, estimate)


def cross_validated(space: SearchSpace, method: Method) -> Estimate | None:
    """Design and calibrate on each half of the design rows, and measure on the other. None if uncertified."""
    design, half = space.design, shuffled(len(space.design)) % 2 == 0
    sizes, spent = torch.empty(2, len(design), dtype=torch.float64)
    for kept in (half, ~half):
        rule, claim = method.designed(design.select(kept), space.n_calibration).calibrate(design.select(kept))
        if not (claim.certified and rule.gives_sets):
            return None
        found, exits = design.gather(partial(size_and_exit, rule)).unbind(1)
        sizes[~kept] = found[~kept].double()
        spent[~kept] = space.costs.spent(rule.schedule, exits)[~kept] / space.costs.full.mean()
    size_error, cost_error = standard_error(torch.stack([sizes, spent], 1)).tolist()
    return Estimate(float(sizes.mean()), float(spent.mean()), size_error, cost_error, size_error)
