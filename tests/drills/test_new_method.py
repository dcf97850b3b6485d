"""A method that eexit does not have, in one file: registered, fitted, saved, loaded and picked by auto."""

import subprocess
import sys
from typing import ClassVar

import pytest
import torch

import eexit
from eexit.conformal.scores import at_label, set_sizes
from eexit.methods import METHODS, RULES
from eexit.methods.base import fill_empty
from tests import tiny


class RunningMeanRule(eexit.Rule):
    """Score the mean of the logits so far. The set of the last scheduled exit is returned."""

    name: ClassVar[str] = "running_mean"
    calibrated: ClassVar[tuple[str, ...]] = ("cutoff",)

    cutoff: float

    def start(self, rows):
        return {"total": torch.zeros(len(rows), 1, dtype=torch.float64)}

    def step(self, state, position, logits):
        total = state["total"] + logits.double()
        scores = -(total / (position + 1)).log_softmax(-1)
        return {"total": total, "scores": scores}, set_sizes(scores <= self.cutoff) < 0

    def answer(self, state):
        return fill_empty(state["scores"] <= self.cutoff, state["scores"], "best_label")


class RunningMean(eexit.Method):
    name = "running_mean"
    rule_type = RunningMeanRule
    offered_to_auto = True

    def calibrate(self, calibration):
        def true_scores(chunk):
            mean = chunk.logits[:, list(self.schedule)].double().mean(1)
            return at_label(-mean.log_softmax(-1), chunk.labels)

        cutoff, claim = self.split_conformal(calibration, calibration.gather(true_scores), "")
        return RunningMeanRule(schedule=self.schedule, cutoff=cutoff), claim


@pytest.fixture(autouse=True)
def registered():
    eexit.register_method(RunningMean)
    yield
    del METHODS[RunningMean.name], RULES[RunningMeanRule.name]


def test_it_is_fitted_saved_and_served(fit_text, tmp_path):
    run = fit_text(tmp_path / "run", method="running_mean")
    assert run.certificate.certified and run.metrics["coverage"] > 0.8
    assert run.rule.cutoff == pytest.approx(run.certificate.threshold + run.certificate.rounding)
    assert isinstance(run.method, RunningMean) and run.certificate.rounding > 0
    texts = [text for text, _ in tiny.sentences(20, seed=3)]
    predictor = eexit.load(run)
    scores = -predictor.engine.logits(texts).mean(1).log_softmax(-1)
    expected = [
        [run.label_names[at] for at in (row <= max(run.rule.cutoff, row.min())).nonzero()] for row in scores
    ]
    assert [each.set for each in predictor(texts)] == expected
    assert eexit.add_engines(run, ["eager-bf16"], tmp_path / "more").certificate.engines[0].certified

    code = "import sys, eexit; eexit.open_run(sys.argv[1])"
    elsewhere = subprocess.run([sys.executable, "-c", code, run.folder], capture_output=True, text=True)
    assert "import the module that registers it" in elsewhere.stderr


def test_auto_picks_it_where_it_is_best(tmp_path):
    """The exits are equally good and err independently, so that only their mean gives small sets."""
    generator, arrays = torch.Generator().manual_seed(0), {}
    for role in ("design", "calibration", "test"):
        labels = torch.randint(6, (600,), generator=generator)
        logits = torch.randn(600, 4, 6, generator=generator) + 1.3 * torch.eye(6)[labels][:, None]
        arrays |= {f"{role}_logits": logits, f"{role}_labels": labels}
    run = eexit.certify_logits(arrays, tmp_path / "run", method="auto", max_flops=1.0)
    assert run.certificate.method == "running_mean" and run.metrics["coverage"] > 0.86
    assert (
        run.metrics["set_size"]
        < eexit.certify_logits(arrays, tmp_path / "last", method="last_exit").metrics["set_size"] - 1
    )


def test_a_rule_that_lists_no_thresholds_is_said_to_have_no_room(fit_text, tmp_path, monkeypatch):
    monkeypatch.setattr(RunningMeanRule, "calibrated", ())
    certificate = fit_text(tmp_path / "run", method="running_mean", trainer={"max_epochs": 1}).certificate
    assert certificate.rounding == 0 and any("no room for rounding" in each for each in certificate.warnings)


def test_the_names_of_eexits_own_methods_are_taken():
    with pytest.raises(eexit.EexitError, match="Pathwise is called pathwise"):
        eexit.register_method(type("Mine", (RunningMean,), {"name": "pathwise"}))


def test_a_rule_that_would_be_loaded_as_another_is_refused(text_run, tmp_path, monkeypatch):
    class Unnamed(RunningMeanRule):
        """It inherits the name, so it would be loaded as its parent."""

    calibrate = RunningMean.calibrate

    def as_unnamed(self, calibration):
        rule, claim = calibrate(self, calibration)
        return Unnamed(**dict(rule)), claim

    monkeypatch.setattr(RunningMean, "calibrate", as_unnamed)
    with pytest.raises(eexit.EexitError, match="Unnamed would be loaded as another rule"):
        eexit.certify_logits(text_run, tmp_path / "run", method="running_mean")
    assert not (tmp_path / "run").exists()
