"""A PAC-Bayes-kl bound from a frozen run's train rows, and the stochastic predictor that it is about."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from eexit.bounds.valid import pac_bayes_price
from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import FITTED, seen_in
from eexit.data.roles import with_labels_of
from eexit.data.rows import LabelledRows, Roles
from eexit.design import check_method
from eexit.devices import announce
from eexit.jobs.add_engines import SameRows
from eexit.jobs.bound_inputs import BoundSettings, copies_sample, own_roles, read_config, split_train
from eexit.jobs.certification import Assessment, Origin, assess_engine, assess_rule, write_config
from eexit.jobs.engine_outputs import Planned, announce_cpu_pass, engine_outputs, plan_engines
from eexit.jobs.fit import SCHEDULE_OPTIONS, cache_root, held_out_outputs, identity, train_outputs
from eexit.jobs.gibbs import Declared, check_supported, pac_bayes_bound
from eexit.jobs.recalibrate import inherited
from eexit.jobs.rows import clusters_of
from eexit.jobs.scope import main_rows
from eexit.jobs.training import Training
from eexit.methods.label_rules import calibration_choices
from eexit.methods.rounding import ROUNDING
from eexit.methods.stochastic import WeightNoise
from eexit.models import Backbone, ModelSettings, MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.models.output_layers import cascade_share, fix_input_length
from eexit.models.precision import ENGINE, PRECISION
from eexit.run import folder as run_folder
from eexit.run.certificate import Scope
from eexit.runtime.loading import load_model, save_model
from eexit.runtime.outputs import exit_outputs
from eexit.training.features import FeatureCache
from eexit.training.launchers import requeueing
from eexit.training.posterior import BoundTraining, Posterior
from eexit.training.settings import TrainingSettings
from eexit.training.stages import plan_stages
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")


def bound(
    run: str | Path,
    out: str | Path,
    settings: BoundSettings | None = None,
    *,
    cache: str | Path | None = None,
    trainer: Mapping[str, Any] | None = None,
    backbone: Backbone | None = None,
    cpu_threshold: bool = True,
    **options: Any,
) -> run_folder.Run:
    """Write a new run with the same backbone and roles, new stochastic heads, and a bound on their error.

    Args:
        run: A run that `fit` wrote with a frozen backbone. Its data must still be where it was.
        out: The new run folder.
        settings: The prior and the posterior.
        cache: Where frozen features are kept; by default where the run kept them.
        trainer: Arguments for the Trainer that fits the prior, on one device; by default the run's epochs.
        backbone: The run's backbone, if it was built on one of your own.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        options: Changes to the run's method settings, such as `delta=0.01`.
    """
    folder, settings = Path(out).expanduser(), settings or BoundSettings()
    run_folder.check_out(folder)
    old = run_folder.open_run(run)
    config, method = read_config(old), inherited(old.settings, options)
    check_supported(method)
    schedule = {name: value for name, value in config["trainer"].items() if name in SCHEDULE_OPTIONS}
    trainers = Trainers(folder, schedule | dict(trainer or {}) | {"devices": 1})
    announce(trainers.device)
    planned = plan_engines([], trainers.device, cpu_threshold)
    same = SameRows(old, load_model(old, "cpu", backbone))
    roles = own_roles(same)
    roles = with_labels_of(
        roles, split_train(roles.rows["train"], settings.prior_share)[0], roles.rows["design"]
    )
    prior_rows, bound_rows = split_train(roles.rows["train"], settings.prior_share)
    seed = int(config["seed_everything"])
    training = TrainingSettings(**config["training"] | {"regime": "frozen"})
    model = new_heads(same.model, config["model"]["dropout"], roles, seed)
    design, n_calibration = roles.rows["design"], len(main_rows(roles.rows["calibration"]))
    check_method(method, len(model.depths), len(design), n_calibration, depths=model.depths)
    announce_cpu_pass(planned, model, roles.rows["calibration"])
    job = Training(model, FlopsModel(model), prior_rows, design, training, method, trainers, seed)
    sources = {"run": str(old.folder.resolve()), "bound": asdict(settings), "data": config["data"]}
    with requeueing(plugins=(), is_main=True), run_folder.sole_writer(folder):
        run_folder.begin(folder, identity(job) | {"command": "bound"})
        write_config(folder, method, **sources)
        logger.info("%d train rows fit the prior, and %d give the bound.", len(prior_rows), len(bound_rows))
        features = job.run(plan_stages(model, training)[0], cache_root(cache or config.get("cache")))
        assert features is not None
        assessment = assess_posterior(job, roles, bound_rows, features, settings, same.scope, planned)
        save_model(folder, model.cpu(), roles.columns)
        return assessment.save(folder)


def new_heads(old: MultiExitModel, dropout: float, roles: Roles, seed: int) -> MultiExitModel:
    """The run's heads and their feature scaling have seen every train row, so only their shape is kept."""
    if old.attention:
        logger.info("The new heads use fixed pooling, since the bound works on cached features.")
    torch.manual_seed(seed)
    settings = ModelSettings(exits=list(old.depths), head=old.settings.head, dropout=dropout)
    model = MultiExitModel(old.backbone, settings, len(roles.label_names), old.kind)
    fix_input_length(model.heads)
    return model


