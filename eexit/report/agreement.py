"""What is reported of a run that follows a reference model: agreement, by class and by exit, and time."""

from scipy.special import bdtr

from eexit.metrics.routed import Example
from eexit.records import Metrics
from eexit.report.page import Bar, Block, Cell, Folded, Heading, Paragraph, Table
from eexit.report.promise import PromiseSections
from eexit.report.sections import Line, Section, interval, share_bar

SURPRISE = 0.01
"""A shortfall on the test rows is warned of if chance would give it less often than this."""
SHOWN_CLASSES, NAMED_CLASSES = 15, 3


class AgreementSections(PromiseSections):
    example_columns = ("The model's label", "Label returned")

    def measured(self, metrics: Metrics) -> list[Line]:
        lines = [("agreement", f"{metrics.agreement:.4f} with {self.reference}")]
        if len(classes := by_agreement(metrics)) > 1:
            lines.append(("by class", lowest_classes(classes)))
        if metrics.n_labelled:
            both = f"{metrics.accuracy:.3f}, and the model's own {metrics.reference_accuracy:.3f}"
            lines.append(("accuracy", f"{both}, on the {metrics.n_labelled:,} rows with labels"))
        return lines

    @property
    def reference(self) -> str:
        return str(self.run.certificate.reference)

    def brief(self, metrics: Metrics) -> str:
        return f"agreement {metrics.agreement:.4f}"

    def tiles(self, metrics: Metrics) -> list[tuple[str, str]]:
        tiles = [(f"{metrics.agreement:.1%}", "of the labels are the model's own")]
        if times := metrics.milliseconds:
            tiles.append((f"{times['run']:.1f} ms", f"a row; the original takes {times['reference']:.1f} ms"))
        if metrics.n_labelled:
            tiles.append(
                (f"{metrics.accuracy:.1%}", f"accuracy; the model has {metrics.reference_accuracy:.1%}")
            )
        return tiles

    def warnings(self, metrics: Metrics) -> list[str]:
        level = self.run.settings.agreement
        if level is None or not self.run.certificate.certified:
            return []
        if falls_short(metrics.agreement, metrics.n_test, level, SURPRISE):
            return [
                f"Agreement on these rows is clearly below the promised {level:g}. They may differ from the "
                "calibration rows. Recalibrate on rows like those that you will serve."
            ]
        classes = by_agreement(metrics)
        short = [
            name
            for name, each in classes
            if falls_short(each["agreement"], each["n_test"], level, SURPRISE / len(classes))
        ]
        if not short:
            return []
        names = ", ".join(map(repr, short[:NAMED_CLASSES])) + (" and others" if short[NAMED_CLASSES:] else "")
        return [
            f"Agreement is clearly below {level:g} for {names}. --classes makes the promise for a class too."
        ]

    def introduction(self) -> str:
        return (
            f"The run stands in for {self.reference}. It stops early where it is sure of that model's label."
        )

    def sections(self) -> list[Section]:
        [(_, lines)] = self.details()
        return [("With more calibration rows", [line for line in lines if line[0] == "more rows"])]

    def details(self) -> list[Section]:
        details = self.run.certificate.details
        search, n = details["search"], self.run.certificate.n_calibration
        unit = "time" if search["cost_unit"] == "time" else "FLOPs"
        estimates = ", ".join(
            f"{each['cost']:.2f} with {each['rows']:,} rows" for each in search["estimates"]
        )
        lines = [
            (
                "exits",
                f"after these blocks, where 0 is the embeddings: {', '.join(map(str, search['depths']))}",
            ),
            (
                "rows",
                f"the level needs {details['rows_needed']:,} calibration rows. Of these {n:,}, it allows "
                f"{details['allowed_misses']:,} to differ",
            ),
            ("more rows", f"the share of the {unit} is estimated at {estimates}"),
        ]
        if heads := search.get("heads"):
            tried = ", ".join(f"{name} {cost:.2f}" for name, cost in heads.items())
            lines.insert(0, ("pooling", f"{min(heads, key=heads.get)}, by the estimated {unit}: {tried}"))
        return [(f"Chosen on {search['design_rows']:,} design rows", lines)]

    def blocks(self) -> list[Block]:
        metrics = self.run.metrics
        return [*self.class_blocks(metrics), *self.exit_blocks(metrics)] if metrics.n_test else []

    def class_blocks(self, metrics: Metrics) -> list[Block]:
        rows: list[list[Cell]] = []
        for name, each in by_agreement(metrics):
            share, (low, high) = each["agreement"], interval(each["agreement"], int(each["n_test"]))
            bar = Bar(
                share, f"{share:.3f} ({low:.3f} to {high:.3f})", (low, high), self.run.settings.agreement
            )
            rows.append(
                [name, f"{each['n_test']:,}", bar, "yes" if name in self.run.settings.classes else "no"]
            )
        columns = ("The model's label", "Test rows", "Agreement (95% interval)", "Has its own promise")
        note = (
            "The promise is an average over all rows, so a rare class can agree less often. --classes makes "
            "it for the classes that you name as well."
        )
        blocks: list[Block] = [
            Heading("Agreement by class"),
            Paragraph(note, "note"),
            Table(columns, rows[:SHOWN_CLASSES]),
        ]
        if rest := rows[SHOWN_CLASSES:]:
            blocks.append(Folded(f"The other {len(rest):,} classes", [Table(columns, rest)]))
        return blocks

    def exit_blocks(self, metrics: Metrics) -> list[Block]:
        stopped = {
            row["exit"]: row["accuracy"] for row in (self.run.diagnostics.test or {}).get("by_exit", ())
        }
        rows: list[list[Cell]] = [
            [str(depth), share_bar(count, metrics.n_test), f"{stopped[depth]:.3f}"]
            for depth, count in zip(metrics.exit_depths, metrics.exit_counts, strict=True)
            if count
        ]
        return [Heading("Where rows stop"), Table(("After block", "Rows that stop", "Their agreement"), rows)]

    @classmethod
    def example_cells(cls, example: Example) -> list[str]:
        return [str(example.truth), example.label]


def by_agreement(metrics: Metrics) -> list[tuple[str, dict[str, float]]]:
    """The classes that the reference gave to any row, the lowest agreement first."""
    return sorted(metrics.classes.items(), key=lambda item: item[1]["agreement"])


def lowest_classes(classes: list[tuple[str, dict[str, float]]]) -> str:
    """The classes of `by_agreement` in a line. Of many, it names only the lowest that disagree at all."""
    many = len(classes) > NAMED_CLASSES
    shown = [
        f"{name!r} {each['agreement']:.3f} ({each['n_test']:,} {'row' if each['n_test'] == 1 else 'rows'})"
        for name, each in classes[:NAMED_CLASSES]
        if each["agreement"] < 1 or not many
    ]
    if not shown:
        return f"all {len(classes):,} classes among these rows agree fully"
    return ("lowest: " if many else "") + ", ".join(shown)


def falls_short(share: float, rows: float, level: float, surprise: float) -> bool:
    return bool(bdtr(round(share * rows), int(rows), level) < surprise)
