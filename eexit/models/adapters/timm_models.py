"""ViT, ResNet and EfficientNet from timm."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.adapters import SUPPORTED
from eexit.models.adapters.checkpoints import (
    MERGE_FIRST,
    ImageBackbone,
    Notes,
    check_channels,
    check_pixels,
    check_weights,
    classifier_notes,
    height_and_width,
)
from eexit.models.adapters.folders import WEIGHT_FILES, Checkpoint, first_line
from eexit.models.backbone import Batch, Hidden, ModelSettings
from eexit.models.families.layout import attend
from eexit.models.token_merging import BlockParts
from eexit.preprocessing import ImageSpec, described

WRAPPER_PREFIX = "timm_model."


class TimmBackbone(ImageBackbone):
    upstream: Any

    def __init__(
        self,
        model: Any,
        architecture: str,
        options: dict[str, Any],
        spec: ImageSpec,
        data: dict[str, Any] | None = None,
    ) -> None:
        """`data` is timm's data config, given where the model's own head is kept."""
        super().__init__(model, self.blocks_of(model), spec)
        self.architecture, self.options = architecture, options
        self.data = data

    def blocks_of(self, model: Any) -> list[nn.Module]:
        return list(model.blocks)

    def summarise(self, values: Tensor) -> Tensor:
        return values.mean((2, 3))

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return self.summarise(hidden.values)

    def forward(self, batch: Batch) -> Tensor:
        return self.summarise(self.model.forward_features(batch["pixel_values"]))

    def output_layer(self) -> nn.Linear | None:
        layer = self.model.get_classifier()
        return layer if isinstance(layer, nn.Linear) else None

    def head_features(self, hidden: Hidden) -> Tensor:
        return self.model.forward_head(hidden.values, pre_logits=True)

    def library_batch(self, inputs: Sequence[Any]) -> Batch:
        transform = timm.data.create_transform(**self.data or {})
        images = [image.convert("L") for image in inputs] if len(self.spec.mean) == 1 else inputs
        return {"pixel_values": torch.stack([transform(image) for image in images])}

    def classify(self, batch: Batch) -> Tensor:
        return self.model(batch["pixel_values"])

    def describe(self) -> dict[str, Any]:
        kept = {"classes": self.model.num_classes, "data": self.data} if self.data else {}
        named = {"library": "timm", "architecture": self.architecture, "options": self.options}
        return named | {"image": described(self.spec)} | kept


class Vit(TimmBackbone):
    """Features are the first token joined with the mean token, after the model's final norm."""

    upstream = timm.models.VisionTransformer

    def __init__(self, model: Any, *args: Any) -> None:
        super().__init__(model, *args)
        self.token_width = model.embed_dim

    def embed(self, batch: Batch) -> Hidden:
        tokens = self.model._pos_embed(self.model.patch_embed(batch["pixel_values"]))
        return Hidden(self.model.norm_pre(self.model.patch_drop(tokens)))

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return self.summarise(self.model.norm(hidden.values))

    def summarise(self, values: Tensor) -> Tensor:
        return torch.cat([values[:, 0], values.mean(1)], dim=-1)

    def head_features(self, hidden: Hidden) -> Tensor:
        return super().head_features(Hidden(self.model.norm(hidden.values)))

    def last_block(self, hidden: Hidden) -> Hidden:
        block: Any = self.stages[-1]
        if self.model.global_pool != "token" or type(block) is not timm.models.vision_transformer.Block:
            return super().last_block(hidden)
        parts = self.block_parts(-1)
        queries, keys, values = parts.project(hidden.values)
        first = hidden.values[:, :1] + parts.output(attend(queries[:, :1], keys, values, parts.heads, None))
        return Hidden(first + parts.feed(first))

    @property
    def summary_tokens(self) -> int:
        return self.model.num_prefix_tokens

    def block_parts(self, index: int) -> BlockParts:
        block: Any = self.stages[index]
        own = block.attn

        def project(tokens: Tensor) -> list[Tensor]:
            queries, keys, values = (
                own.qkv(block.norm1(tokens)).unflatten(-1, (3, own.num_heads, -1)).unbind(2)
            )
            return [part.flatten(2) for part in (own.q_norm(queries), own.k_norm(keys), values)]

        return BlockParts(
            own.num_heads,
            project,
            lambda mixed: block.ls1(own.proj(own.norm(mixed))),
            lambda tokens: block.ls2(block.mlp(block.norm2(tokens))),
        )


