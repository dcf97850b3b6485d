"""A run folder's model: writing it, and getting it back."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from eexit.data.rows import Columns
from eexit.devices import choose_device
from eexit.errors import EexitError
from eexit.files import atomic, to_json, write_text
from eexit.methods.base import Rule
from eexit.models import Backbone, MultiExitModel, storage
from eexit.run.folder import MODEL, TOKENIZER, WEIGHTS, Run, read_json


def save_model(folder: Path, model: MultiExitModel, columns: Columns) -> None:
    with atomic(folder / WEIGHTS) as scratch:
        scratch.write_bytes(safetensors.torch.save(storage.weights(model)))
    if tokenizer := storage.tokenizer_json(model.backbone):
        write_text(folder / TOKENIZER, tokenizer)
    write_text(folder / MODEL, to_json({"columns": asdict(columns)} | storage.describe(model)))


def load_model(
    run: Run,
    device: str | torch.device = "auto",
    backbone: Backbone | None = None,
    n_exits: int | None = None,
) -> MultiExitModel:
    """With `n_exits`, only the first so many exits and the blocks that they need."""
    description, target = read_description(run), choose_device(device)
    tensors = safetensors.torch.load_file(run.folder / WEIGHTS)  # Mapped, and read only when copied.
    with torch.random.fork_rng(devices=[]):  # Building layers draws numbers that the weights then replace.
        return storage.restore(description, tensors, run.folder / TOKENIZER, backbone, n_exits).to(target)


def rule_under(run: Run, policy: dict[str, Any]) -> Rule:
    """The run's rule with these changes to its policy. An option left at None changes nothing."""
    changes = {name: value for name, value in policy.items() if value is not None}
    return run.rule.with_policy(**changes) if changes else run.rule


def read_columns(run: Run) -> Columns:
    columns = read_description(run)["columns"]
    return Columns(**columns | {"inputs": tuple(columns["inputs"])})


def read_description(run: Run) -> dict[str, Any]:
    if not run.has_model:
        raise EexitError(f"{run.folder} was certified from logits, so it has no model to run on inputs.")
    return read_json(run.folder / MODEL)
