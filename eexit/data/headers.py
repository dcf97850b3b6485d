"""Telling the header from the titles above it and the data below it, in rows of cells."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from eexit.data import names
from eexit.data.tables import Reading, fold, listed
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
