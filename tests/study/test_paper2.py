import math

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from eexit.errors import EexitError
from eexit.run.logits import read_outputs
from eexit.study.cells import SeedOutputs
from eexit.study.config import StudyConfig
from eexit.study.options import with_bases
from eexit.study.paper2 import STUDIES
from eexit.study.paper2.gaps import correlation
from eexit.study.paper2.trials import over_seeds
from eexit.study.runner import run_study

SEEDS, EXITS, DELTA = (0, 1, 2), 4, 0.05
ROWS = {"train": 300, "design": 120, "calibration": 100, "test": 400}
LABELS = {"two": 2, "five": 5}
SCALES = {"two": 0.8, "five": 1.0}
CANDIDATES = [0.1, 0.3, 0.5, 0.7]


def memorised(seed, n_labels, rows=ROWS):
    """Deeper exits are better, and far better on the train rows."""
    generator, arrays = np.random.default_rng([seed, n_labels]), {}
    for role, n in rows.items():
        labels, logits = generator.integers(n_labels, size=n), generator.normal(size=(n, EXITS, n_labels))
        logits[np.arange(n), :, labels] += np.linspace(0.5, 5 if role == "train" else 1.5, EXITS)
        arrays |= {f"{role}_logits": (1.5 * logits).astype("float32"), f"{role}_labels": labels}
    return arrays


def by_hand(cell, seed, role, threshold, rows=None):
    """The error, E[D], H(D) and ECE of the entropy rule."""
    arrays = memorised(seed, LABELS[cell])
    chances = special.softmax(arrays[f"{role}_logits"][:rows].astype(float), -1)
    leaves = stats.entropy(chances, axis=-1) < threshold
    leaves[:, -1] = True
    exits = leaves.argmax(1)
    taken = chances[np.arange(len(exits)), exits]
    right = taken.argmax(1) == arrays[f"{role}_labels"][:rows]
    excess = np.histogram(taken.max(1), 15, (0, 1), weights=taken.max(1) - right)[0]
    return (
        1 - right.mean(),
        exits.mean() + 1,
        stats.entropy(np.bincount(exits)),
        abs(excess).sum() / len(exits),
    )


def gap_by_hand(cell, seed, threshold):
    return by_hand(cell, seed, "test", threshold)[0] - by_hand(cell, seed, "train", threshold)[0]


def equation_8(entropy, n):
    bits = entropy / math.log(2)
    return 1.17741 * math.sqrt(bits / n) + math.sqrt(math.log(EXITS * 2 * math.sqrt(n) / DELTA) / (2 * n))


def on_logits(folder, studies, seeds=SEEDS, rows=ROWS):
    cells = {name: {"logits": [folder / f"{name}{seed}.npz" for seed in seeds]} for name in LABELS}
    for name, cell in cells.items():
        for seed, path in zip(seeds, cell["logits"], strict=True):
            np.savez(path, **memorised(seed, LABELS[name], rows))
    return run_study({"seeds": list(seeds), "cells": cells, "studies": studies}, folder / "out")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("paper2")


@pytest.fixture(scope="module")
def tables(folder):
    selection = {"candidates": CANDIDATES, "few_rows": 15}
    return on_logits(folder, {name: {} for name in STUDIES} | {"threshold_selection": selection})


@pytest.mark.parametrize("cell", LABELS)
def test_gap_bound_and_tightness_are_those_computed_by_hand(tables, cell):
    threshold, row = 0.5 * SCALES[cell], tables["tightness"]["summary"].set_index("cell").loc[cell]
    test = np.mean([by_hand(cell, seed, "test", threshold) for seed in SEEDS], 0)
    gaps = [gap_by_hand(cell, seed, threshold) for seed in SEEDS]
    term = np.mean([equation_8(by_hand(cell, seed, "calibration", threshold)[2], 100) for seed in SEEDS])
    assert list(row[["test_error", "expected_depth", "exit_entropy", "ece"]]) == pytest.approx(test, abs=1e-5)
    assert list(row[["gap", "gap_deviation", "term", "tightness"]]) == pytest.approx(
        [np.mean(gaps), np.std(gaps, ddof=1), term, term / np.mean(gaps)], rel=1e-4
    )


