"""A common input whose score is the threshold itself must stay covered when serving rounds it otherwise."""

from dataclasses import replace

import pytest
import torch

import eexit
from eexit.conformal.scores import holds_label
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.run.logits import read_outputs
from tests import tiny
from tests.guarantees.synthetic import arrays

ROUNDING = 1e-3


def with_common_miss(outputs):
    """A fifth of the rows become one input, with a label that scores worse than nearly all others."""
    chunk = next(iter(outputs))
    logits, labels = chunk.logits.clone(), chunk.labels.clone()
    logits[::5], labels[::5] = torch.tensor([0.0, 1.0, 1.5, 2.0, 2.5]) * 3, 0
    return replace(outputs, logits=logits, labels=labels)


@pytest.mark.parametrize(
    "options",
    [
        {"plain": True},
        {"method": "last_exit", "score": {"map": "cdf"}},
        {"method": "last_exit", "score": {"map": "affine"}},
        {"method": "tight", "plain": True},
        {"method": "bonferroni", "score": {"map": "temperature"}},
        {"method": "mondrian_label"},
        {"method": "stop_then_calibrate", "stop": {"confidence": 0.99}},
    ],
    ids=str,
)
def test_copies_at_the_threshold_stay_covered_and_little_else_changes(options):
    outputs = read_outputs(arrays())[0]
    calibration = with_common_miss(outputs["calibration"])
    method = design_method(eexit.MethodSettings().updated(**options), outputs["design"], calibration.n_exits)
    exact = method.calibrate(calibration)[0]
    served = calibration.logits.clone()
    served[..., 0] -= ROUNDING / 2

    def covered(rule, logits):
        return float(
            holds_label(route(rule, logits, calibration.rows).sets, calibration.labels).double().mean()
        )

    rule, promised = exact.widened(ROUNDING), covered(exact, calibration.logits)
    assert covered(exact, served) < promised - 0.15
    assert promised <= covered(rule, served) <= promised + 0.01


def test_a_saturated_aps_threshold_is_not_raised_past_one():
    outputs = read_outputs(arrays())[0]["calibration"]
    settings = eexit.MethodSettings().updated(score={"kind": "aps", "randomised": False})
    rule = design_method(settings, None, outputs.n_exits).calibrate(outputs)[0]
    assert 0.99999 < rule.model_copy(update={"threshold": 0.99999}).widened(ROUNDING).threshold < 1


def test_a_run_covers_a_common_input_at_any_batch_size(text_run, tmp_path):
    predictor, others = eexit.load(text_run.folder), tiny.sentences(160, seed=3)
    text = "cat dog owl the"
    wrong = next(label for label in predictor.labels if label not in predictor([text])[0].set)
    rows = tiny.write_csv(tmp_path / "rows.csv", [*others, *[(text, wrong)] * 40])
    run = eexit.recalibrate(text_run.folder, rows, tmp_path / "run", method="last_exit")
    assert run.rule.threshold > run.certificate.threshold
    for company in ([], [other for other, _ in others[:20]]):
        assert wrong in eexit.load(run.folder)([text, *company])[0].set
