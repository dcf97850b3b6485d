"""Measuring one rule on one role: the standard figures, their breakdown by label, exit and set size, and
whether the test rows look like the calibration rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eexit.conformal.exchangeability import LEVEL, confidence, coverage_p, label_free_scores, two_sample_p
from eexit.conformal.outputs import BY_ROW, LEAKED, SECOND, Chunk, Costs, ExitOutputs
from eexit.conformal.scores import holds_label
from eexit.methods.base import Claim, Rule
from eexit.methods.confidence import log_odds
from eexit.methods.routing import Decisions, route
from eexit.metrics.answers import (
    answered_figures,
    by_score,
    calibration_error,
    confusions,
    curve_by_score,
    name_of,
    undercovered,
)
from eexit.metrics.sums import (
    ExitAccuracy,
    ExitCalibrationError,
    ExitDepth,
    ExitInformation,
    FlopsFraction,
    SetMetrics,
)
from eexit.records import Metrics

BY_GROUP = ("coverage", "set_size", "expected_depth")
MEANS = ("coverage", "set_size", "accuracy", "expected_depth")
STANDARD = (
    *MEANS,
    "exit",
    "flops_fraction",
    "depth_fraction",
    "singleton_rate",
    "empty_rate",
    "latency_fraction",
    "label",
    "score",
    "answered",
)
"""What `row_figures` gives for any rule."""
CHIEF_FIGURES = ("n_test", "coverage", "set_size", "accuracy", "flops_fraction")
PROMISED = ("agreement", "answered_rate", "answered_error")
"""The chief figures of the other promises, where a rule has them."""
LISTED_MEMBERS = 8


class RoutedMetrics(nn.Module):
    """Routes chunks through a rule and feeds the metrics. `compute` gives plain numbers."""

    def __init__(self, rule: Rule, costs: Costs, **metric_options: Any) -> None:
        super().__init__()
        self.rule = rule
        self.sets = SetMetrics(**metric_options)
        self.depth = ExitDepth(costs.depths, costs.n_blocks, **metric_options)
        self.flops = FlopsFraction(**metric_options)
        self.by_exit = ExitAccuracy(len(costs.depths), **metric_options)
        self.information = ExitInformation(len(costs.depths), **metric_options)
        self.reliability = ExitCalibrationError(len(costs.depths), **metric_options)

    def update(self, chunk: Chunk, scored: bool = False) -> Decisions:
        decisions = route(self.rule, chunk.logits, chunk.rows, scored)
        self.sets.update(decisions, chunk.labels)
        self.depth.update(decisions.exit)
        self.flops.update(chunk.costs.spent(self.rule.schedule, decisions.exit), chunk.costs.full)
        self.by_exit.update(chunk.logits, chunk.labels)
        self.information.update(self.exit_chances(chunk, decisions))
        self.reliability.update(chunk.logits, chunk.labels)
        return decisions

    def exit_chances(self, chunk: Chunk, decisions: Decisions) -> Tensor:
        """Each row's chance of each exit, or where the rule does not know those, the exit that it took."""
        if (scheduled := self.rule.exit_chances(chunk)) is None:
            return decisions.exit
        chances = torch.zeros(chunk.logits.shape[:2], dtype=torch.float64)
        return chances.index_copy_(1, torch.tensor(self.rule.schedule), scheduled)

    def compute(self) -> dict[str, Any]:
        values = self.sets.compute() | self.depth.compute() | {"flops_fraction": self.flops.compute()}
        values |= self.information.compute()
        # torchmetrics squeezes the results of a model with one exit.
        by_exit = {
            "exit_counts": values.pop("exit_counts"),
            "accuracy_by_exit": self.by_exit.compute(),
            "ece_by_exit": self.reliability.compute(),
        }
        return (
            {name: value.item() for name, value in values.items()}
            | {"exit_depths": list(self.depth.depths)}
            | {name: value.view(-1).tolist() for name, value in by_exit.items()}
        )


