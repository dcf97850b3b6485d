"""`speedup` and kept heads, against transformers' pipelines and timm on tiny classifiers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import transformers

import eexit
from eexit.cli import main
from eexit.data.frames import as_frame
from eexit.data.roles import load_roles
from eexit.errors import EexitError
from eexit.models.adapters.loaded import check_same_classifier, checkpoint_of
from eexit.pipeline.engines import Recalibrator, merged_by_time
from eexit.run.models import load_model
from eexit.serving.engines.onnx import latency
from tests import tiny
from tests.serving.server import running, wait_until

QUICK = {"trainer": {"max_epochs": 2, "enable_progress_bar": False, "logger": False}, "head_lr": 0.02}
ROWS = tiny.sentences(1500, seed=3)
TEXTS, FRESH = [text for text, _ in ROWS[:1000]], [text for text, _ in ROWS[1000:]]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"problem_type": "multi_label_classification"}, "a multi-label classifier"),
        ({"problem_type": "regression"}, "a regression model"),
        ({"id2label": {"0": "score"}}, "a regression model"),
        ({"architectures": ["BertForTokenClassification"]}, "a token classifier"),
        ({"architectures": ["BertModel"]}, "no classifier's head"),
        ({"architectures": ["OwnBertForSequenceClassification"]}, "not transformers' own"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused_by_name(changes, named, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bert"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(EexitError, match=named):
        eexit.speedup(tmp_path / "run", TEXTS, folder)


class MeanPooled(transformers.BertForSequenceClassification):
    def forward(self, **tokens):
        return {"logits": self.classifier(self.bert(**tokens).last_hidden_state.mean(1))}


class OwnLoss(transformers.BertForSequenceClassification):
    def forward(self, labels=None, **tokens):
        return (super().forward(**tokens).logits,)


def test_a_loaded_model_must_be_what_its_copy_computes(trained_classifier, tmp_path):
    for model in (
        MeanPooled.from_pretrained(trained_classifier),
        timm.create_model("test_resnet", num_classes=3, global_pool="max"),
    ):
        with pytest.raises(EexitError, match="gives other logits"):
            eexit.speedup(tmp_path / "run", TEXTS, model)
    for model in (
        OwnLoss.from_pretrained(trained_classifier),
        timm.create_model("test_resnet", num_classes=3),
    ):
        check_same_classifier(model, checkpoint_of(model, None, None))
        assert model.training == isinstance(model, timm.models.ResNet)


def test_logs_are_read_as_people_keep_them(tmp_path):
    def roles(name, lines):
        (tmp_path / name).write_text("\n".join(lines))
        return load_roles(eexit.DataSettings(str(tmp_path / name)), ("a", "b"), needs_labels=False)

    def labels(found):
        return sorted(label for rows in found.rows.values() for label in rows.labels.tolist())

    ids = [f"{text},{row % 3 - 1}" for row, text in enumerate(TEXTS[:300])]
    assert labels(roles("ids.csv", ["text,label", *ids])) == [-1] * 100 + [0] * 100 + [1] * 100
    assert labels(roles("guessed.csv", ["text,predicted_label", *ids])) == [-1] * 300
    assert len(labels(roles("headed.txt", ["Text", *TEXTS[:300]]))) == 300
    assert "has tabs" in str(roles("tabs.txt", [f"{text}\tok" for text in TEXTS[:300]]).notices)
    assert list(as_frame(["please see cat.jpg", "a fig"])) == ["text"]


@pytest.fixture(scope="module")
def run(trained_classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speedup")
    (folder / "logs.txt").write_text("\n".join(TEXTS))
    options = ["--agreement", "0.9", "--trainer.max_epochs", "3", "--training.head_lr", "0.02"]
    assert (
        main(
            [
                "speedup",
                str(trained_classifier),
                str(folder / "logs.txt"),
                "--out",
                str(folder / "run"),
                *options,
            ]
        )
        == 0
    )
    return eexit.open_run(folder / "run")


@pytest.fixture(scope="module")
def answers(trained_classifier):
    """The pipeline's label for each fresh text."""
    pipeline = transformers.pipeline("text-classification", trained_classifier, device="cpu")
    return [each["label"] for each in pipeline(FRESH, batch_size=100)]


def agreement(predictions, answers):
    return np.mean([each.label == answer for each, answer in zip(predictions, answers, strict=True)])


def test_lines_without_labels_give_a_cheaper_model_that_agrees(run, answers):
    predictions = eexit.load(run)(FRESH)
    assert run.certificate.certified and "at least 90% of rows" in run.certificate.statement
    assert sum(len(keys) for keys in run.hashes.keys.values()) == len(TEXTS)
    assert agreement(predictions, answers) >= 0.9
    assert np.mean([each.exit for each in predictions]) < tiny.BLOCKS / 2
    assert run.metrics.accuracy is None and not run.certificate.bounds
    assert run.certificate.details["search"]["heads"].keys() == {"fixed", "tokens"}
    assert "ms a row" in str(run) and "Agreement by class" in (run.folder / "report.html").read_text()
    assert not list(run.folder.rglob("*.features"))
    assert eexit.evaluate(run).agreement == run.metrics.agreement


