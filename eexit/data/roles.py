"""Reading the four roles of a new run, and held-out rows for a finished one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from eexit.conformal.scores import UNSEEN
from eexit.data.cells import BadRows, read_inputs_at, read_labels_at, read_strings_at
from eexit.data.columns import ColumnChoice, is_index
from eexit.data.division import (
    HELD_OUT_SPLITS,
    MOST_ROWS,
    MOST_UNLABELLED,
    SamplingUnits,
    assign_splits,
    divide,
    divide_fresh,
    own_splits,
    train_split,
    units_of,
)
from eexit.data.labels import build_label_list, encode_labels, ids_to_names, label_key, positions_of
from eexit.data.near_copies import cluster_like
from eexit.data.readers.delimited import format_suffix
from eexit.data.rows import ROLES, Columns, LabelledRows, Roles
from eexit.data.screening import (
    DECODED_IMAGES,
    LabelledSources,
    check_accepted,
    has_labels,
    labels_or_blanks,
    name_bad_rows,
)
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import DataTable, Reading, fold, listed
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, check_image, input_key
from eexit.progress import progress

Value = TypeVar("Value")


@dataclass(frozen=True)
class SampledRows:
    """One role's rows, with the labels still as they were spelled."""

    origin: str
    inputs: list[Input]
    labels: list[str]
    groups: list[str] | None
    schema: tuple[str, ...]
    """The names that the split's schema gives its label ids, if it has any."""
    notices: tuple[str, ...]
    clusters: np.ndarray | None = None
    name_bad_rows: Callable[[], None] = lambda: None
    """Raises for all the bad rows of the split, once one has been met."""
    needs_labels: bool = True

    def with_ids_named(self, names: Sequence[str]) -> Self:
        """The rows with these names for labels that are their ids. A blank label stays blank."""
        own = self.labels
        if not (self.needs_labels or self.schema or "-1" in names):
            own = ["" if label_key(label) == "-1" else label for label in own]
        given = [label for label in own if label]
        if self.schema and list(names) == [f"LABEL_{number}" for number in range(len(self.schema))]:
            ids = {name: str(number) for number, name in enumerate(self.schema)}  # The model names none.
            given = [ids[label] for label in given]
        elif self.schema:
            return self
        try:
            named, notices = ids_to_names(given, names, self.origin)
        except EexitError as error:
            if self.needs_labels:
                raise
            named, notices = [""] * len(given), [f"The labels are not used. {error}"]
        remaining = iter(named)
        labels = [label and next(remaining) for label in own]
        return replace(self, labels=labels, notices=(*self.notices, *notices))

    def finish(self, names: Sequence[str], role: str) -> tuple[LabelledRows, list[str]]:
        labels, notices = encode_labels(self.labels, names, role, self.needs_labels)
        try:
            inputs = progress(self.inputs, desc=f"reading {role}", unit="row", delay=1)
            checked = [self._checked(value) for value in inputs]
        except EexitError:
            self.name_bad_rows()
            raise
        keys = torch.tensor([key for key, _ in checked], dtype=torch.int64)
        if dim := sum(is_dim for _, is_dim in checked):
            notices.append(
                f"{dim:,} {role} images have 16 bits but use at most 12, so they are read as nearly black. "
                "If they are 12-bit, multiply them by 16."
            )
        clusters = None if self.clusters is None else torch.from_numpy(self.clusters)
        return LabelledRows(self.inputs, labels, keys, self.origin, self.groups, clusters), [
            *self.notices,
            *notices,
        ]

    def _checked(self, value: Input) -> tuple[int, bool]:
        """The input's key, and whether it is a dim 16-bit image."""
        if not isinstance(value, EncodedImage):
            return input_key(value), False
        value = replace(value, source=value.read())
        return input_key(value), check_image(value, decode=len(self.inputs) <= DECODED_IMAGES)


def draw(split: Split, rows: np.ndarray, choice: ColumnChoice, reading: Reading) -> SampledRows:
    """Read the rows in file order, and return them in the order given."""
    first = choice.labelled(split.tables[0])
    within_split = replace(choice, stored=first, group=first.group)
    inputs: list[Input] = []
    labels: list[str] = []
    groups: list[str] = []
    try:
        for table, positions in split.by_table(np.sort(rows)):
            columns = within_split.labelled(table)
            if choice.needs_labels:
                check_accepted(table, positions, columns)
                labels += read_labels_at(table, positions, columns.label)
            else:
                labels += labels_or_blanks(table, positions, columns)
            inputs += read_inputs_at(table, positions, columns.kind, columns.inputs, reading)
            if columns.group:
                groups += map(str.strip, read_strings_at(table, positions, columns.group, "group"))
    except BadRows:
        name_bad_rows(split, within_split, reading)
        raise
    order = rows.argsort().argsort().tolist()
    notices = (
        *(notice for table in split.tables for notice in table.notices),
        *_renamed(split, first, choice),
        *_swallowed(split, inputs, labels),
    )
    return SampledRows(
        split.origin,
        _in_order(inputs, order),
        _in_order(labels, order),
        _in_order(groups, order) if first.group else None,
        split.tables[0].class_names.get(first.label, ()),
        tuple(dict.fromkeys(notices)),
        name_bad_rows=partial(name_bad_rows, split, within_split, reading),
        needs_labels=choice.needs_labels,
    )


