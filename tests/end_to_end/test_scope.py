"""Which rows a certificate rests on, and what it says of them."""

import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import eexit
from eexit.cli import main
from eexit.data.near_copies import near_copy_warning
from eexit.run.folder import open_run
from eexit.run.logits import read_outputs
from tests import tiny
from tests.guarantees.synthetic import arrays

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
HEADER = ("text", "label", "customer")


class Words(eexit.Backbone):
    """A wide bag of lower-case words, on which a linear head learns its train rows by heart."""

    modality, n_blocks = "text", 2

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def prepare(self, inputs):
        bags = torch.zeros(len(inputs), 512)
        for bag, text in zip(bags, inputs, strict=True):
            bag[[zlib.crc32(word.encode()) % 512 for word in text.lower().split()]] = 1
        return {"bags": bags}

    def embed(self, batch):
        return eexit.Hidden(batch["bags"] * self.scale)

    def block(self, index, hidden):
        return hidden.values

    def pool(self, index, hidden):
        return hidden.values

    def forward(self, batch):
        return batch["bags"] * self.scale


def messages(n, seed):
    """One word hints at the label, and is right for seven rows in ten."""
    draw = random.Random(seed)
    labels = draw.choices("abc", k=n)
    hints = [label if draw.random() < 0.55 else draw.choice("abc") for label in labels]
    noise = [" ".join(f"w{draw.randrange(10**6)}" for _ in range(12)) for _ in labels]
    return [(f"{hint} {words}", label) for hint, words, label in zip(hints, noise, labels, strict=True)]


def write(path, rows):
    return str(tiny.write_csv(path, rows, HEADER[: len(rows[0])]))


def fit(out, **data):
    trainer = {"max_epochs": 4, "enable_progress_bar": False, "accelerator": "cpu"}
    training, method = eexit.TrainingSettings(head_lr=0.03, batch_size=32), eexit.MethodSettings(plain=True)
    return eexit.fit(
        out, eexit.DataSettings(**data), None, training, method, backbone=Words(), trainer=trainer
    )


def recalibrate(run, out, **data):
    return eexit.recalibrate(run.folder, eexit.DataSettings(**data), out, backbone=Words())


def truth(run, rows):
    found = eexit.load(run.folder, backbone=Words())([row[0] for row in rows])
    pairs = [(row[1] in each.set, row[1] != each.label) for row, each in zip(rows, found, strict=True)]
    return np.mean(pairs, 0)


def is_true(run, rows):
    coverage, error = truth(run, rows)
    bound = next(bound for bound in run.certificate.bounds if bound.name == "clopper_pearson")
    return (
        run.certificate.certified and coverage >= run.certificate.coverage_floor.beta and error <= bound.value
    )


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return fit(folder / "run", path=write(folder / "rows.csv", messages(600, 0)))


def test_clean_data_gets_no_second_sample_and_no_warning(clean):
    certificate = clean.certificate
    assert not (
        certificate.warnings
        or certificate.overlap
        or certificate.reserved
        or "samples" in certificate.details
    )
    assert "on average over calibration draws" in certificate.statement
    assumed = " ".join(certificate.assumptions)
    assert "backbone was not trained" in assumed and "not picked among several" in assumed


def test_copies_that_differ_only_in_case_and_spacing_keep_a_true_certificate(tmp_path):
    rows = messages(400, 1)
    path = write(
        tmp_path / "rows.csv",
        [(form(text), y) for form in (str, str.upper, "{} ".format) for text, y in rows],
    )
    run, later = fit(tmp_path / "run", path=path), messages(1500, 2)
    assert is_true(run, later) and run.certificate.overlap["calibration_in_train"] > 100
    assert run.metrics["new_inputs"]["accuracy"] < run.metrics["accuracy"] - 0.1
    assert not is_true(fit(tmp_path / "wrong", path=path, repeats="traffic"), later)
    assert is_true(fit(tmp_path / "copies", path=path, repeats="copies"), later)

    again = eexit.certify_logits(run.folder / "logits.npz", tmp_path / "logits", plain=True).certificate
    for name in ("statement", "population", "overlap", "notices", "threshold", "coverage_floor"):
        assert getattr(again, name) == getattr(run.certificate, name)
    assert again.bounds[0].value == run.certificate.bounds[0].value
    assert eexit.evaluate(run.folder, backbone=Words())["new_inputs"] == run.metrics["new_inputs"]
    bound = eexit.bound(
        run.folder, tmp_path / "bound", eexit.BoundSettings(steps=2, draws=2), backbone=Words()
    )
    assert is_true(bound, later) and truth(bound, later)[1] <= bound.certificate.bounds[0].value
    assert truth(recalibrate(run, tmp_path / "same", path=path), later)[0] > 0.85


