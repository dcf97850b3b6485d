"""The generalisation gap in arXiv 2604.15764: how it follows exit entropy, and how tight its bounds are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import cycle
from typing import Any

import numpy as np
import torch
from pandas import DataFrame
from pydantic import Field
from scipy import stats

from eexit.bounds.reliability import calibration_error
from eexit.conformal.outputs import Chunk
from eexit.methods.routing import route
from eexit.methods.settings import ExitRuleSettings, SignalKind
from eexit.report.page import MARKERS, Paragraph, as_svg, plotting
from eexit.study.base import Finding, Plot, Result, Tables
from eexit.study.cells import SeedOutputs
from eexit.study.inference import spread, t_intervals
from eexit.study.paper2.trials import (
    TERM,
    ExitRuleStudy,
    Trial,
    decimals,
    gap_columns,
    over_seeds,
    percent,
    status,
    tested,
)

PREDICTORS = {"exit_entropy": "H(D), nats", "expected_depth": "E[D], blocks"}
POOLED = (
    "A point is one cell and threshold, averaged over seeds. Fisher's interval and p take the points as "
    "independent, and those of one cell are not. The slopes compare thresholds on the same heads and rows, "
    "and their intervals are over seeds."
)


class GapEntropy(ExitRuleStudy):
    about = "Whether the gap rises with H(D), across the cells and within each."

    title: str = "Gap against exit entropy"
    signal: SignalKind = "entropy"
    thresholds: list[float] = Field(default=[0.3, 0.5, 0.7], min_length=1, max_length=1000)

    def rules(self) -> Mapping[str, ExitRuleSettings]:
        return {
            f"{self.signal} {value:g}": ExitRuleSettings(self.signal, threshold=value)
            for value in sorted(self.thresholds)
        }

    def summarise(self, measured: Tables, cells: DataFrame) -> Sequence[Finding]:
        points = over_seeds(measured["seeds"], ["cell", "rule"])
        pooled = [
            {"predictor": name} | correlation(points[name], points["gap"], self.level) for name in PREDICTORS
        ]
        return [
            scatter(points),
            Result("correlations", "Across all cells and thresholds", DataFrame(pooled)),
            Result(
                "slopes", "Within each cell: the gap's slope in H(D)", slopes(measured["seeds"], self.level)
            ),
            Paragraph(POOLED, "note"),
            Result("points", "The points", points, points[["cell"]].assign(**gap_columns(points)), True),
        ]


def varies(values: Any) -> bool:
    return spread(np.asarray(values, dtype=float)) > 0


def correlation(predictor: Any, gaps: Any, level: float) -> dict[str, float]:
    """Pearson's r with Fisher's interval, and Spearman's for the claim that the gap is monotone."""
    figures = [math.nan] * 5
    if len(gaps) > 2 and varies(predictor) and varies(gaps):
        pearson, spearman = stats.pearsonr(predictor, gaps), stats.spearmanr(predictor, gaps)
        figures = [pearson.statistic, *pearson.confidence_interval(level), pearson.pvalue, spearman.statistic]
    return {"points": len(gaps)} | dict(zip(("r", "low", "high", "p", "spearman"), figures, strict=True))


def slope(rows: DataFrame) -> float:
    entropies = rows["exit_entropy"]
    return float(np.cov(entropies, rows["gap"])[0, 1] / entropies.var()) if varies(entropies) else math.nan


def slopes(seeds: DataFrame, level: float) -> DataFrame:
    """A least-squares slope for each seed, and familywise t-intervals on each cell's mean."""
    family = {
        cell: np.array([slope(one) for _, one in rows.groupby("seed")])
        for cell, rows in seeds.groupby("cell", sort=False)
    }
    return DataFrame(
        {"cell": cell, "slope": found.estimate, "low": found.low, "high": found.high}
        for cell, found in t_intervals(family, level).items()
    )


def scatter(points: DataFrame) -> Plot:
    with plotting(9, 3.8) as figure:
        panels = figure.subplots(1, len(PREDICTORS), sharey=True)
        for axes, (name, label) in zip(panels, PREDICTORS.items(), strict=True):
            markers = cycle(MARKERS[:-1])  # Out of step with the colours, so that many cells differ.
            for (_, rows), marker in zip(points.groupby("cell", sort=False), markers, strict=False):
                axes.plot(rows[name], 100 * rows["gap"], marker=marker, linewidth=1)
            axes.set_xlabel(label)
        panels[0].set_ylabel("Test error less train error, %")
        figure.legend(panels[0].lines, points["cell"].unique(), loc="outside right upper")
        return Plot(
            "gap_entropy", "The gap against H(D) and E[D]. A line joins a cell's thresholds.", as_svg(figure)
        )


