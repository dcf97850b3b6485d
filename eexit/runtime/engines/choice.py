"""Starting an engine with the threshold that was calibrated for it, and no other."""

import logging

import torch

from eexit.devices import choose_device
from eexit.errors import EexitError
from eexit.methods.stochastic import StochasticRule
from eexit.models import Backbone
from eexit.run.certificate import engine_key
from eexit.run.folder import Run
from eexit.runtime.decoder_loading import is_language_run
from eexit.runtime.engines import GENERAL, Engine, engine_type
from eexit.runtime.loading import load_model, read_description

logger = logging.getLogger("eexit")


def serving_device(run: Run, device: str | torch.device, name: str = GENERAL) -> torch.device:
    """The device to run on. "auto" gives way to the CPU if only that has a threshold for the engine."""
    best = choose_device(device)
    if device != "auto":
        return best
    if engine_type(name).unavailable(best, run.rule):
        name = GENERAL
    if run.served_by(engine_key(name, best.type)) or not run.served_by(engine_key(name, "cpu")):
        return best
    logger.warning("Using the CPU: the run has no threshold for %s. %s", best.type, remedy(run, name, best))
    return torch.device("cpu")


def remedy(run: Run, name: str, device: torch.device) -> str:
    """How to get a threshold for this engine and device."""
    if is_language_run(run):
        return f"`eexit certify RUN --data.path PATH --device {device.type} --out NEW` makes one."
    if isinstance(run.rule, StochasticRule):
        command = f"eexit bound FITTED_RUN --trainer '{{accelerator: {device.type}}}' --out NEW"
        return f"`{command}` makes one, for the {GENERAL} engine."
    command = f"eexit certify RUN --engines '[{name}]' --device {device.type} --out NEW"
    return f"`{command}` adds one, from the same calibration rows."


def choose_engine(run: Run, name: str, device: str | torch.device) -> tuple[Run, torch.device]:
    """The run as the engine serves it. One that cannot run here gives way to the general engine."""
    target = serving_device(run, device, name)
    if reason := engine_type(name).unavailable(target, run.rule):
        logger.warning(
            "The %s engine cannot run, since %s. Using %s, with its own threshold.", name, reason, GENERAL
        )
        name = GENERAL
    if served := run.served_by(engine_key(name, target.type)):
        return served, target
    keys = ", ".join(claim.key for claim in (run.certificate, *run.certificate.engines))
    raise EexitError(
        f"{run.folder} has no threshold for the {name} engine on {target.type}, only for {keys}. "
        + remedy(run, name, target)
    )


def start_engine(
    run: Run,
    name: str,
    device: str | torch.device,
    backbone: Backbone | None = None,
    scheduled_only: bool = False,
) -> tuple[Run, Engine]:
    """With `scheduled_only`, the blocks after the rule's last exit are never loaded."""
    read_description(run)
    served, target = choose_engine(run, name, device)
    claim, n_exits = served.certificate, served.rule.schedule[-1] + 1 if scheduled_only else None
    engine = engine_type(claim.engine)(load_model(run, target, backbone, n_exits), served.rule)
    if claim.key in run.engines:
        check_probe(engine, torch.tensor(run.engines[claim.key].probe_logits))
    logger.info("Engine: %s, in %s on %s.", claim.engine, claim.precision, target)
    return served, engine


def check_probe(engine: Engine, expected: torch.Tensor) -> None:
    found = engine.probe()
    expected = expected[:, : found.shape[1]]
    if not (gap := float((found - expected).abs().max())) <= engine.tolerance * (1 + expected.abs().max()):
        raise EexitError(
            f"The {engine.name} engine's logits differ by up to {gap:.3g} from those that it was calibrated "
            "on. The device or the libraries have changed. Calibrate it here, with `eexit certify --engines`."
        )
