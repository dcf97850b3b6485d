"""Tables that come as a grid of cells, such as workbooks: finding the header and the rows below it."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from eexit.data import columns as names
from eexit.data.tables import DataTable, RawRow, Reading, check_unpacked, chunked, fold, listed
from eexit.errors import EexitError

Row = tuple[int, Sequence[str]]
"""A row's number in its file, and its cells."""

HEADER_SEARCH_ROWS = 50
MOST_TITLES = 3
"""More rows than this, all as wide as the one below them, are taken for data."""
_REMARK = re.compile(r"# \S|sep=.?$")
"""A comment, or the line by which a file tells Excel its separator."""


@dataclass(frozen=True)
class Header:
    number: int
    cells: Sequence[str]
    """Up to the last one that holds a name."""
    evidence: int
    """Two for each expected name, and one for each usual name."""
    titles: int
    """Rows above it that are not empty."""
    clear: bool
    """It has names of two kinds, which a row of data hardly has."""
    followed: bool
    """Most rows below it have a cell for each of its columns."""
    doubtful: bool
    """It has one known name, which was not expected, and it looks somewhat like data."""

    @property
    def strength(self) -> tuple[int, int]:
        return self.evidence, len(self.cells)


def width(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.,]*\d[-+\d.,]*", cell.strip()))


def is_sentence(cell: str) -> bool:
    return len(cell.split(maxsplit=3)) > 3


def is_clear(cells: Sequence[str], reading: Reading) -> bool:
    """Whether the cells name a pair, or two of these: an input, a label, an id, another expected column."""
    folded = set(map(fold, cells))
    kinds = {_kind(name, reading) for name in folded} - {None}
    return len(kinds) > 1 or any(folded.issuperset(pair) for pair in names.PAIRS)


def find_header(path: Path, rows: Iterable[Row], reading: Reading) -> Header | None:
    """The first row with a known column name, unless it is a title. A row of data is never taken."""
    filled = [row for row in rows if width(row[1])]
    found = (
        _as_header(filled[:place], row, filled[place + 1 :], reading) for place, row in enumerate(filled)
    )
    return first_header(path, filter(None, found), reading)


def first_header(path: Path, headers: Iterable[Header], reading: Reading) -> Header | None:
    """Of possible headers in file order, the first that is not a title of a later one."""
    best = None
    for header in headers:
        if best is None or _is_title(path, best, header, reading):
            best = header
    return best


def no_header(path: Path, rows: Iterable[Row], reading: Reading) -> EexitError:
    filled = [(number, cells[: width(cells)]) for number, cells in rows if width(cells)]
    if not filled:
        return EexitError(f"{path} is empty.")
    options = ["text_columns", "label_column"] if reading.prefix == "--data." else ["text_columns"]
    named = [row for row in filled[1:] if any(map(names.is_usual, row[1])) or _expected(row[1], reading)]
    later = "".join(
        f" Row {number} holds {listed(cells)}, but may be data. If it is the header, delete what is above."
        for number, cells in named[:1]
    )
    return EexitError(
        f"{path} has no header with a column name such as {listed(reading.expected or ('text', 'label'))}. "
        f"Its first row holds {listed(filled[0][1])}. If those are its columns, choose with "
        f"{' and '.join(reading.prefix + name for name in options)}; otherwise add a header row.{later}"
    )


def _expected(cells: Sequence[str], reading: Reading) -> set[str]:
    return set(map(fold, cells)) & set(map(fold, reading.expected))


def _kind(name: str, reading: Reading) -> str | None:
    if names.is_label(name):
        return "label"
    if names.is_usual(name):
        return "input"
    if _expected([name], reading):
        return f"column {name}"
    return "id" if names.is_index(name) else None


def _as_header(above: Sequence[Row], row: Row, below: Sequence[Row], reading: Reading) -> Header | None:
    number = row[0]
    cells = row[1][: width(row[1])]
    expected = _expected(cells, reading)
    known = expected | {fold(cell) for cell in cells if names.is_usual(cell)}
    if not known:
        return None
    clear = is_clear(cells, reading)
    as_wide = any(width(other) >= len(cells) and not _REMARK.match(other[0]) for _, other in above)
    if as_wide and (any(map(is_number, cells)) or not (clear or _set_apart(above, number, below, expected))):
        return None
    fitting = [other for _, other in below if len(other) >= len(cells)]
    followed = 2 * len(fitting) > len(below)
    doubtful = False
    if len(known) == 1 and len(cells) > 1 and not clear:
        column = next(place for place, cell in enumerate(cells) if fold(cell) in known)
        repeats = sum(fold(other[column]) in known for other in fitting)
        like_data = any(is_number(cell) or is_sentence(cell) for cell in cells if fold(cell) not in known)
        if 2 * repeats > len(fitting) or (repeats and like_data):
            return None
        doubtful = not expected and (like_data or repeats > 0)
    if above and not (clear or followed):
        return None
    return Header(number, cells, len(known) + len(expected), len(above), clear, followed, doubtful)


