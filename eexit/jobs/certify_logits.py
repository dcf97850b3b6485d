"""A certificate and metrics for any multi-exit model, from its logits."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eexit.data.settings import DataSettings
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.jobs.certification import Origin, assess, check_outputs, write_config
from eexit.jobs.scope import scope_of_logits
from eexit.methods.settings import MethodSettings
from eexit.run import folder as run_folder
from eexit.run.certificate import Scope
from eexit.run.logits import Source, read_outputs, read_scope
from eexit.run.screening import screen
from eexit.run.sealing import CERTIFICATE

logger = logging.getLogger("eexit")


def certify_logits(
    logits: Source,
    out: str | Path,
    settings: MethodSettings | None = None,
    *,
    repeats: str = "unknown",
    **options: Any,
) -> run_folder.Run:
    """Design, calibrate and measure, then write a run folder. Input that is refused writes nothing.

    Args:
        logits: An .npz file, or a mapping of the same arrays.
        out: The run folder.
        settings: What to certify.
        repeats: What rows that repeat are: traffic, copies or unknown, as in `DataSettings`.
        options: Changes to `settings`, such as `alpha=0.05` or `score={"kind": "aps"}`.
    """
    folder, settings = Path(out).expanduser(), (settings or MethodSettings()).updated(**options)
    path = None if isinstance(logits, Mapping) else Path(logits).expanduser().resolve()
    run_folder.check_out(folder)
    DataSettings(repeats=repeats)  # type: ignore[arg-type]
    if path == (folder / run_folder.LOGITS).resolve():
        raise EexitError(f"--out {folder} would overwrite {logits}. Name a new folder.")
    announce(choose_device("cpu"))
    outputs, label_names = read_outputs(path or logits)
    check_outputs(settings, outputs)
    sizes = ", ".join(f"{len(rows):,} {role}" for role, rows in outputs.items())
    logger.info(
        "Logits of %d exits and %d labels. Rows: %s.", *outputs["calibration"].logits.shape[1:], sizes
    )
    screen(outputs, refuse_repeats=repeats != "traffic" and not read_scope(path or logits))
    scope = read_scope(path or logits)
    if scope is None or repeats not in ("unknown", scope.repeats):
        dealt = {role: rows.main for role, rows in outputs.items()}
        outputs, scope = scope_of_logits(dealt, repeats, settings.alpha, scope or scope_beside(path))
    precision = str(next(outputs["calibration"].logits.split(1)).dtype).removeprefix("torch.")
    assessment = assess(settings, outputs, label_names, Origin("external", precision, scope=scope))
    with run_folder.sole_writer(folder):
        run_folder.begin(folder)
        write_config(folder, settings, logits=str(path or (folder / run_folder.LOGITS).resolve()))
        return assessment.save(folder)


def scope_beside(path: Path | None) -> Scope:
    """A logits file of format 1 has no scope of its own, but the certificate that lies beside it has."""
    if path is None or path.name != run_folder.LOGITS or not (path.parent / CERTIFICATE).exists():
        return Scope()
    return run_folder.read_certificate(path.parent).scope
