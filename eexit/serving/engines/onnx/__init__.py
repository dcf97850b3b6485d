"""The engine of an export: its ONNX graphs, with the rule inside them. It needs no torch.

A graph reads tensors by name, with rows first. Its output "next.NAME" is the next graph's input "NAME".
"""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer

from eexit.conformal.exchangeability import confidence
from eexit.data.rows import Columns
from eexit.errors import EexitError
from eexit.inputs import Input, check_probe, open_image, probe_inputs
from eexit.preprocessing import Arrays, ImageSpec, TextPreprocessor, TextSpec
from eexit.run.certificate import (
    MANIFEST,
    REFERENCE,
    START,
    TOKENIZER,
    check_export,
    read_certificate,
    read_json,
)
from eexit.serving.engines import REPORTED, Call, Engine, InputRows, StageResult, Stopped, not_finite
from eexit.serving.predictor import Loading, Predictor

logger = logging.getLogger("eexit")

NEXT = "next."
TOLERANCES = {"float32": 2e-3, "int8": 5e-2}
"""How far the probe logits may move, as a share of the largest. Rounding to int8 magnifies any change."""
ROUNDING = {"float32": 1e-3, "int8": 5e-2}
"""How far the batch or a library may move the difference between two logits."""


class Graph:
    """One stage in ONNX Runtime. Its pickle holds the whole graph."""

    def __init__(self, source: Path | bytes, threads: int = 0) -> None:
        self.source = source
        self.threads = threads
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Each graph has its own threads and arena. An idle one must not hold on to cores or memory.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        slower = ["SkipLayerNormFusion"]  # Than the two nodes that it replaces.
        self.session = onnxruntime.InferenceSession(
            source, options, ["CPUExecutionProvider"], disabled_optimizers=slower
        )
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.outputs = [each.name.removeprefix(NEXT) for each in self.session.get_outputs()]

    def __call__(self, values: Arrays) -> Arrays:
        results = self.session.run(None, {name: values[name] for name in self.inputs})
        return values | dict(zip(self.outputs, results, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (
            self.source.read_bytes() if isinstance(self.source, Path) else self.source,
            self.threads,
        )


@dataclass(frozen=True)
class OnnxBatch:
    """Rows of one length between two stages."""

    ids: NDArray[np.int64]
    values: Arrays

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "OnnxBatch":
        return OnnxBatch(self.ids[rows], select_arrays(self.values, rows))

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [value.shape[1:] for value in self.values.values()]

    @classmethod
    def join(cls, parts: Sequence["OnnxBatch"]) -> "OnnxBatch":
        if len(parts) == 1:
            return parts[0]
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return cls(np.concatenate([part.ids for part in parts]), values)


def select_arrays(values: Arrays, rows: Any) -> Arrays:
    return {name: value[rows] for name, value in values.items()}


def run_graph(
    graph: Callable[[Arrays], Arrays], depth: int, batch: OnnxBatch, monitored: bool = False
) -> StageResult:
    """One stage, with its exit test."""
    values = graph(batch.values)
    finite = np.isfinite(values["logits"])
    if np.count_nonzero(finite) < finite.size:  # On a few values, counting is quicker than `all` or `any`.
        raise not_finite(int(batch.ids[~finite.all(-1)][0]))
    stop, confidences = values["stop"], confidence(values["logits"]) if monitored else None
    running = OnnxBatch(batch.ids, values)
    if not (stopping := np.count_nonzero(stop)):
        return StageResult([], running, confidences)
    answers = {name: values[name] for name in REPORTED if name in values}
    if "probabilities" not in answers:  # An older export's graphs give only the logits.
        odds = np.exp(values["logits"] - values["logits"].max(-1, keepdims=True))
        answers["probabilities"] = odds / odds.sum(-1, keepdims=True)
    if stopping == len(stop):
        return StageResult([Stopped.of(batch.ids, depth, answers)], None, confidences)
    found = Stopped.of(batch.ids[stop], depth, select_arrays(answers, stop))
    return StageResult([found], running[~stop], confidences)


class OnnxEngine(Engine):
    """The graphs take no padding, so only rows of one length share a batch, and none affects another.

    Until the rule has been traced into the graphs, it only gives `logits`.
    """

    def __init__(self, folder: Path, manifest: dict[str, Any], threads: int = 0) -> None:
        self.folder = folder
        self.manifest = manifest
        self.kind = manifest["kind"]
        self.graphs = [Graph(folder / stage["file"], threads) for stage in manifest["stages"]]
        self.depths = [stage["blocks"] for stage in manifest["stages"]]
        self.preprocessor = (
            ImageSpec(**manifest["image"])
            if self.kind == "image"
            else TextPreprocessor(Tokenizer.from_file(str(folder / TOKENIZER)), TextSpec(**manifest["text"]))
        )
        self.starts = read_arrays(folder / START)
        """The rule's first state: a row for each calibrated group, then one for any other row."""
        self.reference = read_arrays(folder / REFERENCE)
        """The calibration rows' scores and the FLOPs by length. An export of format 1 has none."""
        self.groups = {name: place for place, name in enumerate(manifest.get("groups") or ())}
        self.unknown_groups: set[str] = set()

    def policy(self, changes: Mapping[str, Any]) -> int:
        """The budget, which is all that can change."""
        if given := [name for name, value in changes.items() if value is not None and name != "budget"]:
            raise EexitError(f"An export does not take {given[0]}. Use the run that it was made from.")
        own, wanted = self.manifest["budget"], changes.get("budget")
        if wanted is None or wanted == own:
            return own or 1
        if not self.manifest["free_budget"]:
            raise EexitError(
                "This export is calibrated for its own stopping policy, so budget cannot change. "
                "Export a run of --method pathwise with no --policy."
            )
        if isinstance(wanted, bool) or not isinstance(wanted, Integral) or not 1 <= int(wanted) < 2**31:
            raise EexitError(f"The budget must be a whole number from 1 to {2**31 - 1}; got {wanted!r}.")
        return int(wanted)

    def n_stages(self, call: Call) -> int:
        return len(self.graphs)

    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        return inputs if isinstance(self.preprocessor, ImageSpec) else self.preprocessor.encode(inputs)

    def count_truncated(self, tokens: Sequence[Any]) -> int:
        return 0 if isinstance(self.preprocessor, ImageSpec) else self.preprocessor.count_truncated(tokens)

    def lengths(self, tokens: Sequence[Any]) -> list[int]:
        return [1] * len(tokens) if self.kind == "image" else [len(encoding) for encoding in tokens]

    def first_costs(self, tokens: Sequence[Any]) -> ArrayLike:
        return self.reference["backbone_costs"][self.lengths(tokens), 0]

    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        by_length, size = defaultdict(list), call.batch_size
        for place, length in enumerate(self.lengths(rows.tokens)):
            by_length[length].append(place)
        return [
            alike[first : first + size]
            for alike in by_length.values()
            for first in range(0, len(alike), size)
        ]

    def load(self, rows: InputRows) -> Arrays:
        if isinstance(self.preprocessor, ImageSpec):
            return self.preprocessor([open_image(image) for image in rows.tokens])
        return self.preprocessor.arrays(rows.tokens)

    def enter(self, rows: InputRows, loaded: Arrays, call: Call) -> OnnxBatch:
        places = np.full(len(rows), -1)
        if self.groups:
            if rows.groups is None:
                raise EexitError("This export is calibrated by group, so each row needs its group.")
            for name in sorted(set(rows.groups) - self.groups.keys() - self.unknown_groups):
                logger.warning("No calibration row is in group %r, so its rows get every label.", name)
                self.unknown_groups.add(name)
            places = np.array([self.groups.get(name, -1) for name in rows.groups])
        budget = np.full(len(rows), call.policy, dtype=np.int32)
        return OnnxBatch(np.array(rows.ids), loaded | select_arrays(self.starts, places) | {"budget": budget})

    def advance(self, position: int, parts: Sequence[OnnxBatch], call: Call) -> StageResult:
        monitored = call.monitored and position == 0
        return run_graph(self.graphs[position], self.depths[position], OnnxBatch.join(parts), monitored)

    def room(self, queue: Sequence[OnnxBatch], call: Call) -> tuple[int, bool]:
        rows = 0
        for part in queue:
            if rows and part.shapes != queue[0].shapes:
                return rows, True
            rows += len(part.ids)
            if rows >= call.batch_size:
                return call.batch_size, True
        return rows, False

    def logits(self, inputs: Sequence[Input], batch_size: int = 32) -> NDArray[Any]:
        """[rows, stages, labels]. No row stops."""
        groups = [next(iter(self.groups))] * len(inputs) if self.groups else None
        rows, call = (
            InputRows(list(range(len(inputs))), list(inputs), self.tokenised(inputs), groups),
            Call(1, batch_size),
        )
        found: dict[int, NDArray[Any]] = {}
        for batch in (rows[places] for places in self.batches(rows, call)):
            values, path = self.enter(batch, self.load(batch), call).values, []
            for graph in self.graphs:
                values = graph(values)
                path.append(values["logits"])
            found.update(zip(batch.ids, np.stack(path, 1), strict=True))
        return np.stack([found[row] for row in rows.ids])


def read_arrays(path: Path) -> Arrays:
    """None, if there is no such file."""
    if not path.exists():
        return {}
    with np.load(path) as stored:
        return dict(stored)


class ExportedPredictor(Predictor):
    """The predictor of an exported folder, which it checks against its certificate."""

    engine: OnnxEngine

    def __init__(self, folder: Path, threads: int = 0) -> None:
        certificate = read_certificate(folder)
        check_export(folder, certificate.fingerprints)
        self.manifest = read_json(folder / MANIFEST)
        engine = OnnxEngine(folder, self.manifest, threads)
        engine.name = certificate.engine
        engine.precision = certificate.precision
        advice = (
            "those that it was calibrated on. The processor or the libraries have changed, so the "
            "certificate is void. Export it again here."
        )
        found = engine.logits(probe_inputs(engine.kind))
        check_probe(
            found, self.manifest["probe_logits"], TOLERANCES[engine.precision], "The export's", advice
        )
        columns = Columns.restored(self.manifest["columns"])
        self.start(engine, certificate, self.manifest["labels"], columns, folder)
        logger.info("Engine: %s, in %s on cpu.", engine.name, engine.precision)

    @cached_property
    def run(self) -> Any:  # type: ignore[override]
        """The export's results, as a `Run`. They need torch."""
        return pkgutil.resolve_name("eexit:open_run")(self.folder, or_export=True)

    def policy(self, changes: Mapping[str, Any]) -> int:
        return self.engine.policy(changes)

    def monitor_scores(self) -> ArrayLike:
        if not self.engine.reference:
            raise EexitError(
                f"{self.folder} is an export of format 1, which cannot be monitored. Export the run again."
            )
        return self.engine.reference["monitor_scores"]

    def logits(self, inputs: Sequence[Input], batch_size: int = 32) -> NDArray[Any]:
        """[rows, stages, labels]: every stage, with its set test, for every row."""
        return self.engine.logits(inputs, batch_size)


def load_export(folder: Path, options: Loading) -> Predictor:
    logger.info("Device: cpu.")  # `announce` needs torch.
    return ExportedPredictor(folder, options.threads)
