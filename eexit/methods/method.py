"""A method is designed, then calibrated once into a rule and a claim."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, Self, get_type_hints

import torch
from pydantic import TypeAdapter
from torch import Tensor

from eexit.conformal.floors import beta_floor, dkw_floor
from eexit.conformal.outputs import Chunk, Costs, ExitOutputs
from eexit.conformal.ranks import check_rows, order_statistic, rank_for, rows_needed
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.methods.base import Claim, Rule
from eexit.methods.out_of_scope import ScopeTest
from eexit.methods.routing import route
from eexit.methods.scoring import Scoring
from eexit.methods.settings import MethodSettings
from eexit.methods.temperatures import head_temperatures
from eexit.records import CoverageFloor

EXCHANGEABLE = "New rows are exchangeable with the calibration rows; the floors need them independent too."
INDEPENDENT = "New rows and calibration rows are drawn independently from one distribution."
FROZEN = "The weights, preprocessing, exits and scores stay as fingerprinted."
ON_AVERAGE = "The guarantee is an average over rows, not a promise for one row, one label or one exit."
UNSEEN_BY_BACKBONE = "The backbone was not trained or fine-tuned on the calibration rows."
SAME_MERGES = (
    "On another processor or number of threads, the first pass may merge other tokens of an input. If a few "
    "inputs make up much of the traffic, calibrate as you serve."
)
NOT_PICKED = (
    "The run was not picked among several by its calibration rows, or by figures that follow from its "
    "threshold. To compare runs, choose one and then recalibrate it on fresh rows."
)
EITHER_READING = (
    "That is under one reading of the repeated inputs. If you know them to be real traffic or copies, say so "
    "with --data.repeats."
)
KNOWN_LABELS = "Every true label is one of the model's labels."
OVERRUN_PRICE = 20.0
"""So that passing a cap by 5% outweighs any saving."""
NOT_STORED = {"stored": False}
"""Metadata for a field of a method that a run folder does not keep."""
INFINITE = "Nothing is certified: the threshold is infinite, so every set holds all the model's labels."


@dataclass(frozen=True)
class Method(ABC):
    """Every choice already made, on the design role or beforehand. Only thresholds remain."""

    name: ClassVar[str]
    rule_type: ClassVar[type[Rule]]
    options: ClassVar[tuple[str, ...]] = ()
    """Which of the options that only some methods read are read by this one."""
    offered_to_auto: ClassVar[bool] = False
    """Whether `auto` tries it beside the methods that it always searches. It must certify coverage."""
    reads_calibration: ClassVar[bool] = True
    tests_scope_by_default: ClassVar[bool] = False
    """Whether it has the out-of-scope test unless --out_of_scope says otherwise."""

    settings: MethodSettings
    schedule: tuple[int, ...]
    scoring: Scoring = field(default_factory=Scoring)
    warnings: tuple[str, ...] = ()
    """What its design found, for the claim."""
    search: dict[str, Any] = field(default_factory=dict)
    """What a search on the design role chose and estimated, for the claim."""
    frontier: dict[str, Any] | None = field(default=None, metadata=NOT_STORED)
    """What a search saw of the other methods, for diagnostics.json."""
    head_temperatures: tuple[float, ...] = field(default=(), kw_only=True)
    """Those of the scores that its rule reports."""
    scope_test: ScopeTest | None = field(default=None, kw_only=True)

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        """Refuse settings that cannot work. `depths` is the blocks run by each exit, where known."""
        check_rows(n_calibration, self.settings.alpha, self.rank_delta)

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        """Make the choices that are this method's own. Of the calibration role it may know only the size."""
        return self

    def price(self, design: ExitOutputs) -> float:
        """What the designed method spends on the design rows, with a charge for worse answers.

        It is in full models' costs, and compares the method's predictors on models with other exits.
        """
        settings, rule = self.settings, self.calibrate(design)[0]
        costs = design.costs.latency if settings.needs_timing and design.costs.latency else design.costs
        size, cost = size_and_cost(rule, design, costs)
        if (target := self.search.get("target")) is None:
            return cost + settings.size_weight * size
        if target["option"] == "max_set_size":
            return cost + overrun(size, target["value"])
        return math.log(size) + overrun(cost, target["value"])

    def scaled(self, design: ExitOutputs | None) -> Self:
        """The method with temperatures for its scores, unless it has them or there is no design role."""
        if design is None or self.head_temperatures:
            return self
        return replace(self, head_temperatures=head_temperatures(design))

    def completed(self, rule: Rule) -> Rule:
        """A calibrated rule with the choices that every method makes alike."""
        temperatures = rule.head_temperatures or self.head_temperatures
        return rule.model_copy(update={"head_temperatures": temperatures, "scope_test": self.scope_test})

    @classmethod
    def tests_scope(cls, settings: MethodSettings) -> bool:
        """Whether these settings ask for the out-of-scope test, so that the model should measure for it."""
        return cls.tests_scope_by_default if settings.out_of_scope is None else settings.out_of_scope

    @property
    def holds_strange_rows(self) -> bool:
        """Whether its guarantee survives when the out-of-scope test keeps rows from leaving early."""
        return self.rule_type.free_policy

    def with_scope_test(self, design: ExitOutputs | None) -> Self:
        """The method with any out-of-scope test that is asked for. A default one needs measured rows."""
        settings = self.settings
        if self.scope_test or design is None or not self.tests_scope(settings):
            return self
        if design.rows.strangeness is None and settings.out_of_scope is None:
            return self
        test = ScopeTest.on_design(design, settings.flag_rate, self.schedule, self.holds_strange_rows)
        return replace(self, scope_test=test)

    def with_flag_bound(
        self, rule: Rule, claim: Claim, calibration: ExitOutputs, rounding: float = 0.0
    ) -> Claim:
        """The claim with what can be said of the rule's out-of-scope test, in place of any earlier bound."""
        if rule.scope_test is None:
            return claim
        exits = rule.schedule[: rule.last_position + 1]
        claim = rule.scope_test.added_to(claim, calibration, exits, self.settings.delta, rounding)
        return claim.model_copy(update={"assumptions": unique(claim.assumptions)})

    @classmethod
    def needs_train(cls, settings: MethodSettings) -> bool:
        """Whether calibration reads the logits of every train row, which the run then keeps."""
        return False

    def calibration_choices(self, n_labels: int) -> int | None:
        """How many predictors, all fixed beforehand, the calibration rows choose among. None if not known."""
        return None

    @classmethod
    def one_threshold(cls) -> bool:
        """Whether calibration picks one threshold from `threshold_grid`, and the rule can draw weights."""
        return False

    def threshold_grid(self, design: ExitOutputs) -> Tensor:
        """Thresholds to declare before calibration, for a bound that pays for each of them."""
        raise EexitError(f"--method {self.name} has no list of thresholds.")

    def with_roles(self, train: ExitOutputs | None, design: ExitOutputs | None) -> Self:
        """The method with these roles' outputs, for one that reads them while it calibrates."""
        return self

    @abstractmethod
    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        """Set the thresholds on one sample of exchangeable rows."""

    def certify(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        """Calibrate on a whole role, so that the claim holds for each of its samples.

        No threshold covers a label that the model lacks. Issuing a certificate only when few such rows were
        drawn would favour the lucky draws, so then the claim is made with high probability.
        """
        method = self.with_high_probability() if count_unseen(calibration) else self
        rule, claim = method.calibrate(calibration.main)
        if claim.certified and (second := calibration.second) is not None:
            rule, claim = method.joined((rule, claim), method.calibrate(second))
        rule = self.completed(rule)
        claim = self.with_flag_bound(rule, claim, calibration)
        if not claim.certified:
            return rule, claim
        assumptions = [*claim.assumptions, UNSEEN_BY_BACKBONE, NOT_PICKED]
        if claim.rank and claim.n_calibration < rows_needed(self.settings.alpha, self.settings.delta):
            assumptions.append(KNOWN_LABELS)  # So few rows can easily hold none of the unknown labels.
        return rule, claim.model_copy(update={"assumptions": unique(tuple(assumptions))})

    def certify_served(self, calibration: ExitOutputs, rounding: float) -> tuple[Rule, Claim]:
        """`certify`, for an engine whose logits may move by `rounding` between calibration and serving."""
        rule, claim = self.certify(calibration)
        return rule.widened(rounding), self.with_flag_bound(rule, claim, calibration, rounding)

    def with_high_probability(self) -> Self:
        """The method with a claim that holds for all but a share delta of the calibration draws."""
        return replace(self, settings=replace(self.settings, guarantee="high_probability"))

    def joined(self, main: tuple[Rule, Claim], second: tuple[Rule, Claim]) -> tuple[Rule, Claim]:
        """One rule and claim from the calibrations on a role's two samples."""
        rule, claims = main[0].stricter(second[0]), (main[1], second[1])
        samples = [each.model_dump(include={"n_calibration", "rank", "threshold"}) for each in claims]
        thresholds = [claim.threshold for own, claim in (main, second) if own == rule]
        floors = [claim.coverage_floor for claim in claims if claim.coverage_floor]
        changes = {
            "threshold": thresholds[0]
            if thresholds
            else main[1].threshold and getattr(rule, "threshold", None),
            "coverage_floor": min(floors, key=lambda floor: floor.beta) if len(floors) == 2 else None,
            "warnings": main[1].warnings
            if rule == main[0]
            else unique(main[1].warnings + second[1].warnings),
            "details": self.joined_details(rule, *claims) | {"samples": samples},
        }
        if not second[1].certified:
            statement = f"{second[1].statement} {EITHER_READING}"
            changes |= {"certified": False, "statement": statement, "assumptions": ()}
        return rule, main[1].model_copy(update=changes)

    def joined_details(self, rule: Rule, main: Claim, second: Claim) -> dict[str, Any]:
        """The main claim's details, with the joined rule's thresholds."""
        return main.details | {name: getattr(rule, name) for name in rule.calibrated if name in main.details}

    def stored(self) -> dict[str, Any]:
        """Every choice, as plain data from which `restored` makes the method again."""
        return {
            name: json.loads(adapter.dump_json(getattr(self, name)))
            for name, adapter in stored_fields(type(self)).items()
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        adapters = stored_fields(cls)
        return cls(**{name: adapters[name].validate_python(value) for name, value in stored.items()})

    @property
    def rank_delta(self) -> float | None:
        """The share of calibration draws that may cover too little; None for a marginal guarantee."""
        return self.settings.delta if self.settings.guarantee == "high_probability" else None

    def floor(self, n: int, rank: int) -> CoverageFloor:
        """Only for one calibrated score whose set is within every answer."""
        alpha, delta = self.settings.alpha, self.settings.delta
        return CoverageFloor(delta=delta, beta=beta_floor(n, rank, delta), dkw=dkw_floor(n, alpha, delta))

    def coverage_statement(self, scope: str = "") -> str:
        level, delta = f"{1 - self.settings.alpha:.12g}", self.rank_delta
        statement = f"returned set holds the true label with probability at least {level}{scope}."
        if delta is None:
            return f"The {statement} That is on average over calibration draws."
        return f"{with_probability(delta)}, the {statement}"

    def claim(self, calibration: ExitOutputs, warnings: tuple[str, ...] = (), **parts: Any) -> Claim:
        """A claim with the fields that every method fills alike."""
        if unseen := count_unseen(calibration):
            warnings += (
                f"{unseen} calibration rows have a label that the model lacks. They count as misses, and "
                "no set will ever hold such a label.",
            )
        sampling = EXCHANGEABLE if self.rank_delta is None else INDEPENDENT
        common: dict[str, Any] = {
            "method": self.name,
            "assumptions": (sampling, FROZEN, ON_AVERAGE) if parts["certified"] else (),
            "alpha": self.settings.alpha,
            "n_calibration": len(calibration),
            "warnings": self.warnings + warnings,
        }
        searched = {"details": parts.get("details", {}) | {"search": self.search}} if self.search else {}
        claim = common | parts | searched
        if claim["certified"] and calibration.costs.first_pass and self.schedule[0] == 0:
            claim["assumptions"] = (*claim["assumptions"], SAME_MERGES)
        return Claim(**claim)

    def split_conformal(self, calibration: ExitOutputs, scores: Tensor, scope: str) -> tuple[float, Claim]:
        """The threshold and claim for one frozen score a row, where any threshold at or above it covers."""
        n = len(calibration)
        rank = rank_for(n, self.settings.alpha, self.rank_delta)
        threshold = order_statistic(scores, rank)
        certified = math.isfinite(threshold)
        return threshold, self.claim(
            calibration,
            certified=certified,
            statement=self.coverage_statement(scope) if certified else INFINITE,
            rank=rank,
            threshold=threshold,
            coverage_floor=self.floor(n, rank) if certified else None,
        )


def size_and_exit(rule: Rule, chunk: Chunk) -> Tensor:
    """[rows, 2]."""
    decisions = route(rule, chunk.logits, chunk.rows)
    return torch.stack([decisions.sets.sum(-1), decisions.exit], 1)


def size_and_cost(rule: Rule, outputs: ExitOutputs, costs: Costs) -> tuple[float, float]:
    sizes, exits = outputs.gather(partial(size_and_exit, rule)).unbind(1)
    return float(sizes.double().mean()), float(costs.spent(rule.schedule, exits).mean() / costs.full.mean())


def overrun(value: float, cap: float) -> float:
    """The charge for passing a cap."""
    return OVERRUN_PRICE * max(0.0, value / cap - 1)


def stored_fields(method: type[Method]) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(method)
    return {
        each.name: TypeAdapter(hints[each.name]) for each in fields(method) if each.metadata != NOT_STORED
    }


def unique(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def with_probability(delta: float) -> str:
    return f"With probability at least {1 - delta:.12g} over the calibration rows"


def count_unseen(outputs: ExitOutputs) -> int:
    return int((outputs.labels == UNSEEN).sum())
