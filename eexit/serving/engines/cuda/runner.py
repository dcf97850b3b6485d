"""Replaying the stages' graphs, for one row at a time or for a window of pooled rows."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Literal, cast, get_args

import numpy as np
import torch

from eexit.conformal.outputs import Rows
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.methods.pathwise import PathRule
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch
from eexit.models.model import length_batches
from eexit.serving.engines.cuda import device as cuda
from eexit.serving.engines.cuda.exits import (
    RUN_ON,
    VERDICTS,
    ExitDecider,
    Exits,
    HostDecider,
    KernelDecider,
    LogitRecorder,
    Reports,
    covers,
)
from eexit.serving.engines.cuda.pooled import PooledRunner, SlotPool, slots_needed
from eexit.serving.engines.cuda.stages import CompiledStages, Flow, idle_header, row_bucket

Launch = Literal["second_stream", "ahead", "conditional"]
"""How the GPU is kept busy while an exit is decided.

second_stream: each stage's graph ends with its exit test, and beside it the next block.
ahead: the same, with the next block after the test.
conditional: one graph, whose later stages the GPU skips once the row has stopped.
"""
LAUNCHES: tuple[Launch, ...] = get_args(Launch)

POLLS_BETWEEN_CHECKS = 4096
SLOT = 0


class SingleRowGraphs:
    """The graphs of one schedule and token bucket. At most one block runs in vain after the row stops."""

    def __init__(
        self, stages: CompiledStages, exits: Exits, schedule: tuple[int, ...], tokens: int, launch: Launch
    ) -> None:
        self.stages, self.exits, self.schedule, self.gpu = stages, exits, schedule, stages.gpu
        self.bucket = stages.bucket(1, tokens)
        self.header = self.gpu.pinned(idle_header(1))
        self.batch = {name: self.gpu.pinned(value.cpu()) for name, value in self.bucket.batch.items()}
        # A row for each exit, since under conditional nodes the GPU does not wait for the host to read.
        self.reports = Reports.allocate(self.gpu, len(stages.model.depths), stages.model.n_labels)
        self.replays = self.capture(launch)

        self.flags, self.tickets = self.reports.flags.numpy(), count(1)
        self.header_array = self.header.numpy()[:, 0]
        self.arrays = {name: value.numpy() for name, value in self.batch.items()}

    def capture(self, launch: Launch) -> list[Callable[[], None]]:
        """The header is still idle, so the run that precedes each capture changes no state."""
        if launch == "conditional":
            return [self.gpu.capture(self.whole)[0]]
        replays, flow = [], None
        for position in range(len(self.schedule)):
            replay, flow = self.gpu.capture(partial(self.stage, flow, position, launch))
            replays.append(replay)
        return replays

    def start(self) -> Flow:
        self.bucket.header.copy_(self.header, non_blocking=True)
        for name, value in self.batch.items():
            self.bucket.batch[name].copy_(value, non_blocking=True)
        return self.stages.start(self.bucket)

    def head(self, index: int, flow: Flow) -> None:
        self.exits.run(self.stages, index, self.schedule, flow, self.bucket.header, self.reports[index:])

    def stage(self, flow: Flow | None, position: int, launch: Launch) -> Flow:
        flow = self.stages.reach(flow or self.start(), self.schedule, position, self.head)
        test = partial(self.head, self.schedule[position], flow)
        if launch == "conditional" or position + 1 == len(self.schedule):
            test()
            return flow
        next_block = partial(self.stages.run, flow, flow.depth + 1)
        if launch == "second_stream":
            return self.gpu.together(test, next_block)
        test()
        return next_block()

    def whole(self) -> None:
        flow, running = self.stage(None, 0, "conditional"), self.exits.running.view(torch.bool)[SLOT]
        for position in range(1, len(self.schedule)):
            with self.gpu.only_if(running):
                flow = self.stage(flow, position, "conditional")

    def run(self, batch: Batch, row: int, decider: ExitDecider) -> None:
        ticket, replays, watched = self.fill(batch), self.replays, decider.confidences is not None
        for position, index in enumerate(self.schedule):
            if position < len(replays):
                replays[position]()
            runs_on = self.verdict(index, ticket) == RUN_ON
            if runs_on and decider.on_device and (position or not watched):
                continue
            if decider.decide(position, np.array([row]), self.reports, np.array([index]))[0]:
                return

    def fill(self, batch: Batch) -> int:
        """The last row's inputs were copied before its first flag was raised, so they can be overwritten."""
        length, ticket = self.stages.length(batch), next(self.tickets)
        for name, array in self.arrays.items():
            values = batch[name].numpy()
            array[:, : values.shape[1]], array[:, values.shape[1] :] = values, 0
        self.header_array[:] = length, SLOT, ticket
        return ticket

    def verdict(self, index: int, ticket: int) -> int:
        """Wait for an exit's flag. Its ticket tells it from the flag that an earlier row left there."""
        flag, least, idle = self.flags.item, ticket * VERDICTS, False
        while True:
            for _ in range(POLLS_BETWEEN_CHECKS):
                if (value := flag(index)) >= least:
                    return value - least
            if idle:
                raise RuntimeError(f"The GPU has finished its work, and exit {index + 1} has not reported.")
            idle = self.gpu.is_idle()


