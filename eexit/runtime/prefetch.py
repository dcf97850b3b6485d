"""Prepares the next batches in other threads while the model computes."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch import Tensor

from eexit.inputs import Input
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch

MOST_THREADS = 8

Task = TypeVar("Task")
Loaded = TypeVar("Loaded")


def loading_threads(model: MultiExitModel, workers: int = 0) -> int:
    """Tokenizers have threads of their own, and a model on the CPU leaves no cores for more."""
    if model.kind != "image":
        return 1
    return workers or (1 if model.device.type == "cpu" else min(MOST_THREADS, os.cpu_count() or 1))


def prefetched(
    load: Callable[[Task], Loaded], tasks: Sequence[Task], model: MultiExitModel, workers: int = 0
) -> Iterator[Loaded]:
    """`map(load, tasks)`, with at most one result a thread made ahead of the one in use."""
    if len(tasks) < 2:
        yield from map(load, tasks)
        return
    threads = loading_threads(model, workers)
    with ThreadPoolExecutor(threads, "eexit-loading") as pool:
        pending = deque(pool.submit(load, task) for task in tasks[:threads])
        for task in tasks[threads:]:
            pending.append(pool.submit(load, task))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batches_on_device(
    model: MultiExitModel, inputs: Sequence[Input], batches: Sequence[Tensor], workers: int = 0
) -> Generator[Batch, None, None]:
    """The model's input for each batch of row numbers, decoded or tokenised ahead of its use."""

    def load(batch: Tensor) -> Batch:
        return model.prepare([inputs[row] for row in batch.tolist()])

    for prepared in prefetched(load, batches, model, workers):
        yield {name: value.to(model.device) for name, value in prepared.items()}
