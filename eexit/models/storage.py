"""A model as plain data: a description, tensors and a tokenizer file. No pickle, and no class paths."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.files import fingerprint_value
from eexit.inputs import check_probe, probe_inputs
from eexit.models.adapters import restore_backbone
from eexit.models.backbone import Backbone, ModelSettings, StoredBackbone
from eexit.models.decoders import ExitDecoder
from eexit.models.decoders.decoder import Architecture, Decoder
from eexit.models.heads import fix_input_length, has_fixed_length
from eexit.models.model import FIRST_PASS_TOLERANCE, MultiExitModel

PROBE_TOLERANCE = 2e-3


def describe(model: MultiExitModel) -> dict[str, Any]:
    return {
        "backbone": describe_backbone(model.backbone),
        "kind": model.kind,
        "exits": list(model.depths),
        "head": model.settings.head,
        "pooling": model.settings.pooling,
        **({"keep_head": True} if model.settings.keep_head else {}),
        **({"first_pass": list(model.first_pass)} if model.first_pass else {}),
        "fixed_length": has_fixed_length(model.heads),
        "n_labels": model.n_labels,
        "probe_logits": probe_logits(model).tolist(),
        **recorded_revisions(model.backbone),
    }


def recorded_revisions(network: Backbone | Decoder) -> dict[str, Any]:
    return {"revisions": dict(network.revisions)} if network.revisions else {}


def describe_backbone(backbone: Backbone) -> dict[str, Any]:
    if isinstance(backbone, StoredBackbone):
        return backbone.describe()
    return {"library": "own", "class": type(backbone).__qualname__}


def tokenizer_json(backbone: Backbone) -> str | None:
    return backbone.tokenizer_json() if isinstance(backbone, StoredBackbone) else None


def weights(model: MultiExitModel) -> dict[str, Tensor]:
    backbone = model.backbone
    if isinstance(backbone, StoredBackbone):
        own = backbone.stored_weights()
    else:  # safetensors refuses tied tensors.
        own = {name: value.clone() for name, value in backbone.state_dict().items()}
    parts = {"backbone": own, "heads": model.heads.state_dict(), "attention": model.attention.state_dict()}
    return {
        f"{part}.{name}": value.cpu().contiguous() for part in parts for name, value in parts[part].items()
    }


def restore(
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    tokenizer: Path,
    backbone: Backbone | None,
    n_exits: int | None = None,
) -> MultiExitModel:
    """Rebuild the model, and refuse it unless it gives the logits that the stored one gave."""
    own, heads, attention = (
        {name.removeprefix(part): value for name, value in tensors.items() if name.startswith(part)}
        for part in ("backbone.", "heads.", "attention.")
    )
    first_pass = description.get("first_pass", ())
    n_exits = None if first_pass else n_exits  # That pass runs every block.
    stored, exits = description["backbone"], description["exits"][:n_exits]
    if stored["library"] != "own":
        if backbone is not None:
            raise EexitError("This run holds its whole backbone. Load it without `backbone=`.")
        backbone = restore_backbone(stored, own, tokenizer, n_blocks=exits[-1] if n_exits else None)
    elif backbone is None:
        raise EexitError(
            f"This run needs its own backbone: eexit.load(run, backbone={stored['class']}(...))."
        )
    else:
        load_state(backbone, own)
    backbone.revisions = description.get("revisions", {})
    kept = description.get("keep_head", False)
    settings = ModelSettings(
        exits=exits,
        head="linear" if kept and description["head"] == "cascade" else description["head"],
        pooling=description.get("pooling", "fixed"),
        keep_head=kept and exits == description["exits"],
    )
    model = MultiExitModel(backbone, settings, description["n_labels"], description["kind"], checked=True)
    if description.get("fixed_length"):
        fix_input_length(model.heads)
    for part, state in ((model.heads, heads), (model.attention, attention)):
        load_state(part, {name: state[name] for name in part.state_dict() if name in state})
    if n_exits and isinstance(backbone, StoredBackbone):
        backbone.release(exits[-1])
    model.first_pass = tuple(first_pass)
    found, expected = probe_logits(model), torch.tensor(description["probe_logits"])
    if first_pass:
        advice = "those it gave when it was certified. Its code has changed, so the certificate is void."
        check_probe(found[:, 0], expected[:, 0], FIRST_PASS_TOLERANCE, "The first pass's", advice)
    exact = slice(bool(first_pass), found.shape[1])
    check_stored_probe(found[:, exact], expected[:, exact])
    return model.eval().requires_grad_(False)


def load_state(module: torch.nn.Module, state: dict[str, Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise EexitError(f"The run's weights do not fit this backbone. {error}") from error


def probe_logits(model: MultiExitModel) -> Tensor:
    with evaluating(model), serving(model.device):
        return model(model.on_device(probe_inputs(model.kind))).cpu()


def check_stored_probe(found: Tensor, expected: Tensor) -> None:
    """Refuse a restored model unless each probe logit is as it was stored."""
    if not torch.allclose(found, expected, rtol=PROBE_TOLERANCE, atol=PROBE_TOLERANCE):
        raise EexitError(
            f"The model's logits differ by up to {float((found - expected).abs().max()):.3g} from those "
            "it gave when it was certified. Its code, preprocessing or libraries have changed, so the "
            "certificate is void."
        )


def tensors_fingerprint(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, value in tensors.items():
        digest.update(f"{name}{list(value.shape)}".encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def weights_fingerprint(backbone: Backbone) -> str:
    """Of the values alone, since a library's names for them change between its releases."""
    return fingerprint_value(
        sorted(tensors_fingerprint({"": value}) for value in backbone.state_dict().values())
    )


