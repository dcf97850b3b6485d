"""From the settings to splits, the pools that roles are drawn from: files, the hub or a built-in set."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eexit.data.layout import WHOLE, find_splits, matching_split, split_name
from eexit.data.readers import READERS, read_tables
from eexit.data.readers.arrow import in_memory
from eexit.data.readers.delimited import is_gzipped
from eexit.data.readers.image_folders import read_image_folder
from eexit.data.settings import DataSettings
from eexit.data.tables import ColumnKind, DataTable, Reading, check_file_size, from_lists, listed
from eexit.errors import EexitError

DIGITS = "sklearn:digits"


def read_digits() -> DataTable:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [_png(np.rint(image * 255 / 16).astype(np.uint8)) for image in digits.images]
    kinds: dict[str, ColumnKind] = {"image": "image", "label": "other"}
    cells = from_lists({"image": images, "label": digits.target.tolist()})
    names = tuple(map(str, digits.target_names))
    return DataTable(DIGITS, kinds, range(1, len(images) + 1), cells, {"label": names})


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def is_hub_name(path: str) -> bool:
    """Whether this reads as `owner/name` or `name`, and not as a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        return False
    file_suffix = Path(path).suffix.lower() in (*READERS, ".xls", ".gz", ".zip")
    return not file_suffix and not Path(path.partition("/")[0]).exists()


def read_hub(path: str, name: str | None, revision: str | None = None) -> dict[str, DataTable]:
    import datasets

    try:
        splits = datasets.load_dataset(path, name, **({"revision": revision} if revision else {}))
    except Exception as error:  # The hub's client, the network and each format raise their own kinds.
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise EexitError(
            f"{path!r} is no file or folder here, and did not load from the hub: {cause}. Check --data.path, "
            "--data.name (the configuration) and the network, or point --data.path at a local copy."
        ) from error
    return {str(split): _hub_table(f"{path} split '{split}'", rows) for split, rows in splits.items()}


def _hub_table(name: str, rows: Any) -> DataTable:
    """A `Dataset` as a table. It pickles as the paths of its files, so its images are read through it."""
    rows = rows.with_format("arrow")
    return in_memory(name, rows[:], rows.features.to_dict(), partial(_hub_cell, rows))


def _hub_cell(rows: Any, column: str, position: int) -> Any:
    return rows[position][column][0]


@dataclass(frozen=True)
class Split:
    """Rows that are read on first use. Splits with the same files are equal."""

    identity: tuple[str, ...]
    origin: str = field(compare=False)
    read: Callable[[], list[DataTable]] = field(compare=False)

    @cached_property
    def tables(self) -> list[DataTable]:
        if not (tables := [table for table in self.read() if len(table)]):
            raise EexitError(f"{self.origin} has no rows.")
        return tables

    @property
    def size(self) -> int:
        return sum(map(len, self.tables))

    def by_table(self, rows: np.ndarray) -> Iterator[tuple[DataTable, list[int]]]:
        """The tables that hold these ascending rows, each with the positions in it."""
        start = 0
        for table in self.tables:
            low, high = rows.searchsorted([start, start + len(table)])
            if high > low:
                yield table, (rows[low:high] - start).tolist()
            start += len(table)


class Sources:
    """The splits of `path`, and the files that are named for single roles."""

    def __init__(self, settings: DataSettings, reading: Reading) -> None:
        self.settings, self.reading = settings, reading
        self._opened: dict[Split, Split] = {}

    @cached_property
    def splits(self) -> dict[str, Split]:
        path = self.settings.given("path")
        if not path:
            return {}
        if path == DIGITS:
            return {WHOLE: Split((DIGITS,), DIGITS, lambda: [read_digits()])}
        if (local := Path(path).expanduser()).exists():
            return self._local(local)
        if not is_hub_name(path):
            raise EexitError(
                f"--data.path {path} does not exist. Give a file, a folder, a hub name or {DIGITS}."
            )
        return self._hub(path)

    def named(self, role: str) -> Split | None:
        """The split, file or folder that the user gave for the role."""
        if not (value := self.settings.given(role)):
            return None
        if name := matching_split(value, list(self.splits)):
            return self.splits[name]
        if not (path := Path(value).expanduser()).exists():
            names = listed(name for name in self.splits if name)
            there = f"The splits are {names}." if names else "The data has no splits."
            raise EexitError(f"--data.{role} {value} is neither a split nor a file or folder. {there}")
        splits = self._local(path)
        if len(splits) > 1 and role not in splits:
            raise EexitError(
                f"--data.{role} {value} holds the splits {listed(splits)}. Name the file of one."
            )
        return splits.get(role) or next(iter(splits.values()))

    def _hub(self, path: str) -> dict[str, Split]:
        return _hub_splits(read_hub(path, self.settings.given("name"), self.settings.given("revision")))

    def _files(self, path: Path) -> dict[str, list[Path]]:
        return find_splits(path)

    def _read(self, files: list[Path]) -> list[DataTable]:
        if len(files) == 1 and files[0].is_dir():
            return [read_image_folder(files[0])]
        for file in filter(is_gzipped, files):
            check_file_size(file, self.reading)
        return [table for file in files for table in read_tables(file, self.reading)]

    def _local(self, path: Path) -> dict[str, Split]:
        splits = {}
        for name, files in self._files(path).items():
            identity = tuple(str(file.resolve()) for file in files)
            origin = str(files[0]) if len(files) == 1 else f"{path} split {name!r}" if name else str(path)
            split = Split(identity, origin, partial(self._read, files))
            splits[name] = self._opened.setdefault(split, split)
        return splits


def _hub_splits(tables: dict[str, DataTable]) -> dict[str, Split]:
    """Each split under its usual name, unless several share that."""
    usual = [split_name(name) for name in tables]
    return {
        short if usual.count(short) == 1 else name.lower(): Split(
            (table.name,), table.name, partial(list, [table])
        )
        for short, (name, table) in zip(usual, tables.items(), strict=True)
    }