def test_no_bound_on_train_rows_is_certified_and_the_page_says_so(tables, folder):
    bounds = tables["tightness"]["bounds"].set_index(["cell", "role", "name"])
    assert list(bounds["certified"]) == list(bounds.index.get_level_values("role") == "calibration")
    assert bounds.loc[("five", "train", "equation_2"), "below_test_error"] > 0
    assert "memorises" in bounds.loc[("five", "train", "equation_2"), "reason"]
    assert (folder / "out" / "report.html").read_text().count(">NOT CERTIFIED<") == 4


@pytest.mark.parametrize(("rule", "choices"), [("fixed", 1), ("sound_bound", len(CANDIDATES))])
def test_a_threshold_chosen_on_calibration_rows_shares_delta(tmp_path, rule, choices):
    options = {"selection": rule} | ({"candidates": CANDIDATES} if choices > 1 else {})
    found = on_logits(tmp_path, {"tightness": {"rule": options, "cells": ["five"]}}, [0])["tightness"]
    errors = round(100 * by_hand("five", 0, "calibration", found["seeds"]["threshold"].item())[0])
    value = found["bounds"].set_index("name").loc["clopper_pearson", "value"]
    assert stats.binom.cdf(errors, 100, value) == pytest.approx(DELTA / choices)


def test_calibration_rows_that_copy_train_rows_certify_nothing(tmp_path):
    np.savez(tmp_path / "logits.npz", **memorised(0, 2))
    outputs = read_outputs(tmp_path / "logits.npz")[0]
    found = STUDIES["tightness"]().measure(SeedOutputs(0, outputs | {"calibration": outputs["train"]}))
    assert not found["seeds"]["certified"].any() and not found["seed_bounds"]["certified"].any()


def test_one_uncertified_seed_or_a_negative_gap_shows_in_the_summary():
    seeds = pd.DataFrame(
        {"cell": "a", "seed": [0, 1], "gap": [0.1, -0.3], "term": 1, "certified": [True, False]}
    )
    row = over_seeds(seeds, ["cell"]).iloc[0]
    assert not row["certified"] and math.isnan(row["tightness"])


