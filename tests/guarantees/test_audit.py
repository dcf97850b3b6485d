"""The audit's detector, on simulated rows. benchmarks/audit.py runs the default threshold for longer."""

import numpy as np
import pytest

from eexit.conformal.exchangeability import DisagreementDetector


def differing(random, agreement, rows):
    return (random.random(rows) >= agreement).tolist()


@pytest.mark.parametrize(
    ("agreement", "stated", "rows"), [(0.99, 100_000, 8_000_000), (0.9, 500, 400_000), (0.5, 500, 400_000)]
)
def test_false_alarms_are_as_rare_as_stated_when_the_promise_barely_holds(agreement, stated, rows):
    detector, random = DisagreementDetector(agreement, stated), np.random.default_rng(0)
    alarms = sum(len(detector.update(differing(random, agreement, rows // 40))) for _ in range(40))
    assert stated <= rows / alarms < 5 * stated


def test_a_fall_after_a_long_healthy_stretch_is_caught_within_500_rows():
    random, caught, runs = np.random.default_rng(0), 0, 200
    for _ in range(runs):
        detector = DisagreementDetector(0.99)
        false_alarms = detector.update(differing(random, 0.99, 20_000))
        caught += bool(detector.update(differing(random, 0.95, 500))) and not false_alarms
    assert detector.threshold >= 100_000 and caught >= 0.9 * runs
