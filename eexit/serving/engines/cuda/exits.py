"""The exit test as the host sees it: the kernel's tables and reports, and who decides that a row stops.

Rows reach each position in the order in which they left the one before.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from triton import next_power_of_2

from eexit.conformal.exchangeability import confidence
from eexit.conformal.outputs import Rows
from eexit.methods.base import Rule, State, select
from eexit.methods.pathwise import PathRule
from eexit.methods.routing import join
from eexit.models import MultiExitModel
from eexit.models.heads import CASCADE_SHARE
from eexit.serving.engines import Stopped, not_finite
from eexit.serving.engines.cuda import kernels
from eexit.serving.engines.cuda.device import Cuda
from eexit.serving.engines.cuda.stages import CompiledStages, Flow
from eexit.serving.engines.eager import stopped

RUN_ON, STOP, NOT_FINITE, VERDICTS = (
    code.value for code in (kernels.RUN_ON, kernels.STOP, kernels.NOT_FINITE, kernels.VERDICTS)
)
ORIGINS, PIECES = kernels.ORIGINS.value, kernels.PIECES.value

MOST_FUSED_WEIGHTS = 2**17
"""One program reads the whole output layer. A larger layer is left to cuBLAS, just before the kernel."""
TILE = 2**13
RULES_KEPT = 8

Indices = NDArray[np.int64]


def covers(rule: Rule) -> bool:
    """Whether the kernel is this rule: a plain path, with a score that the kernel's tables can hold."""
    return (
        isinstance(rule, PathRule)
        and rule.stops_by_set_size
        and rule.scoring.kind == "log_loss"
        and all(len(score_map.knots) < PIECES for score_map in rule.scoring.maps)
    )


def blank_tables(n_exits: int) -> Tensor:
    """The plain score, and no size at which a row stops."""
    tables = torch.zeros(n_exits, ORIGINS + 3 * PIECES, dtype=torch.float64)
    tables[:, [kernels.TEMPERATURE.value, kernels.SMALLEST.value, ORIGINS + 2 * PIECES]] = 1
    tables[:, ORIGINS + 1 : ORIGINS + PIECES] = torch.inf
    return tables


def rule_tables(rule: PathRule, n_exits: int) -> Tensor:
    tables, scoring = blank_tables(n_exits), rule.scoring
    for index in rule.schedule:
        table, last = tables[index], index == rule.schedule[-1]
        table[kernels.SMALLEST.value] = rule.on_empty == "all_labels" and not last
        table[kernels.LARGEST.value] = torch.inf if last else rule.budget
        if scoring.temperatures:
            table[kernels.TEMPERATURE.value] = scoring.temperatures[index]
        if scoring.offsets:
            table[kernels.OFFSET.value] = scoring.offsets[index]
        if scoring.maps:
            pieces = scoring.maps[index].pieces
            table[ORIGINS:].view(3, PIECES)[:, : pieces.shape[1]] = pieces
            table[kernels.SEARCH_STEP.value] = next_power_of_2(pieces.shape[1]) // 2
    return tables


def packed(rule: PathRule | None, watched_exit: int | None, n_exits: int, n_labels: int) -> Tensor:
    """Each exit's table, then each label's threshold. With no rule, every exit only sends its logits."""
    tables = blank_tables(n_exits) if rule is None else rule_tables(rule, n_exits)
    tables[:, kernels.SENDS_LOGITS.value] = torch.tensor(
        [rule is None or index == watched_exit for index in range(n_exits)]
    )
    limits = torch.as_tensor(0.0 if rule is None else rule.limit({}), dtype=torch.float64)
    return torch.cat([tables.flatten(), limits.expand(n_labels)])


@dataclass(frozen=True)
class Reports:
    """Pinned memory that the kernel writes and the host reads, with a row for each slot."""

    logits: Tensor
    scores: Tensor
    flags: Tensor
    strangeness: Tensor
    """Written only for a model with detectors."""

    @classmethod
    def allocate(cls, gpu: Cuda, rows: int, n_labels: int) -> "Reports":
        logits = torch.zeros(rows, n_labels, dtype=torch.float32)
        flags = torch.zeros(rows, dtype=torch.int64)
        return cls(*map(gpu.pinned, (logits, logits.double(), flags, flags.float())))

    def __getitem__(self, rows: slice) -> "Reports":
        return Reports(self.logits[rows], self.scores[rows], self.flags[rows], self.strangeness[rows])


