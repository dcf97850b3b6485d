"""A decoder-only transformer, written once for every family: its shape, its block and the whole."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict
from tokenizers import Tokenizer
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    n_blocks: int
    width: int
    inner: int
    vocabulary: int
    context: int
    heads: int
    key_heads: int
    head_width: int
    attention_scales: tuple[float, ...]
    """One a block."""
    norm: Literal["layer", "rms"]
    epsilon: float
    activation: str
    gated: bool = False
    parallel: bool = False
    """Whether the MLP reads the block's input, and not the result of attention."""
    attention_bias: bool = True
    output_bias: bool | None = None
    """Of attention's last projection; by default as `attention_bias`."""
    mlp_bias: bool = True
    head_norms: bool = False
    """Whether each head's queries and keys are normalised."""
    tied: bool
    frequencies: tuple[float, ...] = ()
    """Of the rotary positions. With none, positions are learned."""
    rotary_scale: float = 1.0
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    start_token: int | None
    end_tokens: tuple[int, ...]


class Rotation(NamedTuple):
    """Rotary positions: each coordinate mixes with its partner. `sin` carries the sign."""

    cos: Tensor  # [rows or 1, 1, tokens, head_width]
    sin: Tensor
    partners: Tensor  # [head_width]

    def __call__(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads[..., self.partners], self.sin).to(heads.dtype)


class Rotary(nn.Module):
    """Coordinate i turns with i + len(frequencies). Those past both halves stay as they are."""

    speeds: Tensor
    gains: Tensor
    partners: Tensor

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        half, rest = len(shape.frequencies), shape.head_width - 2 * len(shape.frequencies)
        tables = {
            "speeds": [-value for value in shape.frequencies] + [*shape.frequencies] + [0.0] * rest,
            "gains": [shape.rotary_scale] * 2 * half + [1.0] * rest,
            "partners": [*range(half, 2 * half), *range(half), *range(2 * half, shape.head_width)],
        }
        for name, values in tables.items():
            self.register_buffer(name, torch.tensor(values, device="cpu"), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        angles = torch.atleast_2d(positions)[:, None, :, None] * self.speeds
        return Rotation(angles.cos() * self.gains, angles.sin() * self.gains, self.partners)


def make_norm(shape: Architecture) -> nn.Module:
    return (nn.LayerNorm if shape.norm == "layer" else nn.RMSNorm)(shape.width, eps=shape.epsilon)


class Block(nn.Module):
    """States are [rows, tokens, width]. Queries, keys and values are [rows, heads, tokens, head_width]."""

    def __init__(self, shape: Architecture, index: int) -> None:
        super().__init__()
        self.shape, self.scale = shape, shape.attention_scales[index]
        self.activation = ACTIVATIONS[shape.activation]
        attended, keyed = shape.heads * shape.head_width, shape.key_heads * shape.head_width
        self.attention_norm, self.mlp_norm = make_norm(shape), make_norm(shape)
        self.query = nn.Linear(shape.width, attended, shape.attention_bias)
        self.key_value = nn.Linear(shape.width, 2 * keyed, shape.attention_bias)
        self.query_norm = nn.RMSNorm(shape.head_width, shape.epsilon) if shape.head_norms else None
        self.key_norm = nn.RMSNorm(shape.head_width, shape.epsilon) if shape.head_norms else None
        output_bias = shape.attention_bias if shape.output_bias is None else shape.output_bias
        self.output = nn.Linear(attended, shape.width, output_bias)
        self.up = nn.Linear(shape.width, shape.inner * (1 + shape.gated), shape.mlp_bias)
        self.down = nn.Linear(shape.inner, shape.width, shape.mlp_bias)

    def forward(self, hidden: Tensor, rotation: Rotation | None) -> Tensor:
        return self.finish(hidden, self.attend(*self.project(hidden, rotation), causal=True))

    def project(self, hidden: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        normed = self.attention_norm(hidden)
        queries = self.split(self.query(normed))
        queries = queries if self.query_norm is None else self.query_norm(queries)
        return rotation(queries) if rotation else queries, *self.keys_and_values(normed, rotation)

    def keys_and_values(self, normed: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        keys, values = self.split(self.key_value(normed)).chunk(2, dim=1)
        keys = keys if self.key_norm is None else self.key_norm(keys)
        return rotation(keys) if rotation else keys, values

    def split(self, joined: Tensor) -> Tensor:
        return joined.view(*joined.shape[:2], -1, self.shape.head_width).transpose(1, 2)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        dropout = self.shape.attention_dropout if self.training else 0.0
        grouped = self.shape.key_heads != self.shape.heads
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, causal, scale=self.scale, enable_gqa=grouped
        )

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        mixed = hidden + self.drop(self.output(attended.transpose(1, 2).flatten(2)))
        return mixed + self.drop(self.mlp(self.mlp_norm(hidden if self.shape.parallel else mixed)))

    def mlp(self, normed: Tensor) -> Tensor:
        if not self.shape.gated:
            return self.down(self.activation(self.up(normed)))
        gate, inner = self.up(normed).chunk(2, dim=-1)
        return self.down(self.activation(gate) * inner)

    def drop(self, update: Tensor) -> Tensor:
        return F.dropout(update, self.shape.residual_dropout) if self.training else update


class Decoder(nn.Module):
    """Token ids are [rows, tokens], padded on the right. Attention is causal, so padding needs no mask.

    Positions are [tokens] or [rows, tokens]. `config` is the model's configuration in transformers.
    `warnings`, `trained_labels` and `revisions` are as in `Backbone`.
    """

    warnings: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()
    revisions: Mapping[str, str] = {}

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
        return self.head(self.states(ids))

    def states(self, ids: Tensor) -> Tensor:
        """What the head reads: [rows, tokens, width]."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.embed(ids, positions)
        for index in range(self.n_blocks):
            hidden = self.block(index, hidden, positions)
        return self.norm(hidden)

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
