import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from eexit import DataSettings
from eexit.data.roles import load_roles
from eexit.models.adapters.text import TextBackbone
from eexit.run.models import load_model
from eexit.training.features import FeatureCache


@pytest.fixture
def rows_computed(monkeypatch):
    """Counts the rows that go through the backbone for the cache."""
    counts, write = [], FeatureCache.write
    monkeypatch.setattr(FeatureCache, "write", lambda *args: counts.append(write(*args)) or counts[-1])

    def take():
        total = sum(counts)
        counts.clear()
        return total

    return take


def test_further_epochs_and_seeds_run_no_row_through_the_backbone(fit_text, tmp_path, monkeypatch):
    batches, embed = [], TextBackbone.embed
    monkeypatch.setattr(
        TextBackbone, "embed", lambda self, b: batches.append(len(b["input_ids"])) or embed(self, b)
    )
    first = fit_text(tmp_path / "first", cache=tmp_path)
    cold = sum(batches)
    batches.clear()
    fit_text(tmp_path / "second", cache=tmp_path, seed=1, trainer={"max_epochs": 5}, model={"head": "mlp"})
    assert max(batches) <= 2  # Only the two probe rows that check the stages.
    assert cold - sum(batches) == 301 + 61 + 101 + 99
    assert fit_text(tmp_path / "third", cache=tmp_path).certificate == first.certificate


def test_whatever_changes_the_features_changes_the_key(fit_text, checkpoint, tmp_path, rows_computed):
    def computed(name, **model):
        fit_text(tmp_path / name, cache=tmp_path, model=model, trainer={"max_epochs": 1})
        return rows_computed()

    folder = shutil.copytree(checkpoint("bert"), tmp_path / "copy")
    assert computed("original") == 562
    assert computed("moved", backbone=str(folder)) == 0
    assert computed("shorter", max_length=8) == 562
    assert computed("other exits", exits=[2, 4]) == 562
    changed = transformers.AutoModel.from_pretrained(checkpoint("bert"))
    with torch.no_grad():
        changed.encoder.layer[-1].output.dense.bias[0] += 1
    changed.save_pretrained(folder)
    assert computed("changed weights", backbone=str(folder)) == 562


def test_a_cut_off_segment_is_computed_again(fit_text, tmp_path, rows_computed):
    first = fit_text(tmp_path / "first", cache=tmp_path)
    rows_computed()
    (segment,) = tmp_path.glob("*/101-*.features")
    segment.write_bytes(segment.read_bytes()[:-4])
    assert fit_text(tmp_path / "second", cache=tmp_path).certificate == first.certificate
    assert rows_computed() == 101


def test_two_runs_that_fill_one_cache_at_once_both_get_the_right_features(text_run, role_files, tmp_path):
    model, rows = load_model(text_run, "cpu"), load_roles(DataSettings(**role_files)).rows["train"]
    caches = [FeatureCache(tmp_path, model) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda cache, size: cache.fill(model, rows, "train", size), caches, (2, 3)))
    expected = model.features(model.prepare(rows.inputs))
    for cache in caches:
        torch.testing.assert_close(cache(rows.keys), expected, atol=1e-4, rtol=1e-4)