def feature_fingerprint(model: MultiExitModel) -> str:
    """A hash of all that the pooled features depend on, besides the input."""
    backbone = model.backbone
    tensors = dict(backbone.state_dict())
    if not isinstance(backbone, StoredBackbone):  # Its code and preprocessing show only in what it computes.
        with evaluating(model), serving(model.device):
            tensors["probe features"] = model.features(model.on_device(probe_inputs(model.kind)))
    parts = [describe_backbone(backbone), tokenizer_json(backbone), model.depths, model.heads.widths]
    return fingerprint_value([*parts, tensors_fingerprint(tensors)])


PROBE_LENGTH, PROBED_LOGITS = 12, 16


def describe_decoder(model: ExitDecoder) -> dict[str, Any]:
    return {
        "architecture": model.decoder.shape.model_dump(mode="json"),
        "config": model.decoder.config,
        "exits": list(model.depths),
        "adapters": bool(model.adapters),
        "probe_logits": decoder_probe_logits(model).tolist(),
        **recorded_revisions(model.decoder),
    }


def decoder_weights(model: ExitDecoder) -> dict[str, Tensor]:
    parts = {"decoder": model.decoder.stored_weights(), "adapters": model.adapters.state_dict()}
    return {
        f"{part}.{name}": value.cpu().contiguous() for part in parts for name, value in parts[part].items()
    }


def restore_decoder(
    description: dict[str, Any], tensors: dict[str, Tensor], tokenizer: Tokenizer
) -> ExitDecoder:
    """Rebuild the model, and refuse it unless it gives the logits that the stored one gave."""
    own, adapters = (
        {name.removeprefix(part): value.clone() for name, value in tensors.items() if name.startswith(part)}
        for part in ("decoder.", "adapters.")
    )
    decoder = Decoder(Architecture(**description["architecture"]), own, tokenizer, description["config"])
    decoder.revisions = description.get("revisions", {})
    model = ExitDecoder(decoder, description["exits"], description["adapters"])
    model.adapters.load_state_dict(adapters)
    check_stored_probe(decoder_probe_logits(model), torch.tensor(description["probe_logits"]))
    return model.eval().requires_grad_(False)


def probe_ids(decoder: Decoder, length: int = PROBE_LENGTH) -> Tensor:
    """Two rows of tokens. Runs store their logits, so they must not change."""
    steps = torch.arange(2 * min(length, decoder.context), device=decoder.device)
    return (steps * 37 + 262).remainder(decoder.vocabulary).view(2, -1)


def decoder_probe_logits(model: ExitDecoder) -> Tensor:
    """[exits, tokens]: some logits, spread over the vocabulary, after the first probe row."""
    rows = model.decoder.head.weight[:: max(1, model.decoder.vocabulary // PROBED_LOGITS)]
    with evaluating(model), serving(model.device):
        return (model(probe_ids(model.decoder)[:1])[0, -1] @ rows.T).cpu()
