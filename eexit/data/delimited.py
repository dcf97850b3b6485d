"""CSV and TSV. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from eexit.data.grids import HEADER_SEARCH_ROWS, Header, Row, find_header, no_header, tables_below, width
from eexit.data.lines import format_suffix, read_lines
from eexit.data.tables import Reading, Table
from eexit.errors import EexitError

SEPARATORS = ",\t;|"
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


def read_delimited(path: Path, reading: Reading) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), reading.limits.max_row_length))
    header, separator = _header_and_separator(path, reading)
    padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    literal = separator == "\t" and _quotes_are_text(read_lines(path, reading), header)
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    dialect = {"delimiter": separator, "skipinitialspace": padded, "quoting": quoting}
    lines = islice(read_lines(path, reading), header.number - 1, None)
    rows = _rows(path, lines, header.number, dialect)
    _, names = next(rows)
    header = Header(header.number, names[: width(names)], header.evidence, header.titles)
    return tables_below(path, header, rows)


def _header_and_separator(path: Path, reading: Reading) -> tuple[Header, str]:
    """The separator is the one that shows the header: texts are too full of commas to go by counts."""
    lines = list(islice(read_lines(path, reading), HEADER_SEARCH_ROWS))
    separators = sorted(
        SEPARATORS, key=lambda separator: (separator == "\t") != (format_suffix(path) == ".tsv")
    )
    found = []
    for separator in separators:
        rows = enumerate((_cells(line, separator) for line in lines), 1)
        if header := find_header(rows, reading):
            found.append((header, separator))
    if not found:
        raise no_header(path, _first_row(lines), reading)
    return max(found, key=lambda pair: (*pair[0].strength, _ends_with_separator(lines, *pair)))


def _cells(line: str, separator: str) -> list[str]:
    """One line's cells. A space before a quoted cell is kept, as the sign of a padded file."""
    cells = next(csv.reader([line], delimiter=separator), [])
    return [re.sub(r'^ +"(.*)"\s*$', r" \1", cell) for cell in cells]


def _ends_with_separator(lines: Sequence[str], header: Header, separator: str) -> bool:
    return lines[header.number - 1].removesuffix("\n").endswith(separator)


def _first_row(lines: Sequence[str]) -> list[str]:
    first = next((line.strip() for line in lines if line.strip()), "")
    with suppress(csv.Error):
        return next(csv.reader([first], csv.Sniffer().sniff(first[:1000], SEPARATORS)))
    return [first] if first else []


def _quotes_are_text(lines: Iterable[str], header: Header) -> bool:
    """Whether a TSV is unquoted, like GLUE's: each line is a whole row, and a quote is left unpaired."""
    unpaired = False
    for line in islice(lines, header.number, None):
        cells = line.removesuffix("\n").split("\t")
        if line.strip() and not width(cells) <= len(header.cells) <= len(cells):
            return False
        unpaired = unpaired or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return unpaired


def _rows(path: Path, lines: Iterator[str], first: int, dialect: dict[str, Any]) -> Iterator[Row]:
    """Each row with the number of the line where it starts."""
    reader, number = csv.reader(lines, strict=True, **dialect), first
    try:
        for cells in reader:
            following = first + reader.line_num
            if (
                following > number + 1
                and dialect["delimiter"] == "\t"
                and any("\t" in cell for cell in cells)
            ):
                raise csv.Error("it runs over tabs and line ends")
            yield number, cells
            number = following
    except csv.Error as error:
        raise EexitError(
            f"{path} row {number} opens a quote that does not close at the end of its cell ({error}). "
            'Put the whole cell in double quotes, and write each quote inside it as "".'
        ) from error
