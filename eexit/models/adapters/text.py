"""BERT, DistilBERT, RoBERTa and GPT-2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models.adapters import hub, tokenizing
from eexit.models.backbone import Batch, Hidden, as_batch
from eexit.models.settings import ModelSettings
from eexit.preprocessing import TextPreprocessor, TextSpec, described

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
        output = self.model(**self.tokens(batch), attention_mask=batch["attention_mask"])
        return self.summarise(as_hidden(output.last_hidden_state, batch))

    def tokenizer_json(self) -> str:
        return self.preprocessor.tokenizer.to_str()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"text": described(self.preprocessor.spec)}


def as_hidden(values: Tensor, batch: Batch) -> Hidden:
    return Hidden(values, batch["attention_mask"].sum(1).cpu())


class Encoder(TextBackbone):
    def __init__(self, model: Any, preprocessor: TextPreprocessor) -> None:
        stack = model.transformer if model.config.model_type == "distilbert" else model.encoder
        super().__init__(model, preprocessor, stack.layer)

    def embed(self, batch: Batch) -> Hidden:
        return as_hidden(self.model.embeddings(**self.tokens(batch)), batch)

    def block(self, index: int, hidden: Hidden) -> Tensor:
        # A boolean mask is right under SDPA, which loading fixes.
        mask = hidden.mask
        return self.stages[index](hidden.values, None if mask is None else mask[:, None, None])


class Gpt2(TextBackbone):
    """Padding is on the right and attention is causal, so no real token sees it and no mask is needed."""

    def __init__(self, model: Any, preprocessor: TextPreprocessor) -> None:
        model.config.use_cache = False
        super().__init__(model, preprocessor, model.h, model.ln_f)

    def embed(self, batch: Batch) -> Hidden:
        ids = batch["input_ids"]
        positions = torch.arange(ids.shape[1], device=ids.device)
        return as_hidden(self.model.drop(self.model.wte(ids) + self.model.wpe(positions)), batch)

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.stages[index](hidden.values)

    def summarise(self, hidden: Hidden) -> Tensor:
        values, lengths = hidden.values, hidden.lengths
        if lengths is None:
            last = values[:, -1]
        else:
            last = values[torch.arange(len(hidden), device=lengths.device), lengths - 1]
        return torch.cat([last, hidden.mean()], dim=-1)


def adapt(model: Any, preprocessor: TextPreprocessor) -> TextBackbone:
    return (Gpt2 if model.config.model_type == "gpt2" else Encoder)(model, preprocessor)


def load_text(model_type: str, settings: ModelSettings) -> TextBackbone:
    name = str(settings.backbone)
    with hub.loading(settings):
        model, model_notes = hub.load_model(model_type, settings)
        tokenizer, tokenizer_notes = tokenizing.load_tokenizer(name, model.config)
        spec = TextSpec(
            max_length=max_length(model.config, settings.max_length, tokenizer.model_max_length),
            pad_id=getattr(model.config, "pad_token_id", None) or 0,
            separator=tokenizer.eos_token if model_type == "gpt2" else None,
            truncation_side=tokenizer.truncation_side,
        )
        preprocessor = TextPreprocessor(tokenizing.stored_copy(tokenizer), spec)
        tokenizing.check_tokens(preprocessor, tokenizer, name)
        backbone = adapt(model, preprocessor)
    model_notes.add_to(backbone)
    tokenizer_notes.add_to(backbone)
    return backbone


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
    return adapt(model, preprocessor)
