"""Timing a classifier's engines against their baselines in one paired run, and the table of it."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eexit.bench import EXPORTED, BenchSettings, contestants, timing
from eexit.bench.contestants import Contestant, Entry, RowWindow
from eexit.bench.timing import CONFIDENCE, TimeEstimate, Timings, peak_bytes, show
from eexit.bench.workloads import Workload
from eexit.errors import EexitError
from eexit.models.flops import FlopsModel
from eexit.report.summary import printable
from eexit.run import DEFAULT_ENGINE
from eexit.serving.engines.choice import engine_type
from eexit.serving.rows import BATCHES_PER_WINDOW, Prediction
from eexit.tasks.classification.engines import plan_engine

logger = logging.getLogger("eexit")

DEFAULT_BATCH_SIZES = [1, 32]
LEAST_ROWS, MEMORY_CALLS = 64, 2
EARLY_EXIT, FULL, CUT, NO_EXIT = "early exit", "full model", "cut at one exit", "no row exits"
STOCK, DROPPING, PREPROCESSING = "stock model", "dropping rows", "preprocessing"
QUALITY = ("n_test", "coverage", "set_size")

Key = tuple[str, str]
"""An engine, and a way to use it."""


def check_engines(names: Sequence[str], device: torch.device) -> None:
    for name in names:
        if name not in EXPORTED:
            plan_engine(name, device)
        elif device.type != "cpu":
            raise EexitError(f"The {name} engine runs on the CPU only. Add --device cpu.")


def rows_for(settings: BenchSettings, batch_size: int, device: torch.device) -> int:
    return settings.rows or max(LEAST_ROWS, batch_size * (8 if device.type == "cpu" else BATCHES_PER_WINDOW))


def calls(workload: Workload, n_rows: int, batch_size: int) -> list[RowWindow]:
    """The rows, divided as the predictor would read them. They repeat if there are too few."""
    size, groups = 1 if batch_size == 1 else batch_size * BATCHES_PER_WINDOW, workload.groups
    parts = (
        np.arange(first, min(first + size, n_rows)) % len(workload.inputs) for first in range(0, n_rows, size)
    )
    return [
        RowWindow(
            [workload.inputs[row] for row in rows],
            None if groups is None else [groups[row] for row in rows],
        )
        for rows in (part.tolist() for part in parts)
    ]


@dataclass(frozen=True)
class Race:
    """One batch size."""

    workload: Workload
    flops: FlopsModel
    turns: list[RowWindow]
    batch_size: int

    @property
    def inputs(self) -> list[Any]:
        return [value for turn in self.turns for value in turn.inputs]

    def answers(self, entry: Entry) -> list[Prediction]:
        return [each for turn in self.turns for each in entry.early_exit(turn, self.batch_size)]

    def flops_fraction(self, schedule: Sequence[int], depths: Sequence[int]) -> float:
        model = self.workload.model
        costs, exits = (
            self.flops.costs(model.lengths(self.inputs)),
            [model.depths.index(each) for each in depths],
        )
        return float(costs.spent(schedule, torch.tensor(exits)).sum() / costs.full.sum())

    def describe(
        self, name: str, entry: Entry, answers: list[Prediction], eager: list[Prediction]
    ) -> dict[Key, Any]:
        """What each of the engine's contestants computes."""
        last, depths = self.workload.model.depths[entry.schedule[-1]], [each.exit for each in answers]
        cut = nearest(self.workload.model.depths, depths)
        return {
            (name, EARLY_EXIT): {
                "flops_fraction": self.flops_fraction(entry.schedule, depths),
                "same_sets": float(
                    np.mean([one.set == other.set for one, other in zip(answers, eager, strict=True)])
                ),
            }
            | {key: entry.metrics[key] for key in QUALITY if key in entry.metrics},
            (name, FULL): {"flops_fraction": 1.0, "blocks": self.workload.model.backbone.n_blocks},
            (name, CUT): {"flops_fraction": self.flops_fraction([], [cut] * len(depths)), "blocks": cut},
            (name, NO_EXIT): {"flops_fraction": self.flops_fraction(entry.schedule, [last] * len(depths))},
        }

    def measure(self, racers: Mapping[Key, Contestant], repeats: int) -> dict[Key, dict[str, Any]]:
        device, keys = self.workload.model.device, {str(key): key for key in racers}
        bound = {name: partial(call_with, racers[key], self.batch_size) for name, key in keys.items()}
        peaks = {}
        for name, racer in bound.items():
            for turn in self.turns if device.type != "cpu" else [first_batch(self.turns[0], self.batch_size)]:
                racer(turn)  # A GPU compiles and captures each new shape.
            peaks[name] = [
                peak_bytes(partial(racer, turn), device) / 2**20 for turn in self.turns[:MEMORY_CALLS]
            ]
        seconds = {
            keys[name]: times for name, times in timing.take_turns(bound, self.turns, repeats, device).items()
        }
        return {
            key: {
                "time_fraction": timing.ratio(
                    times, seconds.get((key[0], FULL), seconds[DEFAULT_ENGINE, FULL])
                ),
                "speedup_over_stock": timing.ratio(seconds[DEFAULT_ENGINE, STOCK], times),
                "speedup_over_eager": timing.ratio(seconds[DEFAULT_ENGINE, EARLY_EXIT], times),
                "median_ms": timing.estimate(lambda each: 1000 * np.median(each, axis=-1), times),
                "p95_ms": timing.estimate(lambda each: 1000 * np.quantile(each, 0.95, axis=-1), times),
                "rows_per_second": timing.rate(len(self.inputs), times),
                "peak_memory_mib": {
                    "value": max(peaks[str(key)]),
                    "low": min(peaks[str(key)]),
                    "high": max(peaks[str(key)]),
                },
            }
            for key, times in seconds.items()
        }


