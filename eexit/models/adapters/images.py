"""What image backbones share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Batch, Hidden, StoredBackbone, as_batch
from eexit.preprocessing import ImageSpec

ODD_SIZES = ((301, 203), (157, 242), (97, 131))
PIXEL_TOLERANCE = 2.5
"""In steps of 1/255. Libraries round differently as they resample."""


class ImageBackbone(StoredBackbone):
    modality = "image"

    def __init__(self, model: Any, blocks: Iterable[nn.Module], spec: ImageSpec) -> None:
        super().__init__()
        self.model, self.stages, self.spec = model, tuple(blocks), spec
        self.n_blocks = len(self.stages)

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return as_batch(self.spec(inputs))

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.stages[index](hidden.values)


def check_pixels(
    spec: ImageSpec,
    own: Callable[[Image.Image], Any],
    what: str,
    sizes: Sequence[tuple[int, int]] = ODD_SIZES,
) -> None:
    """Refuse a spec whose pixels differ from those of a checkpoint's `own` preprocessing, on noise."""
    draw = np.random.default_rng(0)
    for width, height in sizes:
        image = Image.fromarray(draw.integers(256, size=(height, width, 3), dtype=np.uint8))
        found = spec([image])["pixel_values"][0]
        expected = np.asarray(own(image.convert("L") if len(spec.mean) == 1 else image))
        step = 1 / (255 * np.abs(spec.std).reshape(-1, 1, 1))
        if found.shape != expected.shape or not (abs(found - expected) <= PIXEL_TOLERANCE * step).all():
            raise EexitError(
                f"eexit cannot reproduce the pixels of {what}. It can scale an image, cut out its middle and "
                "normalise it. Change the checkpoint's settings to those steps, or subclass eexit.Backbone."
            )


def check_channels(channels: int, name: str) -> None:
    if channels not in (1, 3):
        raise EexitError(f"--model.backbone {name} takes {channels} channels, and images are read as 1 or 3.")


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
