"""Between transformers' causal models and a `Decoder`, by their families' entries, with a check.

Weights are given as views of the stock model's own, so one description copies them in either direction.
"""

import json
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor

from eexit.devices import serving
from eexit.errors import EexitError
from eexit.models.adapters import hub
from eexit.models.adapters import text as tokenizing
from eexit.models.adapters.folders import find_checkpoint
from eexit.models.attach import BEYOND_WINDOW, agree, windows_in
from eexit.models.backbone import ModelSettings
from eexit.models.decoders.decoder import ACTIVATIONS, Architecture, Decoder
from eexit.models.families import FAMILIES, Family, titles
from eexit.models.families.causal import views, window_of
from eexit.models.families.layout import Views
from eexit.models.storage import probe_ids

GENERATING = [family for family in FAMILIES.values() if family.generation]
SUPPORTED = f"Language models must be of the families {titles(GENERATING)}, or their relatives."
PROBE_TOKENS, CHECKED_TOKENS = 160, 16


def load_checked(settings: ModelSettings) -> Decoder:
    if not settings.backbone:
        raise EexitError(f"--model.backbone is required: a hub name or a local folder. {SUPPORTED}")
    checkpoint = find_checkpoint(settings)
    name, kind = checkpoint.name, checkpoint.model_type
    families: list[Family] = []
    with suppress(EexitError):
        families = [family for family in hub.families_of(checkpoint, settings) if family.generation]
    if not families:
        raise EexitError(f"--model.backbone {name} is of type {kind}. {SUPPORTED}")
    with hub.loading(settings):
        stock, model_notes = hub.load_model(checkpoint, families[0], settings, causal=True)
        tokenizer, tokenizer_notes = tokenizing.load_tokenizer(checkpoint, stock.config)
        decoder = from_stock(stock.eval(), tokenizing.stored_copy(tokenizer))
        tokenizing.check_plain_tokens(decoder.tokenizer, tokenizer, name)
        check_stages(decoder, stock)
    model_notes.add_to(decoder)
    tokenizer_notes.add_to(decoder)
    return decoder


def family_of(stock: Any) -> Family:
    """For a relative, the first family that has a place for every weight."""
    kind = stock.config.model_type
    if kind in FAMILIES:
        return FAMILIES[kind]
    for family in GENERATING:
        with suppress(AttributeError):
            pieces = [piece for each in weight_views(stock, family).values() for piece in each]
            if sum(map(torch.numel, pieces)) == sum(map(torch.numel, stock.parameters())):
                return family
    raise EexitError(f"A {kind} model has other weights than the families that generate. {SUPPORTED}")


@torch.no_grad()
def from_stock(stock: Any, tokenizer: Any) -> Decoder:
    weights = {name: joined(pieces) for name, pieces in weight_views(stock, family_of(stock)).items()}
    config = hub.plain_settings(json.loads(stock.config.to_json_string(use_diff=False)))
    return Decoder(architecture_of(stock), weights, tokenizer, config)


def joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.flatten(0, -2) for piece in pieces]).squeeze(1).contiguous()


@torch.no_grad()
def to_stock(decoder: Decoder) -> Any:
    """transformers' own model with this decoder's weights, on its device."""
    config = transformers.CONFIG_MAPPING[decoder.config["model_type"]].from_dict(decoder.config)
    with torch.random.fork_rng(devices=[]), hub.quiet():
        stock = hub.new_model(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, config)
    weights = decoder.state_dict()
    for name, pieces in weight_views(stock, family_of(stock)).items():
        parts = weights[name].flatten().split([piece.numel() for piece in pieces])
        for piece, part in zip(pieces, parts, strict=True):
            piece.copy_(part.view(piece.shape))
    stock.generation_config.eos_token_id = list(decoder.shape.end_tokens) or None
    return stock.eval().to(decoder.device)


def is_tied(stock: Any) -> bool:
    return stock.get_output_embeddings().weight is stock.get_input_embeddings().weight


def weight_views(stock: Any, family: Family) -> Views:
    base, generation = stock.base_model, family.generation
    assert generation is not None
    found = views("tokens", stock.get_input_embeddings()) | views("norm", base.get_submodule(family.norm))
    if generation.places:
        found |= views("places", base.get_submodule(generation.places))
    for index, block in enumerate(family.blocks_of(base)):
        own = generation.block(block, stock.config)
        found |= {f"blocks.{index}.{name}": part for name, part in own.items()}
    return found if is_tied(stock) else found | views("head", stock.get_output_embeddings())


def architecture_of(stock: Any) -> Architecture:
    """The context ends with any sliding window. Within it, a block with a window is one without."""
    family, config, ends = family_of(stock), stock.config, stock.generation_config.eos_token_id
    assert family.generation is not None
    if family.setup:
        family.setup(stock.base_model)
    windows = filter(None, (window_of(config, index) for index in range(config.num_hidden_layers)))
    head_width = config.hidden_size // config.num_attention_heads
    tokens = range(config.vocab_size)
    common = {
        "n_blocks": config.num_hidden_layers,
        "width": config.hidden_size,
        "vocabulary": config.vocab_size,
        "context": min([config.max_position_embeddings, *windows]),
        "heads": config.num_attention_heads,
        "key_heads": config.num_attention_heads,
        "head_width": head_width,
        "attention_scales": [head_width**-0.5] * config.num_hidden_layers,
        "tied": is_tied(stock),
        "start_token": config.bos_token_id if config.bos_token_id in tokens else None,
        "end_tokens": [end for end in (ends if isinstance(ends, list) else [ends]) if end in tokens],
    }
    shape = Architecture(**common | family.generation.settings(stock.base_model))
    if shape.activation not in ACTIVATIONS:
        raise EexitError(f"The activation {shape.activation} is not among {', '.join(ACTIVATIONS)}.")
    return shape


def check_stages(decoder: Decoder, stock: Any) -> None:
    """On a long, padded batch, compare the logits of real tokens at places spread over each row."""
    beyond = [window + BEYOND_WINDOW for window in windows_in(stock.config) if window < decoder.context]
    ids = probe_ids(decoder, max([PROBE_TOKENS, *beyond]))
    mask = torch.ones_like(ids)
    mask[0, ids.shape[1] // 2 :] = 0
    places = torch.linspace(0, ids.shape[1] - 1, CHECKED_TOKENS).long()
    with serving(decoder.device):
        found = decoder.head(decoder.states(ids)[:, places])
        expected = stock(input_ids=ids, attention_mask=mask, use_cache=False, logits_to_keep=places).logits
    if not expected.isfinite().all():
        raise EexitError("The backbone gives NaN or infinite logits. Check its weights.")
    if not agree(*(logits[mask[:, places].bool()].log_softmax(-1) for logits in (found, expected))):
        kind = stock.config.model_type
        raise EexitError(f"eexit's stages do not reproduce this {kind} model's own forward pass.")
