"""From the settings to splits: the pools of rows that roles are drawn from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from eexit.data.formats import read_tables
from eexit.data.image_folders import read_image_folder
from eexit.data.layout import WHOLE, find_splits, matching_split, split_name
from eexit.data.lines import is_gzipped
from eexit.data.named import DIGITS, is_hub_name, read_digits, read_hub
from eexit.data.settings import DataSettings
from eexit.data.tables import Reading, Table, check_file_size, listed
from eexit.errors import EexitError


@dataclass(frozen=True)
class Split:
    """Rows that are read on first use. Splits with the same files are equal."""

    identity: tuple[str, ...]
    origin: str = field(compare=False)
    read: Callable[[], list[Table]] = field(compare=False)

    @cached_property
    def tables(self) -> list[Table]:
        if not (tables := [table for table in self.read() if len(table)]):
            raise EexitError(f"{self.origin} has no rows.")
        return tables

    @property
    def size(self) -> int:
        return sum(map(len, self.tables))

    def by_table(self, rows: np.ndarray) -> Iterator[tuple[Table, list[int]]]:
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

    def _read(self, files: list[Path]) -> list[Table]:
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


def _hub_splits(tables: dict[str, Table]) -> dict[str, Split]:
    """Each split under its usual name, unless several share that."""
    usual = [split_name(name) for name in tables]
    return {
        short if usual.count(short) == 1 else name.lower(): Split(
            (table.name,), table.name, partial(list, [table])
        )
        for short, (name, table) in zip(usual, tables.items(), strict=True)
    }
