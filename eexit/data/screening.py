"""Labelled splits, and their rows that cannot be used: named and counted, or left out."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from eexit.data.cells import BadRows, is_missing, read_inputs_at, read_labels_at, read_strings_at, single_item
from eexit.data.columns import ColumnChoice, find_column
from eexit.data.labels import joined_labels, label_key, unlabelled_marks
from eexit.data.readers.image_folders import check_class_folders, table_of_images, with_image_column
from eexit.data.rows import Columns
from eexit.data.settings import DataSettings
from eexit.data.sources import Sources, Split
from eexit.data.tables import CHUNK_ROWS, DataTable, Reading, fold, listed
from eexit.data.unlabelled import holds_lines, lines_as_table
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, check_image
from eexit.progress import progress


class Verdict(NamedTuple):
    """A column in which a labelling tool records whether an annotation stands."""

    column: str
    void: set[str]
    others: set[str]
    beside: str | None = None
    """Another of the tool's columns, where the name alone is too common to tell."""


DECODED_IMAGES = 10_000
"""A role with more images than this has their headers checked, and not their pixels."""
NAMED_ROWS = 5
VERDICTS = (
    Verdict("answer", {"reject", "ignore"}, {"accept"}),  # Prodigy
    Verdict("was_cancelled", {"true"}, {"false"}, beside="lead_time"),  # Label Studio
    Verdict(
        "status", {"discarded"}, {"default", "edited", "validated"}, beside="annotation_agent"
    ),  # Argilla
)

Problems = list[dict[int, str]]
"""For each table, the message of each bad row by its position."""


class LabelledSources(Sources):
    """Splits whose rows are screened as they are read. `labels` are those of a finished run."""

    def __init__(self, settings: DataSettings, choice: ColumnChoice, labels: Collection[str] = ()) -> None:
        super().__init__(settings, Reading(settings.encoding, settings.limits, choice.expected))
        self.choice = choice
        self.known = set(map(label_key, labels))
        """The run's labels, or else those of the first split read, which is train."""

    def _hub(self, path: str) -> dict[str, Split]:
        return {
            name: replace(split, read=partial(self._of_split, split))
            for name, split in super()._hub(path).items()
        }

    def _of_split(self, split: Split) -> list[DataTable]:
        return self._screened(split.tables, split.origin)

    def _files(self, path: Path) -> dict[str, list[Path]]:
        files = super()._files(path)
        return table_of_images(path, files, self.choice, self.reading) or files

    def _read(self, files: list[Path]) -> list[DataTable]:
        plain = not (self.choice.needs_labels or self.choice.texts or self.choice.image or self.choice.label)
        as_lines = plain and all(holds_lines(file, self.reading) for file in files)
        read = [table for file in files for table in lines_as_table(file, self.reading)] if as_lines else None
        tables = [table for table in read or super()._read(files) if len(table)]
        if tables and tables[0].paths and self.choice.needs_labels and not self.settings.literal_labels:
            check_class_folders(tables[0], self.known)
        tables = with_image_column(tables, self.choice, self.reading)
        return self._screened(tables, str(files[0] if len(files) == 1 else files[0].parent))

    def _screened(self, tables: list[DataTable], origin: str) -> list[DataTable]:
        """Leave out the bad rows, or refuse those that show without reading the inputs."""
        if not has_labels(tables, self.choice):
            return tables
        try:
            columns = self.choice.labelled(tables[0])
        except EexitError:  # It is raised again if a role draws from this split.
            return tables
        self.choice = replace(self.choice, stored=self.choice.stored or columns)
        choice = replace(self.choice, stored=columns, group=columns.group)
        if choice.needs_labels:
            skipped = [_skipped_tasks(table, choice) for table in tables]
            tables = leave_out(tables, skipped, origin, "were skipped by their annotator")
        problems, notices = self._label_problems(tables, choice, origin)
        skip = self.settings.on_error == "skip"
        if skip or any(problems) or any(_has_broken_rows(table, choice) for table in tables):
            decode = skip or sum(map(len, tables)) <= DECODED_IMAGES
            for table, found in zip(tables, problems, strict=True):
                found |= bad_rows(table, choice, self.reading, decode)
            tables = settle(tables, problems, origin, skip)
        return [replace(table, notices=(*table.notices, *notices)) for table in tables]

    def _label_problems(
        self, tables: Sequence[DataTable], choice: ColumnChoice, origin: str
    ) -> tuple[Problems, list[str]]:
        """The rows whose label is several labels or a mark for none, and notices of doubtful labels."""
        column = choice.labelled(tables[0]).label
        problems: Problems = [{} for _ in tables]
        as_given = self.settings.literal_labels or not choice.needs_labels
        if as_given or tables[0].paths or column in tables[0].class_names:
            return problems, []
        cells = [
            list(map(single_item, table.cells(choice.labelled(table).label, range(len(table)))))
            for table in tables
        ]
        spelled = {str(cell) for own in cells for cell in own if isinstance(cell, str | int | float)}
        keys = {label: label_key(label) for label in spelled}
        labels = set(keys.values()) - {""}
        literal = "If it is one class, set --data.literal_labels true."
        joined = joined_labels(labels | self.known, column) - self.known
        reasons = dict.fromkeys(joined, f"which is not one label, and a row must have exactly one. {literal}")
        marks = unlabelled_marks(labels, self.known)
        if self.settings.on_error == "skip":
            reasons |= dict.fromkeys(marks, f"which marks a row as unlabelled. {literal}")
        for table, own, found in zip(tables, cells, problems, strict=True):
            for position, cell in enumerate(own if reasons else ()):
                if reason := reasons.get(keys.get(str(cell), "")):
                    found[position] = f"{table.place(position)} has {cell!r:.60} in {column!r}, {reason}"
        classes = labels - reasons.keys()
        notices = _doubtful(classes - self.known, marks, self.settings.on_error == "skip")
        self.known = self.known or classes
        return problems, [f"{origin}: {notice}" for notice in notices]


