"""Thresholds for more engines, from a finished run's own calibration rows."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import torch
import yaml

from eexit.data.repeats import FITTED, marks_for_leaks, one_of_each
from eexit.data.settings import DataSettings
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.files import atomic, plain, to_json, write_text
from eexit.inputs import probe_inputs
from eexit.jobs.certification import CalibratedEngine, Origin, calibrate_engine, designed_method
from eexit.jobs.engine_outputs import EngineOutputs, Planned, engine_outputs, plan_engine
from eexit.jobs.own_rows import OwnRows
from eexit.jobs.scope import main_rows, population_of
from eexit.methods.method import Method
from eexit.methods.stochastic import StochasticRule
from eexit.metrics.breakdown import examples
from eexit.models import Backbone, MultiExitModel
from eexit.report.examples import example_blocks
from eexit.report.run_page import run_page
from eexit.run import folder as run_folder
from eexit.run.certificate import engine_key
from eexit.run.logits import read_outputs
from eexit.run.sealing import FORMAT_VERSION
from eexit.runtime.latency import timed
from eexit.runtime.loading import load_model, read_description

COPIED = (*run_folder.FINGERPRINTED, run_folder.DIAGNOSTICS, run_folder.PUBLISHED)


class SameRows:
    """A run's method and held-out rows, ready to be calibrated in other arithmetic."""

    def __init__(self, run: run_folder.Run, model: MultiExitModel, moved: DataSettings | None = None) -> None:
        self.run, self.model = run, model
        self.stored = read_outputs(run.folder / run_folder.LOGITS)[0]
        self.own = OwnRows(run, self.stored, moved)
        self.rows, self.scope = self.own.held_out(), run.certificate.scope
        if not run.seen_by_role() and "train" in self.own.roles.rows:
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

    @cached_property
    def method(self) -> Method:
        """The run's stored method. For format 1 it is designed again, and must give the run's own rule."""
        stored = dict(self.stored)
        if method := self.run.method:
            return method.with_roles(stored)
        if self.run.settings.max_latency is not None and "design" in stored:
            stored["design"] = timed(stored["design"], self.model, probe_inputs(self.model.kind))
        method = designed_method(self.run.settings, stored)
        rule = method.calibrate(replace(stored["calibration"], label_names=self.run.label_names))[0]
        if (rule.name, rule.without_thresholds()) != (self.run.rule.name, self.run.rule.without_thresholds()):
            raise EexitError(
                f"{self.run.folder} does not store its method, and designing it again gives another "
                "predictor than the run's. Recalibrate it with `eexit certify RUN --data.path ...`, and use "
                "the new run."
            )
        return method

    def calibrate(self, outputs: EngineOutputs) -> CalibratedEngine:
        return calibrate_engine(self.method, outputs, self.run.label_names, Origin(scope=self.scope))

    def calibrate_planned(self, planned: Sequence[Planned], batch_size: int) -> list[CalibratedEngine]:
        return [self.calibrate(each) for each in engine_outputs(self.model, planned, self.rows, batch_size)]


def add_engines(
    run: str | Path,
    engines: Sequence[str],
    out: str | Path,
    *,
    data: DataSettings | None = None,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
) -> run_folder.Run:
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
    run_folder.check_out(folder)
    old = run_folder.open_run(run)
    check_is_classifier(old)
    names = [name for name in dict.fromkeys(engines) if engine_key(name, target.type) != old.certificate.key]
    if not names:
        raise EexitError(f"--engines adds nothing: the run's own threshold is for {old.certificate.key}.")
    planned = [plan_engine(name, target) for name in names]
    same = SameRows(old, load_model(old, target, backbone), data)
    added = same.calibrate_planned(planned, batch_size)
    with run_folder.sole_writer(folder):
        run_folder.begin(folder)
        write_copy(folder, same, added)
    return run_folder.open_run(folder)


def check_is_classifier(run: run_folder.Run) -> None:
    if read_description(run).get("task") == "language_model":
        raise EexitError(f"{run.folder} holds a language model, which runs on the eager engine only.")
    if isinstance(run.rule, StochasticRule):
        raise EexitError(f"{run.folder} is a run of `eexit bound`, whose bound is for one engine only.")


def write_copy(folder: Path, same: SameRows, added: Sequence[CalibratedEngine]) -> None:
    old = same.run
    for name in COPIED:
        if (old.folder / name).exists():
            with atomic(folder / name) as scratch:
                shutil.copyfile(old.folder / name, scratch)
    claims = {claim.key: claim for claim in (*old.certificate.engines, *(each.claim for each in added))}
    certificate = old.certificate.model_copy(
        update={"engines": tuple(claims.values()), "format_version": FORMAT_VERSION}
    )
    rules, metrics = dict(old.engines) | {each.claim.key: each.rule for each in added}, old.metrics
    metrics["engines"] = metrics.get("engines", {}) | {each.claim.key: each.metrics for each in added}
    config, shown = old.config | {"data": plain(asdict(same.own.settings))}, []
    if "test" in same.rows:
        picked = examples(old.rule, same.stored["test"].main, old.label_names, config.get("examples", 0))
        shown = example_blocks(picked, main_rows(same.rows["test"]).inputs)
    run_folder.write_rule(folder, old.rule, old.label_names, old.settings, rules, same.method)
    write_text(folder / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    write_text(folder / run_folder.METRICS, to_json(metrics))
    write_text(folder / run_folder.REPORT, run_page(certificate, metrics, old.diagnostics, shown))
    run_folder.seal(folder, certificate)
