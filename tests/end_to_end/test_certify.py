import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

import eexit
from eexit.cli import main
from eexit.inputs import input_key
from eexit.metrics.routed import measure
from eexit.run.folder import open_run
from eexit.run.logits import read_outputs
from tests import tiny
from tests.guarantees.synthetic import EVERY_METHOD, arrays, decide


def certify(*args):
    return main(["certify", *map(str, args)])


def flags(options, prefix="--"):
    for name, value in options.items():
        if isinstance(value, dict):
            yield from flags(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={value if isinstance(value, str) else json.dumps(value)}"


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_the_command_the_function_and_the_stored_logits_agree(tmp_path, capsys, options):
    given = arrays(hard_share=0.3) | {"costs": [1, 2, 4, 8]}
    run = eexit.certify_logits(given, tmp_path / "function", **options)
    stored = run.folder / "logits.npz"
    assert certify("--logits", stored, "--out", tmp_path / "command", *flags(options)) == 0
    output = capsys.readouterr()
    assert not output.out and "Measured on 200 test rows" in output.err
    for name in ("certificate.json", "metrics.json", "diagnostics.json"):
        assert strict_json(tmp_path / "command" / name) == strict_json(run.folder / name)
    assert measure(run.rule, read_outputs(stored)[0]["test"])["coverage"] == run.metrics["coverage"]


def test_the_saved_config_repeats_the_run(tmp_path):
    run = eexit.certify_logits(
        arrays(), tmp_path / "a", alpha=0.2, score={"kind": "aps"}, policy={"slack": 0.1}
    )
    assert certify("--config", run.folder / "config.yaml", "--out", tmp_path / "b") == 0
    assert open_run(tmp_path / "b").certificate == run.certificate


def test_calibration_rows_alone_are_enough_and_test_rows_change_nothing(tmp_path):
    given = {name: torch.tensor(values) for name, values in arrays().items()}
    alone = eexit.certify_logits({k: v for k, v in given.items() if "calibration" in k}, tmp_path / "a")
    assert alone.metrics == {"n_test": 0} and alone.certificate.certified
    untested = eexit.certify_logits({k: v for k, v in given.items() if "test" not in k}, tmp_path / "b")
    assert untested.rule == eexit.certify_logits(given, tmp_path / "c").rule
    assert untested.rule.with_fields({"head_temperatures": ()}) == alone.rule


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_a_logit_of_minus_infinity_rules_a_label_out(tmp_path, options):
    given = arrays(hard_share=0.3)
    for role in ("design", "calibration", "test"):
        logits, labels = given[f"{role}_logits"], given[f"{role}_labels"]
        logits[np.arange(200), :, (labels + 1) % 5] = -math.inf
        logits[0, 1, labels[0]] = -math.inf
    run = eexit.certify_logits(given, tmp_path, **options)
    assert run.metrics["set_size"] >= 1 and run.metrics["accuracy"] > 0.4


def test_an_infinite_threshold_is_null_and_not_certified(tmp_path):
    given = arrays()
    given["calibration_logits"][np.arange(40), 0, given["calibration_labels"][:40]] = -math.inf
    run = eexit.certify_logits(given, tmp_path)
    stored = strict_json(tmp_path / "certificate.json")
    assert (stored["threshold"], stored["certified"], stored["coverage_floor"]) == (None, False, None)
    assert run.metrics["set_size"] == 5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give one of these"),
        (["--logits", "absent.npz"], "absent.npz does not exist"),
        (["--logits", "a.npz", "--alpha", "2"], "--alpha"),
        (["--logits", "a.npz", "--score.kind", "lac"], "score.kind"),
        (["--logits", "a.npz", "--data.path", "a.csv"], "Give one of these"),
        (["absent", "--data.path", "a.csv"], "not a run folder"),
    ],
)
def test_bad_commands_get_one_message(tmp_path, capsys, args, message):
    assert certify(*args, "--out", tmp_path / "run") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_recalibration_skips_used_rows_keeps_settings_and_stands_alone(
    text_run, role_files, tmp_path, capsys
):
    shutil.copytree(text_run.folder, tmp_path / "old")
    fresh = tiny.write_csv(
        tmp_path / "fresh.csv", [*tiny.sentences(400, seed=0), *tiny.sentences(80, seed=9)]
    )
    options = ["--alpha", 0.2, "--score.map", "affine", "--out", tmp_path / "new"]
    assert certify(tmp_path / "old", "--data.path", fresh, *options) == 0
    shutil.rmtree(tmp_path / "old")
    new, old_keys = open_run(tmp_path / "new"), text_run.keys_by_role()
    keys = new.keys_by_role()
    assert not torch.isin(keys["calibration"], torch.cat([old_keys["train"], old_keys["design"]])).any()
    assert torch.equal(keys["train"], old_keys["train"]) and torch.equal(keys["design"], old_keys["design"])
    assert f"Left out {480 - new.certificate.n_calibration} of the 480" in capsys.readouterr().err
    assert new.certificate.n_calibration <= 480 - 362

    assert certify(new.folder, "--config", new.folder / "config.yaml", "--out", tmp_path / "repeat") == 0
    assert open_run(tmp_path / "repeat").rule == new.rule

    again = eexit.recalibrate(new.folder, role_files["test"], tmp_path / "again", score={"randomised": False})
    assert again.certificate.alpha == 0.2 and again.rule.scoring.maps == new.rule.scoring.maps != ()
    assert (
        certify(new.folder, "--data.path", fresh, "--method", "fast_yet_safe", "--out", tmp_path / "risk")
        == 0
    )
    assert open_run(tmp_path / "risk").certificate.alpha == 0.2
    with pytest.raises(eexit.EexitError, match="Give fresh rows"):
        eexit.recalibrate(new.folder, role_files["train"], tmp_path / "none")


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_the_live_predictor_gives_the_offline_answers(text_run, tmp_path, options):
    rows = [(*row, "ab"[number % 2]) for number, row in enumerate(tiny.sentences(150, seed=5))]
    path = tiny.write_csv(tmp_path / "fresh.csv", rows, ("text", "label", "site"))
    data = eexit.DataSettings(path=str(path), group_column="site")
    if options.get("method") == "mondrian_group":  # The run's design rows have no groups to fit a policy on.
        options = options | {"policy": {}}
    run = eexit.recalibrate(text_run.folder, data, tmp_path / "run", **options)
    assert run.columns.group == "site"
    stored = read_outputs(run.folder / "logits.npz")[0]["calibration"]
    offline = decide(run.rule, next(iter(stored)))
    by_key = {input_key(text): text for text, *_ in rows}
    texts = [by_key[key] for key in stored.rows.keys.tolist()]
    live = eexit.load(run.folder)(texts, groups=stored.rows.groups, batch_size=7)
    expected = [
        ([run.label_names[label] for label in members.nonzero()[:, 0]], stored.costs.depths[index])
        for members, index in zip(offline.sets, offline.exit, strict=True)
    ]
    # A row whose score is the threshold itself may round to either side in another batch.
    differing = sum((p.set, p.exit) != answer for p, answer in zip(live, expected, strict=True))
    assert differing <= len(getattr(run.rule, "thresholds", [0]))


def test_mondrian_groups_share_delta_in_a_high_probability_statement(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "calibration_logits": random.normal(size=(2000, 2, 10)),
        "calibration_labels": random.integers(10, size=2000),
    }
    run = eexit.certify_logits(arrays, tmp_path, method="mondrian_label", guarantee="high_probability")
    groups = run.certificate.details["groups"].values()
    chances = [stats.beta.sf(0.9, each["rank"], each["n_calibration"] + 1 - each["rank"]) for each in groups]
    assert 0.95 <= np.prod(chances) < 0.99


def test_calibration_rows_sliced_from_the_design_rows_are_refused(tmp_path):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(300, 2, 3)), random.integers(3, size=300)
    arrays = {"design_logits": logits, "design_labels": labels}
    arrays |= {"calibration_logits": logits[::-2].copy(), "calibration_labels": labels[::-2].copy()}
    with pytest.raises(eexit.EexitError, match="design_logits is the same as calibration_logits"):
        eexit.certify_logits(arrays, tmp_path)
