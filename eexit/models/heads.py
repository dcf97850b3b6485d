"""Exit heads, the pooling in front of them, and output layers whose input has a fixed length."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Backbone, HeadKind, Hidden

MLP_WIDTH = 256
TOKEN_WIDTH, TOKEN_QUERIES = 96, 4
CASCADE_SHARE = 0.3
"""Of the previous exit's logits. It is fixed, since a learned share did worse on held-out rows."""


class Standardise(nn.Module):
    """A fixed shift and scale for each feature. It is the identity until it is fitted."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        """Fit as many of the leading features as are given."""
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        self.mean[: len(mean)] = mean
        # The floor keeps a nearly constant feature from magnifying rounding error.
        self.scale[: len(mean)] = (variance + 0.01 * variance.mean() + 1e-8).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale


class Pooler(nn.Module):
    """BERT's pooler: a dense layer and tanh on the summary token."""

    def __init__(self, width: int, pretrained: nn.Linear | None) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        if pretrained is not None and pretrained.weight.shape == self.dense.weight.shape:
            self.dense.load_state_dict(pretrained.state_dict())

    def forward(self, features: Tensor) -> Tensor:
        return self.dense(features[:, : self.dense.in_features]).tanh()


def make_head(kind: HeadKind, width: int, n_labels: int, dropout: float, backbone: Backbone) -> nn.Sequential:
    layers: list[nn.Module] = [Standardise(width)]
    if kind == "mlp":
        layers += [nn.Linear(width, MLP_WIDTH), nn.GELU()]
        width = MLP_WIDTH
    elif kind == "pooler":
        width = backbone.token_width or width
        layers = [Pooler(width, backbone.pretrained_pooler())]
    output = nn.Linear(width, n_labels)
    nn.init.zeros_(output.bias)
    nn.init.normal_(output.weight, std=0.1 / width**0.5)
    return nn.Sequential(*layers, nn.Dropout(dropout), output)


def kept_head(output: nn.Linear) -> nn.Sequential:
    """A copy of the last layer of a checkpoint's own head."""
    copy = nn.Linear(output.in_features, output.out_features)
    copy.load_state_dict({"bias": torch.zeros(output.out_features)} | output.state_dict())
    return nn.Sequential(copy)


class Heads(nn.Module):
    """All heads together: every exit's features side by side -> logits [rows, exits, labels]."""

    def __init__(self, heads: Sequence[nn.Sequential], widths: Sequence[int], chained: bool = False) -> None:
        super().__init__()
        self.heads, self.widths, self.chained = nn.ModuleList(heads), list(widths), chained

    def __getitem__(self, exit_index: int) -> nn.Module:
        return self.heads[exit_index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.heads)

    def logits(self, exit_index: int, features: Tensor, previous: Tensor | None) -> Tensor:
        """One exit's logits. Chained heads need those of the exit before."""
        own = self.heads[exit_index](features)
        return own.add(previous, alpha=CASCADE_SHARE) if self.chained and previous is not None else own

    def forward(self, features: Tensor) -> Tensor:
        logits: list[Tensor] = []
        for exit_index, part in enumerate(features.split(self.widths, dim=1)):
            logits.append(self.logits(exit_index, part, logits[-1] if logits else None))
        return torch.stack(logits, dim=1)

    def standardise(self, features: Tensor, widths: list[int] | None = None) -> None:
        """Fit the feature scaling of the heads that are still to be trained.

        With `widths`, `features` holds only so many leading features of each head.
        """
        for head, part in zip(self.heads, features.split(widths or self.widths, dim=1), strict=True):
            first = next(head.children())
            if isinstance(first, Standardise) and any(p.requires_grad for p in head.parameters()):
                first.fit(part)

    def start_at_label_shares(self, counts: Tensor, keeps_last: bool) -> None:
        """Set the biases of the new heads that are still to be trained. On centred features, the few steps
        of a small data set could never move them that far.
        """
        odds = counts.log1p() - counts.log1p().mean()
        for exit_index, head in enumerate(list(self)[:-1] if keeps_last else self):
            bias = list(head.children())[-1].get_parameter("bias")
            if bias.requires_grad:
                bias.data.copy_(odds * (1 - CASCADE_SHARE if self.chained and exit_index else 1))


def normalised(hidden: Hidden) -> Tensor:
    """The tokens as a learned pool reads them, each with mean 0 and variance 1."""
    return nn.functional.layer_norm(hidden.values.float(), hidden.values.shape[-1:])


class AttentionPool(nn.Module):
    """One query over the normalised tokens. It starts at zero, which gives their mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        scores = (tokens * self.query).sum(-1)
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        return (scores.softmax(-1)[..., None] * tokens).sum(1)


class TokenPool(nn.Module):
    """A narrow layer on each normalised token, and the weighted means that a few queries take of it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = min(TOKEN_WIDTH, max(TOKEN_QUERIES, width // 4))
        self.layer = nn.Linear(width, narrow)
        self.queries = nn.Linear(narrow, TOKEN_QUERIES, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        tokens = nn.functional.gelu(self.layer(tokens))
        scores = self.queries(tokens).transpose(1, 2)  # [rows, queries, tokens]
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -torch.inf)
        return (scores.softmax(-1) @ tokens).flatten(1)


POOLS: dict[str, type[AttentionPool | TokenPool]] = {"attention": AttentionPool, "tokens": TokenPool}


def make_pool(kind: str, example: Hidden) -> nn.Module:
    if example.values.ndim != 3:
        raise EexitError(f"--model.pooling {kind} needs a backbone with tokens, such as BERT or ViT.")
    return POOLS[kind](example.values.shape[-1])


class TokenHeads(nn.Module):
    """Heads with their learned pools, on a batch from the token cache -> logits [rows, exits, labels]."""

    def __init__(self, pools: nn.ModuleList, heads: Heads, fixed_widths: list[int]) -> None:
        super().__init__()
        self.pools = pools
        self.heads = heads
        self.fixed_widths = fixed_widths

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        parts = list(batch["features"].split(self.fixed_widths, dim=1))
        for index, (pool, tokens) in enumerate(zip(self.pools, batch["tokens"], strict=True)):
            parts[index] = torch.cat([parts[index], pool(tokens.float(), batch["mask"])], dim=1)
        return self.heads(torch.cat(parts, dim=1))


class FixedLength(nn.Linear):
    """Scales its input to a mean square of 1."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.scaled(features))

    def scaled(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(features, dim=-1) * math.sqrt(self.in_features)


def output_layers(heads: Heads) -> list[nn.Linear]:
    return [[layer for layer in head.children() if isinstance(layer, nn.Linear)][-1] for head in heads]


def fix_input_length(heads: Heads) -> None:
    """The weights and their names stay as they are."""
    for head, plain in zip(heads, output_layers(heads), strict=True):
        assert isinstance(head, nn.Sequential)
        head[-1] = FixedLength(plain.in_features, plain.out_features)
        head[-1].load_state_dict(plain.state_dict())


def has_fixed_length(heads: Heads) -> bool:
    return isinstance(output_layers(heads)[0], FixedLength)


def cascade_share(heads: Heads) -> float:
    """How much of the previous exit's logits each exit adds to its own."""
    return CASCADE_SHARE if heads.chained else 0.0
