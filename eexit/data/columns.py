"""Which column is the input, the label, the group or the cluster, and the names that people give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from eexit.data.rows import Columns
from eexit.data.tables import DataTable, fold, listed
from eexit.errors import EexitError
from eexit.inputs import InputKind

LABELS = frozenset({"label", "labels", "class", "target", "category", "intent", "sentiment", "topic", "y"})
TEXTS = frozenset(
    {"text", "sentence", "review", "comment", "content", "document", "message", "query", "tweet", "utterance"}
)
IMAGES = frozenset({"image", "img", "image_path", "file", "file_name", "filename", "path"})
PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)


def is_label(column: str) -> bool:
    return fold(column) in LABELS or bool(re.fullmatch(r"\w+_label|label_\w+", fold(column)))


def is_index(column: str) -> bool:
    return bool(re.fullmatch(r"(.*[_ ])?(id|idx|index|uid|guid)|#|row|unnamed: \d+|__\w+__", fold(column)))


def is_text(column: str) -> bool:
    return fold(column) in TEXTS or any(fold(column) in pair for pair in PAIRS)


def is_usual(column: str) -> bool:
    return is_text(column) or is_label(column) or fold(column) in IMAGES


def unwrap_label(label: str) -> str:
    """The label in a one-item list that was saved as text, such as ['cat']. Any other label is unchanged."""
    single = re.fullmatch(r"""\s*\[(?:'([^'\\]+)'|"([^"\\]+)"|(-?\d+))\]\s*""", label)
    return single[single.lastindex or 0] if single else label


_INPUTS: dict[InputKind, str] = {"text": "single texts", "text_pair": "text pairs", "image": "images"}


def find_column(table: DataTable, name: str) -> str | None:
    """The table's own spelling of a column name."""
    if name in table.kinds:
        return name
    found = [column for column in table.kinds if fold(column) == fold(name)]
    if len(found) > 1:
        raise EexitError(
            f"{table.name}: {name!r} could be any of the columns {listed(found)}. Spell it exactly."
        )
    return found[0] if found else None


