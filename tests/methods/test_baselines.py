import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.stats import beta, kstest

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import Rows
from eexit.errors import EexitError
from eexit.methods import RULES
from eexit.methods.baselines import ETAS, AVCSRule, MinSERule, concentrations, cumulative_chances, log_factors
from eexit.methods.one_label import exit_losses
from eexit.methods.routing import route
from eexit.metrics.routed import measure
from tests.guarantees.synthetic import EVERY_METHOD, calibrate, covered, decide, outputs_of, simulate


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_a_stored_rule_gives_each_row_the_same_answer_alone(options):
    design, calibration, test = (simulate(n, seed, hard_share=0.3) for seed, n in enumerate((150, 150, 25)))
    test.logits[::3, :, 0] = -math.inf
    rule, _ = calibrate(calibration, design, **options)
    together = decide(rule, test)
    stored = RULES[rule.name].model_validate_json(rule.model_dump_json())
    alone = [route(stored, test.logits[row : row + 1], test.rows[row : row + 1]) for row in range(25)]
    assert stored == rule
    for part in ("sets", "label", "empty", "exit"):
        assert torch.equal(torch.cat([getattr(one, part) for one in alone]), getattr(together, part))
    assert together.sets.gather(1, together.label[:, None]).all()


@pytest.mark.parametrize("method", ["naive", "bonferroni", "minse", "avcs", "hybrid", "fast_yet_safe"])
def test_methods_without_a_free_policy_refuse_another_budget_and_have_no_floor(method):
    rule, claim = calibrate(simulate(100, 0), method=method)
    assert claim.coverage_floor is None
    assert not claim.certified or method not in ("naive", "avcs")
    with pytest.raises(EexitError, match="Recalibrate"):
        rule.with_policy(budget=2)


def test_bonferroni_is_degenerate_in_exactly_six_cells_of_the_papers_grid():
    grid = [(n, exits) for n in (50, 100, 200, 500, 1000, 2000) for exits in (4, 8, 12, 24)]
    results = {cell: calibrate(simulate(cell[0], 0, exits=cell[1]), method="bonferroni") for cell in grid}
    degenerate = [cell for cell, (rule, _) in results.items() if math.inf in rule.thresholds]
    assert degenerate == [(50, 8), (50, 12), (50, 24), (100, 12), (100, 24), (200, 24)]
    assert degenerate == [cell for cell, (_, claim) in results.items() if not claim.certified]


def test_minse_chances_solve_the_linear_program():
    random = np.random.default_rng(0)
    for _ in range(60):
        exits, eta, tau = random.integers(1, 9), random.uniform(0, 3), random.choice([0, 0.03])
        sizes, one, none, eye = (
            np.sort(random.integers(1, 9, exits)),
            np.ones(exits),
            np.zeros(exits),
            np.eye(exits),
        )
        limits = (
            np.vstack([np.hstack([eye, -eye]), np.r_[none, one]]),
            np.r_[one * math.exp(eta) / exits, tau],
        )
        solved = linprog(np.r_[sizes, none], *limits, [np.r_[one, none]], [1])
        assert np.diff(cumulative_chances(exits, eta, tau), prepend=0) @ sizes == pytest.approx(solved.fun)


def test_minse_draws_exits_with_the_known_chances_and_is_charged_for_what_runs():
    logits = torch.where(torch.arange(5) < torch.tensor([5, 1, 3, 2])[:, None], 0.0, -50.0)
    rows = outputs_of(logits.expand(20_000, -1, -1), torch.zeros(20_000, dtype=torch.int64))
    rule = MinSERule(schedule=(0, 1, 2, 3), thresholds=(5.0,) * 4, eta=0.5)
    assert np.diff(cumulative_chances(4, 0.5), prepend=0) == pytest.approx(
        [0.41218, 0.41218, 0.17564, 0], abs=1e-5
    )
    decisions, metrics = decide(rule, rows), measure(rule, rows)
    selected = decisions.notes["selected_exit"]
    assert (selected.bincount() / 20_000).tolist() == pytest.approx([0, 0.41218, 0.17564, 0.41218], abs=0.01)
    assert torch.equal(decisions.exit, torch.where(selected == 1, 1, 3))
    assert metrics["selected_depth"] == pytest.approx(3.0, abs=0.02)
    assert metrics["expected_depth"] == pytest.approx(2 + 2 * 0.58782, abs=0.02)


@pytest.mark.parametrize(("eta", "rows"), [(0.25, 12), (0.5, 16), (1, 27), (2, 73), (4, 545)])
def test_minse_needs_the_known_number_of_rows(eta, rows):
    claims = [calibrate(simulate(n, 0), method="minse", minse={"eta": eta})[1] for n in (rows - 1, rows)]
    assert [claim.certified for claim in claims] == [False, True]


def test_minse_takes_the_best_eta_that_covers_the_design_rows():
    design = simulate(600, 0)
    trials = {eta: measure(calibrate(design, method="minse", minse={"eta": eta})[0], design) for eta in ETAS}
    objective = {
        eta: m["flops_fraction"] + 0.1 * m["set_size"] for eta, m in trials.items() if m["coverage"] >= 0.9
    }
    assert calibrate(simulate(600, 1), design, method="minse")[0].eta == min(objective, key=objective.get)


def avcs_sets(rule, logits):
    state, sets = rule.start(Rows(torch.arange(len(logits)))), []
    for position in rule.schedule:
        state, _ = rule.step(state, position, logits[:, position])
        sets.append(state["sets"])
    return torch.stack(sets, 1)


