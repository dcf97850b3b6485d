"""The ONNX graphs of an export, and the loop that takes rows through them.

A graph reads tensors by name, with rows first. Its output "next.NAME" is the next graph's input "NAME".
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from eexit.errors import EexitError
from eexit.inputs import ImageInput, Input, open_image
from eexit.preprocessing import Arrays, ImageSpec, TextPreprocessor, TextSpec

NEXT, TOKENIZER = "next.", "tokenizer.json"


class Graph:
    def __init__(self, source: Path | bytes, threads: int = 0) -> None:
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


@dataclass(frozen=True)
class Answered:
    rows: NDArray[np.int64]
    sets: NDArray[np.bool_]
    labels: NDArray[np.int64]
    depth: int


class Stages:
    """The graphs take no padding, so only rows of one length share a batch, and none affects another."""

    def __init__(self, folder: Path, manifest: dict[str, Any], threads: int = 0) -> None:
        self.graphs = [Graph(folder / stage["file"], threads) for stage in manifest["stages"]]
        self.depths = [stage["blocks"] for stage in manifest["stages"]]
        self.preprocessor = (
            ImageSpec(**manifest["image"])
            if manifest["kind"] == "image"
            else TextPreprocessor(Tokenizer.from_file(str(folder / TOKENIZER)), TextSpec(**manifest["text"]))
        )

    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        """Stand-ins for the inputs, which the other methods take without tokenising again."""
        return inputs if isinstance(self.preprocessor, ImageSpec) else self.preprocessor.encode(inputs)

    def count_truncated(self, inputs: Sequence[Input]) -> int:
        return 0 if isinstance(self.preprocessor, ImageSpec) else self.preprocessor.count_truncated(inputs)

    def batches(self, inputs: Sequence[Input], size: int) -> Iterator[tuple[NDArray[np.int64], Arrays]]:
        if isinstance(self.preprocessor, ImageSpec):
            for rows in split(range(len(inputs)), size):
                yield rows, self.preprocessor([open_image(cast(ImageInput, inputs[row])) for row in rows])
            return
        encodings, by_length = self.preprocessor.encode(inputs), defaultdict(list)
        for row, encoding in enumerate(encodings):
            by_length[len(encoding)].append(row)
        for rows in (part for alike in by_length.values() for part in split(alike, size)):
            yield rows, self.preprocessor.arrays([encodings[row] for row in rows])

    def logits(self, inputs: Sequence[Input], batch_size: int, start: Arrays | None = None) -> NDArray[Any]:
        """[rows, stages, labels]. No row stops."""
        found: dict[int, NDArray[Any]] = {}
        for rows, values in self.batches(inputs, batch_size):
            values, path = values | select(start or {}, rows), []
            for graph in self.graphs:
                values = graph(values)
                path.append(values["logits"])
            found |= dict(zip(rows.tolist(), np.stack(path, 1), strict=True))
        return np.stack([found[row] for row in range(len(inputs))])

    def run(
        self, inputs: Sequence[Input], batch_size: int, start: Arrays, first_row: int = 0
    ) -> Iterator[Answered]:
        """`start` is the rule's state for every row."""
        for rows, values in self.batches(inputs, batch_size):
            yield from walk(self.graphs, self.depths, rows, values | select(start, rows), first_row)


def walk(
    graphs: Sequence[Any], depths: Sequence[int], rows: NDArray[np.int64], values: Arrays, first_row: int = 0
) -> Iterator[Answered]:
    for graph, depth in zip(graphs, depths, strict=True):
        values = graph(values)
        if not (finite := np.isfinite(values["logits"]).all(-1)).all():
            row = first_row + rows[~finite][0]
            raise EexitError(f"Input {row} gives NaN or infinite logits, so it has no set.")
        if (stop := values["stop"]).any():
            yield Answered(rows[stop], values["sets"][stop], values["label"][stop], depth)
            if stop.all():
                return
            rows, values = rows[~stop], select(values, ~stop)


def select(values: Arrays, rows: NDArray[Any]) -> Arrays:
    return {name: value[rows] for name, value in values.items()}


def split(rows: Sequence[int], size: int) -> list[NDArray[np.int64]]:
    return [np.array(rows[first : first + size]) for first in range(0, len(rows), size)]
