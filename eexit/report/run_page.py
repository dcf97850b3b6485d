"""report.html: first what is guaranteed and what it saves, then the evidence."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from eexit.bounds.valid import clopper_pearson
from eexit.inputs import Input, open_image
from eexit.metrics.routed import Example
from eexit.records import Diagnostics, Metrics
from eexit.report.page import (
    COLOURS,
    MARKERS,
    Bar,
    Block,
    Bullets,
    Cell,
    Folded,
    Heading,
    Paragraph,
    Picture,
    Table,
    Tiles,
    picture,
    plotting,
    render,
)
from eexit.report.sections import (
    Section,
    bound_blocks,
    budget_sections,
    engine_sections,
    frontier_sections,
    group_sections,
    method_sections,
    path_sections,
    search_sections,
    sections_of,
    verdict_sections,
)
from eexit.report.summary import data_lines, drift_warning, other_samples
from eexit.run.certificate import SAME_SOURCE, Certificate
from eexit.run.folder import Run

TAIL = 0.025
SHOWN_ROWS, LISTED_ROWS = 10, 1000
EXACT_SIZES = 5
COVERAGE_COLUMNS = ("Test rows", "Coverage (95% interval)", "Mean set size", "Mean blocks")

Figures = Mapping[str, Any]


def interval(share: float, n: int) -> tuple[float, float]:
    """Clopper and Pearson's, two-sided."""
    hits = round(share * n)
    return 1 - clopper_pearson(n - hits, n, TAIL), clopper_pearson(hits, n, TAIL)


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


def share_bar(count: int, total: int) -> Bar:
    return Bar(count / total, f"{count / total:.1%} ({count:,})")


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


LONGEST_TEXT, THUMBNAIL = 300, (96, 96)


