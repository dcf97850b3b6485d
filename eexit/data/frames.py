"""Data that is in memory: a pandas DataFrame, or a Dataset or DatasetDict of the datasets library.

A job copies it to Parquet files in the cache, named by their contents. So it is read as any file is, and
later jobs on the same run can read it again.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from eexit.data.rows import Columns
from eexit.data.tables import CHUNK_ROWS, fold, kind_of_text, listed
from eexit.errors import EexitError
from eexit.files import moved_by_content
from eexit.inputs import as_png, is_pixels


def is_frame(value: Any) -> bool:
    """Whether this is a DataFrame or a Dataset. Neither library is imported to find out."""
    return hasattr(value, "to_parquet") and (hasattr(value, "iloc") or hasattr(value, "features"))


def is_in_memory(value: Any) -> bool:
    return is_frame(value) or (
        isinstance(value, Mapping) and bool(value) and all(map(is_frame, value.values()))
    )


def as_frame(inputs: Iterable[Any]) -> Any:
    """A DataFrame of texts, of pairs of texts or of images."""
    import pandas

    rows = list(inputs)
    if not rows:
        raise EexitError("The list of inputs is empty.")
    if all(isinstance(row, tuple | list) and len(row) == 2 for row in rows):
        return pandas.DataFrame(rows, columns=["text", "text_pair"])
    if all(isinstance(row, Mapping) for row in rows):
        return pandas.DataFrame(rows)
    if odd := [number for number, row in enumerate(rows) if isinstance(row, tuple | list | Mapping)]:
        raise EexitError(
            f"Input {odd[0]} is a {type(rows[odd[0]]).__name__}. Give all texts, all pairs or all images."
        )
    is_text = any(isinstance(row, str) and kind_of_text(row) != "image" for row in rows)
    return pandas.DataFrame({"text" if is_text else "image": pandas.Series(rows, dtype=object)})


def stored_copy(data: Any, cache: Path) -> Path:
    """The file that holds a frame, or the folder that holds a file for each split."""
    import pyarrow.parquet

    splits = {type(data).__name__: data} if is_frame(data) else dict(data)
    (cache / "data").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache / "data", prefix=".") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, frame in splits.items():
            if not re.fullmatch(r"\w[\w.]*", str(name)):
                raise EexitError(f"The split {name!r} needs a name of letters and digits, such as train.")
            pyarrow.parquet.write_table(as_arrow(frame), draft / f"{name}.parquet", row_group_size=CHUNK_ROWS)
        folder = moved_by_content(draft, cache / "data")
    return folder / f"{type(data).__name__}.parquet" if is_frame(data) else folder


def as_arrow(frame: Any) -> Any:
    """The frame as an Arrow table. A Dataset keeps the names of its classes."""
    import pyarrow

    if hasattr(frame, "features"):
        return dataset_as_arrow(frame)
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise EexitError(f"The DataFrame has two columns of one name. Its columns are {listed(names)}.")
    columns = []
    for name, given in frame.items():
        column = with_whole_numbers(given)
        cells = [None if gap else stored_cell(cell) for cell, gap in zip(column, column.isna(), strict=True)]
        try:
            try:
                columns.append(pyarrow.array(cells))
            except (pyarrow.ArrowException, OverflowError):  # Cells of mixed types, as a CSV file has them.
                columns.append(pyarrow.array([None if cell is None else str(cell) for cell in cells]))
        except UnicodeEncodeError as error:
            raise EexitError(
                f"The DataFrame's column {name!r} holds text that is not valid Unicode: "
                f"{error.object[:80]!a}. Mend or drop that row."
            ) from None
    return pyarrow.table(columns, names=names)


def with_whole_numbers(column: Any) -> Any:
    """Undo pandas' making floats of a column of whole numbers that has a gap."""
    return column.convert_dtypes() if getattr(column, "dtype", None) == "float64" else column


def dataset_as_arrow(dataset: Any) -> Any:
    import pyarrow

    if not hasattr(dataset, "__len__"):
        raise EexitError("A streaming data set has no end to divide. Take some rows of it as a Dataset.")
    table, schema = dataset.with_format("arrow")[:], dataset.features.arrow_schema
    for index, name in enumerate(table.column_names):
        column = table[name]
        first = column.drop_null()[:1].to_pylist()
        if list(map(stored_cell, first)) != first:  # Images' paths, from the current folder.
            cells = pyarrow.array(map(stored_cell, column.to_pylist()), column.type)
            table = table.set_column(index, name, cells)
    return table.replace_schema_metadata(schema.metadata)


def stored_cell(cell: Any) -> Any:
    """A cell that means the same in the cache: an image as the hub stores it, and its path made absolute."""
    if isinstance(cell, Image.Image) or is_pixels(cell):
        image = cell if isinstance(cell, Image.Image) else Image.fromarray(cell)
        return {"bytes": as_png(image), "path": None}
    if isinstance(cell, dict):
        by_path = cell.get("path") and not cell.get("bytes")
        return cell | {"path": stored_cell(cell["path"])} if by_path else cell or None
    if isinstance(cell, os.PathLike) or (isinstance(cell, str) and kind_of_text(cell) == "image"):
        with suppress(OSError, ValueError):
            if Path(cell).is_file():
                return str(Path(cell).absolute())
        return str(cell)
    return cell


def inputs_of_frame(frame: Any, columns: Columns) -> tuple[Iterable[Any], Iterable[Any] | None]:
    """Every row's input and group, from the columns that a run was fitted on."""
    names = {fold(str(name)): name for name in (frame.columns if hasattr(frame, "iloc") else frame.features)}
    if missing := [name for name in columns.inputs if fold(name) not in names]:
        raise EexitError(
            f"The {type(frame).__name__} has no column {missing[0]!r}, only "
            f"{listed(map(str, names.values()))}. Rename the column, or pass it alone."
        )
    parts = [frame[names[fold(name)]] for name in columns.inputs]
    groups = frame[names[fold(columns.group)]] if columns.group and fold(columns.group) in names else None
    return parts[0] if len(parts) == 1 else zip(*parts, strict=True), with_whole_numbers(groups)
