"""Loading a checkpoint's tokenizer, and checking eexit's tokens against it."""

from typing import Any

import transformers
from tokenizers import Tokenizer

from eexit.errors import EexitError
from eexit.models.adapters import read_config
from eexit.models.adapters.checkpoints import Notes, find_file
from eexit.preprocessing import CHARACTERS_PER_TOKEN, TextPreprocessor

SAMPLE = "The Oak's café sold 1,234 figs,  didn't it?\nYes: 北京 and the cat. "
OVERRIDES = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
"""Settings in tokenizer_config.json that transformers puts before a step's setting in tokenizer.json."""


def load_tokenizer(name: str, config: Any) -> tuple[Any, Notes]:
    """transformers' tokenizer, with the steps that the checkpoint's tokenizer.json gives, if it has one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise EexitError(
            f"--model.backbone {name} has a {type(tokenizer).__name__}, which runs only as Python code. "
            "eexit needs a tokenizer that the tokenizers library runs, since a run stores no code."
        )
    warnings: list[str] = []
    if find_file(name, "tokenizer.json"):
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
