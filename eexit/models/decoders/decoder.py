"""A causal language model as stages."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from eexit.models.decoders.architecture import Architecture
from eexit.models.decoders.block import Block, Rotary, Rotation, make_norm


class Decoder(nn.Module):
    """Token ids are [rows, tokens], padded on the right. Attention is causal, so padding needs no mask.

    Positions are [tokens] or [rows, tokens]. `config` is the model's configuration in transformers.
    `warnings` and `trained_labels` are as in `Backbone`.
    """

    warnings: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()

    def __init__(
        self, shape: Architecture, weights: dict[str, Tensor], tokenizer: Tokenizer, config: dict[str, Any]
    ) -> None:
        super().__init__()
        self.shape, self.tokenizer, self.config = shape, tokenizer, config
        self.n_blocks, self.width = shape.n_blocks, shape.width
        self.vocabulary, self.context = shape.vocabulary, shape.context
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokens = embedding(shape.vocabulary, shape.width)
        self.places = None if shape.frequencies else embedding(shape.context, shape.width)
        self.rotary = Rotary(shape) if shape.frequencies else None
        with torch.device("meta"):
            self.blocks = nn.ModuleList(Block(shape, index) for index in range(shape.n_blocks))
            self.norm, self.head = make_norm(shape), nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.load_state_dict({"head.weight": weights["tokens.weight"]} | weights, assign=True)
        if shape.tied:
            self.head.weight = self.tokens.weight
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.tokens.weight.device

    @property
    def stages(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        hidden = self.tokens(ids) if self.places is None else self.tokens(ids) + self.places(positions)
        return F.dropout(hidden, self.shape.embedding_dropout, self.training)

    def rotation(self, positions: Tensor) -> Rotation | None:
        return None if self.rotary is None else self.rotary(positions)

    def block(self, index: int, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.blocks[index](hidden, self.rotation(positions))

    def forward(self, ids: Tensor) -> Tensor:
        """Logits [rows, tokens, vocabulary]."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.embed(ids, positions)
        for index in range(self.n_blocks):
            hidden = self.block(index, hidden, positions)
        return self.head(self.norm(hidden))

    def block_flops(self, attended: Any = 0) -> Any:
        """Of one block for a token that attends to so many tokens, itself included: a number or a tensor."""
        shape = self.shape
        attention = 2 * (shape.heads + shape.key_heads) * shape.head_width
        matrices = shape.width * (attention + (2 + shape.gated) * shape.inner)
        return 2 * matrices + 4 * shape.heads * shape.head_width * attended

    @property
    def fill_flops(self) -> int:
        """Of one block's keys and values for one token."""
        return 4 * self.width * self.shape.key_heads * self.shape.head_width

    @property
    def head_flops(self) -> int:
        return 2 * self.width * self.vocabulary

    def stored_weights(self) -> dict[str, Tensor]:
        """What the constructor takes. A tied head is left out."""
        return {name: value.detach() for name, value in self.named_parameters()}


def embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width, device="meta"))
