"""A request's images. Only their headers are read here, and a string is never a path or a link."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from eexit.errors import EexitError
from eexit.inputs import EncodedImage
from eexit.serving.http.settings import Refusal

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more, but it hands some, such as EPS, to another program."""
MOST_ASPECT = 50
"""Scaling a thinner image by its short side would take far more memory than its own pixels do."""


def read_images(values: Sequence[Any], max_pixels: int) -> tuple[list[EncodedImage], int]:
    """The images, given as bytes or in base64, and how many pixels they have together."""
    images, pixels = [], 0
    too_many = f"The request's images have more than {max_pixels:,} pixels, which is the limit."
    for row, value in enumerate(values):
        name = f"Input {row}"
        content = value if isinstance(value, bytes) else decoded(value, name)
        try:
            short, long = sorted(size_of(content, name))
        except Image.DecompressionBombError:
            raise Refusal(413, too_many) from None
        if (pixels := pixels + short * long) > max_pixels:
            raise Refusal(413, too_many)
        if long > MOST_ASPECT * short:
            raise EexitError(f"{name} has one side over {MOST_ASPECT} times as long as the other. Crop it.")
        images.append(EncodedImage(content, name, max_pixels))
    return images, pixels


def decoded(value: Any, name: str) -> bytes:
    refusal = EexitError(f"{name} is not an image in base64. The server opens no path and fetches no link.")
    if not isinstance(value, str):
        raise refusal
    encoded = value.partition(",")[2] if value.startswith("data:") else value
    try:
        return base64.b64decode(encoded.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise refusal from None


def size_of(content: bytes, name: str) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            return image.size
    except Image.DecompressionBombError:
        raise
    except Exception:  # Each of Pillow's readers has errors of its own.
        raise EexitError(
            f"{name} is not an image in one of {', '.join(FORMATS)}. Send the file's contents: the server "
            "opens no path and fetches no link."
        ) from None