def row_figures(
    rule: Rule, outputs: ExitOutputs, own: bool = True, metrics: RoutedMetrics | None = None
) -> dict[str, Tensor]:
    """Route the rows, and give each figure's value a row. A figure is their mean, without the NaNs.

    `own` adds the figures that the rule itself observes. `metrics` are fed on the way.
    """
    names, full = list[str](), outputs.costs.full.mean()

    def of_chunk(chunk: Chunk) -> Tensor:
        decisions = (
            route(rule, chunk.logits, chunk.rows, True) if metrics is None else metrics.update(chunk, True)
        )
        assert decisions.score is not None and decisions.answered is not None
        costs, sizes = chunk.costs, decisions.sets.sum(-1)
        depths = torch.tensor(costs.depths).double()[decisions.exit]
        figures = {
            "coverage": holds_label(decisions.sets, chunk.labels),
            "set_size": sizes,
            "flops_fraction": costs.spent(rule.schedule, decisions.exit) / full,
            "depth_fraction": depths / costs.n_blocks,
            "singleton_rate": sizes == 1,
            "empty_rate": decisions.empty,
            "accuracy": decisions.label == chunk.labels,
            "expected_depth": depths,
            "exit": decisions.exit,
            "label": decisions.label,
            "score": decisions.score,
            "answered": decisions.answered,
        }
        if decisions.out_of_scope is not None:
            figures["out_of_scope_rate"] = decisions.out_of_scope
        if seconds := costs.latency:
            figures["latency_fraction"] = seconds.spent(rule.schedule, decisions.exit) / seconds.full
        if own:
            figures |= rule.observe(chunk, decisions)
        names[:] = figures
        return torch.stack([values.double() for values in figures.values()], 1)

    columns = outputs.gather(of_chunk).T
    return dict(zip(names, columns, strict=True))


def means_by(keys: Tensor, figures: dict[str, Tensor], names: Sequence[str]) -> dict[int, dict[str, Any]]:
    """For each key, how many rows have it and their means of the named figures."""
    values, index, counts = keys.long().unique(return_inverse=True, return_counts=True)
    results = torch.stack([figures[name] for name in names], 1)
    means = results.new_zeros(len(values), len(names)).index_add_(0, index, results) / counts[:, None]
    return {
        value: {"n_test": count} | dict(zip(names, row, strict=True))
        for value, count, row in zip(values.tolist(), counts.tolist(), means.tolist(), strict=True)
    }


def measure(rule: Rule, outputs: ExitOutputs, promised: float | None = None) -> Metrics:
    """The contents of metrics.json: the standard figures, the method's own, and figures by group.

    Given the `promised` coverage, it also lists the labels that fall far short of it. A rule without sets
    promises that of its answered rows only.
    """
    outputs = outputs.main
    # The outputs are whole here, so under DDP there is nothing to wait for from other processes.
    metrics = RoutedMetrics(rule, outputs.costs, sync_on_compute=False)
    figures = row_figures(rule, outputs, metrics=metrics)
    own = {name: float(values.nanmean()) for name, values in figures.items() if name not in STANDARD}
    measured = Metrics({"n_test": len(outputs)} | metrics.compute() | own)
    measured["score_ece"] = calibration_error(figures["score"], figures["accuracy"])
    if rule.abstains:
        measured |= answered_figures(figures["answered"].bool(), figures["accuracy"])
    kept = slice(None) if rule.gives_sets else figures["answered"].bool()
    if promised and (short := undercovered(outputs.labels[kept], figures["coverage"][kept], promised)):
        measured["undercovered"] = short
    if (groups := rule.groups_of(outputs)) is not None:
        numbers = {name: number for number, name in enumerate(sorted(set(groups)))}
        means = means_by(torch.tensor([numbers[group] for group in groups]), figures, BY_GROUP)
        measured["groups"] = dict(zip(numbers, means.values(), strict=True))
    return rule.summarised(measured, figures["label"].long(), outputs)


def strange_figures(rule: Rule, outputs: ExitOutputs) -> dict[str, float]:
    """What becomes of examples of strange rows, which have no label."""
    figures = row_figures(rule, outputs, own=False)
    figures["answered_rate"] = figures["answered"]
    names = ("answered_rate", "out_of_scope_rate", "flops_fraction")
    return {"n_test": len(outputs)} | {name: float(figures[name].mean()) for name in names if name in figures}


