"""Choosing the device, computing on it in true float32, and timing work on it."""

import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from eexit.errors import EexitError
from eexit.progress import progress

logger = logging.getLogger("eexit")

REINSTALL = "Install a build of torch that fits: https://pytorch.org/get-started/locally/"


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The named device, if it works. "auto" is a CUDA GPU, or else an Apple GPU, or else the CPU."""
    if name == "auto":
        return best_device()
    try:
        device = torch.device(name)
        problem = cuda_problem(device) if device.type == "cuda" else None
        if problem is None:
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise EexitError(f"The device {name} is not available here. Try cpu.") from error
    raise EexitError(f"The device {name} is not available here, since {problem}. {REINSTALL}")


def announce(device: torch.device, processes: int = 1) -> None:
    """Log the device. A job calls this once, before any work."""
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    count = f", the first of {processes} processes" if processes > 1 else ""
    logger.info("Device: %s%s%s.", device, model, count)


def use_threads(threads: int) -> None:
    """Set torch's threads, for the whole process. 0 leaves them as they are."""
    if threads:
        torch.set_num_threads(int(threads))


def best_device() -> torch.device:
    if problem := cuda_problem(torch.device("cuda")):
        warn_once(f"The GPU is not used, since {problem}. {REINSTALL}")
    elif torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def cuda_problem(device: torch.device) -> str | None:
    """Why this torch cannot use an NVIDIA GPU that is there. None if it can, or if there is none."""
    build = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return f"{build} was built without CUDA" if shutil.which("nvidia-smi") and not hidden else None
    if torch.version.cuda is None or not torch.cuda.device_count():  # The count needs no working CUDA.
        return None
    if not torch.cuda.is_available():
        return f"the NVIDIA driver cannot run CUDA {torch.version.cuda}, which {build} needs"
    major, minor = torch.cuda.get_device_capability(device)
    targets = torch.cuda.get_arch_list()
    if targets and not any(runs_on(target, major, minor) for target in targets):
        name = torch.cuda.get_device_name(device)
        return f"{build} has no code for the {name} (sm_{major}{minor}), only for {', '.join(targets)}"
    return None


def runs_on(target: str, major: int, minor: int) -> bool:
    """NVIDIA's rule: sm_XY runs on later GPUs of the same X, and compute_XY on all later GPUs."""
    built = divmod(int(re.sub(r"\D", "", target)), 10)
    return built <= (major, minor) and (target.startswith("compute") or built[0] == major)


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


CPU_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
BACKENDS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    CPU_MATMUL,
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)


def turn_shortcuts_off(undo: ExitStack) -> None:
    """torch has older flags too, and refuses to read them where they disagree with the newer ones."""
    with suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            torch.backends.cudnn.allow_tf32 = False
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(setattr, CPU_MATMUL, "fp32_precision", CPU_MATMUL.fp32_precision)
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    for backend in BACKENDS:
        if backend.fp32_precision in ("tf32", "bf16"):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"


class TrueFloat32:
    """Keeps torch's TF32 and bf16 shortcuts off while any thread is inside. Their flags are global."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.inside = 0
        self.undo = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            turn_shortcuts_off(self.undo)
            self.inside += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.inside -= 1
            if not self.inside:
                self.undo.close()


TRUE_FLOAT32 = TrueFloat32()


@contextmanager
def serving(device: torch.device) -> Iterator[None]:
    """True float32 with no gradients, whatever autocast, TF32 or bf16 shortcuts the caller has on."""
    casting = torch.is_autocast_enabled(device.type)  # Entering autocast is slow, even to turn it off.
    uncast = torch.autocast(device.type, enabled=False) if casting else nullcontext()
    with TRUE_FLOAT32, torch.no_grad(), uncast:
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode, after which every submodule gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


@contextmanager
def unfused_layers() -> Iterator[None]:
    """Make torch's own transformer layers call their submodules. In eval mode they run as one kernel."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


Turn = TypeVar("Turn")
Seconds = NDArray[np.float64]


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def take_turns(
    contestants: Mapping[str, Callable[[Turn], object]],
    turns: Sequence[Turn],
    repeats: int,
    device: torch.device,
) -> dict[str, Seconds]:
    """Each contestant's seconds [repeats, turns]. Each turn's order is drawn afresh. Warm them up first."""
    names, generator = list(contestants), np.random.default_rng(0)
    seconds = np.empty((len(names), repeats, len(turns)))
    rounds = list(np.ndindex(repeats, len(turns)))
    for repeat, turn in progress(rounds, desc="timing", unit="turn"):
        for index in generator.permutation(len(names)):
            synchronise(device)
            start = time.perf_counter()
            contestants[names[index]](turns[turn])
            synchronise(device)
            seconds[index, repeat, turn] = time.perf_counter() - start
    return dict(zip(names, seconds, strict=True))
