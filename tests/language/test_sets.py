import json
import math
from pathlib import Path

import pytest
import torch

import eexit
from eexit.cli import main
from eexit.cli.parsing import Parser
from eexit.run.models import load_exit_decoder
from eexit.tasks.language.corpus import read_corpus
from eexit.tasks.language.documents import load_documents
from eexit.tasks.language.positions import Context
from tests import tiny_decoders


def prompts_and_labels(run, lines, role, *stratum):
    """The text before each drawn position, and the character there."""
    documents, model = load_documents(eexit.DataSettings(**lines)).documents[role], load_exit_decoder(run)
    places = read_corpus(model, documents, Context(16), 0).drawn(*stratum)
    return [(documents.texts[row][:end], documents.texts[row][end]) for row, _, end in places.spans()]


@torch.no_grad()
def stock_path_scores(stock, prompt):
    """[exits, vocabulary], from transformers' own model. A window of 16 moves 8 tokens at a time."""
    ids = tiny_decoders.tokenizer()(prompt).input_ids
    while len(ids) > 16:
        ids = ids[8:]
    output = stock(torch.tensor([ids]), output_hidden_states=True)
    early = [stock.lm_head(stock.transformer.ln_f(hidden)) for hidden in output.hidden_states[1:-1]]
    return -torch.cat([*early, output.logits])[:, -1].double().log_softmax(-1).cummin(0).values


def test_threshold_and_sets_equal_brute_force_on_the_stock_model(fit_lines, lines, tmp_path):
    run = fit_lines(
        tmp_path, training={"adapters": False}, method={"plain": True, "alpha": 0.5, "budget": 150}
    )
    stock, predictor = tiny_decoders.stock_model("gpt2"), eexit.load(run).predictor
    scores = sorted(
        float(stock_path_scores(stock, prompt)[-1, predictor.labels.index(label)])
        for prompt, label in prompts_and_labels(run, lines, "calibration")
    )
    assert (run.certificate.n_calibration, run.certificate.rank) == (29, 15)
    assert run.certificate.threshold == pytest.approx(scores[14], abs=1e-4)
    prompts = [prompt for prompt, _ in prompts_and_labels(run, lines, "test")]
    predictions = predictor(prompts, batch_size=5)
    for prompt, found in zip(prompts, predictions, strict=True):
        path = stock_path_scores(stock, prompt)
        sets = path <= run.certificate.threshold + 0.05  # The room for rounding.
        index = next((index for index in range(3) if sets[index].sum() <= 150), 3)
        members = [predictor.labels[token] for token in sets[index].nonzero()[:, 0]]
        assert found == eexit.Prediction(members, predictor.labels[path[index].argmin()], index + 1)
    assert len({found.exit for found in predictions}) > 1
    assert predictor.truncated == sum(len(prompt) > 16 for prompt in prompts) > 0


def test_the_table_by_position_is_what_the_live_predictor_does(trained_run, lines):
    predictor = eexit.load(trained_run).predictor
    for stratum, row in trained_run.metrics["by_position"].items():
        prompts, labels = zip(*prompts_and_labels(trained_run, lines, "test", stratum, 512), strict=True)
        found = predictor(prompts)
        outcomes = [
            (label in each.set, len(each.set), each.label != label, each.exit, each.exit < 4)
            for each, label in zip(found, labels, strict=True)
        ]
        names = ("coverage", "set_size", "error", "expected_depth", "early_exit_rate")
        assert torch.tensor(outcomes).double().mean(0).tolist() == pytest.approx(
            [row[name] for name in names]
        )
        shares = [count / len(found) for count in torch.tensor(outcomes)[:, 3].bincount().tolist() if count]
        assert row["exit_entropy"] == pytest.approx(-sum(share * math.log(share) for share in shares))
        assert row["exit_entropy"] > 0 and row["error"] < row["error_bound"] and row["documents"] == 16


def test_blocks_after_a_rows_exit_never_see_it(trained_run, lines):
    predictor, seen = eexit.load(trained_run).predictor, []
    for block in predictor.model.decoder.blocks:
        block.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    prompts = [prompt for prompt, _ in prompts_and_labels(trained_run, lines, "test")]
    predictions = predictor(prompts)
    assert sum(seen) == sum(each.exit for each in predictions) < 4 * len(prompts)
    assert list(predictor(iter(prompts), batch_size=1)) == predictions
    assert {each.exit for each in predictor(prompts, budget=260)} == {1}
    assert predictor([""]) == predictor(["<|endoftext|>"])


def test_the_monitor_notices_other_text(trained_run):
    predictor = eexit.load(trained_run).predictor
    predictor([f"{number:016}" for number in range(150)], monitor=(monitor := predictor.monitor()))
    assert monitor.alarm


def test_the_certificate_and_report_say_what_is_covered(trained_run):
    statement, page = trained_run.certificate.statement, (trained_run.folder / "report.html").read_text()
    assert (
        "true next token" in statement and "29 documents" in statement and "not a whole sequence" in statement
    )
    assert "By position" in page and "&lt;b&gt;" in page and "<b>" not in page.partition("Examples")[2]
    assert len(set(trained_run.label_names)) == tiny_decoders.VOCABULARY


