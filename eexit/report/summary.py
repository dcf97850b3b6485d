"""The closing table: what is guaranteed, what was measured and saved, any warning, and what to do next."""

import math
import re
import shlex
import textwrap
from collections.abc import Iterable

from eexit.records import Metrics
from eexit.report.answers import out_of_scope_sections
from eexit.report.promise import PromiseSections, promise_of
from eexit.report.sections import Line, Section, first_pass_sections, published_sections, sections_of
from eexit.run.certificate import REPORT, SAME_SOURCE, Certificate, EngineClaim, Scope
from eexit.run.folder import Run

SIGNS = {"scores": "their lengths or the model's confidence differ", "coverage": "too few are covered"}
OTHER_SAMPLES = {
    "new_inputs": "each input counts once, and those of the train and design rows are left out",
    "by_row": "all rows of the test clusters, so that large clusters count more. This is not guaranteed",
}
RECALIBRATE = "The guarantee may not hold for them. Calibrate on rows like those that you will serve."
LITTLE_SAVED = 0.75
"""Of the full model's FLOPs."""
TRAIN_BACKBONE = (
    "The backbone is frozen, and its shallow exits answer few rows. --training.regime lora teaches its "
    "early blocks the task. The recipe cifar100_dinov2_lora has options to start from."
)


def guarantee_section(certificate: Certificate) -> Section:
    if not certificate.certified:
        return "NOT CERTIFIED", [("why", certificate.statement)]
    promise = certificate.statement.removesuffix(certificate.population).strip()
    # The average belongs to the first sentence, whatever stands between.
    lines = [("promise", re.sub(r"(\. .*?)??\. That is (on average [^.]*)", r", \2\1", promise, count=1))]
    if certificate.population != SAME_SOURCE:
        lines.append(("population", certificate.population))
    basis = f"{certificate.n_calibration:,} calibration rows. New rows must come from the same source."
    if floor := certificate.coverage_floor:
        least = math.floor(1000 * floor.beta) / 1000
        basis += f" With probability {1 - floor.delta:g}, this very run covers at least {least:.3f}."
    return "Guaranteed", [*lines, ("rests on", basis)]


def calibration_section(certificate: Certificate) -> Section:
    rows = [("method", certificate.method), ("rows", f"{certificate.n_calibration:,}")]
    if samples := certificate.details.get("samples"):
        sizes = " and ".join(f"{sample['n_calibration']:,}" for sample in samples)
        rows.append(("repeats", f"calibrated on two samples, of {sizes} rows; the claim holds for both"))
    elif certificate.rank and certificate.threshold is not None:
        rows.append(("threshold", f"{certificate.threshold:.4f}, the score of rank {certificate.rank:,}"))
    if floor := certificate.coverage_floor:
        text = f"{floor.beta:.3f} (Beta), {floor.dkw:.3f} (DKW), with probability {1 - floor.delta:g}"
        rows.append(("coverage floor", text))
    return "Calibration", [
        *rows,
        ("arithmetic", f"{certificate.engine}, {certificate.precision}, {certificate.device}"),
    ]


def data_lines(scope: Scope) -> list[tuple[str, str]]:
    """The overlap between the roles, and the notices about the data."""
    counts = ", ".join(
        "{:,} of the {} rows in {}".format(count, *name.split("_in_"))
        for name, count in scope.overlap.items()
    )
    overlap = [("same inputs", f"Some inputs are in two roles: {counts}.")] if counts else []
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
    if promise.run.kind == "export":
        return [("Engine", [own])]
    return [("Engines, each with its own threshold", [own, *rows])] if rows else []


def drift_warning(metrics: Metrics) -> str | None:
    if not metrics.exchangeability or not (failed := metrics.exchangeability["failed"]):
        return None
    p_values = metrics.exchangeability["p_values"]
    signs = "; ".join(f"{SIGNS[name]} (p = {p_values[name]:.1g})" for name in failed)
    return f"The test rows do not look like the calibration rows: {signs}. {RECALIBRATE}"


