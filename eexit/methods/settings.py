"""The options that `fit` and `certify` share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from eexit.config import Settings, check_range
from eexit.conformal.ranks import check_rows, exact_level
from eexit.conformal.risk_control import Control
from eexit.errors import EexitError

SignalKind = Literal["entropy", "confidence", "margin", "patience", "router", "sampled_router"]
Selection = Literal["fixed", "validation", "bound", "sound_bound"]


@dataclass
class ExitRuleSettings(Settings):
    """When a rule that returns one label stops.

    Args:
        signal: What the rule watches; by default entropy, or confidence under fast_yet_safe.
        selection: How exit_rule gets its threshold: fixed; validation, the best accuracy on the design
            role; bound, Algorithm 1 of arXiv 2604.15764 on the train role; or sound_bound, the same on the
            calibration role.
        threshold: The fixed threshold; by default 0.5, or a patience of 3.
        candidates: The thresholds to select from; by default the signal's own grid.
    """

    prefix = "--exit_rule."

    signal: SignalKind | None = None
    selection: Selection = "fixed"
    threshold: float | None = None
    candidates: list[float] | None = None

    def check_selection(self) -> None:
        """Refuse options that do not go together under --method exit_rule."""
        if self.selection == "fixed" and self.candidates is not None:
            raise EexitError(
                "--exit_rule.candidates needs --exit_rule.selection validation, bound or sound_bound."
            )
        if self.selection != "fixed" and self.threshold is not None:
            raise EexitError(
                f"--exit_rule.selection {self.selection} chooses the threshold. Set --exit_rule.threshold "
                "to null, or the selection to fixed."
            )
        if self.candidates == []:
            raise EexitError("--exit_rule.candidates is empty. List some thresholds, or leave it out.")
        for value in [] if self.threshold is None else [self.threshold]:
            self.check_value("threshold", value)
        for value in self.candidates or []:
            self.check_value("candidates", value)

    def check_value(self, option: str, value: float) -> None:
        if self.signal == "patience":
            wanted, fits = "a whole number from 1", value >= 1 and float(value).is_integer()
        elif self.signal in (None, "entropy"):
            wanted, fits = "finite and at least 0", 0 <= value < math.inf
        else:
            wanted, fits = "between 0 and 1", 0 <= value <= 1
        if not fits:
            raise EexitError(
                f"--exit_rule.{option} must be {wanted} for {self.signal or 'entropy'}; got {value}."
            )


OnEmpty = Literal["best_label", "all_labels"]
ScoreKind = Literal["log_loss", "aps", "raps"]
MapKind = Literal["auto", "none", "temperature", "affine", "cdf"]
GateKind = Literal["confidence", "by_exit", "learned"]
RiskName = Literal["error", "gap", "brier_gap", "consistency", "brier_consistency", "hellinger"]

CAPS = ("max_set_size", "max_flops", "max_latency")
PROMISES = {"agreement": "agreement", "max_accuracy_loss": "agreement", "max_error": "selective"}
"""The options that ask for another promise than coverage, and the method that keeps each."""


def check_budget(budget: int) -> None:
    if isinstance(budget, bool) or not isinstance(budget, Integral) or not 1 <= int(budget) < 2**31:
        raise EexitError(f"The budget is a number of labels, 1 or more; got {budget!r}.")


@dataclass
class ScoreSettings(Settings):
    """How an exit's logits become scores.

    Args:
        kind: log_loss is -ln p; aps and raps add up the probability of likelier labels.
        map: What puts the exits on one scale. It is fitted on the design role. auto lets a method that
            searches choose, and is none for the others.
        randomised: Whether aps and raps subtract a random share of the label's own probability.
        penalty: What raps adds for each rank past `free_ranks`.
        free_ranks: The ranks that raps does not penalise.
    """

    prefix = "--score."

    kind: ScoreKind = "log_loss"
    map: MapKind = "auto"
    randomised: bool = True
    penalty: float = 0.01
    free_ranks: int = 5

    def check(self) -> None:
        check_range("--score.penalty", self.penalty, 0)
        check_range("--score.free_ranks", self.free_ranks, 0, 2**31)


@dataclass
class ScheduleSettings(Settings):
    """Which exits are read.

    Args:
        exits: all, even (evenly spaced), designed (chosen on the design role), or a list numbered from 1.
            auto lets a method that searches choose, and is all for the others.
        count: How many exits for even (4 unless given); the most for designed.
    """

    prefix = "--schedule."

    exits: Literal["auto", "all", "even", "designed"] | list[int] = "auto"
    count: int | None = None

    def check(self) -> None:
        check_range("--schedule.count", self.count, 1)
        if self.count is not None and self.exits not in ("even", "designed"):
            raise EexitError("--schedule.count needs --schedule.exits even or designed.")


@dataclass
class PolicySettings(Settings):
    """When a pathwise row stops. All of this may change after calibration.

    Args:
        slack: Stop only if every label in the set is this far within the threshold. One value, or one for
            each scheduled exit.
        continuation: The chance of running on when a row could stop. One value, or one an exit.
        max_depth: The most blocks that a row may run.
        fit: Fit slack and continuation on the design role.
        min_probability: Stop, and answer, only if the set's labels have this probability together.
    """

    prefix = "--policy."

    slack: float | list[float] = 0.0
    continuation: float | list[float] = 0.0
    max_depth: int | None = None
    fit: bool = False
    min_probability: float = 0.0

    def check(self) -> None:
        check_range("--policy.min_probability", self.min_probability, 0, 1)
        for slack in self.slack if isinstance(self.slack, list | tuple) else [self.slack]:
            check_range("--policy.slack", slack, 0)
        if self.fit and (self.slack or self.continuation):
            raise EexitError("--policy.fit chooses slack and continuation itself. Give it or them, not both.")


@dataclass
class StopSettings(Settings):
    """When a row stops under --method stop_then_calibrate.

    Args:
        gate: confidence is one threshold on the top probability, by_exit one for each exit, and learned a
            small regression. auto tries all three on the design role.
        confidence: Stop at this top probability, and search for nothing.
    """

    prefix = "--stop."

    gate: GateKind | Literal["auto"] = "auto"
    confidence: float | None = None

    def check(self) -> None:
        check_range("--stop.confidence", self.confidence, 0, 1)
        if self.confidence is not None and self.gate not in ("auto", "confidence"):
            raise EexitError(f"--stop.gate {self.gate} is fitted, so leave out --stop.confidence.")


@dataclass
class HybridSettings(Settings):
    """The gate of --method hybrid.

    Args:
        alpha_point: The part of alpha spent on wrong early commits; the sets get the rest. Half unless given.
        control: monotone_crc holds on average; ltt holds with probability 1 - delta.
    """

    prefix = "--hybrid."

    alpha_point: float | None = None
    control: Literal["monotone_crc", "ltt"] = "monotone_crc"


@dataclass
class MinSESettings(Settings):
    """The stability of --method minse.

    Args:
        eta: How strongly the draw favours small sets. Chosen on the design role unless given.
        tau: The part of alpha spent on favouring the smallest set further.
    """

    prefix = "--minse."

    eta: float | None = None
    tau: float = 0.0

    def check(self) -> None:
        check_range("--minse.eta", self.eta, 0, 20)


@dataclass
class AVCSSettings(Settings):
    """The recursion of --method avcs.

    Args:
        variant: shift subtracts the cutoff from the logits (Paper 1); gate only drops those below it.
        start: The cutoff from which the search on the design role climbs.
        level: The recursion's own level; alpha unless given.
        intersect: Whether a label that left the set stays out.
    """

    prefix = "--avcs."

    variant: Literal["shift", "gate"] = "shift"
    start: float = 1.0
    level: float | None = None
    intersect: bool = True

    def check(self) -> None:
        check_range("--avcs.start", self.start, -1e6, 1e6)
        if self.level is not None:
            exact_level(self.level, "--avcs.level")


@dataclass
class RiskSettings(Settings):
    """What --method fast_yet_safe keeps within alpha.

    Args:
        loss: error is the 0-1 loss; the others compare the early answer with the last exit's.
        control: ltt and ucb hold with probability 1 - delta, monotone_crc on average. crc and empirical
            certify nothing.
    """

    prefix = "--risk."

    loss: RiskName = "error"
    control: Control = "ltt"


@dataclass
class MethodSettings(Settings):
    """What to certify.

    Args:
        alpha: The share of rows whose set may miss the true label.
        budget: A row stops at the first exit whose set has at most this many labels.
        method: pathwise, auto, tight, stop_then_calibrate, single_exit, mondrian_label, mondrian_group,
            hybrid, last_exit, naive, bonferroni, minse, avcs, fast_yet_safe or exit_rule. --agreement,
            --max_accuracy_loss and --max_error choose their own.
        max_set_size: Search for the least compute at this mean set size. For auto, stop_then_calibrate and
            single_exit it is 1.10 times the last exit's unless given.
        max_flops: Search for the smallest sets at this fraction of the full model's FLOPs.
        max_latency: Search for the smallest sets at this fraction of the full model's measured time.
        plain: Leave pathwise and tight as published, with no maps and every exit, even with a design role.
        on_empty: What a row returns when its set is empty.
        delta: The chance that a floor or a bound in the certificate fails.
        guarantee: marginal covers 1 - alpha on average over calibration draws; high_probability covers it
            for all but a share delta of them.
        size_weight: Choices on the design role minimise cost + size_weight * set size.
        draw_seed: Seeds the draws of randomised scores, policies and methods.
        agreement: Promise the same label as the checkpoint's own classifier on this share of rows. The rows
            need no labels.
        max_accuracy_loss: Promise at most this much less accuracy than the checkpoint's own classifier has.
        classes: Labels for which --agreement also holds on its own, among the rows that the model gives them.
        choose_by: What the exits for those two promises are chosen to save: flops, or time as measured here.
        max_error: Promise that at most this share of the answered rows is wrong. The others are handed over.
        out_of_scope: Whether a row that is unlike the train rows is flagged and left unanswered. By default
            this is on under --max_error only.
        flag_rate: The share of ordinary rows that the out-of-scope test aims to flag.
    """

    alpha: float = 0.1
    budget: int = 1
    method: str = "pathwise"
    on_empty: OnEmpty = "best_label"
    delta: float = 0.05
    guarantee: Literal["marginal", "high_probability"] = "marginal"
    size_weight: float = 0.1
    draw_seed: int = 0
    max_set_size: float | None = None
    max_flops: float | None = None
    max_latency: float | None = None
    plain: bool = False
    score: ScoreSettings = field(default_factory=ScoreSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    stop: StopSettings = field(default_factory=StopSettings)
    hybrid: HybridSettings = field(default_factory=HybridSettings)
    minse: MinSESettings = field(default_factory=MinSESettings)
    avcs: AVCSSettings = field(default_factory=AVCSSettings)
    risk: RiskSettings = field(default_factory=RiskSettings)
    exit_rule: ExitRuleSettings = field(default_factory=ExitRuleSettings)
    agreement: float | None = None
    max_accuracy_loss: float | None = None
    classes: list[str | int] = field(default_factory=list)
    choose_by: Literal["flops", "time"] = "flops"
    max_error: float | None = None
    out_of_scope: bool | None = None
    flag_rate: float = 0.02

    def check(self) -> None:
        self.take_promise()
        self.classes = [str(name) for name in self.classes]  # A model without names has numbers.
        exact_level(self.alpha, "--alpha")
        exact_level(self.delta, "--delta")
        exact_level(self.flag_rate, "--flag_rate")
        if self.out_of_scope and self.follows_model:
            raise EexitError(
                "--out_of_scope is not for a promise about your own model, which answers every row."
            )
        check_budget(self.budget)
        check_range("--size_weight", self.size_weight, 0)
        check_range("--draw_seed", self.draw_seed, 0, 2**63)
        for name, cap in self.caps.items():
            if not 0 < cap < math.inf:
                raise EexitError(f"--{name} must be finite and above 0; got {cap}.")
            if name != "max_set_size" and cap > 1:
                raise EexitError(f"--{name} is a fraction of the full model's, such as 0.5; got {cap}.")

    def take_promise(self) -> None:
        """Choose the method that keeps the promise which was asked for, if one was."""
        asked = [name for name in PROMISES if getattr(self, name) is not None]
        if len(asked) > 1:
            raise EexitError(f"A run makes one promise. Give --{asked[0]} or --{asked[1]}, not both.")
        if not asked:
            if flags := [f"--{name}" for name, method in PROMISES.items() if method == self.method]:
                raise EexitError(f"--method {self.method} needs its level: give {' or '.join(flags)}.")
            return
        name = asked[0]
        exact_level(getattr(self, name), f"--{name}")
        if self.method not in (MethodSettings.method, PROMISES[name]):
            raise EexitError(f"--{name} has a method of its own. Leave out --method {self.method}.")
        if self.alpha != MethodSettings.alpha:
            raise EexitError(
                f"--alpha is the level of sets, and --{name} is another promise. Give one of them."
            )
        self.method = PROMISES[name]

    @property
    def tolerance(self) -> float:
        """The share of rows on which the run's promise may fail: alpha, unless another promise was asked."""
        if self.agreement is not None:
            return float(1 - exact_level(self.agreement))
        return next((getattr(self, name) for name in PROMISES if getattr(self, name) is not None), self.alpha)

    @property
    def follows_model(self) -> bool:
        """Whether the promise compares the run with the checkpoint's own classifier."""
        return self.method == PROMISES["agreement"]

    @property
    def needs_timing(self) -> bool:
        """Whether the design role's costs must be measured in seconds."""
        return self.max_latency is not None or self.choose_by == "time"

    @property
    def caps(self) -> dict[str, float]:
        """The targets that were given."""
        return {name: getattr(self, name) for name in CAPS if getattr(self, name) is not None}

    def check_rows(self, n_calibration: int) -> None:
        """The part of `search.check_method` that needs no model."""
        if self.method not in PROMISES.values():  # Those say themselves how many rows they need.
            check_rows(n_calibration, self.alpha)


def as_method(
    given: MethodSettings | Mapping[str, Any] | str | None, options: Mapping[str, Any]
) -> MethodSettings:
    """The settings for a function's `method` argument, under its keywords."""
    return MethodSettings.of({"method": given} if isinstance(given, str) else given).updated(**options)
