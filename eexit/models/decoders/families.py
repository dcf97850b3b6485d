"""The table of decoder families, and loading one from transformers' checkpoint with a check against it.

Weights are given as views of the stock model's own, so one description copies them in either direction.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from eexit.devices import serving
from eexit.errors import EexitError
from eexit.models.adapters import find_config, hub
from eexit.models.adapters import text as tokenizing
from eexit.models.backbone import ModelSettings
from eexit.models.decoders.decoder import ACTIVATIONS, Architecture, Decoder
from eexit.models.model import agree
from eexit.models.storage import probe_ids

Views = dict[str, list[Tensor]]
"""By our name: pieces [..., columns] whose rows, joined in order, make our tensor."""

FIXED_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


class Family(NamedTuple):
    settings: Callable[[Any], dict[str, Any]]
    ends: Callable[[Any], Views]
    blocks: str
    block: Callable[[Any, Any], Views]


def views(name: str, *modules: Any, cut: Callable[[Tensor], list[Tensor]] = lambda whole: [whole]) -> Views:
    """The weights and any biases of these modules. A bias is seen as one column."""
    found: Views = {}
    for module in modules:
        for kind, value in module.named_parameters():
            turned = value.T if type(module).__name__ == "Conv1D" and kind == "weight" else value
            found.setdefault(f"{name}.{kind}", []).extend(cut(turned[:, None] if value.ndim == 1 else turned))
    return found


def rotary_settings(model: Any) -> dict[str, Any]:
    rotary = model.rotary_emb
    if rotary.rope_type not in FIXED_ROTARY_TYPES:
        raise EexitError(f"Rotary positions of type {rotary.rope_type} are not supported.")
    return {"frequencies": rotary.inv_freq.tolist(), "rotary_scale": rotary.attention_scaling}


def gpt2_settings(model: Any) -> dict[str, Any]:
    config = model.config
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


def gpt2_block(block: Any, config: Any) -> Views:
    return (
        views("attention_norm", block.ln_1)
        | views("query", block.attn.c_attn, cut=lambda whole: [whole[: config.n_embd]])
        | views("key_value", block.attn.c_attn, cut=lambda whole: [whole[config.n_embd :]])
        | views("output", block.attn.c_proj)
        | views("mlp_norm", block.ln_2)
        | views("up", block.mlp.c_fc)
        | views("down", block.mlp.c_proj)
    )


def neox_settings(model: Any) -> dict[str, Any]:
    config = model.config
    return rotary_settings(model) | {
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


def neox_block(block: Any, config: Any) -> Views:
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


def llama_settings(model: Any) -> dict[str, Any]:
    config = model.config
    return rotary_settings(model) | {
        "inner": config.intermediate_size,
        "key_heads": config.num_key_value_heads,
        "head_width": config.head_dim,
        "attention_scales": [config.head_dim**-0.5] * config.num_hidden_layers,
        "norm": "rms",
        "epsilon": config.rms_norm_eps,
        "activation": config.hidden_act,
        "gated": True,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "attention_dropout": config.attention_dropout,
    }


def llama_block(block: Any, config: Any) -> Views:
    return (
        views("attention_norm", block.input_layernorm)
        | views("query", block.self_attn.q_proj)
        | views("key_value", block.self_attn.k_proj, block.self_attn.v_proj)
        | views("output", block.self_attn.o_proj)
        | views("mlp_norm", block.post_attention_layernorm)
        | views("up", block.mlp.gate_proj, block.mlp.up_proj)
        | views("down", block.mlp.down_proj)
    )


FAMILIES = {
    "gpt2": Family(
        gpt2_settings, lambda model: views("places", model.wpe) | views("norm", model.ln_f), "h", gpt2_block
    ),
    "gpt_neox": Family(
        neox_settings, lambda model: views("norm", model.final_layer_norm), "layers", neox_block
    ),
    "llama": Family(llama_settings, lambda model: views("norm", model.norm), "layers", llama_block),
}


SUPPORTED = "Language models must be of the GPT-2, GPT-NeoX (Pythia) or Llama family."


def load_checked(settings: ModelSettings) -> Decoder:
    model_type = family_of(settings)
    name = str(settings.backbone)
    with hub.loading(settings):
        stock, model_notes = hub.load_model(model_type, settings, causal=True)
        tokenizer, tokenizer_notes = tokenizing.load_tokenizer(name, stock.config)
        decoder = from_stock(stock.eval(), tokenizing.stored_copy(tokenizer))
        tokenizing.check_plain_tokens(decoder.tokenizer, tokenizer, name)
    check_stages(decoder, stock)
    model_notes.add_to(decoder)
    tokenizer_notes.add_to(decoder)
    return decoder


def family_of(settings: ModelSettings) -> str:
    if not settings.backbone:
        raise EexitError(f"--model.backbone is required: a hub name or a local folder. {SUPPORTED}")
    model_type = find_config(settings.backbone, settings.pretrained).get("model_type", "unknown")
    if model_type not in FAMILIES:
        raise EexitError(f"--model.backbone {settings.backbone} is of type {model_type}. {SUPPORTED}")
    return model_type


@torch.no_grad()
def from_stock(stock: Any, tokenizer: Any) -> Decoder:
    weights = {name: joined(pieces) for name, pieces in weight_views(stock).items()}
    config = hub.plain_settings(json.loads(stock.config.to_json_string(use_diff=False)))
    return Decoder(architecture_of(stock), weights, tokenizer, config)


def joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.flatten(0, -2) for piece in pieces]).squeeze(1).contiguous()


@torch.no_grad()
def to_stock(decoder: Decoder) -> Any:
    """transformers' own model with this decoder's weights, on its device."""
    config = transformers.CONFIG_MAPPING[decoder.config["model_type"]].from_dict(decoder.config)
    with torch.random.fork_rng(devices=[]), hub.quiet():
        stock = transformers.AutoModelForCausalLM.from_config(config, **hub.LOAD_OPTIONS)
    weights = decoder.state_dict()
    for name, pieces in weight_views(stock).items():
        parts = weights[name].flatten().split([piece.numel() for piece in pieces])
        for piece, part in zip(pieces, parts, strict=True):
            piece.copy_(part.view(piece.shape))
    stock.generation_config.eos_token_id = list(decoder.shape.end_tokens) or None
    return stock.eval().to(decoder.device)


def is_tied(stock: Any) -> bool:
    return stock.get_output_embeddings().weight is stock.get_input_embeddings().weight


def weight_views(stock: Any) -> Views:
    family, model = FAMILIES[stock.config.model_type], stock.base_model
    found = views("tokens", stock.get_input_embeddings()) | family.ends(model)
    for index, block in enumerate(getattr(model, family.blocks)):
        found |= {f"blocks.{index}.{name}": part for name, part in family.block(block, stock.config).items()}
    return found if is_tied(stock) else found | views("head", stock.get_output_embeddings())


def architecture_of(stock: Any) -> Architecture:
    config, ends = stock.config, stock.generation_config.eos_token_id
    head_width = config.hidden_size // config.num_attention_heads
    tokens = range(config.vocab_size)
    common = {
        "n_blocks": config.num_hidden_layers,
        "width": config.hidden_size,
        "vocabulary": config.vocab_size,
        "context": config.max_position_embeddings,
        "heads": config.num_attention_heads,
        "key_heads": config.num_attention_heads,
        "head_width": head_width,
        "attention_scales": [head_width**-0.5] * config.num_hidden_layers,
        "tied": is_tied(stock),
        "start_token": config.bos_token_id if config.bos_token_id in tokens else None,
        "end_tokens": [end for end in (ends if isinstance(ends, list) else [ends]) if end in tokens],
    }
    shape = Architecture(**common | FAMILIES[config.model_type].settings(stock.base_model))
    if shape.activation not in ACTIVATIONS:
        raise EexitError(f"The activation {shape.activation} is not among {', '.join(ACTIVATIONS)}.")
    return shape


def check_stages(decoder: Decoder, stock: Any) -> None:
    """On a padded batch, compare the logits of every real token."""
    ids = probe_ids(decoder)
    mask = torch.ones_like(ids)
    mask[0, ids.shape[1] // 2 :] = 0
    with serving(decoder.device):
        found, expected = decoder(ids), stock(input_ids=ids, attention_mask=mask, use_cache=False).logits
    if not expected.isfinite().all():
        raise EexitError("The backbone gives NaN or infinite logits. Check its weights.")
    if not agree(*(logits[mask.bool()].log_softmax(-1) for logits in (found, expected))):
        raise EexitError("The backbone's stages do not reproduce its own forward pass on a padded batch.")
