import sys
from itertools import islice
from pathlib import Path

import pytest

from eexit.data.rows import Columns
from eexit.data.unlabelled import InputRow
from eexit.errors import EexitError
from tests.data.reading import read_inputs

TEXT = Columns("text", ("body",), "label", "site")
PAIR = Columns("text_pair", ("premise", "hypothesis"), "label")
IMAGE = Columns("image", ("img",), "label")


def read(name, content, columns=TEXT, **options):
    Path(name).write_text(content)
    return list(read_inputs(name, columns, **options))


def test_every_line_is_an_input(monkeypatch):
    assert [row.input for row in read("a.txt", "a\n\n b\r\n")] == ["a", "", " b"]
    with Path("a.txt").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert list(read_inputs("-", TEXT))[2] == InputRow(" b", None, "standard input line 3")
    assert read("a.txt", "a\tb\n", PAIR)[0].input == ("a", "b")


def test_table_rows_carry_their_number_and_group():
    rows = read("a.csv", "Site;Body\nx;a, b\n;\ny;c\n")
    assert rows == [InputRow("a, b", "x", "a.csv row 2"), InputRow("c", "y", "a.csv row 4")]
    assert read("a.csv", "a,b\n1,2\n", text_columns=["b"])[0].input == "2"


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", "first text\nsecond text\n", TEXT, "no header.*with text_columns"),
        ("a.csv", "body\nhello, you\n", TEXT, "row 2 has 2 cells"),
        ("a.csv", "id,body\n1,\n", TEXT, "row 2 has no text"),
        ("a.csv", "premise\na\n", PAIR, "the model takes text pairs"),
        ("a.txt", "a\n", PAIR, "line 1 is not a pair"),
        ("a.png", "", TEXT, "The model takes text"),
    ],
)
def test_refusals(name, content, columns, message):
    with pytest.raises(EexitError, match=message):
        read(name, content, columns)


def test_rows_come_before_the_file_is_read_to_its_end():
    Path("a.jsonl").write_text('{"body": "a"}\n' * 3000 + "broken")
    assert len(list(islice(read_inputs("a.jsonl", TEXT), 1500))) == 1500


def test_parquet_streams_in_order_without_datasets(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    rows = list(read_inputs(table("a.parquet", 2500, labels=[-1], names=["a"]), TEXT))
    assert [(row.input, row.name) for row in rows] == [
        (f"a {n}", f"a.parquet row {n + 1}") for n in range(2500)
    ]


def test_images_are_sorted_and_recursive(images):
    images("set/b.png", "set/a/z.JPG", "set/.c.png")
    assert [row.name for row in read_inputs("set", IMAGE)] == ["set/a/z.JPG", "set/b.png"]
    assert [row.name for row in read_inputs("set/b.png", IMAGE)] == ["set/b.png"]
