"""The engine of an export: its ONNX graphs, with the rule inside them. It needs no torch."""

import logging
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer

from eexit.data.rows import Columns
from eexit.errors import EexitError
from eexit.inputs import Input, check_probe, open_image, probe_inputs
from eexit.preprocessing import Arrays, ImageSpec, TextPreprocessor, TextSpec
from eexit.run.certificate import (
    EMBEDDING,
    MANIFEST,
    REFERENCE,
    START,
    TOKENIZER,
    check_export,
    read_certificate,
    read_json,
)
from eexit.serving.audit import Reference
from eexit.serving.engines import Call, Engine, InputRows, StageResult, room_for
from eexit.serving.engines.onnx.graphs import (
    BATCH,
    LENGTHS,
    STRANGENESS,
    Graph,
    OnnxBatch,
    RowByRow,
    run_graph,
    select_arrays,
)
from eexit.serving.predictor import Loading, Predictor

if TYPE_CHECKING:
    from eexit.models import Backbone

logger = logging.getLogger("eexit")

TOLERANCES = {"float32": 2e-3, "int8": 5e-2}
"""How far the probe logits may move, as a share of the largest. Rounding to int8 magnifies any change."""
ROUNDING = {"float32": 1e-3, "int8": 5e-2}
"""How far the batch or a library may move the difference between two logits."""
PADDING_PER_THREAD, LEAST_PADDING = 12, 24
"""In tokens. Running a stage once more costs about as much as this many tokens do."""
MOST_TOKENS = 2048
"""In one batch of texts. A larger one is no faster, and the shared buffers would stay at its size."""
PROBE_LENGTHS = (7, 13, 22, 37)
PADDING_TOLERANCE = 1e-4


class OwnPreprocessor:
    """Prepares inputs by the code of a user's backbone, of which nothing else is used."""

    def __init__(self, backbone: "Backbone") -> None:
        self.backbone = backbone
        self.plain_rgb = backbone.plain_rgb
        self.encode = backbone.tokenised
        self.count_truncated = backbone.count_truncated

    def __call__(self, inputs: Sequence[Any]) -> Arrays:
        return {name: value.numpy(force=True) for name, value in self.backbone.prepare(inputs).items()}


def preprocessor_of(folder: Path, manifest: dict[str, Any], backbone: "Backbone | None") -> Any:
    if "image" in manifest:
        return ImageSpec(**manifest["image"])
    if "text" in manifest:
        return TextPreprocessor(Tokenizer.from_file(str(folder / TOKENIZER)), TextSpec(**manifest["text"]))
    if not hasattr(backbone, "prepare"):
        raise EexitError(
            f"This export prepares its inputs by your own code: eexit.load(export, backbone="
            f"{manifest['backbone']}(...)). That of an eexit.PreparedBackbone needs none."
        )
    assert backbone is not None
    return OwnPreprocessor(backbone)


