"""A text file's lines, each of bounded length."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from eexit.data.tables import Reading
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
