"""Classifiers of texts, pairs and images, and their exports."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import FITTED, seen_in
from eexit.data.rows import LabelledRows
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.methods import method_type
from eexit.methods.search import check_method
from eexit.models.flops import with_latency
from eexit.models.outputs import exit_outputs, report_truncated
from eexit.run import DEFAULT_ENGINE
from eexit.run.certificate import LOGITS
from eexit.run.folder import RowHashes, Run
from eexit.run.logits import read_outputs
from eexit.run.models import copy_model, load_model, save_detectors
from eexit.serving.engines.choice import start_engine
from eexit.serving.engines.eager import EagerEngine
from eexit.tasks import Evidence, Fit, Request, Task
from eexit.tasks.classification.engines import (
    announce_cpu_pass,
    check_engines,
    engine_outputs,
    inherited_engines,
    plan_engines,
)
from eexit.tasks.classification.out_of_scope import (
    redo_detectors,
    strange_halves,
    unseen_examples,
    with_examples,
)
from eexit.tasks.classification.reference import reference_name, time_rule, with_reference
from eexit.tasks.classification.rows import StoredRoles, fitted_roles, fresh_roles, other_rows
from eexit.tasks.scope import for_promise, fresh_scope, main_rows, vouched_clusters

if TYPE_CHECKING:
    from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")


class Classification(Task):
    def start_fit(self, request: Request, trainers: "Trainers") -> Fit:
        from eexit.tasks.classification.fit import ClassifierFit  # It imports Lightning.
        from eexit.tasks.classification.speedup import SpeedupFit

        return (SpeedupFit if request.method.follows_model else ClassifierFit).on_data(request, trainers)

    def recalibration_evidence(self, run: Run, request: Request) -> Evidence:
        data, settings, device = request.data, request.method, choose_device(request.device)
        announce(device)
        names = inherited_engines(run, device) if request.engines is None else request.engines
        planned = plan_engines(names, device, request.cpu_threshold)
        vouched_clusters(run, data)
        if settings.follows_model and not (
            run.description.get("keep_head") and run.certificate.frozen_backbone
        ):
            raise EexitError(
                f"{run.folder} does not hold a classifier of yours, unchanged, to agree with. Use "
                "`eexit speedup`."
            )
        offered = fresh_roles(run, data, settings.follows_model)
        model = load_model(run, device, request.backbone)
        # Reading every image again costs too much, unless the run lacks the hashes of its pixels.
        fitted = None if model.kind == "image" and run.hashes.seen else fitted_roles(run)
        rows, scope, seen = fresh_scope(run, offered, model, data, settings.tolerance, fitted)
        outputs = {
            role: each for role, each in read_outputs(run.folder / LOGITS)[0].items() if role in FITTED
        }
        tests_scope = method_type(settings.method).tests_scope(settings)
        check_engines(planned, tests_scope)
        fitting, measuring = strange_halves(data, run.columns, tests_scope, model, rows)
        seen = with_examples(seen, fitting)
        outputs = redo_detectors(run, model, outputs, settings, fitting, request.batch_size)
        length = run.description["backbone"].get("text", {}).get("max_length")
        kept = reference_name("the checkpoint whose head this run keeps", length)
        outputs, scope = for_promise(outputs, scope, settings, kept)
        calibration = main_rows(rows["calibration"])
        has_groups = all(each.groups is not None for each in rows.values())
        check_method(
            settings,
            len(model.path_depths()),
            len(outputs.get("design", ())),
            len(calibration),
            has_groups,
            model.path_depths(),
            bool(model.first_pass),
        )
        announce_cpu_pass(planned, model, rows["calibration"])
        if settings.follows_model:
            rows = {
                role: with_reference(model, each, role, request.batch_size) for role, each in rows.items()
            }
        outputs |= {role: exit_outputs(model, each, role, request.batch_size) for role, each in rows.items()}
        if settings.needs_timing and "design" in outputs:
            # The design rows may be gone, and the fresh rows may influence no choice.
            timed = fitted.rows["design"].inputs if fitted else probe_inputs(model.kind)
            outputs["design"] = with_latency(outputs["design"], model, timed)
        columns = replace(
            run.columns, group=data.given("group_column") or run.columns.group, cluster=scope.cluster_column
        )
        known, test_inputs = run.hashes, main_rows(rows["test"]).inputs if "test" in rows else None

        def save(folder: Path) -> None:
            copy_model(run, folder, columns=asdict(columns))
            save_detectors(folder, model)

        return Evidence(
            kind="classifier",
            outputs=outputs,
            label_names=run.label_names,
            arithmetic=EagerEngine.arithmetic(device),
            scope=scope,
            known_rows=RowHashes(
                {"train": known.keys["train"]}, seen | {"calibration": seen_in(calibration)}, known.clusters
            ),
            engines=engine_outputs(model, planned, rows, request.batch_size),
            test_inputs=test_inputs,
            frozen_backbone=run.certificate.frozen_backbone and model.settings.keep_head,
            time_rule=partial(time_rule, model, test_inputs) if test_inputs else None,
            strange=exit_outputs(model, measuring, "strange", request.batch_size) if measuring else None,
            save_model=save,
        )

    def test_evidence(self, run: Run, request: Request, own_rows: bool) -> tuple[Run, Evidence]:
        stored = read_outputs(run.folder / LOGITS)[0]
        needed = request.engine != DEFAULT_ENGINE
        examples = unseen_examples(run, request.data)
        rows = (
            own_test_rows(run, stored, needed or bool(examples))
            if own_rows
            else other_rows(run, request.data)
        )
        seen, strange = {}, None
        if rows is None:
            if "test" not in stored:
                advice = " Give some with --data.path." if run.has_model else ""
                raise EexitError(f"{run.folder} has no test rows.{advice}")
            announce(torch.device("cpu"))
            served, test = run, stored["test"]
        else:
            served, engine = start_engine(run, request.engine, request.device, request.backbone)
            if needed:
                report_truncated(engine.count_truncated(rows.inputs), "test")
            if run.rule.follows_model and not own_rows:
                rows = with_reference(engine.float32_model(run), rows, "test", request.batch_size)
            outputs_of = partial(
                exit_outputs,
                engine.model,
                batch_size=request.batch_size,
                engine=engine.outputs if needed else None,
            )
            test = outputs_of(rows, "test")
            strange = outputs_of(examples, "strange") if examples else None
            seen = {"test": engine.model.input_keys(main_rows(rows).inputs)} if run.hashes.seen else {}
        outputs = {"calibration": stored["calibration"], "test": test}
        known = RowHashes({}, seen)
        return served, Evidence(
            outputs=outputs,
            label_names=run.label_names,
            arithmetic=served.certificate,
            known_rows=known,
            strange=strange,
        )


def own_test_rows(run: Run, stored: dict[str, ExitOutputs], needed: bool) -> LabelledRows | None:
    """The test rows from where the run found them, or None if the stored logits must and can stand in."""
    if not needed and not (run.has_model and "test" in stored):
        return None
    try:
        return StoredRoles(run, stored).role("test")
    except EexitError as error:
        if needed:
            raise
        logger.warning("Using the stored test logits. %s", error)
        return None
