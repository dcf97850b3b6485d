"""Eager PyTorch with the backbone in bfloat16. Pooling, heads and scores keep their precision."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eexit.methods.base import Rule
from eexit.models import Backbone, Hidden, MultiExitModel
from eexit.models.backbone import Batch
from eexit.runtime.engines.base import Engine


class Narrowed(Backbone):
    """A bfloat16 copy of a backbone, which takes float32 inputs and gives float32 features."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.inner = copy.deepcopy(backbone).bfloat16().eval()
        self.modality, self.n_blocks = backbone.modality, backbone.n_blocks
        self.wide = (backbone,)  # For pooling. The tuple keeps it out of the module tree.

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return self.inner.prepare(inputs)

    def tokenised(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.inner.tokenised(inputs)

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        return self.inner.lengths(inputs)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return self.inner.count_truncated(inputs)

    def embed(self, batch: Batch) -> Hidden:
        return self.inner.embed(narrowed(batch))

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.inner.block(index, hidden)

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return self.wide[0].pool(index, Hidden(hidden.values.float(), hidden.lengths))

    def forward(self, batch: Batch) -> Tensor:
        return self.inner(narrowed(batch)).float()


def narrowed(batch: Batch) -> Batch:
    return {name: value.bfloat16() if value.is_floating_point() else value for name, value in batch.items()}


def in_bfloat16(model: MultiExitModel) -> MultiExitModel:
    """The same heads on a bfloat16 copy of the backbone."""
    return copy.deepcopy(model, {id(model.backbone): Narrowed(model.backbone)}).eval()


class EagerBf16(Engine):
    name = "eager-bf16"
    precision = "bfloat16"
    tolerance = 2e-2

    def __init__(self, model: MultiExitModel, rule: Rule | None = None) -> None:
        super().__init__(in_bfloat16(model), rule)

    @classmethod
    def unavailable(cls, device: torch.device, rule: Rule | None = None) -> str | None:
        if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this GPU has no bfloat16"
        return None
