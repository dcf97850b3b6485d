"""An export's outputs on labelled rows, for calibrating it and for measuring it later."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.data.rows import LabelledRows
from eexit.data.settings import DataSettings
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.metrics.routed import drift_scores
from eexit.models.flops import FlopsModel, with_detectors
from eexit.models.model import MultiExitModel, check_batch_size, chunks, length_batches
from eexit.models.outputs import collect, split_outputs
from eexit.records import Claim, Metrics
from eexit.run.certificate import LOGITS, METRICS, ORIGIN, REFERENCE, read_json
from eexit.run.folder import Origin, Run, open_run
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.serving.engines.onnx import ExportedPredictor, OnnxEngine, at_lengths
from eexit.tasks import Evidence, Request, Task
from eexit.tasks.classification.out_of_scope import unseen_examples
from eexit.tasks.classification.reference import with_answers, with_reference
from eexit.tasks.classification.rows import StoredRoles, other_rows

logger = logging.getLogger("eexit")


def staged_logits(
    engine: OnnxEngine, schedule: Sequence[int], n_exits: int, inputs: Sequence[Input], batch_size: int
) -> Tensor:
    """[rows, exits, labels], with one more column for the strangeness if the stages measure it.

    An exit that is not scheduled has no graph, and repeats the next one's logits.
    """
    following = torch.searchsorted(torch.tensor(schedule), torch.arange(n_exits)).clamp(max=len(schedule) - 1)
    return torch.from_numpy(engine.outputs(inputs, batch_size))[:, following]


def path_costs(costs: Costs, schedule: Sequence[int]) -> Costs:
    """A model's costs, with those of the float32 step if the schedule goes on after its last exit."""
    costs = costs.under(schedule)
    return costs.with_second_pass() if schedule[-1] == len(costs.depths) else costs


def scheduled_only(metrics: Metrics, schedule: Sequence[int]) -> Metrics:
    """Without the figures by exit of those that were never computed."""
    by_exit = [name for name in metrics if name.endswith("_by_exit")]
    blanked = {
        name: [value if index in schedule else None for index, value in enumerate(metrics[name])]
        for name in by_exit
    }
    return Metrics(metrics | blanked)


def write_reference(
    folder: Path,
    model: MultiExitModel,
    longest: int | None,
    schedule: Sequence[int],
    calibration: ExitOutputs,
) -> None:
    """Write what monitoring and measuring an export need: calibration scores, and FLOPs by length."""
    longest = longest or (1 if model.kind == "image" else 3)  # Where texts are not cut, see `at_lengths`.
    costs = with_detectors(FlopsModel(model).costs(torch.arange(longest + 1).clamp(min=1)), model)
    costs = path_costs(costs, schedule)
    arrays: dict[str, Any] = {
        "monitor_scores": drift_scores(calibration, schedule[:1]),
        "drift_scores": drift_scores(calibration),
        "backbone_costs": costs.backbone.numpy(),
        "full_costs": costs.full.numpy(),
        "head_costs": costs.heads.numpy(),
        "depths": costs.depths,
        "n_blocks": costs.n_blocks,
    }
    if costs.first_pass:
        arrays["first_pass"] = True
    if costs.row_heads is not None:
        arrays["row_head_costs"] = costs.row_heads.numpy()
    np.savez(folder / REFERENCE, **arrays)


def costs_of(engine: OnnxEngine, schedule: Sequence[int], lengths: list[int]) -> Costs:
    """The FLOPs of rows of these lengths.

    An export of format 1 has none, so there an exit costs its depth.
    """
    if not engine.reference:
        depths = [engine.depths[bisect_left(schedule, index)] for index in range(schedule[-1] + 1)]
        return Costs.cumulative(depths, depths)
    stored = engine.reference

    def by_row(name: str) -> Tensor:
        return torch.from_numpy(at_lengths(stored[name], lengths))

    depths_and_blocks = tuple(stored["depths"].tolist()), int(stored["n_blocks"])
    return Costs(
        *depths_and_blocks,
        by_row("backbone_costs"),
        torch.from_numpy(stored["head_costs"]),
        by_row("full_costs"),
        row_heads=by_row("row_head_costs") if "row_head_costs" in stored else None,
        first_pass="first_pass" in stored,
    )


