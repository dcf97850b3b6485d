"""Parts of a report about the labels that people act on, for any promise."""

from typing import Any

from matplotlib.ticker import PercentFormatter

from eexit.methods.out_of_scope import LAPSES
from eexit.metrics.answers import SCORE_BINS
from eexit.records import Diagnostics, Metrics
from eexit.report.page import Bar, Block, Cell, Heading, Paragraph, Table, picture, plotting
from eexit.report.promise import UNKNOWN_LABEL
from eexit.report.sections import Section, interval
from eexit.run.folder import Run

NOTABLE_LOSS = 0.02
NAMED_LABELS = 3


def describe_answered(metrics: Metrics) -> str:
    if metrics.answered_error is None:
        return "none of the rows"
    return f"{metrics.answered_rate:.3f} of the rows, of which {metrics.answered_error:.3f} are wrong"


def last_exit_alone(metrics: Metrics) -> str:
    """To follow an accuracy. An export whose exits end early never computes the last one."""
    last = metrics.accuracy_by_exit[-1]
    return "" if last is None else f" (last exit alone {last:.3f})"


def accuracy_lost(metrics: Metrics) -> str | None:
    """The start of a warning, if stopping early gives up accuracy against the last exit."""
    last = metrics.accuracy_by_exit[-1]
    if last is None or last - metrics.accuracy < max(NOTABLE_LOSS, 2 / metrics.n_test):
        return None
    return (
        f"Stopping early costs accuracy: `label` is right for {metrics.accuracy:.1%} of these rows, and the "
        f"last exit alone for {last:.1%}."
    )


def short_labels(run: Run, metrics: Metrics) -> str:
    """The labels that fall far short of the promise, worst first. Empty if there are none."""
    short = metrics.undercovered or []
    named = [
        f"{run.label_names[row['label']]!r} ({row['coverage']:.0%} of {row['n_test']:,} rows)"
        for row in short[:NAMED_LABELS]
    ]
    more = [f"and {len(short) - NAMED_LABELS} more"] if len(short) > NAMED_LABELS else []
    return ", ".join(named + more)


def curve_blocks(
    metrics: Metrics, diagnostics: Diagnostics, own_name: str, caption: str, max_error: float | None = None
) -> list[Block]:
    """A plot of the share answered against its error, for the run and for its last exit alone."""
    if not any((curves := diagnostics.answer_curves or {}).values()):
        return []
    with plotting() as figure:
        axes = figure.subplots()
        for name, label in (("run", own_name), ("last_exit", "the last exit alone")):
            points = ([each[key] for each in curves[name]] for key in ("answered_rate", "answered_error"))
            axes.plot(*points, label=label, linewidth=1.5)
        if max_error is not None:
            axes.axhline(max_error, color="black", linestyle="--", linewidth=1, label="--max_error")
        if metrics.answered_rate and metrics.answered_error is not None:
            ring: dict[str, Any] = {"markersize": 13, "markerfacecolor": "none", "markeredgewidth": 2}
            axes.plot(metrics.answered_rate, metrics.answered_error, "ko", label="this run", **ring)
        axes.set(xlabel="share answered", ylabel="wrong among the answered", xlim=(0, 1), ylim=(0, None))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside right center", labelspacing=0.8)
        return [Heading("Share answered against error"), picture(figure, caption)]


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


def out_of_scope_sections(run: Run, metrics: Metrics) -> list[Section]:
    """What is bounded of the out-of-scope test, and what is only measured."""
    strange = metrics.strange
    if not (test := run.certificate.details.get("out_of_scope")):
        line = "of {n_test:,} examples, {answered_rate:.3f} are answered. The run has no such test"
        return [("Out of scope", [("strange rows", line.format(**strange))])] if strange else []
    bound = f"at most {test['flag_rate_bound']:.3f} are flagged, with probability {1 - test['delta']:g}"
    bound += ", unless max_depth changes" if run.rule.free_policy else ""
    bound += ". This bound can fail separately from the promise" if run.certificate.certified else ""
    if metrics.out_of_scope_rate is not None:
        bound += f". Of the test rows, {metrics.out_of_scope_rate:.3f} are flagged"
    caught = "not measured. Give examples with --data.strange"
    if strange:
        caught = (
            f"of {strange['n_test']:,} examples, {strange['out_of_scope_rate']:.3f} are flagged and "
            f"{strange['answered_rate']:.3f} are answered"
        )
    return [("Out of scope", [("ordinary rows", bound), ("strange rows", caught), ("", LAPSES)])]