def test_the_correlation_and_slopes_are_those_computed_by_hand(tables):
    entropies, gaps = np.array(
        [
            [
                [(by_hand(cell, seed, "test", value)[2], gap_by_hand(cell, seed, value)) for seed in SEEDS]
                for value in SCALES[cell] * np.array([0.3, 0.5, 0.7])
            ]
            for cell in LABELS
        ]
    ).transpose(3, 0, 2, 1)  # [cells, seeds, thresholds]
    r = np.corrcoef(entropies.mean(1).ravel(), gaps.mean(1).ravel())[0, 1]
    fisher = np.tanh(np.arctanh(r) + np.array([-1.96, 1.96]) / math.sqrt(6 - 3))
    pooled = tables["gap_entropy"]["correlations"].iloc[0]
    assert list(pooled[["r", "low", "high"]]) == pytest.approx([r, *fisher], abs=1e-4)
    slopes = [np.polyfit(x, y, 1)[0] for x, y in zip(entropies[0], gaps[0], strict=True)]
    expected = [np.mean(slopes), *stats.ttest_1samp(slopes, 0).confidence_interval(1 - 0.05 / 2)]
    assert list(tables["gap_entropy"]["slopes"].iloc[0, 1:]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("error")
def test_a_constant_or_two_points_have_no_correlation():
    assert math.isnan(correlation([0, 0, 0], [1, 2, 3], 0.95)["r"])
    assert math.isnan(correlation([0, 1], [1, 2], 0.95)["r"])


def test_the_ablation_tests_each_policy_against_full_depth(tables):
    summary, tests = (
        tables["policy_ablation"][name].query("cell == 'five'") for name in ("summary", "tests")
    )
    assert list(summary.iloc[-1][["expected_depth", "exit_entropy", "speed_up"]]) == [EXITS, 0, 1]
    assert list(summary["speed_up"]) == pytest.approx(list(EXITS / summary["expected_depth"]))
    expected = stats.ttest_rel(*([gap_by_hand("five", seed, value) for seed in SEEDS] for value in (0.7, 0)))
    found = tests.set_index("comparison").loc["gap: aggressive less full_depth"]
    assert list(found[["t", "adjusted_p"]]) == pytest.approx(
        [expected.statistic, min(1, 12 * expected.pvalue)], rel=1e-4
    )


@pytest.mark.parametrize(
    ("rule", "role", "rows", "term"),
    [
        ("validation", "design", None, lambda entropy: 0),
        ("few_validation", "design", 15, lambda entropy: 0),
        ("bound", "train", None, lambda entropy: equation_8(entropy * math.log(2), 300)),
        ("sound_bound", "calibration", None, lambda entropy: equation_8(entropy, 100)),
    ],
)
def test_each_selection_minimises_its_objective_on_its_own_rows(tables, rule, role, rows, term):
    def objective(cell, seed, threshold):
        error, depth, entropy, _ = by_hand(cell, seed, role, threshold, rows)
        return round(error + term(entropy), 9), depth

    chosen = tables["threshold_selection"]["seeds"].query("rule == @rule")
    assert len(chosen) == len(LABELS) * len(SEEDS)
    for row in chosen.itertuples():
        least = min(objective(row.cell, row.seed, SCALES[row.cell] * value) for value in CANDIDATES)
        assert objective(row.cell, row.seed, row.threshold) == least


def test_the_excess_error_is_over_validation_tuning(tables):
    summary = tables["threshold_selection"]["summary"].query("cell == 'two'").set_index("rule")
    expected = summary["test_error"] - summary.loc["validation", "test_error"]
    assert list(summary["excess_error"]) == pytest.approx(list(expected))


@pytest.mark.parametrize(
    ("studies", "missing", "message"),
    [
        ({"tightness": {}}, "train", "studies.tightness.*Add train_logits"),
        ({"threshold_selection": {}}, "design", "validation needs a design role"),
        ({"gap_entropy": {"thresholds": [-1]}}, None, "at least 0 for entropy; got -1"),
        ({"policy_ablation": {"baseline": "deep"}}, None, "deep is none of the policies"),
        ({"policy_ablation": {"policies": {"a": {"treshold": 1}}}}, None, "policies.a.treshold"),
    ],
)
def test_a_slip_is_refused_before_anything_is_measured(tmp_path, studies, missing, message):
    with pytest.raises(EexitError, match=message):
        on_logits(tmp_path, studies, [0], {role: n for role, n in ROWS.items() if role != missing})
    assert not list(tmp_path.glob("out/**/*.json"))


@pytest.mark.parametrize(
    ("name", "n_cells", "regime"), [("paper2", 15, "joint"), ("paper2_small", 7, "frozen")]
)
def test_the_shipped_configs_parse_and_hold_every_study(name, n_cells, regime):
    config = StudyConfig.load(name)
    assert {type(study) for study in config.plan().values()} == set(STUDIES.values())
    assert (
        len({(cell.data.path, cell.data.name, cell.model.backbone) for cell in config.cells.values()})
        == n_cells
    )
    assert config.cells["sst2-bert"].training.regime == regime and len(config.seeds) == 5


def test_the_papers_config_runs_on_tiny_stand_ins(checkpoint, role_files, tmp_path):
    config = with_bases("paper2")
    unshared = {"name": None, "path": None, "design_rows": None, "calibration_rows": None}
    digits = {"path": "sklearn:digits"} | dict.fromkeys(ROWS) | {f"{role}_rows": 12 for role in ROWS}
    stand_ins = {
        "sst2-bert": {
            "data": unshared | role_files,
            "model": {"backbone": checkpoint("bert"), "max_length": 32},
        },
        "cifar10-msdnet": {"data": digits, "model": {"image_size": 32}},
    }
    cells = {
        name: StudyConfig.load(config).cells[name].model_dump(exclude_defaults=True) for name in stand_ins
    }
    for name, cell in cells.items():
        cell["trainer"] = {"max_epochs": 1, "accelerator": "cpu"}
        for group, options in stand_ins[name].items():
            cell[group] |= options
    config["cells"] |= cells
    found = run_study(config, tmp_path, cells=list(cells), seeds=[42])
    assert found.keys() == config["studies"].keys()
    assert list(found["tightness"]["summary"]["model"]) == ["MSDNet", "BERT-base"]
    terms = found["tightness"]["bounds"].query("cell == 'sst2-bert' and role == 'train'").set_index("name")
    assert terms.loc["depth_unaware", "term"] >= terms.loc["theorem_1", "term"] > 1
    assert not terms["certified"].any()
