"""Labelled rows, as the rest of eexit sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from eexit.inputs import Input, InputKind

if TYPE_CHECKING:  # An exported run reads its input without torch.
    from torch import Tensor

ROLES = ("train", "design", "calibration", "test")


@dataclass(frozen=True)
class Columns:
    """Where the data kept each part of a row. A run stores this, to read later files the same way."""

    kind: InputKind
    inputs: tuple[str, ...]
    label: str
    """Empty if the rows need no labels, and have none."""
    group: str | None = None
    label_ids: bool = False
    """Whether the data's schema numbered the labels, so that a later file may give those numbers."""
    cluster: str | None = None

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Columns:
        return cls(**{**stored, "inputs": tuple(stored["inputs"])})


@dataclass(frozen=True)
class LabelledRows:
    inputs: Sequence[Input]
    """Indexed by integer. Images stay encoded until a batch needs them."""
    labels: Tensor
    """[rows] int64 positions in the label list, or `UNSEEN`."""
    keys: Tensor
    """[rows] int64: `input_key` of each input."""
    origin: str
    """For messages, such as "split 'test'" or "reviews.csv"."""
    groups: Sequence[str] | None = None
    clusters: Tensor | None = None
    """[rows] int64: a hash of each row's cluster. Only the train role has several rows of one."""
    seen: Tensor | None = None
    """[rows] int64: a hash of the tokens or pixels that the model sees, once there is a model."""
    marks: Tensor | None = None
    """[rows] uint8: the samples that each held-out row is in, as in `ExitOutputs`."""
    truths: Tensor | None = None
    """[rows]: given once `labels` are a reference model's answers. The data's own labels, or `UNSEEN`."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, kept: Tensor) -> LabelledRows:
        """The rows at these positions, or where this mask is true."""
        positions = kept.new_ones(len(self)).cumsum(0)[kept].sub(1).tolist()
        tensors = {
            name: getattr(self, name) for name in ("labels", "keys", "clusters", "seen", "marks", "truths")
        }
        return replace(
            self,
            inputs=[self.inputs[row] for row in positions],
            groups=None if self.groups is None else [self.groups[row] for row in positions],
            **{name: values[kept] for name, values in tensors.items() if values is not None},
        )


@dataclass(frozen=True)
class Roles:
    rows: dict[str, LabelledRows]
    """Disjoint, non-empty rows for each of `ROLES`."""
    label_names: tuple[str, ...]
    columns: Columns
    notices: tuple[str, ...] = ()
    test_by_row: LabelledRows | None = None
    """With clusters, a sample of all the rows of the test role's clusters."""
