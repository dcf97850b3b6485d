"""The certified predictor of an exported folder."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from eexit.data.rows import Columns
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.portable.stages import Stages, select
from eexit.portable.streams import OnError, Prediction, ReadAhead, Streaming, answers, read_ahead
from eexit.preprocessing import Arrays
from eexit.run.sealing import MANIFEST, check_files, read_json, read_sealed

logger = logging.getLogger("eexit")

START = "start.npz"
TOLERANCES = {"float32": 2e-3, "int8": 5e-2}
"""How far the probe logits may move, as a share of the largest. Rounding to int8 magnifies any change."""


class ExportedGraphs(Streaming):
    """The manifest's stages, with the rule inside them."""

    def __init__(self, folder: Path, manifest: dict[str, Any], threads: int = 0) -> None:
        self.manifest, self.labels, self.stages = (
            manifest,
            manifest["labels"],
            Stages(folder, manifest, threads),
        )
        with np.load(folder / START) as stored:
            self.starts = dict(stored)
            """The rule's first state: a row for each calibrated group, then one for any other row."""
        self.groups = {name: place for place, name in enumerate(manifest["groups"] or ())}
        self.unknown_groups: set[str] = set()
        self.truncated = 0
        """How many texts so far were cut to the model's length."""

    def stream(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = 32,
        window: int | None = None,
        max_wait: float | None = None,
        groups: Iterable[str | None] | None = None,
        budget: int | None = None,
        on_error: OnError | None = None,
        **others: Any,
    ) -> Iterator[Prediction]:
        """As `eexit.Predictor.stream`. Of the policy, only the budget can change."""
        if given := [name for name, value in others.items() if value is not None]:
            raise EexitError(f"An export does not take {given[0]}. Use the run that it was made from.")
        windows = read_ahead(inputs, groups, batch_size, window, max_wait)
        predict = partial(self.predict, batch_size=batch_size, budget=self.budget(budget))
        return answers(windows, self.manifest["kind"], predict, on_error)

    def budget(self, wanted: int | None) -> int:
        own = self.manifest["budget"]
        if wanted is None or wanted == own:
            return own or 1
        if not self.manifest["free_budget"]:
            raise EexitError(
                "This export is calibrated for its own stopping policy, so budget cannot change. "
                "Export a run of --method pathwise with no --policy."
            )
        if isinstance(wanted, bool) or not isinstance(wanted, Integral) or not 1 <= wanted < 2**31:
            raise EexitError(f"The budget must be a whole number from 1 to {2**31 - 1}; got {wanted!r}.")
        return wanted

    def start(self, n_rows: int, groups: list[str] | None, budget: int) -> Arrays:
        places = np.full(n_rows, -1)
        if self.manifest["groups"] is not None:
            if groups is None:
                raise EexitError("This export is calibrated by group, so each row needs its group.")
            for name in sorted(set(groups) - self.groups.keys() - self.unknown_groups):
                logger.warning("No calibration row is in group %r, so its rows get every label.", name)
                self.unknown_groups.add(name)
            places = np.array([self.groups.get(name, -1) for name in groups])
        return select(self.starts, places) | {"budget": np.full(n_rows, budget, dtype=np.int32)}

    def predict(self, rows: ReadAhead, batch_size: int, budget: int) -> list[Prediction]:
        start, predictions = self.start(len(rows.inputs), rows.groups, budget), {}
        tokens = self.stages.tokenised(rows.inputs)
        for part in self.stages.run(tokens, batch_size, start, rows.first_row):
            for row, members, label in zip(part.rows.tolist(), part.sets, part.labels, strict=True):
                names = [self.labels[member] for member in members.nonzero()[0]]
                predictions[row] = Prediction(names, self.labels[label], part.depth)
        self.truncated += self.stages.count_truncated(tokens)
        return [predictions[row] for row in range(len(rows.inputs))]

    def logits(self, inputs: Any, batch_size: int = 32) -> Any:
        """[rows, stages, labels]: every stage, with its set test, for every row."""
        start = self.start(len(inputs), [next(iter(self.groups), "")] * len(inputs), 1)
        return self.stages.logits(inputs, batch_size, start)


class ExportedPredictor(ExportedGraphs):
    """It checks the folder against its certificate, whose fields are the attributes of `certificate`."""

    def __init__(self, folder: Path, threads: int = 0) -> None:
        self.certificate = SimpleNamespace(**read_sealed(folder))
        fingerprints = self.certificate.fingerprints
        check_files(folder, fingerprints, sorted({MANIFEST, *fingerprints} - {"certificate"}))
        super().__init__(folder, read_json(folder / MANIFEST), threads)
        self.check_probe()
        if not self.certificate.certified:
            logger.warning("%s is not certified. %s", folder, self.certificate.statement)
        logger.info("Engine: %s, in %s on cpu.", self.certificate.engine, self.certificate.precision)

    @property
    def columns(self) -> Columns:
        return Columns(**self.manifest["columns"] | {"inputs": tuple(self.manifest["columns"]["inputs"])})

    def check_probe(self) -> None:
        expected = np.array(self.manifest["probe_logits"])
        gap = np.abs(self.logits(probe_inputs(self.manifest["kind"])) - expected).max()
        if not gap <= TOLERANCES[self.certificate.precision] * (1 + np.abs(expected).max()):
            raise EexitError(
                f"The export's logits differ by up to {gap:.3g} from those that it was calibrated on. The "
                "processor or the libraries have changed, so the certificate is void. Export it again here."
            )
