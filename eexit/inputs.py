"""What one row's input can be, and the key that identifies it."""

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, UnidentifiedImageError

from eexit.errors import EexitError

InputKind = Literal["text", "text_pair", "image"]

MAX_IMAGE_PIXELS = 80_000_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What sets an image upright, by its EXIF orientation."""
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error, Image.DecompressionBombError)


class Stored(Protocol):
    """Bytes that are read on demand: a path, or a cell of a data set."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class EncodedImage:
    """An image file that is decoded only when a batch needs it."""

    source: Stored | bytes
    name: str
    """Where it came from, for messages."""
    max_pixels: int = MAX_IMAGE_PIXELS

    def read(self) -> bytes:
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        except OSError as error:
            raise EexitError(f"{self.name} cannot be read: {error.strerror}.") from error


ImageInput = EncodedImage | Image.Image
Input = str | tuple[str, str] | ImageInput


def is_pixels(value: Any) -> bool:
    """Whether this is an image as a uint8 array [height, width] or [height, width, channels]."""
    is_bytes = isinstance(value, np.ndarray) and value.dtype == np.uint8
    return is_bytes and value.ndim > 1 and value.shape[2:] in ((), (3,), (4,))


def open_image(image: ImageInput, plain: bool = False) -> Image.Image:
    """The image in 8-bit RGB, turned upright as its EXIF data asks.

    Transparent pixels become white. With `plain` they keep their colours, as in transformers and timm.
    """
    if isinstance(image, Image.Image):
        return _decoded(image, "An input image", plain)
    with _opened(image) as opened:
        return _decoded(opened, image.name, plain)


def as_png(image: Image.Image) -> bytes:
    """A file that `open_image` reads as it would the image itself."""
    encoded = io.BytesIO()
    has_alpha = image.has_transparency_data and not image.mode.startswith(("I", "F"))
    (_upright(image).convert("RGBA") if has_alpha else open_image(image)).save(encoded, "PNG")
    return encoded.getvalue()


def _decoded(image: Image.Image, name: str, plain: bool) -> Image.Image:
    upright, white = _upright(image), _white(image, name)
    if plain and white != 255:
        raise EexitError(
            f"{name} has more than 8 bits a pixel, and the model's own library would clip them. Convert it "
            "to 8 bits, as for the model's training."
        )
    return upright.convert("RGB") if plain else _to_rgb(upright, white)


def check_image(image: EncodedImage, *, decode: bool) -> bool:
    """Refuse an unreadable image, and say whether it has 16 bits and uses no more than the lowest 12.

    Without `decode`, only its header and any checksums are read, unless it has more than 8 bits.
    """
    with _opened(image) as opened:
        if opened.mode.startswith(("I", "F")):
            return _white(opened, image.name) == 2**16 - 1 and 0 < int(np.asarray(opened).max()) < 2**12
        if decode:
            opened.draft(None, (32, 32))  # A JPEG is then decoded at down to an eighth of its size.
            _upright(opened)
        else:
            opened.verify()
    return False


@contextmanager
def _opened(image: EncodedImage) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(image.read())) as opened:
            if opened.width * opened.height > image.max_pixels:
                raise EexitError(
                    f"{image.name} has {opened.width} x {opened.height} pixels, over the limit of "
                    f"{image.max_pixels:,}. Shrink it, or raise max_image_pixels."
                )
            yield opened
    except EexitError:
        raise
    except _DAMAGE as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else str(error).rstrip(".")
        raise EexitError(f"{image.name} is not a readable image: {cause}. Replace or remove it.") from error


def _upright(image: Image.Image) -> Image.Image:
    """Turn the image. Pillow's `exif_transpose` also rewrites the other tags, and fails on a mistyped one."""
    image.load()
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is None:
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in turned.info.items() if key not in _ORIENTATION_KEYS}
    return turned


def _white(image: Image.Image, name: str) -> int:
    """The value that stands for white. An image whose range cannot be told from its own file is refused."""
    if not image.mode.startswith(("I", "F")):
        return 255
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        white = 2 ** getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        if low == high or high * 255.0 >= white:
            return white
    elif image.mode == "F" and 0 <= low <= high <= 1:
        return 1
    elif 0 <= low <= high <= 255 and (image.mode == "I" or high >= 16):  # Not 0 to 1 with some overshoot.
        return 255
    depth = {"F": "float", "I": "signed or 32-bit"}.get(image.mode, "16-bit")
    raise EexitError(
        f"{name} has {depth} pixels from {low:g} to {high:g}, so it is unclear which value is white. Save it "
        "with 8 bits, with 16 bits over their whole range, or as floats from 0 to 1."
    )


def _to_rgb(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips deep grey to white, and shows what transparency hides."""
    if white != 255:
        image = image.convert("F" if image.mode == "F" else "I").point(lambda value: value / (white / 255))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def input_key(value: Input) -> int:
    """A signed 64-bit hash of the input's content. It never depends on a label or a position."""
    if isinstance(value, EncodedImage):
        content = value.read()
    elif isinstance(value, Image.Image):
        # Runs depend on these keys, so the scale is fixed here whatever `open_image` does.
        white = 2**16 - 1 if value.mode.startswith("I;16") else 255
        content = repr(value.size).encode() + _to_rgb(_upright(value), white).tobytes()
    else:
        content = ascii(value).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def probe_inputs(kind: InputKind) -> list[Input]:
    """Two rows of different sizes, the shorter first. Runs store their logits, so they must not change."""
    short, long = "A good one.", "Was the film not far too long, and rather dull at 3 hours?"
    if kind == "image":
        sizes = ((40, 56, 3), (64, 48, 3))
        return [
            Image.fromarray((np.arange(np.prod(s)).reshape(s) // 7 % 251).astype(np.uint8)) for s in sizes
        ]
    return [short, long] if kind == "text" else [(short, "No."), (long, short)]


def check_probe(found: ArrayLike, expected: ArrayLike, tolerance: float, what: str, advice: str) -> None:
    """Refuse logits of the probe inputs that are not the stored ones.

    `tolerance` is a share of the largest.
    """
    gap = np.abs(np.asarray(found) - np.asarray(expected)).max()
    if not gap <= tolerance * (1 + np.abs(np.asarray(expected)).max()):
        raise EexitError(f"{what} logits differ by up to {gap:.3g} from {advice}")