def test_a_test_file_that_is_a_sample_of_the_train_file(tmp_path):
    rows = messages(900, 3)
    write(tmp_path / "train.csv", rows), write(tmp_path / "test.csv", rows[:500])
    assert is_true(fit(tmp_path / "run", path=str(tmp_path)), messages(1500, 4))


def test_too_few_distinct_inputs_are_refused_with_the_option(tmp_path):
    path = write(tmp_path / "rows.csv", messages(20, 0) * 20)
    with pytest.raises(eexit.EexitError, match=r"repeats traffic"):
        fit(tmp_path / "run", path=path)
    assert "real traffic" in fit(tmp_path / "run", path=path, repeats="traffic").certificate.population


def traffic(n, seed, stock):
    """Four rows in ten repeat a stock input, mostly with another label than the model gives."""
    draw = random.Random(seed)
    return [
        (draw.choice(stock), draw.choice("abc")) if draw.random() < 0.4 else row for row in messages(n, seed)
    ]


def test_one_fresh_file_is_divided_by_position_and_its_repeats_count(clean, tmp_path):
    stock = [text for text, _ in messages(600, 0)[:10]]  # About half of them trained the run.
    path = write(tmp_path / "fresh.csv", traffic(1200, 5, stock))
    run = recalibrate(clean, tmp_path / "new", path=path, test=path, calibration_rows=600, test_rows=600)
    assert run.metrics["n_test"] == 600 and is_true(run, traffic(2000, 6, stock))
    assert is_true(run, messages(1500, 7))
    assert recalibrate(clean, tmp_path / "halves", path=path, test=path).metrics["n_test"] == 600


def test_a_reexport_of_the_runs_own_rows_is_recognised(clean, tmp_path):
    path = write(tmp_path / "again.csv", [(f"{text.upper()} ", label) for text, label in messages(600, 0)])
    certificate = recalibrate(clean, tmp_path / "new", path=path).certificate
    assert certificate.n_calibration == 216 and certificate.overlap["calibration_in_train"] == 300


def customers(n, seed, name="{}".format):
    forms = ("{}", "re: {}", "{} thanks", "fw: {}")
    return [
        (form.format(text), y, name(at)) for at, (text, y) in enumerate(messages(n, seed)) for form in forms
    ]


def test_near_copies_get_a_warning_and_a_cluster_column_cannot_be_added_later(tmp_path):
    path = write(tmp_path / "near.csv", customers(150, 8))
    run = fit(tmp_path / "run", path=path, text_columns="text")
    assert any("near-copies" in warning for warning in run.certificate.warnings)
    assert any("--data.cluster_column 'customer'" in notice for notice in run.certificate.notices)
    with pytest.raises(eexit.EexitError, match="cannot tell which clusters of 'customer'"):
        recalibrate(run, tmp_path / "new", path=path, cluster_column="customer")
    other = write(tmp_path / "other.csv", customers(60, 9))
    vouched = recalibrate(run, tmp_path / "new", path=other, cluster_column="customer", new_clusters=True)
    assert vouched.certificate.n_calibration == 60 and "You said" in vouched.certificate.warnings[-1]
    with pytest.raises(eexit.EexitError, match="cannot tell"):
        recalibrate(vouched, tmp_path / "later", path=path)


def test_clusters_are_one_however_their_numbers_are_written_and_the_scope_travels(tmp_path, capsys):
    heavy = [(text, "abc"[at % 3], str(at % 10)) for at, (text, _) in enumerate(messages(500, 11))]
    path = write(tmp_path / "rows.csv", customers(150, 8) + heavy)
    run = fit(tmp_path / "run", path=path, cluster_column="customer")
    floats = write(tmp_path / "floats.csv", customers(150, 10, "{}.0".format))
    assert recalibrate(run, tmp_path / "new", path=floats).certificate.n_calibration == 54

    measured = eexit.evaluate(run.folder, eexit.DataSettings(path), backbone=Words())
    assert (measured["n_test"], measured["by_row"]["n_test"]) == (150, 1100)
    assert measured["by_row"]["coverage"] == pytest.approx(truth(run, customers(150, 8) + heavy)[0], abs=0.01)
    assert run.metrics["by_row"]["n_test"] >= 4 * run.metrics["n_test"]
    population = run.certificate.population
    assert "new cluster" in population and measured["certificate"]["population"] == population
    assert "of new rows" not in (page := (run.folder / "report.html").read_text()) and "By row" in page
    shutil.copy(run.folder / "logits.npz", tmp_path)
    assert main(["certify", "--logits", str(tmp_path / "logits.npz"), "--out", str(tmp_path / "logits")]) == 0
    assert population in open_run(tmp_path / "logits").certificate.statement
    assert "population" in capsys.readouterr().err


