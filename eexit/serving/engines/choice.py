"""The engines that a run can have, and starting one with its own threshold."""

import logging
from pathlib import Path
from typing import TypeVar

import torch

from eexit.config import check_name_is_free, load_plugins
from eexit.devices import announce, choose_device, use_threads
from eexit.errors import EexitError, did_you_mean
from eexit.inputs import check_probe
from eexit.models import Backbone
from eexit.run import DEFAULT_ENGINE
from eexit.run.certificate import engine_key
from eexit.run.folder import Run, open_run
from eexit.run.models import load_model
from eexit.serving.engines.cuda import Graphs, GraphsBf16
from eexit.serving.engines.eager import EagerBf16, EagerEngine
from eexit.serving.predictor import Loading, Predictor

logger = logging.getLogger("eexit")


ENGINES: dict[str, type[EagerEngine]] = {
    each.name: each for each in (EagerEngine, EagerBf16, Graphs, GraphsBf16)
}

OwnEngine = TypeVar("OwnEngine", bound=type[EagerEngine])


def register_engine(engine: OwnEngine) -> OwnEngine:
    """Let runs be calibrated for an engine of your own, and be served by it. It is a decorator."""
    check_name_is_free(engine, ENGINES)
    ENGINES[engine.name] = engine
    return engine


def engine_type(name: str) -> type[EagerEngine]:
    if name not in ENGINES:
        load_plugins()
    if name not in ENGINES:
        hint = did_you_mean(name, list(ENGINES))
        raise EexitError(
            f"A run has no engine {name!r}.{hint} Choose from: {', '.join(ENGINES)}. "
            "For ONNX, see `eexit export`."
        )
    return ENGINES[name]


def serving_device(run: Run, device: str | torch.device, name: str = DEFAULT_ENGINE) -> torch.device:
    """The device to run on. "auto" gives way to the CPU if only that has a threshold for the engine."""
    best = choose_device(device)
    if device != "auto":
        return best
    if engine_type(name).unavailable(best, run.rule):
        name = DEFAULT_ENGINE
    if run.served_by(engine_key(name, best.type)) or not run.served_by(engine_key(name, "cpu")):
        return best
    logger.warning("Using the CPU: the run has no threshold for %s. %s", best.type, remedy(run, name, best))
    return torch.device("cpu")


def remedy(run: Run, name: str, device: torch.device) -> str:
    """How to get a threshold for this engine and device."""
    if run.kind == "language_model":
        return f"`eexit certify RUN --data.path PATH --device {device.type} --out NEW` makes one."
    if run.is_posterior:
        command = f"eexit bound FITTED_RUN --trainer '{{accelerator: {device.type}}}' --out NEW"
        return f"`{command}` makes one, for the {DEFAULT_ENGINE} engine."
    command = f"eexit certify RUN --engines '[{name}]' --device {device.type} --out NEW"
    return f"`{command}` adds one, from the same calibration rows."


def choose_engine(run: Run, name: str, device: str | torch.device) -> tuple[Run, torch.device]:
    """The run as the engine serves it. One that cannot run here gives way to the general engine."""
    target = serving_device(run, device, name)
    if reason := engine_type(name).unavailable(target, run.rule):
        logger.warning(
            "The %s engine cannot run, since %s. Using %s, with its own threshold.",
            name,
            reason,
            DEFAULT_ENGINE,
        )
        name = DEFAULT_ENGINE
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
) -> tuple[Run, EagerEngine]:
    """With `scheduled_only`, the blocks after the rule's last exit are never loaded."""
    run.check_has_model()
    served, target = choose_engine(run, name, device)
    announce(target)
    claim, n_exits = served.certificate, served.rule.schedule[-1] + 1 if scheduled_only else None
    engine = engine_type(claim.engine)(load_model(run, target, backbone, n_exits))
    if claim.key in run.engines:
        found = engine.probe()
        advice = (
            "those that it was calibrated on. The device or the libraries have changed. Calibrate it here, "
            "with `eexit certify --engines`."
        )
        expected = torch.tensor(run.engines[claim.key].probe_logits)[:, : found.shape[1]]
        check_probe(found, expected, engine.tolerance, f"The {engine.name} engine's", advice)
    logger.info("Engine: %s, in %s on %s.", claim.engine, claim.precision, target)
    return served, engine


def load_classifier(folder: Path, options: Loading) -> Predictor:
    use_threads(options.threads)
    run, engine = start_engine(
        open_run(folder, evidence=False),
        options.engine,
        options.device,
        options.backbone,
        scheduled_only=True,
    )
    return Predictor(run, engine)