def measured_warnings(promise: PromiseSections, metrics: Metrics) -> list[str]:
    return [*filter(None, [drift_warning(metrics)]), *promise.warnings(metrics)] if metrics.n_test else []


def measured_sections(
    promise: PromiseSections, metrics: Metrics, milliseconds: dict[str, float] | None = None
) -> list[Section]:
    measured = [*promise.measured(metrics), *other_samples(promise, metrics)]
    saved = [
        ("FLOPs", f"{metrics.flops_fraction:.2f} of the full model's, heads included"),
        (
            "mean depth",
            f"{metrics.expected_depth:.2f} blocks, {metrics.depth_fraction:.2f} of the model"
            + (", over all passes" if metrics.first_pass_flops else ""),
        ),
    ]
    if milliseconds:
        times = "{run:.1f} ms a row at batch 1, beside {reference:.1f} ms for the full model in PyTorch"
        saved.insert(0, ("time", times.format(**milliseconds)))
    return [(f"Measured on {metrics.n_test:,} test rows", measured), ("Saved", saved)]


def advice_sections(run: Run) -> list[Section]:
    """What to try when a frozen run saves little. A run that follows a model may not change that model."""
    frozen = run.kind == "classifier" and run.certificate.frozen_backbone and not run.rule.follows_model
    if not (frozen and run.metrics.n_test and run.metrics.flops_fraction > LITTLE_SAVED):
        return []
    return [("To save more", [("train", TRAIN_BACKBONE)])]


def warning_sections(warnings: Iterable[str], notes: Iterable[Line] = ()) -> list[Section]:
    lines = [*(("WARNING", warning) for warning in warnings), *notes]
    return [("Warnings and notes", lines)] if lines else []


def next_steps(run: Run) -> str:
    """Commands to copy, so each stays on one line. No command can open a backbone of the user's own."""
    path = str(run.folder)
    folder, exported = (
        shlex.quote(f"./{each}" if each.startswith("-") else each) for each in (path, f"{path}-export")
    )
    steps = []
    if run.kind == "language_model":
        steps = [f"eexit generate {folder} PROMPT"]
    elif run.kind == "export" and "backbone" not in run.description:
        steps = [f"eexit serve {folder}", f"eexit bench {folder}"]
    elif run.kind == "classifier" and run.description["backbone"]["library"] != "own":
        int8 = " --int8" if run.description["kind"] != "image" else ""
        export = [] if run.rule.randomised else [f"eexit export {folder}{int8} --out {exported}"]
        steps = [f"eexit predict {folder} FILE", *export]
    opening = f"The export is in {path}." if run.kind == "export" else f"Read {run.folder / REPORT}."
    return "\n  ".join(["Next", *map(printable, [opening, *steps])])


def summary(run: Run, details: bool = False) -> str:
    """What a command ends with, for any kind of run. The report adds the comparisons and the diagnostics."""
    certificate, metrics = run.certificate, run.metrics
    own, promise = sections_of(run), promise_of(run)
    table = [
        guarantee_section(certificate),
        *(measured_sections(promise, metrics, run.milliseconds) if metrics.n_test else []),
        *first_pass_sections(run, metrics),
        *out_of_scope_sections(run, metrics),
        *own.certified(),
        *engine_sections(promise),
    ]
    if run.kind != "export":
        table += [*promise.sections(), *advice_sections(run)]
    if details:
        more = [calibration_section(certificate), *own.measured(metrics), *promise.details()]
        table += [each for each in [*more, *published_sections(certificate)] if each not in table]
    warnings = [*certificate.warnings, *measured_warnings(promise, metrics)]
    return f"{as_text([*table, *warning_sections(warnings, data_lines(certificate))])}\n{next_steps(run)}"


def evaluation_summary(run: Run, metrics: Metrics) -> str:
    """What `eexit evaluate` prints."""
    promise = promise_of(run)
    table = [*measured_sections(promise, metrics, metrics.milliseconds), *sections_of(run).measured(metrics)]
    table += [*out_of_scope_sections(run, metrics), *warning_sections(measured_warnings(promise, metrics))]
    return as_text([*table, scope_section(run.certificate)])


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
