"""Reading the rows that were drawn from a split."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from eexit.data.cells import BadRows, read_inputs_at, read_labels_at, read_strings_at
from eexit.data.columns import ColumnChoice
from eexit.data.labels import encode_labels, ids_to_names
from eexit.data.lines import format_suffix
from eexit.data.rows import Columns, LabelledRows
from eexit.data.screening import DECODED_IMAGES, check_accepted, has_labels, name_bad_rows
from eexit.data.sources import Split
from eexit.data.tables import Reading, fold, listed
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, check_image, input_key

Value = TypeVar("Value")


@dataclass(frozen=True)
class Drawn:
    """One role's rows, with the labels still as they were spelled."""

    origin: str
    inputs: list[Input]
    labels: list[str]
    groups: list[str] | None
    has_schema: bool
    notices: tuple[str, ...]
    clusters: np.ndarray | None = None
    name_bad_rows: Callable[[], None] = lambda: None
    """Raises for all the bad rows of the split, once one has been met."""

    def with_ids_named(self, names: Sequence[str]) -> Self:
        if self.has_schema:
            return self
        labels, notices = ids_to_names(self.labels, names, self.origin)
        return replace(self, labels=labels, notices=(*self.notices, *notices))

    def finish(self, names: Sequence[str], role: str) -> tuple[LabelledRows, list[str]]:
        labels, notices = encode_labels(self.labels, names, role)
        try:
            checked = [self._checked(value) for value in self.inputs]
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


def shuffled(split: Split, seed: int) -> np.ndarray:
    """The split's rows in random order. NumPy keeps `RandomState`'s stream the same in every release."""
    return np.random.RandomState(seed).permutation(split.size)


def draw(split: Split, rows: np.ndarray, choice: ColumnChoice, reading: Reading) -> Drawn:
    """Read the rows in file order, and return them in the order given."""
    first = choice.labelled(split.tables[0])
    within_split = replace(choice, stored=first, group=first.group)
    inputs: list[Input] = []
    labels: list[str] = []
    groups: list[str] = []
    try:
        for table, positions in split.by_table(np.sort(rows)):
            columns = within_split.labelled(table)
            check_accepted(table, positions, columns)
            labels += read_labels_at(table, positions, columns.label)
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
    return Drawn(
        split.origin,
        _in_order(inputs, order),
        _in_order(labels, order),
        _in_order(groups, order) if first.group else None,
        first.label_ids,
        tuple(dict.fromkeys(notices)),
        name_bad_rows=partial(name_bad_rows, split, within_split, reading),
    )


def _in_order(values: Sequence[Value], order: Sequence[int]) -> list[Value]:
    return [values[position] for position in order]


def _swallowed(split: Split, inputs: Sequence[Input], labels: Sequence[str]) -> list[str]:
    """Two stray quotes make valid CSV of the rows between them. Their labels then show inside one text."""
    if format_suffix(Path(split.tables[0].name)) not in (".csv", ".txt"):
        return []
    known = set(labels)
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
    now, before = (*found.inputs, found.label), (*stored.inputs, stored.label)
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
