"""Training batches in which every row counts exactly once an epoch, on any number of processes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from eexit import distributed
from eexit.models.batching import length_batches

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


class StepSampler(Sampler[Share]):
    """Deals each step's rows to the processes, weighted so that DDP's average is the mean over those rows.

    Lightning's own sampler repeats rows to even out the shards. Here a process with no row of its own
    runs one at weight zero, since DDP needs a backward pass from each.

    Args:
        lengths: Rows of similar length are batched together, within shuffled pools of a few steps.
    """

    def __init__(self, lengths: Tensor, batch_size: int, seed: int, dealing: Dealing = "each") -> None:
        self.lengths, self.seed, self.epoch = lengths, seed, 0
        self.dealing = dealing
        self.step_size = batch_size * (distributed.world_size() if dealing == "each" else 1)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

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
            mine = distributed.shard(rows)
            weight = distributed.world_size() / len(rows) if mine else 0.0
            yield Share(mine or rows[:1], weight, seed + distributed.rank())
