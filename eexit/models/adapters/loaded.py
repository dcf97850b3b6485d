"""A model that the caller has already loaded, saved so that it is attached and checked as any folder is."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from eexit.config import cache_root
from eexit.errors import EexitError
from eexit.files import moved_by_content
from eexit.inputs import probe_inputs
from eexit.models.adapters import load_backbone
from eexit.models.attach import agree
from eexit.models.backbone import Batch, ModelSettings

VIT_ARGUMENTS = {
    "img_size": lambda model: list(model.patch_embed.img_size),
    "patch_size": lambda model: list(model.patch_embed.patch_size),
    "in_chans": lambda model: model.patch_embed.proj.in_channels,
    "embed_dim": lambda model: model.embed_dim,
    "depth": lambda model: len(model.blocks),
    "num_heads": lambda model: model.blocks[0].attn.num_heads,
    "mlp_ratio": lambda model: model.blocks[0].mlp.fc1.out_features / model.embed_dim,
    "global_pool": lambda model: model.global_pool,
}
"""timm does not record the arguments that a model was made with. These can be read off a ViT."""


def checkpoint_of(model: Any, tokenizer: Any, cache: str | Path | None) -> str:
    """A name as it is, or a folder in the cache with a copy of a loaded model. The model is not changed."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise EexitError(f"`tokenizer` for {model} must be a hub name or a folder.")
        return os.fspath(model)
    if not (hasattr(model, "save_pretrained") or hasattr(model, "pretrained_cfg")):
        raise EexitError(
            f"The model is a {type(model).__name__}. Give a name, a folder, a transformers or timm model, an "
            "eexit.Backbone or a ModelSettings."
        )
    models = cache_root(cache) / "models"
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=models, prefix=".") as scratch:
        if hasattr(model, "save_pretrained"):
            save_transformers(model, tokenizer, Path(scratch))
        else:
            save_timm(model, Path(scratch))
        return str(moved_by_content(Path(scratch), models))


def check_same_classifier(model: Any, checkpoint: str) -> None:
    """Refuse a loaded classifier whose saved copy gives other logits. A certificate rests on the copy."""
    backbone = load_backbone(ModelSettings(checkpoint, keep_head=True)).eval()
    own = copy.deepcopy(model).cpu().float().eval()
    for row in probe_inputs("image" if backbone.modality == "image" else "text"):
        batch = backbone.library_batch([row])
        try:
            with torch.no_grad():
                same = agree(logits_of(own, batch), backbone.classify(batch))
        except (TypeError, LookupError):  # Its forward pass takes or gives something else.
            same = False
        if not same:
            raise EexitError(
                f"This {type(model).__name__} gives other logits than its library's class does with the same "
                "weights, so its head cannot be kept. eexit cannot follow a changed `forward` or a hook. For "
                "timm, save it with timm.models.save_for_hf(model, folder, model_args=...), and pass that."
            )


def logits_of(model: Any, batch: Batch) -> Tensor:
    found = model(batch["pixel_values"]) if "pixel_values" in batch else model(**batch)
    return found if isinstance(found, Tensor) else found["logits" if isinstance(found, Mapping) else 0]


def save_transformers(model: Any, tokenizer: Any, folder: Path) -> None:
    import transformers

    from eexit.models.adapters.folders import Source
    from eexit.models.adapters.hub import quiet, save_pretrained, tower
    from eexit.models.adapters.merging import copy_of_adapted, merged

    if hasattr(model, "merge_and_unload"):  # A PEFT model would save its adapter alone.
        model = merged(copy_of_adapted(model))
        model.config.architectures = [type(model).__name__]
    save_pretrained(model, folder)
    config, kinds = copy.deepcopy(model.config), [kind.__name__ for kind in type(model).__mro__]
    if stock := [name for name in kinds if name.endswith("Classification") and hasattr(transformers, name)]:
        config.architectures = stock[:1]  # For a subclass, `check_same_classifier` compares the two.
    if any(name.endswith("Classification") for name in config.architectures or ()):
        config.save_pretrained(folder)  # A bare backbone from a trained classifier still says so.
    if model.name_or_path:
        with suppress(OSError, ValueError):
            if setfit := Source(model.name_or_path).file("config_setfit.json"):
                shutil.copy(setfit, folder)
        if Path(model.name_or_path, "model_head.pkl").exists():
            (folder / "model_head.pkl").touch()
    is_text = model.main_input_name == "input_ids" and tower(config) is config  # CLIP reads images here.
    if tokenizer is None and model.name_or_path:
        reader = transformers.AutoTokenizer if is_text else transformers.AutoImageProcessor
        with suppress(OSError, ValueError), quiet():
            tokenizer = reader.from_pretrained(model.name_or_path)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif is_text:
        raise EexitError(f"No tokenizer was found for this {type(model).__name__}. Pass it as `tokenizer`.")


def save_timm(model: Any, folder: Path) -> None:
    """Refuse a model that its saved copy does not reproduce, as when it was made with other arguments."""
    import timm

    published = {
        name: value
        for name, value in model.pretrained_cfg.items()
        if name not in ("file", "state_dict", "source")
    }
    config = {
        "architecture": published["architecture"],
        "num_classes": model.num_classes,
        "pretrained_cfg": published,
    }
    if isinstance(model, timm.models.VisionTransformer):
        config["model_args"] = {name: read(model) for name, read in VIT_ARGUMENTS.items()}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: value.detach().cpu().contiguous() for name, value in model.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    try:
        with torch.random.fork_rng(devices=[]):
            saved = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        size = config.get("model_args", {}).get("img_size") or published["input_size"][1:]
        channels = next(each for each in saved.modules() if isinstance(each, torch.nn.Conv2d)).in_channels
        image = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            own = copy.deepcopy(model).cpu().float().eval()
            same = torch.allclose(saved.forward_features(image), own.forward_features(image), atol=1e-3)
    except (RuntimeError, TypeError):
        same = False
    if not same:
        raise EexitError(
            f"This {config['architecture']} was made with arguments that timm does not record. Save it with "
            "timm.models.save_for_hf(model, folder, model_args=...), and pass that folder."
        )
