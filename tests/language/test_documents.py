from itertools import combinations

import pandas as pd
import pytest
import yaml

from eexit import DataSettings, EexitError
from eexit.config import shipped
from eexit.data.roles import load_roles
from eexit.tasks.language.documents import (
    INDEPENDENT_ROWS,
    hashes_of,
    load_documents,
    load_held_out_documents,
)

TEXTS = [f"Text number {number}." for number in range(40)]


def texts_by_role(**settings):
    roles = load_documents(DataSettings(**settings))
    found = {role: set(documents.texts) for role, documents in roles.documents.items()}
    assert all(found.values()) and not any(one & other for one, other in combinations(found.values(), 2))
    return found


def all_texts(**settings):
    return set.union(*texts_by_role(**settings).values())


def test_a_line_is_a_document_and_blank_or_repeated_ones_go(tmp_path):
    (path := tmp_path / "lines.txt").write_text("\n".join([*TEXTS, "", "  ", *TEXTS[:9]]))
    assert all_texts(path=path) == set(TEXTS)
    assert INDEPENDENT_ROWS in load_documents(DataSettings(path)).notices


def test_in_a_folder_each_file_is_a_document(tmp_path):
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.md").write_text(f"{text}\n\nMore.\n")
    assert all_texts(path=tmp_path) == {f"{text}\n\nMore.\n" for text in TEXTS}
    assert INDEPENDENT_ROWS not in load_documents(DataSettings(tmp_path)).notices


def test_a_text_that_two_splits_share_gets_one_role(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(TEXTS))
    (tmp_path / "test.txt").write_text("\n".join([*TEXTS[:10], *(f"Other {number}" for number in range(60))]))
    found = texts_by_role(path=tmp_path)
    assert found["train"] | found["design"] == set(TEXTS)
    assert len(found["calibration"] | found["test"]) == 60


@pytest.mark.parametrize("name", ["rows.parquet", "rows.txt"])
def test_rows_are_joined_from_each_start(tmp_path, name):
    rows = [row for text in TEXTS for row in (f"# {text}", "", "The same body.")]
    pd.DataFrame({"text": rows}).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.txt").write_text("\n".join(rows) + "\n")
    assert all_texts(path=tmp_path / name, document_start="^# ") == {
        f"# {t}\n\nThe same body.\n" for t in TEXTS
    }


def test_a_cluster_has_one_role_and_one_held_out_document(tmp_path):
    rows = [
        {"text": f"{author}:{text}", "author": f"a{author}"} for author in range(30) for text in TEXTS[:3]
    ]
    pd.DataFrame(rows).to_csv(path := tmp_path / "rows.csv", index=False)
    settings = {"path": path, "text_columns": "text", "cluster_column": "author"}
    found = texts_by_role(**settings)
    authors = {role: {text.partition(":")[0] for text in texts} for role, texts in found.items()}
    assert sum(map(len, authors.values())) == 30
    assert {role: len(found[role]) // len(authors[role]) for role in found} == dict.fromkeys(found, 1) | {
        "train": 3
    }
    roles = load_documents(DataSettings(**settings))
    taken = hashes_of(roles.documents["train"], roles.documents["design"])
    fresh, _ = load_held_out_documents(DataSettings(**settings), roles.columns, "calibration", taken)
    assert sorted(text.partition(":")[0] for text in fresh.texts) == sorted(
        authors["calibration"] | authors["test"]
    )


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (3, {}, "3 distinct documents"),
        (40, {"document_start": "^Chapter"}, "found in no row"),
        (40, {"document_start": "("}, "no regular expression"),
        (40, {"label_column": "label"}, "leave out label_column"),
        (40, {"cluster_column": "author"}, "has no columns"),
    ],
)
def test_refusals(tmp_path, count, settings, message):
    (path := tmp_path / "lines.txt").write_text("\n".join(TEXTS[:count]))
    with pytest.raises(EexitError, match=message):
        load_documents(DataSettings(path, **settings))


def test_a_classifier_has_no_documents():
    with pytest.raises(EexitError, match="for language models"):
        load_roles(DataSettings("sklearn:digits", document_start="x"))


def test_the_recipe_finds_the_published_number_of_wikitext_articles(shared):
    data = yaml.safe_load(shipped()["wikitext2_distilgpt2"].read_text())["data"]
    found = texts_by_role(**data | {"path": shared / "data/wikitext2"})
    assert len(found["calibration"]) == len(found["test"]) == 60