def assess_posterior(
    job: Training,
    roles: Roles,
    rows: LabelledRows,
    features: FeatureCache,
    settings: BoundSettings,
    scope: Scope,
    planned: Sequence[Planned] = (),
) -> Assessment:
    """The model holds the prior's mean, and is left with the posterior's. `rows` are the bound's."""
    model, method, batch_size = job.model.to(job.trainers.device), job.method, job.settings.eval_batch_size

    def outputs_of(some: LabelledRows, name: str) -> ExitOutputs:
        return exit_outputs(model, some, name, batch_size, features, job.flops)

    noise = WeightNoise(scale=settings.noise, share=cascade_share(model.heads), seed=method.draw_seed)
    declared = Declared.on_prior(
        method, outputs_of(job.design, "design"), noise, len(main_rows(roles.rows["calibration"]))
    )
    posterior, candidates = Posterior(model.heads, settings.noise), len(declared.thresholds)
    features.fill(model, rows, "bound", batch_size)
    logger.info("Training the posterior on its bound.")
    price = pac_bayes_price(len(rows), method.delta, candidates)
    BoundTraining(posterior, declared.provisional, rows, features, price).run(settings.steps, job.seed)

    train = roles.rows["train"]
    outputs = held_out_outputs(job, roles, features)
    features.fill(job.model, train, "train", job.settings.eval_batch_size)  # Clusters leave some unread.
    outputs["train"] = train_outputs(replace(job, train=train), features)
    rule, claim = declared.calibrate(outputs["calibration"], ROUNDING[PRECISION])
    second, leaked = copies_sample(rows, job.train, job.design, scope.repeats)
    kl, draws = float(posterior.kl().detach()), settings.draws_each(len(rows))
    found = pac_bayes_bound(
        rule, outputs_of(rows, "bound"), second, kl, candidates, draws, method.delta, leaked
    )
    clusters = clusters_of(train, job.design) if scope.cluster_column else None
    seen = {role: seen_in(roles.rows[role]) for role in FITTED}
    origin = Origin(ENGINE, PRECISION, train.keys, clusters=clusters, bounds=(found,), scope=scope, seen=seen)
    origin = replace(origin, device=job.trainers.device.type, rounding=ROUNDING[PRECISION])
    choices = calibration_choices(declared.method, model.n_labels)
    engines = []
    for each in engine_outputs(model, planned, roles.rows, batch_size, job.flops):
        calibration = each.outputs["calibration"]
        calibrated = declared.calibrate(calibration, ROUNDING[each.precision])
        engines.append(assess_engine(*calibrated, each, calibration, origin))
    return assess_rule(method, outputs, roles.label_names, origin, rule, claim, choices, engines)
