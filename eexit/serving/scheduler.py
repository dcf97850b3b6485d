"""The scheduler, which moves rows through an engine's stages. It needs no torch."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eexit.conformal.exchangeability import DriftMonitor, label_free_scores
from eexit.errors import EexitError
from eexit.serving.engines import ActiveRows, Call, Engine, InputRows, Stopped
from eexit.serving.rows import (
    BATCHES_PER_WINDOW,
    Prediction,
    as_input,
    check_is_collection,
    is_absent,
    is_blank,
    paired,
)

logger = logging.getLogger("eexit")

Part = TypeVar("Part", InputRows, ActiveRows)


@dataclass(frozen=True)
class Failed:
    """A row that has no answer."""

    row: int
    error: Exception


class Scheduler:
    """Takes rows at any time, and gives each answer as soon as it is ready.

    Rows that go on after an exit wait until they fill a batch, or until no more are coming. Each stage's
    queue stays under two batches. Any thread may `add`; one at a time calls `step`.

    Args:
        engine: What computes the stages.
        call: The policy and the batch size.
        labels: The names that predictions use.
        monitor: It is shown every row, in the order of arrival.
        on_truncated: It is told how many texts were cut to the model's length.
    """

    def __init__(
        self,
        engine: Engine,
        call: Call,
        labels: Sequence[str] = (),
        monitor: DriftMonitor | None = None,
        on_truncated: Callable[[int], None] | None = None,
    ) -> None:
        self.engine = engine
        self.call = call
        self.labels = labels
        self.on_truncated = on_truncated
        self.feed = monitor and MonitorFeed(monitor)
        self.lock = threading.Lock()
        self.n_added = 0
        self.arrivals: deque[list[tuple[int, Any, Any]]] = deque()
        """Each row's number, input and group, as the caller gave them."""
        self.waiting: deque[InputRows] = deque()
        self.loading: deque[Future[Any]] = deque()
        """Those of the first waiting batches."""
        self.pool: ThreadPoolExecutor | None = None
        self.queues: list[list[ActiveRows]] = [[] for _ in range(engine.n_stages(call))]
        self.passed_over = [0] * len(self.queues)
        """For each stage, the batches that have entered since it last ran while rows waited for it."""
        self.finished: list[Stopped | Failed] = []
        self.blank: set[int] = set()
        """The rows under way that are never answered, whatever their logits."""

    def add(self, inputs: Sequence[Any], groups: Sequence[Any] | None = None) -> range:
        """Take more rows. The result has their numbers, which go on from those of the rows before."""
        check_is_collection(inputs)
        given = list(paired(inputs, groups))
        with self.lock:
            ids = range(self.n_added, self.n_added + len(given))
            self.n_added = ids.stop
            self.arrivals.append([(row, *each) for row, each in zip(ids, given, strict=True)])
        return ids

    @property
    def busy(self) -> bool:
        """Whether any row is still to be answered."""
        return bool(self.arrivals or self.waiting or any(self.queues))

    def step(self) -> dict[int, Prediction | Exception]:
        """Work until some rows are done. By its number, each one's prediction or else its error."""
        results: dict[int, Prediction | Exception] = {}
        for part in self.work():
            if isinstance(part, Failed):
                results[part.row] = part.error
            else:
                results.update(as_predictions(part, self.labels, self.call.top_k))
        for row in self.blank & results.keys() if self.blank else ():
            self.blank.remove(row)
            if isinstance(result := results[row], Prediction):
                flagged = None if result.out_of_scope is None else True
                results[row] = replace(result, answered=False, out_of_scope=flagged)
        return results

    def work(self) -> list[Stopped | Failed]:
        """`step`, with the answers as arrays."""
        with self.engine.computing():
            while self.busy and not self.finished:
                if self.arrivals:
                    self.take_in(self.arrivals.popleft())
                elif (position := self.next_stage()) is not None:
                    self.apart(partial(self.advance, position), self.take(position))
                else:
                    self.enter_next()
        finished, self.finished = self.finished, []
        return finished

    def apart(self, work: Callable[[Sequence[Part]], None], parts: Sequence[Part]) -> None:
        """Do some work on rows together. If it fails, halve them until each bad row is alone."""
        try:
            work(parts)
        except Exception as error:
            if len(parts) == 1 and len(parts[0]) == 1:
                self.fail(int(parts[0].ids[0]), error)
                return
        else:
            return
        half = len(parts[0]) // 2
        for part in parts if len(parts) > 1 else (parts[0][:half], parts[0][half:]):
            self.apart(work, [part])

    def fail(self, row: int, error: Exception) -> None:
        self.finished.append(Failed(row, error))
        if self.feed:
            self.feed.skip(row)

    def take_in(self, given: list[tuple[int, Any, Any]]) -> None:
        """Check new rows. Those with a group and those without one never run together."""
        checked = {}
        for row, value, _ in given:
            try:
                checked[row] = as_input(value, self.engine.kind, row)
            except EexitError as error:
                self.fail(row, error)
        self.blank.update(row for row, value in checked.items() if is_blank(value))
        groups = {row: str(group) for row, _, group in given if not is_absent(group)}
        for grouped in (False, True):
            if ids := [row for row in checked if (row in groups) == grouped]:
                inputs = [checked[row] for row in ids]
                rows = InputRows(ids, inputs, inputs, [groups[row] for row in ids] if grouped else None)
                self.apart(self.form_batches, [rows])

    def form_batches(self, parts: Sequence[InputRows]) -> None:
        rows = replace(parts[0], tokens=self.engine.tokenised(parts[0].inputs))
        batches = self.engine.batches(rows, self.call)
        if self.feed:
            self.feed.expect(rows.ids, self.engine.first_costs(rows.tokens))
        if self.on_truncated and (cut := self.engine.count_truncated(rows.tokens)):
            self.on_truncated(cut)
        self.waiting.extend(rows[places] for places in batches)

    def next_stage(self) -> int | None:
        """The first stage with a full batch, or with rows that have waited long.

        None if more should enter.
        """
        filled = [position for position, queue in enumerate(self.queues) if queue]
        for position in filled:
            overdue = self.passed_over[position] > BATCHES_PER_WINDOW
            if overdue or self.engine.room(self.queues[position], self.call)[1]:
                return position
        return None if self.waiting else filled[0]

    def enter_next(self) -> None:
        """Let the next batch enter, while other threads load those after it."""
        rows = self.waiting.popleft()
        ahead = self.loading.popleft() if self.loading else None
        for later in islice(self.waiting, len(self.loading), self.engine.loading_threads):
            self.pool = self.pool or ThreadPoolExecutor(self.engine.loading_threads, "eexit-loading")
            self.loading.append(self.pool.submit(self.engine.load, later))

        def enter(parts: Sequence[InputRows]) -> None:
            loaded = ahead.result() if ahead and parts[0] is rows else self.engine.load(parts[0])
            self.queues[0].append(self.engine.enter(parts[0], loaded, self.call))

        self.passed_over = [
            count + 1 if queue else 0 for count, queue in zip(self.passed_over, self.queues, strict=True)
        ]
        self.apart(enter, [rows])
        if self.pool and not self.waiting:
            self.pool.shutdown()
            self.pool = None

    def take(self, position: int) -> list[ActiveRows]:
        """Remove the rows that have waited longest for a stage."""
        queue, parts = self.queues[position], []
        room = self.engine.room(queue, self.call)[0]
        while room:
            part = queue.pop(0)
            if len(part) > room:
                queue.insert(0, part[room:])
                part = part[:room]
            parts.append(part)
            room -= len(part)
        self.passed_over[position] = 0
        return parts

    def advance(self, position: int, parts: Sequence[ActiveRows]) -> None:
        result = self.engine.advance(position, parts, self.call)
        self.finished += result.stopped
        if result.running is not None:
            self.queues[position + 1].append(result.running)
        if self.feed and result.confidences is not None:
            self.feed.observe([int(row) for part in parts for row in part.ids], result.confidences)


