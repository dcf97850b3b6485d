"""generation.json: what was chosen for the two modes, and what is certified."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from eexit.files import atomic, to_json, write_text
from eexit.generation.settings import SignalName
from eexit.generation.signals import Weights
from eexit.methods.base import Record
from eexit.run.certificate import GENERATION, GENERATION_WEIGHTS, PROMPT_TENSORS, read_json


class ExactChoice(Record):
    exit: int
    length: int
    gate: float
    estimated_speedup: float
    """For one greedy prompt at a time: steps timed on `device`, replayed on the design prompts."""
    drafting: bool
    """If not, exact mode decodes plainly."""
    device: str


class ThresholdEstimate(Record):
    """From the design prompts."""

    threshold: float
    disagreement: float
    flops_fraction: float


class AdaptiveChoice(Record):
    signal: SignalName
    exits: tuple[int, ...]
    decay: bool
    curve: tuple[ThresholdEstimate, ...]
    """From the safest threshold to the boldest."""
    rivals: dict[str, float]
    """Each signal's least share of the FLOPs near the design's level, if filled caches did no harm."""


class Measurement(Record):
    """Means over generations at one threshold."""

    threshold: float
    prompts: int
    disagreement: float
    identical_rate: float
    early_exit_rate: float
    expected_depth: float
    flops_fraction: float


class Level(Record):
    disagreement: float
    certified: bool
    statement: str
    threshold: float | None = None
    p_value: float | None = None
    test: Measurement | None = None


class Plan(Record):
    settings: dict[str, Any]
    """As they were asked for."""
    new_tokens: int
    prompt_tokens: int
    n_blocks: int
    device: str
    """The kind of device on which the thresholds were tested."""
    exact: ExactChoice
    adaptive: AdaptiveChoice
    n_calibration: int
    tested: tuple[Measurement, ...]
    """On the calibration prompts, in the order of testing."""
    levels: tuple[Level, ...]


def with_prompts(weights: Weights, prompts: Sequence[Sequence[int]]) -> Weights:
    """The test prompts, end to end, in place of any that were there."""
    stored = zip(PROMPT_TENSORS, (list(chain.from_iterable(prompts)), list(map(len, prompts))), strict=True)
    return weights | {name: torch.tensor(values, dtype=torch.int64) for name, values in stored}


def stored_prompts(weights: Weights) -> list[list[int]]:
    tokens, lengths = (iter(weights[name].tolist() if name in weights else ()) for name in PROMPT_TENSORS)
    return [list(islice(tokens, length)) for length in lengths]


def write_plan(folder: Path, plan: Plan, weights: Weights) -> None:
    with atomic(folder / GENERATION_WEIGHTS) as scratch:
        stored = {name: value.cpu().contiguous() for name, value in weights.items()}
        scratch.write_bytes(safetensors.torch.save(stored))
    write_text(folder / GENERATION, to_json(plan.model_dump()))


def read_plan(folder: Path) -> Plan | None:
    """None for a run that was fitted without generation."""
    return Plan.model_validate(read_json(folder / GENERATION)) if (folder / GENERATION).exists() else None


def read_weights(folder: Path, device: torch.device) -> Weights:
    stored = safetensors.torch.load_file(folder / GENERATION_WEIGHTS) if read_plan(folder) else {}
    return {name: value.to(device, copy=True) for name, value in stored.items()}
