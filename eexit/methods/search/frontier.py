"""Set size against cost for every method, and which candidate best meets a target.

Estimates are noisy, so a cap is met with a margin and a tie goes to the simpler candidate.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from eexit.conformal.outputs import ExitOutputs
from eexit.methods import METHODS
from eexit.methods.method import size_and_cost
from eexit.methods.search.candidates import (
    PATH_METHODS,
    Candidate,
    SearchSpace,
    budgets_for,
    offered,
    paths,
    single_exits,
)
from eexit.methods.search.estimates import SIZE_ALLOWANCE, Estimate, Estimator, rows_to_search, sample
from eexit.methods.search.gates import gated
from eexit.methods.settings import GateKind, MethodSettings

FEW_MISSES = 3
COST_TIE = 0.01
"""Of the full model's cost."""
SIZE_TIE = 0.01
"""Of the smaller size."""
EXCHANGE = 0.1
"""Among tied candidates, the cost that the last exit's mean set is worth."""
LAST_DIGITS = 1e-9
UNITS = {"max_flops": "FLOPs", "max_latency": "time"}


def near_least(
    candidates: Sequence[Candidate], value: Callable[[Estimate], float], tie: float = 0.0, share: float = 0.0
) -> list[Candidate]:
    limit = min(value(each.estimate) for each in candidates) * (1 + share) + tie + LAST_DIGITS
    return [each for each in candidates if value(each.estimate) <= limit]


def best_balance(candidates: Sequence[Candidate], estimator: Estimator) -> Candidate:
    """The least cost + weight * size, among sets within the default target or the budget if any are.

    A tie goes to more exits, which leave more room for a later budget, and then to no map.
    """
    weight = estimator.settings.size_weight
    allowed = max(SIZE_ALLOWANCE * estimator.last_exit_size, estimator.settings.budget)
    within = [each for each in candidates if each.estimate.size <= allowed] or candidates

    def objective(estimate: Estimate) -> float:
        return estimate.cost + weight * estimate.size

    tied = near_least(within, objective, COST_TIE)
    return min(tied, key=lambda each: (-len(each.schedule), each.complexity, objective(each.estimate)))


