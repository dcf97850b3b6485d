import csv
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import eexit
from eexit.cli import main
from eexit.cli.fit import FitCLI
from eexit.config import RECIPES, shipped
from eexit.training.classifier import ExitClassifier
from examples.demo import demo
from tests import tiny

QUICK = ["--trainer.max_epochs", "2", "--trainer.accelerator", "cpu"]


def command(capsys, *args):
    code = main([str(arg) for arg in args])
    return code, *capsys.readouterr()


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def table(tmp_path):
    return tiny.write_csv(tmp_path / "table.csv", tiny.sentences(300, seed=2))


@pytest.fixture
def fit_args(checkpoint, table, tmp_path):
    return [
        "fit",
        "--model.backbone",
        checkpoint("bert"),
        "--data.path",
        table,
        "--out",
        tmp_path / "run",
        *QUICK,
    ]


def test_a_backbone_and_a_path_are_enough(capsys, fit_args, table, tmp_path):
    code, out, err = command(capsys, *fit_args)
    assert (code, out) == (0, "")
    assert err.index("calibration") < err.index("After epoch") < err.index("Guaranteed")
    run = tmp_path / "run"
    certificate, metrics = (strict_json((run / f"{n}.json").read_text()) for n in ("certificate", "metrics"))
    assert (certificate["certified"], certificate["method"], certificate["alpha"]) == (True, "pathwise", 0.1)
    assert certificate["rank"] == -(-9 * (certificate["n_calibration"] + 1) // 10)
    assert certificate["coverage_floor"]["dkw"] < certificate["coverage_floor"]["beta"] < 0.9
    header = next(csv.reader(next(run.glob("logs/*/metrics.csv")).open()))
    bounds = [f"bounds/{name}" for name in ("equation_2", "equation_8", "theorem_4", "theorem_5")]
    names = [
        "coverage",
        "set_size",
        "singleton_rate",
        "empty_rate",
        "accuracy_at/4",
        "flops_fraction",
        *bounds,
    ]
    assert {f"design/{name}" for name in [*names, "expected_depth", "exit_entropy"]} <= set(header)

    again = strict_json(command(capsys, "evaluate", run, "--json")[1])
    for name in ("n_test", "coverage", "set_size", "expected_depth", "flops_fraction", "exit_entropy"):
        assert again[name] == pytest.approx(metrics[name])
    assert strict_json(command(capsys, "evaluate", run, "--json", "--budget", "3")[1])["exit_entropy"] == 0

    lines = [
        strict_json(line) for line in command(capsys, "predict", run, table, "--budget", "2")[1].splitlines()
    ]
    texts = [text for text, _ in tiny.sentences(300, seed=2)]
    assert lines == [
        {"row": row} | vars(each) for row, each in enumerate(eexit.load(run)(texts, budget=2), 2)
    ]

    assert command(capsys, "fit", "--config", run / "config.yaml", "--out", tmp_path / "rerun")[0] == 0
    assert strict_json((tmp_path / "rerun/certificate.json").read_text()) == certificate


def test_the_demo_recipe_runs_on_images(capsys, tmp_path):
    assert demo(str(tmp_path / "run"), *map(str, QUICK)) == 0
    closing = capsys.readouterr().out
    assert closing.count(" gets the set ") == 5 and closing.endswith(f"{tmp_path}/run/report.html.\n")
    assert eexit.evaluate(tmp_path / "run")["exchangeability"]["failed"] == []
    images = eexit.data.roles.load_roles(eexit.DataSettings("sklearn:digits")).rows["test"].inputs
    images = [eexit.inputs.open_image(images[row]) for row in range(5)]
    (tmp_path / "images").mkdir()
    for row, image in enumerate(images):
        image.save(tmp_path / "images" / f"{row}.png")
    lines = map(json.loads, command(capsys, "predict", tmp_path / "run", tmp_path / "images")[1].splitlines())
    for row, (line, prediction) in enumerate(zip(lines, eexit.load(tmp_path / "run")(images), strict=True)):
        assert line == vars(prediction) | {"row": row + 1, "source": str(tmp_path / "images" / f"{row}.png")}


@pytest.mark.parametrize("family", ["distilbert", "roberta", "gpt2"])
def test_text_pairs_train_jointly_in_each_family(capsys, checkpoint, tmp_path, family):
    rows = [(text, "the cat", label) for text, label in tiny.sentences(120, seed=3)]
    pairs = tiny.write_csv(tmp_path / "pairs.csv", rows, ("premise", "hypothesis", "label"))
    options = ["--model.backbone", checkpoint(family), "--model.exits", "[1,3]", "--training.regime", "joint"]
    assert command(capsys, "fit", "--data.path", pairs, "--out", tmp_path / "run", *options, *QUICK)[0] == 0
    exits = [
        json.loads(line)["exit"]
        for line in command(capsys, "predict", tmp_path / "run", pairs)[1].splitlines()
    ]
    assert len(exits) == 120
    assert set(exits) <= {1, 3}


def test_held_out_labels_change_neither_the_weights_nor_the_design(fit_text, role_files, tmp_path):
    following = dict(zip(tiny.WORDS, [*tiny.WORDS][1:] + [*tiny.WORDS][:1], strict=True))
    changed = {}
    for role in ("calibration", "test"):
        rows = [
            (text, following[label])
            for text, label in csv.reader(Path(role_files[role]).read_text().splitlines()[1:])
        ]
        changed[role] = str(tiny.write_csv(tmp_path / f"{role}.csv", rows))
    method = eexit.MethodSettings().updated(score={"map": "temperature"}, schedule={"exits": "designed"})
    options = {"training": {"regime": "two_stage", "patience": 1, "solve_heads": True}, "method": method}
    first, second = fit_text(tmp_path / "a", **options), fit_text(tmp_path / "b", data=changed, **options)
    for name in ("weights.safetensors", "model.json", "rows.safetensors"):
        assert first.certificate.fingerprints[name] == second.certificate.fingerprints[name]
    assert first.rule.threshold < second.rule.threshold
    assert first.rule.model_dump(exclude={"threshold"}) == second.rule.model_dump(exclude={"threshold"})


def test_evaluating_on_used_rows_reports_the_overlap(capsys, text_run, role_files):
    code, out, err = command(
        capsys, "evaluate", text_run.folder, "--json", "--data.path", role_files["design"]
    )
    assert (code, json.loads(out)["overlap"]) == (0, {"calibration": 0, "design": 61, "train": 0})
    assert "61 of these 61 rows are also design rows" in err


def test_a_moved_run_needs_neither_its_backbone_nor_its_data(capsys, checkpoint, table, tmp_path):
    backbone = shutil.copytree(checkpoint("bert"), tmp_path / "bert")
    command(
        capsys, "fit", "--model.backbone", backbone, "--data.path", table, "--out", tmp_path / "run", *QUICK
    )
    before = eexit.load(tmp_path / "run")(["the cat"]), eexit.evaluate(tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for folder in (backbone, moved / "checkpoints"):
        shutil.rmtree(folder)
    table.unlink()
    assert (eexit.load(moved)(["the cat"]), eexit.evaluate(moved)) == before


def test_predicting_imports_no_training_library(text_run, table):
    script = (
        "import sys; from eexit.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'lightning', 'pytorch_lightning', 'datasets', 'wandb'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "predict", text_run.folder, table], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert len(done.stdout.splitlines()) == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data.label_column", "topic"], "topic"),
        (["--model.backbone", "./no/such/folder"], "neither a local folder nor"),
        (["--alpha", "1"], "--alpha must lie strictly between 0 and 1"),
        (["--alpha", "0"], "--alpha must lie strictly between 0 and 1"),
        (["--alpha", "nan"], "alpha"),
        (["--alpha", "0.001"], "999"),
        (["--budget", "0"], "budget"),
        (["--method", "magic"], "pathwise"),
        (["--model.head", "conv"], "model.head"),
        (["--training.exit_weights", "[1,2]"], "needs 4 positive numbers"),
        (["--trainer.precision", "bf16-true"], "--trainer.precision must be one of"),
        (["--trainer.accelerator", "tpu"], "--trainer"),
        (["--config", "nothing"], "The recipes: banking77_minilm"),
        (["--seed_everything", "-1"], "seed must be from 0"),
        (["--colour", "red"], "--colour"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(capsys, fit_args, tmp_path, options, message):
    code, out, err = command(capsys, *fit_args, *options)
    assert (code, out) == (2, "")
    assert message in err.partition("eexit fit: error:")[2]
    assert not (tmp_path / "run").exists()


def test_a_missing_label_names_its_row(capsys, fit_args, table):
    rows = tiny.sentences(300, seed=2)
    rows[41] = (rows[41][0], "")
    tiny.write_csv(table, rows)
    code, _, err = command(capsys, *fit_args)
    assert code == 2
    assert "table.csv" in err and "43" in err


def test_out_never_overwrites(capsys, fit_args, text_run, tmp_path):
    assert "holds a finished run" in command(capsys, *fit_args, "--out", text_run.folder)[2]
    (tmp_path / "config.yaml").write_text("alpha: 0.2\n")
    assert "holds config.yaml" in command(capsys, *fit_args, "--out", tmp_path)[2]
    assert (tmp_path / "config.yaml").read_text() == "alpha: 0.2\n"


@pytest.mark.parametrize("role", ["train", "design", "calibration", "test"])
def test_nan_logits_never_yield_a_certificate(fit_text, checkpoint, role_files, tmp_path, role):
    backbone = shutil.copytree(checkpoint("bert"), tmp_path / "bert")
    model = transformers.AutoModel.from_pretrained(backbone)
    with torch.no_grad():
        model.embeddings.word_embeddings.weight[tiny.tokenizer("bert").mask_token_id] = torch.nan
    model.save_pretrained(backbone)
    poisoned = tmp_path / "poisoned.csv"
    poisoned.write_text(Path(role_files[role]).read_text() + "the [MASK] cat,animal\n")
    with pytest.raises(eexit.EexitError, match="NaN"):
        fit_text(tmp_path / "run", model={"backbone": str(backbone)}, data={role: str(poisoned)})
    assert not (tmp_path / "run/certificate.json").exists()


@pytest.mark.parametrize("recipe", shipped())
def test_every_shipped_config_parses_and_is_applied(recipe, tmp_path):
    recorded = FitCLI(["--config", recipe, "--out", str(tmp_path)]).recorded

    def contained(part, whole):
        return (
            all(contained(v, whole[k]) for k, v in part.items()) if isinstance(part, dict) else part == whole
        )

    assert contained(yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text()), recorded)


def test_the_worked_callback_stops_training(capsys, fit_args, tmp_path):
    lenient = ["--trainer.callbacks.max_set_size=3", "--trainer.callbacks.max_flops_fraction=2"]
    assert command(capsys, *fit_args, "--trainer.callbacks+=callbacks.StopWhenCheap", *lenient)[0] == 0
    assert torch.load(tmp_path / "run/checkpoints/heads/last.ckpt")["epoch"] == 0


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"data:\n  seed: 1\nalpha: 0.2\ndata:\n  path: x\n", "line 4 repeats data"),
        (b"data:\n\tseed: 1\n", "line 2"),
        ("data:\n  path: caf\u00e9.csv\n".encode("cp1252"), "not YAML in UTF-8"),
        (b"", "holds no options"),
    ],
)
def test_a_slip_in_a_config_is_named(capsys, tmp_path, contents, message):
    (tmp_path / "mine.yaml").write_bytes(contents)
    code, _, err = command(capsys, "fit", "--config", tmp_path / "mine.yaml", "--out", tmp_path / "run")
    assert code == 2
    assert "mine.yaml" in err and message in err


