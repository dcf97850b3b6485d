"""What a study is: measurements on each cell and seed, then tables and plots from all of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pandas import DataFrame

from eexit.report.page import Block
from eexit.study.cells import SeedOutputs, Shape
from eexit.study.options import Options, Share

Tables = Mapping[str, DataFrame]


@dataclass(frozen=True)
class Result:
    """A tidy table. It is written as NAME.csv, logged to W&B, and shown on the page."""

    name: str
    caption: str
    table: DataFrame
    shown: DataFrame | None = None
    """The table as a reader wants it, if that differs."""
    folded: bool = False


@dataclass(frozen=True)
class Plot:
    """It is written as NAME.svg, and shown on the page."""

    name: str
    caption: str
    svg: bytes
    """From `eexit.report.page.as_svg`."""


Finding = Result | Plot | Block


class Study(Options, ABC):
    """Its fields are its options. Any named `draws`, `level` or `settings` defaults to the config's."""

    about: ClassVar[str] = ""
    """What the page says of this kind of study."""

    title: str = ""
    cells: list[str] | None = None
    """By default all."""
    level: Share = 0.95

    def check(self, shape: Shape) -> None:
        """Refuse, before any training, options that cannot work with such a cell."""

    def code(self) -> list[type]:
        """The classes that do the measuring. If the file of one changes, the study measures again."""
        return [type(self)]

    @abstractmethod
    def measure(self, heads: SeedOutputs) -> Tables:
        """Tables of plain values for one cell and seed. They are kept, so that a stopped study resumes."""

    @abstractmethod
    def summarise(self, measured: Tables, cells: DataFrame) -> Sequence[Finding]:
        """What the page shows, in order.

        Args:
            measured: Each table of `measure` for all cells and seeds, with the columns cell and seed added.
                They are already written as CSV under their own names.
            cells: Indexed by cell, with task, model, roles, exits, labels and ROLE_rows.
        """
