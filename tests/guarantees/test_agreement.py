"""The promise of agreement over many calibration draws, each judged on the whole population."""

import math
from dataclasses import replace

import pytest
import torch
from scipy.stats import binom

from eexit.conformal.outputs import LEAKED, MAIN, SECOND
from eexit.conformal.ranks import conformal_rank
from eexit.methods.agreement import Agreement, Gate, against_last_exit
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from tests.guarantees.synthetic import decide, outputs_of

DRAWS, ROWS, LEVEL, DELTA = 150, 300, 0.95, 0.1
MOST_FAILURES = binom.ppf(0.999, DRAWS, DELTA)
RARE = 2


def population(n, seed, ties=False, drift=0.0, noise=(2.5, 1.5, 0.7)):
    """Exits that see the model's logits through less and less noise, and underrate a rare class.

    On a share `drift` of the rows, the reference differs from the last exit.
    """
    generator = torch.Generator().manual_seed(seed)
    final = 2 * torch.randn(n, 1, 3, generator=generator) - torch.tensor([0, 0, 1.5])
    spread = torch.tensor([*noise, 0.0])[:, None]
    logits = final + spread * (
        torch.randn(n, len(spread), 3, generator=generator) - torch.tensor([0, 0, 0.7])
    )
    logits = (logits / 3).round() if ties else logits
    differs = torch.rand(n, generator=generator) < drift
    return outputs_of(logits, (logits[:, -1].argmax(-1) + differs) % 3)


def designed(design, **options):
    settings = MethodSettings(delta=DELTA).updated(**options or {"agreement": LEVEL})
    return design_method(settings, design, design.n_exits, ROWS)


def failures(method, everyone, holds):
    """How many draws give a certificate that `holds` finds false, from the labels returned to everyone."""
    generator, count = torch.Generator().manual_seed(0), 0
    for _ in range(DRAWS):
        rows = torch.randint(len(everyone), (ROWS,), generator=generator)
        sample = outputs_of(everyone.logits[rows], everyone.labels[rows])
        truths = None if everyone.truths is None else everyone.truths[rows]
        rule, claim = method.certify(replace(sample, truths=truths))
        count += claim.certified and not holds(decide(rule, everyone).label)
    return count


def as_variant(method, variant):
    return variant(**vars(method))


def agreeing(everyone, among=slice(None)):
    return lambda labels: (labels == everyone.labels)[among].double().mean() >= LEVEL


class OnAverage(Agreement):
    def rank(self, n):
        return conformal_rank(n, self.settings.tolerance)


class LeavesAtTies(Agreement):
    def calibrate(self, calibration):
        rule, claim = super().calibrate(calibration)
        return rule.with_fields({"threshold": rule.threshold - 1e-9}), claim


class AgainstItself(Agreement):
    def calibrate(self, calibration):
        return super().calibrate(against_last_exit(calibration))


@pytest.mark.parametrize(
    ("conditions", "broken"),
    [({}, OnAverage), ({"ties": True}, LeavesAtTies), ({"drift": 0.025}, AgainstItself)],
)
def test_the_promise_holds_and_a_broken_variant_is_rejected(conditions, broken):
    everyone, method = population(4000, 1, **conditions), designed(population(500, 2, **conditions))
    if conditions.get("ties"):  # Gates that carry nothing over leave few distinct confidences.
        method = replace(method, gates=(Gate(),) * len(method.gates))
    assert failures(method, everyone, agreeing(everyone)) <= MOST_FAILURES
    assert failures(as_variant(method, broken), everyone, agreeing(everyone)) > MOST_FAILURES


def test_a_rare_class_hides_in_the_average_unless_it_is_named():
    everyone, design = population(4000, 1), population(500, 2)
    rare = agreeing(everyone, everyone.labels == RARE)
    named = designed(design, agreement=LEVEL, classes=[str(RARE)])
    assert (
        failures(named, everyone, lambda labels: rare(labels) and agreeing(everyone)(labels)) <= MOST_FAILURES
    )
    assert failures(designed(design), everyone, rare) > DRAWS / 2


def test_accuracy_lost_stays_within_its_limit_and_rows_that_the_model_gets_wrong_are_free():
    def labelled(outputs):
        wrong = torch.rand(len(outputs), generator=torch.Generator().manual_seed(3)) < 0.3
        return replace(outputs, truths=(outputs.labels + wrong) % 3)

    everyone, design = labelled(population(4000, 1)), labelled(population(500, 2))
    method = designed(design, max_accuracy_loss=1 - LEVEL)

    def little_is_lost(labels):
        """Without counting the rows that are gained."""
        return (
            (everyone.labels == everyone.truths) & (labels != everyone.truths)
        ).double().mean() <= 1 - LEVEL

    assert failures(method, everyone, little_is_lost) <= MOST_FAILURES
    assert method.certify(everyone)[0].threshold < designed(design).certify(everyone)[0].threshold


def test_the_threshold_is_the_lowest_that_the_binomial_test_passes():
    method, rows = designed(population(500, 2)), population(ROWS, 4)
    rule, claim = method.certify(rows)
    allowed = max(misses for misses in range(ROWS) if binom.cdf(misses, ROWS, 1 - LEVEL) <= DELTA)

    def could_differ(threshold):
        """Rows that some gate would let leave with another label, found by stepping the rule."""
        trial, state, found = (
            rule.with_fields({"threshold": threshold}),
            {},
            torch.zeros(ROWS, dtype=torch.bool),
        )
        for position, exit_index in enumerate(rule.schedule):
            state, stop = trial.step(state, position, rows.logits[:, exit_index])
            found |= stop & (trial.answer(state).label != rows.labels)
        return int(found.sum())

    assert claim.details["allowed_misses"] == allowed == could_differ(rule.threshold)
    assert could_differ(rule.threshold - 1e-9) == allowed + 1


def test_rows_that_fitted_the_heads_count_as_disagreeing():
    method, rows = designed(population(500, 2)), population(ROWS, 4)
    marks = torch.full((ROWS,), MAIN | SECOND, dtype=torch.uint8)
    marks[:20] |= LEAKED
    rule, claim = method.certify(replace(rows, marks=marks))
    assert not claim.certified and rule.threshold == math.inf and "on 20 of the 300" in claim.statement


def test_exits_that_do_not_pay_are_dropped_and_the_run_says_so():
    assert designed(population(500, 2, noise=(1e3, 0.3, 1e3))).schedule == (1, 3)
    method = designed(population(500, 2, noise=(1e3,) * 3), agreement=0.99)
    rule, claim = method.certify(population(ROWS, 4, noise=(1e3,) * 3))
    assert rule.schedule == (3,) and claim.certified and "do not pay" in claim.warnings[0]


def test_rounding_cannot_let_a_row_leave_that_calibration_held_back():
    rows, rounding = population(2000, 4), 0.05
    rule = designed(population(500, 2)).certify(rows)[0]
    moved = replace(
        rows,
        logits=rows.logits
        + rounding * torch.rand(rows.logits.shape, generator=torch.Generator().manual_seed(0)),
    )
    assert (decide(rule, moved).exit < decide(rule, rows).exit).any()
    assert (decide(rule.widened(rounding), moved).exit >= decide(rule, rows).exit).all()
