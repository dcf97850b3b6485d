"""Exit outputs: all that the statistics ever see of a model and its data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Protocol, Self

import torch
from torch import Tensor

from eexit.errors import EexitError
from eexit.progress import progress

CHUNK_ELEMENTS = 2**20

MAIN, SECOND, LEAKED, BY_ROW = 1, 2, 4, 8
"""The bits of a held-out row's mark, which says in which samples of its role the row is.

Repeated inputs may be real traffic or copies, and each reading needs its own sample: MAIN and SECOND. A
LEAKED row of the second has an input that fitted the model, and counts as a miss. BY_ROW is for data in
clusters: it marks a sample of all their rows, where MAIN has one row of each.
"""


@dataclass(frozen=True)
class Rows:
    """What a rule may know about rows besides their logits. Never their labels."""

    keys: Tensor
    """[rows] int64 hashes of the inputs. A randomised rule derives its draws from them."""
    groups: Sequence[str] | None = None
    strangeness: Tensor | None = None
    """[rows, exits]: how unlike the train rows each row is, where the model measures that."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        strangeness = None if self.strangeness is None else self.strangeness[rows]
        return type(self)(self.keys[rows], groups, strangeness)

    def select(self, kept: Tensor) -> Self:
        """The rows where `kept` [rows] is true."""
        groups = self.groups and list(compress(self.groups, kept.tolist()))
        return type(self)(
            self.keys[kept], groups, None if self.strangeness is None else self.strangeness[kept]
        )


@dataclass(frozen=True)
class Costs:
    """What each exit costs, in any one unit. A leading size of 1 stands for every row."""

    depths: tuple[int, ...]
    """Blocks run by each exit."""
    n_blocks: int
    """Blocks of the plain full model."""
    backbone: Tensor
    """[rows or 1, exits]: the backbone up to each exit."""
    heads: Tensor
    """[exits]: each head alone."""
    full: Tensor
    """[rows or 1]: the plain full model, with one head."""
    latency: "Costs | None" = None
    """The same in seconds, if they were measured."""
    row_heads: Tensor | None = None
    """[rows or 1, exits]: each head on each row, where that depends on the row. `heads` is then a mean."""
    first_pass: bool = False
    """Whether exit 0 ends a cheap pass over the model, after which the others start again from the embedding.
    The pass counts as that exit's head, so that only a schedule which reads it pays for it."""

    @classmethod
    def cumulative(cls, costs: Sequence[float], depths: Sequence[int] | None = None) -> Self:
        """One cumulative cost an exit, heads included. By default there is an exit after every block."""
        depths = tuple(depths or range(1, len(costs) + 1))
        backbone = torch.tensor([list(costs)], dtype=torch.float64)
        return cls(depths, depths[-1], backbone, torch.zeros_like(backbone[0]), backbone[:, -1])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        latency = None if self.latency is None else self.latency[rows]
        if len(self.full) == 1:
            return replace(self, latency=latency)
        row_heads = None if self.row_heads is None else self.row_heads[rows]
        return replace(
            self, backbone=self.backbone[rows], full=self.full[rows], latency=latency, row_heads=row_heads
        )

    @property
    def heads_by_row(self) -> Tensor:
        """[rows or 1, exits]: each head alone."""
        return self.heads[None] if self.row_heads is None else self.row_heads

    @property
    def sizes(self) -> Tensor:
        """[rows or 1]: a cost that grows with a row's length. Before the first block there may be none."""
        return self.backbone[:, 0] if self.depths[0] or self.first_pass else self.full

    def with_first_pass(self, embedding: float, rest: float) -> Self:
        """The costs with one more exit before the others, at the end of a pass that has these two parts."""

        def after(cost: float, others: Tensor) -> Tensor:
            return torch.nn.functional.pad(others, (1, 0), value=cost)

        return replace(
            self,
            depths=path_depths(self.depths),
            backbone=after(embedding, self.backbone),
            heads=after(rest, self.heads),
            row_heads=None if self.row_heads is None else after(rest, self.row_heads),
            first_pass=True,
        )

    def under(self, schedule: Sequence[int]) -> Self:
        """The costs with the blocks that are run on this schedule, which may leave out the first pass."""
        if not self.first_pass or schedule[0] == 0:
            return self
        return replace(self, depths=without_first_pass(self.depths))

    def with_second_pass(self) -> Self:
        """The costs with one more exit, which runs the whole model again from the input."""
        again = self.depths[-1] - (self.depths[0] if self.first_pass else 0)
        heads = torch.cat([self.heads_by_row, self.heads_by_row[:, -1:]], dim=1)
        return replace(
            self,
            depths=(*self.depths, self.depths[-1] + again),
            backbone=torch.cat([self.backbone, 2 * self.backbone[:, -1:]], dim=1),
            heads=heads.mean(0),
            row_heads=None if self.row_heads is None else heads,
            latency=None,
        )

    def spent(self, schedule: Sequence[int], exits: Tensor) -> Tensor:
        """[rows]: the cost of stopping at `exits`, with every scheduled head on the way."""
        heads = torch.zeros_like(self.heads_by_row)
        heads[:, list(schedule)] = self.heads_by_row[:, list(schedule)]
        table = (self.backbone + heads.cumsum(1)).expand(len(exits), -1)
        return table.gather(1, exits[:, None]).squeeze(1)

    def fractions(self, schedule: Sequence[int]) -> Tensor:
        """[rows or 1, scheduled exits]: the cost of stopping at each, over the full model's."""
        heads = self.heads_by_row[:, list(schedule)].cumsum(1)
        return (self.backbone[:, list(schedule)] + heads) / self.full[:, None]


