"""The logits file: each role's exit outputs as one .npz, and the checks on a user's."""

import logging
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from eexit.conformal.draws import position_keys
from eexit.conformal.outputs import MAIN, Costs, ExitOutputs, Rows, row_hashes, same_rows
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.files import atomic
from eexit.run.arrays import Array, as_numpy, memory_arrays, stored_arrays, write_array
from eexit.run.certificate import Scope

logger = logging.getLogger("eexit")

FILE_ROLES = ("train", "design", "calibration", "test")
ROLE_ARRAYS = (
    "logits",
    "labels",
    "groups",
    "keys",
    "unseen",
    "costs",
    "full_costs",
    "head_costs",
    "marks",
    "truths",
    "strangeness",
)
SHARED_ARRAYS = (
    "costs",
    "head_costs",
    "depths",
    "n_blocks",
    "label_names",
    "scope",
    "own_last_exit",
    "first_pass",
)
KNOWN = (*SHARED_ARRAYS, *(f"{role}_{part}" for role in FILE_ROLES for part in ROLE_ARRAYS))
KINDS = {"iu": "integers", "iuf": "numbers", "f": "floats", "b": "booleans", "Uiub": "strings or integers"}

Source = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class BinaryLogits:
    """One column with the log-odds of the second label, read as two logits."""

    array: Array

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.array.shape[:2], 2)

    def split(self, rows: int, /) -> Iterator[Tensor]:
        return (torch.cat([-odds.clamp(min=0), odds.clamp(max=0)], -1) for odds in self.array.split(rows))


def two_columns(array: Array) -> Array | BinaryLogits:
    return BinaryLogits(array) if len(array.shape) == 3 and array.shape[2] == 1 else array


