"""Which files of a folder make up which split."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from eexit.data.readers import is_table
from eexit.data.readers.delimited import format_suffix, is_gzipped
from eexit.data.tables import IMAGE_SUFFIXES, fold, listed
from eexit.errors import EexitError

WHOLE = ""
"""The name of the only split of data that has none of its own."""

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "validation_matched", "dev_matched"),
    "test": ("test", "testing", "test_matched"),
    "calibration": ("calibration", "calib"),
    "design": ("design",),
}
_ALIASES = {alias: name for name, aliases in _SPLITS.items() for alias in aliases}
_SHARD = re.compile(r"(^|[-_.])\d+(-of-\d+(-[0-9a-f]+)?)?$")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def split_name(name: str) -> str:
    """The usual name of the split that this means: `dev` and `reviews_val` are `validation`."""
    name = fold(name)
    return _ALIASES.get(name) or _ALIASES.get(re.split(r"[-_. ]", name)[-1], name)


def splits_named_in(name: str) -> set[str]:
    """The splits that the words of a file's or folder's name mention: `train` for train_images."""
    return {_ALIASES[word] for word in re.split(r"[^a-z]+", fold(name)) if word in _ALIASES}


def is_split_of(path: str | None, name: str) -> bool:
    """Whether `name` means a split of the data at `path`, even if a file here has that name too."""
    if path is None or not re.fullmatch(r"[\w-]+", name):
        return False
    if (local := Path(path).expanduser()).exists():
        try:
            splits = find_splits(local)
        except EexitError:
            splits = {}
        return matching_split(name, list(splits or find_text_splits(local))) is not None
    return fold(name) in _ALIASES


def matching_split(name: str, splits: Sequence[str]) -> str | None:
    """The split that the user means by `name`."""
    return next(
        (split for split in (fold(name), _ALIASES.get(fold(name))) if split and split in splits), None
    )


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(folder: Path, above: tuple[Path, ...] = (), depth: float = math.inf) -> Iterator[Path]:
    """The files under a folder, sorted, less hidden ones. Links are followed, but never in a circle."""
    if (real := folder.resolve()) in above or len(above) >= depth:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise EexitError(f"{folder} cannot be read: {error.strerror}.") from error
    for entry in entries:
        if not entry.name.startswith((".", "~$")) and entry.name not in _LITTER:
            path = folder / entry.name
            yield from walk(path, (*above, real), depth) if entry.is_dir() else [path]


def find_splits(path: Path) -> dict[str, list[Path]]:
    """Each split's tables, or its one folder of images."""
    if not path.is_dir():
        return {WHOLE: [path]}
    if (path / "dataset_dict.json").is_file():
        folders = _saved(path / "dataset_dict.json", "splits")
        return {split_name(name): find_splits(path / name).get(WHOLE, []) for name in folders}
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return {WHOLE: [path / file["filename"] for file in _saved(path / "state.json", "_data_files")]}
    files = list(walk(path))
    tables = _table_splits(path, files)
    images = [file.relative_to(path).parts for file in files if is_image(file)]
    if images and not tables.keys() & _SPLITS.keys():
        return _image_splits(path, images)
    if not tables:
        raise EexitError(f"{path} holds no images and no tables. Point at the folder or file with the data.")
    return {name: _one_series(path, name, shards) for name, shards in tables.items()}


def is_text(path: Path) -> bool:
    return format_suffix(path) in TEXT_SUFFIXES


def text_files(files: Sequence[Path]) -> list[Path]:
    """The plain text files, or else the gzipped ones."""
    texts = list(filter(is_text, files))
    return [file for file in texts if not is_gzipped(file)] or texts


def find_text_splits(path: Path) -> dict[str, list[Path]]:
    """Each split's text file or folder of them. Nothing, unless `path` is a folder of text files alone."""
    files = list(walk(path)) if path.is_dir() else []
    texts = text_files(files)
    others = [file for file in files if not is_text(file) and not is_gzipped(file)]
    if not texts or any(is_image(file) or is_table(file) for file in others):
        return {}
    tops = sorted({path / file.relative_to(path).parts[0] for file in texts})
    tops = [top for top in tops if top.is_dir() or fold(_stem(top)) not in ("readme", "license")] or tops
    names = [split_name(top.name if top.is_dir() else _stem(top)) for top in tops]
    if all(name in _SPLITS for name in names) and len(set(names)) == len(names):
        return {name: [top] for name, top in zip(names, tops, strict=True)}
    if sum(fold(_stem(top)) in _ALIASES for top in tops) > 1:
        raise EexitError(
            f"It is unclear whether {listed(top.name for top in tops)} in {path} are splits or documents. "
            "Name each role's file or folder with --data.train and --data.test, or rename them."
        )
    return {WHOLE: [path]}


def _stem(path: Path) -> str:
    return (path.with_suffix("") if is_gzipped(path) else path).stem


def _saved(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, KeyError) as error:
        raise EexitError(f"{path} is not as save_to_disk writes it. Save the data set again.") from error


def _table_splits(folder: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    splits = defaultdict(list)
    for file in files:
        if is_table(file):
            own = split_name(_SHARD.sub("", _stem(file)))
            names = [own, *map(split_name, file.relative_to(folder).parts[:-1])]
            name = next((name for name in names if name in _SPLITS), own)
            # Notes and metadata use these two suffixes as well.
            if format_suffix(file) not in (".txt", ".json") or own in _SPLITS:
                splits[name].append(file)
    # Gzipped files beside plain ones are taken for archives, unless they alone make up a usual split.
    plain = {name: [file for file in own if not is_gzipped(file)] for name, own in splits.items()}
    if not any(plain.values()):
        return splits
    return {name: own or splits[name] for name, own in plain.items() if own or name in _SPLITS}


def _one_series(folder: Path, name: str, files: list[Path]) -> list[Path]:
    """Refuse files that claim one split without being its shards, and shards with one missing."""
    if len({(file.parent, _SHARD.sub("#", _stem(file)), format_suffix(file)) for file in files}) > 1:
        raise EexitError(
            f"{folder} has several files for split {name!r}: "
            f"{listed(str(file.relative_to(folder)) for file in files)}. "
            "Keep one, point at a subfolder, or name each role's file with --data.train and --data.test."
        )
    if (total := re.search(r"-of-(\d+)", files[0].stem)) and int(total[1]) != len(files):
        raise EexitError(
            f"{folder} has {len(files)} of the {int(total[1])} shards of split {name!r}. "
            "Copy them all, or name one file."
        )
    return files


def _image_splits(folder: Path, images: Sequence[tuple[str, ...]]) -> dict[str, list[Path]]:
    """A folder is a split only if it holds class folders. One with images of its own is a class."""
    tops = sorted({parts[0] for parts in images if len(parts) > 1})
    flat = {parts[0] for parts in images if len(parts) == 2}
    nested = {parts[0] for parts in images if len(parts) > 2}
    named = [top for top in tops if split_name(top) in _SPLITS]
    if not nested.intersection(named) or (len(named) == 1 and flat - set(named)):
        return {WHOLE: [folder]}
    splits = {split_name(top): [folder / top] for top in tops}
    if len(splits) < len(tops) or (len(named) == 1 and len(tops) > 1):
        raise EexitError(
            f"It is unclear whether the folders {listed(tops)} in {folder} are splits or classes. Name each "
            "role's folder with --data.train and --data.test, or put images directly in class folders."
        )
    return splits
