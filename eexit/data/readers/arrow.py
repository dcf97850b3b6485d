"""Parquet and Arrow, with the label names and image columns that `datasets` notes in their schema."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from eexit.data.tables import CHUNK_ROWS, ColumnKind, DataTable, Reading, check_unpacked, kind_of_text
from eexit.errors import EexitError

Batches = Callable[[str], Iterable[pa.Array]]
"""One column, from its first row to its last."""
Fetch = Callable[[str, int], pa.Scalar]
"""One cell, by column and position. It can be pickled without the data."""

_BINARY = (pa.binary(), pa.large_binary())
HELD_FILE_BYTES = 2**28
"""The images of a smaller Parquet file are held in memory, since reading one unpacks its whole row group."""
FETCHED_GROUP_BYTES = 2**26
"""So are those of a file with a larger row group."""


@dataclass(frozen=True)
class StoredImage:
    """An image that stays in its Arrow or Parquet data until it is read."""

    fetch: Fetch
    column: str
    position: int

    def read_bytes(self) -> bytes:
        return _content(self.fetch(self.column, self.position)).as_py()


class _ArrowFile:
    """A file that is mapped into memory, and mapped again after pickling."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with _refusing(path, "Arrow"):
            self.data = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _ArrowFile, (self.path,)

    def __call__(self, column: str, position: int) -> pa.Scalar:
        return self.data[column][position]


def read_parquet(path: Path, reading: Reading) -> Iterator[DataTable]:
    """The file as one table. A column is read when its cells are asked for, and only those are kept."""

    def batches(column: str) -> Iterator[pa.Array]:
        with _parquet(path, reading) as file:
            yield from (batch[column] for batch in file.iter_batches(CHUNK_ROWS, columns=[column]))

    with _parquet(path, reading) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
    sizes = [group.total_byte_size for group in groups]
    fetch = None
    if sum(sizes) > HELD_FILE_BYTES and max(sizes) <= FETCHED_GROUP_BYTES:
        starts = tuple(accumulate((group.num_rows for group in groups), initial=0))
        fetch = partial(_parquet_cell, path.absolute(), path.stat().st_mtime_ns, starts)
    yield replace(_table(str(path), schema, _features(schema), rows, batches, fetch), folder=path.parent)


def _parquet_cell(path: Path, modified: int, starts: Sequence[int], column: str, position: int) -> pa.Scalar:
    group = bisect_right(starts, position) - 1
    return _row_group(path, modified, group, column)[position - starts[group]]


@lru_cache(maxsize=2)
def _row_group(path: Path, modified: int, group: int, column: str) -> pa.ChunkedArray:
    """One column of a row group. `modified` keeps a changed file from being served out of the cache."""
    with _refusing(path, "Parquet"), pq.ParquetFile(path, pre_buffer=False) as file:
        return file.read_row_group(group, columns=[column], use_threads=False)[column]


def stream_parquet(path: Path, reading: Reading) -> Iterator[DataTable]:
    """The file in one pass, as tables of bounded size."""
    with _parquet(path, reading) as file:
        features, first = _features(file.schema_arrow), 1
        for batch in file.iter_batches(CHUNK_ROWS):
            table = in_memory(str(path), pa.Table.from_batches([batch]), features)
            yield replace(table, numbers=range(first, first + len(batch)), folder=path.parent)
            first += len(batch)


def read_arrow(path: Path, reading: Reading) -> Iterator[DataTable]:
    """A file written by `save_to_disk`, mapped into memory."""
    file = _ArrowFile(path)
    yield replace(in_memory(str(path), file.data, _features(file.data.schema), file), folder=path.parent)


def in_memory(
    name: str, data: pa.Table, features: Mapping[str, Any], fetch: Fetch | None = None
) -> DataTable:
    """Arrow data as a table. With `fetch`, its images are not copied out of it."""
    return _table(name, data.schema, features, len(data), lambda column: data[column].chunks, fetch)


@contextmanager
def _refusing(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = str(error).strip().rstrip(".")
        raise EexitError(
            f"{path} is not a readable {format_name} file: {cause}. Copy or export it again."
        ) from error


@contextmanager
def _parquet(path: Path, reading: Reading) -> Iterator[pq.ParquetFile]:
    with _refusing(path, "Parquet"), pq.ParquetFile(path, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            check_unpacked(path, file.metadata.row_group(group).total_byte_size, reading)
        yield file


def _features(schema: pa.Schema) -> dict[str, Any]:
    noted = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return noted.get("info", {}).get("features") or {}


def _table(
    name: str,
    schema: pa.Schema,
    features: Mapping[str, Any],
    rows: int,
    batches: Batches,
    fetch: Fetch | None,
) -> DataTable:
    if len(set(schema.names)) < len(schema.names):
        raise EexitError(f"{name} has two columns of the same name. Rename one.")
    class_names = {
        field.name: tuple(map(str, feature["names"]))
        for field in schema
        if isinstance(feature := features.get(field.name), dict) and feature.get("_type") == "ClassLabel"
        if pa.types.is_integer(field.type)
    }
    kinds = {field.name: _kind(field, batches) for field in schema}
    return DataTable(name, kinds, range(1, rows + 1), partial(_take, batches, fetch=fetch), class_names)


def _kind(field: pa.Field, batches: Batches) -> ColumnKind:
    stored = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_struct(stored):
        return "image" if {member.name for member in stored} == {"bytes", "path"} else "other"
    if stored in _BINARY:
        return "image"
    if stored in (pa.string(), pa.large_string(), pa.string_view()):
        return kind_of_text(next(iter(_take(batches, field.name, [0])), None) or "")
    return "other"


def _take(batches: Batches, column: str, positions: Sequence[int], fetch: Fetch | None = None) -> list[Any]:
    wanted, start = np.asarray(positions), 0
    cells: list[Any] = []
    for batch in batches(column):
        stop = int(wanted.searchsorted(start + len(batch)))
        cells += [_cell(batch[at - start], fetch, column, at) for at in wanted[len(cells) : stop].tolist()]
        start += len(batch)
        if len(cells) == len(wanted):
            break
    return cells


def _cell(scalar: pa.Scalar, fetch: Fetch | None, column: str, position: int) -> Any:
    content = _content(scalar)
    if fetch and content.type in _BINARY and content.is_valid and content.as_buffer().size:
        return StoredImage(fetch, column, position)
    try:
        return scalar.as_py()
    except OverflowError as error:
        raise EexitError(f"The column {column!r} holds a date outside the years 1 to 9999.") from error


def _content(scalar: pa.Scalar) -> pa.Scalar:
    """The bytes of an image cell, which `datasets` stores beside a path."""
    is_image = isinstance(scalar, pa.StructScalar) and scalar.is_valid and set(scalar) == {"bytes", "path"}
    return scalar["bytes"] if is_image else scalar