@dataclass(frozen=True)
class Target:
    """A cap on mean set size at the least cost, or a cap on cost with the smallest sets."""

    option: str
    cap: float
    given: bool
    last_exit_size: float
    margin: float
    """The standard errors by which a candidate should clear the cap: 1, and more if few design rows miss."""

    @classmethod
    def of(cls, estimator: Estimator) -> Self:
        caps, size = estimator.settings.caps, estimator.last_exit_size
        option, cap = next(iter(caps.items()), ("max_set_size", SIZE_ALLOWANCE * size))
        misses = estimator.settings.alpha * len(estimator.design)
        return cls(option, cap, bool(caps), size, 1 + FEW_MISSES / misses)

    @property
    def caps_size(self) -> bool:
        return self.option == "max_set_size"

    def capped(self, estimate: Estimate) -> float:
        return estimate.size if self.caps_size else estimate.cost

    def with_margin(self, estimate: Estimate) -> float:
        size_error = estimate.size_error if self.given else estimate.excess_error
        return self.capped(estimate) + self.margin * (size_error if self.caps_size else estimate.cost_error)

    def is_met(self, estimate: Estimate) -> bool:
        return self.capped(estimate) <= self.cap + LAST_DIGITS

    def admitted(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those that clear the cap; failing that those most likely to meet it, or those nearest to it."""
        if clear := [
            each for each in candidates if self.with_margin(each.estimate) <= self.cap + LAST_DIGITS
        ]:
            return clear
        if met := [each for each in candidates if self.is_met(each.estimate)]:
            return near_least(met, self.with_margin, share=SIZE_TIE)
        return near_least(candidates, self.capped, share=SIZE_TIE if self.caps_size else 0.0)

    def choose(self, candidates: Sequence[Candidate]) -> Candidate:
        admitted, price = self.admitted(candidates), EXCHANGE / self.last_exit_size
        if self.caps_size:
            tied = near_least(admitted, lambda estimate: estimate.cost, tie=COST_TIE)
        else:
            tied = near_least(admitted, lambda estimate: estimate.size, share=SIZE_TIE)
            tied = near_least(tied, lambda estimate: estimate.cost, tie=5 * COST_TIE)
        return min(tied, key=lambda each: (each.complexity, each.estimate.cost + price * each.estimate.size))

    def describe(self, chosen: Estimate) -> dict[str, Any]:
        return {"option": self.option, "value": self.cap, "given": self.given, "met": self.is_met(chosen)}

    def warnings(self, chosen: Estimate) -> tuple[str, ...]:
        if self.is_met(chosen):
            return ()
        unit = UNITS.get(self.option, "cost")
        return (
            f"--{self.option} {self.cap:.4g} is unreachable on the design rows. This run is the nearest "
            f"reachable point: sets of about {chosen.size:.3f} at {chosen.cost:.3f} of the full model's "
            f"{unit}. Its coverage is unaffected.",
        )


NOTE = "Estimates from the design rows. Only coverage is guaranteed, and only for the run's own predictor."
BASELINES = ("bonferroni", "hybrid", "minse")
COARSE_LOGITS = 2**21
LEAST_GAIN = 0.005
"""The share by which a dearer point's sets must be smaller for it to be listed."""


def every_candidate(space: SearchSpace) -> list[Candidate]:
    return [
        *single_exits(space),
        *paths(space, PATH_METHODS, budgets_for(space), may_cut=True),
        *gated(space, get_args(GateKind)),
        *offered(space),
    ]


def undominated(candidates: Sequence[Candidate]) -> list[Candidate]:
    """By rising cost, each candidate whose sets are smaller than those of all cheaper ones."""
    kept: list[Candidate] = []
    for each in sorted(
        candidates, key=lambda each: (each.estimate.cost, each.estimate.size, each.complexity)
    ):
        if not kept or each.estimate.size < (1 - LEAST_GAIN) * kept[-1].estimate.size:
            kept.append(each)
    return kept


def baselines(space: SearchSpace) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """One point for each other method that certifies sets, calibrated and measured on the design rows."""
    design, given = space.design, space.settings
    for name in BASELINES:
        settings = MethodSettings(alpha=given.alpha, on_empty=given.on_empty, method=name)
        rule, claim = METHODS[name](settings, tuple(range(design.n_exits))).designed(None).calibrate(design)
        if claim.certified:
            size, cost = size_and_cost(rule, design, space.costs)
            yield name, [{"method": name, "estimated_set_size": size, "estimated_cost": cost}]


def frontier_of(space: SearchSpace, candidates: Sequence[Candidate]) -> dict[str, Any]:
    names = dict.fromkeys(each.method for each in candidates)
    by_method = {name: [each for each in candidates if each.method == name] for name in names}
    published = replace(space, settings=space.settings.updated(plain=True, score={"map": "none"}))
    by_method["plain pathwise"] = list(paths(published, ["pathwise"], budgets_for(space), may_cut=False))
    target = Target.of(space)
    best = {name: target.choose(each) for name, each in by_method.items()}
    return {
        "note": NOTE,
        "design_rows": len(space.design),
        "cost_unit": space.cost_unit,
        "last_exit_set_size": space.last_exit_size,
        "target": {"option": target.option, "value": target.cap},
        "best": {
            name: each.describe() | {"met": target.is_met(each.estimate)} for name, each in best.items()
        },
        "methods": {
            name: [point.describe() for point in undominated(each)] for name, each in by_method.items()
        }
        | dict(baselines(space)),
    }


def coarse_frontier(
    settings: MethodSettings, design: ExitOutputs, n_calibration: int
) -> dict[str, Any] | None:
    """For a run that did not search every method: fewer rows, maps and schedules than `auto` tries."""
    if len(design) < rows_to_search(settings.alpha):
        return None
    rows = sample(design, settings.alpha, COARSE_LOGITS)
    space = SearchSpace(settings, rows, n_calibration).coarse()
    return frontier_of(space, every_candidate(space))
