import re
from pathlib import Path

import numpy as np
import pytest
import torch

import eexit

ROOT = Path(__file__).parents[2]


def run_example(page, number):
    source = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)[number]
    names = {"__name__": "example"}
    exec(source, names)
    return names


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_backbone_of_ones_own():
    example = run_example("docs/guides/own-model.md", 3)
    mlp = example["TinyMlp"]
    assert eexit.evaluate("runs/mlp", backbone=mlp())["accuracy"] > 0.8
    assert len(example["predictor"]([np.zeros((9, 7, 3), dtype=np.uint8)])) == 1

    class OtherPreprocessing(mlp):
        def prepare(self, inputs):
            return {"pixels": 1 - super().prepare(inputs)["pixels"]}

    class ForgetsTheStem(mlp):
        def embed(self, batch):
            return eexit.Hidden(super().embed(batch).values * 2)

    class ReadsItsBatch(mlp):
        def prepare(self, inputs):
            pixels = super().prepare(inputs)["pixels"]
            return {"pixels": pixels - pixels.mean(0)}

    for backbone, message in [
        (None, r"backbone=TinyMlp\("),
        (OtherPreprocessing(), "certificate is void"),
        (ForgetsTheStem(), "do not reproduce its own forward"),
        (ReadsItsBatch(), "depend on the other rows"),
    ]:
        with pytest.raises(eexit.EexitError, match=message):
            eexit.load("runs/mlp", backbone=backbone)


def test_a_lightning_module_of_ones_own_gets_the_metrics_of_a_plain_loop():
    example = run_example("docs/guides/own-model.md", 1)
    assert example["certify"].run.certificate.certified
    callback, logged = example["trainer"].callbacks[0], example["trainer"].callback_metrics
    values, labels = example["design"][:]
    with torch.no_grad():
        scores = -example["module"](values).double().log_softmax(-1).numpy()
    paths = np.maximum.accumulate(scores, axis=1)
    assert sorted([*callback.fitting.tolist(), *callback.reporting.tolist()]) == list(range(400))
    threshold = sorted(paths[row, -1, labels[row]] for row in callback.fitting)[181 - 1]  # ceil(201 * 0.9)
    depths, covered = [], []
    for row in callback.reporting:
        depth = next((index for index in range(3) if (paths[row, index] <= threshold).sum() <= 1), 2)
        path = paths[row, depth]
        depths.append(depth + 1)
        covered.append(path[labels[row]] <= threshold or path.argmin() == labels[row])
    expected = {
        "threshold": threshold,
        "coverage": np.mean(covered),
        "expected_depth": np.mean(depths),
        "flops_fraction": np.mean(depths) / 3,
        "loss": scores[np.arange(400), :, labels].mean(),
        "accuracy_at/2": (scores[:, 1].argmin(-1) == labels.numpy())[callback.reporting].mean(),
    }
    assert {name: float(logged[f"design/{name}"]) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert {"cover", "eq2", "eq8", "thm4", "thm5", "acc@3"} <= set(example["trainer"].progress_bar_metrics)
