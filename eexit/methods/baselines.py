"""Baselines that calibrate or tune each exit on its own: naive, Bonferroni, MinSE (arXiv 2506.20173) and
EENN-AVCS ("Early-Exit Neural Networks with Nested Prediction Sets", UAI 2024).

It has no distribution-free guarantee: its coverage comes from tuning the cutoffs.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar, Literal, Self

import torch
from scipy.special import gammaincinv
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.ranks import exact_level, order_statistic, rank_for, rows_needed
from eexit.conformal.scores import at_label, holds_label, set_sizes
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Decisions, Rule, State, fill_empty, is_eligible, prefer_members
from eexit.methods.method import INFINITE, Method, count_unseen
from eexit.methods.routing import route
from eexit.methods.scoring import ScoredRule
from eexit.methods.settings import OnEmpty


class PerExitRule(ScoredRule):
    """Return the first exit's own set that is within the budget."""

    name: ClassVar[str] = "per_exit"
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: tuple[float, ...]
    budget: int = 1
    on_empty: OnEmpty = "best_label"

    def start(self, rows: Rows) -> State:
        return self.scoring.start(rows) | {"scores": torch.empty(len(rows), 0, dtype=torch.float64)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        scores = self.scoring.at_exit(state, logits, self.schedule[position])
        sets = scores <= self.thresholds[position]
        stop = is_eligible(set_sizes(sets), self.budget, self.on_empty)
        return state | {"scores": scores, "sets": sets}, stop

    def answer(self, state: State) -> Answer:
        return fill_empty(state["sets"], state["scores"], self.on_empty)


class Bonferroni(Method):
    """Each of the L exits gets alpha / L, so all their sets cover at once."""

    name = "bonferroni"
    rule_type: ClassVar[type[Rule]] = PerExitRule
    options: ClassVar[tuple[str, ...]] = ("budget", "score", "schedule")

    def level(self) -> Fraction:
        """The miscoverage of each exit."""
        return exact_level(self.settings.alpha) / len(self.schedule)

    def rule(self, thresholds: tuple[float, ...]) -> Rule:
        return PerExitRule(
            schedule=self.schedule,
            thresholds=thresholds,
            budget=self.settings.budget,
            on_empty=self.settings.on_empty,
            scoring=self.scoring,
        )

    def verdict(self) -> tuple[bool, str]:
        return True, self.coverage_statement(", by a union bound over the exits")

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        delta = self.rank_delta and self.rank_delta / len(self.schedule)
        rank = rank_for(len(calibration), self.level(), delta)
        scores = self.scoring.of_true_labels(calibration, self.schedule)
        thresholds = tuple(order_statistic(column, rank) for column in scores.T)
        infinite = [math.isinf(threshold) for threshold in thresholds]
        void = all(infinite) or (any(infinite) and count_unseen(calibration) > 0)
        certified, statement = (False, INFINITE) if void else self.verdict()
        needed = rows_needed(self.level(), delta)
        short = f"A level of {float(self.level()):.3g} at each exit needs {needed} rows."
        return self.rule(thresholds), self.claim(
            calibration,
            certified=certified,
            statement=statement,
            rank=rank,
            warnings=(short,) if rank > len(calibration) else (),
            details={"level": float(self.level()), "thresholds": thresholds},
        )


class Naive(Bonferroni):
    """Each exit gets all of alpha. Choosing among them can then miss L times as often (appendix A)."""

    name = "naive"

    def level(self) -> Fraction:
        return exact_level(self.settings.alpha)

    def with_high_probability(self) -> Self:
        return self

    def verdict(self) -> tuple[bool, str]:
        worst = min(1, len(self.schedule) * self.settings.alpha)
        return False, (
            f"Nothing is certified: each exit alone covers {1 - self.settings.alpha:.12g}, but the set that "
            f"is returned can miss with probability up to {worst:.12g}."
        )


ETAS = (0.25, 0.5, 1.0, 2.0, 4.0)
PSEUDORANDOM = "The draw, a hash of the input and the seed, counts as random. The guarantee averages over it."


def cumulative_chances(n_exits: int, eta: float, tau: float = 0.0) -> Tensor:
    """F_j, the chance of drawing one of the j smallest sets: the MinSE program under a uniform prior."""
    chances = tau + torch.arange(1, n_exits + 1, dtype=torch.float64) * math.exp(eta) / n_exits
    chances[-1] = 1
    return chances.clamp(max=1)


class MinSERule(ScoredRule):
    """Draw a place j, and return the j-th smallest set; ties go to the shallower exit.

    Empty sets are filled first, so j sets of one label settle the answer. Other rows run every exit.
    """

    name: ClassVar[str] = "minse"
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: tuple[float, ...]
    eta: float
    tau: float = 0.0
    on_empty: OnEmpty = "best_label"
    seed: int = 0

    def start(self, rows: Rows) -> State:
        chances = cumulative_chances(len(self.schedule), self.eta, self.tau)
        place = torch.searchsorted(chances, uniform(rows.keys, self.seed, "minse"), right=True)
        return self.scoring.start(rows) | {"place": place}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        scores = self.scoring.at_exit(state, logits, self.schedule[position])
        answer = fill_empty(scores <= self.thresholds[position], scores, self.on_empty)
        latest = {name: value[:, None] for name, value in vars(answer).items()}
        latest["size"] = set_sizes(latest["sets"])
        seen = {name: torch.cat([state[name], new], 1) if position else new for name, new in latest.items()}
        return state | seen, (seen["size"] == 1).sum(1) > state["place"][:, 0]

    def selected(self, state: State) -> Tensor:
        return state["size"].argsort(dim=1, stable=True).gather(1, state["place"]).squeeze(1)

    def answer(self, state: State) -> Answer:
        chosen = torch.arange(len(state["size"])), self.selected(state)
        return Answer(state["sets"][chosen], state["label"][chosen], state["empty"][chosen])

    def notes(self, state: State) -> State:
        return {"selected_exit": torch.tensor(self.schedule)[self.selected(state)]}

    def observe(self, chunk: Chunk, decisions: Decisions) -> dict[str, Tensor]:
        depth = torch.tensor(chunk.costs.depths, dtype=torch.float64)[decisions.notes["selected_exit"]]
        return {"selected_depth": depth, "selected_depth_fraction": depth / chunk.costs.n_blocks}


@dataclass(frozen=True)
class MinSE(Bonferroni):
    name = "minse"
    rule_type = MinSERule
    options = ("score", "schedule", "minse")

    eta: float = 1.0

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        super().check(n_calibration)
        if not 0 <= (tau := self.settings.minse.tau) < self.settings.alpha:
            raise EexitError(f"--minse.tau is a part of --alpha {self.settings.alpha}; got {tau}.")

    def level(self) -> Fraction:
        spare = exact_level(self.settings.alpha) - Fraction(str(self.settings.minse.tau))
        return spare * Fraction(math.exp(-self.eta))

    def rule(self, thresholds: tuple[float, ...]) -> Rule:
        return MinSERule(
            schedule=self.schedule,
            thresholds=thresholds,
            eta=self.eta,
            tau=self.settings.minse.tau,
            on_empty=self.settings.on_empty,
            scoring=self.scoring,
            seed=self.settings.draw_seed,
        )

    def verdict(self) -> tuple[bool, str]:
        return True, self.coverage_statement(", over the random choice of an exit as well")

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        rule, claim = super().calibrate(calibration)
        assumptions = (*claim.assumptions, PSEUDORANDOM) if claim.certified else ()
        details = claim.details | {"eta": self.eta, "tau": self.settings.minse.tau}
        return rule, claim.model_copy(update={"assumptions": assumptions, "details": details})

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        """Appendix H: the eta of least cost + weight * size, among those that cover the design rows."""
        if self.settings.minse.eta is not None:
            return replace(self, eta=self.settings.minse.eta)
        if design is None:
            return replace(
                self, warnings=(f"There is no design role to choose eta on, so it is {self.eta:g}.",)
            )
        candidates = [replace(self, eta=eta) for eta in ETAS]
        rows = min(len(design), n_calibration or len(design))
        finite = [method for method in candidates if rows_needed(method.level()) <= rows] or candidates[:1]
        (falls_short, _), best = min(
            ((method.trial(design), method) for method in finite), key=lambda x: x[0]
        )
        notice = "No eta reached the target coverage on the design rows. The guarantee holds for every eta."
        return replace(best, warnings=(notice,)) if falls_short else best

    def trial(self, design: ExitOutputs) -> tuple[bool, float]:
        """Whether coverage on the design rows falls short, and the objective there."""
        rule, _ = self.calibrate(design)

        def outcome(chunk: Chunk) -> Tensor:
            decisions = route(rule, chunk.logits, chunk.rows)
            cost = chunk.costs.spent(self.schedule, decisions.exit) / chunk.costs.full
            objective = cost + self.settings.size_weight * decisions.sets.sum(-1)
            return torch.stack([holds_label(decisions.sets, chunk.labels).double(), objective], 1)

        coverage, objective = design.gather(outcome).mean(0).tolist()
        return coverage < 1 - self.settings.alpha, objective


CUTOFF_STEP = 0.5
MOST_STEPS = 200
STATEMENT = (
    "Nothing is certified: EENN-AVCS has no distribution-free guarantee. Its coverage comes from tuning."
)


def concentrations(logits: Tensor, cutoff: float, variant: Literal["shift", "gate"]) -> Tensor:
    logits = logits.double()
    return (logits - cutoff if variant == "shift" else logits.where(logits >= cutoff, 0.0)).clamp(min=0)


def log_factors(concentration: Tensor, draws: Tensor) -> Tensor:
    """ln(m / pi) for one Dirichlet draw pi made from uniforms [rows, 2 * labels]; +inf off the support."""
    support = concentration > 0
    shape, (first, second) = concentration[support], (half[support] for half in draws.chunk(2, 1))
    log_gamma = torch.full_like(concentration, -torch.inf)
    # Gamma(c) is Gamma(c + 1) * U^(1/c), which stays finite in logarithms however small c is.
    log_gamma[support] = (
        torch.from_numpy(gammaincinv(shape.numpy() + 1, first.numpy())).log() + second.log() / shape
    )
    log_mean = (concentration / concentration.sum(-1, keepdim=True)).log()
    return (log_mean - log_gamma.log_softmax(-1)).where(support, torch.inf)


class AVCSRule(Rule):
    """Keep the labels whose running likelihood ratio R_l is at most 1 / level."""

    name: ClassVar[str] = "avcs"

    cutoffs: tuple[float, ...]
    """tau_l, for each scheduled exit."""
    level: float
    variant: Literal["shift", "gate"] = "shift"
    intersect: bool = True
    budget: int = 1
    on_empty: OnEmpty = "best_label"
    seed: int = 0

    def start(self, rows: Rows) -> State:
        return {"keys": rows.keys, "log_ratio": torch.zeros(len(rows), 1, dtype=torch.float64)}

    def factors(self, keys: Tensor, position: int, logits: Tensor) -> Tensor:
        draws = uniform(keys, self.seed, f"avcs {self.schedule[position]}", 2 * logits.shape[-1])
        return log_factors(concentrations(logits, self.cutoffs[position], self.variant), draws)

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        log_ratio = state["log_ratio"] + self.factors(state["keys"], position, logits)
        sets = log_ratio <= -math.log(self.level)
        if self.intersect and position:
            sets &= state["sets"]
        stop = is_eligible(set_sizes(sets), self.budget, self.on_empty)
        return state | {"log_ratio": log_ratio, "sets": sets, "logits": logits}, stop

    def answer(self, state: State) -> Answer:
        scores = prefer_members(state["sets"], -state["logits"].double())
        return fill_empty(state["sets"], scores, self.on_empty)

    def least_coverage(self, factors: Tensor) -> float:
        """The coverage of the worst exit, from the true labels' factors [rows, scheduled exits]."""
        inside = factors.cumsum(1) <= -math.log(self.level)
        return float((inside.all(1, keepdim=True) if self.intersect else inside).double().mean(0).min())


@dataclass(frozen=True)
class AVCS(Method):
    name = "avcs"
    rule_type = AVCSRule
    reads_calibration = False
    options = ("budget", "schedule", "avcs")

    cutoffs: tuple[float, ...] = ()
    status: str = "untuned"

    def rule(self, cutoffs: tuple[float, ...]) -> AVCSRule:
        settings, own = self.settings, self.settings.avcs
        return AVCSRule(
            schedule=self.schedule,
            cutoffs=cutoffs,
            level=own.level or settings.alpha,
            variant=own.variant,
            intersect=own.intersect,
            budget=settings.budget,
            on_empty=settings.on_empty,
            seed=settings.draw_seed,
        )

    def true_factors(self, design: ExitOutputs, position: int, cutoff: float) -> Tensor:
        """[rows]: they depend on this exit's cutoff alone."""
        rule, exit_index = self.rule((cutoff,) * len(self.schedule)), self.schedule[position]

        def of_chunk(chunk: Chunk) -> Tensor:
            return at_label(
                rule.factors(chunk.rows.keys, position, chunk.logits[:, exit_index]), chunk.labels
            )

        return design.gather(of_chunk)

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        """Raise each cutoff in turn, while every exit covers more than 1 - alpha of the design rows."""
        cutoffs = [self.settings.avcs.start] * len(self.schedule)
        if design is None:
            return replace(self, cutoffs=tuple(cutoffs), warnings=("There is no design role to tune on.",))
        refuse_log_probabilities(design)
        coverage, target = self.rule(tuple(cutoffs)).least_coverage, 1 - self.settings.alpha
        factors = torch.stack([self.true_factors(design, *entry) for entry in enumerate(cutoffs)], 1)
        if coverage(factors) <= target:
            notice = (
                f"Infeasible: at --avcs.start {cutoffs[0]:g} the design coverage is {coverage(factors):.3f}, "
                "and the search only raises cutoffs. Try a lower start, with the variant shift."
            )
            return replace(self, cutoffs=tuple(cutoffs), status="infeasible", warnings=(notice,))
        for position in range(len(cutoffs)):
            for _ in range(MOST_STEPS):
                raised = factors.clone()
                raised[:, position] = self.true_factors(design, position, cutoffs[position] + CUTOFF_STEP)
                if coverage(raised) <= target:
                    break
                factors, cutoffs[position] = raised, cutoffs[position] + CUTOFF_STEP
        return replace(self, cutoffs=tuple(cutoffs), status="tuned")

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        refuse_log_probabilities(calibration)
        details = {"status": self.status, "variant": self.settings.avcs.variant, "cutoffs": self.cutoffs}
        claim = self.claim(calibration, certified=False, statement=STATEMENT, details=details)
        return self.rule(self.cutoffs), claim


def refuse_log_probabilities(outputs: ExitOutputs) -> None:
    if all((chunk.logits.double().logsumexp(-1).abs() < 0.01).all() for chunk in outputs):
        raise EexitError(
            f"{outputs.name} holds log-probabilities. --method avcs depends on the level of the logits, "
            "so it needs the raw ones."
        )
