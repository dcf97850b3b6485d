"""`eexit.bound`: its options, its rows, and its fit of a prior and a posterior."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eexit.bounds.results import Complexity
from eexit.bounds.valid import pac_bayes_price
from eexit.config import Settings, check_range, with_options
from eexit.conformal.outputs import ExitOutputs
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import FITTED, one_of_each, seen_in
from eexit.data.roles import with_labels_of
from eexit.data.rows import LabelledRows, Roles
from eexit.errors import EexitError
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.methods.search import inherited_settings
from eexit.methods.settings import MethodSettings
from eexit.methods.stochastic import WeightNoise
from eexit.models.backbone import Backbone, ModelSettings
from eexit.models.heads import cascade_share, fix_input_length
from eexit.models.model import MultiExitModel
from eexit.pac_bayes.posterior import BoundTraining, Posterior
from eexit.pac_bayes.thresholds import ThresholdGrid, check_supported, pac_bayes_bound
from eexit.pipeline.engines import Recalibrator
from eexit.pipeline.fit import SCHEDULE_OPTIONS, run_fit
from eexit.records import Bound, Claim
from eexit.run.certificate import CONFIG
from eexit.run.folder import Run, open_run
from eexit.run.models import load_model
from eexit.run.writing import check_out
from eexit.tasks import EXAMPLES, Evidence, Request
from eexit.tasks.classification.fit import ClassifierFit, check_fits
from eexit.tasks.classification.rows import data_of
from eexit.tasks.scope import main_rows, with_seen
from eexit.training.settings import TrainingSettings
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

LEAST_ROWS = 8


@dataclass
class BoundSettings(Settings):
    """The prior and the posterior. Choose them before seeing the bound: it does not pay for a second try.

    Args:
        prior_share: The share of the train rows that fit the prior. The others give the bound.
        noise: The standard deviation that the drawn weights give a head's logits.
        steps: Steps of training on the bound.
        draws: Draws of the weights over all rows, to estimate the posterior's error.
    """

    prefix = "--bound."

    prior_share: float = 0.5
    noise: float = 0.3
    steps: int = 200
    draws: int = 100_000

    def check(self) -> None:
        if not 0 < self.prior_share < 1:
            raise EexitError(
                f"--bound.prior_share must lie strictly between 0 and 1; got {self.prior_share}."
            )
        check_range("--bound.noise", self.noise, 0.001, 10)
        check_range("--bound.steps", self.steps, 0)
        check_range("--bound.draws", self.draws, 1)

    def draws_each(self, rows: int) -> int:
        return math.ceil(self.draws / rows)


def options_of(run: Run) -> dict[str, Any]:
    """The options that fitted the run, which must have a frozen backbone."""
    if run.kind == "language_model":
        raise EexitError(
            f"{run.folder} holds a language model, and the bound is for classifiers. Its own bounds on the "
            "next token's error are in its metrics.json."
        )
    if not run.certificate.frozen_backbone:
        raise EexitError(
            f"{run.folder} is not a run that `eexit fit` wrote with a frozen backbone. The bound needs one, "
            "since its prior must not have seen the train rows. Fit with --training.regime frozen."
        )
    options = run.origin.options
    if not {"data", "model", "training", "trainer", "seed_everything"} <= options.keys():
        raise EexitError(f"{run.folder / CONFIG} lacks the run's settings. Restore it, or fit again.")
    return options


def own_roles(same: Recalibrator) -> Roles:
    """The run's four roles, with its label list and the samples of its held-out roles."""
    run, dealt, rows = same.run, same.own.roles, dict(same.rows)
    places = {name: place for place, name in enumerate(run.label_names)}
    in_run = torch.tensor([places.get(name, UNSEEN) for name in dealt.label_names])
    for role in FITTED:
        fitted = with_seen(same.model, same.own.fitted(role))
        rows[role] = replace(fitted, labels=in_run[fitted.labels])
    if run.certificate.repeats == "copies" and rows["train"].clusters is None:
        rows["train"] = replace(rows["train"], clusters=rows["train"].seen)
    return replace(dealt, rows=rows, label_names=run.label_names)


