import math
from dataclasses import replace

import pytest
import torch

from eexit.conformal.outputs import Costs
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.methods.scoring import Scoring
from eexit.methods.search import check_method, design_method, freeze
from eexit.methods.search.candidates import Candidate, SearchSpace
from eexit.methods.search.estimates import MOST_ROWS, Estimate, ScoreTable, sample
from eexit.methods.search.frontier import Target, every_candidate, size_and_cost
from eexit.methods.search.gates import best_levels, between_values
from eexit.methods.settings import MethodSettings
from eexit.metrics.routed import measure
from tests.guarantees.synthetic import calibrate, decide, outputs_of, simulate

SEARCHING = ["pathwise", "tight", "stop_then_calibrate", "single_exit", "auto"]


def roles(sizes=(600, 2000, 2000), **data):
    return [simulate(n, seed, **data) for seed, n in enumerate(sizes)]


def measured(design, calibration, test, **options):
    rule, claim = calibrate(calibration, design, **options)
    return rule, claim, measure(rule, test)


@pytest.mark.parametrize(("labels", "tolerance"), [(2, 0), (40, 0), (700, 0.03)])
def test_tables_count_the_labels_within_a_threshold(labels, tolerance):
    rows = simulate(30, 0, labels=labels, ties=labels == 2)
    rows.logits[:9, 1, 0] = -math.inf
    path = (-rows.logits.double().log_softmax(-1)).cummax(1).values
    thresholds = torch.tensor([0, math.log(2), 3, 6, 7, 8, math.inf], dtype=torch.float64)
    positions = torch.randint(4, (30, 7), generator=torch.Generator().manual_seed(0))
    counted = (path[torch.arange(30)[:, None], positions] <= thresholds[:, None]).sum(-1).double()
    sizes = ScoreTable.of(rows, Scoring(), range(4), along_path=True).sizes(positions, thresholds)
    assert torch.allclose(sizes, counted, rtol=tolerance, atol=0)


@pytest.mark.parametrize("on_empty", ["best_label", "all_labels"])
def test_estimates_match_what_each_kind_of_candidate_then_does(on_empty):
    costs = replace(Costs.cumulative([1, 2, 3, 4]), heads=torch.full((4,), 0.2, dtype=torch.float64))
    design, fresh = (replace(simulate(1200, seed, labels=8), costs=costs) for seed in (0, 1))
    settings = MethodSettings(method="auto", on_empty=on_empty)
    space = SearchSpace(settings, design, len(fresh))
    candidates = every_candidate(space)[::17]
    assert len({each.complexity[0] for each in candidates}) == 6
    for each in candidates:
        size, cost = size_and_cost(freeze(each, space).calibrate(fresh)[0], fresh, costs)
        assert size == pytest.approx(each.estimate.size, abs=6 * each.estimate.size_error + 0.01)
        assert cost == pytest.approx(each.estimate.cost, abs=6 * each.estimate.cost_error + 0.01)


def test_a_standard_error_is_near_the_spread_of_estimates():
    settings = MethodSettings().updated(method="single_exit", score={"map": "none"})
    found = [design_method(settings, simulate(400, s, exits=1, labels=20), 1, 400).search for s in range(80)]
    sizes, errors = (
        torch.tensor([f["chosen"][k] for f in found]) for k in ("estimated_set_size", "set_size_error")
    )
    assert errors.mean() == pytest.approx(sizes.std(), rel=0.25)


def test_best_levels_match_a_sweep():
    generator = torch.Generator().manual_seed(0)
    confidence = torch.randint(1, 12, (40,), generator=generator).double() / 12
    gain = torch.randn(40, 30, generator=generator, dtype=torch.float64) + torch.linspace(-2, 2, 30)
    swept = torch.stack([gain[confidence >= level / 12].sum(0) for level in range(13)]).amax(0)
    assert torch.allclose((gain * (confidence[:, None] >= best_levels(confidence, gain))).sum(0), swept)


def candidate(method, size, cost, error=0.0, gate=None):
    return Candidate(method, "none", Scoring(), (0,), Estimate(size, cost, error, 0, error), None, gate)


def test_a_confidence_level_keeps_its_stops_and_avoids_a_common_value():
    values = torch.tensor([0.5, 0.7, 0.7, 0.7, 0.8, 1.0], dtype=torch.float64)
    levels = torch.tensor([0.5, 0.7, 0.71, 1.0], dtype=torch.float64)
    moved = between_values(levels, values)
    assert torch.equal(values[:, None] >= moved, values[:, None] >= levels)
    assert (values[:, None] - moved).abs().min() > 0.04


