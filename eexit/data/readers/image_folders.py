"""Folders of images: labelled by their class folders, or by a table that names them."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from eexit.data import columns as names
from eexit.data.columns import ColumnChoice
from eexit.data.layout import WHOLE, is_image, splits_named_in, walk
from eexit.data.readers import is_table, read_tables
from eexit.data.tables import CHUNK_ROWS, ColumnKind, DataTable, Reading, fold, from_lists, listed
from eexit.errors import EexitError

_IMAGES = r"(images?|imgs?|jpegs?|jpgs?|pngs?|jpegimages)"
_NEVER_A_CLASS = re.compile(
    rf"{_IMAGES}([-_ ]?\d+)?|(test|testing|val|validation)\d*"
    rf"|(train|test|val|valid)[-_ ]?({_IMAGES}|set|data)"
)
_MAYBE_A_CLASS = re.compile(r"(train|training|valid|dev|calibration|design)\d*")


def read_image_folder(folder: Path) -> DataTable:
    """Each image, labelled by the top folder it lies in. A lone folder such as `images` is looked into.

    Rows go by file name first, so that moving an image to another class does not move its row.
    """
    files = list(walk(folder))
    paths = sorted(filter(is_image, files), key=lambda path: path.name)
    parts = [path.relative_to(folder).parts for path in paths]
    while len(tops := {part[0] for part in parts}) == 1 and _is_container(tops.pop()):
        parts = [part[1:] for part in parts]
    labels = [part[0] if len(part) > 1 else None for part in parts]
    notices = []
    if others := [str(file.relative_to(folder)) for file in files if not is_image(file)]:
        notices.append(f"{folder}: files that are not images were left out: {listed(others, 3)}.")
    if nested := sorted({part[0] for part in parts if len(part) > 2}):
        notices.append(f"{folder}: images in the subfolders of {listed(nested, 3)} take that folder's label.")
    kinds: dict[str, ColumnKind] = {"image": "image", "label": "other"}
    cells = from_lists({"image": paths, "label": labels})
    return DataTable(str(folder), kinds, range(len(paths)), cells, paths=paths, notices=tuple(notices))


def _is_container(name: str) -> bool:
    return bool(_NEVER_A_CLASS.fullmatch(fold(name)))


def check_class_folders(table: DataTable, known: Collection[str]) -> None:
    """Refuse folders that are named as splits or as stores of images. A lone `train` may be a vehicle."""
    classes = sorted(set(filter(None, table.cells("label", range(len(table))))))
    new = [name for name in classes if fold(name) not in known]
    odd = [name for name in new if _is_container(name) or _MAYBE_A_CLASS.fullmatch(fold(name))]
    if len(odd) > 1 or any(map(_is_container, odd)):
        tables = sorted(file.name for file in Path(table.name).iterdir() if is_table(file))
        table_name = f"a table such as {listed(tables, 3)}" if tables else "a table"
        raise EexitError(
            f"It is unclear whether the folders {listed(odd)} in {table.name} are splits or classes. If "
            f"{table_name} has the labels, give it as --data.path, with --data.image_column and "
            "--data.label_column. Otherwise put each image in a folder named for its class; if these are "
            "class names, set --data.literal_labels true."
        )


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # The name may be too long.
        return path.is_file()
    return False


def find_image(table: DataTable, column: str, name: str, reading: Reading) -> Path:
    """The file that a cell names: by its path from the table, or by a name that is unique in its folders."""
    path = table.folder / name
    if _is_file(path):
        return path
    if (table.name, column) not in reading.images:
        reading.images[table.name, column] = _images_by_name(table, column)
    found = _matches(reading.images[table.name, column], name)
    if len(found) > 1:
        raise EexitError(f"{name!r} could be any of {listed(map(str, found), 3)}. Give its path.")
    return found[0] if found else path


def _matches(images: Mapping[str, Sequence[Path]], name: str) -> list[Path]:
    *folders, last = Path(name).parts or ("",)
    return [
        file
        for file in images.get(last, ())
        if not folders or [*file.parts[-len(folders) - 1 : -1]] == folders
    ]


def _images_by_name(table: DataTable, column: str) -> dict[str, list[Path]]:
    """The images near a table, by name and by stem. Empty if the column holds paths that exist."""
    first = table.cells(column, range(min(CHUNK_ROWS, len(table))))
    cells = [str(cell).strip() for cell in first if isinstance(cell, str | int)]
    if any(_is_file(table.folder / cell) for cell in cells):
        return {}
    files = [file for file in walk(table.folder, depth=3) if is_image(file)] if table.folder.is_dir() else []
    stem = fold(Path(table.name).name)
    splits = splits_named_in(stem) or {
        split for word, split in (("label", "train"), ("submission", "test")) if word in stem
    }
    beside = [file for file in files if file.parent == table.folder]
    of_split = [
        file for file in files if splits & splits_named_in(str(file.parent.relative_to(table.folder)))
    ]
    for candidates in (beside, of_split, files):
        images = defaultdict(list)
        for file in candidates:
            images[file.name].append(file)
            images[file.stem].append(file)
        if any(_matches(images, cell) for cell in cells):
            return images
    return {}


def _names_images(table: DataTable, column: str, reading: Reading) -> bool:
    """Whether most of the column's first cells name an image file."""
    cells = [str(cell).strip() for cell in table.cells(column, range(min(20, len(table))))]
    if any(re.search(r"\s", cell) for cell in cells):
        return False
    with suppress(EexitError):
        files = (find_image(table, column, cell, reading) for cell in cells)
        return 2 * sum(is_image(file) and _is_file(file) for file in files) > len(cells)
    return False