def _doubtful(classes: set[str], marks: set[str], skip: bool) -> Iterator[str]:
    if kept := sorted(classes & marks):
        yield f"{listed(kept)} is read as a class. If it marks unlabelled rows, set --data.on_error skip."
    if skip and "-1" in classes:
        yield "'-1' is read as a class, given the other labels. If it marks unlabelled rows, blank it."
    if divided := sorted(label for label in classes if ";" in label or "|" in label):
        yield f"each of the labels {listed(divided, 3)} is read as one class, and not as a list."


def has_labels(tables: Sequence[DataTable], choice: ColumnChoice) -> bool:
    """False where the label column is absent, or holds nothing but -1 and empty cells.

    Rows that need no labels have all that they need.
    """
    if not choice.needs_labels:
        return True
    for table in tables:
        if (column := choice.label_of(table)) is None:
            continue
        for rows in (min(CHUNK_ROWS, len(table)), len(table)):
            cells = table.cells(column, range(rows))
            if any(not is_missing(cell) and label_key(str(cell)) != "-1" for cell in cells):
                return True
    return False


def _has_broken_rows(table: DataTable, choice: ColumnChoice) -> bool:
    """Whether a row fails that must be read whatever the draw: it is unparsed, or has no cluster."""
    cluster = choice.cluster_of(table)
    return bool(table.faults or (cluster and any(map(is_missing, table.cells(cluster, range(len(table)))))))


def _skipped_tasks(table: DataTable, choice: ColumnChoice) -> dict[int, str]:
    """Label Studio exports a task that its annotator skipped as an annotation with no choice."""
    if not {"annotator", "annotation_id"} <= set(map(fold, table.kinds)):
        return {}
    cells = table.cells(choice.labelled(table).label, range(len(table)))
    return {at: "" for at, cell in enumerate(cells) if is_missing(cell) and at not in table.faults}


def check_accepted(table: DataTable, positions: Sequence[int], columns: Columns) -> None:
    """Refuse the rows whose annotation was rejected, ignored or discarded."""
    for name, void, others, beside in VERDICTS:
        column = find_column(table, name)
        if (
            column is None
            or column in (columns.label, *columns.inputs)
            or (beside and beside not in table.kinds)
        ):
            continue
        verdicts = [
            "" if is_missing(cell) else fold(str(cell)) for cell in table.cells(column, range(len(table)))
        ]
        if set(verdicts) <= {"", *void, *others} and (
            problems := {
                at: f"{table.place(at)} has {verdicts[at]!r} in {column!r}, so its label was not accepted."
                for at in positions
                if verdicts[at] in void
            }
        ):
            raise BadRows(next(iter(problems.values())), problems)


