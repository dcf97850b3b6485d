"""The ways to answer the same rows: eexit's, and each baseline. All start from the raw inputs."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from eexit.bench.workloads import Workload
from eexit.conformal.exchangeability import DriftMonitor
from eexit.conformal.outputs import Rows
from eexit.devices import serving
from eexit.inputs import Input, probe_inputs
from eexit.methods.base import Answer, Rule, State
from eexit.methods.pathwise import PathwiseRule
from eexit.models import MultiExitModel
from eexit.models.heads import Heads, make_head
from eexit.models.model import length_batches
from eexit.records import Metrics
from eexit.serving.engines import Call, Engine, Stopped
from eexit.serving.engines.eager import EagerEngine
from eexit.serving.engines.onnx import OnnxEngine
from eexit.serving.engines.onnx.writing import write_stages
from eexit.serving.predictor import in_order
from eexit.serving.rows import Prediction, paired
from eexit.serving.scheduler import Failed, Scheduler


class RowWindow(NamedTuple):
    """The rows of one call."""

    inputs: list[Input]
    groups: list[str] | None


Contestant = Callable[[RowWindow, int], Any]
"""It takes some rows and a batch size."""

ONE_EXIT = PathwiseRule(schedule=(0,), threshold=0.0)


@dataclass(frozen=True)
class Entry:
    """One engine."""

    precision: str
    schedule: Sequence[int]
    metrics: Metrics
    early_exit: Callable[[RowWindow, int], list[Prediction]]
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
    engine: Engine, policy: Any, labels: Sequence[str], rows: RowWindow, size: int
) -> list[Prediction]:
    """The steps of `Predictor.predictions`."""
    scheduler = Scheduler(engine, Call(policy, size), labels, on_truncated=lambda count: None)
    given = list(paired(rows.inputs, rows.groups))
    return list(in_order(scheduler, [given], None))


def stopped_rows(
    engine: Engine, rule: Rule, rows: RowWindow, size: int, monitor: DriftMonitor | None = None
) -> list[Stopped]:
    """Every row's answer, as arrays. A baseline's sets are not named, since their size means nothing."""
    scheduler = Scheduler(engine, Call(rule, size, monitor is not None), monitor=monitor)
    scheduler.add(rows.inputs, rows.groups)
    found = []
    while scheduler.busy:
        for part in scheduler.work():
            if isinstance(part, Failed):
                raise part.error
            found.append(part)
    return found


class NeverStops(Rule):
    """Another rule's work, with its decisions ignored."""

    rule: Rule

    def start(self, rows: Rows) -> State:
        return self.rule.start(rows)

    def step(self, state: State, position: int, logits: torch.Tensor) -> tuple[State, torch.Tensor]:
        state, stop = self.rule.step(state, position, logits)
        return state, torch.full_like(stop, position + 1 == len(self.schedule))

    def answer(self, state: State) -> Answer:
        return self.rule.answer(state)

    def probabilities(self, state: State, position: int, logits: torch.Tensor) -> torch.Tensor:
        return self.rule.probabilities(state, position, logits)

    def answered(self, state: State, answer: Answer) -> torch.Tensor:
        return self.rule.answered(state, answer)


def without_stops(rule: Rule) -> Rule:
    """A rule that a GPU's kernel covers keeps its type, with a budget that no set meets."""
    if rule.stops_by_set_size:
        return rule.model_copy(update={"budget": 0, "on_empty": "all_labels"})
    return NeverStops(schedule=rule.schedule, rule=rule)


def torch_entry(workload: Workload, kind: type[EagerEngine], labels: Sequence[str]) -> Entry:
    engine, rule, metrics = workload.served(kind)
    return Entry(
        kind.precision,
        rule.schedule,
        metrics,
        partial(predict, engine, rule, labels),
        partial(stopped_rows, engine, without_stops(rule)),
        lambda depth: partial(stopped_rows, kind(one_exit(workload.model, depth)), ONE_EXIT),
    )


def exported_entry(workload: Workload, labels: Sequence[str], int8: bool, scratch: Path) -> Entry:
    def with_one_exit(depth: int) -> Contestant:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        manifest = write_stages(folder, one_exit(workload.model, depth), (0,), int8)
        stages = OnnxEngine(folder, manifest, torch.get_num_threads())
        return lambda rows, size: stages.logits(rows.inputs, size)

    graphs, schedule, metrics = workload.exported(Path(tempfile.mkdtemp(dir=scratch)), int8)
    return Entry(
        "int8" if int8 else "float32",
        schedule,
        metrics,
        partial(predict, graphs, graphs.policy({}), labels),
        lambda rows, size: graphs.logits(rows.inputs, size),
        with_one_exit,
    )


def baseline_batches(model: MultiExitModel, rows: RowWindow, size: int) -> list[RowWindow]:
    """Baselines are grouped by length too."""
    if len(rows.inputs) <= size:
        return [rows]
    return [
        RowWindow([rows.inputs[row] for row in ids], rows.groups and [rows.groups[row] for row in ids])
        for ids in (part.tolist() for part in length_batches(model.lengths(rows.inputs), size))
    ]


def stock(full: MultiExitModel, rows: RowWindow, size: int) -> list[torch.Tensor]:
    """The library's own forward pass, and one head."""
    with serving(full.device), torch.inference_mode():
        features = (full.backbone(full.on_device(part.inputs)) for part in baseline_batches(full, rows, size))
        return [full.heads[0](part).softmax(-1).cpu() for part in features]


def dropping(model: MultiExitModel, eager: Contestant, rows: RowWindow, size: int) -> list[Any]:
    """The obvious runtime: each batch shrinks as its rows finish."""
    return [eager(part, size) for part in baseline_batches(model, rows, size)]


def preprocessing(model: MultiExitModel, rows: RowWindow, size: int) -> int:
    return sum(len(model.prepare(part.inputs)) for part in baseline_batches(model, rows, size))
