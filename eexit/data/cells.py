"""From a table's cells to inputs, labels and groups. A cell that holds none is refused by row."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from eexit.data.columns import unwrap_label
from eexit.data.readers.arrow import StoredImage
from eexit.data.readers.image_folders import find_image
from eexit.data.tables import DataTable, Reading
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, InputKind

SPREADSHEET_ERRORS = frozenset({"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"})

Value = TypeVar("Value")


class BadRows(EexitError):
    """Rows of one table that cannot be used. `problems` has each one's message, by position."""

    def __init__(self, message: str, problems: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.problems = problems or {}


def read_inputs_at(
    table: DataTable, positions: Sequence[int], kind: InputKind, columns: Sequence[str], reading: Reading
) -> Sequence[Input]:
    if kind == "image":
        return _read(table, positions, columns[0], partial(_image, reading=reading))
    texts = [_read(table, positions, column, partial(_text, reading=reading)) for column in columns]
    return texts[0] if kind == "text" else list(zip(texts[0], texts[1], strict=True))


def read_labels_at(table: DataTable, positions: Sequence[int], column: str) -> list[str]:
    """Labels as spelled. Where the schema has names, its ids become those names."""
    return _read(table, positions, column, _label)


def read_strings_at(table: DataTable, positions: Sequence[int], column: str, what: str) -> list[str]:
    return _read(table, positions, column, partial(_string, what=what))


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def single_item(cell: Any) -> Any:
    """The item of a one-item list. Any other cell is unchanged."""
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _read(
    table: DataTable,
    positions: Sequence[int],
    column: str,
    convert: Callable[[DataTable, int, str, Any], Value],
) -> list[Value]:
    """Convert one column's cells, or raise `BadRows` with all that fail."""
    values, problems = [], {}
    for position, cell in zip(positions, table.cells(column, positions), strict=True):
        try:
            values.append(convert(table, position, column, cell))
        except EexitError as error:
            problems[position] = table.faults.get(position, str(error))
    if problems:
        raise BadRows(next(iter(problems.values())), problems)
    return values


def _string(table: DataTable, position: int, column: str, cell: Any, what: str) -> str:
    if is_missing(cell):
        raise _missing(table, position, column, what)
    if isinstance(cell, list | dict | bytes | Path | StoredImage):
        raise EexitError(f"{table.place(position)}: {column!r} must hold one {what}, not {cell!r:.60}.")
    return str(cell)


def _label(table: DataTable, position: int, column: str, cell: Any) -> str:
    label = _string(table, position, column, single_item(cell), "label")
    if (names := table.class_names.get(column)) is None:
        if label in SPREADSHEET_ERRORS:
            raise _missing(table, position, column, f"label, only the error {label},")
        return unwrap_label(label)
    if not 0 <= int(label) < len(names):
        raise EexitError(
            f"{table.place(position)} has no label: {column!r} holds {label}, and the ids run from 0 to "
            f"{len(names) - 1}."
        )
    return names[int(label)]


def _missing(table: DataTable, position: int, column: str, what: str) -> EexitError:
    if table.paths:
        return EexitError(f"{table.place(position)} has no {what}. Move it into the folder of its class.")
    return EexitError(
        f"{table.place(position)} has no {what} in column {column!r}. Fill it in or remove the row."
    )


def _text(table: DataTable, position: int, column: str, cell: Any, reading: Reading) -> str:
    text = _string(table, position, column, cell, "text")
    if len(text) > (limit := reading.limits.max_row_length):
        raise EexitError(
            f"{table.place(position)} has {len(text):,} characters, over the limit of {limit:,}. "
            f"Shorten it, or raise {reading.prefix}max_row_length."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EexitError(
            f"{table.place(position)} holds half of a character, {text[error.start]!a}. Remove it."
        ) from error
    return text


def _image(table: DataTable, position: int, column: str, cell: Any, reading: Reading) -> EncodedImage:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if is_missing(cell) or not isinstance(cell, str | int | bytes | Path | StoredImage):
        raise _missing(table, position, column, "image")
    name = table.place(position)
    if isinstance(cell, str | int):
        try:
            cell = find_image(table, column, str(cell).strip().replace("\\", "/"), reading)
        except EexitError as error:
            raise EexitError(f"{name}: {error}") from error
        name = f"{cell} ({name})"
    source = cell.absolute() if isinstance(cell, Path) else cell
    return EncodedImage(source, name, reading.limits.max_image_pixels)
