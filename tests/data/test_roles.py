from pathlib import Path

import pytest

from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import count_overlap
from eexit.data.roles import describe_roles, load_roles
from eexit.data.rows import ROLES, Columns
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.inputs import input_key
from tests.data.reading import load_held_out


def load(path=None, **options):
    return load_roles(DataSettings(path, **options))


def plan(roles):
    return [(Path(roles.rows[role].origin).stem, len(roles.rows[role])) for role in ROLES]


def noted(roles, words):
    return any(words in notice for notice in roles.notices)


def test_roles_divide_the_rows_and_keep_each_label_with_its_text(table):
    roles = load(table("a.parquet", 2500, labels=[0, 1, 2], names=["x", "y", "z"]))
    numbers = {role: [int(text.split()[1]) for text in roles.rows[role].inputs] for role in ROLES}
    assert sorted(number for role in ROLES for number in numbers[role]) == list(range(2500))
    for role, rows in roles.rows.items():
        assert numbers[role] != sorted(numbers[role])
        assert rows.labels.tolist() == [number % 3 for number in numbers[role]]
        assert rows.keys.tolist() == [input_key(text) for text in rows.inputs]


def test_the_seed_alone_decides_the_draw(table):
    path = table("a.csv")
    first = load(path).rows["test"].inputs
    assert first == load(path, train_rows=10).rows["test"].inputs != load(path, seed=1).rows["test"].inputs


def test_held_out_labels_change_nothing_else(table):
    before = load(table("a.csv"))
    held_out = {*before.rows["calibration"].inputs, *before.rows["test"].inputs}
    rows = [line.split(",") for line in Path("a.csv").read_text().splitlines()]
    Path("a.csv").write_text(
        "".join(f"{text},{'new' if text in held_out else label}\n" for text, label in rows)
    )
    after = load("a.csv")
    assert after.label_names == before.label_names == ("no", "yes")
    assert [after.rows[role].inputs for role in ROLES] == [before.rows[role].inputs for role in ROLES]
    assert all(after.rows[role].labels.equal(before.rows[role].labels) for role in ("train", "design"))
    assert after.rows["test"].labels.tolist() == [UNSEEN] * 18
    assert noted(after, "18 of 18 calibration rows have a label that the model does not know")


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, [("train", 1000), ("train", 280), ("train", 360), ("train", 360)]),
        ({"test": 400}, [("train", 1563), ("train", 437), ("test", 200), ("test", 200)]),
        ({"dev": 400}, [("train", 1563), ("train", 437), ("dev", 200), ("dev", 200)]),
        ({"dev": 400, "test": 400}, [("train", 2000), ("dev", 400), ("test", 200), ("test", 200)]),
        ({"dev": 399}, [("train", 1164), ("dev", 399), ("train", 418), ("train", 418)]),
        (
            {"calibration": 90, "test": 80},
            [("train", 1563), ("train", 437), ("calibration", 90), ("test", 80)],
        ),
    ],
)
def test_default_sources_and_sizes(table, sizes, expected):
    for split, rows in {"train": 2000, **sizes}.items():
        table(f"set/{split}.csv", rows)
    roles = load("set")
    assert plan(roles) == expected
    assert noted(roles, "Calibration comes from") == ("calibration" in sizes)


def test_an_unlabelled_split_is_skipped_or_refused(table):
    table("set/train.csv"), table("set/validation.csv"), table("set/test.csv", labels=[-1])
    roles = load("set")
    assert plan(roles)[2:] == [("validation", 50)] * 2
    assert noted(roles, "test.csv is not used: it is unlabelled")
    with pytest.raises(EexitError, match=r"test\.csv is unlabelled"):
        load("set", test="test")


def test_one_file_under_two_names_is_divided(table):
    table("set/train.csv"), table("set/test.csv")
    roles = load("set", calibration="./set/../set/test.csv", test="test", calibration_rows=30)
    assert plan(roles)[2:] == [("test", 30), ("test", 70)]
    assert not set(roles.rows["calibration"].inputs) & set(roles.rows["test"].inputs)


