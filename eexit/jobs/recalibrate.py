"""A new certificate for a run's model, from fresh labelled rows."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import seen_in
from eexit.data.rows import Columns, LabelledRows
from eexit.data.settings import DataSettings
from eexit.design import check_method, unread_options
from eexit.devices import announce, choose_device
from eexit.files import atomic, to_json, write_text
from eexit.inputs import probe_inputs
from eexit.jobs.certification import EXAMPLES, Origin, assess, write_config
from eexit.jobs.engine_outputs import announce_cpu_pass, engine_outputs, inherited_engines, plan_engines
from eexit.jobs.own_rows import fitted_roles, fresh_roles
from eexit.jobs.scope import fresh_scope, main_rows, vouched_clusters
from eexit.methods.rounding import ROUNDING
from eexit.methods.settings import MethodSettings
from eexit.models import Backbone
from eexit.models.precision import ENGINE, PRECISION
from eexit.run import folder as run_folder
from eexit.run.logits import read_outputs
from eexit.runtime.latency import timed
from eexit.runtime.loading import load_model, read_columns
from eexit.runtime.outputs import exit_outputs

logger = logging.getLogger("eexit")


def recalibrate_classifier(
    old: run_folder.Run,
    data: DataSettings,
    out: str | Path,
    *,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    engines: Sequence[str] | None = None,
    cpu_threshold: bool = True,
    examples: int = EXAMPLES,
    **options: Any,
) -> run_folder.Run:
    """The same model and design rows, calibrated on `data`. `eexit.recalibrate` describes the arguments."""
    folder, target = Path(out).expanduser(), choose_device(device)
    announce(target)
    names = inherited_engines(old, target) if engines is None else engines
    planned = plan_engines(names, target, cpu_threshold)
    settings, stored = inherited(old.settings, options), read_outputs(old.folder / run_folder.LOGITS)[0]
    vouched_clusters(old, data)
    offered = fresh_roles(old, data)
    model = load_model(old, device=target, backbone=backbone)
    # Reading every image again costs too much, unless the run lacks the hashes of its pixels.
    own = None if model.kind == "image" and old.seen_by_role() else fitted_roles(old)
    fresh, scope, seen = fresh_scope(old, offered, model, data, settings.alpha, own)
    outputs = {role: rows for role, rows in stored.items() if role in ("train", "design")}
    check_roles(settings, stored, fresh)
    announce_cpu_pass(planned, model, fresh["calibration"])
    outputs |= {role: exit_outputs(model, rows, role, batch_size) for role, rows in fresh.items()}
    if settings.max_latency is not None and "design" in outputs:
        # The design rows' inputs are not stored, and the fresh rows may influence no choice.
        outputs["design"] = timed(outputs["design"], model, probe_inputs(model.kind))
    columns = read_columns(old)
    columns = replace(
        columns,
        group=data.given("group_column") or columns.group,
        cluster=data.given("cluster_column") or columns.cluster,
    )
    train_keys, clusters = old.keys_by_role().get("train"), old.fitted_clusters()
    origin = Origin(
        ENGINE,
        PRECISION,
        train_keys,
        clusters=clusters,
        scope=scope,
        seen=seen | {"calibration": seen_in(main_rows(fresh["calibration"]))},
        test_inputs=main_rows(fresh["test"]).inputs if "test" in fresh else None,
        examples=examples,
        device=target.type,
        rounding=ROUNDING[PRECISION],
        engines=engine_outputs(model, planned, fresh, batch_size),
    )
    assessment = assess(settings, outputs, old.label_names, origin)
    with run_folder.sole_writer(folder):
        run_folder.begin(folder)
        copy_model(old, folder, columns)
        write_config(folder, settings, data=asdict(data.absolute()), examples=examples)
        return assessment.save(folder)


def inherited(settings: MethodSettings, options: dict[str, Any]) -> MethodSettings:
    """The run's settings under the new options, less those that only its former method read."""
    changed, defaults = settings.updated(**options), MethodSettings()
    if changed.method != settings.method:  # Only the signal means the same to both methods that read these.
        rule = asdict(defaults.exit_rule) | {"signal": settings.exit_rule.signal}
        changed = settings.updated(exit_rule=rule).updated(**options)
    stale = [name for name in unread_options(changed) if name not in options]
    return replace(changed, **{name: getattr(defaults, name) for name in stale})


def check_roles(
    settings: MethodSettings, stored: dict[str, ExitOutputs], fresh: dict[str, LabelledRows]
) -> None:
    depths, has_groups = stored["calibration"].costs.depths, all(r.groups is not None for r in fresh.values())
    check_method(
        settings,
        len(depths),
        len(stored.get("design", ())),
        len(main_rows(fresh["calibration"])),
        has_groups,
        depths,
    )


def copy_model(run: run_folder.Run, folder: Path, columns: Columns) -> None:
    """The new run remembers new group and cluster columns, so that later files are read by them."""
    for name in run_folder.MODEL_FILES:
        if name in run.certificate.fingerprints:
            with atomic(folder / name) as scratch:
                shutil.copyfile(run.folder / name, scratch)
    if columns != read_columns(run):
        description = run_folder.read_json(folder / run_folder.MODEL)
        description["columns"] = asdict(columns)
        write_text(folder / run_folder.MODEL, to_json(description))
