"""Batches for training: their order, their augmentation and the DataModules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from eexit.data.rows import LabelledRows
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import open_image
from eexit.models import MultiExitModel
from eexit.models.backbone import Backbone, Batch, as_batch, plain_preprocessor
from eexit.models.model import length_batches
from eexit.preprocessing import Arrays
from eexit.training.features import FeatureCache, TokenCache
from eexit.training.settings import Augmentation, TrainingSettings


def augment(images: Sequence[Any], kind: Augmentation, seed: int) -> list[Image.Image]:
    """The draws follow `seed` alone, so they are the same in a worker process and after resuming."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [augment_one(open_image(image), kind) for image in images]


def augment_one(image: Image.Image, kind: Augmentation) -> Image.Image:
    from torchvision import transforms

    size = (image.height, image.width)
    if kind == "resized_crop_flip":
        image = transforms.RandomResizedCrop(min(size))(image)
    else:  # CIFAR's usual 4 pixels of 32.
        image = transforms.RandomCrop(size, padding=min(size) // 8)(image)
    return image if kind == "crop" else transforms.RandomHorizontalFlip()(image)


BATCHES_PER_POOL = 16

Dealing = Literal["each", "split", "whole"]
"""Each process adds a batch to the step; or they split one batch; or every one is given that whole batch."""


@dataclass(frozen=True)
class Share:
    """One process's rows of a step, and the weight of each in its loss."""

    rows: list[int]
    weight: float
    seed: int
    """For this share's augmentation."""


class StepSampler(DistributedSampler[Share]):
    """Deals each step's rows to the processes, weighted so that DDP's average is the mean over those rows.

    Lightning's own sampler repeats rows to even out the shards. Here a process with no row of its own
    runs one at weight zero, since DDP needs a backward pass from each. A Trainer leaves a
    `DistributedSampler` in place.

    Args:
        lengths: Rows of similar length are batched together, within shuffled pools of a few steps.
    """

    def __init__(
        self,
        lengths: Tensor,
        batch_size: int,
        seed: int,
        dealing: Dealing = "each",
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        super().__init__(TensorDataset(lengths), processes, rank, seed=seed)
        self.lengths = lengths
        self.dealing = dealing
        self.step_size = batch_size * (processes if dealing == "each" else 1)

    def __len__(self) -> int:
        return math.ceil(len(self.lengths) / self.step_size)

    def __iter__(self) -> Iterator[Share]:
        generator = np.random.default_rng([self.seed, self.epoch])
        pools = torch.from_numpy(generator.permutation(len(self.lengths))).split(
            self.step_size * BATCHES_PER_POOL
        )
        steps = [
            pool[batch] for pool in pools for batch in length_batches(self.lengths[pool], self.step_size)
        ]
        for step in generator.permutation(len(steps)):
            rows = steps[step].tolist()
            seed = int(generator.integers(2**62))
            if self.dealing == "whole":
                yield Share(rows, 1 / len(rows), seed)
                continue
            mine = rows[self.rank :: self.num_replicas]
            weight = self.num_replicas / len(rows) if mine else 0.0
            yield Share(mine or rows[:1], weight, seed + self.rank)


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
    plain_rgb: bool = False

    def __call__(self, share: Share) -> tuple[Batch, Tensor, float]:
        share = at_least_two(share)
        inputs: Sequence[Any] = [self.rows.inputs[row] for row in share.rows]
        if self.are_images:
            inputs = [open_image(image, self.plain_rgb) for image in inputs]
        if self.augmentation != "none":
            inputs = augment(inputs, self.augmentation, share.seed)
        return self.prepare(inputs), self.rows.labels[share.rows], share.weight


def at_least_two(share: Share) -> Share:
    """Batch norm refuses a single value, and two halves have the same gradient."""
    return replace(share, rows=share.rows * 2, weight=share.weight / 2) if len(share.rows) == 1 else share


def preparer(backbone: Backbone) -> Callable[[Sequence[Any]], Batch]:
    """`backbone.prepare`, without the weights where it can be had so."""
    preprocessor = plain_preprocessor(backbone)
    return backbone.prepare if preprocessor is None else partial(prepared, preprocessor)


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
        place = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        sampler = StepSampler(self.train_lengths(), self.settings.batch_size, self.seed, self.dealing, *place)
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
        backbone, are_images = self.model.backbone, self.model.kind == "image"
        return RawBatches(
            self.train, preparer(backbone), are_images, self.settings.augment, backbone.plain_rgb
        )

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

    def __init__(self, cache: FeatureCache, *args: Any) -> None:
        super().__init__(*args)
        self.cache = cache
        self.dealing = "whole"
        self.workers = 0
        self.checkpoint_solves = False

    @property
    def solves(self) -> bool:
        """Whether the heads are solved after the epochs. A run that an earlier release began is not."""
        resumed = self.trainer is not None and self.trainer.ckpt_path is not None
        return self.checkpoint_solves if resumed else self.settings.solve_heads

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"solves": self.solves}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.checkpoint_solves = state_dict.get("solves", False)

    def exit_features(self, exit_index: int, rows: LabelledRows) -> Tensor:
        """[rows, features]: what one head reads."""
        widths = self.model.fixed_widths
        return self.cache.part(rows.keys, sum(widths[:exit_index]), widths[exit_index])

    def standardise(self) -> None:
        self.model.heads.standardise(
            self.cache(self.train.keys[:STANDARDISING_ROWS]), self.model.fixed_widths
        )

    def inputs(self, rows: LabelledRows, batch: list[int]) -> Any:
        return self.cache(rows.keys[batch])

    def train_batches(self) -> Callable[[Share], tuple[Any, Tensor, float]]:
        return self.train_batch

    def train_batch(self, share: Share) -> tuple[Any, Tensor, float]:
        share = at_least_two(share)
        return *self.plain_train_batch(share.rows), share.weight

    def train_lengths(self) -> Tensor:
        return torch.ones(len(self.train))


class TokenData(FeatureData):
    """Cached features and tokens, for training heads that attend over the tokens."""

    cache: TokenCache

    def inputs(self, rows: LabelledRows, batch: list[int]) -> Any:
        return self.cache.batch(rows.keys[batch])

    def exit_features(self, exit_index: int, rows: LabelledRows) -> Tensor:
        fixed = super().exit_features(exit_index, rows)
        if exit_index >= len(self.model.attention):
            return fixed
        pool, own = self.model.attention[exit_index], range(exit_index, exit_index + 1)
        batches = (self.cache.tokens(keys, own) for keys in rows.keys.split(self.settings.eval_batch_size))
        return torch.cat([fixed, torch.cat([pool(tokens[0].float(), mask) for tokens, mask in batches])], 1)

    def train_lengths(self) -> Tensor:
        return self.model.lengths(self.train.inputs)
