"""ViT and DINOv2 from transformers."""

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
from eexit.models.adapters import hub
from eexit.models.adapters.checkpoints import Notes, check_channels, check_pixels, find_file, height_and_width
from eexit.models.backbone import Batch, Hidden, ModelSettings, as_batch
from eexit.preprocessing import ImageSpec, described


class VisionBackbone(hub.TransformersBackbone):
    modality = "image"

    def __init__(self, model: Any, spec: ImageSpec, processor: dict[str, Any] | None = None) -> None:
        """`processor` has the settings of a kept classifier's image processor."""
        is_vit, base = model.config.model_type == "vit", model.base_model
        super().__init__(model, base.layers if is_vit else base.encoder.layer, base.layernorm)
        self.spec = spec
        self.processor = processor
        # DINOv2 fits its position table to any image size unasked. Only a square table can be fitted.
        self.size_options = {"interpolate_pos_encoding": True} if is_vit and is_square(model.config) else {}

    @property
    def plain_rgb(self) -> bool:
        return self.spec.plain_rgb

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return as_batch(self.spec(inputs))

    def embed(self, batch: Batch) -> Hidden:
        return Hidden(self.base.embeddings(batch["pixel_values"], **self.size_options))

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.stages[index](hidden.values)

    def forward(self, batch: Batch) -> Tensor:
        return self.summarise(Hidden(self.base(batch["pixel_values"], **self.size_options).last_hidden_state))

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


def is_square(config: Any) -> bool:
    return all(len(set(height_and_width(size))) == 1 for size in (config.image_size, config.patch_size))


def load_vision(model_type: str, settings: ModelSettings) -> VisionBackbone:
    name = str(settings.backbone)
    with hub.loading(settings):
        model, model_notes = hub.load_model(model_type, settings)
        check_channels(model.config.num_channels, name)
        spec, image_notes = own_spec(name, model.config)
        processor = kept_processor(name, image_notes) if settings.keep_head else None
    if settings.image_size is not None:
        spec = resized(spec, settings.image_size, model.config)
    shape = (spec.size, spec.width or spec.size)
    own_shape = height_and_width(model.config.image_size)
    if not is_square(model.config) and (model_type != "vit" or shape != own_shape):
        raise EexitError(
            f"--model.backbone {name} has images or patches that are not square. That works only for a ViT, "
            f"at its own size of {own_shape[0]} x {own_shape[1]}. "
            f"This is a {model_type} at {shape[0]} x {shape[1]}."
        )
    backbone = VisionBackbone(model, replace(spec, plain_rgb=settings.keep_head), processor)
    model_notes.add_to(backbone)
    if settings.pretrained:
        image_notes.add_to(backbone)
    return backbone


def kept_processor(name: str, notes: Notes) -> dict[str, Any]:
    """The settings of a classifier's image processor. `notes` warn where eexit had to depart from it."""
    if notes.warnings:
        raise EexitError(
            f"{name} needs an image processor that gives all images one shape, for its head to be kept. Save "
            "the one that it was trained with into the same folder."
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return hub.plain_settings(json.loads(processor.to_json_string()))


def resized(spec: ImageSpec, size: int, config: Any) -> ImageSpec:
    """The same steps, ending in a square of side `size`."""
    if size % (patch := height_and_width(config.patch_size)[0]):
        raise EexitError(f"--model.image_size must be a multiple of {patch}; got {size}.")
    return replace(spec, size=size, resize=spec.resize * size // spec.size, width=None, resize_width=None)


def own_spec(name: str, config: Any) -> tuple[ImageSpec, Notes]:
    """The preprocessing that the checkpoint was published with, checked against its image processor."""
    bare = name == config.model_type and not Path(name).is_dir()
    if bare or not (find_file(name, "preprocessor_config.json") or find_file(name, "processor_config.json")):
        half = [0.5] * config.num_channels
        height, width = height_and_width(config.image_size)
        other = None if width == height else width
        warning = f"{name} has no preprocessor_config.json, so pixels are scaled to [-1, 1]."
        spec = ImageSpec(height, height, False, int(Image.Resampling.BILINEAR), half, half, other, other)
        return spec, Notes((warning,))
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
    spec = spec_of(processor, config)
    what = f"the {type(processor).__name__} that the preprocessor_config.json of {name} describes"

    def own(image: Image.Image) -> Any:
        return processor(image).pixel_values[0]

    if processor.do_center_crop or (processor.do_resize and not spec.keep_aspect):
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
    own_height, own_width = height_and_width(config.image_size)
    resize = edge or size.get("height") or own_height
    resize_width = edge or size.get("width") or own_width
    height = processor.crop_size["height"] if processor.do_center_crop else resize
    width = processor.crop_size["width"] if processor.do_center_crop else resize_width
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
