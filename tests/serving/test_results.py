"""`--keep`, `--out` and `to_frame`, read back with other libraries."""

import csv
import datetime
import json
from decimal import Decimal
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eexit
from eexit.cli import main
from eexit.serving import results

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
EXPORT = FIXTURES / "export_float32"
TEXTS = ["red fox", "blue", "a fig and a plum", "green owl"]
IDS = ["007", "=HYPERLINK(1)", ' @a;"b"\nc', "-5"]


@pytest.fixture(scope="module")
def predictor():
    return eexit.load(EXPORT)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"ID": IDS, "text": TEXTS, "label": list("wxyz")}).to_csv("in.csv", index=False)


def predict(*args):
    return main(["predict", str(EXPORT), *args])


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_format_holds_the_answers_beside_the_kept_columns(predictor, capsys):
    expected = predictor(TEXTS)
    assert predict("in.csv", "--keep", "id,label") == 0
    printed, notes = capsys.readouterr()
    assert "yours is called 'input_label'" in notes
    for name in ("a.jsonl", "a.csv", "new/a.parquet"):
        assert predict("in.csv", "--keep", "id", "--keep", "[label]", "--out", name) == 0
    assert not capsys.readouterr().out and Path("a.jsonl").read_text() == printed
    lines, cells = list(map(json.loads, printed.splitlines())), read_csv("a.csv")
    stored = pq.read_table("new/a.parquet").to_pylist()
    for found in (lines, cells, stored):
        assert [(int(row["row"]), row["input_label"], row["label"]) for row in found] == [
            (row, own, each.label) for row, own, each in zip((2, 3, 4, 6), "wxyz", expected, strict=True)
        ]
        assert [float(row["score"]) for row in found] == pytest.approx([each.score for each in expected])
    assert [row["id"] for row in lines] == [row["id"] for row in stored] == IDS
    assert [row["id"] for row in cells] == ["007", "'=HYPERLINK(1)", '\' @a;"b"\nc', "-5"]
    for line, cell, row in zip(lines, cells, stored, strict=True):
        assert line["set"] == json.loads(cell["set"]) == row["set"]
        assert line["scores"] == json.loads(cell["scores"]) == dict(row["scores"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_bad_row_leaves_the_file_as_it_was_or_keeps_its_place(name, capsys):
    Path("in.csv").write_text("id,text\n1,red fox\n2,\n3,cat\n")
    Path(name).write_text("earlier")
    assert predict("in.csv", "--out", name) == 2 and "Nothing was written" in capsys.readouterr().err
    assert Path(name).read_text() == "earlier" and len(list(Path().iterdir())) == 2
    assert predict("in.csv", "--out", name, "--keep", "id", "--on_error", "skip") == 0
    read = {"l": lambda path: pd.read_json(path, lines=True), "v": pd.read_csv, "t": pd.read_parquet}
    found = read[name[-1]](name)
    assert list(found.id.astype(int)) == [1, 2, 3] and list(found.label.isna()) == [False, True, False]
    assert "row 3 has no text" in found.error[1]
    assert name == "a.jsonl" or found.answered[1] is False


def test_a_replaced_file_keeps_its_link_and_permissions_and_survives_an_interruption(monkeypatch):
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    assert predict("in.csv", "--out", "link.csv") == 0
    assert Path("link.csv").is_symlink() and Path("private.csv").stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr(results, "table_cells", Mock(side_effect=[[1], KeyboardInterrupt]))
    assert predict("in.csv", "--out", "link.csv") == 130
    assert len(read_csv("private.csv")) == 4 and len(list(Path().iterdir())) == 3


def test_a_kept_date_that_python_cannot_hold_is_refused(capsys):
    pq.write_table(pa.table({"due": pa.array([2**60], pa.timestamp("us")), "text": ["cat"]}), "in.parquet")
    assert predict("in.parquet", "--keep", "due") == 2 and "'due' holds a date" in capsys.readouterr().err


def test_kept_cells_keep_their_types_or_become_text(monkeypatch):
    monkeypatch.setattr(results, "ROWS_AT_ONCE", 2)
    kept = {
        "big": [None, None, 2**62 + 1, 3],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3, 4)],
        "price": list(map(Decimal, ("1.50", "2.00", "300.25", "4.00"))),
        "rate": [0.5, float("inf"), 1.0, 2.0],
    }
    pq.write_table(pa.table(kept | {"text": TEXTS}), "in.parquet")
    for name in ("a.parquet", "a.jsonl"):
        assert predict("in.parquet", "--keep", ",".join(kept), "--out", name) == 0
    assert pq.read_table("a.parquet", columns=list(kept)).to_pydict() == kept
    second = json.loads(Path("a.jsonl").read_text().splitlines()[1])
    assert [second[name] for name in kept] == [None, "2024-01-02", "2.00", None]
    rows = [{"text": text, "id": own} for text, own in zip(TEXTS, (1, 2, "c", ["d"]), strict=True)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert predict("in.jsonl", "--keep", "id", "--out", "a.parquet") == 0
    assert pq.read_table("a.parquet")["id"].to_pylist() == ["1", "2", "c", '["d"]']


def test_lines_keep_their_text_and_a_blank_one_is_not_answered():
    Path("in.txt").write_text("red fox\n \n")
    assert predict("in.txt", "--keep", "text", "--out", "a.csv") == 0
    assert [(row["text"], row["answered"]) for row in read_csv("a.csv")] == [("red fox", ""), (" ", "False")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "a.xlsx"], "must end in one of"),
        (["--out", "./in.csv"], "is the input"),
        (["--out", "in.csv/a.csv"], "in.csv is not a folder"),
        (["--keep", "ticket", "--out", "a.csv"], "has no column 'ticket'"),
    ],
)
def test_options_that_cannot_work_write_nothing(args, message, capsys):
    assert predict("in.csv", *args) == 2 and message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["in.csv"] and len(read_csv("in.csv")) == 4


def test_a_frame_keeps_its_index_through_bad_rows(predictor):
    frame = pd.DataFrame({"text": TEXTS}, index=pd.Index(list("dcca"), name="ticket"))
    for inputs in (frame, frame.text):
        found = predictor.to_frame(inputs)
        assert found.index.equals(frame.index) and found.index.name == "ticket"
        assert list(found.label) == [each.label for each in predictor(TEXTS)]
    assert list(predictor.to_frame(iter(TEXTS)).index) == [0, 1, 2, 3] and len(predictor.to_frame("cat")) == 1
    assert list(predictor.to_frame(frame[:0]).columns) == list(found.columns)
    frame.iloc[1, 0], errors = None, []
    with pytest.raises(eexit.EexitError, match="Input 1"):
        predictor.to_frame(frame)
    kept = predictor.to_frame(frame, on_error=errors.append)
    assert kept.error.iloc[1] == str(errors[0]) and list(kept.label.iloc[2:]) == list(found.label.iloc[2:])


def test_the_rows_to_hand_over_include_bad_ones_and_may_be_none():
    predictor, frame = eexit.load(FIXTURES / "finished"), pd.DataFrame({"text": [None, " "]})
    for rows in (frame, frame[:0]):
        assert rows[~predictor.to_frame(rows, on_error=print).answered].equals(rows)


def test_a_new_budget_says_once_that_the_error_bounds_lapse(caplog):
    predictor = eexit.load(FIXTURES / "finished")
    predictor(TEXTS, budget=predictor.run.rule.budget)
    assert "lapse" not in caplog.text
    for _ in range(2):
        predictor(TEXTS, budget=predictor.run.rule.budget + 1)
    assert caplog.text.count("lapse") == 1