def drift_scores(outputs: ExitOutputs, exits: Sequence[int] | None = None) -> np.ndarray:
    """[rows, scores] that need no label: the confidence at some exits, and the row's size.

    By default those are the first, middle and last exit.
    """
    chosen = list(exits or sorted({0, outputs.n_exits // 2, outputs.n_exits - 1}))
    confidences = outputs.gather(lambda chunk: torch.from_numpy(confidence(chunk.logits[:, chosen])))
    return label_free_scores(confidences, outputs.costs.sizes)


def check_exchangeability(
    claim: Claim, reference: np.ndarray, test: ExitOutputs, coverage: float
) -> dict[str, Any]:
    """Two tests that share `LEVEL`. `reference` is the calibration rows' `drift_scores`.

    Coverage has a known law only where the claim has floors.
    """
    p_values = {"scores": two_sample_p(reference, drift_scores(test))}
    if claim.coverage_floor and claim.rank:
        p_values["coverage"] = coverage_p(round(coverage * len(test)), len(test), len(reference), claim.rank)
    failed = [name for name, p_value in p_values.items() if p_value <= LEVEL / len(p_values)]
    return {"level": LEVEL, "p_values": p_values, "failed": failed}


def measure_and_check(rule: Rule, claim: Claim, reference: np.ndarray | None, test: ExitOutputs) -> Metrics:
    """Measure a test role's samples, and compare its rows with the calibration rows' `drift_scores`."""
    metrics = measure(rule, test, 1 - claim.alpha if claim.certified and rule.abstains else None)
    if test.costs.first_pass:
        metrics["first_pass_flops"] = float(test.costs.fractions([0]).mean())
    if reference is not None:
        metrics["exchangeability"] = check_exchangeability(claim, reference, test.main, metrics.coverage)
    others = {"new_inputs": test.marked(SECOND) & ~test.marked(LEAKED), "by_row": test.marked(BY_ROW)}
    for name, kept in others.items():
        if kept.any():
            figures = measure(rule, test.select(kept))
            metrics[name] = {key: figures[key] for key in (*CHIEF_FIGURES, *PROMISED) if key in figures}
    return metrics


@dataclass(frozen=True)
class Example:
    row: int
    truth: str | None
    """None for a label that the model lacks."""
    label: str
    members: list[str]
    """The first few of the set, the best label leading."""
    size: int
    depth: int
    covered: bool
    score: float | None = None
    answered: bool | None = None


def break_down(rule: Rule, test: ExitOutputs, names: Sequence[str], curves: bool = False) -> dict[str, Any]:
    """The entries "test" and "answers" of diagnostics.json, and with `curves` those of a rule's sets."""
    figures = row_figures(rule, test, own=False)
    keys = (test.labels, figures["set_size"], figures["expected_depth"])
    figures["answered_rate"] = figures["answered"]
    figures["wrongly_answered_rate"] = figures["answered"] * (1 - figures["accuracy"])
    means = (*MEANS, "answered_rate", "wrongly_answered_rate")
    by_label, by_size, by_depth = (means_by(each, figures, means) for each in keys)
    parts = {
        "by_label": [{"label": name_of(label, names)} | row for label, row in by_label.items()],
        "by_exit": [{"exit": depth} | row for depth, row in by_depth.items()],
        "by_set_size": [{"size": size} | row for size, row in by_size.items()],
    }
    answers = {
        "by_score": by_score(figures["score"], figures["accuracy"]),
        "confusions": confusions(test.labels, figures["label"].long(), figures["answered"].bool(), names),
    }
    plotted = {"answer_curves": answer_curves(rule, test, figures)} if curves and rule.gives_sets else {}
    return {"test": parts, "answers": answers} | plotted


def answer_curves(rule: Rule, test: ExitOutputs, figures: dict[str, Tensor]) -> dict[str, Any]:
    """What a least score would answer, of a rule's single labels and of the last exit's labels."""
    temperature = rule.head_temperatures[-1] if rule.head_temperatures else 1.0

    def last_exit(chunk: Chunk) -> Tensor:
        logits = chunk.logits[:, -1]
        return torch.stack([log_odds(logits, temperature), logits.argmax(-1) == chunk.labels], 1)

    answered, (odds, right) = figures["answered"].bool(), test.gather(last_exit).T
    return {
        "run": curve_by_score(figures["score"][answered], figures["accuracy"][answered], len(test)),
        "last_exit": curve_by_score(odds, right, len(test)),
    }


def examples(rule: Rule, test: ExitOutputs, names: Sequence[str], count: int) -> list[Example]:
    """Rows drawn at random, so that they flatter nothing."""
    drawn = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:count].sort().values
    found, first = [], 0
    for chunk in test if count else ():
        rows = drawn[(first <= drawn) & (drawn < first + len(chunk.labels))]
        found += [example(rule, chunk, row - first, names, row) for row in rows.tolist()]
        first += len(chunk.labels)
    return found


def example(rule: Rule, chunk: Chunk, place: int, names: Sequence[str], row: int) -> Example:
    one = slice(place, place + 1)
    decisions = route(rule, chunk.logits[one], chunk.rows[one], scored=True)
    assert decisions.score is not None and decisions.answered is not None
    truth, best, members = int(chunk.labels[one]), int(decisions.label), decisions.sets[0].nonzero()[:, 0]
    listed = sorted(members.tolist(), key=lambda member: member != best)[:LISTED_MEMBERS]
    return Example(
        row,
        name_of(truth, names),
        names[best],
        [names[member] for member in listed],
        len(members),
        chunk.costs.depths[int(decisions.exit)],
        truth in members,
        float(decisions.score),
        bool(decisions.answered),
    )
