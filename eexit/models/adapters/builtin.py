"""ResNet-56 and MSDNet."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters.images import ImageBackbone
from eexit.models.backbone import Batch, Hidden
from eexit.models.networks.msdnet import FACTORS, MSDNet
from eexit.models.networks.resnet56 import ResNet56
from eexit.models.settings import ModelSettings
from eexit.preprocessing import ImageSpec, described

IMAGE_SIZE = 32


class Builtin(ImageBackbone):
    network: Any

    def __init__(self, name: str, options: dict[str, Any], spec: ImageSpec) -> None:
        try:
            model = self.network(**options)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise EexitError(f"--model.options {options} do not make a {name}: {error}.") from error
        super().__init__(model, model.blocks, spec)
        self.name, self.options = name, options

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch["pixel_values"])

    def describe(self) -> dict[str, Any]:
        return {"library": "eexit", "name": self.name, "options": self.options, "image": described(self.spec)}


class ResNetBackbone(Builtin):
    network = ResNet56

    def default_exits(self) -> list[int]:
        """The ends of the three stages and the middle of the last: blocks 9, 18, 22 and 27."""
        stage = self.n_blocks // 3
        return [stage, 2 * stage, 2 * stage + stage // 2, 3 * stage]

    def embed(self, batch: Batch) -> Hidden:
        return Hidden(self.model.stem(batch["pixel_values"]))

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return hidden.values.mean((2, 3))


class MSDNetBackbone(Builtin):
    """Between blocks, a row's scales lie end to end in one flat tensor."""

    network = MSDNet

    def embed(self, batch: Batch) -> Hidden:
        return Hidden(pack(self.model.first_scales(batch["pixel_values"])))

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return pack(self.stages[index](self.unpack(hidden, index)))

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return self.model.reducers[index](self.unpack(hidden, index + 1)[-1])

    def unpack(self, hidden: Hidden, blocks_run: int) -> list[Tensor]:
        (width, kept), side = self.model.layouts[blocks_run], self.spec.size
        shapes = [torch.Size((width * f, -(-side // f), -(-side // f))) for f in FACTORS[-kept:]]
        parts = hidden.values.split([shape.numel() for shape in shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def pack(scales: list[Tensor]) -> Tensor:
    return torch.cat([maps.flatten(1) for maps in scales], dim=1)


ADAPTERS: dict[str, type[Builtin]] = {"resnet56": ResNetBackbone, "msdnet": MSDNetBackbone}


def load_builtin(settings: ModelSettings) -> Builtin:
    name, size = str(settings.backbone), settings.image_size or IMAGE_SIZE
    if settings.pretrained:
        raise EexitError(
            f"{name} has no pretrained weights. Add --model.pretrained false to train it from scratch."
        )
    spec = ImageSpec(size, size, True, int(Image.Resampling.BILINEAR), [0.5] * 3, [0.25] * 3)
    return ADAPTERS[name](name, settings.options, spec)


def restore_builtin(description: dict[str, Any], weights: dict[str, Tensor]) -> Builtin:
    name = description["name"]
    backbone = ADAPTERS[name](name, description["options"], ImageSpec(**description["image"]))
    backbone.load_state_dict(weights)
    return backbone
