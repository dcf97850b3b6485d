"""What a checkpoint's files say about its weights and its images, and checks that eexit follows them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Batch, Hidden, StoredBackbone, as_batch
from eexit.preprocessing import ImageSpec

MERGE_FIRST = (
    "Merge it into its base model, as with PEFT's merge_and_unload(), and save that to a new folder."
)


@dataclass(frozen=True)
class Notes:
    """What loading found, for the attributes of the same names of a `Backbone` or `Decoder`."""

    warnings: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()

    def add_to(self, network: Any) -> None:
        network.warnings += self.warnings
        network.trained_labels += self.trained_labels


def find_file(name: str, file: str) -> Path | None:
    """A file of a local folder or of a hub model, if it has one."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if try_to_load_from_cache(name, file) is _CACHED_NO_EXIST:  # No wait if the hub is out of reach.
        return None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def refuse_adapter(name: str) -> None:
    if found := find_file(name, "adapter_config.json") or next(Path(name).glob("adapter_model.*"), None):
        raise EexitError(
            f"--model.backbone {name} holds a PEFT adapter such as LoRA ({found.name}), which eexit does not "
            f"apply. {MERGE_FIRST}"
        )


def check_weights(name: str, missing: Collection[str], unused: Collection[str]) -> tuple[str, ...]:
    """Refuse a checkpoint that lacks weights or holds an adapter's, and warn of other weights left over."""
    if adapted := sorted(key for key in unused if re.search(r"(^|\.)(lora_|ia3_|adapters?[._])", key)):
        raise EexitError(
            f"{name} holds the weights of an adapter such as LoRA ({adapted[0]}), which eexit does not "
            f"apply. {MERGE_FIRST}"
        )
    if missing:
        instead = f" It holds {len(unused)} under other names, such as {min(unused)}." if unused else ""
        raise EexitError(
            f"{name} lacks {len(missing)} of the backbone's weights, such as {min(missing)}.{instead}"
        )
    if not unused:
        return ()
    return (
        f"The backbone does not use {len(unused)} of the weights in {name}, such as {min(unused)}, "
        "so its features may differ from those of the model that was saved.",
    )


def classifier_notes(name: str, labels: Any, kept: bool = False) -> Notes:
    """For a checkpoint with a classifier's head. `labels` is a list, a mapping from numbers, or None."""
    names: Iterable[Any] = labels or ()
    if isinstance(labels, dict):
        names = (labels[number] for number in sorted(labels, key=int))
    warning = (
        f"The checkpoint {name} is a trained classifier. Its own head is dropped, and new heads are trained. "
        "If it was trained on any of the calibration or test rows, the certificate is false. "
        "--model.keep_head true keeps its head, and `eexit speedup` its answers."
    )
    if not kept:
        return Notes((warning,), tuple(map(str, names)))
    warning = (
        f"If {name} was trained on any of the calibration or test rows, it is too sure of them, and the "
        "certificate is false for new rows."
    )
    return Notes((warning,), distinct(list(map(str, names))))


def distinct(names: list[str]) -> tuple[str, ...]:
    """The names, with its number after any that came before. ImageNet has two classes called crane."""
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    return tuple(name if first[name] == number else f"{name} ({number})" for number, name in enumerate(names))


ODD_SIZES = ((301, 203), (157, 242), (97, 131))
PIXEL_TOLERANCE = 2.5
"""In steps of 1/255. Libraries round differently as they resample."""


class ImageBackbone(StoredBackbone):
    modality = "image"

    def __init__(self, model: Any, blocks: Iterable[nn.Module], spec: ImageSpec) -> None:
        super().__init__()
        self.model, self.stages, self.spec = model, tuple(blocks), spec
        self.n_blocks = len(self.stages)

    @property
    def plain_rgb(self) -> bool:
        return self.spec.plain_rgb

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
