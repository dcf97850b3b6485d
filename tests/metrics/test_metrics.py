from dataclasses import replace

import numpy as np
import pytest
import torch
from mapie.metrics.classification import classification_coverage_score, classification_mean_width_score
from scipy.stats import entropy
from sklearn.metrics import accuracy_score, log_loss

from eexit.bounds.published import deterministic_gap, explicit_gap
from eexit.conformal.outputs import Costs
from eexit.conformal.scores import UNSEEN
from eexit.methods.diagnostics import diagnose, measure_budgets
from eexit.methods.pathwise import PathwiseRule
from eexit.metrics import ExitLoss, PublishedBounds
from eexit.metrics.routed import measure
from tests.guarantees.synthetic import calibrate, decide, simulate


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("eexit.conformal.outputs.CHUNK_ELEMENTS", 1300)


@pytest.fixture
def rows():
    """Exits after blocks 2, 4, 6 and 8 of 10, with costs that differ by row."""
    length = torch.arange(1.0, 301, dtype=torch.float64)
    backbone, heads = length[:, None] * torch.tensor([2, 4, 6, 8]), torch.tensor([1.0, 20, 3, 4]).double()
    return replace(
        simulate(300, 0, hard_share=0.3), costs=Costs((2, 4, 6, 8), 10, backbone, heads, 10 * length)
    )


def test_metrics_match_outside_references(rows):
    rule = PathwiseRule(schedule=(0, 2, 3), threshold=1.8)
    metrics, decisions, labels = measure(rule, rows), decide(rule, rows), rows.labels.numpy()
    sets, exits = decisions.sets.numpy()[..., None], decisions.exit.numpy()
    spent = np.arange(1, 301) * 2 * (exits + 1) + np.array([1, 0, 4, 8])[exits]
    expected = {
        "coverage": classification_coverage_score(labels, sets)[0],
        "set_size": classification_mean_width_score(sets)[0],
        "singleton_rate": np.mean(sets.sum(1) == 1),
        "empty_rate": decisions.empty.numpy().mean(),
        "accuracy": accuracy_score(labels, decisions.label),
        "expected_depth": np.mean(2 * (exits + 1)),
        "depth_fraction": np.mean(2 * (exits + 1)) / 10,
        "exit_entropy": entropy(np.bincount(exits)),
        "flops_fraction": spent.sum() / (10 * np.arange(1, 301).sum()),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    by_exit = [accuracy_score(labels, logits.argmax(-1)) for logits in rows.logits.unbind(1)]
    assert metrics["accuracy_by_exit"] == pytest.approx(by_exit)
    hard = np.array(rows.rows.groups) == "hard"
    in_group = classification_coverage_score(labels[hard], sets[hard])[0]
    assert metrics["groups"]["hard"]["coverage"] == pytest.approx(in_group)


def test_an_unseen_label_is_a_miss_even_for_a_full_set(rows):
    rows.labels[:30] = UNSEEN
    assert measure(PathwiseRule(schedule=(3,), threshold=torch.inf), rows)["coverage"] == pytest.approx(0.9)


def test_exit_loss_and_published_bounds(rows):
    loss, bounds = ExitLoss(4), PublishedBounds(rows.costs.depths)
    rule = PathwiseRule(schedule=(0, 1, 2, 3), threshold=1.8)
    for chunk in rows:
        loss.update(chunk.logits, chunk.labels)
    expected = [log_loss(rows.labels, logits.double().softmax(-1)) for logits in rows.logits.unbind(1)]
    assert loss.compute().tolist() == pytest.approx(expected)
    decisions = decide(rule, rows)
    figures = bounds(decisions, rows.labels)
    error, spread = 1 - accuracy_score(rows.labels, decisions.label), entropy(decisions.exit.bincount())
    assert figures["equation_2"].item() == pytest.approx(error + deterministic_gap(spread, 300, 0.05))
    assert figures["equation_8"].item() == pytest.approx(error + explicit_gap(spread, 4, 300, 0.05))


@pytest.mark.parametrize(
    "options",
    [{}, {"on_empty": "all_labels", "alpha": 0.4}, {"score": {"kind": "aps"}, "schedule": {"exits": [1, 3]}}],
)
def test_the_budget_sweep_equals_routing_at_each_budget(rows, options):
    rule, _ = calibrate(simulate(100, 1), **options)
    rows.labels[:3] = UNSEEN
    for swept in measure_budgets(rule, rows, [1, 2, 5]):
        routed = measure(rule.with_policy(budget=swept.pop("budget")), rows)
        assert swept == pytest.approx({name: routed[name] for name in swept})


def test_theorem_2_figures_match_a_direct_computation():
    outputs = {role: simulate(200, seed) for seed, role in enumerate(("design", "calibration", "test"))}
    rule, claim = calibrate(outputs["calibration"])
    design, known, test = (-rows.logits.double().log_softmax(-1).numpy() for rows in outputs.values())
    true = known[np.arange(200), :, outputs["calibration"].labels]
    last, excess = np.sort(true[:, -1]), np.sort(true.max(1) - true[:, -1])
    start, width = last[180], excess[180] + last[199] - last[180]
    pieces = [np.histogram(column, 4, (start, start + width))[0].max() for column in design[:, -1].T]
    inflation = (test.max(1) <= rule.threshold).sum(1) - (test[:, -1] <= start).sum(1)
    expected = {
        "t_star": excess[180],
        "m_t": 19,
        "w_t": width,
        "right_side": 4 * sum(pieces) / 200,
        "observed_inflation": inflation.clip(0).mean(),
    }
    figures = diagnose(rule, claim, outputs, 0.05)["theorem_2"]
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["calibration"]["peak_counts"] == np.bincount(true.argmax(1), minlength=4).tolist()
