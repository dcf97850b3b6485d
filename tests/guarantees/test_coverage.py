"""Each guarantee by simulation, beside a broken variant that the same check rejects.

Every draw has new calibration and test rows. The tolerance is three standard errors of the mean over draws.
"""

import math

import pytest
import torch
from scipy.stats import binom

from eexit.conformal.floors import beta_floor
from eexit.conformal.ranks import conformal_threshold
from eexit.conformal.scores import holds_label
from eexit.methods.baselines import PerExitRule
from eexit.methods.pathwise import PathwiseRule, terminal_scores
from tests.guarantees.synthetic import calibrate, covered, decide, outputs_of, simulate


def over_draws(trial, draws=100, n=49, n_test=200, test_options=None, **data):
    """The mean of `trial(calibration, test)`, and its tolerance."""
    test_data = data | (test_options or {})
    pairs = ((simulate(n, 2 * d, **data), simulate(n_test, 2 * d + 1, **test_data)) for d in range(draws))
    values = torch.tensor([float(trial(*pair)) for pair in pairs])
    return values.mean().item(), 3 * values.std().item() / math.sqrt(draws)


def holds(trial, target=0.9, **options):
    mean, tolerance = over_draws(trial, **options)
    assert tolerance < 0.03
    return mean >= target - tolerance


def coverage_of(design=None, change=lambda rule: rule, **settings):
    def trial(calibration, test):
        return covered(change(calibrate(calibration, design, **settings)[0]), test).mean()

    return trial


def test_terminal_coverage_is_the_rank_over_n_plus_one():
    def trial(calibration, test, alpha=0.1):
        threshold = calibrate(calibration, alpha=alpha)[0].threshold
        return (terminal_scores(test.logits, test.labels) <= threshold).double().mean()

    mean, tolerance = over_draws(trial, draws=600, n=24)
    assert mean == pytest.approx(23 / 25, abs=tolerance)
    one_rank_lower, tolerance = over_draws(lambda *pair: trial(*pair, alpha=0.12), draws=600, n=24)
    assert one_rank_lower < 0.9 - tolerance


BINARY = {"exits": 12, "labels": 2, "strength": (1.0, 1.5)}


@pytest.mark.parametrize("method", ["pathwise", "last_exit", "bonferroni", "naive"])
def test_only_naive_calibration_loses_coverage_to_selection(method):
    assert holds(coverage_of(method=method), n=149, draws=60, **BINARY) == (method != "naive")


@pytest.mark.parametrize(
    "score", [{"kind": "aps"}, {"kind": "raps", "randomised": False, "free_ranks": 1}, {"map": "cdf"}]
)
def test_other_scores_and_maps_cover(score):
    assert holds(coverage_of(simulate(100, -1), score=score))


def test_choices_on_the_design_rows_cover_and_the_same_on_calibration_rows_do_not():
    """With many equal exits, the one that looks best on the calibration rows has too low a threshold."""
    data = {"exits": 30, "strength": (2.0, 2.0), "n": 19, "draws": 60}

    def trial(calibration, test, chooser):
        scores = [terminal_scores(chooser.logits[:, [e]], chooser.labels) for e in range(30)]
        best = min(range(30), key=lambda e: conformal_threshold(scores[e], 0.1))
        return coverage_of(schedule={"exits": [best + 1]})(calibration, test)

    design = simulate(19, -1, exits=30, strength=(2.0, 2.0))
    assert holds(lambda calibration, test: trial(calibration, test, design), **data)
    assert not holds(lambda calibration, test: trial(calibration, test, calibration), **data)


def test_designed_schedule_map_and_policy_cover_together():
    options = {"score": {"map": "affine"}, "schedule": {"exits": "designed"}, "policy": {"fit": True}}
    assert holds(coverage_of(simulate(100, -1), budget=2, **options), draws=40)


def test_ties_are_covered_only_by_an_inclusive_threshold():
    def strict(rule):
        return rule.model_copy(update={"threshold": rule.threshold - 1e-9})

    data = {"ties": True, "labels": 2, "exits": 2, "strength": (2.5, 2.5)}
    assert holds(coverage_of(on_empty="all_labels"), **data)

    def terminal(calibration, test, change):
        return (
            (terminal_scores(test.logits, test.labels) <= change(calibrate(calibration)[0]).threshold)
            .double()
            .mean()
        )

    assert holds(lambda *pair: terminal(*pair, lambda rule: rule), **data)
    assert not holds(lambda *pair: terminal(*pair, strict), **data)


def test_a_policy_that_knows_the_labels_and_tampers_cannot_lose_coverage():
    def trial(calibration, test, nested):
        truth = dict(zip(test.rows.keys.tolist(), test.labels.tolist(), strict=True))

        def stop_at_a_miss(prefix):
            missed = ~holds_label(prefix.sets, torch.tensor([truth[key] for key in prefix.keys.tolist()]))
            prefix.path_score.fill_(torch.inf)
            prefix.sets.fill_(False)
            return missed

        if nested:
            return covered(calibrate(calibration)[0].with_policy(stop_when=stop_at_a_miss), test).mean()
        thresholds = torch.tensor(calibrate(calibration, method="naive")[0].thresholds)
        own = -test.logits.log_softmax(-1)[torch.arange(len(test)), :, test.labels]
        return (own <= thresholds).all(1).double().mean()

    assert holds(lambda *pair: trial(*pair, nested=True))
    assert not holds(lambda *pair: trial(*pair, nested=False))


