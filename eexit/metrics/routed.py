"""Every standard measurement of one rule on one role."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from eexit.conformal.outputs import Chunk, Costs, ExitOutputs
from eexit.conformal.scores import holds_label
from eexit.methods.base import Rule
from eexit.methods.fast_yet_safe import SignalRule
from eexit.methods.routing import Decisions, route
from eexit.metrics.depth import ExitDepth, ExitInformation, FlopsFraction
from eexit.metrics.exits import ExitAccuracy, ExitCalibrationError
from eexit.metrics.sets import SetMetrics

BY_GROUP = ("coverage", "set_size", "expected_depth")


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

    def update(self, chunk: Chunk) -> Decisions:
        decisions = route(self.rule, chunk.logits, chunk.rows)
        self.sets.update(decisions, chunk.labels)
        self.depth.update(decisions.exit)
        self.flops.update(chunk.costs.spent(self.rule.schedule, decisions.exit), chunk.costs.full)
        self.by_exit.update(chunk.logits, chunk.labels)
        self.information.update(self.exit_chances(chunk, decisions))
        self.reliability.update(chunk.logits, chunk.labels)
        return decisions

    def exit_chances(self, chunk: Chunk, decisions: Decisions) -> Tensor:
        """Only a signal's rule knows its chances. Any other is taken as served: one exit for one input."""
        if not isinstance(self.rule, SignalRule):
            return decisions.exit
        chances = torch.zeros(chunk.logits.shape[:2], dtype=torch.float64)
        return chances.index_copy_(1, torch.tensor(self.rule.schedule), self.rule.exit_chances(chunk))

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


def row_results(metrics: RoutedMetrics, names: list[str], chunk: Chunk) -> Tensor:
    """[rows, results]: feed the metrics, and keep the few numbers a row that the rest needs."""
    decisions = metrics.update(chunk)
    results = {
        "coverage": holds_label(decisions.sets, chunk.labels),
        "set_size": decisions.sets.sum(-1),
        "expected_depth": torch.tensor(chunk.costs.depths)[decisions.exit],
    } | metrics.rule.observe(chunk, decisions)
    names[:] = results
    return torch.stack([values.double() for values in results.values()], 1)


def by_group(groups: Sequence[str], results: Tensor) -> dict[str, dict[str, float]]:
    """Each group's rows, and its means of `results` [rows, BY_GROUP]."""
    numbers = {name: number for number, name in enumerate(sorted(set(groups)))}
    index = torch.tensor([numbers[group] for group in groups])
    counts = index.bincount()
    means = results.new_zeros(len(numbers), len(BY_GROUP)).index_add_(0, index, results) / counts[:, None]
    return {
        name: {"n_test": count} | dict(zip(BY_GROUP, row, strict=True))
        for name, count, row in zip(numbers, counts.tolist(), means.tolist(), strict=True)
    }


def measure(rule: Rule, outputs: ExitOutputs) -> dict[str, Any]:
    """The contents of metrics.json: the standard figures, the method's own, and figures by group."""
    outputs = outputs.main
    # The outputs are whole here, so under DDP there is nothing to wait for from other processes.
    metrics = RoutedMetrics(rule, outputs.costs, sync_on_compute=False)
    names, shared = list[str](), len(BY_GROUP)
    results = outputs.gather(partial(row_results, metrics, names))
    own = dict(zip(names[shared:], results[:, shared:].nanmean(0).tolist(), strict=True))
    groups = rule.groups_of(outputs)
    grouped = {} if groups is None else {"groups": by_group(groups, results[:, :shared])}
    return {"n_test": len(outputs)} | metrics.compute() | own | grouped
