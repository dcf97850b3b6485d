"""MinSE: draw one of the exits' conformal sets, favouring small ones (arXiv 2506.20173)."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.ranks import exact_level, rows_needed
from eexit.conformal.scores import holds_label, set_sizes
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Decisions, Rule, State, fill_empty
from eexit.methods.per_exit import Bonferroni
from eexit.methods.routing import route
from eexit.methods.scoring import Scoring
from eexit.methods.settings import OnEmpty

ETAS = (0.25, 0.5, 1.0, 2.0, 4.0)
PSEUDORANDOM = "The draw, a hash of the input and the seed, counts as random. The guarantee averages over it."


def cumulative_chances(n_exits: int, eta: float, tau: float = 0.0) -> Tensor:
    """F_j, the chance of drawing one of the j smallest sets: the MinSE program under a uniform prior."""
    chances = tau + torch.arange(1, n_exits + 1, dtype=torch.float64) * math.exp(eta) / n_exits
    chances[-1] = 1
    return chances.clamp(max=1)


class MinSERule(Rule):
    """Draw a place j, and return the j-th smallest set; ties go to the shallower exit.

    Empty sets are filled first, so j sets of one label settle the answer. Other rows run every exit.
    """

    name: ClassVar[str] = "minse"
    calibrated: ClassVar[tuple[str, ...]] = ("thresholds",)

    thresholds: tuple[float, ...]
    eta: float
    tau: float = 0.0
    on_empty: OnEmpty = "best_label"
    scoring: Scoring = Scoring()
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
