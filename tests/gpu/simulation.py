"""A stand-in for `Cuda` on the CPU. Kernels run in Triton's interpreter.

Like a real graph, a captured function is never called again: its operations are replayed on the same memory,
so a value read on the host stays as it was at the capture. Replays run only once the host waits for them.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eexit.devices import serving


class Recording(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "A graph cannot read a value."
        call = partial(operation, *args, **kwargs or {})
        outputs = call()
        if not operation.is_view:
            self.gpu.tape.append(partial(overwrite, outputs, call))
        return outputs


def overwrite(outputs, call):
    for old, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
        if old is not None and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def play(tape, condition=True):
    if condition:
        for step in tape:
            step()


def interpret(kernel, grid, arguments, constants):
    with np.errstate(all="ignore"):
        kernel[grid](*arguments, **constants)


class Simulation:
    def __init__(self, device):
        self.device, self.tape, self.pending, self.graphs = device, None, [], []

    def active(self):
        return nullcontext()

    def compile(self, function):
        return function

    def launch(self, kernel, grid, *arguments, **constants):
        step = partial(interpret, kernel, grid, arguments, constants)
        step() if self.tape is None else self.tape.append(step)

    def capture(self, function):
        self.is_idle()
        with serving(self.device):
            function()
            self.graphs.append(tape := [])
            self.tape = tape
            with Recording(self):
                output = function()
            self.tape = None
        return partial(self.pending.append, tape), output

    def together(self, aside, main):
        output = main()  # The other order is that of the launch "ahead".
        aside()
        return output

    @contextmanager
    def only_if(self, condition):
        outer = self.tape
        if outer is not None:
            self.tape = []
            outer.append(partial(play, self.tape, condition))
        yield
        self.tape = outer

    def pinned(self, values):
        return values.clone()

    def upload(self, pinned):
        return pinned

    def mark(self):
        self.is_idle()
        return lambda: None

    def is_idle(self):
        with torch.no_grad():
            while self.pending:
                play(self.pending.pop(0))
        return True
