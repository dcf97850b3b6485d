"""The only code that touches the insides of transformers and timm. Each library is imported on demand."""

from pathlib import Path
from typing import Any

from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters.folders import Checkpoint, Source, find_checkpoint
from eexit.models.backbone import ModelSettings, StoredBackbone
from eexit.models.families import FAMILIES, titles
from eexit.preprocessing import ImageSpec

BUILTIN = ("resnet56", "msdnet")
SUPPORTED = (
    f"Supported families: {titles(FAMILIES.values())} and their relatives from transformers; ViT, ResNet and "
    "EfficientNet from timm; resnet56 and msdnet. For any other, subclass eexit.Backbone."
)


def unsupported(name: str, model_type: str, reason: str = "") -> EexitError:
    return EexitError(
        f"--model.backbone {name} is of type {model_type}. {reason}{' ' * bool(reason)}{SUPPORTED}"
    )


def load_backbone(settings: ModelSettings) -> StoredBackbone:
    if not settings.backbone:
        raise EexitError(f"--model.backbone is required: a hub name or a local folder. {SUPPORTED}")
    if settings.backbone in BUILTIN and not Path(settings.backbone, "config.json").exists():
        from eexit.models.adapters.builtin import load_builtin

        return load_builtin(settings)
    checkpoint = without_files(settings) or find_checkpoint(settings)
    if "architecture" in checkpoint.config and checkpoint.model_type not in FAMILIES:
        from eexit.models.adapters.timm_models import load_timm

        return load_timm(checkpoint, settings)
    from eexit.models.adapters import hub, text, vision

    families = hub.families_of(checkpoint, settings)
    load = text.load_text if families[0].modality == "text" else vision.load_vision
    return load(checkpoint, families, settings)


def without_files(settings: ModelSettings) -> Checkpoint | None:
    """A bare family of image models, or one of timm's names. Neither has a config.json to read."""
    name = str(settings.backbone)
    if Path(name).is_dir():
        return None
    if name in FAMILIES and FAMILIES[name].modality == "image" and not settings.pretrained:
        return Checkpoint(Source(name), Source(name), {"model_type": name}, has_files=False)
    if "/" not in (timm_name := name.removeprefix("timm/")) and not settings.revision:
        import timm

        if timm.is_model(timm_name):
            config = {"architecture": timm_name.partition(".")[0]}
            return Checkpoint(Source(name), Source(timm_name), config, has_files=False)
    return None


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

    family = FAMILIES.get(description.get("family") or description["config"]["model_type"])
    if family is None:
        kind = description["config"]["model_type"]
        raise EexitError(f"The run's backbone is of type {kind}, which this eexit lacks.")
    model = restore_model(description, family, weights, n_blocks)
    if family.modality == "image":
        from eexit.models.adapters.vision import VisionBackbone

        return VisionBackbone(model, ImageSpec(**description["image"]), description.get("processor"), family)
    from eexit.models.adapters.text import restore_text

    return restore_text(model, family, description, tokenizer)
