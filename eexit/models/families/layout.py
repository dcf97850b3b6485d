"""What an entry in the table of families says, and the steps that several entries share.

In these functions `base` is transformers' bare model, and `model` is its classifier.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Hidden
from eexit.models.token_merging import BlockParts

Views = dict[str, list[Tensor]]
"""By a `Decoder`'s name for a weight: pieces [..., columns] whose rows, joined in order, make it."""


def plain_embed(base: Any, inputs: dict[str, Any]) -> Tensor:
    return base.embeddings(**inputs)


def plain_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    return block(hidden.values)


def first_and_mean(hidden: Hidden) -> Tensor:
    return torch.cat([hidden.values[:, 0], hidden.mean()], dim=-1)


@dataclass(frozen=True)
class Head:
    """Where a family's classifier keeps its head."""

    output: str
    """The name of its last linear layer."""
    features: Callable[[Any, Hidden], Tensor]
    """From the classifier and the last block's activations to what that layer reads."""
    last_block: Callable[[Any, Hidden], Tensor] | None = None
    """A block's activations [rows, 1, width] for the one token that the head reads, if it reads only one."""


@dataclass(frozen=True)
class Generation:
    """How a causal family's weights fill a `Decoder`. Views copy them in either direction."""

    settings: Callable[[Any], dict[str, Any]]
    """From `base` to the fields of its `Architecture` that differ between families."""
    block: Callable[[Any, Any], Views]
    """From a block and the configuration to the views of its weights."""
    places: str | None = None
    """The name of its table of learned positions, if it has one."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to run one kind of transformers model a block at a time. Names are of modules in `base`."""

    title: str
    modality: Literal["text", "image"]
    blocks: str | Callable[[Any], Sequence[nn.Module]]
    """The name of the list of blocks. Where blocks are grouped in stages, a function that lists them."""
    head: Head
    embed: Callable[[Any, dict[str, Any]], Tensor] = plain_embed
    """From `base` and the arguments of its forward pass, less the mask, to the first block's input."""
    call: Callable[[Any, Any, int, Hidden], Tensor] = plain_call
    """Runs a block, given `base`, the block, its index and its input."""
    norm: str | None = None
    """The norm between the last block and the model's `last_hidden_state`."""
    summary: Callable[[Hidden], Tensor] = first_and_mean
    """[rows, features]: what a new head reads, from activations after that norm."""
    setup: Callable[[Any], None] | None = None
    """Runs once on `base`, to refuse its settings or to give it tables that `call` reads."""
    parts: Callable[[Any], BlockParts] | None = None
    """Takes a block apart, in the families whose tokens can merge."""
    generation: Generation | None = None
    """Given for the causal families."""

    def blocks_of(self, base: Any) -> Sequence[nn.Module]:
        return base.get_submodule(self.blocks) if isinstance(self.blocks, str) else self.blocks(base)

    def fits(self, base: Any) -> bool:
        """Whether the model has its blocks and its norm where this family has them."""
        try:
            return len(self.blocks_of(base)) > 0 and base.get_submodule(self.norm or "") is not None
        except (AttributeError, TypeError, ValueError):
            return False


def key_mask(hidden: Hidden) -> Tensor | None:
    """[rows, 1, 1, tokens] bool, as scaled dot-product attention takes it. None when nothing is padded."""
    mask = hidden.mask
    return None if mask is None else mask[:, None, None]


def positions(hidden: Hidden) -> Tensor:
    return torch.arange(hidden.values.shape[1], device=hidden.values.device)


def distances(hidden: Hidden) -> Tensor:
    """[tokens, tokens]: how far each query comes after each key."""
    places = positions(hidden)
    return places[:, None] - places


FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


def check_rotary(base: Any) -> None:
    """Refuse rotary positions that change with the longest row of a batch."""
    kinds = base.rotary_emb.rope_type
    for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
        if kind not in FIXED_ROTARY_TYPES:
            raise EexitError(f"Rotary positions of type {kind} are not supported.")


def attend(query: Tensor, keys: Tensor, values: Tensor, heads: int, mask: Tensor | None) -> Tensor:
    """One token's attention: `query` is [rows, 1, width], and `mask` [rows, tokens] marks the real tokens."""
    query, keys, values = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query, keys, values))
    mixed = nn.functional.scaled_dot_product_attention(
        query, keys, values, None if mask is None else mask[:, None, None]
    )
    return mixed.transpose(1, 2).flatten(2)
