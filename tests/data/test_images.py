"""Layouts of images, deep pixels, EXIF, and images that stay in their data set."""

import hashlib
import io
import json
import pickle
import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from eexit import DataSettings, EexitError
from eexit.data.readers import arrow
from eexit.data.roles import load_roles
from eexit.inputs import EncodedImage, check_image, input_key, open_image
from tests.data.reading import load_held_out, read_inputs

LABELS = ("dim", "lit")
RAMP = np.linspace(0, 1, 12).reshape(3, 4)


def load(path, **options):
    return load_roles(DataSettings(path, **options))


def save(place, start=0):
    """Twenty images, each with its number plus `start` as its shade."""
    for row in range(20):
        path = Path("set", place.format(row=row, label=LABELS[row % 2], half=row // 10))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), start + row).save(path)


def write(name, cell, columns=("id", "label")):
    rows = [
        (cell.format(row=row, label=LABELS[row % 2], half=row // 10), LABELS[row % 2]) for row in range(20)
    ]
    lines = [",".join(row) for row in [columns, *rows]]
    if name.endswith(".jsonl"):
        lines = [json.dumps(dict(zip(columns, row, strict=True))) for row in rows]
    Path("set", name).write_text("\n".join(lines))


def shade(image):
    return open_image(image).getpixel((0, 0))[0]


def assert_all_labelled(roles):
    found = {
        shade(image): roles.label_names[label]
        for rows in roles.rows.values()
        for image, label in zip(rows.inputs, rows.labels, strict=True)
    }
    assert found == {row: LABELS[row % 2] for row in range(20)}


@pytest.mark.parametrize(
    ("place", "name", "cell"),
    [
        ("{row}.png", "metadata.csv", "{row}.png"),
        ("images/{row}.png", "metadata.jsonl", "images/{row}.png"),
        ("batch{half}/{row}.png", "metadata.csv", "batch{half}/{row}.png"),
        ("images/{row}.png", "labels.csv", "{row}.png"),
        ("part{half}/p{row}.png", "labels.csv", "p{row}"),
        ("train/{row}.png", "labels.csv", "{row}"),
        ("train_images/{row}.png", "train.csv", "{row}"),
        ("train/train/{row}.png", "train_labels.csv", "{row}.png"),
    ],
)
def test_a_table_names_its_images(place, name, cell):
    save(place), write(name, cell)
    if "train" in place:
        save("test/{row}.png", start=100), write("sample_submission.csv", "{row}")
    assert_all_labelled(load("set"))
    assert_all_labelled(load(f"set/{name}", image_column="id"))


def test_a_submission_file_names_the_test_images():
    save("train/{row}.png"), save("test/{row}.png", start=100)
    write("labels.csv", "{row}"), write("sample_submission.csv", "{row}")
    rows = read_inputs("set/sample_submission.csv", load("set").columns)
    assert [shade(row.input) for row in rows] == list(range(100, 120))


def test_a_missing_or_ambiguous_image_is_never_replaced_by_another():
    save("train/{row}.png"), save("test/{row}.png", start=100)
    write("train.csv", "{row}"), write("rows.csv", "{row}")
    Path("set/train/3.png").unlink()
    with pytest.raises(EexitError, match=r"train\.csv row 5\) cannot be read"):
        load("set/train.csv")
    with pytest.raises(EexitError, match=r"rows\.csv row 2: '0' could be any of"):
        load("set/rows.csv", image_column="id")


@pytest.mark.parametrize("columns", [("file_name", "label"), ("file_name", "caption")])
def test_a_table_that_adds_nothing_leaves_class_folders_as_they_are(columns):
    save("{label}/{row}.png")
    before = load("set").rows["test"].keys
    write("metadata.csv", "{label}/{row}.png", columns)
    assert load("set").rows["test"].keys.equal(before)


@pytest.mark.parametrize(
    "folders",
    [("train", "test"), ("train", "test1"), ("train", "valid"), ("cat", "dog", "test"), ("images", "masks")],
)
def test_splits_and_stores_are_not_classes(images, folders):
    images(*(f"set/{name}" for name in folders))
    with pytest.raises(EexitError, match=r"splits or classes.*literal_labels"):
        load("set")
    roles = load("set", literal_labels=True)
    assert len(load_held_out(DataSettings("set"), roles.label_names, roles.columns, "test")[0]) == 10 * len(
        folders
    )


def test_a_lone_images_folder_is_looked_into():
    (
        save("train/{label}/images/{row}.png"),
        save("val/images/{row}.png", 100),
        save("images/{label}/{row}.png"),
    )
    roles = load("set")
    assert_all_labelled(roles)
    assert "set/val is not used: it is unlabelled." in roles.notices
    Path("other").mkdir(), Path("set/images").rename("other/images")
    assert_all_labelled(load("other"))


def encoded(pixels, file_format="TIFF", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return EncodedImage(buffer.getvalue(), "scan.img")


@pytest.mark.parametrize(
    ("white", "dtype", "file_format"),
    [
        (1, "float32", "TIFF"),
        (255, "float32", "TIFF"),
        (255, "int32", "TIFF"),
        (65535, "uint16", "TIFF"),
        (65535, ">u2", "TIFF"),
        (65535, "uint16", "PPM"),
    ],
)
def test_deep_pixels_are_scaled_and_not_stretched(white, dtype, file_format):
    image = open_image(encoded((RAMP / 2 * white).astype(dtype), file_format))
    assert np.abs(np.asarray(image)[..., 0] - RAMP / 2 * 255).max() <= 1


@pytest.mark.parametrize(
    "pixels",
    [
        (RAMP - 0.5).astype("float32"),
        (RAMP * 1.1).astype("float32"),
        (RAMP * 3000).astype("float32"),
        np.full((2, 2), np.nan, "float32"),
        (RAMP * 70_000).astype("int32"),
        (RAMP * 200).astype("uint16"),
    ],
)
def test_pixels_of_unknown_range_are_refused(pixels):
    for read in (open_image, lambda image: check_image(image, decode=False)):
        with pytest.raises(EexitError, match=r"scan\.img has .* pixels from"):
            read(encoded(pixels))


def test_twelve_bits_stored_as_sixteen_get_a_note():
    for row in range(20):
        Path("set", LABELS[row % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray((RAMP * 4000 + row).astype("uint16")).save(f"set/{LABELS[row % 2]}/{row}.png")
    assert any("use at most 12" in notice for notice in load("set").notices)


@pytest.mark.parametrize("pixels", [RAMP.astype("float32"), (RAMP * 900).astype("int32")])
def test_keys_do_not_depend_on_the_scaling(pixels):
    image = Image.fromarray(pixels)
    digest = hashlib.blake2b(b"(4, 3)" + image.convert("RGB").tobytes(), digest_size=8).digest()
    assert input_key(image) == int.from_bytes(digest, "little", signed=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mistyped_exif_tag_does_not_stop_the_rotation(orientation):
    pixels = (RAMP * 255).astype("uint8")
    tags = [struct.pack("<HHLHH", 0x0112, 3, 1, orientation, 0), struct.pack("<HHL4s", 0x011A, 2, 3, b"72")]
    sound, mistyped = (
        encoded(
            pixels, "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<LH", 8, n) + b"".join(tags[:n]) + bytes(4)
        )
        for n in (1, 2)
    )
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(sound.read()))).convert("RGB")
    check_image(mistyped, decode=True)
    assert np.array_equal(open_image(mistyped), expected)
    assert np.array_equal(open_image(open_image(mistyped)), expected)


@pytest.mark.parametrize("path", ["owner/set", "saved", "a.parquet"])
def test_stored_images_are_not_copied_and_can_be_pickled(path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(20, 100, 100), dtype="uint8")
    noise[:, 0, 0] = range(20)
    rows = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, noise)), "label": LABELS * 10})
    rows.save_to_disk("saved"), rows.to_parquet("a.parquet", batch_size=3)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.load_from_disk("saved")})
    monkeypatch.setattr(arrow, "HELD_FILE_BYTES", 0)
    pickled = pickle.dumps(load(path))
    assert len(pickled) < noise.nbytes / 10
    assert_all_labelled(pickle.loads(pickled))
