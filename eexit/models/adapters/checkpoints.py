"""What a checkpoint's files say about its weights and its images, and checks that eexit follows them."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Hidden, StoredBackbone
from eexit.preprocessing import ImageSpec

MERGE_FIRST = (
    "Merge it into its base model, as with PEFT's merge_and_unload(), and save that to a new folder."
)


@dataclass(frozen=True)
class Notes:
    """What loading found, for the attributes of the same names of a `Backbone` or `Decoder`."""

    warnings: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()
    revisions: dict[str, str] = field(default_factory=dict)

    def add_to(self, network: Any) -> None:
        network.warnings += self.warnings
        network.trained_labels += self.trained_labels
        network.revisions = {**network.revisions, **self.revisions}


OTHER_TASKS = {
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a question answering model",
    "ForMultipleChoice": "a multiple choice model",
}
OTHER_PROBLEMS = {
    "multi_label_classification": "a multi-label classifier",
    "regression": "a regression model",
}


def check_classifier(name: str, config: Any) -> None:
    """Refuse a checkpoint that does not give each input one label out of several."""
    kinds = config.architectures or []
    found = [what for ending, what in OTHER_TASKS.items() if any(kind.endswith(ending) for kind in kinds)]
    if config.problem_type in OTHER_PROBLEMS:
        found.append(OTHER_PROBLEMS[config.problem_type])
    if config.num_labels < 2:
        found.append("a regression model, with one output")
    if found:
        raise EexitError(f"{name} is {found[0]}. eexit needs a classifier that gives each input one label.")
    if kinds and not any(kind.endswith(("SequenceClassification", "ImageClassification")) for kind in kinds):
        raise EexitError(
            f"{name} is a {kinds[0]}, which has no classifier's head to keep. To train heads on labelled "
            "rows, use `eexit fit`."
        )


def check_weights(name: str, missing: Collection[str], unused: Collection[str]) -> tuple[str, ...]:
    """Refuse a checkpoint that lacks weights or holds an adapter's, and warn of other weights left over."""
    if adapted := sorted(key for key in unused if re.search(r"(^|\.)(lora_|ia3_|adapters?[._])", key)):
        raise EexitError(
            f"{name} holds the weights of an adapter such as LoRA ({adapted[0]}) among its own. {MERGE_FIRST}"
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
    def __init__(self, model: Any, blocks: Iterable[nn.Module], spec: ImageSpec) -> None:
        super().__init__(spec)
        self.model, self.stages, self.spec = model, tuple(blocks), spec
        self.n_blocks = len(self.stages)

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
