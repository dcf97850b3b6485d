"""The config of `eexit study`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from eexit.errors import EexitError
from eexit.study import paper1, paper2
from eexit.study.base import Study
from eexit.study.cells import Cell
from eexit.study.options import Count, Options, Share, located, merged, subclass_at, with_bases

KINDS: dict[str, type[Study]] = paper1.STUDIES | paper2.STUDIES


SHARED = ("draws", "level", "settings")


FOLDER_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


class StudyConfig(Options):
    """docs/research/studies.md describes the options."""

    title: str = "Study"
    description: str = ""
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[0, 1, 2, 3, 4], min_length=1)
    draws: Count = 20
    level: Share = 0.95
    settings: dict[str, Any] = Field(default={})
    latency: bool = False
    data_folder: Path | None = None
    wandb: dict[str, Any] | None = None
    cells: dict[str, Cell] = Field(min_length=1)
    studies: dict[str, dict[str, Any]] = Field(min_length=1)

    @classmethod
    def load(cls, config: str | Path | Mapping[str, Any], **changes: Any) -> Self:
        """From a file, a shipped config's name, or a mapping. Changes that are None are left out."""
        given = {name: value for name, value in changes.items() if value is not None}
        options = merged(with_bases(config), given)
        with located(""):
            return cls.model_validate(options)

    def model_post_init(self, context: object) -> None:
        if len(set(self.seeds)) < len(self.seeds):
            raise EexitError(f"seeds: a repeated seed would narrow the intervals; got {self.seeds}.")

    def plan(
        self, studies: Sequence[str] | None = None, cells: Sequence[str] | None = None
    ) -> dict[str, Study]:
        """The studies to run, each with the list of its cells. The arguments narrow both."""
        check_names("--studies", studies, self.studies)
        check_names("--cells", cells, self.cells)
        planned = {}
        for name in (name for name in self.studies if not studies or name in studies):
            with located(f"studies.{name}"):
                study = self.study(name)
                check_names("cells", study.cells, self.cells)
            if chosen := [
                cell for cell in self.cells if all(cell in (each or [cell]) for each in (cells, study.cells))
            ]:
                planned[name] = study.model_copy(update={"cells": chosen})
        if not planned:
            raise EexitError("None of these studies runs on those cells.")
        return planned

    def study(self, name: str) -> Study:
        if not FOLDER_NAME.fullmatch(name):
            raise EexitError("A study's name is its folder's, so use lower-case letters, digits, _ and -.")
        options = dict(self.studies[name])
        class_path, kind = options.pop("class_path", None), str(options.pop("kind", name))
        if class_path is None:
            check_names("kind", [kind], KINDS)
        study = KINDS[kind] if class_path is None else subclass_at(str(class_path), Study)  # type: ignore[type-abstract]
        shared = {option: getattr(self, option) for option in SHARED if option in study.model_fields}
        return study.model_validate(merged(shared, options))


def check_names(option: str, given: Sequence[str] | None, known: Mapping[str, Any]) -> None:
    for name in given or ():
        if name not in known:
            raise EexitError(f"{option}: {name} is unknown. Choose from: {', '.join(known)}.")
