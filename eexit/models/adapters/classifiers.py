"""The heads of transformers' classifiers, and their last blocks for the one token that a head reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.backbone import Hidden


def attend(query: Tensor, keys: Tensor, values: Tensor, heads: int, mask: Tensor | None) -> Tensor:
    """One token's attention: `query` is [rows, 1, width], and `mask` [rows, tokens] marks the real tokens."""
    query, keys, values = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query, keys, values))
    mixed = nn.functional.scaled_dot_product_attention(
        query, keys, values, None if mask is None else mask[:, None, None]
    )
    return mixed.transpose(1, 2).flatten(2)


def last_token(values: Tensor, lengths: Tensor | None) -> Tensor:
    """[rows, width]: each row's last real token."""
    if lengths is None:
        return values[:, -1]
    return values[torch.arange(values.shape[0], device=lengths.device), lengths - 1]


def bert_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, first, own = hidden.values, hidden.values[:, :1], block.attention.self
    mixed = attend(own.query(first), own.key(tokens), own.value(tokens), own.num_attention_heads, hidden.mask)
    first = block.attention.output(mixed, first)
    return block.output(block.intermediate(first), first)


def distilbert_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, first, own = hidden.values, hidden.values[:, :1], block.attention
    mixed = attend(own.q_lin(first), own.k_lin(tokens), own.v_lin(tokens), own.n_heads, hidden.mask)
    first = block.sa_layer_norm(own.out_lin(mixed) + first)
    return block.output_layer_norm(block.ffn(first) + first)


def gpt2_block(block: Any, hidden: Hidden) -> Tensor:
    own = block.attn
    queries, keys, values = own.c_attn(block.ln_1(hidden.values)).chunk(3, dim=-1)
    query = last_token(queries, hidden.lengths)[:, None]
    if not own.scale_attn_weights:
        query = query * own.head_dim**0.5
    if own.scale_attn_by_inverse_layer_idx:
        query = query / (own.layer_idx + 1)
    mixed = attend(query, keys, values, own.num_heads, hidden.mask)
    last = last_token(hidden.values, hidden.lengths)[:, None] + own.c_proj(mixed)
    return last + block.mlp(block.ln_2(last))


def vit_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, own = block.layernorm_before(hidden.values), block.attention
    query = own.q_proj(tokens[:, :1])
    mixed = attend(query, own.k_proj(tokens), own.v_proj(tokens), own.num_attention_heads, None)
    first = hidden.values[:, :1] + own.o_proj(mixed)
    return first + block.mlp(block.layernorm_after(first))


def dinov2_features(model: Any, hidden: Hidden) -> Tensor:
    tokens = model.dinov2.layernorm(hidden.values)
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


@dataclass(frozen=True)
class ClassifierLayout:
    """Where a family's classifier keeps its head."""

    output: str
    """The name of its last linear layer."""
    features: Callable[[Any, Hidden], Tensor]
    """From the classifier and the last block's activations to what that layer reads."""
    last_block: Callable[[Any, Hidden], Tensor] | None = None
    """A block's activations [rows, 1, width] for the one token that the head reads, if it reads only one."""


ROBERTA = ClassifierLayout(
    "classifier.out_proj",
    lambda model, hidden: model.classifier.dense(hidden.values[:, 0]).tanh(),
    bert_block,
)
LAYOUTS = {
    "bert": ClassifierLayout(
        "classifier", lambda model, hidden: model.bert.pooler(hidden.values), bert_block
    ),
    "distilbert": ClassifierLayout(
        "classifier", lambda model, hidden: model.pre_classifier(hidden.values[:, 0]).relu(), distilbert_block
    ),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "gpt2": ClassifierLayout(
        "score",
        lambda model, hidden: model.transformer.ln_f(last_token(hidden.values, hidden.lengths)),
        gpt2_block,
    ),
    "vit": ClassifierLayout(
        "classifier", lambda model, hidden: model.vit.layernorm(hidden.values[:, 0]), vit_block
    ),
    "dinov2": ClassifierLayout("classifier", dinov2_features),
}

OTHER_TASKS = {
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "a question answering model",
    "ForMultipleChoice": "a multiple choice model",
}
OTHER_PROBLEMS = {
    "multi_label_classification": "a multi-label classifier",
    "regression": "a regression model",
}


def check_classifier(name: str, config: Any) -> None:
    """Refuse a checkpoint that does not give each input one label out of several."""
    kinds = config.architectures or []
    found = [what for ending, what in OTHER_TASKS.items() if any(kind.endswith(ending) for kind in kinds)]
    if config.problem_type in OTHER_PROBLEMS:
        found.append(OTHER_PROBLEMS[config.problem_type])
    if config.num_labels < 2:
        found.append("a regression model, with one output")
    if found:
        raise EexitError(f"{name} is {found[0]}. eexit needs a classifier that gives each input one label.")
    if kinds and not any(kind.endswith(("SequenceClassification", "ImageClassification")) for kind in kinds):
        raise EexitError(
            f"{name} is a {kinds[0]}, which has no classifier's head to keep. To train heads on labelled "
            "rows, use `eexit fit`."
        )
