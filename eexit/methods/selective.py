"""Answer only the rows that are likely right, and certify the error among them (`--max_error`).

Given how many calibration rows a threshold answers, their errors are binomial. The thresholds are tested
from strict to loose, as in "Learn then Test" (arXiv 2110.01052), so the error need not fall with confidence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from eexit.bounds.valid import clopper_pearson
from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.conformal.ranks import rows_needed
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Rule, State
from eexit.methods.confidence import LEVELS, Confidences, Gate, curve, log_odds
from eexit.methods.method import (
    EITHER_READING,
    FROZEN,
    INDEPENDENT,
    NOT_PICKED,
    UNSEEN_BY_BACKBONE,
    Method,
    overrun,
    with_probability,
)
from eexit.methods.selective_search import AnswerSearch, default_starts

BEST_GUESSES = 3
HANDING_OVER_PRICE = 5.0
"""In full models' costs, for a row that is not answered."""
AMONG_ANSWERED = (
    "The guarantee is about the answered rows together, not one row, one label or one exit. How many rows "
    "are answered is measured, and not promised."
)
NO_SCOPE_TEST = (
    "There is no out-of-scope test, so a row that is unlike the train rows may be answered with confidence."
)


class SelectiveRule(Rule):
    """Answer a row at the first exit whose confidence is above the threshold, unless the gate gives it up.

    An answered row's set is its label. Any other row's set holds its best guesses.
    """

    name: ClassVar[str] = "selective"
    gives_sets: ClassVar[bool] = False
    sections: ClassVar[str] = "eexit.report.selective:SelectiveSections"

    gate: Gate
    threshold: float
    """In log-odds. Raising it may raise the error, so it is not listed in `calibrated`."""

    def start(self, rows: Rows) -> State:
        return {"logits": torch.empty(len(rows), 0)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        temperature = self.head_temperatures[self.schedule[position]] if self.head_temperatures else 1.0
        odds = log_odds(logits, temperature)
        sure = odds - self.gate.cautions[position] > self.threshold
        return state | {"logits": logits, "sure": sure}, sure | (odds < self.gate.give_up_below[position])

    def answer(self, state: State) -> Answer:
        logits = state["logits"]
        label, count = logits.argmax(-1), min(BEST_GUESSES, logits.shape[-1])
        places = torch.arange(logits.shape[-1])
        guesses = (logits.topk(count).indices[..., None] == places).any(1)
        handed_over = ~state["sure"] | state["flagged"] if "flagged" in state else ~state["sure"]
        sets = (places == label[:, None]) | (guesses & handed_over[:, None])
        return Answer(sets, label, torch.zeros_like(label, dtype=torch.bool))

    def answered(self, state: State, answer: Answer) -> Tensor:
        return state["sure"]

    @property
    def abstains(self) -> bool:
        return True

    def widened(self, rounding: float) -> Self:
        """Calibration has already counted each row at its worst under rounding."""
        return self

    def diagnostics(self, outputs: Mapping[str, ExitOutputs]) -> dict[str, Any]:
        """The share answered and its error at every threshold, for this rule and for the last exit alone."""
        if "test" not in outputs:
            return {}
        table = Confidences.of(outputs["test"], self.head_temperatures)
        last = outputs["test"].n_exits - 1
        gates = {"run": (self.schedule, self.gate), "last_exit": ((last,), Gate.plain(1))}
        curves = {
            name: curve(*table.tallies(*gate, self.scope_test), len(table)) for name, gate in gates.items()
        }
        return {"answer_curves": curves}


def loosest_passing(p_values: Sequence[float], shares: Mapping[int, float], delta: float) -> int | None:
    """The last test that passes under the fallback procedure (Wiens, 2003), or None.

    `shares` gives some tests a share of delta. A test that passes hands all that it had to the next, and one
    that fails loses it. With one share this is a fixed sequence.
    """
    passed, level = None, 0.0
    for place, p_value in enumerate(p_values):
        level += shares.get(place, 0.0) * delta
        if level > 0 and p_value <= level:
            passed = place
        else:
            level = 0.0
    return passed


@dataclass(frozen=True)
class Selective(Method):
    name = "selective"
    rule_type = SelectiveRule
    options = ("schedule", "max_flops")
    tests_scope_by_default = True

    gate: Gate | None = None
    starts: dict[int, float] = field(default_factory=default_starts)
    """The places in `LEVELS` at which testing starts, with their shares of delta."""
    outlook: str = ""
    """What the design rows suggest, should nothing be answered."""

    @property
    def holds_strange_rows(self) -> bool:
        return True

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        error, delta = self.settings.tolerance, self.settings.delta
        if n_calibration < (needed := rows_needed(error, delta)):
            least = math.ceil(1000 * clopper_pearson(0, n_calibration, delta)) / 1000
            raise EexitError(
                f"The calibration role has {n_calibration} rows, and --max_error {error:g} with probability "
                f"{1 - delta:g} needs at least {needed:,}, even if all are answered and none is wrong. "
                f"Expect to need about {4 * needed:,}. Give it more rows, or raise --max_error to well above "
                f"{least:g}."
            )

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        if design is None:
            return self
        method = self.scaled(design).with_scope_test(design)
        search = AnswerSearch.of(method, design, n_calibration or len(design))
        choice = search.best(self.schedule)
        return replace(
            method,
            schedule=choice.schedule,
            gate=choice.gate,
            starts=search.starts(choice),
            outlook=search.outlook(choice),
            search=search.record(choice),
            warnings=(*method.warnings, *search.warnings(choice)),
        )

    def price(self, design: ExitOutputs) -> float:
        chosen, cap = self.search["chosen"], self.settings.max_flops
        cost, handed_over = chosen["estimated_cost"], 1 - chosen["estimated_answered_rate"]
        return cost + HANDING_OVER_PRICE * handed_over + overrun(cost, cap or math.inf)

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        return self.certify_served(calibration, 0.0)

    def certify(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        return self.certify_served(calibration, 0.0)

    def certify_served(self, calibration: ExitOutputs, rounding: float) -> tuple[Rule, Claim]:
        """A threshold must pass on each of the role's samples: the stricter of two need not hold for both."""
        gate, settings = self.gate or Gate.plain(len(self.schedule)), self.settings
        samples = list(filter(None, [calibration.main, calibration.second]))
        tallies = [
            Confidences.of(sample, self.head_temperatures).tallies(
                self.schedule, gate, self.scope_test, rounding
            )
            for sample in samples
        ]
        p_values = np.stack(
            [bdtr(wrong.numpy(), count.numpy(), settings.tolerance) for count, wrong in tallies]
        )
        place = loosest_passing(p_values.max(0).tolist(), self.starts, settings.delta)
        threshold = math.inf if place is None else float(LEVELS[place])
        rule = self.completed(SelectiveRule(schedule=self.schedule, gate=gate, threshold=threshold))
        shown = place if place is not None else min(self.starts, key=lambda at: p_values[:, at].max())
        counts = [
            {"n_calibration": len(sample), "answered": int(answered[shown]), "wrong": int(wrong[shown])}
            | ({"leaked": int(sample.leaked.sum())} if sample.leaked is not None else {})
            for sample, (answered, wrong) in zip(samples, tallies, strict=True)
        ]
        hardest = counts[int(p_values[:, shown].argmax())]
        assumptions = (INDEPENDENT, FROZEN, AMONG_ANSWERED, UNSEEN_BY_BACKBONE, NOT_PICKED)
        claim = self.claim(
            samples[0],
            certified=place is not None,
            statement=self.refusal(hardest) if place is None else self.statement(),
            assumptions=() if place is None else assumptions,
            alpha=settings.tolerance,
            threshold=None if place is None else threshold,
            details={"max_error": settings.tolerance, "calibration": counts[0]}
            | ({"samples": counts} if len(counts) > 1 else {}),
        )
        return rule, self.with_flag_bound(rule, claim, calibration, rounding)

    def claim(self, calibration: ExitOutputs, warnings: tuple[str, ...] = (), **parts: Any) -> Claim:
        if self.scope_test is None and self.settings.out_of_scope is None:
            warnings += (NO_SCOPE_TEST,)
        return super().claim(calibration, warnings, **parts)

    def statement(self) -> str:
        opening, percent = with_probability(self.settings.delta), 100 * self.settings.tolerance
        return f"{opening}, at most {percent:.12g}% of the answered rows are wrong."

    def refusal(self, counts: Mapping[str, int]) -> str:
        """Why nothing is answered, from the test that came nearest to passing."""
        settings, repeats = self.settings, ""
        if leaked := counts.get("leaked"):
            repeats = (
                f"Inputs that also fitted the model count as {leaked:,} of the errors. {EITHER_READING} "
            )
        return (
            "Nothing is certified, and no row is answered. The most promising threshold answers "
            f"{counts['answered']:,} of {counts['n_calibration']:,} calibration rows with "
            f"{counts['wrong']:,} errors, which does not show an error within "
            f"{100 * settings.tolerance:.12g}% with probability {1 - settings.delta:g}. {repeats}"
            f"{self.outlook or 'Raise --max_error, or give more calibration rows.'}"
        )