def _in_order(values: Sequence[Value], order: Sequence[int]) -> list[Value]:
    return [values[position] for position in order]


def _swallowed(split: Split, inputs: Sequence[Input], labels: Sequence[str]) -> list[str]:
    """Two stray quotes make valid CSV of the rows between them. Their labels then show inside one text."""
    if format_suffix(Path(split.tables[0].name)) not in (".csv", ".txt"):
        return []
    known = set(labels) - {""}
    texts = (text for value in inputs for text in (value if isinstance(value, tuple) else [value]))
    for text in texts:
        if isinstance(text, str) and "\n" in text:
            edges = re.findall(r"[,;]([^,;\n]*)\n", text) + re.findall(r"\n([^,;\n]*)[,;]", text)
            if known.intersection(edges):
                return [
                    f"{split.origin}: the text {listed([text])} seems to hold other rows. If so, a quote "
                    'opens it by mistake: put that cell in double quotes, and write each quote in it as "".'
                ]
    return []


def _renamed(split: Split, found: Columns, choice: ColumnChoice) -> list[str]:
    """Notices of where this split's columns depart from the training data's."""
    if not (stored := choice.stored):
        return []
    notices = []
    now, before = found.inputs, stored.inputs
    if found.label and stored.label:
        now, before = (*now, found.label), (*before, stored.label)
    if list(map(fold, now)) != list(map(fold, before)):
        notices.append(f"{split.origin}: the columns {listed(now)} were read in place of {listed(before)}.")
    if stored.group and not found.group:
        notices.append(f"{split.origin} has no column {stored.group!r}, so its rows have no groups.")
    if stored.cluster and not found.cluster:
        notices.append(f"{split.origin} has no column {stored.cluster!r}, so each row counts on its own.")
    return notices


def is_labelled(split: Split, choice: ColumnChoice) -> bool:
    """False where the label column is absent, or holds nothing but -1 and empty cells."""
    return has_labels(split.tables, choice)


def check_labelled(split: Split, choice: ColumnChoice) -> None:
    choice.labelled(split.tables[0])
    if not is_labelled(split, choice):
        fix = "Use labelled rows"
        if split.tables[0].paths:
            fix = "Put each image in a folder named for its class, or give the table that labels the images"
        raise EexitError(f"{split.origin} is unlabelled: every label is missing or -1. {fix}.")


TEST_BY_ROW, MOST_BY_ROW = "test by row", 3_000
NO_CLUSTERS = np.empty(0, dtype=np.int64)


def load_roles(settings: DataSettings, classes: Sequence[str] = (), needs_labels: bool = True) -> Roles:
    """Four disjoint roles. They depend only on the settings and the data, and on no row's label.

    `classes` are the labels of a model that keeps its head. Without `needs_labels`, a row that has none of
    them gets `UNSEEN`.
    """
    choice, sources = _open(settings, labels=classes, needs_labels=needs_labels)
    first = train_split(sources).tables[0]
    columns = choice.labelled(first)
    choice = replace(choice, stored=columns)
    splits, notices = assign_splits(sources, partial(is_labelled, choice=choice))
    drawn = _draw_roles(sources, splits, choice)
    if schema := classes or first.class_names.get(columns.label, ()):
        drawn = {role: rows.with_ids_named(schema) for role, rows in drawn.items()}
        columns = replace(columns, label_ids=True)
    fitted = drawn["train"].labels + drawn["design"].labels
    if classes and needs_labels:
        _check_known(fitted, classes, drawn["train"].origin)
    names = tuple(classes) or build_label_list(fitted, schema)
    _check_label_count(names, columns, drawn["train"].origin, settings)
    rows = {}
    for role in ROLES:
        rows[role], more = drawn[role].finish(names, role)
        notices += more
    notices += [*_unread(first, columns, settings), *(_scarce(rows["train"], names) if needs_labels else ())]
    by_row = drawn[TEST_BY_ROW].finish(names, "test")[0] if TEST_BY_ROW in drawn else None
    return Roles(rows, names, columns, tuple(dict.fromkeys(notices)), by_row)


