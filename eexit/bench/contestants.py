"""The ways to answer the same rows: eexit's, and each baseline. All start from the raw inputs."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from eexit.bench.workloads import Metrics, Workload
from eexit.conformal.outputs import Rows
from eexit.inputs import probe_inputs
from eexit.methods.base import Answer, Rule, State
from eexit.methods.hybrid import HybridRule
from eexit.methods.pathwise import PathRule, PathwiseRule
from eexit.models import MultiExitModel
from eexit.models.batching import length_batches
from eexit.models.heads import Heads, make_head
from eexit.models.precision import serving
from eexit.portable.stages import Stages
from eexit.portable.streams import Prediction, ReadAhead
from eexit.runtime.engines import Engine
from eexit.runtime.export.stages import write_stages
from eexit.runtime.predictor import in_order, run_window

Contestant = Callable[[ReadAhead, int], Any]
"""It takes some rows and a batch size."""

ONE_EXIT = PathwiseRule(schedule=(0,), threshold=0.0)


@dataclass(frozen=True)
class Entry:
    """One engine."""

    precision: str
    schedule: Sequence[int]
    metrics: Metrics
    early_exit: Callable[[ReadAhead, int], list[Prediction]]
    no_exit: Contestant
    with_one_exit: Callable[[int], Contestant]
    """The plain model, cut after so many blocks and optimised as this engine is."""


def one_exit(model: MultiExitModel, depth: int) -> MultiExitModel:
    """The same backbone with one untrained head."""
    cut = copy.copy(model)
    cut._modules, cut.depths = dict(model._modules), (depth,)
    cut.attention = nn.ModuleList()
    with serving(model.device), torch.random.fork_rng(devices=[]):
        width = cut.pooled(model.on_device(probe_inputs(model.kind)))[0].shape[1]
        head = make_head(model.settings.head, width, model.n_labels, 0.0, model.backbone)
    cut.heads = Heads([head], [width]).to(model.device).eval().requires_grad_(False)
    return cut


def predict(
    engine: Engine, rule: Rule, labels: Sequence[str], rows: ReadAhead, size: int
) -> list[Prediction]:
    """The steps of `Predictor.predict`."""
    tokens = engine.model.tokenised(rows.inputs)
    engine.model.count_truncated(tokens)
    return in_order(run_window(engine, rows, rule, size, tokens=tokens), labels)


def count_sets(engine: Engine, rule: Rule, rows: ReadAhead, size: int) -> int:
    """A baseline's sets are not named, since their size means nothing."""
    return len(run_window(engine, rows, rule, size).stopped)


class Endless(Rule):
    """Another rule's work, with its decisions ignored."""

    rule: Rule

    def start(self, rows: Rows) -> State:
        return self.rule.start(rows)

    def step(self, state: State, position: int, logits: torch.Tensor) -> tuple[State, torch.Tensor]:
        state, stop = self.rule.step(state, position, logits)
        return state, torch.full_like(stop, position + 1 == len(self.schedule))

    def answer(self, state: State) -> Answer:
        return self.rule.answer(state)


def endless(rule: Rule) -> Rule:
    """A rule that a GPU's kernel covers keeps its type, with a budget that no set meets."""
    if isinstance(rule, PathRule) and rule.policy is None and not isinstance(rule, HybridRule):
        return rule.model_copy(update={"budget": 0, "on_empty": "all_labels"})
    return Endless(schedule=rule.schedule, rule=rule)


def torch_entry(workload: Workload, kind: type[Engine], labels: Sequence[str]) -> Entry:
    engine, rule, metrics = workload.served(kind)
    return Entry(
        kind.precision,
        rule.schedule,
        metrics,
        partial(predict, engine, rule, labels),
        partial(count_sets, engine, endless(rule)),
        lambda depth: partial(count_sets, kind(one_exit(workload.model, depth), ONE_EXIT), ONE_EXIT),
    )


def exported_entry(workload: Workload, int8: bool, scratch: Path) -> Entry:
    def with_one_exit(depth: int) -> Contestant:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        manifest = write_stages(folder, one_exit(workload.model, depth), (0,), int8)
        stages = Stages(folder, manifest, torch.get_num_threads())
        return lambda rows, size: stages.logits(rows.inputs, size)

    graphs, schedule, metrics = workload.exported(Path(tempfile.mkdtemp(dir=scratch)), int8)
    return Entry(
        "int8" if int8 else "float32",
        schedule,
        metrics,
        lambda rows, size: graphs.predict(rows, size, graphs.budget(None)),
        lambda rows, size: graphs.logits(rows.inputs, size),
        with_one_exit,
    )


def batches(model: MultiExitModel, rows: ReadAhead, size: int) -> list[ReadAhead]:
    """Baselines are grouped by length too."""
    if len(rows.inputs) <= size:
        return [rows]
    return [
        ReadAhead(0, [rows.inputs[row] for row in ids], rows.groups and [rows.groups[row] for row in ids])
        for ids in (part.tolist() for part in length_batches(model.lengths(rows.inputs), size))
    ]


def stock(full: MultiExitModel, rows: ReadAhead, size: int) -> list[torch.Tensor]:
    """The library's own forward pass, and one head."""
    with serving(full.device), torch.inference_mode():
        features = (full.backbone(full.on_device(part.inputs)) for part in batches(full, rows, size))
        return [full.heads[0](part).softmax(-1).cpu() for part in features]


def dropping(model: MultiExitModel, eager: Contestant, rows: ReadAhead, size: int) -> list[Any]:
    """The obvious runtime: each batch shrinks as its rows finish."""
    return [eager(part, size) for part in batches(model, rows, size)]


def preprocessing(model: MultiExitModel, rows: ReadAhead, size: int) -> int:
    return sum(len(model.prepare(part.inputs)) for part in batches(model, rows, size))
