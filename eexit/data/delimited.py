"""CSV and TSV. Every cell stays the text that was typed."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from eexit.data.grids import Parsed, tables_below
from eexit.data.headers import HEADER_SEARCH_ROWS, Header, Row, find_header, first_header, no_header, width
from eexit.data.lines import Line, format_suffix, scan_lines
from eexit.data.tables import Reading, Table
from eexit.errors import EexitError

SEPARATORS = ",\t;|"
MOST_NOTICES = 5
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


def read_delimited(path: Path, reading: Reading) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), reading.limits.max_row_length))
    header, separator = _header_and_separator(path, reading)
    padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    literal = separator == "\t" and _quotes_are_text(scan_lines(path, reading), header)
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    dialect = {"delimiter": separator, "skipinitialspace": padded, "quoting": quoting}
    notices: list[str] = []
    feed = _Feed(islice(scan_lines(path, reading), header.number - 1, None))
    rows = _rows(path, feed, dialect, reading, notices)
    _, names = next(rows)
    if isinstance(names, EexitError):
        raise names
    return tables_below(path, replace(header, cells=names[: width(names)]), rows, reading, notices)


def _header_and_separator(path: Path, reading: Reading) -> tuple[Header, str]:
    """The separator is the one that shows the header: texts are too full of commas to go by counts."""
    top = list(_top(path, reading))
    lines = [line.text for line in top]
    separators = sorted(
        SEPARATORS, key=lambda separator: (separator == "\t") != (format_suffix(path) == ".tsv")
    )
    found = []
    for separator in separators:
        if header := find_header(path, _loose_rows(lines, separator), reading):
            found.append((header, separator))
    found.sort(key=lambda pair: (*pair[0].strength, _ends_with_separator(lines, *pair)), reverse=True)
    by_number = {header.number: (header, separator) for header, separator in reversed(found)}
    header = first_header(path, (by_number[number][0] for number in sorted(by_number)), reading)
    for line in top[: header.number if header else None]:
        if line.fault:
            raise line.fault
    if header is None:
        raise no_header(path, _loose_rows(lines, _likely_separator(lines)), reading)
    return by_number[header.number]


def _top(path: Path, reading: Reading) -> Iterator[Line]:
    """The lines among which the header lies. If the file breaks off there, those before the break."""
    line = Line(0, "")
    try:
        for line in islice(scan_lines(path, reading), HEADER_SEARCH_ROWS):
            yield line
    except EexitError as error:
        yield Line(line.number + 1, "", error)


def _loose_rows(lines: Sequence[str], separator: str) -> Iterator[Row]:
    """Rows, whatever their quoting. A space before a quoted cell is kept, as the sign of a padded file."""
    reader = csv.reader(lines, delimiter=separator)
    number = 1
    with suppress(csv.Error):
        for cells in reader:
            yield number, [re.sub(r'^ +"(.*)"\s*$', r" \1", cell) for cell in cells]
            number = reader.line_num + 1


def _ends_with_separator(lines: Sequence[str], header: Header, separator: str) -> bool:
    return lines[header.number - 1].removesuffix("\n").endswith(separator)


def _likely_separator(lines: Sequence[str]) -> str:
    first = next((line for line in lines if line.strip()), "")
    return max(SEPARATORS, key=_QUOTED.sub("", first).count)


def _quotes_are_text(lines: Iterable[Line], header: Header) -> bool:
    """Whether a TSV is unquoted, like GLUE's: a quote is left unpaired, and no cell runs over lines."""
    unpaired = False
    just_opened = False
    with suppress(EexitError):  # It is raised again, in its place among the rows.
        for line in islice(lines, header.number, None):
            if not line.text.strip():
                continue
            cells = line.text.removesuffix("\n").split("\t")
            opens = any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
            if (opens or just_opened) and not width(cells) <= len(header.cells) <= len(cells):
                return False
            just_opened = opens
            unpaired = unpaired or opens
    return unpaired


class _Feed:
    """Hands lines to a CSV reader, and keeps those of the row being read."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self.lines = lines
        self.taken: list[Line] = []
        self.again: deque[Line] = deque()
        """Lines that an unclosed quote took, to be read as rows of their own."""
        self.read_again_to = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self.taken.append(self.again.popleft() if self.again else next(self.lines))
        return self.taken[-1].text


def _rows(
    path: Path, feed: _Feed, dialect: dict[str, Any], reading: Reading, notices: list[str]
) -> Iterator[Parsed]:
    """Each row with the number of the line where it starts."""
    reader = csv.reader(feed, strict=True, **dialect)
    separator = dialect["delimiter"]
    while True:
        feed.taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
            if len(feed.taken) > 1 and separator == "\t" and any("\t" in cell for cell in cells):
                raise csv.Error("it runs over tabs and line ends")
        except csv.Error as error:
            yield from _badly_quoted(path, feed, error, reading)
            continue
        first, last = feed.taken[0].number, feed.taken[-1].number
        if last > first and len(notices) < MOST_NOTICES and _are_rows(feed.taken, len(cells), separator):
            notices.append(
                f"{path}: quotes make one row of lines {first} to {last}, though each looks like a row. If "
                'they are, put each cell that holds a quote in double quotes, and write that quote as "".'
            )
        yield first, next((line.fault for line in feed.taken if line.fault), cells)


def _are_rows(lines: Sequence[Line], columns: int, separator: str) -> bool:
    return columns > 1 and all(
        line.text.count(separator) == columns - 1 for line in lines if line.text.strip()
    )


def _badly_quoted(path: Path, feed: _Feed, error: csv.Error, reading: Reading) -> Iterator[Parsed]:
    """Give the row's fault, and move the feed to where the next row starts."""
    first, *rest = feed.taken
    if "field limit" in str(error):
        fault = EexitError(
            f"{path} row {first.number} has a quoted cell over the limit of "
            f"{reading.limits.max_row_length:,} characters, or a quote that does not close. "
            f"Shorten the cell, close the quote, or raise {reading.prefix}max_row_length."
        )
        quotes = sum(line.text.count('"') for line in feed.taken)
        while quotes % 2:
            feed.taken.clear()
            if not (text := next(feed, "")):
                raise fault from error
            quotes += text.count('"')
    else:
        fault = EexitError(
            f"{path} row {first.number} opens a quote that does not close at the end of its cell ({error}). "
            'Put the whole cell in double quotes, and write each quote inside it as "".'
        )
        if len(rest) > 1 and first.number < feed.read_again_to:  # Reading on could take quadratic time.
            raise fault from error
        feed.read_again_to = max(feed.read_again_to, feed.taken[-1].number)
        feed.again.extendleft(reversed(rest))
    yield first.number, first.fault or fault