def test_a_run_of_format_1_keeps_its_population(tmp_path):
    run = eexit.certify_logits(FIXTURES / "clustered/logits.npz", tmp_path / "run")
    assert "new cluster" in run.certificate.statement


def test_a_trained_classifier_gets_a_warning_that_lasts(text_run, role_files, tmp_path):
    again = eexit.recalibrate(text_run.folder, role_files["test"], tmp_path / "new")
    for run in (text_run, again):
        assert any("trained" in warning and "classifier" in warning for warning in run.certificate.warnings)


def test_near_copies_of_images_are_noticed():
    draw = np.random.default_rng(0)
    images = [
        Image.fromarray(draw.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((48, 48))
        for _ in range(90)
    ]
    assert near_copy_warning(images[60:], images[:60]) is None
    assert "30 of 30" in near_copy_warning([image.resize((37, 37)) for image in images[:30]], images[:60])


@pytest.mark.parametrize("keyed", [True, False])
def test_logits_whose_calibration_rows_repeat_design_rows(tmp_path, keyed):
    given = arrays()
    for part in ("logits", "labels"):
        given[f"calibration_{part}"][:90] = given[f"design_{part}"][:90]
    if keyed:
        given |= {"design_keys": np.arange(200), "calibration_keys": np.r_[0:90, 1000:1110]}
    certificate = eexit.certify_logits(given, tmp_path / "a").certificate
    assert certificate.overlap == {"calibration_in_design": 90} and certificate.n_calibration == 110
    assert eexit.certify_logits(given, tmp_path / "b", repeats="traffic").certificate.n_calibration == 200


def test_one_column_of_log_odds_is_two_labels_and_sigmoids_are_refused(tmp_path):
    two = arrays(labels=2)
    one = {name: np.diff(values) if "logits" in name else values for name, values in two.items()}
    runs = [
        eexit.certify_logits(given, tmp_path / name, plain=True) for name, given in (("a", two), ("b", one))
    ]
    assert runs[0].certificate.threshold == pytest.approx(runs[1].certificate.threshold, abs=1e-5)
    assert read_outputs(runs[1].folder / "logits.npz")[0]["test"].n_labels == 2
    for given in (one, two):
        squashed = {name: 1 / (1 + np.exp(-v)) if "logits" in name else v for name, v in given.items()}
        with pytest.raises(eexit.EexitError, match="probabilities"):
            eexit.certify_logits(squashed, tmp_path / "c")


def test_further_engines_use_the_stored_method_and_an_old_run_must_match(text_run, tmp_path, monkeypatch):
    monkeypatch.setattr("eexit.tasks.design_method", lambda *_: other)
    other = open_run(text_run.folder).method
    other = type(other)(other.settings, other.schedule[-1:])
    added = eexit.add_engines(text_run.folder, ["eager-bf16"], tmp_path / "new")
    assert added.engines["eager-bf16@cpu"].rule.schedule == text_run.rule.schedule != other.schedule
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    other = type(other)(other.settings, (0,))
    with pytest.raises(eexit.EexitError, match="gives another predictor"):
        eexit.add_engines("finished", ["eager-bf16"], "more")


def test_a_run_survives_converted_line_ends(text_run, tmp_path):
    folder = shutil.copytree(text_run.folder, tmp_path / "run")
    for file in (*folder.glob("*.json"), folder / "config.yaml"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert eexit.load(folder)(["the cat"]) == eexit.load(text_run.folder)(["the cat"])
    assert (folder / ".gitattributes").read_text() == "* -text\n"
    (folder / "rule.json").write_text(
        json.dumps(json.loads((folder / "rule.json").read_text()) | {"labels": []})
    )
    with pytest.raises(eexit.EexitError, match="is not the file that was certified"):
        eexit.load(folder)