def call_with(racer: Contestant, batch_size: int, rows: RowWindow) -> Any:
    return racer(rows, batch_size)


def first_batch(rows: RowWindow, size: int) -> RowWindow:
    return RowWindow(rows.inputs[:size], rows.groups and rows.groups[:size])


def nearest(exits: Sequence[int], depths: Sequence[int]) -> int:
    return min(exits, key=lambda depth: abs(depth - np.mean(depths)))


def bench_classifier(workload: Workload, labels: Sequence[str], settings: BenchSettings) -> Timings:
    """The eager engine always takes part, as the reference."""
    model, device, results = workload.model, workload.model.device, []
    with tempfile.TemporaryDirectory() as scratch:
        entries = {
            name: contestants.exported_entry(workload, labels, EXPORTED[name], Path(scratch))
            if name in EXPORTED
            else contestants.torch_entry(workload, engine_type(name), labels)
            for name in dict.fromkeys([DEFAULT_ENGINE, *settings.engines])
        }
        flops, plain = FlopsModel(model), dict[tuple[str, int], Contestant]()
        for size in settings.batch_sizes(DEFAULT_BATCH_SIZES):
            logger.info("Timing batch size %d.", size)
            race = Race(workload, flops, calls(workload, rows_for(settings, size, device), size), size)
            results.append(run_race(race, entries, plain, settings.repeats))
    return Timings(
        kind="classifier",
        workload=workload.title,
        repeats=settings.repeats,
        batches=results,
        **timing.machine(device),
    )


def run_race(
    race: Race, entries: Mapping[str, Entry], plain: dict[tuple[str, int], Contestant], repeats: int
) -> dict[str, Any]:
    """`plain` keeps each engine's one-exit models, which are slow to build."""
    model, answers = race.workload.model, {name: race.answers(entry) for name, entry in entries.items()}
    facts: dict[Key, Any] = {}
    racers: dict[Key, Contestant] = {}
    for name, entry in entries.items():
        facts |= race.describe(name, entry, answers[name], answers[DEFAULT_ENGINE])
        racers |= {(name, EARLY_EXIT): entry.early_exit, (name, NO_EXIT): entry.no_exit}
        for way in (FULL, CUT):
            if (built := (name, facts[name, way]["blocks"])) not in plain:
                plain[built] = entry.with_one_exit(built[1])
            racers[name, way] = plain[built]
    shared: dict[str, tuple[float, Contestant]] = {
        STOCK: (1.0, partial(contestants.stock, contestants.one_exit(model, model.backbone.n_blocks))),
        DROPPING: (
            facts[DEFAULT_ENGINE, EARLY_EXIT]["flops_fraction"],
            partial(contestants.dropping, model, entries[DEFAULT_ENGINE].early_exit),
        ),
        PREPROCESSING: (0.0, partial(contestants.preprocessing, model)),
    }
    for way, (fraction, racer) in shared.items():
        facts[DEFAULT_ENGINE, way], racers[DEFAULT_ENGINE, way] = {"flops_fraction": fraction}, racer
    measured = race.measure(racers, repeats)
    return {
        "batch_size": race.batch_size,
        "rows": len(race.inputs),
        "rows_per_call": len(race.turns[0].inputs),
        "contestants": [
            {"engine": name, "precision": entries[name].precision, "name": way}
            | facts[name, way]
            | measured[name, way]
            for name, way in facts
        ],
    }


