"""The families of image models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from eexit.models.backbone import Hidden
from eexit.models.families.layout import Family, Head, attend, first_and_mean
from eexit.models.token_merging import BlockParts


def unit_scale(values: Tensor) -> Tensor:
    """A norm with no weights, for features that the model's own norm does not fit."""
    return nn.functional.layer_norm(values, values.shape[-1:])


def vit_last_block(block: Any, hidden: Hidden) -> Tensor:
    tokens, own = block.layernorm_before(hidden.values), block.attention
    query = own.q_proj(tokens[:, :1])
    mixed = attend(query, own.k_proj(tokens), own.v_proj(tokens), own.num_attention_heads, None)
    first = hidden.values[:, :1] + own.o_proj(mixed)
    return first + block.mlp(block.layernorm_after(first))


def projections(norm: nn.Module, *layers: nn.Module) -> Callable[[Tensor], list[Tensor]]:
    def project(tokens: Tensor) -> list[Tensor]:
        tokens = norm(tokens)
        return [layer(tokens) for layer in layers]

    return project


def vit_parts(block: Any) -> BlockParts:
    own = block.attention
    return BlockParts(
        own.num_attention_heads,
        projections(block.layernorm_before, own.q_proj, own.k_proj, own.v_proj),
        own.o_proj,
        lambda tokens: block.mlp(block.layernorm_after(tokens)),
    )


VIT = Family(
    title="ViT",
    modality="image",
    blocks="layers",
    norm="layernorm",
    parts=vit_parts,
    head=Head(
        "classifier", lambda model, hidden: model.base_model.layernorm(hidden.values[:, 0]), vit_last_block
    ),
)


def dinov2_features(model: Any, hidden: Hidden) -> Tensor:
    tokens = model.base_model.layernorm(hidden.values)
    first_patch = 1 + getattr(model.config, "num_register_tokens", 0)
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=1)


def dinov2_parts(block: Any) -> BlockParts:
    """The names of attention's four layers differ between releases of transformers. Their order does not."""
    inner = getattr(block.attention, "attention", block.attention)
    *layers, output = (layer for layer in block.attention.modules() if hasattr(layer, "weight"))
    return BlockParts(
        inner.num_attention_heads,
        projections(block.norm1, *layers),
        lambda mixed: block.layer_scale1(output(mixed)),
        lambda tokens: block.layer_scale2(block.mlp(block.norm2(tokens))),
    )


DINOV2 = replace(
    VIT, parts=dinov2_parts, title="DINOv2", blocks="encoder.layer", head=Head("classifier", dinov2_features)
)


def clip_parts(block: Any) -> BlockParts:
    own = block.self_attn
    return BlockParts(
        own.num_heads,
        projections(block.layer_norm1, own.q_proj, own.k_proj, own.v_proj),
        own.out_proj,
        lambda tokens: block.mlp(block.layer_norm2(tokens)),
    )


CLIP = Family(
    title="CLIP",
    modality="image",
    blocks="encoder.layers",
    embed=lambda base, inputs: base.pre_layrnorm(base.embeddings(**inputs)),
    call=lambda base, block, index, hidden: block(hidden.values, None),
    parts=clip_parts,
    summary=lambda hidden: first_and_mean(Hidden(unit_scale(hidden.values))),
    head=Head("classifier", lambda model, hidden: hidden.values[:, 1:].mean(1)),
)

SIGLIP = Family(
    title="SigLIP",
    modality="image",
    blocks="encoder.layers",
    norm="post_layernorm",
    call=CLIP.call,
    parts=clip_parts,
    summary=Hidden.mean,
    head=Head("classifier", lambda model, hidden: model.vision_model.post_layernorm(hidden.values).mean(1)),
)


def map_mean(hidden: Hidden) -> Tensor:
    return hidden.values.mean((2, 3))


RESNET = Family(
    title="ResNet",
    modality="image",
    blocks=lambda base: [layer for stage in base.encoder.stages for layer in stage.layers],
    embed=lambda base, inputs: base.embedder(**inputs),
    summary=map_mean,
    head=Head("classifier.1", lambda model, hidden: map_mean(hidden)),
)


class HalvingBlock(nn.Module):
    """The first block of a ConvNeXt stage, with the steps before it that halve the map."""

    def __init__(self, halving: nn.ModuleList, layer: nn.Module) -> None:
        super().__init__()
        self.halving = halving
        self.layer = layer

    def forward(self, maps: Tensor) -> Tensor:
        for step in self.halving:
            maps = step(maps)
        return self.layer(maps)


def convnext_blocks(base: Any) -> Sequence[nn.Module]:
    return [
        layer if place else HalvingBlock(stage.downsampling_layer, layer)
        for stage in base.encoder.stages
        for place, layer in enumerate(stage.layers)
    ]


CONVNEXT = Family(
    title="ConvNeXt",
    modality="image",
    blocks=convnext_blocks,
    summary=lambda hidden: unit_scale(map_mean(hidden)),
    head=Head("classifier", lambda model, hidden: model.base_model.layernorm(map_mean(hidden))),
)


class SwinBlock(nn.Module):
    """A layer on maps [rows, height, width, channels]. The first of a stage merges patches beforehand."""

    def __init__(self, layer: nn.Module, merge: nn.Module | None) -> None:
        super().__init__()
        self.layer = layer
        self.merge = merge

    def forward(self, maps: Tensor) -> Tensor:
        tokens, shape = maps.flatten(1, 2), maps.shape[1:3]
        if self.merge is not None:
            tokens = self.merge(tokens, shape)
            shape = torch.Size((side + 1) // 2 for side in shape)
        return self.layer(tokens, shape)[0].unflatten(1, shape)


def swin_blocks(base: Any) -> Sequence[nn.Module]:
    stages = base.encoder.layers
    return [
        SwinBlock(layer, stages[number - 1].downsample if number and not place else None)
        for number, stage in enumerate(stages)
        for place, layer in enumerate(stage.blocks)
    ]


def swin_embed(base: Any, inputs: dict[str, Any]) -> Tensor:
    tokens, shape = base.embeddings(**inputs)
    return tokens.unflatten(1, shape)


SWIN = Family(
    title="Swin",
    modality="image",
    blocks=swin_blocks,
    norm="layernorm",
    embed=swin_embed,
    summary=lambda hidden: hidden.values.flatten(1, -2).mean(1),
    head=Head("classifier", lambda model, hidden: model.base_model.layernorm(hidden.values).mean((1, 2))),
)
