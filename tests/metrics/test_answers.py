"""Scores, single-label answers and the warnings about them, on simulated logits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import beta
from sklearn.metrics import confusion_matrix
from torchmetrics.functional.classification import binary_calibration_error

import eexit
from eexit.methods.routing import route
from eexit.methods.temperatures import head_temperatures
from eexit.metrics.answers import calibration_error, confusions, curve_by_score, undercovered
from eexit.records import Metrics
from eexit.report.coverage import accuracy_warning, own_point
from eexit.report.summary import evaluation_summary
from eexit.run.logits import read_outputs
from tests.guarantees.synthetic import outputs_of, simulate

HEAT = torch.tensor([4.0, 2.0, 0.5])


def miscalibrated(n, seed):
    """Exit k's logits are the true log-probabilities times HEAT[k]. Label 0 is rare, and hard to find."""
    generator = torch.Generator().manual_seed(seed)
    prior = torch.tensor([0.04, 0.32, 0.32, 0.32])
    labels = torch.multinomial(prior, n, replacement=True, generator=generator)
    strength = torch.tensor([1.0, 1.5, 3.0])[:, None] * torch.tensor([0.2, 1, 1, 1])
    seen = torch.randn(n, 3, 4, generator=generator) + strength * torch.eye(4)[labels][:, None]
    return (prior.log() + strength * seen - strength**2 / 2) * HEAT[:, None], labels


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    arrays = {"label_names": ["rare", "b", "c", "d"]}
    for seed, role in enumerate(("design", "calibration", "test")):
        arrays[f"{role}_logits"], arrays[f"{role}_labels"] = miscalibrated(1500, seed)
    return eexit.certify_logits(arrays, tmp_path_factory.mktemp("answers"), plain=True, alpha=0.2)


@pytest.fixture(scope="module")
def test_rows(run):
    rows = read_outputs(run.folder / "logits.npz")[0]["test"]
    return outputs_of(torch.cat([chunk.logits for chunk in rows]), rows.labels)


def test_temperatures_undo_a_known_scaling_and_change_no_set(run, test_rows):
    assert run.rule.head_temperatures == pytest.approx(HEAT.tolist(), rel=0.12)
    scaled = route(run.rule, test_rows.logits, test_rows.rows, scored=True)
    plain = route(run.rule.with_fields({"head_temperatures": ()}), test_rows.logits, test_rows.rows, True)
    assert torch.equal(scaled.sets, plain.sets) and torch.equal(scaled.exit, plain.exit)
    right = (scaled.label == test_rows.labels).long()
    assert run.metrics.score_ece == pytest.approx(
        float(binary_calibration_error(scaled.score, right, 10)), abs=1e-5
    )
    assert run.metrics.score_ece < calibration_error(plain.score, right.double()) / 2


def test_design_rows_without_an_error_do_not_make_scores_certain():
    design = simulate(50, 0, strength=(9.0, 9.0))
    scores = (design.logits / torch.tensor(head_temperatures(design))[:, None]).softmax(-1).amax(-1)
    assert 0.9 < scores.mean() < 0.995


def test_single_labels_get_their_own_bound(run, test_rows):
    decisions = route(run.rule, test_rows.logits, test_rows.rows)
    single = (decisions.sets.sum(-1) == 1) & ~decisions.empty
    n, errors = int(single.sum()), int((decisions.label != test_rows.labels)[single].sum())
    bound = next(each for each in run.certificate.bounds if each.name == "clopper_pearson_answered")
    assert 0 < n < 1500 and bound.rows == n and bound.role == "test"
    assert bound.value == pytest.approx(beta.ppf(0.95, errors + 1, n - errors))
    assert (run.metrics.answered_rate, run.metrics.answered_error) == pytest.approx((n / 1500, errors / n))
    assert "if answered" in str(run)
    assert "on the answered rows alone" in (run.folder / "report.html").read_text()


