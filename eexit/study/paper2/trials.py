"""What the studies of arXiv 2604.15764 share: one exit rule tried on one seed, and means over seeds."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from pandas import DataFrame, Series
from pydantic import Field

from eexit.bounds import published
from eexit.bounds.published import tightness
from eexit.bounds.results import Complexity, Observed, PublishedResult, as_published
from eexit.conformal.outputs import ExitOutputs
from eexit.errors import EexitError
from eexit.methods.base import Rule
from eexit.methods.search import design_method
from eexit.methods.settings import ExitRuleSettings, MethodSettings
from eexit.methods.signals import ROUTERS, Entropy
from eexit.metrics.error_bounds import observe, route_role, scheduled
from eexit.metrics.routed import measure
from eexit.study.base import Result, Study, Tables
from eexit.study.cells import SeedOutputs, Shape
from eexit.study.inference import paired_tests, t_intervals
from eexit.study.options import Share


@dataclass(frozen=True)
class Trial:
    rule: Rule
    threshold: float
    test: ExitOutputs
    seen: Mapping[str, Observed]
    """For the calibration and train roles."""
    complexity: Complexity
    delta: float

    def results(self, role: str) -> list[PublishedResult]:
        """The paper's results on a role, then Clopper-Pearson's bound wherever that holds."""
        seen = self.seen[role]
        results = as_published(seen, scheduled(self.complexity, self.rule, role), self.delta)
        if isinstance(seen.proven, str):
            return results
        return [
            *results,
            PublishedResult("clopper_pearson", role, seen.proven - seen.error, seen.proven, True, None),
        ]

    def figures(self) -> dict[str, Any]:
        """The paper's protocol: depths on the test rows, and the bound's term from the calibration rows."""
        metrics, train = measure(self.rule, self.test), self.seen["train"]
        error, found = 1 - metrics["accuracy"], {one.name: one for one in self.results("calibration")}
        variance = error * (1 - error) / len(self.test)
        return {
            "threshold": self.threshold,
            "expected_depth": metrics["expected_depth"],
            "exit_entropy": metrics["exit_entropy"],
            "depth_fraction": metrics["depth_fraction"],
            "flops_fraction": metrics["flops_fraction"],
            "train_error": train.error,
            "test_error": error,
            "test_standard_error": math.sqrt(variance),
            "gap": published.observed_gap(error, train.error),
            "term": found["equation_8"].term,
            "certified": found["equation_8"].certified,
        }


class ExitRuleStudy(Study):
    """A study of rules that return one label. The roles stay as the cell divides them."""

    delta: Share = 0.05
    binary_scale: float = Field(default=0.8, gt=0, allow_inf_nan=False)
    """Multiplies entropy thresholds where there are two labels, as the paper does for its text tasks."""

    @abstractmethod
    def rules(self) -> Mapping[str, ExitRuleSettings]:
        """Each rule by the name that the tables give it."""

    def check(self, shape: Shape) -> None:
        if "train" not in shape.rows:
            raise EexitError("The gap needs the train role's outputs. Add train_logits and train_labels.")
        for name, rule in self.rules().items():
            rule.check_selection()
            if (rule.selection == "validation" or rule.signal in ROUTERS) and "design" not in shape.rows:
                raise EexitError(f"The rule {name} needs a design role. Add design_logits and design_labels.")

    def measure(self, heads: SeedOutputs) -> Tables:
        rows = [{"rule": name} | self.trial(heads, rule).figures() for name, rule in self.rules().items()]
        return {"seeds": DataFrame(rows)}

    def scaled(self, rule: ExitRuleSettings, n_labels: int) -> ExitRuleSettings:
        if n_labels != 2 or rule.signal not in (None, "entropy"):
            return rule
        if rule.selection == "fixed":
            threshold = Entropy.default if rule.threshold is None else rule.threshold
            return replace(rule, threshold=threshold * self.binary_scale)
        return replace(rule, candidates=rule.candidates and [self.binary_scale * c for c in rule.candidates])

    def trial(self, heads: SeedOutputs, given: ExitRuleSettings) -> Trial:
        outputs, calibration = heads.outputs, heads.outputs["calibration"]
        settings = MethodSettings(
            method="exit_rule", delta=self.delta, exit_rule=self.scaled(given, calibration.n_labels)
        )
        method = design_method(settings, heads.design, heads.n_exits, len(calibration))
        rule, claim = method.with_roles(outputs.get("train"), outputs.get("design")).certify(calibration)
        choices = method.calibration_choices(calibration.n_labels)
        keys = {role: rows.rows.keys for role, rows in outputs.items()}
        sizes = {"calibration": len(calibration), "train": heads.n_train or len(outputs["train"])}
        seen = {
            role: observe(
                route_role(role, rule, outputs, keys, choices), rule, calibration.costs.depths, n, self.delta
            )
            for role, n in sizes.items()
        }
        complexity = heads.complexity or Complexity()
        return Trial(rule, claim.details["setting"], outputs["test"], seen, complexity, self.delta)


SPREAD = ("threshold", "test_error", "excess_error", "gap", "term")
PLUS_MINUS = "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}"
TERM = (
    "The gap is the test error less the train error. The term is what equation (8) adds to the error on the "
    "calibration rows, and tightness is the mean term over the mean gap, where that is positive. A certified "
    "term bounds the error from the calibration error. It does not bound the gap."
)
TESTS = "Paired t-tests over seeds, with Bonferroni over this table's rows"


def over_seeds(seeds: DataFrame, by: Sequence[str]) -> DataFrame:
    """Each figure's mean, some standard deviations, and tightness. Certified means for every seed."""
    groups = seeds.drop(columns="seed").groupby(list(by), sort=False)
    deviations = groups[[name for name in SPREAD if name in seeds]].std().add_suffix("_deviation")
    means = groups.mean(numeric_only=True).assign(certified=groups["certified"].all())
    means["tightness"] = list(map(tightness, means["term"], means["gap"]))
    return means.join(deviations).reset_index()


