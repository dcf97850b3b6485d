"""The calls that a notebook's user types."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
import yaml
from PIL import Image

import eexit
from eexit.cli import main
from eexit.data.rows import Columns
from eexit.inputs import open_image
from tests import tiny
from tests.data.reading import load_held_out

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
QUICK = {"trainer": {"max_epochs": 2, "enable_progress_bar": False, "accelerator": "cpu"}, "head_lr": 0.03}
FRAME = pd.DataFrame(tiny.sentences(240, seed=2), columns=["text", "label"])
NEW = pd.DataFrame(tiny.sentences(60, seed=3), columns=["Text", "label"])
TEXTS = list(NEW["Text"])


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    return eexit.fit(tmp_path_factory.mktemp("api") / "run", FRAME, checkpoint("bert"), alpha=0.2, **QUICK)


def test_a_frame_a_dataset_a_path_and_a_loaded_model_give_one_run(run, checkpoint, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint("bert")).train()
    ways = [
        (tmp_path / "rows.csv", checkpoint("bert")),
        (
            datasets.Dataset.from_pandas(FRAME[::-1])
            .select(range(239, -1, -1))
            .select_columns(["text", "label"]),
            model,
        ),
        (
            eexit.DataSettings(FRAME.astype("category").set_axis(range(5, 245))),
            eexit.ModelSettings(checkpoint("bert")),
        ),
    ]
    for number, (data, backbone) in enumerate(ways):
        other = eexit.fit(tmp_path / str(number), data, backbone, alpha=0.2, **QUICK)
        assert other.rule == run.rule and other.metrics == run.metrics
    assert model.training and model.bert.pooler is not None


def test_a_dataset_dict_keeps_its_splits_and_class_names(checkpoint, tmp_path):
    rows = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    splits = datasets.DatasetDict(train=rows.select(range(140)), test=rows.select(range(140, 240)))
    run = eexit.fit(tmp_path / "run", splits, checkpoint("bert"), method="last_exit", **QUICK)
    assert run.label_names == tuple(sorted(tiny.WORDS)) and run.certificate.method == "last_exit"
    assert run.certificate.n_calibration + run.metrics["n_test"] == 100


def test_images_in_a_frame_and_a_loaded_timm_model(tmp_path):
    pixels = np.random.default_rng(0).integers(128, size=(90, 16, 16, 3), dtype=np.uint8)
    frame = pd.DataFrame(
        {
            "image": [Image.fromarray(each + 100 * (at % 2)) for at, each in enumerate(pixels)],
            "label": [0, 1] * 45,
        }
    )
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=16, patch_size=4, embed_dim=16, depth=2, num_heads=2
    ).eval()
    predictor = eexit.load(eexit.fit(tmp_path / "run", frame, model, **QUICK))
    batch = predictor.model.prepare(list(frame["image"][:2]))
    torch.testing.assert_close(
        predictor.model.backbone(batch)[:, :16], model.forward_features(batch["pixel_values"])[:, 0]
    )
    assert predictor(frame[:3]) == [predictor(image) for image in frame["image"][:3]]
    assert predictor(pixels[0]) == predictor(pixels[:1])[0]
    odd = timm.create_model(
        "vit_tiny_patch16_224",
        img_size=16,
        patch_size=4,
        embed_dim=16,
        depth=2,
        num_heads=2,
        act_layer="relu",
    )
    torch.nn.init.normal_(odd.blocks[0].mlp.fc2.weight)
    with pytest.raises(eexit.EexitError, match="arguments that timm does not record"):
        eexit.fit(tmp_path / "odd", frame, odd)


def test_one_input_gives_one_prediction_and_a_frame_or_a_file_a_list(run, tmp_path):
    predictor = eexit.load(run)
    listed = predictor(TEXTS)
    NEW.to_csv(tmp_path / "new.csv", index=False)
    assert predictor(TEXTS[0]) == listed[0] and isinstance(listed[0], eexit.Prediction)
    assert (
        predictor(NEW)
        == predictor(datasets.Dataset.from_pandas(NEW))
        == predictor(tmp_path / "new.csv")
        == listed
    )
    with pytest.raises(eexit.EexitError, match="no column 'text'"):
        predictor(NEW.rename(columns={"Text": "body"}))
    with pytest.raises(eexit.EexitError, match="Input 1 is a"):
        predictor(pd.DataFrame({"text": ["cat", None]}))


def test_a_run_stands_for_its_folder_and_data_in_memory_is_found_again(run, tmp_path, caplog):
    assert (
        eexit.evaluate(run)["coverage"] == run.metrics["coverage"] and "stored test logits" not in caplog.text
    )
    assert eexit.evaluate(run, NEW, budget=2)["n_test"] == 60
    assert eexit.recalibrate(run, NEW, tmp_path / "new", alpha=0.1).certificate.n_calibration == 60
    assert eexit.certify_logits(run, tmp_path / "logits", alpha=0.2).certificate.rank == run.certificate.rank
    assert eexit.bound(run, tmp_path / "bound", steps=1, draws=1).origin.command == "bound"
    assert (run.kind, Path(run)) == ("classifier", run.folder)
    assert repr(run) == str(run) and "Guaranteed" in str(run) and f"Read {run.folder}" in str(run)
    assert json.loads(json.dumps(run.metrics))["coverage"] == run.metrics.coverage


def test_config_yaml_is_only_a_record(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "config.yaml").write_text("task: language_model\nbound: {}\n")
    assert eexit.add_engines(folder, ["eager-bf16"], tmp_path / "more").certificate.engines
    (folder / "config.yaml").unlink()
    assert eexit.bound(folder, tmp_path / "bound", steps=0, draws=1).certificate.bounds[0].certified


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: eexit.TrainingSettings(regime="freeze"),
            "regime must be 'frozen', 'lora', 'joint' or 'two_stage'",
        ),
        (lambda: eexit.TrainingSettings(optimizer="SGD"), "optimizer must be"),
        (lambda: eexit.LanguageTrainingSettings(exit_weights="by_depth"), "exit_weights must be"),
        (lambda: eexit.ModelSettings(head="MLP"), "head must be"),
        (lambda: eexit.MethodSettings(guarantee="high"), "guarantee must be"),
        (lambda: eexit.MethodSettings(score={"kind": "lac"}), "score.kind must be"),
        (lambda: eexit.GenerationSettings(signal="entropy"), "signal must be"),
        (lambda: eexit.BoundSettings(steps=1.5), "steps must be"),
        (lambda: eexit.BenchSettings(repeats=True), "repeats is no switch"),
        (lambda: eexit.DataSettings(repeats="yes"), "repeats must be"),
        (lambda: eexit.fit("unused", FRAME, "any", regime="freeze"), "regime must be"),
        (lambda: eexit.fit("unused", FRAME, "any", alhpa=0.1), "Did you mean alpha"),
        (lambda: eexit.fit("unused", [1, 2], "any"), "The data is a list"),
        (lambda: eexit.fit("unused", FRAME, torch.nn.Linear(1, 1)), "The model is a Linear"),
    ],
)
def test_bad_settings_are_refused_in_python(make, message):
    with pytest.raises(eexit.EexitError, match=message):
        make()


@pytest.mark.parametrize("name", ["finished", "language", "export_float32"])
def test_predictors_pickle_and_threads_share_them(name):
    predictor = eexit.load(FIXTURES / name)
    expected = predictor(TEXTS, batch_size=4)
    assert isinstance(predictor, eexit.Predictor)
    assert pickle.loads(pickle.dumps(predictor))(TEXTS, batch_size=4) == expected
    once, predictor.truncated = predictor.truncated, 0
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: predictor(TEXTS, batch_size=4), range(12))) == [expected] * 12
    assert predictor.truncated == 12 * once


def test_a_language_model_pickles_after_it_has_generated():
    model = eexit.LanguageModel(eexit.open_run(FIXTURES / "language"), "cpu")
    expected = [each.text for each in model.generate(["a cat", "the"])]
    assert [each.text for each in pickle.loads(pickle.dumps(model)).generate(["a cat", "the"])] == expected


def test_results_are_stored_as_a_dict_is(run, tmp_path):
    torch.save(run.metrics, tmp_path / "metrics.pt")
    assert torch.load(tmp_path / "metrics.pt") == yaml.safe_load(yaml.safe_dump(run.metrics)) == run.metrics


def test_one_bad_input_and_what_is_no_list_of_rows(run):
    predictor, errors = eexit.load(run), []
    assert predictor("\ud83d", on_error=errors.append) is None and "not valid Unicode" in str(errors[0])
    for rows in ("my card", NEW):
        with pytest.raises(eexit.EexitError, match="Pass a list"):
            predictor.scheduler().add(rows)
    with pytest.raises(eexit.EexitError, match="one split of the DatasetDict: test"):
        predictor(datasets.DatasetDict(test=datasets.Dataset.from_pandas(NEW)))
    with pytest.raises(eexit.EexitError, match="column 'Text' holds text that is not valid Unicode"):
        eexit.evaluate(run, NEW.assign(Text=pd.Series([*TEXTS[1:], "\ud83d"], dtype=object)))
    assert eexit.evaluate(run, NEW.assign(notes=[{}] * 60))["n_test"] == 60


def test_numbered_groups_are_the_same_with_and_without_a_gap(checkpoint, tmp_path):
    frame = FRAME.assign(shop=[None, *[1, 2] * 119, 1])
    options = {"method": "mondrian_group", "group_column": "shop", "on_error": "skip", "alpha": 0.3}
    run = eexit.fit(tmp_path / "run", frame, checkpoint("bert"), **options, **QUICK)
    predictor = eexit.load(run)
    assert sorted(run.rule.groups) == ["1", "2"]
    assert (
        predictor(NEW.assign(shop=1.0))[0] == predictor(TEXTS[0], groups=1) == predictor(TEXTS[0], groups="1")
    )
    with pytest.raises(eexit.EexitError, match="group"):
        predictor(NEW[:2].assign(shop=[1, None]))


def test_images_as_arrays_and_as_paths_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(f"{number}.png")
    paths = datasets.Dataset.from_dict(
        {"image": [f"{number}.png" for number in range(8)], "label": [0, 1] * 4}
    )
    for data in (
        pd.DataFrame({"image": list(pixels), "label": [0, 1] * 4}),
        paths,
        paths.cast_column("image", datasets.Image()),
    ):
        rows, _ = load_held_out(
            eexit.DataSettings(data), ["0", "1"], Columns("image", ("image",), "label"), "test"
        )
        assert {open_image(each).tobytes() for each in rows.inputs} == {each.tobytes() for each in pixels}


def test_a_loaded_backbone_of_a_trained_classifier_keeps_its_warning(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bert"), tmp_path / "trained")
    transformers.AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    run = eexit.fit(tmp_path / "run", FRAME, model, **QUICK)
    assert any("the certificate is false" in each for each in run.certificate.warnings)
    assert model.config.architectures == ["BertForSequenceClassification"]


def test_an_export_is_evaluated_and_monitored_as_its_run_is(checkpoint, tmp_path, capsys):
    run = eexit.fit(tmp_path / "run", FRAME, checkpoint("bert"), exits=[1, 2], **QUICK)
    exported, folder = eexit.export(run, tmp_path / "export"), tmp_path / "export"
    for data, policy in ((None, {}), (NEW, {"budget": 2})):
        found, expected = (eexit.evaluate(each, data, **policy) for each in (folder, run))
        for name in ("n_test", "coverage", "set_size", "flops_fraction", "exit_counts", "overlap"):
            assert found[name] == pytest.approx(expected[name])
    assert main(["evaluate", str(folder)]) == 0 and "coverage" in capsys.readouterr().out
    monitors = [each.monitor() for each in (exported, eexit.load(run))]
    for predictor, monitor in zip((exported, eexit.load(run)), monitors, strict=True):
        predictor(TEXTS, monitor=monitor)
        assert monitor.rows == 60 and not monitor.alarm
        predictor([f"{'the ' * 30}{text}" for text in TEXTS], monitor=monitor)
        assert monitor.alarm
    shutil.rmtree(run)
    with pytest.raises(eexit.EexitError, match="holds no rows"):
        eexit.evaluate(folder)


def test_an_export_of_format_1_is_evaluated_but_not_monitored():
    assert eexit.evaluate(FIXTURES / "export_int8", FIXTURES / "fresh.csv")["coverage"] > 0.7
    with pytest.raises(eexit.EexitError, match="Export the run again"):
        eexit.load(FIXTURES / "export_int8").monitor()


def test_every_public_name_is_declared_for_type_checkers():
    source = Path(eexit.__file__).read_text()
    assert all(f"from {home} import {name} as {name}\n" in source for name, home in eexit.HOMES.items())
    assert all(getattr(eexit, name) for name in eexit.__all__) and eexit.__version__ == version("eexit")


def test_an_export_is_served_with_only_the_libraries_that_the_manual_lists():
    absent = ["torch", "scipy", "pandas", "pyarrow", "openpyxl", "yaml", "platformdirs", "jsonargparse"]
    code = (
        f"import sys; sys.modules |= dict.fromkeys({absent}); import eexit; eexit.load(sys.argv[1])('a cat')"
    )
    subprocess.run([sys.executable, "-c", code, FIXTURES / "export_int8"], check=True)