def test_the_warnings_name_their_remedies_and_the_first_remedy_works(run, test_rows):
    text = " ".join(str(run).split())
    assert "Stopping early costs accuracy" in text and "--policy.min_probability 0.9" in text
    assert "far less than the promised 80%: 'rare'" in text and "--method mondrian_label" in text
    careful = route(run.rule.under({"min_probability": 0.9}), test_rows.logits, test_rows.rows, scored=True)
    single = careful.sets.sum(-1) == 1
    assert (careful.score[single & (careful.exit < 2)] >= 0.9).all()
    assert (careful.score[careful.answered] >= 0.9).all() and (single & ~careful.answered).any()
    assert (careful.label == test_rows.labels).double().mean() > run.metrics.accuracy


def test_a_least_probability_that_is_already_set_is_not_advised_again(run):
    careful = replace(run, settings=run.settings.updated(policy={"min_probability": 0.95}))
    assert "Raise --policy.min_probability from 0.95" in accuracy_warning(careful, run.metrics)


def test_an_export_that_never_computes_the_last_exit_has_a_summary(run):
    text = evaluation_summary(run, Metrics(run.metrics, accuracy_by_exit=[0.5, 0.6, None]))
    assert f"accuracy        {run.metrics.accuracy:.3f}\n" in text and "last exit" not in text


def test_luck_alone_seldom_makes_a_label_look_undercovered():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1000) % 50
    alarms = [undercovered(labels, torch.rand(1000, generator=generator) < 0.9, 0.9) for _ in range(100)]
    assert sum(map(bool, alarms)) <= 5


def test_the_curve_is_what_each_least_score_would_answer(run):
    generator = torch.Generator().manual_seed(0)
    scores, right = (
        torch.randint(9, (80,), generator=generator) / 8,
        torch.rand(80, generator=generator) < 0.7,
    )
    expected = [
        {
            "answered_rate": int((scores >= least).sum()) / 100,
            "answered_error": pytest.approx(1 - float(right[scores >= least].double().mean())),
        }
        for least in scores.unique().flip(0)
    ]
    assert curve_by_score(scores, right, 100) == expected and curve_by_score(scores[:0], right[:0], 100) == []
    whole = run.diagnostics.answer_curves["run"][-1]
    assert whole == pytest.approx({name: run.metrics[name] for name in whole})
    assert "Share answered against error" in (run.folder / "report.html").read_text()


def test_confusions_are_the_largest_cells_of_the_matrix():
    truth, label = torch.randint(5, (2, 400), generator=torch.Generator().manual_seed(0))
    answered = torch.arange(400) % 3 == 0
    found = confusions(truth, label, answered, "abcde")
    matrix, acted_on = confusion_matrix(truth, label), confusion_matrix(truth[answered], label[answered])
    assert [row["n_test"] for row in found] == sorted(matrix[~np.eye(5, dtype=bool)], reverse=True)[:10]
    for row in found:
        cell = "abcde".index(row["truth"]), "abcde".index(row["label"])
        assert (row["n_test"], row["answered"]) == (matrix[cell], acted_on[cell])


def test_the_frontier_does_not_show_the_calibrated_threshold(run, tmp_path):
    """Easy calibration rows give a low threshold, and so small sets. The plotted point must not move."""
    arrays = dict(np.load(run.folder / "logits.npz"))
    for role in ("design", "calibration", "test"):
        arrays[f"{role}_logits"] = arrays[f"{role}_logits"][:, 1:]
    arrays = {name: arrays[name][:200] for name in arrays if name.endswith(("_logits", "_labels"))}
    lucky = arrays | {"calibration_labels": arrays["calibration_logits"][:, 0].argmax(-1)}
    runs = [eexit.certify_logits(each, tmp_path / str(at)) for at, each in enumerate((arrays, lucky))]
    measured = [json.dumps(each.diagnostics.single_exits["run"]) for each in runs]
    assert measured[0] != measured[1] and own_point(runs[0]) == own_point(runs[1]) is not None
