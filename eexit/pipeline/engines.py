"""Thresholds for further engines and for exports, from a finished run's own calibration rows."""

import copy
import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import FITTED, marks_for_leaks, one_of_each
from eexit.data.rows import LabelledRows
from eexit.data.settings import Data, DataSettings, as_data
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.files import to_json, write_text
from eexit.inputs import probe_inputs
from eexit.methods.agreement import Agreement
from eexit.methods.method import Method
from eexit.models.backbone import Backbone
from eexit.models.flops import with_latency
from eexit.models.model import MultiExitModel
from eexit.models.outputs import exit_outputs
from eexit.pipeline.certify import CalibratedEngine, calibrate_engine
from eexit.records import Metrics
from eexit.run.certificate import (
    FINGERPRINTED,
    FORMAT_VERSION,
    LOGITS,
    MANIFEST,
    METRICS,
    ORIGIN,
    ROWS,
    TIMING,
    Arithmetic,
    Certificate,
    engine_key,
    write_sealed,
)
from eexit.run.folder import Origin, Run, copy_files, open_run
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.run.writing import Assessment, check_out, finish, new_run, write_origin
from eexit.serving.engines.onnx import ROUNDING, ExportedPredictor, OnnxEngine
from eexit.serving.engines.onnx.latency import exported_latency
from eexit.serving.engines.onnx.writing import CHECKED_ROWS, add_rule, check_exportable, write_stages
from eexit.serving.predictor import Predictor
from eexit.tasks import EngineOutputs, Evidence
from eexit.tasks.classification.engines import EnginePlan, engine_outputs, plan_engine
from eexit.tasks.classification.exported import path_costs, scheduled_only, staged_logits, write_reference
from eexit.tasks.classification.reference import milliseconds
from eexit.tasks.classification.rows import StoredRoles
from eexit.tasks.scope import main_rows, population_of

logger = logging.getLogger("eexit")


class Recalibrator:
    """A run's method and held-out rows, ready to be calibrated in other arithmetic."""

    def __init__(self, run: Run, model: MultiExitModel, moved: DataSettings | None = None) -> None:
        self.run = run
        self.model = model
        self.stored = read_outputs(run.folder / LOGITS)[0]
        self.own = StoredRoles(run, self.stored, moved)
        self.rows = self.own.held_out()
        self.scope = run.certificate.scope
        if not run.hashes.seen and "train" in self.own.roles.rows:
            self.mark_repeats()

    def mark_repeats(self) -> None:
        """Give a run of format 1 the second sample that its repeated inputs call for."""
        calibration = self.rows["calibration"]
        seen = self.model.input_keys(calibration.inputs)
        fitted = torch.cat([self.model.input_keys(self.own.fitted(role).inputs) for role in FITTED])
        marks = marks_for_leaks(one_of_each(seen, 0), torch.isin(seen, fitted))
        self.rows["calibration"] = replace(calibration, marks=marks)
        population = population_of(marks, len(calibration), "unknown", self.scope.cluster_column)
        self.scope = self.scope.model_copy(update={"population": population})

    @property
    def evidence(self) -> Evidence:
        inputs = main_rows(self.rows["test"]).inputs if "test" in self.rows else None
        names, arithmetic = self.run.label_names, self.run.certificate
        return Evidence(
            outputs=self.stored,
            label_names=names,
            arithmetic=arithmetic,
            scope=self.scope,
            test_inputs=inputs,
        )

    @cached_property
    def method(self) -> Method:
        """The run's stored method. For format 1 it is designed again, and must give the run's own rule."""
        if method := self.run.method:
            return method.with_roles(self.stored.get("train"), self.stored.get("design"))
        stored = dict(self.stored)
        if self.run.settings.max_latency is not None and "design" in stored:
            stored["design"] = with_latency(stored["design"], self.model, probe_inputs(self.model.kind))
        method = replace(self.evidence, outputs=stored).design(self.run.settings)
        rule = self.evidence.calibrate(method, stored["calibration"], 0.0)[0]
        if (rule.name, rule.without_thresholds()) != (self.run.rule.name, self.run.rule.without_thresholds()):
            raise EexitError(
                f"{self.run.folder} does not store its method, and designing it again gives another "
                "predictor than the run's. Recalibrate it with `eexit certify RUN --data.path ...`, and use "
                "the new run."
            )
        return method

    def calibrate(self, outputs: EngineOutputs) -> CalibratedEngine:
        return calibrate_engine(self.method, self.evidence, outputs)

    def calibrate_planned(self, planned: Sequence[EnginePlan], batch_size: int) -> list[CalibratedEngine]:
        return [self.calibrate(each) for each in engine_outputs(self.model, planned, self.rows, batch_size)]


