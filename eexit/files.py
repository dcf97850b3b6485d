"""Writing files whole or not at all, strict JSON, and fingerprints."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic_core


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):  # A failed write, as on a full disk, names no file.
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def leftovers(folder: Path) -> list[Path]:
    """The scratch files that a killed process left under this folder."""
    return list(folder.rglob(f".*.{'[0-9a-f]' * 32}.partial"))


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def spreadsheet_text(text: str) -> str:
    """The text, with an apostrophe before it if a spreadsheet would take it for a formula."""
    is_formula = text.lstrip(" ").startswith(FORMULA_STARTS) and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?", text)
    return f"'{text}" if is_formula else text


def to_json(value: Any) -> str:
    """Strict JSON: infinity and NaN become null."""
    return pydantic_core.to_json(value, indent=2, inf_nan_mode="null").decode() + "\n"


def fingerprint_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_value(value: Any) -> str:
    """A SHA-256 of plain data that ignores the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def plain(value: Any) -> Any:
    """The value as JSON would give it back: paths become text, and tuples and NumPy values plain."""
    return pydantic_core.to_jsonable_python(value, fallback=lambda array: array.tolist())


def moved_by_content(draft: Path, parent: Path) -> Path:
    """Move a folder of files into `parent`, under a name made of their contents. It may be there already."""
    contents = {file.name: fingerprint_file(file) for file in draft.iterdir()}
    folder = parent / fingerprint_value(contents)[:16]
    folder.mkdir(exist_ok=True)
    for name in contents:
        (draft / name).replace(folder / name)
    return folder
