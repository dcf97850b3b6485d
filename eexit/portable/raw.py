"""From what a caller passes to the inputs that a model takes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, InputKind

EXPECTED = {
    "text": "a text",
    "text_pair": "a pair of texts",
    "image": "an image: a PIL image, a path, a file's bytes, or a uint8 array [height, width, channels]",
}


def check_is_collection(values: Any) -> None:
    """A text, a dict or a table would iterate over its letters, keys or column names."""
    if (
        isinstance(values, str | bytes | Mapping)
        or hasattr(values, "columns")
        or not isinstance(values, Iterable)
        or getattr(values, "ndim", None) == 0
    ):
        raise EexitError(f"Pass a list or a stream of rows, even for one row; got a {type(values).__name__}.")


def as_input(value: Any, kind: InputKind, row: int) -> Input:
    if isinstance(value, EexitError):  # A reader's bad row keeps its place in the stream.
        raise EexitError(str(value))
    if kind == "text" and isinstance(value, str):
        return as_text(value, row)
    pair = value.shape == (2,) if isinstance(value, np.ndarray) else isinstance(value, tuple | list)
    if kind == "text_pair" and pair and len(value) == 2 and all(isinstance(text, str) for text in value):
        return as_text(value[0], row), as_text(value[1], row)
    if kind == "image" and (image := as_image(value, row)) is not None:
        return image
    raise EexitError(f"Input {row} is a {type(value).__name__}, and this model takes {EXPECTED[kind]}.")


def as_text(text: str, row: int) -> str:
    try:
        return text.encode().decode()
    except UnicodeError as error:
        raise EexitError(f"Input {row} is not valid Unicode: {error}") from error


def as_image(value: Any, row: int) -> Input | None:
    if isinstance(value, EncodedImage | Image.Image):
        return value
    if isinstance(value, str | os.PathLike):
        return EncodedImage(Path(value), str(value))
    if isinstance(value, bytes):
        return EncodedImage(value, f"Input {row}")
    is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1
    return Image.fromarray(value) if is_pixels and value.shape[2:] in ((), (3,), (4,)) else None
