from pathlib import Path

import openpyxl
import pytest

from eexit.data.cells import read_inputs_at, read_labels_at
from eexit.data.columns import ColumnChoice
from eexit.data.readers import read_tables
from eexit.data.tables import Limits, Reading
from eexit.errors import EexitError

CLEAN = [("good, really", "pos"), ("bad", "neg")]


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    reading, rows = Reading(**options), []
    for table in read_tables(Path(name), reading):
        columns, positions = ColumnChoice().labelled(table), range(len(table))
        inputs = read_inputs_at(table, positions, columns.kind, columns.inputs, reading)
        rows += zip(inputs, read_labels_at(table, positions, columns.label), strict=True)
    return rows


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufefftext,label\r\n"good, really",pos\r\nbad,neg\r\n'),
        ("a.csv", "text;label\ngood, really;pos\nbad;neg"),
        ("a.csv", "sep=;\ntext;label;\ngood, really;pos;\nbad;neg;"),
        ("a.CSV", "text\tlabel\rgood, really\tpos\rbad\tneg\r"),
        ("a.csv", 'text,label\n"good, really",pos,\nbad,neg,\n'),
        ("a.csv", 'Reviews, March\n,\n TEXT ,Label\n\n"good, really",pos\n,\nbad,neg\n\n'),
        ("a.csv", 'id, text, label\n1, "good, really", pos\n2, bad, neg\n'),
        ("a.csv", ',text,label\n0,"good, really",pos\n1,bad,neg\n'),
        ("a.tsv", "sentence\tlabel\ngood, really\tpos\nbad\tneg\n"),
        ("a.tsv", '"text"\t"label"\n"good, really"\t"pos"\n"bad"\t"neg"\n'),
        ("a.jsonl", '\ufeff{"text":"good, really","label":"pos"}\r\n\r\n{"Label":"neg"," text":"bad"}'),
    ],
)
def test_ways_of_saving_give_the_same_rows(name, content):
    assert read(name, content) == CLEAN


@pytest.mark.parametrize(
    "word", ["NA", "null", "None", "N/A", "nan", "007", "1e3", "1.10", "TRUE", "2024-01-05"]
)
def test_text_stays_as_typed(word):
    assert read("a.csv", f"text,label\n{word},{word}\n") == [(word, word)]
    assert read("a.jsonl", f'{{"text":"{word}","label":"{word}"}}') == [(word, word)]
    assert read(workbook(data=[["text", "label"], [word, word]])) == [(word, word)]


def test_json_labels_keep_their_spelling():
    lines = "\n".join(f'{{"text":"a","label":{label}}}' for label in ("1", '"1"', '"pos"', "1.10"))
    assert [label for _, label in read("a.jsonl", lines)] == ["1", "1", "pos", "1.10"]


def test_a_word_label_after_many_numbers():
    rows = read("a.csv", "text,label\n" + "a,1\n" * 10_001 + "b,pos\n")
    assert (len(rows), rows[-1]) == (10_002, ("b", "pos"))


def test_quotes_in_an_unquoted_tsv_are_text():
    rows = [('"he said', "0"), ("plain", "1"), ('goodbye"', "1"), ('"a" b', "0")]
    assert read("a.tsv", "sentence\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows)) == rows


@pytest.mark.parametrize("separator", ",;\t")
def test_quoted_line_breaks(separator):
    content = f'text{separator}label\r\n"one\r\n""two"""{separator}pos\r\n'
    assert read("a.csv", content) == [('one\n"two"', "pos")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,pos\nb\n", "a.csv row 3 has 1 cell"),
        ("a.csv", "text,label\na,b,pos\n", "row 2 has 3 cells"),
        ("a.csv", 'text,label\n"a\nb",pos\nc,\n', "row 4 has no label"),
        ("a.csv", "text,label\n,pos\n", "row 2 has no text"),
        ("a.csv", "text,label\na,#N/A\n", "row 2 has no label"),
        ("a.csv", 'text,label\n"a,pos\nb,neg\n', "row 2 opens a quote"),
        ("a.tsv", 'text\tlabel\n"a\tpos\nb\nc"\tneg\n', "row 2 opens a quote"),
        ("a.csv", "good,pos\nbad,neg\n", "no header.*'good', 'pos'"),
        ("a.csv", "good,pos\nwhy,question\n", "no header"),
        ("a.csv", "text,label,Label\na,b,c\n", "more than one column called 'label'"),
        ("a.csv", "text,label\na,pos\ntext,label\n", "row 3 repeats the header"),
        ("a.csv", "text,label\na,1\nTotal,1\n", "row 3 looks like a row of totals"),
        ("a.csv", "sentence1,sentence2,label\na,,1\n", "row 2 has no text in column 'sentence2'"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"text":"a","label":1}\n{"text":"b","la', "row 2 is not valid JSON"),
        ("a.jsonl", '{"text":"a","label":1}\n{"text":"b","lable":1}', "row 2 has no label"),
        ("a.jsonl", '{"text":"a","label":[1,2]}', "must hold one label"),
        ("a.jsonl", '{"text":"a","label":1,"label":2}', "same key twice"),
        ("a.jsonl", '{"text":"\\ud83d","label":1}', "half of a character"),
        ("a.json", '[["a",1]]', "row 1 is not an object"),
        ("a.xlsx", "text,label", "not a readable workbook"),
        ("a.parquet", "text,label", "not a readable Parquet"),
        ("a.xls", "text,label", "not a kind of file"),
    ],
)
def test_refusals_name_the_cause(name, content, message):
    with pytest.raises(EexitError, match=message):
        read(name, content)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_one_option(encoding):
    with pytest.raises(EexitError, match=r"encoding"):
        read("a[1].csv", "text,label\ncafé,pos\n".encode(encoding))
    assert read("a[1].csv", encoding=encoding) == [("café", "pos")]


def test_a_workbook_with_a_title_and_a_sheet_of_notes():
    data = [["Reviews"], [], [None, "Text", "Label"], [None, *CLEAN[0]], [], [None, *CLEAN[1]]]
    assert read(workbook(notes=[["made in March"]], data=data)) == CLEAN
    with pytest.raises(EexitError, match="sheets 'one', 'two'"):
        read(workbook(one=data, two=data))


def test_limits_are_refused_by_name(table):
    with pytest.raises(EexitError, match=r"line 2 .*max_row_length"):
        read("a.csv", "text,label\n" + "a" * 50 + ",pos", limits=Limits(max_row_length=20))
    for name in (workbook(data=[["text", "label"]]), table("a.parquet", labels=[0], names=["a"])):
        with pytest.raises(EexitError, match="max_unpacked_bytes"):
            read(name, limits=Limits(max_unpacked_bytes=100))
    assert len(read("a.csv", "text,label\n" + "a" * 200_000 + ",pos")[0][0]) == 200_000
