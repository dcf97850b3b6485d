"""What is timed: a run on its rows, or a replay of exit depths on random weights."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from scipy.optimize import brentq
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from eexit.conformal.scores import UNSEEN, negative_log_probability
from eexit.data.rows import LabelledRows
from eexit.data.settings import DataSettings
from eexit.devices import serving
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.methods.pathwise import PathwiseRule
from eexit.methods.scoring import Scoring
from eexit.models import Backbone, ModelSettings, MultiExitModel
from eexit.models.adapters import hub, text, vision
from eexit.pipeline.engines import Recalibrator, check_takes_engines, write_export
from eexit.preprocessing import TextPreprocessor, TextSpec
from eexit.records import Metrics
from eexit.run.certificate import LOGITS, engine_key
from eexit.run.folder import Run
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.serving.engines.eager import EagerEngine
from eexit.serving.engines.onnx import ExportedPredictor, OnnxEngine
from eexit.serving.engines.onnx.writing import add_rule, check_exportable, write_stages
from eexit.tasks.classification.engines import EnginePlan
from eexit.tasks.classification.exported import source_run
from eexit.tasks.classification.rows import StoredRoles, other_rows

logger = logging.getLogger("eexit")

CALIBRATION_BATCH = 32


class Workload(ABC):
    title: str
    model: MultiExitModel
    inputs: Sequence[Input]
    groups: Sequence[str] | None = None
    truths: Tensor | None = None
    """[rows]: the data's labels, with `UNSEEN` for a row that has none."""
    follows_model = False
    """Whether the answers should be those of the model's kept classifier."""
    gives_sets = True
    """Whether the promise is about sets, and not about one label."""

    def train_rows(self) -> LabelledRows | None:
        """The rows with labels on which a baseline may be fitted."""
        return None

    @abstractmethod
    def served(self, kind: type[EagerEngine]) -> tuple[EagerEngine, Rule, Metrics]:
        """The engine, its rule, and what it measured on the test rows."""

    @abstractmethod
    def exported(self, folder: Path, int8: bool) -> tuple[OnnxEngine, Sequence[int], Metrics]:
        """The export, its schedule, and what it measured on the test rows."""


class RunWorkload(Workload):
    moved: DataSettings | None = None
    """Where the run's data is now, if it has moved."""

    def __init__(
        self, run: Run, device: torch.device, data: DataSettings | None, backbone: Backbone | None
    ) -> None:
        self.run, self.title = run, str(run.folder)
        self.model = load_model(run, device, backbone)
        self.follows_model = run.rule.follows_model
        self.gives_sets = run.rule.gives_sets
        if data is None:
            rows = self.roles.role("test" if "test" in self.roles.stored else "calibration")
        else:
            rows = other_rows(run, data)
        self.inputs, self.groups = rows.inputs, rows.groups
        self.truths = rows.labels if rows.truths is None else rows.truths

    @cached_property
    def roles(self) -> StoredRoles:
        return StoredRoles(self.run, read_outputs(self.run.folder / LOGITS)[0], self.moved)

    def train_rows(self) -> LabelledRows | None:
        """None for a recalibrated run, whose data holds no train rows, and where the data has gone."""
        try:
            rows, names = self.roles.fitted("train"), self.roles.roles.label_names
        except EexitError:
            logger.info("The run's train rows cannot be read, so no baseline is fitted on them.")
            return None
        if list(names) != list(self.run.label_names):
            return None
        return rows.select(rows.labels != UNSEEN)

    @cached_property
    def same_rows(self) -> Recalibrator:
        check_takes_engines(self.run)
        return Recalibrator(self.run, self.model, self.moved)

    def served(self, kind: type[EagerEngine]) -> tuple[EagerEngine, Rule, Metrics]:
        if served := self.run.served_by(engine_key(kind.name, self.model.device.type)):
            rule, metrics = served.rule, served.metrics
        else:
            [added] = self.same_rows.calibrate_planned(
                [EnginePlan(kind, self.model.device)], CALIBRATION_BATCH
            )
            rule, metrics = added.rule.rule, added.metrics
        return kind(self.model), rule, metrics

    def exported(self, folder: Path, int8: bool) -> tuple[OnnxEngine, Sequence[int], Metrics]:
        check_exportable(self.run.rule)
        write_export(folder, self.same_rows, int8, CALIBRATION_BATCH)
        predictor = ExportedPredictor(folder, torch.get_num_threads(), self.model.backbone)
        return predictor.engine, predictor.run.rule.schedule, predictor.run.metrics


class ExportWorkload(RunWorkload):
    """An export's own graphs, beside the run that it was made from, which has the baselines' model."""

    def __init__(
        self, export: Run, device: torch.device, data: DataSettings | None, backbone: Backbone | None
    ) -> None:
        try:
            run, options = source_run(export)
        except EexitError as error:
            raise EexitError(
                f"{export.folder} is timed beside the run that it was made from, and that run is gone or has "
                "changed. Give a run, with --engine onnx or onnx-int8."
            ) from error
        self.moved = DataSettings(**options["data"])
        super().__init__(run, device, data, backbone)
        self.export = export
        self.title = str(export.folder)

    def exported(self, folder: Path, int8: bool) -> tuple[OnnxEngine, Sequence[int], Metrics]:
        if int8 != (self.export.certificate.precision == "int8"):
            return super().exported(folder, int8)
        predictor = ExportedPredictor(self.export.folder, torch.get_num_threads(), self.model.backbone)
        return predictor.engine, self.export.rule.schedule, self.export.metrics


