"""The held-out rows' logits in the arithmetic of each engine that is to get a threshold."""

import logging
import math
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from eexit.data.rows import LabelledRows
from eexit.devices import serving
from eexit.errors import EexitError
from eexit.inputs import check_probe
from eexit.models import MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.models.outputs import exit_outputs
from eexit.models.storage import probe_logits
from eexit.run import DEFAULT_ENGINE
from eexit.run.folder import Run
from eexit.serving.engines.choice import engine_type
from eexit.serving.engines.eager import EagerEngine
from eexit.tasks import EngineOutputs

logger = logging.getLogger("eexit")


@dataclass(frozen=True)
class EnginePlan:
    """An engine to calibrate, where, and the roles that it reads."""

    engine: type[EagerEngine]
    device: torch.device
    roles: tuple[str, ...] = ("calibration", "test")


CPU_PASS = EnginePlan(EagerEngine, torch.device("cpu"), ("calibration",))
"""Lets a run that was calibrated on a GPU be served without one."""
TIMED_WIDTH = 1024


def plan_engine(name: str, device: torch.device) -> EnginePlan:
    if reason := engine_type(name).unavailable(device):
        raise EexitError(f"The {name} engine cannot run on {device}, since {reason}.")
    return EnginePlan(engine_type(name), device)


def plan_engines(names: Sequence[str], device: torch.device, cpu_threshold: bool = True) -> list[EnginePlan]:
    """What to calibrate besides the general engine on `device`."""
    planned = [plan_engine(name, device) for name in dict.fromkeys(names) if name != DEFAULT_ENGINE]
    return [*planned, CPU_PASS] if cpu_threshold and device.type != "cpu" else planned


def check_engines(planned: Sequence[EnginePlan], tests_scope: bool) -> None:
    """Refuse an engine that cannot run the out-of-scope test, if the run has one."""
    for plan in planned:
        if tests_scope and not plan.engine.measures_strangeness():
            raise EexitError(
                f"The {plan.engine.name} engine cannot run the out-of-scope test. Leave it out of "
                "--engines, or certify with --out_of_scope false."
            )


def check_first_pass(engines: Sequence[type[EagerEngine]]) -> None:
    for engine in engines:
        if not engine.runs_first_pass:
            raise EexitError(
                f"The {engine.name} engine cannot run a first pass on merged tokens. Leave it out of "
                "--engines, or fit with --model.merge_tokens 0."
            )


def announce_cpu_pass(planned: Sequence[EnginePlan], model: MultiExitModel, rows: LabelledRows) -> None:
    """Say what the CPU's threshold will cost, if it is planned. `rows` are the calibration rows."""
    if CPU_PASS not in planned:
        return
    flops = float(FlopsModel(model).costs(model.lengths(rows.inputs)).full.sum())
    seconds = math.ceil(flops / cpu_flops_per_second())
    logger.info(
        "The CPU gets its own threshold, from one more pass over the %s calibration rows: %.3g TFLOP, or "
        "about %s on this CPU at best. `--cpu_threshold false` leaves it out.",
        f"{len(rows):,}",
        flops / 1e12,
        f"{seconds} s" if seconds < 120 else f"{seconds // 60} min",
    )


def cpu_flops_per_second() -> float:
    """Of a float32 matrix product, which no model exceeds by much."""
    square = torch.ones(TIMED_WIDTH, TIMED_WIDTH, device="cpu")
    with serving(square.device):
        return 2 * TIMED_WIDTH**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=3))


def inherited_engines(run: Run, device: torch.device) -> list[str]:
    """Those of the run's engines that can run on this device."""
    names = []
    for name in dict.fromkeys(claim.engine for claim in run.certificate.engines):
        if reason := engine_type(name).unavailable(device):
            logger.warning("The new run has no threshold for the %s engine, since %s.", name, reason)
        else:
            names.append(name)
    return names


def engine_outputs(
    model: MultiExitModel,
    planned: Sequence[EnginePlan],
    rows: Mapping[str, LabelledRows],
    batch_size: int,
    flops: FlopsModel | None = None,
) -> list[EngineOutputs]:
    """Under DDP every process must call this. The model is left where it was."""
    check_engines(planned, bool(model.detectors))
    check_first_pass([plan.engine for plan in planned if model.first_pass])
    home, found = model.device, []
    for plan in planned:
        engine, flops = plan.engine(model.to(plan.device).eval()), flops or FlopsModel(model)
        probe = engine.probe()  # Calibration would make a broken engine valid, and useless.
        check_probe(
            probe, probe_logits(model), 10 * engine.tolerance, f"The {engine.name} engine's", "the model's."
        )
        served = f"As it serves, the {engine.name} engine's"
        check_probe(engine.served_probe(), probe, engine.tolerance, served, "those that it is calibrated on.")
        outputs = {
            role: exit_outputs(model, rows[role], role, batch_size, flops=flops, engine=engine.outputs)
            for role in plan.roles
            if role in rows
        }
        found.append(EngineOutputs(engine.arithmetic(plan.device), outputs, probe.tolist()))
    model.to(home)
    return found
