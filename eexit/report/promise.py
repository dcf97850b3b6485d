"""What the closing table and the page say of a run's promise. Each promise is one subclass."""

import pkgutil
from abc import ABC, abstractmethod
from typing import ClassVar

from eexit.methods.base import Rule
from eexit.metrics.routed import Example
from eexit.records import Metrics
from eexit.report.page import Block
from eexit.report.sections import Line, Section, method_sections
from eexit.run.folder import Run

UNKNOWN_LABEL = "(one that the model lacks)"


class PromiseSections(ABC):
    """The parts of a summary and a page that depend on what was promised. `Rule.sections` names the class.

    The statement, the population, the compute saved and the engines are the same for every promise. A method
    that takes `metrics` also serves `eexit evaluate`, and is called only when some rows were measured.
    """

    example_columns: ClassVar[tuple[str, ...]] = ("True label", "Label returned")
    """Those between an example's input and its depth."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @abstractmethod
    def measured(self, metrics: Metrics) -> list[Line]:
        """The measured figures, with the promised one first."""

    @abstractmethod
    def brief(self, metrics: Metrics) -> str:
        """The chief figures in a few words, for an engine or for a further sample of the test rows."""

    @abstractmethod
    def tiles(self, metrics: Metrics) -> list[tuple[str, str]]:
        """The page's headline figures after the compute saved, each with its meaning."""

    def warnings(self, metrics: Metrics) -> list[str]:
        """What the measured rows give reason to warn of."""
        return []

    def introduction(self) -> str | None:
        """For the page: how the model answers, said before the certified statement."""
        return None

    def sections(self) -> list[Section]:
        """What the closing table has after the engines."""
        return method_sections(self.run.certificate, self.run.metrics)

    def blocks(self) -> list[Block]:
        """The page's evidence, between what the run saves and the examples. There may be no test rows."""
        return []

    def details(self) -> list[Section]:
        """What the page has under "How it was made", after the calibration and the engines."""
        return method_sections(self.run.certificate, self.run.metrics)

    @classmethod
    def example_cells(cls, example: Example) -> list[str]:
        """One cell for each of `example_columns`."""
        return [UNKNOWN_LABEL if example.truth is None else example.truth, example.label]


def promise_type(rule: Rule | type[Rule]) -> type[PromiseSections]:
    return pkgutil.resolve_name(rule.sections)


def promise_of(run: Run) -> PromiseSections:
    return promise_type(run.rule)(run)
