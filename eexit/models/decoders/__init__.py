"""A causal language model with exits, and what they give for the next token. transformers is imported only
to convert a model.
"""

from collections.abc import Iterator, Sequence
from itertools import dropwhile

import torch
import torch.nn.functional as F
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn

from eexit.conformal.outputs import Costs
from eexit.errors import EexitError
from eexit.models.backbone import ModelSettings
from eexit.models.decoders.decoder import Decoder

DEFAULT_EXITS = 4


class Adapter(nn.Linear):
    """A linear correction to an exit's state, read from the block's output at unit scale. It starts at 0."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(F.rms_norm(hidden, hidden.shape[-1:], eps=1e-6))


class ExitDecoder(nn.Module):
    """`depths` counts blocks from 1 and always ends with the last, which is the model itself."""

    def __init__(self, decoder: Decoder, exits: Sequence[int] | None = None, adapters: bool = True) -> None:
        super().__init__()
        self.decoder, self.depths = decoder, exit_depths(decoder.n_blocks, exits)
        self.adapters = nn.ModuleList(Adapter(decoder.width) for _ in self.depths[:-1] if adapters)
        self.adapters.to(decoder.device)

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    def exit_state(self, exit_index: int, hidden: Tensor) -> Tensor:
        """What the head reads [..., width], from the output of the exit's block."""
        state = self.decoder.norm(hidden)
        adapted = range(len(self.depths))[exit_index] < len(self.adapters)
        return state + self.adapters[exit_index % len(self.depths)](hidden) if adapted else state

    def exit_logits(self, exit_index: int, hidden: Tensor) -> Tensor:
        return self.decoder.head(self.exit_state(exit_index, hidden))

    def at_exits(self, ids: Tensor) -> Iterator[Tensor]:
        """The output [rows, tokens, width] of each exit's block, for ids padded on the right."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.decoder.embed(ids, positions)
        for index in range(self.decoder.n_blocks):
            hidden = self.decoder.block(index, hidden, positions)
            if index + 1 in self.depths:
                yield hidden

    def forward(self, ids: Tensor) -> Tensor:
        """Every exit's state: [rows, tokens, exits, width]."""
        return torch.stack([self.exit_state(*pair) for pair in enumerate(self.at_exits(ids))], dim=2)

    def exit_flops(self, exit_index: int) -> int:
        """Of one token's adapter and head."""
        adapted = range(len(self.depths))[exit_index] < len(self.adapters)
        return self.decoder.head_flops + adapted * 2 * self.decoder.width**2


def exit_depths(n_blocks: int, exits: Sequence[int] | None) -> tuple[int, ...]:
    if exits is None:
        exits = [-(-n_blocks * part // DEFAULT_EXITS) for part in range(1, DEFAULT_EXITS)]
    if not exits or not all(1 <= depth <= n_blocks for depth in exits):
        raise EexitError(f"--model.exits must list blocks from 1 to {n_blocks}; got {list(exits)}.")
    return tuple(sorted({*exits, n_blocks}))


def skip_chances(n_blocks: int, last: float) -> Tensor:
    """LayerSkip's schedule: block j of L is skipped with chance last * (2^(j / (L - 1)) - 1)."""
    return last * (2 ** torch.linspace(0, 1, n_blocks) - 1)


def hidden_at(
    model: ExitDecoder, ids: Tensor, window: Tensor, column: Tensor, layer_dropout: float = 0.0
) -> Tensor:
    """[rows, exits, width]: the output of each exit's block at `ids[window, column]`."""
    decoder, positions = model.decoder, torch.arange(ids.shape[1], device=ids.device)
    hidden, found = decoder.embed(ids, positions), []
    for index, chance in enumerate(skip_chances(decoder.n_blocks, layer_dropout).tolist()):
        output = decoder.block(index, hidden, positions)
        # A skipped block still runs, since DDP needs a gradient for every parameter.
        hidden = hidden.where(torch.rand_like(hidden[:, :1, :1]) < chance, output) if chance else output
        if index + 1 in model.depths:
            found.append(hidden[window, column])
    return torch.stack(found, 1)


def exit_states(model: ExitDecoder, hidden: Tensor) -> Tensor:
    """What the head reads at each exit: [rows, exits, width] -> the same."""
    return torch.stack([model.exit_state(*pair) for pair in enumerate(hidden.unbind(1))], 1)


def next_token_costs(model: ExitDecoder, lengths: Tensor) -> Costs:
    """FLOPs of one set for contexts of these lengths: blocks run on every token, and heads on the last."""
    decoder, tokens = model.decoder, lengths.double()
    block = tokens * decoder.block_flops((tokens + 1) / 2)
    heads = torch.tensor([model.exit_flops(index) for index in range(len(model.depths))], dtype=torch.float64)
    backbone = block[:, None] * torch.tensor(model.depths)
    return Costs(model.depths, decoder.n_blocks, backbone, heads, backbone[:, -1] + heads[-1])


def token_names(decoder: Decoder) -> list[str]:
    """Each token's text as it follows other text. One with no text of its own is "<token ID>".

    Those are parts of a character, rows that only pad the head, and a byte that repeats a later token.
    """
    tokenizer, ids = decoder.tokenizer, range(decoder.vocabulary)
    lead = tokenizer.encode("a", add_special_tokens=False).ids
    skipped = len(tokenizer.decode(lead, skip_special_tokens=False))
    texts = [text[skipped:] for text in tokenizer.decode_batch([[*lead, token] for token in ids], False)]
    owners = {text: token for token, text in enumerate(texts) if text and "\ufffd" not in text}
    return [text if owners.get(text) == token else f"<token {token}>" for token, text in enumerate(texts)]


TEXTS_AT_ONCE = 64


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Tensor]:
    """Each text's tokens, with what the tokenizer puts before a text, and not what it puts after one."""
    for first in range(0, len(texts), TEXTS_AT_ONCE):
        yield from map(unfinished, tokenizer.encode_batch(list(texts[first : first + TEXTS_AT_ONCE])))


def unfinished(encoding: Encoding) -> Tensor:
    length = len(list(dropwhile(bool, reversed(encoding.special_tokens_mask))))
    return torch.tensor(encoding.ids[:length], dtype=torch.int64)


__all__ = ["Decoder", "ExitDecoder", "load_decoder"]


def load_decoder(settings: ModelSettings) -> Decoder:
    """A causal model in eval mode, checked against transformers' own forward pass."""
    from eexit.models.decoders.stock import load_checked

    return load_checked(settings)
