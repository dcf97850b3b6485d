"""From raw texts and images to arrays, by settings that a run stores as plain data. It needs no torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Encoding, Tokenizer

Arrays = dict[str, NDArray[Any]]

CHARACTERS_PER_TOKEN = 8
"""More than most texts take. It sets where a long text is first cut."""
LONGEST_WORD = 100
RARE = {"rare": True}


@dataclass(frozen=True)
class TextSpec:
    max_length: int
    pad_id: int
    separator: str | None = None
    """For a tokenizer with no special tokens of its own: joins a pair, and stands for an empty text."""
    truncation_side: Literal["left", "right"] = field(default="right", metadata=RARE)
    """The side on which a long text loses tokens."""
    compare_pairs: bool = field(default=False, metadata=RARE)
    """Whether, of two long texts, the one that is longer when whole keeps the odd token, as in transformers.
    Finding it takes all their tokens."""


class TextPreprocessor:
    def __init__(self, tokenizer: Tokenizer, spec: TextSpec) -> None:
        self.tokenizer = tokenizer
        self.spec = spec
        tokenizer.no_padding()
        tokenizer.enable_truncation(spec.max_length, direction=spec.truncation_side)
        # A cut changes the words beside it, and an added token that it splits may fall into a word a letter.
        added = tokenizer.get_added_tokens_decoder().values()
        self.spare_words = 3 + max((len(token.content) for token in added), default=0)

    def encode(self, inputs: Sequence[Any]) -> list[Encoding]:
        """The tokens of each text or pair. Rows that are already encoded come back as they are."""
        rows = [self.needed(row) for row in inputs if not isinstance(row, Encoding)]
        encodings = iter(self.tokenizer.encode_batch_fast(rows) if rows else ())
        return [row if isinstance(row, Encoding) else self.not_empty(next(encodings)) for row in inputs]

    def not_empty(self, encoding: Encoding) -> Encoding:
        """A model needs one token, and a tokenizer without special tokens gives none for a blank text."""
        if not len(encoding):
            encoding.pad(1, pad_id=self.spec.pad_id)
        return encoding

    def needed(self, row: Any) -> str | tuple[str, ...]:
        """As much of a text or pair as decides its tokens."""
        if separator := self.spec.separator:
            row = (row if isinstance(row, str) else separator.join(row)) or separator
        return self.cut(row) if isinstance(row, str) else self.shortened_pair(row)

    def shortened_pair(self, pair: Sequence[str]) -> tuple[str, ...]:
        """Both texts, shortened. If both lose tokens, the longer one gets a filler so that it stays so."""
        parts, room = list(map(self.shortened, pair)), self.spec.max_length
        room -= self.tokenizer.num_special_tokens_to_add(True)
        changed = self.spec.compare_pairs and room % 2 and parts != list(pair)
        if changed and min(map(self.count_tokens, parts)) > room // 2:
            longer = int(self.count_tokens(pair[0]) <= self.count_tokens(pair[1]))
            both = [parts[longer], parts[1 - longer]]
            parts[longer] = " ".join(both if self.spec.truncation_side == "right" else both[::-1])
        return tuple(parts)

    def count_tokens(self, text: str) -> int:
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return len(encoding) + sum(map(len, encoding.overflowing))

    def cut(self, text: str) -> str:
        """A part of a long text that keeps the same tokens and still overflows, or else the whole text.

        Words are tokenised one by one, so a part will do if enough whole words lie between its kept tokens
        and the cut. A part at the end starts on a space, from where words are split as in the whole text.
        """
        size = CHARACTERS_PER_TOKEN * (self.spec.max_length + self.spare_words)
        while 3 * size < len(text):
            part = text[:size] if self.spec.truncation_side == "right" else text[text.find(" ", -size) :]
            encoding = self.tokenizer.encode(part, add_special_tokens=False)
            dropped = {word for piece in encoding.overflowing for word in piece.word_ids}
            if len(dropped - set(encoding.word_ids)) >= self.spare_words:
                return part
            size *= 4
        return text

    def shortened(self, text: str) -> str:
        """Without what no pair could keep. The tokenizer would pair every cut-off piece with every other."""
        if len(text) <= CHARACTERS_PER_TOKEN * self.spec.max_length:
            return text
        text = self.cut(text)
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        if not encoding.overflowing:
            return text
        if self.spec.truncation_side == "right":
            return text[: encoding.offsets[-1][1]]
        return text[max(0, encoding.offsets[0][0] - LONGEST_WORD) :]

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return sum(bool(encoding.overflowing) for encoding in self.encode(inputs))

    def __call__(self, inputs: Sequence[Any]) -> Arrays:
        return self.arrays(self.encode(inputs))

    def arrays(self, encodings: Sequence[Encoding]) -> Arrays:
        """Padded on the right. The encodings stay as they are, so they can join other batches."""
        if len(encodings) == 1:  # There is nothing to pad, and each call to numpy counts.
            [one] = encodings
            ids, type_ids, real = np.array([[one.ids], [one.type_ids], [[1] * len(one)]], dtype=np.int64)
            return {"input_ids": ids, "token_type_ids": type_ids, "attention_mask": real}
        lengths = np.array([len(encoding) for encoding in encodings])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(real.shape, self.spec.pad_id, dtype=np.int64)
        ids[real] = [token for encoding in encodings for token in encoding.ids]
        type_ids = np.zeros_like(ids)
        type_ids[real] = [segment for encoding in encodings for segment in encoding.type_ids]
        return {"input_ids": ids, "token_type_ids": type_ids, "attention_mask": real.astype(np.int64)}


@dataclass(frozen=True)
class ImageSpec:
    """Scale to `resize`, cut out the middle square of side `size`, and normalise.

    With `width` or `resize_width`, that shape is no square, and `size` or `resize` is its height.
    """

    size: int
    resize: int
    keep_aspect: bool
    resample: int
    """A `PIL.Image.Resampling` value."""
    mean: Sequence[float]
    std: Sequence[float]
    width: int | None = field(default=None, metadata=RARE)
    resize_width: int | None = field(default=None, metadata=RARE)
    round_crop: bool = field(default=False, metadata=RARE)
    """Whether an odd margin is halved as by torchvision, to the even number. transformers rounds it down."""
    plain_rgb: bool = field(default=False, metadata=RARE)
    """Whether images become RGB as a kept classifier's library does it: see `open_image`."""

    def __call__(self, images: Sequence[Image.Image]) -> Arrays:
        pixels = np.array([self.pixels(image) for image in images], dtype=np.float32, order="C") / 255
        mean, std = (np.array(values, dtype=np.float32).reshape(-1, 1, 1) for values in (self.mean, self.std))
        return {"pixel_values": (pixels - mean) / std}

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        width, height = self.scaled(*image.size)
        kept_width = self.width or self.size
        margins = (width - kept_width, height - self.size)
        left, top = (round(margin / 2) if self.round_crop else margin // 2 for margin in margins)
        image = image.convert("L") if len(self.mean) == 1 else image
        image = image.resize((width, height), self.resample)
        image = image.crop((left, top, left + kept_width, top + self.size))
        return np.atleast_3d(np.array(image)).transpose(2, 0, 1)

    def scaled(self, width: int, height: int) -> tuple[int, int]:
        """The width and height of an image between scaling and cutting."""
        if not self.keep_aspect:
            return self.resize_width or self.resize, self.resize
        if self.resize_width is None:
            return width * self.resize // min(width, height), height * self.resize // min(width, height)
        ratio = min(width / self.resize_width, height / self.resize)
        return round(width / ratio), round(height / ratio)


def described(spec: TextSpec | ImageSpec) -> dict[str, Any]:
    """The spec as JSON values. Rare fields appear only where set, which keeps stored fingerprints valid."""
    values = asdict(spec)
    for each in fields(spec):
        if each.metadata == RARE and values[each.name] == each.default:
            del values[each.name]
    return values
