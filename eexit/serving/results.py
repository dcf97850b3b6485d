"""Predictions as tables: CSV, JSON Lines and Parquet files, a DataFrame and an Arrow table.

It needs no torch.
"""

import csv
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from eexit.errors import EexitError
from eexit.files import atomic, spreadsheet_text
from eexit.serving.rows import Prediction

if TYPE_CHECKING:
    import pandas
    import pyarrow

Line = dict[str, Any]
"""One row's cells by column. A column that it lacks is empty."""
Write = Callable[[Line], Any]

ANSWER_COLUMNS = ("label", "score", "answered", "out_of_scope", "set", "scores", "empty", "exit")
"""The fields of a `Prediction`, in the order of a table."""
OWN_COLUMNS = ("row", *ANSWER_COLUMNS, "source", "error")
ROWS_AT_ONCE = 8192


def kept_names(columns: Sequence[str]) -> list[str]:
    """What copied columns are called in the output. One that would hide another gets `input_` before it."""
    names: list[str] = []
    for column in columns:
        name = column
        while name in OWN_COLUMNS or name in names or (name != column and name in columns):
            name = f"input_{name}"
        names.append(name)
    return names


def jsonable(value: Any) -> Any:
    """Dates and decimals become text, bytes base64, and NaN null."""
    if value is None or isinstance(value, str | int):
        return value
    plain = to_jsonable_python(value, bytes_mode="base64", fallback=str)
    return json.loads(json.dumps(plain), parse_constant=lambda _: None)


def json_line(line: Line) -> str:
    return json.dumps({name: cell if name in OWN_COLUMNS else jsonable(cell) for name, cell in line.items()})


def table_cells(line: Line, columns: Sequence[str]) -> list[Any]:
    """A bad row counts as not answered, so that whoever takes those rows gets it too."""
    return [line.get(name, False if name == "answered" else None) for name in columns]


def as_text(cell: Any) -> str:
    value = jsonable(cell)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@contextmanager
def json_lines_file(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        yield lambda line: file.write(f"{json_line(line)}\n")


@contextmanager
def csv_file(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    """Lists and dicts are written as JSON. Every text is quoted."""

    def cell_of(value: Any) -> Any:
        value = jsonable(value)
        return value if value is None or isinstance(value, int | float) else spreadsheet_text(as_text(value))

    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(cell_of, columns))
        yield lambda line: writer.writerow(map(cell_of, table_cells(line, columns)))


@contextmanager
def parquet_file(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    """A copied column's type is known only after its last cell, so the rows wait in a scratch file."""
    import pyarrow as pa
    import pyarrow.parquet

    with tempfile.TemporaryFile(dir=path.parent) as waiting:
        yield lambda line: pickle.dump(table_cells(line, columns), waiting)
        own = own_types()
        types = [own.get(name, pa.null()) for name in columns]
        for part in stored_columns(waiting) if set(columns) - own.keys() else ():
            types = [
                kind if name in own else common_type(kind, cells)
                for name, kind, cells in zip(columns, types, part, strict=True)
            ]
        with pyarrow.parquet.ParquetWriter(path, pa.schema(zip(columns, types, strict=True))) as writer:
            for part in stored_columns(waiting):
                writer.write_table(pa.table(list(map(as_array, part, types)), names=list(columns)))


def stored_columns(file: IO[bytes]) -> Iterator[list[Sequence[Any]]]:
    """The rows that were pickled into a file, some at a time, column by column."""
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        rows = [pickle.load(file) for _ in range(ROWS_AT_ONCE) if file.tell() < end]
        yield list(zip(*rows, strict=True))


def own_types() -> "dict[str, pyarrow.DataType]":
    import pyarrow as pa

    return {
        **dict.fromkeys(("row", "exit"), pa.int64()),
        **dict.fromkeys(("label", "source", "error"), pa.string()),
        **dict.fromkeys(("answered", "out_of_scope", "empty"), pa.bool_()),
        "score": pa.float64(),
        "set": pa.list_(pa.string()),
        "scores": pa.map_(pa.string(), pa.float64()),
    }


def common_type(known: "pyarrow.DataType", cells: Sequence[Any]) -> "pyarrow.DataType":
    """The type that these cells share with earlier ones. If there is none, all are written as text."""
    import pyarrow as pa

    try:
        found = pa.array(cells).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.string()
    if known == found or pa.null() in (known, found):
        return pa.string() if "struct<>" in str(found) else (known if found == pa.null() else found)
    if pa.types.is_decimal(known) and pa.types.is_decimal(found):
        schemas = [pa.schema({"cell": each}) for each in (known, found)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return pa.string()


def as_array(cells: Sequence[Any], kind: "pyarrow.DataType") -> "pyarrow.Array":
    import pyarrow as pa

    if kind == pa.string():
        cells = [None if cell is None else as_text(cell).encode(errors="backslashreplace") for cell in cells]
    return pa.array(cells, kind)


WRITERS = {".jsonl": json_lines_file, ".csv": csv_file, ".parquet": parquet_file}


def check_out(path: Path, source: Path) -> None:
    """Refuse, before any row is read, a file that cannot take the answers for `source`."""
    if path.suffix.lower() not in WRITERS:
        raise EexitError(f"--out {path} must end in one of {', '.join(WRITERS)}, which picks its format.")
    if path.is_dir():
        raise EexitError(f"--out {path} is a folder. Name a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise EexitError(f"--out {path} is read-only. Name another file.")
    folder = next(each for each in Path(os.path.realpath(path)).parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise EexitError(f"--out {path} cannot be written: {folder} is not a folder that you may write in.")
    if path.exists() and source.exists() and path.samefile(source):
        raise EexitError(f"--out {path} is the input. Name another file, and copy columns with --keep.")


@contextmanager
def results_file(path: Path, columns: Sequence[str]) -> Iterator[Write]:
    """Yield a function that writes one line. The file appears only if the block finishes.

    A link is followed, and a file that is replaced keeps its permissions.
    """
    with atomic(Path(os.path.realpath(path))) as scratch:
        with WRITERS[path.suffix.lower()](scratch, columns) as write:
            yield write
        if path.exists():
            shutil.copymode(path, scratch)


def as_lines(
    predict: Callable[..., Iterator[Prediction]], on_error: Callable[[EexitError], None] | None
) -> list[Line]:
    """The predictions of `predict(on_error=...)`. With `on_error`, a bad row keeps its place."""
    lines: list[Line] = []

    def keep_place(error: EexitError) -> None:
        assert on_error is not None
        on_error(error)
        lines.append({"error": str(error)})

    for prediction in predict(on_error=keep_place if callable(on_error) else on_error):
        lines.append(vars(prediction))
    return lines


def as_frame(lines: list[Line], columns: Sequence[str], index: "pandas.Index | None") -> "pandas.DataFrame":
    import pandas

    frame = pandas.DataFrame([table_cells(line, columns) for line in lines], index, columns)
    flags = [name for name in ("answered", "out_of_scope", "empty") if name in frame]
    types = {name: "boolean" if frame[name].isna().any() else "bool" for name in flags}
    return frame.astype(types | {"score": "float64", "exit": "Int64" if "error" in columns else "int64"})


def as_arrow(lines: list[Line], columns: Sequence[str]) -> "pyarrow.Table":
    import pyarrow as pa

    types, rows = own_types(), [table_cells(line, columns) for line in lines]
    return pa.table(
        {name: as_array([row[at] for row in rows], types[name]) for at, name in enumerate(columns)}
    )
