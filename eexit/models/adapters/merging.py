"""A checkpoint's PEFT adapter, merged into its base model."""

import copy
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from eexit.errors import EexitError
from eexit.models.adapters.folders import CONFIG, WEIGHT_FILES, Checkpoint, Source

PREFIX = "base_model.model."
TASK_CLASSES = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "classifier.1.weight", "score.weight")


def merged_checkpoint(checkpoint: Checkpoint, config: Any) -> tuple[Any, dict[str, Tensor]]:
    """The merged model, and those of its weights that the base or the adapter supplied."""
    import peft

    source = checkpoint.adapter
    assert source is not None
    saved = adapter_weights(source)
    settings = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
    if settings.is_prompt_learning:
        raise EexitError(
            f"{source} holds a PEFT adapter of type {settings.peft_type.value}, which adds tokens to the "
            "input. eexit needs one that can be merged into the weights, such as LoRA."
        )
    kind = trained_class(settings, config, source)
    head = next((saved[PREFIX + name] for name in OUTPUT_LAYERS if PREFIX + name in saved), None)
    if head is None and str(getattr(settings.task_type, "value", settings.task_type)) == "SEQ_CLS":
        settings.task_type = settings.modules_to_save = None  # The base's own head stays.
    elif head is not None and len(head) != config.num_labels:
        config.num_labels = len(head)
    model, absent = load_base(kind, config, checkpoint.weights, saved)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, settings)
        found = adapted.load_adapter(source.name, "default", revision=source.revision, torch_device="cpu")
        if wrong := [*found.unexpected_keys, *found.missing_keys]:
            raise EexitError(
                f"The PEFT adapter in {source} does not fit its base model {checkpoint.weights}: "
                f"{min(wrong)} is in one and not in the other."
            )
        model = merged(adapted)
    model.config.architectures = [kind.__name__]
    absent -= {name.removeprefix(PREFIX) for name in saved}
    return model, {name: value for name, value in model.state_dict().items() if name not in absent}


def merged(adapted: Any) -> Any:
    """The plain model. An adapted layer first gets its own copy of a tied weight, or both would change."""
    uses = Counter(id(value) for _, value in adapted.named_parameters(remove_duplicate=False))
    layers = [layer for name, layer in adapted.named_modules() if name.endswith(".base_layer")]
    tied = [layer for layer in layers if uses[id(getattr(layer, "weight", None))] > 1]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    model = adapted.merge_and_unload(safe_merge=True)
    if tied:
        model.config.tie_word_embeddings = False
    return model


def copy_of_adapted(adapted: Any) -> Any:
    """A deep copy. With `ensure_weight_tying`, PEFT keeps views of weights, which torch will not copy."""
    options = [getattr(layer, "kwargs", {}) for layer in adapted.modules()]
    views = [view for each in options for view in (each.get("tied_adapter") or {}).values()]
    return copy.deepcopy(adapted, {id(view): view.detach().clone() for view in views})


def adapter_weights(source: Source) -> dict[str, Tensor]:
    if file := source.file("adapter_model.safetensors") or source.file("adapter_model.bin"):
        return load_state_dict(str(file), weights_only=True)
    raise EexitError(f"The PEFT adapter in {source} lacks its adapter_model.safetensors.")


def base_weights(base: Source) -> dict[str, Tensor]:
    """Read here, since transformers, given the folder, would attach an adapter that lies in it."""
    first = next(filter(base.file, WEIGHT_FILES), WEIGHT_FILES[0])
    names = sorted(set(base.read(first)["weight_map"].values())) if first.endswith(".json") else [first]
    weights: dict[str, Tensor] = {}
    for name in names:
        if (file := base.file(name)) is None:
            raise EexitError(f"The PEFT adapter's base model {base} lacks its {name}.")
        weights |= load_state_dict(str(file), weights_only=True)
    return weights


def trained_class(settings: Any, config: Any, source: Source) -> Any:
    """The class of transformers in which the adapter was trained. Its weights are named after that one's."""
    task = getattr(settings.task_type, "value", settings.task_type)
    if task in TASK_CLASSES:
        return getattr(transformers, TASK_CLASSES[task])[type(config)]
    names = [(settings.auto_mapping or {}).get("base_model_class"), *(config.architectures or ())]
    for name in filter(None, names):
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if task:
        raise EexitError(f"The PEFT adapter in {source} is for the task {task}, which eexit does not read.")
    return transformers.MODEL_MAPPING[type(config)]


def load_base(kind: Any, config: Any, base: Source, saved: dict[str, Tensor]) -> tuple[Any, set[str]]:
    """The base model, with room for tokens that were added, and the names of its weights that are random."""
    config.vocab_size = base.read(CONFIG).get("vocab_size", getattr(config, "vocab_size", None))
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=base_weights(base),
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if model.can_generate() and (generation := base.read("generation_config.json")):
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    if config.vocab_size:
        table = next(name for name, part in model.named_modules() if part is model.get_input_embeddings())
        for name in ("weight", "base_layer.weight"):
            if (rows := saved.get(f"{PREFIX}{table}.{name}")) is not None and len(rows) != config.vocab_size:
                model.resize_token_embeddings(len(rows), mean_resizing=False)
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