class OnnxEngine(Engine):
    """Runs an export's stages in ONNX Runtime. No row affects another of its batch.

    Until the rule has been traced into the graphs, it only gives `logits`. `backbone` is read only if the
    manifest holds no preprocessing.
    """

    def __init__(
        self, folder: Path, manifest: dict[str, Any], threads: int = 0, backbone: "Backbone | None" = None
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self.kind = manifest["kind"]
        self.threads = threads
        self.graphs = [
            (RowByRow if stage.get("single_rows") else Graph)(folder / stage["file"], threads)
            for stage in manifest["stages"]
        ]
        self.depths = [stage["blocks"] for stage in manifest["stages"]]
        self.preprocessor = preprocessor_of(folder, manifest, backbone)
        self.embedding = Graph(folder / EMBEDDING, threads) if "backbone" in manifest else None
        """A user's backbone is embedded as its batch is loaded, since only it can pad what it prepares."""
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

    @property
    def text_spec(self) -> TextSpec | None:
        return self.preprocessor.spec if isinstance(self.preprocessor, TextPreprocessor) else None

    def n_stages(self, call: Call) -> int:
        return len(self.graphs)

    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        return inputs if self.kind == "image" else self.preprocessor.encode(inputs)

    def count_truncated(self, tokens: Sequence[Any]) -> int:
        return 0 if self.kind == "image" else self.preprocessor.count_truncated(tokens)

    def lengths(self, tokens: Sequence[Any]) -> list[int]:
        if self.kind == "image":
            return [1] * len(tokens)
        own = isinstance(self.preprocessor, OwnPreprocessor)
        return list(self.preprocessor.backbone.lengths(tokens) if own else map(len, tokens))

    def first_costs(self, tokens: Sequence[Any]) -> ArrayLike:
        stored = self.reference  # As `Costs.sizes`.
        has_cost = stored["depths"][0] or "first_pass" in stored
        table = stored["backbone_costs"][:, 0] if has_cost else stored["full_costs"]
        return at_lengths(table, self.lengths(tokens))

    @cached_property
    def most_padding(self) -> int:
        """The tokens of padding that a batch may have. With none, only texts of one length share it."""
        takes_lengths = all(LENGTHS in graph.optional for graph in self.graphs)  # Older exports do not.
        if not (takes_lengths and self.ignores_padding()):
            return 0
        return max(LEAST_PADDING, PADDING_PER_THREAD * (self.threads or os.cpu_count() or 1))

    def ignores_padding(self) -> bool:
        """Whether texts get the same logits with padding as without, on this processor.

        Padding only adds zeros to attention's sums. But a kernel may then add in another order, and rounding
        to int8 would turn that last digit into another score.
        """
        long = probe_inputs(self.kind)[1]
        # A user's backbone may take only its own kind of input, and need not cut a long one.
        [longest] = self.tokenised([long if self.embedding else " ".join(map(str, probe_inputs("text") * 4))])
        lengths = np.minimum(PROBE_LENGTHS, self.lengths([longest])[0])
        rows = self.input_rows([longest] * len(lengths))
        batch = self.enter(rows, self.load(rows) | {LENGTHS: lengths}, Call(1, len(rows)))[:]
        alone = np.concatenate([self.path(batch[row : row + 1]) for row in range(len(batch))])
        return np.allclose(self.path(batch), alone, rtol=0, atol=PADDING_TOLERANCE)

    def fitting(self, shapes: Iterator[tuple[int, int]], call: Call) -> tuple[int, bool]:
        return room_for(shapes, call.batch_size, self.most_padding, MOST_TOKENS)

    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        """Shortest first. A batch ends where the next text would pad it too much."""
        if len(rows) == 1 or call.batch_size == 1:
            return [[place] for place in range(len(rows))]
        lengths = self.lengths(rows.tokens)
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        batches, first = [], 0
        while next_rows := order[first : first + call.batch_size]:
            size = self.fitting(((1, lengths[place]) for place in next_rows), call)[0]
            batches.append(next_rows[:size])
            first += size
        return batches

    def load(self, rows: InputRows) -> Arrays:
        if self.kind == "image":
            arrays = self.preprocessor(
                [open_image(each, self.preprocessor.plain_rgb) for each in rows.tokens]
            )
        else:
            arrays = (self.preprocessor if self.embedding else self.preprocessor.arrays)(rows.tokens)
        if self.embedding:
            values = self.embedding({BATCH + name: value for name, value in arrays.items()})
            return {name: values[name] for name in self.embedding.outputs}
        if self.kind != "image":
            arrays[LENGTHS] = arrays.pop("attention_mask").sum(1)
        return arrays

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
        if len(queue) == 1 or call.batch_size == 1:  # Nothing would be padded.
            rows = min(len(queue[0]), call.batch_size)
            return rows, rows == call.batch_size
        return self.fitting(((len(part), part.tokens) for part in queue), call)

    def input_rows(self, tokens: Sequence[Any]) -> InputRows:
        """Rows whose sets nobody reads, so any group will do."""
        groups = [next(iter(self.groups))] * len(tokens) if self.groups else None
        return InputRows(list(range(len(tokens))), list(tokens), tokens, groups)

    @property
    def measures_strangeness(self) -> bool:
        return STRANGENESS in self.graphs[0].outputs

    def path(self, batch: OnnxBatch) -> NDArray[Any]:
        values, path = batch.values, []
        for graph in self.graphs:
            values = graph(values)
            names = ("logits", STRANGENESS) if self.measures_strangeness else ("logits",)
            path.append(np.column_stack([values[name] for name in names]))
        return np.stack(path, 1)

    def logits(self, inputs: Sequence[Input], batch_size: int = 32) -> NDArray[Any]:
        """[rows, stages, labels]. No row stops."""
        outputs = self.outputs(inputs, batch_size)
        return outputs[..., :-1] if self.measures_strangeness else outputs

    def outputs(self, inputs: Sequence[Input], batch_size: int = 32) -> NDArray[Any]:
        """`logits`, with one more column for the strangeness if the stages measure it."""
        rows, call = self.input_rows(self.tokenised(inputs)), Call(1, batch_size)
        found: dict[int, NDArray[Any]] = {}
        for batch in (rows[places] for places in self.batches(rows, call)):
            found.update(zip(batch.ids, self.path(self.enter(batch, self.load(batch), call)), strict=True))
        return np.stack([found[row] for row in rows.ids])


def at_lengths(table: NDArray[Any], lengths: Sequence[int]) -> NDArray[Any]:
    """The rows of a table of FLOPs by length. Past its end, they follow the quadratic through rows 1 to 3."""
    if max(lengths) < len(table):
        return table[list(lengths)]
    return np.vander(lengths, 3) @ np.linalg.solve(np.vander([1.0, 2.0, 3.0]), table[1:4])


def read_arrays(path: Path) -> Arrays:
    """None, if there is no such file."""
    if not path.exists():
        return {}
    with np.load(path) as stored:
        return dict(stored)


class ExportedPredictor(Predictor):
    """The predictor of an exported folder, which it checks against its certificate."""

    engine: OnnxEngine

    def __init__(self, folder: Path, threads: int = 0, backbone: "Backbone | None" = None) -> None:
        certificate = read_certificate(folder)
        check_export(folder, certificate.fingerprints, evidence=False)
        self.manifest = read_json(folder / MANIFEST)
        engine = OnnxEngine(folder, self.manifest, threads, backbone)
        engine.name = certificate.engine
        engine.precision = certificate.precision
        own = "Your backbone's `prepare`, the" if isinstance(engine.preprocessor, OwnPreprocessor) else "The"
        advice = (
            f"those that it was calibrated on. {own} processor or the libraries have changed, so the "
            "certificate is void. Export it again here."
        )
        found = engine.logits(probe_inputs(engine.kind))
        check_probe(
            found, self.manifest["probe_logits"], TOLERANCES[engine.precision], "The export's", advice
        )
        columns = Columns.restored(self.manifest["columns"])
        self.start(engine, certificate, self.manifest["labels"], columns, folder)

    @cached_property
    def run(self) -> Any:  # type: ignore[override]
        """The export's results, as a `Run`. They need torch."""
        return pkgutil.resolve_name("eexit:open_run")(self.folder, or_export=True, evidence=False)

    @property
    def budget(self) -> int | None:
        return self.manifest["budget"]

    @property
    def groups(self) -> Sequence[str] | None:
        return self.manifest.get("groups")

    @property
    def agreement(self) -> float | None:
        return self.manifest.get("settings", {}).get("agreement")

    def policy(self, changes: Mapping[str, Any]) -> int:
        return self.engine.policy(changes)

    def full_model(self) -> Reference:
        """Under a promise of agreement, the last stage ends in the model's own head, in float32."""
        return lambda inputs: self.engine.logits(inputs)[:, -1]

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
    predictor = ExportedPredictor(folder, options.threads, options.backbone)
    logger.info("Engine: %s, in %s on cpu.", predictor.engine.name, predictor.engine.precision)
    return predictor
