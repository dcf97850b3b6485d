"""Inputs that repeat within or across roles, and the samples that make a certificate hold all the same.

If the repeats are real traffic, the rows as they were dealt are the right sample. If they are copies, the
right sample has one row of each input, and none whose input fitted the model. Nothing in the data tells
which, so by default a held-out role gets both samples, and the stricter result counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import BY_ROW, LEAKED, MAIN, SECOND
from eexit.data.rows import ROLES, LabelledRows
from eexit.errors import EexitError

FITTED, HELD_OUT = ROLES[:2], ROLES[2:]
FEW_LEAKS = 0.25
"""Of alpha. Up to this share of a sample may have fitted the model, and then counts as misses."""
MOST_RESERVED = 1 / 3
SAY_WHICH = "If you know what the repeats are, say so with --data.repeats traffic or --data.repeats copies."

ByRole = Mapping[str, LabelledRows]


@dataclass(frozen=True)
class Reserve:
    """A share of all possible inputs, picked by a hash, that the train and design roles go without."""

    share: float
    seed: int

    def holds(self, seen: Tensor) -> Tensor:
        return uniform(seen, self.seed, "reserve")[:, 0] < self.share


def seen_in(*roles: LabelledRows) -> Tensor:
    """The hashes of what the model sees of these rows; before there is a model, those of their inputs."""
    return torch.cat([rows.keys if rows.seen is None else rows.seen for rows in roles])


def one_of_each(keys: Tensor, seed: int) -> Tensor:
    """[rows] bool: one random row of each key. Wherever it lies, it does so whatever the number of copies."""
    order = np.random.RandomState(seed ^ 2).permutation(len(keys))
    chosen = torch.zeros(len(keys), dtype=torch.bool)
    chosen[order[np.unique(keys.numpy()[order], return_index=True)[1]]] = True
    return chosen


def representatives(rows: ByRole, role: str, seed: int) -> dict[str, Tensor]:
    """One row of each input among the roles that were dealt from the same rows as this one, by role."""
    dealt_alike = ROLES if rows[role].clusters is None else HELD_OUT  # Train has many rows of a cluster.
    pool = [name for name in dealt_alike if name in rows and rows[name].origin == rows[role].origin]
    chosen = one_of_each(seen_in(*(rows[name] for name in pool)), seed)
    return dict(zip(pool, chosen.split([len(rows[name]) for name in pool]), strict=True))


def count_overlap(seen: Mapping[str, Tensor]) -> dict[str, int]:
    """How many rows of each role have an input that an earlier role has, as in "calibration_in_train"."""
    pairs = combinations([role for role in ROLES if role in seen], 2)
    counts = {
        f"{later}_in_{earlier}": int(torch.isin(seen[later], seen[earlier]).sum()) for earlier, later in pairs
    }
    return {name: count for name, count in counts.items() if count}


def as_marks(**samples: Tensor) -> Tensor:
    bits = {"main": MAIN, "second": SECOND, "leaked": LEAKED}
    return torch.stack([rows * bits[name] for name, rows in samples.items()]).sum(0).to(torch.uint8)


def marks_for_leaks(chosen: Tensor, leaked: Tensor) -> Tensor | None:
    """All rows form the main sample, and the chosen ones the second. None if the two are the same."""
    if chosen.all() and not leaked.any():
        return None
    return as_marks(main=torch.ones_like(chosen), second=chosen, leaked=chosen & leaked)


def as_traffic(rows: LabelledRows) -> LabelledRows:
    return replace(rows, marks=torch.full((len(rows),), MAIN, dtype=torch.uint8))


def extended(rows: LabelledRows, more: Sequence[LabelledRows], mark: int) -> LabelledRows:
    """The role with further rows, which are in no sample but the one that `mark` names."""
    parts, marked = [rows, *more], rows if rows.marks is not None else as_traffic(rows)
    added = torch.full((sum(map(len, more)),), mark, dtype=torch.uint8)
    assert marked.marks is not None
    return replace(
        rows,
        inputs=[value for part in parts for value in part.inputs],
        labels=torch.cat([part.labels for part in parts]),
        keys=torch.cat([part.keys for part in parts]),
        groups=rows.groups and [group for part in parts for group in part.groups or ()],
        clusters=None
        if rows.clusters is None
        else torch.cat([p.clusters for p in parts if p.clusters is not None]),
        seen=None if rows.seen is None else seen_in(*parts),
        marks=torch.cat([marked.marks, added]),
    )


def with_all_rows(test: LabelledRows, by_row: LabelledRows | None) -> LabelledRows:
    """The test role, with the sample by which data in clusters is measured row by row."""
    return test if by_row is None else extended(test, [by_row], BY_ROW)


def separate(
    rows: ByRole, repeats: str, alpha: float, seed: int
) -> tuple[dict[str, LabelledRows], Reserve | None]:
    """The four roles of a new run, with the samples that this reading of the repeats needs.

    No label is read.
    """
    if repeats == "traffic":
        return dict(rows) | {role: as_traffic(rows[role]) for role in HELD_OUT}, None
    chosen = {role: representatives(rows, role, seed) for role in HELD_OUT}
    if "calibration" not in chosen["test"]:
        chosen["test"]["test"] &= ~torch.isin(seen_in(rows["test"]), seen_in(rows["calibration"]))
    if repeats == "copies":
        held_out = {role: rows[role].select(chosen[role][role]) for role in HELD_OUT}
        taken = seen_in(*held_out.values())
        fitted = {role: rows[role].select(~torch.isin(seen_in(rows[role]), taken)) for role in FITTED}
        return check_filled(fitted | held_out), None
    known = seen_in(*(rows[role] for role in FITTED))
    leaks_much = {
        role: not torch.isin(seen_in(rows[role])[chosen[role][role]], known).double().mean()
        <= FEW_LEAKS * alpha
        for role in HELD_OUT
    }
    reserve = (
        plan_reserve(rows, "train" in chosen["calibration"], seed) if leaks_much["calibration"] else None
    )
    found = {
        role: rows[role].select(~reserve.holds(seen_in(rows[role]))) if reserve else rows[role]
        for role in FITTED
    }
    known = seen_in(*found.values())
    for role in HELD_OUT:
        if reserve and leaks_much[role]:
            found[role] = with_reserved(rows, role, chosen[role], reserve)
        else:
            leaked = torch.isin(seen_in(rows[role]), known)
            if leaks_much[role] and "train" not in chosen[role]:  # A test file with train rows mixed in.
                marks = marks_for_fresh(chosen[role][role], leaked, role, repeats)
            else:
                marks = marks_for_leaks(chosen[role][role], leaked)
            found[role] = replace(rows[role], marks=marks)
    return check_filled(found), reserve


def plan_reserve(rows: ByRole, from_train: bool, seed: int) -> Reserve:
    """Size the reserve. If it comes from the train rows' source, two calibration roles' worth is enough."""
    distinct = len(seen_in(*(rows[role] for role in FITTED)).unique())
    return Reserve(min(MOST_RESERVED, 2 * len(rows["calibration"]) / distinct if from_train else 1), seed)


def with_reserved(rows: ByRole, role: str, chosen: Mapping[str, Tensor], reserve: Reserve) -> LabelledRows:
    """A held-out role whose second sample is one row of each reserved input that falls to it.

    Those that were dealt to train or design are shared between calibration and test by a second hash.
    """
    reserved = {name: chosen[name] & reserve.holds(seen_in(rows[name])) for name in chosen}
    moved = []
    for name in (name for name in FITTED if name in chosen):
        to_test = uniform(seen_in(rows[name]), reserve.seed, "reserve's role")[:, 0] < 0.5
        shared = all(each in chosen for each in HELD_OUT)
        moved.append(rows[name].select(reserved[name] & ((to_test == (role == "test")) | (not shared))))
    marks = as_marks(main=torch.ones_like(reserved[role]), second=reserved[role])
    return extended(replace(rows[role], marks=marks), moved, SECOND)


def check_filled(rows: dict[str, LabelledRows]) -> dict[str, LabelledRows]:
    for role, found in rows.items():
        if not len(found):
            raise EexitError(
                f"So many inputs of {found.origin} repeat that no {role} row is left once they are kept "
                f"apart. {SAY_WHICH}"
            )
    return rows


def marks_for_fresh(chosen: Tensor, leaked: Tensor, role: str, repeats: str) -> Tensor | None:
    """The samples of fresh rows for a model that is already fitted, where leaked rows can only be left out.

    `chosen` is one row of each input. A test role's main sample is never filtered but for known copies.
    """
    everything, new = torch.ones_like(chosen), chosen & ~leaked
    if repeats != "unknown":
        return as_marks(main=everything if repeats == "traffic" else new)
    if new.all():
        return None
    if role == "calibration" and leaked.any():
        return as_marks(main=new, second=everything)
    return as_marks(main=everything, second=new if new.any() else chosen, leaked=chosen & ~new.any())
