"""The calls that take any kind of folder: a classifier's run, a language model's, or an export.

Each kind's code is imported only when it is needed, so that an export opens without torch.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eexit.errors import EexitError
from eexit.run.sealing import is_export

if TYPE_CHECKING:
    import torch

    from eexit.data.settings import DataSettings
    from eexit.models import Backbone
    from eexit.run.folder import Run


def load(
    run: str | Path,
    *,
    engine: str | None = None,
    device: str | torch.device = "auto",
    backbone: Backbone | None = None,
    threads: int = 0,
) -> Any:
    """Open a finished run or an export as a predictor, after checking its files against its certificate.

    Args:
        run: The folder.
        engine: One that the run has a threshold for; by default eager. If it cannot run here, eager is used.
        device: Where the model runs; by default a GPU if there is one and the run is calibrated for it.
        backbone: For a run built on a backbone of your own, an instance of it. It receives the run's weights.
        threads: For an export, the threads of each graph; by default one for each core.
    """
    if is_export(folder := Path(run).expanduser()):
        from eexit.portable.predictor import ExportedPredictor

        elsewhere = str(device) not in ("auto", "cpu")
        refuse("An export", engine=engine, backbone=backbone, device=device if elsewhere else None)
        logging.getLogger("eexit").info("Device: cpu.")  # `announce` needs torch.
        return ExportedPredictor(folder, threads)
    refuse("A run", threads=threads or None)
    opened, is_language = open_any(run, engine=engine, backbone=backbone)
    if is_language:
        from eexit.runtime.language import LanguageModel

        return LanguageModel(opened, device)
    from eexit.runtime.predictor import load_predictor

    return load_predictor(opened, engine or "eager", announced_device(opened, device, engine), backbone)


def evaluate(
    run: str | Path,
    data: DataSettings | None = None,
    *,
    engine: str | None = None,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    **policy: Any,
) -> dict[str, Any]:
    """The run's metrics on its test role, or on `data`. Nothing in the run folder changes.

    The result also has "overlap": how many of the rows the run has in each of its other roles.

    Args:
        run: The run folder.
        data: Other labelled rows to measure on.
        engine: One that the run has a threshold for; by default eager.
        device: Where the model runs.
        batch_size: Rows a batch.
        backbone: For a run built on a backbone of your own, an instance of it.
        policy: Changes to when rows stop, such as `budget=2`.
    """
    opened, is_language = open_any(run, engine=engine, backbone=backbone)
    target = announced_device(opened, device, engine)
    options: dict[str, Any] = policy | {"device": str(target), "batch_size": batch_size}
    if is_language:
        from eexit.jobs.language.evaluate import evaluate_language_model

        return evaluate_language_model(opened, data, **options)
    from eexit.jobs.evaluate import evaluate_classifier

    return evaluate_classifier(opened, data, engine=engine or "eager", backbone=backbone, **options)


def recalibrate(
    run: str | Path,
    data: DataSettings | str | Path,
    out: str | Path,
    *,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    engines: Sequence[str] | None = None,
    cpu_threshold: bool = True,
    examples: int | None = None,
    generation: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Write a self-contained run with the same model and design rows, calibrated on `data`.

    Args:
        run: A finished run that holds a model.
        data: The fresh rows. The new run has a test role only if `data.test` names one.
        out: The new run folder.
        device: Where the model runs.
        batch_size: Rows in one forward pass.
        backbone: The run's backbone, if it was built on one of your own.
        engines: Those to calibrate besides eager; by default the run's.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        examples: How many test rows report.html shows.
        generation: For a language model, changes to its `GenerationSettings`.
        options: Changes to the run's method settings, such as `alpha=0.05`.
    """
    from eexit.data.settings import DataSettings
    from eexit.run.folder import check_out

    check_out(Path(out).expanduser())
    opened, is_language = open_any(run, engines=engines or None, backbone=backbone)
    if not opened.has_model:
        raise EexitError(
            f"{run} was certified from logits, so it has no model. Use `eexit certify --logits`."
        )
    data = data if isinstance(data, DataSettings) else DataSettings(path=str(data))
    options |= {"device": device, "batch_size": batch_size} | (
        {} if examples is None else {"examples": examples}
    )
    if is_language:
        from eexit.jobs.language.recalibrate import recalibrate_language_model

        return recalibrate_language_model(opened, data, out, generation=generation, **options)
    from eexit.jobs.recalibrate import recalibrate_classifier

    refuse("A classifier", generation=generation or None)
    return recalibrate_classifier(
        opened, data, out, backbone=backbone, engines=engines, cpu_threshold=cpu_threshold, **options
    )


def announced_device(run: Run, device: str | torch.device, engine: str | None) -> torch.device:
    """Choose where the run is served, and say so."""
    from eexit.devices import announce
    from eexit.runtime.engines.choice import serving_device

    target = serving_device(run, device if run.has_model else "cpu", engine or "eager")
    announce(target)
    return target


def open_any(run: str | Path, **classifier_only: Any) -> tuple[Run, bool]:
    """The run, and whether it holds a language model."""
    from eexit.run.folder import open_run
    from eexit.runtime.decoder_loading import is_language_run

    opened = open_run(run)
    if is_language := is_language_run(opened):
        refuse(
            "A language model", **{name: value for name, value in classifier_only.items() if value != "eager"}
        )
    return opened, is_language


def refuse(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise EexitError(f"{kind} does not take the option {given[0]}. Leave it out.")
