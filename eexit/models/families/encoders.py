"""The families of text encoders."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.backbone import Hidden
from eexit.models.families.layout import Family, Head, attend, check_rotary, distances, key_mask, positions


def masked_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    return block(hidden.values, key_mask(hidden))


def bert_last_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, first, own = hidden.values, hidden.values[:, :1], block.attention.self
    mixed = attend(own.query(first), own.key(tokens), own.value(tokens), own.num_attention_heads, hidden.mask)
    first = block.attention.output(mixed, first)
    return block.output(block.intermediate(first), first)


BERT = Family(
    title="BERT",
    modality="text",
    blocks="encoder.layer",
    call=masked_call,
    head=Head("classifier", lambda model, hidden: model.base_model.pooler(hidden.values), bert_last_block),
)


def dense_tanh(model: Any, hidden: Hidden) -> Tensor:
    return model.classifier.dense(hidden.values[:, 0]).tanh()


ROBERTA = replace(BERT, title="RoBERTa", head=Head("classifier.out_proj", dense_tanh, bert_last_block))


def electra_embed(base: Any, inputs: dict[str, Any]) -> Tensor:
    values = base.embeddings(**inputs)
    return base.embeddings_project(values) if hasattr(base, "embeddings_project") else values


def electra_features(model: Any, hidden: Hidden) -> Tensor:
    return model.classifier.activation(model.classifier.dense(hidden.values[:, 0]))


ELECTRA = replace(
    BERT,
    title="ELECTRA",
    embed=electra_embed,
    head=Head("classifier.out_proj", electra_features, bert_last_block),
)


def distilbert_last_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, first, own = hidden.values, hidden.values[:, :1], block.attention
    mixed = attend(own.q_lin(first), own.k_lin(tokens), own.v_lin(tokens), own.n_heads, hidden.mask)
    first = block.sa_layer_norm(own.out_lin(mixed) + first)
    return block.output_layer_norm(block.ffn(first) + first)


DISTILBERT = replace(
    BERT,
    title="DistilBERT",
    blocks="transformer.layer",
    head=Head(
        "classifier",
        lambda model, hidden: model.pre_classifier(hidden.values[:, 0]).relu(),
        distilbert_last_block,
    ),
)


def keep_buckets(base: Any, buckets: Tensor) -> None:
    """Keep the bucket of every distance, from the most negative.

    Buckets round a logarithm, so an engine that computed them itself could put a distance in the next one.
    """
    base.register_buffer("distance_buckets", buckets, persistent=False)


def bucketed_distances(base: Any, hidden: Hidden) -> Tensor:
    return base.distance_buckets[distances(hidden) + len(base.distance_buckets) // 2]


def mpnet_setup(base: Any) -> None:
    longest = base.config.max_position_embeddings
    keep_buckets(base, base.encoder.relative_position_bucket(-torch.arange(1 - longest, longest)))


def mpnet_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    """Its attention adds the mask to the scores."""
    bias = base.encoder.relative_attention_bias(bucketed_distances(base, hidden)).permute(2, 0, 1)
    mask = key_mask(hidden)
    added = None if mask is None else (~mask).to(bias.dtype) * torch.finfo(bias.dtype).min
    return block(hidden.values, added, bias)[0]


MPNET = Family(
    title="MPNet",
    modality="text",
    blocks="encoder.layer",
    setup=mpnet_setup,
    call=mpnet_call,
    head=Head("classifier.out_proj", dense_tanh),
)


def deberta_setup(base: Any) -> None:
    if base.encoder.relative_attention:
        one, many = torch.empty(1, 0), torch.empty(base.config.max_position_embeddings, 0)
        before, after = (base.encoder.get_rel_pos(*pair).flatten() for pair in ((many, one), (one, many)))
        keep_buckets(base, torch.cat([before.flip(0), after[1:]]))


def deberta_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    """The largest models also have a convolution around their first block."""
    if base.config.model_type == "deberta" and torch.is_autocast_enabled(hidden.values.device.type):
        raise EexitError("DeBERTa's first version trains only in float32. Set --trainer.precision 32-true.")
    encoder, values, mask = base.encoder, hidden.values, hidden.mask
    real = torch.ones_like(values[..., 0], dtype=torch.bool) if mask is None else mask
    relative = bucketed_distances(base, hidden)[None] if encoder.relative_attention else None
    # A copy, since torch's FLOP counter fails on a slice of a parameter that is taken without gradients.
    table = encoder.get_rel_embedding().clone() if encoder.relative_attention else None
    output = block(values, real[:, None, None], relative_pos=relative, rel_embeddings=table)[0]
    if index == 0 and getattr(encoder, "conv", None) is not None:
        return encoder.conv(values * real[..., None], output, real.long())
    return output


DEBERTA = Family(
    title="DeBERTa",
    modality="text",
    blocks="encoder.layer",
    setup=deberta_setup,
    call=deberta_call,
    head=Head("classifier", lambda model, hidden: model.pooler(hidden.values)),
)


def modernbert_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    """In a window, padding attends to itself, since a token with nothing to attend to would become NaN."""
    mask, kind = key_mask(hidden), base.config.layer_types[index]
    if kind == "sliding_attention":
        apart = distances(hidden).abs()[None, None]
        near = apart <= base.config.sliding_window
        mask = near if mask is None else (near & mask) | (apart == 0)
    rotation = base.rotary_emb(hidden.values, positions(hidden)[None], kind)
    return block(hidden.values, attention_mask=mask, position_embeddings=rotation)


def modernbert_features(model: Any, hidden: Hidden) -> Tensor:
    normed = Hidden(model.base_model.final_norm(hidden.values), hidden.lengths)
    return model.head(normed.values[:, 0] if model.config.classifier_pooling == "cls" else normed.mean())


MODERNBERT = Family(
    title="ModernBERT",
    modality="text",
    blocks="layers",
    norm="final_norm",
    setup=check_rotary,
    call=modernbert_call,
    head=Head("classifier", modernbert_features),
)
