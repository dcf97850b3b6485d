"""Exit policies in arXiv 2604.15764: signals compared, and ways to select their threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from pandas import DataFrame, concat
from pydantic import Field

from eexit.errors import EexitError
from eexit.methods.settings import ExitRuleSettings, Selection, SignalKind
from eexit.report.page import Paragraph
from eexit.study.base import Finding, Result, Tables
from eexit.study.cells import SeedOutputs, take
from eexit.study.options import Count
from eexit.study.paper2.trials import (
    TERM,
    ExitRuleStudy,
    against,
    decimals,
    gap_columns,
    over_seeds,
    percent,
    tested,
    with_deviation,
)

POLICIES = {
    "aggressive": ExitRuleSettings(threshold=0.7),
    "moderate": ExitRuleSettings(threshold=0.5),
    "conservative": ExitRuleSettings(threshold=0.3),
    "full_depth": ExitRuleSettings(threshold=0.0),
}
SPEED_UP = "The speed-up is the paper's: all blocks over E[D]. It is not a time."


class PolicyAblation(ExitRuleStudy):
    about = "What the exit policy does to the gap, the bound and the depth."

    title: str = "Exit policies"
    policies: dict[str, ExitRuleSettings] = Field(default=POLICIES, min_length=1)
    baseline: str = "full_depth"
    """The policy that the others are tested against."""

    def model_post_init(self, context: object) -> None:
        if self.baseline not in self.policies:
            raise EexitError(
                f"baseline: {self.baseline} is none of the policies: {', '.join(self.policies)}."
            )

    def rules(self) -> Mapping[str, ExitRuleSettings]:
        return self.policies

    def summarise(self, measured: Tables, cells: DataFrame) -> Sequence[Finding]:
        summary = over_seeds(measured["seeds"], ["cell", "rule"])
        summary["speed_up"] = 1 / summary["depth_fraction"]
        shown = {"Cell": summary["cell"], "Policy": summary["rule"]} | gap_columns(summary)
        shown["Speed-up"] = decimals(summary["speed_up"], 1)
        return [
            Result("summary", "By policy (Table VI)", summary, DataFrame(shown)),
            Paragraph(f"{TERM} {SPEED_UP}", "note"),
            tested(against(measured["seeds"], self.baseline, ["gap", "test_error"]), self.level),
        ]


SELECTIONS: tuple[Selection, ...] = ("validation", "bound", "sound_bound")
PAPER_RANGE = [hundredths / 100 for hundredths in range(30, 71, 2)]
"""The paper lists no candidates. These span its three policies, and every threshold in its table."""
RULES = (
    "validation takes the least design error, and few_validation the same on {rows} design rows at most. "
    "bound is Algorithm 1 on the train rows, whose objective is NOT CERTIFIED as a bound on the error. "
    "sound_bound minimises equation (8) on the calibration rows. Test rows choose nothing."
)


class ThresholdSelection(ExitRuleStudy):
    about = "Whether a threshold chosen by the bound is as accurate as one tuned on held-out rows."

    title: str = "Threshold selection"
    signal: SignalKind = "entropy"
    candidates: list[float] | Literal["all"] = Field(default=PAPER_RANGE)
    """all is the signal's own grid, which includes never exiting."""
    threshold: float | None = None
    """The fixed rule's; by default the signal's own."""
    few_rows: Count = 50

    def rules(self) -> Mapping[str, ExitRuleSettings]:
        candidates = None if self.candidates == "all" else self.candidates
        selected = {str(name): ExitRuleSettings(self.signal, name, None, candidates) for name in SELECTIONS}
        return selected | {"fixed": ExitRuleSettings(self.signal, threshold=self.threshold)}

    def measure(self, heads: SeedOutputs) -> Tables:
        assert heads.design is not None
        few = take(heads.design, torch.arange(min(self.few_rows, len(heads.design))))
        scarce = replace(heads, outputs={**heads.outputs, "design": few})
        tuned = self.trial(scarce, self.rules()["validation"]).figures()
        return {
            "seeds": concat(
                [super().measure(heads)["seeds"], DataFrame([{"rule": "few_validation"} | tuned])]
            )
        }

    def summarise(self, measured: Tables, cells: DataFrame) -> Sequence[Finding]:
        seeds = measured["seeds"]
        tuned = seeds[seeds["rule"] == "validation"].set_index(["cell", "seed"])["test_error"].rename("tuned")
        excess = seeds["test_error"] - seeds.join(tuned, on=["cell", "seed"])["tuned"]
        summary = over_seeds(seeds.assign(excess_error=excess), ["cell", "rule"])
        shown = {
            "Cell": summary["cell"],
            "Selection": summary["rule"],
            "Threshold": with_deviation(summary, "threshold", 1, 2),
            "E[D]": decimals(summary["expected_depth"], 1),
            "Test error, %": percent(summary, "test_error"),
            "Above validation's, %": percent(summary, "excess_error"),
        }
        return [
            Result("summary", "By selection (Table VII)", summary, DataFrame(shown)),
            Paragraph(RULES.format(rows=self.few_rows), "note"),
            tested(against(seeds, "bound", ["test_error"]), self.level),
        ]
