"""The only code that touches the insides of transformers and timm. Each library is imported on demand."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters.checkpoints import refuse_adapter
from eexit.models.backbone import ModelSettings, StoredBackbone
from eexit.preprocessing import ImageSpec

TEXT_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "gpt2")
IMAGE_TYPES = ("vit", "dinov2")
BUILTIN = ("resnet56", "msdnet")
SUPPORTED = (
    "Supported families: BERT, DistilBERT, RoBERTa, GPT-2, ViT and DINOv2 from transformers, "
    "ViT, ResNet and EfficientNet from timm, and resnet56 and msdnet. For any other, subclass eexit.Backbone."
)


def load_backbone(settings: ModelSettings) -> StoredBackbone:
    if not settings.backbone:
        raise EexitError(f"--model.backbone is required: a hub name or a local folder. {SUPPORTED}")
    if settings.backbone in BUILTIN and not Path(settings.backbone, "config.json").exists():
        from eexit.models.adapters.builtin import load_builtin

        return load_builtin(settings)
    config = find_config(settings.backbone, settings.pretrained)
    if config.get("model_type") in TEXT_TYPES:
        from eexit.models.adapters.text import load_text

        return load_text(config["model_type"], settings)
    if config.get("model_type") in IMAGE_TYPES:
        from eexit.models.adapters.vision import load_vision

        return load_vision(config["model_type"], settings)
    if "architecture" in config:
        from eexit.models.adapters.timm_models import load_timm

        return load_timm(config, settings)
    kind = config.get("model_type", "unknown")
    raise EexitError(f"--model.backbone {settings.backbone} is of type {kind}. {SUPPORTED}")


def find_config(name: str, pretrained: bool) -> dict[str, Any]:
    """The model's config.json. For timm, "source" is added: the name that `create_model` takes."""
    if Path(name).is_dir():
        if pretrained:
            refuse_adapter(name)
        return read_config(Path(name) / "config.json") | {"source": f"local-dir:{name}"}
    if name in IMAGE_TYPES and not pretrained:
        return {"model_type": name}
    if "/" not in (timm_name := name.removeprefix("timm/")):
        import timm

        if timm.is_model(timm_name):
            return {"architecture": timm_name.partition(".")[0], "source": timm_name}
    try:
        if pretrained:
            refuse_adapter(name)
        return read_config(Path(hf_hub_download(name, "config.json"))) | {"source": f"hf-hub:{name}"}
    except EexitError:
        raise
    except (OSError, ValueError) as error:
        raise EexitError(
            f"--model.backbone {name} is neither a local folder nor a model that the hub could supply "
            f"({first_line(error)}). Check the name and the connection. {SUPPORTED}"
        ) from error


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EexitError(f"--model.backbone needs a readable {path}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def restore_backbone(
    description: dict[str, Any], weights: dict[str, Tensor], tokenizer: Path, n_blocks: int | None = None
) -> StoredBackbone:
    """Rebuild what `describe` and `stored_weights` recorded, with no network access.

    A transformers model is built with its first `n_blocks` only.
    """
    if description["library"] == "eexit":
        from eexit.models.adapters.builtin import restore_builtin

        return restore_builtin(description, weights)
    if description["library"] == "timm":
        from eexit.models.adapters.timm_models import restore_timm

        return restore_timm(description, weights)
    from eexit.models.adapters.hub import restore_model

    model = restore_model(description, weights, n_blocks)
    if model.config.model_type in IMAGE_TYPES:
        from eexit.models.adapters.vision import VisionBackbone

        return VisionBackbone(model, ImageSpec(**description["image"]), description.get("processor"))
    from eexit.models.adapters.text import restore_text

    return restore_text(model, description, tokenizer)
