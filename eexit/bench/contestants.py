"""The ways to answer the same rows: eexit's, and each baseline. All start from the raw inputs."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from eexit.bench.workloads import Workload
from eexit.conformal.exchangeability import DriftMonitor
from eexit.conformal.outputs import Rows
from eexit.devices import serving
from eexit.inputs import Input, probe_inputs
from eexit.methods.base import Answer, Rule, State
from eexit.methods.pathwise import PathwiseRule
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch
from eexit.models.heads import Heads, make_head
from eexit.models.model import length_batches
from eexit.preprocessing import Arrays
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


Labels = NDArray[np.int64]
Contestant = Callable[[RowWindow, int], Labels | None]
"""It takes some rows and a batch size, and gives each row's best label if it computes one."""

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
    """The same backbone with one head: the model's own at that depth, or else an untrained one."""
    index = model.depths.index(depth) if depth in model.depths else None
    cut = model.with_first_pass(())
    cut.depths = (depth,)
    cut.settings = replace(model.settings, keep_head=model.settings.keep_head and depth == model.depths[-1])
    cut.attention = nn.ModuleList() if index is None else model.attention[index : index + 1]
    with serving(model.device), torch.random.fork_rng(devices=[]):
        width = cut.pooled(model.on_device(probe_inputs(model.kind)))[0].shape[1]
        head: Any = make_head(model.settings.head, width, model.n_labels, 0.0, model.backbone)
    head = head.to(model.device).eval().requires_grad_(False) if index is None else model.heads[index]
    cut.heads, cut.detectors = Heads([head], [width]), nn.ModuleList()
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


def best_labels(engine: Engine, policy: Any, rows: RowWindow, size: int) -> Labels:
    labels = np.empty(len(rows.inputs), np.int64)
    for part in stopped_rows(engine, policy, rows, size):
        labels[part.ids] = part.labels
    return labels


def numbered(
    predictions: Callable[[RowWindow, int], list[Prediction]], names: Sequence[str]
) -> Callable[[RowWindow, int], Labels]:
    """The predictor as a contestant."""
    places = {name: place for place, name in enumerate(names)}
    return lambda rows, size: np.array([places[each.label] for each in predictions(rows, size)])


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
    return NeverStops(schedule=rule.schedule, rule=rule, scope_test=rule.scope_test)


def without_exits(engine: OnnxEngine, last: int) -> OnnxEngine:
    """An export in which every row takes each test up to stage `last`, and stops there."""

    def deciding(graph: Any, stop: bool, values: Arrays) -> Arrays:
        values = graph(values)
        values["stop"].fill(stop)
        return values

    changed: Any = copy.copy(engine)
    changed.most_padding = engine.most_padding
    changed.graphs = [partial(deciding, engine.graphs[at], at == last) for at in range(last + 1)]
    return changed


def torch_entry(workload: Workload, kind: type[EagerEngine], labels: Sequence[str]) -> Entry:
    engine, rule, metrics = workload.served(kind)
    return Entry(
        kind.precision,
        rule.schedule,
        metrics,
        partial(predict, engine, rule, labels),
        partial(best_labels, engine, without_stops(rule)),
        lambda depth: partial(best_labels, kind(one_exit(workload.model, depth)), ONE_EXIT),
    )


def exported_entry(workload: Workload, labels: Sequence[str], int8: bool, scratch: Path) -> Entry:
    def with_one_exit(depth: int) -> Contestant:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        manifest = write_stages(folder, one_exit(workload.model, depth), (0,), int8)
        stages = OnnxEngine(folder, manifest, torch.get_num_threads(), workload.model.backbone)
        return lambda rows, size: stages.logits(rows.inputs, size)[:, 0].argmax(-1)

    graphs, schedule, metrics = workload.exported(Path(tempfile.mkdtemp(dir=scratch)), int8)
    schedule = [index for index in schedule if index < len(workload.model.path_depths())]
    return Entry(
        "int8" if int8 else "float32",
        schedule,
        metrics,
        partial(predict, graphs, graphs.policy({}), labels),
        partial(best_labels, without_exits(graphs, len(schedule) - 1), graphs.policy({})),
        with_one_exit,
    )


def in_batches(
    model: MultiExitModel, best: Callable[[RowWindow], Any], rows: RowWindow, size: int, tokenise: bool
) -> Labels:
    """A baseline's labels, in the rows' order. Its batches are grouped by length too.

    With `tokenise`, `best` gets stand-ins for the texts, so that each is tokenised once.
    """
    if len(rows.inputs) <= size:
        return np.asarray(best(rows))
    tokens = model.tokenised(rows.inputs)
    inputs, labels = tokens if tokenise else rows.inputs, np.empty(len(tokens), np.int64)
    for ids in (part.tolist() for part in length_batches(model.lengths(tokens), size)):
        groups = rows.groups and [rows.groups[row] for row in ids]
        labels[ids] = best(RowWindow([inputs[row] for row in ids], groups))
    return labels


def library_logits(full: MultiExitModel, batch: Batch) -> Tensor:
    """The library's own forward pass, and one head. For a learned pool, its blocks run one by one."""
    if full.settings.keep_head:
        return full.backbone.classify(batch)
    return full(batch)[:, 0] if full.attention else full.heads[0](full.backbone(batch))


def stock(full: MultiExitModel, rows: RowWindow, size: int) -> Labels:
    def best(part: RowWindow) -> Labels:
        return library_logits(full, full.on_device(part.inputs)).softmax(-1).cpu().numpy().argmax(-1)

    with serving(full.device), torch.inference_mode():
        return in_batches(full, best, rows, size, tokenise=True)


def dropping(model: MultiExitModel, eager: Contestant, rows: RowWindow, size: int) -> Labels:
    """The obvious runtime: each batch shrinks as its rows finish."""
    return in_batches(model, lambda part: eager(part, size), rows, size, tokenise=False)


def preprocessing(model: MultiExitModel, rows: RowWindow, size: int) -> None:
    in_batches(model, lambda part: len(model.prepare(part.inputs)), rows, size, tokenise=True)