COLUMNS = ("engine", "", "FLOPs", "time / full", "median ms", "p95 ms", "rows / s", "peak MiB")
KEY = (
    f"Brackets hold {CONFIDENCE:.0%} intervals for timing noise on these rows. Time is over the engine's "
    "full model.\nThe median and p95 are of one call. Peak memory is what a call adds to the loaded models."
)

Row = dict[str, Any]


def cells(row: Row) -> list[str]:
    name = f"cut at block {row['blocks']}" if row["name"] == CUT else row["name"]
    times = [
        show(row[key], 2 if row[key]["value"] < 10 else 0)
        for key in ("median_ms", "p95_ms", "rows_per_second")
    ]
    fractions = [f"{row['flops_fraction']:.3f}", show(row["time_fraction"], 3)]
    return [row["engine"], name, *fractions, *times, f"{row['peak_memory_mib']['value']:.0f}"]


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def compared(ratio: TimeEstimate) -> str:
    """From our time over theirs."""
    if ratio["high"] < 1:
        return f"{1 / ratio['value']:.2f} times as fast as"
    return f"{ratio['value']:.2f} times SLOWER than" if ratio["low"] > 1 else "no faster than"


def inverse(ratio: TimeEstimate) -> TimeEstimate:
    return TimeEstimate(value=1 / ratio["value"], low=1 / ratio["high"], high=1 / max(ratio["low"], 1e-9))


def verdicts(rows: list[Row]) -> Iterator[str]:
    by_key = {(row["engine"], row["name"]): row for row in rows}
    for ours in (row for row in rows if row["name"] == EARLY_EXIT):
        engine = ours["engine"]
        parts = [
            f"{compared(ours['time_fraction'])} its {FULL}",
            f"{compared(inverse(ours['speedup_over_stock']))} the {STOCK}",
        ]
        if engine != DEFAULT_ENGINE:
            parts.append(f"{compared(inverse(ours['speedup_over_eager']))} {DEFAULT_ENGINE}")
        yield f"{engine} ({ours['precision']}): {', '.join(parts)}."
        yield (
            f"  Time is FLOPs {ours['time_fraction']['value'] - ours['flops_fraction']:+.3f}. When "
            f"{NO_EXIT}, it is {by_key[engine, NO_EXIT]['time_fraction']['value']:.2f} of the full model's."
        )
        for rival in (by_key[engine, CUT], by_key[DEFAULT_ENGINE, DROPPING]):
            if rival["rows_per_second"]["low"] > ours["rows_per_second"]["high"]:
                yield f"  It is SLOWER than the baseline '{cells(rival)[1]}'."
        if "coverage" in ours:
            coverage, size, rows_tested = ours["coverage"], ours["set_size"], ours["n_test"]
            yield f"  Coverage {coverage:.3f} and set size {size:.2f} on {rows_tested:,} test rows."
            if engine != DEFAULT_ENGINE:
                yield f"  {ours['same_sets']:.1%} of the timed rows get the set that {DEFAULT_ENGINE} gives."


def as_text(result: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    lines = [printable(result["workload"]), f"{result['device']}, {result['threads']} threads; {versions}"]
    for batch in result["batches"]:
        lines += [
            "",
            f"Batch size {batch['batch_size']}: {batch['rows']:,} rows, {batch['rows_per_call']:,} a call, "
            f"{result['repeats']} repeats",
            *aligned([list(COLUMNS), *map(cells, batch["contestants"])]),
            *verdicts(batch["contestants"]),
        ]
    return "\n".join([*lines, "", KEY])
