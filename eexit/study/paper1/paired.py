"""Methods compared on the same role draws, and the main comparison of arXiv 2610.20773 with its plots."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field

from eexit.errors import EexitError
from eexit.methods.baselines import Naive
from eexit.methods.method import Method
from eexit.methods.search import Search
from eexit.metrics.routed import row_figures
from eexit.report.coverage import scale_sizes
from eexit.report.page import COLOURS, MARKERS, as_svg, plotting
from eexit.study.arms import Arm, calibrated
from eexit.study.base import Finding, Plot, Result, Study, Tables
from eexit.study.cells import Draw, SeedOutputs, Shape, at_exits
from eexit.study.inference import MACRO, interval_table, means_by, paired, samples_of, with_macro, worded
from eexit.study.options import Count, located

MOST_COLUMNS = 3


def styles_of(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Past the last colour, the markers shift by one, so that no two methods look alike."""
    return {
        method: {
            "color": COLOURS[place % len(COLOURS)],
            "marker": MARKERS[(place + place // len(COLOURS)) % len(MARKERS)],
        }
        for place, method in enumerate(dict.fromkeys(methods))
    }


def add_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    handles = [figure.axes[0].plot([], [], linestyle="", **style)[0] for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside right center")


def panels(
    titles: Sequence[str], draw: Callable[[Axes, int], None], styles: dict[str, dict[str, Any]]
) -> bytes:
    columns = min(len(titles), 2 if len(titles) == 4 else MOST_COLUMNS)
    rows = -(-len(titles) // columns)
    with plotting(7.5 if columns == 1 else 9, 3.8 if rows == 1 else 2.9 * rows) as figure:
        for place, title in enumerate(titles):
            axes = figure.add_subplot(rows, columns, place + 1)
            axes.set_title(title, fontsize="medium")
            draw(axes, place)
        add_legend(figure, styles)
        return as_svg(figure)


def figure_of(rows: pd.DataFrame, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """One metric's estimates, and the half-widths of their intervals."""
    chosen = rows[rows["metric"] == metric]
    return chosen["estimate"].to_numpy(), (chosen["high"] - chosen["estimate"]).fillna(0).to_numpy()


def size_against_cost(intervals: pd.DataFrame, title: str) -> bytes:
    """One cell's methods, each as a point or as a curve through its swept values."""
    styles = styles_of(intervals["method"])

    def draw(axes: Axes, _: int) -> None:
        for method, rows in intervals.groupby("method", sort=False):
            (cost, across), (size, up) = figure_of(rows, "flops_fraction"), figure_of(rows, "set_size")
            axes.errorbar(cost, size, up, across, linewidth=1, elinewidth=0.6, **styles[method])
        axes.set(xlabel="share of the full model's FLOPs", ylabel="mean set size")
        scale_sizes(axes, list(figure_of(intervals, "set_size")[0]))

    return panels([title], draw, styles)


def coverage_by_cell(replicates: pd.DataFrame, target: float) -> bytes:
    """Figure 1: each cell's mean coverage, with the 10th and 90th percentiles over its replicates."""
    styles, cells = styles_of(replicates["method"]), list(replicates["cell"].unique())

    def draw(axes: Axes, _: int) -> None:
        for place, (method, rows) in enumerate(replicates.groupby("method", sort=False)):
            coverage = rows.groupby("cell", sort=False)["coverage"]
            across = np.arange(len(cells)) + 0.6 * ((place + 0.5) / len(styles) - 0.5)
            axes.vlines(across, coverage.quantile(0.1), coverage.quantile(0.9), styles[method]["color"])
            axes.plot(across, coverage.mean(), linestyle="", **styles[method])
        axes.axhline(target, color="black", linewidth=0.8, linestyle="--")
        axes.set_xticks(range(len(cells)), cells, rotation=25, ha="right", rotation_mode="anchor")
        axes.set(ylabel="coverage of the returned set", xlim=(-0.5, len(cells) - 0.5))

    return panels([""], draw, styles)


def size_against_exits(intervals: pd.DataFrame) -> bytes:
    """Figure 3, for one cell: a panel for each calibration size."""
    styles, sizes = styles_of(intervals["method"]), list(intervals["calibration_rows"].unique())

    def draw(axes: Axes, place: int) -> None:
        panel = intervals[intervals["calibration_rows"] == sizes[place]]
        for method, rows in panel.groupby("method", sort=False):
            axes.errorbar(rows["exits"].unique(), *figure_of(rows, "set_size"), linewidth=1, **styles[method])
        axes.set(xlabel="exits", ylabel="mean set size", xticks=panel["exits"].unique())
        scale_sizes(axes, list(figure_of(panel, "set_size")[0]))

    return panels([f"{size:,} calibration rows" for size in sizes], draw, styles)


def floors_against_rows(floors: pd.DataFrame) -> bytes:
    """For one delta: a panel for each cell."""
    curves = {
        "mean coverage": "mean_coverage",
        "delta quantile": "delta_quantile",
        "Beta floor": "beta_floor",
        "DKW floor": "dkw_floor",
    }
    styles, cells = styles_of(curves), list(floors["cell"].unique())

    def draw(axes: Axes, place: int) -> None:
        rows = floors[floors["cell"] == cells[place]]
        for name, column in curves.items():
            axes.plot(rows["calibration_rows"], rows[column], linewidth=1, **styles[name])
        axes.set(xlabel="calibration rows", ylabel="coverage")

    return panels(cells, draw, styles)


METRICS = ("coverage", "set_size", "flops_fraction", "latency_fraction")
"""Those that get intervals."""
TEXTS = ("calibrated", "status")


@dataclass(frozen=True)
class Point:
    """One arm under one setting of whatever the study sweeps."""

    arm: Arm
    swept: Mapping[str, Any]
    calibration_rows: int
    exits: tuple[int, ...] | None = None

    def narrowed(self, draw: Draw) -> Draw:
        if self.exits is None:
            return draw
        calibration, test = at_exits(draw.calibration, self.exits), at_exits(draw.test, self.exits)
        return replace(draw, calibration=calibration, test=test)


@dataclass(frozen=True)
class Summary:
    means: pd.DataFrame
    intervals: pd.DataFrame
    differences: pd.DataFrame


class PairedStudy(Study):
    swept: ClassVar[tuple[str, ...]] = ()

    methods: dict[str, dict[str, Any]] = Field(min_length=1)
    reference: str | None = None
    """The method that is subtracted from the others; by default the first."""
    settings: dict[str, Any]
    draws: Count
    test_rows: Count | None = None
    macro: bool = False

    def model_post_init(self, context: object) -> None:
        if self.baseline not in [arm.label for arm in self.arms()]:
            raise EexitError(f"reference: {self.baseline} is not one of its methods.")

    @property
    def baseline(self) -> str:
        return self.reference or next(iter(self.methods))

    def arms(self) -> list[Arm]:
        arms = []
        for label, options in self.methods.items():
            with located(f"methods.{label}"):
                arms.append(Arm.of(label, options, self.settings))
        return arms

    def code(self) -> list[type]:
        return [type(self), *(arm.kind for arm in self.arms())]

    @abstractmethod
    def points(self, n_exits: int, n_calibration: int) -> Iterator[Point]: ...

    def check(self, shape: Shape) -> None:
        available = shape.rows["calibration"]
        for point in self.points(len(shape.depths), available):
            if point.calibration_rows > available:
                raise EexitError(
                    f"It needs {point.calibration_rows:,} calibration rows, and the cell has {available:,}."
                )
            with located(f"methods.{point.arm.label}"):
                point.arm.check(shape, point.calibration_rows, point.exits)

    def measure(self, heads: SeedOutputs) -> Tables:
        """Where the roles are fixed the bootstrap resamples test rows, so each row's figures are kept too."""
        pieces, measured, searches = list[Tables](), dict[str, Tables](), dict[str, Search]()
        for point in self.points(heads.n_exits, len(heads.outputs["calibration"])):
            arm = point.arm
            key = repr((arm, point.exits, arm.reads_calibration and point.calibration_rows))
            if key not in measured:
                method = arm.designed(heads, point.calibration_rows, point.exits, searches)
                draws = heads.draws(self.draws, point.calibration_rows, self.test_rows)
                measured[key] = measure_method(method, map(point.narrowed, draws), heads.roles == "fixed")
            labels = {**point.swept, "method": arm.label}
            pieces.append({name: pd.DataFrame(labels | dict(table)) for name, table in measured[key].items()})
        return {name: pd.concat([piece[name] for piece in pieces], ignore_index=True) for name in pieces[0]}

    def summary(self, measured: Tables) -> Summary:
        keys, replicates = [*self.swept, "method"], measured["replicates"]
        macro = self.macro and replicates["cell"].nunique() > 1
        samples = samples_of(replicates, keys, METRICS)
        if "test_rows" in measured:
            samples |= samples_of(measured["test_rows"], keys, METRICS)
        differences, gathered = paired(samples, self.baseline), with_macro if macro else dict
        infeasible = replicates["status"] == "infeasible"
        return Summary(
            means_by(
                replicates.drop(columns=[*TEXTS, "threshold"]).assign(infeasible=infeasible), keys, macro
            ),
            interval_table(gathered(samples), keys, self.level, familywise=False),
            interval_table(gathered(differences), keys, self.level, familywise=True),
        )

    def interval_results(self, summary: Summary) -> list[Result]:
        level, differences = f"{100 * self.level:g}%", summary.differences
        each = f"Means with {level} t-intervals on seed means, one at a time"
        results = [Result("intervals", each, summary.intervals, worded(summary.intervals), folded=True)]
        if len(differences):
            caption = f"Each method minus {self.baseline}, with familywise {level} t-intervals"
            results.append(Result("differences", caption, differences, worded(differences), folded=True))
        return results


def measure_method(method: Method, draws: Iterable[Draw], keep_rows: bool) -> Tables:
    replicates = []
    for draw in draws:
        rule, claim = calibrated(method, draw)
        figures = row_figures(rule, draw.test)
        del (
            figures["exit"],
            figures["expected_depth"],
        )  # Cells differ in depth, so the tables give its fraction.
        record = {
            "draw": draw.number,
            "calibrated": claim.method,
            "certified": claim.certified,
            "status": str(claim.details.get("status", "")),
            "threshold": claim.threshold,
            "exits_read": len(rule.schedule),
        }
        replicates.append(record | {name: float(values.nanmean()) for name, values in figures.items()})
    tables = {"replicates": pd.DataFrame(replicates)}
    if keep_rows:
        by_row = {name: figures[name].numpy() for name in METRICS if name in figures}
        tables["test_rows"] = pd.DataFrame(by_row).reset_index(names="row")
    return tables


def shown_means(means: pd.DataFrame, keys: Sequence[str], figures: Sequence[str] = METRICS) -> pd.DataFrame:
    """The main figures, and in words whether a method's runs had a guarantee."""
    words = [guarantee(*shares) for shares in zip(means["certified"], means["infeasible"], strict=True)]
    columns = [name for name in (*keys, *figures) if name in means and means[name].notna().any()]
    return means[columns].assign(guarantee=words)


def guarantee(certified: float, infeasible: float) -> str:
    if infeasible:
        return "infeasible" if infeasible == 1 else f"infeasible in {infeasible:.0%} of runs"
    return {0: "none", 1: "certified"}.get(certified) or f"certified in {certified:.0%} of runs"  # type: ignore[call-overload]


def headline_cells(table: pd.DataFrame) -> list[str]:
    """The macro average if there is one, and otherwise every cell."""
    cells = list(table["cell"].unique())
    return [MACRO] if MACRO in cells else cells


METHODS_BY_CELL = 3
MIRRORED = {
    "low": "high",
    "high": "low",
    "bootstrap_low": "bootstrap_high",
    "bootstrap_high": "bootstrap_low",
}


class Comparison(PairedStudy):
    about = "Every method sees the same heads and the same calibration and test rows."

    calibration_rows: Count | None = None
    macro: bool = True
    show: tuple[str, ...] = ()
    """Further columns of means.csv for the page."""

    def points(self, n_exits: int, n_calibration: int) -> Iterator[Point]:
        return (Point(arm, {}, self.calibration_rows or n_calibration) for arm in self.arms())

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        summary = self.summary(measured)
        return [
            *self.mean_results(summary.means),
            *self.selection_gaps(summary),
            *self.plots(measured["replicates"], summary.intervals),
            *self.interval_results(summary),
        ]

    def mean_results(self, means: pd.DataFrame) -> list[Result]:
        by_cell, figures = means[means["cell"] != MACRO], (*METRICS, *self.show)
        has_macro = len(by_cell) < len(means)
        shown = shown_means(by_cell, ["cell", "method"], figures)
        results = [Result("means", "Means by cell", by_cell, shown, folded=has_macro)]
        if not has_macro:
            return results
        coverage = by_cell.groupby("method")["coverage"].agg(least_coverage="min", most_coverage="max")
        macro = means[means["cell"] == MACRO].drop(columns="cell").join(coverage, on="method")
        shown = shown_means(macro, ["method"], (*figures, *coverage))
        return [Result("macro", "Averages over the cells", macro, shown), *results]

    def selection_gaps(self, summary: Summary) -> list[Result]:
        """Equation (7): how much more often the naive rule misses than the reference."""
        naive, differences = [arm.label for arm in self.arms() if arm.kind is Naive], summary.differences
        gaps = differences[differences["method"].isin(naive) & (differences["metric"] == "coverage")]
        if gaps.empty:
            return []
        flipped = {name: -gaps[MIRRORED.get(name, name)] for name in ("estimate", *MIRRORED)}
        gaps = gaps.assign(metric="selection_gap", **flipped)
        caption = (
            f"Selection gaps, with familywise {100 * self.level:g}% intervals: t, then the paper's bootstrap"
        )
        return [Result("selection_gaps", caption, gaps, worded(gaps, bootstrap=True))]

    def plots(self, replicates: pd.DataFrame, intervals: pd.DataFrame) -> Iterator[Plot]:
        first, alpha = list(self.methods)[:METHODS_BY_CELL], self.arms()[0].settings.alpha
        yield Plot(
            "coverage",
            "Mean coverage, with its 10th to 90th percentiles over seeds and draws. The line is the target.",
            coverage_by_cell(replicates[replicates["method"].isin(first)], 1 - alpha),
        )
        for number, cell in enumerate(headline_cells(intervals), 1):
            yield Plot(
                f"size_and_cost_{number}",
                "Lower and further left is better, among methods that reach the target coverage.",
                size_against_cost(intervals[intervals["cell"] == cell], cell),
            )
