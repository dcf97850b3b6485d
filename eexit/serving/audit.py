"""The audit of a promise of agreement: some served rows also go through the full model. It needs no torch."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eexit.conformal.exchangeability import DisagreementDetector
from eexit.errors import EexitError
from eexit.inputs import Input, InputKind
from eexit.serving.rows import Prediction, as_input, is_blank

logger = logging.getLogger("eexit")

ROWS_AT_ONCE = 8

Reference = Callable[[Sequence[Input]], ArrayLike]
"""Gives the full model's logits [rows, labels]."""


class Audit:
    """Compares a random share of the served labels with the full model's. `Predictor.audit` makes one.

    Each row is drawn on its own, by a coin that sees neither the row nor the load. Threads may share it.

    Attributes:
        rows: How many were audited.
        disagreements: How many of those had another label than the full model's.
        alarms: How often the detector found the agreement below the promise. It starts again each time.
    """

    def __init__(
        self,
        reference: Reference,
        labels: Sequence[str],
        kind: InputKind,
        share: float,
        detector: DisagreementDetector,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(share, int | float | np.floating) and 0 < share <= 1):
            raise EexitError(f"The audit's share must be above 0 and at most 1, such as 0.01; got {share!r}.")
        self.reference = reference
        self.labels = labels
        self.kind = kind
        self.share = share
        self.detector = detector
        self.random = np.random.default_rng(seed)
        self.lock = threading.Lock()
        self.rows = 0
        self.disagreements = 0
        self.alarms = 0

    @property
    def alarm(self) -> bool:
        return self.alarms > 0

    def observe(self, served: Sequence[tuple[Any, Prediction]]) -> None:
        """Take inputs with their predictions, in the order of arrival. The promise is about no blank text."""
        with self.lock:
            drawn = np.flatnonzero(self.random.random(len(served)) < self.share).tolist()
            rows = [(as_input(served[place][0], self.kind, place), served[place][1].label) for place in drawn]
            rows = [(value, label) for value, label in rows if not is_blank(value)]
            for first in range(0, len(rows), ROWS_AT_ONCE):
                inputs, labels = zip(*rows[first : first + ROWS_AT_ONCE], strict=True)
                full = np.asarray(self.reference(inputs)).argmax(-1)
                self.record(
                    [self.labels[number] != label for number, label in zip(full, labels, strict=True)]
                )

    def record(self, differs: Sequence[bool]) -> None:
        self.rows += len(differs)
        self.disagreements += sum(differs)
        if alarms := len(self.detector.update(differs)):
            self.alarms += alarms
            logger.warning(
                "The audit finds that agreement with the full model has fallen below the promised %g. "
                "In all, %d of %d audited rows differ. Recalibrate on recent rows with `eexit certify`.",
                self.detector.agreement,
                self.disagreements,
                self.rows,
            )
