"""The sections that the summary and the page share: a method's figures, groups, bounds and the search."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from eexit.bounds.valid import clopper_pearson
from eexit.metrics.error_bounds import ANSWERED
from eexit.records import Bound, Diagnostics, Metrics
from eexit.report.page import Bar, Block, Folded, Heading, Paragraph, Table
from eexit.run import KINDS
from eexit.run.certificate import SAME_SOURCE, Certificate
from eexit.run.folder import Run

Line = tuple[str, str]
Section = tuple[str, list[Line]]

TAIL = 0.025
MOST_GROUPS = 12
OWN_METRICS = {
    "commit_rate": ("commits", "of rows"),
    "commit_error": ("commit error", "of committed rows"),
    "fallback_coverage": ("set coverage", "of the other rows"),
    "joint_commit_error": ("wrong commits", "of all rows"),
    "joint_fallback_miss": ("sets that miss", "of all rows"),
    "selected_depth": ("selected depth", "blocks; the mean depth above is what really ran"),
    "risk": ("risk", "on the test rows"),
}


class KindSections:
    """What one kind of run adds to the summary and to the page. A classifier adds nothing."""

    title = "Early-exit model report"
    has_classes = True
    """Whether its labels are classes, on which people act."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def measured(self, metrics: Metrics) -> list[Section]:
        """For the summary and for `eexit evaluate`."""
        return []

    def certified(self) -> list[Section]:
        """For the summary: any further guarantees."""
        return []

    def opening(self) -> list[Block]:
        return []

    def blocks(self) -> list[Block]:
        """For the page, after what the run saves."""
        return []


def sections_of(run: Run) -> KindSections:
    return KINDS[run.kind].code("sections")(run)


def section_blocks(sections: Iterable[Section], level: Literal[2, 3] = 3) -> list[Block]:
    return [block for title, rows in sections for block in (Heading(title, level), Table((), rows))]


def interval(share: float, n: int) -> tuple[float, float]:
    """Clopper and Pearson's, two-sided."""
    hits = round(share * n)
    return 1 - clopper_pearson(n - hits, n, TAIL), clopper_pearson(hits, n, TAIL)


def share_bar(count: int, total: int) -> Bar:
    return Bar(count / total, f"{count / total:.1%} ({count:,})")


def number(value: float | None, missing: str = "undefined") -> str:
    """Saved results hold null for infinity and NaN, so fresh ones are shown alike."""
    return missing if value is None or not math.isfinite(value) else f"{value:.3f}"


def method_sections(certificate: Certificate, metrics: Metrics) -> list[Section]:
    chosen = [
        (name, f"{value:.4g}" if isinstance(value, float) else str(value))
        for name, value in certificate.details.items()
        if isinstance(value, str | float)
    ]
    measured = [
        (title, f"{number(metrics[name])} {unit}")
        for name, (title, unit) in OWN_METRICS.items()
        if name in metrics
    ]
    return [(f"Details of {certificate.method}", chosen + measured)] if chosen or measured else []


def describe_group(calibrated: dict[str, Any] | None, measured: dict[str, Any] | None) -> str:
    parts = []
    if calibrated:
        parts.append(f"{calibrated['n_calibration']} calibration rows")
        floor = calibrated["coverage_floor"]
        parts += [f"Beta floor {floor['beta']:.3f}"] if floor else []
    if measured:
        parts.append(f"coverage {measured['coverage']:.3f} and set size {measured['set_size']:.2f}")
        parts[-1] += f" on {measured['n_test']} test rows"
    return "; ".join(parts)


def group_sections(certificate: Certificate, metrics: Metrics) -> list[Section]:
    """The least covered groups first. The JSON files hold all of them."""
    calibrated, measured = certificate.details.get("groups", {}), (metrics.groups or {})
    names = sorted(calibrated | measured, key=lambda name: measured.get(name, {}).get("coverage", math.inf))
    rows = [(name, describe_group(calibrated.get(name), measured.get(name))) for name in names[:MOST_GROUPS]]
    if len(names) > MOST_GROUPS:
        rows.append(("", f"and {len(names) - MOST_GROUPS} more, in the run's JSON files"))
    promised = bool(calibrated) and certificate.certified
    return [("By group" if promised else "By group (no guarantee within a group)", rows)] if rows else []


def budget_sections(diagnostics: Diagnostics) -> list[Section]:
    line = "coverage {coverage:.3f}, size {set_size:.2f}, depth {depth_fraction:.2f}, accuracy {accuracy:.3f}"
    rows = [(f"budget {row['budget']}", line.format(**row)) for row in (diagnostics.budgets or [])]
    return [("The same calibration at other budgets, on the test rows", rows)] if len(rows) > 1 else []


