"""The certified predictor."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from eexit.conformal.exchangeability import LEVEL, DriftMonitor, confidence, label_free_scores
from eexit.conformal.outputs import Rows
from eexit.errors import EexitError
from eexit.inputs import input_key
from eexit.methods.base import Rule
from eexit.models import Backbone
from eexit.models.flops import FlopsModel
from eexit.portable.streams import OnError, Prediction, ReadAhead, Streaming, answers, read_ahead
from eexit.run.folder import LOGITS, Run
from eexit.run.logits import read_outputs
from eexit.runtime.engines import GENERAL, Engine, Window
from eexit.runtime.engines.choice import start_engine
from eexit.runtime.loading import read_columns, rule_under

logger = logging.getLogger("eexit")


class Predictor(Streaming):
    """Gives each row a set of labels, running only the blocks that the row needs.

    `certificate` is that of the engine in use, and names it.
    """

    def __init__(self, run: Run, engine: Engine) -> None:
        self.run, self.engine, self.model = run, engine, engine.model
        self.certificate, self.labels = run.certificate, run.label_names
        self.columns = read_columns(run)
        self.truncated = 0
        """How many texts so far were cut to the model's length."""

    def monitor(self, level: float = LEVEL) -> DriftMonitor:
        """A check of later inputs against the calibration rows, to pass to calls as `monitor`.

        If they are exchangeable, it ever raises its alarm with probability at most `level`.
        """
        calibration, first = (
            read_outputs(self.run.folder / LOGITS)[0]["calibration"].main,
            self.run.rule.schedule[0],
        )
        confidences = calibration.gather(lambda chunk: confidence(chunk.logits[:, [first]]))
        return DriftMonitor(label_free_scores(confidences, calibration.costs), level)

    @cached_property
    def flops(self) -> FlopsModel:
        return FlopsModel(self.model)

    def stream(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = 32,
        window: int | None = None,
        max_wait: float | None = None,
        groups: Iterable[str | None] | None = None,
        monitor: DriftMonitor | None = None,
        on_error: OnError | None = None,
        **policy: Any,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each input, in order.

        Args:
            inputs: Texts, pairs of texts, or images (PIL images, paths, file contents or uint8 arrays).
            batch_size: Rows that run through a block together.
            window: Rows read ahead, to group by length and pool; by default 64 batches, or 1 at batch size 1.
            max_wait: Seconds that a row may wait for its window to fill. A thread then reads the inputs.
            groups: Each row's group, for a run calibrated by group.
            monitor: From `monitor()`. It is shown every row.
            on_error: Takes a bad row's error in place of its prediction, and the stream goes on. By default
                the error is raised, after the predictions of the rows before it.
            policy: Changes to when rows stop, such as `budget=2`, where the run's guarantee allows them.
        """
        windows = read_ahead(inputs, groups, batch_size, window, max_wait)
        rule = rule_under(self.run, policy)
        predict = partial(self.predict, rule=rule, batch_size=batch_size, monitor=checked_monitor(monitor))
        return answers(windows, self.model.kind, predict, on_error)

    def predict(
        self, rows: ReadAhead, rule: Rule, batch_size: int, monitor: DriftMonitor | None
    ) -> list[Prediction]:
        tokens = self.model.tokenised(rows.inputs)
        window = run_window(self.engine, rows, rule, batch_size, monitor is not None, tokens)
        self.truncated += self.model.count_truncated(tokens)
        if monitor and window.confidences:
            confidences = torch.tensor([[window.confidences[row]] for row in range(len(rows.inputs))])
            costs = self.flops.costs(self.model.lengths(tokens))
            watch(monitor, label_free_scores(confidences.double(), costs))
        return in_order(window, self.labels)


def run_window(
    engine: Engine,
    rows: ReadAhead,
    rule: Rule,
    batch_size: int,
    watched: bool = False,
    tokens: Sequence[Any] | None = None,
) -> Window:
    """`tokens` are the rows as `model.tokenised` gives them, if the caller has them."""
    tokens = engine.model.tokenised(rows.inputs) if tokens is None else tokens
    known = Rows(torch.tensor([input_key(value) for value in rows.inputs]), rows.groups)
    return engine.run(tokens, known, rule, batch_size, rows.first_row, watched)


def in_order(window: Window, labels: Sequence[str]) -> list[Prediction]:
    predictions = {}
    for part in window.stopped:
        sets, best = part.answer.sets.numpy(), part.answer.label.tolist()
        for row, members, label in zip(part.ids.tolist(), sets, best, strict=True):
            names = [labels[member] for member in members.nonzero()[0]]
            predictions[row] = Prediction(names, labels[label], part.depth)
    return [predictions[row] for row in range(len(predictions))]


def checked_monitor(monitor: Any) -> DriftMonitor | None:
    if monitor and not hasattr(monitor, "update"):
        raise EexitError(f"monitor must be what `predictor.monitor()` returns; got {monitor!r}.")
    return monitor or None


def watch(monitor: DriftMonitor, scores: torch.Tensor) -> None:
    was_quiet = not monitor.alarm
    monitor.update(scores)
    if was_quiet and monitor.alarm:
        logger.warning(
            "After %d rows, the inputs do not look like the calibration rows (p = %.2g). The guarantee may "
            "not hold for them. Recalibrate on recent rows with `eexit certify`.",
            monitor.rows,
            monitor.p_value,
        )


def load_predictor(
    run: Run, engine: str = GENERAL, device: str | torch.device = "auto", backbone: Backbone | None = None
) -> Predictor:
    predictor = Predictor(*start_engine(run, engine, device, backbone, scheduled_only=True))
    if not predictor.certificate.certified:
        logger.warning("%s is not certified. %s", run.folder, predictor.certificate.statement)
    return predictor