class Exits:
    """Graphs hold the addresses of the tables and not their values, so another rule needs no new capture."""

    def __init__(self, gpu: Cuda, model: MultiExitModel, n_slots: int) -> None:
        self.gpu, self.heads, self.n_labels = gpu, model.heads, model.n_labels
        self.n_exits = len(model.depths)
        self.settings = packed(None, None, self.n_exits, self.n_labels).to(gpu.device)
        self.tables = self.settings[: -self.n_labels].view(self.n_exits, -1)
        self.limits = self.settings[-self.n_labels :]
        self.path_scores = self.settings.new_zeros(n_slots, self.n_labels)
        self.last_logits = self.path_scores.float()
        self.running = self.settings.new_zeros(n_slots, dtype=torch.int8)
        self.recent: list[tuple[tuple[PathRule | None, int | None], Tensor]] = []
        """Settings that are ready on the GPU, with those in force first."""

    def load(self, rule: PathRule | None, watched_exit: int | None = None) -> None:
        key = (rule, watched_exit)
        place = next((place for place, (known, _) in enumerate(self.recent) if known == key), None)
        if place == 0:
            return
        if place is None:
            settings = packed(rule, watched_exit, self.n_exits, self.n_labels).to(self.gpu.device)
        else:
            _, settings = self.recent.pop(place)
        self.settings.copy_(settings)
        self.recent = [(key, settings), *self.recent][:RULES_KEPT]

    def run(
        self,
        stages: CompiledStages,
        index: int,
        schedule: tuple[int, ...],
        flow: Flow,
        header: Tensor,
        reports: Reports,
    ) -> None:
        """An exit's head and test. Any strangeness is sent first, since the test's flag ends the report."""
        if stages.model.detectors and index in schedule:
            values = stages.strangeness(stages.model, index, flow.values, flow.lengths).contiguous()
            self.gpu.launch(kernels.send_values, (len(values),), header[1], values, reports.strangeness)
        self.launch(index, schedule, stages.features(index, flow), header, reports)

    def launch(
        self, index: int, schedule: tuple[int, ...], features: Tensor, header: Tensor, reports: Reports
    ) -> None:
        """An exit outside the schedule only keeps its logits, for the chained head after it."""
        layer: Any = self.heads[index][-1]  # type: ignore[index]
        labels = max(2, next_power_of_2(self.n_labels))
        fused = layer.weight.numel() <= MOST_FUSED_WEIGHTS and labels <= TILE
        inputs = features if fused else nn.functional.linear(features, layer.weight, layer.bias)
        self.gpu.launch(
            kernels.exit_test,
            (len(features),),
            *(header[1], header[2], inputs.contiguous(), layer.weight.contiguous(), layer.bias),
            *(self.tables[index], self.limits, self.last_logits, self.path_scores, self.running),
            *(reports.logits, reports.scores, reports.flags),
            N_LABELS=self.n_labels,
            LABELS=labels,
            WIDTH=layer.in_features if fused else 0,
            STEP=min(next_power_of_2(layer.in_features), TILE // labels) if fused else 0,
            SHARE=CASCADE_SHARE if self.heads.chained and index else 0.0,
            FIRST=index == schedule[0],
            TESTED=index in schedule,
            num_warps=8 if labels <= 2048 else 32,
        )


Stops = NDArray[np.bool_]


class ExitDecider(ABC):
    on_device = False
    """Whether the kernel's verdicts stand, so that a row which runs on needs nothing of the host."""

    def __init__(self, schedule: tuple[int, ...], ids: Sequence[int] = (), watched: bool = False) -> None:
        self.schedule = schedule
        self.ids = ids
        """Each row's number, for messages."""
        self.confidences: dict[int, float] | None = {} if watched else None

    def prepare(self, exits: Exits) -> None:
        exits.load(None)

    def decide(self, position: int, ids: Indices, reports: Reports, slots: Indices) -> Stops:
        """Which of the window's rows `ids` stop, from their reports, which must have arrived."""
        verdicts = reports.flags.numpy()[slots] % VERDICTS
        if verdicts.max() == NOT_FINITE:
            self.refuse(ids[verdicts == NOT_FINITE])
        if position == 0 and self.confidences is not None:
            confidences = confidence(sent_logits(reports, slots)).tolist()
            self.confidences.update(zip(ids.tolist(), confidences, strict=True))
        return self.stops(position, ids, reports, slots, verdicts)

    def refuse(self, ids: Indices) -> None:
        raise not_finite(self.ids[ids[0]])

    @abstractmethod
    def stops(
        self, position: int, ids: Indices, reports: Reports, slots: Indices, verdicts: Indices
    ) -> Stops: ...


def sent_logits(reports: Reports, slots: Indices) -> Tensor:
    return torch.from_numpy(reports.logits.numpy()[slots])


def sent_strangeness(reports: Reports, slots: Indices) -> Tensor:
    return torch.from_numpy(reports.strangeness.numpy()[slots])


class KernelDecider(ExitDecider):
    """Collects the path scores and logits of the rows that the kernel stops. The rule makes their sets."""

    on_device = True

    def __init__(self, model: MultiExitModel, rule: PathRule, ids: Sequence[int], watched: bool) -> None:
        super().__init__(rule.schedule, ids, watched)
        self.rule, self.depths = rule, model.depths
        self.arrivals: dict[int, list[tuple[Indices, NDArray[np.float64], NDArray[np.float32]]]] = {}

    def prepare(self, exits: Exits) -> None:
        exits.load(self.rule, None if self.confidences is None else self.schedule[0])

    def stops(
        self, position: int, ids: Indices, reports: Reports, slots: Indices, verdicts: Indices
    ) -> Stops:
        stop = verdicts == STOP
        if stop.any():
            scores, logits = reports.scores.numpy()[slots[stop]], reports.logits.numpy()[slots[stop]]
            self.arrivals.setdefault(position, []).append((ids[stop], scores, logits))
        return stop

    @property
    def stopped(self) -> list[Stopped]:
        found = []
        for position, parts in self.arrivals.items():
            ids, scores, logits = (
                torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True)
            )
            depth = self.depths[self.schedule[position]]
            found.append(stopped(self.rule, position, depth, ids, {"path_score": scores}, logits))
        return found


