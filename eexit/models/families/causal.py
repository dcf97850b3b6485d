"""The families of causal language models, which both classify and generate.

Padding is on the right and attention is causal, so no real token sees padding, and it needs no mask.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from eexit.models.backbone import Hidden
from eexit.models.families.layout import (
    Family,
    Generation,
    Head,
    Views,
    attend,
    check_rotary,
    distances,
    positions,
)


def last_token(values: Tensor, lengths: Tensor | None) -> Tensor:
    """[rows, width]: each row's last real token."""
    if lengths is None:
        return values[:, -1]
    return values[torch.arange(values.shape[0], device=lengths.device), lengths - 1]


def last_and_mean(hidden: Hidden) -> Tensor:
    return torch.cat([last_token(hidden.values, hidden.lengths), hidden.mean()], dim=-1)


def score_head(norm: str, last_block: Callable[[Any, Hidden], Tensor] | None = None) -> Head:
    def features(model: Any, hidden: Hidden) -> Tensor:
        return getattr(model.base_model, norm)(last_token(hidden.values, hidden.lengths))

    return Head("score", features, last_block)


def views(name: str, *modules: Any, cut: Callable[[Tensor], list[Tensor]] = lambda whole: [whole]) -> Views:
    """The weights and any biases of these modules. A bias is seen as one column."""
    found: Views = {}
    for module in modules:
        for kind, value in module.named_parameters():
            turned = value.T if type(module).__name__ == "Conv1D" and kind == "weight" else value
            found.setdefault(f"{name}.{kind}", []).extend(cut(turned[:, None] if value.ndim == 1 else turned))
    return found


def gpt2_embed(base: Any, inputs: dict[str, Any]) -> Tensor:
    ids = inputs["input_ids"]
    return base.drop(base.wte(ids) + base.wpe(torch.arange(ids.shape[1], device=ids.device)))


def gpt2_last_block(block: Any, hidden: Hidden) -> Tensor:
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


def gpt2_settings(base: Any) -> dict[str, Any]:
    config = base.config
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    divisors = [index + 1 if config.scale_attn_by_inverse_layer_idx else 1 for index in range(config.n_layer)]
    return {
        "inner": config.n_inner or 4 * config.n_embd,
        "attention_scales": [scale / divisor for divisor in divisors],
        "norm": "layer",
        "epsilon": config.layer_norm_epsilon,
        "activation": config.activation_function,
        "embedding_dropout": config.embd_pdrop,
        "attention_dropout": config.attn_pdrop,
        "residual_dropout": config.resid_pdrop,
    }


def gpt2_views(block: Any, config: Any) -> Views:
    return (
        views("attention_norm", block.ln_1)
        | views("query", block.attn.c_attn, cut=lambda whole: [whole[: config.n_embd]])
        | views("key_value", block.attn.c_attn, cut=lambda whole: [whole[config.n_embd :]])
        | views("output", block.attn.c_proj)
        | views("mlp_norm", block.ln_2)
        | views("up", block.mlp.c_fc)
        | views("down", block.mlp.c_proj)
    )


GPT2 = Family(
    title="GPT-2",
    modality="text",
    blocks="h",
    norm="ln_f",
    embed=gpt2_embed,
    summary=last_and_mean,
    head=score_head("ln_f", gpt2_last_block),
    generation=Generation(gpt2_settings, gpt2_views, places="wpe"),
)


