"""A language model's four roles. Whole documents are dealt, since tokens are not exchangeable."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eexit.data.cells import is_missing, read_inputs_at, read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.division import SamplingUnits, assign_splits, cluster_key, divide, own_splits, shuffled
from eexit.data.layout import find_splits, find_text_splits, is_text, text_files, walk
from eexit.data.readers.delimited import format_suffix, is_gzipped, scan_lines
from eexit.data.roles import held_out_split
from eexit.data.rows import ROLES, Columns
from eexit.data.screening import find_problems, settle
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import ColumnKind, DataTable, Reading, check_file_size, fold, from_lists, listed
from eexit.errors import EexitError
from eexit.inputs import Input, input_key

TEXT, CLUSTER = "text", "cluster"
"""The columns of a table of documents."""
UNREAD = ("image_column", "label_column", "group_column", "strange")


@dataclass(frozen=True)
class TextPiece:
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

    def _of_split(self, split: Split) -> list[DataTable]:
        return [self._of_tables(split.origin, split.tables)]

    def _read(self, files: list[Path]) -> list[DataTable]:
        has_header = format_suffix(files[0]) == ".txt" and bool(self.settings.texts)
        if files[0].is_dir() or (is_text(files[0]) and not has_header):
            return [self._of_text(files)]
        return [self._of_tables(str(files[0]), super()._read(files))]

    def _of_text(self, paths: list[Path]) -> DataTable:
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

    def _text_table(self, file: Path) -> DataTable:
        if is_gzipped(file):
            check_file_size(file, self.reading)
        texts, faults = list[str](), dict[int, str]()
        for line in scan_lines(file, self.reading):
            if line.fault:
                faults[len(texts)] = str(line.fault)
            texts.append(line.text)
        return DataTable(
            str(file), {TEXT: "text"}, range(1, len(texts) + 1), from_lists({TEXT: texts}), faults=faults
        )

    def _of_tables(self, origin: str, tables: list[DataTable]) -> DataTable:
        problems = [find_problems(table, [partial(self._cells, table)]) for table in tables]
        tables = settle(tables, problems, origin, self.settings.on_error == "skip")
        return self._documents(origin, chain.from_iterable(map(self._rows, tables)), _notices(tables))

    def _text_files(self, folder: Path) -> list[Path]:
        if not find_text_splits(folder):
            raise EexitError(f"{folder} holds images. A language model needs tables, or text files alone.")
        return text_files(list(walk(folder)))

    def _lines(self, table: DataTable, whole: bool) -> Iterator[TextPiece]:
        for number, line in enumerate(table.cells(TEXT, range(len(table)))):
            alone = not (whole or self.start)
            self.rows_are_documents |= alone
            yield TextPiece(line.removesuffix("\n") if alone else line, opens=alone or not number)

    def _cells(self, table: DataTable, positions: Sequence[int]) -> tuple[dict[int, Input], dict[int, str]]:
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

    def _rows(self, table: DataTable) -> Iterator[TextPiece]:
        texts, clusters = self._cells(table, range(len(table)))
        for position in range(len(table)):
            text = str(texts.get(position, ""))
            ending = "\n" if self.start and not text.endswith("\n") else ""
            yield TextPiece(text + ending, clusters.get(position), opens=not self.start)

    def _clusters(self, table: DataTable, positions: list[int]) -> list[str]:
        if not self.choice.cluster:
            return []
        return list(
            map(fold, read_strings_at(table, positions, self.choice.required_cluster(table), "cluster"))
        )

    def _documents(self, origin: str, pieces: Iterable[TextPiece], notices: tuple[str, ...]) -> DataTable:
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
        return DataTable(origin, kinds, range(1, len(distinct) + 1), from_lists(cells), notices=notices)

    def _joined(self, origin: str, pieces: Iterable[TextPiece]) -> Iterator[TextPiece]:
        """A document also ends where the cluster changes, so that it lies in one."""
        parts, cluster, matched = list[str](), None, False
        for piece in pieces:
            starts = bool(self.start and self.start.search(piece.text.rstrip("\r\n")))
            if piece.opens or starts or piece.cluster not in (None, cluster):
                yield TextPiece("".join(parts), cluster)
                parts = []
            parts.append(piece.text)
            cluster, matched = piece.cluster or cluster, matched or starts
        if self.start and not matched:
            raise EexitError(
                f"--data.document_start {self.start.pattern!r} is found in no row of {origin}. "
                "Change it, or set it to '' for the default rule."
            )
        yield TextPiece("".join(parts), cluster)


def _notices(tables: Sequence[DataTable]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(notice for table in tables for notice in table.notices))


NO_HASHES = torch.empty(0, dtype=torch.int64)
MOST_DOCUMENTS = {"design": 200, "calibration": 500, "test": 300}
"""Fewer than a classifier's rows, since each one's set is over a whole vocabulary."""
INDEPENDENT_ROWS = (
    "Each row or line is taken as one independent document. If several come from one text, join them with "
    "--data.document_start, or name --data.cluster_column."
)


@dataclass(frozen=True)
class Documents:
    """Distinct documents, in random order."""

    texts: Sequence[str]
    keys: Tensor
    """[documents] int64: `input_key` of each text."""
    clusters: Tensor
    """[documents] int64: a hash of each one's cluster. Without a cluster column, its key."""
    origin: str

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, rows: Sequence[int]) -> "Documents":
        kept = list(rows)
        return Documents([self.texts[row] for row in kept], self.keys[kept], self.clusters[kept], self.origin)


