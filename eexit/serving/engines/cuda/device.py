"""Every call into CUDA that the engines make. Tests put a simulation in its place and run all the rest."""

import gc
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from eexit.devices import serving

OLDEST_GPU = (8, 0)
"""The least compute capability that Triton supports. Every such GPU has bfloat16."""

COMPILED_VERSIONS = 2**14
"""Of one function, by shape and exit. Past its limit torch.compile turns eager, which rounds differently."""

Result = TypeVar("Result")


def missing(device: torch.device) -> str | None:
    """What keeps compiled graphs from running on this device, as a clause."""
    if device.type != "cuda" or torch.version.cuda is None or not torch.cuda.is_available():
        return "it needs a CUDA GPU"
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return "it needs a GPU of compute capability 8.0 or more"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and there is none"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's C headers, and they are not installed"
    return None


def has_conditional_nodes() -> bool:
    return hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node")


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), COMPILED_VERSIONS)
    with serving(device), torch._dynamo.config.patch(limits):
        yield


class Cuda:
    """One stream of work, and the graphs that it replays.

    The graphs share their memory. So a graph's output lasts only while its own chain is replayed, in the
    order of capture.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.memory = device, torch.cuda.graph_pool_handle()
        self.stream, self.capturing, self.copying = (torch.cuda.Stream(device) for _ in range(3))
        self.second = torch.cuda.Stream(device, priority=-1)
        # Destroying one graph frees the cuBLAS workspace that the others use, so none goes before the rest.
        self.graphs: list[torch.cuda.CUDAGraph] = []
        torch.cuda.synchronize(device)  # The weights may still be on their way, on the caller's stream.

    def active(self) -> AbstractContextManager[Any]:
        """Everything below must be called inside this."""
        return torch.cuda.stream(self.stream)

    def compile(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return torch.compile(function, dynamic=False)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants)

    def capture(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Run the function once, to compile it, and then record it. Gives its replay and its output."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        with compiling(self.device):
            function()
            gc.disable()  # Collecting another engine's graphs would break the capture.
            try:
                # Loading threads pin memory meanwhile, which the default mode forbids.
                with torch.cuda.graph(graph, self.memory, self.capturing, capture_error_mode="thread_local"):
                    output = function()
            finally:
                if collecting:
                    gc.enable()
        self.graphs.append(graph)
        return graph.replay, output

    def together(self, aside: Callable[[], object], main: Callable[[], Result]) -> Result:
        """Run `aside` on the second stream while `main` runs. What follows waits for both."""
        current = torch.cuda.current_stream()
        self.second.wait_stream(current)
        with torch.cuda.stream(self.second):
            aside()
        output = main()
        current.wait_stream(self.second)
        return output

    @contextmanager
    def only_if(self, condition: Tensor) -> Iterator[None]:
        """A conditional node on a bool scalar. Outside a capture the body always runs, and so is compiled."""
        if not torch.cuda.is_current_stream_capturing():
            yield
            return
        graph = torch.cuda.CUDAGraph.get_currently_capturing_graph()
        graph.begin_capture_to_if_node(condition)
        try:
            yield
        finally:
            graph.end_capture_to_conditional_node()

    def pinned(self, values: Tensor) -> Tensor:
        """A copy in host memory that kernels can read and write. Any thread may call this."""
        return values.contiguous().pin_memory()

    def upload(self, pinned: Tensor) -> Tensor:
        """Copy to the GPU while the work already launched goes on."""
        with torch.cuda.stream(self.copying):
            values = pinned.to(self.device, non_blocking=True)
        self.stream.wait_stream(self.copying)
        values.record_stream(self.stream)
        return values

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work launched so far, and for nothing later."""
        return self.stream.record_event().synchronize

    def is_idle(self) -> bool:
        """Raises if a kernel has failed."""
        return self.stream.query()