TOKENS = 128
SIZE_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
SHAPES = {
    "bert-base": ("bert", (768, 12, 12, 3072), 2),
    "vit-large": ("vit", (1024, 24, 16, 4096), 1000),
    "tiny": ("bert", (16, 4, 2, 32), 3),
}
"""The family, its sizes, and the number of labels."""


def random_backbone(family: str, sizes: Sequence[int], rows: int) -> tuple[Backbone, list[Input]]:
    config = transformers.AutoConfig.for_model(family, **dict(zip(SIZE_NAMES, sizes, strict=True)))
    model, draw = transformers.AutoModel.from_config(config, **hub.LOAD_OPTIONS), np.random.default_rng(0)
    if family == "vit":
        shape = (config.image_size, config.image_size, 3)
        images: list[Input] = [
            Image.fromarray(draw.integers(256, size=shape, dtype=np.uint8)) for _ in range(rows)
        ]
        return vision.VisionBackbone(model, vision.plain_spec(config)), images
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(config.vocab_size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts: list[Input] = [
        " ".join(map(str, row)) for row in draw.integers(config.vocab_size, size=(rows, TOKENS))
    ]
    return text.TextBackbone(model, TextPreprocessor(tokenizer, TextSpec(TOKENS, pad_id=0))), texts


def spread(n_blocks: int, fraction: float) -> dict[int, float]:
    """The most even spread of exits whose mean depth is this share of the blocks."""
    depths = np.arange(1, n_blocks + 1)
    if not 1 / n_blocks < fraction < 1:
        raise EexitError(f"--flops_fraction must be above {1 / n_blocks:.3g} and below 1; got {fraction}.")
    tilt = brentq(lambda tilt: softmax(tilt * depths) @ depths - fraction * n_blocks, -50, 50)
    return dict(zip(depths.tolist(), softmax(tilt * depths).tolist(), strict=True))


def shares_by_exit(depths: Mapping[int, float], n_blocks: int) -> Tensor:
    shares = torch.tensor([depths.get(depth, 0.0) for depth in range(1, n_blocks + 1)], dtype=torch.float64)
    if not set(depths) <= set(range(1, n_blocks + 1)) or not (
        shares.min() >= 0 and 0 < shares.sum() < np.inf
    ):
        raise EexitError(
            f"--depths needs blocks from 1 to {n_blocks}, with shares of 0 or more; got {depths}."
        )
    return shares / shares.sum()


def replaying_rule(logits: Tensor, shares: Tensor) -> PathwiseRule:
    """A rule under which these rows stop in these shares.

    At threshold 0, a row stops at the first exit where the second-least score of its set exceeds the offset.
    """
    scores, offsets = negative_log_probability(logits), []
    going_on = ((1 - shares.cumsum(0)) * len(logits)).round().long().tolist()
    members = torch.ones_like(scores[:, 0], dtype=torch.bool)
    for exit_scores, count in zip(scores.unbind(1), going_on, strict=True):
        second = exit_scores.where(members, torch.inf).kthvalue(2).values
        ordered = second[second.isfinite()].sort().values
        edges = torch.cat([exit_scores.min()[None] - 1, ordered, exit_scores.max()[None] + 1])
        offsets.append(float(edges[min(count, len(ordered)) :][:2].mean()))
        members &= exit_scores <= offsets[-1]
    return PathwiseRule(
        schedule=tuple(range(len(shares))), threshold=0.0, scoring=Scoring(offsets=tuple(offsets))
    )


class Replay(Workload):
    """`depths` gives the shares by block, from the number of blocks."""

    def __init__(
        self, name: str, rows: int, depths: Callable[[int], Mapping[int, float]], device: torch.device
    ) -> None:
        if name not in SHAPES:
            raise EexitError(f"--replay must be one of {', '.join(SHAPES)}; got {name}.")
        family, sizes, n_labels = SHAPES[name]
        self.title, self.shares = f"{name}, with random weights", shares_by_exit(depths(sizes[1]), sizes[1])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            backbone, self.inputs = random_backbone(family, sizes, rows)
            model = MultiExitModel(backbone, ModelSettings(), n_labels, backbone.modality)
        self.model = model.to(device).eval()
        with serving(device):  # Random networks give nearly the same features to every row.
            model.heads.standardise(model.features(model.on_device(self.inputs[:8])))
        model.requires_grad_(False)

    def rule(self, logits_of: Callable[[Sequence[Input]], Any]) -> tuple[Rule, Tensor]:
        starts = range(0, len(self.inputs), CALIBRATION_BATCH)
        parts = [logits_of(self.inputs[first : first + CALIBRATION_BATCH]) for first in starts]
        logits = torch.cat([torch.as_tensor(part) for part in parts])
        return replaying_rule(logits, self.shares), logits

    def served(self, kind: type[EagerEngine]) -> tuple[EagerEngine, Rule, Metrics]:
        engine = kind(self.model)
        return engine, self.rule(engine.logits)[0], Metrics()

    def exported(self, folder: Path, int8: bool) -> tuple[OnnxEngine, Sequence[int], Metrics]:
        manifest, threads = (
            write_stages(folder, self.model, range(len(self.shares)), int8),
            torch.get_num_threads(),
        )
        stages = OnnxEngine(folder, manifest, threads)
        rule, logits = self.rule(lambda inputs: stages.logits(inputs, CALIBRATION_BATCH))
        manifest |= add_rule(folder, manifest, rule, logits)
        return OnnxEngine(folder, manifest, threads), rule.schedule, Metrics()