@dataclass(frozen=True)
class DocumentRoles:
    documents: dict[str, Documents]
    columns: Columns
    notices: tuple[str, ...]


class Pool:
    """A split's documents, less those whose text or cluster is among the hashes in `taken`."""

    def __init__(self, split: Split, seed: int, taken: Tensor) -> None:
        table = split.tables[0]
        self.origin, self.texts = split.origin, table.cells(TEXT, range(len(table)))
        self.keys = np.array([input_key(text) for text in self.texts], dtype=np.int64)
        known = set(taken.tolist())
        names = zip(table.cells(CLUSTER, range(len(table))), self.keys, strict=True)
        self.clusters = np.array(
            [key if name is None else cluster_key(name, known) for name, key in names], np.int64
        )
        self.free = ~np.isin(self.keys, taken.numpy()) & ~np.isin(self.clusters, taken.numpy())
        plain = plain_keys(self.texts).numpy()
        self.free &= ~np.isin(plain, taken.numpy())
        self.free &= np.isin(np.arange(len(plain)), np.unique(plain, return_index=True)[1])
        order = shuffled(split, seed)
        order = order[self.free[order]]
        first = order[np.unique(self.clusters[order], return_index=True)[1]]
        # A second shuffle, since large clusters come early in the order of first documents.
        self.units = SamplingUnits(np.random.RandomState(seed ^ 1).permutation(first), self.clusters)
        self.notices = list(table.notices)
        if left_out := int((~self.free).sum()):
            self.notices.append(
                f"{split.origin}: {left_out:,} documents are left out, since they repeat one, or another "
                "role has them or their cluster."
            )

    def take(self, rows: np.ndarray) -> Documents:
        rows = rows[self.free[rows]]
        keys, clusters = torch.from_numpy(self.keys[rows]), torch.from_numpy(self.clusters[rows])
        return Documents([self.texts[row] for row in rows], keys, clusters, self.origin)


def hashes_of(*roles: Documents) -> Tensor:
    """What a later role must not share with these: their texts and their clusters."""
    parts = (part for role in roles for part in (role.keys, plain_keys(role.texts), role.clusters))
    return torch.cat([NO_HASHES, *parts]).unique()


def plain_keys(texts: Sequence[str]) -> Tensor:
    """Hashes that are the same for texts that differ only in their spacing."""
    return torch.tensor([input_key(" ".join(text.split())) for text in texts], dtype=torch.int64)


def lines_of(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.splitlines())))


