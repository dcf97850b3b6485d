"""Which row is the header, and which rows survive a bad one."""

import csv
import gzip
from pathlib import Path

import openpyxl
import pytest

from eexit.data.readers import read_tables
from eexit.data.rows import Columns
from eexit.data.tables import Limits, Reading
from eexit.data.unlabelled import scan_inputs
from eexit.errors import EexitError

TEXT = Columns("text", ("text",), "label")


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def as_workbook(content):
    book = openpyxl.Workbook()
    for row in csv.reader(content.splitlines()):
        book.active.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def scan(name, content=None, **options):
    """Each row's input by its number, and None for a bad row."""
    rows = scan_inputs(name if content is None else save(name, content), TEXT, **options)
    return {row.number: None if isinstance(row.input, EexitError) else row.input for row in rows}


@pytest.mark.parametrize("workbook", [False, True])
@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("text,format,sort\na,video,x\nb,text,review\nc,text,label\n", {2: "a", 3: "b", 4: "c"}),
        ("id,type,message\n7,text,a\n8,text,b\n", {2: "a", 3: "b"}),
        ("message,room\na,general\nb,text\nc,text\n", {2: "a", 3: "b", 4: "c"}),
        ("message\na\ntext\nb\n", {2: "a", 3: "text", 4: "b"}),
        ("message\na;text\nb\nc|text|label\n", {2: "a;text", 3: "b", 4: "c|text|label"}),
        ("Review\nid,text,notes\n1,a,\n2,b,\n", {3: "a", 4: "b"}),
        ("Topic,Billing\ntext,label\na,x\n", {3: "a"}),
        ("Exported by,Ann\nid,text\n1,a\n", {3: "a"}),
        ("sep=,\n# From the help desk\ntext\na\n", {4: "a"}),
        ("March tickets\n\ntext\na\nb\n", {4: "a", 5: "b"}),
    ],
)
def test_data_never_displaces_the_header_and_a_title_does_not_hide_it(content, rows, workbook):
    assert scan(as_workbook(content) if workbook else save("a.csv", content)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("who,type,body\nann,text,a\nbob,photo,b\n", "no header.*Row 2 holds"),
        ("body\na\ntext\nb\n", "no header.*Row 3 holds"),
        ("ann,text,a\nbob,text,b\n", "no header"),
        ("where has it gone,topic\nb,x\n", "seems to have no header"),
        ("message,room\ntopic,text\na,b\n", "either row 1 .* or row 2"),
        ("label,score\nx,0.25\ny,3\n", "'score' holds only numbers"),
    ],
)
def test_a_doubtful_table_is_refused(content, message):
    with pytest.raises(EexitError, match=message):
        scan("a.csv", content)


def test_labelled_tables_keep_their_header_too():
    (table,) = read_tables(Path(save("a.csv", "body,label,via\na,x,web\nb,topic,text\n")), Reading())
    assert (list(table.kinds), list(table.numbers)) == (["body", "label", "via"], [2, 3])
    (table,) = read_tables(Path(save("a.csv", "where has it gone,topic\nb,x\n")), Reading())
    assert "row 1 ('where has it gone', 'topic') was read as the header" in table.notices[0]
    with pytest.raises(EexitError, match="no header"):
        list(read_tables(Path(save("a.csv", "where has it gone,topic\nb,x\nc,topic\nd,x\n")), Reading()))


@pytest.mark.parametrize(
    ("name", "content", "rows", "note"),
    [
        ("a.csv", "shop,label\nEast,x\n", {2: "East"}, "no column 'text', so 'shop' is read in its place"),
        ("a.csv", "March\nid,text\n1,a\n", {3: "a"}, "skipped as a title"),
        ("a.csv", 'text\na\n""\nb\n""\n\n', {2: "a", 4: "b"}, "empty were skipped: 2, first row 3"),
        ("a.csv", 'id,text\n1,"a\n2,b"\n3,c\n', {2: "a\n2,b", 4: "c"}, "one row of lines 2 to 3"),
        ("a.txt", "text\tlabel\na\tx\n", {2: "a"}, "read as a table"),
        ("a.txt", "text\na\n", {1: "text", 2: "a"}, "line 1 looks like a header"),
        ("a.txt", "text, or call\na\n", {1: "text, or call", 2: "a"}, "each line is an input"),
    ],
)
def test_what_was_assumed_is_said(name, content, rows, note, caplog):
    assert scan(name, content) == rows
    assert caplog.text.count(note) == 1


def test_empty_rows_are_counted_after_a_full_chunk(caplog):
    assert len(scan("a.csv", "text\n\n" + "a\n" * 1024)) == 1024
    assert "skipped: 1, first row 2" in caplog.text


def test_a_later_key_does_not_replace_the_input_column():
    rows = scan("a.jsonl", '{"body":"a"}\n' * 1024 + '{"body":"a","text":"b"}\n')
    assert list(rows.values()) == ["a"] * 1025


@pytest.mark.parametrize(
    "bad",
    [
        b"2,",
        b"2",
        b"2,b,c",
        b"2,caf\xe9",
        b"2,b\0",
        b'2,"b',
        b'2,"b"c',
        b"id,text",
        b'2,"' + b"b," * 40 + b'"',
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_bad_row_of_a_table_costs_no_other(bad, packed):
    content = b"id,text\n1,a\n" + bad + b'\n3,c\n4,"d,\ne"\n5,f\n'
    file = ("a.csv.gz", gzip.compress(content)) if packed else ("a.csv", content)
    assert scan(*file, limits=Limits(max_row_length=30)) == {2: "a", 3: None, 4: "c", 5: "d,\ne", 7: "f"}


@pytest.mark.parametrize("bad", [b'{"text":', b"[1]", b'{"text":"\xe9"}', b'{"text":"' + b"b" * 40 + b'"}'])
def test_a_bad_json_line_costs_no_other(bad):
    content = b'{"text":"a"}\n' + bad + b'\n{"text":"c"}'
    assert scan("a.jsonl", content, limits=Limits(max_row_length=30)) == {1: "a", 2: None, 3: "c"}


def test_other_bad_rows_cost_no_other():
    assert scan("a.txt.gz", gzip.compress(b"a\n\xe9\nc")) == {1: "a", 2: None, 3: "c"}
    assert scan("a.json", '[{"text":"a"},\n{},\n{"text":"c"}]') == {1: "a", 2: None, 3: "c"}
    assert scan("a.csv", "text,n\na,1\nTotal,1\n") == {2: "a", 3: None}
    assert scan("a.tsv", 'text\tn\n"a\t1\nb\t2\nc\nd\t4\n') == {2: '"a', 3: "b", 4: None, 5: "d"}


def test_a_long_cell_of_many_lines_names_its_limit():
    name = save("a.csv", 'text\na\n"' + "word word\n" * 110_000 + '"\nb\n')
    first, long, last = scan_inputs(name, TEXT)
    assert (first.input, last.input) == ("a", "b")
    assert "row 3 has a quoted cell over the limit" in str(long.input) and "max_row_length" in str(long.input)


def test_rows_come_before_the_break_in_a_cut_gzip_file():
    packed = gzip.compress(b"text\n" + b"".join(b"row %d\n" % row for row in range(20)))
    rows = []
    with pytest.raises(EexitError, match="not a whole gzip file"):
        for row in scan_inputs(save("a.csv.gz", packed[:-8]), TEXT):
            rows.append(row.input)
    assert rows == [f"row {row}" for row in range(20)]
