"""What is reported of a run that certifies the error among its answered rows."""

from collections.abc import Mapping
from typing import Any

from eexit.metrics.routed import Example
from eexit.records import Metrics
from eexit.report.answers import (
    accuracy_lost,
    confusion_blocks,
    curve_blocks,
    last_exit_alone,
    score_blocks,
    short_labels,
)
from eexit.report.page import Bar, Block, Cell, Folded, Heading, Paragraph, Table
from eexit.report.promise import UNKNOWN_LABEL, PromiseSections
from eexit.report.sections import Line, Section, bound_blocks, interval, ranges, share_bar
from eexit.run.certificate import Certificate

SHOWN_LABELS, LISTED_LABELS = 10, 1000
CURVE_CAPTION = (
    "The test rows at every threshold. Only the run's own is certified, and it keeps a margin for the luck "
    "of the calibration rows. More of those rows would narrow the margin."
)
UNCERTIFIED_CAPTION = "The test rows at every threshold. None is certified, so this run answers no row."
FURTHER_BOUNDS = "The promise at the top does not rest on these bounds, and a looser one does not weaken it."
ERROR_COLUMNS = ("Answered", "Wrong among those (95% interval)")


class SelectiveSections(PromiseSections):
    example_columns = ("True label", "Best label", "Score", "Answered")

    @property
    def max_error(self) -> float:
        return self.run.certificate.alpha

    def measured(self, metrics: Metrics) -> list[Line]:
        lines = [("answered", f"{metrics.answered_rate:.3f} of the rows. The others keep their best guesses")]
        if metrics.answered_error is not None:
            wrong = f"{metrics.answered_error:.3f} of the answered rows (--max_error {self.max_error:g})"
            lines.insert(0, ("wrong", wrong + self.by_luck(metrics)))
        accuracy = f"{metrics.accuracy:.3f} if every row were answered{last_exit_alone(metrics)}"
        return [*lines, ("accuracy", accuracy)]

    def by_luck(self, metrics: Metrics) -> str:
        """To follow a measured error that is above the promise, but too little to be warned of."""
        excused = (metrics.answered_error or 0) > self.max_error and not self.error_warnings(metrics)
        return ". On so few test rows, chance can explain the excess" if excused else ""

    def brief(self, metrics: Metrics) -> str:
        if metrics.answered_error is None:
            return "no row answered"
        return f"answered {metrics.answered_rate:.3f}, of which wrong {metrics.answered_error:.3f}"

    def tiles(self, metrics: Metrics) -> list[tuple[str, str]]:
        tiles = [(f"{metrics.answered_rate:.1%}", "of the rows are answered")]
        if metrics.answered_error is not None:
            meaning = f"of those answers are wrong{self.by_luck(metrics)}"
            tiles.append((f"{metrics.answered_error:.1%}", meaning))
        return tiles

    def warnings(self, metrics: Metrics) -> list[str]:
        warnings = self.error_warnings(metrics)
        if lost := accuracy_lost(metrics):
            warnings.append(
                f"{lost} That counts the guesses on rows that are not answered. For better ones, "
                f"--schedule.exits [{len(metrics.accuracy_by_exit)}] runs every row to the last exit."
            )
        if named := short_labels(self.run, metrics):
            warnings.append(
                f"The answered rows of some true labels are right far less often than "
                f"{1 - self.max_error:.1%}: {named}. The promise is an average over all labels. A lower "
                "--max_error hands more of their rows over."
            )
        return warnings

    def error_warnings(self, metrics: Metrics) -> list[str]:
        if metrics.answered_error is None or metrics.answered_rate is None:
            return []
        count = round(metrics.answered_rate * metrics.n_test)
        if interval(metrics.answered_error, count)[0] <= self.max_error:
            return []
        return [
            f"{metrics.answered_error:.1%} of the {count:,} answered rows are wrong, which exceeds the "
            "promise by more than luck explains. Calibrate on rows like these, with `eexit certify`."
        ]

    def introduction(self) -> str:
        return (
            "The model answers an input as soon as it is sure enough. It hands the others to a person, with "
            "its best guesses."
        )

    def sections(self) -> list[Section]:
        return []

    def details(self) -> list[Section]:
        return choice_sections(self.run.certificate)

    def blocks(self) -> list[Block]:
        metrics, diagnostics = self.run.metrics, self.run.diagnostics
        if not metrics.n_test:
            return []
        test = diagnostics.test or {}
        bounds = bound_blocks(self.run.certificate)
        caption = CURVE_CAPTION if self.run.certificate.certified else UNCERTIFIED_CAPTION
        return [
            *curve_blocks(metrics, diagnostics, "this run's exits", caption, self.max_error),
            *self.exit_blocks(metrics, test),
            *self.label_blocks(test),
            *confusion_blocks(diagnostics),
            *score_blocks(metrics, diagnostics),
            *bounds,
            *([Paragraph(FURTHER_BOUNDS, "note")] if bounds and self.run.certificate.certified else []),
        ]

    def error_cells(self, figures: Mapping[str, Any]) -> list[Cell]:
        count = round(figures["answered_rate"] * figures["n_test"])
        if not count:
            return [share_bar(0, figures["n_test"]), ""]
        error = answered_error(figures)
        low, high = interval(error, count)
        wrong = Bar(error, f"{error:.3f} ({low:.3f} to {high:.3f})", (low, high), self.max_error)
        return [share_bar(count, figures["n_test"]), wrong]

    def exit_blocks(self, metrics: Metrics, test: Mapping[str, Any]) -> list[Block]:
        rows = [
            [str(row["exit"]), share_bar(row["n_test"], metrics.n_test).text, *self.error_cells(row)]
            for row in test.get("by_exit", ())
        ]
        note = "The promise is not made for any one exit. A row that stops early unanswered was given up."
        table = Table(("After block", "Rows that stop", *ERROR_COLUMNS), rows)
        return [Heading("Where rows stop"), table, Paragraph(note, "note")]

    def label_blocks(self, test: Mapping[str, Any]) -> list[Block]:
        ordered = sorted(test.get("by_label", ()), key=lambda row: -answered_error(row))
        rows = [
            [row["label"] or UNKNOWN_LABEL, f"{row['n_test']:,}", *self.error_cells(row)]
            for row in ordered[:LISTED_LABELS]
        ]
        columns = ("True label", "Test rows", *ERROR_COLUMNS)
        note = "Nothing is guaranteed within one label. Those most often answered wrongly come first."
        blocks: list[Block] = [Heading("By true label"), Paragraph(note, "note")]
        blocks.append(Table(columns, rows[:SHOWN_LABELS]))
        if rest := rows[SHOWN_LABELS:]:
            blocks.append(Folded(f"{len(rest):,} more", [Table(columns, rest)]))
        return blocks

    @classmethod
    def example_cells(cls, example: Example) -> list[str]:
        return [*super().example_cells(example), f"{example.score:.3f}", "yes" if example.answered else "no"]


