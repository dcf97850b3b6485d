"""Tables as other tools export them."""

import gzip
import json
from pathlib import Path
from unittest import mock

import datasets
import pandas as pd
import pytest

from eexit import DataSettings, EexitError
from eexit.data.roles import load_roles
from eexit.tasks.language.documents import load_documents

ROWS = [{"text": f"text {row}", "label": ("cat", "dog", "owl")[row % 3]} for row in range(30)]
FRAME = pd.DataFrame(ROWS)
LISTED = pd.DataFrame([row | {"label": [row["label"]]} for row in ROWS])


def content(path, **options):
    roles = load_roles(DataSettings(path, **options))
    return roles.label_names, [(rows.inputs, rows.labels.tolist()) for rows in roles.rows.values()]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", lambda path: path.write_text(json.dumps(ROWS))),
        ("a.json", lambda path: path.write_text("\n" + json.dumps(ROWS, indent=2), "utf-8-sig")),
        ("a.json", lambda path: path.write_text(json.dumps(ROWS).replace("}, ", "}\n,"))),
        ("a.json", lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS}, indent=1))),
        ("a.json", lambda path: path.write_text(json.dumps(FRAME.to_dict("list")))),
        *(
            ("a.json", lambda path, orient=orient: FRAME.to_json(path, orient=orient))
            for orient in ("columns", "index", "split", "table", "records")
        ),
        ("a.jsonl", FRAME.to_json),
        ("a.json.gz", FRAME.to_json),
        ("a.jsonl.gz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("a.CSV.gz", FRAME.to_csv),
        ("a.jsonl", lambda path: LISTED.to_json(path, orient="records", lines=True)),
        ("a.parquet", LISTED.to_parquet),
        ("a.csv", LISTED.to_csv),
        (
            "a.txt",
            lambda path: path.write_text("".join(f"__label__{r['label']} {r['text']}\n" for r in ROWS)),
        ),
    ],
)
def test_exports_give_the_roles_of_a_clean_file(name, write):
    FRAME.to_csv("clean.csv", index=False)
    write(Path(name))
    assert content(name) == content("clean.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"text": "a", "label": 1},\n{"text"', r"a\.json is not valid JSON.*line 3"),
        (json.dumps({"train": ROWS, "test": ROWS}), "several tables: 'train', 'test'"),
        ('{"text": ["a", "b"], "label": [1]}', "differ in length"),
        ('{"text": {"0": "a", "0": "b"}, "label": {"0": 1}}', "same row key twice"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "has no rows"),
    ],
    ids=range(6),
)
def test_unclear_documents_are_refused(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(EexitError, match=message):
        content("a.json")


def test_the_row_limit_applies_to_the_texts_of_a_one_line_document():
    FRAME.to_json("a.json")
    assert content("a.json", max_row_length=7) == content("a.json")
    with pytest.raises(EexitError, match=r"row 11 has 7 characters.*max_row_length"):
        content("a.json", max_row_length=6)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.json.gz", "a.jsonl.gz", "a.txt.gz"])
@pytest.mark.parametrize("load", [load_roles, load_documents])
def test_a_gzip_file_is_held_to_its_unpacked_size(name, load):
    Path(name).write_bytes(gzip.compress(b"text,label\n" + b"a,b\n" * 500_000))
    with pytest.raises(EexitError, match="max_unpacked_bytes"):
        load(DataSettings(name, max_unpacked_bytes=100_000))


def test_gzipped_splits_are_found_and_archives_beside_plain_files_are_not():
    for folder, suffix in (("plain", ".csv"), ("packed", ".csv.gz")):
        Path(folder).mkdir()
        FRAME.to_csv(f"{folder}/train{suffix}"), FRAME[:9].to_csv(f"{folder}/design{suffix}")
    expected = content("plain")
    FRAME[:3].to_csv("plain/train.csv.gz")
    assert content("packed") == content("plain") == expected
    assert len(expected[1][1][0]) == 9


def test_a_hub_revision_is_passed_on_and_an_empty_split_is_harmless(monkeypatch):
    loader = mock.Mock(
        return_value={"train": datasets.Dataset.from_list(ROWS), "spare": datasets.Dataset.from_list([])}
    )
    monkeypatch.setattr(datasets, "load_dataset", loader)
    assert content("owner/set", revision="v2")[0] == ("cat", "dog", "owl")
    loader.assert_called_once_with("owner/set", None, revision="v2")
