"""The closing table: what is guaranteed, what was measured, and what was saved."""

import textwrap

from eexit.records import Metrics
from eexit.report.sections import (
    Section,
    bound_sections,
    describe_engine,
    engine_sections,
    group_sections,
    method_sections,
    search_sections,
    sections_of,
    verdict_sections,
)
from eexit.run.certificate import REPORT, Certificate, Scope
from eexit.run.folder import Run

SIGNS = {"scores": "their lengths or the model's confidence differ", "coverage": "too few are covered"}
OTHER_SAMPLES = {
    "new_inputs": "one of each input that did not fit the model",
    "by_row": "all rows of the test clusters, so that large clusters count more. This is not guaranteed",
}
RECALIBRATE = "The guarantee may not hold for them. Calibrate on rows like those that you will serve."


def guarantee_section(certificate: Certificate) -> Section:
    lines = [("statement", certificate.statement)]
    if floor := certificate.coverage_floor:
        text = f"{floor.beta:.3f} (Beta), {floor.dkw:.3f} (DKW), with probability {1 - floor.delta:g}"
        lines.append(("coverage floor", text))
        lines.append(("population", certificate.population))
    lines.append(("calibration", f"{certificate.method} on {certificate.n_calibration} rows"))
    lines += [("assumes", assumption) for assumption in certificate.assumptions[:1]]
    lines += [("warning", warning) for warning in certificate.warnings]
    lines += data_lines(certificate)
    return "Guaranteed" if certificate.certified else "NOT CERTIFIED", lines


def data_lines(scope: Scope) -> list[tuple[str, str]]:
    """The overlap between the roles, and the notices about the data."""
    counts = ", ".join(
        f"{count:,} {name.replace('_in_', ' rows in ')}" for name, count in scope.overlap.items()
    )
    overlap = [("same inputs", counts)] if counts else []
    return [*overlap, *(("note", notice) for notice in scope.notices)]


def scope_section(scope: Scope) -> Section:
    warnings = [("warning", warning) for warning in scope.model_warnings + scope.data_warnings]
    return "The certificate is about", [("population", scope.population), *warnings, *data_lines(scope)]


def other_samples(metrics: Metrics) -> list[tuple[str, str]]:
    """The figures of the test role's further samples."""
    line = "coverage {coverage:.3f}, set size {set_size:.2f}, accuracy {accuracy:.3f} on {n_test:,} rows"
    return [
        (name.replace("_", " "), f"{line.format(**metrics[name])}: {meaning}")
        for name, meaning in OTHER_SAMPLES.items()
        if name in metrics
    ]


def drift_warning(metrics: Metrics) -> str | None:
    if not metrics.exchangeability or not (failed := metrics.exchangeability["failed"]):
        return None
    p_values = metrics.exchangeability["p_values"]
    signs = "; ".join(f"{SIGNS[name]} (p = {p_values[name]:.1g})" for name in failed)
    return f"The test rows do not look like the calibration rows: {signs}. {RECALIBRATE}"


def measured_sections(metrics: Metrics) -> list[Section]:
    measured = [
        ("coverage", f"{metrics.coverage:.3f}"),
        ("mean set size", f"{metrics.set_size:.2f} ({metrics.singleton_rate:.0%} have one label)"),
        ("accuracy", f"{metrics.accuracy:.3f} (last exit alone {metrics.accuracy_by_exit[-1]:.3f})"),
    ]
    measured += other_samples(metrics)
    if warning := drift_warning(metrics):
        measured.append(("WARNING", warning))
    saved = [
        (
            "mean depth",
            f"{metrics.expected_depth:.2f} blocks, {metrics.depth_fraction:.2f} of the model",
        ),
        ("FLOPs", f"{metrics.flops_fraction:.2f} of the full model's, heads included"),
    ]
    return [(f"Measured on {metrics.n_test} test rows", measured), ("Compute", saved)]


def summary(run: Run) -> str:
    """What a command ends with, for any kind of run. The report adds the comparisons and the diagnostics."""
    certificate, metrics, own = run.certificate, run.metrics, sections_of(run)
    if run.kind == "export":
        engine = ("Engine", [(certificate.engine, describe_engine(certificate, metrics))])
        return f"{as_text([guarantee_section(certificate), engine])}\nSaved in {run.folder}."
    table = [
        guarantee_section(certificate),
        *(measured_sections(metrics) if metrics.n_test else []),
        *engine_sections(certificate, metrics),
        *search_sections(certificate),
        *verdict_sections(run.diagnostics),
        *method_sections(certificate, metrics),
        *bound_sections(certificate, metrics),
        *group_sections(certificate, metrics),
        *own.measured(metrics),
        *own.certified(),
    ]
    return f"{as_text(table)}\nSaved in {run.folder}. {REPORT} there has more."


def evaluation_summary(run: Run, metrics: Metrics) -> str:
    """What `eexit evaluate` prints."""
    return as_text(
        [*measured_sections(metrics), *sections_of(run).measured(metrics), scope_section(run.certificate)]
    )


def as_text(table: list[Section]) -> str:
    lines = []
    for title, rows in table:
        lines.append(title)
        lines += [
            textwrap.fill(
                printable(text), 100, initial_indent=f"  {printable(name):<15} ", subsequent_indent=" " * 18
            )
            for name, text in rows
        ]
    return "\n".join(lines)


def printable(text: str) -> str:
    """Users' names must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
