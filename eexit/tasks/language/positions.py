"""Positions in tokenised documents, the window that a model reads at each, and its exits' states there."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.devices import serving
from eexit.files import atomic
from eexit.models.decoders import ExitDecoder, next_token_costs

BANDS = {"first_quarter": (0.0, 0.25), "middle_half": (0.25, 0.75), "last_quarter": (0.75, 1.0)}
"""Parts of a document's first window, as in table V of arXiv 2604.15764."""


def tokens_key(ids: Tensor) -> int:
    """A signed 64-bit hash of some tokens."""
    digest = hashlib.blake2b(ids.numpy().astype("<i8").data, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(frozen=True)
class Context:
    """What the model reads of the tokens before a position: at most `length` of them."""

    length: int
    start_token: int | None = None
    """A text that begins with it has it at the front of every window."""

    @property
    def stride(self) -> int:
        """A window moves by half its length, so that one pass serves many positions."""
        return max(1, self.length // 2)

    def starts(self, positions: Tensor) -> Tensor:
        return -((self.length - positions).clamp(max=0) // self.stride) * self.stride

    def window(self, tokens: Tensor, start: int, end: int) -> Tensor:
        keeps_first = start and int(tokens[0]) == self.start_token
        return torch.cat([tokens[:1], tokens[start + 1 : end]]) if keeps_first else tokens[start:end]


class WindowBatch(NamedTuple):
    ids: Tensor
    """[windows, tokens], padded on the right."""
    window: Tensor
    """[rows]: which of them each row reads."""
    column: Tensor
    """[rows]: its last token there."""


@dataclass(frozen=True)
class TokenPositions:
    """Rows that each ask for one next token: `documents[document][position]`, read from `start` on."""

    documents: Sequence[Tensor]
    context: Context
    document: Tensor
    start: Tensor
    position: Tensor

    @classmethod
    def at(cls, documents: Sequence[Tensor], context: Context, positions: Tensor) -> Self:
        """From positions [documents, draws], each read as the predictor would read it."""
        document = torch.arange(len(documents)).repeat_interleave(positions.shape[1])
        return cls(documents, context, document, context.starts(positions.flatten()), positions.flatten())

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> Self:
        return replace(
            self, document=self.document[rows], start=self.start[rows], position=self.position[rows]
        )

    def __add__(self, other: Self) -> Self:
        """The rows of both, which must be in the same documents."""
        parts = ("document", "start", "position")
        joined: dict[str, Any] = {
            name: torch.cat([getattr(self, name), getattr(other, name)]) for name in parts
        }
        return replace(self, **joined)

    def spans(self) -> list[list[int]]:
        return torch.stack([self.document, self.start, self.position], 1).tolist()

    @property
    def lengths(self) -> Tensor:
        return self.position - self.start

    @property
    def labels(self) -> Tensor:
        return torch.stack([self.documents[document][end] for document, _, end in self.spans()])

    @property
    def keys(self) -> Tensor:
        """A hash of what each row reads, so that a randomised rule draws alike offline and live."""
        windows = (self.context.window(self.documents[document], *span) for document, *span in self.spans())
        return torch.tensor([tokens_key(ids) for ids in windows])

    def windows(self) -> tuple[Self, Tensor]:
        """The last row of each distinct window, and for every row the number of its window."""
        distinct, window = torch.stack([self.document, self.start], 1).unique(dim=0, return_inverse=True)
        ends = distinct.new_zeros(len(distinct)).scatter_reduce_(0, window, self.position, "amax")
        return replace(self, document=distinct[:, 0], start=distinct[:, 1], position=ends), window

    def batch(self) -> WindowBatch:
        last, window = self.windows()
        ids = [self.context.window(self.documents[document], *span) for document, *span in last.spans()]
        return WindowBatch(pad_sequence(ids, batch_first=True), window, self.lengths - 1)

    def batches(self, most_windows: int, most_tokens: int) -> list[Tensor]:
        """Row numbers, in batches of whole windows of similar length."""
        last, window = self.windows()
        rows = window.argsort(stable=True).split(window.bincount().tolist())
        batches = batches_within(last.lengths, most_windows, most_tokens)
        return [torch.cat([rows[number] for number in batch]) for batch in batches]


def batches_within(lengths: Tensor, most_rows: int, most_tokens: float) -> list[list[int]]:
    """The places of rows of similar length, in batches that keep to both limits."""
    ordered, order = lengths.sort(stable=True)
    batches: list[list[int]] = [[]]
    for length, number in zip(ordered.tolist(), order.tolist(), strict=True):
        if len(batches[-1]) >= max(1, min(most_rows, most_tokens // length)):
            batches.append([])
        batches[-1].append(number)
    return batches


def last_positions(documents: Sequence[Tensor]) -> Tensor:
    """[documents, 1]. A document's positions run from 1, since its first token follows nothing."""
    return torch.tensor([len(tokens) - 1 for tokens in documents])[:, None]


def anywhere(
    documents: Sequence[Tensor], keys: Tensor, context: Context, seed: int, draws: int = 1
) -> TokenPositions:
    """Positions that are each uniform over their document. They depend on its key, its length and the seed.

    Further draws are from the positions that share the first one's window, so they need no further pass.
    """
    last, shares = last_positions(documents), uniform(keys, seed, "position", draws)
    first = 1 + (shares[:, :1] * last).long()
    start = context.starts(first)
    low = torch.where(start > 0, start + context.length - context.stride + 1, 1)
    further = low + (shares[:, 1:] * (last.minimum(start + context.length) - low + 1)).long()
    return TokenPositions.at(documents, context, torch.cat([first, further], 1))


def in_band(
    documents: Sequence[Tensor], keys: Tensor, context: Context, seed: int, draws: int, band: str
) -> TokenPositions:
    low, high = BANDS[band]
    shares = low + (high - low) * uniform(keys, seed, band, draws)
    last = last_positions(documents).clamp(max=context.length)
    return TokenPositions.at(documents, context, 1 + (shares * last).long())


def training_windows(documents: Sequence[Tensor], context: Context, tokens: int | None) -> TokenPositions:
    """The last row of windows that do not overlap. Under a limit, every first window precedes any second."""
    spans = sorted(
        (start, number, min(start + context.length, len(document) - 1))
        for number, document in enumerate(documents)
        for start in range(0, len(document) - 1, context.length)
    )
    start, document, position = torch.tensor(spans).T
    windows = TokenPositions(documents, context, document, start, position)
    if tokens is None:
        return windows
    return windows[windows.lengths.cumsum(0) - windows.lengths < tokens]


def every_position(windows: TokenPositions) -> TokenPositions:
    """All the rows of these windows, window by window."""
    repeated = windows[torch.arange(len(windows)).repeat_interleave(windows.lengths)]
    ends = windows.lengths.cumsum(0).repeat_interleave(windows.lengths)
    return replace(repeated, position=repeated.position - (ends - 1 - torch.arange(len(repeated))))


def covered(windows: TokenPositions) -> list[Tensor]:
    """The part of each document that training windows reach. Documents that they miss come last, and go."""
    spans = groupby(sorted(windows.spans()), key=lambda span: span[0])
    return [windows.documents[number][: max(end for *_, end in own) + 1] for number, own in spans]


PROJECTED_AT_ONCE = 2**23
"""Logits in one product. A chunk alone is too few rows to pay for reading the head."""


@dataclass(frozen=True)
class ProjectedLogits:
    states: Tensor
    head: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.states.shape[:2], len(self.head))

    def split(self, rows: int, /) -> Iterator[Tensor]:
        chunks = max(1, PROJECTED_AT_ONCE // (rows * self.shape[1] * self.shape[2]))
        for block in self.states.split(rows * chunks):
            with serving(self.head.device):
                logits = (block.to(self.head.device) @ self.head.T).cpu()
            yield from logits.split(rows)


@dataclass(frozen=True)
class ExitStates:
    """Rows in the order of their documents, equally many for each."""

    states: Tensor
    """[documents, draws, exits, width]."""
    labels: Tensor
    """[documents, draws], like the rest."""
    keys: Tensor
    lengths: Tensor
    """Tokens read."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, part: slice | tuple[slice, slice]) -> Self:
        return type(self)(**{name: values[part] for name, values in vars(self).items()})

    def outputs(self, model: ExitDecoder, name: str) -> ExitOutputs:
        logits = ProjectedLogits(self.states.flatten(0, 1), model.decoder.head.weight.detach())
        rows, costs = Rows(self.keys.flatten()), next_token_costs(model, self.lengths.flatten())
        return ExitOutputs(f"The logits of the {name} positions", logits, self.labels.flatten(), rows, costs)


def write_states(path: Path, samples: Mapping[str, ExitStates]) -> None:
    tensors = {
        f"{name}.{part}": values.clone(memory_format=torch.contiguous_format)
        for name, sample in samples.items()
        for part, values in vars(sample).items()
    }
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors))


def read_states(path: Path) -> dict[str, ExitStates]:
    tensors = safetensors.torch.load_file(path)
    names = dict.fromkeys(name.rpartition(".")[0] for name in tensors)
    return {
        name: ExitStates(*(tensors[f"{name}.{part.name}"] for part in fields(ExitStates))) for name in names
    }
