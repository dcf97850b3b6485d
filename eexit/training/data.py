"""The train and design roles as batches. Training is never handed a calibration or a test row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from eexit.data.rows import LabelledRows
from eexit.errors import EexitError
from eexit.inputs import open_image
from eexit.models import MultiExitModel
from eexit.models.backbone import Backbone, Batch, as_batch
from eexit.models.precision import evaluating, serving
from eexit.preprocessing import Arrays
from eexit.training.augmentation import Augmentation, augment
from eexit.training.features import FeatureCache
from eexit.training.sampler import Dealing, Share, StepSampler
from eexit.training.settings import TrainingSettings

STANDARDISING_ROWS = 2048


class ShareDataset(Dataset):
    def __init__(self, collate: Callable[[Share], tuple[Any, Tensor, float]]) -> None:
        self.collate = collate

    def __getitem__(self, share: Share) -> tuple[Any, Tensor, float] | EexitError:
        try:
            return self.collate(share)
        except EexitError as error:  # Raised in a worker, it would get a traceback in its message.
            return error


@dataclass(frozen=True)
class RawBatches:
    """Makes training batches. Workers that are not forked get a pickle of it, so it holds no Trainer."""

    rows: LabelledRows
    prepare: Callable[[Sequence[Any]], Batch]
    are_images: bool
    augmentation: Augmentation

    def __call__(self, share: Share) -> tuple[Batch, Tensor, float]:
        share = at_least_two(share)
        inputs: Sequence[Any] = [self.rows.inputs[row] for row in share.rows]
        if self.augmentation != "none":
            inputs = augment(inputs, self.augmentation, share.seed)
        elif self.are_images:
            inputs = [open_image(image) for image in inputs]
        return self.prepare(inputs), self.rows.labels[share.rows], share.weight


def at_least_two(share: Share) -> Share:
    """Batch norm refuses a single value, and two halves have the same gradient."""
    return replace(share, rows=share.rows * 2, weight=share.weight / 2) if len(share.rows) == 1 else share


def preparer(backbone: Backbone) -> Callable[[Sequence[Any]], Batch]:
    """`backbone.prepare`. For eexit's own backbones it is given without the weights."""
    if not type(backbone).__module__.startswith("eexit."):
        return backbone.prepare
    return partial(prepared, getattr(backbone, "preprocessor" if backbone.modality == "text" else "spec"))


def prepared(preprocess: Callable[[Sequence[Any]], Arrays], inputs: Sequence[Any]) -> Batch:
    return as_batch(preprocess(inputs))


class ResumableData(LightningDataModule):
    """Deals the train rows to steps and processes, from the epoch at which a checkpoint left off."""

    first_epoch = 0
    dealing: Dealing = "each"
    workers = 0

    def __init__(self, settings: TrainingSettings, seed: int) -> None:
        super().__init__()
        self.settings, self.seed = settings, seed

    def state_dict(self) -> dict[str, Any]:
        assert self.trainer is not None
        return {"next_epoch": self.trainer.current_epoch + 1}  # Checkpoints are saved as an epoch ends.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first_epoch = state_dict["next_epoch"]

    def train_batches(self) -> Callable[[Share], tuple[Any, Tensor, float]]:
        raise NotImplementedError

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, EexitError):
            raise batch
        return batch

    def train_lengths(self) -> Tensor:
        raise NotImplementedError

    def train_dataloader(self) -> DataLoader:
        sampler = StepSampler(self.train_lengths(), self.settings.batch_size, self.seed, self.dealing)
        sampler.set_epoch(self.first_epoch)  # Workers read ahead before Lightning sets the epoch.
        # Its own generator keeps the loader from drawing on the stream that dropout uses.
        return DataLoader(
            ShareDataset(self.train_batches()),
            batch_size=None,
            sampler=sampler,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            generator=torch.Generator(),
        )


class RawData(ResumableData):
    """Preprocessed inputs, for training the backbone."""

    def __init__(
        self,
        model: MultiExitModel,
        train: LabelledRows,
        design: LabelledRows,
        settings: TrainingSettings,
        seed: int,
    ) -> None:
        super().__init__(settings, seed)
        self.model, self.train, self.design = model, train, design
        self.workers = settings.workers

    def inputs(self, rows: LabelledRows, batch: list[int]) -> Any:
        return self.model.prepare([rows.inputs[row] for row in batch])

    def train_batches(self) -> Callable[[Share], tuple[Any, Tensor, float]]:
        prepare = preparer(self.model.backbone)
        return RawBatches(self.train, prepare, self.model.kind == "image", self.settings.augment)

    def plain_train_batch(self, batch: list[int]) -> tuple[Any, Tensor]:
        return self.inputs(self.train, batch), self.train.labels[batch]

    def design_batch(self, batch: list[int]) -> tuple[Any, Tensor]:
        return self.inputs(self.design, batch), self.design.labels[batch]

    def train_lengths(self) -> Tensor:
        return self.model.lengths(self.train.inputs)

    def standardise(self) -> None:
        """Fit the heads' feature scaling with no cache, on fewer rows."""
        model, rows = self.model, torch.arange(min(len(self.train), STANDARDISING_ROWS // 8))
        with evaluating(model), serving(model.device):
            batches = [
                self.inputs(self.train, batch.tolist()) for batch in rows.split(self.settings.eval_batch_size)
            ]
            model.heads.standardise(torch.cat([model.features(batch) for batch in batches]))


class FeatureData(RawData):
    """Cached features, for training the heads alone.

    Such a step is too small to gain from sharing. Every process takes all of it, with the same dropout.
    """

    cache: FeatureCache

    def __init__(self, cache_root: Path, *args: Any) -> None:
        super().__init__(*args)
        self.cache_root = cache_root
        self.dealing = "whole"
        self.workers = 0

    def setup(self, stage: str) -> None:
        """Runs once the processes have joined, and before Lightning restores a checkpoint."""
        assert self.trainer is not None
        device = self.trainer.strategy.root_device
        self.cache = FeatureCache(self.cache_root, self.model, device, self.settings.workers)
        self.model.to(device)
        self.cache.fill(self.model, self.train, "train", self.settings.eval_batch_size)
        self.cache.fill(self.model, self.design, "design", self.settings.eval_batch_size)
        self.model.cpu().heads.standardise(self.cache(self.train.keys[:STANDARDISING_ROWS]))

    def inputs(self, rows: LabelledRows, batch: list[int]) -> Tensor:
        return self.cache(rows.keys[batch])

    def train_batches(self) -> Callable[[Share], tuple[Any, Tensor, float]]:
        return self.train_batch

    def train_batch(self, share: Share) -> tuple[Tensor, Tensor, float]:
        share = at_least_two(share)
        return *self.plain_train_batch(share.rows), share.weight

    def train_lengths(self) -> Tensor:
        return torch.ones(len(self.train))