def test_a_certificate_on_clusters_counts_them_and_says_so(capsys, fit_args, table, tmp_path):
    def visits(n, seed):
        return [(*row, f"p{number // 3}") for number, row in enumerate(tiny.sentences(n, seed))]

    tiny.write_csv(table, visits(300, seed=2), ("text", "label", "patient"))
    assert command(capsys, *fit_args, "--data.cluster_column", "patient")[0] == 0
    first = eexit.load(tmp_path / "run").certificate
    assert (first.n_calibration, first.cluster_column) == (18, "patient")
    assert "one row from each of 18 clusters" in first.statement
    # Other visits of the same 100 patients, of whom 64 trained or designed the run, and of 20 new ones.
    fresh = tiny.write_csv(tmp_path / "fresh.csv", visits(360, seed=5), ("text", "label", "patient"))
    second = eexit.recalibrate(tmp_path / "run", fresh, tmp_path / "new").certificate
    assert (second.n_calibration, second.cluster_column) == (56, "patient")
    bare = eexit.DataSettings(
        str(fresh), test=str(tiny.write_csv(tmp_path / "bare.csv", tiny.sentences(30, seed=8)))
    )
    with pytest.raises(eexit.EexitError, match=r"bare.csv has no column 'patient'"):
        eexit.recalibrate(tmp_path / "run", bare, tmp_path / "other")
    bounded = eexit.bound(
        tmp_path / "run", tmp_path / "bound", eexit.BoundSettings(steps=1, draws=1), cache=tmp_path
    )
    assert bounded.certificate.cluster_column == "patient"


