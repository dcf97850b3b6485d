"""Timing a classifier's engines against their baselines in one paired run, and the table of it."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from eexit.bench import EXPORTED, BenchSettings, baselines, contestants, timing
from eexit.bench.baselines import ONNX_RUNTIME, PLAIN, SCIKIT_LEARN, TF_IDF
from eexit.bench.contestants import Contestant, Entry, Labels, RowWindow
from eexit.bench.timing import CONFIDENCE, TimeEstimate, Timings, peak_bytes, show
from eexit.bench.workloads import Workload
from eexit.config import load_plugins
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError, did_you_mean
from eexit.models.flops import FlopsModel
from eexit.report.summary import printable
from eexit.run import DEFAULT_ENGINE
from eexit.serving.engines.choice import ENGINES, engine_type
from eexit.serving.rows import BATCHES_PER_WINDOW, Prediction
from eexit.tasks.classification.engines import plan_engine

logger = logging.getLogger("eexit")

DEFAULT_BATCH_SIZES = [1, 32]
LEAST_ROWS, MEMORY_CALLS, REFERENCE_BATCH = 64, 2, 8
EARLY_EXIT, FULL, CUT, NO_EXIT = "early exit", "full model", "cut at one exit", "no row exits"
STOCK, DROPPING, PREPROCESSING = "stock model", "dropping rows", "preprocessing"
QUALITY = ("n_test", "coverage", "set_size", "answered_rate", "answered_error")
PLAIN_INT8 = (ONNX_RUNTIME, PLAIN["int8"])

Key = tuple[str, str]
"""An engine, and a way to use it."""


def check_engines(names: Sequence[str], device: torch.device) -> None:
    load_plugins()
    known = [*ENGINES, *EXPORTED]
    for name in names:
        if name not in known:
            raise EexitError(
                f"There is no engine {name!r}.{did_you_mean(name, known)} Choose from: {', '.join(known)}."
            )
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
    labels: Sequence[str]
    flops: FlopsModel
    turns: list[RowWindow]
    batch_size: int

    @property
    def inputs(self) -> list[Any]:
        return [value for turn in self.turns for value in turn.inputs]

    @cached_property
    def targets(self) -> dict[str, Labels]:
        """What the answers on these rows are compared with, by the name of the resulting share."""
        workload, targets = self.workload, {}
        if workload.follows_model:
            inputs, size = self.inputs, REFERENCE_BATCH
            parts = [workload.model.reference(inputs[at : at + size]) for at in range(0, len(inputs), size)]
            targets["agreement"] = torch.cat(parts).argmax(-1).numpy()
        if workload.truths is not None:
            targets["accuracy"] = np.resize(workload.truths.numpy(), len(self.inputs))
        return {name: labels for name, labels in targets.items() if (labels != UNSEEN).any()}

    def quality(self, found: Sequence[Labels | None]) -> dict[str, float]:
        """From a contestant's labels in each turn."""
        if not (parts := [part for part in found if part is not None]):
            return {}
        labels = np.concatenate(parts)
        return {name: float((labels == each)[each != UNSEEN].mean()) for name, each in self.targets.items()}

    def answers(self, entry: Entry) -> list[Prediction]:
        return [each for turn in self.turns for each in entry.early_exit(turn, self.batch_size)]

    def flops_fraction(self, schedule: Sequence[int], depths: Sequence[int]) -> float:
        """A row that ran more blocks than the model's path has took the whole of a further pass."""
        costs = self.flops.costs(self.workload.model.lengths(self.inputs)).under(schedule or [1])
        if max(depths) > costs.depths[-1]:
            costs, schedule = costs.with_second_pass(), [*schedule, len(costs.depths)]
        exits = [costs.depths.index(each) for each in depths]
        return float(costs.spent(schedule, torch.tensor(exits)).sum() / costs.full.sum())

    def describe(
        self, name: str, entry: Entry, answers: list[Prediction], eager: list[Prediction]
    ) -> dict[Key, Any]:
        """What each of the engine's contestants computes."""
        model, depths = self.workload.model, [each.exit for each in answers]
        last, n_blocks = model.path_depths(entry.schedule)[entry.schedule[-1]], model.backbone.n_blocks
        spent = self.flops_fraction(entry.schedule, depths)
        cut = nearest(model.depths, [spent * n_blocks] if model.first_pass else depths)
        shortened = model.settings.keep_head  # Its last block computes one token.
        full = self.flops_fraction([], [n_blocks] * len(depths)) if shortened else 1.0
        return {
            (name, EARLY_EXIT): {
                "flops_fraction": spent,
                "gives_sets": self.workload.gives_sets,
                "same_sets": float(
                    np.mean([one.set == other.set for one, other in zip(answers, eager, strict=True)])
                ),
            }
            | {key: entry.metrics[key] for key in QUALITY if key in entry.metrics}
            | ({"test_agreement": entry.metrics["agreement"]} if "agreement" in entry.metrics else {}),
            (name, FULL): {"flops_fraction": full, "blocks": n_blocks},
            (name, CUT): {"flops_fraction": self.flops_fraction([], [cut] * len(depths)), "blocks": cut},
            (name, NO_EXIT): {"flops_fraction": self.flops_fraction(entry.schedule, [last] * len(depths))},
        }

    def measure(self, racers: Mapping[Key, Contestant], repeats: int) -> dict[Key, dict[str, Any]]:
        device, keys = self.workload.model.device, {str(key): key for key in racers}
        found: dict[Key, dict[int, Labels | None]] = {key: {} for key in racers}

        def call(key: Key, rows: RowWindow) -> None:
            found[key][id(rows)] = racers[key](rows, self.batch_size)

        bound = {name: partial(call, key) for name, key in keys.items()}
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
            key: self.quality([found[key][id(turn)] for turn in self.turns])
            | (
                {"speedup_over_plain_int8": timing.ratio(seconds[PLAIN_INT8], times)}
                if PLAIN_INT8 in seconds
                else {}
            )
            | {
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


def first_batch(rows: RowWindow, size: int) -> RowWindow:
    return RowWindow(rows.inputs[:size], rows.groups and rows.groups[:size])


def nearest(exits: Sequence[int], depths: Sequence[float]) -> int:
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
        outside = dict(outside_lines(workload, Path(scratch))) if settings.outside else {}
        flops, plain = FlopsModel(model), dict[tuple[str, int], Contestant]()
        for size in settings.batch_sizes(DEFAULT_BATCH_SIZES):
            logger.info("Timing batch size %d.", size)
            race = Race(
                workload, labels, flops, calls(workload, rows_for(settings, size, device), size), size
            )
            results.append(run_race(race, entries, outside, plain, settings.repeats))
    return Timings(
        kind="classifier",
        workload=workload.title,
        repeats=settings.repeats,
        batches=results,
        **timing.machine(device),
    )


class Outsider(NamedTuple):
    """A contestant that is no engine of eexit's."""

    precision: str
    flops_fraction: float | None
    racer: Contestant


def outside_lines(workload: Workload, scratch: Path) -> Iterator[tuple[Key, Outsider]]:
    """The plain model is timed only on the CPU, which is where ONNX Runtime runs here."""
    model = workload.model
    if model.device.type == "cpu":
        full = contestants.one_exit(model, model.backbone.n_blocks)
        for precision, racer in baselines.plain_onnx(full, scratch, torch.get_num_threads()):
            yield (ONNX_RUNTIME, PLAIN[precision]), Outsider(precision, 1.0, racer)
    rows = None if model.kind == "image" else workload.train_rows()
    if rows and (regression := baselines.tf_idf(rows.inputs, rows.labels.numpy())):
        yield (SCIKIT_LEARN, TF_IDF), Outsider("float64", None, regression)


def run_race(
    race: Race,
    entries: Mapping[str, Entry],
    outside: Mapping[Key, Outsider],
    plain: dict[tuple[str, int], Contestant],
    repeats: int,
) -> dict[str, Any]:
    """`plain` keeps each engine's one-exit models, which are slow to build."""
    model, answers = race.workload.model, {name: race.answers(entry) for name, entry in entries.items()}
    facts: dict[Key, Any] = {}
    racers: dict[Key, Contestant] = {}
    for name, entry in entries.items():
        facts |= race.describe(name, entry, answers[name], answers[DEFAULT_ENGINE])
        racers |= {
            (name, EARLY_EXIT): contestants.numbered(entry.early_exit, race.labels),
            (name, NO_EXIT): entry.no_exit,
        }
        for way in (FULL, CUT):
            if (built := (name, facts[name, way]["blocks"])) not in plain:
                plain[built] = entry.with_one_exit(built[1])
            racers[name, way] = plain[built]
    shared: dict[str, tuple[float, Contestant]] = {
        STOCK: (1.0, partial(contestants.stock, contestants.one_exit(model, model.backbone.n_blocks))),
        DROPPING: (
            facts[DEFAULT_ENGINE, EARLY_EXIT]["flops_fraction"],
            partial(contestants.dropping, model, racers[DEFAULT_ENGINE, EARLY_EXIT]),
        ),
        PREPROCESSING: (0.0, partial(contestants.preprocessing, model)),
    }
    for way, (fraction, racer) in shared.items():
        facts[DEFAULT_ENGINE, way], racers[DEFAULT_ENGINE, way] = {"flops_fraction": fraction}, racer
    for key, each in outside.items():
        facts[key] = {"precision": each.precision, "flops_fraction": each.flops_fraction}
        racers[key] = each.racer
    measured = race.measure(racers, repeats)
    if model.depths[-1] < model.backbone.n_blocks:  # The whole model has no trained head.
        for key in (key for key in measured if key[1] in (FULL, STOCK, *PLAIN.values())):
            measured[key].pop("accuracy", None)
    return {
        "batch_size": race.batch_size,
        "rows": len(race.inputs),
        "rows_per_call": len(race.turns[0].inputs),
        "contestants": [
            {"engine": name, "name": way}
            | ({"precision": entries[name].precision} if name in entries else {})
            | facts[name, way]
            | measured[name, way]
            for name, way in facts
        ],
    }


COLUMNS = ("FLOPs", "time / full", "median ms", "p95 ms", "rows / s", "peak MiB")
SHARES = ("agreement", "accuracy")
KEY = (
    f"Brackets hold {CONFIDENCE:.0%} intervals for timing noise on these rows. Time is over the engine's "
    "full model.\nThe median and p95 are of one call. Peak memory is what a call adds to the loaded models."
    "\nAgreement and accuracy are on the timed rows alone. --rows adds more."
)

Row = dict[str, Any]


def cells(row: Row, shares: Sequence[str] = ()) -> list[str]:
    name = f"cut at block {row['blocks']}" if row["name"] == CUT else row["name"]
    times = [
        show(row[key], 2 if row[key]["value"] < 10 else 0)
        for key in ("median_ms", "p95_ms", "rows_per_second")
    ]
    figures = ["-" if row.get(key) is None else f"{row[key]:.3f}" for key in (*shares, "flops_fraction")]
    memory = f"{row['peak_memory_mib']['value']:.0f}"
    return [row["engine"], name, *figures, show(row["time_fraction"], 3), *times, memory]


def table_of(rows: list[Row]) -> list[str]:
    shares = [name for name in SHARES if any(name in row for row in rows)]
    return aligned([["engine", "", *shares, *COLUMNS], *(cells(row, shares) for row in rows)])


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
        if "speedup_over_plain_int8" in ours:
            parts.append(f"{compared(inverse(ours['speedup_over_plain_int8']))} {PLAIN['int8']}")
        yield f"{engine} ({ours['precision']}): {', '.join(parts)}."
        flops = ours["flops_fraction"] / by_key[engine, FULL]["flops_fraction"]
        yield (
            f"  Time is FLOPs {ours['time_fraction']['value'] - flops:+.3f}. When "
            f"{NO_EXIT}, it is {by_key[engine, NO_EXIT]['time_fraction']['value']:.2f} of the full model's."
        )
        for rival in (by_key[engine, CUT], by_key[DEFAULT_ENGINE, DROPPING]):
            if rival["rows_per_second"]["low"] > ours["rows_per_second"]["high"]:
                yield f"  It is SLOWER than the baseline '{cells(rival)[1]}'."
        if (regression := by_key.get((SCIKIT_LEARN, TF_IDF))) and regression.get("accuracy", 0) >= ours.get(
            "accuracy", 1
        ):
            yield f"  On the timed rows, the {TF_IDF} is at least as accurate."
        if "test_agreement" in ours:
            yield f"  Agreement {ours['test_agreement']:.3f} on {ours['n_test']:,} test rows."
        elif "answered_rate" in ours and not ours["gives_sets"]:
            wrong = (
                "" if ours["answered_error"] is None else f", {ours['answered_error']:.3f} of those wrongly"
            )
            yield f"  It answers {ours['answered_rate']:.3f} of {ours['n_test']:,} test rows{wrong}."
        elif "coverage" in ours and ours["gives_sets"]:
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
            *table_of(batch["contestants"]),
            *verdicts(batch["contestants"]),
        ]
    return "\n".join([*lines, "", KEY])