def test_evaluating_again_gives_the_runs_metrics(trained_run, lines):
    stored, fresh = (
        eexit.evaluate(trained_run.folder, data) for data in (None, eexit.DataSettings(lines["test"]))
    )
    for name in ("coverage", "set_size", "accuracy", "flops_fraction"):
        assert stored[name] == pytest.approx(trained_run.metrics[name]) == fresh[name]
    assert eexit.evaluate(trained_run.folder, budget=260)["expected_depth"] == 1
    seen = eexit.evaluate(trained_run.folder, eexit.DataSettings(lines["train"]))
    assert seen["overlap"]["train"] == 24 and seen["by_position"]["anywhere"]["error_bound"] is None


def test_recalibration_leaves_out_train_and_design_documents(trained_run, lines, tmp_path):
    mixed = "\n".join(Path(lines[role]).read_text() for role in ("train", "design", "calibration"))
    (tmp_path / "mixed.txt").write_text(mixed)
    new = eexit.recalibrate(trained_run.folder, tmp_path / "mixed.txt", tmp_path / "new")
    assert new.certificate.n_calibration == 29 and new.metrics == {"n_test": 0}
    assert new.certificate.threshold == pytest.approx(trained_run.certificate.threshold, abs=1e-5)
    with pytest.raises(eexit.EexitError, match="already have another role"):
        eexit.recalibrate(new.folder, lines["train"], tmp_path / "none")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto", "plain": False},
        {"score": {"kind": "aps"}},
        {"method": "exit_rule", "plain": False, "exit_rule": {"signal": "margin", "threshold": 0.2}},
    ],
)
def test_other_methods_serve_what_they_measured(trained_run, lines, tmp_path, options):
    data = eexit.DataSettings(calibration=lines["calibration"], test=lines["test"])
    run = eexit.recalibrate(trained_run.folder, data, tmp_path, **options)
    found = eexit.load(run).predictor([prompt for prompt, _ in prompts_and_labels(run, lines, "test")])
    assert sum(len(each.set) for each in found) / 16 == pytest.approx(run.metrics["set_size"])
    assert sum(each.exit for each in found) / 16 == pytest.approx(run.metrics["expected_depth"])


def test_the_commands_need_only_a_backbone_and_a_path(decoder_folder, write_lines, tmp_path, capsys):
    path, run = write_lines(60, 5), str(tmp_path / "run")
    flags = ["--task", "language_model", "--model.backbone", decoder_folder("gpt2"), "--data.path", path]
    assert main(["fit", *flags, "--out", run, "--generation.new_tokens", "4"]) == 0
    assert "adaptive mode" in (closing := capsys.readouterr().err) and "By position" not in closing
    assert "By position" in eexit.open_run(tmp_path / "run").summary(details=True)
    fresh = ["--data.path", write_lines(12, 6), "--out", f"{run}2", "--generation.delta", "0.2"]
    assert main(["certify", run, *fresh]) == 0
    old, new = (json.loads(Path(folder, "generation.json").read_text()) for folder in (run, f"{run}2"))
    assert (old["n_calibration"], new["n_calibration"]) == (10, 12)
    assert new["settings"] == old["settings"] | {"delta": 0.2}
    assert main(["predict", run, path]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(rows) == 60 and all(row["label"] in row["set"] and 1 <= row["exit"] <= 4 for row in rows)
    assert main(["evaluate", run]) == 0 and "first quarter" in capsys.readouterr().out
    assert main(["fit", "--config", f"{run}/config.yaml", "--out", run]) == 2
    assert "holds a finished run" in capsys.readouterr().err


def test_train_text_is_known_however_it_is_divided(fit_lines, lines, tmp_path):
    for number in range(8):
        (tmp_path / "train").mkdir(exist_ok=True)
        (tmp_path / f"train/{number}.txt").write_text(
            "\n".join(f"line {row} of {number}" for row in range(12))
        )
    run = fit_lines(tmp_path / "run", data={"train": str(tmp_path / "train")}, trainer={"max_epochs": 0})
    (tmp_path / "joined").mkdir()
    (tmp_path / "joined/design.md").write_text(Path(lines["design"]).read_text())
    for seen in (tmp_path / "train/2.txt", tmp_path / "joined"):
        with pytest.raises(eexit.EexitError, match="already have another role"):
            eexit.recalibrate(run.folder, seen, tmp_path / "again")
    measured = eexit.evaluate(run.folder, eexit.DataSettings(str(tmp_path / "train/2.txt")))
    assert measured["by_position"]["anywhere"]["error_bound"] is None


@pytest.mark.parametrize("text", ["# ", "##", "---", "~", "#id"])
def test_an_option_that_yaml_reads_as_null_stays_text(text):
    parser = Parser()
    parser.add_class_arguments(eexit.DataSettings, "data")
    given = parser.parse_args(
        [f"--data.document_start={text}", f"--data.cluster_column={text}", "--data.name=null"]
    )
    assert (given.data.document_start, given.data.cluster_column, given.data.name) == (text, text, None)
