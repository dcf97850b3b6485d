"""Engines: ways to compute one model. Each has its own arithmetic, and so its own threshold.

This module says what the scheduler asks of an engine. It needs no torch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eexit.errors import EexitError
from eexit.inputs import Input, InputKind
from eexit.preprocessing import TextSpec

TOP_K = 10
FEW_VALUES = 256
REPORTED = ("sets", "label", "probabilities", "empty", "answered", "out_of_scope")
"""What a rule says of a row that stops."""


@dataclass(frozen=True)
class InputRows:
    """Rows that have yet to enter the model."""

    ids: list[int]
    """Their numbers, in the order of arrival."""
    inputs: list[Input]
    tokens: Sequence[Any]
    """The inputs as `Engine.tokenised` gave them."""
    groups: list[str] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, places: slice | Sequence[int]) -> Self:
        kept = range(len(self))[places] if isinstance(places, slice) else places
        parts = (self.ids, self.inputs, self.tokens, self.groups)
        selected: list[Any] = [None if part is None else [part[at] for at in kept] for part in parts]
        return type(self)(*selected)


class ActiveRows(Protocol):
    """Rows between two stages, in whatever form their engine keeps them."""

    @property
    def ids(self) -> Any: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...


@dataclass(frozen=True)
class Stopped:
    """The answers of some rows that stopped at one exit."""

    ids: NDArray[np.int64]
    sets: NDArray[np.bool_]
    labels: NDArray[np.int64]
    depth: int
    probabilities: NDArray[np.float32]
    empty: NDArray[np.bool_] | None
    """None from an export whose graphs do not give it, as with `answered`."""
    answered: NDArray[np.bool_] | None
    out_of_scope: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, ids: NDArray[np.int64], depth: int, values: Mapping[str, NDArray[Any]]) -> Self:
        """From arrays that are named as in `REPORTED`."""
        flags = values.get("empty"), values.get("answered"), values.get("out_of_scope")
        return cls(ids, values["sets"], values["label"], depth, values["probabilities"], *flags)


@dataclass(frozen=True)
class StageResult:
    """What one stage made of a batch."""

    stopped: Sequence[Stopped]
    running: ActiveRows | None
    confidences: ArrayLike | None = None
    """Of every row of the batch, at the first stage of a call that is monitored."""


@dataclass(frozen=True)
class Call:
    """How one call's rows are served."""

    policy: Any
    """From `Predictor.policy`."""
    batch_size: int
    monitored: bool = False
    top_k: int | None = TOP_K
    """How many of the best labels get a score, besides the set's members. None: all."""


class Engine(ABC):
    """Computes a model in stages, each of which ends at an exit where rows may stop.

    It keeps nothing about a call, so threads may share it. A row that it cannot answer is refused with an
    EexitError, and the scheduler then finds that row and goes on with the others.
    """

    name: str
    precision: str
    kind: InputKind
    loading_threads = 1
    """How many batches may be loaded ahead, each in a thread."""

    @property
    def text_spec(self) -> TextSpec | None:
        """How texts are cut. None for images, and where the engine cannot tell."""
        return None

    @property
    def max_length(self) -> int | None:
        """The tokens that are kept of a text."""
        return self.text_spec.max_length if self.text_spec else None

    @abstractmethod
    def n_stages(self, call: Call) -> int: ...

    @abstractmethod
    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        """Stand-ins for the inputs, which the other methods take without tokenising again."""

    @abstractmethod
    def count_truncated(self, tokens: Sequence[Any]) -> int: ...

    @abstractmethod
    def first_costs(self, tokens: Sequence[Any]) -> ArrayLike:
        """[rows]: the FLOPs up to the first exit, by which a monitor follows the rows' sizes."""

    @abstractmethod
    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        """The places of the rows that enter together."""

    @abstractmethod
    def load(self, rows: InputRows) -> Any:
        """Pad or decode one batch. Another thread may call this."""

    @abstractmethod
    def enter(self, rows: InputRows, loaded: Any, call: Call) -> ActiveRows:
        """The batch, ready for the first stage."""

    @abstractmethod
    def advance(self, position: int, parts: Sequence[Any], call: Call) -> StageResult:
        """Run one stage on these `ActiveRows` together. At the last stage every row stops."""

    @abstractmethod
    def room(self, queue: Sequence[Any], call: Call) -> tuple[int, bool]:
        """How many of the waiting rows may run together, and whether no later row could join."""

    def computing(self) -> AbstractContextManager[Any]:
        """The block in which `enter` and `advance` are called."""
        return nullcontext()


def room_for(
    shapes: Iterable[tuple[int, int]], batch_size: int, most_padding: float, most_tokens: float
) -> tuple[int, bool]:
    """`Engine.room`, from the rows and the tokens in a row of each waiting part.

    A part does not join those before it if the batch would then pass either limit, in tokens.
    """
    rows = padding = tokens = 0
    for count, own in shapes:
        count, longer = min(count, batch_size - rows), max(tokens, own)
        padding += rows * (longer - tokens) + count * (longer - own)
        if padding > most_padding or (rows and (rows + count) * longer > most_tokens):
            return rows, True
        rows += count
        tokens = longer
        if rows == batch_size:
            break
    return rows, rows == batch_size


def all_finite(logits: NDArray[np.float32]) -> bool:
    """A stage leaves none of numpy's code in the processor's cache, so a few values are quicker in Python."""
    if logits.size <= FEW_VALUES:
        return math.isfinite(sum(logits.ravel().tolist()))
    return bool(np.isfinite(logits).all())


def not_finite(row: int) -> EexitError:
    return EexitError(f"Input {row} gives NaN or infinite logits, so it has no set.")