def answered_error(figures: Mapping[str, Any]) -> float:
    """Of one label's or one exit's rows. It is 0 if none is answered."""
    return figures["answered_rate"] and figures["wrongly_answered_rate"] / figures["answered_rate"]


def choice_sections(certificate: Certificate) -> list[Section]:
    """What the design rows chose, and what the calibration rows showed."""
    sections = []
    if search := certificate.details.get("search"):
        chosen = search["chosen"]
        exits = ranges(chosen["exits"]) + (", giving up early on hopeless rows" if chosen["gives_up"] else "")
        estimate = "{estimated_answered_rate:.2f} answered at {estimated_cost:.2f} of the FLOPs".format(
            **chosen
        )
        lines = [("exits", exits), ("estimate", f"{estimate}, with no guarantee")]
        sections.append((f"Chosen on {search['design_rows']} design rows", lines))
    if certificate.certified:
        samples = certificate.details.get("samples") or [certificate.details["calibration"]]
        names = ["answered"] if len(samples) == 1 else ["answered", "other reading"]
        sections.append(
            ("On the calibration rows", list(zip(names, map(describe_counts, samples), strict=True)))
        )
    return sections


def describe_counts(counts: Mapping[str, int]) -> str:
    text = "{answered:,} of {n_calibration:,} rows, with {wrong:,} errors at worst".format(**counts)
    if leaked := counts.get("leaked"):
        text += f". Inputs that also fitted the model count as {leaked:,} of those"
    return text
