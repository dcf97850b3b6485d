"""One stage in ONNX Runtime, and the rows that pass between stages. It needs no torch.

A graph reads tensors by name, with rows first. Its output "next.NAME" is the next graph's input "NAME".
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from eexit.conformal.exchangeability import confidence
from eexit.preprocessing import Arrays
from eexit.serving.engines import REPORTED, StageResult, Stopped, all_finite, not_finite

NEXT = "next."
LENGTHS = "lengths"
"""Each text's real tokens. A graph that is not given them takes every token as real."""
BATCH = "batch."
"""Before the names of what a user's own backbone prepares, in the graph that embeds it."""
STRANGENESS = "strangeness"
"""A stage gives it beside its logits, if the export has an out-of-scope test."""
BY_TOKEN = ("input_ids", "token_type_ids", "attention_mask", "hidden")
"""For texts, the tensors that are [rows, tokens, ...] and padded on the right."""

SESSION_SETTINGS = {
    "session.force_spinning_stop": "1",  # An idle stage must not hold on to cores.
    "session.use_env_allocators": "1",
    "session.use_device_allocator_for_initializers": "1",  # So that weights are freed with their stage.
}
SLOWER_FUSIONS = ["SkipLayerNormFusion", "BiasGeluFusion"]
"""Each makes a node that is slower than the two that it replaces."""


@cache
def share_buffers() -> None:
    """Make the one arena from which all stages take their buffers. Sessions that do not ask never use it."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The program has registered its own, which will do.
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def stage_options(threads: int) -> onnxruntime.SessionOptions:
    share_buffers()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It would keep a plan for every shape.
    for name, value in SESSION_SETTINGS.items():
        options.add_session_config_entry(name, value)
    return options


def open_session(
    source: Path | bytes, options: onnxruntime.SessionOptions, unfused: Sequence[str] = ()
) -> onnxruntime.InferenceSession:
    """A session with its own threads, or with the process's if it has a pool for all its sessions."""

    def start() -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(
            source, options, ["CPUExecutionProvider"], disabled_optimizers=unfused, enable_fallback=0
        )

    try:
        return start()
    except RuntimeError as error:  # ONNX Runtime has no call that tells of such a pool.
        if "use_per_session_threads" not in str(error):
            raise
    options.use_per_session_threads = False
    return start()


class Graph:
    """One stage in ONNX Runtime. Its pickle holds the whole graph."""

    def __init__(self, source: Path | bytes, threads: int = 0) -> None:
        self.source = source
        self.threads = threads
        self.session = open_session(source, stage_options(threads), SLOWER_FUSIONS)
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.optional = [each.name for each in self.session.get_overridable_initializers()]
        self.asked = [each.name for each in self.session.get_outputs()]
        self.outputs = [name.removeprefix(NEXT) for name in self.asked]

    def __call__(self, values: Arrays) -> Arrays:
        feed = {name: values[name] for name in self.inputs + self.optional if name in values}
        return values | dict(zip(self.outputs, self.session.run(self.asked, feed), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            self.source.read_bytes() if isinstance(self.source, Path) else self.source,
            self.threads,
        )


class RowByRow(Graph):
    """A stage that merges tokens. The batch's size must not decide between matches that nearly tie."""

    def __call__(self, values: Arrays) -> Arrays:
        rows = range(len(values[self.inputs[0]]))
        parts = [Graph.__call__(self, select_arrays(values, slice(row, row + 1))) for row in rows]
        return values | {name: np.concatenate([part[name] for part in parts]) for name in self.outputs}


@dataclass(frozen=True)
class OnnxBatch:
    """Rows between two stages."""

    ids: NDArray[np.int64]
    values: Arrays

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "OnnxBatch":
        """These rows, without the padding that only the others needed."""
        kept = slice(self.values[LENGTHS][rows].max() if LENGTHS in self.values else None)
        values = {
            name: value[rows, kept] if name in BY_TOKEN else value[rows]
            for name, value in self.values.items()
        }
        return OnnxBatch(self.ids[rows], values)

    @property
    def tokens(self) -> int:
        """In each row, with its padding. Images count as none."""
        values = self.values
        return values["input_ids" if "input_ids" in values else "hidden"].shape[1] if LENGTHS in values else 0

    @classmethod
    def join(cls, parts: Sequence["OnnxBatch"]) -> "OnnxBatch":
        if len(parts) == 1:
            return parts[0]
        values = {
            name: (padded if name in BY_TOKEN else np.concatenate)([part.values[name] for part in parts])
            for name in parts[0].values
        }
        return cls(np.concatenate([part.ids for part in parts]), values)


def padded(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """The rows of all the parts, with zeros after those that have fewer tokens."""
    shape = (sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:])
    joined, first = np.empty(shape, parts[0].dtype), 0
    for part in parts:
        rows = joined[first : first + len(part)]
        rows[:, : part.shape[1]] = part
        rows[:, part.shape[1] :] = 0
        first += len(part)
    return joined


def select_arrays(values: Arrays, rows: Any) -> Arrays:
    return {name: value[rows] for name, value in values.items()}


def run_graph(
    graph: Callable[[Arrays], Arrays], depth: int, batch: OnnxBatch, monitored: bool = False
) -> StageResult:
    """One stage, with its exit test."""
    values = graph(batch.values)
    if not all_finite(values["logits"]):
        raise not_finite(int(batch.ids[~np.isfinite(values["logits"]).all(-1)][0]))
    stop, confidences = values["stop"], confidence(values["logits"]) if monitored else None
    running = OnnxBatch(batch.ids, values)
    if not (stopping := sum(stop.tolist())):
        return StageResult([], running, confidences)
    answers = {name: values[name] for name in REPORTED if name in values}
    if "probabilities" not in answers:  # An older export's graphs give only the logits.
        odds = np.exp(values["logits"] - values["logits"].max(-1, keepdims=True))
        answers["probabilities"] = odds / odds.sum(-1, keepdims=True)
    if stopping == len(stop):
        return StageResult([Stopped.of(batch.ids, depth, answers)], None, confidences)
    found = Stopped.of(batch.ids[stop], depth, select_arrays(answers, stop))
    return StageResult([found], running[~stop], confidences)