def as_predictions(
    part: Stopped, labels: Sequence[str], top_k: int | None
) -> Iterator[tuple[int, Prediction]]:
    """Each stopped row's number and prediction."""
    empty, answered, flagged = (
        [None] * len(part.ids) if flags is None else flags.tolist()
        for flags in (part.empty, part.answered, part.out_of_scope)
    )
    for at, (row, label) in enumerate(zip(part.ids.tolist(), part.labels.tolist(), strict=True)):
        members, probabilities = part.sets[at].nonzero()[0].tolist(), part.probabilities[at]
        scores: dict[str, float] = {}
        for place, score in best_first(probabilities, [*members, label], top_k):
            scores.setdefault(labels[place], score)  # Two tokens of a language model may have one text.
        names, score = [labels[member] for member in members], float(probabilities[label])
        yield (
            row,
            Prediction(names, labels[label], part.depth, score, scores, empty[at], answered[at], flagged[at]),
        )


def best_first(
    probabilities: NDArray[np.float32], needed: list[int], top_k: int | None
) -> Iterator[tuple[int, float]]:
    """The places and probabilities of the `top_k` best labels, and of the needed ones."""
    if top_k is None or top_k >= len(probabilities):
        places = (-probabilities).argsort(kind="stable")
    else:
        places = np.array(sorted({*needed, *probabilities.argpartition(-top_k)[-top_k:].tolist()}))
        places = places[(-probabilities[places]).argsort(kind="stable")]
    return zip(places.tolist(), probabilities[places].tolist(), strict=True)


class MonitorFeed:
    """Shows a monitor the rows in their order of arrival, though they run in the order of their lengths."""

    lock = threading.Lock()
    """Calls in several threads may share one monitor."""

    def __init__(self, monitor: DriftMonitor) -> None:
        self.monitor = monitor
        self.turn = 0
        self.costs: dict[int, float] = {}
        self.scores: dict[int, np.ndarray | None] = {}

    def expect(self, ids: Sequence[int], first_costs: ArrayLike) -> None:
        self.costs.update(zip(ids, np.broadcast_to(first_costs, len(ids)).tolist(), strict=True))

    def observe(self, ids: Sequence[int], confidences: ArrayLike) -> None:
        scores = label_free_scores(np.asarray(confidences)[:, None], [self.costs.pop(row) for row in ids])
        self.scores.update(zip(ids, scores, strict=True))
        self.show()

    def skip(self, row: int) -> None:
        self.costs.pop(row, None)
        if row >= self.turn:
            self.scores.setdefault(row, None)
        self.show()

    def show(self) -> None:
        ready = []
        while self.turn in self.scores:
            ready.append(self.scores.pop(self.turn))
            self.turn += 1
        if not (scores := [each for each in ready if each is not None]):
            return
        with self.lock:
            was_quiet = not self.monitor.alarm
            self.monitor.update(np.stack(scores))
        if was_quiet and self.monitor.alarm:
            logger.warning(
                "After %d rows, the inputs do not look like the calibration rows (p = %.2g). The guarantee "
                "may not hold for them. Recalibrate on recent rows with `eexit certify`.",
                self.monitor.rows,
                self.monitor.p_value,
            )
