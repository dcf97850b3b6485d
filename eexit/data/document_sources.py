"""Splits whose rows are documents, from tables, text files and folders of text files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from eexit.data.cells import is_missing, read_inputs_at, read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.layout import find_splits, find_text_splits, is_text, text_files, walk
from eexit.data.lines import format_suffix, is_gzipped, scan_lines
from eexit.data.rows import Columns
from eexit.data.screening import find_problems, settle
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import ColumnKind, Reading, Table, check_file_size, fold, from_lists, listed
from eexit.errors import EexitError
from eexit.inputs import Input

TEXT, CLUSTER = "text", "cluster"
"""The columns of a table of documents."""
UNREAD = ("image_column", "label_column", "group_column")


@dataclass(frozen=True)
class Piece:
    """A table's row, or a file's line."""

    text: str
    cluster: str | None = None
    opens: bool = False
    """Whether it starts a document whatever it holds."""


class DocumentSources(Sources):
    """Every split is one table of documents. `stored` is how a run read its own data."""

    def __init__(self, settings: DataSettings, stored: Columns | None = None) -> None:
        for option in UNREAD:
            if settings.given(option):
                raise EexitError(f"A language model reads one column of text, so leave out --data.{option}.")
        cluster = settings.given("cluster_column")
        self.choice = ColumnChoice(settings.texts, stored=stored, cluster=cluster)
        self.start = re.compile(settings.document_start) if settings.document_start else None
        self.text_column: str | None = None
        """That of the first table read."""
        self.rows_are_documents = False
        """Whether any row or line so far was taken as a document of its own."""
        super().__init__(settings, Reading(settings.encoding, settings.limits, self.choice.expected))

    def _hub(self, path: str) -> dict[str, Split]:
        splits = super()._hub(path)
        return {name: replace(split, read=partial(self._of_split, split)) for name, split in splits.items()}

    def _files(self, path: Path) -> dict[str, list[Path]]:
        return find_text_splits(path) or find_splits(path)

    def _of_split(self, split: Split) -> list[Table]:
        return [self._of_tables(split.origin, split.tables)]

    def _read(self, files: list[Path]) -> list[Table]:
        has_header = format_suffix(files[0]) == ".txt" and bool(self.settings.texts)
        if files[0].is_dir() or (is_text(files[0]) and not has_header):
            return [self._of_text(files)]
        return [self._of_tables(str(files[0]), super()._read(files))]

    def _of_text(self, paths: list[Path]) -> Table:
        """Plain text, whose rows are its lines."""
        origin = str(paths[0])
        whole = paths[0].is_dir()
        files = self._text_files(paths[0]) if whole else paths
        if self.settings.texts or self.choice.cluster:
            raise EexitError(f"{files[0]} is plain text, and has no columns. Give a table.")
        tables = list(map(self._text_table, files))
        tables = settle(
            tables, [dict(table.faults) for table in tables], origin, self.settings.on_error == "skip"
        )
        pieces = chain.from_iterable(self._lines(table, whole) for table in tables)
        return self._documents(origin, pieces, _notices(tables))

    def _text_table(self, file: Path) -> Table:
        if is_gzipped(file):
            check_file_size(file, self.reading)
        texts, faults = list[str](), dict[int, str]()
        for line in scan_lines(file, self.reading):
            if line.fault:
                faults[len(texts)] = str(line.fault)
            texts.append(line.text)
        return Table(
            str(file), {TEXT: "text"}, range(1, len(texts) + 1), from_lists({TEXT: texts}), faults=faults
        )

    def _of_tables(self, origin: str, tables: list[Table]) -> Table:
        problems = [find_problems(table, [partial(self._cells, table)]) for table in tables]
        tables = settle(tables, problems, origin, self.settings.on_error == "skip")
        return self._documents(origin, chain.from_iterable(map(self._rows, tables)), _notices(tables))

    def _text_files(self, folder: Path) -> list[Path]:
        if not find_text_splits(folder):
            raise EexitError(f"{folder} holds images. A language model needs tables, or text files alone.")
        return text_files(list(walk(folder)))

    def _lines(self, table: Table, whole: bool) -> Iterator[Piece]:
        for number, line in enumerate(table.cells(TEXT, range(len(table)))):
            alone = not (whole or self.start)
            self.rows_are_documents |= alone
            yield Piece(line.removesuffix("\n") if alone else line, opens=alone or not number)

    def _cells(self, table: Table, positions: Sequence[int]) -> tuple[dict[int, Input], dict[int, str]]:
        """The texts and the clusters of those rows that are not blank, by position."""
        kind, columns = self.choice.inputs_of(table)
        if kind != "text":
            raise EexitError(
                f"{table.name} has its input in {listed(columns)}, and a language model reads one column of "
                "text. Set --data.text_columns."
            )
        self.text_column = self.text_column or columns[0]
        self.rows_are_documents |= not self.start
        cells = zip(positions, table.cells(columns[0], positions), strict=True)
        filled = [position for position, cell in cells if not is_missing(cell)]
        texts = dict(zip(filled, read_inputs_at(table, filled, kind, columns, self.reading), strict=True))
        return texts, dict(zip(filled, self._clusters(table, filled), strict=False))

    def _rows(self, table: Table) -> Iterator[Piece]:
        texts, clusters = self._cells(table, range(len(table)))
        for position in range(len(table)):
            text = str(texts.get(position, ""))
            ending = "\n" if self.start and not text.endswith("\n") else ""
            yield Piece(text + ending, clusters.get(position), opens=not self.start)

    def _clusters(self, table: Table, positions: list[int]) -> list[str]:
        if not self.choice.cluster:
            return []
        return list(
            map(fold, read_strings_at(table, positions, self.choice.required_cluster(table), "cluster"))
        )

    def _documents(self, origin: str, pieces: Iterable[Piece], notices: tuple[str, ...]) -> Table:
        """Blank documents are left out, and a repeated one is kept once."""
        joined = [document for document in self._joined(origin, pieces) if document.text.strip()]
        distinct = list({document.text: document for document in joined}.values())
        repeats = len(joined) - len(distinct)
        notices += (f"{origin}: {repeats:,} repeated documents are left out.",) if repeats else ()
        kinds: dict[str, ColumnKind] = {TEXT: "text", CLUSTER: "text"}
        cells: dict[str, list[str | None]] = {
            TEXT: [each.text for each in distinct],
            CLUSTER: [each.cluster for each in distinct],
        }
        return Table(origin, kinds, range(1, len(distinct) + 1), from_lists(cells), notices=notices)

    def _joined(self, origin: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """A document also ends where the cluster changes, so that it lies in one."""
        parts, cluster, matched = list[str](), None, False
        for piece in pieces:
            starts = bool(self.start and self.start.search(piece.text.rstrip("\r\n")))
            if piece.opens or starts or piece.cluster not in (None, cluster):
                yield Piece("".join(parts), cluster)
                parts = []
            parts.append(piece.text)
            cluster, matched = piece.cluster or cluster, matched or starts
        if self.start and not matched:
            raise EexitError(
                f"--data.document_start {self.start.pattern!r} is found in no row of {origin}. "
                "Change it, or set it to '' for the default rule."
            )
        yield Piece("".join(parts), cluster)


def _notices(tables: Sequence[Table]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(notice for table in tables for notice in table.notices))