class ResNet(TimmBackbone):
    upstream = timm.models.ResNet

    def blocks_of(self, model: Any) -> list[nn.Module]:
        return [*model.layer1, *model.layer2, *model.layer3, *model.layer4]

    def embed(self, batch: Batch) -> Hidden:
        model = self.model
        return Hidden(model.maxpool(model.act1(model.bn1(model.conv1(batch["pixel_values"])))))


class EfficientNet(TimmBackbone):
    """The last block includes the widening convolution that follows it, as the plain model runs it."""

    upstream = timm.models.EfficientNet

    def blocks_of(self, model: Any) -> list[nn.Module]:
        *blocks, last = (block for stage in model.blocks for block in stage)
        return [*blocks, nn.Sequential(last, model.conv_head, model.bn2)]

    def embed(self, batch: Batch) -> Hidden:
        return Hidden(self.model.bn1(self.model.conv_stem(batch["pixel_values"])))


ADAPTERS: dict[str, type[TimmBackbone]] = {
    "vision_transformer": Vit,
    "deit": Vit,
    "resnet": ResNet,
    "efficientnet": EfficientNet,
}


def adapter_of(architecture: str) -> type[TimmBackbone]:
    for module, adapter in ADAPTERS.items():
        if timm.models.is_model_in_modules(architecture, [module]):
            return adapter
    raise EexitError(f"--model.backbone: timm's {architecture} is of another family. {SUPPORTED}")


def create(
    source: str, architecture: str, pretrained: bool, options: dict[str, Any], classes: int | None = 0
) -> Any:
    """The model with a head for so many classes. None keeps the checkpoint's own."""
    if unknown := set(options) - set(inspect.signature(adapter_of(architecture).upstream).parameters):
        raise EexitError(f"--model.options: timm's {architecture} has no setting {min(unknown)!r}.")
    try:
        overlay = unwrapped_weights(source) if pretrained else None
        head = {} if classes is None else {"num_classes": classes}
        return timm.create_model(source, pretrained, pretrained_cfg_overlay=overlay, **options | head)
    except Exception as error:  # The hub, the parsers and the models share no narrower base class.
        raise EexitError(f"--model.backbone {source} cannot be loaded: {first_line(error)}") from error


def unwrapped_weights(source: str) -> dict[str, Any] | None:
    """For a folder saved by transformers' TimmWrapper, its weights under the names that timm reads."""
    file = Path(source.removeprefix("local-dir:"), "model.safetensors")
    if not source.startswith("local-dir:") or not file.is_file():
        return None
    with safetensors.safe_open(file, "pt") as saved:
        names = saved.keys()
        if not all(name.startswith(WRAPPER_PREFIX) for name in names):
            return None
        weights = {name.removeprefix(WRAPPER_PREFIX): saved.get_tensor(name) for name in names}
    return {"source": "", "state_dict": weights}


@contextmanager
def load_reports(kind: type[nn.Module]) -> Iterator[list[Any]]:
    """What `load_state_dict` finds for a model of this kind that is built inside. timm only logs it."""
    reports: list[Any] = []
    hooks: dict[nn.Module, Any] = {}

    def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(parent, kind) and parent not in hooks:
            hooks[parent] = parent.register_load_state_dict_post_hook(lambda _, found: reports.append(found))

    with nn.modules.module.register_module_module_registration_hook(watch):
        yield reports
    for hook in hooks.values():
        hook.remove()


def source_of(checkpoint: Checkpoint) -> str:
    """The name that `create_model` takes."""
    source = checkpoint.weights
    if checkpoint.adapter:
        raise EexitError(f"{checkpoint.name} holds a PEFT adapter for a timm model. {MERGE_FIRST}")
    if not checkpoint.has_files:
        return source.name
    return f"hf-hub:{source}@{source.revision}" if source.revision else f"local-dir:{source}"