def test_rows_unlike_the_calibration_rows_get_a_warning(capsys, text_run, tmp_path):
    assert text_run.metrics["exchangeability"]["failed"] == []
    rows = [
        (f"the {'a ' * (number % 9)}of", label)
        for number, (_, label) in enumerate(tiny.sentences(200, seed=6))
    ]
    other = tiny.write_csv(tmp_path / "other.csv", rows)
    assert (
        "do not look like the calibration rows"
        in command(capsys, "evaluate", text_run.folder, "--data.path", other)[1]
    )


def test_truncated_texts_are_counted_in_every_role_and_in_predictions(capsys, fit_args, table, tmp_path):
    err = command(capsys, *fit_args, "--model.max_length", "8")[2]
    expected = sum(len(text.split()) > 6 for text, _ in tiny.sentences(300, seed=2))
    assert sum(map(int, re.findall(r"(\d+) \w+ texts were cut", err))) == expected
    assert f"{expected} input texts were cut" in command(capsys, "predict", tmp_path / "run", table)[2]


def test_a_cap_on_latency_uses_measured_times(fit_text, role_files, tmp_path):
    run = fit_text(tmp_path / "run", method=eexit.MethodSettings(method="auto", max_latency=0.9))
    again = eexit.recalibrate(run.folder, role_files["test"], tmp_path / "new")
    for certificate in (run.certificate, again.certificate):
        assert certificate.details["search"]["cost_unit"] == "time"
        assert not any("No timings" in warning for warning in certificate.warnings)


