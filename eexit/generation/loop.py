"""The decoding loop and its parts: kernels, the key-value cache, copying from the context and sampling.

The tokens of a step lie end to end as [1, tokens, width], whichever rows they belong to. So rows may differ
in length, in depth and in how many tokens they bring, and no matrix product sees padding.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eexit.devices import serving
from eexit.generation.settings import GenerateOptions
from eexit.models.decoders import Decoder, ExitDecoder
from eexit.models.decoders.decoder import Block, Rotation

PACKED_FOR_ROWS = 4


class CpuLinear(nn.Module):
    """One row reads the weights by input. Several read a second copy, packed by oneDNN on first use.

    With nn.Linear's layout, two rows take twice as long as one, and checking a draft could never pay.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.detach().T.contiguous().T
        self.bias = None if bias is None else bias.detach()

    @cached_property
    def packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), PACKED_FOR_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.numel() <= inputs.shape[-1]:
            return F.linear(inputs, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def for_decoding(model: ExitDecoder) -> ExitDecoder:
    """The same function, for inference only. The model given is left as it is."""
    shared = [*model.parameters(), model.decoder.tokenizer]
    twin = copy.deepcopy(model, {id(part): part for part in shared}).eval()
    if model.device.type == "cpu" and torch.backends.mkldnn.is_available():
        for parent in list(twin.decoder.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(parent, name, CpuLinear(child.weight, child.bias))
    return twin


Place = tuple[int, int]
"""A token's row in the cache, and its position."""


class Span:
    """Where some tokens belong. Those of one row have consecutive positions, in order."""

    def __init__(self, cache: "Cache", places: Sequence[Place]) -> None:
        self.cache, self.places = cache, places
        self.start, self.end = places[0][1], max(position for _, position in places) + 1
        self.rows, self.positions = torch.tensor(places, device=cache.decoder.device).unbind(1)

    @cached_property
    def rotation(self) -> Rotation | None:
        return self.cache.decoder.rotation(self.positions)

    @cached_property
    def slots(self) -> Tensor:
        """Each token's number among those of its row."""
        first = dict(reversed(self.places))
        return self.rows.new_tensor([position - first[row] for row, position in self.places])

    @cached_property
    def mask(self) -> Tensor:
        """[rows, 1, slots, positions], added to the scores. An unused slot sees position 0."""
        last = self.rows.new_zeros(self.cache.n_rows, int(self.slots.max()) + 1)
        last[self.rows, self.slots] = self.positions
        hidden = torch.arange(self.end, device=last.device) > last[:, None, :, None]
        return torch.where(hidden, -torch.inf, 0.0)


class Cache:
    """Entries past a row's last token are stale. They are masked, and overwritten as the row grows."""

    def __init__(self, decoder: Decoder, n_rows: int, capacity: int) -> None:
        self.decoder, self.blocks, self.n_rows = decoder, decoder.stages, n_rows
        shape = (decoder.n_blocks, n_rows, decoder.shape.key_heads, capacity, decoder.shape.head_width)
        self.keys, self.values = (torch.zeros(shape, device=decoder.device).unbind() for _ in range(2))

    def span(self, places: Sequence[Place]) -> Span:
        return Span(self, places)

    def embed(self, tokens: Sequence[int], span: Span) -> Tensor:
        return self.decoder.embed(span.rows.new_tensor([tokens]), span.positions)

    def run(self, hidden: Tensor, span: Span, start: int, stop: int) -> Tensor:
        """Blocks `start` to `stop - 1`."""
        for index in range(start, stop):
            block = self.blocks[index]
            queries, keys, values = block.project(hidden, span.rotation)
            self.write(index, span, keys, values)
            hidden = block.finish(hidden, self.attend(block, index, span, queries))
        return hidden

    def fill(self, index: int, hidden: Tensor, span: Span) -> None:
        """For tokens that skipped this block: its own keys and values, of the state in which they left."""
        block = self.blocks[index]
        self.write(index, span, *block.keys_and_values(block.attention_norm(hidden), span.rotation))

    def write(self, index: int, span: Span, keys: Tensor, values: Tensor) -> None:
        for stored, new in ((self.keys[index], keys), (self.values[index], values)):
            if self.n_rows == 1:
                stored[:, :, span.start : span.end] = new
            else:
                stored[span.rows, :, span.positions] = new[0].transpose(0, 1)

    def attend(self, block: Block, index: int, span: Span, queries: Tensor) -> Tensor:
        keys, values = self.keys[index][:, :, : span.end], self.values[index][:, :, : span.end]
        if self.n_rows == 1:
            return block.attend(queries, keys, values, span.mask if len(span.places) > 1 else None)
        # Padding the queries is cheaper than copying out the rows of the cache that are in use.
        padded = queries.new_zeros(self.n_rows, queries.shape[1], span.mask.shape[2], queries.shape[3])
        padded[span.rows, :, span.slots] = queries[0].transpose(0, 1)
        return block.attend(padded, keys, values, span.mask)[span.rows, :, span.slots].transpose(0, 1)[None]


ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
"""The lengths of the endings that are looked up."""
CONTESTED_ORDER = 2


class Copy(NamedTuple):
    token: int = 0
    matched: int = 0
    """How many of ORDERS were found. With none, there is nothing to copy."""
    from_prompt: bool = False
    contested: bool = False
    """Whether the last two tokens have been followed by different ones."""


class Copier:
    """An index over `tokens`, a list that its owner goes on extending."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.n_prompt, self.indexed = tokens, len(tokens), 1
        self.followers = dict[tuple[int, ...], int]()
        self.contested = set[tuple[int, ...]]()

    def find(self, drafts: Sequence[int] = ()) -> Copy:
        """For the row's tokens followed by `drafts`, which are not indexed."""
        self.catch_up()
        ending, matched, source = (*self.tokens[-ORDERS[-1] :], *drafts), 0, 0
        for order in ORDERS:
            if order > len(ending) or ending[-order:] not in self.followers:
                break
            matched, source = matched + 1, self.followers[ending[-order:]]
        if not matched:
            return Copy()
        contested = ending[-min(CONTESTED_ORDER, matched) :] in self.contested
        return Copy(self.tokens[source], matched, source < self.n_prompt, contested)

    def catch_up(self) -> None:
        tokens = self.tokens
        for position in range(self.indexed, len(tokens)):
            for order in ORDERS:
                if order <= position:
                    ending = tuple(tokens[position - order : position])
                    before = self.followers.get(ending, position)
                    if order <= CONTESTED_ORDER and tokens[before] != tokens[position]:
                        self.contested.add(ending)
                    self.followers[ending] = position
        self.indexed = len(tokens)


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Draws are made on the CPU, each row's from a generator of its own."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, options: GenerateOptions) -> Self:
        implied = 0.0 if options.top_k is None and options.top_p is None else 1.0
        return cls(
            implied if options.temperature is None else options.temperature, options.top_k, options.top_p
        )

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def probabilities(self, logits: Tensor) -> Tensor:
        """Of logits [vocabulary]: the temperature, then top_k, then top_p, as in transformers."""
        logits = logits.cpu().double()
        logits = (logits - logits.max()) / self.temperature
        if self.top_k is not None and self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        chances = logits.softmax(0)
        return chances if self.top_p is None or self.top_p == 1 else nucleus(chances, self.top_p)

    def choose(self, logits: Tensor, draws: torch.Generator) -> int:
        return best(logits) if self.greedy else draw(self.probabilities(logits), draws)

    def judge(self, logits: Tensor, draft: int, draft_logits: Tensor, draws: torch.Generator) -> int:
        """A token with the law of `choose(logits)`, which is the draft as often as that law allows.

        The draft must have come from `choose(draft_logits)`. See arXiv 2211.17192, algorithm 1.
        """
        if self.greedy:
            return best(logits)
        full, drafted = self.probabilities(logits), self.probabilities(draft_logits)
        if uniform(draws) * drafted[draft] < full[draft]:
            return draft
        shortfall = (full - drafted).clamp(min=0)
        return draw(shortfall if shortfall.any() else full, draws)


def nucleus(chances: Tensor, mass: float) -> Tensor:
    """The fewest likeliest tokens that reach this mass. Those too rare to be among them are not sorted."""
    tokens = (chances >= (1 - mass) / len(chances)).nonzero()[:, 0]
    ordered, order = chances[tokens].sort(descending=True)
    kept = tokens[order[ordered.cumsum(0) - ordered < mass]]
    return torch.zeros_like(chances).index_copy(0, kept, chances[kept] / chances[kept].sum())


def best(logits: Tensor) -> int:
    return int(logits.max(0).indices)


def uniform(draws: torch.Generator) -> Tensor:
    return torch.rand((), dtype=torch.float64, generator=draws)


def draw(weights: Tensor, draws: torch.Generator) -> int:
    totals = weights.cumsum(0)
    return int(torch.searchsorted(totals, (1 - uniform(draws)) * totals[-1]))


Stop = Literal["end", "max_new_tokens", "context"]
PROMPT_CHUNK = 256
GREEDY = Sampling()


class Row:
    """One prompt and what has followed it. The cache holds every token but the last."""

    def __init__(self, index: int, prompt: Sequence[int], limit: int, seed: int) -> None:
        self.index, self.tokens, self.n_prompt, self.limit = index, list(prompt), len(prompt), limit
        self.copier, self.draws = Copier(self.tokens), torch.Generator().manual_seed(seed)
        self.depths = list[int]()
        self.drafted = self.accepted = 0
        self.stop: Stop | None = None

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.n_prompt :]

    @property
    def remaining(self) -> int:
        return self.limit - len(self.depths)

    def place(self, ahead: int = 0) -> Place:
        """That of its last token, or of the token so far past it."""
        return self.index, len(self.tokens) - 1 + ahead


class Decoding:
    """One batch of prompts. Row i draws from the seed plus i, so no row depends on the others."""

    def __init__(
        self,
        model: ExitDecoder,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling = GREEDY,
        seed: int = 0,
    ) -> None:
        self.model, self.decoder, self.sampling = model, model.decoder, sampling
        self.max_new_tokens, self.n_blocks = max_new_tokens, model.decoder.n_blocks
        self.rows = [
            Row(index, prompt, min(max_new_tokens, self.decoder.context + 1 - len(prompt)), seed + index)
            for index, prompt in enumerate(prompts)
        ]
        capacity = max(row.n_prompt + row.limit - 1 for row in self.rows)
        self.cache = Cache(self.decoder, len(self.rows), capacity)

    def steps(self) -> Iterator[None]:
        """Yields whenever rows have grown. The first token always comes from the full model."""
        step = self.read_prompts
        while rows := [row for row in self.rows if row.stop is None]:
            self.advance(step, rows)
            step = self.step
            yield

    def advance(self, step: Callable[[list[Row]], None], rows: list[Row]) -> None:
        with serving(self.model.device), torch.inference_mode():
            step(rows)

    def finish(self) -> Self:
        for _ in self.steps():
            pass
        return self

    def read_prompts(self, rows: list[Row]) -> None:
        last = dict[int, Tensor]()
        for first in range(0, max(row.n_prompt for row in rows), PROMPT_CHUNK):
            chunk = range(first, first + PROMPT_CHUNK)
            places = [(row.index, position) for row in rows for position in chunk if position < row.n_prompt]
            span = self.cache.span(places)
            hidden = self.cache.embed([self.rows[row].tokens[position] for row, position in places], span)
            hidden = self.cache.run(hidden, span, 0, self.n_blocks)
            ends = {row: number for number, (row, _) in enumerate(places)}
            last |= zip(ends, hidden[0, list(ends.values())], strict=True)
        self.emit(rows, self.logits(torch.stack([last[row.index] for row in rows])), self.n_blocks)

    def step(self, rows: list[Row]) -> None:
        hidden, span = self.enter(rows)
        self.emit(rows, self.logits(self.cache.run(hidden, span, 0, self.n_blocks)[0]), self.n_blocks)

    def enter(self, rows: list[Row]) -> tuple[Tensor, Span]:
        span = self.cache.span([row.place() for row in rows])
        return self.cache.embed([row.tokens[-1] for row in rows], span), span

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.head(self.decoder.norm(hidden))

    def emit(self, rows: Sequence[Row], logits: Tensor, depth: int) -> None:
        for row, own in zip(rows, logits, strict=True):
            self.append(row, self.sampling.choose(own, row.draws), depth)

    def append(self, row: Row, token: int, depth: int) -> None:
        row.tokens.append(token)
        row.depths.append(depth)
        if token in self.decoder.shape.end_tokens:
            row.stop = "end"
        elif not row.remaining:
            row.stop = "max_new_tokens" if row.limit == self.max_new_tokens else "context"