class HostDecider(ExitDecider):
    """Steps any rule on the logits that the kernel sends."""

    def __init__(
        self, model: MultiExitModel, rule: Rule, rows: Rows, ids: Sequence[int], watched: bool
    ) -> None:
        super().__init__(rule.schedule, ids, watched)
        self.rule, self.depths, self.started = rule, model.depths, rule.start(rows)
        self.waiting: list[list[State]] = [[] for _ in rule.schedule]
        self.stopped: list[Stopped] = []

    def stops(
        self, position: int, ids: Indices, reports: Reports, slots: Indices, verdicts: Indices
    ) -> Stops:
        rows = torch.from_numpy(ids)
        state = self.take(self.waiting[position], len(ids)) if position else select(self.started, rows)
        logits = sent_logits(reports, slots)
        strangeness = sent_strangeness(reports, slots) if self.rule.scope_test else None
        state, stop = self.rule.advance(state, position, logits, strangeness)
        if stop.any():
            depth = self.depths[self.schedule[position]]
            self.stopped.append(
                stopped(self.rule, position, depth, rows[stop], select(state, stop), logits[stop])
            )
        if not stop.all():
            self.waiting[position + 1].append(select(state, ~stop))
        return stop.numpy()

    def take(self, queue: list[State], rows: int) -> State:
        state = join(queue)
        queue[:] = [select(state, slice(rows, None))]
        return select(state, slice(rows))


class LogitRecorder(ExitDecider):
    """Takes every row through every exit, and keeps the logits and any strangeness."""

    def __init__(self, model: MultiExitModel, rows: int) -> None:
        super().__init__(tuple(range(len(model.depths))))
        self.logits = torch.empty(rows, len(model.depths), model.n_labels, dtype=torch.float32)
        self.strangeness = torch.empty(rows, len(model.depths), dtype=torch.float32)

    def refuse(self, ids: Indices) -> None:
        """Whoever asked for the logits checks them, and knows what to call the row."""

    def stops(
        self, position: int, ids: Indices, reports: Reports, slots: Indices, verdicts: Indices
    ) -> Stops:
        self.logits[torch.from_numpy(ids), position] = sent_logits(reports, slots)
        self.strangeness[torch.from_numpy(ids), position] = sent_strangeness(reports, slots)
        return np.full(len(ids), position + 1 == len(self.schedule))
