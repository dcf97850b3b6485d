"""The `--data.*` options."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from eexit.config import Settings, cache_root, with_options
from eexit.data.frames import is_in_memory, stored_copy
from eexit.data.layout import is_split_of
from eexit.data.rows import ROLES
from eexit.data.tables import Limits
from eexit.errors import EexitError

Name = str | int | None
"""YAML reads a path or a column such as 2024 as a number. It is stored as text."""


@dataclass
class DataSettings(Settings):
    """Where the labelled rows are, and how they are divided into roles.

    Args:
        path: A table (CSV, TSV, JSON, JSON Lines, Parquet, xlsx), a data set folder, a folder of
            images, a hub data set's name, or sklearn:digits. In Python, also a DataFrame, Dataset or
            DatasetDict.
        name: The hub data set's configuration. Ignored when the path is local.
        text_columns: The column of texts, or two for pairs. Inferred where that is unambiguous.
        image_column: The column of images, or of their paths relative to the table.
        label_column: The column of labels. Inferred where that is unambiguous.
        group_column: The column that gives each row's group.
        cluster_column: The column of the patient, document or user that ties rows together. Each cluster
            then has one role, and the sizes of the roles count clusters.
        encoding: The encoding of text files, such as cp1252 or utf-16.
        seed: Seeds the draw of the roles.
        train: The split, file or folder whose rows fit the weights.
        design: The split, file or folder whose rows pick the checkpoint and the exit schedule.
        calibration: The split, file or folder whose rows set the threshold.
        test: The split, file or folder whose rows measure the result.
        train_rows: How many train rows to draw. By default, all that the other roles leave. Here and for
            the other roles, a number below 1 is a share of the split.
        design_rows: How many design rows to draw.
        calibration_rows: How many calibration rows to draw.
        test_rows: How many test rows to draw.
        max_row_length: The most characters in one line of a file, or in one text.
        max_image_pixels: The most pixels in one image.
        max_labels: The most distinct labels.
        max_unpacked_bytes: The most bytes that a workbook, a Parquet row group, or a gzipped or .json file
            may unpack to.
        document_start: For a language model, a regular expression. A row or line in which it is found
            starts a document, and the rows up to the next one continue it. By default a row is a document.
        repeats: What inputs that repeat are: real traffic, or copies made by oversampling or a join. By
            default the certificate holds for both.
        on_error: What to do about rows that are unlabelled or unreadable: stop and name them, or skip and
            count them. `eexit fit` also takes it as --on_error.
        literal_labels: Take every label as one class, even a;b, -1 or a folder called test.
        revision: The hub data set's branch, tag or commit. Ignored when the path is local.
        new_clusters: At recalibration, your word that no cluster in these rows trained or designed the run.
            It is needed only for a cluster column that the run was not fitted with.
        strange: A file or folder with examples of rows that are out of scope. They need no labels. Half
            sharpen the out-of-scope test, and half measure it. `eexit evaluate` measures on all.
    """

    prefix = "--data."

    path: Name = None
    name: Name = None
    text_columns: list[str | int] | Name = None
    image_column: Name = None
    label_column: Name = None
    group_column: Name = None
    cluster_column: Name = None
    encoding: str = "utf-8"
    seed: int = 0
    train: Name = None
    design: Name = None
    calibration: Name = None
    test: Name = None
    train_rows: int | float | None = None
    design_rows: int | float | None = None
    calibration_rows: int | float | None = None
    test_rows: int | float | None = None
    max_row_length: int = Limits.max_row_length
    max_image_pixels: int = Limits.max_image_pixels
    max_labels: int = 50_000
    max_unpacked_bytes: int = Limits.max_unpacked_bytes
    document_start: str | None = None
    repeats: Literal["unknown", "traffic", "copies"] = "unknown"
    on_error: Literal["stop", "skip"] = "stop"
    literal_labels: bool = False
    revision: Name = None
    new_clusters: bool = False
    strange: Name = None

    def __post_init__(self) -> None:
        for option in ("path", "strange", *ROLES):
            if is_in_memory(value := getattr(self, option)):
                setattr(self, option, stored_copy(value, cache_root()))
        super().__post_init__()

    def check(self) -> None:
        for option in (
            "path",
            "name",
            "revision",
            "image_column",
            "label_column",
            "group_column",
            "cluster_column",
            "strange",
            *ROLES,
        ):
            setattr(self, option, self.given(option))
        self.text_columns = [*self.texts] if self.texts else None
        for option, value in vars(self).items():
            if option.startswith("max_") or option.endswith("_rows"):
                _check_count(option, value)
        if not 0 <= self.seed < 2**32:
            raise EexitError(f"--data.seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        try:
            re.compile(self.document_start or "")
        except re.error as error:
            raise EexitError(
                f"--data.document_start {self.document_start!r} is no regular expression: {error}."
            ) from error

    def given(self, option: str) -> str | None:
        """A path's, split's or column's name as text."""
        return None if (value := getattr(self, option)) is None else str(value)

    @property
    def texts(self) -> tuple[str, ...]:
        columns = self.text_columns if isinstance(self.text_columns, list | tuple) else [self.text_columns]
        return tuple(str(column) for column in columns if column is not None)

    @property
    def limits(self) -> Limits:
        return Limits(self.max_row_length, self.max_image_pixels, self.max_unpacked_bytes)

    def rows(self, role: str, available: int) -> int | None:
        """How many of a split's rows were asked for in this role, if any."""
        wanted = getattr(self, f"{role}_rows")
        return wanted and max(1, round(wanted * available if wanted < 1 else wanted))

    def absolute(self) -> Self:
        """A copy that finds the same rows from any working directory."""
        paths: dict[str, Any] = {}
        for option in ("path", "strange", *ROLES):
            value = getattr(self, option)
            local = value and Path(value).expanduser().exists()
            if local and (option not in ROLES or not is_split_of(self.given("path"), value)):
                paths[option] = str(Path(value).expanduser().absolute())
        return replace(self, **paths)


Data = Any
"""A `DataSettings`, a path, a pandas DataFrame, or a Dataset or DatasetDict of the datasets library."""


def as_data(data: Data, options: dict[str, Any], cache: str | Path | None = None) -> DataSettings:
    """The settings for a function's `data`. Keywords that are data options are moved out of `options`."""
    if isinstance(data, DataSettings):
        return with_options(data, options)
    if is_in_memory(data):
        data = stored_copy(data, cache_root(cache))
    if not isinstance(data, str | os.PathLike | None):
        raise EexitError(
            f"The data is a {type(data).__name__}. Give a path, a DataFrame, a Dataset, a DatasetDict or a "
            "DataSettings."
        )
    return with_options(DataSettings().updated(path=data), options)


def _check_count(option: str, value: float | None) -> None:
    if value is None or (option.endswith("_rows") and 0 < value < 1):
        return
    if not (value >= 1 and float(value).is_integer()):
        raise EexitError(f"--data.{option} must be at least 1 and whole, not {value}.")