def test_duplicates_across_roles_are_counted(table):
    roles = load(
        train=table("a.csv"), design=table("b.csv"), calibration=table("c.csv"), test=table("x/a.csv", 7)
    )
    assert count_overlap({role: rows.keys for role, rows in roles.rows.items()}) == {"test_in_train": 7}
    assert describe_roles(roles).splitlines()[5].split() == ["test", "7", "2", "x/a.csv"]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["10", "2", "1"], ("1", "2", "10")),
        (["+1", "-1"], ("-1", "+1")),
        (["01", "1", "1.1", "1.10"], ("01", "1", "1.1", "1.10")),
        (["class 10", "Class 9"], ("Class 9", "class 10")),
        (["pos", "pos", "pos", "Pos", "pos ", "neg"], ("neg", "pos")),
    ],
)
def test_the_label_list(table, labels, names):
    roles = load(table("a.csv", labels=labels))
    assert roles.label_names == names
    assert noted(roles, "were read as 'pos'") == ("Pos" in labels)


def test_files_share_one_label_map(table):
    roles = load(table("a.csv", labels=["a", "b", "c"]), test=table("b.csv", 3, labels=["c"]))
    assert roles.rows["test"].labels.tolist() == [2, 2, 2]


@pytest.mark.parametrize("wrong", [2, 7, -1, -5, -100])
def test_an_id_outside_the_schema_is_refused(table, wrong):
    with pytest.raises(EexitError, match=rf"a\.parquet row \d+ has no label: 'label' holds {wrong}"):
        load(table("a.parquet", labels=[0, 1, wrong], names=["no", "yes"]))


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ({"labels": ["a"]}, {}, "only the label 'a'"),
        ({"rows": 3}, {}, "3 rows, too few"),
        ({"rows": 0}, {}, "has no rows"),
        ({}, {"test_rows": 99}, "Lower test_rows 99"),
        ({}, {"test_rows": 0}, "at least 1"),
        (
            {},
            {"label_column": "y"},
            "no column 'y'. Its columns are 'text', 'label'. Set label_column",
        ),
        ({}, {"text_columns": ["label"]}, "both the input and the label"),
        ({}, {"test": "tset"}, "neither a split nor a file"),
        ({"labels": "abc"}, {"max_labels": 2}, "max_labels"),
    ],
)
def test_refusals(table, written, options, message):
    with pytest.raises(EexitError, match=message):
        load(table("a.csv", **written), **options)


def test_columns_named_by_numbers_and_groups():
    Path("a.csv").write_text("1,2,3,Site\n" + "".join(f"a{n},b{n},{n % 2},s{n}\n" for n in range(20)))
    rows = load("a.csv", text_columns=[2, 1], label_column=3, group_column="site").rows["train"]
    assert list(rows.inputs) == [(f"b{site[1:]}", f"a{site[1:]}") for site in rows.groups]


def test_rows_swallowed_by_stray_quotes_are_reported(table):
    with Path(table("a.csv")).open("a") as file:
        file.write('"he said,no\nfine,yes\n5 inch",no\n')
    assert noted(load("a.csv"), "seems to hold other rows")


def held_out(path, names, ids=True, role="test", **options):
    columns = Columns("text", ("text",), "label", label_ids=ids)
    rows, notices = load_held_out(DataSettings(path, **options), names, columns, role)
    return [label for _, label in sorted(zip(rows.inputs, rows.labels.tolist(), strict=True))], notices


@pytest.mark.parametrize(
    ("names", "labels", "expected", "notice"),
    [
        (["yes", "no"], ["no", "Yes"], [1, 0], "were read as 'yes'"),
        (["yes", "no"], [1, 0], [1, 0], "read as ids"),
        (["yes", "no"], ["no", "maybe"], [1, UNSEEN], "'maybe'"),
        (["1", "2"], [2, 1], [1, 0], ""),
    ],
)
def test_held_out_labels_are_matched_by_name(table, names, labels, expected, notice):
    found, notices = held_out(table("a.csv", 2, labels), names)
    assert found == expected
    assert notice in " ".join(notices)


@pytest.mark.parametrize(
    ("names", "ids", "labels", "message"),
    [
        (["1", "2", "3"], True, [1, 2], "names or ids"),
        (["no", "yes"], True, [1, 2], "names or ids"),
        (["no", "yes"], True, ["no", 1], "names or ids"),
        (["no", "yes"], False, [0, 1], "No label in a.csv"),
    ],
)
def test_unclear_held_out_labels_are_refused(table, names, ids, labels, message):
    with pytest.raises(EexitError, match=message):
        held_out(table("a.csv", 2, labels), names, ids)


def test_held_out_rows_come_from_the_labelled_split_with_its_own_ids(table):
    table("set/train.csv"), table("set/test.csv", labels=[-1])
    table("set/validation.parquet", 9, labels=[0], names=["yes", "no"])
    assert held_out("set", ["no", "yes"], role="calibration", calibration_rows=4)[0] == [1] * 4
