"""Figures about a frozen rule that certify nothing: other budgets, single exits, and what the path maximum
costs in set size (Theorem 2 of arXiv 2610.20773).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eexit.bounds.depth import exit_entropy, expected_depth
from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.conformal.ranks import conformal_rank, order_statistic
from eexit.conformal.scores import at_label, holds_label, set_sizes
from eexit.methods.base import Claim, Rule, fill_empty, first_true, is_eligible
from eexit.methods.pathwise import PathwiseRule
from eexit.methods.scoring import Scoring
from eexit.methods.search.choices import returned_sizes
from eexit.methods.search.frontier import coarse_frontier, size_and_cost
from eexit.methods.settings import MethodSettings, check_budget
from eexit.records import Diagnostics

SLOPE_PIECES = 4


def peak_position(scores: Tensor) -> Tensor:
    """J, from 0: the first exit at which the score [rows, exits] is largest."""
    return scores.argmax(1)


def excess(scores: Tensor) -> Tensor:
    """D: how far the worst early score [rows, exits] lies above the last one."""
    worst, last = scores.amax(1), scores[:, -1]
    return torch.where(worst > last, worst - last, 0.0)


@dataclass(frozen=True)
class Band:
    """The last-exit scores that the path threshold can admit beyond the last exit's own threshold."""

    excess_limit: float
    """t."""
    exceeding: int
    """m_t, the calibration rows whose excess is above t."""
    start: float
    """B_(k), the last exit's own threshold."""
    width: float
    """w_t, the right side of inequality (4). Infinite when t is not admissible."""


def threshold_band(scores: Tensor, rank: int, excess_limit: float | None = None) -> Band:
    """The band for true-label calibration scores [rows, exits], by default at t*, the least admissible t."""
    excesses, last = excess(scores), scores[:, -1]
    limit = order_statistic(excesses, rank) if excess_limit is None else excess_limit
    exceeding, start = int((excesses > limit).sum()), order_statistic(last, rank)
    end = limit + order_statistic(last, rank + exceeding)
    return Band(limit, exceeding, start, end - start if math.isfinite(end) else math.inf)


def exceeding_bound(n: int, probability: float, delta: float) -> float:
    """Hoeffding's bound on m_t, given p_t, the chance that a row's excess is above t."""
    return n * probability + math.sqrt(n * math.log(1 / delta) / 2)


def band_counts(last_scores: Tensor, band: Band) -> Tensor:
    """[pieces, labels]: the rows whose last-exit score [rows, labels] falls in each piece of the band."""
    edges = band.start + band.width * torch.linspace(0, 1, SLOPE_PIECES + 1, dtype=torch.float64)
    return torch.stack([(last_scores <= edge).sum(0) for edge in edges]).diff(dim=0)


def local_slopes(counts: Tensor, n: int, band: Band) -> Tensor:
    """M_y of appendix E: each label's steepest secant across the band, from `band_counts` over n rows."""
    steepest = counts.amax(0).double() / n
    return steepest * SLOPE_PIECES / band.width if band.width else steepest


def inflation(scores: Tensor, path_threshold: float, last_threshold: float) -> Tensor:
    """[rows]: the left side of inequality (5), for scores [rows, exits, labels]."""
    path, last = scores.amax(1) <= path_threshold, scores[:, -1] <= last_threshold
    return (path.sum(-1) - last.sum(-1)).clamp(min=0)


MEANS = ("coverage", "set_size", "singleton_rate", "empty_rate", "accuracy")


