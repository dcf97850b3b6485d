"""A text file's lines, each of bounded length."""

import codecs
import gzip
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from eexit.data.tables import Reading
from eexit.errors import EexitError


def read_lines(path: Path | None, reading: Reading) -> Iterator[str]:
    """Lines, each ended by a line feed however the file ends them. No path means standard input."""
    name, limit = path or "standard input", reading.limits.max_row_length
    try:
        with _open(path, reading) as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line.removesuffix("\n")) > limit:
                    raise EexitError(
                        f"{name} line {number} is over the limit of {limit:,} characters. "
                        f"Shorten it, or raise {reading.prefix}max_row_length."
                    )
                if "\0" in line:
                    raise EexitError(
                        f"{name} line {number} holds a NUL character. Remove it; or, if the file is UTF-16, "
                        f"set {reading.prefix}encoding to utf-16-le."
                    )
                yield line
    except UnicodeError as error:
        raise EexitError(
            f"{name} is not {reading.encoding} text. Save it as UTF-8, or name its encoding with "
            f"{reading.prefix}encoding: cp1252 for Excel's CSV, utf-16 for its Unicode text."
        ) from error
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
        return gzip.open(path, "rt", encoding=_codec(reading))
    return open(path or sys.stdin.fileno(), encoding=_codec(reading), closefd=bool(path))


def _codec(reading: Reading) -> str:
    try:
        "".encode(reading.encoding)
    except LookupError as error:
        raise EexitError(
            f"{reading.prefix}encoding {reading.encoding!r} is unknown. Try utf-8, cp1252 or utf-16."
        ) from error
    return "utf-8-sig" if codecs.lookup(reading.encoding).name == "utf-8" else reading.encoding
