"""Text models from transformers, and their tokenizers, checked against the checkpoint's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from eexit.errors import EexitError
from eexit.models.adapters import hub
from eexit.models.adapters.checkpoints import Notes
from eexit.models.adapters.folders import CONFIG, PREPROCESSING_FILES, Checkpoint, Source
from eexit.models.adapters.stepped import TransformersBackbone, adapted
from eexit.models.backbone import Batch, Hidden, ModelSettings, as_batch
from eexit.models.families import Family
from eexit.preprocessing import CHARACTERS_PER_TOKEN, TextPreprocessor, TextSpec, described

SAMPLE = "The Oak's café sold 1,234 figs,  didn't it?\nYes: 北京 and the cat. "
OVERRIDES = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
"""Settings in tokenizer_config.json that transformers puts before a step's setting in tokenizer.json."""
SENTENCEPIECE_FILES = ("tokenizer.model", "spm.model", "spiece.model", "sentencepiece.bpe.model")


def load_tokenizer(checkpoint: Checkpoint, config: Any, as_library: bool = False) -> tuple[Any, Notes]:
    """transformers' tokenizer, with the steps that the checkpoint's tokenizer.json gives, if it has one.

    With `as_library` it keeps the steps that transformers gives it, as a pipeline does.
    """
    name, source = checkpoint.name, checkpoint.preprocessing or checkpoint.named
    if Path(source.name).is_dir() and not source.has_any(PREPROCESSING_FILES + SENTENCEPIECE_FILES):
        raise no_tokenizer(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name,
        revision=source.revision,
        trust_remote_code=False,
        **({} if source.file(CONFIG) else {"config": config}),
    )
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise EexitError(
            f"--model.backbone {name} has a {type(tokenizer).__name__}, which runs only as Python code. "
            "eexit needs a tokenizer that the tokenizers library runs, since a run stores no code."
        )
    warnings: list[str] = []
    if as_library:
        without_dropout(tokenizer.backend_tokenizer)
    elif source.file("tokenizer.json"):
        # A model's own tokenizer class takes the file's vocabulary, and puts its usual steps around it.
        usual = tokenizer
        tokenizer = transformers.TokenizersBackend.from_pretrained(source.name, revision=source.revision)
        if tokenizer.eos_token is None and usual.eos_token in tokenizer.get_vocab():
            tokenizer.eos_token = usual.eos_token
        warnings += apply_overrides(tokenizer.backend_tokenizer, source)
        without_dropout(tokenizer.backend_tokenizer)
        if tokenizer(SAMPLE.strip()).input_ids != usual(SAMPLE.strip()).input_ids:
            warnings.append(
                f"The tokenizer.json of {name} gives other tokens than transformers' {type(usual).__name__}. "
                "eexit follows the file."
            )
    check_fit(tokenizer, config, name)
    return tokenizer, Notes(tuple(warnings))


def apply_overrides(tokenizer: Tokenizer, source: Source) -> list[str]:
    """Apply what tokenizer_config.json sets against tokenizer.json, and return a warning for each."""
    stated = source.read("tokenizer_config.json")
    warnings = []
    for key, (part, setting) in OVERRIDES.items():
        step = getattr(tokenizer, part)
        value = stated.get(key)
        if value is not None and getattr(step, setting, value) != value:
            if getattr(step, setting) is not None:
                warnings.append(
                    f"The tokenizer_config.json of {source} sets {key} to {value}, and its tokenizer.json "
                    "says otherwise. eexit follows tokenizer_config.json, as transformers does."
                )
            setattr(step, setting, value)
    return warnings


def without_dropout(tokenizer: Tokenizer) -> None:
    """BPE dropout is for training, and would give one text other tokens at each call."""
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None


def no_tokenizer(name: str) -> EexitError:
    return EexitError(
        f"--model.backbone {name} has no tokenizer that fits its model. Save the tokenizer into the same "
        "folder, or name it with --model.tokenizer."
    )


def check_fit(tokenizer: Any, config: Any, name: str) -> None:
    # Without tokenizer files, transformers makes one that maps every word to "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise no_tokenizer(name)
    if (needed := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        raise EexitError(
            f"--model.backbone {name} has a tokenizer of {needed} tokens, and embeddings for only "
            f"{config.vocab_size}. Save the model's own tokenizer there, or, if tokens were added, call "
            "resize_token_embeddings and save the model again."
        )
    if tokenizer.split_special_tokens:
        raise EexitError(
            f"--model.backbone {name} sets split_special_tokens in tokenizer_config.json, which a run's "
            "stored tokenizer cannot keep. Remove that setting."
        )


def stored_copy(tokenizer: Any) -> Tokenizer:
    """The tokenizer as a run will read it back."""
    return Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())


