"""The `--training.*` options, and the regimes as lists of stages. A stage is one `Trainer.fit`."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from eexit.config import Settings
from eexit.devices import evaluating
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.models import MultiExitModel

Augmentation = Literal["none", "crop", "crop_flip", "resized_crop_flip"]
Regime = Literal["frozen", "lora", "joint", "two_stage"]


@dataclass
class TrainingSettings(Settings):
    """How the weights are fitted. Epochs, devices and precision are the trainer's options.

    Args:
        regime: What is trained. By default a pretrained backbone is frozen and any other is trained jointly.
        batch_size: Training rows a step: in all on a frozen backbone, and for each device while it trains.
        eval_batch_size: Rows a batch wherever the backbone runs with no gradients.
        optimizer: adamw, or sgd with momentum 0.9.
        head_lr: The peak learning rate for the heads.
        backbone_lr: The same for the backbone; by default 3e-5 if it is pretrained, else the heads'. For
            lora it is the adapters' rate, by default 5e-4.
        weight_decay: Weight decay, on matrices only.
        warmup: The share of steps over which the learning rate rises. It then falls to zero along a cosine.
        exit_weights: Each exit's weight in the loss: uniform, by depth, or one number an exit.
        distillation: The weight of the last exit as a teacher of the others; by default 2 on a frozen
            backbone, and 0 while the backbone trains.
        patience: Stop after this many epochs with no fall in the design role's loss; by default never.
        head_epochs: Epochs of the second stage of two_stage.
        augment: Random crops and flips of the train role's images, while the backbone trains.
        freeze_batch_norm: Keep batch norm's statistics and parameters fixed while the backbone trains.
        compile: Compile each block of a backbone that trains. It needs a C++ compiler, or Triton on a GPU.
        workers: How many workers decode images for each device: processes for training batches, and threads
            for features, calibration and test. Texts are tokenised on all cores whatever it is.
        token_cache_gib: The most disk space for the tokens that heads with --model.pooling tokens train on.
            With more tokens than that, a frozen backbone runs in every epoch.
        lora_rank: The rank of each LoRA adapter.
        lora_alpha: An adapter's output is scaled by this over its rank; by default twice the rank.
        lora_dropout: Dropout on each adapter's input.
        gradient_checkpointing: Save memory while the backbone trains, by running each block again in the
            backward pass.
        details: Show every epoch metric in the progress bar, and not five. The command takes it as --details,
            which also adds the papers' figures to the closing table.
        solve_heads: After the epochs on cached features, solve each head's output layer as a logistic
            regression, whose penalty the design role chooses.
    """

    prefix = "--training."

    regime: Regime | None = None
    batch_size: int = 64
    eval_batch_size: int = 32
    optimizer: Literal["adamw", "sgd"] = "adamw"
    head_lr: float = 1e-3
    backbone_lr: float | None = None
    weight_decay: float = 0.01
    warmup: float = 0.1
    exit_weights: Literal["uniform", "depth"] | list[float] = "uniform"
    distillation: float | None = None
    patience: int | None = None
    head_epochs: int = 10
    augment: Augmentation = "none"
    freeze_batch_norm: bool = False
    compile: bool = False
    workers: int = 0
    token_cache_gib: float = field(default=8.0, kw_only=True)
    lora_rank: int = field(default=8, kw_only=True)
    lora_alpha: float | None = field(default=None, kw_only=True)
    lora_dropout: float = field(default=0.0, kw_only=True)
    gradient_checkpointing: bool = field(default=False, kw_only=True)
    details: bool = field(default=False, kw_only=True)
    solve_heads: bool = field(default=True, kw_only=True)

    def check(self) -> None:
        sizes = ("batch_size", "eval_batch_size", "patience", "head_epochs", "lora_rank")
        for name in (*sizes, "head_lr", "backbone_lr", "lora_alpha"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise EexitError(f"--training.{name} must be above 0; got {value}.")
        if not 0 <= self.warmup <= 1:
            raise EexitError(f"--training.warmup is a share of the steps, from 0 to 1; got {self.warmup}.")
        for name in ("weight_decay", "workers", "distillation", "token_cache_gib"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise EexitError(f"--training.{name} must be 0 or more; got {value}.")
        if not 0 <= self.lora_dropout < 1:
            raise EexitError(
                f"--training.lora_dropout must be at least 0 and below 1; got {self.lora_dropout}."
            )
        for name in ("lora_rank", "lora_alpha", "lora_dropout"):
            if self.regime != "lora" and getattr(self, name) != getattr(TrainingSettings, name):
                raise EexitError(f"--training.{name} needs --training.regime lora.")

    def weights(self, depths: tuple[int, ...]) -> list[float]:
        if isinstance(self.exit_weights, str):
            return [float(max(depth, 1)) if self.exit_weights == "depth" else 1.0 for depth in depths]
        if len(self.exit_weights) != len(depths) or not all(weight > 0 for weight in self.exit_weights):
            raise EexitError(
                f"--training.exit_weights needs {len(depths)} positive numbers, one an exit; "
                f"got {self.exit_weights}."
            )
        return self.exit_weights


@dataclass
class LanguageTrainingSettings(TrainingSettings):
    """How a language model's exits are fitted. A row is a window of at most `model.max_length` tokens.

    Args:
        batch_size: Windows a step: in all on a frozen backbone, and for each device while it trains.
        head_lr: The peak learning rate for the adapters.
        exit_weights: Each exit's weight in the loss: uniform, by depth, or one number an exit.
        distillation: The weight of the last exit as a teacher of the others; by default 8 on a frozen
            backbone, and 0 while the backbone trains.
        head_epochs: Epochs of the second stage of two_stage.
        adapters: Give each early exit a linear map of its own, in front of the shared head.
        layer_dropout: The chance that a window skips the last block while the backbone trains. It falls to
            0 at the first block (LayerSkip, arXiv 2404.16710).
        tokens: How many of the train role's tokens are used; by default 32,768 on a frozen backbone, and
            otherwise all.
        epoch_tokens: At about how many of those, drawn afresh, an epoch takes the loss; by default 4,096 on a
            frozen backbone, and otherwise all.
    """

    batch_size: int = 8
    head_lr: float = 2e-4
    exit_weights: Literal["uniform", "depth"] | list[float] = "depth"
    distillation: float | None = None
    head_epochs: int = 2
    adapters: bool = True
    layer_dropout: float = 0.0
    tokens: int | None = None
    epoch_tokens: int | None = None

    def check(self) -> None:
        super().check()
        for name in ("tokens", "epoch_tokens"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise EexitError(f"--training.{name} must be above 0; got {value}.")
        if not 0 <= self.layer_dropout < 1:
            raise EexitError(
                f"--training.layer_dropout must be at least 0 and below 1; got {self.layer_dropout}."
            )
        if self.augment != "none" or self.freeze_batch_norm:
            raise EexitError(
                "--training.augment and --training.freeze_batch_norm are not for language models."
            )


@dataclass(frozen=True)
class Stage:
    name: str
    exit_weights: list[float]
    """An exit of weight 0 is left as it is."""
    trains_backbone: bool
    epochs: int | None = None
    """By default the trainer's."""
    lora: bool = False
    """Whether the backbone trains through adapters alone."""

    @property
    def keeps_features(self) -> bool:
        """Whether the features stay near what they are at first, so that the heads can be scaled to them."""
        return self.lora or not self.trains_backbone