def copies_sample(
    rows: LabelledRows, prior: LabelledRows, design: LabelledRows, repeats: str
) -> tuple[torch.Tensor, int]:
    """Which of the bound's rows count if repeats are copies, and how many more have an input of the prior."""
    if repeats != "unknown":
        return torch.ones(len(rows), dtype=torch.bool), 0
    chosen = one_of_each(seen_in(rows, prior), 0)[: len(rows)]
    leaked = torch.isin(seen_in(rows), seen_in(prior, design))
    return chosen & ~leaked, int((chosen & leaked).sum())


def split_train(train: LabelledRows, prior_share: float) -> tuple[LabelledRows, LabelledRows]:
    """The prior's rows and the bound's. A cluster goes whole to the prior, or gives the bound one row."""
    units = independent_rows(train)
    size = round(prior_share * len(units))
    if min(size, len(units) - size) < LEAST_ROWS:
        raise EexitError(
            f"--bound.prior_share {prior_share} leaves {size} of {len(units)} independent train rows for the "
            f"prior, and the prior and the bound need {LEAST_ROWS} each. Change it, or fit on more rows."
        )
    prior = units[:size]
    if train.clusters is not None:
        prior = torch.isin(train.clusters, train.clusters[prior]).nonzero()[:, 0]
    return train.select(prior), train.select(units[size:])


def independent_rows(train: LabelledRows) -> torch.Tensor:
    """In random order, like the role. A cluster's first row is a random one, but large ones come early."""
    if train.clusters is None:
        return torch.arange(len(train))
    first = np.unique(train.clusters.numpy(), return_index=True)[1]
    return torch.from_numpy(np.random.RandomState(0).permutation(first))


def bound(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: BoundSettings | None = None,
    *,
    cache: str | Path | None = None,
    trainer: Mapping[str, Any] | None = None,
    backbone: Backbone | None = None,
    cpu_threshold: bool = True,
    **options: Any,
) -> Run:
    """Write a new run with the same backbone and roles, new stochastic heads, and a bound on their error.

    Args:
        run: A run that `fit` wrote with a frozen backbone. Its data must still be where it was.
        out: The new run folder.
        settings: The prior and the posterior.
        cache: Where frozen features are kept; by default where the run kept them.
        trainer: Arguments for the Trainer that fits the prior, on one device; by default the run's epochs.
        backbone: The run's backbone, if it was built on one of your own.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        options: Changes to `settings`, or to the run's method settings, such as `delta=0.01`.
    """
    folder = Path(out).expanduser()
    check_out(folder)
    old = open_run(run)
    recorded = options_of(old)
    own = with_options(BoundSettings.of(settings), options)
    request = Request(
        data=replace(data_of(old), strange=None),
        method=inherited_settings(old.settings, options),
        model=ModelSettings(dropout=recorded["model"]["dropout"]),
        training=TrainingSettings.of(recorded["training"] | {"regime": "frozen", "solve_heads": False}),
        backbone=backbone,
        seed=int(recorded["seed_everything"]),
        cache=cache or recorded.get("cache"),
        cpu_threshold=cpu_threshold,
        examples=recorded.get("examples", EXAMPLES),
    )
    check_supported(request.method)
    schedule = {name: value for name, value in recorded["trainer"].items() if name in SCHEDULE_OPTIONS}
    trainers = Trainers(folder, schedule | dict(trainer or {}) | {"devices": 1})
    return run_fit(trainers, partial(PosteriorFit, old, own, request, trainers), "bound")


