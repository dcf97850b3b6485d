"""A language model's own figures, by position and of generation, and their sections in the report.

The loss is the 0-1 error of the best token. A document's loss is its mean over the drawn positions, which
lies in [0, 1], so documents are the independent units of every bound.
"""

import math
from typing import Any

from eexit.bounds import published
from eexit.bounds.depth import exit_entropy, expected_depth
from eexit.bounds.valid import kl_inverse
from eexit.conformal.outputs import ExitOutputs
from eexit.generation.plan import AdaptiveChoice, ExactChoice, Level, Measurement, Plan, read_plan
from eexit.methods.base import Rule
from eexit.metrics.routed import row_figures
from eexit.records import Metrics
from eexit.report.page import Block, Folded, Heading, Paragraph, Table
from eexit.report.sections import (
    KindSections,
    Section,
    number,
)


def routed_figures(rule: Rule, outputs: ExitOutputs, documents: int) -> dict[str, Any]:
    """`outputs` holds equally many rows for each document, in the order of the documents."""
    rows, depths = row_figures(rule, outputs, own=False), outputs.costs.depths
    counts = rows["exit"].long().bincount(minlength=len(depths))
    spread = rows["coverage"].view(documents, -1).mean(1).std() if documents > 1 else math.nan
    return {
        "documents": documents,
        "positions": len(outputs),
        "coverage": float(rows["coverage"].mean()),
        "coverage_standard_error": float(spread) / math.sqrt(documents),
        "set_size": float(rows["set_size"].mean()),
        "early_exit_rate": early_exit_rate(counts.tolist()),
        "expected_depth": float(expected_depth(counts, depths)),
        "exit_entropy": float(exit_entropy(counts)),
        "error": 1 - float(rows["accuracy"].mean()),
    }


def early_exit_rate(counts: list[int]) -> float:
    return sum(counts[:-1]) / sum(counts)


def error_bound(test: dict[str, Any], delta: float) -> float:
    """The Chernoff bound, which holds for the mean of any independent losses in [0, 1]."""
    return kl_inverse(test["error"], -math.log(delta) / test["documents"])


def gap_figures(test: dict[str, Any], train: dict[str, Any], n_train: int, delta: float) -> dict[str, float]:
    """Equation (2) takes the train positions' H(D), and for n the documents that fitted the weights."""
    gap = published.observed_gap(test["error"], train["error"])
    term = published.deterministic_gap(train["exit_entropy"], n_train, delta)
    return {
        "train_error": train["error"],
        "observed_gap": gap,
        "equation_2": term,
        "tightness": published.tightness(term, gap),
    }


COLUMNS = ("Threshold", "Disagreement", "Identical", "Tokens that left early", "Mean depth", "FLOPs")


def describe_exact(exact: ExactChoice) -> str:
    speed = f"{exact.estimated_speedup:.2f} times as fast as full depth on {exact.device}, by estimate"
    if not exact.drafting:
        return f"decodes plainly, since drafting does not pay: at best {speed}"
    source = f"after block {exact.exit}" if exact.exit else "by copying from the context"
    return f"drafts up to {exact.length} tokens {source}: {speed}"


def describe_adaptive(adaptive: AdaptiveChoice) -> str:
    blocks = f"block{'s' if len(adaptive.exits) > 1 else ''} {', '.join(map(str, adaptive.exits))}"
    course = "falling" if adaptive.decay else "fixed"
    return f"the {adaptive.signal} signal after {blocks}, with a {course} threshold"


def describe_level(level: Level) -> str:
    if not level.certified:
        return level.statement
    if not (test := level.test):
        return "certified"
    return (
        f"certified; {test.disagreement:.3f} on {test.prompts} test prompts, at "
        f"{test.flops_fraction:.2f} of the FLOPs{', so it saves nothing' if test.flops_fraction >= 1 else ''}"
    )


def served(plan: Plan) -> Level:
    return next(level for level in plan.levels if level.disagreement == plan.settings["disagreement"])


def generation_sections(plan: Plan) -> list[Section]:
    rows = [
        ("exact mode", describe_exact(plan.exact)),
        ("adaptive mode", describe_adaptive(plan.adaptive)),
    ]
    rows += [(f"at most {level.disagreement:g}", describe_level(level)) for level in plan.levels]
    if served(plan).certified:
        rows.append(("", served(plan).statement))
    return [("Generation", rows)]


def figures(found: Measurement) -> list[str]:
    return [
        f"{found.threshold:g}",
        f"{found.disagreement:.3f}",
        f"{found.identical_rate:.0%}",
        f"{found.early_exit_rate:.0%}",
        f"{found.expected_depth:.1f}",
        f"{found.flops_fraction:.2f}",
    ]


