"""Splits whose rows are documents, from tables, text files and folders of text files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from eexit.data.cells import is_missing, read_inputs_at, read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.formats import read_tables
from eexit.data.layout import find_splits, find_text_splits, is_text, walk
from eexit.data.lines import read_lines
from eexit.data.rows import Columns
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import ColumnKind, Reading, Table, fold, from_lists, listed
from eexit.errors import EexitError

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
        return [self._documents(split.origin, chain.from_iterable(map(self._rows, split.tables)))]

    def _read(self, files: list[Path]) -> list[Table]:
        return [self._documents(str(files[0]), chain.from_iterable(map(self._pieces, files)))]

    def _pieces(self, path: Path) -> Iterator[Piece]:
        has_header = path.suffix.lower() == ".txt" and bool(self.settings.texts)
        if path.is_dir():
            for file in self._text_files(path):
                yield from self._lines(file, whole=True)
        elif is_text(path) and not has_header:
            yield from self._lines(path, whole=False)
        else:
            for table in read_tables(path, self.reading):
                yield from self._rows(table)

    def _text_files(self, folder: Path) -> list[Path]:
        if not find_text_splits(folder):
            raise EexitError(f"{folder} holds images. A language model needs tables, or text files alone.")
        return list(filter(is_text, walk(folder)))

    def _lines(self, file: Path, whole: bool) -> Iterator[Piece]:
        if self.settings.texts or self.choice.cluster:
            raise EexitError(f"{file} is plain text, and has no columns. Give a table.")
        for number, line in enumerate(read_lines(file, self.reading)):
            alone = not (whole or self.start)
            self.rows_are_documents |= alone
            yield Piece(line.removesuffix("\n") if alone else line, opens=alone or not number)

    def _rows(self, table: Table) -> Iterator[Piece]:
        kind, columns = self.choice.inputs_of(table)
        if kind != "text":
            raise EexitError(
                f"{table.name} has its input in {listed(columns)}, and a language model reads one column of "
                "text. Set --data.text_columns."
            )
        self.text_column = self.text_column or columns[0]
        self.rows_are_documents |= not self.start
        cells = table.cells(columns[0], range(len(table)))
        filled = [at for at, cell in enumerate(cells) if not is_missing(cell) or at in table.faults]
        texts = dict(zip(filled, read_inputs_at(table, filled, kind, columns, self.reading), strict=True))
        clusters = dict(zip(filled, self._clusters(table, filled), strict=False))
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

    def _documents(self, origin: str, pieces: Iterable[Piece]) -> Table:
        """Blank documents are left out, and a repeated one is kept once."""
        joined = [document for document in self._joined(origin, pieces) if document.text.strip()]
        distinct = list({document.text: document for document in joined}.values())
        repeats = len(joined) - len(distinct)
        notices = (f"{origin}: {repeats:,} repeated documents are left out.",) if repeats else ()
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
