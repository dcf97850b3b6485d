"""A callback that certifies a LightningModule when its training ends."""

import logging
import os
from collections.abc import Callable, Sequence, Sized
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from eexit import distributed
from eexit.callbacks import PathwiseCalibration, check
from eexit.data.settings import DataSettings
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.files import fingerprint_value
from eexit.methods.settings import MethodSettings, as_method
from eexit.models.model import check_batch_size
from eexit.models.outputs import collect
from eexit.pipeline.certify import certify_source
from eexit.pipeline.own_trainer import ExitModule
from eexit.run.certificate import CHECKPOINTS
from eexit.run.folder import Run
from eexit.run.writing import check_out
from eexit.training.checkpoints import share_weights
from eexit.training.tracking import publish
from eexit.training.trainers import OwnTrainer

logger = logging.getLogger("eexit")

SPLIT_KEY = "calibration_rows"
"""Under which a checkpoint records the calibration rows that its training left alone."""
SAMPLED_LABELS = 64
TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


class Certify(Callback):
    """When training ends: loads the chosen weights, reads the calibration rows once, and writes a run.

    The module keeps those weights, `run` is the finished run, and a W&B logger gets the certificate. An
    `ExitModule` brings its own rows and options, so give only `out` and `weights`. Any other module, called
    on a batch of inputs, must return logits [rows, exits, labels].

    Args:
        out: The run folder.
        calibration: A map-style data set that nothing else reads. Collated, it gives (inputs, labels). For
            one that a DataModule makes in `setup`, give a function that returns it.
        design: Rows for the method's choices, in the same form. The validation rows will do.
        test: Rows to measure on, in the same form.
        weights: best is the checkpoint that a ModelCheckpoint chose by its `monitor`. Without one, or with
            last, the weights stay as training left them.
        settings: What to certify.
        label_names: One for each column of the logits.
        costs: The cumulative cost of stopping at each exit; by default its depth.
        depths: The blocks run by each exit; by default one block an exit.
        batch_size: Rows a forward pass.
        collate_fn: Makes a batch from a list of a data set's items.
        repeats: What rows that repeat are, as in `DataSettings`.
        options: Changes to `settings`, such as `alpha=0.05` or `max_error=0.02`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        calibration: Any = None,
        *,
        design: Any = None,
        test: Any = None,
        weights: Literal["best", "last"] = "best",
        settings: MethodSettings | None = None,
        label_names: Sequence[str] | None = None,
        costs: Sequence[float] | None = None,
        depths: Sequence[int] | None = None,
        batch_size: int = 64,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        repeats: Literal["unknown", "traffic", "copies"] = "unknown",
        **options: Any,
    ) -> None:
        if weights not in ("best", "last"):
            raise EexitError(f"`weights` must be best or last; got {weights!r}.")
        check_batch_size(batch_size)
        self.folder = Path(out).expanduser()
        self.weights = weights
        self.given = without_none(design=design, calibration=calibration, test=test)
        self.arrays = without_none(label_names=label_names, costs=costs, depths=depths)
        self.has_options = bool(self.given or self.arrays or settings or options) or repeats != "unknown"
        self.settings = as_method(settings, options)
        self.repeats = DataSettings(repeats=repeats).repeats
        self.batch_size = batch_size
        self.collate_fn = collate_fn
        self.roles: dict[str, Any] = {}
        self.split: str | None = None
        self.resumed_split: str | None = None
        self.run: Run | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse now whatever can be known to fail later."""
        if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy) or hasattr(
            trainer.strategy, "zero_stage_3"
        ):
            raise EexitError(
                "Certify needs the whole model in each process, so use the strategy auto or ddp."
            )
        kept = [
            Path(getattr(each, "dirpath", None) or "/").resolve() for each in trainer.checkpoint_callbacks
        ]
        if any(path.is_relative_to(self.folder.resolve() / CHECKPOINTS) for path in kept):
            raise EexitError(f"Keep the Trainer's checkpoints outside the run folder {self.folder}.")
        trainers = OwnTrainer(self.folder, trainer)
        with trainers.running():
            check_out(self.folder)
            if not isinstance(pl_module, ExitModule):
                self.find_roles(trainer)
                warn_of_hooks(trainer, pl_module)
            elif self.has_options:
                raise EexitError(
                    "An ExitModule brings its own rows. Give the promise and its options to ExitDataModule."
                )
            else:
                pl_module.check_ready(trainer, trainers)

    def find_roles(self, trainer: Trainer) -> None:
        if "calibration" not in self.given:
            raise EexitError("Certify needs `calibration`: rows that nothing else has read.")
        self.roles = {role: map_style(role, data) for role, data in self.given.items()}
        self.settings.check_rows(len(self.roles["calibration"]))
        distributed.check_same(lambda: list(map(len, self.roles.values())), "numbers of rows")
        splits = {role: self.fingerprint(role) for role in self.roles}
        self.split, resumed, self.resumed_split = splits["calibration"], self.resumed_split, None
        for role, split in splits.items():
            if len(set(distributed.gather(split))) > 1:
                raise EexitError(
                    f"The processes have different {role} rows, so one may train on another's. Seed the "
                    "split, as with random_split(data, sizes, generator=torch.Generator().manual_seed(0))."
                )
        self.check_split(resumed, "The checkpoint to resume")
        if "design" in self.roles:
            self.check_unread(self.roles["design"], "design")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, PathwiseCalibration):
                self.check_unread(callback.design, "PathwiseCalibration's design")

    def fingerprint(self, role: str) -> str:
        """Tells one split from another, by where a role's rows come from, and by some of their labels."""
        data = self.roles[role]
        spread = range(len(data))[:: -(-len(data) // SAMPLED_LABELS)]
        with torch.random.fork_rng(devices=[]):
            labels = [self.batch(role, [row])[1].tolist() for row in spread]
        return fingerprint_value([[rows.tolist() for _, rows in sources(data, np.arange(len(data)))], labels])

    def check_split(self, found: str | None, name: str) -> None:
        if found not in (None, self.split):
            raise EexitError(
                f"{name} was trained beside other calibration rows, so it may have seen today's. Seed the "
                "split. If they are new rows that it never saw, load its weights into the module yourself."
            )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[SPLIT_KEY] = self.split

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.resumed_split = checkpoint.get(SPLIT_KEY) if trainer.state.fn == "fit" else None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for data in loaded_rows(trainer.train_dataloader):
            self.check_unread(data, "train")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for data in loaded_rows(trainer.val_dataloaders) if trainer.state.fn == "fit" else ():
            self.check_unread(data, "validation")

    def check_unread(self, data: Any, name: str) -> None:
        if self.roles and (count := count_shared(self.roles["calibration"], data)):
            raise EexitError(
                f"{count:,} of the calibration rows are also {name} rows, so the certificate would be false. "
                "Give Certify rows that influence no weight, checkpoint or choice. If a sampler of your own "
                "skips them, give its loader a Subset without them."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now the checkpoints are saved, and any averaged weights are in the module."""
        if getattr(trainer, "fast_dev_run", False):
            return
        trainers = OwnTrainer(self.folder, trainer)
        with trainers.running():
            if isinstance(pl_module, ExitModule):
                pl_module.saver.undo()
            if self.weights == "best" and trainers.is_main:
                self.load_best(trainer, pl_module)
            share_weights(pl_module)
            if not isinstance(pl_module, ExitModule):
                self.run = trainers.shared_run(self.from_logits(trainer, pl_module))
        if isinstance(pl_module, ExitModule):
            self.run = pl_module.certify(trainers)
        pl_module.cpu()  # As Lightning leaves it.
        if trainers.is_main and self.run:
            publish(trainer.loggers, self.run, finish=False)

    def load_best(self, trainer: Trainer, module: LightningModule) -> None:
        chosen = [each for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)]
        if path := next((getattr(each, "best_model_path", "") for each in chosen), ""):
            logger.info("Certifying the weights of %s.", path)
            # This Trainer wrote the file, and it may hold the user's own hyperparameters.
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=False)
            self.check_split(checkpoint.get(SPLIT_KEY), f"The best checkpoint, {path},")
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint["state_dict"], module.strict_loading)

    def from_logits(self, trainer: Trainer, module: LightningModule) -> Run | None:
        """The run, in the first process."""
        arrays: dict[str, Any] = {name: np.array(values) for name, values in self.arrays.items()}
        with evaluating(module.to(trainer.strategy.root_device)), serving(module.device):
            for role in self.roles:
                arrays[f"{role}_logits"], arrays[f"{role}_labels"] = self.read(role, trainer, module)
        if distributed.rank() > 0:
            return None
        precision = str(module.dtype).removeprefix("torch.")
        return certify_source(arrays, self.folder, self.settings, self.repeats, precision)

    def batch(self, role: str, rows: list[int]) -> tuple[Any, Tensor]:
        batch = self.collate_fn([self.roles[role][row] for row in rows])
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise EexitError(
                f"A batch of `{role}` must be (inputs, labels). Give a `collate_fn` that says so."
            )
        return batch[0], torch.as_tensor(batch[1]).cpu()

    def read(self, role: str, trainer: Trainer, module: LightningModule) -> tuple[Tensor, Tensor]:
        """A role's logits and labels. Each row is run once, in the same batch on any number of processes."""
        data, labels = self.roles[role], dict[int, Tensor]()

        def compute(rows: Tensor) -> Tensor:
            inputs, labels[int(rows[0])] = self.batch(role, rows.tolist())
            inputs = trainer.precision_plugin.convert_input(inputs)
            logits = module(move_data_to_device(inputs, module.device))
            check(logits, len(rows), trainer.current_epoch - 1)
            return logits.float().cpu()

        logits = collect(compute, list(torch.arange(len(data)).split(self.batch_size)), role)
        found = {first: part for share in distributed.gather(labels) for first, part in share.items()}
        return logits, torch.cat([found[first] for first in sorted(found)])


def without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def map_style(role: str, given: Any) -> Any:
    data = given() if callable(given) else given
    if isinstance(data, DataLoader | IterableDataset | str) or not hasattr(data, "__len__"):
        raise EexitError(f"`{role}` is a {type(data).__name__}. Give a map-style data set, such as a Subset.")
    if not len(data):
        raise EexitError(f"`{role}` has no rows.")
    return data


def warn_of_hooks(trainer: Trainer, module: LightningModule) -> None:
    for owner in (module, trainer.datamodule):  # type: ignore[attr-defined]
        for hook in TRANSFER_HOOKS:
            if is_overridden(hook, owner):
                logger.warning(
                    "Certify does not call %s.%s, so the certificate is for inputs that skip it. If served "
                    "inputs go through it, do the same in `collate_fn` or `forward`.",
                    type(owner).__name__,
                    hook,
                )


def loaded_rows(loaders: Any) -> list[Any]:
    """The rows that a Trainer's loaders may read: all of a data set, unless its sampler lists them."""
    found = []
    for loader in (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened:
        data, batches = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batches is None else batches, "sampler", None)
        sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # Under DDP it is wrapped.
        rows = getattr(sampler, "indices", sampler)
        if isinstance(sampler, WeightedRandomSampler):
            rows = sampler.weights.nonzero().flatten()
        if isinstance(data, Sized) and not isinstance(data, IterableDataset):
            is_listed = isinstance(rows, Sequence | np.ndarray | Tensor) and np.ndim(rows[:1]) == 1
            found.append(Subset(data, rows) if is_listed else data)  # type: ignore[arg-type]
    return found


def sources(data: Any, rows: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """The data sets that these rows come from, through any Subset or ConcatDataset, and their rows there."""
    if isinstance(data, Subset):
        return sources(data.dataset, np.asarray(data.indices, dtype=np.int64)[rows])
    if isinstance(data, ConcatDataset):
        ends = data.cumulative_sizes
        parts = zip(data.datasets, [0, *ends], ends, strict=False)
        return [
            each
            for part, start, end in parts
            for each in sources(part, rows[(start <= rows) & (rows < end)] - start)
        ]
    return [(data, rows)]


def count_shared(first: Any, second: Any) -> int:
    ours, theirs = (sources(data, np.arange(len(data))) for data in (first, second))
    return sum(
        int(np.isin(rows, other).sum()) for data, rows in ours for source, other in theirs if data is source
    )
