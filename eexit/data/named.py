"""Data sets that are given by name: the hub's, and scikit-learn's digits."""

import io
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eexit.data.arrow import in_memory
from eexit.data.formats import READERS
from eexit.data.tables import ColumnKind, Table, from_lists
from eexit.errors import EexitError

DIGITS = "sklearn:digits"


def read_digits() -> Table:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = [_png(np.rint(image * 255 / 16).astype(np.uint8)) for image in digits.images]
    kinds: dict[str, ColumnKind] = {"image": "image", "label": "other"}
    cells = from_lists({"image": images, "label": digits.target.tolist()})
    names = tuple(map(str, digits.target_names))
    return Table(DIGITS, kinds, range(1, len(images) + 1), cells, {"label": names})


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def is_hub_name(path: str) -> bool:
    """Whether this reads as `owner/name` or `name`, and not as a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path):
        return False
    file_suffix = Path(path).suffix.lower() in (*READERS, ".xls", ".gz", ".zip")
    return not file_suffix and not Path(path.partition("/")[0]).exists()


def read_hub(path: str, name: str | None, revision: str | None = None) -> dict[str, Table]:
    import datasets

    try:
        splits = datasets.load_dataset(path, name, **({"revision": revision} if revision else {}))
    except Exception as error:  # The hub's client, the network and each format raise their own kinds.
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise EexitError(
            f"{path!r} is no file or folder here, and did not load from the hub: {cause}. Check --data.path, "
            "--data.name (the configuration) and the network, or point --data.path at a local copy."
        ) from error
    return {str(split): _hub_table(f"{path} split '{split}'", rows) for split, rows in splits.items()}


def _hub_table(name: str, rows: Any) -> Table:
    """A `Dataset` as a table. It pickles as the paths of its files, so its images are read through it."""
    rows = rows.with_format("arrow")
    return in_memory(name, rows[:], rows.features.to_dict(), partial(_hub_cell, rows))


def _hub_cell(rows: Any, column: str, position: int) -> Any:
    return rows[position][column][0]
