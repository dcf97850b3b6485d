"""What a newcomer reads: help, mistakes, the progress bar and the closing table."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from lightning.pytorch import Callback

import eexit
from eexit.cli import COMMANDS, main
from eexit.cli.help import short_help
from eexit.progress import progress
from tests.test_public_names import help_of, printed

WITHOUT_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "jsonargparse"]))
from eexit.cli import COMMANDS, main
sys.exit(any(main([name, "some", "-h"]) + main([name, "--help"]) for name in COMMANDS))
"""


def test_help_needs_no_library():
    done = subprocess.run([sys.executable, "-c", WITHOUT_LIBRARIES], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("usage: ")) == (0, 2 * len(COMMANDS)), done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_the_short_help_agrees_with_the_parser(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    page, whole = short_help(command), help_of(command)
    assert len(page.splitlines()) <= 60 and f"\n  eexit {command} " in page
    entries = {
        flag: entry
        for entry in re.split(r"\n(?=  -)", whole)
        for flag in re.findall(r"--[\w.]+", re.split(r"\n|\S  ", entry + " ")[0] + entry.split()[0])
    }
    for flag, text in re.findall(r"^  (--[\w.]+)(.*(?:\n {20}.*)*)", page, re.MULTILINE):
        entry = entries.get(flag) or entries[flag.replace("--details", "--training.details")]
        if default := re.search(r"\(default: (.+?)\)", text):
            assert re.search(rf"default: {re.escape(default[1])}\)", entry), flag


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("fti", "Did you mean fit?"),
        ("fit --alpah 0.1", "Did you mean --alpha?"),
        ("fit --max-error 0.1", "Did you mean --max_error?"),
        ("fit --label_column x", "Did you mean --data.label_column?"),
        ("fit --training.max_epochs 3", "Did you mean --trainer.max_epochs?"),
        ("fit --out run --method pathwize", "Did you mean pathwise?"),
        (
            "fit --training.regime lorra",
            "one of frozen, lora, joint, two_stage; got lorra. Did you mean lora?",
        ),
        ("fit --model.exits all", "--model.exits must be a list, such as [1,2]; got all."),
        ("fit --trainer.logger Wandb", "needs a class's name or import path"),
        ("fit --model bert-base", "Did you mean --model.backbone?"),
        ("fit --data tickets.csv", "Did you mean --data.path?"),
        ("fit --epochs 3", "Did you mean --trainer.max_epochs?"),
        ("fit --lr 0.1", "Did you mean --training.head_lr or --training.backbone_lr?"),
        ("fit --config dpd", "Did you mean ddp?"),
        ("bench --replay bert-base --engine onx", "Did you mean onnx?"),
        ("fit --generation.enabled false", "needs --task language_model."),
        ("fit --model.keep_head --out run", "--model.keep_head must be followed by true or false."),
        ("export run", "Give --out."),
        ("predict", "Give RUN and FILE."),
        ("predict run rows.csv --on_error skp", "one of stop, skip; got skp. Did you mean skip?"),
        ("predict run rows.csv --budget two", "--budget must be a whole number; got two."),
    ],
)
def test_a_slip_gets_advice_and_no_types(line, advice):
    status, text = printed(*line.split())
    assert status == 2 and advice in text
    assert not re.search(r"<class|typing\.|Union", text)


def test_help_is_also_a_word_before_the_command():
    assert printed("help", "fit") == printed("fit", "--help")
    assert printed("help") == printed("--help-all") == printed("--help")


def test_in_python_an_error_names_the_argument(role_files, checkpoint, tmp_path):
    def message(**options):
        with pytest.raises(eexit.EexitError) as raised:
            eexit.fit(tmp_path, role_files["train"], checkpoint("bert"), **options)
        return str(raised.value)

    assert message(regime="lorra").startswith("regime must be") and "mean lora?" in message(regime="lorra")
    assert "label_column" in message(label_column="--intent") and "'--intent'" in message(
        label_column="--intent"
    )
    assert "Write trainer={'max_epochs': ...}" in message(max_epochs=1)
    assert "For 5%, write 0.05." in message(max_error=5)
    assert "mean eager-bf16?" in message(engines=["eager-bf"])
    assert "could be the model's or the data's" in message(revision="v1")
    assert "--alpha" in printed("certify", "--logits", "x", "--out", str(tmp_path), "--alpha", "2")[1]
    kept = "Use `eexit certify --logits`, and see folder/--out."
    assert str(eexit.EexitError(f"The run's --out isn't free. {kept}")) == f"The run's out isn't free. {kept}"


@pytest.mark.parametrize("details", [False, True])
def test_the_bar_has_five_figures_and_the_logger_has_all(fit_text, tmp_path, details):
    class Watch(Callback):
        def on_train_end(self, trainer, module):
            self.shown, self.logged = set(trainer.progress_bar_metrics), set(trainer.callback_metrics)

    watch = Watch()
    fit_text(tmp_path, training={"details": details}, trainer={"max_epochs": 1, "callbacks": [watch]})
    assert {"E[D]", "H(D)", "eq2", "thm4"} <= watch.shown if details else len(watch.shown) == 5
    assert {"design/exit_entropy", "design/expected_depth", "design/bounds/equation_2"} <= watch.logged


def test_a_long_phase_gives_its_time_left_in_a_log_too(capsys, monkeypatch):
    assert list(progress(range(3), desc="quick", unit="row")) == [0, 1, 2] and not capsys.readouterr().err
    monkeypatch.setattr("eexit.progress.LOGGED_EVERY", 1e-9)
    list(progress(range(3), desc="slow", unit="row"))
    assert re.search(r"slow: .*1/3 \[\d\d:\d\d<\d\d:\d\d", capsys.readouterr().err)


def test_answers_that_are_printed_to_a_file_get_a_bar(text_run, role_files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("eexit.progress.LOGGED_EVERY", 1e-9)
    with (tmp_path / "answers.jsonl").open("w") as file, contextlib.redirect_stdout(file):
        assert main(["predict", str(text_run.folder), str(role_files["test"])]) == 0
    assert re.search(r"answering: .*1/\d+ \[\d\d:\d\d<\d\d:\d\d", capsys.readouterr().err)
    lines = (tmp_path / "answers.jsonl").read_text().splitlines()
    assert len([json.loads(line) for line in lines]) == text_run.metrics.n_test


def test_the_closing_table_leaves_the_papers_figures_for_those_who_ask(text_run):
    table, whole = text_run.summary(), text_run.summary(details=True)
    titles = [line for line in table.splitlines() if line[0] != " "]
    assert (titles[:3], titles[-1]) == (["Guaranteed", "Measured on 99 test rows", "Saved"], "Next")
    assert "ms a row" in table
    for figure in ("DKW", "arXiv"):
        assert figure in whole and figure not in table
        assert figure in (text_run.folder / "report.html").read_text()


def test_the_next_command_keeps_a_folders_name_as_text(text_run, role_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = eexit.open_run(shutil.copytree(text_run.folder, "-it's $(a) run")).summary().splitlines()[-2]
    assert shlex.split(command) == ["eexit", "predict", "./-it's $(a) run", "FILE"]
    assert printed(*shlex.split(command)[1:3], role_files["test"])[0] == 0
