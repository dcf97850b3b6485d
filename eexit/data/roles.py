"""The four roles of a new run, and held-out rows for a finished one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from eexit.conformal.scores import UNSEEN
from eexit.data.clusters import Units, units_of
from eexit.data.columns import ColumnChoice
from eexit.data.division import HELD_OUT, assign_splits, divide, divide_fresh, own_splits, train_split
from eexit.data.drawn import Drawn, check_labelled, draw, is_labelled
from eexit.data.labels import build_label_list
from eexit.data.names import is_index
from eexit.data.near_copies import cluster_like
from eexit.data.rows import ROLES, Columns, LabelledRows, Roles
from eexit.data.screening import LabelledSources
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import Table, listed
from eexit.errors import EexitError

BY_ROW, MOST_BY_ROW = "test by row", 3_000
NO_CLUSTERS = np.empty(0, dtype=np.int64)


def load_roles(settings: DataSettings) -> Roles:
    """Four disjoint roles. They depend only on the settings and the data, and on no row's label."""
    choice, sources = _open(settings)
    first = train_split(sources).tables[0]
    columns = choice.labelled(first)
    choice = replace(choice, stored=columns)
    splits, notices = assign_splits(sources, partial(is_labelled, choice=choice))
    drawn = _draw_roles(sources, splits, choice)
    if schema := first.class_names.get(columns.label, ()):
        drawn = {role: rows.with_ids_named(schema) for role, rows in drawn.items()}
    names = build_label_list(drawn["train"].labels + drawn["design"].labels, schema)
    _check_label_count(names, columns, drawn["train"].origin, settings)
    rows = {}
    for role in ROLES:
        rows[role], more = drawn[role].finish(names, role)
        notices += more
    notices += [*_unread(first, columns, settings), *_scarce(rows["train"], names)]
    by_row = drawn[BY_ROW].finish(names, "test")[0] if BY_ROW in drawn else None
    return Roles(rows, names, columns, tuple(dict.fromkeys(notices)), by_row)


def load_held_out(
    settings: DataSettings, label_names: Sequence[str], columns: Columns, role: str
) -> tuple[LabelledRows, tuple[str, ...]]:
    """Rows on which to evaluate (`role="test"`) or recalibrate (`"calibration"`) a run, and notices."""
    roles = load_fresh(settings, label_names, columns, [role])
    return roles.rows[role], roles.notices


def load_fresh(
    settings: DataSettings,
    label_names: Sequence[str],
    columns: Columns,
    roles: Sequence[str],
    known_clusters: Collection[int] = (),
) -> Roles:
    """Held-out roles for a finished run. If they have one source, it is divided by position."""
    choice, sources = _open(settings, columns, label_names)
    splits = {role: held_out_split(sources, role, partial(is_labelled, choice=choice)) for role in roles}
    drawn = dict[str, Drawn]()
    for split in dict.fromkeys(splits.values()):
        check_labelled(split, choice)
        units = units_of(split, choice, settings.seed, NO_CLUSTERS, known_clusters)
        sharing = [role for role in roles if splits[role] == split]
        drawn |= _draw_each(split, units, divide_fresh(split, units, sharing, settings), choice, sources)
    rows, notices = {}, []
    for role, found in drawn.items():
        named = found.with_ids_named(label_names) if columns.label_ids else found
        rows[role], more = named.finish(label_names, role)
        notices += more if role in roles else []
        if (rows[role].labels == UNSEEN).all():
            raise EexitError(
                f"No label in {found.origin} is one of the run's. It has "
                f"{listed(sorted(set(named.labels)))}, and the run has {listed(label_names)}. Use the run's "
                "names, or set --data.label_column."
            )
    by_row = rows.pop(BY_ROW, None)
    return Roles(rows, tuple(label_names), columns, tuple(dict.fromkeys(notices)), by_row)


def describe_roles(roles: Roles) -> str:
    """A table of each role's rows, classes and origin, then the notices."""
    columns = roles.columns
    lines = [
        f"Input: {listed(columns.inputs)}. Label: {columns.label!r}, {len(roles.label_names):,} classes: "
        f"{listed(roles.label_names, 5)}.",
        f"{'role':<11} {'rows':>10} {'classes':>8}  from",
    ]
    for role, rows in roles.rows.items():
        classes = len(rows.labels[rows.labels != UNSEEN].unique())
        lines.append(f"{role:<11} {len(rows):>10,} {classes:>8,}  {rows.origin}")
    return "\n".join([*lines, *(f"Note: {notice}" for notice in roles.notices)])


def _open(
    settings: DataSettings, stored: Columns | None = None, labels: Sequence[str] = ()
) -> tuple[ColumnChoice, Sources]:
    if settings.document_start is not None:
        raise EexitError("--data.document_start is for language models. See --task language_model.")
    image, label, group = map(settings.given, ("image_column", "label_column", "group_column"))
    choice = ColumnChoice(
        settings.texts, image, label, group, stored, cluster=settings.given("cluster_column")
    )
    return choice, LabelledSources(settings, choice, labels)


