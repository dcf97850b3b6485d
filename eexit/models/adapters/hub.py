"""What the text and vision adapters for transformers share: loading, storing and pooling."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.adapters import IMAGE_TYPES, TEXT_TYPES, first_line, read_config
from eexit.models.adapters.checkpoints import Notes, check_weights, classifier_notes, find_file
from eexit.models.adapters.classifiers import LAYOUTS, check_classifier
from eexit.models.backbone import Hidden, ModelSettings, StoredBackbone

LOAD_OPTIONS = {"dtype": torch.float32, "attn_implementation": "sdpa"}
UNSTORED_SETTINGS = ("auto_map", "quantization_config", "transformers_version", "architectures", "dtype")
PLAIN_OUTPUTS = {"output_attentions": False, "return_dict": True, "chunk_size_feed_forward": 0}
"""Settings that change how a model hands back its results, and none of their values."""
CLASSIFIER_HEAD = re.compile(r"(classifier|pre_classifier|score)\.")
NEVER_NEEDED = re.compile(
    r"^(cls|lm_head|vocab_(transform|layer_norm|projector)|pooler)\."
    r"|\.(position_ids|token_type_ids|mask_token|masked_bias|inv_freq|attn\.bias|attention\.bias)$"
)
"""The heads of pretraining, and constants that older releases of transformers saved with the weights."""


class TransformersBackbone(StoredBackbone):
    """Features are the summary token joined with the mean token, after the model's final norm.

    `whole` is a bare model, or a classifier whose head is kept.
    """

    def __init__(self, whole: Any, blocks: nn.ModuleList, final_norm: nn.Module | None = None) -> None:
        super().__init__()
        model = whole.base_model
        # A tuple keeps these out of the module tree, where they would be stored and trained a second time.
        self.aside = (final_norm, getattr(model, "pooler", None))
        self.stages = tuple(blocks)
        self.model, self.n_blocks, self.token_width = whole, len(blocks), model.config.hidden_size
        if not self.has_head:
            model.pooler = None

    @property
    def base(self) -> Any:
        return self.model.base_model

    @property
    def has_head(self) -> bool:
        return self.base is not self.model

    def output_layer(self) -> nn.Linear | None:
        layout = LAYOUTS[self.model.config.model_type]
        return self.model.get_submodule(layout.output) if self.has_head else None

    def head_features(self, hidden: Hidden) -> Tensor:
        return LAYOUTS[self.model.config.model_type].features(self.model, hidden)

    def last_block(self, hidden: Hidden) -> Hidden:
        one_token = LAYOUTS[self.model.config.model_type].last_block
        return Hidden(one_token(self.stages[-1], hidden)) if one_token else super().last_block(hidden)

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        norm = self.aside[0]
        return self.summarise(hidden if norm is None else Hidden(norm(hidden.values), hidden.lengths))

    def summarise(self, hidden: Hidden) -> Tensor:
        return torch.cat([hidden.values[:, 0], hidden.mean()], dim=-1)

    def pretrained_pooler(self) -> nn.Linear | None:
        return getattr(self.aside[1], "dense", None)

    def describe(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        kept = {"classifier": True} if self.has_head else {}
        return {"library": "transformers", "config": plain_settings(config)} | kept

    def stored_weights(self) -> dict[str, Tensor]:
        """Under the hub's names, which every release of transformers reads; its module names change."""
        with tempfile.TemporaryDirectory() as folder:
            save_pretrained(self.model, Path(folder))
            return safetensors.torch.load((Path(folder) / "model.safetensors").read_bytes())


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


def load_model(model_type: str, settings: ModelSettings, causal: bool = False) -> tuple[Any, Notes]:
    """The bare backbone, the classifier if its head is kept, or if `causal` the language model."""
    name = str(settings.backbone)
    bare = name == model_type and not settings.pretrained and not Path(model_type).is_dir()
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class() if bare else config_class.from_pretrained(name)
    if unknown := [key for key in settings.options if not hasattr(config, key)]:
        raise EexitError(f"--model.options: a {model_type} model has no setting {unknown[0]!r}.")
    config = config_class.from_dict(config.to_dict() | settings.options | PLAIN_OUTPUTS)
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise EexitError(
            f"--model.backbone {name} has position_embedding_type {positions}, "
            f"and transformers' {model_type} runs absolute positions only."
        )
    if not settings.pretrained:
        builder = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        return builder.from_config(config, **LOAD_OPTIONS), Notes()
    if settings.keep_head:
        return load_classifier(name, config)
    model, unused = with_weights(config, name, causal=causal)
    return model, notes_on(name, config, unused)


