"""A classifier's LightningModule, and its loss."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from eexit.models.heads import Heads, TokenHeads
from eexit.training.settings import TrainingSettings

TEMPERATURE = 3.0


def exit_losses(logits: Tensor, labels: Tensor, distillation: float) -> Tensor:
    """[rows, exits]: cross-entropy, plus `distillation` times the divergence from the last exit."""
    targets = labels[:, None].expand(-1, logits.shape[1])
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    if not distillation:
        return losses
    students = (logits / TEMPERATURE).log_softmax(-1)
    teacher = students[:, -1:].detach()
    divergence = (teacher.exp() * (teacher - students)).sum(-1)
    # The squared temperature keeps the gradient on the scale of the cross-entropy's.
    return losses + distillation * TEMPERATURE**2 * divergence


class ExitClassifier(LightningModule):
    """Trains a network that returns logits [rows, exits, labels] on the weighted mean of the exits' losses.

    Args:
        backbone_lr: The learning rate of the parameters under `network.backbone`, if it has one.
    """

    exit_weights: Tensor
    backbone_prefix = "backbone."

    def __init__(
        self,
        network: nn.Module,
        exit_weights: Sequence[float],
        settings: TrainingSettings,
        backbone_lr: float,
        seed: int,
    ) -> None:
        super().__init__()
        self.network, self.settings, self.backbone_lr, self.seed = network, settings, backbone_lr, seed
        self.register_buffer("exit_weights", torch.tensor(exit_weights) / sum(exit_weights), persistent=False)
        self.train()  # from_pretrained leaves a model in eval mode, and Lightning keeps what it finds.
        if settings.freeze_batch_norm:
            for layer in self.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.eval().requires_grad_(False)

    def forward(self, inputs: Any) -> Tensor:
        return self.network(inputs)

    def on_train_epoch_start(self) -> None:
        """Seed dropout by epoch, so that a resumed run draws what an unbroken one would.

        On cached rows, all processes take one batch, and so draw alike.
        """
        rank = 0 if isinstance(self.network, Heads | TokenHeads) else self.global_rank
        entropy = np.random.SeedSequence([self.seed, self.current_epoch, rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def training_step(self, batch: tuple[Any, Tensor, float]) -> Tensor:
        inputs, labels, row_weight = batch
        losses = (
            exit_losses(self(inputs).float(), labels, self.settings.distillation or 0) @ self.exit_weights
        )
        self.log("train/loss", losses.mean(), batch_size=len(labels))
        return losses.sum() * row_weight

    def fixed_weights(self) -> list[str]:
        """The names of the backbone's weights that do not train."""
        parameters = self.network.named_parameters(remove_duplicate=False)
        return [
            f"network.{name}"
            for name, value in parameters
            if name.startswith(self.backbone_prefix) and not value.requires_grad
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Leave out the fixed weights. Under LoRA they are nearly all."""
        for name in self.fixed_weights():
            del checkpoint["state_dict"][name]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        own = self.state_dict()
        fixed = {name: own[name] for name in self.fixed_weights()}
        return super().load_state_dict(fixed | dict(state_dict), strict, assign)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                lr = self.backbone_lr if name.startswith(self.backbone_prefix) else self.settings.head_lr
                decay = self.settings.weight_decay if parameter.ndim > 1 else 0.0
                groups.setdefault((lr, decay), []).append(parameter)
        options = [
            {"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()
        ]
        optimizer: torch.optim.Optimizer
        if self.settings.optimizer == "sgd":
            optimizer = torch.optim.SGD(options, momentum=0.9)
        else:  # Lightning cannot clip gradients under a fused step in mixed precision.
            optimizer = torch.optim.AdamW(options, fused=not self.trainer.gradient_clip_val)
        steps = int(self.trainer.estimated_stepping_batches)
        factor = partial(warmup_cosine, warmup=round(self.settings.warmup * steps), total=steps)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def warmup_cosine(step: int, warmup: int, total: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, total - warmup)))) / 2
