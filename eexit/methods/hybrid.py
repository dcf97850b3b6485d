"""Commit early to one label, or fall back on the pathwise set (Proposition 3 of arXiv 2610.20773)."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.ranks import check_rows, exact_level, order_statistic, rank_for
from eexit.conformal.risk_control import control_risk
from eexit.conformal.scores import holds_label
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Decisions, State
from eexit.methods.method import INFINITE
from eexit.methods.pathwise import PathRule, Pathwise
from eexit.methods.signals import Confidence

GATE = Confidence()
UNCOMMITTED = -1


class HybridRule(PathRule):
    """Before the last exit, a row whose top probability is above the gate returns that label alone."""

    name: ClassVar[str] = "hybrid"
    calibrated: ClassVar[tuple[str, ...]] = ("threshold", "gate")
    free_policy: ClassVar[bool] = False

    threshold: float
    gate: float

    def limit(self, state: State) -> float:
        return self.threshold

    def start(self, rows: Rows) -> State:
        return super().start(rows) | {"commit": torch.full((len(rows),), UNCOMMITTED)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        state, stop = super().step(state, position, logits)
        if position == len(self.schedule) - 1:
            return state, stop
        commits = GATE.step(state, position, logits)[1] > self.gate
        return state | {"commit": logits.argmax(-1).where(commits, UNCOMMITTED)}, stop | commits

    def answer(self, state: State) -> Answer:
        fallback, commit = super().answer(state), state["commit"]
        committed = commit != UNCOMMITTED
        alone = torch.arange(fallback.sets.shape[1]) == commit[:, None]
        sets = alone | (fallback.sets & ~committed[:, None])
        return Answer(sets, commit.where(committed, fallback.label), fallback.empty & ~committed)

    def widened(self, rounding: float) -> Self:
        """The gate is from a fixed grid, and needs no room."""
        return super().widened(rounding).with_fields({"gate": self.gate})

    def notes(self, state: State) -> State:
        return {"committed": state["commit"] != UNCOMMITTED}

    def observe(self, chunk: Chunk, decisions: Decisions) -> dict[str, Tensor]:
        """The accounting of appendix D.4. The two joint rates add up to one minus the coverage."""
        committed, missed = decisions.notes["committed"], ~holds_label(decisions.sets, chunk.labels)
        return {
            "commit_rate": committed,
            "commit_error": missed.double().where(committed, torch.nan),
            "fallback_coverage": (~missed).double().where(~committed, torch.nan),
            "joint_commit_error": missed & committed,
            "joint_fallback_miss": missed & ~committed,
        }


class Hybrid(Pathwise):
    name = "hybrid"
    rule_type = HybridRule
    options = ("budget", "score", "schedule", "hybrid")

    @property
    def rank_delta(self) -> float | None:
        """Under LTT both branches hold with high probability, so the whole does."""
        return self.settings.delta if self.settings.hybrid.control == "ltt" else None

    def with_high_probability(self) -> Self:
        return replace(self, settings=self.settings.updated(hybrid={"control": "ltt"}))

    def split(self) -> tuple[Fraction, Fraction, float | None]:
        """The gate's part of alpha, the sets' part, and each one's part of delta."""
        alpha, given = exact_level(self.settings.alpha), self.settings.hybrid.alpha_point
        point = alpha / 2 if given is None else exact_level(given, "--hybrid.alpha_point")
        if point >= alpha:
            raise EexitError(f"--hybrid.alpha_point is a part of --alpha {float(alpha)}; got {given}.")
        return point, alpha - point, self.rank_delta and self.rank_delta / 2

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        check_rows(n_calibration, *self.split()[1:])

    def wrong_commits(self, chunk: Chunk) -> Tensor:
        """[rows, grid]. It ignores that a small set may stop the row first, which only removes commits."""
        wrong = chunk.logits[:, list(self.schedule)].argmax(-1) != chunk.labels[:, None]
        wrong[:, -1] = False
        return chunk.worst_if_leaked(wrong.gather(1, GATE.first_above(chunk, self.schedule)), True)

    def calibrate(self, calibration: ExitOutputs) -> tuple[PathRule, Claim]:
        (alpha_point, alpha_set, delta), control = self.split(), self.settings.hybrid.control
        rank = rank_for(len(calibration), alpha_set, delta)
        threshold = order_statistic(self.terminal_scores(calibration), rank)
        index = control_risk(calibration.gather(self.wrong_commits), control, alpha_point, delta or 0.0)
        gate, certified = float(GATE.grid()[index or 0]), math.isfinite(threshold)
        parts = {"alpha_point": float(alpha_point), "alpha_set": float(alpha_set)}
        scope = ": wrong commits take at most {alpha_point:g}, and sets that miss {alpha_set:g}".format(
            **parts
        )
        return self.rule(HybridRule, calibration.costs.depths, threshold=threshold, gate=gate), self.claim(
            calibration,
            certified=certified,
            statement=self.coverage_statement(scope) if certified else INFINITE,
            rank=rank,
            threshold=threshold,
            warnings=() if index else ("No gate meets its budget, so every row gets the conformal set.",),
            details=parts | {"control": control, "delta_each": delta, "gate": gate if index else None},
        )
