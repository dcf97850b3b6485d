"""What every predictor shares: reading a caller's rows a window at a time. It needs no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from numbers import Integral, Real
from typing import Any, TypeVar, overload

from eexit.errors import EexitError
from eexit.inputs import Input, InputKind
from eexit.portable.raw import as_input, check_is_collection
from eexit.portable.waiting import timely_windows

BATCHES_PER_WINDOW = 64

Answer = TypeVar("Answer")
Given = tuple[Any, Any]
"""A row's input and group, as the caller gave them."""
OnError = Callable[[EexitError], None]


@dataclass(frozen=True)
class Prediction:
    set: list[str]
    """The labels that the certificate speaks of."""
    label: str
    """The best one."""
    exit: int
    """Blocks run."""


@dataclass(frozen=True)
class ReadAhead:
    first_row: int
    inputs: list[Input]
    groups: list[str] | None


class Streaming(ABC):
    @abstractmethod
    def stream(self, inputs: Iterable[Any]) -> Iterator[Prediction]: ...

    @overload
    def __call__(self, inputs: Iterator[Any], **options: Any) -> Iterator[Prediction]: ...
    @overload
    def __call__(self, inputs: Sequence[Any], **options: Any) -> list[Prediction]: ...
    def __call__(self, inputs: Iterable[Any], **options: Any) -> Iterable[Prediction]:
        """Predictions in input order: a list for a list, a stream for a stream. Options are `stream`'s."""
        predictions = self.stream(inputs, **options)
        return list(predictions) if hasattr(inputs, "__len__") else predictions


def read_ahead(
    inputs: Iterable[Any],
    groups: Iterable[str | None] | None,
    batch_size: int,
    window: int | None,
    max_wait: float | None = None,
) -> Iterator[list[Given]]:
    """Check the arguments at once, and give windows of rows. An error of the stream follows its rows."""
    check_is_collection(inputs)
    check_size("batch size", batch_size)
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


def answers(
    windows: Iterable[list[Given]],
    kind: InputKind,
    predict: Callable[[ReadAhead], Sequence[Answer]],
    on_error: OnError | None = None,
) -> Iterator[Answer]:
    """Each row's answer, in order. In a bad row's turn its error is raised, or passed to `on_error`."""
    if not (on_error is None or callable(on_error)):
        raise EexitError(f"on_error must be a function that takes a bad row's error; got {on_error!r}.")

    def answer(rows: list[Given], first: int) -> Iterator[Answer]:
        """Halve rows that fail together, until the bad one is alone."""
        found = None
        try:
            found = predict(checked(rows, kind, first))
        except EexitError as error:
            if len(rows) == 1:
                if on_error is None:
                    raise
                on_error(error)
                return
        if found is None:
            half = len(rows) // 2
            yield from answer(rows[:half], first)
            yield from answer(rows[half:], first + half)
        else:
            yield from found

    def each() -> Iterator[Answer]:
        first = 0
        for window in windows:
            yield from answer(window, first)
            first += len(window)

    return each()


def checked(rows: list[Given], kind: InputKind, first: int) -> ReadAhead:
    """Rows with a group and rows without one cannot run together."""
    inputs = [as_input(value, kind, first + row) for row, (value, _) in enumerate(rows)]
    groups = [str(group) for _, group in rows if not is_absent(group)]
    if 0 < len(groups) < len(rows):
        raise EexitError("Only some rows have a group.")
    return ReadAhead(first, inputs, groups or None)


def is_absent(group: Any) -> bool:
    return group is None or (isinstance(group, float) and math.isnan(group))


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