def shorten(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def input_cell(value: Input) -> Cell:
    if isinstance(value, str | tuple):
        return shorten(value) if isinstance(value, str) else " ‖ ".join(map(shorten, value))
    image, buffer = open_image(value), io.BytesIO()
    image.thumbnail(THUMBNAIL)
    image.info.clear()
    image.save(buffer, "PNG")
    return Picture(f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}", "A test image")


def describe_set(example: Example) -> str:
    unlisted = example.size - len(example.members)
    return "{" + ", ".join(example.members) + (f", and {unlisted:,} more" if unlisted else "") + "}"


def example_blocks(examples: Sequence[Example], inputs: Sequence[Input] | None) -> list[Block]:
    """Without the test `inputs`, a row is given by its number."""
    rows = [
        [
            f"test row {each.row}" if inputs is None else input_cell(inputs[each.row]),
            "(one that the model lacks)" if each.truth is None else each.truth,
            describe_set(each),
            "yes" if each.covered else "NO",
            str(each.depth),
        ]
        for each in examples
    ]
    table = Table(("Input", "True label", "Set returned", "Covered", "Blocks"), rows)
    return [Heading("Examples"), Paragraph("Test rows drawn at random.", "note"), table] if rows else []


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


def frontier_blocks(diagnostics: Diagnostics) -> list[Block]:
    if not (methods := curves(diagnostics)):
        return []
    unit = (diagnostics.frontier or {}).get("cost_unit", "FLOPs")
    compared = diagnostics.single_exits or {}
    with plotting() as figure:
        axes = figure.subplots()
        for (name, points), colour, marker in zip(methods.items(), cycle(COLOURS), cycle(MARKERS)):
            line = "-" if len(points) > 1 else ""
            axes.plot(*zip(*points, strict=True), line, color=colour, marker=marker, label=name, linewidth=1)
        if (run := compared.get("run")) and unit == "FLOPs":
            ring = {"markersize": 13, "markerfacecolor": "none", "markeredgewidth": 2}
            axes.plot(run["cost"], run["set_size"], "ko", label="this run", **ring)  # type: ignore[arg-type]
        axes.set(xlabel=f"share of the full model's {unit}", ylabel="mean set size", xlim=(0, None))
        scale_sizes(axes, [size for points in methods.values() for _, size in points])
        figure.legend(loc="outside right center", labelspacing=0.8)
        caption = (
            f"Lower and further left is better. Estimates from the {compared.get('role', 'design')} rows."
        )
        return [Heading("Against other methods"), picture(figure, caption)]


def scale_sizes(axes: Axes, sizes: Sequence[float]) -> None:
    if max(sizes) > LOG_SPAN * min(sizes) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


EXCHANGEABLE = (
    "Exchangeable means that a new row could as well have been a calibration row: the same source, period "
    "and way of labelling. After a change in the data, the guarantee lapses until you recalibrate."
)


def run_page(run: Run, examples: Sequence[Block] = ()) -> str:
    """The page of any kind of run, from its JSON files and some examples."""
    certificate, metrics, diagnostics = run.certificate, run.metrics, run.diagnostics
    own, test = sections_of(run), diagnostics.test or {}
    measured: list[Block] = []
    if metrics.n_test:
        measured = [
            *coverage_blocks(run, metrics, test),
            *exit_blocks(metrics, test),
            *size_blocks(metrics, test),
        ]
    details = [
        calibration_section(certificate),
        *engine_sections(certificate, metrics),
        *search_sections(certificate),
        *method_sections(certificate, metrics),
        *(group_sections(certificate, metrics) if run.rule.thresholds_by else []),
        *budget_sections(diagnostics),
        *path_sections(diagnostics),
    ]
    blocks = [
        *own.opening(),
        *guarantee_blocks(run),
        *warning_blocks(certificate, metrics),
        *saving_blocks(metrics, diagnostics),
        *own.blocks(),
        *measured,
        *frontier_blocks(diagnostics),
        *section_blocks(frontier_sections(diagnostics)),
        *bound_blocks(certificate),
        *examples,
        Heading("How it was made"),
        *section_blocks(details),
    ]
    return render(own.title, blocks)


def guarantee_blocks(run: Run) -> list[Block]:
    certificate = run.certificate
    if not certificate.certified:
        return [Heading("Not certified"), Paragraph(certificate.statement, "warning")]
    blocks: list[Block] = [Heading("What is guaranteed")]
    if promised_coverage(run) is not None:
        blocks.append(
            Paragraph("The model answers each input with a set of labels, and stops early when it can.")
        )
    blocks.append(Paragraph(certificate.statement, "good"))
    if floor := certificate.coverage_floor:
        least = int(1000 * floor.beta) / 10
        text = (
            f"This rests on {certificate.n_calibration:,} calibration rows, which may have been lucky. With "
            f"{100 * (1 - floor.delta):g}% confidence, this very model covers at least {least}% of "
        )
        whom = "new rows." if certificate.population == SAME_SOURCE else "the rows of the population below."
        blocks.append(Paragraph(text + whom))
    blocks.append(Paragraph(f"Population: {certificate.population}"))
    blocks += [Heading("It assumes", 3), Bullets(certificate.assumptions)]
    if any("exchangeable" in assumption for assumption in certificate.assumptions):
        blocks.append(Paragraph(EXCHANGEABLE, "note"))
    return blocks


def warning_blocks(certificate: Certificate, metrics: Metrics) -> list[Block]:
    warnings = [*filter(None, [drift_warning(metrics)]), *certificate.warnings]
    blocks: list[Block] = []
    if warnings:
        blocks += [Heading("Warnings"), *(Paragraph(text, "warning") for text in warnings)]
    if lines := data_lines(certificate):
        blocks += [Heading("About the data"), Table((), lines)]
    return blocks


def saving_blocks(metrics: Metrics, diagnostics: Diagnostics) -> list[Block]:
    if not metrics.n_test:
        return [Heading("What it saves"), Paragraph("This run has no test rows, so nothing was measured.")]
    tiles = [
        (f"{1 - metrics.flops_fraction:.0%}", "of the full model's compute is saved"),
        (f"{metrics.coverage:.1%}", "of the sets hold the true label"),
        (f"{metrics.set_size:,.2f}", f"labels a set; {metrics.singleton_rate:.0%} have just one"),
        (
            f"{metrics.accuracy:.1%}",
            f"accuracy; the last exit alone has {metrics.accuracy_by_exit[-1]:.1%}",
        ),
    ]
    note = (
        f"Measured on {metrics.n_test:,} test rows, and not guaranteed. A row runs "
        f"{metrics.expected_depth:.1f} blocks on average, {metrics.depth_fraction:.0%} of the model. "
        "Compute is counted in FLOPs, exit heads included; eexit bench measures time."
    )
    verdicts = [Paragraph(text, "warning") for _, rows in verdict_sections(diagnostics) for _, text in rows]
    others = [Paragraph(f"{name.capitalize()}: {text}.") for name, text in other_samples(metrics)]
    return [Heading("What it saves"), Tiles(tiles), Paragraph(note, "note"), *others, *verdicts]


def calibration_section(certificate: Certificate) -> Section:
    rows = [("method", certificate.method), ("rows", f"{certificate.n_calibration:,}")]
    if samples := certificate.details.get("samples"):
        sizes = " and ".join(f"{sample['n_calibration']:,}" for sample in samples)
        rows.append(("repeats", f"calibrated on two samples, of {sizes} rows; the higher threshold counts"))
    elif certificate.rank and certificate.threshold is not None:
        rows.append(("threshold", f"{certificate.threshold:.4f}, the score of rank {certificate.rank:,}"))
    if floor := certificate.coverage_floor:
        text = f"{floor.beta:.3f} (Beta), {floor.dkw:.3f} (DKW), with probability {1 - floor.delta:g}"
        rows.append(("coverage floor", text))
    return "Calibration", [
        *rows,
        ("arithmetic", f"{certificate.engine}, {certificate.precision}, {certificate.device}"),
    ]


def section_blocks(sections: Iterable[Section]) -> list[Block]:
    return [block for title, rows in sections for block in (Heading(title, 3), Table((), rows))]
