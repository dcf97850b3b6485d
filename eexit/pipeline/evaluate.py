"""Measuring a finished run or an export again."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch

from eexit.data.settings import Data, DataSettings, as_data
from eexit.files import plain
from eexit.models.backbone import Backbone
from eexit.records import Metrics
from eexit.run import DEFAULT_ENGINE, KINDS
from eexit.run.folder import RowHashes, open_run
from eexit.tasks import Request, task_of

logger = logging.getLogger("eexit")


def evaluate(
    run: str | os.PathLike[str],
    data: Data = None,
    *,
    engine: str | None = None,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    **policy: Any,
) -> Metrics:
    """The metrics of a run or an export, on its test role or on `data`. Nothing in its folder changes.

    The result also has "overlap": how many of the rows the run has in each of its other roles. Under
    "certificate" it has the population that the certificate is about, and what was noticed in its data.

    Args:
        run: The folder, or a `Run`.
        data: Other labelled rows to measure on, in any form that `fit` takes.
        engine: One that the run has a threshold for; by default eager.
        device: Where the model runs.
        batch_size: Rows a batch.
        backbone: For a run built on a backbone of your own, an instance of it.
        policy: Changes to when rows stop, such as `budget=2`, and options of the data.
    """
    opened = open_run(run, or_export=True)
    KINDS[opened.kind].check_options(engine=engine, backbone=backbone, device=str(device) != "cpu" and device)
    settings = as_data(data, policy)
    opened.rule.under(policy)  # A policy that cannot be had is refused before any data is read.
    request = Request(
        data=settings,
        engine=engine or DEFAULT_ENGINE,
        device=device,
        batch_size=batch_size,
        backbone=backbone,
    )
    served, evidence = task_of(opened.kind).test_evidence(
        opened, request, own_rows=replace(settings, strange=None) == DataSettings()
    )
    rule = served.rule.under(policy)
    if opened.bounds_under(opened.rule) and not served.bounds_under(rule):
        logger.info("The certificate's error bounds are for the run's own policy and engine, and lapse here.")
    metrics = evidence.measure(rule, served.certificate, opened.settings.delta)
    overlap = overlap_with(opened.hashes, evidence.hashes)
    return Metrics(metrics, overlap=overlap, certificate=plain(opened.certificate.scope))


def overlap_with(run: RowHashes, measured: RowHashes) -> dict[str, int]:
    """How many of the measured test rows the run has in each of its other roles."""
    keys, overlap = measured.keys["test"], {}
    for role in sorted(run.keys.keys() - {"test"}):
        repeated = torch.isin(keys, run.keys[role])
        if role in run.seen and "test" in measured.seen:
            repeated |= torch.isin(measured.seen["test"], run.seen[role])
        overlap[role] = int(repeated.sum())
        if overlap[role]:
            logger.warning("%d of these %d rows are also %s rows of the run.", overlap[role], len(keys), role)
    return overlap
