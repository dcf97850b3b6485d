"""A simulated Apple GPU. Its tensors are computed on the CPU, and say that they are on "mps".

Inside `second_device()`, "auto" chooses it, and an operation that the real one refuses fails the test.
It does not see inside backward passes or other threads, and knows nothing of missing kernels or of memory.
"""

import weakref
from contextlib import contextmanager

import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator as FabricAccelerator
from lightning.pytorch.accelerators import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("mps", 0), torch.device("cpu")
PROPERTIES = {"device": GPU, "is_cpu": False, "is_mps": True}
CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward", "grad"}
"""These take tensors on any devices."""
SHAPED_LIKE = {"expand_as", "view_as", "reshape_as"}
"""These read only the shape of their second tensor."""
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def refuse(what):
    pytest.fail(f"The device refuses {what}.")  # No `except Exception` can hide this.


class SecondDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.memory = weakref.WeakSet()
        self.operations = 0
        """How many ran on the device."""

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.memory

    def place(self, result):
        for tensor in tensors_in(result):
            if tensor.dtype == torch.float64:
                refuse("float64")
            self.memory.add(tensor.untyped_storage())
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in CROSSING:
            return function(*args, **kwargs)
        if name == "cpu":
            return self.move(args[0], CPU)
        if name in ("to", "type_as"):
            return self.move(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self.create(function, args, kwargs)
        tensors = list(tensors_in(args[:1] if name in SHAPED_LIKE else args, *kwargs.values()))
        on_host = [tensor for tensor in tensors if not self.holds(tensor)]
        if len(on_host) == len(tensors):
            return function(*args, **kwargs)
        self.check(name, args, kwargs, on_host)
        self.operations += 1
        result = function(*args, **kwargs)
        return result if name in INDEXING and not self.holds(args[0]) else self.place(result)

    def check(self, name, args, kwargs, on_host):
        """A CPU tensor may join in only as a single number, or as an index into the device's tensor."""
        if name in ("numpy", "__array__"):
            refuse("a NumPy view of its memory")
        if kwargs.get("generator") is not None:
            refuse("a CPU generator")
        if name in INDEXING:
            home = self.holds(args[0])
            others = tensors_in(args[2:] if home else args[1:])
            mixed = any(other.ndim and self.holds(other) != home for other in others)
        else:
            in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            mixed = any(tensor.ndim or (in_place and tensor is args[0]) for tensor in on_host)
        if mixed:
            refuse(f"mixed devices in {name}")

    def attribute(self, getter, tensor):
        if not self.holds(tensor):
            return getter(tensor)
        name = getattr(getter.__self__, "__name__", "")
        return PROPERTIES[name] if name in PROPERTIES else self.place(getter(tensor))  # Such as its gradient.

    def create(self, function, args, kwargs):
        wanted = torch.device(kwargs["device"]).type == GPU.type
        if wanted and kwargs.get("generator") is not None:
            refuse("a CPU generator")
        result = function(*args, **kwargs | ({"device": CPU} if wanted else {}))
        if not isinstance(result, Tensor):
            return result
        if any(result is given and self.holds(given) != wanted for given in args):  # As from `as_tensor`.
            result = result.clone()
        return self.place(result) if wanted else result

    def move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (GPU if self.holds(args[0]) else CPU, args[0].dtype)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        there = self.holds(tensor)
        wanted = there if device is None else device.type == GPU.type
        if non_blocking and wanted and not there:
            refuse("a copy that nobody waits for")  # Under torch 2.11 and 2.12 it may read freed memory.
        if there and dtype == torch.float64:
            refuse("float64")
        result = tensor.to(CPU if wanted else device, dtype, copy=copy or wanted != there)
        return self.place(result) if wanted else result


class Event:
    """transformers waits on these when it generates. Here all work is done at once."""

    def __init__(self, *args, **kwargs):
        pass

    record = synchronize = __init__


@contextmanager
def second_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "synchronize", lambda device=None: None)
        patch.setattr(torch, "Event", Event)
        for accelerator in (MPSAccelerator, FabricAccelerator):
            patch.setattr(accelerator, "is_available", staticmethod(lambda: True))
        with SecondDevice() as device:
            yield device