def window_of(config: Any, index: int) -> int | None:
    """How many tokens, itself included, a token attends to in this block. None if it sees all before it."""
    kinds = getattr(config, "layer_types", None)
    return (
        getattr(config, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None
    )


def rotary_call(base: Any, block: Any, index: int, hidden: Hidden) -> Tensor:
    """An export gets a mask too. With one, transformers repeats grouped keys, which ONNX needs."""
    mask, window = None, window_of(base.config, index)
    if window or torch.compiler.is_exporting():
        apart = distances(hidden)[None, None]
        mask = (apart >= 0) & (apart < window) if window else apart >= 0
    rotation = base.rotary_emb(hidden.values, positions(hidden)[None])
    return block(hidden.values, attention_mask=mask, position_embeddings=rotation)


def rotary_settings(base: Any) -> dict[str, Any]:
    rotary = base.rotary_emb
    return {"frequencies": rotary.inv_freq.tolist(), "rotary_scale": rotary.attention_scaling}


def neox_settings(base: Any) -> dict[str, Any]:
    config = base.config
    return rotary_settings(base) | {
        "inner": config.intermediate_size,
        "norm": "layer",
        "epsilon": config.layer_norm_eps,
        "activation": config.hidden_act,
        "parallel": config.use_parallel_residual,
        "attention_bias": config.attention_bias,
        "embedding_dropout": config.hidden_dropout,
        "attention_dropout": config.attention_dropout,
        "residual_dropout": config.hidden_dropout,
    }


def neox_views(block: Any, config: Any) -> Views:
    def thirds(whole: Tensor) -> list[Tensor]:  # Each head's query, key and value lie together.
        return list(whole.unflatten(0, (config.num_attention_heads, 3, -1)).unbind(1))

    return (
        views("attention_norm", block.input_layernorm)
        | views("query", block.attention.query_key_value, cut=lambda whole: thirds(whole)[:1])
        | views("key_value", block.attention.query_key_value, cut=lambda whole: thirds(whole)[1:])
        | views("output", block.attention.dense)
        | views("mlp_norm", block.post_attention_layernorm)
        | views("up", block.mlp.dense_h_to_4h)
        | views("down", block.mlp.dense_4h_to_h)
    )


GPT_NEOX = Family(
    title="GPT-NeoX (Pythia)",
    modality="text",
    blocks="layers",
    norm="final_layer_norm",
    setup=check_rotary,
    embed=lambda base, inputs: base.emb_dropout(base.embed_in(inputs["input_ids"])),
    call=rotary_call,
    summary=last_and_mean,
    head=score_head("final_layer_norm"),
    generation=Generation(neox_settings, neox_views),
)


def llama_settings(base: Any) -> dict[str, Any]:
    config, attention = base.config, base.layers[0].self_attn
    return rotary_settings(base) | {
        "inner": config.intermediate_size,
        "key_heads": config.num_key_value_heads,
        "head_width": attention.head_dim,
        "attention_scales": [block.self_attn.scaling for block in base.layers],
        "norm": "rms",
        "epsilon": config.rms_norm_eps,
        "activation": config.hidden_act,
        "gated": True,
        "attention_bias": attention.q_proj.bias is not None,
        "output_bias": attention.o_proj.bias is not None,
        "mlp_bias": base.layers[0].mlp.down_proj.bias is not None,
        "head_norms": hasattr(attention, "q_norm"),
        "attention_dropout": config.attention_dropout,
    }


def llama_views(block: Any, config: Any) -> Views:
    own = block.self_attn
    norms = views("query_norm", own.q_norm) | views("key_norm", own.k_norm) if hasattr(own, "q_norm") else {}
    return (
        views("attention_norm", block.input_layernorm)
        | views("query", own.q_proj)
        | views("key_value", own.k_proj, own.v_proj)
        | norms
        | views("output", own.o_proj)
        | views("mlp_norm", block.post_attention_layernorm)
        | views("up", block.mlp.gate_proj, block.mlp.up_proj)
        | views("down", block.mlp.down_proj)
    )


LLAMA = Family(
    title="Llama (SmolLM2)",
    modality="text",
    blocks="layers",
    norm="norm",
    setup=check_rotary,
    embed=lambda base, inputs: base.embed_tokens(inputs["input_ids"]),
    call=rotary_call,
    summary=last_and_mean,
    head=score_head("norm"),
    generation=Generation(llama_settings, llama_views),
)
QWEN = replace(LLAMA, title="Qwen")