def path_depths(depths: Sequence[int], taken: bool = True) -> tuple[int, ...]:
    """The blocks run by a first pass and then by each of these exits, if that pass is `taken`."""
    return tuple(depth + depths[-1] * taken for depth in (0, *depths))


def without_first_pass(depths: Sequence[int]) -> tuple[int, ...]:
    """The `path_depths` of rows that leave the first pass out."""
    return tuple(depth - depths[0] for depth in depths)


class StoredLogits(Protocol):
    """Logits [rows, exits, labels] that are read from first row to last, a few at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def split(self, rows: int, /) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class SelectedLogits:
    """Some rows of other logits, which stay where they are."""

    source: Tensor | StoredLogits
    kept: Tensor
    """[the source's rows] bool."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (int(self.kept.sum()), *self.source.shape[1:])

    def split(self, rows: int, /) -> Iterator[Tensor]:
        waiting: list[Tensor] = []
        for part, kept in zip(self.source.split(rows), self.kept.split(rows), strict=True):
            joined = torch.cat([*waiting, part[kept]])
            if len(joined) >= rows:
                yield joined[:rows]
                joined = joined[rows:]
            waiting = [joined] if len(joined) else []
        yield from waiting


@dataclass(frozen=True)
class JoinedLogits:
    """The same rows' logits at some exits and then at others. Both stay where they are."""

    first: Tensor | StoredLogits
    later: Tensor | StoredLogits

    @property
    def shape(self) -> tuple[int, ...]:
        rows, exits, labels = self.later.shape
        return rows, self.first.shape[1] + exits, labels

    def split(self, rows: int, /) -> Iterator[Tensor]:
        return (
            torch.cat(parts, 1) for parts in zip(self.first.split(rows), self.later.split(rows), strict=True)
        )


@dataclass(frozen=True)
class Chunk:
    logits: Tensor  # [rows, exits, labels]
    labels: Tensor  # [rows]
    rows: Rows
    costs: Costs
    leaked: Tensor | None = None  # [rows] bool
    truths: Tensor | None = None  # [rows]

    def worst_if_leaked(self, losses: Tensor, worst: float) -> Tensor:
        """Losses [rows, thresholds], with a leaked row's at their worst at every threshold but the safest."""
        if self.leaked is not None:
            losses[self.leaked, 1:] = worst
        return losses


@dataclass(frozen=True)
class ExitOutputs:
    """One role's logits, labels and costs. Iterating gives chunks small enough for memory."""

    name: str
    """For messages, such as "calibration_logits"."""
    logits: Tensor | StoredLogits
    labels: Tensor
    rows: Rows
    costs: Costs
    label_names: Sequence[str] | None = None
    """For messages and for figures by label; by default the labels are numbered from 0."""
    marks: Tensor | None = None
    """[rows] uint8: the samples that each row is in. Without marks, all rows form the main one."""
    leaked: Tensor | None = None
    """[rows] bool. Iterating rules out these rows' true labels, so that every method misses them."""
    truths: Tensor | None = None
    """[rows]: given where `labels` are a reference model's answers. The true labels, or `UNSEEN` for none."""
    own_last_exit: bool = False
    """Whether the last exit is the checkpoint's own head."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def n_exits(self) -> int:
        return self.logits.shape[1]

    @property
    def n_labels(self) -> int:
        return self.logits.shape[2]

    @property
    def chunk_rows(self) -> int:
        return max(1, CHUNK_ELEMENTS // (self.n_exits * self.n_labels))

    def __iter__(self) -> Iterator[Chunk]:
        size = self.chunk_rows
        parts, count = self.logits.split(size), math.ceil(len(self) / size)
        bar = (
            progress(parts, total=count, desc="reading logits", unit="part", delay=2) if count > 1 else parts
        )
        for number, logits in enumerate(bar):
            rows = slice(number * size, (number + 1) * size)
            check_logits(logits, self.name, rows.start)
            labels = self.labels[rows]
            leaked = None if self.leaked is None else self.leaked[rows]
            if leaked is not None:
                ruled_out = leaked[:, None] & (labels[:, None] == torch.arange(self.n_labels))
                logits = logits.masked_fill(ruled_out[:, None], -torch.inf)
            truths = None if self.truths is None else self.truths[rows]
            yield Chunk(logits, labels, self.rows[rows], self.costs[rows], leaked, truths)

    def under(self, schedule: Sequence[int]) -> Self:
        """The outputs with `Costs.under` this schedule."""
        return replace(self, costs=self.costs.under(schedule))

    def marked(self, bit: int) -> Tensor:
        """[rows] bool: the rows whose mark has this bit."""
        return torch.full((len(self),), bit == MAIN) if self.marks is None else (self.marks & bit) > 0

    def select(self, kept: Tensor) -> Self:
        """The rows where `kept` [rows] is true, without marks. No logits are copied."""
        if kept.all():
            return replace(self, marks=None)
        return replace(
            self,
            logits=SelectedLogits(self.logits, kept),
            labels=self.labels[kept],
            rows=self.rows.select(kept),
            costs=self.costs[kept],
            marks=None,
            truths=None if self.truths is None else self.truths[kept],
        )

    @property
    def main(self) -> Self:
        """The sample that the role's figures are about."""
        return self if self.marks is None else self.select(self.marked(MAIN))

    @property
    def second(self) -> Self | None:
        """The sample for the other reading of repeated inputs, if the role has one."""
        kept = self.marked(SECOND)
        return replace(self.select(kept), leaked=self.marked(LEAKED)[kept]) if kept.any() else None

    def gather(self, per_row: Callable[[Chunk], Tensor]) -> Tensor:
        """Join a small result [rows, ...] over the chunks.

        It is allocated once: small tensors kept between large freed ones would fragment the heap.
        """
        results = map(per_row, self)
        first = next(results)
        joined = first.new_empty((len(self), *first.shape[1:]))
        for part, result in zip(joined.split(self.chunk_rows), chain([first], results), strict=True):
            part.copy_(result)
        return joined


def check_logits(logits: Tensor, name: str, first_row: int = 0) -> None:
    """Refuse logits that have no softmax. A single -inf is fine: it rules that label out."""
    broken = ~logits.amax(-1).isfinite()
    if broken.any():
        row = first_row + int(broken.nonzero()[0, 0])
        raise EexitError(f"{name}: row {row} holds NaN, +inf or only -inf, so it has no probabilities.")


HASHED_VALUES = 512


def row_hashes(chunk: Chunk) -> Tensor:
    values = chunk.logits.flatten(1)
    sample = values[:, :: max(1, values.shape[1] // HASHED_VALUES)].float().numpy()
    return torch.tensor(
        [hash((row.tobytes(), label)) for row, label in zip(sample, chunk.labels.tolist(), strict=True)]
    )


def same_rows(first: ExitOutputs, second: ExitOutputs, among: Tensor | slice = slice(None)) -> bool:
    """Whether the roles are equal, or one is mostly a copy of rows of the other, in any order.

    Saturated or coarse logits tie by chance, so only rows that are unique within their own role count.
    `among` limits the first role to the rows that are not already known to be repeats.
    """
    hashes = [first.gather(row_hashes)[among], second.gather(row_hashes)]
    singles = [values[counts == 1] for values, counts in (each.unique(return_counts=True) for each in hashes)]
    shared = int(torch.isin(singles[0], singles[1]).sum())
    return torch.equal(hashes[0], hashes[1]) or shared > min(map(len, hashes)) / 2
