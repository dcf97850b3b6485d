"""The few collectives that eexit needs.

They act only inside `sharing`. Anywhere else each process works alone, whatever process group exists.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from eexit.errors import EexitError
from eexit.files import atomic, fingerprint_value

T = TypeVar("T")

LONGEST_WAIT = timedelta(days=7)
"""For a process that is still loading data or calibrating. One that has died is noticed at once."""


@dataclass
class Job:
    group: Any
    can_report: bool = True
    """Whether the other processes' next collective is `gather`, so that they can be told of a failure."""


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    expected: bool

    def error(self) -> Exception:
        kind = EexitError if self.expected else RuntimeError
        return kind(f"Process {self.rank} of this run stopped: {self.message}")


current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@functools.cache
def group_beside(world: Any) -> Any:
    """The same processes, joined by gloo: NCCL would spin a GPU while it waits, and then give up."""
    return dist.new_group(backend="gloo", timeout=LONGEST_WAIT)


@contextmanager
def sharing(processes: int) -> Iterator[None]:
    """A block that all processes run together. An error in one is raised in all, so that none waits."""
    job = Job(group_beside(dist.group.WORLD)) if processes > 1 else None
    token = current_job.set(job)
    try:
        yield
        gather(None)
    except Exception as error:
        report(error)
        raise
    finally:
        current_job.reset(token)


@contextmanager
def on_lightnings_group() -> Iterator[None]:
    """A block with collectives that are not eexit's. A process that fails in it can only leave."""
    job = current_job.get()
    gather(None)
    try:
        yield
    except Exception:
        if job:
            job.can_report = False
        raise


def report(error: Exception) -> None:
    """Make the other processes' next `gather` raise."""
    job = current_job.get()
    if job and job.can_report:
        expected = isinstance(error, EexitError | OSError)
        with suppress(EexitError, RuntimeError):
            gather(Failure(rank(), str(error) if expected else repr(error), expected))


def is_running() -> bool:
    return current_job.get() is not None


def rank() -> int:
    return dist.get_rank() if is_running() else 0


def world_size() -> int:
    return dist.get_world_size() if is_running() else 1


def shard(items: list[T]) -> list[T]:
    """This process's share. Shares may be uneven or empty, and nothing is repeated."""
    return items[rank() :: world_size()]


def gather(value: T) -> list[T]:
    """Every process's value, in rank order, on every process. It is also a barrier."""
    job = current_job.get()
    if job is None:
        return [value]
    values: list[Any] = [None] * world_size()
    job.can_report = False
    dist.all_gather_object(values, value, group=job.group)
    for each in values:
        if isinstance(each, Failure):
            raise each.error()
    job.can_report = True
    return values


def gather_results(work: Callable[[], T]) -> list[T]:
    """Gather what `work` returns. An error in one process is raised in all, even while Lightning trains."""
    return gather(reported(work))


def reported(work: Callable[[], T]) -> T:
    """What `work` returns. If it fails, the others are told in the `gather` that they call next."""
    try:
        return work()
    except Exception as error:
        report(error)
        raise


def broadcast(work: Callable[[], T], source: int = 0) -> T:
    """What `work` returns in one process, on every process."""
    job = current_job.get()
    values: list[Any] = [reported(work) if rank() == source else None]
    if job:
        gather(None)
        dist.broadcast_object_list(values, source, group=job.group)
    return values[0]


def check_same(value: Callable[[], Any], name: str) -> None:
    """Refuse to go on unless `value` gives the same plain data in every process."""
    if is_running() and len(set(gather(fingerprint_value(value())))) > 1:
        raise EexitError(
            f"The processes of this run have different {name}. Give each the same options and files."
        )


def copy_files(folder: Path, names: Sequence[str]) -> None:
    """Each process names the files that it has in its `folder`, and is sent those that only others have."""
    held = [dict.fromkeys(each) for each in gather(list(names))]
    for name in dict.fromkeys(name for each in held for name in each):
        holders = [number for number, each in enumerate(held) if name in each]
        if len(holders) == len(held):
            continue
        contents = broadcast((folder / name).read_bytes, holders[0])
        if rank() not in holders:
            with atomic(folder / name) as scratch:
                scratch.write_bytes(contents)


def reduces_on_gpu() -> bool:
    """Whether tensors must be on the GPU to be summed across processes."""
    return is_running() and dist.get_backend() == "nccl"
