"""Converting a causal model of transformers to a `Decoder`, and back."""

import json
from typing import Any

import torch
import transformers
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters import find_config, hub, tokenizing
from eexit.models.decoders.architecture import ACTIVATIONS, Architecture
from eexit.models.decoders.decoder import Decoder
from eexit.models.decoders.families import FAMILIES, Views, views
from eexit.models.decoders.storage import probe_ids
from eexit.models.model import agree
from eexit.models.precision import serving
from eexit.models.settings import ModelSettings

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
