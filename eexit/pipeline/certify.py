"""From evidence to a finished run: design, calibrate once, measure, seal. Also the jobs that start there."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import HELD_OUT
from eexit.data.settings import Data, DataSettings, as_data
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.generation.settings import GenerationSettings
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.methods.search import check_method, inherited_settings
from eexit.methods.settings import MethodSettings, as_method
from eexit.metrics.routed import drift_scores
from eexit.models.backbone import Backbone
from eexit.records import Metrics
from eexit.run import KINDS
from eexit.run.certificate import (
    CERTIFICATE,
    LOGITS,
    Arithmetic,
    Certificate,
    EngineClaim,
    Scope,
    read_certificate,
)
from eexit.run.folder import Command, EngineRule, Run, open_run
from eexit.run.logits import Source, read_outputs, read_scope, screen
from eexit.run.writing import (
    Assessment,
    check_out,
    finish,
    new_run,
    stored_rule,
    write_monitor_scores,
    write_origin,
    write_rows,
)
from eexit.tasks import EXAMPLES, EngineOutputs, Evidence, Request, task_of
from eexit.tasks.scope import for_promise, scope_of_logits

logger = logging.getLogger("eexit")

NO_ROOM = (
    "The rule {name} does not list its thresholds in `calibrated`, so it has no room for rounding. A common "
    "input whose score is the threshold itself may be missed when it is served."
)


@dataclass(frozen=True)
class CalibratedEngine:
    """A further engine's claim, its rule, and what it measured on the test rows."""

    claim: EngineClaim
    rule: EngineRule
    metrics: Metrics


def assess(
    folder: Path, settings: MethodSettings, evidence: Evidence, examples: int = EXAMPLES
) -> Assessment:
    """Design the method, calibrate it on each engine, and measure it. Nothing is written."""
    check_outputs(settings, evidence.outputs)
    method = evidence.design(settings)
    logger.info(
        "Calibrating %s on %s rows.", settings.method, f"{len(evidence.outputs['calibration'].main):,}"
    )
    rule, claim = calibrate(method, evidence, evidence.outputs, evidence.arithmetic)
    engines = [calibrate_engine(method, evidence, each) for each in evidence.engines]
    bounds, published = evidence.bounds(rule, method, settings.delta)
    certificate = Certificate(
        **dict(claim),
        **dict(evidence.scope),
        kind=evidence.kind,
        engines=tuple(each.claim for each in engines),
        frozen_backbone=evidence.frozen_backbone,
        bounds=tuple(bounds),
    )
    metrics = evidence.measure(rule, claim, settings.delta)
    times = evidence.time_rule(rule) if evidence.time_rule and rule.thresholds_by != "group" else None
    if times and rule.follows_model:
        metrics["milliseconds"] = times
    if engines:
        metrics["engines"] = {each.claim.key: each.metrics for each in engines}
    rules = {each.claim.key: each.rule for each in engines}
    run = Run(folder, certificate, rule, tuple(evidence.label_names), settings, rules)
    diagnostics = evidence.diagnose(rule, claim, method, settings.delta)
    shown = evidence.example_blocks(rule, examples)
    return Assessment(run, method, metrics, diagnostics, published, shown, times)


def check_outputs(settings: MethodSettings, outputs: Mapping[str, ExitOutputs]) -> None:
    """Refuse settings that cannot work with these roles, without reading a logit."""
    calibration = outputs["calibration"].main
    has_groups = all(outputs[role].rows.groups is not None for role in HELD_OUT if role in outputs)
    sizes = (calibration.n_exits, len(outputs.get("design", ())), len(calibration))
    check_method(settings, *sizes, has_groups, calibration.costs.depths, calibration.costs.first_pass)


def calibrate(
    method: Method, evidence: Evidence, outputs: Mapping[str, ExitOutputs], arithmetic: Arithmetic
) -> tuple[Rule, EngineClaim]:
    """The rule for one engine's outputs, and its claim about the evidence's population."""
    rule, claim = evidence.calibrate(method, outputs["calibration"], arithmetic.rounding)
    stored_rule(rule)  # One that cannot be stored is refused before anything is written.
    described = {name: arithmetic[name] for name in Arithmetic.model_fields}
    if claim.certified and arithmetic.rounding and not rule.leaves_room:
        claim = claim.model_copy(update={"warnings": (*claim.warnings, NO_ROOM.format(name=rule.name))})
        described["rounding"] = 0.0
    return rule, EngineClaim(**dict(evidence.scope.narrowing(claim)), **described)


def calibrate_engine(method: Method, evidence: Evidence, engine: EngineOutputs) -> CalibratedEngine:
    rule, claim = calibrate(method, evidence, engine.outputs, engine.arithmetic)
    metrics = replace(evidence, outputs=engine.outputs, strange=None).measure(
        rule, claim, method.settings.delta
    )
    return CalibratedEngine(claim, EngineRule(rule, engine.probe_logits), metrics)


def write_run(assessment: Assessment, evidence: Evidence) -> Run:
    """Finish a folder that has been begun."""
    evidence.save(assessment.run.folder, assessment.run.settings)
    write_rows(assessment.run.folder, evidence.hashes)
    if evidence.kind == "classifier":
        calibration = evidence.outputs["calibration"].main
        write_monitor_scores(assessment.run.folder, drift_scores(calibration, range(calibration.n_exits)))
    return finish(assessment)


