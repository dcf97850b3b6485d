"""A caller's rows: what counts as an input, and reading a stream a window at a time. It needs no torch."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat, tee, zip_longest
from numbers import Integral, Real
from pathlib import Path
from queue import Empty, Queue
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from eexit.data.frames import inputs_of_frame, is_frame, is_in_memory
from eexit.data.rows import Columns
from eexit.data.tables import kind_of_text
from eexit.errors import EexitError, naming_full_install
from eexit.inputs import EncodedImage, Input, InputKind, is_pixels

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
        raise EexitError(f"Pass a list or a stream of rows; got a {type(values).__name__}.")


def is_one_input(value: Any, kind: InputKind) -> bool:
    """Whether a caller passed one row, and not a collection of rows."""
    if kind == "text_pair":
        return (
            isinstance(value, tuple | list)
            and len(value) == 2
            and all(isinstance(each, str) for each in value)
        )
    if kind == "text":
        return isinstance(value, str)
    if isinstance(value, np.ndarray):
        return value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (3, 4))
    return isinstance(value, str | bytes | Image.Image) or (
        isinstance(value, os.PathLike) and kind_of_text(os.fspath(value)) == "image"
    )


def as_rows(data: Any, groups: Any, columns: Columns) -> tuple[Iterable[Any], Iterable[Any] | None]:
    """The inputs and groups of a frame or a file, by the run's columns. Other collections stay as is."""
    if isinstance(data, os.PathLike):
        with naming_full_install("Reading a file"):
            from eexit.data.unlabelled import scan_inputs

        first, second = tee(scan_inputs(Path(data), columns))
        inputs, own_groups = (row.input for row in first), (row.group for row in second)
        return inputs, own_groups if groups is None else groups
    if is_in_memory(data) and not is_frame(data):
        raise EexitError(f"Pass one split of the {type(data).__name__}: {', '.join(map(str, data))}.")
    if is_frame(data):
        values, column = inputs_of_frame(data, columns)
        return values, column if groups is None else groups
    return data, groups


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
    if isinstance(value, Mapping) and "bytes" in value:  # A Dataset's image that is not decoded.
        return as_image(value["bytes"] or value.get("path"), row)
    if isinstance(value, bytes):
        return EncodedImage(value, f"Input {row}")
    return Image.fromarray(value) if is_pixels(value) else None


Row = TypeVar("Row")


class StreamReader(threading.Thread):
    """Queues each row with the time of its arrival, and then, with no time, what ended the stream."""

    def __init__(self, rows: Iterator[Any], size: int) -> None:
        super().__init__(name="eexit-reading", daemon=True)  # A stream may block for ever.
        self.rows, self.wanted = rows, True
        self.arrivals: Queue[tuple[float | None, Any]] = Queue(size)

    def run(self) -> None:
        ending = None
        try:
            for row in self.rows:
                self.arrivals.put((time.monotonic(), row))
                if not self.wanted:
                    return
        except BaseException as error:  # The caller's thread raises it.
            ending = error
        self.arrivals.put((None, ending))

    def dismiss(self) -> None:
        self.wanted = False
        while not self.arrivals.empty():
            self.arrivals.get()


def timely_windows(rows: Iterator[Row], size: int, max_wait: float) -> Iterator[list[Row]]:
    """Rows that have already arrived always join, so a backlog gives full windows."""
    reader, deadline, window = StreamReader(rows, size), 0.0, list[Row]()
    reader.start()
    try:
        while True:
            wait = min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX) if window else None
            try:
                arrived, row = reader.arrivals.get(timeout=wait)
            except Empty:
                yield window
                window = []
                continue
            if arrived is None:
                yield from [window] if window else []
                if row is not None:
                    raise row
                return
            deadline = deadline if window else arrived + max_wait
            window.append(row)
            if len(window) == size:
                yield window
                window = []
    finally:
        reader.dismiss()


BATCHES_PER_WINDOW = 64

Given = tuple[Any, Any]
"""A row's input and group, as the caller gave them."""
OnError = Callable[[EexitError], None]


@dataclass(frozen=True)
class Prediction:
    """The answer for one row. Two are equal if their sets, labels and exits are."""

    set: list[str]
    """The labels that the certificate speaks of."""
    label: str
    """The best one."""
    exit: int
    """Blocks run."""
    score: float | None = field(default=None, compare=False)
    """The probability of `label` at the row's exit."""
    scores: dict[str, float] = field(default_factory=dict, compare=False)
    """Label to probability, best first. With many labels, only the best few and the set's members."""
    empty: bool | None = field(default=None, compare=False)
    """Whether the set was empty before the fallback filled it. None from an export that cannot tell."""
    answered: bool | None = field(default=None, compare=False)
    """Whether `label` may be acted on without a person. None from an export that cannot tell."""
    out_of_scope: bool | None = field(default=None, compare=False)
    """Whether the row was flagged as unlike the train rows. None from a run without that test."""


def is_blank(value: Input) -> bool:
    """Whether a text, or either of a pair, is only white space. No such row is ever calibrated on."""
    if isinstance(value, tuple):
        return any(map(is_blank, value))
    return isinstance(value, str) and not value.strip()


def read_ahead(
    inputs: Iterable[Any],
    groups: Iterable[str | None] | None,
    batch_size: int,
    window: int | None,
    max_wait: float | None = None,
) -> Iterator[list[Given]]:
    """Check the arguments at once, and give windows of rows. An error of the stream follows its rows."""
    check_is_collection(inputs)
    if window is None:
        window = 1 if batch_size == 1 else int(batch_size) * BATCHES_PER_WINDOW
    check_size("window", window)
    if max_wait is not None and not (isinstance(max_wait, Real) and max_wait >= 0):
        raise EexitError(f"max_wait must be 0 seconds or more; got {max_wait!r}.")
    rows = paired(inputs, groups)
    return full_windows(rows, window) if max_wait is None else timely_windows(rows, window, max_wait)


def check_size(name: str, size: Any) -> None:
    if not isinstance(size, Integral) or size < 1:
        raise EexitError(f"The {name} must be a whole number, 1 or more; got {size!r}.")


def full_windows(rows: Iterator[Given], size: int) -> Iterator[list[Given]]:
    window: list[Given] = []
    try:
        for row in rows:
            window.append(row)
            if len(window) == size:
                yield window
                window = []
    except Exception:
        yield from [window] if window else []
        raise
    yield from [window] if window else []


def is_absent(group: Any) -> bool:
    """None, NaN or pandas' NA."""
    return group is None or (not isinstance(group, str) and str(group) in ("nan", "<NA>"))


def paired(inputs: Iterable[Any], groups: Iterable[str | None] | None) -> Iterator[Given]:
    if groups is None:
        return zip(inputs, repeat(None))
    check_is_collection(groups)
    return in_step(inputs, groups)


def in_step(inputs: Iterable[Any], groups: Iterable[str | None]) -> Iterator[Given]:
    ended = object()
    for value, group in zip_longest(inputs, groups, fillvalue=ended):
        if value is ended or group is ended:
            raise EexitError("`groups` must have one entry for each input.")
        yield value, group
