"""What the benchmark counts and says. No test depends on how long anything takes."""

import copy
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import eexit
from eexit.bench import classifier as tables
from eexit.bench import timing
from eexit.bench.timing import peak_bytes
from eexit.bench.workloads import replaying_rule, spread
from eexit.cli import main
from eexit.conformal.outputs import Rows
from eexit.methods.routing import route
from tests import tiny

pytestmark = pytest.mark.xdist_group("bench")


@pytest.fixture(scope="module")
def result(text_run):
    settings = eexit.BenchSettings("eager-bf16", batch_size=16, rows=99, repeats=2, device="cpu")
    return eexit.benchmark(text_run.folder, settings)


def by_key(batch):
    return {(row["engine"], row["name"]): row for row in batch["contestants"]}


def test_every_baseline_is_timed_beside_the_runs_own_figures(result, text_run):
    rows = by_key(result["batches"][0])
    own = {"early exit", "full model", "cut at one exit", "no row exits"}
    assert {name for engine, name in rows if engine == "eager-bf16"} == own
    assert {name for engine, name in rows if engine == "eager"} - own == {
        "stock model",
        "dropping rows",
        "preprocessing",
    }
    ours = rows["eager", "early exit"]
    assert ours["flops_fraction"] == pytest.approx(text_run.metrics["flops_fraction"], abs=0.02)
    assert ours["coverage"] == text_run.metrics["coverage"]
    assert (
        rows["eager", "no row exits"]["flops_fraction"]
        > 1
        == rows["eager-bf16", "full model"]["time_fraction"]["value"]
    )
    assert result["versions"]["torch"] and rows["eager-bf16", "early exit"]["precision"] == "bfloat16"


def test_every_line_that_answers_has_its_accuracy(result, text_run, role_files):
    rows = by_key(result["batches"][0])
    assert [key for key, row in rows.items() if "accuracy" not in row] == [("eager", "preprocessing")]
    assert rows["eager", "early exit"]["accuracy"] == pytest.approx(text_run.metrics["accuracy"])
    full = rows["eager", "full model"]["accuracy"]
    assert (
        rows["eager", "stock model"]["accuracy"] == rows["onnxruntime", "plain float32"]["accuracy"] == full
    )
    assert rows["onnxruntime", "plain int8"]["accuracy"] == pytest.approx(full, abs=0.1)
    train, test = (pd.read_csv(role_files[role]) for role in ("train", "test"))
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    regression = make_pipeline(words, LogisticRegression(C=10)).fit(train.text, train.label)
    expected = regression.score(test.text, test.label)
    assert rows["scikit-learn", "TF-IDF regression"]["accuracy"] == pytest.approx(expected)
    assert " plain int8." in tables.as_text(result) and "agreement" not in tables.as_text(result)


def test_a_sped_up_model_is_timed_on_rows_with_no_labels(trained_classifier, tmp_path):
    texts = [text for text, _ in tiny.sentences(440, seed=3)]
    quick = {"max_epochs": 1, "enable_progress_bar": False, "logger": False, "accelerator": "cpu"}
    run = eexit.speedup(
        tmp_path / "run", texts[:400], str(trained_classifier), agreement=0.8, pooling="fixed", trainer=quick
    )
    fresh = tiny.write_csv(tmp_path / "fresh.csv", [(text,) for text in texts[400:]], ["text"])
    threads = torch.get_num_threads()
    result = eexit.benchmark(run, data=str(fresh), batch_size=8, rows=40, repeats=2, device="cpu", threads=2)
    assert (result["threads"], torch.get_num_threads()) == (2, threads)
    rows = by_key(result["batches"][0])
    theirs = transformers.pipeline("text-classification", trained_classifier, device="cpu")(texts[400:])
    same = [
        ours.label == each["label"] for ours, each in zip(eexit.load(run)(texts[400:]), theirs, strict=True)
    ]
    assert rows["eager", "early exit"]["agreement"] == pytest.approx(np.mean(same))
    for key in [("eager", "full model"), ("eager", "stock model"), ("onnxruntime", "plain float32")]:
        assert rows[key]["agreement"] == 1
    assert not any("accuracy" in row or row["engine"] == "scikit-learn" for row in rows.values())
    assert f"Agreement {run.metrics.agreement:.3f} on" in tables.as_text(result)


@pytest.mark.parametrize(
    ("ratio", "said"),
    [(2.0, "2.00 times SLOWER than"), (0.5, "2.00 times as fast as"), (1.0, "no faster than")],
)
def test_a_loss_is_said_as_plainly_as_a_win(result, ratio, said):
    changed = copy.deepcopy(result)
    changed["batches"][0]["contestants"][0]["time_fraction"] = {
        "value": ratio,
        "low": ratio - 0.1,
        "high": ratio + 0.1,
    }
    assert f"eager (float32): {said} its full model" in tables.as_text(changed)


@pytest.mark.parametrize("labels", [2, 50])
def test_a_replayed_rule_stops_rows_in_the_given_shares(labels):
    logits = torch.randn(200, 5, labels, generator=torch.Generator().manual_seed(0))
    rule = replaying_rule(logits, torch.tensor([0.1, 0.0, 0.45, 0.2, 0.25], dtype=torch.float64))
    assert Counter(route(rule, logits, Rows(torch.arange(200))).exit.tolist()) == {0: 20, 2: 90, 3: 40, 4: 50}


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.95])
def test_a_spread_has_the_mean_asked_for(fraction):
    assert sum(depth * share for depth, share in spread(24, fraction).items()) == pytest.approx(24 * fraction)


def test_the_command_replays_depths_on_random_weights_in_torch_and_onnx(capsys):
    options = (
        "--replay tiny --depths {1:0.5,3:0.5} --engine onnx --batch_size 4 --rows 8 --repeats 2 --device cpu"
    )
    assert (
        main(["bench", "--json", "--outside=false", *(word.replace(":", ": ") for word in options.split())])
        == 0
    )
    rows = by_key(json.loads(capsys.readouterr().out)["batches"][0])
    for engine in ("eager", "onnx"):
        assert rows[engine, "early exit"]["flops_fraction"] == pytest.approx(0.5, abs=0.01)
        assert rows[engine, "cut at one exit"]["blocks"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Give a run folder"),
        (["--replay", "huge"], "bert-base"),
        (["--replay", "tiny", "--depths", "{9: 1}"], "from 1 to 4"),
        (["--replay", "tiny", "--flops_fraction", "1.5"], "below 1"),
        (["--replay", "tiny", "--engine", "graphs", "--device", "cpu"], "cannot run"),
        (["--repeats", "1"], "--repeats"),
        (["--threads", "-2"], "threads must be"),
    ],
)
def test_bad_options_are_refused(options, message, capsys):
    assert main(["bench", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(3, 20), (3, 1), (2, 1)])
def test_intervals_cover_the_true_ratio_of_noisy_times(shape):
    draw, costs = np.random.default_rng(0), np.linspace(1, 5, shape[1])
    ratios = [
        timing.ratio(*(costs * scale * draw.gamma(50, 0.02, shape) for scale in (0.4, 1))) for _ in range(200)
    ]
    assert 0.9 <= np.mean([each["low"] <= 0.4 <= each["high"] for each in ratios]) <= 0.99


def test_peak_memory_counts_what_a_call_holds():
    held = []
    assert 90 < peak_bytes(lambda: held.append(np.ones(100 * 2**17)), torch.device("cpu")) / 2**20 < 120
