"""Text encoders from transformers, and their tokenizers, checked against the checkpoint's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.adapters import hub, read_config
from eexit.models.adapters.checkpoints import Notes, find_file
from eexit.models.adapters.classifiers import last_token
from eexit.models.backbone import Batch, Hidden, ModelSettings, as_batch
from eexit.preprocessing import CHARACTERS_PER_TOKEN, TextPreprocessor, TextSpec, described

SAMPLE = "The Oak's café sold 1,234 figs,  didn't it?\nYes: 北京 and the cat. "
OVERRIDES = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
"""Settings in tokenizer_config.json that transformers puts before a step's setting in tokenizer.json."""


def load_tokenizer(name: str, config: Any, as_library: bool = False) -> tuple[Any, Notes]:
    """transformers' tokenizer, with the steps that the checkpoint's tokenizer.json gives, if it has one.

    With `as_library` it keeps the steps that transformers gives it, as a pipeline does.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise EexitError(
            f"--model.backbone {name} has a {type(tokenizer).__name__}, which runs only as Python code. "
            "eexit needs a tokenizer that the tokenizers library runs, since a run stores no code."
        )
    warnings: list[str] = []
    if as_library:
        without_dropout(tokenizer.backend_tokenizer)
    elif find_file(name, "tokenizer.json"):
        # A model's own tokenizer class takes the file's vocabulary, and puts its usual steps around it.
        usual = tokenizer
        tokenizer = transformers.TokenizersBackend.from_pretrained(name)
        if tokenizer.eos_token is None and usual.eos_token in tokenizer.get_vocab():
            tokenizer.eos_token = usual.eos_token
        warnings += apply_overrides(tokenizer.backend_tokenizer, name)
        without_dropout(tokenizer.backend_tokenizer)
        if tokenizer(SAMPLE.strip()).input_ids != usual(SAMPLE.strip()).input_ids:
            warnings.append(
                f"The tokenizer.json of {name} gives other tokens than transformers' {type(usual).__name__}. "
                "eexit follows the file."
            )
    check_fit(tokenizer, config, name)
    return tokenizer, Notes(tuple(warnings))


def apply_overrides(tokenizer: Tokenizer, name: str) -> list[str]:
    """Apply what tokenizer_config.json sets against tokenizer.json, and return a warning for each."""
    path = find_file(name, "tokenizer_config.json")
    stated = read_config(path) if path else {}
    warnings = []
    for key, (part, setting) in OVERRIDES.items():
        step = getattr(tokenizer, part)
        value = stated.get(key)
        if value is not None and getattr(step, setting, value) != value:
            if getattr(step, setting) is not None:
                warnings.append(
                    f"The tokenizer_config.json of {name} sets {key} to {value}, and its tokenizer.json says "
                    "otherwise. eexit follows tokenizer_config.json, as transformers does."
                )
            setattr(step, setting, value)
    return warnings


def without_dropout(tokenizer: Tokenizer) -> None:
    """BPE dropout is for training, and would give one text other tokens at each call."""
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None


def check_fit(tokenizer: Any, config: Any, name: str) -> None:
    # Without tokenizer files, transformers makes one that maps every word to "unknown".
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise EexitError(
            f"--model.backbone {name} has no tokenizer that fits its model. "
            "Save the tokenizer into the same folder."
        )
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


class TextBackbone(hub.TransformersBackbone):
    modality = "text"

    def __init__(
        self, model: Any, preprocessor: TextPreprocessor, blocks: nn.ModuleList, norm: nn.Module | None = None
    ) -> None:
        super().__init__(model, blocks, norm)
        self.preprocessor = preprocessor
        self.has_segments = getattr(model.config, "type_vocab_size", 1) > 1

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return as_batch(self.preprocessor(inputs))

    def tokenised(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.preprocessor.encode(inputs)

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        return [len(encoding) for encoding in self.preprocessor.encode(inputs)]

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return self.preprocessor.count_truncated(inputs)

    def tokens(self, batch: Batch) -> Batch:
        names = ("input_ids", "token_type_ids") if self.has_segments else ("input_ids",)
        return {name: batch[name] for name in names}

    def forward(self, batch: Batch) -> Tensor:
        output = self.base(**self.tokens(batch), attention_mask=batch["attention_mask"])
        return self.summarise(as_hidden(output.last_hidden_state, batch))

    def library_batch(self, inputs: Sequence[Any]) -> Batch:
        """Each text is tokenised whole, and only then cut, as transformers does it."""
        encodings = self.preprocessor.tokenizer.encode_batch_fast(list(inputs))
        return as_batch(self.preprocessor([self.preprocessor.not_empty(each) for each in encodings]))

    def classify(self, batch: Batch) -> Tensor:
        return self.model(**self.tokens(batch), attention_mask=batch["attention_mask"]).logits

    def tokenizer_json(self) -> str:
        return self.preprocessor.tokenizer.to_str()

    def describe(self) -> dict[str, Any]:
        segments = {"segments": self.has_segments} if self.has_head else {}
        return super().describe() | {"text": described(self.preprocessor.spec)} | segments


def as_hidden(values: Tensor, batch: Batch) -> Hidden:
    return Hidden(values, batch["attention_mask"].sum(1).cpu())


class Encoder(TextBackbone):
    def __init__(self, model: Any, preprocessor: TextPreprocessor) -> None:
        base = model.base_model
        stack = base.transformer if model.config.model_type == "distilbert" else base.encoder
        super().__init__(model, preprocessor, stack.layer)

    def embed(self, batch: Batch) -> Hidden:
        return as_hidden(self.base.embeddings(**self.tokens(batch)), batch)

    def block(self, index: int, hidden: Hidden) -> Tensor:
        # A boolean mask is right under SDPA, which loading fixes.
        mask = hidden.mask
        return self.stages[index](hidden.values, None if mask is None else mask[:, None, None])


class Gpt2(TextBackbone):
    """Padding is on the right and attention is causal, so no real token sees it and no mask is needed."""

    def __init__(self, model: Any, preprocessor: TextPreprocessor) -> None:
        model.config.use_cache = False
        super().__init__(model, preprocessor, model.base_model.h, model.base_model.ln_f)

    def embed(self, batch: Batch) -> Hidden:
        ids = batch["input_ids"]
        positions = torch.arange(ids.shape[1], device=ids.device)
        return as_hidden(self.base.drop(self.base.wte(ids) + self.base.wpe(positions)), batch)

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.stages[index](hidden.values)

    def summarise(self, hidden: Hidden) -> Tensor:
        return torch.cat([last_token(hidden.values, hidden.lengths), hidden.mean()], dim=-1)

    def classify(self, batch: Batch) -> Tensor:
        """Without a padding token, transformers takes one row at a time."""
        if self.model.config.pad_token_id is not None:
            return super().classify(batch)
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        return torch.cat([self.model(ids[real.bool()][None]).logits for ids, real in rows])


def adapt(model: Any, preprocessor: TextPreprocessor) -> TextBackbone:
    return (Gpt2 if model.config.model_type == "gpt2" else Encoder)(model, preprocessor)


def load_text(model_type: str, settings: ModelSettings) -> TextBackbone:
    name = str(settings.backbone)
    with hub.loading(settings):
        model, model_notes = hub.load_model(model_type, settings)
        tokenizer, tokenizer_notes = load_tokenizer(name, model.config, as_library=settings.keep_head)
        spec = TextSpec(
            max_length=max_length(model.config, settings.max_length, tokenizer.model_max_length),
            pad_id=getattr(model.config, "pad_token_id", None) or 0,
            separator=tokenizer.eos_token if model_type == "gpt2" and not settings.keep_head else None,
            truncation_side=tokenizer.truncation_side,
            compare_pairs=settings.keep_head,
        )
        preprocessor = TextPreprocessor(stored_copy(tokenizer), spec)
        check_tokens(preprocessor, tokenizer, name)
        backbone = adapt(model, preprocessor)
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


def max_length(config: Any, wanted: int | None, tokenizer_limit: float) -> int:
    # RoBERTa numbers its positions from just after the padding id.
    limit = config.max_position_embeddings - (
        config.pad_token_id + 1 if "roberta" in config.model_type else 0
    )
    if wanted is not None and not SHORTEST_LIMIT <= wanted <= limit:
        raise EexitError(f"--model.max_length must be from {SHORTEST_LIMIT} to {limit} here; got {wanted}.")
    return wanted or int(min(limit, max(tokenizer_limit, SHORTEST_LIMIT)))


def restore_text(model: Any, description: dict[str, Any], tokenizer: Path) -> TextBackbone:
    preprocessor = TextPreprocessor(Tokenizer.from_file(str(tokenizer)), TextSpec(**description["text"]))
    backbone = adapt(model, preprocessor)
    backbone.has_segments = description.get("segments", backbone.has_segments)
    return backbone
