"""The closing table: what is guaranteed, what was measured, and what was saved."""

import textwrap

from eexit.records import Metrics
from eexit.report.answers import out_of_scope_sections
from eexit.report.promise import PromiseSections, promise_of
from eexit.report.sections import Line, Section, sections_of
from eexit.run.certificate import REPORT, Certificate, EngineClaim, Scope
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


def other_samples(promise: PromiseSections, metrics: Metrics) -> list[Line]:
    """The figures of the test role's further samples."""
    samples = {name: Metrics(metrics[name]) for name in OTHER_SAMPLES if name in metrics}
    return [
        (name.replace("_", " "), f"{promise.brief(each)} on {each.n_test:,} rows: {OTHER_SAMPLES[name]}")
        for name, each in samples.items()
    ]


def describe_engine(promise: PromiseSections, claim: EngineClaim, metrics: Metrics) -> str:
    parts = [f"{claim.precision} on {claim.device}"]
    if not claim.certified:
        parts.append("NOT CERTIFIED")
    if claim.threshold is not None:
        parts.append(f"threshold {claim.threshold:.4f}")
    if metrics.n_test:
        parts.append(f"{promise.brief(metrics)}, FLOPs {metrics.flops_fraction:.2f}")
    return "; ".join(parts)


def engine_sections(promise: PromiseSections) -> list[Section]:
    certificate, metrics = promise.run.certificate, promise.run.metrics
    measured = metrics.engines or {}
    rows = [
        (claim.engine, describe_engine(promise, claim, Metrics(measured.get(claim.key, {}))))
        for claim in certificate.engines
    ]
    own = (certificate.engine, describe_engine(promise, certificate, metrics))
    return [("Engines, each with its own threshold", [own, *rows])] if rows else []


def drift_warning(metrics: Metrics) -> str | None:
    if not metrics.exchangeability or not (failed := metrics.exchangeability["failed"]):
        return None
    p_values = metrics.exchangeability["p_values"]
    signs = "; ".join(f"{SIGNS[name]} (p = {p_values[name]:.1g})" for name in failed)
    return f"The test rows do not look like the calibration rows: {signs}. {RECALIBRATE}"


def measured_warnings(promise: PromiseSections, metrics: Metrics) -> list[str]:
    return [*filter(None, [drift_warning(metrics)]), *promise.warnings(metrics)] if metrics.n_test else []


def measured_sections(promise: PromiseSections, metrics: Metrics) -> list[Section]:
    measured = [
        *promise.measured(metrics),
        *other_samples(promise, metrics),
        *(("WARNING", warning) for warning in measured_warnings(promise, metrics)),
    ]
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
    certificate, metrics = run.certificate, run.metrics
    own, promise = sections_of(run), promise_of(run)
    if run.kind == "export":
        engine = ("Engine", [(certificate.engine, describe_engine(promise, certificate, metrics))])
        table = [guarantee_section(certificate), *out_of_scope_sections(run, metrics), engine]
        return f"{as_text(table)}\nSaved in {run.folder}."
    table = [
        guarantee_section(certificate),
        *(measured_sections(promise, metrics) if metrics.n_test else []),
        *out_of_scope_sections(run, metrics),
        *engine_sections(promise),
        *promise.sections(),
        *own.measured(metrics),
        *own.certified(),
    ]
    return f"{as_text(table)}\nSaved in {run.folder}. {REPORT} there has more."


def evaluation_summary(run: Run, metrics: Metrics) -> str:
    """What `eexit evaluate` prints."""
    measured = [*measured_sections(promise_of(run), metrics), *sections_of(run).measured(metrics)]
    measured += out_of_scope_sections(run, metrics)
    return as_text([*measured, scope_section(run.certificate)])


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
