"""The certified predictor, for every kind of folder and every engine. It needs no torch."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from eexit.conformal.exchangeability import (
    LEVEL,
    ROWS_BETWEEN_FALSE_ALARMS,
    DisagreementDetector,
    DriftMonitor,
)
from eexit.data.rows import Columns
from eexit.errors import EexitError, naming_full_install
from eexit.run import DEFAULT_ENGINE, KINDS
from eexit.run.certificate import Certificate, read_certificate
from eexit.run.hub import HubAddress, is_hub_address, serving_folder
from eexit.serving.audit import Audit, Reference
from eexit.serving.drop_in import ClassificationPipeline
from eexit.serving.engines import TOP_K, Call
from eexit.serving.results import ANSWER_COLUMNS, Line, as_arrow, as_frame, as_lines
from eexit.serving.rows import Given, OnError, Prediction, as_rows, check_size, is_one_input, read_ahead
from eexit.serving.scheduler import Scheduler

if TYPE_CHECKING:
    import pandas
    import pyarrow
    import torch

    from eexit.models import Backbone
    from eexit.run.folder import Run
    from eexit.serving.engines.eager import EagerEngine

logger = logging.getLogger("eexit")

COUNTING = threading.Lock()
MOST_THREADS = 1024
BOUNDS_LAPSE = (
    "The certificate's bounds on the error of `label` are for the run's own budget and policy, and lapse "
    "under this one. Its promise about sets still holds. `eexit evaluate` measures the error under any."
)


class Predictor:
    """Gives each row a set of labels, running only the blocks that the row needs.

    It pickles, and threads may share it. `eexit.load` makes one.

    Attributes:
        certificate: That of the engine in use, which it names.
        name: Its folder's, or its repository's on the hub.
        labels: The names that sets are made of.
        columns: Where a table keeps the inputs.
        truncated: How many texts so far were cut to the model's length.
    """

    def __init__(self, run: "Run", engine: "EagerEngine") -> None:
        self.run = run
        self.start(engine, run.certificate, run.label_names, run.columns, run.folder)

    def start(
        self, engine: Any, certificate: Certificate, labels: Sequence[str], columns: Columns, folder: Path
    ) -> None:
        self.engine = engine
        self.certificate = certificate
        self.labels = labels
        self.columns = columns
        self.folder = folder
        self.name = Path(folder).resolve().name
        self.truncated = 0
        self.said_bounds_lapse = False
        if not certificate.certified:
            logger.warning("%s is not certified. %s", folder, certificate.statement)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def model(self) -> Any:
        """The torch module, on an engine that has one."""
        return getattr(self.engine, "model", None)

    @property
    def budget(self) -> int | None:
        """The run's own, if its method has one."""
        return getattr(self.run.rule, "budget", None)

    @property
    def groups(self) -> Sequence[str] | None:
        """Those that have a threshold, for a run that is calibrated by group."""
        return self.run.rule.groups

    @property
    def agreement(self) -> float | None:
        """The level that is promised, if the promise is one of agreement."""
        return self.run.settings.agreement

    def policy(self, changes: Mapping[str, Any]) -> Any:
        """When rows stop, after a caller's changes. It refuses those that the guarantee does not survive."""
        rule = self.run.rule.under(changes)
        changed = rule is not self.run.rule and not self.said_bounds_lapse
        if changed and self.run.bounds_under(self.run.rule) and not self.run.bounds_under(rule):
            logger.warning(BOUNDS_LAPSE)
            self.said_bounds_lapse = True
        return rule

    def monitor_scores(self) -> ArrayLike:
        """The calibration rows' scores, which a monitor compares later rows with."""
        return self.engine.monitor_scores(self.run)

    def full_model(self) -> Reference:
        """What an audit compares the served labels with."""
        return self.engine.full_model(self.run)

    @overload
    def __call__(self, inputs: str, **options: Any) -> Prediction: ...

    @overload
    def __call__(self, inputs: Iterator[Any], **options: Any) -> Iterator[Prediction]: ...

    @overload
    def __call__(self, inputs: list[Any], **options: Any) -> list[Prediction]: ...

    @overload
    def __call__(self, inputs: Any, **options: Any) -> Any: ...

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """A prediction for one input, a list for a list, a frame or a file, and a stream for a stream.

        The options are those of `predictions`. One bad input whose error goes to `on_error` gives None.
        """
        if is_one_input(inputs, self.engine.kind):
            group = options.pop("groups", None)
            groups: Any = [group] if isinstance(group, str | Real) else group
            return next(self.predictions([inputs], groups=groups, **options), None)
        predictions = self.predictions(inputs, **options)
        return list(predictions) if isinstance(inputs, Sized | os.PathLike) else predictions

    def predictions(
        self,
        inputs: Any,
        *,
        batch_size: int = 32,
        window: int | None = None,
        max_wait: float | None = None,
        groups: Iterable[str | None] | None = None,
        monitor: DriftMonitor | None = None,
        audit: Audit | None = None,
        on_error: OnError | None = None,
        top_k: int | None = TOP_K,
        **policy: Any,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each input, in order.

        Args:
            inputs: Texts, pairs of texts, or images (PIL images, paths, file contents or uint8 arrays). Or a
                DataFrame, a Dataset or the `Path` of a file, with the columns that the run was fitted on.
            batch_size: Rows that run through a block together.
            window: Rows read ahead, to group by length and pool; by default 64 batches, or 1 at batch size 1.
            max_wait: Seconds that a row may wait for its window to fill. A thread then reads the inputs.
            groups: Each row's group, for a run calibrated by group.
            monitor: From `monitor()`. It is shown every row.
            audit: From `audit()`. It is shown every row.
            on_error: Takes a bad row's error, in that row's turn, in place of raising it.
            top_k: How many of the best labels `scores` holds, besides the set's members. None: all.
            policy: Changes to when rows stop, such as `budget=2`, where the run's guarantee allows them.
        """
        if not (on_error is None or callable(on_error)):
            raise EexitError(f"on_error must be a function that takes a bad row's error; got {on_error!r}.")
        if not (audit is None or isinstance(audit, Audit)):
            raise EexitError(f"audit must be what `predictor.audit()` returns; got {audit!r}.")
        scheduler = self.scheduler(batch_size=batch_size, monitor=monitor, top_k=top_k, **policy)
        windows = read_ahead(*as_rows(inputs, groups, self.columns), batch_size, window, max_wait)
        return in_order(scheduler, windows, on_error, audit)

    stream = predictions

    def to_frame(self, inputs: Any, **options: Any) -> "pandas.DataFrame":
        """The predictions as a DataFrame with a column for each field. It keeps a pandas input's index.

        The inputs and options are those of a call. With `on_error`, a bad row keeps its place, and its
        message is in the column `error`.
        """
        with naming_full_install("to_frame"):
            return as_frame(*self.lines(inputs, options), inputs.index if hasattr(inputs, "iloc") else None)

    def to_arrow(self, inputs: Any, **options: Any) -> "pyarrow.Table":
        """`to_frame`'s columns as an Arrow table. Their types are the same whatever the rows are."""
        with naming_full_install("to_arrow"):
            return as_arrow(*self.lines(inputs, options))

    def lines(self, inputs: Any, options: dict[str, Any]) -> tuple[list[Line], list[str]]:
        """The rows and the columns of a table of predictions."""
        if is_one_input(inputs, self.engine.kind):
            inputs, group = [inputs], options.get("groups")
            options["groups"] = [group] if isinstance(group, str | Real) else group
        on_error = options.pop("on_error", None)
        lines = as_lines(partial(self.predictions, inputs, **options), on_error)
        return lines, [*self.answer_columns, *(["error"] if on_error else [])]

    @property
    def answer_columns(self) -> list[str]:
        """The fields of a prediction that this predictor fills, in the order of a table."""
        tested = "out_of_scope" in self.certificate.details
        return [name for name in ANSWER_COLUMNS if tested or name != "out_of_scope"]

    def scheduler(
        self,
        *,
        batch_size: int = 32,
        monitor: DriftMonitor | None = None,
        top_k: int | None = TOP_K,
        **policy: Any,
    ) -> Scheduler:
        """A scheduler that takes rows at any time, and gives each answer as soon as it is ready."""
        check_size("batch size", batch_size)
        if top_k is not None:
            check_size("number of scores, top_k,", top_k)
        if monitor and not hasattr(monitor, "update"):
            raise EexitError(f"monitor must be what `predictor.monitor()` returns; got {monitor!r}.")
        call = Call(self.policy(policy), int(batch_size), monitored=bool(monitor), top_k=top_k and int(top_k))
        return Scheduler(self.engine, call, self.labels, monitor or None, self.count_truncated)

    def as_pipeline(self, **defaults: Any) -> ClassificationPipeline:
        """An object to use in place of transformers' text or image classification pipeline.

        `defaults` hold for every call, as the keywords of `transformers.pipeline` do: `top_k=None`.
        """
        return ClassificationPipeline(self, **defaults)

    def count_truncated(self, count: int) -> None:
        with COUNTING:
            self.truncated += count

    def monitor(self, level: float = LEVEL) -> DriftMonitor:
        """A check of later inputs against the calibration rows, to pass to calls as `monitor`.

        If they are exchangeable, it ever raises its alarm with probability at most `level`.
        """
        return DriftMonitor(self.monitor_scores(), level)

    def audit(
        self,
        share: float = 0.01,
        rows_between_false_alarms: float = ROWS_BETWEEN_FALSE_ALARMS,
        seed: int | None = None,
    ) -> Audit:
        """A check of the promise of agreement on later inputs, to pass to calls as `audit`.

        Args:
            share: Of the rows, each drawn at random, that also go through the full model.
            rows_between_false_alarms: While the promise holds, the mean number of audited rows between two
                alarms is at least this.
            seed: Of the draws.
        """
        if self.agreement is None:
            raise EexitError(
                f"{self.folder} promises no agreement to audit. See `eexit speedup --agreement`."
            )
        detector = DisagreementDetector(self.agreement, rows_between_false_alarms)
        return Audit(self.full_model(), self.labels, self.engine.kind, share, detector, seed)


def in_order(
    scheduler: Scheduler, windows: Iterable[list[Given]], on_error: OnError | None, audit: Audit | None = None
) -> Iterator[Prediction]:
    """Each row's prediction, once those before it are done. A bad row's error comes in its turn."""
    done: dict[int, Prediction | Exception] = {}
    for window in windows:
        values = [value for value, _ in window]
        for row, value in zip(scheduler.add(values, [group for _, group in window]), values, strict=True):
            while row not in done:
                done |= scheduler.step()
            result = done.pop(row)
            if isinstance(result, Prediction):
                if audit:
                    audit.observe([(value, result)])
                yield result
            elif on_error and isinstance(result, EexitError):
                on_error(result)
            else:
                raise result


@dataclass(frozen=True)
class Loading:
    """The options of `load`, as each kind of folder's own loader gets them."""

    engine: str
    device: "str | torch.device"
    backbone: "Backbone | None"
    threads: int


def check_threads(threads: Any) -> None:
    if not isinstance(threads, Integral) or not 0 <= int(threads) <= MOST_THREADS:
        raise EexitError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, or 0 for the default; got {threads!r}."
        )


def load(
    run: str | os.PathLike[str],
    *,
    engine: str | None = None,
    device: "str | torch.device" = "auto",
    backbone: "Backbone | None" = None,
    threads: int = 0,
) -> Predictor:
    """Open a finished run or an export as a predictor, after checking its files against its certificate.

    A language model's is a `LanguageModel`, which also generates.

    Args:
        run: The folder, a `Run`, or "hf://owner/name" with an optional "@revision". A path uses no network.
        engine: One that the run has a threshold for; by default eager. If it cannot run here, eager is used.
        device: Where the model runs; by default a GPU if there is one and the run is calibrated for it.
        backbone: For a run built on a backbone of your own, an instance of it. It receives the run's weights.
        threads: The threads that compute on the CPU; by default one for each core. For a run they are
            torch's, which the whole process shares.
    """
    folder = serving_folder(run)
    kind = KINDS[read_certificate(folder).kind]
    kind.check_options(engine=engine, backbone=backbone, device=str(device) != "cpu" and device)
    check_threads(threads)
    predictor = kind.code("predictor")(folder, Loading(engine or DEFAULT_ENGINE, device, backbone, threads))
    if is_hub_address(run):
        predictor.name = HubAddress.parse(str(run)).repository
    return predictor
