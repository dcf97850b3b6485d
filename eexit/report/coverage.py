"""What is reported of a run that returns sets: coverage, set sizes, and how other methods compare."""

from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from eexit.metrics.routed import Example
from eexit.records import Diagnostics, Metrics
from eexit.report.answers import (
    accuracy_lost,
    confusion_blocks,
    curve_blocks,
    describe_answered,
    last_exit_alone,
    score_blocks,
    short_labels,
)
from eexit.report.page import (
    COLOURS,
    MARKERS,
    Bar,
    Block,
    Cell,
    Folded,
    Heading,
    Paragraph,
    Table,
    picture,
    plotting,
)
from eexit.report.promise import UNKNOWN_LABEL, PromiseSections
from eexit.report.sections import (
    Line,
    Section,
    bound_blocks,
    bound_sections,
    budget_sections,
    frontier_sections,
    group_sections,
    interval,
    method_sections,
    path_sections,
    search_sections,
    section_blocks,
    sections_of,
    share_bar,
    verdict_sections,
)
from eexit.run.folder import Run

SHOWN_ROWS, LISTED_ROWS = 10, 1000
EXACT_SIZES = 5
CURVE_CAPTION = (
    "The test rows that would be answered if each answer also needed a least score. None of this is "
    "certified: --max_error certifies a point on such a curve."
)
COVERAGE_COLUMNS = ("Test rows", "Coverage (95% interval)", "Mean set size", "Mean blocks")

Figures = Mapping[str, Any]


class CoverageSections(PromiseSections):
    example_columns = ("True label", "Set returned", "Covered")

    def measured(self, metrics: Metrics) -> list[Line]:
        lines = [
            ("coverage", f"{metrics.coverage:.3f}"),
            ("mean set size", f"{metrics.set_size:.2f} ({metrics.singleton_rate:.0%} have one label)"),
            ("accuracy", f"{metrics.accuracy:.3f}{last_exit_alone(metrics)}"),
        ]
        if metrics.answered_rate is not None and sections_of(self.run).has_classes:
            lines.append(("answered", f"{describe_answered(metrics)}. Only single labels are answered"))
        return lines

    def warnings(self, metrics: Metrics) -> list[str]:
        if not sections_of(self.run).has_classes:
            return []
        return [*filter(None, [accuracy_warning(self.run, metrics), class_warning(self.run, metrics)])]

    def brief(self, metrics: Metrics) -> str:
        return "coverage {coverage:.3f}, set size {set_size:.2f}, accuracy {accuracy:.3f}".format(**metrics)

    def tiles(self, metrics: Metrics) -> list[tuple[str, str]]:
        last = metrics.accuracy_by_exit[-1]
        return [
            (f"{metrics.coverage:.1%}", "of the sets hold the true label"),
            (f"{metrics.set_size:,.2f}", f"labels a set; {metrics.singleton_rate:.0%} have just one"),
            (f"{metrics.accuracy:.1%}", f"accuracy; the last exit alone has {last:.1%}"),
        ]

    def introduction(self) -> str | None:
        if promised_coverage(self.run) is None:
            return None
        return "The model answers each input with a set of labels, and stops early when it can."

    def sections(self) -> list[Section]:
        certificate, metrics = self.run.certificate, self.run.metrics
        has_target = "target" in certificate.details.get("search", {})
        return [
            *(search_sections(certificate) if has_target else []),
            *verdict_sections(self.run.diagnostics),
            *method_sections(certificate, metrics),
            *bound_sections(certificate),
            *group_sections(certificate, metrics),
        ]

    def blocks(self) -> list[Block]:
        metrics, diagnostics = self.run.metrics, self.run.diagnostics
        test = diagnostics.test or {}
        measured: list[Block] = []
        if metrics.n_test:
            verdicts = [text for _, rows in verdict_sections(diagnostics) for _, text in rows]
            measured = [
                *(Paragraph(text, "warning") for text in verdicts),
                *coverage_blocks(self.run, metrics, test),
                *exit_blocks(metrics, test),
                *size_blocks(metrics, test),
                *curve_blocks(metrics, diagnostics, "single labels", CURVE_CAPTION),
                *score_blocks(metrics, diagnostics),
                *confusion_blocks(diagnostics),
            ]
        return [
            *measured,
            *frontier_blocks(diagnostics, own_point(self.run)),
            *section_blocks(frontier_sections(diagnostics)),
            *bound_blocks(self.run.certificate),
        ]

    def details(self) -> list[Section]:
        certificate, metrics, diagnostics = self.run.certificate, self.run.metrics, self.run.diagnostics
        return [
            *search_sections(certificate),
            *method_sections(certificate, metrics),
            *(group_sections(certificate, metrics) if self.run.rule.thresholds_by else []),
            *budget_sections(diagnostics),
            *path_sections(diagnostics),
        ]

    @classmethod
    def example_cells(cls, example: Example) -> list[str]:
        truth = UNKNOWN_LABEL if example.truth is None else example.truth
        return [truth, describe_set(example), "yes" if example.covered else "NO"]


