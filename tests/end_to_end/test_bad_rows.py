"""A bad row costs no other, for a run, an export and a language model, in the commands and in Python."""

import functools
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import eexit
from eexit.cli import fit, main
from eexit.cli.parsing import read_value

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
RUN = FIXTURES / "finished"
LANGUAGE = FIXTURES / "language"
TEXTS = ["red fox", "blue", "a fig and a plum", "green owl", "cat"]
every_kind = pytest.mark.parametrize(
    "folder", [RUN, FIXTURES / "export_float32", LANGUAGE], ids=lambda p: p.name
)


@functools.cache
def loaded(folder):
    model = eexit.load(folder, device="cpu")
    return getattr(model, "predictor", model)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def run(*args):
        code = main(list(map(str, args)))
        out, err = capsys.readouterr()
        return code, list(map(json.loads, out.splitlines())), err

    return run


@every_kind
def test_predict_stops_at_a_bad_row_or_goes_on(folder, command):
    Path("a.csv").write_text("id,words\n1,red fox\n\n2,blue\n3,\n4,cat\n")
    good = [
        {"row": row} | vars(loaded(folder)([text])[0])
        for row, text in ((2, "red fox"), (4, "blue"), (6, "cat"))
    ]
    for line in good:  # The batch moves their last digits.
        line |= {name: pytest.approx(line[name], abs=1e-4) for name in ("score", "scores")}
    code, lines, err = command("predict", folder, "a.csv", "--text_columns", "words")
    assert (code, lines) == (2, good[:2])
    assert "a.csv row 5 has no text" in err and "stops after row 4" in err and "--on_error skip" in err
    code, lines, err = command(
        "predict", folder, "a.csv", "--text_columns=[words]", "--on_error=skip", "--max_wait=1"
    )
    bad = lines.pop(2)
    assert (code, lines, list(bad), bad["row"]) == (0, good, ["row", "error"], 5)
    assert "a.csv row 5 has no text" in bad["error"] and "1 of 4 rows were skipped" in err


def test_predict_prints_the_notices_and_names_a_bad_byte(command):
    Path("a.csv").write_bytes(b"March\nid,message\n1,blue\n2,caf\xe9\n")
    code, lines, err = command("predict", RUN, "a.csv")
    assert (code, [line["row"] for line in lines]) == (2, [3])
    assert "as a title" in err and "'message' is read in its place" in err and "line 4 is not utf-8" in err