def generation_blocks(plan: Plan) -> list[Block]:
    levels, default, adaptive = plan.levels, served(plan), plan.adaptive
    blocks: list[Block] = [
        Heading("Generation"),
        Paragraph(f"Exact mode gives the full model's output. It {describe_exact(plan.exact)}."),
        Paragraph(f"Adaptive mode reads {describe_adaptive(adaptive)}."),
        Paragraph(default.statement, "good" if default.certified else "warning"),
        *(Paragraph(each.statement, "warning") for each in levels if not each.certified and each != default),
    ]
    if len(certified := [f"{level.disagreement:g}" for level in levels if level.certified]) > 1:
        blocks.append(
            Paragraph(
                f"The levels {', '.join(certified)} are certified in the same way. Each may be wrong with "
                f"probability {plan.settings['delta']:g}, so for all at once those chances add up."
            )
        )
    if measured := {level.disagreement: level.test for level in levels if level.test}:
        blocks += [
            Paragraph(
                f"Measured on {next(iter(measured.values())).prompts} test prompts, with no guarantee. FLOPs "
                f"are a share of those of all {plan.n_blocks} blocks and the head, and count exit tests "
                "and filled caches."
            ),
            Table(
                ("Level", *COLUMNS),
                [[f"{level:g}", *figures(found)] for level, found in measured.items()],
            ),
        ]
    if plan.tested:
        summary = f"The thresholds in the order of testing, on {plan.n_calibration} calibration prompts"
        blocks.append(Folded(summary, [Table(COLUMNS, list(map(figures, plan.tested)))]))
    rivals = [[name, f"{cost:.2f}"] for name, cost in adaptive.rivals.items()]
    return [
        *blocks,
        Folded("The signals on the design prompts", [Table(("Signal", "Estimated FLOPs"), rivals)]),
    ]


WORDS = "A label is a token of the vocabulary, and a row is one position in a document."
SET_COLUMNS = (
    "Position",
    "Documents",
    "Positions",
    "Coverage",
    "Mean set size",
    "Stop early",
    "E[D]",
    "H(D)",
)
ERROR_COLUMNS = ("Position", "Error", "At most", "Train error", "Gap", "Equation (2)", "Tightness")
POSITIONS = (
    "The first three rows divide the first window of each test document. The last is for a position anywhere "
    "in it, as in the guarantee; nothing is guaranteed of coverage in the others. Every document counts "
    "alike. E[D] is in blocks, and H(D) in nats."
)
ERRORS = (
    "The error is how often the best token is not the next one. The four bounds under “At most” hold "
    "together with probability {chance:g}, for documents like the test documents and under this run's own "
    "policy. Equation (2) of arXiv 2604.15764 is what that paper would add to the train error, and it is NOT "
    "CERTIFIED. Tightness is that over the gap, where the gap is positive."
)


def title_of(stratum: str) -> str:
    return stratum.replace("_", " ")


def set_row(stratum: str, row: dict[str, Any]) -> list[str]:
    return [
        title_of(stratum),
        f"{row['documents']:,}",
        f"{row['positions']:,}",
        f"{row['coverage']:.3f}",
        f"{row['set_size']:,.0f}",
        f"{row['early_exit_rate']:.1%}",
        f"{row['expected_depth']:.2f}",
        f"{row['exit_entropy']:.3f}",
    ]


def error_row(stratum: str, row: dict[str, Any]) -> list[str]:
    figures = row | {"error_bound": math.ceil(1000 * row["error_bound"]) / 1000}
    names = ("error", "error_bound", "train_error", "observed_gap", "equation_2", "tightness")
    return [title_of(stratum), *(number(figures[name]) for name in names)]


def position_blocks(table: dict[str, dict[str, Any]]) -> list[Block]:
    return [
        Heading("By position"),
        Table(SET_COLUMNS, [set_row(*entry) for entry in table.items()]),
        Paragraph(POSITIONS, "note"),
        Table(ERROR_COLUMNS, [error_row(*entry) for entry in table.items()]),
        Paragraph(ERRORS.format(chance=1 - sum(row["error_bound_delta"] for row in table.values())), "note"),
    ]


def position_sections(metrics: Metrics) -> list[Section]:
    line = (
        "coverage {coverage:.3f}, size {set_size:,.0f}, {early_exit_rate:.1%} early, "
        "E[D] {expected_depth:.2f}, H(D) {exit_entropy:.2f}, error {error:.3f}"
    )
    rows = [(title_of(stratum), line.format(**row)) for stratum, row in (metrics.by_position or {}).items()]
    return [("By position in the test documents", rows)] if rows else []


class LanguageSections(KindSections):
    has_classes = False
    """The figures by position, and what is certified of generation."""

    title = "Early-exit language model report"

    def measured(self, metrics: Metrics) -> list[Section]:
        return position_sections(metrics)

    def certified(self) -> list[Section]:
        plan = read_plan(self.run.folder)
        return generation_sections(plan) if plan else []

    def opening(self) -> list[Block]:
        return [Paragraph(WORDS, "note")]

    def blocks(self) -> list[Block]:
        plan, by_position = read_plan(self.run.folder), self.run.metrics.by_position
        return [
            *(generation_blocks(plan) if plan else []),
            *(position_blocks(by_position) if by_position else []),
        ]
