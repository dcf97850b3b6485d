"""Measuring a finished run again."""

import logging
from typing import Any

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import with_all_rows
from eexit.data.roles import load_fresh
from eexit.data.rows import LabelledRows
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.files import plain
from eexit.jobs.own_rows import OwnRows
from eexit.jobs.scope import main_rows
from eexit.metrics.exchangeability import measure_and_check
from eexit.models import Backbone
from eexit.run.folder import LOGITS, Run
from eexit.run.logits import read_outputs
from eexit.runtime.engines import GENERAL
from eexit.runtime.engines.choice import start_engine
from eexit.runtime.loading import read_columns, rule_under
from eexit.runtime.outputs import exit_outputs, report_truncated

logger = logging.getLogger("eexit")


def evaluate_classifier(
    run: Run,
    data: DataSettings | None = None,
    *,
    engine: str = GENERAL,
    device: str = "auto",
    batch_size: int = 32,
    backbone: Backbone | None = None,
    **policy: Any,
) -> dict[str, Any]:
    """`eexit.evaluate` describes the arguments."""
    rule_under(run, policy)  # A policy that cannot be had is refused before any data is read.
    stored, _ = read_outputs(run.folder / LOGITS)
    rows = own_test_rows(run, stored, needed=engine != GENERAL) if data is None else other_rows(run, data)
    if rows is None:
        served, outputs = run, stored_test_outputs(run, stored)
    else:
        served, started = start_engine(run, engine, device, backbone)
        report_truncated(started.model.count_truncated(rows.inputs), "test")
        outputs = exit_outputs(started.model, rows, "test", batch_size, engine=started.logits)
    rule = rule_under(served, policy)
    if run.bounds_under(run.rule) and not served.bounds_under(rule):
        logger.info("The certificate's error bounds are for the run's own policy and engine, and lapse here.")
    keys, seen, overlap = outputs.main.rows.keys, run.seen_by_role(), dict[str, int]()
    own_seen = started.model.input_keys(main_rows(rows).inputs) if rows is not None and seen else None
    for role, others in sorted(run.keys_by_role().items()):
        repeated = torch.isin(keys, others)
        if own_seen is not None and role in seen:
            repeated |= torch.isin(own_seen, seen[role])
        overlap |= {} if role == "test" else {role: int(repeated.sum())}
    for role, count in overlap.items():
        if count:
            logger.warning("%d of these %d rows are also %s rows of the run.", count, len(keys), role)
    metrics = measure_and_check(rule, served.certificate, stored["calibration"], outputs)
    return metrics | {"overlap": overlap, "certificate": plain(run.certificate.scope)}


def other_rows(run: Run, data: DataSettings) -> LabelledRows:
    roles = load_fresh(data, run.label_names, read_columns(run), ["test"])
    rows = roles.rows["test"]
    logger.info("%s", "\n".join([f"Measuring on {len(rows)} rows of {rows.origin}.", *roles.notices]))
    return with_all_rows(rows, roles.test_by_row)


def own_test_rows(run: Run, stored: dict[str, ExitOutputs], needed: bool) -> LabelledRows | None:
    """The test rows from where the run found them, or None if the stored logits must and can stand in."""
    if not needed and not (run.has_model and "test" in stored):
        return None
    try:
        return OwnRows(run, stored).role("test")
    except EexitError as error:
        if needed:
            raise
        logger.warning("Using the stored test logits. %s", error)
        return None


def stored_test_outputs(run: Run, outputs: dict[str, ExitOutputs]) -> ExitOutputs:
    if "test" not in outputs:
        raise EexitError(f"{run.folder} has no test rows." + " Give some with --data.path." * run.has_model)
    return outputs["test"]