def test_an_undecodable_image_costs_no_other(checkpoint, command):
    for row in range(60):
        Path(f"photos/{row % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), row * 4).save(f"photos/{row % 2}/{row:02}.png")
    trainer = {"max_epochs": 1, "enable_progress_bar": False, "accelerator": "cpu"}
    eexit.fit("run", eexit.DataSettings("photos"), eexit.ModelSettings(checkpoint("vit")), trainer=trainer)
    Path("photos/0/04.png").write_bytes(Path("photos/0/04.png").read_bytes()[:40])
    code, lines, err = command("predict", "run", "photos/0")
    assert (code, [line["row"] for line in lines]) == (2, [1, 2]) and "04.png is not a readable image" in err
    code, lines, _ = command("predict", "run", "photos/0", "--on_error", "skip")
    assert (code, [line["row"] for line in lines]) == (0, list(range(1, 31)))
    assert [line["source"] for line in lines if "error" in line] == [str(Path("photos/0/04.png"))]


def test_generate_numbers_its_rows_and_keeps_their_seeds(command):
    options = (
        "generate",
        LANGUAGE,
        "a.txt",
        "--from_file",
        "--temperature=2",
        "--seed=1",
        "--max_new_tokens=3",
    )
    Path("a.txt").write_text("red\nblue\ncat\nowl\n")
    clean = command(*options)[1]
    Path("a.txt").write_text("red\nblue\n" + "cat " * 5000 + "\nowl\n")
    code, lines, err = command(*options)
    assert (code, lines) == (2, clean[:2]) and "a.txt line 3 has" in err and "stops after row 2" in err
    code, lines, _ = command(*options, "--on_error", "skip")
    assert [line["row"] for line in lines] == [1, 2, 3, 4] and "context" in lines.pop(2)["error"]
    assert (code, lines) == (0, [*clean[:2], clean[3]])


def test_generate_pipes_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setattr("eexit.generation.generator.Generator.stream", lambda *_, **__: iter("né猫"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["generate", str(LANGUAGE), "red"]) == 0
    assert sys.stdout.buffer.getvalue().decode().strip() == "né猫"


@every_kind
@pytest.mark.parametrize("max_wait", [None, 1])
def test_a_stream_answers_every_row_before_its_fault(folder, max_wait):
    def breaking():
        yield from TEXTS
        raise KeyError("the caller's own")

    predictor = loaded(folder)
    for rows, kind in ((breaking(), KeyError), (iter([*TEXTS, None, "cat"]), eexit.EexitError)):
        stream = predictor(rows, max_wait=max_wait)
        assert [next(stream) for _ in TEXTS] == predictor(TEXTS)
        with pytest.raises(kind, match=r"own|Input 5"):
            next(stream)


@every_kind
def test_on_error_takes_each_bad_row_in_its_turn(folder):
    seen = []
    for prediction in loaded(folder).stream([None, "cat", 3, "blue"], on_error=seen.append):
        seen.append(prediction)
    assert seen[1::2] == loaded(folder)(["cat", "blue"])
    assert [str(error)[:7] for error in seen[::2]] == ["Input 0", "Input 2"]


def test_a_row_without_a_group_is_refused_wherever_it_stands(fit_text):
    rows = "".join(f"cat {row},{row % 2},a\n" for row in range(120))
    Path("a.csv").write_text("text,label,site\n" + rows)
    data = {"path": "a.csv", "group_column": "site", "repeats": "traffic"} | dict.fromkeys(
        ("train", "design", "calibration", "test")
    )
    fit_text(
        "run", data=data, method=eexit.MethodSettings(method="mondrian_group"), trainer={"max_epochs": 1}
    )
    predictor = eexit.load("run")
    for groups in ([None, "a"], ["a", None], ["a", float("nan")]):
        with pytest.raises(eexit.EexitError, match="needs its group"):
            predictor(["cat", "dog"], groups=groups)


@every_kind
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 8.0},
        {"batch_size": "8"},
        {"window": 2.5},
        {"max_wait": "1"},
        {"monitor": True},
        {"on_error": "skip"},
        {"groups": np.array("a")},
        {"inputs": np.array("cat")},
        {"inputs": [np.array("cat")]},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused(folder, options):
    with pytest.raises(eexit.EexitError):
        loaded(folder)(**{"inputs": ["cat"]} | options)


def test_yaml_gives_what_was_meant():
    Path("a.yaml").write_text(
        "out: 007\ndata: {path: é.csv, label_column: no, text_columns: [on, 010]}\n"
        "trainer:\n  max_epochs: 010\n  enable_progress_bar: no\n",
        encoding="utf-8",
    )
    config = fit.FitCLI(
        ["--config", "a.yaml", "--data.seed", "010", "--data.group_column", "007"]
    ).config_init
    assert (config.out, config.data.label_column, config.data.text_columns) == ("007", "no", ["on", "010"])
    assert (config.data.seed, config.data.group_column) == (10, "007")
    assert config.trainer.max_epochs == 10 and config.trainer.enable_progress_bar is False
    assert read_value("[no, 010]") == ["no", 10]


def test_a_name_cannot_command_the_terminal(command):
    Path("\x1b[2J.csv").write_text("March\nid,text\n1,\n")
    err = command("predict", RUN, "\x1b[2J.csv")[2]
    assert "\x1b" not in err and err.count(r"\x1b[2J.csv") == 2


def test_ctrl_c_says_how_to_resume(command, monkeypatch):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(fit, "fit_command", interrupted)
    code, _, err = command("fit")
    assert code == 130 and "Repeat the command to resume" in err
