"""A run as ONNX stages, with a threshold of their own from the run's calibration rows."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs
from eexit.data.settings import DataSettings
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.files import to_json, write_text
from eexit.inputs import Input, probe_inputs
from eexit.jobs.add_engines import SameRows, check_is_classifier
from eexit.jobs.engine_outputs import EngineOutputs
from eexit.portable.predictor import ExportedPredictor
from eexit.portable.stages import Stages
from eexit.run.certificate import Certificate
from eexit.run.folder import METRICS, open_run
from eexit.run.sealing import MANIFEST, write_sealed
from eexit.runtime.export.rules import CHECKED_ROWS, add_rule, check_exportable
from eexit.runtime.export.stages import write_stages
from eexit.runtime.loading import load_model, read_columns
from eexit.runtime.outputs import exit_outputs

logger = logging.getLogger("eexit")


def export(
    run: str | Path,
    out: str | Path,
    *,
    int8: bool = False,
    data: DataSettings | None = None,
    batch_size: int = 32,
) -> ExportedPredictor:
    """Write a folder that `eexit.load` opens without torch. It appears whole or not at all.

    Args:
        run: A finished classification run whose data can still be read.
        out: A new or empty folder.
        int8: Compute the blocks' linear layers in int8.
        data: Where the run's data is now, if it has moved.
        batch_size: Rows in one forward pass.
    """
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise EexitError(f"--out {out} is in use. Name a new folder.")
    announce(torch.device("cpu"))
    opened = open_run(run)
    check_is_classifier(opened)
    check_exportable(opened.rule)
    same = SameRows(opened, load_model(opened, "cpu"), data)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        (draft := Path(scratch, "export")).mkdir()
        write_export(draft, same, int8, batch_size)
        draft.replace(folder)
    return ExportedPredictor(folder)


def write_export(folder: Path, same: SameRows, int8: bool, batch_size: int) -> None:
    run, schedule = same.run, same.method.schedule
    logger.info("Writing %d stages.", len(schedule))
    manifest = write_stages(folder, same.model, schedule, int8)
    outputs = staged_outputs(Stages(folder, manifest, torch.get_num_threads()), same, int8, batch_size)
    calibrated, checked = (
        same.calibrate(outputs),
        next(iter(outputs.outputs["calibration"].logits.split(CHECKED_ROWS))),
    )
    manifest |= add_rule(folder, manifest, calibrated.rule.rule, checked)
    described: dict[str, Any] = {
        "labels": list(run.label_names),
        "threshold": calibrated.claim.threshold,
        "columns": asdict(read_columns(run)),
        "probe_logits": outputs.probe_logits,
        "run": run.certificate.fingerprints["certificate"],
    }
    write_text(folder / MANIFEST, to_json(described | manifest))
    certificate = Certificate(**dict(calibrated.claim), **dict(same.scope))
    write_sealed(folder, certificate.model_dump(), sorted(file.name for file in folder.iterdir()))
    write_text(folder / METRICS, to_json(scheduled_only(calibrated.metrics, schedule)))


def staged_outputs(stages: Stages, same: SameRows, int8: bool, batch_size: int) -> EngineOutputs:
    """An exit that is not scheduled has no graph. No rule reads it, and it repeats the next one's logits."""
    schedule = torch.tensor(same.method.schedule)
    following = torch.searchsorted(schedule, torch.arange(len(same.model.depths))).clamp(
        max=len(schedule) - 1
    )

    def logits(inputs: Sequence[Input]) -> Tensor:
        return torch.from_numpy(stages.logits(inputs, batch_size))[:, following]

    def outputs(role: str) -> ExitOutputs:
        found = exit_outputs(same.model, same.rows[role], role, batch_size, engine=logits)
        return replace(found, costs=same.stored[role].costs)

    probe = stages.logits(probe_inputs(same.model.kind), 1).tolist()
    name, precision = ("onnx-int8", "int8") if int8 else ("onnx", "float32")
    return EngineOutputs(name, precision, "cpu", {role: outputs(role) for role in same.rows}, probe)


def scheduled_only(metrics: dict[str, Any], schedule: Sequence[int]) -> dict[str, Any]:
    """Without the figures by exit of those that were never computed."""
    by_exit = [name for name in metrics if name.endswith("_by_exit")]
    return metrics | {
        name: [value if index in schedule else None for index, value in enumerate(metrics[name])]
        for name in by_exit
    }
