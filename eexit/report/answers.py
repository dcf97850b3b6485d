"""Parts of a report about the labels that people act on, for any promise."""

from eexit.methods.out_of_scope import LAPSES
from eexit.metrics.answers import SCORE_BINS
from eexit.records import Diagnostics, Metrics
from eexit.report.page import Bar, Block, Cell, Heading, Paragraph, Table
from eexit.report.promise import UNKNOWN_LABEL
from eexit.report.sections import Section, interval
from eexit.run.certificate import Certificate


def describe_answered(metrics: Metrics) -> str:
    if metrics.answered_error is None:
        return "none of the rows"
    return f"{metrics.answered_rate:.3f} of the rows, of which {metrics.answered_error:.3f} are wrong"


def score_blocks(metrics: Metrics, diagnostics: Diagnostics) -> list[Block]:
    """How often labels with each score are right."""
    if not (bins := (diagnostics.answers or {}).get("by_score")):
        return []
    rows: list[list[Cell]] = []
    for each in reversed(bins):
        accuracy, (low, high) = each["accuracy"], interval(each["accuracy"], each["n_test"])
        right = Bar(accuracy, f"{accuracy:.3f} ({low:.3f} to {high:.3f})", (low, high), each["score"])
        scores = f"{each['from']:.1f} to {each['from'] + 1 / SCORE_BINS:.1f}"
        rows.append([scores, f"{each['n_test']:,}", f"{each['score']:.3f}", right])
    note = (
        "A row's score is the probability of its label at the exit where it stopped. If scores are well "
        "calibrated, each interval holds the orange line, which is the mean score. On average they are "
        f"{metrics.score_ece:.3f} from the accuracy. Scores carry no guarantee."
    )
    table = Table(("Score", "Test rows", "Mean score", "Accuracy (95% interval)"), rows)
    return [Heading("How far scores can be trusted"), Paragraph(note, "note"), table]


def confusion_blocks(diagnostics: Diagnostics) -> list[Block]:
    rows = [
        [
            UNKNOWN_LABEL if each["truth"] is None else each["truth"],
            each["label"],
            f"{each['n_test']:,}",
            f"{each['answered']:,}",
        ]
        for each in (diagnostics.answers or {}).get("confusions", ())
    ]
    table = Table(("True label", "Label returned", "Test rows", "Of which answered"), rows)
    return [Heading("Commonest confusions"), table] if rows else []


def out_of_scope_sections(certificate: Certificate, metrics: Metrics) -> list[Section]:
    """What is bounded of the out-of-scope test, and what is only measured."""
    strange = metrics.strange
    if not (test := certificate.details.get("out_of_scope")):
        line = "of {n_test:,} examples, {answered_rate:.3f} are answered. The run has no such test"
        return [("Out of scope", [("strange rows", line.format(**strange))])] if strange else []
    bound = f"at most {test['flag_rate_bound']:.3f} are flagged, with probability {1 - test['delta']:g}"
    if metrics.out_of_scope_rate is not None:
        bound += f". On the test rows it is {metrics.out_of_scope_rate:.3f}"
    caught = "not measured. Give examples with --data.strange"
    if strange:
        caught = (
            f"of {strange['n_test']:,} examples, {strange['out_of_scope_rate']:.3f} are flagged and "
            f"{strange['answered_rate']:.3f} are answered"
        )
    return [("Out of scope", [("ordinary rows", bound), ("strange rows", caught), ("", LAPSES)])]