COMPARISONS = (
    ("depth_unaware", "equation_8"),
    ("depth_unaware", "theorem_1"),
    ("theorem_1", "theorem_3"),
    ("equation_8", "clopper_pearson"),
)
"""Terms on the calibration rows. Only the second pair differs by H(D) alone: the first also drops the KL."""
PLOTTED = {
    ("calibration", "equation_8"): "Equation (8), calibration rows",
    ("train", "equation_8"): "(8), train rows: not certified",
    ("train", "equation_2"): "(2), train rows: not certified",
}
SAMPLING = "Seeds share their test rows. The test error's standard error is in summary.csv."


class Tightness(ExitRuleStudy):
    about = "How far each model's test error lies above its train error, beside what the paper's bounds add."

    title: str = "Gap, bound and tightness"
    rule: ExitRuleSettings = ExitRuleSettings()

    def rules(self) -> Mapping[str, ExitRuleSettings]:
        return {self.rule.signal or "entropy": self.rule}

    def measure(self, heads: SeedOutputs) -> Tables:
        trial = self.trial(heads, self.rule)
        figures = trial.figures() | {"ece": routed_calibration_error(trial)}
        bounds = [
            asdict(result) | {"test_error": figures["test_error"], "gap": figures["gap"]}
            for role in trial.seen
            for result in trial.results(role)
            if result.value is not None
        ]
        return {"seeds": DataFrame([figures]), "seed_bounds": DataFrame(bounds)}

    def summarise(self, measured: Tables, cells: DataFrame) -> Sequence[Finding]:
        summary = over_seeds(measured["seeds"], ["cell"]).join(cells[["task", "model"]], on="cell")
        shown = {"Task": summary["task"], "Model": summary["model"]} | gap_columns(summary)
        shown["ECE, %"] = percent(summary, "ece")
        bounds = every_bound(measured["seed_bounds"])
        return [
            Result("summary", "By model and task (Tables III and IV)", summary, DataFrame(shown)),
            Paragraph(f"{TERM} {SAMPLING}", "note"),
            tightness_plot(bounds.table),
            bounds,
            tested(differences(measured["seed_bounds"]), self.level),
        ]


def routed_calibration_error(trial: Trial) -> float:
    """The ECE of the returned label, at the exit that each test row takes."""

    def at_exit_taken(chunk: Chunk) -> torch.Tensor:
        exits = route(trial.rule, chunk.logits, chunk.rows).exit
        return chunk.logits[torch.arange(len(exits)), exits, None]

    return float(calibration_error(trial.test.gather(at_exit_taken), trial.test.labels))


def every_bound(seeds: DataFrame) -> Result:
    """A value below the test error is evidence against the bound."""
    keys = ["cell", "role", "name"]
    table = over_seeds(seeds.assign(below_test_error=seeds["value"] < seeds["test_error"]), keys)
    table = table.join(seeds.groupby(keys)["reason"].first(), on=keys)
    shown = {
        "Cell": table["cell"],
        "Rows": table["role"],
        "Bound": table["name"],
        "Term, %": percent(table, "term"),
        "Error plus term, %": percent(table, "value"),
        "Test error, %": percent(table, "test_error"),
        "Seeds with the bound below it, %": decimals(100 * table["below_test_error"], 0),
        "Tightness": decimals(table["tightness"]),
        "Status": status(table),
    }
    return Result("bounds", "Every bound, on calibration and train rows", table, DataFrame(shown), True)


def differences(seeds: DataFrame) -> dict[tuple[str, str], np.ndarray]:
    found = {}
    for cell, rows in seeds[seeds["role"] == "calibration"].groupby("cell", sort=False):
        terms = rows.pivot(index="seed", columns="name", values="term")
        terms["gap"] = rows.groupby("seed")["gap"].first()
        for first, second in (("equation_8", "gap"), *COMPARISONS):
            if first in terms and second in terms:
                found[str(cell), f"{first} less {second}"] = (terms[first] - terms[second]).to_numpy()
    return found


def tightness_plot(bounds: DataFrame) -> Plot:
    cells = list(bounds["cell"].unique())
    ratios = bounds.pivot(index="cell", columns=["role", "name"], values="tightness").loc[cells]
    with plotting(height=1.4 + 0.45 * len(cells)) as figure:
        axes, places = figure.subplots(), np.arange(len(cells))
        for number, (name, label) in enumerate(PLOTTED.items()):
            axes.barh(places + 0.27 * (number - 1), ratios[name].fillna(0), 0.27, label=label)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_yticks(places, cells)
        axes.invert_yaxis()
        axes.set_xlabel("The term over the gap (no bar unless the gap is positive)")
        figure.legend(loc="outside upper center", ncols=len(PLOTTED))
        return Plot(
            "tightness", "Tightness by cell. Left of the dashed line, the gap is larger.", as_svg(figure)
        )