def test_recalibration_keeps_repeated_test_inputs_and_says_when_it_drops_calibration_ones(
    capsys, text_run, role_files, tmp_path
):
    fresh = tiny.sentences(150, seed=7)
    repeated = (fresh[0][0], next(label for label in tiny.WORDS if label != fresh[0][1]))
    calibration = tiny.write_csv(tmp_path / "a.csv", fresh[:100] + tiny.sentences(5, seed=0))
    test = tiny.write_csv(tmp_path / "b.csv", fresh[100:] + [repeated] * 100)
    data = eexit.DataSettings(calibration=str(calibration), test=str(test))
    run = eexit.recalibrate(text_run.folder, data, tmp_path / "new")
    assert (run.certificate.n_calibration, run.metrics["n_test"]) == (100, 150)
    assert "not among the run's train and design rows" in run.certificate.statement
    bound = next(bound for bound in run.certificate.bounds if bound.name == "clopper_pearson")
    assert bound.value > 1 - run.metrics["accuracy"]
    assert "stored test logits" not in command(capsys, "evaluate", run.folder)[2]


def test_evaluate_notices_changed_labels_and_takes_a_budget_as_policy(capsys, fit_args, table, tmp_path):
    command(capsys, *fit_args)
    tiny.write_csv(
        table, [(text, sorted(tiny.WORDS)[len(text) % 3]) for text, _ in tiny.sentences(300, seed=2)]
    )
    _, out, err = command(capsys, "evaluate", tmp_path / "run", "--json", "--policy", '{"budget": 3}')
    assert "data has changed" in err
    assert json.loads(out) == eexit.evaluate(tmp_path / "run", budget=3)


def test_a_tilde_is_the_home_folder(capsys, fit_args, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command(capsys, *fit_args, "--out=~/mine", "--cache=~/features")[0] == 0
    assert eexit.load("~/mine").run.folder == tmp_path / "mine"
    assert (tmp_path / "features").is_dir()


def test_a_terminated_fit_does_not_report_success(capsys, fit_args, monkeypatch):
    monkeypatch.setattr(ExitClassifier, "on_train_epoch_start", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as caught:
        command(capsys, *fit_args)
    assert caught.value.code == 143