def test_the_audit_counts_what_differs_from_the_pipeline_in_a_share_of_the_rows(run, answers, capsys):
    predictor = eexit.load(run)
    whole, part = predictor.audit(1.0), predictor.audit(0.2, seed=0)
    differing = sum(each.label != answer for each, answer in zip(predictor(FRESH), answers, strict=True))
    predictor([*FRESH, " "], audit=whole)
    assert (whole.rows, whole.disagreements, whole.alarm) == (len(FRESH), differing, False) and differing
    predictor(FRESH, audit=part)
    assert 70 < part.rows < 130
    logs = run.folder.parent / "logs.txt"
    assert main(["predict", str(run.folder), str(logs), "--audit", "0.01"]) == 0
    assert "audited rows differ" in capsys.readouterr().err


def test_the_servers_audit_notices_a_loss_of_agreement(run, answers):
    predictor = eexit.load(run)
    rows = zip(FRESH, predictor(FRESH), answers, strict=True)
    hard = next(text for text, served, answer in rows if served.label != answer)
    with running(predictor, audit=1.0, workers=2) as client:
        client("/", {"inputs": FRESH[:100]})
        wait_until(lambda: client.metric("eexit_audit_rows_total") == 100)
        assert not client.metric("eexit_audit_alarms_total")
        client("/", {"inputs": [hard] * 12})
        wait_until(lambda: client.metric("eexit_audit_alarms_total"))


def test_rows_with_labels_give_both_accuracies(run, answers):
    truths = [label if row % 2 else None for row, (_, label) in enumerate(ROWS[1000:])]
    metrics = eexit.evaluate(run, pd.DataFrame({"text": FRESH, "label": truths}))
    predictions = eexit.load(run)(FRESH)
    assert metrics.agreement == pytest.approx(agreement(predictions, answers))
    assert metrics.n_labelled == 250
    assert metrics.accuracy == pytest.approx(agreement(predictions[1::2], truths[1::2]))
    assert metrics.reference_accuracy == pytest.approx(np.mean(np.array(answers[1::2]) == truths[1::2]))
    for name, figures in metrics.classes.items():
        own = [
            each.label == name for each, answer in zip(predictions, answers, strict=True) if answer == name
        ]
        assert figures == pytest.approx({"n_test": len(own), "agreement": np.mean(own)})


def test_recalibration_needs_no_labels_and_takes_classes(run, answers, tmp_path):
    fresh = pd.DataFrame({"text": FRESH})
    new = eexit.recalibrate(run, fresh, tmp_path / "new", agreement=0.95, classes=["fruit"], choose_by="time")
    assert new.certificate.details["class_rows"] == {"fruit": answers.count("fruit")}
    assert new.certificate.reference == run.certificate.reference
    assert agreement(eexit.load(new)(FRESH), answers) >= 0.95
    with pytest.raises(EexitError, match="holds the answers of"):
        eexit.recalibrate(
            run, pd.DataFrame(ROWS[1000:], columns=["text", "label"]), tmp_path / "sets", alpha=0.2
        )
    with pytest.raises(EexitError, match="classes names '0'"):
        eexit.recalibrate(new, fresh, tmp_path / "numbered", classes=[0])
    unrelated = fresh.assign(category=np.arange(len(fresh)) % len(run.label_names))
    lossy = eexit.recalibrate(new, unrelated, tmp_path / "lossy", max_accuracy_loss=0.05)
    assert "taken as unlabelled" in str(lossy) and agreement(eexit.load(lossy)(FRESH), answers) >= 0.95
    with pytest.raises(EexitError, match="needs at least 2,995"):
        eexit.recalibrate(run, fresh, tmp_path / "strict", agreement=0.999)


def test_an_int8_export_ends_in_float32_and_is_measured_against_the_model(run, answers, tmp_path):
    predictor = eexit.export(run, tmp_path / "export", int8=True)
    export = eexit.open_run(tmp_path / "export", or_export=True)
    assert [stage["blocks"] for stage in export.description["stages"]][-2:] == [tiny.BLOCKS, 2 * tiny.BLOCKS]
    assert export.certificate.certified and "ms a row" in str(export)
    audit = predictor.audit(1.0)
    found = agreement(predictor(FRESH, audit=audit), answers)
    assert found >= 0.9 and 1 - audit.disagreements / audit.rows == pytest.approx(found)
    assert eexit.evaluate(export, pd.DataFrame({"text": FRESH})).agreement == pytest.approx(found)
    timed = eexit.benchmark(
        export, data=pd.DataFrame({"text": FRESH[:64]}), batch_size=32, rows=64, repeats=2, outside=False
    )
    lines = {(row["engine"], row["name"]): row for row in timed["batches"][0]["contestants"]}
    assert lines["onnx-int8", "early exit"]["agreement"] == agreement(predictor(FRESH[:64]), answers[:64])
    assert lines["onnx-int8", "early exit"]["test_agreement"] == export.metrics.agreement
    assert lines["eager", "stock model"]["agreement"] == 1


