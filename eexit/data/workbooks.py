"""xlsx workbooks."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from eexit.data.grids import tables_below
from eexit.data.headers import HEADER_SEARCH_ROWS, Header, Row, find_header, no_header, width
from eexit.data.tables import Reading, Table, check_unpacked, listed
from eexit.errors import EexitError


def read_workbook(path: Path, reading: Reading) -> Iterator[Table]:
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
