"""report.html: first what is guaranteed and what it saves, then the evidence."""

from collections.abc import Iterable, Sequence
from typing import Any

from eexit.report.bounds import bound_blocks
from eexit.report.coverage import coverage_blocks, exit_blocks, promised_coverage, size_blocks
from eexit.report.details import Section, budget_sections, group_sections, method_sections, path_sections
from eexit.report.engines import engine_sections
from eexit.report.frontier import frontier_blocks
from eexit.report.page import Block, Bullets, Heading, Paragraph, Table, Tiles, render
from eexit.report.search import frontier_sections, search_sections, verdict_sections
from eexit.report.summary import data_lines, drift_warning, other_samples
from eexit.run.certificate import SAME_SOURCE, Certificate

EXCHANGEABLE = (
    "Exchangeable means that a new row could as well have been a calibration row: the same source, period "
    "and way of labelling. After a change in the data, the guarantee lapses until you recalibrate."
)


def run_page(
    certificate: Certificate,
    metrics: dict[str, Any],
    diagnostics: dict[str, Any],
    more: Sequence[Block] = (),
) -> str:
    """`more` holds what the JSON files do not, such as the examples."""
    test, tested = diagnostics.get("test", {}), bool(metrics["n_test"])
    measured = (
        [
            *coverage_blocks(certificate, metrics, test),
            *exit_blocks(metrics, test),
            *size_blocks(metrics, test),
        ]
        if tested
        else []
    )
    details = [
        calibration_section(certificate),
        *engine_sections(certificate, metrics),
        *search_sections(certificate),
        *method_sections(certificate, metrics),
        *(group_sections(certificate, metrics) if certificate.details.get("groups") else []),
        *budget_sections(diagnostics),
        *path_sections(diagnostics),
    ]
    blocks = [
        *guarantee_blocks(certificate),
        *warning_blocks(certificate, metrics),
        *saving_blocks(metrics, diagnostics),
        *measured,
        *frontier_blocks(diagnostics),
        *section_blocks(frontier_sections(diagnostics)),
        *bound_blocks(certificate),
        *more,
        Heading("How it was made"),
        *section_blocks(details),
    ]
    return render("Early-exit model report", blocks)


def guarantee_blocks(certificate: Certificate) -> list[Block]:
    if not certificate.certified:
        return [Heading("Not certified"), Paragraph(certificate.statement, "warning")]
    blocks: list[Block] = [Heading("What is guaranteed")]
    if promised_coverage(certificate) is not None:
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
    explained = any("exchangeable" in assumption for assumption in certificate.assumptions)
    return blocks + [Paragraph(EXCHANGEABLE, "note")] * explained


def warning_blocks(certificate: Certificate, metrics: dict[str, Any]) -> list[Block]:
    warnings = [*filter(None, [drift_warning(metrics)]), *certificate.warnings]
    blocks: list[Block] = []
    if warnings:
        blocks += [Heading("Warnings"), *(Paragraph(text, "warning") for text in warnings)]
    if lines := data_lines(certificate):
        blocks += [Heading("About the data"), Table((), lines)]
    return blocks


def saving_blocks(metrics: dict[str, Any], diagnostics: dict[str, Any]) -> list[Block]:
    if not metrics["n_test"]:
        return [Heading("What it saves"), Paragraph("This run has no test rows, so nothing was measured.")]
    tiles = [
        (f"{1 - metrics['flops_fraction']:.0%}", "of the full model's compute is saved"),
        (f"{metrics['coverage']:.1%}", "of the sets hold the true label"),
        (f"{metrics['set_size']:,.2f}", f"labels a set; {metrics['singleton_rate']:.0%} have just one"),
        (
            f"{metrics['accuracy']:.1%}",
            f"accuracy; the last exit alone has {metrics['accuracy_by_exit'][-1]:.1%}",
        ),
    ]
    note = (
        f"Measured on {metrics['n_test']:,} test rows, and not guaranteed. A row runs "
        f"{metrics['expected_depth']:.1f} blocks on average, {metrics['depth_fraction']:.0%} of the model. "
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
