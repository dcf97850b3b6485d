"""The statistics of a PAC-Bayes-kl bound on a routed predictor that draws its weights.

The bound is about a rule that the bound's rows did not shape. So the rule is designed on the prior's logits,
and its threshold, which does depend on the posterior, comes from a list that is declared first and paid for.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from eexit.bounds.valid import MONTE_CARLO_SHARE, pac_bayes_kl
from eexit.conformal.draws import random_words
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods import METHODS, method_type
from eexit.methods.base import Claim
from eexit.methods.method import Method
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from eexit.methods.stochastic import StochasticRule, WeightNoise
from eexit.metrics.error_bounds import LOSS, describe_policy
from eexit.records import Bound

ASSUMES = "The train rows are independent draws, and the backbone was trained on none of them."


def check_supported(settings: MethodSettings) -> None:
    kind = method_type(settings.method)
    if not kind.one_threshold():
        names = [name for name, each in METHODS.items() if each.one_threshold()]
        raise EexitError(
            f"The bound cannot pay for the calibration of --method {settings.method}. "
            f"Give --method with one of: {', '.join(names)}."
        )
    if settings.out_of_scope:
        raise EexitError("The bound does not cover an out-of-scope test. Give --out_of_scope false.")
    if kind.needs_train(settings):
        raise EexitError("Here --exit_rule.selection must be fixed, validation or sound_bound.")


@dataclass(frozen=True)
class ThresholdGrid:
    """The thresholds that are declared on the prior, with all of the predictor but its posterior."""

    method: Method
    noise: WeightNoise
    thresholds: Tensor
    """Rising."""
    provisional: StochasticRule
    """With the prior's threshold on the design rows, to route by while the posterior trains."""

    @classmethod
    def on_prior(
        cls, settings: MethodSettings, design: ExitOutputs, noise: WeightNoise, n_calibration: int
    ) -> Self:
        """`design` has the logits of the prior's mean."""
        check_supported(settings)
        drawn = noise.drawn(design)
        method = design_method(settings, drawn, drawn.n_exits, n_calibration).scaled(drawn)
        rule = method.completed(method.calibrate(drawn)[0])
        provisional = StochasticRule.model_validate({"schedule": rule.schedule, "rule": rule, "noise": noise})
        return cls(method, noise, method.threshold_grid(drawn).unique(), provisional)

    def calibrate(self, calibration: ExitOutputs, rounding: float = 0.0) -> tuple[StochasticRule, Claim]:
        """A signal's threshold is on the list already. A path's is rounded up, which only adds labels.

        The room for rounding is added first, since the served threshold must be on the list.
        """
        rule, claim = self.method.certify(self.noise.drawn(calibration))
        listed = float(self.thresholds[self.thresholds >= rule.widened(rounding)["threshold"]][0])
        served = self.provisional.rule.model_copy(update={"threshold": listed})
        if served != rule.model_copy(update={"threshold": listed}):
            raise RuntimeError("Calibration changed more of the rule than its threshold.")
        if rule.gives_sets:
            details = claim.details | {"conformal_threshold": rule["threshold"]}
            claim = claim.model_copy(update={"threshold": listed, "details": details})
        return self.provisional.model_copy(update={"rule": served}), claim


def drawn_errors(rule: StochasticRule, draws: int, chunk: Chunk) -> Tensor:
    """[rows]: the share of `draws` independent draws under which the label is wrong."""
    wrong = torch.zeros(len(chunk.labels), dtype=torch.float64)
    for words in random_words(chunk.rows.keys, rule.noise.seed, "monte carlo", draws).T:
        wrong += (
            route(rule, chunk.logits, Rows(torch.from_numpy(words.astype("int64")))).label != chunk.labels
        )
    return wrong / draws


def pac_bayes_bound(
    rule: StochasticRule,
    rows: ExitOutputs,
    second: Tensor,
    kl: float,
    candidates: int,
    draws: int,
    delta: float,
    leaked: int = 0,
) -> Bound:
    """The larger of the bounds on all of `rows`, which has the posterior mean's logits, and on `second`.

    That is the sample for repeats that are copies. Its `leaked` further rows fitted the prior, and count as
    errors.
    """
    numbered = replace(rows, rows=Rows(torch.arange(len(rows))))  # Equal inputs must get their own draws.
    errors = numbered.gather(partial(drawn_errors, rule, draws))
    value, n, error = max(
        (
            pac_bayes_kl(float(part.mean()), len(part), draws, kl, delta, candidates),
            len(part),
            float(part.mean()),
        )
        for part in (errors, torch.cat([errors[second], errors.new_ones(leaked)]))
    )
    return Bound(
        name="pac_bayes_kl",
        role="train",
        value=value,
        certified=True,
        loss=f"{LOSS}, averaged over draws of the heads' output weights",
        rows=n,
        delta=delta,
        policy=describe_policy(rule.with_policy(fresh_draws=True)),
        details={
            "error": error,
            "kl": kl,
            "candidates": candidates,
            "draws": draws,
            "monte_carlo_delta": delta * MONTE_CARLO_SHARE,
            "assumes": ASSUMES,
        },
    )
