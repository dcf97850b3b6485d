import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from eexit import EexitError, devices
from eexit.devices import announce, choose_device, serving

CPU = torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    """Sets what torch reports of its build and of the machine's GPUs."""

    def describe(*, built=True, gpus=1, driver=True, capability=(9, 0), code=("sm_75", "sm_90"), apple=False):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(shutil, "which", lambda name: name if gpus else None)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if built else None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus if built else 0)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(built and gpus and driver))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(code))

    devices.warn_once.cache_clear()
    return describe


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"apple": True}, "cuda"),
        ({"capability": (8, 9), "code": ["sm_86"]}, "cuda"),
        ({"capability": (12, 0), "code": ["sm_90a", "compute_90"]}, "cuda"),
        ({"capability": (10, 3), "code": ["sm_100"]}, "cuda"),
        ({"built": False, "gpus": 0, "apple": True}, "mps"),
        ({"built": False, "gpus": 0}, "cpu"),
        ({"gpus": 0}, "cpu"),
    ],
)
def test_auto_takes_cuda_then_apples_gpu_then_the_cpu(machine, caplog, facts, expected):
    machine(**facts)
    assert choose_device().type == expected and not caplog.records


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"built": False}, "built without CUDA"),
        ({"driver": False}, "driver cannot run CUDA 13.0"),
        ({"capability": (7, 0), "code": ["sm_75", "compute_120"]}, "no code for the Card (sm_70)"),
        ({"capability": (12, 0)}, "only for sm_75, sm_90"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, caplog, facts, reason):
    machine(**facts)
    assert choose_device() == choose_device() == choose_device("cpu") == CPU
    [warning] = caplog.messages
    assert reason in warning and "pytorch.org" in warning
    with pytest.raises(EexitError, match="not available") as refusal:
        choose_device("cuda:0")
    assert reason in str(refusal.value)


@pytest.mark.parametrize("name", ["gpu", "", "cuda:99", "cuda:-1", "xla"])
def test_a_device_that_is_not_here_is_refused_by_name(name):
    with pytest.raises(EexitError, match=f"The device {name} is not available"):
        choose_device(name)


def test_the_announcement_names_the_card_and_counts_the_processes(machine, caplog):
    machine()
    with caplog.at_level(logging.INFO, "eexit"):
        announce(CPU)
        announce(torch.device("cuda", 0), processes=8)
    assert caplog.messages == ["Device: cpu.", "Device: cuda:0 (Card), the first of 8 processes."]


def shortcuts():
    backends = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    return [part.fp32_precision if part.fp32_precision in ("tf32", "bf16") else None for part in parts]


@pytest.fixture(params=["default", "high", "medium", "older flag", "newer flags"])
def chosen(request):
    """The shortcuts that a caller has turned on, in each of torch's ways."""
    backends = torch.backends
    before = [(part, part.fp32_precision) for part in (backends.cuda.matmul, backends.mkldnn.matmul)]
    if request.param in ("high", "medium"):
        torch.set_float32_matmul_precision(request.param)
    elif request.param == "older flag":
        backends.cuda.matmul.allow_tf32 = True
    elif request.param == "newer flags":
        backends.cuda.matmul.fp32_precision = "tf32"
        backends.mkldnn.matmul.fp32_precision = "bf16"
    yield shortcuts()
    torch.set_float32_matmul_precision("highest")
    for part, mode in before:
        part.fp32_precision = mode


def test_a_thread_that_leaves_the_float32_guard_does_not_lift_it_from_another(chosen):
    entered, left = threading.Event(), threading.Event()

    def stay():
        with serving(CPU):
            entered.set()
            assert left.wait(60)
            return shortcuts()

    with ThreadPoolExecutor(1) as pool:
        with serving(CPU):
            other = pool.submit(stay)
            assert entered.wait(60)
        left.set()
        assert other.result() == [None] * 4
    assert shortcuts() == chosen and any(chosen)


def test_a_backbone_may_use_torchs_older_flags_inside_the_guard(chosen):
    with pytest.raises(KeyError), serving(CPU):
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        with torch.backends.cudnn.flags(enabled=False):
            pass
        assert shortcuts() == [None] * 4
        raise KeyError
    assert shortcuts() == chosen and torch.backends.cudnn.allow_tf32