def check_tokens(preprocessor: TextPreprocessor, tokenizer: Any, name: str) -> None:
    """Compare tokens and segments with transformers', on a short text, a long text and long pairs."""
    spec = preprocessor.spec
    long = "First, " + SAMPLE * (4 * CHARACTERS_PER_TOKEN * spec.max_length // len(SAMPLE) + 20) + "at last"
    for row in ((SAMPLE,), (long,), (long, "No"), ("No", long)):
        texts = (spec.separator.join(row),) if spec.separator else row
        expected = tokenizer(*texts, truncation=True, max_length=spec.max_length, return_token_type_ids=True)
        found = preprocessor.encode([row if len(row) == 2 else row[0]])[0]
        if (found.ids, found.type_ids) != (expected.input_ids, expected.token_type_ids):
            raise other_tokens(name)


def check_plain_tokens(stored: Tokenizer, tokenizer: Any, name: str) -> None:
    """Compare the tokens of a text that is not cut, as a language model reads it, with transformers'."""
    if stored.encode(SAMPLE * 100).ids != tokenizer(SAMPLE * 100).input_ids:
        raise other_tokens(name)


def other_tokens(name: str) -> EexitError:
    return EexitError(f"--model.backbone {name}: eexit cannot reproduce the tokens of its tokenizer.")


SHORTEST_LIMIT = 8


class TextBackbone(TransformersBackbone):
    def __init__(self, model: Any, preprocessor: TextPreprocessor, family: Family | None = None) -> None:
        super().__init__(model, preprocessor, family)
        if self.family.generation:
            model.config.use_cache = False
        self.has_segments = getattr(model.config, "type_vocab_size", 1) > 1

    def tokens(self, batch: Batch) -> Batch:
        names = ("input_ids", "token_type_ids") if self.has_segments else ("input_ids",)
        return {name: batch[name] for name in names}

    def embed(self, batch: Batch) -> Hidden:
        return as_hidden(self.family.embed(self.base, self.tokens(batch)), batch)

    def forward(self, batch: Batch) -> Tensor:
        output = self.base(**self.tokens(batch), attention_mask=batch["attention_mask"])
        return self.family.summary(as_hidden(output.last_hidden_state, batch))

    def library_batch(self, inputs: Sequence[Any]) -> Batch:
        """Each text is tokenised whole, and only then cut, as transformers does it."""
        encodings = self.preprocessor.tokenizer.encode_batch_fast(list(inputs))
        return as_batch(self.preprocessor([self.preprocessor.not_empty(each) for each in encodings]))

    def classify(self, batch: Batch) -> Tensor:
        """Without a padding token, transformers' causal classifiers take one row at a time."""
        if self.family.generation and self.model.config.pad_token_id is None:
            rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
            return torch.cat([self.model(ids[real.bool()][None]).logits for ids, real in rows])
        return self.model(**self.tokens(batch), attention_mask=batch["attention_mask"]).logits

    def tokenizer_json(self) -> str:
        return self.preprocessor.tokenizer.to_str()

    def describe(self) -> dict[str, Any]:
        segments = {"segments": self.has_segments} if self.has_head else {}
        return super().describe() | {"text": described(self.preprocessor.spec)} | segments


def as_hidden(values: Tensor, batch: Batch) -> Hidden:
    return Hidden(values, batch["attention_mask"].sum(1).cpu())


def load_text(checkpoint: Checkpoint, families: list[Family], settings: ModelSettings) -> TextBackbone:
    name = checkpoint.name
    with hub.loading(settings):
        model, model_notes = hub.load_model(checkpoint, families[0], settings)
        tokenizer, tokenizer_notes = load_tokenizer(checkpoint, model.config, as_library=settings.keep_head)
        length = max_length(model.base_model, settings.max_length, tokenizer.model_max_length)

        def build(family: Family) -> TextBackbone:
            spec = TextSpec(
                max_length=length,
                pad_id=getattr(model.config, "pad_token_id", None) or 0,
                separator=tokenizer.eos_token if family.generation and not settings.keep_head else None,
                truncation_side=tokenizer.truncation_side,
                compare_pairs=settings.keep_head,
            )
            return TextBackbone(model, TextPreprocessor(stored_copy(tokenizer), spec), family)

        backbone = adapted(model, families, build, name)
        check_tokens(backbone.preprocessor, tokenizer, name)
        if settings.keep_head:
            backbone.has_segments &= "token_type_ids" in tokenizer(SAMPLE)
            check_classifier_inputs(backbone, tokenizer, name)
    model_notes.add_to(backbone)
    tokenizer_notes.add_to(backbone)
    return backbone


def check_classifier_inputs(backbone: TextBackbone, tokenizer: Any, name: str) -> None:
    """Compare a kept classifier's logits on eexit's batch with those on all that its tokenizer gives."""
    limit = backbone.preprocessor.spec.max_length
    for row in ((SAMPLE,), (SAMPLE, "No")):
        own = tokenizer(*row, truncation=True, max_length=limit, return_tensors="pt")
        with torch.no_grad():
            found = backbone.classify(backbone.library_batch([row if len(row) == 2 else row[0]]))
            if not torch.allclose(found, backbone.model(**own).logits, atol=1e-4):
                raise other_tokens(name)


def max_length(base: Any, wanted: int | None, tokenizer_limit: float) -> int:
    # RoBERTa and MPNet number their positions from just after the padding id.
    table = getattr(getattr(base, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    limit = base.config.max_position_embeddings - (0 if padding is None else padding + 1)
    if wanted is not None and not SHORTEST_LIMIT <= wanted <= limit:
        raise EexitError(f"--model.max_length must be from {SHORTEST_LIMIT} to {limit} here; got {wanted}.")
    return wanted or int(min(limit, max(tokenizer_limit, SHORTEST_LIMIT)))


def restore_text(model: Any, family: Family, description: dict[str, Any], tokenizer: Path) -> TextBackbone:
    preprocessor = TextPreprocessor(Tokenizer.from_file(str(tokenizer)), TextSpec(**description["text"]))
    backbone = TextBackbone(model, preprocessor, family)
    backbone.has_segments = description.get("segments", backbone.has_segments)
    return backbone
