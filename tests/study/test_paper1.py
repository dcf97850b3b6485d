import numpy as np
import pandas as pd
import pytest
from scipy import stats

import eexit
from eexit.config import shipped
from eexit.methods.search import design_method
from eexit.study.cells import Simulation
from eexit.study.config import StudyConfig
from eexit.study.options import merged, with_bases
from eexit.study.runner import run_study

SIMULATED = {"exits": 6, "labels": 8, "design_rows": 200, "calibration_rows": 200, "test_rows": 300}
PLAIN = {"plain": True}


def run(out, kind, options, cells=None, **changes):
    cells = cells or {"a": {"simulation": SIMULATED}}
    config = {"seeds": [0, 1, 2], "draws": 3, "cells": cells, "studies": {kind: options}}
    return run_study(config, out, **changes)[kind]


def test_known_answers_on_real_logits(shared, tmp_path):
    """From an independent implementation: coverage, set size and expected depth."""
    known = {
        "pathwise": [0.9332, 1.1496, 5.2136],
        "naive": [0.8416, 1.0004, 2.2988],
        "bonferroni": [0.9848, 1.4548, 8.3104],
    }
    options = {"methods": {"pathwise": PLAIN, "naive": {}, "bonferroni": {}}}
    cells = {"a": {"logits": shared / "paths/sst2_bert.npz", "roles": "fixed"}}
    tables = run(tmp_path, "comparison", options, cells, seeds=[0], settings={"on_empty": "all_labels"})
    found = tables["means"].set_index("method").loc[list(known), ["coverage", "set_size", "depth_fraction"]]
    np.testing.assert_allclose(found * [1, 1, 12], list(known.values()))
    assert tables["selection_gaps"]["estimate"].item() == pytest.approx(0.9332 - 0.8416)


def test_with_fixed_roles_a_study_gives_the_metrics_of_certify(tmp_path):
    outputs = Simulation(**SIMULATED).outputs(0)
    arrays = {
        f"{r}_{part}": getattr(o, part).numpy() for r, o in outputs.items() for part in ("logits", "labels")
    }
    np.savez(tmp_path / "a.npz", **arrays, costs=[3, 4, 6, 9, 10, 14], head_costs=[0.5] * 6)
    methods = {"tight": {"budget": 2}, "hybrid": {}, "single_exit": {}, "fast_yet_safe": {"alpha": 0.3}}
    cells = {"a": {"logits": tmp_path / "a.npz", "roles": "fixed"}}
    tables = run(tmp_path / "study", "comparison", {"methods": methods}, cells, seeds=[0])
    for method, options in methods.items():
        metrics = eexit.certify_logits(
            tmp_path / "a.npz", tmp_path / method, method=method, **options
        ).metrics
        found = tables["means"].set_index("method").loc[method]
        names = [name for name in found.dropna().index if name in metrics]
        assert len(names) >= 7
        assert found[names].tolist() == pytest.approx([metrics[name] for name in names])
    by_row = tables["test_rows"].groupby("method", sort=False)["flops_fraction"].mean()
    assert by_row.tolist() == pytest.approx(tables["means"]["flops_fraction"].tolist())


def test_selection_gaps_have_familywise_t_intervals(tmp_path):
    cells = {"a": {"simulation": SIMULATED}, "b": {"simulation": SIMULATED | {"exits": 12}, "roles": "fixed"}}
    run(tmp_path, "comparison", {"methods": {"pathwise": PLAIN, "naive": {}}}, cells)
    replicates, gaps = (
        pd.read_csv(tmp_path / f"comparison/{n}.csv") for n in ("replicates", "selection_gaps")
    )
    assert replicates.groupby("cell").size().tolist() == [18, 6]
    coverage = replicates.groupby(["method", "seed", "cell"])["coverage"].mean()
    by_seed = (coverage["pathwise"] - coverage["naive"]).unstack()
    by_seed["macro average"] = by_seed.mean(axis=1)
    for row, level in zip(gaps.itertuples(), (0.975, 0.975, 0.95), strict=True):
        expected = stats.ttest_1samp(by_seed[row.cell], 0).confidence_interval(level)
        assert (row.low, row.high) == pytest.approx(expected)
        assert row.bootstrap_low < row.estimate < row.bootstrap_high


def test_one_threshold_serves_the_pathwise_frontier(tmp_path):
    restricted = {"method": "pathwise", "plain": True, "policy": {"fit": True}, "size_weight": 0.5}
    methods = {"pathwise": PLAIN, "restricted": restricted, "single_exit": {}, "naive": {"budget": 2}}
    tables = run(tmp_path, "frontier", {"methods": methods, "budgets": [1, 2, 4], "max_flops": [0.5, 1]})
    points = tables["replicates"].set_index(["method", "value", "seed", "draw"]).sort_index()
    assert (
        points.loc[["pathwise", "restricted"]].groupby(["seed", "draw"])["threshold"].nunique() == 1
    ).all()
    later = points.loc["restricted", "flops_fraction"] - points.loc["pathwise", "flops_fraction"]
    assert later.min() >= 0 and later.max() > 0
    assert (points.loc[("single_exit", 0.5), "flops_fraction"] <= 0.5).all()
    assert tables["means"].groupby("method", sort=False).size().tolist() == [3, 3, 2, 1]


def test_a_search_that_is_shared_between_caps_picks_what_its_own_would(tmp_path):
    options = {"methods": {"stop_then_calibrate": {}}, "max_flops": [0.5, 0.8]}
    swept = run(tmp_path, "frontier", options, {"a": {"simulation": SIMULATED, "roles": "fixed"}}, seeds=[0])
    outputs = Simulation(**SIMULATED).outputs(0)
    for point in swept["replicates"].itertuples():
        settings = eexit.MethodSettings(method="stop_then_calibrate", max_flops=point.value)
        rule, _ = design_method(settings, outputs["design"], 6, 200).calibrate(outputs["calibration"])
        assert rule.threshold == point.threshold
    assert swept["replicates"]["threshold"].is_unique


