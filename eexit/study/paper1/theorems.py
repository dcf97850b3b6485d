"""Checks of the floors (Proposition 1; Tables 6, 7 and 15) and of the path's cost (Theorem 2; Table 3)."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd

from eexit.conformal.floors import beta_floor, dkw_floor
from eexit.conformal.ranks import conformal_rank
from eexit.errors import EexitError
from eexit.methods.diagnostics import theorem_2
from eexit.methods.pathwise import Pathwise, PathwiseRule
from eexit.report.page import Paragraph
from eexit.study.arms import Arm, calibrated
from eexit.study.base import Finding, Plot, Result, Study, Tables
from eexit.study.cells import Draw, SeedOutputs, Shape
from eexit.study.inference import means_by
from eexit.study.options import Count, Rising, Share
from eexit.study.paper1.paired import floors_against_rows

ROUNDING = 1e-9
PATH_COST_COLUMNS = (
    "t_star",
    "exceeding_share",
    "order_gap",
    "slope_sum",
    "right_side",
    "observed_inflation",
    "ratio",
    "early_peak_rate",
    "excess_q95",
)


class PathStudy(Study):
    """A study of the pathwise method as published, under the shared settings."""

    settings: dict[str, Any]

    def model_post_init(self, context: object) -> None:
        self.arm()

    def arm(self) -> Arm:
        arm = Arm.of("pathwise", {"plain": True}, self.settings)
        if arm.settings.guarantee != "marginal":
            raise EexitError("The theorems are about the usual rank, so leave out settings.guarantee.")
        return arm


class Floors(PathStudy):
    about = (
        "A cell's calibration and test rows stand for the population. Calibration sets are drawn from it "
        "with replacement, so the terminal set's coverage under each is exact. A returned set covers no less."
    )

    calibration_rows: Annotated[tuple[Count, ...], Rising] = (200, 500, 1500)
    deltas: Annotated[tuple[Share, ...], Rising] = (0.01, 0.05, 0.1)
    calibrations: Count = 800
    """For each seed and size."""

    def check(self, shape: Shape) -> None:
        self.arm().check(shape, self.calibration_rows[0])

    def measure(self, heads: SeedOutputs) -> Tables:
        method, frames = self.arm().designed(heads, self.calibration_rows[0]), []
        assert isinstance(method, Pathwise)
        scores = method.terminal_scores(heads.pool).sort().values.numpy()
        covered = np.minimum(scores.searchsorted(scores, "right"), np.isfinite(scores).sum()) / len(scores)
        for n in self.calibration_rows:
            generator, rank = np.random.default_rng([heads.seed, n]), conformal_rank(n, method.settings.alpha)
            drawn = (generator.integers(len(scores), size=n) for _ in range(self.calibrations))
            coverage = covered[[np.partition(places, rank - 1)[rank - 1] for places in drawn]]
            columns = {"calibration_rows": n, "exits": len(method.schedule), "draw": range(self.calibrations)}
            frames.append(pd.DataFrame(columns | {"coverage": coverage}))
        return {"replicates": pd.concat(frames)}

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        groups = measured["replicates"].groupby(["cell", "calibration_rows"], sort=False)
        floors = pd.DataFrame(
            {"cell": cell, "calibration_rows": n} | self.against_floors(rows, n, delta)
            for (cell, n), rows in groups
            for delta in self.deltas
        )
        middle = self.deltas[len(self.deltas) // 2]
        plot = floors_against_rows(floors[floors["delta"] == middle])
        return [
            Result(
                "floors",
                "Coverage over calibration draws, and the share of draws above each floor",
                floors,
                floors.drop(columns=["delta_quantile", "simultaneous_dkw_floor"]),
            ),
            Plot(
                "floors",
                f"The Beta floor is exact, so the delta quantile scatters around it. Delta is {middle:g}.",
                plot,
            ),
        ]

    def against_floors(self, rows: pd.DataFrame, n: int, delta: float) -> dict[str, float]:
        alpha, coverage = self.arm().settings.alpha, rows["coverage"]
        beta, dkw = beta_floor(n, conformal_rank(n, alpha), delta), dkw_floor(n, alpha, delta)
        return {
            "delta": delta,
            "mean_coverage": coverage.mean(),
            "deviation": coverage.std(),
            "worst": coverage.min(),
            "delta_quantile": coverage.quantile(delta),
            "beta_floor": beta,
            "above_beta": (coverage >= beta).mean(),
            "dkw_floor": dkw,
            "above_dkw": (coverage >= dkw).mean(),
            "simultaneous_dkw_floor": dkw_floor(n, alpha, delta / rows["exits"].max()),
        }


class PathCost(PathStudy):
    about = (
        "How far the path maximum inflates the terminal set over the last exit's own, beside Theorem 2's "
        "right side. Its slopes come from the design rows, so that side is an estimate and not a bound."
    )

    draws: Count

    def check(self, shape: Shape) -> None:
        if "design" not in shape.rows:
            raise EexitError("The slopes are estimated on the design role, and there is none.")
        self.arm().check(shape, shape.rows["calibration"])

    def measure(self, heads: SeedOutputs) -> Tables:
        method = self.arm().designed(heads, len(heads.outputs["calibration"]))
        assert isinstance(method, Pathwise)
        return {
            "replicates": pd.DataFrame(path_cost(method, heads, draw) for draw in heads.draws(self.draws))
        }

    def summarise(self, measured: Tables, cells: pd.DataFrame) -> Sequence[Finding]:
        replicates = measured["replicates"]
        means = means_by(replicates, [], macro=False)
        means["ratio"] = means["right_side"] / means["observed_inflation"]
        held = (
            f"Inequality (4) held in {replicates['gap_within_bound'].sum():,} of {len(replicates):,} draws."
        )
        shown = means[["cell", *PATH_COST_COLUMNS]]
        return [Result("means", "Means over seeds and draws", means, shown), Paragraph(held)]


def path_cost(method: Pathwise, heads: SeedOutputs, draw: Draw) -> dict[str, Any]:
    rule, claim = calibrated(method, draw)
    assert isinstance(rule, PathwiseRule) and claim.rank and heads.design is not None
    outputs = {"design": heads.design, "calibration": draw.calibration, "test": draw.test}
    found = theorem_2(rule, claim.rank, outputs, method.settings.delta)
    kept = ("t_star", "w_t", "threshold_gap", "slope_sum", "right_side", "observed_inflation")
    return {
        "draw": draw.number,
        **{name: found[name] for name in kept},
        "exceeding_share": found["m_t"] / len(draw.calibration),
        "order_gap": found["w_t"] - found["t_star"],
        "gap_within_bound": 0 <= found["threshold_gap"] <= found["w_t"] + ROUNDING,
        **{name: found["test"][name] for name in ("early_peak_rate", "excess_rate", "excess_q95")},
    }
