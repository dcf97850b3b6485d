"""Tasks: what differs between a classifier and a language model, as the pipeline calls it.

A `Task` starts a `Fit`, or reads fresh rows for a finished run. Either way the pipeline gets `Evidence`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from eexit.bounds.results import Complexity
from eexit.conformal.outputs import ExitOutputs
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.generation.settings import GenerationSettings
from eexit.inputs import Input
from eexit.methods import method_type
from eexit.methods.base import Rule
from eexit.methods.diagnostics import diagnose
from eexit.methods.method import Method
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from eexit.metrics.error_bounds import bound_errors
from eexit.metrics.routed import break_down, drift_scores, examples, measure_and_check, strange_figures
from eexit.models.backbone import Backbone, ModelSettings
from eexit.records import Bound, Claim, Diagnostics, Metrics
from eexit.report.page import Block
from eexit.report.run_page import example_blocks
from eexit.run import DEFAULT_ENGINE, KINDS, KindName
from eexit.run.certificate import LOGITS, Arithmetic, Scope
from eexit.run.folder import RowHashes, Run
from eexit.run.logits import write_outputs
from eexit.training.settings import TrainingSettings

if TYPE_CHECKING:  # Only a fit imports Lightning.
    from eexit.training.settings import Stage
    from eexit.training.trainers import Trainers

EXAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a caller asked of a job. Each job reads the options that it has."""

    data: DataSettings = field(default_factory=DataSettings)
    method: MethodSettings = field(default_factory=MethodSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    generation: GenerationSettings | Mapping[str, Any] | None = None
    backbone: Backbone | None = None
    seed: int = 0
    cache: str | Path | None = None
    device: str = "auto"
    batch_size: int = 32
    engine: str = DEFAULT_ENGINE
    engines: Sequence[str] | None = None
    cpu_threshold: bool = True
    examples: int = EXAMPLES

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise EexitError(f"The seed must be from 0 to {2**32 - 1}; got {self.seed}.")
        if self.examples < 0:
            raise EexitError(f"--examples must be 0 or more; got {self.examples}.")


@dataclass(frozen=True)
class EngineOutputs:
    """The held-out roles' logits in a further engine's arithmetic."""

    arithmetic: Arithmetic
    outputs: Mapping[str, ExitOutputs]
    probe_logits: list[Any]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A model's outputs on its roles, and all else that a certificate records of it.

    As it stands it suits any classifier's logits. A task changes the steps that differ for it.
    """

    scales_heads: ClassVar[bool] = True
    """Whether the scores get temperatures."""
    has_classes: ClassVar[bool] = True
    """Whether people act on its labels, so that the share answered is plotted against their error."""

    outputs: Mapping[str, ExitOutputs]
    """For "calibration", and any of "train", "design" and "test". The train outputs may be only a sample."""
    label_names: Sequence[str]
    arithmetic: Arithmetic
    kind: KindName = "logits"
    scope: Scope = field(default_factory=Scope)
    known_rows: RowHashes = field(default_factory=lambda: RowHashes({}))
    """What is known of the rows besides their outputs, such as the keys of every train row."""
    engines: Sequence[EngineOutputs] = ()
    complexity: Complexity = field(default_factory=Complexity)
    frozen_backbone: bool = False
    test_inputs: Sequence[Input] | None = None
    """For the report's examples."""
    strange: ExitOutputs | None = None
    """On the user's examples of strange rows that fitted nothing."""
    save_model: Callable[[Path], None] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """What the task adds to the record of the run's options."""
    choices: Mapping[str, Any] = field(default_factory=dict)
    """What the task chose on the design role, to be recorded with the method's own choices."""
    time_rule: Callable[[Rule], dict[str, float]] | None = None
    """Measures the milliseconds of a row under a rule, and in the reference model."""

    @property
    def hashes(self) -> RowHashes:
        keys = {role: rows.main.rows.keys for role, rows in self.outputs.items()}
        return replace(self.known_rows, keys=keys | dict(self.known_rows.keys))

    def design(self, settings: MethodSettings) -> Method:
        """Make the method's choices on the design role. Of the calibration role, it reads only the size."""
        calibration = self.outputs["calibration"].main
        design = self.outputs.get("design")
        design = None if design is None else replace(design, label_names=self.label_names)
        method = design_method(settings, design, calibration.n_exits, len(calibration))
        method = replace(method, search=method.search | dict(self.choices))
        method = method.scaled(self.outputs.get("design")) if self.scales_heads else method
        method = method.with_scope_test(self.outputs.get("design"))
        return method.with_roles(self.outputs.get("train"), self.outputs.get("design"))

    def calibrate(self, method: Method, calibration: ExitOutputs, rounding: float) -> tuple[Rule, Claim]:
        """The rule to serve, with its room for rounding, and the claim about it."""
        named = replace(calibration.under(method.schedule), label_names=self.label_names)
        return method.certify_served(named, rounding)

    def bounds(self, rule: Rule, method: Method, delta: float) -> tuple[list[Bound], dict[str, Any]]:
        """The bounds on the rule's error, and the contents of published.json."""
        if rule.follows_model:
            return [], {}
        routable = {
            role: rows.under(rule.schedule)
            for role, rows in self.outputs.items()
            if rule.groups is None or rows.rows.groups or role != "train"
        }
        choices = method.calibration_choices(len(self.label_names))
        return bound_errors(rule, routable, self.hashes.keys, choices, self.complexity, delta)

    def reference(self) -> np.ndarray | None:
        """The calibration rows' scores, with which the test rows are compared."""
        return drift_scores(self.outputs["calibration"].main)

    def measure(self, rule: Rule, claim: Claim, delta: float) -> Metrics:
        strange = {"strange": strange_figures(rule, self.strange)} if self.strange else {}
        if "test" not in self.outputs:
            return Metrics(n_test=0, **strange)
        test = replace(self.outputs["test"].under(rule.schedule), label_names=self.label_names)
        return Metrics(measure_and_check(rule, claim, self.reference(), test) | strange)

    def diagnose(self, rule: Rule, claim: Claim, method: Method, delta: float) -> Diagnostics:
        held_out = {
            role: rows.main.under(rule.schedule) for role, rows in self.outputs.items() if role != "train"
        }
        diagnostics = diagnose(rule, claim, held_out, delta, method.frontier)
        if "test" in held_out:
            diagnostics |= break_down(rule, held_out["test"], self.label_names, self.has_classes)
        return diagnostics

    def example_blocks(self, rule: Rule, count: int) -> list[Block]:
        if "test" not in self.outputs:
            return []
        test = self.outputs["test"].main.under(rule.schedule)
        return example_blocks(examples(rule, test, self.label_names, count), self.test_inputs, rule)

    def save(self, folder: Path, settings: MethodSettings) -> None:
        """Write the model, if there is one, and its outputs."""
        if self.save_model:
            self.save_model(folder)
        # A fitted model's train logits are large, and are kept only where the threshold came from them.
        keeps_train = self.kind == "logits" or method_type(settings.method).needs_train(settings)
        kept = {role: rows for role, rows in self.outputs.items() if keeps_train or role != "train"}
        write_outputs(folder / LOGITS, kept, self.label_names, self.scope)


class Fit(ABC):
    """A task's side of one fit. Its model and roles are ready, and nothing is trained or written yet."""

    request: Request
    trainers: "Trainers"
    model: torch.nn.Module
    stages: "list[Stage]"

    @property
    def frozen_backbone(self) -> bool:
        return not any(stage.trains_backbone for stage in self.stages)

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a checkpoint depends on besides the shared options: its rows and its backbone."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The task's own options, for the record."""

    @abstractmethod
    def train(self, stage: "Stage") -> None:
        """Train or resume one stage, on the train and design roles alone."""

    @abstractmethod
    def score(self) -> Evidence | None:
        """Read the held-out roles, once, with the final weights.

        All processes call it; the first gets the result.
        """


class Task:
    """One kind of model. `eexit.run.KINDS` names the task of each kind of folder."""

    training_settings: ClassVar[type[TrainingSettings]] = TrainingSettings
    trainer_defaults: ClassVar[Mapping[str, Any]] = {}

    def start_fit(self, request: Request, trainers: "Trainers") -> Fit:
        """Read the data, deal its roles and attach the exits."""
        raise NotImplementedError

    def recalibration_evidence(self, run: Run, request: Request) -> Evidence:
        """The run's model on fresh calibration and test rows, with its stored design outputs."""
        raise NotImplementedError

    def test_evidence(self, run: Run, request: Request, own_rows: bool) -> tuple[Run, Evidence]:
        """The run as the engine serves it, and its outputs on its own test rows or on the request's."""
        raise NotImplementedError


def task_of(kind: KindName) -> Task:
    return KINDS[kind].code("task")()