@dataclass(frozen=True)
class LogitsReader:
    arrays: dict[str, Array]
    origin: str

    def require(self, name: str) -> Array:
        if name not in self.arrays:
            found = ", ".join(sorted(self.arrays)[:12]) or "nothing"
            raise EexitError(f"{self.origin} has no array {name}. It holds: {found}.")
        return self.arrays[name]

    def read(self, name: str, kinds: str, shape: tuple[int, ...], meaning: str) -> np.ndarray:
        array = self.require(name)
        if array.shape != shape:
            raise EexitError(f"{array.name} has shape {list(array.shape)}, not {list(shape)}: {meaning}.")
        check_kind(array, kinds)
        return array.read()

    def refuse(
        self, name: str, values: np.ndarray, bad: np.ndarray, wanted: str, unit: str = "entry"
    ) -> None:
        if bad.any():
            first = np.argwhere(np.atleast_1d(bad))[0]
            value = np.atleast_1d(values)[tuple(first)]
            raise EexitError(f"{self.arrays[name].name}: {unit} {first[0]} holds {value}, and {wanted}.")

    def logits(self, role: str) -> Array | BinaryLogits:
        array, first = (two_columns(self.require(f"{name}_logits")) for name in (role, "calibration"))
        if len(array.shape) != 3 or min(array.shape) < 1 or array.shape[2] < 2:
            raise EexitError(
                f"{array.name} has shape {list(array.shape)}. It must be [rows, exits, labels], with at "
                "least one row and one exit. For two labels, one column of log-odds will do."
            )
        if array.shape[1:] != first.shape[1:]:
            raise EexitError(
                f"{array.name} has [exits, labels] {list(array.shape[1:])}, and calibration_logits has "
                f"{list(first.shape[1:])}. Every role must come from the same model."
            )
        check_kind(array, "f")
        return array

    def by_row(self, role: str, part: str, kinds: str) -> np.ndarray:
        meaning = f"one for each row of {role}_logits, which is [rows, exits, labels]"
        return self.read(f"{role}_{part}", kinds, self.logits(role).shape[:1], meaning)

    def labels(self, role: str, n_labels: int) -> Tensor:
        """Only a row that ROLE_unseen marks may lie outside the labels."""
        labels = self.by_row(role, "labels", "iu")
        marked = f"{role}_unseen" in self.arrays
        unseen = self.by_row(role, "unseen", "b") if marked else np.zeros(len(labels), dtype=bool)
        wanted = f"labels must be from 0 to {n_labels - 1}. Leave out rows that have no label"
        self.refuse(f"{role}_labels", labels, ((labels < 0) | (labels >= n_labels)) & ~unseen, wanted, "row")
        return torch.from_numpy(np.where(unseen, UNSEEN, labels.astype(np.int64)))

    def rows(self, role: str, n: int) -> Rows:
        keys, groups = position_keys(n, role), None
        if f"{role}_keys" in self.arrays:
            keys = torch.from_numpy(self.by_row(role, "keys", "iu").astype(np.int64))
        if f"{role}_groups" in self.arrays:
            groups = self.by_row(role, "groups", "Uiub").astype(str).tolist()
        return Rows(keys, groups, self.strangeness(role))

    def strangeness(self, role: str) -> Tensor | None:
        """If one role has it, all must."""
        if not any(f"{each}_strangeness" in self.arrays for each in FILE_ROLES):
            return None
        name = f"{role}_strangeness"
        values = self.read(name, "f", self.logits(role).shape[:2], "one for each row and exit")
        self.refuse(name, values, ~np.isfinite(values), "it must be finite", "row")
        return torch.from_numpy(values.astype(np.float32))

    def truths(self, role: str, n_labels: int) -> Tensor | None:
        if f"{role}_truths" not in self.arrays:
            return None
        truths = self.by_row(role, "truths", "iu")
        wanted = f"it must be from 0 to {n_labels - 1}, or {UNSEEN} for a row without a label"
        self.refuse(f"{role}_truths", truths, (truths < UNSEEN) | (truths >= n_labels), wanted, "row")
        return torch.from_numpy(truths.astype(np.int64))

    @property
    def own_last_exit(self) -> bool:
        return self.flag("own_last_exit")

    def flag(self, name: str) -> bool:
        return name in self.arrays and bool(self.read(name, "b", (), "one flag"))

    def head_costs(self, name: str, shape: tuple[int, ...]) -> Tensor:
        heads = self.read(name, "iuf", shape, "one for each exit").astype(np.float64)
        self.refuse(name, heads, ~(np.isfinite(heads) & (heads >= 0)), "it must be 0 or more")
        return torch.from_numpy(heads)

    def rising(self, name: str, kinds: str, shape: tuple[int, ...]) -> Tensor:
        values = self.read(name, kinds, shape, "one for each exit").astype(np.float64)
        least = values >= 0 if self.own_last_exit else values > 0  # Such a model may exit at its embeddings.
        self.refuse(name, values, ~(np.isfinite(values) & least), "it must be finite and above 0")
        steps = np.diff(values, prepend=-1)
        falls = steps <= 0 if name == "depths" else steps < 0
        self.refuse(name, values, falls, "it is cumulative, so it must rise from exit to exit")
        return torch.from_numpy(values)

    def costs(self, role: str, n: int, n_exits: int) -> Costs:
        """Without any, an exit costs its depth, and there is an exit after every block."""
        depths = list(range(1, n_exits + 1))
        if "depths" in self.arrays:
            depths = self.rising("depths", "iu", (n_exits,)).long().tolist()
        cumulative = self.rising("costs", "iuf", (n_exits,)).tolist() if "costs" in self.arrays else depths
        costs = Costs.cumulative(cumulative, depths)
        if self.flag("first_pass"):
            if n_exits < 2 or not {"depths", "n_blocks", "head_costs"} <= self.arrays.keys():
                raise EexitError(
                    f"{self.arrays['first_pass'].name} needs two exits, depths, n_blocks and head_costs."
                )
            costs = replace(costs, first_pass=True)
            depths = [depth - depths[0] for depth in depths]
        if "n_blocks" in self.arrays:
            n_blocks = self.read("n_blocks", "iu", (), "one number")
            self.refuse(
                "n_blocks", n_blocks, n_blocks < depths[-1], f"the last exit runs {depths[-1]} blocks"
            )
            scale = 1 if "costs" in self.arrays else int(n_blocks) / depths[-1]
            costs = replace(costs, n_blocks=int(n_blocks), full=costs.full * scale)
        if "head_costs" in self.arrays:
            heads = self.head_costs("head_costs", (n_exits,))
            costs = replace(costs, heads=heads, full=costs.full + heads[-1])
        if f"{role}_costs" in self.arrays or f"{role}_full_costs" in self.arrays:
            full = self.by_row(role, "full_costs", "iuf").astype(np.float64)
            self.refuse(f"{role}_full_costs", full, ~(np.isfinite(full) & (full > 0)), "it must be above 0")
            backbone = self.rising(f"{role}_costs", "iuf", (n, n_exits))
            costs = replace(costs, backbone=backbone, full=torch.from_numpy(full))
            if f"{role}_head_costs" in self.arrays:
                costs = replace(costs, row_heads=self.head_costs(f"{role}_head_costs", (n, n_exits)))
        return costs

    def marks(self, role: str) -> Tensor | None:
        if f"{role}_marks" not in self.arrays:
            return None
        marks = self.by_row(role, "marks", "iu")
        if not (marks & MAIN).any():
            raise EexitError(f"{self.arrays[f'{role}_marks'].name} marks no row as one of the main sample.")
        return torch.from_numpy(marks.astype(np.uint8))

    def label_names(self, n_labels: int) -> tuple[str, ...]:
        if "label_names" not in self.arrays:
            return tuple(map(str, range(n_labels)))
        names = self.read("label_names", "Uiub", (n_labels,), "one for each label").astype(str).tolist()
        if len(set(names)) < n_labels:
            raise EexitError(f"{self.arrays['label_names'].name} holds the same name twice.")
        return tuple(names)