@pytest.mark.parametrize(("staged", "pay"), [(1.0, True), (9.0, False)])
def test_an_export_by_time_merges_stages_whose_exits_do_not_pay(run, monkeypatch, staged, pay):
    same, timed = Recalibrator(run, load_model(run, "cpu")), []
    seconds = {"staged": np.full((3, 2), staged), "merged": np.ones((3, 2))}
    monkeypatch.setattr(latency, "written", lambda *arguments: None)
    monkeypatch.setattr(latency, "take_turns", lambda _, rows, *others: timed.extend(rows) or seconds)
    method = replace(same.method, settings=run.settings.updated(choose_by="time"))
    assert method.merges_by_time and not same.method.merges_by_time
    chosen = merged_by_time(method, same, int8=True)
    assert bool(chosen.gates) == pay and chosen.schedule[-1] == method.schedule[-1]
    assert chosen.search["cost_unit"] == "time" and chosen.search["exit_costs"][-1] == pytest.approx(1)
    assert timed and set(timed) <= set(same.own.fitted("design").inputs)


def test_fit_keeps_a_head_and_matches_the_datas_labels_to_it(trained_classifier, answers, tmp_path):
    frame = pd.DataFrame([(text, label.upper()) for text, label in ROWS[:1000]], columns=["text", "label"])
    run = eexit.fit(tmp_path / "run", frame, trained_classifier, method="last_exit", keep_head=True, **QUICK)
    assert run.label_names == tuple(tiny.CLASSIFIER_LABELS)
    assert [each.label for each in eexit.load(run)(FRESH)] == answers
    fresh = pd.DataFrame(ROWS[1000:], columns=["text", "label"])
    lossy = eexit.recalibrate(run, fresh, tmp_path / "loss", max_accuracy_loss=0.05)
    assert "at most 0.05 below" in lossy.certificate.statement
    assert "with texts cut to" in lossy.certificate.reference
    metrics = eexit.evaluate(lossy, fresh)
    assert metrics.reference_accuracy - metrics.accuracy <= 0.05 and metrics.flops_fraction < 0.7
    with pytest.raises(EexitError, match="'tree', and the head that is to be kept"):
        eexit.fit(tmp_path / "other", frame.replace("FRUIT", "tree"), trained_classifier, keep_head=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agreement": 0.99}, "299"),
        ({"method": {"agreement": 0.999}}, "2,?995"),
        ({"agreement": 0.9, "classes": ["tree"]}, "classes names 'tree'"),
        ({"agreement": 0.9, "regime": "joint"}, "would change the model"),
        ({"max_accuracy_loss": 0.1}, "needs rows with the model's labels"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message, trained_classifier, tmp_path):
    with pytest.raises(EexitError, match=message):
        eexit.speedup(tmp_path / "run", TEXTS, trained_classifier, **options)
    assert not (tmp_path / "run").exists()


def test_repeats_that_would_leave_nothing_certified_are_refused_before_training(trained_classifier, tmp_path):
    train = list(dict.fromkeys(TEXTS))[:300]
    fresh = [text for text in dict.fromkeys(FRESH) if text not in train]
    # 0.95 needs 59 rows, and 93 for one miss.
    for texts, message in [(fresh[:50] + fresh[:15], "needs 59"), (fresh[:84] + train[:1], "1 of the 85")]:
        held_out = {"calibration": pd.DataFrame({"text": texts}), "test": pd.DataFrame({"text": fresh[100:]})}
        with pytest.raises(EexitError, match=message):
            eexit.speedup(tmp_path / "run", train, trained_classifier, agreement=0.95, **held_out)


def test_only_the_calibration_rows_need_labels_for_the_loss_of_accuracy(trained_classifier, tmp_path):
    held_out = pd.DataFrame(ROWS[1000:], columns=["text", "label"])
    options = {"calibration": held_out, "test": held_out, "pooling": "fixed"} | QUICK
    run = eexit.speedup(tmp_path / "run", TEXTS[:200], trained_classifier, max_accuracy_loss=0.1, **options)
    assert run.certificate.certified and run.metrics.n_labelled == run.metrics.n_test