def test_a_tie_goes_to_the_simpler_and_a_cap_needs_a_margin():
    target, single = Target("max_set_size", 2.0, True, 1.8, margin=1.0), candidate("single_exit", 1.9, 0.505)
    tied, cheaper = (candidate("stop_then_calibrate", 1.9, cost, gate="learned") for cost in (0.5, 0.4))
    lucky = candidate("tight", 1.95, 0.2, error=0.1)
    assert target.choose([tied, lucky, single]) is single
    assert target.choose([cheaper, lucky, single]) is cheaper


@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_weak_head_spoils_only_the_plain_path(spoiled):
    data = roles(exits=5, labels=20, strength=(3, 4))
    for rows in data:
        rows.logits[:, spoiled] = 3 * rows.logits[:, spoiled].roll(1, 0)
    (rule, _, designed), (published, _, plain) = (measured(*data, plain=flag) for flag in (False, True))
    assert designed["set_size"] < 1.5 < 5 < plain["set_size"]
    assert published == calibrate(data[1])[0]
    assert measure(rule.with_policy(budget=4), data[2])["expected_depth"] < designed["expected_depth"] < 5


def test_dear_heads_thin_the_schedule():
    design = simulate(500, 0, exits=12, strength=(0.5, 3))
    dear = replace(design.costs, heads=torch.full((12,), 2.0, dtype=torch.float64))
    free, thinned = (calibrate(design, rows)[0].schedule for rows in (design, replace(design, costs=dear)))
    assert len(thinned) < len(free) and thinned[-1] == 11


def test_explicit_options_win_over_the_designed_default():
    design = simulate(300, 0, labels=20, strength=(0, 4))
    assert calibrate(design, design, score={"map": "none"})[0].scoring == Scoring()
    assert calibrate(design, design, score={"map": "cdf"})[0].scoring.maps
    assert calibrate(design, design, schedule={"exits": [1, 3]})[0].schedule == (0, 2)
    for options in (
        {"schedule": {"exits": "all"}},
        {"policy": {"max_depth": 1}},
        {"policy": {"slack": [0.0] * 4}},
    ):
        assert calibrate(design, design, **options)[0].schedule == (0, 1, 2, 3)


@pytest.mark.parametrize("method", SEARCHING)
def test_a_looser_size_target_is_met_at_less_cost(method):
    data = roles(labels=10)
    tight, loose = (measured(*data, method=method, max_set_size=cap)[2] for cap in (2.0, 5.0))
    assert tight["set_size"] < 2.0 * 1.05 and loose["set_size"] < 5.0 * 1.05
    assert loose["flops_fraction"] < tight["flops_fraction"]


def test_a_cap_on_cost_is_met_with_sets_below_the_single_exit_s():
    data = roles(labels=10)
    auto, single = (measured(*data, method=name, max_flops=0.65)[2] for name in ("auto", "single_exit"))
    assert auto["flops_fraction"] <= 0.66 and auto["set_size"] < single["set_size"]


def test_a_latency_cap_reads_measured_time_and_says_when_there_is_none():
    design = simulate(300, 0, labels=10)
    timed = replace(design, costs=replace(design.costs, latency=Costs.cumulative([1, 2, 3, 10])))
    (by_time, measured_claim), (by_costs, claim) = (
        calibrate(design, rows, method="single_exit", max_latency=0.35) for rows in (timed, design)
    )
    assert (by_time.schedule, by_costs.schedule) == ((2,), (0,))
    assert not measured_claim.warnings and "No timings" in claim.warnings[0]


def test_an_unreachable_target_gives_the_nearest_point_and_still_covers():
    data = roles(labels=10, strength=(0.5, 2))
    _, claim, metrics = measured(*data, method="auto", max_set_size=1.0)
    assert (
        claim.certified
        and "unreachable" in claim.warnings[0]
        and not claim.details["search"]["target"]["met"]
    )
    assert metrics["set_size"] < 1.05 * measured(*data, method="last_exit")[2]["set_size"]
    rule, claim, _ = measured(*data, method="auto", max_flops=0.01)
    assert rule.schedule == (0,) and "unreachable" in claim.warnings[0]


