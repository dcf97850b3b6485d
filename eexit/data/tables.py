"""What every reader returns: named columns whose cells are fetched on demand."""

import gzip
import unicodedata
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from eexit.errors import EexitError
from eexit.inputs import MAX_IMAGE_PIXELS

ColumnKind = Literal["text", "image", "other"]
RawRow = tuple[int, Mapping[str, Any] | EexitError]
"""A row's number in its file, and its cells by column, or why it has none."""

CHUNK_ROWS = 1024
GZIP_RATIO = 1032
"""The most bytes that one byte of a gzip file can unpack to."""
IMAGE_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)


@dataclass(frozen=True)
class Limits:
    max_row_length: int = 1_000_000
    max_image_pixels: int = MAX_IMAGE_PIXELS
    max_unpacked_bytes: int = 2**32


@dataclass(frozen=True)
class Reading:
    """What a reader must know besides the file."""

    encoding: str = "utf-8"
    limits: Limits = field(default_factory=Limits)
    expected: tuple[str, ...] = ()
    """Column names given by the user or stored by a run. They mark the header row."""
    prefix: str = "--data."
    """How the command's options begin, for messages."""
    images: dict[tuple[str, str], Mapping[str, Sequence[Path]]] = field(default_factory=dict, compare=False)
    """For a table and column, the image files near it by name. It is filled on first use."""


@dataclass(frozen=True)
class DataTable:
    """Consecutive rows of one file, folder or hub split."""

    name: str
    kinds: Mapping[str, ColumnKind]
    numbers: Sequence[int]
    """Each row's number, as an editor or a spreadsheet shows it."""
    cells: Callable[[str, Sequence[int]], list[Any]]
    """One column's cells at ascending positions."""
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The schema's label names, for columns that hold their ids."""
    folder: Path = Path()
    """Where relative image paths start."""
    paths: Sequence[Path] | None = None
    """Each row's own file, in a folder of images."""
    notices: tuple[str, ...] = ()
    faults: Mapping[int, str] = field(default_factory=dict)
    """By position, the message for each row that could not be parsed. Its cells are empty."""

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, position: int) -> str:
        return str(self.paths[position]) if self.paths else f"{self.name} row {self.numbers[position]}"

    def without(self, positions: Container[int]) -> "DataTable":
        """The table less these rows. The others keep their numbers."""
        kept = [position for position in range(len(self)) if position not in positions]
        return replace(
            self,
            numbers=[self.numbers[position] for position in kept],
            cells=lambda column, wanted: self.cells(column, [kept[position] for position in wanted]),
            paths=self.paths and [self.paths[position] for position in kept],
            faults={new: self.faults[old] for new, old in enumerate(kept) if old in self.faults},
        )


def fold(name: str) -> str:
    """The form in which names are compared: without case or outer spaces."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def listed(names: Iterable[str], most: int = 12) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(name if len(name) <= 40 else name[:37] + "...") for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def check_unpacked(path: Path, size: int, reading: Reading) -> None:
    if size > reading.limits.max_unpacked_bytes:
        raise EexitError(
            f"{path} unpacks to {size:,} bytes at once, over the limit of "
            f"{reading.limits.max_unpacked_bytes:,}. Divide it, or raise {reading.prefix}max_unpacked_bytes."
        )


def check_file_size(path: Path, reading: Reading) -> None:
    """Refuse a file that is too large to hold whole. A gzip file is unpacked, and nothing is kept."""
    limit = reading.limits.max_unpacked_bytes
    with suppress(OSError, EOFError, zlib.error):  # The file's reader names these.
        size = path.stat().st_size
        if path.suffix.lower() == ".gz" and size * GZIP_RATIO > limit:
            with gzip.open(path) as file:
                size = 0
                while size <= limit and (block := file.read(2**20)):
                    size += len(block)
        if size > limit:
            raise EexitError(
                f"{path} unpacks to more than the limit of {limit:,} bytes. "
                f"Divide it, or raise {reading.prefix}max_unpacked_bytes."
            )


def chunked(path: Path, records: Iterator[RawRow], notices: tuple[str, ...] = ()) -> Iterator[DataTable]:
    """Records as tables of bounded size. A column's first value says what the column holds."""
    kinds: dict[str, ColumnKind] = {}
    for chunk in _chunks(records):
        faults = {at: str(cells) for at, (_, cells) in enumerate(chunk) if isinstance(cells, EexitError)}
        rows = [{} if isinstance(cells, EexitError) else cells for _, cells in chunk]
        columns = dict.fromkeys([*kinds, *(column for cells in rows for column in cells)])
        if faults and not columns:
            raise EexitError(next(iter(faults.values())))
        values = {column: [cells.get(column) for cells in rows] for column in columns}
        kinds = {column: kinds.get(column) or _kind_of(values[column]) for column in columns}
        numbers = [number for number, _ in chunk]
        yield DataTable(
            str(path), kinds, numbers, from_lists(values), folder=path.parent, notices=notices, faults=faults
        )


def _chunks(records: Iterator[RawRow]) -> Iterator[list[RawRow]]:
    """Group the records. Those before an error are handed on before it is raised."""
    chunk: list[RawRow] = []
    try:
        for record in records:
            chunk.append(record)
            if len(chunk) == CHUNK_ROWS:
                yield chunk
                chunk = []
    except EexitError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def from_lists(values: Mapping[str, Sequence[Any]]) -> Callable[[str, Sequence[int]], list[Any]]:
    return lambda column, positions: [values[column][position] for position in positions]


def _kind_of(values: Sequence[Any]) -> ColumnKind:
    first = next((value for value in values if value), None)
    return kind_of_text(first) if isinstance(first, str) else "other"


def kind_of_text(value: str) -> ColumnKind:
    return "image" if fold(value).endswith(IMAGE_SUFFIXES) else "text"
