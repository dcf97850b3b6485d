"""Rows that are unlabelled or unreadable, and labels that are not one class."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from eexit import DataSettings, EexitError
from eexit.cli.fit import FitCLI
from eexit.data.roles import load_roles
from eexit.tasks.classification.rows import StoredRoles
from eexit.tasks.language.documents import load_documents
from tests.data.reading import load_held_out

ROWS = [{"text": f"text {row}", "label": ("cat", "dog", "owl")[row % 3]} for row in range(60)]


def load(path, **options):
    return load_roles(DataSettings(path, **options))


def content(roles):
    return {
        role: [(text, roles.label_names[at]) for text, at in zip(rows.inputs, rows.labels, strict=True)]
        for role, rows in roles.rows.items()
    }


def write(name, rows):
    with Path(name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
    return name


def with_rows(extra, rows=ROWS):
    """`extra` as the third, the eleventh and the last row."""
    return [*rows[:2], extra, *rows[2:9], extra, *rows[9:], extra]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"text": "x", "label": " "}, "has no label"),
        ({"text": "x"}, "has no label"),
        ({"text": "x", "label": []}, "has no label"),
        ({"text": "x", "label": "#N/A"}, "only the error"),
        ({"text": "x", "label": ["cat", "dog"]}, "must hold one label"),
        ({"text": "x", "label": {"choices": ["cat"]}}, "must hold one label"),
        ({"text": "", "label": "cat"}, "has no text"),
        ({"text": "x", "label": "cat", "answer": "reject"}, "'reject'"),
        ({"text": "x", "label": "cat", "answer": "ignore"}, "'ignore'"),
        ({"text": "x", "label": "cat", "was_cancelled": True, "lead_time": 2}, "not accepted"),
        *(
            ({"text": "x", "label": label}, "not one label")
            for label in ("cat;dog", "cat|fox", "cat, dog", "dog#owl", ["cat;dog"], "['cat', 'dog']", "[]")
        ),
        ('{"text": "x", "lab', "not valid JSON"),
        ("7", "not an object"),
    ],
)
def test_bad_rows_are_named_in_file_order_or_left_out(extra, cause):
    path = write("a.jsonl", with_rows(extra))
    with pytest.raises(
        EexitError, match=rf"^a\.jsonl row 3\b.*{cause}.*3 of the 63.*row 3, row 11, row 63\."
    ):
        load(path)
    roles = load(path, on_error="skip")
    assert content(roles) == content(load(write("clean.jsonl", ROWS)))
    assert sum("3 of 63 rows" in notice for notice in roles.notices) == 1


def test_different_faults_are_counted_together():
    rows = [row | {"user": f"u{at}"} for at, row in enumerate(ROWS)]
    for at in range(5, 12):
        rows[at][("text", "label", "user")[at % 3]] = ""
    with pytest.raises(EexitError, match=r"row 7 has no cluster.*7 of the 60.*row 11 and 2 more.*on_error"):
        load(write("a.csv", rows), cluster_column="user")


@pytest.mark.parametrize("names", [None, ["a", "b", "c"]])
def test_minus_one_is_left_out_beside_three_ids(table, names):
    path = table("a.parquet" if names else "a.csv", 80, labels=[0, 1, 2, -1], names=names)
    roles = load(path, on_error="skip")
    assert len(roles.label_names) == 3
    assert sorted(int(text[2:]) for rows in roles.rows.values() for text in rows.inputs) == [
        row for row in range(80) if row % 4 != 3
    ]
    settings = DataSettings(path, on_error="skip")
    assert len(load_held_out(settings, roles.label_names, roles.columns, "test")[0]) == 60


@pytest.mark.parametrize(
    ("labels", "on_error"), [([-1, 0, 1], "skip"), ([-1, 1], "skip"), ([-1, 0, 1, 2], "stop")]
)
def test_minus_one_as_a_class_has_a_note(table, labels, on_error):
    roles = load(table("a.csv", labels=labels), on_error=on_error)
    assert roles.label_names == tuple(map(str, labels))
    assert any("'-1' is read as a class" in notice for notice in roles.notices)


def test_an_unlabelled_split_stays_unused_when_rows_are_skipped(table):
    table("set/train.csv"), table("set/test.csv", labels=[-1])
    assert "set/test.csv is not used: it is unlabelled." in load("set", on_error="skip").notices


def test_a_bad_row_that_no_role_draws_does_not_stop_the_fit():
    sizes = {f"{role}_rows": 5 for role in ("train", "design", "calibration", "test")}
    before = content(load(write("a.csv", ROWS), **sizes))
    unused = next(row for row in ROWS if not any(tuple(row.values()) in rows for rows in before.values()))
    changed = [row | {"label": ""} if row is unused else row for row in ROWS]
    assert content(load(write("a.csv", changed), **sizes)) == before


@pytest.mark.parametrize(
    "labels", [("tench, Tinca tinca", "maillot", "maillot, tank suit"), ("C", "C#", "C++"), ("a|x", "a|y")]
)
def test_names_that_hold_a_separator_are_classes(table, labels):
    assert set(load(table("a.csv", labels=labels)).label_names) == set(labels)


def test_joined_labels_are_classes_on_request_and_for_the_run_that_has_them(table):
    path = table("a.csv", labels=["a", "b", "a;b"])
    roles = load(path, literal_labels=True)
    assert roles.label_names == ("a", "a;b", "b")
    rows, _ = load_held_out(DataSettings(path), roles.label_names, roles.columns, "test")
    assert rows.labels.bincount().tolist() == [34, 33, 33]


def test_a_run_from_before_the_option_reads_its_joined_labels_again(table):
    data = {"path": table("a.csv", labels=["a", "b", "a;b"])}
    run = SimpleNamespace(
        folder=Path("run"),
        config={},
        origin=SimpleNamespace(command="fit", options={"data": data}),
        description={},
        rule=SimpleNamespace(follows_model=False),
    )
    assert StoredRoles(run, {}).settings.literal_labels
    data["literal_labels"] = False
    with pytest.raises(EexitError, match="not one label"):
        StoredRoles(run, {})


def test_tasks_skipped_in_label_studio_are_left_out():
    tool = {"annotator": 1, "annotation_id": 4}
    roles = load(write("a.csv", [row | tool for row in with_rows({"text": "x", "label": ""})]))
    assert content(roles) == content(load(write("clean.csv", ROWS)))
    assert any("3 of 63 rows were skipped" in notice for notice in roles.notices)


@pytest.mark.parametrize(
    ("column", "values"), [("answer", ("reject", "Paris")), ("was_cancelled", (True, False))]
)
def test_a_column_of_the_same_name_is_no_verdict(column, values):
    rows = [row | {column: values[at % 2]} for at, row in enumerate(ROWS)]
    assert content(load(write("a.csv", rows))) == content(load(write("clean.csv", ROWS)))


def test_unreadable_images_are_named_or_left_out(images):
    images("set/cat", "set/dog")
    for name in ("dog/7.png", "cat/2.png"):
        Path("set", name).write_bytes(b"<html>")
    with pytest.raises(EexitError, match=r"^set/cat/2\.png is not a readable image.*2 of the 20"):
        load("set")
    assert sum(map(len, load("set", on_error="skip").rows.values())) == 18


@pytest.mark.parametrize("suffix", [".jsonl", ".txt"])
def test_a_language_model_names_or_leaves_out_unreadable_rows(suffix):
    lines = [json.dumps(row).encode() for row in ROWS]
    Path(f"clean{suffix}").write_bytes(b"\n".join(lines))
    Path(f"a{suffix}").write_bytes(b"\n".join(with_rows(b'{"text": "caf\xe9"}', lines)))
    with pytest.raises(EexitError, match=r"line 3 is not utf-8.*3 of the 63"):
        load_documents(DataSettings(f"a{suffix}"))
    found, clean = (load_documents(DataSettings(name + suffix, on_error="skip")) for name in ("a", "clean"))
    assert [role.texts for role in found.documents.values()] == [
        role.texts for role in clean.documents.values()
    ]
    assert any("3 of 63 rows" in notice for notice in found.notices)


def test_the_option_has_two_spellings_and_two_values():
    for flags in (["--on_error", "skip"], ["--on_error=skip"], ["--data.on_error", "skip"]):
        assert FitCLI(["--out", "run", *flags]).config_init.data.on_error == "skip"
    for option in ("on_error", "repeats"):
        with pytest.raises(EexitError, match=f"{option} must be .* or "):
            DataSettings(**{option: "ignore"})
