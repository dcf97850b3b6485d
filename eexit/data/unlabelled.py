"""Inputs to predict on, streamed in file order."""

import csv
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow.parquet

from eexit.data import columns as names
from eexit.data.cells import is_missing, read_inputs_at, read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.layout import is_image, walk
from eexit.data.readers import is_fasttext, read_tables
from eexit.data.readers.arrow import StoredImage, stream_parquet
from eexit.data.readers.delimited import SEPARATORS, Line, format_suffix, scan_lines
from eexit.data.readers.grids import HEADER_SEARCH_ROWS, is_clear, is_number, is_sentence
from eexit.data.rows import Columns
from eexit.data.tables import CHUNK_ROWS, DataTable, Limits, Reading, chunked, fold, listed
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, InputKind

logger = logging.getLogger("eexit")

LINE = "text"


@dataclass(frozen=True)
class InputRow:
    input: Input | EexitError
    """Or why the row has none."""
    group: str | None
    name: str
    """An image's path, or a file and row such as "reviews.csv row 3"."""
    number: int = field(default=1, compare=False)
    """The number in `name`, or an image's place in its folder. Both count from 1."""
    kept: tuple[Any, ...] = field(default=(), compare=False)
    """Its cells in the columns that were asked for."""


def scan_inputs(
    path: str | Path,
    columns: Columns,
    *,
    text_columns: Sequence[str] | None = None,
    image_column: str | None = None,
    group_column: str | None = None,
    encoding: str = "utf-8",
    limits: Limits | None = None,
    keep: Sequence[str] = (),
) -> Iterator[InputRow]:
    """Stream a table, an image, a folder of images, or the lines of a .txt file or of `-`.

    Every line of a .txt file or of standard input is an input, a blank one too. In a table a wholly empty
    row is no row. A bad row holds its error, and only a fault of the whole file is raised. `keep` names the
    columns whose cells each row carries. Lines have one, called text.
    """
    choice = ColumnChoice(text_columns, image_column, None, group_column, columns, prefix="--")
    reading = Reading(encoding, limits or Limits(), choice.expected, prefix="--")
    file = None if str(path) == "-" else Path(path).expanduser()
    if file and not file.exists():
        raise EexitError(f"{file} does not exist. Give a file, a folder of images, or - for standard input.")
    named = bool(text_columns or image_column or group_column)
    if file and (file.is_dir() or is_image(file)):
        rows = _images(file, columns.kind, reading)
    elif file is None or (format_suffix(file) == ".txt" and not named and not _is_table(file, reading)):
        rows = _lines(file, columns, reading)
        if list(keep) == [LINE] and not named and columns.kind == "text":
            return (replace(row, kept=(row.input if isinstance(row.input, str) else None,)) for row in rows)
    else:
        read = stream_parquet if file.suffix.lower() == ".parquet" else read_tables
        return _table_rows(read(file, reading), choice, columns, reading, keep)
    if named or keep:
        raise EexitError(
            f"{file or 'Standard input'} has no columns. Give a table, or leave out the column options."
        )
    return rows


def _images(path: Path, kind: InputKind, reading: Reading) -> Iterator[InputRow]:
    if kind != "image":
        raise EexitError(
            f"The model takes text, and {path} is a folder or an image. Give a table or a .txt file."
        )
    number = 0
    for number, file in enumerate(filter(is_image, walk(path)) if path.is_dir() else [path], 1):
        yield InputRow(
            EncodedImage(file, str(file), reading.limits.max_image_pixels), None, str(file), number
        )
    if not number:
        raise EexitError(f"{path} holds no images.")


def _is_table(file: Path, reading: Reading) -> bool:
    """Whether a .txt file starts with a clear header, as one saved by a spreadsheet does."""
    if not file.is_file():  # A pipe can be read only once.
        return False
    first = next((line for line in scan_lines(file, reading) if line.text.strip()), Line(0, ""))
    if not any(is_clear(cells, reading) for cells in _splits(first.text)):
        return False
    logger.warning("Note: %s starts with a header, so it is read as a table.", file)
    return True


def holds_lines(file: Path, reading: Reading) -> bool:
    """Whether this is a .txt file with one text a line, and no header or fastText labels."""
    if format_suffix(file) != ".txt":
        return False
    return not (is_fasttext(file, reading) or _is_table(file, reading))


def lines_as_table(file: Path, reading: Reading) -> Iterator[DataTable]:
    """Each line that is not blank, as a row of one column. A first line that names a text column is none."""
    lines = (line for line in scan_lines(file, reading) if line.fault or line.text.strip())
    first, notices = list(islice(lines, HEADER_SEARCH_ROWS)), []
    if first and names.is_text(first[0].text.strip()):
        notices.append(f"{file}: the first line, {first.pop(0).text.strip()!r}, is taken as a header.")
    if first and all("\t" in line.text for line in first):
        notices.append(
            f"{file} has tabs in its lines, and each whole line is read as one text. If they are columns or "
            "pairs, save it as a .tsv file with a header."
        )
    rows = ((line.number, line.fault or {LINE: line.text.removesuffix("\n")}) for line in chain(first, lines))
    return chunked(file, rows, tuple(notices))


def _splits(line: str) -> Iterator[list[str]]:
    for separator in SEPARATORS:
        with suppress(csv.Error):
            yield next(csv.reader([line], delimiter=separator), [])


