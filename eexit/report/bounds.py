"""Error bounds: a few lines for the closing table, and all of them for the report."""

import math
from typing import Any

from eexit.report.details import Section
from eexit.report.page import Block, Folded, Heading, Paragraph, Table
from eexit.run.certificate import SAME_SOURCE, Bound, Certificate

SHOWN = {
    "clopper_pearson": "Clopper-Pearson",
    "pac_bayes_kl": "PAC-Bayes-kl, averaged over draws of the weights",
}
NAMES = SHOWN | {
    "clopper_pearson_at_exit": "Clopper-Pearson",
    "equation_2": "Equation (2) of arXiv 2604.15764",
    "equation_8": "Equation (8) of arXiv 2604.15764",
}
COLUMNS = ("Bound", "From", "Error at most", "Status")


def rounded_up(bound: Bound) -> str:
    return f"{math.ceil(1000 * bound.value) / 1000:.3f}"


def describe(bound: Bound) -> str:
    source = f"{SHOWN[bound.name]}, on {bound.rows} {bound.role} rows"
    return f"{rounded_up(bound)} with probability {1 - bound.delta:g} ({source})"


def bound_sections(certificate: Certificate, metrics: dict[str, Any]) -> list[Section]:
    bounds = certificate.bounds
    rows = [("at most", describe(bound)) for bound in bounds if bound.certified and bound.name in SHOWN]
    rows += [
        ("not certified", f"{bound.value:.3f}, by equation (2) of arXiv 2604.15764 on the train rows")
        for bound in bounds
        if (bound.name, bound.role) == ("equation_2", "train")
    ]
    if rows and certificate.population != SAME_SOURCE:
        rows.append(("population", certificate.population))
    return [("Error of the best label, under this policy only and on rows like these", rows)] if rows else []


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
    blocks: list[Block] = [
        Heading("Bounds on the error"),
        Paragraph(note, "note"),
        Paragraph(f"Population: {certificate.population}", "note"),
        Table(COLUMNS, list(map(bound_row, overall))),
    ]
    if by_exit := [bound_row(bound) for bound in certificate.bounds if bound.exit is not None]:
        blocks.append(Folded("For the rows that stop at each exit", [Table(COLUMNS, by_exit)]))
    return blocks
