"""The whole job: data, roles, training, design, calibration, certificate, test."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import platformdirs
import torch
import yaml

from eexit import distributed
from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import seen_in
from eexit.data.roles import describe_roles, load_roles
from eexit.data.rows import ROLES, Roles
from eexit.data.settings import DataSettings
from eexit.design import check_method
from eexit.errors import EexitError
from eexit.files import fingerprint_value, plain, write_text
from eexit.jobs.certification import EXAMPLES, Origin, certify_outputs, selects_on_train
from eexit.jobs.engine_outputs import Planned, announce_cpu_pass, engine_outputs, plan_engines
from eexit.jobs.head_complexity import head_complexity
from eexit.jobs.rows import clusters_of
from eexit.jobs.scope import keep_apart, main_rows
from eexit.jobs.training import Training
from eexit.methods.rounding import ROUNDING
from eexit.methods.settings import MethodSettings
from eexit.models import Backbone, ModelSettings, MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.flops import FlopsModel
from eexit.models.precision import ENGINE, PRECISION
from eexit.models.storage import weights_fingerprint
from eexit.run import folder as run_folder
from eexit.run.certificate import Scope
from eexit.runtime.latency import timed
from eexit.runtime.loading import save_model
from eexit.runtime.outputs import exit_outputs, report_truncated
from eexit.training.features import FeatureCache
from eexit.training.settings import TrainingSettings
from eexit.training.stages import Stage, plan_stages
from eexit.training.tracking import publish, start_tracking
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

SCHEDULE_OPTIONS = ("max_epochs", "max_steps", "accumulate_grad_batches")
MEASURED_TRAIN_ROWS = 10_000
UNCACHED_TRAIN_ROWS = 1_000


def fit(
    out: str | Path,
    data: DataSettings,
    model: ModelSettings | None = None,
    training: TrainingSettings | None = None,
    method: MethodSettings | None = None,
    *,
    backbone: Backbone | None = None,
    trainer: Mapping[str, Any] | None = None,
    seed: int = 0,
    cache: str | Path | None = None,
    engines: Sequence[str] = (),
    cpu_threshold: bool = True,
    examples: int = EXAMPLES,
    config: dict[str, Any] | None = None,
) -> run_folder.Run:
    """Train, certify and test, resuming if `out` holds this job unfinished. Every process gets the run.

    Args:
        out: The run folder.
        data: The data and its roles.
        model: The backbone and its exits.
        training: The regime and the optimiser.
        method: What to certify.
        backbone: A backbone of your own, in place of `model.backbone`.
        trainer: Arguments for Lightning's Trainer.
        seed: Seeds the weights, the batches and dropout. The roles follow `data.seed`.
        cache: Where frozen features are kept; by default $EEXIT_CACHE, or else the user's cache folder.
        engines: Those to calibrate besides eager, each with its own threshold.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        examples: How many test rows report.html shows. With 0, the run holds none of your texts or images.
        config: What config.yaml and the loggers record; by default the plain values of these arguments.
    """
    folder, method = Path(out).expanduser(), method or MethodSettings()
    if not 0 <= seed < 2**32:
        raise EexitError(f"The seed must be from 0 to {2**32 - 1}; got {seed}.")
    if examples < 0:
        raise EexitError(f"--examples must be 0 or more; got {examples}.")
    trainers = Trainers(folder, trainer or {})
    planned = plan_engines(engines, trainers.device, cpu_threshold)
    with trainers.running():
        run_folder.check_out(folder)
        roles = load_roles(data)
        logger.info("%s", describe_roles(roles))
        distributed.check_same(lambda: [rows.keys.tolist() for rows in roles.rows.values()], "rows")
        method.check_rows(len(roles.rows["calibration"]))
        torch.manual_seed(seed)
        network, roles, scope = attach(model or ModelSettings(), backbone, roles, data, method)
        train, design, training = roles.rows["train"], roles.rows["design"], training or TrainingSettings()
        job = Training(network, FlopsModel(network), train, design, training, method, trainers, int(seed))
        stages = plan_stages(network, training)
        with trainers.writing(network, identity(job)):
            if trainers.is_main:
                given = {"engines": list(engines), "cpu_threshold": cpu_threshold, "examples": examples}
                record(job, data, given | (config or {}))
                announce_cpu_pass(planned, network, roles.rows["calibration"])
            run = train_and_certify(job, stages, roles, scope, cache_root(cache), planned, examples)
        run = trainers.shared_run(run)
    if trainers.is_main:
        publish(trainers.loggers, run)
    return run


def attach(
    settings: ModelSettings,
    backbone: Backbone | None,
    dealt: Roles,
    data: DataSettings,
    method: MethodSettings,
) -> tuple[MultiExitModel, Roles, Scope]:
    """The model with new heads, and the roles once the inputs that it sees as the same are kept apart."""
    backbone, kind = backbone or load_backbone(settings), dealt.columns.kind
    model = MultiExitModel(backbone, settings, len(dealt.label_names), kind)
    roles, scope = keep_apart(dealt, model, data, method.alpha)
    if roles.label_names != dealt.label_names:
        model = MultiExitModel(backbone, settings, len(roles.label_names), kind)
    sizes = (len(model.depths), len(roles.rows["design"]), len(main_rows(roles.rows["calibration"])))
    check_method(method, *sizes, has_groups=roles.columns.group is not None, depths=model.depths)
    return model, roles, scope


def record(job: Training, data: DataSettings, parsed: dict[str, Any]) -> None:
    """Write the options to config.yaml and the loggers, and say what will be cut from the texts."""
    trainer = {
        name: value for name, value in job.trainers.options.items() if isinstance(value, int | float | str)
    }
    groups = {
        "model": asdict(job.model.settings),
        "training": asdict(job.settings),
        "data": asdict(data.absolute()),
    }
    config = plain({"seed_everything": job.seed, "trainer": trainer} | asdict(job.method) | parsed | groups)
    write_text(
        job.trainers.folder / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    )
    start_tracking(job.trainers.loggers, config)
    for role, rows in (("train", job.train), ("design", job.design)):
        report_truncated(job.model.count_truncated(rows.inputs), role)


def train_and_certify(
    job: Training,
    stages: list[Stage],
    roles: Roles,
    scope: Scope,
    cache: Path,
    planned: Sequence[Planned],
    examples: int,
) -> run_folder.Run | None:
    folder, frozen = job.trainers.folder, not any(stage.trains_backbone for stage in stages)
    # A fine-tuned backbone's features serve this run alone.
    scratch = folder / run_folder.CHECKPOINTS / "features"
    for stage in stages:
        features = job.run(stage, cache if frozen else scratch)
    outputs = held_out_outputs(job, roles, features) | {"train": train_outputs(job, features)}
    engines = engine_outputs(job.model, planned, roles.rows, job.settings.eval_batch_size, job.flops)
    if not job.trainers.is_main:
        return None
    if job.method.max_latency is not None:
        outputs["design"] = timed(outputs["design"], job.model, job.design.inputs)
    complexity = head_complexity(job.model, job.train, features, job.settings.eval_batch_size)
    shutil.rmtree(scratch, ignore_errors=True)
    save_model(folder, job.model.cpu(), roles.columns)
    clusters = clusters_of(job.train, job.design)
    origin = Origin(
        ENGINE,
        PRECISION,
        job.train.keys,
        frozen,
        complexity,
        clusters,
        scope=scope,
        seen={role: seen_in(main_rows(rows)) for role, rows in roles.rows.items() if role != "test"},
        test_inputs=main_rows(roles.rows["test"]).inputs,
        examples=examples,
        device=job.trainers.device.type,
        engines=engines,
        rounding=ROUNDING[PRECISION],
    )
    return certify_outputs(folder, job.method, outputs, roles.label_names, origin)


def cache_root(cache: str | Path | None) -> Path:
    return Path(cache or os.environ.get("EEXIT_CACHE") or platformdirs.user_cache_path("eexit")).expanduser()


def train_outputs(job: Training, features: FeatureCache | None) -> ExitOutputs:
    """The train error is only reported, so a sample will do, unless these rows choose the threshold."""
    sample = MEASURED_TRAIN_ROWS if features else UNCACHED_TRAIN_ROWS
    size = len(job.train) if selects_on_train(job.method) else min(len(job.train), sample)
    rows = job.train.select(torch.arange(size))
    batch_size = job.settings.eval_batch_size
    return exit_outputs(
        job.model, rows, "train", batch_size, features, job.flops, workers=job.settings.workers
    )


def held_out_outputs(job: Training, roles: Roles, features: FeatureCache | None) -> dict[str, ExitOutputs]:
    """The one reading of the calibration rows, made with the final weights."""
    model, batch_size = job.model.to(job.trainers.device), job.settings.eval_batch_size
    outputs = {}
    for role in ROLES[1:]:
        if features is not None and role != "design":
            features.fill(model, roles.rows[role], role, batch_size)
        outputs[role] = exit_outputs(
            model, roles.rows[role], role, batch_size, features, job.flops, workers=job.settings.workers
        )
    return outputs


def identity(job: Training) -> dict[str, Any]:
    """All that a checkpoint depends on. If the roles moved, its weights may have seen calibration rows."""
    rows = [(role.keys.tolist(), role.labels.tolist()) for role in (job.train, job.design)]
    settings = {
        "model": asdict(replace(job.model.settings, backbone=None)),
        "training": asdict(
            replace(job.settings, workers=0, compile=False, eval_batch_size=TrainingSettings.eval_batch_size)
        ),
        "trainer": {name: job.trainers.options.get(name) for name in SCHEDULE_OPTIONS},
    }
    return {f"--{group}.{name}": value for group in settings for name, value in settings[group].items()} | {
        "--seed_everything": job.seed,
        "set of train and design rows": fingerprint_value([rows, job.model.n_labels]),
        "backbone": weights_fingerprint(job.model.backbone),
    }