@pytest.mark.parametrize("method", ["mondrian_group", "pathwise"])
def test_only_mondrian_survives_a_shift_of_group_proportions(method):
    shift = {"hard_share": 0.15, "test_options": {"hard_share": 0.9}, "strength": (3.0, 4.0)}
    assert holds(coverage_of(method=method), n=300, draws=50, **shift) == (method == "mondrian_group")


@pytest.mark.parametrize("method", ["mondrian_label", "pathwise"])
def test_only_mondrian_covers_a_label_that_the_model_slights(method):
    def trial(*pair):
        calibration, test = (outputs_of(o.logits - torch.eye(5)[0], o.labels) for o in pair)
        return covered(calibrate(calibration, method=method)[0], test)[test.labels == 0].mean()

    assert holds(trial, n=300, n_test=500, draws=100) == (method == "mondrian_label")


def test_minse_covers_and_always_taking_the_smallest_set_does_not():
    def greedy(rule):
        return rule.model_copy(update={"eta": 10.0})

    settings = {"method": "minse", "minse": {"eta": 0.25}}
    data = {"n": 149, "draws": 50, "exits": 12, "labels": 2, "strength": (0.7, 0.7)}
    assert holds(coverage_of(**settings), **data)
    assert not holds(coverage_of(change=greedy, **settings), **data)


def test_the_hybrid_covers_and_spending_alpha_on_each_branch_does_not():
    data = {"n": 199, "draws": 60, "strength": (1.0, 1.5), "exits": 3}
    assert holds(coverage_of(method="hybrid"), **data)
    assert not holds(coverage_of(method="hybrid", alpha=0.2), **data)

    def no_wrong_commit(calibration, test, alpha):
        decisions = decide(calibrate(calibration, method="hybrid", alpha=alpha)[0], test)
        return 1 - (decisions.notes["committed"] & (decisions.label != test.labels)).double().mean()

    assert holds(lambda *pair: no_wrong_commit(*pair, 0.1), target=0.95, **data)
    assert not holds(lambda *pair: no_wrong_commit(*pair, 0.2), target=0.95, **data)


def rarely(failures, delta):
    """At most a share delta of the draws fail, up to the 99.9% point of the binomial law."""
    return sum(failures) <= binom.ppf(0.999, len(failures), delta)


def uniform_scores(n, seed):
    """One exit whose true label has a uniform probability, so a threshold q covers exactly 1 - exp(-q)."""
    chance = torch.rand(n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return outputs_of(torch.stack([chance, 1 - chance], 1).log()[:, None], torch.zeros(n, dtype=torch.int64))


def test_floors_fail_in_at_most_delta_of_draws_and_the_nominal_level_fails_more():
    claims = [calibrate(uniform_scores(100, seed))[1] for seed in range(600)]
    coverage = [1 - math.exp(-claim.threshold) for claim in claims]
    floor = claims[0].coverage_floor
    assert rarely([value < floor.beta for value in coverage], 0.05)
    assert rarely([value < floor.dkw for value in coverage], 0.05)
    assert not rarely([value < beta_floor(100, claims[0].rank + 2, 0.05) for value in coverage], 0.05)


@pytest.mark.parametrize("guarantee", ["high_probability", "marginal"])
def test_only_the_high_probability_rank_covers_in_nearly_every_draw(guarantee):
    rules = [calibrate(uniform_scores(100, seed), guarantee=guarantee)[0] for seed in range(400)]
    failures = [1 - math.exp(-rule.threshold) < 0.9 for rule in rules]
    assert rarely(failures, 0.05) == (guarantee == "high_probability")


@pytest.mark.parametrize("control", ["ltt", "monotone_crc"])
def test_only_the_ltt_hybrid_covers_in_nearly_every_draw(control):
    data = {"strength": (0.5, 0.5), "exits": 2, "labels": 8}
    pool, options = simulate(4000, -1, **data), {"control": control, "alpha_point": 0.03}
    rules = [calibrate(simulate(300, d, **data), method="hybrid", hybrid=options)[0] for d in range(120)]
    assert rarely([covered(rule, pool).mean() < 0.9 for rule in rules], 0.05) == (control == "ltt")


@pytest.mark.parametrize("exits", [2, 5, 10])
def test_appendix_a_misses_l_times_alpha(exits):
    """Exit l returns {0} on its own tenth of the rows and {0, 1} elsewhere. The label is always 1."""
    singled_out = (torch.arange(1000) // 100)[:, None] == torch.arange(exits)
    logits = torch.stack([torch.where(singled_out, 9.0, 0.0), torch.zeros(1000, exits)], -1)
    rows = outputs_of(logits, torch.ones(1000, dtype=torch.int64))
    for index in range(exits):
        assert covered(PathwiseRule(schedule=(index,), threshold=1.0), rows).mean() == pytest.approx(0.9)
    naive = PerExitRule(schedule=tuple(range(exits)), thresholds=(1.0,) * exits)
    assert 1 - covered(naive, rows).mean() == pytest.approx(exits * 0.1)
    assert covered(calibrate(rows)[0], rows).mean() >= 0.9
