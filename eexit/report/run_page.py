"""report.html: first what is guaranteed and what it saves, then the evidence."""

import base64
import io
from collections.abc import Sequence

from eexit.inputs import Input, open_image
from eexit.methods.base import Rule
from eexit.metrics.routed import Example
from eexit.records import Metrics
from eexit.report.answers import out_of_scope_sections
from eexit.report.page import (
    Block,
    Bullets,
    Cell,
    Heading,
    Paragraph,
    Picture,
    Table,
    Tiles,
    render,
)
from eexit.report.promise import PromiseSections, promise_of, promise_type
from eexit.report.sections import (
    first_pass_sections,
    section_blocks,
    sections_of,
)
from eexit.report.summary import (
    calibration_section,
    data_lines,
    engine_sections,
    measured_warnings,
    other_samples,
)
from eexit.run.certificate import SAME_SOURCE, Certificate
from eexit.run.folder import Run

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


def example_blocks(
    examples: Sequence[Example], inputs: Sequence[Input] | None, rule: Rule | None = None
) -> list[Block]:
    """A table of test rows, in the columns of the rule's promise. Without `inputs`, rows are numbered."""
    promise = promise_type(rule or Rule)
    rows = [
        [
            f"test row {each.row}" if inputs is None else input_cell(inputs[each.row]),
            *promise.example_cells(each),
            str(each.depth),
        ]
        for each in examples
    ]
    table = Table(("Input", *promise.example_columns, "Blocks"), rows)
    return [Heading("Examples"), Paragraph("Test rows drawn at random.", "note"), table] if rows else []


EXCHANGEABLE = (
    "Exchangeable means that a new row could as well have been a calibration row: the same source, period "
    "and way of labelling. After a change in the data, the guarantee lapses until you recalibrate."
)


def run_page(run: Run, examples: Sequence[Block] = ()) -> str:
    """The page of any kind of run, from its JSON files and some examples."""
    certificate, metrics = run.certificate, run.metrics
    own, promise = sections_of(run), promise_of(run)
    details = [calibration_section(certificate), *engine_sections(promise), *promise.details()]
    blocks = [
        *own.opening(),
        *guarantee_blocks(promise),
        *warning_blocks(certificate, measured_warnings(promise, metrics)),
        *saving_blocks(promise, metrics),
        *section_blocks(first_pass_sections(run, metrics)),
        *section_blocks(out_of_scope_sections(run, metrics), level=2),
        *own.blocks(),
        *promise.blocks(),
        *examples,
        Heading("How it was made"),
        *section_blocks(details),
    ]
    return render(own.title, blocks)


def guarantee_blocks(promise: PromiseSections) -> list[Block]:
    certificate = promise.run.certificate
    if not certificate.certified:
        return [Heading("Not certified"), Paragraph(certificate.statement, "warning")]
    blocks: list[Block] = [Heading("What is guaranteed")]
    if introduction := promise.introduction():
        blocks.append(Paragraph(introduction))
    blocks.append(Paragraph(certificate.statement, "good"))
    if floor := certificate.coverage_floor:
        least = int(1000 * floor.beta) / 10
        text = (
            f"This rests on {certificate.n_calibration:,} calibration rows, which may have been lucky. With "
            f"{100 * (1 - floor.delta):g}% confidence, this very model covers at least {least}% of "
        )
        whom = "new rows." if certificate.population == SAME_SOURCE else "the rows that it is about."
        blocks.append(Paragraph(text + whom))
    if not certificate.statement.endswith(certificate.population):
        blocks.append(Paragraph(f"Population: {certificate.population}"))
    blocks += [Heading("It assumes", 3), Bullets(certificate.assumptions)]
    if any("exchangeable" in assumption for assumption in certificate.assumptions):
        blocks.append(Paragraph(EXCHANGEABLE, "note"))
    return blocks


def warning_blocks(certificate: Certificate, measured: Sequence[str]) -> list[Block]:
    warnings = [*measured, *certificate.warnings]
    blocks: list[Block] = []
    if warnings:
        blocks += [Heading("Warnings"), *(Paragraph(text, "warning") for text in warnings)]
    if lines := data_lines(certificate):
        blocks += [Heading("About the data"), Table((), lines)]
    return blocks


def saving_blocks(promise: PromiseSections, metrics: Metrics) -> list[Block]:
    if not metrics.n_test:
        return [Heading("What it saves"), Paragraph("This run has no test rows, so nothing was measured.")]
    saved = (f"{1 - metrics.flops_fraction:.0%}", "of the full model's compute is saved")
    note = (
        f"Measured on {metrics.n_test:,} test rows, and not guaranteed. A row runs "
        f"{metrics.expected_depth:.1f} blocks on average, {metrics.depth_fraction:.0%} of the model. "
        "Compute is counted in FLOPs, exit heads included. The command eexit bench measures time."
    )
    others = [Paragraph(f"{name.capitalize()}: {text}.") for name, text in other_samples(promise, metrics)]
    return [
        Heading("What it saves"),
        Tiles([saved, *promise.tiles(metrics)]),
        Paragraph(note, "note"),
        *others,
    ]