def with_deviation(table: DataFrame, column: str, scale: float, places: int) -> list[str]:
    """As the paper prints it: the mean, and the standard deviation over seeds if there is one."""
    deviations = table.get(f"{column}_deviation", Series(np.nan, table.index))
    return [
        f"{scale * mean:z.{places}f}"
        + ("" if np.isnan(deviation) else f"{PLUS_MINUS}{scale * deviation:.{places}f}")
        for mean, deviation in zip(table[column], deviations, strict=True)
    ]


def percent(table: DataFrame, column: str) -> list[str]:
    return with_deviation(table, column, 100, 1)


def decimals(values: Series, places: int = 2) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.{places}f}" for value in values]


def status(table: DataFrame) -> Series:
    return table["certified"].map({True: "certified", False: "NOT CERTIFIED"})


def gap_columns(table: DataFrame) -> dict[str, Sequence[str] | Series]:
    """The columns that Tables IV and VI share."""
    return {
        "Threshold": decimals(table["threshold"]),
        "E[D]": decimals(table["expected_depth"], 1),
        "H(D)": decimals(table["exit_entropy"]),
        "Test error, %": percent(table, "test_error"),
        "Gap, %": percent(table, "gap"),
        "Term, %": percent(table, "term"),
        "Status": status(table),
        "Tightness": decimals(table["tightness"]),
    }


def against(seeds: DataFrame, baseline: str, figures: Sequence[str]) -> dict[tuple[str, str], np.ndarray]:
    """By cell and comparison, [seeds]: each other rule's figure less the baseline rule's."""
    differences = {}
    for cell, rows in seeds.groupby("cell", sort=False):
        for figure in figures:
            wide = rows.pivot(index="seed", columns="rule", values=figure)
            for rule in (rule for rule in rows["rule"].unique() if rule != baseline):
                name = f"{figure.replace('_', ' ')}: {rule} less {baseline}"
                differences[str(cell), name] = (wide[rule] - wide[baseline]).to_numpy()
    return differences


def tested(differences: Mapping[tuple[str, str], np.ndarray], level: float) -> Result:
    tests, intervals = paired_tests(differences), t_intervals(differences, level)
    rows = [
        {"cell": key[0], "comparison": key[1]}
        | asdict(tests[key])
        | {"low": intervals[key].low, "high": intervals[key].high}
        for key in differences
    ]
    columns = ["cell", "comparison", "difference", "low", "high", "t", "p", "adjusted_p", "cohens_d"]
    return Result("tests", TESTS, DataFrame(rows, columns=columns), folded=True)