def plan_stages(model: MultiExitModel, settings: TrainingSettings) -> list[Stage]:
    weights = settings.weights(model.depths)
    regime = settings.regime or ("frozen" if model.settings.pretrained else "joint")
    if settings.augment != "none" and (regime == "frozen" or model.kind != "image"):
        raise EexitError("--training.augment needs images, and --training.regime lora, joint or two_stage.")
    if model.settings.keep_head and regime == "frozen":
        weights = [*weights[:-1], 0.0]
    return stages_of(regime, weights, settings.head_epochs)


def stages_of(regime: Regime, weights: list[float], head_epochs: int) -> list[Stage]:
    if regime == "frozen":
        return [Stage("heads", weights, trains_backbone=False)]
    if regime == "lora":
        return [Stage("lora", weights, trains_backbone=True, lora=True)]
    if regime == "joint" or len(weights) == 1:
        return [Stage("joint", weights, trains_backbone=True)]
    return [
        Stage("backbone", [0.0] * (len(weights) - 1) + [1.0], trains_backbone=True),
        Stage("heads", [*weights[:-1], 0.0], trains_backbone=False, epochs=head_epochs),
    ]


def freeze_for(stage: Stage, model: MultiExitModel) -> None:
    """Leave trainable exactly what the stage's loss reaches; DDP stops at a parameter with no gradient."""
    for head, weight in zip(model.heads, stage.exit_weights, strict=True):
        head.requires_grad_(weight > 0)
    for pool, weight in zip(model.attention, stage.exit_weights, strict=False):
        pool.requires_grad_(weight > 0)
    if not stage.trains_backbone:
        model.backbone.requires_grad_(False)
        return
    parameters = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    with evaluating(model), torch.enable_grad():
        logits = model(model.on_device(probe_inputs(model.kind)[:1]))
        gradients = torch.autograd.grad(logits.sum(), parameters, allow_unused=True) if parameters else ()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