def check_takes_engines(run: Run) -> None:
    if run.kind == "language_model":
        raise EexitError(f"{run.folder} holds a language model, which runs on the eager engine only.")
    run.check_has_model()
    if run.origin.command == "bound":
        raise EexitError(f"{run.folder} is a run of `eexit bound`, whose bound is for one engine only.")


def add_engines(
    run: str | os.PathLike[str],
    engines: Sequence[str],
    out: str | os.PathLike[str],
    *,
    data: Data = None,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
) -> Run:
    """Copy a run, adding a threshold for each engine from the same calibration rows.

    Args:
        run: A finished classification run whose data can still be read.
        engines: Their names. One that the run has as an extra engine is calibrated again.
        out: The new run folder.
        data: Where the run's data is now, if it has moved.
        device: Where the engines will serve.
        batch_size: Rows in one forward pass.
        backbone: The run's backbone, if it was built on one of your own.
    """
    folder, target = Path(out).expanduser(), choose_device(device)
    announce(target)
    check_out(folder)
    old = open_run(run)
    check_takes_engines(old)
    wanted = [engines] if isinstance(engines, str) else engines
    names = [name for name in dict.fromkeys(wanted) if engine_key(name, target.type) != old.certificate.key]
    if not names:
        raise EexitError(f"--engines adds nothing: the run's own threshold is for {old.certificate.key}.")
    planned = [plan_engine(name, target) for name in names]
    same = Recalibrator(old, load_model(old, target, backbone), as_data(data, {}))
    added = {each.claim.key: each for each in same.calibrate_planned(planned, batch_size)}
    claims = {claim.key: claim for claim in old.certificate.engines} | {
        key: each.claim for key, each in added.items()
    }
    certificate = old.certificate.model_copy(
        update={"engines": tuple(claims.values()), "format_version": FORMAT_VERSION}
    )
    rules = dict(old.engines) | {key: each.rule for key, each in added.items()}
    metrics = Metrics(
        old.metrics, engines=(old.metrics.engines or {}) | {key: each.metrics for key, each in added.items()}
    )
    options: dict[str, Any] = old.origin.options | {"data": asdict(same.own.settings)}
    examples = same.evidence.example_blocks(old.rule, options.get("examples", 0))
    new = replace(old, folder=folder, certificate=certificate, engines=rules)
    with new_run(folder):
        copy_files(old, folder, FINGERPRINTED)
        write_origin(folder, old.origin.command, options)
        return finish(Assessment(new, same.method, metrics, old.diagnostics, old.published, examples))


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    int8: bool = False,
    data: Data = None,
    batch_size: int = 32,
    backbone: Backbone | None = None,
) -> Predictor:
    """Write a run as ONNX stages, which `eexit.load` opens without torch.

    The folder appears whole or not at all.

    Args:
        run: A finished classification run whose data can still be read.
        out: A new or empty folder.
        int8: Compute the blocks' linear layers in int8. A run of `speedup` then gets a last step in float32,
            for the rows on which int8 is unsure.
        data: Where the run's data is now, if it has moved.
        batch_size: Rows in one forward pass.
        backbone: The run's backbone, if it was built on one of your own. Unless it is a `PreparedBackbone`,
            `load` needs it too, to prepare the inputs.
    """
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise EexitError(f"--out {out} is in use. Name a new folder.")
    announce(torch.device("cpu"))
    opened = open_run(run)
    check_takes_engines(opened)
    check_exportable(opened.rule)
    same = Recalibrator(opened, load_model(opened, "cpu", backbone), as_data(data, {}))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        draft = Path(scratch, "export")
        draft.mkdir()
        write_export(draft, same, int8, batch_size)
        if folder.exists():  # Windows does not replace an empty folder.
            folder.rmdir()
        draft.replace(folder)
    return ExportedPredictor(folder, backbone=backbone)


