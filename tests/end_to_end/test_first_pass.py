"""Runs that begin with a pass on merged tokens, from raw images to an export."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import eexit
from eexit import EexitError
from eexit.cli import main
from eexit.methods.routing import route
from eexit.run.logits import read_outputs
from eexit.tasks.classification.rows import StoredRoles
from tests import tiny

QUICK = {"trainer": {"max_epochs": 1, "enable_progress_bar": False, "logger": False}, "examples": 1}
SIZES = {"train_rows": 20, "design_rows": 50, "calibration_rows": 60, "test_rows": 30}
COLOURS = np.random.default_rng(0).integers(256, size=(160, 1, 2, 3), dtype="u1")
IMAGES = [Image.fromarray(each).resize((16, 16), Image.Resampling.NEAREST) for each in COLOURS]


def save_vit(folder, blocks):
    """A ViT of 64 patches that hardly knows their places, so that an image's flat halves merge well."""
    torch.manual_seed(0)
    config = tiny.TOWER | {"patch_size": 2, "num_labels": 3, "num_hidden_layers": blocks}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**config))
    model.vit.embeddings.position_embeddings.data *= 0.3
    model.save_pretrained(folder)
    tiny.image_processor("vit").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_vit(tmp_path_factory.mktemp("vit"), 4)


@pytest.fixture(scope="module")
def fast(classifier, tmp_path_factory):
    options = {"agreement": 0.9, "pooling": "fixed", "exits": [3]} | SIZES | QUICK
    return eexit.speedup(tmp_path_factory.mktemp("runs") / "fast", IMAGES, classifier, **options)


def served_as_calibrated(run, predictor):
    """The test rows' predictions, which must be what the rule makes of their stored logits."""
    stored = read_outputs(run.folder / "logits.npz")[0]
    chunk, inputs = next(iter(stored["test"])), list(StoredRoles(run, stored).role("test").inputs)
    expected, found = route(run.rule, chunk.logits, chunk.rows, scored=True), predictor(inputs)
    depths = chunk.costs.under(run.rule.schedule).depths
    assert [each.exit for each in found] == [depths[step] for step in expected.exit]
    assert [each.label for each in found] == [run.label_names[label] for label in expected.label]
    assert [each.answered for each in found] == expected.answered.tolist()
    assert [each.score for each in found] == pytest.approx(expected.score.tolist(), abs=1e-3)
    return found


def test_speedup_chooses_a_pass_and_keeps_the_models_labels(fast, classifier):
    choice = fast.certificate.details["search"]["first_pass"]
    assert choice["offered"] == [16, 20, 24] and fast.description["first_pass"] == [choice["merged"]] * 4
    assert fast.metrics.first_pass_flops - 1e-9 < fast.metrics.flops_fraction < 0.7
    assert "A first pass on merged tokens" in str(fast)
    assert any("may merge other tokens" in each for each in fast.certificate.assumptions)
    predictor = eexit.load(fast.folder)
    served_as_calibrated(fast, predictor)
    expected = transformers.pipeline("image-classification", classifier)(IMAGES, top_k=1, batch_size=80)
    same = [one.label == other[0]["label"] for one, other in zip(predictor(IMAGES), expected, strict=True)]
    assert np.mean(same) >= 0.9


def test_a_rule_that_leaves_the_pass_out_neither_runs_nor_counts_it(fast, tmp_path):
    fresh = [image.rotate(90) for image in IMAGES[:60]]
    data = {role: pd.DataFrame({"image": fresh[at::2]}) for at, role in enumerate(("calibration", "test"))}
    run = eexit.recalibrate(fast.folder, eexit.DataSettings(**data), tmp_path, schedule={"exits": [3]})
    assert {each.exit for each in served_as_calibrated(run, eexit.load(tmp_path))} == {4}
    assert run.metrics.expected_depth == 4 and 0.5 < run.metrics.flops_fraction < 1
    assert not run.metrics.exchangeability["failed"]


