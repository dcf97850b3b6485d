"""What goes to Weights & Biases beyond the logged scalars."""

import logging
import os
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from eexit.errors import EexitError
from eexit.files import write_text
from eexit.run.certificate import (
    CERTIFICATE,
    CONFIG,
    DIAGNOSTICS,
    FINGERPRINTED,
    LOGS,
    METRICS,
    PUBLISHED,
    REPORT,
    read_json,
)
from eexit.run.folder import Run
from eexit.training.launchers import abandon_wandb, raised_in_wandb


def wandb_loggers(loggers: Iterable[Logger]) -> list[WandbLogger]:
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def keep_wandb_id(loggers: Sequence[Logger], folder: Path) -> None:
    """Give W&B an id that the folder keeps, so that a resumed fit continues its W&B run."""
    path = folder / LOGS / "wandb_id.txt"
    for logger in wandb_loggers(loggers):
        if logger.version is None and "WANDB_RUN_ID" not in os.environ:
            if not path.exists():
                write_text(path, uuid.uuid4().hex[:12])
            logger._wandb_init["id"] = path.read_text(encoding="utf-8").strip()  # It has no setter.


def start_tracking(loggers: Sequence[Logger], config: dict[str, Any]) -> None:
    """Start W&B now, so that a missing login fails before training."""
    for logger in wandb_loggers(loggers):
        import wandb

        try:
            _ = logger.experiment
        except wandb.Error as error:
            raise EexitError(
                f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
    for any_logger in loggers:
        any_logger.log_hyperparams(config)


def log_exit_histogram(
    loggers: Iterable[Logger], name: str, depths: Sequence[int], counts: Sequence[int]
) -> None:
    for logger in wandb_loggers(loggers):
        import wandb

        edges = [depths[0] - 0.5, *(depth + 0.5 for depth in depths)]
        logger.experiment.log({name: wandb.Histogram(np_histogram=(list(counts), edges))})


def publish(loggers: Sequence[Logger], run: Run, finish: bool = True) -> None:
    """Upload the run, and with `finish` end W&B's. The run is saved by now, so a failure costs it nothing."""
    try:
        upload(loggers, run)
        for logger in wandb_loggers(loggers) if finish else ():
            logger.experiment.finish()
    except Exception as error:
        if not raised_in_wandb(error):
            raise
        abandon_wandb()
        logging.getLogger("eexit").warning("The run is saved, but W&B did not get all of it: %r", error)


def upload(loggers: Sequence[Logger], run: Run) -> None:
    """Put the certificate and the test metrics in the summary, and the run in an artifact."""
    metrics = run.metrics
    if metrics["n_test"]:
        log_exit_histogram(loggers, "test/exits", metrics["exit_depths"], metrics["exit_counts"])
    for logger in wandb_loggers(loggers):
        import wandb

        tracked = logger.experiment
        tracked.summary.update({"certificate": read_json(run.folder / CERTIFICATE), "test": metrics})
        artifact = wandb.Artifact(f"eexit-run-{tracked.id}", type="model")
        for name in (CERTIFICATE, CONFIG, DIAGNOSTICS, METRICS, PUBLISHED, REPORT, *FINGERPRINTED):
            if (run.folder / name).exists():
                artifact.add_file(str(run.folder / name))
        tracked.log_artifact(artifact)
