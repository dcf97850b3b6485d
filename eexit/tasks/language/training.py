"""Training a language model's exits: its loss, its LightningModule, its batches and the stages."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eexit import distributed
from eexit.callbacks import PathwiseCalibration
from eexit.devices import serving
from eexit.errors import EexitError
from eexit.methods.settings import MethodSettings
from eexit.models.decoders import ExitDecoder, exit_states, hidden_at, next_token_costs
from eexit.tasks.language.corpus import DESIGN_ROWS, TABLE_DOCUMENTS, Corpus, read_hidden
from eexit.tasks.language.positions import (
    TokenPositions,
    WindowBatch,
    covered,
    every_position,
    training_windows,
)
from eexit.training.blocks import add_lora
from eexit.training.checkpoints import share_weights
from eexit.training.classifier import ExitClassifier
from eexit.training.data import ResumableData, Share
from eexit.training.settings import LanguageTrainingSettings, Stage, stages_of
from eexit.training.stages import backbone_lr, run_stage
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

LOGITS_AT_ONCE = 2**24


def vocabulary_loss(
    states: Tensor, head: Tensor, labels: Tensor, weights: Tensor, distillation: float
) -> Tensor:
    """The sum over rows of the exits' weighted losses, from states [rows, exits, width].

    An exit's loss is its cross-entropy, plus `distillation` times its divergence from the last exit. An exit
    of weight 0 gets no gradient.
    """
    return VocabularyLoss.apply(states, head, labels, weights, distillation)


class VocabularyLoss(torch.autograd.Function):
    """Takes the gradients while the logits are at hand. Autograd would keep them all, or project twice."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, head: Tensor, labels: Tensor, weights: Tensor, distillation: float
    ) -> Tensor:
        total, of_states = states.new_zeros((), dtype=torch.float32), torch.zeros_like(states)
        of_head = torch.zeros_like(head) if context.needs_input_grad[1] else None
        trained = [(index, weight) for index, weight in enumerate(weights.tolist()) if weight]
        for rows in torch.arange(len(labels), device=labels.device).split(
            max(1, LOGITS_AT_ONCE // len(head))
        ):
            last = log_probabilities(states[rows, -1], head) if distillation or weights[-1] else None
            teacher = None if last is None or not distillation else last.exp()
            for index, weight in trained:
                is_last = last is not None and index == len(weights) - 1
                own = last if is_last and last is not None else log_probabilities(states[rows, index], head)
                loss, slope = loss_and_slope(own, labels[rows], None if is_last else teacher, distillation)
                total += weight * loss
                of_states[rows, index] = weight * (slope @ head).to(states.dtype)
                if of_head is not None:
                    of_head.add_(slope.T @ states[rows, index], alpha=weight)
        context.save_for_backward(of_states, of_head)
        return total

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * outer[0] for saved in context.saved_tensors)
        return *gradients, None, None, None


def log_probabilities(states: Tensor, head: Tensor) -> Tensor:
    return (states @ head.T).log_softmax(-1, dtype=torch.float32)


def loss_and_slope(
    own: Tensor, labels: Tensor, teacher: Tensor | None, distillation: float
) -> tuple[Tensor, Tensor]:
    """The summed loss of log-probabilities [rows, vocabulary], and its gradient in their logits."""
    rows = torch.arange(len(labels), device=labels.device)
    loss, slope = -own[rows, labels].sum(), own.exp()
    if teacher is not None:
        loss += distillation * torch.nn.functional.kl_div(own, teacher, reduction="sum")
        slope.lerp_(teacher, -distillation)
    slope[rows, labels] -= 1
    return loss, slope


