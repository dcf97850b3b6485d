"""Loading a transformers model from a checkpoint or from a run, and finding its family."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters import unsupported
from eexit.models.adapters.checkpoints import Notes, check_classifier, check_weights, classifier_notes
from eexit.models.adapters.folders import CONFIG, Checkpoint, Source, first_line
from eexit.models.adapters.merging import merged_checkpoint
from eexit.models.backbone import ModelSettings
from eexit.models.families import FAMILIES, Family

LOAD_OPTIONS = {"dtype": torch.float32, "attn_implementation": "sdpa"}
UNSTORED_SETTINGS = ("auto_map", "quantization_config", "transformers_version", "architectures", "dtype")
PLAIN_OUTPUTS = {"output_attentions": False, "return_dict": True, "chunk_size_feed_forward": 0}
"""Settings that change how a model hands back its results, and none of their values."""
CLASSIFIER_HEAD = re.compile(r"(classifier|pre_classifier|score)\.")
NEVER_NEEDED = re.compile(
    r"^(cls|lm_head|vocab_(transform|layer_norm|projector)|pooler|head|decoder|embed_out|\w+_predictions)\."
    r"|^(text_model|text_projection|visual_projection)\.|^logit_(scale|bias)$"
    r"|\.(position_ids|token_type_ids|mask_token|masked_bias|inv_freq|relative_position_index|attn\.bias|attention\.bias)$"
)
"""The heads of pretraining, text towers, and constants that older releases saved with the weights."""


def base_of(model: Any) -> Any:
    """The bare model inside a classifier. CLIP's and SigLIP's is their image tower."""
    return getattr(model, "vision_model", model.base_model)


def tower(config: Any) -> Any:
    return getattr(config, "vision_config", config)


def save_pretrained(model: Any, folder: Path) -> None:
    """Save a model as one file of weights, in whichever process asks."""
    model.should_save_on_this_rank = lambda *_: True  # In a process group, only rank 0 would.
    architectures = model.config.architectures  # Saving overwrites them.
    try:
        with quiet():
            model.save_pretrained(folder, max_shard_size="1000GB")
    except safetensors.SafetensorError as error:
        raise OSError(f"The weights cannot be written to {folder}: {error}") from error
    finally:
        del model.should_save_on_this_rank
        model.config.architectures = architectures


def plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Without the entries that name code to fetch, or that say nothing about the computation."""
    return {key: value for key, value in config.items() if key[0] != "_" and key not in UNSTORED_SETTINGS}


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the report of missing and unused weights, which `with_weights` returns."""
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


@contextmanager
def loading(settings: ModelSettings) -> Iterator[None]:
    try:
        with quiet():
            yield
    except EexitError:
        raise
    except Exception as error:  # The hub, the parsers and the models share no narrower base class.
        raise EexitError(
            f"--model.backbone {settings.backbone} cannot be loaded: {first_line(error)}"
        ) from error


MODALITIES = {"input_ids": "text", "pixel_values": "image"}


def families_of(checkpoint: Checkpoint, settings: ModelSettings) -> list[Family]:
    """A listed model's family, or else those whose layout it has. No weights are read."""
    name, kind = checkpoint.name, checkpoint.model_type
    if kind in FAMILIES:
        return [FAMILIES[kind]]
    if kind not in transformers.CONFIG_MAPPING:
        remote = (
            "It needs code of its own, which eexit never runs." if "auto_map" in checkpoint.config else ""
        )
        raise unsupported(name, kind, remote)
    try:
        with quiet(), torch.device("meta"):
            model = new_model(transformers.MODEL_MAPPING, read_config(checkpoint, settings))
    except EexitError:
        raise
    except Exception as error:  # The models share no narrower base class.
        raise unsupported(name, kind) from error
    if any(part.endswith(".experts") for part, _ in model.named_modules()):
        raise unsupported(name, kind, "It is a mixture of experts, whose FLOPs eexit cannot count.")
    modality = MODALITIES.get(model.main_input_name)
    listed = {id(family): family for family in FAMILIES.values()}.values()
    found = [family for family in listed if family.modality == modality and family.fits(model)]
    no_limit = modality == "text" and not hasattr(model.config, "max_position_embeddings")
    if not found or no_limit or model.config.is_encoder_decoder:
        raise unsupported(name, kind)
    return found


def read_config(checkpoint: Checkpoint, settings: ModelSettings) -> Any:
    kind = checkpoint.model_type
    source = (
        checkpoint.adapter if checkpoint.adapter and checkpoint.adapter.file(CONFIG) else checkpoint.weights
    )
    config_class = transformers.CONFIG_MAPPING[kind]
    if not checkpoint.has_files:
        return config_class()
    config = config_class.from_pretrained(source.name, revision=source.revision)
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise EexitError(
            f"--model.backbone {settings.backbone} has position_embedding_type {positions}, "
            f"and transformers' {kind} runs absolute positions only."
        )
    return config


def with_options(config: Any, options: dict[str, Any]) -> Any:
    if unknown := [key for key in options if not hasattr(config, key)]:
        raise EexitError(f"--model.options: a {config.model_type} model has no setting {unknown[0]!r}.")
    values = config.to_dict() | PLAIN_OUTPUTS
    if values.get("layer_types") and "num_hidden_layers" in options:
        kinds, count = values["layer_types"], options["num_hidden_layers"]
        values["layer_types"] = kinds[:count] if count <= len(kinds) else None
    return type(config).from_dict(values | options)


def load_options(kind: Any) -> dict[str, Any]:
    """Each family's entry makes its masks for this kind of attention."""
    return LOAD_OPTIONS if kind._supports_sdpa else LOAD_OPTIONS | {"attn_implementation": "eager"}


