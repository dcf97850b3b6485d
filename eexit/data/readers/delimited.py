"""Text files: their lines, and tables of delimited values."""

import codecs
import csv
import gzip
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

from eexit.data.readers.grids import (
    HEADER_SEARCH_ROWS,
    Header,
    Parsed,
    Row,
    find_header,
    first_header,
    no_header,
    tables_below,
    width,
)
from eexit.data.tables import DataTable, Reading
from eexit.errors import EexitError

MOST_SKIPPED = 100_000_000
"""Characters past the limit that are read in search of a line's end."""
_MARK = "eexit-mark"
_UNREADABLE = re.compile("[\0\udcff]")

# Text is decoded in blocks, so raising at a bad byte would lose the lines before it in its block.
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    number: int
    text: str
    """Of a line over the limit, only an unpaired quote is kept, by which a CSV reader stays in step."""
    fault: EexitError | None = None


def read_lines(path: Path | None, reading: Reading) -> Iterator[str]:
    """Lines, each ended by a line feed however the file ends them. No path means standard input."""
    for line in scan_lines(path, reading):
        if line.fault:
            raise line.fault
        yield line.text


def scan_lines(path: Path | None, reading: Reading) -> Iterator[Line]:
    """Number the lines, and give a bad one its fault. Only a fault of the whole file is raised."""
    name = str(path or "standard input")
    try:
        with _open(path, reading) as file:
            yield from _scanned(file, name, reading)
    except UnicodeError as error:
        raise _not_text(name, reading) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise EexitError(f"{name} is not a whole gzip file ({error}). Copy or pack it again.") from error
    except OSError as error:
        raise EexitError(f"{name} cannot be read: {error.strerror}.") from error


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_suffix(path: Path) -> str:
    """The suffix that names the file's format, in lower case: ".csv" for rows.csv and for rows.csv.gz."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def _open(path: Path | None, reading: Reading) -> TextIO:
    if path and is_gzipped(path):
        return gzip.open(path, "rt", encoding=_codec(reading), errors=_MARK)
    return open(path or sys.stdin.fileno(), encoding=_codec(reading), errors=_MARK, closefd=bool(path))


def _scanned(file: TextIO, name: str, reading: Reading) -> Iterator[Line]:
    limit = reading.limits.max_row_length
    for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(text.removesuffix("\n")) > limit:
            fault = EexitError(
                f"{name} line {number} is over the limit of {limit:,} characters. "
                f"Shorten it, or raise {reading.prefix}max_row_length."
            )
            quotes = text.count('"') + _quotes_to_line_end(file, fault)
            yield Line(number, '"\n' if quotes % 2 else "\n", fault)
        elif _UNREADABLE.search(text):
            yield Line(number, text, _unreadable(text, f"{name} line {number}", reading))
        else:
            yield Line(number, text)


def _quotes_to_line_end(file: TextIO, fault: EexitError) -> int:
    quotes = 0
    for _ in range(100):
        piece = file.readline(MOST_SKIPPED // 100)
        quotes += piece.count('"')
        if not piece or piece.endswith("\n"):
            return quotes
    raise fault


def _unreadable(text: str, place: str, reading: Reading) -> EexitError:
    if "\udcff" in text:
        return _not_text(place, reading)
    return EexitError(
        f"{place} holds a NUL character. Remove it; or, if the file is UTF-16, "
        f"set {reading.prefix}encoding to utf-16-le."
    )


def _not_text(place: str, reading: Reading) -> EexitError:
    return EexitError(
        f"{place} is not {reading.encoding} text. Save the file as UTF-8, or name its encoding with "
        f"{reading.prefix}encoding: cp1252 for Excel's CSV, utf-16 for its Unicode text."
    )


def _codec(reading: Reading) -> str:
    try:
        "".encode(reading.encoding)
    except LookupError as error:
        raise EexitError(
            f"{reading.prefix}encoding {reading.encoding!r} is unknown. Try utf-8, cp1252 or utf-16."
        ) from error
    return "utf-8-sig" if codecs.lookup(reading.encoding).name == "utf-8" else reading.encoding


SEPARATORS = ",\t;|"
MOST_NOTICES = 5
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


def read_delimited(path: Path, reading: Reading) -> Iterator[DataTable]:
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