class ExitLanguageModel(ExitClassifier):
    """A classifier of the next token. Its input is windows of tokens, or a frozen decoder's block outputs."""

    network: ExitDecoder
    settings: LanguageTrainingSettings
    backbone_prefix = "decoder."

    def __init__(
        self,
        network: ExitDecoder,
        stage: Stage,
        settings: LanguageTrainingSettings,
        backbone_lr: float,
        seed: int,
    ) -> None:
        network.decoder.requires_grad_(stage.trains_backbone)
        if stage.lora:
            add_lora(network.decoder, settings, seed)
        for adapter, weight in zip(network.adapters, stage.exit_weights, strict=False):
            adapter.requires_grad_(weight > 0)
        weights = [*stage.exit_weights[:-1], stage.exit_weights[-1] * stage.trains_backbone]
        super().__init__(network, weights, settings, backbone_lr, seed)

    def states(self, inputs: WindowBatch | Tensor) -> Tensor:
        if isinstance(inputs, WindowBatch):
            inputs = hidden_at(self.network, *inputs, self.settings.layer_dropout * self.training)
        return exit_states(self.network, inputs)

    def forward(self, inputs: WindowBatch | Tensor) -> Tensor:
        """Logits [rows, exits, vocabulary]."""
        return self.network.decoder.head(self.states(inputs))

    def training_step(self, batch: tuple[Any, Tensor, float]) -> Tensor:
        inputs, labels, token_weight = batch
        head, distillation = self.network.decoder.head.weight, self.settings.distillation or 0
        loss = vocabulary_loss(self.states(inputs), head, labels, self.exit_weights, distillation)
        self.log("train/loss", loss / len(labels), batch_size=len(labels))
        return loss * token_weight


ROWS_AT_ONCE = 4096
PENALTY = 2.0
"""On standardised inputs, in rows for each unit of width."""


def fit_adapters(model: ExitDecoder, hidden: Tensor) -> None:
    """`hidden` [tokens, exits, width] holds the outputs of the exits' blocks."""
    with serving(model.device):
        for index, adapter in enumerate(model.adapters):
            weight, bias = ridge(model, hidden, index)
            adapter.load_state_dict({"weight": weight, "bias": bias})


def ridge(model: ExitDecoder, hidden: Tensor, index: int) -> tuple[Tensor, Tensor]:
    """The adapter's input and what it should add are centred on all the rows, a block at a time."""
    width, norm = hidden.shape[-1], model.decoder.norm

    def inputs_and_targets(block: Tensor) -> Tensor:
        own, last = block[:, index].to(model.device), block[:, -1].to(model.device)
        return torch.cat([F.rms_norm(own, (width,), eps=1e-6), norm(last) - norm(own)], 1)

    blocks = hidden.split(ROWS_AT_ONCE)
    mean = torch.stack([inputs_and_targets(block).sum(0) for block in blocks]).sum(0) / len(hidden)
    products = torch.zeros(width, 2 * width, dtype=torch.float64)
    for block in blocks:
        centred = inputs_and_targets(block) - mean
        products += (centred[:, :width].T @ centred).cpu()
    gram, cross = products.split(width, 1)
    variances = (gram.diagonal() / len(hidden)).clamp(min=1e-6)
    weight = torch.linalg.solve(gram + (PENALTY * width * variances).diag(), cross).T.to(mean)
    return weight, mean[width:] - weight @ mean[:width]


Inputs = WindowBatch | Tensor
ReadHidden = Callable[[TokenPositions, str], Tensor]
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
        windows: TokenPositions,
        measured: dict[str, TokenPositions],
        start_from: TokenPositions | None,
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

    def train_inputs(self, windows: list[int], places: TokenPositions, drawn: Tensor) -> Inputs:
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

    def train_inputs(self, windows: list[int], places: TokenPositions, drawn: Tensor) -> Inputs:
        return self.hidden[torch.cat([self.rows[window] for window in windows])[drawn]]

    def measured_batch(self, role: str, rows: list[int]) -> tuple[Inputs, Tensor]:
        return self.measured_hidden[role][rows], self.measured[role][rows].labels


FROZEN_TOKENS, FROZEN_EPOCH_TOKENS, FROZEN_DISTILLATION = 2**15, 2**12, 8.0
FROM_SCRATCH_LR = 1e-3