def find_problems(table: DataTable, checks: Sequence[Callable[[Sequence[int]], object]]) -> dict[int, str]:
    """Run each check on the positions that passed those before it, until it raises no `BadRows`."""
    problems = dict(table.faults)
    for check in checks:
        while True:
            try:
                check([position for position in range(len(table)) if position not in problems])
                break
            except BadRows as error:
                problems |= error.problems
    return problems


def label_checks(table: DataTable, columns: Columns) -> list[Callable[[Sequence[int]], object]]:
    return [
        partial(check_accepted, table, columns=columns),
        partial(read_labels_at, table, column=columns.label),
    ]


def labels_or_blanks(table: DataTable, positions: Sequence[int], columns: Columns) -> list[str]:
    """The labels of rows that need none: an empty text where a row has no usable one."""
    if not columns.label:
        return [""] * len(positions)
    problems = find_problems(table, label_checks(table, columns))
    usable = [position for position in positions if position not in problems]
    labels = dict(zip(usable, read_labels_at(table, usable, columns.label), strict=True))
    return [labels.get(position, "") for position in positions]


def bad_rows(table: DataTable, choice: ColumnChoice, reading: Reading, decode: bool) -> dict[int, str]:
    """Every row that is unlabelled or unreadable. Images are opened only with `decode`."""
    columns = choice.labelled(table)

    def check_inputs(positions: Sequence[int]) -> None:
        inputs = read_inputs_at(table, positions, columns.kind, columns.inputs, reading)
        if not decode or columns.kind != "image":
            return
        for position, value in zip(
            positions, progress(inputs, desc="checking", unit="image", delay=1), strict=True
        ):
            if isinstance(value, EncodedImage):
                try:
                    check_image(value, decode=True)
                except EexitError as error:
                    images[position] = str(error)

    images: dict[int, str] = {}
    checks = label_checks(table, columns) if choice.needs_labels else []
    for what, column in (("group", columns.group), ("cluster", columns.cluster)):
        if column:
            checks.append(partial(read_strings_at, table, column=column, what=what))
    return find_problems(table, [*checks, check_inputs]) | images


def name_bad_rows(split: Split, choice: ColumnChoice, reading: Reading) -> None:
    """After one drawn row has failed, refuse the split by its first bad rows and their number."""
    decode = split.size <= DECODED_IMAGES
    problems: Problems = []
    with suppress(EexitError):  # The first failure then stands.
        problems = [bad_rows(table, choice, reading, decode) for table in split.tables]
    settle(split.tables, problems, split.origin, skip=False)


def settle(tables: list[DataTable], problems: Problems, origin: str, skip: bool) -> list[DataTable]:
    """The tables less their bad rows if `skip`. Otherwise any bad row is refused."""
    if not any(problems):
        return tables
    count, total = sum(map(len, problems)), sum(map(len, tables))
    first = next(found[min(found)] for found in problems if found)
    if skip and count < total:
        return leave_out(tables, problems, origin, "are unlabelled or unreadable", f" The first: {first}")
    fix = "" if count == total else " To leave such rows out, set --data.on_error skip."
    raise EexitError(
        f"{first} In all, {count:,} of the {total:,} rows of {origin} cannot be used: "
        f"{_first_rows(tables, problems, origin)}.{fix}"
    )


def leave_out(
    tables: list[DataTable], problems: Problems, origin: str, reason: str, cause: str = ""
) -> list[DataTable]:
    """The tables without these rows, with a notice that counts them."""
    if not any(problems):
        return tables
    notice = (
        f"{origin}: {sum(map(len, problems)):,} of {sum(map(len, tables)):,} rows {reason}, and are left "
        f"out: {_first_rows(tables, problems, origin)}. The results hold for rows like those that remain."
        f"{cause}"
    )
    kept = (table.without(found) for table, found in zip(tables, problems, strict=True))
    return [replace(table, notices=(*table.notices, notice)) for table in kept if len(table)]


def _first_rows(tables: Sequence[DataTable], problems: Problems, origin: str) -> str:
    places = [
        table.place(position).removeprefix(f"{origin} ")
        for table, found in zip(tables, problems, strict=True)
        for position in sorted(found)[:NAMED_ROWS]
    ]
    more = sum(map(len, problems)) - NAMED_ROWS
    return ", ".join(places[:NAMED_ROWS]) + (f" and {more:,} more" if more > 0 else "")
