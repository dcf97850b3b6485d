import os
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest
from jsonargparse import ArgumentParser
from PIL import Image

from eexit.data.roles import load_roles
from eexit.data.rows import Columns
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.inputs import open_image
from tests.data.reading import load_held_out


def load(path=None, **options):
    return load_roles(DataSettings(path, **options))


def total(roles):
    return sum(map(len, roles.rows.values()))


def hub_split(rows, labels):
    features = datasets.Features(
        idx=datasets.Value("int64"),
        sentence=datasets.Value("string"),
        label=datasets.ClassLabel(names=["z", "a"]),
    )
    columns = {
        "idx": range(rows),
        "sentence": [f"{rows} {n}" for n in range(rows)],
        "label": labels * (rows // 2),
    }
    return datasets.Dataset.from_dict(columns, features)


def test_the_hub_and_save_to_disk_give_the_same_roles(monkeypatch):
    splits = datasets.DatasetDict(
        train=hub_split(100, [0, 1]), validation_matched=hub_split(60, [1, 0]), test=hub_split(80, [-1, -1])
    )
    monkeypatch.setattr(datasets, "load_dataset", loader := mock.Mock(return_value=splits))
    hub = load("owner/set", name="part")
    splits.save_to_disk("saved", num_shards={"train": 2, "validation_matched": 1, "test": 1})
    local = load("saved", name="part")
    loader.assert_called_once_with("owner/set", "part")
    assert hub.label_names == local.label_names == ("z", "a")
    assert all(rows.keys.equal(local.rows[role].keys) for role, rows in hub.rows.items())
    assert total(hub) == 160


def test_hub_failures_are_explained_and_mistyped_paths_stay_local(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", loader := mock.Mock(side_effect=ConnectionError("offline")))
    Path("data").mkdir()
    for path in ("dat.csv", "./x", "/no/where", "data/x", "a/b/c", "sklearn:iris"):
        with pytest.raises(EexitError, match="does not exist"):
            load(path)
    loader.assert_not_called()
    with pytest.raises(EexitError, match="did not load from the hub: offline"):
        load("owner/set")


def test_shards_are_joined_and_must_be_whole(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    for shard in range(2):
        table(f"set/data/train-0000{shard}-of-00002.parquet", labels=[0, 1], names=["a", "b"])
    assert total(load("set")) == 200
    Path("set/data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(EexitError, match="1 of the 2 shards"):
        load("set")


def test_two_files_for_one_split_are_refused(table):
    table("set/a/train.csv"), table("set/b/train.csv")
    with pytest.raises(EexitError, match="several files for split 'train'"):
        load("set")


def test_a_changed_file_is_read_afresh(table):
    stat = Path(table("a.csv", labels="ab")).stat()
    assert load("a.csv").label_names == ("a", "b")
    os.utime(table("a.csv", labels="cd"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load("a.csv").label_names == ("c", "d")


@pytest.mark.parametrize(
    ("classes", "literal"), [(("car", "test_tube", "train"), False), (("test", "train"), True)]
)
def test_class_folders_may_have_any_name(images, classes, literal):
    images(*(f"set/{name}" for name in classes), "set/.hidden")
    roles = load("set", literal_labels=literal)
    assert (roles.label_names, total(roles)) == (classes, 10 * len(classes))


def test_no_image_is_lost_to_its_name_or_depth(images):
    images("set/cat/test_1.png", "set/cat/old/a.PNG", "set/dog/b.png")
    rows, _ = load_held_out(DataSettings("set"), ["cat", "dog"], Columns("image", ("img",), "y"), "test")
    found = {Path(image.name).name: int(label) for image, label in zip(rows.inputs, rows.labels, strict=True)}
    assert found == {"test_1.png": 0, "a.PNG": 0, "b.png": 1}


def test_split_folders_with_calibration_and_an_absent_class(images):
    images("set/train/cat", "set/train/dog", "set/calibration/dog", "set/test/cat")
    rows = load("set").rows
    assert (rows["calibration"].labels.tolist(), rows["test"].labels.tolist()) == ([1] * 10, [0] * 10)


def test_a_flat_test_folder_is_unlabelled(images):
    images("set/train/cat", "set/train/dog", "set/test")
    roles = load("set")
    assert total(roles) == 20
    assert "set/test is not used: it is unlabelled." in roles.notices


def test_image_folder_refusals(images):
    images("set/cat")
    with pytest.raises(EexitError, match="only the label 'cat'"):
        load("set")
    images("set/dog/a", "set/dog/b")
    with pytest.raises(EexitError, match="overlap"):
        load("set", test="set/dog")
    Path("set/cat/3.png").write_bytes(b"broken")
    with pytest.raises(EexitError, match=r"set/cat/3\.png is not a readable image"):
        load("set")


def test_images_by_path_and_inside_parquet(images):
    images("set/pictures", each=20)
    Path("set/a.csv").write_text("photo,label\n" + "".join(f"pictures/{n}.png,{n % 2}\n" for n in range(20)))
    pictures = [Image.new("L", (2, 2), n) for n in range(20)]
    datasets.Dataset.from_dict({"img": pictures, "label": [0, 1] * 10}).to_parquet("b.parquet")
    for path in ("set/a.csv", "b.parquet"):
        rows = load(path).rows["train"]
        assert [open_image(image).getpixel((0, 0))[0] % 2 for image in rows.inputs] == rows.labels.tolist()


def test_digits():
    roles = load("sklearn:digits")
    assert (total(roles), roles.label_names) == (1797, tuple("0123456789"))
    assert open_image(roles.rows["test"].inputs[0]).size == (8, 8)


def test_absolute_keeps_split_names(table, tmp_path):
    table("set/train.csv"), table("set/test.csv"), table("test/unrelated.csv")
    settings = DataSettings("set", test="test", design=table("b.csv")).absolute()
    assert settings == DataSettings(str(tmp_path / "set"), test="test", design=str(tmp_path / "b.csv"))
    assert DataSettings("owner/set", test="test").absolute() == DataSettings("owner/set", test="test")


def test_names_that_look_like_numbers_survive_parsing():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(DataSettings, "data")
    typed = parser.parse_args(["--data.path=007", "--data.test=1.10", "--data.text_columns=text"])
    assert DataSettings(**typed.data.as_dict()) == DataSettings("007", test="1.10", text_columns=["text"])
    written = parser.parse_string("data: {path: 2024, text_columns: [1, b]}")
    assert DataSettings(**written.data.as_dict()) == DataSettings("2024", text_columns=["1", "b"])


def test_real_folders(shared):
    roles = load(shared / "data/rte")
    assert roles.columns.inputs == ("sentence1", "sentence2")
    assert [len(rows) for rows in roles.rows.values()] == [1448, 277, 521, 521]
    with pytest.raises(EexitError, match="several label columns, 'fine_label', 'coarse_label'"):
        load(shared / "data/cifar100")
