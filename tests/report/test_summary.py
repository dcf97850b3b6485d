import re
from dataclasses import replace

from eexit.cli.fit import FitCLI
from eexit.pipeline.certify import certify_logits
from eexit.report.agreement import lowest_classes
from eexit.report.summary import TRAIN_BACKBONE, summary
from tests.guarantees.synthetic import arrays


def text_of(run):
    return summary(run)


def test_users_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "a\x1b[2Jb", "c", "d", "e"]
    run = certify_logits(arrays() | {"label_names": names}, tmp_path, method="mondrian_label")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert "\x1b" not in text_of(run) and r"a\x1b[2Jb" in text_of(run)


def test_only_a_certified_run_is_called_guaranteed(tmp_path):
    texts = {
        name: text_of(certify_logits(arrays(), tmp_path / name, method=name))
        for name in ("pathwise", "naive")
    }
    assert texts["pathwise"].startswith("Guaranteed") and "rests on" in texts["pathwise"]
    assert texts["naive"].startswith("NOT CERTIFIED") and "rests on" not in texts["naive"]


def test_the_average_is_said_of_the_coverage_and_not_of_the_exit(tmp_path):
    text = " ".join(text_of(certify_logits(arrays(), tmp_path, method="single_exit")).split())
    assert "at least 0.9, on average over calibration draws. Every row stops after block" in text


def test_a_frozen_run_that_saves_little_is_told_to_train_its_backbone(text_run, monkeypatch):
    metrics = text_run.metrics
    monkeypatch.setattr(type(text_run), "metrics", metrics)

    def advised(flops, **changes):
        run = replace(text_run, certificate=text_run.certificate.model_copy(update=changes))
        metrics["flops_fraction"] = flops
        return "--training.regime" in summary(run)

    assert advised(0.9) and not advised(0.5) and not advised(0.9, frozen_backbone=False)


def test_the_suggested_recipe_trains_the_backbone(tmp_path):
    [name] = re.findall(r"recipe (\w+)", TRAIN_BACKBONE)
    options = FitCLI(["--config", name, f"--out={tmp_path}"]).config_init
    assert f"--training.regime {options.training.regime}" in TRAIN_BACKBONE


def test_of_many_classes_only_those_that_disagree_are_called_lowest():
    def line(*shares):
        return lowest_classes([(f"c{n}", {"agreement": s, "n_test": n + 1}) for n, s in enumerate(shares)])

    assert line(0, 1) == "'c0' 0.000 (1 row), 'c1' 1.000 (2 rows)"
    assert line(0, 0.5, 1, 1) == "lowest: 'c0' 0.000 (1 row), 'c1' 0.500 (2 rows)"
    assert line(1, 1, 1, 1) == "all 4 classes among these rows agree fully"