def _set_apart(above: Sequence[Row], number: int, below: Sequence[Row], expected: set[str]) -> bool:
    """Whether a row with an expected name opens a block of rows, after a short title and an empty row."""
    opens = above[-1][0] < number - 1 and all(first == number + 1 for first, _ in below[:1])
    return bool(expected) and opens and len(above) <= MOST_TITLES


def _is_title(path: Path, first: Header, later: Header, reading: Reading) -> bool:
    """Whether `first` is only a title that happens to hold a column's name."""
    expected = _expected(first.cells, reading)
    if len(later.cells) > len(first.cells):
        stronger = not (expected or first.clear) and later.evidence >= first.evidence
        return later.followed and (later.clear or stronger)
    if expected or first.clear or not later.clear or later.evidence <= first.evidence:
        return False
    folded = set(map(fold, first.cells))
    only_names = all(_kind(fold(cell), reading) for cell in later.cells if cell.strip())
    if only_names and not any(_kind(name, reading) == "input" for name in folded):
        return True
    far_below = later.titles - first.titles > MOST_TITLES
    if "text" in folded or (not only_names and (far_below or "label" in folded)):
        return False
    raise EexitError(
        f"{path}: either row {first.number} ({listed(first.cells)}) or row {later.number} "
        f"({listed(later.cells)}) could be the header. Name the first one's column with "
        f"{reading.prefix}text_columns, or delete the rows above the second."
    )


Parsed = tuple[int, Sequence[str] | EexitError]
"""A row's number in its file, and its cells, or why it has none."""


def tables_below(
    path: Path, header: Header, rows: Iterable[Parsed], reading: Reading, notices: list[str]
) -> Iterator[DataTable]:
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


def _records(path: Path, header: Header, rows: Iterable[Parsed]) -> Iterator[RawRow]:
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


def read_workbook(path: Path, reading: Reading) -> Iterator[DataTable]:
    try:
        with closing(_open(path, reading)) as workbook:
            sheet, header = _data_sheet(path, workbook, reading)
            yield from tables_below(path, header, _rows(sheet, len(header.cells)), reading, [])
    except EexitError:
        raise
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise EexitError(
            f"{path} is not a readable workbook ({error}). Save it again as xlsx with no password, or as CSV."
        ) from error


def _open(path: Path, reading: Reading) -> Any:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()), reading)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # They are about styles.
        return openpyxl.load_workbook(path, read_only=True, data_only=True)


def _data_sheet(path: Path, workbook: Any, reading: Reading) -> tuple[Any, Header]:
    """The one visible sheet that has a header."""
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    tops = [_top(sheet) for sheet in sheets]
    headers = [find_header(path, top, reading) for top in tops]
    found = [(sheet, header) for sheet, header in zip(sheets, headers, strict=True) if header]
    if not found:
        filled = (top for top in tops if any(width(cells) for _, cells in top))
        raise no_header(path, next(filled, []), reading)
    if len(found) > 1:
        raise EexitError(
            f"{path} has a table on each of the sheets {listed(sheet.title for sheet, _ in found)}. "
            "Hide all but one, or save each as a file of its own."
        )
    return found[0]


def _top(sheet: Any) -> list[Row]:
    """The rows among which the header lies, all with as many cells, as in a CSV file."""
    rows = list(islice(_rows(sheet), HEADER_SEARCH_ROWS))
    widest = max((len(cells) for _, cells in rows), default=0)
    return [(number, [*cells, *[""] * (widest - len(cells))]) for number, cells in rows]


def _rows(sheet: Any, least_cells: int = 0) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record too small a range, and rows past it would be lost.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell) for cell in cells] + [""] * (least_cells - len(cells))


def _shown(cell: Any) -> str:
    """A cell as text. A formula's error, such as #N/A, is an empty cell."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return str(value)
