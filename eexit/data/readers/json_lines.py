"""JSON Lines, and JSON documents that hold a table. Numbers keep their spelling: 1.1 is not 1.10."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from eexit.data.columns import is_usual
from eexit.data.readers.delimited import Line, format_suffix, read_lines, scan_lines
from eexit.data.tables import DataTable, RawRow, Reading, check_file_size, chunked, fold, listed
from eexit.errors import EexitError

_FIX = 'Each row must be one whole JSON object, such as {"text": "...", "label": "..."}.'


class _Object(dict[str, Any]):
    """An object that knows whether it had a key twice."""

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.members = len(pairs)


_DECODER = json.JSONDecoder(
    object_pairs_hook=_Object, parse_int=str, parse_float=str, parse_constant=lambda _: None
)


def read_json_lines(path: Path, reading: Reading) -> Iterator[DataTable]:
    return chunked(path, _records(path, reading))


def _records(path: Path, reading: Reading) -> Iterator[RawRow]:
    spellings: dict[str, str] = {}
    for number, row in _values(path, reading):
        if isinstance(row, EexitError):
            yield number, row
        elif not isinstance(row, _Object):
            yield number, EexitError(f"{path} row {number} is not an object. {_FIX}")
        else:
            cells = {spellings.setdefault(fold(key), key.strip()): value for key, value in row.items()}
            if len(cells) < row.members:
                yield number, EexitError(f"{path} row {number} has the same key twice. Remove or rename one.")
            else:
                yield number, cells


def _values(path: Path, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each row's number and value. A document is read whole, and its rows count from 1."""
    lines = scan_lines(path, _line_limits(path, reading))
    filled = (line for line in lines if line.fault or line.text.strip())
    if (first := next(filled, None)) is None:
        return
    value = _parse(first, path)
    if isinstance(value, EexitError) and _opens_document(first.text):
        check_file_size(path, reading)
        value = _document(chain([first], lines), first.number, path)
    elif second := next(filled, None):
        yield first.number, value
        yield from ((line.number, _parse(line, path)) for line in chain([second], filled))
        return
    rows = _rows(value, path, reading)
    yield from [(first.number, value)] if rows is None else enumerate(rows, 1)


def _opens_document(line: str) -> bool:
    return line.lstrip().startswith("[") or line.rstrip().endswith(("[", "{", ","))


def _line_limits(path: Path, reading: Reading) -> Reading:
    """A .json file may be one long line, which is then held to the limit on a whole file."""
    if format_suffix(path) != ".json":
        return reading
    with suppress(EexitError):
        next((line for line in read_lines(path, reading) if line.strip()), None)
        return reading
    check_file_size(path, reading)
    return replace(reading, limits=replace(reading.limits, max_row_length=reading.limits.max_unpacked_bytes))


def _parse(line: Line, path: Path) -> Any:
    """The line's value, or the error that says why it has none."""
    place = f"{path} row {line.number}"
    try:
        return line.fault or _DECODER.decode(line.text)
    except json.JSONDecodeError as error:
        return EexitError(f"{place} is not valid JSON ({error.msg}, character {error.pos + 1}). {_FIX}")
    except RecursionError:
        return EexitError(f"{place} is nested too deeply. {_FIX}")


def _document(lines: Iterable[Line], start: int, path: Path) -> Any:
    text = io.StringIO()
    for line in lines:
        if line.fault:
            raise line.fault
        text.write(line.text)
    try:
        return _DECODER.decode(text.getvalue())
    except json.JSONDecodeError as error:
        place = f"line {start + error.lineno - 1}, character {error.colno}"
        raise EexitError(
            f"{path} is not valid JSON ({error.msg}: {place}). "
            "Save it as one array of objects, or with one whole object on each line."
        ) from error
    except RecursionError as error:
        raise EexitError(f"{path} is nested too deeply. {_FIX}") from error


def _rows(document: Any, path: Path, reading: Reading) -> Iterable[Any] | None:
    """The rows of an array, or of an object as pandas writes one. None if the document is itself a row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, _Object) or not document:
        return None
    expected = set(map(fold, reading.expected))
    named = [value for key, value in document.items() if is_usual(key) or fold(key) in expected]
    if any(isinstance(value, str) for value in named):
        return None
    if len(document) < document.members:
        raise EexitError(f"{path} has the same key twice. Remove or rename one.")
    if all(isinstance(document.get(key), list) for key in ("columns", "data")):
        return _from_cells(list(map(str, document["columns"])), document["data"])
    if all(isinstance(value, _Object) for value in document.values()):
        return _from_objects(document, path, by_column=bool(named))
    arrays = [key for key, value in document.items() if _holds_objects(value)]
    if len(arrays) > 1:
        raise EexitError(f"{path} holds several tables: {listed(arrays)}. Save each as a file of its own.")
    if arrays and not named:
        return document[arrays[0]]
    if all(isinstance(value, list) for value in document.values()):
        if len(set(map(len, document.values()))) > 1:
            raise EexitError(f"{path}: the columns {listed(document)} differ in length.")
        return _from_cells(list(document), map(list, zip(*document.values(), strict=True)))
    return None


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], _Object)


def _from_cells(columns: Sequence[str], rows: Iterable[Any]) -> Iterator[Any]:
    for cells in rows:
        whole = isinstance(cells, list) and len(cells) == len(columns)
        yield _Object(list(zip(columns, cells, strict=True))) if whole else None


def _from_objects(document: _Object, path: Path, by_column: bool) -> Iterable[Any]:
    """An object of columns that are keyed by row, which is pandas' default, or else an object of rows."""
    keys = dict.fromkeys(key for value in document.values() for key in value)
    if not (by_column or all(map(str.isdecimal, keys))):
        return document.values()
    if any(len(column) < column.members for column in document.values()):
        raise EexitError(f"{path} has the same row key twice in one column. Give each row its own.")
    return _from_cells(list(document), ([column.get(key) for column in document.values()] for key in keys))