def accuracy_warning(run: Run, metrics: Metrics) -> str | None:
    """A warning if stopping early gives up accuracy, with the options that win it back."""
    if not (lost := accuracy_lost(metrics)):
        return None
    if not run.rule.free_policy:
        remedy = "Use --method pathwise with --policy.min_probability 0.9"
    elif least := run.settings.policy.min_probability:
        remedy = f"Raise --policy.min_probability from {least:g}"
    else:
        remedy = "Let a row stop only when its label is likely, with --policy.min_probability 0.9"
    return f"{lost} {remedy}, or promise the labels themselves with --max_error."


def class_warning(run: Run, metrics: Metrics) -> str | None:
    """A warning if some labels are covered far less than all rows are promised."""
    if not (named := short_labels(run, metrics)):
        return None
    remedy = (
        "More calibration rows of those labels would steady their thresholds."
        if run.rule.thresholds_by == "label"
        else "The promise is an average over all labels. --method mondrian_label makes it for each."
    )
    return (
        f"Some labels are covered far less than the promised {1 - run.certificate.alpha:.0%}: "
        f"{named}. {remedy}"
    )


def describe_set(example: Example) -> str:
    unlisted = example.size - len(example.members)
    return "{" + ", ".join(example.members) + (f", and {unlisted:,} more" if unlisted else "") + "}"


def promised_coverage(run: Run) -> float | None:
    """None where the certificate is about something else, such as a risk, or about nothing."""
    return 1 - run.certificate.alpha if run.certificate.certified and run.rule.gives_sets else None


def coverage_cells(figures: Figures, target: float | None) -> list[Cell]:
    coverage, (low, high) = figures["coverage"], interval(figures["coverage"], figures["n_test"])
    return [
        f"{figures['n_test']:,}",
        Bar(coverage, f"{coverage:.3f} ({low:.3f} to {high:.3f})", (low, high), target),
        f"{figures['set_size']:.2f}",
        f"{figures['expected_depth']:.1f}",
    ]


def coverage_blocks(run: Run, metrics: Metrics, test: Figures) -> list[Block]:
    target = promised_coverage(run)
    note = "Coverage is the share of rows whose set holds the true label."
    if target is not None:
        note += (
            f" The orange line is the promised {target:g}. One calibration lands a little above or below it:"
            " the promise is an average over draws of the calibration rows."
        )
    by_label = [(row["label"] or "(a label that the model lacks)", row) for row in test.get("by_label", ())]
    by_group = [] if run.rule.thresholds_by == "label" else list((metrics.groups or {}).items())
    return [
        Heading("Coverage"),
        Paragraph(note, "note"),
        Table(("", *COVERAGE_COLUMNS), [["All rows", *coverage_cells(metrics, target)]]),
        *part_blocks("true label", by_label, target, run.rule.thresholds_by == "label"),
        *part_blocks("group", by_group, target, run.rule.thresholds_by == "group"),
    ]


def part_blocks(
    kind: str, parts: Sequence[tuple[str, Figures]], target: float | None, promised: bool
) -> list[Block]:
    if not parts:
        return []
    ordered = sorted(parts, key=lambda part: part[1]["coverage"])
    rows = [[name, *coverage_cells(figures, target)] for name, figures in ordered[:LISTED_ROWS]]
    scope = f"Each {kind} has its own threshold." if promised else f"Nothing is guaranteed within one {kind}."
    columns = (kind.capitalize(), *COVERAGE_COLUMNS)
    blocks: list[Block] = [
        Heading(f"By {kind}", 3),
        Paragraph(f"{scope} The least covered come first.", "note"),
        Table(columns, rows[:SHOWN_ROWS]),
    ]
    if rest := rows[SHOWN_ROWS:]:
        unlisted = (
            f"; the last {len(parts) - len(rows):,} are in the JSON files" if len(parts) > len(rows) else ""
        )
        blocks.append(Folded(f"{len(rest):,} more{unlisted}", [Table(columns, rest)]))
    return blocks