def load_fresh(
    settings: DataSettings,
    label_names: Sequence[str],
    columns: Columns,
    roles: Sequence[str],
    known_clusters: Collection[int] = (),
    needs_labels: bool = True,
) -> Roles:
    """Held-out roles for a finished run. If they have one source, it is divided by position."""
    choice, sources = _open(settings, columns, label_names, needs_labels)
    splits = {role: held_out_split(sources, role, partial(is_labelled, choice=choice)) for role in roles}
    drawn = dict[str, SampledRows]()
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
        if needs_labels and (rows[role].labels == UNSEEN).all():
            raise EexitError(
                f"No label in {found.origin} is one of the run's. It has "
                f"{listed(sorted(set(named.labels)))}, and the run has {listed(label_names)}. Use the run's "
                "names, or set --data.label_column."
            )
    by_row = rows.pop(TEST_BY_ROW, None)
    return Roles(rows, tuple(label_names), columns, tuple(dict.fromkeys(notices)), by_row)


def describe_roles(roles: Roles) -> str:
    """A table of each role's rows, classes and origin, then the notices."""
    columns = roles.columns
    label = f"Label: {columns.label!r}," if columns.label else "No labels. The model has"
    lines = [
        f"Input: {listed(columns.inputs)}. {label} {len(roles.label_names):,} classes: "
        f"{listed(roles.label_names, 5)}.",
        f"{'role':<11} {'rows':>10} {'classes':>8}  from",
    ]
    for role, rows in roles.rows.items():
        classes = f"{len(rows.labels[rows.labels != UNSEEN].unique()):,}" if columns.label else "-"
        lines.append(f"{role:<11} {len(rows):>10,} {classes:>8}  {rows.origin}")
    return "\n".join([*lines, *(f"Note: {notice}" for notice in roles.notices)])


def _open(
    settings: DataSettings,
    stored: Columns | None = None,
    labels: Sequence[str] = (),
    needs_labels: bool = True,
) -> tuple[ColumnChoice, Sources]:
    if settings.document_start is not None:
        raise EexitError("--data.document_start is for language models. See --task language_model.")
    image, label, group = map(settings.given, ("image_column", "label_column", "group_column"))
    choice = ColumnChoice(
        settings.texts,
        image,
        label,
        group,
        stored,
        cluster=settings.given("cluster_column"),
        needs_labels=needs_labels,
    )
    return choice, LabelledSources(settings, choice, labels)


def _draw_roles(
    sources: Sources, splits: Mapping[str, Split], choice: ColumnChoice
) -> dict[str, SampledRows]:
    own, drawn = own_splits(sources), dict[str, SampledRows]()
    for split in dict.fromkeys(splits[role] for role in ROLES):
        check_labelled(split, choice)
        roles = [role for role in ROLES if splits[role] == split]
        taken = np.concatenate(
            [NO_CLUSTERS, *(rows.clusters for rows in drawn.values() if rows.clusters is not None)]
        )
        units = units_of(split, choice, sources.settings.seed, taken)
        most = MOST_ROWS if choice.needs_labels else MOST_UNLABELLED
        dealt = divide(split, units, roles, sources.settings, roles[0] in own, most)
        drawn |= _draw_each(split, units, dealt, choice, sources)
    return drawn


def _draw_each(
    split: Split, units: SamplingUnits, dealt: dict[str, np.ndarray], choice: ColumnChoice, sources: Sources
) -> dict[str, SampledRows]:
    """The rows that each role was dealt and, with clusters, a sample of all the test clusters' rows."""
    if "test" in dealt:
        every_row = units.with_all_rows(dealt["test"], sources.settings.seed)
        if len(every_row) > len(dealt["test"]):
            dealt = dealt | {TEST_BY_ROW: every_row[:MOST_BY_ROW]}
    return {role: _draw(split, units, rows, choice, sources) for role, rows in dealt.items()}


def _draw(
    split: Split, units: SamplingUnits, rows: np.ndarray, choice: ColumnChoice, sources: Sources
) -> SampledRows:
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
    for name in (role, *HELD_OUT_SPLITS):
        if name in sources.splits and labelled(sources.splits[name]):
            return sources.splits[name]
    raise EexitError(
        f"{sources.settings.path} has no labelled held-out split. Its splits are {listed(sources.splits)}. "
        f"Choose one with --data.{role}, or set --data.label_column."
    )


def _check_known(labels: Sequence[str], classes: Sequence[str], origin: str) -> None:
    if unknown := sorted(label for label, at in positions_of(labels, classes).items() if at == UNSEEN):
        raise EexitError(
            f"{origin} has the labels {listed(unknown)}, and the head that is to be kept has only "
            f"{listed(classes)}. Use its names or their ids from 0, or train new heads without "
            "--model.keep_head."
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


def _unread(table: DataTable, columns: Columns, settings: DataSettings) -> list[str]:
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
