"""From exit outputs to a finished run: design, calibrate once, measure, seal."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from eexit.bounds.results import Complexity
from eexit.conformal.outputs import ExitOutputs
from eexit.design import check_method, design_method
from eexit.files import plain, to_json, write_text
from eexit.inputs import Input
from eexit.jobs.engine_outputs import EngineOutputs
from eexit.jobs.error_bounds import bound_errors
from eexit.methods.base import Claim, Rule
from eexit.methods.label_rules import calibration_choices
from eexit.methods.method import Method
from eexit.methods.rounding import ROUNDING, allowing_rounding
from eexit.methods.settings import MethodSettings
from eexit.metrics.breakdown import break_down, examples
from eexit.metrics.diagnostics import diagnose
from eexit.metrics.exchangeability import measure_and_check
from eexit.report.examples import example_blocks
from eexit.report.run_page import run_page
from eexit.run import folder as run_folder
from eexit.run.certificate import Bound, Certificate, EngineClaim, Scope
from eexit.run.logits import write_outputs

logger = logging.getLogger("eexit")

EXAMPLES = 8


@dataclass(frozen=True)
class Origin:
    """What is known of a model besides its outputs."""

    engine: str = "eager"
    precision: str = "float32"
    train_keys: Tensor | None = None
    """Every train row. The train outputs may be only a sample, or absent."""
    frozen_backbone: bool = False
    complexity: Complexity = field(default_factory=Complexity)
    clusters: Tensor | None = None
    """Those of the train and design rows."""
    bounds: tuple[Bound, ...] = ()
    """Those that its training proved for the rule being assessed."""
    scope: Scope = field(default_factory=Scope)
    seen: Mapping[str, Tensor] = field(default_factory=dict)
    """By role, the hashes of what the model saw of its rows."""
    test_inputs: Sequence[Input] | None = None
    """For the report's examples."""
    examples: int = EXAMPLES
    device: str = "cpu"
    """The kind of device that computed the outputs."""
    engines: Sequence[EngineOutputs] = ()
    rounding: float = 0.0
    """How far serving may move the logits. Nothing is known of that for a logits file."""


@dataclass(frozen=True)
class CalibratedEngine:
    claim: EngineClaim
    rule: run_folder.EngineRule
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Assessment:
    """All that a run folder says, before any of it is written."""

    settings: MethodSettings
    outputs: Mapping[str, ExitOutputs]
    keys: dict[str, Tensor]
    clusters: Tensor | None
    label_names: Sequence[str]
    rule: Rule
    certificate: Certificate
    metrics: dict[str, Any]
    diagnostics: dict[str, Any]
    published: dict[str, Any]
    report: str
    engines: Mapping[str, run_folder.EngineRule] = field(default_factory=dict)
    seen: Mapping[str, Tensor] = field(default_factory=dict)
    method: Method | None = None

    def save(self, folder: Path) -> run_folder.Run:
        run_folder.write_rows(folder, self.keys, self.clusters, self.seen)
        run_folder.write_rule(folder, self.rule, self.label_names, self.settings, self.engines, self.method)
        write_outputs(folder / run_folder.LOGITS, self.outputs, self.label_names, self.certificate.scope)
        write_text(folder / run_folder.METRICS, to_json(self.metrics))
        write_text(folder / run_folder.DIAGNOSTICS, to_json(self.diagnostics))
        write_text(folder / run_folder.PUBLISHED, to_json(self.published))
        write_text(folder / run_folder.REPORT, self.report)
        run_folder.seal(folder, self.certificate)
        return run_folder.open_run(folder)


def selects_on_train(settings: MethodSettings) -> bool:
    return settings.exit_rule.selection == "bound"


def check_outputs(settings: MethodSettings, outputs: Mapping[str, ExitOutputs]) -> None:
    """Refuse settings that cannot work with these roles, without reading a logit."""
    calibration, n_design = outputs["calibration"].main, len(outputs.get("design", ()))
    has_groups = all(
        outputs[role].rows.groups is not None for role in ("calibration", "test") if role in outputs
    )
    check_method(
        settings, calibration.n_exits, n_design, len(calibration), has_groups, calibration.costs.depths
    )


def assess(
    settings: MethodSettings,
    outputs: Mapping[str, ExitOutputs],
    label_names: Sequence[str],
    origin: Origin | None = None,
) -> Assessment:
    """`outputs` has "calibration", and may have "train", "design" and "test"."""
    check_outputs(settings, outputs)
    settings, calibration = settings.updated(), replace(outputs["calibration"], label_names=label_names)
    method, origin = designed_method(settings, outputs), origin or Origin()
    logger.info("Calibrating %s on %s rows.", settings.method, f"{len(calibration.main):,}")
    rule, claim = method.certify(calibration)
    rule = allowing_rounding(rule, origin.rounding)
    choices = calibration_choices(method, calibration.n_labels)
    engines = [calibrate_engine(method, each, label_names, origin) for each in origin.engines]
    assessment = assess_rule(settings, outputs, label_names, origin, rule, claim, choices, engines)
    return replace(assessment, method=method)


