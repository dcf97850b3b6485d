import functools
import gc
import logging
import os
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.onnx._internal._lazy_import import onnxscript_apis

SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime before eexit.
torch.set_num_threads(1)
# pytest gives a handler to each logger that does not propagate, and this one then records every traced node.
logging.getLogger("torch.__trace").propagate = True
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
# Tracing a tiny model spends a third of its time on these: it asks the driver at every node, and parses the
# source of every ONNX function for every graph.
torch.cuda.is_available = functools.cache(torch.cuda.is_available)
if find_spec("onnxscript"):  # The GPU checks run without it.
    onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the imports have made."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and logits that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("../shared, with the real data and logits, is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep cached features out of the user's own cache folder, and each run's timing short."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("EEXIT_CACHE", str(folder))
        patch.setattr("eexit.tasks.classification.reference.TIMED_ROWS", 2)  # No test reads a time.
        yield folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint of a family."""
    from tests import tiny

    return functools.cache(lambda family: str(tiny.save_checkpoint(family, tmp_path_factory.mktemp(family))))


@pytest.fixture(scope="session")
def role_files(tmp_path_factory):
    from tests import tiny

    return tiny.write_roles(tmp_path_factory.mktemp("roles"))


@pytest.fixture(scope="session")
def fit_text(checkpoint, role_files):
    """Fits a tiny BERT on the tiny text task. Keywords replace or extend the arguments of `eexit.fit`."""
    import eexit

    def fit(out, *, data=None, model=None, training=None, trainer=None, **options):
        return eexit.fit(
            out,
            eexit.DataSettings(**role_files | (data or {})),
            eexit.ModelSettings(**{"backbone": checkpoint("bert")} | (model or {})),
            eexit.TrainingSettings(
                **{"head_lr": 0.03, "backbone_lr": 0.003, "solve_heads": False} | (training or {})
            ),
            trainer={"max_epochs": 3, "enable_progress_bar": False, "accelerator": "cpu"} | (trainer or {}),
            **options,
        )

    return fit


@pytest.fixture(scope="session")
def text_run(fit_text, tmp_path_factory):
    """A finished run that no test may change."""
    return fit_text(tmp_path_factory.mktemp("runs") / "text", trainer={"max_epochs": 6})


@pytest.fixture(scope="session")
def trained_classifier(tmp_path_factory):
    from tests import tiny

    return tiny.save_trained_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def loopback_only(monkeypatch):
    """Fail a test that tries any other host. The hub's client gets a made-up token, and no telemetry."""
    from huggingface_hub import constants

    resolve, refused = socket.getaddrinfo, []

    def guarded(host, *args, **options):
        if host != "127.0.0.1":
            refused.append(host)
            raise OSError(f"{host} is not the loopback address.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("no_proxy", "*")
    yield
    assert not refused
