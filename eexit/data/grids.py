"""Holding rows of cells to their header. For CSV, TSV and xlsx."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from eexit.data.headers import Header, is_number, width
from eexit.data.tables import Reading, Record, Table, chunked, fold, listed
from eexit.errors import EexitError

Parsed = tuple[int, Sequence[str] | EexitError]
"""A row's number in its file, and its cells, or why it has none."""


def tables_below(
    path: Path, header: Header, rows: Iterable[Parsed], reading: Reading, notices: list[str]
) -> Iterator[Table]:
    """The rows below the header. Each table has the notices so far, and `rows` may add to them."""
    counts = Counter(fold(cell) for cell in header.cells if cell.strip())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise EexitError(f"{path} has more than one column called {listed(repeated)}. Rename all but one.")
    if header.titles:
        notices.append(
            f"{path}: the header is row {header.number}; what stands above it was skipped as a title."
        )
    if header.doubtful:
        notices.append(
            f"{path}: row {header.number} ({listed(header.cells)}) was read as the header. "
            "If it is data, add a header row above it."
        )
    rows = (row for row in rows if row[0] > header.number)
    # Only where each row gets an answer does an empty one leave a gap.
    rows = _filled(path, rows, [] if reading.prefix == "--data." else notices)
    table = None
    for table in chunked(path, _records(path, header, _without_totals(path, rows))):
        table = replace(table, notices=tuple(notices))
        yield table
    if table is not None and len(table.notices) < len(notices):
        yield replace(table, numbers=[], faults={}, notices=tuple(notices))


def _filled(path: Path, rows: Iterable[Parsed], notices: list[str]) -> Iterator[Parsed]:
    """Leave out the empty rows, and count them in a notice. Blank lines that end the file are no rows."""
    first = 0
    empty = 0
    counted = 0
    for number, cells in rows:
        if isinstance(cells, EexitError) or width(cells):
            yield number, cells
        else:
            first = first or number
            empty += 1
        if cells:
            counted = empty
    if counted:
        notices.append(f"{path}: rows that are empty were skipped: {counted:,}, first row {first}.")


def _without_totals(path: Path, rows: Iterable[Parsed]) -> Iterator[Parsed]:
    held = None
    for number, cells in rows:
        if held:
            yield held
        held = (number, cells) if not isinstance(cells, EexitError) and _is_totals(cells) else None
        if not held:
            yield number, cells
    if held:
        fix = "Remove it, or move it up if it is data."
        yield held[0], EexitError(f"{path} row {held[0]} looks like a row of totals. {fix}")


def _records(path: Path, header: Header, rows: Iterable[Parsed]) -> Iterator[Record]:
    names = [cell.strip() for cell in header.cells]
    folded = [fold(name) for name in names]
    for number, cells in rows:
        if isinstance(cells, EexitError):
            yield number, cells
        elif width(cells) > len(names) or len(cells) < len(names):
            yield number, _ragged(f"{path} row {number}", width(cells), header)
        elif len(names) > 1 and all(fold(cell) == name for cell, name in zip(cells, folded, strict=False)):
            yield number, EexitError(f"{path} row {number} repeats the header. Remove that row.")
        else:
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _ragged(place: str, filled: int, header: Header) -> EexitError:
    return EexitError(
        f"{place} has {filled} {'cell' if filled == 1 else 'cells'}, but the header in row {header.number} "
        f"has {len(header.cells)}. Give each column a name and each row all its cells, "
        "and put double quotes around a text that holds the separator or a line break."
    )


def _is_totals(cells: Sequence[str]) -> bool:
    first, *rest = [cell for cell in cells if cell.strip()]
    if not rest or not all(is_number(cell) or cell.strip() == "-" for cell in rest):
        return False
    return fold(first).rstrip(":") in ("total", "totals", "grand total", "sum")