def path_sections(diagnostics: Diagnostics) -> list[Section]:
    if not (figures := diagnostics.theorem_2):
        return []
    gap, limit = number(figures["threshold_gap"]), number(figures["w_t"], "infinite")
    rows = [("threshold", f"{gap} above the last exit's own; Theorem 2's limit is {limit}")]
    if "observed_inflation" in figures:
        alone = f"the last exit's own sets, of {figures['last_exit_set_size']:.2f}"
        rows.append(("terminal sets", f"{figures['observed_inflation']:.3f} labels more than {alone}"))
    if "right_side" in figures:
        rows.append(
            ("estimated limit", f"{number(figures['right_side'], 'infinite')} labels, from the design rows")
        )
    return [("What the path maximum costs (estimates)", rows)]


SHOWN = {
    "clopper_pearson": "Clopper-Pearson",
    "pac_bayes_kl": "PAC-Bayes-kl, averaged over draws of the weights",
}
NAMES = SHOWN | {
    "clopper_pearson_at_exit": "Clopper-Pearson",
    ANSWERED: "Clopper-Pearson, on the answered rows alone",
    "equation_2": "Equation (2) of arXiv 2604.15764",
    "equation_8": "Equation (8) of arXiv 2604.15764",
}
COLUMNS = ("Bound", "From", "Error at most", "Status")


def rounded_up(bound: Bound) -> str:
    return f"{math.ceil(1000 * bound.value) / 1000:.3f}"


def describe(bound: Bound) -> str:
    source = f"from {bound.rows:,} {bound.role} rows"
    source += f" ({SHOWN[bound.name]})" if bound.name == "pac_bayes_kl" else ""
    return f"at most {rounded_up(bound)} with probability {1 - bound.delta:g}, {source}"


def bound_sections(certificate: Certificate) -> list[Section]:
    bounds = certificate.bounds
    rows = [("all rows", describe(bound)) for bound in bounds if bound.certified and bound.name in SHOWN]
    rows += [("if answered", describe(bound)) for bound in bounds if bound.name == ANSWERED]
    if rows and certificate.population != SAME_SOURCE and not certificate.certified:
        rows.append(("population", certificate.population))
    return [("Error of the best label, under this policy only and on rows like these", rows)] if rows else []


def published_sections(certificate: Certificate) -> list[Section]:
    rows = [
        ("not certified", f"{bound.value:.3f}, by equation (2) on the train rows")
        for bound in certificate.bounds
        if (bound.name, bound.role) == ("equation_2", "train")
    ]
    return [("The error by arXiv 2604.15764", rows)] if rows else []


def bound_row(bound: Bound) -> list[str]:
    name = NAMES.get(bound.name, bound.name) + ("" if bound.exit is None else f", after block {bound.exit}")
    value, status = rounded_up(bound), f"Certified, with probability {1 - bound.delta:.4g}"
    if not bound.certified:
        value, status = f"({value})", f"NOT CERTIFIED. {bound.reason}"
    return [name, f"{bound.rows:,} {bound.role} rows", value, status]


def bound_blocks(certificate: Certificate) -> list[Block]:
    overall = sorted((b for b in certificate.bounds if b.exit is None), key=lambda bound: not bound.certified)
    if not overall:
        return []
    note = (
        "How often the single best label is wrong on rows like these. Each bound is for this run's own "
        "policy, and lapses under another budget. Each has its own chance of failing, so choose one before "
        "you look."
    )
    published = [bound for bound in overall if bound.name.startswith("equation")]
    own = [bound for bound in overall if bound not in published]
    blocks: list[Block] = [
        Heading("Bounds on the error"),
        Paragraph(note, "note"),
        Paragraph(f"Population: {certificate.population}", "note"),
        *([Table(COLUMNS, list(map(bound_row, own)))] if own else []),
    ]
    if published:
        blocks.append(
            Folded("By the equations of arXiv 2604.15764", [Table(COLUMNS, list(map(bound_row, published)))])
        )
    if by_exit := [bound_row(bound) for bound in certificate.bounds if bound.exit is not None]:
        blocks.append(Folded("For the rows that stop at each exit", [Table(COLUMNS, by_exit)]))
    return blocks


SIZE_TOLERANCE = 1.02
COST_TOLERANCE = 0.01
LEAST_SAVING = 0.05
FIGURES = "sets of {set_size:.2f} at {cost:.2f} of the FLOPs"
TARGETS = {
    "max_set_size": "the least cost with a mean set size of at most {value:.2f}",
    "max_flops": "the smallest sets at {value:.2f} of the full model's FLOPs or less",
    "max_latency": "the smallest sets at {value:.2f} of the full model's time or less",
}


def ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 6] is "1-3, 6"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def describe_choice(point: dict[str, Any]) -> str:
    parts = [f"exit{'s' if len(point['exits']) > 1 else ''} {ranges(point['exits'])}"]
    return ", ".join(parts + [f"{name} {point[name]}" for name in ("map", "budget", "gate") if name in point])


def describe_estimate(point: dict[str, Any], unit: str) -> str:
    return f"sets of {point['estimated_set_size']:.2f} at {point['estimated_cost']:.2f} of the {unit}"


def search_sections(certificate: Certificate) -> list[Section]:
    if "chosen" not in (search := certificate.details.get("search", {})):
        return []
    chosen, target = search["chosen"], search.get("target")
    rows = [("chosen", f"{chosen['method']}: {describe_choice(chosen)}")]
    if target:
        basis = "" if target["given"] else ", which is 1.10 times the last exit's"
        outcome = "" if target["met"] else ". UNREACHABLE: this is the nearest point"
        rows.append(("target", TARGETS[target["option"]].format(**target) + basis + outcome))
    if "estimated_cost" in chosen:
        rows.append(("estimate", describe_estimate(chosen, search["cost_unit"])))
    guaranteed = "Coverage is guaranteed. " if certificate.certified else ""
    rows.append(("", f"{guaranteed}Set size and cost are estimates, with no guarantee."))
    return [(f"Chosen on {search['design_rows']} design rows", rows)]


def first_pass_sections(run: Run, metrics: Metrics) -> list[Section]:
    """What became of a cheap first pass, if the run has one or was offered one."""
    lines = []
    if run.has_model and (counts := run.description.get("first_pass")):
        lines.append(("merging", f"a block merges up to {max(counts)} tokens"))
    if metrics.first_pass_flops and run.rule.schedule[0] == 0:
        stopped = metrics.exit_counts[0] / metrics.n_test
        text = (
            f"{metrics.first_pass_flops:.2f} of the FLOPs, and {stopped:.0%} of the test rows stop after it"
        )
        lines.append(("cost", text))
    elif lines and run.rule.schedule[0]:
        lines.append(("not taken", "the run's rule starts at a later exit"))
    if choice := run.certificate.details.get("search", {}).get("first_pass"):
        tried = f"merging {', '.join(map(str, choice['offered']))} tokens a block, and no such pass"
        outcome = "" if choice["merged"] else ". No pass pays"
        lines.append(("design rows", f"compared {tried}{outcome}"))
    return [("A first pass on merged tokens", lines)] if lines else []


def cheapest(frontier: dict[str, Any] | None) -> float:
    """The least cost at which any method is estimated to meet the frontier's target."""
    best = frontier["best"].values() if frontier else ()
    return min((point["estimated_cost"] for point in best if point["met"]), default=math.inf)


def single_exit_verdict(compared: dict[str, Any], frontier: dict[str, Any] | None) -> str | None:
    run = compared["run"]
    if run["exits_read"] == 1:
        unbeaten = frontier and run["cost"] <= cheapest(frontier) + COST_TOLERANCE
        return "A single exit does as well as any early stopping that was tried." if unbeaten else None
    for each in compared["exits"]:
        if (
            each["set_size"] <= SIZE_TOLERANCE * run["set_size"]
            and each["cost"] <= run["cost"] + COST_TOLERANCE
        ):
            return (
                f"A single exit would do as well: block {each['depth']} alone gives "
                f"{FIGURES.format(**each)}, and this run {FIGURES.format(**run)}."
            )
    return None


def saving_verdict(compared: dict[str, Any], frontier: dict[str, Any] | None) -> str | None:
    if compared["run"]["cost"] <= 1 - LEAST_SAVING:
        return None
    least = cheapest(frontier)
    return (
        f"Early exit does not pay in this run: it gives {FIGURES.format(**compared['run'])}, and the last "
        f"exit alone sets of {compared['exits'][-1]['set_size']:.2f}."
    ) + (f" --method auto may cost about {least:.2f}." if least <= 1 - LEAST_SAVING else "")


def frontier_sections(diagnostics: Diagnostics) -> list[Section]:
    if not (frontier := diagnostics.frontier):
        return []
    target = frontier["target"]
    rows = [("target", TARGETS[target["option"]].format(**target))]
    rows += [
        (name, describe_estimate(point, frontier["cost_unit"]) + ("" if point["met"] else ", off target"))
        for name, point in frontier["best"].items()
    ]
    return [("Each method's best (estimates from the design rows)", rows)]


def verdict_sections(diagnostics: Diagnostics) -> list[Section]:
    frontier, compared = diagnostics.frontier, diagnostics.single_exits
    verdicts = [judge(compared, frontier) for judge in (single_exit_verdict, saving_verdict) if compared]
    if compared and (rows := [("verdict", text) for text in verdicts if text]):
        return [(f"Against single exits (estimates from the {compared['role']} rows)", rows)]
    return []
