"""Baselines that calibrate each exit on its own: naive and Bonferroni."""

import math
from fractions import Fraction
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.conformal.ranks import exact_level, order_statistic, rank_for, rows_needed
from eexit.conformal.scores import set_sizes
from eexit.methods.base import Answer, Claim, Rule, State, fill_empty, is_eligible
from eexit.methods.method import INFINITE, Method, count_unseen
from eexit.methods.scoring import Scoring
from eexit.methods.settings import OnEmpty


class PerExitRule(Rule):
    """Return the first exit's own set that is within the budget."""

    name: ClassVar[str] = "per_exit"
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: tuple[float, ...]
    budget: int = 1
    on_empty: OnEmpty = "best_label"
    scoring: Scoring = Scoring()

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