def with_image_column(tables: list[DataTable], choice: ColumnChoice, reading: Reading) -> list[DataTable]:
    """Mark the column of image names that lack a suffix, where the table has no other input."""
    if not tables or choice.texts or choice.image or "image" in tables[0].kinds.values():
        return tables
    if choice.stored and choice.stored.kind != "image":
        return tables
    first = tables[0]
    taken = {fold(name) for name in choice.expected}
    free = [name for name in first.kinds if not names.is_label(name) and fold(name) not in taken]
    if any(map(names.is_text, free)):
        return tables
    free = [name for name in free if first.kinds[name] == "text"]
    candidates = [name for name in free if not names.is_index(name)] or free
    if len(candidates) != 1 or not _names_images(first, candidates[0], reading):
        return tables
    marked: dict[str, ColumnKind] = {candidates[0]: "image"}
    return [replace(table, kinds={**table.kinds, **marked}) for table in tables]


def table_of_images(
    folder: Path, splits: Mapping[str, Sequence[Path]], choice: ColumnChoice, reading: Reading
) -> dict[str, list[Path]]:
    """The table at the top of a folder of images that labels them, unless class folders say the same."""
    if not all(file.is_dir() for files in splits.values() for file in files):
        return {}
    files = [file for file in walk(folder, depth=1) if is_table(file) and "submission" not in fold(file.name)]
    found = [file for file in files if _labels_images(file, choice, reading)]
    if len(found) > 1:
        raise EexitError(
            f"{folder} has several tables that label its images: {listed(file.name for file in found)}. "
            "Give one as --data.path, or name each role's with --data.train and --data.test."
        )
    return {WHOLE: found} if found else {}


def _labels_images(file: Path, choice: ColumnChoice, reading: Reading) -> bool:
    """Whether the table gives images other labels than their folders do. Any other file is only a note."""
    try:
        tables = with_image_column(list(read_tables(file, reading)), choice, reading)
        columns = choice.labelled(tables[0]) if tables else None
    except EexitError:
        return False
    if columns is None or columns.kind != "image":
        return False
    pairs = set[tuple[str, str]]()
    for table in tables:
        cells = [table.cells(column, range(len(table))) for column in (columns.inputs[0], columns.label)]
        for name, label in zip(*cells, strict=True):
            with suppress(EexitError):
                image = find_image(table, columns.inputs[0], str(name).strip().replace("\\", "/"), reading)
                if _is_file(image):
                    pairs.add((image.parent.name, str(label)))
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    agree = len(pairs) == len(folders) == len(labels) > 1 and not any(map(_is_container, folders))
    return bool(pairs) and not agree
