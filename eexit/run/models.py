"""A run folder's model: writing it, and getting it back. A decoder needs no transformers for either."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor

from eexit.data.rows import Columns
from eexit.devices import choose_device
from eexit.errors import EexitError
from eexit.files import atomic, plain, to_json, write_text
from eexit.models import storage
from eexit.models.backbone import Backbone
from eexit.models.decoders import ExitDecoder
from eexit.models.model import MultiExitModel
from eexit.models.strangeness import restore_detectors
from eexit.run.certificate import DETECTORS, MODEL, MODEL_FILES, TOKENIZER, WEIGHTS, read_json
from eexit.run.folder import Run, copy_files


def write_model(
    folder: Path, weights: dict[str, Tensor], tokenizer: str | None, description: dict[str, Any]
) -> None:
    with atomic(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights))
    if tokenizer:
        write_text(folder / TOKENIZER, tokenizer)
    write_text(folder / MODEL, to_json(description))


def save_model(folder: Path, model: MultiExitModel, columns: Columns) -> None:
    description = {"columns": asdict(columns)} | storage.describe(model.cpu())
    write_model(folder, storage.weights(model), storage.tokenizer_json(model.backbone), description)
    save_detectors(folder, model)


def save_detectors(folder: Path, model: MultiExitModel) -> None:
    """They have a file of their own, since a recalibration may add or drop them."""
    if not model.detectors:
        (folder / DETECTORS).unlink(missing_ok=True)  # An unfinished fit may have left some.
        return
    tensors = {name: value.cpu() for name, value in model.detectors.state_dict().items()}
    with atomic(folder / DETECTORS) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors))


def save_decoder(folder: Path, model: ExitDecoder, extra: dict[str, Any] | None = None) -> None:
    """`extra` adds entries to model.json."""
    description = {"task": "language_model"} | (extra or {}) | storage.describe_decoder(model)
    write_model(folder, storage.decoder_weights(model), model.decoder.tokenizer.to_str(), description)


def copy_model(run: Run, folder: Path, **changes: Any) -> None:
    """Copy a run's model. `changes` are to model.json, such as the columns by which later files are read."""
    copy_files(run, folder, MODEL_FILES)
    if (description := run.description | plain(changes)) != run.description:
        write_text(folder / MODEL, to_json(description))


def load_model(
    run: Run,
    device: str | torch.device = "auto",
    backbone: Backbone | None = None,
    n_exits: int | None = None,
) -> MultiExitModel:
    """A classifier's model. With `n_exits`, only the first so many exits and the blocks that they need."""
    description, target = run.description, choose_device(device)
    tensors = safetensors.torch.load_file(run.folder / WEIGHTS)  # Mapped, and read only when copied.
    with torch.random.fork_rng(devices=[]):  # Building layers draws numbers that the weights then replace.
        model = storage.restore(description, tensors, run.folder / TOKENIZER, backbone, n_exits)
    if DETECTORS in run.certificate.fingerprints:
        stored = safetensors.torch.load_file(run.folder / DETECTORS)
        model.detectors = restore_detectors(stored, len(model.depths))
    return model.to(target)


def load_exit_decoder(run: Run, device: str | torch.device = "auto") -> ExitDecoder:
    if run.kind != "language_model":
        raise EexitError(f"{run.folder} holds no language model. Fit one with --task language_model.")
    return read_decoder(run.folder, device)


def read_decoder(folder: Path, device: str | torch.device = "auto") -> ExitDecoder:
    """What `save_decoder` wrote, with no look at a certificate."""
    target = choose_device(device)
    tensors = safetensors.torch.load_file(folder / WEIGHTS)
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    return storage.restore_decoder(read_json(folder / MODEL), tensors, tokenizer).to(target)
