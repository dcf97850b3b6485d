"""The design role's choice of a first pass, under each promise, on simulated logits."""

from dataclasses import replace

import pytest
import torch

import eexit
from eexit.conformal.outputs import JoinedLogits
from eexit.methods.agreement import against_last_exit
from eexit.methods.search.first_pass import best_first_pass
from eexit.methods.settings import MethodSettings
from eexit.run.logits import write_outputs
from tests.guarantees.synthetic import simulate


def with_pass(plain, noise, cost):
    """A pass that gives the last exit's logits with noise, at this share of the full model's cost."""
    first = plain.logits[:, -1:]
    first = first + noise * torch.randn(first.shape, generator=torch.Generator().manual_seed(1))
    costs = plain.costs.with_first_pass(0.01, cost * float(plain.costs.full))
    return replace(plain, logits=JoinedLogits(first, plain.logits), costs=costs)


@pytest.mark.parametrize(
    "promise",
    [{"agreement": 0.95}, {"max_error": 0.05}, {}, {"method": "stop_then_calibrate", "max_flops": 0.6}],
)
def test_a_pass_is_kept_only_if_it_pays(promise):
    settings, plain = MethodSettings(**promise), simulate(400, 0, exits=2, strength=(0.0, 3.5))
    plain = against_last_exit(plain) if settings.follows_model else plain
    poor = {1: with_pass(plain, 30.0, 0.55), 2: with_pass(plain, 0.0, 1.0)}
    assert best_first_pass(settings, plain, poor, 1000)[0] == 0
    assert best_first_pass(settings, plain, {1: poor[1], 3: with_pass(plain, 0.2, 0.3)}, 1000)[0] == 3


def test_a_logits_file_counts_the_pass_only_where_it_is_scheduled(tmp_path):
    roles = enumerate(("calibration", "test"))
    outputs = {role: with_pass(simulate(100, seed, exits=2), 0.2, 0.4) for seed, role in roles}
    write_outputs(tmp_path / "logits.npz", outputs, list("abcde"))
    for exits, depth, flops in (([1], 2, 0.405), ([3], 2, 1.0)):
        options = {"schedule": {"exits": exits}, "policy": {"max_depth": depth}}
        run = eexit.certify_logits(tmp_path / "logits.npz", tmp_path / str(exits), **options)
        assert (run.metrics.expected_depth, run.metrics.flops_fraction) == (depth, pytest.approx(flops))
        assert run.rule.depths == (depth,) and not run.metrics.exchangeability["failed"]
