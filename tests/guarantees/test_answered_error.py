"""The error promise and the bound on the flag rate, on finite populations whose true rates are known."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from scipy.stats import binom

from eexit.conformal.outputs import LEAKED, MAIN, SECOND, Rows
from eexit.methods import out_of_scope, selective
from eexit.methods.confidence import LEVELS, Confidences, Gate
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from tests.guarantees.synthetic import outputs_of

ERROR, DELTA, DRAWS, ROWS, SIZE = 0.1, 0.1, 120, 400, 6000
MOST_FAILURES = binom.ppf(0.999, DRAWS, DELTA)
CHANCES = {
    "falling": lambda ease: 0.45 * (1 - ease) ** 2,
    "ties": lambda ease: 0.45 * (1 - ease) ** 2,
    "flat": lambda ease: torch.full_like(ease, 0.98 * ERROR),
    "surest_are_worst": lambda ease: torch.where(ease > 0.8, 0.2, 0.3 * (0.8 - ease)),
}
"""The chance of an error at each ease. Confidence rises with ease. Flagging lifts "flat" above the limit."""


@cache
def population(kind):
    """Two labels and three exits. Strange rows are the ones that are right, so flagging raises the error."""
    generator = torch.Generator().manual_seed(0)
    ease = torch.linspace(0, 1, SIZE)
    wrong = CHANCES[kind](ease).cumsum(0).floor().diff(prepend=torch.zeros(1)) > 0
    odds = ease[:, None] * torch.tensor([3.0, 5.0, 6.0]) + 0.3 * torch.rand(SIZE, 3, generator=generator)
    strangeness = torch.rand(SIZE, 1, generator=generator) * (1 - 0.3 * wrong[:, None]) * torch.ones(3)
    if kind == "ties":
        odds, strangeness = odds.ceil(), (20 * strangeness).round()
    outputs = outputs_of(torch.stack([odds, torch.zeros_like(odds)], -1), wrong.long())
    return replace(outputs, rows=Rows(outputs.rows.keys, strangeness=strangeness))


def draw(rows, n, seed):
    at = torch.randint(len(rows), (n,), generator=torch.Generator().manual_seed(seed))
    known = Rows(rows.rows.keys[at], strangeness=rows.rows.strangeness[at])
    return replace(rows, logits=rows.logits[at], labels=rows.labels[at], rows=known)


@cache
def method_for(kind, **options):
    settings = MethodSettings(**{"max_error": ERROR, "delta": DELTA, "flag_rate": 0.05} | options)
    design = draw(population(kind), ROWS, 10**6)
    return design_method(settings, design, 3, ROWS).with_scope_test(design)


def true_rates(rule, rows):
    """The share answered, the error among those, and the share flagged."""
    found = route(rule, rows.logits, rows.rows, scored=True)
    wrong = (found.label != rows.labels) & found.answered
    answered = int(found.answered.sum())
    return answered / len(rows), int(wrong.sum()) / max(1, answered), float(found.out_of_scope.float().mean())


def simulated(method, kind, served=lambda rule: rule):
    """For each draw of the calibration rows, the claim and then the true rates."""
    rows, known = population(kind), {}
    for seed in range(DRAWS):
        rule, claim = method.certify(draw(rows, ROWS, seed))
        if rule.threshold not in known:
            known[rule.threshold] = true_rates(served(rule), rows)
        yield claim, *known[rule.threshold]


def failures(draws):
    return sum(error > ERROR for _, _, error, _ in draws)


@pytest.mark.parametrize("kind", CHANCES)
def test_the_error_and_the_flag_rate_stay_within_their_bounds(kind):
    draws = list(simulated(method_for(kind), kind))
    assert failures(draws) <= MOST_FAILURES
    assert all(claim.certified == (share > 0) for claim, share, _, _ in draws)
    over = sum(flagged > claim.details["out_of_scope"]["flag_rate_bound"] for claim, _, _, flagged in draws)
    assert over <= MOST_FAILURES
    if kind in ("falling", "ties"):
        assert sum(share for _, share, _, _ in draws) / DRAWS > 0.45


def test_taking_the_loosest_threshold_that_passes_alone_is_rejected(monkeypatch):
    def loosest(p_values, shares, delta):
        return max((at for at, value in enumerate(p_values) if value <= delta), default=None)

    monkeypatch.setattr(selective, "loosest_passing", loosest)
    assert failures(simulated(method_for("flat"), "flat")) > MOST_FAILURES


def test_filtering_after_calibration_is_rejected():
    method = method_for("falling", flag_rate=0.3)
    assert failures(simulated(method, "falling")) <= MOST_FAILURES
    unaware = replace(method, scope_test=None)
    assert failures(simulated(unaware, "falling", method.completed)) > MOST_FAILURES


@pytest.mark.parametrize("kind", ["falling", "ties"])
def test_the_observed_flag_rate_is_rejected_as_a_bound(kind, monkeypatch):
    method = method_for(kind, max_error=None, method="last_exit", out_of_scope=True)

    def exceeded():
        draws = simulated(method, kind)
        return sum(rate > claim.details["out_of_scope"]["flag_rate_bound"] for claim, _, _, rate in draws)

    assert exceeded() <= MOST_FAILURES
    monkeypatch.setattr(out_of_scope, "clopper_pearson", lambda flagged, n, delta: flagged / n)
    assert exceeded() > MOST_FAILURES


def test_a_threshold_must_pass_under_both_readings_of_repeats():
    """A few easy inputs fill the traffic, and the distinct inputs are wrong too often."""
    method, easy, hard = method_for("falling"), population("falling"), population("flat")
    fields = {
        "logits": torch.cat([easy.logits[-1:].repeat(2000, 1, 1), hard.logits[::15]]),
        "labels": torch.cat([easy.labels[-1:].repeat(2000), hard.labels.roll(3)[::15] | hard.labels[::15]]),
        "rows": Rows(torch.arange(2400), strangeness=torch.zeros(2400, 3)),
    }
    traffic = replace(easy, **fields)
    marks = torch.tensor([MAIN] * 2000 + [MAIN | SECOND] * 400, dtype=torch.uint8)
    assert method.certify(traffic)[1].certified
    assert not method.certify(replace(traffic, marks=marks))[1].certified

    rows = draw(easy, 2000, 0)
    marks = torch.tensor([MAIN | SECOND | LEAKED] * 50 + [MAIN | SECOND] * 1950, dtype=torch.uint8)
    main, second = method.certify(replace(rows, marks=marks))[1].details["samples"]
    assert second["wrong"] > main["wrong"] + 35 and second["wrong"] / second["answered"] < ERROR
    marks[:300] |= LEAKED
    refusal = method.certify(replace(rows, marks=marks))[1].statement
    assert "count as 300 of the errors" in refusal and "--data.repeats" in refusal


@pytest.mark.parametrize("kind", ["falling", "ties"])
def test_calibration_counts_what_the_rule_answers_and_the_worst_that_rounding_can_do(kind):
    rows, method = draw(population(kind), 300, 1), method_for(kind)
    noise = torch.randn(rows.logits.shape, generator=torch.Generator().manual_seed(0))
    rows = replace(rows, logits=rows.logits + (noise.round() if kind == "ties" else noise))
    gate = Gate(cautions=(1.0, 0.5, 0.0), give_up_below=(0.4, 0.9, 2.0))
    table, rounding = Confidences.of(rows, method.head_temperatures), 0.4
    exact, worst = (table.tallies((0, 1, 2), gate, method.scope_test, each) for each in (0, rounding))
    for place in range(180, 330, 10):
        rule = selective.SelectiveRule(schedule=(0, 1, 2), gate=gate, threshold=float(LEVELS[place]))
        for shift in (0 * noise, noise.sign() * 0.49 * rounding, -noise.sign().roll(1, 0) * 0.49 * rounding):
            found = route(method.completed(rule), rows.logits + shift, rows.rows, scored=True)
            wrong = int((found.label != rows.labels)[found.answered].sum())
            answered = int(found.answered.sum())
            assert shift.any() or (answered, wrong) == (exact[0][place], exact[1][place])
            assert wrong <= worst[1][place] and answered - wrong >= worst[0][place] - worst[1][place]


@pytest.mark.parametrize("options", [{}, {"max_error": None, "method": "last_exit", "out_of_scope": True}])
def test_the_flag_bound_counts_a_common_input_that_rounding_could_flag(options):
    method, rows = method_for("falling", **options), draw(population("falling"), ROWS, 0)
    rows.rows.strangeness[: ROWS // 4] = torch.tensor(method.scope_test.flag_above) - 1e-3
    exact, rounded = (method.certify_served(rows, rounding)[1] for rounding in (0.0, 0.05))
    bounds = [claim.details["out_of_scope"]["flag_rate_bound"] for claim in (exact, rounded)]
    assert bounds[0] < 0.1 and bounds[1] > 0.25
    assert len(set(rounded.assumptions)) == len(rounded.assumptions)