def test_avcs_concentrations_and_dirichlet_draws():
    logits = torch.tensor([[3.0, 1.0, 0.5, -0.5]])
    assert concentrations(logits, 1, "shift").tolist() == [[2, 0, 0, 0]]
    assert concentrations(logits, 1, "gate").tolist() == [[3, 1, 0, 0]]
    assert concentrations(logits, -1, "gate").tolist() == [[3, 1, 0.5, 0]]
    shapes = torch.tensor([[0.3, 2.0, 0.0]], dtype=torch.float64).expand(4000, -1)
    factors = log_factors(shapes, uniform(torch.arange(4000), 0, "test", 6))
    assert kstest(0.3 / 2.3 / factors[:, 0].exp(), beta(0.3, 2).cdf).pvalue > 0.001
    assert factors[:, 2].isposinf().all()


def test_avcs_survival_has_the_known_rates_and_only_intersected_sets_nest():
    rule, logits = (
        AVCSRule(schedule=tuple(range(24)), cutoffs=(1.0,) * 24, level=0.1),
        torch.full((4000, 24, 2), 2.0),
    )
    sets = avcs_sets(rule, logits)
    assert sets.double().mean((0, 2))[[0, 11, 23]].tolist() == pytest.approx([0.95, 0.29, 0.09], abs=0.02)
    assert (sets.int().diff(dim=1) <= 0).all()
    assert (avcs_sets(rule.model_copy(update={"intersect": False}), logits[:50]).int().diff(dim=1) > 0).any()


@pytest.mark.parametrize("variant", ["shift", "gate"])
def test_avcs_edge_cases_and_search(variant):
    one = AVCSRule(schedule=(0,), cutoffs=(1.0,), level=0.1, variant=variant)
    assert avcs_sets(one, torch.tensor([[[0.5, -0.5]], [[2.0, 0.0]]])).tolist() == [[[0, 0]], [[1, 0]]]
    design, options = simulate(300, 0, strength=(5, 7)), {"method": "avcs", "avcs": {"variant": variant}}
    rule, claim = calibrate(design, design, **options)

    def coverage(cutoffs):
        sets = avcs_sets(rule.model_copy(update={"cutoffs": cutoffs}), design.logits)
        return sets[torch.arange(300), -1, design.labels].double().mean()

    assert claim.details["status"] == "tuned" and not claim.certified
    assert coverage(rule.cutoffs) > 0.9 >= coverage((*rule.cutoffs[:-1], rule.cutoffs[-1] + 0.5))
    assert (
        calibrate(design, replace(design, logits=design.logits - 9), **options)[1].details["status"]
        == "infeasible"
    )
    with pytest.raises(EexitError, match="log-probabilities"):
        calibrate(design, replace(design, logits=design.logits.log_softmax(-1)), **options)


def test_each_risk_by_hand():
    logits, label = torch.tensor([[[0.64, 0.36], [0.36, 0.64]]], dtype=torch.float64).log(), torch.tensor([0])
    expected = {
        "error": [0, 1],
        "gap": [-1, 0],
        "brier_gap": [-0.56, 0],
        "consistency": [1, 0],
        "brier_consistency": [0.56, 0],
        "hellinger": [0.2, 0],
    }
    for risk, losses in expected.items():
        assert exit_losses(risk, logits, label)[0].tolist() == pytest.approx(losses)


def test_fast_yet_safe_calibrates_the_rule_that_it_serves():
    rows = simulate(300, 0, strength=(1, 5))
    rule, claim = calibrate(rows, method="fast_yet_safe", risk={"control": "empirical"})
    bolder = rule.model_copy(update={"threshold": rule.threshold - 0.01})
    assert 1 - covered(rule, rows).mean() == pytest.approx(claim.details["calibration_risk"])
    assert covered(rule, rows).mean() > 0.9 >= covered(bolder, rows).mean()
    assert measure(rule, rows)["risk"] == pytest.approx(claim.details["calibration_risk"])


@pytest.mark.parametrize(
    ("loss", "control", "certified"),
    [
        ("error", "ltt", True),
        ("error", "ucb", True),
        ("error", "monotone_crc", False),
        ("gap", "monotone_crc", True),
        ("gap", "crc", False),
        ("hellinger", "empirical", False),
    ],
)
def test_only_sound_risk_control_is_certified(loss, control, certified):
    options = {"method": "fast_yet_safe", "risk": {"loss": loss, "control": control}}
    assert calibrate(simulate(300, 0, strength=(1, 5)), **options)[1].certified == certified


def test_an_error_rate_below_the_full_models_is_infeasible():
    rows = simulate(300, 0, strength=(0, 1))
    rule, claim = calibrate(rows, method="fast_yet_safe")
    assert (claim.certified, claim.details["status"], claim.threshold) == (False, "infeasible", None)
    assert (decide(rule, rows).exit == 3).all()


def test_the_hybrids_accounting_adds_up():
    metrics = measure(calibrate(simulate(500, 0), method="hybrid")[0], simulate(1000, 1))
    commits = metrics["commit_rate"]
    assert 0 < commits < 1
    assert metrics["joint_commit_error"] == pytest.approx(commits * metrics["commit_error"])
    assert metrics["joint_fallback_miss"] == pytest.approx((1 - commits) * (1 - metrics["fallback_coverage"]))
    assert metrics["coverage"] == pytest.approx(
        1 - metrics["joint_commit_error"] - metrics["joint_fallback_miss"]
    )


def test_a_hybrid_with_no_gate_is_pathwise_at_the_sets_part_of_alpha():
    calibration, test = simulate(100, 0), simulate(200, 1)
    rule, claim = calibrate(calibration, method="hybrid", hybrid={"alpha_point": 0.005})
    assert claim.certified and claim.details["gate"] is None and "No gate" in claim.warnings[0]
    assert torch.equal(decide(rule, test).sets, decide(calibrate(calibration, alpha=0.095)[0], test).sets)
