"""Dealing rows to roles: which split each draws from, and how many rows or clusters.

No rule reads a label.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from eexit.data.cells import read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.rows import ROLES
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import fold, listed
from eexit.errors import EexitError
from eexit.inputs import input_key


@dataclass(frozen=True)
class SamplingUnits:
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


def shuffled(split: Split, seed: int) -> np.ndarray:
    """The split's rows in random order. NumPy keeps `RandomState`'s stream the same in every release."""
    return np.random.RandomState(seed).permutation(split.size)


def units_of(
    split: Split, choice: ColumnChoice, seed: int, taken: np.ndarray, known: Collection[int] = ()
) -> SamplingUnits:
    """Clusters in `taken` belong to another role, and are left out. `known` are those that a run stores."""
    order = shuffled(split, seed)
    if choice.cluster_of(split.tables[0]) is None:
        return SamplingUnits(order)
    clusters = np.array([cluster_key(name, known) for name in cluster_names(split, choice)], dtype=np.int64)
    names, first = np.unique(clusters[order], return_index=True)
    free = ~np.isin(names, taken)
    # A second shuffle, since large clusters come early in the order of first rows.
    rows = np.random.RandomState(seed ^ 1).permutation(order[first[free]])
    return SamplingUnits(rows, clusters, int((~free).sum()))


def cluster_names(split: Split, choice: ColumnChoice) -> list[str]:
    return [
        name
        for table in split.tables
        for name in read_strings_at(table, range(len(table)), choice.required_cluster(table), "cluster")
    ]


SHARES = {"train": 50, "design": 14, "calibration": 18, "test": 18}
"""How the roles that share a split divide it."""
MOST_ROWS = {"design": 1_000, "calibration": 3_000, "test": 20_000}
MOST_UNLABELLED = {"train": 20_000, "design": 2_000, "calibration": 10_000, "test": 5_000}
"""Unlabelled rows are plentiful, and each costs a pass of the model."""
POOL_ROWS = 400
DESIGN_ROWS = 100
HELD_OUT_SPLITS = ("test", "validation")


def train_split(sources: Sources) -> Split:
    if split := sources.named("train") or sources.splits.get("train"):
        return split
    if len(sources.splits) == 1:
        return next(iter(sources.splits.values()))
    if not sources.splits:
        raise EexitError("No data was given. Set --data.path, or --data.train.")
    raise EexitError(
        f"{sources.settings.path} has no train split, only {listed(sources.splits)}. "
        "Choose one with --data.train."
    )


def own_splits(sources: Sources) -> dict[str, Split]:
    """Splits meant for a role: named by the user, or else called `design` or `calibration`."""
    own = {role: sources.named(role) for role in ROLES}
    for role in ("design", "calibration"):
        own[role] = own[role] or sources.splits.get(role)
    return {role: split for role, split in own.items() if split} | {"train": train_split(sources)}


def assign_splits(sources: Sources, labelled: Callable[[Split], bool]) -> tuple[dict[str, Split], list[str]]:
    """Each role's split, and notices of the splits that are left out."""
    chosen = own_splits(sources)
    train = chosen["train"]
    official = {name: sources.splits[name] for name in HELD_OUT_SPLITS if name in sources.splits}
    wanted = official.values() if len(chosen) < len(ROLES) else ()
    unlabelled = [split for split in wanted if split not in chosen.values() and not labelled(split)]
    usable = [split for split in wanted if split != train and split not in unlabelled]
    least = _least_pool(
        sources.settings, [role for role in ("calibration", "test") if role not in chosen], train
    )
    pools = sorted(
        (split for split in usable if split.size >= least), key=lambda split: split in chosen.values()
    )
    chosen = dict.fromkeys(("calibration", "test"), pools[0] if pools else train) | chosen
    if "design" not in chosen:
        spare = [
            split for split in usable if split == official.get("validation") and split not in chosen.values()
        ]
        enough = sources.settings.rows("design", train.size) or min(DESIGN_ROWS, train.size // 20)
        chosen["design"] = spare[0] if spare and spare[0].size >= enough else train
    _check_apart(chosen)
    reasons = dict.fromkeys(unlabelled, "it is unlabelled")
    if not pools:
        reasons |= dict.fromkeys(
            usable, f"it has fewer than the {least:,} rows that calibration and test need"
        )
    return chosen, _notices(sources, chosen, reasons)


def _least_pool(settings: DataSettings, roles: Sequence[str], train: Split) -> int:
    """The rows that a held-out split needs to supply these roles."""
    each = max(20, min(POOL_ROWS, train.size // 5) // 2)
    if "calibration" not in roles:
        each = 1
    return sum(settings.rows(role, each * len(roles)) or each for role in roles)


def _check_apart(chosen: Mapping[str, Split]) -> None:
    for one, other in combinations(dict.fromkeys(chosen.values()), 2):
        files = [{Path(file) for file in split.identity} for split in (one, other)]
        parents = [{parent for file in own for parent in file.parents} for own in files]
        if files[0] & (files[1] | parents[1]) or files[1] & parents[0]:
            raise EexitError(
                f"{one.origin} and {other.origin} overlap, so two roles would share rows. "
                "Give the roles separate files, or name the same one for both to have it divided."
            )


def _notices(sources: Sources, chosen: Mapping[str, Split], reasons: Mapping[Split, str]) -> list[str]:
    notices = []
    for split in sources.splits.values():
        if split not in chosen.values():
            notices.append(f"{split.origin} is not used: {reasons.get(split, 'no role draws from it')}.")
        elif split in reasons and split not in (chosen["calibration"], chosen["test"]):
            notices.append(f"{split.origin} serves only design: {reasons[split]}.")
    if chosen["calibration"] != chosen["test"]:
        notices.append(
            f"Calibration comes from {chosen['calibration'].origin} and test from {chosen['test'].origin}. "
            "The guarantee covers rows like the calibration rows, so the test rows may fare differently. "
            "Name one source for both roles to have it divided at random."
        )
    return notices


def divide(
    split: Split,
    units: SamplingUnits,
    roles: Sequence[str],
    settings: DataSettings,
    own: bool,
    most: Mapping[str, int] = MOST_ROWS,
) -> dict[str, np.ndarray]:
    """Disjoint rows for the roles that share a split. Test is dealt first and train last."""
    sizes = _sizes(len(units.rows), roles, settings, most, whole=own and len(roles) == 1)
    if min(sizes.values()) < 1 or sum(sizes.values()) > len(units.rows):
        asked = [
            f"--data.{role}_rows {rows}" for role in roles if (rows := getattr(settings, f"{role}_rows"))
        ]
        fix = f"Lower {' or '.join(asked)}" if asked else "Add rows"
        unit = "rows" if units.clusters is None else "clusters of its own"
        raise EexitError(
            f"{split.origin} has {len(units.rows):,} {unit}, too few for {', '.join(roles)}. {fix}."
        )
    dealt = [role for role in reversed(ROLES) if role in roles]
    parts = np.split(units.rows, np.cumsum([sizes[role] for role in dealt]))
    return {
        role: units.with_all_rows(rows, settings.seed) if role == "train" else rows
        for role, rows in zip(dealt, parts, strict=False)
    }


def divide_fresh(
    split: Split, units: SamplingUnits, roles: Sequence[str], settings: DataSettings
) -> dict[str, np.ndarray]:
    """Rows for a finished run's calibration or test role: all of them, or for both roles half each."""
    available = len(units.rows)
    asked = {role: settings.rows(role, available) for role in roles}
    for role, size in asked.items():
        if size and size > available:
            raise EexitError(f"{split.origin} has {available:,} rows. Lower --data.{role}_rows {size}.")
    if len(roles) == 1:
        n_calibration = n_test = asked[roles[0]] or available
    else:
        n_calibration = asked["calibration"] or available - (asked["test"] or available // 2)
        n_test = min(asked["test"] or available, available - n_calibration)
    if min(n_calibration, n_test) < 1:
        raise EexitError(
            f"{split.origin} has {available:,} rows, too few for calibration and test. Add rows, or lower "
            "--data.calibration_rows or --data.test_rows."
        )
    # From opposite ends, so that samples that two commands draw from one file overlap as little as they can.
    dealt = {"calibration": units.rows[-n_calibration:], "test": units.rows[:n_test]}
    return {role: dealt[role] for role in roles}


def _sizes(
    rows: int, roles: Sequence[str], settings: DataSettings, most: Mapping[str, int], whole: bool
) -> dict[str, int]:
    sizes = {role: size for role in roles if (size := settings.rows(role, rows))}
    unsized = [role for role in roles if role not in sizes]
    free = rows - sum(sizes.values())
    for role in unsized:
        of_all = rows * SHARES[role] // sum(SHARES[other] for other in roles)
        of_free = free * SHARES[role] // sum(SHARES[other] for other in unsized)
        sizes[role] = min(of_all if "train" in roles else of_free, of_free, most.get(role, rows))
    if (last := "train" if "train" in roles else roles[-1]) in unsized:
        rest = sizes[last] + rows - sum(sizes.values())
        sizes[last] = rest if whole else min(rest, most.get(last, rows))
    return sizes
