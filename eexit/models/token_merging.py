"""A cheap pass over a ViT, in which each block merges similar tokens (Bolya et al., arXiv 2210.09461).

Between attention and the feed-forward, the tokens are dealt alternately into two sets. Each of the first is
matched with the one of the second whose key is most like its own. The best matches become weighted means.

Three things differ from the paper, since a threshold cannot catch labels that change with confidence. The
first blocks merge nothing. Keys are compared whole, and not as means over the heads. A match counts as worse
the more the class token attends to both of its tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn


def merging_blocks(n_blocks: int) -> int:
    """How many of the blocks merge tokens: all but the first sixth."""
    return n_blocks - n_blocks // 6


def merge_schedule(count: int, n_blocks: int) -> list[int]:
    return [0] * (n_blocks - merging_blocks(n_blocks)) + [count] * merging_blocks(n_blocks)


@dataclass(frozen=True)
class BlockParts:
    """A ViT's block, taken apart. All tensors are [rows, tokens, width]."""

    heads: int
    project: Callable[[Tensor], Sequence[Tensor]]
    """From the block's input to the queries, keys and values."""
    output: Callable[[Tensor], Tensor]
    """From the attended values to what is added to the input."""
    feed: Callable[[Tensor], Tensor]
    """From that sum to what is added to it."""


@dataclass(frozen=True)
class MergedTokens:
    values: Tensor
    """[rows, tokens, width]."""
    sizes: Tensor
    """[rows, tokens] float32: how many of the original tokens each one stands for."""
    places: Tensor
    """[rows, original tokens]: the token that each has become part of."""
    protected: int
    """How many leading tokens are never merged, such as the class token."""

    @classmethod
    def of(cls, values: Tensor, protected: int) -> Self:
        sizes = torch.ones_like(values[..., 0], dtype=torch.float32)
        return cls(values, sizes, sizes.long().cumsum(1) - 1, protected)

    def unmerged(self) -> Tensor:
        """[rows, original tokens, width], so that any pooling weights a token by its size."""
        return take(self.values, self.places)

    def through(self, block: BlockParts, count: int) -> Self:
        """Run one block, which merges `count` tokens, or half of them if that is fewer."""
        queries, keys, values = (
            part.unflatten(-1, (block.heads, -1)).transpose(1, 2) for part in block.project(self.values)
        )
        weights = self.sizes.log()[:, None, None].to(queries.dtype)  # A token counts as all that it holds.
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, weights)
        tokens = self.plus(block.output(mixed.transpose(1, 2).flatten(2)))
        if count := min(count, (self.values.shape[1] - self.protected) // 2):
            asking = queries[:, :, :1] if self.protected else queries.mean(2, keepdim=True)
            scores = asking @ keys.transpose(2, 3) * keys.shape[-1] ** -0.5 + weights
            attention = scores.float().softmax(-1).mean(1)[:, 0]
            tokens = tokens.merged(keys.transpose(1, 2).flatten(2).float(), attention, count)
        return tokens.plus(block.feed(tokens.values))

    def plus(self, change: Tensor) -> Self:
        return type(self)(self.values + change, self.sizes, self.places, self.protected)

    def merged(self, keys: Tensor, attention: Tensor, count: int) -> Self:
        """With `count` tokens fewer: what is left of the first set, and then the second set."""
        first, n_tokens = self.protected, self.values.shape[1]
        keys = nn.functional.normalize(keys[:, first:], dim=-1)
        neglect = attention[:, first:].reciprocal()
        stakes = (neglect[:, ::2, None] + neglect[:, None, 1::2]).rsqrt()
        likeness, partners = ((keys[:, ::2] @ keys[:, 1::2].transpose(1, 2) - 1) * stakes).max(-1)
        chosen = likeness.topk(count).indices
        sources, targets = first + 2 * chosen, first + 1 + 2 * partners.gather(1, chosen)  # [rows, count]
        numbers = torch.arange(n_tokens, device=keys.device).expand_as(self.sizes)
        ends = numbers.scatter(1, sources, targets)
        groups = (numbers - first).clamp(min=0) % 2 + 2 * (ends != numbers)
        kept = (numbers + n_tokens * groups).topk(n_tokens - count, largest=False).indices
        # A product with these adds in a fixed order, which a scatter on a GPU does not.
        added = (kept[..., None] == targets[:, None]) * self.sizes.gather(1, sources)[:, None]
        sizes = self.sizes.gather(1, kept)
        totals = sizes + added.sum(-1)
        own, shares = ((part / totals[..., None]).to(self.values.dtype) for part in (sizes[..., None], added))
        values = take(self.values, kept) * own + shares @ take(self.values, sources)
        renumbered = torch.zeros_like(ends).scatter(1, kept, numbers[:, : n_tokens - count])
        return type(self)(values, totals, renumbered.gather(1, ends.gather(1, self.places)), first)


def take(values: Tensor, places: Tensor) -> Tensor:
    """Each row's tokens at its own places."""
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[-1]))