def revisions_of(checkpoint: Checkpoint, model: Any) -> dict[str, str]:
    """For one of its own names, timm picks the repository. The hub's cache tells which commit it read."""
    if checkpoint.has_files or not (repository := model.pretrained_cfg.get("hf_hub_id")):
        return checkpoint.revisions
    files = (try_to_load_from_cache(repository, file) for file in WEIGHT_FILES)
    return next(({repository: Path(file).parent.name} for file in files if isinstance(file, str)), {})


def load_timm(checkpoint: Checkpoint, settings: ModelSettings) -> TimmBackbone:
    name, config = checkpoint.name, checkpoint.config
    architecture = config["architecture"]
    options = (config.get("model_args") or {}) | settings.options
    adapter = adapter_of(architecture)
    if adapter is Vit and settings.image_size is not None:
        options["img_size"] = settings.image_size
    with load_reports(adapter.upstream) as reports:
        model = create(
            source_of(checkpoint),
            architecture,
            settings.pretrained,
            options,
            None if settings.keep_head else 0,
        )
    data = timm.data.resolve_model_data_config(model)
    height, width = height_and_width(settings.image_size or data["input_size"][1:])
    if adapter is Vit:  # The data config keeps the published size after an override.
        height, width = model.patch_embed.img_size
        options["img_size"] = height if height == width else [height, width]
    channels = options.get("in_chans", data["input_size"][0])
    check_channels(channels, name)
    if channels != 3:
        options["in_chans"] = channels
    data |= {key: np.resize(data[key], channels).tolist() for key in ("mean", "std")}
    data["input_size"] = [channels, height, width]
    spec = replace(own_spec(data, name), plain_rgb=settings.keep_head)
    backbone = adapter(model, architecture, options, spec, data if settings.keep_head else None)
    labels = config.get("label_names") or config.get("id2label")
    if settings.keep_head:
        classifier_notes(name, kept_labels(name, model, labels), kept=True).add_to(backbone)
    elif settings.pretrained and model.pretrained_cfg.get("num_classes"):
        classifier_notes(name, labels).add_to(backbone)
    if settings.pretrained:
        backbone.revisions = revisions_of(checkpoint, model)
    for report in reports:
        Notes(check_weights(name, report.missing_keys, report.unexpected_keys)).add_to(backbone)
    return backbone


def kept_labels(name: str, model: Any, stated: Any) -> Any:
    """The names of a kept head's classes: those stated, or else ImageNet's, or else their numbers."""
    if model.num_classes < 2:
        what = (
            "a regression model, with one output" if model.num_classes else "a backbone with no head to keep"
        )
        raise EexitError(f"{name} is {what}. eexit needs a classifier that gives each input one label.")
    if stated and len(stated) == model.num_classes:
        return stated
    if subset := timm.data.infer_imagenet_subset(model):
        return timm.data.ImageNetInfo(subset).label_descriptions()
    return range(model.num_classes)


def own_spec(data: dict[str, Any], name: str) -> ImageSpec:
    """The preprocessing that a data config describes, checked against timm's transform."""
    _, height, width = data["input_size"]
    resize, resize_width = (int(side / data["crop_pct"]) for side in (height, width))
    spec = ImageSpec(
        size=height,
        resize=resize,
        keep_aspect=data["crop_mode"] != "squash",
        resample=int(Image.Resampling[data["interpolation"].upper()]),
        mean=data["mean"],
        std=data["std"],
        width=None if width == height else width,
        resize_width=None if resize_width == resize else resize_width,
        round_crop=True,
    )
    what = f"timm's transform for {name}, whose crop_mode is {data['crop_mode']}"
    check_pixels(spec, timm.data.create_transform(**data), what)
    return spec


def restore_timm(description: dict[str, Any], weights: dict[str, Tensor]) -> TimmBackbone:
    architecture, options = description["architecture"], description["options"]
    model = create(architecture, architecture, False, options, description.get("classes", 0))
    spec = ImageSpec(**description["image"])
    backbone = adapter_of(architecture)(model, architecture, options, spec, description.get("data"))
    backbone.load_state_dict(weights)
    return backbone
