"""Runs, exports and a checkpoint of format version 1. They must always open, so never regenerate them.

answers.json holds what the release that wrote them gave for the calls below.
"""

import json
import shutil
from pathlib import Path

import pytest
from scipy.special import softmax

import eexit
from eexit.cli import main
from eexit.methods.routing import route
from eexit.metrics.routed import measure
from eexit.run.folder import open_run
from eexit.run.logits import read_outputs

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
ANSWERS = json.loads((FIXTURES / "answers.json").read_text())
CLAIM = ("method", "certified", "alpha", "n_calibration", "rank", "threshold")
CLASSIFIERS = ("finished", "searched", "clustered", "recalibrated", "bounded")
FRESH = {
    "finished": "fresh.csv",
    "searched": "fresh.csv",
    "recalibrated": "later.csv",
    "language": "fresh.txt",
}
GENERATIONS = {
    "full": {"mode": "full"},
    "exact": {"mode": "exact"},
    "adaptive": {"mode": "adaptive"},
    "own threshold": {"mode": "adaptive", "threshold": 0.05},
    "sampled": {"mode": "full", "temperature": 0.8, "top_k": 5, "seed": 3},
}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def assert_holds(found, expected, where="result"):
    """Everything expected is found, to within another processor's rounding. A mapping may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for place, value in enumerate(expected):
            assert_holds(found[place], value, f"{where}[{place}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4), where
    else:
        assert found == expected, where


def attributes(value, names):
    return {name: getattr(value, name) for name in names}


def predicted(predictor, texts, **options):
    return [[each.set, each.label, each.exit] for each in predictor(texts, **options)]


def generated(model, options):
    names = ("text", "tokens", "stop", "mode", "depths", "drafted", "accepted", "certified_disagreement")
    return [attributes(each, names) for each in model.generate(ANSWERS["prompts"], **options)]


def routed(run, **policy):
    test = read_outputs(run.folder / "logits.npz")[0]["test"]
    logits = next(iter(test.logits.split(len(test))))
    decisions = route(run.rule.with_policy(**policy), logits, test.rows)
    return {name: getattr(decisions, name).int().tolist() for name in ("sets", "label", "exit")}


def recalibrated(name):
    return eexit.recalibrate(name, eexit.DataSettings(calibration=FRESH[name]), "new", device="cpu")


def bounds_in_force(run, **policy):
    return [[each.name, each.value] for each in run.bounds_under(run.rule.with_policy(**policy))]


def test_the_run_opens_predicts_and_measures_as_it_did():
    expected, predictor = json.loads(Path("predictions.json").read_text()), eexit.load("finished")
    assert predictor(list(expected)) == [eexit.Prediction(**each) for each in expected.values()]
    again = eexit.evaluate("finished")
    for name in ("coverage", "set_size", "expected_depth", "flops_fraction"):
        assert again[name] == pytest.approx(predictor.run.metrics[name])


def test_the_checkpoint_resumes_to_the_finished_runs_threshold(caplog):
    caplog.set_level("INFO", "eexit")
    run = eexit.fit(
        "unfinished",
        eexit.DataSettings("rows.csv"),
        eexit.ModelSettings("bert"),
        eexit.TrainingSettings(head_lr=0.03, batch_size=16),
        trainer={"max_epochs": 4, "accelerator": "cpu"},
    )
    assert "Resuming" in caplog.text
    assert run.certificate.threshold == pytest.approx(eexit.load("finished").certificate.threshold, rel=1e-3)


@pytest.mark.parametrize("name", ["weights.safetensors", "model.json", "tokenizer.json", "certificate.json"])
def test_a_cut_off_file_is_refused_by_name(name):
    path = Path("finished", name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(eexit.EexitError, match=name):
        eexit.load("finished")


def test_opening_a_run_imports_nothing_that_its_config_names(tmp_path, monkeypatch):
    (tmp_path / "named_in_config.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = Path("finished/config.yaml")
    config.write_text(
        config.read_text().replace("logger: false", "logger: {class_path: named_in_config.Logger}")
    )
    assert "named_in_config" in config.read_text()
    assert eexit.evaluate("finished")["n_test"] == eexit.load("finished").run.metrics["n_test"]


@pytest.mark.parametrize("name", [*CLASSIFIERS, "language", "export_float32"])
def test_each_kind_of_folder_predicts_as_it_did(name):
    predictor, expected = eexit.load(name, device="cpu"), ANSWERS[name]
    texts = ANSWERS["prompts" if name == "language" else "texts"]
    assert_holds(attributes(predictor.certificate, CLAIM), expected["claim"])
    assert predicted(predictor, texts) == expected["predictions"]
    if "at_budget_3" in expected:
        assert predicted(predictor, texts, budget=3) == expected["at_budget_3"]
    else:
        with pytest.raises(eexit.EexitError, match="budget"):
            predictor(texts, budget=3)


def test_the_int8_export_predicts_as_it_did():
    """Rounding to int8 magnifies the differences between processors, so two rows may change."""
    predictor, expected = eexit.load("export_int8"), ANSWERS["export_int8"]
    assert predictor.certificate.precision == "int8"
    assert_holds(attributes(predictor.certificate, CLAIM), expected["claim"])
    for key, options in (("predictions", {}), ("at_budget_3", {"budget": 3})):
        pairs = zip(predicted(predictor, ANSWERS["texts"], **options), expected[key], strict=True)
        assert sum(found != stored for found, stored in pairs) <= 2


@pytest.mark.parametrize("name", [*CLASSIFIERS, "language"])
def test_each_kind_of_run_measures_as_it_did(name):
    assert_holds(eexit.evaluate(name, device="cpu"), ANSWERS[name]["evaluate"])


@pytest.mark.parametrize("name", ["finished", "language"])
def test_other_rows_measure_as_they_did(name):
    found = eexit.evaluate(name, eexit.DataSettings(FRESH[name]), device="cpu")
    assert_holds(found, ANSWERS[name]["evaluate_fresh"])


def test_the_language_model_generates_as_it_did():
    model, expected = eexit.load("language", device="cpu"), ANSWERS["language"]["generations"]
    assert_holds({name: generated(model, options) for name, options in GENERATIONS.items()}, expected)
    assert "".join(model.stream(ANSWERS["prompts"][0])) == expected["exact"][0]["text"]


def test_the_run_from_logits_routes_as_it_did():
    run, expected = open_run("from_logits"), ANSWERS["from_logits"]
    assert_holds(attributes(run.certificate, CLAIM), expected["claim"])
    assert routed(run) == expected["routed"]
    assert routed(run, budget=3) == expected["at_budget_3"]
    assert_holds(measure(run.rule, read_outputs("from_logits/logits.npz")[0]["test"]), expected["evaluate"])


def test_the_bound_run_keeps_its_bounds():
    run, expected = open_run("bounded"), ANSWERS["bounded"]
    assert_holds(bounds_in_force(run), expected["bounds"])
    assert_holds(bounds_in_force(run, fresh_draws=True), expected["bounds_with_fresh_draws"])


@pytest.mark.parametrize("name", FRESH)
def test_an_old_run_recalibrates_on_fresh_rows(name):
    assert_holds(attributes(recalibrated(name).certificate, CLAIM), ANSWERS[name]["recalibrated"])
    assert eexit.load("new", device="cpu")(["the cat"])[0].set


@pytest.mark.parametrize("name", ["finished", "searched", "clustered", "recalibrated"])
def test_an_old_run_takes_another_engine(name):
    eexit.add_engines(name, ["eager-bf16"], "new", device="cpu")
    assert predicted(eexit.load("new", device="cpu"), ANSWERS["texts"]) == ANSWERS[name]["predictions"]
    added = eexit.load("new", engine="eager-bf16", device="cpu").certificate
    assert (added.engine, added.certified) == ("eager-bf16", True)
    assert added.threshold == pytest.approx(ANSWERS[name]["claim"]["threshold"], rel=0.2)


def test_the_old_searched_run_exports_the_rule_that_it_chose():
    eexit.export("searched", "new")
    exported = eexit.load("new")
    assert_holds(attributes(exported.certificate, CLAIM), ANSWERS["searched"]["claim"])
    assert predicted(exported, ANSWERS["texts"]) == ANSWERS["searched"]["predictions"]


def test_the_old_run_is_given_a_bound():
    settings, trainer = eexit.BoundSettings(steps=10, draws=2000), {"accelerator": "cpu"}
    run = eexit.bound("finished", "new", settings, trainer=trainer, alpha=0.2)
    expected = dict(ANSWERS["bounded"]["bounds_with_fresh_draws"])
    assert dict(bounds_in_force(run, fresh_draws=True)) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("finished", []), ("from_logits", ["--score.map", "temperature", "--schedule.exits", "all"])],
)
def test_an_old_runs_logits_certify_to_its_threshold(name, flags):
    assert main(["certify", "--logits", f"{name}/logits.npz", "--out", "new", *flags]) == 0
    assert_holds(attributes(open_run("new").certificate, CLAIM), ANSWERS[name]["claim"])


@pytest.mark.parametrize("name", ["finished", "language"])
def test_an_old_runs_config_fits_it_again(name):
    """Training magnifies the differences between processors, so the threshold need only be near."""
    flags = ["--trainer.accelerator", "cpu", "--out", "new"]
    assert main(["fit", "--config", f"{name}/config.yaml", *flags]) == 0
    expected = ANSWERS[name]["claim"]
    near = expected | {"threshold": pytest.approx(expected["threshold"], rel=0.05)}
    assert attributes(open_run("new").certificate, CLAIM) == near


def test_an_old_export_gives_scores_and_leaves_open_what_it_cannot_tell():
    predictor = eexit.load("export_float32")
    depths = predictor.engine.depths
    for each, path in zip(predictor(ANSWERS["texts"]), predictor.logits(ANSWERS["texts"]), strict=True):
        expected = softmax(path[depths.index(each.exit)])
        assert each.scores == pytest.approx(dict(zip(predictor.labels, expected, strict=True)), abs=1e-5)
        assert each.empty is None and each.answered is None


@pytest.mark.parametrize("name", ["finished", "export_float32"])
def test_programs_read_predictions_and_printed_lines_as_they_did(name, capsys):
    Path("texts.json").write_text(json.dumps([{"text": text} for text in ANSWERS["texts"]]))
    assert main(["predict", name, "texts.json"]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    found = eexit.load(name)(ANSWERS["texts"])
    for line, each, released in zip(lines, found, ANSWERS[name]["predictions"], strict=True):
        assert [line["set"], line["label"], line["exit"]] == released == list(vars(each).values())[:3]
        assert each == eexit.Prediction(*released) == eexit.Prediction(**json.loads(json.dumps(vars(each))))
