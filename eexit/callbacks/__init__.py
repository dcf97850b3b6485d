"""Provisional conformal figures after every epoch."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import default_collate

from eexit import distributed
from eexit.conformal.outputs import Chunk, Costs, Rows
from eexit.conformal.ranks import conformal_threshold
from eexit.conformal.scores import at_label, negative_log_probability
from eexit.devices import evaluating
from eexit.errors import EexitError
from eexit.methods.pathwise import PathwiseRule
from eexit.methods.routing import route
from eexit.methods.settings import MethodSettings
from eexit.metrics import ExitLoss, ObservedGap, PublishedBounds, RoutedMetrics
from eexit.training.tracking import log_exit_histogram

TRAIN_SAMPLE = 512
PROGRESS_BAR = {
    "loss": "loss",
    "accuracy": "acc",
    "coverage": "cover",
    "set_size": "size",
    "flops_fraction": "flops",
    "expected_depth": "E[D]",
    "exit_entropy": "H(D)",
    "singleton_rate": "single",
    "empty_rate": "empty",
    "bounds/equation_2": "eq2",
    "bounds/equation_8": "eq8",
    "bounds/theorem_4": "thm4",
    "bounds/theorem_5": "thm5",
}
SHORT_BAR = ("loss", "accuracy", "coverage", "set_size", "flops_fraction")


class PathwiseCalibration(Callback):
    """Fits a pathwise threshold on half of the design rows, and logs `design/...` metrics on the other half.

    None of the figures is certified: the same rows may choose the checkpoint. The callback runs its own loop,
    so that under DDP each row counts once however the rows divide.

    Args:
        design: A map-style data set. Collated, it gives (inputs, labels), and the module called on
            those inputs returns logits [rows, exits, labels].
        settings: Supplies alpha, budget, on_empty and delta.
        costs: What each exit costs; by default one unit for each exit passed.
        batch_size: Rows a forward pass.
        collate_fn: Makes a batch from a list of the data set's items.
        exit_weights: Each exit's weight in `design/loss`; by default equal.
        train: The train rows, in the same form as `design`, for the observed gap. Each epoch reads the same
            sample of them, of at most `TRAIN_SAMPLE` rows and no more than the half that is reported on.
        train_collate_fn: Makes their batches, with no augmentation; by default `collate_fn`.
        details: Whether the progress bar has every exit's accuracy and the papers' figures, or five figures.
        bounds: Arguments for `PublishedBounds`, such as `dimension` and `n_train`.
    """

    def __init__(
        self,
        design: Any,
        settings: MethodSettings | None = None,
        costs: Costs | None = None,
        batch_size: int = 64,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        exit_weights: Sequence[float] | None = None,
        train: Any = None,
        train_collate_fn: Callable[[list[Any]], Any] | None = None,
        details: bool = True,
        **bounds: Any,
    ) -> None:
        if len(design) < 2:
            raise EexitError(f"The design role has {len(design)} rows, and the epoch metrics need 2 or more.")
        self.design, self.settings, self.costs = design, settings or MethodSettings(), costs
        self.batch_size, self.collate_fn, self.exit_weights, self.bounds = (
            batch_size,
            collate_fn,
            exit_weights,
            bounds,
        )
        self.details = details
        order = torch.randperm(len(design), generator=torch.Generator().manual_seed(0))
        self.fitting, self.reporting = (half.sort().values for half in order.tensor_split(2))
        self.train, self.train_collate_fn = () if train is None else train, train_collate_fn or collate_fn
        order = torch.randperm(len(self.train), generator=torch.Generator().manual_seed(0))
        self.train_sample = order[: min(TRAIN_SAMPLE, len(self.reporting))].sort().values

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with evaluating(pl_module), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was called before the ``update``")  # An empty shard is fine.
            # In a Trainer of the user's own, its processes are not yet sharing the work.
            with nullcontext() if distributed.is_running() else distributed.sharing(trainer.world_size):
                values = self.measure(trainer, pl_module)
        depths, counts = values.pop("exit_depths"), values.pop("exit_counts")
        shown = dict(PROGRESS_BAR)
        for depth, accuracy, count in zip(depths, values.pop("accuracy_by_exit"), counts, strict=True):
            values |= {f"accuracy_at/{depth}": accuracy, f"share_at/{depth}": count / sum(counts)}
            shown[f"accuracy_at/{depth}"] = f"acc@{depth}"
        values |= {
            f"ece_at/{depth}": ece for depth, ece in zip(depths, values.pop("ece_by_exit"), strict=True)
        }
        for name in [name for name in values if name.startswith("tightness/") and math.isnan(values[name])]:
            del values[name]
            trainer.callback_metrics.pop(f"design/{name}", None)  # An earlier epoch's must not stand in.
        # Every process holds the same values, so "max" changes none and spares Lightning's inexact mean.
        pl_module.log_dict(
            {f"design/{name}": value for name, value in values.items()}, sync_dist=True, reduce_fx="max"
        )
        trainer.progress_bar_metrics.update(
            {shown[name]: values[name] for name in (shown if self.details else SHORT_BAR)}
        )
        if trainer.is_global_zero:
            log_exit_histogram(trainer.loggers, "design/exits", depths, counts)

    def measure(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        shares = distributed.gather_results(lambda: self.score(trainer, module))
        scores = torch.cat([part for share in shares for part in share])
        n_exits = scores.shape[1]
        rule = PathwiseRule(
            schedule=tuple(range(n_exits)),
            threshold=conformal_threshold(scores.amax(1), self.settings.alpha),
            budget=self.settings.budget,
            on_empty=self.settings.on_empty,
        )
        costs = self.costs or Costs.cumulative(range(1, n_exits + 1))
        device = module.device if distributed.reduces_on_gpu() else torch.device("cpu")
        sync: dict[str, Any] = {"sync_on_compute": distributed.is_running()}
        routed = RoutedMetrics(rule, costs, **sync).to(device)
        loss = ExitLoss(n_exits, **sync).to(device)
        bounds = PublishedBounds(costs.depths, self.settings.delta, **self.bounds | sync).to(device)
        n_train = self.bounds.get("n_train") or len(self.train)
        gap = ObservedGap(n_exits, self.settings.delta, n_train, **sync).to(device)
        if trainer.is_global_zero:
            loss.add(scores)  # The true label's score is its cross-entropy, so the loss covers both halves.

        def report() -> None:
            for rows, logits, labels in self.batches(trainer, module, self.reporting):
                decisions = routed.update(Chunk(logits, labels, Rows(rows), costs[rows]))
                bounds.update(decisions, labels)
                gap.update(decisions, labels, train=False)
                loss.update(logits, labels)
            for rows, logits, labels in self.batches(trainer, module, self.train_sample, train=True):
                gap.update(route(rule, logits, Rows(rows)), labels, train=True)

        distributed.gather_results(report)
        weights = torch.tensor(self.exit_weights or [1.0] * n_exits, dtype=torch.float64)
        return (
            routed.compute()
            | {
                "loss": float(loss.compute().cpu().view(-1) @ weights / weights.sum()),
                "threshold": rule.threshold,
            }
            | {f"bounds/{name}": float(value) for name, value in bounds.compute().items()}
            | {name: float(value) for name, value in (gap.compute() if len(self.train) else {}).items()}
        )

    def score(self, trainer: Trainer, module: LightningModule) -> list[Tensor]:
        """The true label's scores [rows, exits], for this process's batches of the fitting half."""
        return [
            at_label(negative_log_probability(logits), labels)
            for _, logits, labels in self.batches(trainer, module, self.fitting)
        ]

    def batches(
        self, trainer: Trainer, module: LightningModule, rows: Tensor, train: bool = False
    ) -> Iterator[tuple[Tensor, ...]]:
        data, collate = (self.train, self.train_collate_fn) if train else (self.design, self.collate_fn)
        for batch in distributed.shard(list(rows.split(self.batch_size)) if len(rows) else []):
            inputs, labels = collate([data[row] for row in batch.tolist()])
            with trainer.precision_plugin.forward_context():
                logits = module(move_data_to_device(inputs, module.device))
            check(logits, len(batch), trainer.current_epoch)
            yield batch, logits.cpu(), labels.cpu()


def check(logits: Any, rows: int, epoch: int) -> None:
    if not isinstance(logits, Tensor) or logits.ndim != 3 or len(logits) != rows:
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise EexitError(
            f"The module must return logits [rows, exits, labels]; for {rows} rows it gave {found}."
        )
    if not logits.amax(-1).isfinite().all():
        raise EexitError(f"The logits are NaN or infinite after epoch {epoch}. Try a lower learning rate.")