@dataclass(frozen=True)
class ColumnChoice:
    texts: Sequence[str] | None = None
    image: str | None = None
    label: str | None = None
    group: str | None = None
    stored: Columns | None = None
    prefix: str = "--data."
    cluster: str | None = None
    needs_labels: bool = True
    """If not, the label column is used where it is clear, and rows may lack a label."""

    def __post_init__(self) -> None:
        if self.texts is not None and (
            len(self.texts) > 2 or len(set(map(fold, self.texts))) != len(self.texts)
        ):
            raise EexitError(
                f"{self.prefix}text_columns takes one column or two different ones, not {listed(self.texts)}."
            )
        if self.texts and self.image:
            raise EexitError(f"Give {self.prefix}text_columns or {self.prefix}image_column, not both.")

    @property
    def expected(self) -> tuple[str, ...]:
        stored = (*self.stored.inputs, self.stored.label) if self.stored else ()
        given = (*(self.texts or ()), self.image, self.label, self.group, self.cluster, *stored)
        return tuple(dict.fromkeys(name for name in given if name))

    def labelled(self, table: DataTable) -> Columns:
        label = self.label_of(table)
        if label is None and not (self.needs_labels or self.label):
            label = ""
        if label is None:
            what = f"no column {self.label!r}" if self.label else "no column that is clearly the label"
            raise self._ask(table, what, "label_column")
        kind, inputs = self.inputs_of(table, label)
        if label in inputs:
            raise EexitError(f"{table.name}: column {label!r} cannot be both the input and the label.")
        if (cluster := self.cluster_of(table)) == label:
            raise EexitError(f"{table.name}: column {label!r} cannot be both the cluster and the label.")
        return Columns(kind, inputs, label, self.group_of(table), label in table.class_names, cluster)

    def label_of(self, table: DataTable) -> str | None:
        if self.label:
            return find_column(table, self.label)
        if self.stored and self.stored.label and (column := find_column(table, self.stored.label)):
            return column
        plain = [column for column in table.kinds if fold(column) == "label"]
        usual = [
            column for column in table.kinds if is_label(column) and column not in (self.group, self.cluster)
        ]
        if not self.needs_labels:  # Logs often hold a model's own predictions.
            usual = [column for column in usual if not re.search("pred|model", fold(column))]
        found = plain or list(table.class_names) or usual
        if len(found) > 1 and self.needs_labels:
            raise self._ask(table, f"several label columns, {listed(found)}", "label_column")
        return found[0] if len(found) == 1 else None

    def group_of(self, table: DataTable) -> str | None:
        if self.group:
            return self._required(table, self.group, "group_column")
        return find_column(table, self.stored.group) if self.stored and self.stored.group else None

    def cluster_of(self, table: DataTable) -> str | None:
        if self.cluster:
            return self.required_cluster(table)
        return find_column(table, self.stored.cluster) if self.stored and self.stored.cluster else None

    def required_cluster(self, table: DataTable) -> str:
        return self._required(
            table, str(self.cluster or (self.stored and self.stored.cluster)), "cluster_column"
        )

    def inputs_of(self, table: DataTable, label: str | None = None) -> tuple[InputKind, tuple[str, ...]]:
        kind, inputs = self._given(table) or self._as_stored(table) or self._inferred(table, label)
        if self.stored and kind != self.stored.kind:
            found = f"{_INPUTS[kind]} in {listed(inputs)}, but the model takes {_INPUTS[self.stored.kind]}"
            raise self._ask(table, found, _option(self.stored.kind))
        return kind, inputs

    def _given(self, table: DataTable) -> tuple[InputKind, tuple[str, ...]] | None:
        if self.image:
            return "image", (self._required(table, self.image, "image_column"),)
        if self.texts:
            return _as_texts([self._required(table, name, "text_columns") for name in self.texts])
        return None

    def _as_stored(self, table: DataTable) -> tuple[InputKind, tuple[str, ...]] | None:
        if not self.stored:
            return None
        found = tuple(filter(None, (find_column(table, name) for name in self.stored.inputs)))
        return (self.stored.kind, found) if len(found) == len(self.stored.inputs) else None

    def _inferred(self, table: DataTable, label: str | None) -> tuple[InputKind, tuple[str, ...]]:
        taken = (
            label,
            self.group_of(table),
            self.cluster_of(table),
            self.stored and find_column(table, self.stored.label),
        )
        free = [name for name in table.kinds if name not in taken and not is_label(name)]
        images = [name for name in free if table.kinds[name] == "image"]
        texts = [name for name in free if _may_be_text(table, name)]
        if self.stored:
            images, texts = (images, []) if self.stored.kind == "image" else ([], texts)
        if len(images) == 1 and not any(map(is_usual, texts)):
            return "image", (images[0],)
        if not images and (chosen := _text_columns(texts)):
            return _as_texts(chosen)
        option = _option(self.stored.kind) if self.stored else f"text_columns or {self.prefix}image_column"
        sought = f"no column {listed(self.stored.inputs)}, and " if self.stored else ""
        raise self._ask(table, f"{sought}no column that is clearly the input", option)

    def _required(self, table: DataTable, name: str, option: str) -> str:
        if (column := find_column(table, name)) is None:
            raise self._ask(table, f"no column {name!r}", option)
        return column

    def _ask(self, table: DataTable, problem: str, option: str) -> EexitError:
        return EexitError(
            f"{table.name} has {problem}. Its columns are {listed(table.kinds, 30)}. "
            f"Set {self.prefix}{option}."
        )


def _may_be_text(table: DataTable, column: str) -> bool:
    """A column with a text's usual name counts even when it is empty, so that its rows are refused."""
    if table.kinds[column] == "other":
        return is_text(column)
    return table.kinds[column] == "text" and not is_index(column)


def _option(kind: InputKind) -> str:
    return "image_column" if kind == "image" else "text_columns"


def _as_texts(columns: Sequence[str]) -> tuple[InputKind, tuple[str, ...]]:
    return "text" if len(columns) == 1 else "text_pair", tuple(columns)


def _text_columns(texts: Sequence[str]) -> Sequence[str]:
    """The only text column, the only usual pair, or the only one with a text's usual name."""
    spelled = {fold(name): name for name in texts}
    pairs = [[spelled[name] for name in pair] for pair in PAIRS if spelled.keys() >= set(pair)]
    usual = [[name] for name in texts if fold(name) in TEXTS]
    found = pairs or usual or [[name] for name in texts]
    return found[0] if len(found) == 1 else []
