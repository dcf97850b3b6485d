"""Paired timing with intervals, and peak memory."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from scipy import stats
from tqdm.auto import tqdm

from eexit.records import Results

CONFIDENCE, RESAMPLES = 0.95, 1000
LIBRARIES = ("eexit", "torch", "transformers", "timm", "triton", "onnxruntime")

Turn = TypeVar("Turn")
Seconds = NDArray[np.float64]


class TimeEstimate(TypedDict):
    value: float
    low: float
    high: float


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def take_turns(
    contestants: Mapping[str, Callable[[Turn], object]],
    turns: Sequence[Turn],
    repeats: int,
    device: torch.device,
) -> dict[str, Seconds]:
    """Each contestant's seconds [repeats, turns]. Each turn's order is drawn afresh. Warm them up first."""
    names, generator = list(contestants), np.random.default_rng(0)
    seconds = np.empty((len(names), repeats, len(turns)))
    rounds = list(np.ndindex(repeats, len(turns)))
    for repeat, turn in tqdm(rounds, desc="timing", unit="turn", leave=False, disable=None):
        for index in generator.permutation(len(names)):
            synchronise(device)
            start = time.perf_counter()
            contestants[names[index]](turns[turn])
            synchronise(device)
            seconds[index, repeat, turn] = time.perf_counter() - start
    return dict(zip(names, seconds, strict=True))


def estimate(statistic: Callable[..., Any], *samples: Seconds) -> TimeEstimate:
    """A statistic of paired samples [repeats, turns], with a t-interval on its bootstrap deviation.

    Each turn's repeats are resampled, so the interval is for timing noise on these inputs. `statistic` takes
    each sample flattened along its last axis.
    """
    repeats, turns = samples[0].shape
    picks = np.random.default_rng(0).integers(repeats, size=(RESAMPLES, repeats, turns))
    draws = statistic(*(sample[picks, np.arange(turns)].reshape(RESAMPLES, -1) for sample in samples))
    value = float(statistic(*(sample.ravel() for sample in samples)))
    # Resampling so few repeats understates their variance by (repeats - 1) / repeats.
    stretch = np.sqrt(repeats / max(1, repeats - 1))
    reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, turns * max(1, repeats - 1)) * stretch * np.std(draws))
    return TimeEstimate(value=value, low=max(0.0, value - reach), high=value + reach)


def ratio(seconds: Seconds, baseline: Seconds) -> TimeEstimate:
    """Total time over the baseline's total time."""
    return estimate(lambda ours, theirs: ours.sum(-1) / theirs.sum(-1), seconds, baseline)


def rate(items: int, seconds: Seconds) -> TimeEstimate:
    """Items a second, where one pass over the turns handles `items`."""
    return estimate(lambda times: items * len(seconds) / times.sum(-1), seconds)


def show(figure: TimeEstimate, digits: int = 2) -> str:
    return f"{figure['value']:.{digits}f} ({figure['low']:.{digits}f}-{figure['high']:.{digits}f})"


class Timings(Results):
    """What `eexit bench` measured. docs/speed.md explains the figures."""

    kind: Literal["classifier", "language_model"]


def machine(device: torch.device) -> dict[str, Any]:
    """What a reader needs to compare these times with others."""
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    cpu = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    other = cpu if device.type == "cpu" else f"{device.type} ({cpu})"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else other,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in LIBRARIES if name in installed},
    }


POLL_SECONDS = 0.002


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    if device.type != "cuda":
        return peak_resident_bytes(call)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def peak_resident_bytes(call: Callable[[], object]) -> int:
    if platform.libc_ver()[0] == "glibc":  # It keeps freed pages, which would hide the next call's needs.
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(POLL_SECONDS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return max(peak, process.memory_info().rss) - before
