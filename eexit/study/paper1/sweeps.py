"""The comparison of arXiv 2610.20773 as one thing varies: a setting, or the shares of the groups."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods.base import Rule
from eexit.methods.search.choices import fixed_schedule
from eexit.methods.settings import ScheduleSettings
from eexit.metrics.routed import row_figures
from eexit.study.arms import Arm, calibrated
from eexit.study.base import Finding, Plot, Result, Study, Tables
from eexit.study.cells import SeedOutputs, Shape
from eexit.study.inference import interval_table, means_by, paired, samples_of, worded
from eexit.study.options import Count, Rising
from eexit.study.paper1.paired import (
    METRICS,
    PairedStudy,
    Point,
    headline_cells,
    shown_means,
    size_against_cost,
    size_against_exits,
)


class Frontier(PairedStudy):
    about = (
        "A method with a budget on set size is swept over budgets, and one that searches over caps on FLOPs. "
        "Only pathwise keeps one threshold for its whole curve."
    )
    swept = ("option", "value")

    budgets: Annotated[tuple[Count, ...], Rising] = (1, 2, 4, 8, 16)
    max_flops: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Rising] = (
        0.4,
        0.55,
        0.7,
        0.85,
        1.0,
    )
    calibration_rows: Count | None = None

    def sweep(self, arm: Arm) -> tuple[str, Sequence[float]]:
        """A method that sets its own budget or cap stays there."""
        if caps := arm.settings.caps:
            return next((name, [cap]) for name, cap in caps.items())
        if "budget" not in self.methods[arm.label]:
            if arm.reads("budget"):
                return "budget", self.budgets
            if arm.reads("max_flops"):
                return "max_flops", self.max_flops
        return "budget", [arm.settings.budget]

    def points(self, n_exits: int, n_calibration: int) -> Iterator[Point]:
        for arm in self.arms():
            option, values = self.sweep(arm)
            for value in values:
                swept = {"option": option, "value": value}
                yield Point(arm.changed(**{option: value}), swept, self.calibration_rows or n_calibration)

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        summary = self.summary(measured)
        means, intervals = summary.means, summary.intervals
        caption = "Lower and further left is better. Bars are t-intervals on seed means."
        plots = [
            Plot(f"frontier_{number}", caption, size_against_cost(intervals[intervals["cell"] == cell], cell))
            for number, cell in enumerate(headline_cells(intervals), 1)
        ]
        worded = means.assign(value=means["value"].map("{:g}".format))
        shown = shown_means(worded, ["cell", "method", *self.swept], (*METRICS, "empty_rate"))
        return [*plots, Result("means", "Every point", means, shown), *self.interval_results(summary)]


class Grid(PairedStudy):
    about = (
        "Evenly spaced exits of the same heads, against nested samples of the calibration rows. "
        "Each method is designed anew at every point."
    )
    swept = ("calibration_rows", "exits")

    exits: Annotated[tuple[Count, ...], Rising] = (4, 8, 12, 24)
    calibration_rows: Annotated[tuple[Count, ...], Rising] = (50, 100, 200, 500, 1000, 2000)

    def points(self, n_exits: int, n_calibration: int) -> Iterator[Point]:
        if self.exits[-1] > n_exits:
            raise EexitError(f"exits goes up to {self.exits[-1]}, and the cell has {n_exits}.")
        for rows, count, arm in product(self.calibration_rows, self.exits, self.arms()):
            exits = fixed_schedule(ScheduleSettings("even", count), n_exits)
            yield Point(arm, {"calibration_rows": rows, "exits": count}, rows, exits)

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        summary = self.summary(measured)
        means, intervals = summary.means, summary.intervals
        plots = [
            Plot(
                f"grid_{number}",
                f"Mean set size on {cell}.",
                size_against_exits(intervals[intervals["cell"] == cell]),
            )
            for number, cell in enumerate(headline_cells(intervals), 1)
        ]
        texts = means["set_size"].map("{:.2f}\N{NO-BREAK SPACE}/\N{NO-BREAK SPACE}".format)
        texts += means["flops_fraction"].map("{:.2f}".format)
        shown = means.assign(text=texts).pivot_table(
            "text", ["cell", *self.swept], "method", "first", sort=False
        )
        table = Result("means", "Mean set size / share of FLOPs", means, shown.reset_index())
        return [*plots, table, *self.interval_results(summary)]


DIFFICULTIES = ("unsure", "middling", "confident")
SHIFTED = ("coverage", "set_size", "flops_fraction")
SHIFT_METRICS = ("hardest_coverage", *(f"shifted_{name}" for name in SHIFTED))


class GroupShift(Study):
    about = (
        "The hardest group is the one that pathwise sets cover least on the design rows. Its test rows are "
        "given more weight, and nothing changes within a group."
    )

    groups: Literal["label", "difficulty", "column"] = "label"
    """difficulty: thirds of the first exit's confidence on the design rows. column: the data's groups."""
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 3.0
    settings: dict[str, Any]
    draws: Count

    def model_post_init(self, context: object) -> None:
        self.arms()

    def arms(self) -> list[Arm]:
        mondrian = "mondrian_label" if self.groups == "label" else "mondrian_group"
        return [Arm.of("pathwise", {"plain": True}, self.settings), Arm.of(mondrian, {}, self.settings)]

    def check(self, shape: Shape) -> None:
        if "design" not in shape.rows:
            raise EexitError("The hardest group is found on the design role, and there is none.")
        for arm in self.arms():
            arm.check(
                replace(shape, has_groups=shape.has_groups or self.groups != "column"),
                shape.rows["calibration"],
            )

    def measure(self, heads: SeedOutputs) -> Tables:
        heads, replicates = self.grouped(heads), []
        methods = [arm.designed(heads, len(heads.outputs["calibration"])) for arm in self.arms()]
        assert heads.design is not None
        hardest = hardest_group(methods[0].calibrate(heads.design)[0], heads.design)
        for draw in heads.draws(self.draws):
            inside = is_in(draw.test, hardest)
            counts = {
                "hardest_calibration_rows": int(is_in(draw.calibration, hardest).sum()),
                "hardest_test_rows": int(inside.sum()),
            }
            for method in methods:
                figures = row_figures(calibrated(method, draw)[0], draw.test)
                labels = {"method": method.name, "draw": draw.number, "hardest": hardest}
                replicates.append(labels | counts | self.shifted(figures, inside))
        return {"replicates": pd.DataFrame(replicates)}

    def grouped(self, heads: SeedOutputs) -> SeedOutputs:
        if self.groups == "column":
            return heads
        thirds = first_confidence(heads.outputs["design"]).quantile(torch.tensor([1, 2]).double() / 3)
        outputs = {role: rows for role, rows in heads.outputs.items() if role != "train"}
        for role, rows in outputs.items():
            if self.groups == "label":
                names = dict(enumerate(rows.label_names or ()))
                groups = [names.get(label, str(label)) for label in rows.labels.tolist()]
            else:
                groups = np.take(
                    DIFFICULTIES, torch.bucketize(first_confidence(rows), thirds).numpy()
                ).tolist()
            outputs[role] = replace(rows, rows=Rows(rows.rows.keys, groups))
        return replace(heads, outputs=outputs)

    def shifted(self, figures: dict[str, Tensor], inside: Tensor) -> dict[str, float]:
        weights = 1 + (self.weight - 1) * inside.double()
        return {
            "coverage": float(figures["coverage"].mean()),
            "hardest_coverage": float(figures["coverage"][inside].mean()),
            **{f"shifted_{name}": float(figures[name] @ weights / weights.sum()) for name in SHIFTED},
        }

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        replicates = measured["replicates"]
        gains = paired(samples_of(replicates, ["method"], SHIFT_METRICS), "pathwise")
        differences = interval_table(gains, ["method"], self.level, familywise=True)
        caption = f"Mondrian minus pathwise, with familywise {100 * self.level:g}% t-intervals"
        means = means_by(replicates, ["method"], macro=False)
        return [
            Result(
                "means", f"Groups by {self.groups}, the hardest at {self.weight:g} times its weight", means
            ),
            Result("differences", caption, differences, worded(differences), folded=True),
        ]


def first_confidence(outputs: ExitOutputs) -> Tensor:
    return outputs.gather(lambda chunk: chunk.logits[:, 0].softmax(-1, dtype=torch.float64).amax(-1))


def hardest_group(rule: Rule, design: ExitOutputs) -> str:
    covered = pd.Series(row_figures(rule, design)["coverage"].numpy())
    return str(covered.groupby(np.array(design.rows.groups)).mean().idxmin())


def is_in(outputs: ExitOutputs, group: str) -> Tensor:
    return torch.from_numpy(np.array(outputs.rows.groups) == group)