def test_the_grid_is_each_point_run_alone(tmp_path):
    methods = {"pathwise": PLAIN, "bonferroni": {}, "avcs": {}}
    options = {"methods": methods, "exits": [2, 6], "calibration_rows": [50, 100]}
    grid = run(tmp_path / "grid", "grid", options, seeds=[0])["means"].set_index(
        ["calibration_rows", "exits"]
    )
    degenerate = grid[(grid["method"] == "bonferroni") & (grid["set_size"] == 8)]
    assert degenerate.index.tolist() == [(50, 6)]  # Where exits > alpha (n + 1).
    assert degenerate["certified"].item() == 0
    del methods["avcs"]  # Its random draws follow the exits' numbers.
    options = {"methods": methods, "calibration_rows": 50, "settings": {"schedule": {"exits": [3, 6]}}}
    alone, figures = (
        run(tmp_path / "alone", "comparison", options, seeds=[0])["means"],
        ["coverage", "set_size", "flops_fraction"],
    )
    np.testing.assert_allclose(grid.loc[(50, 2), figures][:2], alone[figures])


def test_coverage_over_calibration_draws_follows_its_beta_law(tmp_path):
    cells = {"a": {"simulation": SIMULATED | {"test_rows": 5000}}}
    floors = run(tmp_path, "floors", {"calibration_rows": [50, 200], "deltas": [0.1]}, cells)["floors"]
    for row, law in zip(floors.itertuples(), [stats.beta(46, 5), stats.beta(181, 20)], strict=True):
        assert (row.mean_coverage, row.deviation) == pytest.approx((law.mean(), law.std()), abs=0.003)
        assert row.beta_floor == pytest.approx(law.ppf(0.1))
        assert row.above_beta == pytest.approx(0.9, abs=0.02)
        assert row.above_dkw > row.above_beta


def test_thresholds_by_group_survive_a_shift(tmp_path):
    cells = {"a": {"simulation": SIMULATED | {"calibration_rows": 1000, "test_rows": 1000}}}
    tables = run(tmp_path, "group_shift", {"groups": "column", "settings": {"on_empty": "all_labels"}}, cells)
    assert set(tables["replicates"]["hardest"]) == {"hard"}
    pooled, mondrian = tables["means"].itertuples()
    assert pooled.hardest_coverage < 0.75 and pooled.shifted_coverage < 0.87
    assert mondrian.hardest_coverage > 0.88 and mondrian.shifted_coverage > 0.89
    row = tables["replicates"].iloc[0]
    covered, extra = 1000 * row["coverage"], 2 * row["hardest_test_rows"]
    assert row["shifted_coverage"] == pytest.approx(
        (covered + extra * row["hardest_coverage"]) / (1000 + extra)
    )


def test_the_cost_of_the_path_agrees_with_a_plain_computation(tmp_path):
    cells = {"a": {"simulation": SIMULATED, "roles": "fixed"}}
    found = run(tmp_path, "path_cost", {}, cells, seeds=[0])["means"].iloc[0]
    outputs = Simulation(**SIMULATED).outputs(0)
    calibration, test = (
        -outputs[role].logits.double().log_softmax(-1).numpy() for role in ("calibration", "test")
    )
    true = calibration[np.arange(200), :, outputs["calibration"].labels]
    path, last, excess = (
        np.sort(each)[180] for each in (true.max(1), true[:, -1], true.max(1) - true[:, -1])
    )
    inflation = ((test.max(1) <= path).sum(1) - (test[:, -1] <= last).sum(1)).clip(0).mean()
    assert found[["t_star", "observed_inflation", "gap_within_bound"]].tolist() == pytest.approx(
        [excess, inflation, 1]
    )


@pytest.mark.parametrize("name", [name for name in shipped(studies=True) if name.startswith("paper1")])
def test_every_config_parses(name):
    config = StudyConfig.load(name)
    assert list(config.plan()) == list(config.studies)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("paper1_encoders", ["sst2-bert", "mnli-bert"]),
        ("paper1_vision", ["cifar100"]),
        ("paper1_depths", ["imagenet-vit-l"]),
        ("paper1_simulation", ["simulated"]),
    ],
)
def test_the_papers_scale_runs_on_a_stand_in(name, cells, checkpoint, role_files, tmp_path):
    """Tiny data and backbones take the place of a cell's own. Its training and the studies' methods stay."""
    config = with_bases(name)
    digits = {
        "path": "sklearn:digits",
        "train_rows": 64,
        "design_rows": 40,
        "calibration_rows": 60,
        "test_rows": 30,
    }
    for cell in (config["cells"][cell] for cell in cells if cell != "simulated"):
        text = name == "paper1_encoders"
        cell["model"] |= {
            "backbone": checkpoint("bert" if text else "vit"),
            "max_length": 32 if text else None,
        }
        cell |= {"data": role_files if text else digits, "trainer": {"max_steps": 2, "accelerator": "cpu"}}
    sizes = {
        "frontier": {"calibration_rows": 50, "budgets": [4], "max_flops": [0.8]},
        "grid": {"exits": [2], "calibration_rows": [50]},
        "depths": {"calibration_rows": 50},
    }
    config = merged(
        config, {"studies": {study: sizes[study] for study in sizes if study in config["studies"]}}
    )
    tables = run_study(config, tmp_path, cells=cells, seeds=[0], draws=1, latency=False)
    assert list(tables) == list(config["studies"])
    for study in tables.values():
        assert study["replicates"].filter(regex="^coverage$|inflation").notna().all(axis=None)
