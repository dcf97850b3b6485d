"""Which reader opens which file."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from eexit.data.readers.arrow import read_arrow, read_parquet
from eexit.data.readers.delimited import format_suffix, is_gzipped, read_delimited, scan_lines
from eexit.data.readers.grids import read_workbook
from eexit.data.readers.json_lines import read_json_lines
from eexit.data.tables import DataTable, RawRow, Reading, chunked
from eexit.errors import EexitError

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def is_fasttext(path: Path, reading: Reading) -> bool:
    first = next((line.text for line in scan_lines(path, reading) if line.text.strip()), "")
    return bool(_FASTTEXT_LABEL.search(first))


def read_text_table(path: Path, reading: Reading) -> Iterator[DataTable]:
    """A .txt file: fastText's labelled lines, or a table with a header."""
    if is_fasttext(path, reading):
        return chunked(path, _fasttext_records(path, reading))
    return read_delimited(path, reading)


def _fasttext_records(path: Path, reading: Reading) -> Iterator[RawRow]:
    for number, line, fault in scan_lines(path, reading):
        if fault:
            yield number, fault
        elif line.strip():
            text = _FASTTEXT_LABEL.sub("", line).strip()
            yield number, {"text": text, "label": _FASTTEXT_LABEL.findall(line)}


_TEXT_READERS: dict[str, Callable[[Path, Reading], Iterator[DataTable]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_text_table,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
}
READERS = _TEXT_READERS | {".xlsx": read_workbook, ".parquet": read_parquet, ".arrow": read_arrow}


def is_table(path: Path) -> bool:
    return format_suffix(path) in (_TEXT_READERS if is_gzipped(path) else READERS)


def read_tables(path: Path, reading: Reading) -> Iterator[DataTable]:
    """The file's rows in order, as one table or several."""
    if not is_table(path):
        raise EexitError(
            f"{path} is not a kind of file that eexit reads. "
            f"Unpack it, or save it as one of {', '.join(READERS)}."
        )
    return READERS[format_suffix(path)](path, reading)