def _draw_roles(sources: Sources, splits: Mapping[str, Split], choice: ColumnChoice) -> dict[str, Drawn]:
    own, drawn = own_splits(sources), dict[str, Drawn]()
    for split in dict.fromkeys(splits[role] for role in ROLES):
        check_labelled(split, choice)
        roles = [role for role in ROLES if splits[role] == split]
        taken = np.concatenate(
            [NO_CLUSTERS, *(rows.clusters for rows in drawn.values() if rows.clusters is not None)]
        )
        units = units_of(split, choice, sources.settings.seed, taken)
        dealt = divide(split, units, roles, sources.settings, own=roles[0] in own)
        drawn |= _draw_each(split, units, dealt, choice, sources)
    return drawn


def _draw_each(
    split: Split, units: Units, dealt: dict[str, np.ndarray], choice: ColumnChoice, sources: Sources
) -> dict[str, Drawn]:
    """The rows that each role was dealt and, with clusters, a sample of all the test clusters' rows."""
    if "test" in dealt:
        every_row = units.with_all_rows(dealt["test"], sources.settings.seed)
        if len(every_row) > len(dealt["test"]):
            dealt = dealt | {BY_ROW: every_row[:MOST_BY_ROW]}
    return {role: _draw(split, units, rows, choice, sources) for role, rows in dealt.items()}


def _draw(split: Split, units: Units, rows: np.ndarray, choice: ColumnChoice, sources: Sources) -> Drawn:
    drawn = draw(split, rows, choice, sources.reading)
    if units.clusters is None:
        return drawn
    notices = [*drawn.notices, "Design, calibration and test use one random row of each of their clusters."]
    if units.left_out:
        notices.append(
            f"{split.origin}: {units.left_out:,} clusters are left out, since another role has them."
        )
    return replace(drawn, clusters=units.clusters[rows], notices=tuple(notices))


def held_out_split(sources: Sources, role: str, labelled: Callable[[Split], bool]) -> Split:
    if split := sources.named(role):
        return split
    if not sources.splits:
        raise EexitError(f"No data was given. Set --data.path, or --data.{role}.")
    if len(sources.splits) == 1:
        return next(iter(sources.splits.values()))
    for name in (role, *HELD_OUT):
        if name in sources.splits and labelled(sources.splits[name]):
            return sources.splits[name]
    raise EexitError(
        f"{sources.settings.path} has no labelled held-out split. Its splits are {listed(sources.splits)}. "
        f"Choose one with --data.{role}, or set --data.label_column."
    )


def _check_label_count(names: Sequence[str], columns: Columns, origin: str, settings: DataSettings) -> None:
    found = f"The train and design rows of {origin} have"
    if len(names) < 2:
        raise EexitError(
            f"{found} only the label {listed(names)} in column {columns.label!r}, and two are needed. "
            "Add rows of another class, or set --data.label_column."
        )
    if len(names) > settings.max_labels:
        raise EexitError(
            f"{found} {len(names):,} labels in column {columns.label!r}, over the limit of "
            f"{settings.max_labels:,}. Set --data.label_column, or raise --data.max_labels."
        )


def _unread(table: Table, columns: Columns, settings: DataSettings) -> list[str]:
    used = (*columns.inputs, columns.label, columns.group, columns.cluster)
    unread = [name for name in table.kinds if name not in used and not is_index(name)]
    notices = []
    if unread and not (settings.text_columns or settings.image_column):
        notices.append(
            f"The input is {listed(columns.inputs)}. These columns are not used: {listed(unread)}."
        )
    others = [name for name in table.kinds if name not in used]
    if not columns.cluster and (ties := cluster_like(table, others)):
        notices.append(
            f"Rows share their {listed(ties)}. If rows that do so are alike, they are not independent and "
            f"the certificate is too hopeful: give --data.cluster_column {ties[0]!r}."
        )
    return notices


def _scarce(train: LabelledRows, names: Sequence[str]) -> list[str]:
    """Labels that training can hardly learn. A typing slip or a row of totals shows up here."""
    counts = torch.bincount(train.labels, minlength=len(names)).tolist()
    return [
        f"These labels have {words}: {listed(found)}."
        for rows, words in enumerate(("no train row", "only one train row"))
        if (found := [name for name, count in zip(names, counts, strict=True) if count == rows])
    ]


def with_labels_of(roles: Roles, *fitted: LabelledRows) -> Roles:
    """The roles with a label list from these rows alone, so that no other row adds to it.

    A schema's stays.
    """
    known = torch.cat([rows.labels for rows in fitted]).unique()
    if roles.columns.label_ids or len(known) == len(roles.label_names):
        return roles
    if len(known) < 2:
        raise EexitError(
            f"The rows of {fitted[0].origin} that are left to fit the heads have only one label."
        )
    positions = torch.full((len(roles.label_names) + 1,), UNSEEN)  # The last entry is where UNSEEN points.
    positions[known] = torch.arange(len(known))
    rows = {role: replace(rows, labels=positions[rows.labels]) for role, rows in roles.rows.items()}
    return replace(roles, rows=rows, label_names=tuple(roles.label_names[label] for label in known))