class SingleRowRunner:
    """Captures a lane when a row first needs it."""

    def __init__(self, stages: CompiledStages, launch: Launch) -> None:
        self.stages, self.launch = stages, launch
        self.exits = Exits(stages.gpu, stages.model, n_slots=1)
        self.lanes: dict[tuple[tuple[int, ...], int, Launch], SingleRowGraphs] = {}

    def run(self, batch: Batch, row: int, decider: ExitDecider) -> None:
        # A conditional node can follow only the kernel's own verdict.
        launch = LAUNCHES[0] if self.launch == "conditional" and not decider.on_device else self.launch
        key = (decider.schedule, self.stages.token_bucket(self.stages.length(batch)), launch)
        if key not in self.lanes:
            self.lanes[key] = SingleRowGraphs(self.stages, self.exits, *key)
        decider.prepare(self.exits)
        self.lanes[key].run(batch, row, decider)


LAUNCH_VARIABLE = "EEXIT_GRAPHS_LAUNCH"


def chosen_launch() -> Launch:
    launch = os.environ.get(LAUNCH_VARIABLE) or LAUNCHES[0]
    if launch not in LAUNCHES:
        raise EexitError(f"{LAUNCH_VARIABLE} is {launch!r}. Choose from: {', '.join(LAUNCHES)}.")
    if launch == "conditional" and not cuda.has_conditional_nodes():
        raise EexitError(
            f"{LAUNCH_VARIABLE} is conditional, and torch {torch.__version__} has no such nodes."
        )
    return cast(Launch, launch)


class Runner:
    def __init__(self, model: MultiExitModel) -> None:
        self.model, self.gpu, self.lock = model, cuda.Cuda(model.device), threading.Lock()
        self.pool: SlotPool | None = None
        with self.turn():
            self.stages = CompiledStages(self.gpu, model)
            self.single = SingleRowRunner(self.stages, chosen_launch())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Calls share the graphs' buffers. One made in inference mode could not be written outside it."""
        with self.lock, torch.inference_mode(False), self.gpu.active():
            try:
                yield
            except BaseException:
                self.gpu.mark()()  # Work in flight still reads the buffers that the next call fills.
                raise

    def record(self, inputs: Sequence[Input]) -> LogitRecorder:
        with self.turn():
            recorder = LogitRecorder(self.model, len(inputs))
            self.drive(inputs, recorder, row_bucket(len(inputs)))
        return recorder

    def run(
        self,
        inputs: Sequence[Input],
        rows: Rows,
        rule: Rule,
        batch_size: int,
        ids: Sequence[int],
        watched: bool,
    ) -> KernelDecider | HostDecider:
        decider: KernelDecider | HostDecider
        if covers(rule):
            decider = KernelDecider(self.model, cast(PathRule, rule), ids, watched)
        else:
            decider = HostDecider(self.model, rule, rows, ids, watched)
        with self.turn():
            self.drive(inputs, decider, batch_size)
        return decider

    def drive(self, inputs: Sequence[Input], decider: ExitDecider, batch_size: int) -> None:
        if batch_size == 1 or len(inputs) <= 1:
            for row, value in enumerate(inputs):
                self.single.run(self.model.prepare([value]), row, decider)
            return
        lengths, batch_size = self.model.lengths(inputs), min(batch_size, row_bucket(len(inputs)))
        n_slots = slots_needed(len(decider.schedule), batch_size)
        pool = self.pool_for(n_slots, self.stages.token_bucket(int(lengths.max())))
        PooledRunner(pool, decider, batch_size).run(inputs, length_batches(lengths, batch_size))

    def pool_for(self, n_slots: int, tokens: int) -> SlotPool:
        """A bank only grows, and its graphs are captured again when it does."""
        if self.pool is not None:
            if self.pool.n_slots >= n_slots and self.pool.tokens >= tokens:
                return self.pool
            n_slots, tokens = max(n_slots, self.pool.n_slots), max(tokens, self.pool.tokens)
            self.pool = None  # Free the old one first.
        self.pool = SlotPool(self.stages, n_slots, tokens)
        return self.pool
