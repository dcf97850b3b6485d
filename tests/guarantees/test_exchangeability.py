"""False alarms stay within their level, by the 99.9% binomial point, and real changes are caught."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from eexit.conformal.exchangeability import DriftMonitor, confidence, coverage_p
from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.methods.pathwise import Pathwise
from eexit.methods.settings import MethodSettings
from eexit.metrics.routed import check_exchangeability, drift_scores


def allowed(draws, level):
    return stats.binom.ppf(0.999, draws, level)


def column(values):
    return torch.tensor(values)[:, None]


def role(random, rows, signal=2.0):
    labels, logits = random.integers(4, size=rows), random.normal(size=(rows, 3, 4))
    logits[np.arange(rows), :, labels] += signal
    rows = Rows(torch.arange(rows))
    return ExitOutputs("rows", torch.tensor(logits), torch.tensor(labels), rows, Costs.cumulative([1, 2, 3]))


def failed(calibration, test):
    rule, claim = Pathwise(MethodSettings(), (0, 1, 2)).calibrate(calibration)
    scores = -test.logits.log_softmax(-1).amin(1)[torch.arange(len(test)), test.labels]
    coverage = float((scores <= rule.threshold).double().mean())
    return check_exchangeability(claim, drift_scores(calibration), test, coverage)["failed"]


def test_confidence_is_the_log_odds_of_the_best_label():
    logits = torch.tensor([[0.2, 0.5, 0.3], [1.0, 0.0, 0.0]]).log()
    assert confidence(logits).tolist() == pytest.approx([0, np.inf], abs=1e-6)


def test_the_coverage_law_matches_a_simulation():
    scores = np.random.default_rng(0).random((20_000, 50))
    covered = (scores[:, 20:] <= np.sort(scores[:, :20])[:, 18:19]).sum(1)
    assert coverage_p(23, 30, 20, 19) == pytest.approx((covered <= 23).mean(), abs=0.007)


def test_random_splits_fail_no_more_often_than_the_level():
    random = np.random.default_rng(0)
    assert sum(bool(failed(role(random, 100), role(random, 150))) for _ in range(300)) <= allowed(300, 0.01)


def test_each_test_catches_its_kind_of_change():
    random = np.random.default_rng(0)
    calibration, test = role(random, 400), role(random, 400)
    assert failed(calibration, role(random, 400, signal=3.0)) == ["scores"]
    assert failed(calibration, replace(test, labels=test.labels.roll(1))) == ["coverage"]
    longer = replace(
        test.costs, backbone=test.costs.backbone * torch.linspace(1, 2, 400)[:, None], full=torch.ones(400)
    )
    assert failed(calibration, replace(test, costs=longer)) == ["scores"]


@pytest.mark.parametrize("rounding", [8, 0], ids=["continuous", "ties"])
def test_a_monitor_read_after_every_row_keeps_its_level_and_a_repeated_test_does_not(rounding):
    random, alarms, repeated = np.random.default_rng(0), 0, 0
    for seed in range(150):
        reference, stream = np.split(random.normal(size=400).round(rounding), [100])
        monitor = DriftMonitor(column(reference), level=0.1, seed=seed)
        monitor.update(column(stream))
        alarms += monitor.alarm
        seen = np.arange(1, 301)
        repeated += (
            abs(stream.cumsum() / seen - reference.mean()) > 1.645 * np.sqrt(1 / seen + 1 / 100)
        ).any()
    assert alarms <= allowed(150, 0.1) < repeated


@pytest.mark.parametrize(("mean", "spread"), [(0.7, 1), (-0.7, 1), (0, 2.5)])
def test_a_monitor_catches_a_late_change(mean, spread):
    random = np.random.default_rng(0)
    monitor = DriftMonitor(column(random.normal(size=500)))
    monitor.update(column(random.normal(size=3000)))
    assert not monitor.alarm
    monitor.update(column(random.normal(mean, spread, size=300)))
    assert monitor.alarm