class PosteriorFit(ClassifierFit):
    """Some train rows fit the prior's mean, as they would any heads. The others train the posterior."""

    def __init__(self, run: Run, settings: BoundSettings, request: Request, trainers: Trainers) -> None:
        self.source = run
        self.settings = settings
        same = Recalibrator(run, load_model(run, "cpu", request.backbone))
        roles = own_roles(same)
        roles = with_labels_of(
            roles, split_train(roles.rows["train"], settings.prior_share)[0], roles.rows["design"]
        )
        prior, self.bound_rows = split_train(roles.rows["train"], settings.prior_share)
        model = new_heads(same.model, request.model.dropout, roles, request.seed)
        check_fits(request.method, model, roles)
        super().__init__(replace(request, model=model.settings), trainers, model, roles, same.scope)
        self.job = replace(self.job, train=prior)
        logger.info("%d train rows fit the prior, and %d give the bound.", len(prior), len(self.bound_rows))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": "bound"}

    def options(self) -> dict[str, Any]:
        return {"run": str(self.source.folder.resolve()), "bound": asdict(self.settings)}

    def score(self) -> Evidence:
        """The model holds the prior's mean, and is left with the posterior's."""
        method, rows, heads = self.request.method, self.bound_rows, self.model.heads
        assert self.features is not None
        noise = WeightNoise(scale=self.settings.noise, share=cascade_share(heads), seed=method.draw_seed)
        design = self.outputs_of(self.job.design, "design")
        grid = ThresholdGrid.on_prior(method, design, noise, len(main_rows(self.roles.rows["calibration"])))
        posterior = Posterior(heads, self.settings.noise)
        self.features.fill(self.model, rows, "bound", self.request.training.eval_batch_size)
        logger.info("Training the posterior on its bound.")
        price = pac_bayes_price(len(rows), method.delta, len(grid.thresholds))
        BoundTraining(posterior, grid.provisional, rows, self.features, price).run(
            self.settings.steps, self.request.seed
        )
        second, leaked = copies_sample(rows, self.job.train, self.job.design, self.scope.repeats)
        prove = partial(
            pac_bayes_bound,
            rows=self.outputs_of(rows, "bound"),
            second=second,
            kl=float(posterior.kl().detach()),
            candidates=len(grid.thresholds),
            draws=self.settings.draws_each(len(rows)),
            leaked=leaked,
        )
        parts: dict[str, Any] = vars(super().score()) | {"frozen_backbone": False, "complexity": Complexity()}
        return PosteriorEvidence(**parts, grid=grid, prove=prove)


@dataclass(frozen=True, kw_only=True)
class PosteriorEvidence(Evidence):
    """The outputs are those of the posterior's mean. The method was designed on the prior."""

    grid: ThresholdGrid
    prove: Callable[..., Bound]

    def design(self, settings: MethodSettings) -> Method:
        return self.grid.method

    def calibrate(self, method: Method, calibration: ExitOutputs, rounding: float) -> tuple[Rule, Claim]:
        return self.grid.calibrate(calibration, rounding)

    def bounds(self, rule: Rule, method: Method, delta: float) -> tuple[list[Bound], dict[str, Any]]:
        others, published = super().bounds(rule, method, delta)
        return [self.prove(rule, delta=delta), *others], published


def new_heads(old: MultiExitModel, dropout: float, roles: Roles, seed: int) -> MultiExitModel:
    """The run's heads and their feature scaling have seen every train row, so only their shape is kept."""
    if old.settings.keep_head:
        raise EexitError("The bound is for heads that eexit trains, and this run keeps its checkpoint's own.")
    if old.attention:
        logger.info("The new heads use fixed pooling, since the bound works on cached features.")
    if old.first_pass:
        logger.warning("The new run has no first pass. --schedule and --policy count its exits without one.")
    torch.manual_seed(seed)
    settings = ModelSettings(exits=list(old.depths), head=old.settings.head, dropout=dropout, merge_tokens=0)
    model = MultiExitModel(old.backbone, settings, len(roles.label_names), old.kind)
    fix_input_length(model.heads)
    return model
