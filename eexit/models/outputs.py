"""Every exit's logits for labelled rows, in the arithmetic that serving uses."""

import logging
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import repeat
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from eexit import distributed
from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.data.rows import LabelledRows
from eexit.devices import evaluating, serving
from eexit.inputs import Input
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch
from eexit.models.flops import FlopsModel, with_detectors
from eexit.models.model import check_batch_size, length_batches
from eexit.progress import progress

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


BATCHES_PER_ROUND = 16


def exit_outputs(
    model: MultiExitModel,
    rows: LabelledRows,
    name: str,
    batch_size: int = 32,
    features: Callable[[Tensor], Tensor] | None = None,
    flops: FlopsModel | None = None,
    engine: Callable[[Sequence[Input]], Tensor] | None = None,
    workers: int = 0,
) -> ExitOutputs:
    """Under DDP every process must call this. They share the work, and each gets the whole result.

    `features` looks up cached features by row key, in place of running the backbone. `engine` gives a
    batch's `MultiExitModel.path_outputs` in its own arithmetic.
    """

    def compute(batch: Tensor) -> Tensor:
        known = None if features is None else features(rows.keys[batch]).to(model.device)
        if known is not None and not model.first_pass:
            return model.outputs(known).cpu()
        if engine:
            return engine([rows.inputs[row] for row in batch.tolist()])
        return model.path_outputs(next(prepared), known).cpu()

    check_batch_size(batch_size)
    lengths = model.lengths(rows.inputs)
    if name not in ("train", "design") and not engine:  # Those have been reported on already.
        report_truncated(model.count_truncated(rows.inputs), name)
    batches = length_batches(lengths, batch_size)
    prepared = batches_on_device(model, rows.inputs, distributed.shard(batches), workers)
    with closing(prepared), evaluating(model), serving(model.device):
        logits, strangeness = split_outputs(collect(compute, batches, name), bool(model.detectors))
    costs = with_detectors((flops or FlopsModel(model)).costs(lengths), model)
    return ExitOutputs(
        f"The logits of the {name} rows",
        logits,
        rows.labels,
        Rows(rows.keys, rows.groups, strangeness),
        costs,
        marks=rows.marks,
        truths=rows.truths,
        own_last_exit=model.settings.keep_head,
    )


def split_outputs(outputs: Tensor, measured: bool) -> tuple[Tensor, Tensor | None]:
    """The logits, and the strangeness [rows, exits] if it was `measured`."""
    return (outputs[..., :-1], outputs[..., -1].clone()) if measured else (outputs, None)


def report_truncated(count: int, name: str) -> None:
    if count and distributed.rank() == 0:
        logging.getLogger("eexit").warning("%d %s texts were cut to the model's length.", count, name)


def collect(compute: Callable[[Tensor], Tensor], batches: list[Tensor], name: str) -> Tensor:
    """Whole batches are dealt to the processes, so the result is the same for any number of them.

    A process computes `distributed.shard(batches)`, in that order.
    """

    def my_share(some: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(batch, compute(batch)) for batch in distributed.shard(some)]

    seen = torch.zeros(sum(map(len, batches)), dtype=torch.int64)
    logits, step = None, BATCHES_PER_ROUND * distributed.world_size()
    with progress(total=len(seen), desc=name, unit="row", disable=distributed.rank() > 0) as bar:
        for start in range(0, len(batches), step):
            for share in distributed.gather_results(partial(my_share, batches[start : start + step])):
                for batch, part in share:
                    logits = on_disk((len(seen), *part.shape[1:])) if logits is None else logits
                    logits[batch] = part
                    seen[batch] += 1
                    bar.update(len(batch))
    if logits is None or (seen != 1).any():
        raise RuntimeError(f"The processes did not compute each {name} row exactly once.")
    return logits


def on_disk(shape: tuple[int, ...]) -> Tensor:
    """A float32 tensor that the system can page out, since rows x exits x labels may exceed memory."""
    with tempfile.TemporaryFile() as file:
        # Claim the space now: on a full disk, writing through the map would kill the process.
        file.writelines(repeat(bytes(4 * math.prod(shape[1:])), shape[0]))
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype=np.float32, mode="r+", shape=shape))