def exit_blocks(metrics: Metrics, test: Figures) -> list[Block]:
    stopped = {row["exit"]: row for row in test.get("by_exit", ())}
    exits = zip(metrics.exit_depths, metrics.exit_counts, metrics.accuracy_by_exit, strict=True)
    rows: list[list[Cell]] = [
        [
            str(depth),
            share_bar(count, metrics.n_test),
            *(f"{stopped[depth][name]:.3f}" if depth in stopped else "" for name in ("accuracy", "coverage")),
            Bar(accuracy, f"{accuracy:.3f}"),
        ]
        for depth, count, accuracy in exits
        if depth or not metrics.first_pass_flops  # A first pass that is not taken has no depth.
    ]
    columns = (
        "After block",
        "Rows that stop",
        "Their accuracy",
        "Their coverage",
        "Accuracy if all rows stopped",
    )
    note = "Coverage is not guaranteed at any one exit: easy rows leave early and hard ones late."
    return [Heading("Where rows stop"), Table(columns, rows), Paragraph(note, "note")]


def size_range(size: int) -> str:
    """Small sizes stand alone; larger ones share ranges that double."""
    if size <= EXACT_SIZES:
        return str(size)
    low = EXACT_SIZES * 2 ** (((size - 1) // EXACT_SIZES).bit_length() - 1)
    return f"{low + 1:,} to {2 * low:,}"


def size_blocks(metrics: Metrics, test: Figures) -> list[Block]:
    rows: list[list[Cell]] = []
    for name, members in groupby(test.get("by_set_size", ()), lambda row: size_range(row["size"])):
        counts = [(row["n_test"], row["n_test"] * row["coverage"]) for row in members]
        count, covered = map(sum, zip(*counts, strict=True))
        rows.append([name, share_bar(count, metrics.n_test), f"{covered / count:.3f}"])
    blocks: list[Block] = [Heading("Set sizes"), Table(("Labels in the set", "Rows", "Their coverage"), rows)]
    if empty := metrics.empty_rate:
        blocks.append(
            Paragraph(f"{empty:.1%} of the sets were empty, and were filled by --on_empty.", "note")
        )
    return blocks if rows else []


LOG_SPAN = 4
"""Set sizes that differ by more than this factor get a logarithmic axis."""

Points = Sequence[tuple[float, float]]


def curves(diagnostics: Diagnostics) -> dict[str, Points]:
    """Each method's (cost, set size) points. With no frontier, the single exits are all that is known."""
    if frontier := diagnostics.frontier:
        return {
            name: [(point["estimated_cost"], point["estimated_set_size"]) for point in points]
            for name, points in frontier["methods"].items()
        }
    exits = (diagnostics.single_exits or {}).get("exits")
    return {"single_exit": [(each["cost"], each["set_size"]) for each in exits]} if exits else {}


def own_point(run: Run) -> tuple[float, float] | None:
    """The run's (cost, set size), found as the curves are. None if it was not estimated in that way.

    A frontier's thresholds come from the design rows. Beside them, a calibrated threshold that happens to be
    low would look like a better method. Single exits share the run's calibration rows, and so its luck.
    """
    diagnostics = run.diagnostics
    if not diagnostics.frontier:
        own = (diagnostics.single_exits or {}).get("run")
        return own and (own["cost"], own["set_size"])
    search = run.certificate.details.get("search", {})
    chosen = search.get("chosen", {})
    if "estimated_cost" in chosen and search["cost_unit"] == diagnostics.frontier["cost_unit"]:
        return chosen["estimated_cost"], chosen["estimated_set_size"]
    return None


def frontier_blocks(diagnostics: Diagnostics, own: tuple[float, float] | None) -> list[Block]:
    if not (methods := curves(diagnostics)):
        return []
    unit = (diagnostics.frontier or {}).get("cost_unit", "FLOPs")
    compared = diagnostics.single_exits or {}
    with plotting() as figure:
        axes = figure.subplots()
        for (name, points), colour, marker in zip(methods.items(), cycle(COLOURS), cycle(MARKERS)):
            line = "-" if len(points) > 1 else ""
            axes.plot(*zip(*points, strict=True), line, color=colour, marker=marker, label=name, linewidth=1)
        if own:
            ring = {"markersize": 13, "markerfacecolor": "none", "markeredgewidth": 2}
            axes.plot(*own, "ko", label="this run", **ring)  # type: ignore[arg-type]
        axes.set(xlabel=f"share of the full model's {unit}", ylabel="mean set size", xlim=(0, None))
        scale_sizes(axes, [size for points in methods.values() for _, size in points])
        figure.legend(loc="outside right center", labelspacing=0.8)
        caption = (
            f"Lower and further left is better. Estimates from the {compared.get('role', 'design')} rows."
        )
        if diagnostics.frontier:
            caption += " Every threshold here comes from those rows, so no method has a luckier calibration."
        return [Heading("Against other methods"), picture(figure, caption)]


def scale_sizes(axes: Axes, sizes: Sequence[float]) -> None:
    if max(sizes) > LOG_SPAN * min(sizes) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
