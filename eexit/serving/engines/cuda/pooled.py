"""Many rows, in full batches. Activations stay in slots on the GPU, and the host queues slot numbers."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from eexit.inputs import Input
from eexit.models.backbone import Batch
from eexit.models.outputs import prefetched
from eexit.serving.engines.cuda import kernels
from eexit.serving.engines.cuda.exits import ExitDecider, Exits, Indices, Reports
from eexit.serving.engines.cuda.stages import MASK, Bucket, CompiledStages, Flow, idle_header, row_bucket

IN_FLIGHT = 4
"""Batches launched and not yet decided. The GPU runs the later ones while the host decides the first."""
MOVED_AT_ONCE = 4096


def slots_needed(n_stages: int, batch_size: int) -> int:
    """New rows come in only while no queue holds a full batch, and the first stage has no queue."""
    return (n_stages - 1 + IN_FLIGHT) * batch_size


class SlotPool:
    """The slots, and a graph for each stage and shape that reads its rows from them and writes them back."""

    def __init__(self, stages: CompiledStages, n_slots: int, tokens: int) -> None:
        self.stages, self.gpu, self.n_slots, self.tokens = stages, stages.gpu, n_slots, tokens
        self.layouts = stages.row_layouts()
        largest = max(self.layouts.values(), key=Tensor.numel)
        self.values = torch.empty(
            n_slots, tokens * largest.numel(), dtype=largest.dtype, device=self.gpu.device
        )
        self.exits = Exits(self.gpu, stages.model, n_slots)
        self.reports = Reports.allocate(self.gpu, n_slots, stages.model.n_labels)
        self.buckets: dict[tuple[int, int], Bucket] = {}
        self.replays: dict[tuple[tuple[int, ...], int, int, int], Callable[[], None]] = {}

    def graph(
        self, schedule: tuple[int, ...], position: int, rows: int, tokens: int
    ) -> tuple[Bucket, Callable[[], None]]:
        if (rows, tokens) not in self.buckets:
            self.buckets[rows, tokens] = self.stages.bucket(rows, tokens)
        bucket, key = self.buckets[rows, tokens], (schedule, position, rows, tokens)
        if key not in self.replays:
            bucket.header.copy_(idle_header(rows))  # The run that precedes the capture must touch no slot.
            self.replays[key], _ = self.gpu.capture(partial(self.stage, bucket, schedule, position))
        return bucket, self.replays[key]

    def stage(self, bucket: Bucket, schedule: tuple[int, ...], position: int) -> None:
        def head(index: int, flow: Flow) -> None:
            self.exits.run(self.stages, index, schedule, flow, bucket.header, self.reports)

        depths = self.stages.model.depths
        flow = self.fetch(bucket, depths[schedule[position - 1]]) if position else self.stages.start(bucket)
        flow = self.stages.reach(flow, schedule, position, head)
        if position + 1 == len(schedule):
            head(schedule[position], flow)
        else:
            self.gpu.together(
                partial(head, schedule[position], flow),
                partial(self.move, bucket, flow.values.contiguous(), to_bank=True),
            )

    def fetch(self, bucket: Bucket, depth: int) -> Flow:
        rows = bucket.header.shape[1]
        leading = (rows, bucket.tokens) if self.stages.is_text else (rows,)
        values = self.values.new_empty(*leading, *self.layouts[depth].shape)
        self.move(bucket, values, to_bank=False)
        return self.stages.resume(bucket, values, depth)

    def move(self, bucket: Bucket, values: Tensor, to_bank: bool) -> None:
        size, (lengths, slots, _) = values[0].numel(), bucket.header
        self.gpu.launch(
            kernels.move_rows,
            (cdiv(size, MOVED_AT_ONCE), len(values)),
            *(values, self.values, slots, lengths, size, self.values.shape[1], size // bucket.tokens),
            TO_BANK=to_bank,
            BLOCK=MOVED_AT_ONCE,
        )


@dataclass(frozen=True)
class InFlightBatch:
    position: int
    slots: Indices
    wait: Callable[[], None]


class PooledRunner:
    """One window's way through a bank. The batches depend on the rows alone, and never on timing."""

    def __init__(self, pool: SlotPool, decider: ExitDecider, batch_size: int) -> None:
        self.pool, self.decider, self.batch_size, self.gpu = pool, decider, batch_size, pool.gpu
        self.free = list(range(pool.n_slots))
        self.ids, self.lengths = np.zeros((2, pool.n_slots), dtype=np.int64)
        """Of the row in each slot."""
        self.queues: list[list[int]] = [[] for _ in decider.schedule]
        self.flights: deque[InFlightBatch] = deque()

    def run(self, inputs: Sequence[Input], batches: list[Tensor]) -> None:
        model = self.pool.stages.model

        def load(ids: Tensor) -> Batch:
            batch = model.prepare([inputs[row] for row in ids.tolist()])
            return {name: value if name == MASK else self.gpu.pinned(value) for name, value in batch.items()}

        self.decider.prepare(self.pool.exits)
        for ids, batch in zip(batches, prefetched(load, batches, model), strict=True):
            self.admit(ids.numpy(), batch)
            self.run_full_batches()
        while self.flights or any(self.queues):
            self.flush()
            self.run_full_batches()

    def run_full_batches(self) -> None:
        """Deepest first, which frees slots soonest."""
        while full := [at for at, queue in enumerate(self.queues) if len(queue) >= self.batch_size]:
            self.launch(full[-1], self.take(full[-1]))

    def flush(self) -> None:
        """Run the first queue that no more rows can join, or else wait for the rows that might."""
        first = next((at for at, queue in enumerate(self.queues) if queue), len(self.queues))
        if any(flight.position < first for flight in self.flights):
            self.land()
        else:
            self.launch(first, self.take(first))

    def take(self, position: int) -> Indices:
        queue = self.queues[position]
        slots = np.array(queue[: self.batch_size])
        del queue[: self.batch_size]
        return slots

    def admit(self, ids: Indices, batch: Batch) -> None:
        slots = np.array([self.free.pop() for _ in range(len(ids))])
        self.ids[slots] = ids
        self.lengths[slots] = batch.pop(MASK).sum(1).numpy() if self.pool.stages.is_text else 1
        self.launch(0, slots, batch)

    def launch(self, position: int, slots: Indices, batch: Batch | None = None) -> None:
        lengths, rows = self.lengths[slots], min(row_bucket(len(slots)), self.batch_size)
        tokens = self.pool.stages.token_bucket(int(lengths.max()))
        bucket, replay = self.pool.graph(self.decider.schedule, position, rows, tokens)
        for name, value in (batch or {}).items():
            target = bucket.batch[name]
            if target.shape != value.shape:
                target = target.zero_()[: len(value), : value.shape[1]]
            target.copy_(self.gpu.upload(value))
        header = idle_header(rows)
        header.numpy()[:2, : len(slots)] = lengths, slots
        bucket.header.copy_(self.gpu.pinned(header), non_blocking=True)
        replay()
        self.flights.append(InFlightBatch(position, slots, self.gpu.mark()))
        if len(self.flights) == IN_FLIGHT:
            self.land()

    def land(self) -> None:
        flight = self.flights.popleft()
        flight.wait()
        stop = self.decider.decide(flight.position, self.ids[flight.slots], self.pool.reports, flight.slots)
        self.free += flight.slots[stop].tolist()
        if not stop.all():
            self.queues[flight.position + 1] += flight.slots[~stop].tolist()
