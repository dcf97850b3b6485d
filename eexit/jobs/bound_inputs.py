"""What `eexit bound` takes from a finished run: its settings and its rows, and never its heads."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import yaml

from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import FITTED, one_of_each, seen_in
from eexit.data.rows import LabelledRows, Roles
from eexit.errors import EexitError
from eexit.jobs.add_engines import SameRows
from eexit.jobs.scope import with_seen
from eexit.methods.settings import check_range
from eexit.run.folder import CONFIG, Run
from eexit.runtime.decoder_loading import is_language_run

LEAST_ROWS = 8


@dataclass
class BoundSettings:
    """The prior and the posterior. Choose them before seeing the bound: it does not pay for a second try.

    Args:
        prior_share: The share of the train rows that fit the prior. The others give the bound.
        noise: The standard deviation that the drawn weights give a head's logits.
        steps: Steps of training on the bound.
        draws: Draws of the weights over all rows, to estimate the posterior's error.
    """

    prior_share: float = 0.5
    noise: float = 0.3
    steps: int = 200
    draws: int = 100_000

    def __post_init__(self) -> None:
        if not 0 < self.prior_share < 1:
            raise EexitError(
                f"--bound.prior_share must lie strictly between 0 and 1; got {self.prior_share}."
            )
        check_range("--bound.noise", self.noise, 0.001, 10)
        check_range("--bound.steps", self.steps, 0)
        check_range("--bound.draws", self.draws, 1)

    def draws_each(self, rows: int) -> int:
        return math.ceil(self.draws / rows)


def read_config(run: Run) -> dict[str, Any]:
    if is_language_run(run):
        raise EexitError(
            f"{run.folder} holds a language model, and the bound is for classifiers. Its own bounds on the "
            "next token's error are in its metrics.json."
        )
    if not run.certificate.frozen_backbone:
        raise EexitError(
            f"{run.folder} is not a run that `eexit fit` wrote with a frozen backbone. The bound needs one, "
            "since its prior must not have seen the train rows. Fit with --training.regime frozen."
        )
    try:
        config = yaml.safe_load((run.folder / CONFIG).read_bytes())
    except yaml.YAMLError as error:
        raise EexitError(f"{run.folder / CONFIG} is damaged. Restore it, or fit again.") from error
    if (
        not isinstance(config, dict)
        or not {"data", "model", "training", "trainer", "seed_everything"} <= config.keys()
    ):
        raise EexitError(f"{run.folder / CONFIG} lacks the run's settings. Restore it, or fit again.")
    return config


def own_roles(same: SameRows) -> Roles:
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