def outcomes(rule: PathwiseRule, budgets: Sequence[int], chunk: Chunk) -> Tensor:
    """[rows, budgets, MEANS and then the position], as `route` would give them."""
    path_score = rule.scoring.of_chunk(chunk, rule.schedule)
    for earlier, later in pairwise(path_score.unbind(1)):
        later.clamp_(min=earlier)
    sizes = set_sizes(torch.from_numpy(np.less_equal(path_score.numpy(), rule.threshold)))
    stops = first_true(torch.stack([is_eligible(sizes, budget, rule.on_empty) for budget in budgets], 1))
    # Budgets often stop a row at the same exit, and then share its answer.
    places, shared = (torch.arange(len(stops))[:, None] * sizes.shape[1] + stops).unique(return_inverse=True)
    scores, labels = path_score.flatten(0, 1).index_select(0, places), chunk.labels[places // sizes.shape[1]]
    answer = fill_empty(scores <= rule.threshold, scores, rule.on_empty)
    size = set_sizes(answer.sets).long()
    results = [holds_label(answer.sets, labels), size, size == 1, answer.empty, answer.label == labels]
    return torch.stack([*results, places % sizes.shape[1]], 1)[shared]


def measure_budgets(
    rule: PathwiseRule, outputs: ExitOutputs, budgets: Sequence[int]
) -> list[dict[str, float]]:
    """The main figures of `measure` for first-eligible stopping at each budget, ignoring `rule.policy`."""
    for budget in budgets:
        check_budget(budget)
    results, costs, table = outputs.gather(partial(outcomes, rule, budgets)), outputs.costs, []
    for budget, result in zip(budgets, results.unbind(1), strict=True):
        exits = torch.tensor(rule.schedule)[result[:, -1]]
        counts = exits.bincount(minlength=outputs.n_exits)
        depth = float(expected_depth(counts, costs.depths))
        compute = {
            "expected_depth": depth,
            "depth_fraction": depth / costs.n_blocks,
            "flops_fraction": float(costs.spent(rule.schedule, exits).mean() / costs.full.mean()),
            "exit_entropy": float(exit_entropy(counts)),
        }
        means = dict(zip(MEANS, result[:, :-1].double().mean(0).tolist(), strict=True))
        table.append({"budget": budget} | means | compute)
    return table


BUDGETS = (1, 2, 4, 8, 16)


def diagnose(
    rule: Rule,
    claim: Claim,
    outputs: Mapping[str, ExitOutputs],
    delta: float,
    frontier: dict[str, Any] | None = None,
) -> Diagnostics:
    """`frontier` is that of the search, if there was one."""
    shared = path_figures(rule, claim, outputs, delta) | alternatives(rule, claim, outputs, frontier)
    return Diagnostics(shared | rule.diagnostics(outputs))


def alternatives(
    rule: Rule, claim: Claim, outputs: Mapping[str, ExitOutputs], frontier: dict[str, Any] | None
) -> dict[str, Any]:
    """What other methods and single exits would give, for a run that returns certified sets."""
    if not claim.certified or not claim.rank or outputs["calibration"].n_exits == 1:
        return {}
    settings = MethodSettings(alpha=claim.alpha, on_empty=getattr(rule, "on_empty", "best_label"))
    figures = {"frontier": frontier}
    if frontier is None and "design" in outputs:
        figures["frontier"] = coarse_frontier(settings, outputs["design"], claim.n_calibration)
    if role := next((role for role in ("design", "test") if role in outputs), None):
        one_rank = claim.rank if claim.coverage_floor else conformal_rank(claim.n_calibration, claim.alpha)
        compared = against_single_exits(rule, settings, one_rank, outputs["calibration"], outputs[role])
        figures["single_exits"] = {"role": role} | compared
    return {name: value for name, value in figures.items() if value is not None}


def against_single_exits(
    rule: Rule, settings: MethodSettings, rank: int, calibration: ExitOutputs, rows: ExitOutputs
) -> dict[str, Any]:
    """The rule beside every exit alone, calibrated on the same rows, so that they share that draw's luck."""
    exits, plain = range(rows.n_exits), Scoring()
    thresholds = [order_statistic(column, rank) for column in plain.of_true_labels(calibration, exits).T]
    limits = torch.tensor(thresholds, dtype=torch.float64)[:, None]

    def of_chunk(chunk: Chunk) -> Tensor:
        sizes = set_sizes(plain.of_chunk(chunk, exits) <= limits)
        return returned_sizes(sizes, rows.n_labels, settings.on_empty).double()

    costs = (rows.costs.backbone.mean(0) + rows.costs.heads) / rows.costs.full.mean()
    alone = zip(rows.costs.depths, rows.gather(of_chunk).mean(0).tolist(), costs.tolist(), strict=True)
    size, cost = size_and_cost(rule, rows, rows.costs)
    return {
        "run": {"set_size": size, "cost": cost, "exits_read": len(rule.schedule)},
        "exits": [dict(zip(("depth", "set_size", "cost"), each, strict=True)) for each in alone],
    }


def path_figures(
    rule: Rule, claim: Claim, outputs: Mapping[str, ExitOutputs], delta: float
) -> dict[str, Any]:
    if not isinstance(rule, PathwiseRule) or len(rule.schedule) == 1 or not claim.certified or not claim.rank:
        return {}
    diagnostics: dict[str, Any] = {"theorem_2": theorem_2(rule, claim.rank, outputs, delta)}
    if (test := outputs.get("test")) and not rule.scope_test:  # These figures hold no row back.
        diagnostics["budgets"] = measure_budgets(rule, test, [b for b in BUDGETS if b < test.n_labels])
    return diagnostics


def theorem_2(
    rule: PathwiseRule, rank: int, outputs: Mapping[str, ExitOutputs], delta: float
) -> dict[str, Any]:
    """Appendix E's table, with what each role can give. "Last" is the last scheduled exit."""
    scores = rule.scoring.of_true_labels(outputs["calibration"], rule.schedule)
    band = threshold_band(scores, rank)
    figures = {
        "last_threshold": band.start,
        "threshold_gap": rule.threshold - band.start,
        "t_star": band.excess_limit,
        "m_t": band.exceeding,
        "w_t": band.width,
        "calibration": peaks(scores),
    }
    if "design" in outputs:
        figures |= from_design(rule, band, outputs["design"], len(scores), delta)
    if "test" in outputs:
        figures |= from_test(rule, band, outputs["test"])
    return figures


def peaks(scores: Tensor) -> dict[str, Any]:
    """Where the true label's score [rows, scheduled exits] peaks (J), and by how much (D)."""
    position = peak_position(scores)
    above_last = excess(scores)
    return {
        "peak_counts": position.bincount(minlength=scores.shape[1]).tolist(),
        "early_peak_rate": float((position < scores.shape[1] - 1).double().mean()),
        "excess_rate": float((above_last > 0).double().mean()),
        "excess_q95": order_statistic(above_last, math.ceil(len(above_last) * 19 / 20)),
    }


def from_design(rule: PathwiseRule, band: Band, design: ExitOutputs, n: int, delta: float) -> dict[str, Any]:
    counts, exceeding = torch.zeros(SLOPE_PIECES, design.n_labels, dtype=torch.int64), 0
    for chunk in design:
        scores = rule.scoring.of_chunk(chunk, rule.schedule)
        counts += band_counts(scores[:, -1], band)
        exceeding += int((excess(at_label(scores, chunk.labels)) > band.excess_limit).sum())
    finite = math.isfinite(band.width)
    slopes = float(local_slopes(counts, len(design), band).sum()) if finite else math.nan
    return {
        "p_t": exceeding / len(design),
        "m_t_bound": exceeding_bound(n, exceeding / len(design), delta),
        "slope_sum": slopes,
        "right_side": band.width * slopes if finite else math.inf,
    }


def from_test(rule: PathwiseRule, band: Band, test: ExitOutputs) -> dict[str, Any]:
    def of_chunk(chunk: Chunk) -> Tensor:
        scores = rule.scoring.of_chunk(chunk, rule.schedule)
        added = inflation(scores, rule.threshold, band.start)
        sizes = torch.stack([added, (scores[:, -1] <= band.start).sum(-1)], 1)
        return torch.cat([sizes.double(), at_label(scores, chunk.labels)], 1)

    results = test.gather(of_chunk)
    observed, last_size = results[:, :2].mean(0).tolist()
    return {"observed_inflation": observed, "last_exit_set_size": last_size, "test": peaks(results[:, 2:])}