@dataclass(frozen=True, kw_only=True)
class ExportEvidence(Evidence):
    """An export has no calibration logits, only their scores."""

    scores: np.ndarray | None

    def reference(self) -> np.ndarray | None:
        return self.scores

    def measure(self, rule: Rule, claim: Claim, delta: float) -> Metrics:
        return scheduled_only(super().measure(rule, claim, delta), rule.schedule)


class ExportedClassification(Task):
    """An export is measured as a run is. It is never fitted or recalibrated."""

    def test_evidence(self, run: Run, request: Request, own_rows: bool) -> tuple[Run, Evidence]:
        announce(torch.device("cpu"))
        check_batch_size(request.batch_size)
        rows = source_test_rows(run) if own_rows else other_rows(run, request.data)
        engine = ExportedPredictor(run.folder, torch.get_num_threads(), request.backbone).engine
        schedule = run.rule.schedule
        outputs_of = partial(export_outputs, engine, schedule, request.batch_size)
        test = outputs_of(rows, "test")
        if run.rule.follows_model and not own_rows:
            rows = with_source_answers(
                run, rows, test.gather(lambda chunk: chunk.logits[:, -1]), request.batch_size
            )
            test = replace(test, labels=rows.labels, truths=rows.truths)
        strange = unseen_examples(run, request.data)
        return run, ExportEvidence(
            outputs={"test": test},
            label_names=run.label_names,
            arithmetic=run.certificate,
            scores=engine.reference.get("drift_scores"),
            strange=outputs_of(strange, "strange") if strange else None,
        )


def export_outputs(
    engine: OnnxEngine, schedule: Sequence[int], batch_size: int, rows: LabelledRows, name: str
) -> ExitOutputs:
    lengths = [length for part in chunks(rows.inputs) for length in engine.lengths(engine.tokenised(part))]
    costs = costs_of(engine, schedule, lengths)

    def compute(batch: Tensor) -> Tensor:
        inputs = [rows.inputs[row] for row in batch.tolist()]
        return staged_logits(engine, schedule, len(costs.depths), inputs, batch_size)

    outputs = collect(compute, length_batches(torch.tensor(lengths), batch_size), name)
    logits, strangeness = split_outputs(outputs, engine.measures_strangeness)
    known = Rows(rows.keys, rows.groups, strangeness)
    return ExitOutputs(
        f"The logits of the {name} rows",
        logits,
        rows.labels,
        known,
        costs,
        marks=rows.marks,
        truths=rows.truths,
    )


def with_source_answers(export: Run, rows: LabelledRows, last_step: Tensor, batch_size: int) -> LabelledRows:
    """The rows labelled by the reference model, or if its run is gone, by the export's float32 step."""
    try:
        source = source_run(export)[0]
    except EexitError:
        logger.warning(
            "The exported run cannot be found, so agreement is measured with the export's own last step."
        )
        return with_answers(rows, last_step)
    return with_reference(load_model(source, "cpu"), rows, "test", batch_size)


def source_test_rows(export: Run) -> LabelledRows:
    source, options = source_run(export)
    stored = read_outputs(source.folder / LOGITS)[0]
    return StoredRoles(source, stored, DataSettings(**options["data"])).role("test")


def source_run(export: Run) -> tuple[Run, dict[str, Any]]:
    """The run that an export was made from, if that is still where it was, and the export's options."""
    try:
        options = Origin.model_validate(read_json(export.folder / ORIGIN)).options
        source = open_run(options["run"])
    except (EexitError, OSError) as error:
        raise EexitError(
            f"{export.folder} holds no rows, and the run that it was made from cannot be found. Give "
            f"labelled rows with --data.path. Its {METRICS} has the figures from when it was made."
        ) from error
    if source.certificate.fingerprints["certificate"] != export.description["run"]:
        raise EexitError(
            f"{source.folder} is no longer the run that was exported. Give rows with --data.path."
        )
    return source, options
