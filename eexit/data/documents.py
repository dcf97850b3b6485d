"""The four roles of a language model's run. Whole documents are dealt, since tokens are not exchangeable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eexit.data.clusters import Units, cluster_key
from eexit.data.division import assign_splits, divide, own_splits
from eexit.data.document_sources import CLUSTER, TEXT, DocumentSources
from eexit.data.drawn import shuffled
from eexit.data.roles import held_out_split
from eexit.data.rows import ROLES, Columns
from eexit.data.settings import DataSettings
from eexit.data.sources import Split
from eexit.errors import EexitError
from eexit.inputs import input_key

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
        self.units = Units(np.random.RandomState(seed ^ 1).permutation(first), self.clusters)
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
    assumed = [INDEPENDENT_ROWS] * (sources.rows_are_documents and not settings.cluster_column)
    return pool.take(rows[:size]), pool.notices + assumed


def describe_documents(roles: DocumentRoles) -> str:
    """A table of each role's documents and origin, then the notices."""
    lines = [f"{'role':<11} {'documents':>10}  from"]
    for role, documents in roles.documents.items():
        lines.append(f"{role:<11} {len(documents):>10,}  {documents.origin}")
    return "\n".join([*lines, *(f"Note: {notice}" for notice in roles.notices)])
