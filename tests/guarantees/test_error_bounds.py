"""Error bounds by simulation. Failure counts may reach the 99.9% point of their binomial law."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import binom, norm

from eexit.bounds.results import Complexity
from eexit.bounds.valid import clopper_pearson, pac_bayes_price
from eexit.conformal.outputs import Rows
from eexit.data.rows import LabelledRows
from eexit.methods.one_label import SignalRule
from eexit.methods.settings import MethodSettings
from eexit.methods.stochastic import StochasticRule, WeightNoise
from eexit.metrics.error_bounds import bound_errors
from eexit.models.heads import Heads, cascade_share, fix_input_length, make_head
from eexit.pac_bayes.posterior import BoundTraining, Posterior
from eexit.pac_bayes.thresholds import ThresholdGrid, pac_bayes_bound
from tests import tiny
from tests.guarantees.synthetic import covered, decide, outputs_of

DELTA, DRAWS = 0.2, 200
ALLOWED = binom.ppf(0.999, DRAWS, DELTA)


def sample(n, seed, risks, confidences=None):
    """Each exit errs with its own known chance, whatever its confidence. That is uniform unless given."""
    generator = torch.Generator().manual_seed(seed)
    top = 0.5 + torch.rand(n, len(risks), generator=generator) / 2
    top = top if confidences is None else confidences.expand(n, -1)
    wrong = torch.rand(n, len(risks), generator=generator) < torch.tensor(risks)
    logits = torch.stack([top.logit() * (1 - 2 * wrong.long()), torch.zeros_like(top)], -1)
    return outputs_of(logits, torch.zeros(n).long(), keys=torch.randint(2**62, (n,), generator=generator))


def held_out_bounds(rule, test):
    outputs = {"calibration": sample(2, 10**6, [0.5] * test.n_exits), "test": test}
    keys = {role: rows.rows.keys for role, rows in outputs.items()}
    return [b for b in bound_errors(rule, outputs, keys, None, Complexity(), DELTA)[0] if b.certified]


@pytest.mark.parametrize("copies", [1, 8])
def test_bounds_on_test_rows_hold_overall_and_at_all_exits_at_once(copies):
    """Half of the rows that reach an exit leave there. The broken variants skip a payment."""
    risks, rule = [0.4, 0.3, 0.2, 0.3], SignalRule(schedule=(0, 1, 2, 3), threshold=0.75)
    truth = {None: 0.4 / 2 + 0.3 / 4 + 0.2 / 8 + 0.3 / 8} | dict(enumerate(risks, 1))
    failures = Counter()
    for draw in range(DRAWS):
        rows = sample(200, draw, risks)
        rows = outputs_of(
            rows.logits.repeat(copies, 1, 1), rows.labels.repeat(copies), keys=rows.rows.keys.repeat(copies)
        )
        bounds = held_out_bounds(rule, rows)
        assert {bound.role for bound in bounds} == {"test"}
        failures.update({bound.name for bound in bounds if bound.value < truth[bound.exit]})
        by_exit = [(copies * b.details["errors"], copies * b.rows, truth[b.exit]) for b in bounds if b.exit]
        level = DELTA if copies == 1 else DELTA / 4
        failures["broken"] += any(clopper_pearson(errors, n, level) < risk for errors, n, risk in by_exit)
    assert failures.pop("broken") > ALLOWED >= max(failures.values())


def test_the_sound_form_of_algorithm_1_pays_for_its_candidates():
    """Each threshold sends every row to one exit. All have a risk of 0.3, so the best only looks better."""
    confidences = torch.linspace(0.55, 0.95, 9)
    options = {
        "signal": "confidence",
        "selection": "sound_bound",
        "candidates": (confidences - 0.01).tolist(),
    }
    settings, failures = (
        MethodSettings().updated(method="exit_rule", exit_rule=options, delta=DELTA),
        Counter(),
    )
    for draw in range(DRAWS):
        outputs = {"calibration": sample(60, draw, [0.3] * 9, confidences)}
        bounds = tiny.certificate_of(settings, outputs, "ab").bounds
        assert all(bound.certified for bound in bounds if bound.name in ("clopper_pearson", "equation_8"))
        failures.update({bound.name for bound in bounds if bound.certified and bound.value < 0.3})
        failures["broken"] += clopper_pearson(bounds[0].details["errors"], 60, DELTA) < 0.3
    assert failures.pop("broken") > ALLOWED >= max(failures.values(), default=0)


def test_pac_bayes_holds_for_a_posterior_that_overfits():
    """Inputs are unit vectors along one of 400 axes, so a linear head's risk is a sum over the axes.

    The prior leans to the likelier label. The broken variant leaves out the KL term.
    """
    axes, n, chance, failures = 400, 200, 0.55, Counter()
    inner = SignalRule(schedule=(0,), threshold=1)
    rule = StochasticRule(schedule=(0,), rule=inner, noise=WeightNoise(scale=0.5))
    prior = torch.tensor([0.1, 0]).repeat(axes, 1)
    for draw in range(DRAWS):
        generator = torch.Generator().manual_seed(draw)
        inputs = torch.randint(axes, (n,), generator=generator)
        labels = (torch.rand(n, generator=generator) > chance).long()
        mean = prior.index_add(0, inputs, 0.4 * (torch.eye(2)[labels] - 0.5) * 2)
        says_first = norm.cdf((mean[:, 0] - mean[:, 1]) / (0.5 * math.sqrt(2)))
        risk = (chance * (1 - says_first) + (1 - chance) * says_first).mean()
        rows = replace(outputs_of(mean[inputs, None], labels), rows=Rows(inputs))
        seeded = rule.model_copy(update={"noise": rule.noise.model_copy(update={"seed": draw})})
        for name, kl in {"sound": float((mean - prior).square().sum() / 0.5), "broken": 0}.items():
            bound = pac_bayes_bound(seeded, rows, torch.ones(n).bool(), kl, 1, 5, DELTA)
            failures[name] += int(bound.value < risk)
    assert failures["sound"] <= ALLOWED
    assert failures["broken"] > ALLOWED


def test_training_on_the_bound_lowers_it_and_both_guarantees_hold_for_the_served_rule():
    """The prior knows nothing. Rows are drawn from a pool, so the pool's error is the true risk."""
    torch.manual_seed(0)
    labels, draws, failures, coverage = torch.randint(3, (6000,)), 8, 0, []
    features = torch.randn(6000, 2, 4) + 2 * torch.eye(4)[labels][:, None]
    for draw in range(draws):
        heads = Heads([make_head("linear", 4, 3, 0.0, None) for _ in range(2)], [4, 4], chained=True)
        fix_input_length(heads)
        posterior, noise = (
            Posterior(heads, 0.5),
            WeightNoise(scale=0.5, share=cascade_share(heads), seed=draw),
        )

        def outputs(rows, heads=heads):
            logits = heads(features[rows].flatten(1)).detach()
            return outputs_of(logits, labels[rows], keys=torch.randint(2**62, rows.shape))

        design, calibration, own = torch.randint(6000, (3, 300))
        declared = ThresholdGrid.on_prior(MethodSettings(plain=True), outputs(design), noise, 300)
        rows, price = (
            LabelledRows([], labels[own], own, ""),
            pac_bayes_price(300, DELTA, len(declared.thresholds)),
        )
        BoundTraining(
            posterior, declared.provisional, rows, lambda keys: features[keys].flatten(1), price
        ).run(60, draw)
        rule, pool = declared.calibrate(outputs(calibration))[0], outputs(torch.arange(6000))
        kl = float(posterior.kl().detach())
        bound = pac_bayes_bound(
            rule, outputs(own), torch.ones(300).bool(), kl, len(declared.thresholds), 10, DELTA
        )
        assert rule.rule.threshold in declared.thresholds.tolist() and bound.value < 0.5
        failures += int(bound.value < (decide(rule, pool).label != labels).double().mean())
        coverage.append(covered(rule, pool).mean())
    assert failures <= binom.ppf(0.999, draws, DELTA) and sum(coverage) / draws > 0.885


def test_a_listed_threshold_leaves_room_for_rounding():
    """An input that is common in design and calibration puts its own score on the list."""
    generator = torch.Generator().manual_seed(0)
    rows = outputs_of(
        torch.randn(50, 2, 3, generator=generator), torch.randint(3, (50,), generator=generator)
    )
    declared = ThresholdGrid.on_prior(MethodSettings(plain=True), rows, WeightNoise(scale=0.5), 50)
    (exact, claim), roomy = declared.calibrate(rows), declared.calibrate(rows, 1e-3)[0]
    assert exact.rule.threshold == claim.details["conformal_threshold"] <= roomy.rule.threshold - 1e-3
    assert roomy.rule.threshold in declared.thresholds.tolist()