def plan_language_stages(
    model: ExitDecoder, settings: LanguageTrainingSettings, pretrained: bool
) -> list[Stage]:
    """With no adapter, a frozen backbone leaves nothing to train."""
    regime = settings.regime or ("frozen" if pretrained else "joint")
    if settings.layer_dropout and regime == "frozen":
        raise EexitError("--training.layer_dropout needs --training.regime lora, joint or two_stage.")
    stages = stages_of(regime, settings.weights(model.depths), settings.head_epochs)
    return [stage for stage in stages if stage.trains_backbone or model.adapters]


def token_limit(settings: LanguageTrainingSettings, stages: list[Stage]) -> int | None:
    """The most train tokens that any of these stages reads."""
    return settings.tokens or (None if any(stage.trains_backbone for stage in stages) else FROZEN_TOKENS)


@dataclass(frozen=True)
class LanguageTraining:
    """Trains a language model's stages. It is handed the train and design roles only."""

    model: ExitDecoder
    stages: list[Stage]
    train: Corpus
    design: Corpus
    settings: LanguageTrainingSettings
    method: MethodSettings
    trainers: Trainers
    seed: int
    pretrained: bool

    def windows(self, tokens: int | None) -> TokenPositions:
        return training_windows(self.train.tokens, self.train.context, tokens)

    @cached_property
    def fitted(self) -> Corpus:
        """The parts of the train documents that training reads."""
        tokens = covered(self.windows(token_limit(self.settings, self.stages)))
        return replace(self.train, tokens=tokens, keys=self.train.keys[: len(tokens)])

    def run(self, stage: Stage) -> None:
        """Train or resume one stage, and leave its best epoch's weights in the model."""
        settings = self.settings_for(stage)
        rate = backbone_lr(stage, settings, self.pretrained, FROM_SCRATCH_LR)
        module = ExitLanguageModel(self.model, stage, settings, rate, self.seed)
        data = self.data(stage, settings)
        if self.trainers.is_main:
            tokens, trained = (
                int(data.lengths.sum()),
                "the model" if stage.trains_backbone else "the adapters",
            )
            logger.info("Training %s on %s tokens.", trained, f"{tokens:,}")
        run_stage(self.trainers, stage, module, data, self.epoch_metrics(stage, data), self.model.decoder)
        share_weights(self.model)

    def settings_for(self, stage: Stage) -> LanguageTrainingSettings:
        settings = self.settings
        if stage.trains_backbone:
            return settings
        return replace(
            settings,
            distillation=FROZEN_DISTILLATION if settings.distillation is None else settings.distillation,
            epoch_tokens=settings.epoch_tokens or FROZEN_EPOCH_TOKENS,
        )

    def data(self, stage: Stage, settings: LanguageTrainingSettings) -> TokenData:
        measured = {
            "design": self.design.drawn(rows=DESIGN_ROWS),
            "train": self.fitted.drawn(rows=DESIGN_ROWS // 2, documents=TABLE_DOCUMENTS["train"] // 4),
        }
        starts = self.pretrained and self.model.adapters and stage.exit_weights[0]
        return (TokenData if stage.trains_backbone else StateData)(
            self.model,
            self.windows(token_limit(settings, [stage])),
            measured,
            self.windows(min(settings.tokens or FROZEN_TOKENS, FROZEN_TOKENS)) if starts else None,
            partial(read_hidden, self.model, settings.eval_batch_size),
            settings,
            self.seed,
        )

    def epoch_metrics(self, stage: Stage, data: TokenData) -> PathwiseCalibration:
        return PathwiseCalibration(
            range(len(data.measured["design"])),
            self.method,
            next_token_costs(self.model, data.measured["design"].lengths),
            self.settings.eval_batch_size,
            partial(data.measured_batch, "design"),
            stage.exit_weights,
            dimension=self.model.decoder.width,
            train=range(len(data.measured["train"])),
            train_collate_fn=partial(data.measured_batch, "train"),
            details=self.settings.details,
            n_train=len(self.fitted),
        )
