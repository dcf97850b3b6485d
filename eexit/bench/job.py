"""`eexit.benchmark`: time a run, or a replay of exit depths on random weights."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from eexit.bench import EXPORTED, BenchSettings
from eexit.bench.classifier import DEFAULT_BATCH_SIZES, bench_classifier, check_engines, rows_for
from eexit.bench.timing import Timings
from eexit.bench.workloads import ExportWorkload, Replay, RunWorkload, spread
from eexit.config import refuse_unknown, with_options
from eexit.data.settings import Data, DataSettings, as_data
from eexit.devices import announce, choose_device, use_threads
from eexit.errors import EexitError
from eexit.generation.generator import generating_device
from eexit.models import Backbone
from eexit.run import DEFAULT_ENGINE
from eexit.run.folder import Run, open_run
from eexit.serving.engines.choice import serving_device

DEFAULT_FLOPS_FRACTION = 0.5


def benchmark(
    run: str | os.PathLike[str] | None = None,
    settings: BenchSettings | None = None,
    *,
    data: Data = None,
    backbone: Backbone | None = None,
    **options: Any,
) -> Timings:
    """Paired timings against the baselines, as plain data. Nothing in the run folder changes.

    Args:
        run: The run folder, or an export, which is timed beside its run. A replay needs none.
        settings: What to time.
        data: Other rows to time on; by default the run's test rows.
        backbone: For a run built on a backbone of your own, an instance of it.
        options: Changes to `settings`, such as `batch_size=1`, and options of the data.
    """
    settings = with_options(BenchSettings.of(settings), options)
    data = None if data is None else as_data(data, options)
    refuse_unknown(options, settings.option_names())
    threads = torch.get_num_threads()
    use_threads(settings.threads)
    try:
        return timed(None if run is None else open_run(run, or_export=True), settings, data, backbone)
    finally:
        use_threads(threads)


def timed(
    opened: Run | None, settings: BenchSettings, data: DataSettings | None, backbone: Backbone | None
) -> Timings:
    if opened and opened.kind == "export" and not settings.replay:
        settings = replace(settings, engine=[*settings.engines, opened.certificate.engine])
    device = timed_device(settings, opened)
    announce(device)
    if opened and opened.kind == "language_model" and not settings.replay:
        return bench_language(opened, settings, device, data)
    check_engines(settings.engines, device)
    if settings.replay:
        rows = max(rows_for(settings, size, device) for size in settings.batch_sizes(DEFAULT_BATCH_SIZES))
        replay = Replay(settings.replay, rows, partial(replayed_depths, settings, opened), device)
        return bench_classifier(replay, [str(label) for label in range(replay.model.n_labels)], settings)
    if opened is None:
        raise EexitError("Give a run folder, or --replay with a model's shape.")
    if opened.kind == "export":
        return bench_classifier(ExportWorkload(opened, device, data, backbone), opened.label_names, settings)
    return bench_classifier(RunWorkload(opened, device, data, backbone), opened.label_names, settings)


def timed_device(settings: BenchSettings, run: Run | None) -> torch.device:
    """A classifier is calibrated for the device if need be. Other runs are timed where they are served."""
    if settings.device == "auto" and EXPORTED.keys() & settings.engines:
        return torch.device("cpu")
    if run and not settings.replay and run.kind == "language_model":
        return generating_device(run, settings.device)
    if run and not settings.replay and run.origin.command == "bound":
        return serving_device(run, settings.device)
    return choose_device(settings.device)


def replayed_depths(settings: BenchSettings, run: Run | None, n_blocks: int) -> Mapping[int, float]:
    """A run's exits are scaled to the replayed model's depth."""
    if settings.depths is not None:
        return settings.depths
    if run is None or settings.flops_fraction is not None:
        return spread(
            n_blocks, DEFAULT_FLOPS_FRACTION if settings.flops_fraction is None else settings.flops_fraction
        )
    if not (metrics := run.metrics)["n_test"]:
        raise EexitError(f"{run.folder} has no test rows whose exits could be replayed. Give --depths.")
    if metrics.first_pass_flops:
        raise EexitError(
            f"{run.folder} has a first pass on merged tokens, which a replay lacks. Give --depths."
        )
    counts, scale = Counter[int](), n_blocks * metrics.depth_fraction / metrics.expected_depth
    for depth, count in zip(metrics.exit_depths, metrics.exit_counts, strict=True):
        counts[max(1, round(depth * scale))] += count
    return counts


def bench_language(
    run: Run, settings: BenchSettings, device: torch.device, data: DataSettings | None
) -> Timings:
    from eexit.bench.generation import bench_generation

    sizes = settings.batch_sizes([1])
    if settings.engines != [DEFAULT_ENGINE] or len(sizes) > 1:
        raise EexitError("A language model is timed on the eager engine, at one --batch_size.")
    options: dict[str, Any] = {
        "repeats": settings.repeats,
        "max_new_tokens": settings.max_new_tokens,
        "data": data,
    }
    return Timings(
        bench_generation(run, device=device, batch_size=sizes[0], rows=settings.rows, **options),
        kind="language_model",
    )
