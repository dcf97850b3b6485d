"""A language model's train and design roles as batches. It is never handed a calibration or a test token."""

from collections.abc import Callable

import torch
from torch import Tensor

from eexit import distributed
from eexit.data.windows import Places, WindowBatch, every_position
from eexit.models.decoders import ExitDecoder
from eexit.training.data import ResumableData
from eexit.training.ridge import fit_adapters
from eexit.training.sampler import Share
from eexit.training.settings import LanguageTrainingSettings

Inputs = WindowBatch | Tensor
ReadHidden = Callable[[Places, str], Tensor]
"""Gives the outputs [rows, exits, width] of the exits' blocks. Every process must call it."""


class TokenData(ResumableData):
    """Windows of tokens, for training the backbone.

    Args:
        windows: The last row of each training window.
        measured: The design rows and the train rows of the epoch metrics.
        start_from: The windows that give the adapters their first weights, if they are to have any.
    """

    settings: LanguageTrainingSettings

    def __init__(
        self,
        model: ExitDecoder,
        windows: Places,
        measured: dict[str, Places],
        start_from: Places | None,
        read: ReadHidden,
        settings: LanguageTrainingSettings,
        seed: int,
    ) -> None:
        super().__init__(settings, seed)
        self.model, self.windows, self.measured = model, windows, measured
        self.start_from, self.read = start_from, read
        self.lengths = windows.lengths
        self.share = min(1.0, (settings.epoch_tokens or torch.inf) / int(self.lengths.sum()))

    def setup(self, stage: str) -> None:
        """Runs once the processes have joined, and before Lightning restores a checkpoint."""
        assert self.trainer is not None
        self.model.to(self.trainer.strategy.root_device)
        self.prepare()

    def prepare(self) -> None:
        if self.start_from is not None:
            fit_adapters(self.model, self.read(every_position(self.start_from), "train"))

    def train_lengths(self) -> Tensor:
        return self.lengths

    def train_batches(self) -> Callable[[Share], tuple[Inputs, Tensor, float]]:
        return self.train_batch

    def train_batch(self, share: Share) -> tuple[Inputs, Tensor, float]:
        """Each token counts alike in an epoch, so a step's weight does not depend on its windows' lengths."""
        places = every_position(self.windows[share.rows])
        drawn = torch.randperm(len(places), generator=torch.Generator().manual_seed(share.seed))
        drawn = drawn[: max(1, round(self.share * len(places)))].sort().values
        weight = share.weight * len(places) / (len(drawn) * float(self.lengths.double().mean()))
        return self.train_inputs(share.rows, places, drawn), places[drawn].labels, weight

    def train_inputs(self, windows: list[int], places: Places, drawn: Tensor) -> Inputs:
        return places[drawn].batch()

    def measured_batch(self, role: str, rows: list[int]) -> tuple[Inputs, Tensor]:
        places = self.measured[role][rows]
        return places.batch(), places.labels


class StateData(TokenData):
    """The outputs of a frozen backbone's blocks, computed once, for training the adapters alone."""

    dealing = "whole"

    def prepare(self) -> None:
        self.hidden = self.read(every_position(self.windows), "train")
        self.rows = torch.arange(len(self.hidden)).split(self.lengths.tolist())
        self.measured_hidden = {role: self.read(places, role) for role, places in self.measured.items()}
        fit_adapters(self.model, self.hidden)

    def train_batch(self, share: Share) -> tuple[Inputs, Tensor, float]:
        """Every process draws the step's positions as a single one would, and takes its part of them."""
        hidden, labels, weight = super().train_batch(share)
        assert isinstance(hidden, Tensor)
        mine = distributed.shard(list(range(len(labels))))
        weight = weight * distributed.world_size() if mine else 0.0
        return hidden[mine or [0]], labels[mine or [0]], weight

    def train_inputs(self, windows: list[int], places: Places, drawn: Tensor) -> Inputs:
        return self.hidden[torch.cat([self.rows[window] for window in windows])[drawn]]

    def measured_batch(self, role: str, rows: list[int]) -> tuple[Inputs, Tensor]:
        return self.measured_hidden[role][rows], self.measured[role][rows].labels
