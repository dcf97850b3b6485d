"""A language-model run's decoder: writing it, and getting it back. Neither needs transformers."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer

from eexit.devices import choose_device
from eexit.errors import EexitError
from eexit.files import atomic, to_json, write_text
from eexit.models.decoders import ExitDecoder, storage
from eexit.run.folder import MODEL, TOKENIZER, WEIGHTS, Run, read_json
from eexit.runtime.loading import read_description

TASK = "language_model"


def save_decoder(folder: Path, model: ExitDecoder, extra: dict[str, Any] | None = None) -> None:
    """`extra` adds entries to model.json."""
    with atomic(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(storage.weights(model)))
    write_text(folder / TOKENIZER, model.decoder.tokenizer.to_str())
    write_text(folder / MODEL, to_json({"task": TASK} | (extra or {}) | storage.describe(model)))


def is_language_run(run: Run) -> bool:
    return run.has_model and read_description(run).get("task") == TASK


def load_exit_decoder(run: Run, device: str | torch.device = "auto") -> ExitDecoder:
    if not is_language_run(run):
        raise EexitError(f"{run.folder} holds no language model. Fit one with --task language_model.")
    return read_decoder(run.folder, device)


def read_decoder(folder: Path, device: str | torch.device = "auto") -> ExitDecoder:
    """What `save_decoder` wrote, with no look at a certificate."""
    target, tensors = choose_device(device), safetensors.torch.load_file(folder / WEIGHTS)
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    return storage.restore(read_json(folder / MODEL), tensors, tokenizer).to(target)