def designed_method(settings: MethodSettings, outputs: Mapping[str, ExitOutputs]) -> Method:
    """Of the calibration role, it reads only the size."""
    calibration = outputs["calibration"].main
    return design_method(settings, outputs.get("design"), calibration.n_exits, len(calibration)).with_roles(
        outputs
    )


def calibrate_engine(
    method: Method, engine: EngineOutputs, label_names: Sequence[str], origin: Origin
) -> CalibratedEngine:
    calibration = replace(engine.outputs["calibration"], label_names=label_names)
    rule, claim = method.certify(calibration)
    return assess_engine(
        allowing_rounding(rule, ROUNDING[engine.precision]), claim, engine, calibration, origin
    )


def assess_engine(
    rule: Rule, claim: Claim, engine: EngineOutputs, calibration: ExitOutputs, origin: Origin
) -> CalibratedEngine:
    """Describe and measure an engine's rule, which already has its room for rounding."""
    arithmetic: dict[str, Any] = {
        "engine": engine.name,
        "precision": engine.precision,
        "device": engine.device,
        "rounding": ROUNDING[engine.precision],
    }
    test = engine.outputs.get("test")
    return CalibratedEngine(
        EngineClaim(**dict(origin.scope.narrowing(claim)) | arithmetic),
        run_folder.EngineRule(rule, engine.probe_logits),
        {"n_test": 0} if test is None else measure_and_check(rule, claim, calibration, test),
    )


def assess_rule(
    settings: MethodSettings,
    outputs: Mapping[str, ExitOutputs],
    label_names: Sequence[str],
    origin: Origin,
    rule: Rule,
    claim: Claim,
    choices: int | None = None,
    engines: Sequence[CalibratedEngine] = (),
) -> Assessment:
    """Measure and bound a rule that is final. `choices` is as in `error_bounds.route_role`."""
    keys = {role: rows.main.rows.keys for role, rows in outputs.items()}
    keys |= {} if origin.train_keys is None else {"train": origin.train_keys}
    held_out = {role: rows for role, rows in outputs.items() if role != "train"}
    ungrouped = (
        settings.method == "mondrian_group" and "train" in outputs and not outputs["train"].rows.groups
    )
    bounds, published = bound_errors(
        rule, held_out if ungrouped else outputs, keys, choices, origin.complexity, settings.delta
    )
    certificate = Certificate(
        **dict(origin.scope.narrowing(claim)),
        engine=origin.engine,
        precision=origin.precision,
        device=origin.device,
        rounding=origin.rounding,
        engines=tuple(each.claim for each in engines),
        frozen_backbone=origin.frozen_backbone,
        **dict(origin.scope),
        bounds=(*origin.bounds, *bounds),
    )
    metrics: dict[str, Any] = {"n_test": 0}
    main = {role: rows.main for role, rows in held_out.items()}
    diagnostics, shown = diagnose(rule, claim, main, settings.delta), []
    if "test" in outputs:
        metrics = measure_and_check(rule, claim, outputs["calibration"], outputs["test"])
        diagnostics["test"] = break_down(rule, main["test"], label_names)
        shown = examples(rule, main["test"], label_names, origin.examples)
    metrics |= {"engines": {each.claim.key: each.metrics for each in engines}} if engines else {}
    report = run_page(certificate, metrics, diagnostics, example_blocks(shown, origin.test_inputs))
    # A fitted model's train logits are large, and are kept only where the threshold came from them.
    kept = outputs if origin.train_keys is None or selects_on_train(settings) else held_out
    return Assessment(
        settings,
        kept,
        keys,
        origin.clusters,
        label_names,
        rule,
        certificate,
        metrics,
        diagnostics,
        published,
        report,
        {each.claim.key: each.rule for each in engines},
        origin.seen,
    )


def certify_outputs(
    folder: Path,
    settings: MethodSettings,
    outputs: Mapping[str, ExitOutputs],
    label_names: Sequence[str],
    origin: Origin | None = None,
) -> run_folder.Run:
    """Finish a folder that `begin` has opened and that holds the model's files, if there is a model."""
    return assess(settings, outputs, label_names, origin).save(folder)


def write_config(folder: Path, settings: MethodSettings, **sources: Any) -> None:
    """config.yaml, in the form that `eexit certify --config` reads."""
    config = plain(sources | asdict(settings))
    write_text(folder / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
