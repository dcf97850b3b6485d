import itertools
import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from eexit.bounds import published
from eexit.bounds.published import deterministic_gap, explicit_gap, linear_rademacher
from eexit.bounds.results import Complexity, Observed, as_published


@pytest.mark.parametrize(
    ("entropy", "percentages"),
    [
        (0.42, [2.89, 4.42, 1.08, 1.62]),
        (0.89, [2.97, 5.01, 1.11, 1.83]),
        (1.31, [3.04, 5.41, 1.13, 1.97]),
        (0, [2.82, 3.12, 1.06, 1.16]),
    ],
)
def test_equations_2_and_8_at_the_entropies_of_table_vi(entropy, percentages):
    gaps = [(deterministic_gap(entropy, n, 0.05), explicit_gap(entropy, 6, n, 0.05)) for n in (5000, 40_000)]
    assert [round(100 * gap, 2) for pair in gaps for gap in pair] == percentages


@pytest.mark.parametrize("n", [1, 100, 10**6])
def test_both_exceed_hoeffdings_gap_so_they_hold_on_held_out_rows(n):
    assert explicit_gap(0, 2, n, 0.05) > deterministic_gap(0, n, 0.05) > math.sqrt(math.log(20) / (2 * n))


@pytest.mark.parametrize(
    ("entropy", "n_exits", "n", "percentages"),
    [
        (0.87, 12, 6700, ["2.59", "4.42"]),
        (0.62, 6, 6700, ["2.55", "4.08"]),
        (1.02, 12, 570, ["8.31", "15.04"]),
        (0.71, 6, 570, ["8.15", "13.70"]),
        (0.95, 12, 10_800, ["2.07", "3.56"]),
        (0.68, 6, 10_800, ["2.04", "3.29"]),
        (1.18, 12, 480_000, ["0.34", "0.59"]),
        (0, 4, 5000, ["2.8", "3.1"]),
        (math.log(6), 6, 5000, ["3.1", "5.8"]),
        (0, 4, 13_000, ["1.8", "1.9"]),
        (math.log(6), 6, 13_000, ["2.0", "3.6"]),
    ],
)
def test_equations_2_and_8_at_the_settings_of_tables_iv_and_iii(entropy, n_exits, n, percentages):
    gaps, digits = (
        (deterministic_gap(entropy, n, 0.05), explicit_gap(entropy, n_exits, n, 0.05)),
        percentages[0],
    )
    assert [f"{100 * gap:.{len(digits) - 2}f}" for gap in gaps] == percentages


@pytest.mark.parametrize(
    ("entropy", "claimed", "n"),
    [(0.42, 0.027, 13_874), (0.89, 0.038, 8841), (1.31, 0.052, 5425), (0, 0.068, 964)],
)
def test_the_rows_that_equation_8_needs_to_reach_table_vi(entropy, claimed, n):
    assert explicit_gap(entropy, 6, n + 1, 0.05) < claimed < explicit_gap(entropy, 6, n - 1, 0.05)


@pytest.mark.parametrize(
    ("entropies", "n", "percentages"),
    [
        ((0.87, 0.62), 872, [6.75, 6.64]),
        ((1.02, 0.71), 408, [9.72, 9.53]),
        ((0.95, 0.68), 5463, [2.86, 2.82]),
    ],
)
def test_equation_2_at_the_sizes_of_glues_development_splits(entropies, n, percentages):
    assert [round(100 * deterministic_gap(entropy, n, 0.05), 2) for entropy in entropies] == percentages


def test_algorithm_1_has_a_smaller_entropy_term_than_equation_8():
    terms = [gap(1.3, 6, 900, 0.05) - gap(0, 6, 900, 0.05) for gap in (published.selection_gap, explicit_gap)]
    assert terms[0] == pytest.approx(math.sqrt(2 * math.log(2) / 900) * math.sqrt(1.3))
    assert round(terms[0] / terms[1], 3) == 0.833


def test_a_kl_over_all_weights_makes_theorem_1_vacuous():
    assert [round(published.gaussian_kl(0, 1, 0.1, v), 3) for v in (0.01, 0.01**2)] == [0.701, 2.954]
    assert round(published.main_gap(published.gaussian_kl(0, 860_000), 0, 40_000, 0.05), 2) == 2.75
    means = torch.tensor([0.3, -1.0, 2.0])
    expected = kl_divergence(Normal(means, 0.01**0.5), Normal(0.0, 0.1**0.5)).sum()
    assert published.gaussian_kl(float(means.square().sum()), 3) == pytest.approx(float(expected))


def test_each_theorem_on_a_case_worked_by_hand():
    seen = Observed("test", (2, 4, 8), torch.tensor([300, 0, 100]), 0.1, 400, proven=0.13)
    model = Complexity(kls=(1, 2, 3), rademacher=(0.1, 0.1, 0.2), dimension=50, constant=2, epsilon=0.02)
    entropy, price = 0.562335, math.log(800)
    expected = {
        "equation_2": math.sqrt((entropy + price) / 800),
        "equation_8": math.sqrt(entropy / 200) + math.sqrt(math.log(2400) / 800),
        "theorem_1": math.sqrt((6 + entropy + price) / 800),
        "theorem_3": 0.75 * math.sqrt((1 + math.log(120 * 300**0.5)) / 600)
        + 0.25 * math.sqrt((3 + math.log(1200)) / 200),
        "theorem_7": 0.06 + math.sqrt((6 + entropy + price) / 800),
        "depth_unaware": math.sqrt((6 + math.log(2400)) / 800),
        "theorem_4": 0.125,
        "theorem_4_right": 3.5 * 0.05,
        "theorem_5": math.sqrt(2 * (175 + entropy + math.log(20)) / 400),
        "theorem_6": 0.75 * 1 + 0.25 * 2,
    }
    results = as_published(seen, model, 0.05)
    assert {result.name: result.term for result in results} == pytest.approx(expected)
    assert [result.name for result in results if result.certified] == list(expected)[:6]
    assert all(result.role == "test" and bool(result.reason) != result.certified for result in results)


@pytest.mark.parametrize("proven", ["These rows fitted the weights.", 0.9])
def test_no_result_is_certified_without_a_proven_bound_below_it(proven):
    seen = Observed("train", (1, 2), torch.tensor([300, 100]), 0.0, 400, proven)
    results = as_published(seen, Complexity(kls=(0, 0)), 0.05)
    assert len(results) == 6 and all(result.reason and not result.certified for result in results)


def test_the_rademacher_estimate_matches_a_search_over_all_signs_and_directions():
    inputs = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))
    signs, angles = torch.tensor(list(itertools.product((-1.0, 1), repeat=8))), torch.linspace(0, 6.3, 500)
    functions = 3 * inputs @ torch.stack([angles.cos(), angles.sin()])
    expected = (signs @ functions / 8).amax(1).mean()
    assert linear_rademacher(inputs, 3, draws=20_000) == pytest.approx(float(expected), rel=0.015)
