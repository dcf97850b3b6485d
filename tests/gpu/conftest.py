import functools

import pytest
import torch

from eexit.models import ModelSettings, MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.serving.engines.cuda import device as cuda
from tests import tiny
from tests.gpu.simulation import Simulation


@pytest.fixture
def device(monkeypatch):
    """The GPU if there is one. If not, the CPU, with capture and replay simulated."""
    pytest.importorskip("triton", reason="Triton is not installed")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(cuda, "Cuda", Simulation)
    monkeypatch.setattr(cuda, "has_conditional_nodes", lambda: True)
    return torch.device("cpu")


@pytest.fixture(scope="session")
def build(checkpoint):
    """Gives a tiny random model whose heads are sure enough of some rows to stop them."""

    @functools.cache
    def build(family, device, n_labels=3, **options):
        if family == "resnet56":
            settings = ModelSettings(family, pretrained=False, image_size=8, exits=[9, 10, 19])
        else:
            settings = ModelSettings(checkpoint(family), **options)
        torch.manual_seed(0)  # After the checkpoint, which draws numbers only the first time.
        kind = "text" if family in tiny.TEXT_FAMILIES else "image"
        model = MultiExitModel(load_backbone(settings), settings, n_labels, kind).eval()
        for head in model.heads.heads[: -1 if settings.keep_head else None]:
            torch.nn.init.normal_(head[-1].weight, std=0.3)
            torch.nn.init.normal_(head[-1].bias, std=0.1)
        if kind == "text":
            with torch.no_grad():
                texts = [text for text, _ in tiny.sentences(50, seed=0)]
                model.heads.standardise(model.features(model.prepare(texts)))
        return model.to(device)

    return build
