"""Image models from transformers, and their pixels, checked against their own image processors."""

import inspect
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from torch import Tensor

from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.models.adapters import hub
from eexit.models.adapters.checkpoints import ODD_SIZES, Notes, check_channels, check_pixels, height_and_width
from eexit.models.adapters.folders import Checkpoint
from eexit.models.adapters.stepped import TransformersBackbone, adapted, check_runs
from eexit.models.backbone import Batch, Hidden, ModelSettings
from eexit.models.families import Family
from eexit.models.token_merging import BlockParts
from eexit.preprocessing import ImageSpec, described

USUAL_SIZE = 224
"""For a model whose configuration names no size of image, as a ResNet's does not."""
SUMMARY_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
"""The embeddings' parameters that come before the patches."""
WARPED_FROM = 384
"""From this size on, ConvNeXt's image processor scales to a square, and does not crop."""


class VisionBackbone(TransformersBackbone):
    def __init__(
        self,
        model: Any,
        spec: ImageSpec,
        processor: dict[str, Any] | None = None,
        family: Family | None = None,
    ) -> None:
        """`processor` has the settings of a kept classifier's image processor."""
        super().__init__(model, spec, family)
        self.spec = spec
        self.processor = processor
        # DINOv2 fits its position table to any image size unasked. Only a square table can be fitted.
        asks = "interpolate_pos_encoding" in inspect.signature(self.base.forward).parameters
        self.size_options = {"interpolate_pos_encoding": True} if asks and is_square(self.base.config) else {}

    def embed(self, batch: Batch) -> Hidden:
        return Hidden(
            self.family.embed(self.base, {"pixel_values": batch["pixel_values"], **self.size_options})
        )

    def forward(self, batch: Batch) -> Tensor:
        output = self.base(batch["pixel_values"], **self.size_options)
        return self.family.summary(Hidden(output.last_hidden_state))

    @property
    def summary_tokens(self) -> int | None:
        if self.family.parts is None:
            return None
        own = dict(self.base.embeddings.named_parameters(recurse=False))
        return sum(own[name].numel() // own[name].shape[-1] for name in SUMMARY_TOKENS if name in own)

    def block_parts(self, index: int) -> BlockParts:
        assert self.family.parts is not None
        return self.family.parts(self.stages[index])

    @cached_property
    def library_processor(self) -> Any:
        """The image processor as a pipeline loads it, with the library's default way to resample."""
        with tempfile.TemporaryDirectory() as folder, hub.quiet():
            Path(folder, "preprocessor_config.json").write_text(json.dumps(self.processor))
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)

    def library_batch(self, inputs: Sequence[Any]) -> Batch:
        images = [image.convert("L") for image in inputs] if len(self.spec.mean) == 1 else list(inputs)
        return {"pixel_values": self.library_processor(images, return_tensors="pt").pixel_values}

    def classify(self, batch: Batch) -> Tensor:
        return self.model(batch["pixel_values"], **self.size_options).logits

    def describe(self) -> dict[str, Any]:
        processor = {"processor": self.processor} if self.processor else {}
        return super().describe() | {"image": described(self.spec)} | processor


def own_shape(config: Any) -> tuple[int, int]:
    return height_and_width(getattr(config, "image_size", USUAL_SIZE))


def patch_shape(config: Any) -> tuple[int, int]:
    return height_and_width(getattr(config, "patch_size", 1))


def is_square(config: Any) -> bool:
    return all(height == width for height, width in (own_shape(config), patch_shape(config)))


def load_vision(checkpoint: Checkpoint, families: list[Family], settings: ModelSettings) -> VisionBackbone:
    name = checkpoint.name
    with hub.loading(settings):
        model, model_notes = hub.load_model(checkpoint, families[0], settings)
        config = hub.tower(model.config)
        check_channels(config.num_channels, name)
        spec, image_notes = own_spec(checkpoint, config)
        processor = kept_processor(checkpoint, image_notes) if settings.keep_head else None
    if settings.image_size is not None:
        spec = resized(spec, settings.image_size, config)
    shape, own = (spec.size, spec.width or spec.size), own_shape(config)
    if not is_square(config) and (config.model_type != "vit" or shape != own):
        raise EexitError(
            f"--model.backbone {name} has images or patches that are not square. That works only for a ViT, "
            f"at its own size of {own[0]} x {own[1]}. "
            f"This is a {config.model_type} at {shape[0]} x {shape[1]}."
        )
    spec = replace(spec, plain_rgb=settings.keep_head)
    backbone = adapted(model, families, lambda family: VisionBackbone(model, spec, processor, family), name)
    if shape != own:
        check_runs(backbone, probe_inputs("image")[:1], name)
    model_notes.add_to(backbone)
    if settings.pretrained:
        image_notes.add_to(backbone)
    return backbone