def load_classifier(name: str, config: Any) -> tuple[Any, Notes]:
    check_classifier(name, config)
    if getattr(config, "auto_map", None):
        raise EexitError(f"The config.json of {name} names code of its own, so its head cannot be kept.")
    if foreign := [kind for kind in config.architectures or () if not hasattr(transformers, kind)]:
        raise EexitError(
            f"{name} was saved by the class {foreign[0]}, which is not transformers' own and may compute "
            "something else. Load it with that class and pass the model in Python, which compares the two."
        )
    model, unused = with_weights(config, name, classifier=True)
    notes = classifier_notes(name, config.id2label, kept=True)
    return model, Notes(notes.warnings + check_weights(name, (), unused), notes.trained_labels)


def notes_on(name: str, config: Any, unused: list[str]) -> Notes:
    """Whether the checkpoint is a trained classifier, and what else in it the backbone leaves aside."""
    setfit = find_file(name, "config_setfit.json")
    head = [key for key in unused if CLASSIFIER_HEAD.match(key)]
    notes = Notes()
    if setfit or Path(name, "model_head.pkl").exists():
        notes = classifier_notes(name, read_config(setfit).get("labels") if setfit else None)
    elif head or any(kind.endswith("Classification") for kind in config.architectures or ()):
        notes = classifier_notes(name, config.id2label)
    warnings = notes.warnings + check_weights(name, (), set(unused) - set(head))
    if getattr(config, "auto_map", None):
        warnings += (
            f"The config.json of {name} names code of its own, which is not run. "
            f"The weights are run as transformers' {config.model_type}.",
        )
    return Notes(warnings, notes.trained_labels)


def restore_model(description: dict[str, Any], weights: dict[str, Tensor], n_blocks: int | None) -> Any:
    settings = plain_settings(description["config"])
    if settings["model_type"] not in TEXT_TYPES + IMAGE_TYPES:
        raise EexitError(f"The run's backbone is of type {settings['model_type']}, which this eexit lacks.")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.num_hidden_layers = n_blocks or config.num_hidden_layers
    needed = {
        name: value.clone() for name, value in weights.items() if block_of(name) < config.num_hidden_layers
    }
    with quiet():
        return with_weights(config, None, needed, classifier="classifier" in description)[0]


def block_of(weight_name: str) -> int:
    """The first number in the name; 0 for the embeddings and the final norm."""
    return next((int(part) for part in weight_name.split(".") if part.isdigit()), 0)


def with_weights(
    config: Any,
    name: str | None,
    weights: dict[str, Tensor] | None = None,
    causal: bool = False,
    classifier: bool = False,
) -> tuple[Any, list[str]]:
    """The model, and the names of the checkpoint's weights that it has no place for."""
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if causal else transformers.MODEL_MAPPING
    if classifier and config.model_type in IMAGE_TYPES:
        classes = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    elif classifier:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    model, report = classes[type(config)].from_pretrained(
        name,
        config=config,
        state_dict=weights,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **LOAD_OPTIONS,
    )
    if report["mismatched_keys"]:
        key, saved, wanted = min(report["mismatched_keys"])
        raise EexitError(
            f"{name or 'The run'} holds {key} of shape {list(saved)}, and its configuration, "
            f"with any --model.options, asks for {list(wanted)}."
        )
    prefix = f"{model.base_model_prefix}."
    unused = [key for key in report["unexpected_keys"] if not NEVER_NEEDED.search(key.removeprefix(prefix))]
    if needed := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        check_weights(name or "The run", needed, unused)
    if report["missing_keys"]:
        model.pooler = None
    return model, unused