def _lines(path: Path | None, columns: Columns, reading: Reading) -> Iterator[InputRow]:
    folder = path.parent if path else Path()
    noted = False
    for line in scan_lines(path, reading):
        name = f"{path or 'standard input'} line {line.number}"
        if not noted and (noted := _may_be_header(line, columns, reading)):
            cure = "name its column with --text_columns" if path else "give it as a file"
            logger.warning(
                "Note: %s looks like a header, but each line is an input. For a table, %s.", name, cure
            )
        value = line.fault or _line_input(line.text.removesuffix("\n"), columns.kind, name, folder, reading)
        yield InputRow(value, None, name, line.number)


def _may_be_header(line: Line, columns: Columns, reading: Reading) -> bool:
    if line.number > HEADER_SEARCH_ROWS:
        return False
    inputs = set(map(fold, columns.inputs))
    return any(
        is_clear(cells, reading) or (line.number == 1 and not inputs.isdisjoint(map(fold, cells)))
        for cells in _splits(line.text)
    )


def _line_input(line: str, kind: InputKind, name: str, folder: Path, reading: Reading) -> Input | EexitError:
    if kind == "text":
        return line
    if kind == "image":
        file = folder / line.strip()
        if not is_image(file):
            return EexitError(f"{name} is not the path of an image, and the model takes images.")
        return EncodedImage(file, f"{file} ({name})", reading.limits.max_image_pixels)
    if line.count("\t") != 1:
        return EexitError(f"{name} is not a pair. Put one tab between the two texts, or give a table.")
    first, second = line.split("\t")
    return first, second


def _table_rows(
    tables: Iterable[DataTable], choice: ColumnChoice, stored: Columns, reading: Reading, keep: Sequence[str]
) -> Iterator[InputRow]:
    """The first table decides the input columns, so that no later row changes them."""
    columns: tuple[str, ...] = ()
    kept: list[str] = []
    said: set[str] = set()
    for table in tables:
        for notice in table.notices:
            if notice not in said:
                logger.warning("Note: %s", notice)
                said.add(notice)
        if not columns:
            columns = choice.inputs_of(table)[1]
            kept = [_kept_column(table, name) for name in keep]
            if not (choice.texts or choice.image):
                _check_substitutes(table, columns, stored)
        found = Columns(stored.kind, columns, stored.label, choice.group_of(table))
        for start in range(0, len(table), CHUNK_ROWS):
            positions = range(start, min(start + CHUNK_ROWS, len(table)))
            cells = [table.cells(column, positions) for column in kept]
            for at, row in enumerate(_rows_at(table, positions, found, reading)):
                yield replace(row, kept=tuple(_copied(each[at]) for each in cells)) if kept else row


def _kept_column(table: DataTable, name: str) -> str:
    if (column := names.find_column(table, name)) is None:
        raise EexitError(f"--keep: {table.name} has no column {name!r}, only {listed(table.kinds, 30)}.")
    return column


def _copied(cell: Any) -> Any:
    return cell.read_bytes() if isinstance(cell, StoredImage) else cell


def _check_substitutes(table: DataTable, columns: Sequence[str], stored: Columns) -> None:
    """Say which columns stand in for the run's own. Refuse one that cannot be meant."""
    if list(map(fold, columns)) == list(map(fold, stored.inputs)):
        return
    option = "--image_column" if stored.kind == "image" else "--text_columns"
    missing = f"{table.name} has no column {listed(stored.inputs)}"
    for column in columns:
        if is_sentence(column):
            raise EexitError(
                f"{missing}, and seems to have no header: its first row holds {listed(table.kinds)}. "
                f"Add a header row, or choose a column with {option}."
            )
        cells = [
            cell for cell in table.cells(column, range(min(len(table), CHUNK_ROWS))) if not is_missing(cell)
        ]
        if not names.is_usual(column) and cells and all(isinstance(c, str) and is_number(c) for c in cells):
            raise EexitError(
                f"{missing}, and {column!r} holds only numbers. Its columns are {listed(table.kinds, 30)}. "
                f"Set {option}."
            )
    logger.warning(
        "Note: %s, so %s is read in its place. Choose another with %s.", missing, listed(columns), option
    )


def _rows_at(table: DataTable, positions: range, columns: Columns, reading: Reading) -> Iterator[InputRow]:
    """Read the rows together, or one by one if any is bad."""
    inputs: Sequence[Input | EexitError]
    groups = None
    try:
        inputs = read_inputs_at(table, positions, columns.kind, columns.inputs, reading)
        groups = read_strings_at(table, positions, columns.group, "group") if columns.group else None
    except EexitError as error:
        if len(positions) > 1:
            for position in positions:
                yield from _rows_at(table, range(position, position + 1), columns, reading)
            return
        inputs = [EexitError(table.faults.get(positions[0], str(error)))]
    for index, position in enumerate(positions):
        group = groups[index].strip() if groups else None
        yield InputRow(inputs[index], group, table.place(position), table.numbers[position])


def estimated_rows(path: str | Path) -> int | None:
    """For a progress bar: a Parquet file's rows, or a text file's lines. None for other files."""
    file = Path(path).expanduser()
    if not file.is_file() or file.suffix.lower() not in (".parquet", ".csv", ".tsv", ".txt", ".jsonl"):
        return None
    with suppress(OSError, ValueError):  # The file's reader names these.
        if file.suffix.lower() == ".parquet":
            return pyarrow.parquet.read_metadata(file).num_rows
        with file.open("rb") as opened:
            return sum(block.count(b"\n") for block in iter(lambda: opened.read(2**20), b""))
    return None