def test_a_listed_schedule_counts_the_pass_and_every_engine_follows_the_model(tmp_path):
    options = {"agreement": 0.9, "merge_tokens": 24, "pooling": "tokens", "schedule": {"exits": [1, 3]}}
    model = save_vit(tmp_path / "vit", 2)
    run = eexit.speedup(tmp_path / "run", IMAGES, model, engines=["eager-bf16"], **options | SIZES | QUICK)
    served_as_calibrated(run, eexit.load(run.folder))
    assert run.rule.schedule == (0, 2)
    [narrow] = run.metrics.engines.values()
    assert run.certificate.engines[0].certified and narrow["agreement"] >= 0.9


def test_bench_counts_both_passes(fast):
    timings = eexit.benchmark(fast.folder, batch_size=30, rows=30, repeats=2, outside=False)
    flops = {each["name"]: each["flops_fraction"] for each in timings["batches"][0]["contestants"]}
    assert flops["early exit"] == pytest.approx(fast.metrics.flops_fraction)
    assert flops["no row exits"] == pytest.approx(
        fast.metrics.first_pass_flops + flops["full model"], abs=0.03
    )


@pytest.fixture(scope="module")
def labelled():
    labels = np.where(COLOURS[:, 0, :, 0].mean(1) > 127, "red", "other")
    return eexit.DataSettings(pd.DataFrame({"image": IMAGES, "label": labels}), **SIZES)


def test_new_heads_and_the_scope_test_run_on_merged_tokens_too(labelled, tmp_path):
    options = {"max_error": 0.3, "merge_tokens": 24, "schedule": {"exits": [1, 3]}}
    run = eexit.fit(tmp_path / "run", labelled, save_vit(tmp_path / "vit", 2), **options | QUICK)
    found = served_as_calibrated(run, eexit.load(run.folder))
    assert run.rule.scope_test and {each.exit for each in found} == {2, 4}
    exported = eexit.export(run.folder, tmp_path / "export")
    served_as_calibrated(run, exported)
    assert [stage.get("single_rows") for stage in exported.manifest["stages"]] == [True, None]
    assert np.array_equal(*(exported.logits(IMAGES[:9], size)[:, 0] for size in (1, 9)))


def test_sets_get_a_pass_only_when_asked(classifier, labelled, tmp_path):
    run = eexit.fit(tmp_path, labelled, classifier, **QUICK)
    assert "first_pass" not in run.description and run.metrics.exit_depths == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge_tokens": -1}, "must be 0 or more"),
        ({"merge_tokens": 33}, "at most half of its 64 patches"),
        ({"merge_tokens": "auto", "schedule": {"exits": [2]}}, "A first pass is one more exit"),
        ({"merge_tokens": "auto", "method": "exit_rule"}, "cannot judge a first pass"),
        ({"merge_tokens": 4, "agreement": 0.8, "exits": [0]}, "Leave out exit 0"),
        ({"merge_tokens": 4, "policy": {"max_depth": 1}}, "the first exit runs 4 blocks"),
    ],
)
def test_a_pass_that_cannot_work_is_refused_before_training(classifier, labelled, tmp_path, options, message):
    data = IMAGES if "agreement" in options else labelled
    with pytest.raises(EexitError, match=message):
        (eexit.speedup if "agreement" in options else eexit.fit)(tmp_path, data, classifier, **options)
    assert not any(tmp_path.rglob("*.ckpt"))


def test_a_pass_that_cannot_work_is_refused_before_ones_own_trainer_starts(classifier, labelled):
    with pytest.raises(EexitError, match="at most half of its 64 patches"):
        eexit.ExitDataModule(labelled, classifier, merge_tokens=33)


def test_texts_have_no_pass(checkpoint, role_files, tmp_path, capsys):
    options = [
        "--model.backbone",
        checkpoint("bert"),
        "--data.path",
        role_files["train"],
        "--out",
        str(tmp_path),
    ]
    assert main(["fit", *options, "--model.merge_tokens", "auto"]) != 0
    assert "--model.merge_tokens needs a ViT" in capsys.readouterr().err