def check_kind(array: Array | BinaryLogits, kinds: str) -> None:
    if array.dtype.kind not in kinds:
        raise EexitError(f"{array.name} holds {array.dtype} values, and it must hold {KINDS[kinds]}.")


def open_arrays(source: Source) -> LogitsReader:
    if isinstance(source, Mapping):
        return LogitsReader(memory_arrays(source), "The mapping of arrays")
    return LogitsReader(stored_arrays(Path(source)), str(source))


def read_scope(source: Source) -> Scope | None:
    """What the run that wrote these logits knew of their rows. None for logits from elsewhere."""
    reader = open_arrays(source)
    if "scope" not in reader.arrays:
        return None
    try:
        return Scope.model_validate_json(str(reader.read("scope", "Uiub", (), "one text")))
    except ValidationError as error:
        raise EexitError(f"{reader.arrays['scope'].name} is not as eexit wrote it. Leave it out.") from error


def read_outputs(source: Source) -> tuple[dict[str, ExitOutputs], tuple[str, ...]]:
    """Each role's outputs, and the label names. The logits stay where they are until they are iterated."""
    reader = open_arrays(source)
    _, n_exits, n_labels = reader.logits("calibration").shape
    if ignored := [name for name in reader.arrays if name not in KNOWN]:
        logger.warning(
            "%s holds arrays that eexit does not read: %s.", reader.origin, ", ".join(ignored[:12])
        )
    names, outputs = reader.label_names(n_labels), {}
    for role in FILE_ROLES:
        if any(f"{role}_{part}" in reader.arrays for part in ROLE_ARRAYS):
            logits, labels = reader.logits(role), reader.labels(role, n_labels)
            rows, costs = reader.rows(role, len(labels)), reader.costs(role, len(labels), n_exits)
            outputs[role] = ExitOutputs(
                logits.name,
                logits,
                labels,
                rows,
                costs,
                names,
                reader.marks(role),
                truths=reader.truths(role, n_labels),
                own_last_exit=reader.own_last_exit,
            )
    return outputs, names


