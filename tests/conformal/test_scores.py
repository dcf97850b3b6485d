import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest

from eexit.conformal.draws import position_keys, uniform
from eexit.conformal.ranks import order_statistic
from eexit.conformal.scores import UNSEEN, adaptive_score, at_label, negative_log_probability
from eexit.methods import diagnostics as efficiency


def test_aps_and_raps_by_hand_with_a_tie_going_to_the_lower_label():
    logits = torch.tensor([[0.2, 0.5, 0.2, 0.1]], dtype=torch.float64).log()
    assert adaptive_score(logits)[0].tolist() == pytest.approx([0.7, 0.5, 0.9, 1.0])
    assert adaptive_score(logits, torch.tensor([[0.5]]))[0].tolist() == pytest.approx([0.6, 0.25, 0.8, 0.95])
    assert adaptive_score(logits, None, 0.1, 2)[0].tolist() == pytest.approx([0.7, 0.5, 1.0, 1.2])


@pytest.mark.parametrize("others", [-math.inf, -1000.0, -50.0])
def test_saturated_probabilities_do_not_give_a_full_aps_set(others):
    scores = adaptive_score(torch.tensor([[0.0, others, others]]))[0]
    assert (scores <= scores[0]).tolist() == [True, False, False]


def test_a_ruled_out_or_unseen_label_scores_infinity():
    logits = torch.tensor([[0.0, -math.inf], [0.0, 1.0]])
    for scores in (negative_log_probability(logits), adaptive_score(logits)):
        assert at_label(scores, torch.tensor([1, UNSEEN])).tolist() == [math.inf, math.inf]


def test_narrow_logits_are_widened_before_the_softmax():
    scores = negative_log_probability(torch.tensor([[8.0, 0.0], [20.0, 0.0]], dtype=torch.bfloat16))
    assert scores[:, 0].tolist() == pytest.approx([math.log1p(math.exp(-m)) for m in (8, 20)], rel=1e-6)


def test_draws_are_uniform_unrelated_and_follow_the_key():
    keys = torch.arange(-5000, 5000)
    draws = torch.cat([uniform(keys, 0, "a", 2), uniform(keys, 1, "a"), uniform(keys, 0, "b")], 1)
    assert all(kstest(column, "uniform").pvalue > 0.001 for column in draws.T)
    assert (draws.T.corrcoef() - torch.eye(4)).abs().max() < 0.04
    assert torch.equal(uniform(keys[[7, 3]], 0, "a", 2), draws[[7, 3], :2])
    assert len(torch.cat([position_keys(999, "test"), position_keys(999, "design")]).unique()) == 1998


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.integers(0, 10**6), st.integers(2, 40), st.integers(1, 5), st.booleans(), st.data())
def test_inequalities_4_and_5(seed, n, exits, ties, data):
    scores = 4 * torch.rand(
        n + 30, exits, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    scores = scores.round() if ties else scores
    true, test, rank = scores[:n, :, 0], scores[n:], data.draw(st.integers(1, n))
    path = order_statistic(true.amax(1), rank)
    excesses = [max(row) - row[-1] for row in true.tolist()]
    admissible = [t for t in [0, *excesses] if sum(d > t for d in excesses) <= n - rank]
    assert efficiency.threshold_band(true, rank).excess_limit == min(admissible)
    for limit in (None, data.draw(st.floats(0, 4))):
        band = efficiency.threshold_band(true, rank, limit)
        assert 0 <= path - band.start <= band.width + 1e-12
        inside = (band.start < test[:, -1]) & (test[:, -1] <= band.start + band.width + 1e-12)
        assert (efficiency.inflation(test, path, band.start) <= inside.sum(1)).all()
    assert ((efficiency.excess(true) > 0) <= (efficiency.peak_position(true) < exits - 1)).all()


def test_slopes_recover_a_known_density_and_hoeffding_bounds_the_count():
    generator, band = torch.Generator().manual_seed(0), efficiency.Band(0, 0, 0.2, 0.4)
    scores = torch.rand(40_000, 2, generator=generator) * torch.tensor([1, 4])
    slopes = efficiency.local_slopes(efficiency.band_counts(scores, band), len(scores), band)
    assert slopes.tolist() == pytest.approx([1, 0.25], rel=0.1)
    counts = (torch.rand(2000, 100, generator=generator) < 0.4).sum(1)
    assert 0 < (counts > efficiency.exceeding_bound(100, 0.4, 0.05)).double().mean() <= 0.05