def test_auto_stops_at_the_first_block_when_it_is_as_good_as_the_last():
    design = simulate(500, 0, exits=1, strength=(3, 3))
    design = outputs_of(design.logits.expand(-1, 4, -1), design.labels)
    rule, claim = calibrate(design, design, method="auto")
    assert (claim.method, rule.schedule) == ("single_exit", (0,))


@pytest.mark.parametrize("method", SEARCHING)
@pytest.mark.parametrize("n_design", [1, 29])
def test_a_tiny_design_role_is_not_searched(method, n_design):
    rule, claim = calibrate(simulate(99, 1), simulate(n_design, 0), method=method)
    assert rule.schedule == ((0, 1, 2, 3) if method in ("pathwise", "tight") else (3,))
    assert claim.certified and rule.scoring == Scoring() and "Nothing was searched" in claim.warnings[0]


def awkward_rows(kind, seed):
    rows = simulate(60, seed, exits=1 if kind == "one exit" else 3, labels=2 if kind == "two labels" else 4)
    if kind == "ruled out":
        rows.logits[::2, 0, 1:] = rows.logits[::5, -1, 0] = -math.inf
    if kind == "unseen":
        rows.labels[: 30 if seed == 0 else 2] = UNSEEN
    scale = {"constant": 0, "saturated": 1e4}.get(kind, 1)
    return replace(rows, logits=rows.logits * scale)


@pytest.mark.parametrize("method", SEARCHING)
@pytest.mark.parametrize("kind", ["one exit", "two labels", "ruled out", "unseen", "constant", "saturated"])
def test_awkward_logits_still_give_finite_estimates_and_covering_sets(method, kind):
    calibration = awkward_rows(kind, 1)
    rule, claim = calibrate(calibration, awkward_rows(kind, 0), method=method)
    chosen, sets = claim.details["search"]["chosen"], decide(rule, calibration).sets
    assert all(math.isfinite(value) for value in chosen.values() if isinstance(value, float))
    assert (sets[torch.arange(60), calibration.labels] & (calibration.labels != UNSEEN)).sum() >= claim.rank


def test_a_large_design_role_is_sampled_from_end_to_end():
    rows = simulate(3 * MOST_ROWS, 0, exits=2, labels=100)
    rows = replace(rows, rows=replace(rows.rows, keys=torch.arange(len(rows))))
    kept = sample(rows, 0.1)
    assert len(kept) == MOST_ROWS and kept.rows.keys.double().mean() == pytest.approx(len(rows) / 2, rel=0.05)
    assert torch.equal(kept.logits, rows.logits[kept.rows.keys])
    assert torch.equal(kept.labels, rows.labels[kept.rows.keys])


def test_rows_of_many_labels_are_searched_coarsely_and_sized_rightly():
    design = simulate(120, 0, exits=3, labels=1500)
    rule, claim = calibrate(design, design, method="auto")
    chosen = claim.details["search"]["chosen"]
    assert measure(rule, design)["set_size"] == pytest.approx(chosen["estimated_set_size"], rel=0.2)


@pytest.mark.parametrize(
    ("options", "n_design", "message"),
    [
        ({"method": "auto"}, 0, "method auto is fitted on the design role"),
        ({"method": "stop_then_calibrate"}, 0, "stop.confidence"),
        ({"method": "single_exit"}, 0, "one exit in schedule.exits"),
        ({"max_set_size": 2}, 0, "design role"),
        ({"max_set_size": 0}, 99, "above 0"),
        ({"max_set_size": math.nan}, 99, "finite"),
        ({"max_flops": 50}, 99, "fraction"),
        ({"max_flops": 0.5, "max_set_size": 2}, 99, "one target"),
        ({"plain": True, "max_set_size": 2}, 99, "plain fixes"),
        ({"policy": {"slack": 1.0}, "max_flops": 0.5}, 99, "policy fixes"),
        ({"method": "bonferroni", "max_set_size": 2}, 99, "does not read max_set_size"),
        ({"method": "tight", "policy": {"slack": 1.0}}, 99, "does not read policy"),
        ({"stop": {"gate": "learned", "confidence": 0.9}}, 99, "leave out"),
    ],
)
def test_impossible_searches_are_refused(options, n_design, message):
    with pytest.raises(EexitError, match=message):
        check_method(MethodSettings().updated(**options), 4, n_design, 100)