def new_model(classes: Any, config: Any) -> Any:
    """With random weights. It goes by transformers' own classes, so no code of a checkpoint's can run."""
    kind = classes[type(config)]
    return kind._from_config(config, **load_options(kind))


def classes_for(family: Family, classifier: bool) -> Any:
    if not classifier:
        return transformers.MODEL_MAPPING
    if family.modality == "image":
        return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def load_model(
    checkpoint: Checkpoint, family: Family, settings: ModelSettings, causal: bool = False
) -> tuple[Any, Notes]:
    """The bare backbone, the classifier if its head is kept, or if `causal` the language model."""
    name, kept = checkpoint.name, settings.keep_head and not causal
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if causal else classes_for(family, kept)
    whole, weights, merged = read_config(checkpoint, settings), None, None
    if checkpoint.adapter and settings.pretrained:
        merged, weights = merged_checkpoint(checkpoint, whole)
        whole = merged.config
    if kept:
        check_keeps_head(checkpoint, whole)
    config = with_options(whole if kept else tower(whole), settings.options)
    if not settings.pretrained:
        return new_model(classes, config), Notes(checkpoint.warnings, revisions=checkpoint.revisions)
    model, unused = with_weights(classes, config, checkpoint.weights if weights is None else weights, name)
    if causal and getattr(merged, "generation_config", None):
        model.generation_config = getattr(merged, "generation_config", None)
    if kept:
        notes = classifier_notes(name, config.id2label, kept=True)
        warnings = notes.warnings + check_weights(name, (), unused)
    else:
        notes = notes_on(checkpoint, whole, unused)
        warnings = notes.warnings
    return model, Notes(warnings + checkpoint.warnings, notes.trained_labels, checkpoint.revisions)


def is_setfit(source: Source) -> bool:
    return bool(source.file("config_setfit.json")) or Path(source.name, "model_head.pkl").exists()


def check_keeps_head(checkpoint: Checkpoint, config: Any) -> None:
    name = checkpoint.name
    if is_setfit(checkpoint.named):
        raise EexitError(
            f"{name} is a SetFit model. Its head is a pickle, which can run code, so eexit does not open it. "
            "To train new heads on its body, use `eexit fit`."
        )
    check_classifier(name, config)
    if getattr(config, "auto_map", None):
        raise EexitError(f"The config.json of {name} names code of its own, so its head cannot be kept.")
    if foreign := [kind for kind in config.architectures or () if not hasattr(transformers, kind)]:
        raise EexitError(
            f"{name} was saved by the class {foreign[0]}, which is not transformers' own and may compute "
            "something else. Load it with that class and pass the model in Python, which compares the two."
        )


def notes_on(checkpoint: Checkpoint, config: Any, unused: list[str]) -> Notes:
    """Whether the checkpoint is a trained classifier, and what else in it the backbone leaves aside."""
    name, head = checkpoint.name, [key for key in unused if CLASSIFIER_HEAD.match(key)]
    notes = Notes()
    if is_setfit(checkpoint.named):
        notes = classifier_notes(name, checkpoint.named.read("config_setfit.json").get("labels"))
    elif head or any(kind.endswith("Classification") for kind in config.architectures or ()):
        notes = classifier_notes(name, config.id2label)
    warnings = notes.warnings + check_weights(name, (), set(unused) - set(head))
    if getattr(config, "auto_map", None):
        warnings += (
            f"The config.json of {name} names code of its own, which is not run. "
            f"The weights are run as transformers' {config.model_type}.",
        )
    return Notes(warnings, notes.trained_labels)


def restore_model(
    description: dict[str, Any], family: Family, weights: dict[str, Tensor], n_blocks: int | None
) -> Any:
    settings = plain_settings(description["config"])
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise EexitError(
            f"The run's backbone is of type {settings['model_type']}, which transformers lacks here."
        )
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    if n_blocks and isinstance(family.blocks, str):
        tower(config).num_hidden_layers = n_blocks
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:n_blocks]
        weights = {name: value for name, value in weights.items() if block_of(name) < n_blocks}
    needed = {name: value.clone() for name, value in weights.items()}
    with quiet():
        return with_weights(classes_for(family, "classifier" in description), config, needed, "The run")[0]


def block_of(weight_name: str) -> int:
    """The first number in the name; 0 for the embeddings and the final norm."""
    return next((int(part) for part in weight_name.split(".") if part.isdigit()), 0)


def with_weights(
    classes: Any, config: Any, weights: Source | dict[str, Tensor], name: str
) -> tuple[Any, list[str]]:
    """The model, and the names of the checkpoint's weights that it has no place for."""
    kind, source = classes[type(config)], weights if isinstance(weights, Source) else None
    model, report = kind.from_pretrained(
        source and source.name,
        revision=source and source.revision,
        config=config,
        state_dict=None if source else weights,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **load_options(kind),
    )
    if report["mismatched_keys"]:
        key, saved, wanted = min(report["mismatched_keys"])
        raise EexitError(
            f"{name} holds {key} of shape {list(saved)}, and its configuration, "
            f"with any --model.options, asks for {list(wanted)}."
        )
    prefix = f"{model.base_model_prefix}."
    unused = [key for key in report["unexpected_keys"] if not NEVER_NEEDED.search(key.removeprefix(prefix))]
    is_bare = base_of(model) is model
    if needed := [key for key in report["missing_keys"] if not (is_bare and key.startswith("pooler."))]:
        check_weights(name, needed, unused)
    if report["missing_keys"]:
        model.pooler = None
    return model, unused