def certify(
    folder: Path, settings: MethodSettings, evidence: Evidence, command: Command, options: Mapping[str, Any]
) -> Run:
    """Write a new run from evidence. Input that is refused writes nothing."""
    assessment = assess(folder, settings, evidence, options.get("examples", EXAMPLES))
    with new_run(folder):
        write_origin(folder, command, {**options, **evidence.options, **asdict(settings)})
        return write_run(assessment, evidence)


def recalibrate(
    run: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str],
    *,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    engines: Sequence[str] | None = None,
    cpu_threshold: bool = True,
    examples: int | None = None,
    generation: GenerationSettings | Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Write a self-contained run with the same model and design rows, calibrated on `data`.

    Args:
        run: A finished run that holds a model.
        data: The fresh rows, in any form that `fit` takes. The new run has a test role only if `test` names
            one.
        out: The new run folder.
        device: Where the model runs.
        batch_size: Rows in one forward pass.
        backbone: The run's backbone, if it was built on one of your own.
        engines: Those to calibrate besides eager; by default the run's.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        examples: How many test rows report.html shows.
        generation: For a language model, changes to its `GenerationSettings`.
        options: Changes to the run's method settings, such as `alpha=0.05`, and options of the data.
    """
    folder = Path(out).expanduser()
    check_out(folder)
    old = open_run(run)
    KINDS[old.kind].check_options(engines=engines, backbone=backbone, generation=generation)
    if not old.has_model:
        raise EexitError(
            f"{old.folder} was certified from logits, so it has no model. Use `eexit certify --logits`."
        )
    request = Request(
        data=as_data(data, options),
        method=inherited_settings(old.settings, options),
        generation=generation,
        backbone=backbone,
        device=device,
        batch_size=batch_size,
        engines=engines,
        cpu_threshold=cpu_threshold,
        examples=EXAMPLES if examples is None else examples,
    )
    evidence = task_of(old.kind).recalibration_evidence(old, request)
    recorded = {"data": asdict(request.data.absolute()), "examples": request.examples}
    return certify(folder, request.method, evidence, "recalibrate", recorded)


def certify_logits(
    logits: Source | Run,
    out: str | os.PathLike[str],
    settings: MethodSettings | None = None,
    *,
    repeats: Literal["unknown", "traffic", "copies"] = "unknown",
    **options: Any,
) -> Run:
    """Design, calibrate and measure on any multi-exit model's logits, and write a run folder.

    Args:
        logits: An .npz file, a mapping of the same arrays, or a `Run` whose logits are to be used.
        out: The run folder.
        settings: What to certify.
        repeats: What rows that repeat are, as in `DataSettings`.
        options: Changes to `settings`, such as `alpha=0.05` or `score={"kind": "aps"}`.
    """
    folder, settings = Path(out).expanduser(), as_method(settings, options)
    source = logits.folder / LOGITS if isinstance(logits, Run) else logits
    return certify_source(source, folder, settings, repeats)


def certify_source(
    source: Source,
    folder: Path,
    settings: MethodSettings,
    repeats: Literal["unknown", "traffic", "copies"],
    precision: str | None = None,
) -> Run:
    """Certify a file or mapping of logits. `precision` is the model's, where it differs from the arrays'."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser().resolve()
    check_out(folder)
    if path == (folder / LOGITS).resolve():
        raise EexitError(f"--out {folder} would overwrite {source}. Name a new folder.")
    announce(torch.device("cpu"))
    evidence = logits_evidence(path or source, settings, DataSettings(repeats=repeats).repeats, precision)
    return certify(
        folder, settings, evidence, "certify_logits", {"logits": str(path or (folder / LOGITS).resolve())}
    )


def logits_evidence(
    source: Source, settings: MethodSettings, repeats: str, precision: str | None = None
) -> Evidence:
    """Read and check a logits file. One that eexit wrote brings its samples and its scope."""
    outputs, label_names = read_outputs(source)
    check_outputs(settings, outputs)
    sizes = ", ".join(f"{len(rows):,} {role}" for role, rows in outputs.items())
    logger.info(
        "Logits of %d exits and %d labels. Rows: %s.", *outputs["calibration"].logits.shape[1:], sizes
    )
    scope = read_scope(source)
    screen(outputs, refuse_repeats=repeats != "traffic" and scope is None)
    if scope is None or repeats not in ("unknown", scope.repeats):
        dealt = {role: rows.main for role, rows in outputs.items()}
        outputs, scope = scope_of_logits(dealt, repeats, settings.tolerance, scope or scope_beside(source))
    outputs, scope = for_promise(outputs, scope, settings, "the last exit of these logits")
    precision = precision or str(next(outputs["calibration"].logits.split(1)).dtype).removeprefix("torch.")
    arithmetic = Arithmetic(engine="external", precision=precision)
    return Evidence(outputs=outputs, label_names=label_names, arithmetic=arithmetic, scope=scope)


def scope_beside(source: Source) -> Scope:
    """A logits file of format 1 has no scope of its own, but the certificate that lies beside it has."""
    if isinstance(source, Path) and source.name == LOGITS and (source.parent / CERTIFICATE).exists():
        return read_certificate(source.parent).scope
    return Scope()