def load_processor(checkpoint: Checkpoint, **options: Any) -> Any:
    source = checkpoint.preprocessing or checkpoint.named
    return transformers.AutoImageProcessor.from_pretrained(
        source.name, revision=source.revision, trust_remote_code=False, **options
    )


def kept_processor(checkpoint: Checkpoint, notes: Notes) -> dict[str, Any]:
    """The settings of a classifier's image processor. `notes` warn where eexit had to depart from it."""
    if notes.warnings:
        raise EexitError(
            f"{checkpoint.name} needs an image processor that gives all images one shape, for its head to be "
            "kept. Save the one that it was trained with into the same folder."
        )
    return hub.plain_settings(json.loads(load_processor(checkpoint).to_json_string()))


def resized(spec: ImageSpec, size: int, config: Any) -> ImageSpec:
    """The same steps, ending in a square of side `size`."""
    if size % (patch := patch_shape(config)[0]):
        raise EexitError(f"--model.image_size must be a multiple of {patch}; got {size}.")
    return replace(spec, size=size, resize=spec.resize * size // spec.size, width=None, resize_width=None)


def plain_spec(config: Any) -> ImageSpec:
    """Scales images to the model's own shape, and pixels to [-1, 1]."""
    half = [0.5] * config.num_channels
    height, width = own_shape(config)
    other = None if width == height else width
    return ImageSpec(height, height, False, int(Image.Resampling.BILINEAR), half, half, other, other)


def own_spec(checkpoint: Checkpoint, config: Any) -> tuple[ImageSpec, Notes]:
    """The preprocessing that the checkpoint was published with, checked against its image processor."""
    name, source = checkpoint.name, checkpoint.preprocessing or checkpoint.named
    if not (checkpoint.has_files and source.has_any(("preprocessor_config.json", "processor_config.json"))):
        warning = f"{name} has no preprocessor_config.json, so pixels are scaled to [-1, 1]."
        return plain_spec(config), Notes((warning,))
    processor = load_processor(checkpoint, backend="pil")
    spec = spec_of(processor, config)
    what = f"the {type(processor).__name__} that the preprocessor_config.json of {source} describes"

    def own(image: Image.Image) -> Any:
        return processor(image).pixel_values[0]

    if (
        len({own(Image.new("RGB" if config.num_channels == 3 else "L", size)).shape for size in ODD_SIZES})
        == 1
    ):
        check_pixels(spec, own, what)
        return spec, Notes()
    # Without a crop, this processor gives each image a shape of its own, and a batch needs one shape.
    width = spec.width or spec.size
    check_pixels(spec, own, what, [(width, spec.size)])
    warning = (
        f"The image processor of {name} gives images no fixed shape, so eexit brings each to "
        f"{spec.size} x {width} pixels."
    )
    return spec, Notes((warning,))


def spec_of(processor: Any, config: Any) -> ImageSpec:
    size = processor.size if processor.do_resize else {}
    edge = size.get("shortest_edge")
    own_height, own_width = own_shape(config)
    resize = edge or size.get("height") or own_height
    resize_width = edge or size.get("width") or own_width
    height = processor.crop_size["height"] if processor.do_center_crop else resize
    width = processor.crop_size["width"] if processor.do_center_crop else resize_width
    if edge and getattr(processor, "crop_pct", None) and not processor.do_center_crop:  # ConvNeXt's.
        resize = resize_width = int(edge / processor.crop_pct) if edge < WARPED_FROM else edge
        edge = edge if edge < WARPED_FROM else None
    # A spec always divides by 255, so any other factor goes into the mean and the spread.
    factor = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (
        (np.resize(values if processor.do_normalize else plain, config.num_channels) / factor).tolist()
        for values, plain in ((processor.image_mean, 0.0), (processor.image_std, 1.0))
    )
    return ImageSpec(
        size=height,
        resize=resize,
        keep_aspect=bool(edge),
        resample=int(processor.resample),
        mean=mean,
        std=std,
        width=None if width == height else width,
        resize_width=None if resize_width == resize else resize_width,
    )