def fitted_hashes(*roles: Documents) -> Tensor:
    """Their clusters and their lines, by which their text is known however it is later divided."""
    lines = [input_key(line) for role in roles for text in role.texts for line in lines_of(text)]
    return torch.cat([torch.tensor(lines, dtype=torch.int64), *(role.clusters for role in roles)]).unique()


def mostly_seen(texts: Sequence[str], hashes: Tensor) -> Tensor:
    """The keys of the texts of which over half is lines with these hashes."""
    seen, keys = set(hashes.tolist()), []
    for text in texts if seen else ():
        lines = lines_of(text)
        if 2 * sum(len(line) for line in lines if input_key(line) in seen) > sum(map(len, lines)):
            keys.append(input_key(text))
    return torch.tensor(keys, dtype=torch.int64)


def open_documents(settings: DataSettings, columns: Columns | None = None) -> DocumentSources:
    if settings.repeats == "traffic":
        raise EexitError(
            "A language model's certificate is about new documents, and counts a repeated one once. Leave "
            "out --data.repeats traffic."
        )
    return DocumentSources(settings, columns)


def load_documents(settings: DataSettings) -> DocumentRoles:
    """Four roles that share no document and no cluster. They depend only on the settings and the data."""
    sources = open_documents(settings)
    splits, notices = assign_splits(sources, lambda split: True)
    drawn = dict[str, Documents]()
    for split in dict.fromkeys(splits[role] for role in ROLES):
        roles = [role for role in ROLES if splits[role] == split]
        pool = Pool(split, settings.seed, hashes_of(*drawn.values()))
        check_enough(pool, roles)
        dealt = divide(split, pool.units, roles, settings, roles[0] in own_splits(sources), MOST_DOCUMENTS)
        drawn |= {role: pool.take(rows) for role, rows in dealt.items()}
        notices += pool.notices
    if sources.rows_are_documents and not settings.cluster_column:
        notices.append(INDEPENDENT_ROWS)
    columns = Columns("text", (sources.text_column or TEXT,), "", cluster=settings.given("cluster_column"))
    return DocumentRoles({role: drawn[role] for role in ROLES}, columns, tuple(notices))


def check_enough(pool: Pool, roles: Sequence[str]) -> None:
    if (count := len(pool.units.rows)) < 2 * len(roles) - 1:
        raise EexitError(
            f"{pool.origin} has {count} distinct documents that no other role has, too few for "
            f"{', '.join(roles)}. Add documents, or divide long ones with --data.document_start."
        )


def load_held_out_documents(
    settings: DataSettings, columns: Columns, role: str, taken: Tensor = NO_HASHES
) -> tuple[Documents, list[str]]:
    """Documents on which to evaluate (`role="test"`) or recalibrate (`"calibration"`) a run, and notices."""
    sources = open_documents(settings, columns)
    split = held_out_split(sources, role, lambda split: True)
    texts = split.tables[0].cells(TEXT, range(len(split.tables[0])))
    pool = Pool(split, settings.seed, torch.cat([taken, mostly_seen(texts, taken)]))
    rows = pool.units.rows
    if not len(rows):
        raise EexitError(f"All the documents of {split.origin} already have another role. Give fresh ones.")
    size = settings.rows(role, len(rows)) or len(rows)
    if (
        role == "calibration"
        and settings.test
        and not settings.calibration_rows
        and sources.named("test") == split
    ):
        size = max(1, size - (settings.rows("test", size) or size // 2))
    if size > len(rows):
        raise EexitError(
            f"{split.origin} has {len(rows):,} fresh documents. Lower --data.{role}_rows {size}."
        )
    assumed = [INDEPENDENT_ROWS] if sources.rows_are_documents and not settings.cluster_column else []
    return pool.take(rows[:size]), pool.notices + assumed


def describe_documents(roles: DocumentRoles) -> str:
    """A table of each role's documents and origin, then the notices."""
    lines = [f"{'role':<11} {'documents':>10}  from"]
    for role, documents in roles.documents.items():
        lines.append(f"{role:<11} {len(documents):>10,}  {documents.origin}")
    return "\n".join([*lines, *(f"Note: {notice}" for notice in roles.notices)])
