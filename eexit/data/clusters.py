"""Rows that come in clusters, such as a patient's visits. The cluster is then the unit of every draw."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from eexit.data.cells import read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.drawn import shuffled
from eexit.data.sources import Split
from eexit.data.tables import fold
from eexit.inputs import input_key


@dataclass(frozen=True)
class Units:
    """A split's clusters in random order, each with one random row. Without clusters, each row is a unit."""

    rows: np.ndarray
    clusters: np.ndarray | None = None
    """[the split's rows]: a hash of each row's cluster."""
    left_out: int = 0

    def with_all_rows(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Every row of these rows' clusters, in random order."""
        if self.clusters is None:
            return rows
        return np.random.RandomState(seed).permutation(
            np.isin(self.clusters, self.clusters[rows]).nonzero()[0]
        )


def cluster_key(name: str, known: Collection[int] = ()) -> int:
    """A hash that is the same for 17 and 17.0. Runs of format 1 hashed 17.0 as it stood: see `known`."""
    plain = re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", fold(name))
    as_float = input_key(f"{plain}.0") if known else None
    return as_float if as_float is not None and as_float in known else input_key(plain)


def units_of(
    split: Split, choice: ColumnChoice, seed: int, taken: np.ndarray, known: Collection[int] = ()
) -> Units:
    """Clusters in `taken` belong to another role, and are left out. `known` are those that a run stores."""
    order = shuffled(split, seed)
    if choice.cluster_of(split.tables[0]) is None:
        return Units(order)
    clusters = np.array([cluster_key(name, known) for name in cluster_names(split, choice)], dtype=np.int64)
    names, first = np.unique(clusters[order], return_index=True)
    free = ~np.isin(names, taken)
    # A second shuffle, since large clusters come early in the order of first rows.
    rows = np.random.RandomState(seed ^ 1).permutation(order[first[free]])
    return Units(rows, clusters, int((~free).sum()))


def cluster_names(split: Split, choice: ColumnChoice) -> list[str]:
    return [
        name
        for table in split.tables
        for name in read_strings_at(table, range(len(table)), choice.required_cluster(table), "cluster")
    ]
