"""The networks that eexit defines itself, ResNet-56 and MSDNet, as backbones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.adapters.checkpoints import ImageBackbone
from eexit.models.backbone import Batch, Hidden, ModelSettings
from eexit.preprocessing import ImageSpec, described


def conv_unit(inputs: int, outputs: int, kernel: int, stride: int = 1, relu: bool = True) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([nn.ReLU()] if relu else []))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.new_channels = outputs // inputs, (outputs - inputs) // 2
        self.branch = nn.Sequential(
            conv_unit(inputs, outputs, 3, self.stride), conv_unit(outputs, outputs, 3, relu=False)
        )

    def forward(self, maps: Tensor) -> Tensor:
        shortcut = maps[:, :, :: self.stride, :: self.stride]
        if self.new_channels:
            shortcut = nn.functional.pad(shortcut, (0, 0, 0, 0, self.new_channels, self.new_channels))
        return (self.branch(maps) + shortcut).relu()


class ResNet56(nn.Module):
    def __init__(self, blocks_per_stage: int = 9) -> None:
        super().__init__()
        widths = [width for width in (16, 32, 64) for _ in range(blocks_per_stage)]
        self.stem = conv_unit(3, 16, 3)
        self.blocks = nn.Sequential(*map(ResidualBlock, [16, *widths], widths))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.blocks(self.stem(pixels)).mean((2, 3))


FACTORS = (1, 2, 4)
"""Scale s holds width * FACTORS[s] channels, at 1 / FACTORS[s] of the image's side."""
STEM_WIDTH, GROWTH, HEAD_WIDTH = 16, 6, 128

Scales = list[Tensor]
"""The maps of the scales still kept, finest first."""


def branch(width: int, source: int, outputs: int, stride: int) -> nn.Sequential:
    inputs = width * FACTORS[source]
    inner = min(inputs, FACTORS[source] * outputs)
    return nn.Sequential(conv_unit(inputs, inner, 1), conv_unit(inner, outputs, 3, stride))


class DenseLayer(nn.Module):
    """Adds `GROWTH` to the width of the `outputs` coarsest scales. Dropping a scale halves the width."""

    def __init__(self, width: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.kept = range(len(FACTORS) - outputs, len(FACTORS))
        self.width = (width + GROWTH) // 2 if outputs < inputs else width + GROWTH
        self.level, self.down, self.transitions = nn.ModuleList(), nn.ModuleDict(), nn.ModuleList()
        for scale in self.kept:
            factor, has_finer = FACTORS[scale], scale > len(FACTORS) - inputs
            channels = GROWTH * factor // (2 if has_finer else 1)
            self.level.append(branch(width, scale, channels, 1))
            if has_finer:
                self.down[str(scale)] = branch(width, scale - 1, channels, 2)
            narrow = (
                conv_unit((width + GROWTH) * factor, self.width * factor, 1) if outputs < inputs else None
            )
            self.transitions.append(narrow or nn.Identity())

    def forward(self, scales: Scales) -> Scales:
        outputs = []
        for scale, level, transition in zip(self.kept, self.level, self.transitions, strict=True):
            place = scale - len(FACTORS)
            down = [self.down[str(scale)](scales[place - 1])] if str(scale) in self.down else []
            outputs.append(transition(torch.cat([scales[place], *down, level(scales[place])], dim=1)))
        return outputs


class MSDNet(nn.Module):
    """`reducers[b]` is the convolutional part of the head after block b."""

    def __init__(self, layers_per_block: Sequence[int] = (4, 2, 2, 2, 2, 2)) -> None:
        super().__init__()
        channels = [3, *(STEM_WIDTH * factor for factor in FACTORS)]
        self.stem = nn.ModuleList(map(conv_unit, channels, channels[1:], (3, 3, 3), (1, 2, 2)))
        self.blocks, self.reducers = nn.ModuleList(), nn.ModuleList()
        self.layouts = [(STEM_WIDTH, len(FACTORS))]
        """(width, scales) before the first block and after each."""
        interval, built = math.ceil(sum(layers_per_block) / len(FACTORS)), 0
        for count in layers_per_block:
            (width, scales), block = self.layouts[-1], nn.Sequential()
            for number in range(built, built + count):
                layer = DenseLayer(width, scales, len(FACTORS) - number // interval)
                width, scales = layer.width, len(layer.kept)
                block.append(layer)
            built += count
            self.blocks.append(block)
            self.layouts.append((width, scales))
            reduce = conv_unit(width * FACTORS[-1], HEAD_WIDTH, 3, 2), conv_unit(HEAD_WIDTH, HEAD_WIDTH, 3, 2)
            self.reducers.append(nn.Sequential(*reduce, nn.AdaptiveAvgPool2d(1), nn.Flatten()))

    def first_scales(self, pixels: Tensor) -> Scales:
        scales = [pixels]
        for unit in self.stem:
            scales.append(unit(scales[-1]))
        return scales[1:]

    def forward(self, pixels: Tensor) -> Tensor:
        scales = self.first_scales(pixels)
        for block in self.blocks:
            scales = block(scales)
        return self.reducers[-1](scales[-1])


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
