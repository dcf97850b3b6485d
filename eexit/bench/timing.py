"""Paired timing with intervals, and peak memory."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any, Literal, TypedDict

import numpy as np
import psutil
import torch
from scipy import stats

from eexit.devices import Seconds as Seconds
from eexit.devices import synchronise as synchronise
from eexit.devices import take_turns as take_turns
from eexit.records import Results

CONFIDENCE, RESAMPLES = 0.95, 1000
LIBRARIES = ("eexit", "torch", "transformers", "timm", "triton", "onnxruntime")


class TimeEstimate(TypedDict):
    value: float
    low: float
    high: float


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
    """What `eexit bench` measured. docs/reference/engines.md explains the figures."""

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
