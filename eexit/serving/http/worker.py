"""The queue of requests, and the threads that move their rows through the scheduler."""

import logging
import re
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from eexit.errors import EexitError
from eexit.serving.audit import Audit
from eexit.serving.http.settings import Refusal, ServerSettings, overloaded
from eexit.serving.rows import Prediction
from eexit.serving.scheduler import Scheduler

logger = logging.getLogger("eexit")

BATCHES_PER_ROUND = 4


@dataclass(eq=False)
class Job:
    """The rows of one request."""

    inputs: Sequence[Any]
    groups: Sequence[str | None]
    budget: int | None
    pixels: int
    on_done: Callable[[], object]
    """A worker's thread calls it when every row has its result."""
    results: dict[int, Prediction | EexitError] = field(default_factory=dict)
    """By the row's place in the request."""

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def done(self) -> bool:
        return len(self.results) == len(self)

    def predictions(self) -> list[Prediction]:
        """In the request's order. The error of its first bad row is raised."""
        found = []
        for _, result in sorted(self.results.items()):
            if isinstance(result, EexitError):
                raise result
            found.append(result)
        return found


class Workers:
    """Threads that answer jobs in rounds. Rows of one budget share batches, whichever job they are of.

    A round takes the jobs that have gathered during the last, and never waits for more. So its texts can be
    sorted by length, which rows that entered one by one could not be.

    Args:
        new_scheduler: Makes the scheduler for a budget.
        settings: The batch size and the limits.
        audit: It is shown the answered rows in the order of their arrival, after their replies.
    """

    def __init__(
        self, new_scheduler: Callable[[int | None], Scheduler], settings: ServerSettings, audit: Audit | None
    ) -> None:
        self.threads = [
            threading.Thread(target=self.work, name="eexit-serving", daemon=True)
            for _ in range(settings.workers)
        ]
        self.new_scheduler = new_scheduler
        self.settings = settings
        self.audit = audit
        self.changed = threading.Condition()
        self.queue: deque[Job] = deque()
        self.rows = 0
        """Of the jobs that wait or run."""
        self.closed = False
        self.unaudited: deque[Job] = deque()
        self.auditing = threading.Lock()

    def start(self) -> None:
        for thread in self.threads:
            thread.start()

    def check_room(self, rows: int) -> None:
        if self.closed or not all(thread.is_alive() for thread in self.threads):
            raise Refusal(503, "The server is not answering.", "Unhealthy")
        if self.rows + rows > self.settings.max_queue:
            raise overloaded(f"its queue holds at most {self.settings.max_queue:,} rows")

    def submit(self, job: Job) -> None:
        with self.changed:
            self.check_room(len(job))
            self.rows += len(job)
            self.queue.append(job)
            self.changed.notify()

    def withdraw(self, job: Job) -> None:
        """Give up a job's place, unless its rows have entered the model."""
        with self.changed:
            if job in self.queue:
                self.queue.remove(job)
                self.rows -= len(job)

    def close(self) -> None:
        """Finish the jobs that were submitted, and end."""
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        for thread in self.threads:
            thread.join()

    def work(self) -> None:
        while jobs := self.next_round():
            for budget in dict.fromkeys(job.budget for job in jobs):
                self.answer([job for job in jobs if job.budget == budget], budget)
            self.audit_done_jobs()
            del jobs  # An idle server holds no input.

    def next_round(self) -> list[Job]:
        """Wait for jobs, and take the oldest. Their pixels are limited, since a batch is decoded at once."""
        jobs, rows, pixels = [], 0, 0
        most_rows = BATCHES_PER_ROUND * self.settings.batch_size
        with self.changed:
            self.changed.wait_for(lambda: self.queue or self.closed)
            while self.queue and rows < most_rows and pixels < self.settings.max_pixels:
                jobs.append(self.queue.popleft())
                rows += len(jobs[-1])
                pixels += jobs[-1].pixels
            if self.audit:
                self.unaudited.extend(jobs)
        return jobs

    def answer(self, jobs: Sequence[Job], budget: int | None) -> None:
        """Run the jobs' rows together. Each job ends as soon as its own have stopped."""
        rows = [(job, place) for job in jobs for place in range(len(job))]
        try:
            scheduler = self.new_scheduler(budget)
            scheduler.add([job.inputs[place] for job, place in rows], [job.groups[at] for job, at in rows])
            while scheduler.busy:
                for number, result in scheduler.step().items():
                    self.record(*rows[number], result)
        except BaseException as error:  # No one row's fault. A panic in the tokenizer is no Exception.
            failure = backend_failure(error)
            for job, place in rows:
                if place not in job.results:
                    self.record(job, place, failure)

    def record(self, job: Job, place: int, result: Prediction | Exception) -> None:
        job.results[place] = result if isinstance(result, Prediction) else as_refusal(result, place)
        if job.done:
            with self.changed:
                self.rows -= len(job)
            job.on_done()

    def audit_done_jobs(self) -> None:
        """In the order of arrival, since that of the replies depends on the rows' confidence."""
        with self.auditing:
            while self.audit and self.unaudited and self.unaudited[0].done:
                job = self.unaudited.popleft()
                rows = [(value, job.results[place]) for place, value in enumerate(job.inputs)]
                try:
                    self.audit.observe(
                        [(value, each) for value, each in rows if isinstance(each, Prediction)]
                    )
                except Exception as error:
                    backend_failure(error)


def as_refusal(error: Exception, place: int) -> EexitError:
    """A row's error as its client gets it. The scheduler knows a row only by its own number."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EexitError):
        return EexitError(re.sub(r"^Input \d+", f"Input {place}", str(error)))
    return backend_failure(error)


def backend_failure(error: BaseException) -> Refusal:
    """Log where an error arose. Its message is left out, since that may quote an input."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Inference failed with %s:\n%s", type(error).__name__, frames)
    return Refusal(424, f"Inference failed with {type(error).__name__}.", "Backend")