def small_arrays(outputs: Mapping[str, ExitOutputs], label_names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    costs = outputs["calibration"].costs
    yield from {"label_names": list(label_names), "depths": costs.depths, "n_blocks": costs.n_blocks}.items()
    yield "head_costs", costs.heads
    if outputs["calibration"].own_last_exit:
        yield "own_last_exit", True
    if costs.first_pass:
        yield "first_pass", True
    for role, rows in outputs.items():
        yield f"{role}_labels", rows.labels
        yield f"{role}_unseen", rows.labels == UNSEEN
        yield f"{role}_keys", rows.rows.keys
        yield f"{role}_costs", rows.costs.backbone.expand(len(rows), -1)
        yield f"{role}_full_costs", rows.costs.full.expand(len(rows))
        if rows.costs.row_heads is not None:
            yield f"{role}_head_costs", rows.costs.row_heads.expand(len(rows), -1)
        if rows.truths is not None:
            yield f"{role}_truths", rows.truths
        if rows.marks is not None:
            yield f"{role}_marks", rows.marks
        if rows.rows.strangeness is not None:
            yield f"{role}_strangeness", rows.rows.strangeness
        if rows.rows.groups is not None:
            yield f"{role}_groups", list(rows.rows.groups)


def write_outputs(
    path: Path, outputs: Mapping[str, ExitOutputs], label_names: Sequence[str], scope: Scope | None = None
) -> None:
    """Write a file from which `read_outputs` gives the same outputs back."""
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for role, rows in outputs.items():
            parts = map(as_numpy, rows.logits.split(rows.chunk_rows))
            write_array(archive, f"{role}_logits", tuple(rows.logits.shape), parts)
        described = [("scope", scope.model_dump_json())] if scope else []
        for name, value in (*small_arrays(outputs, label_names), *described):
            values = as_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
            write_array(archive, name, values.shape, [values])


SUM_TOLERANCE = 0.02
"""Wide enough for probabilities that were rounded to bfloat16."""
LEAST_ROWS = 9
"""With fewer, logits may lie between 0 and 1 by chance."""


def screen(outputs: Mapping[str, ExitOutputs], refuse_repeats: bool = True) -> None:
    """Refuse NaN, probabilities in place of logits, and calibration rows that are another role's again."""
    for rows in outputs.values():
        refuse_probabilities(rows)
    calibration = outputs["calibration"]
    for role in ("train", "design") if refuse_repeats else ():
        if role in outputs and same_rows(outputs[role], calibration):
            raise EexitError(
                f"{outputs[role].name} is the same as {calibration.name}, wholly or mostly. Rows that "
                f"make the choices cannot also calibrate them. Give other {role} rows, or none."
            )


def looks_like_probabilities(logits: Tensor) -> Tensor:
    """[exits] bool: in every row the values are at least 0 and add up to 1."""
    return (logits.amin((0, 2)) >= 0) & (
        (logits.sum(-1, dtype=torch.float32) - 1).abs() <= SUM_TOLERANCE
    ).all(0)


def within_unit_interval(logits: Tensor) -> Tensor:
    """[exits] bool: every value is from 0 to 1, as after a sigmoid."""
    return (logits.amin((0, 2)) >= 0) & (logits.amax((0, 2)) <= 1)


def refuse_probabilities(outputs: ExitOutputs) -> None:
    one_column = isinstance(outputs.logits, BinaryLogits)
    softmax, sigmoid = torch.ones(2, outputs.n_exits, dtype=torch.bool)
    for chunk in outputs:  # Iterating also checks every row for NaN.
        if softmax.any() or sigmoid.any():
            softmax &= looks_like_probabilities(chunk.logits)
            sigmoid &= within_unit_interval(chunk.logits.diff() if one_column else chunk.logits)
    if softmax.any():
        where = "" if softmax.all() else f" at exit {int(softmax.nonzero()[0]) + 1}"
        raise EexitError(
            f"{outputs.name} holds probabilities{where}: every row is at least 0 and adds up to 1. "
            "Pass logits, or the logarithm of the probabilities."
        )
    if sigmoid.all() and len(outputs) >= LEAST_ROWS:
        raise EexitError(
            f"{outputs.name} seems to hold probabilities: every value is from 0 to 1. Pass the logits from "
            "before the sigmoid. If these are logits, subtract 1 from all of them."
        )


def logit_keys(outputs: ExitOutputs) -> Tensor | None:
    """Hashes that stand in for the rows' inputs. None if the logits are so coarse that rows tie by chance."""
    first = next(iter(outputs)).logits
    distinct = first.flatten(1).unique(dim=0)
    fine = len(distinct.unique()) >= max(LEAST_ROWS, min(distinct.numel() / 4, 1000))
    return outputs.gather(row_hashes) if fine and first[0].numel() > 2 else None
