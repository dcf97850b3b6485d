"""The arithmetic that calibration and serving share."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

ENGINE, PRECISION = "eager", "float32"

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
    with TRUE_FLOAT32, torch.no_grad(), torch.autocast(device.type, enabled=False):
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