def write_export(folder: Path, same: Recalibrator, int8: bool, batch_size: int) -> None:
    run, method = same.run, same.method
    same = copy.copy(same)  # The export's path is its own, and other engines may follow.
    if isinstance(method, Agreement) and method.merges_by_time:
        same.method = merged_by_time(method, same, int8)
    schedule = same.method.schedule
    logger.info("Writing %d stages.", len(schedule))
    twice = int8 and run.rule.follows_model
    manifest = write_stages(folder, same.model, schedule, int8, fallback=twice)
    if twice:
        add_float32_step(folder, manifest, same, batch_size)
        schedule = same.method.schedule
    engine = OnnxEngine(folder, manifest, torch.get_num_threads(), same.model.backbone)
    outputs = staged_outputs(engine, same, int8, batch_size)
    calibrated, calibration = same.calibrate(outputs), outputs.outputs["calibration"]
    manifest |= add_rule(
        folder, manifest, calibrated.rule.rule, next(iter(calibration.logits.split(CHECKED_ROWS)))
    )
    described: dict[str, Any] = {
        "labels": list(run.label_names),
        "threshold": calibrated.claim.threshold,
        "columns": asdict(run.columns),
        "probe_logits": outputs.probe_logits,
        "settings": asdict(run.settings),
        "run": run.certificate.fingerprints["certificate"],
    }
    write_text(folder / MANIFEST, to_json(described | manifest))
    write_reference(folder, same.model, engine.max_length, schedule, calibration.main)
    copy_files(run, folder, [ROWS])
    certificate = Certificate(**dict(calibrated.claim), **dict(same.scope), kind="export")
    write_sealed(folder, certificate.model_dump(), sorted(file.name for file in folder.iterdir()))
    metrics = scheduled_only(calibrated.metrics, schedule)
    if run.rule.thresholds_by != "group" and (inputs := same.evidence.test_inputs):
        predictor = ExportedPredictor(folder, torch.get_num_threads(), same.model.backbone)
        times = milliseconds(same.model, lambda row: predictor([row]), inputs)
        write_text(folder / TIMING, to_json(times))
        if run.rule.follows_model:
            metrics["milliseconds"] = times
    write_text(folder / METRICS, to_json(metrics))
    options = {"run": str(run.folder.resolve()), "data": asdict(same.own.settings)}
    write_text(folder / ORIGIN, to_json(Origin(command="export", options=options)))


def merged_by_time(method: Agreement, same: Recalibrator, int8: bool) -> Agreement:
    """Drop the exits that do not pay in ONNX Runtime. It is timed on design rows, if they can be read."""
    logger.info("Timing the stages.")
    design = replace(same.stored["design"], label_names=same.run.label_names)
    readable = "design" in same.own.roles.rows
    inputs = same.own.fitted("design").inputs if readable else probe_inputs(same.model.kind)
    merged = replace(method, schedule=method.schedule[-1:], gates=())
    latency = exported_latency(
        same.model, method.never_leaving(), merged.never_leaving(), int8, design, inputs
    )
    timed = replace(design, costs=replace(design.costs, latency=latency))
    chosen = method.designed(timed, len(same.stored["calibration"].main))
    return replace(chosen, search=method.search | chosen.search)


def add_float32_step(folder: Path, manifest: dict[str, Any], same: Recalibrator, batch_size: int) -> None:
    """Give the method a gate after int8's last exit. It is fitted on the design rows, if they can be read."""
    method: Any = same.method
    design = None
    if "design" in same.own.roles.rows:
        rows = replace(same.own.fitted("design"), labels=same.stored["design"].labels)
        in_int8 = manifest | {"stages": manifest["stages"][:-1]}
        engine = OnnxEngine(folder, in_int8, torch.get_num_threads(), same.model.backbone)
        design = staged_role(engine, same, rows, "design", batch_size)
    same.method = method.with_float32_after(design)


def staged_role(
    engine: OnnxEngine, same: Recalibrator, rows: LabelledRows, role: str, batch_size: int
) -> ExitOutputs:
    schedule, n_exits = same.method.schedule, len(same.model.path_depths())
    logits = partial(staged_logits, engine, schedule, max(n_exits, schedule[-1] + 1), batch_size=batch_size)
    outputs = exit_outputs(same.model, rows, role, batch_size, engine=logits)
    return replace(outputs, costs=path_costs(outputs.costs, schedule))


def staged_outputs(engine: OnnxEngine, same: Recalibrator, int8: bool, batch_size: int) -> EngineOutputs:
    outputs = {role: staged_role(engine, same, rows, role, batch_size) for role, rows in same.rows.items()}
    name, precision = ("onnx-int8", "int8") if int8 else ("onnx", "float32")
    arithmetic = Arithmetic(engine=name, precision=precision, rounding=ROUNDING[precision])
    return EngineOutputs(arithmetic, outputs, engine.logits(probe_inputs(engine.kind), 1).tolist())
