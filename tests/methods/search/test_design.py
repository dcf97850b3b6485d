import math
from dataclasses import replace

import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss

from eexit.errors import EexitError
from eexit.methods.search import check_method
from eexit.methods.search.choices import affine_map, cdf_map, fixed_schedule
from eexit.methods.settings import MethodSettings, ScheduleSettings
from eexit.methods.temperatures import fit_temperatures
from eexit.metrics.routed import measure
from tests.guarantees.synthetic import EVERY_METHOD, calibrate, simulate


def objective(rule, rows, weight=0.1):
    metrics = measure(rule, rows)
    return metrics["flops_fraction"] + weight * metrics["set_size"]


def test_temperatures_minimise_cross_entropy():
    rows = simulate(300, 0, exits=3)
    logits = rows.logits.double() * torch.tensor([0.1, 1, 30])[:, None]
    logits[rows.labels != 0, :, 0] = -math.inf

    def best(column):
        def loss(log_temperature):
            return log_loss(rows.labels, (column / math.exp(log_temperature)).softmax(-1))

        return math.exp(minimize_scalar(loss, bounds=(-4, 4)).x)

    expected = [best(column) for column in logits.unbind(1)]
    assert fit_temperatures(replace(rows, logits=logits)) == pytest.approx(expected, rel=1e-3)


def test_maps_standardise_and_follow_the_empirical_cdf():
    scores = torch.rand(200, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).exp()
    assert torch.allclose(affine_map(scores)(scores), (scores - scores.mean()) / scores.std())
    assert torch.allclose(cdf_map(scores)(scores), (scores <= scores[:, None]).double().mean(1))


@pytest.mark.parametrize("fit", [affine_map, cdf_map])
@pytest.mark.parametrize("scores", [[], [1.0], [1.0, 1.0, 1.0], [0.0, 0.0, 5e-324, 1.0, 1.0, 2.0]])
def test_maps_rise_strictly_whatever_they_were_fitted_on(fit, scores):
    probes = torch.tensor([0, 0.5, 1, 1.5, 2, 9, 10, math.inf], dtype=torch.float64)
    mapped = fit(torch.tensor(scores, dtype=torch.float64))(probes)
    assert (mapped.diff() > 0).all() and mapped[-1] == math.inf


def test_fixed_schedules():
    assert fixed_schedule(ScheduleSettings("even", 4), 24) == (5, 11, 17, 23)
    assert fixed_schedule(ScheduleSettings("even"), 3) == (0, 1, 2)
    assert fixed_schedule(ScheduleSettings([2, 5]), 6) == (1, 4)


def test_a_designed_schedule_drops_a_harmful_exit_and_no_added_exit_improves_it():
    rows = simulate(400, 0, exits=5, strength=(3, 4))
    rows.logits[:, 0] = 4 * rows.logits[:, 0].roll(1, 0)
    rule, _ = calibrate(rows, rows, schedule={"exits": "designed"})
    assert 0 not in rule.schedule and len(rule.schedule) > 1
    for added in range(5):
        listed = sorted({index + 1 for index in (*rule.schedule, added)})
        assert objective(rule, rows) <= objective(calibrate(rows, schedule={"exits": listed})[0], rows)


def test_a_fitted_policy_beats_first_eligible_and_a_search_of_slacks():
    rows = simulate(300, 0, exits=2, strength=(1, 5))
    options = {"budget": 4, "size_weight": 1.0, "plain": True}
    plain, fitted = (calibrate(rows, rows, policy={"fit": fit}, **options)[0] for fit in (False, True))
    searched = [objective(plain.with_policy(slack=step / 10), rows, 1.0) for step in range(30)]
    assert objective(fitted, rows, 1.0) <= min(searched) < searched[0]
    assert fitted.threshold == plain.threshold


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_calibration_rows_set_nothing_but_thresholds(options):
    design = simulate(150, 0, hard_share=0.3)
    rules = [calibrate(simulate(150, seed, hard_share=0.3), design, **options)[0] for seed in (1, 2)]
    first, second = (rule.model_dump(exclude={"threshold", "thresholds", "gate"}) for rule in rules)
    assert first == second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "best is unknown"),
        ({"on_empty": "nothing"}, "on_empty"),
        ({"alfa": 0.1}, "alfa"),
        ({"score": {"knid": "aps"}}, "knid"),
        ({"alpha": 0.001}, "at least 999"),
        ({"alpha": 0.02, "guarantee": "high_probability"}, "at least 149"),
        ({"score": {"map": "cdf"}}, "design role"),
        ({"schedule": {"exits": "designed"}}, "design role"),
        ({"policy": {"fit": True}}, "design role"),
        ({"schedule": {"exits": [0, 2]}}, "from 1 to 4"),
        ({"schedule": {"exits": [3, 2]}}, "rising"),
        ({"schedule": {"exits": "even", "count": 5}}, "has 4 exits"),
        ({"policy": {"slack": [1.0]}}, "4 scheduled exits"),
        ({"policy": {"max_depth": 2}}, "first exit runs 3"),
        ({"method": "naive", "policy": {"slack": 1.0}}, "does not read policy"),
        ({"method": "minse", "guarantee": "high_probability"}, "does not read guarantee"),
        ({"method": "minse", "minse": {"tau": 0.1}}, "minse.tau"),
        ({"method": "hybrid", "hybrid": {"alpha_point": 0.1}}, "alpha_point"),
        ({"method": "mondrian_group"}, "group_column"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(EexitError, match=message):
        check_method(MethodSettings().updated(**options), 4, 0, 100, has_groups=False, depths=(3, 6, 9, 12))
