"""The rules that a search can choose, served live."""

from dataclasses import replace

import pytest

from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.serving.engines.eager import EagerEngine
from eexit.serving.predictor import Predictor
from tests.serving.test_predictor import TEXTS, offline


@pytest.mark.parametrize(
    "options",
    [
        {"method": "tight"},
        {"method": "single_exit"},
        {"method": "stop_then_calibrate", "stop": {"confidence": 0.8}},
        {"method": "stop_then_calibrate", "stop": {"gate": "learned"}, "max_flops": 0.45},
        {"method": "auto"},
    ],
    ids=str,
)
def test_the_predictor_answers_as_offline_routing_does(text_run, options):
    outputs, _ = read_outputs(text_run.folder / "logits.npz")
    design, calibration = outputs["design"], outputs["calibration"]
    method = design_method(MethodSettings().updated(**options), design, design.n_exits, len(calibration))
    run = replace(text_run, rule=method.calibrate(calibration)[0])
    predictor, expected = Predictor(run, EagerEngine(load_model(run, "cpu"))), offline(run, run.rule)
    assert len({each.exit for each in expected}) > 1 or options["method"] in ("single_exit", "auto")
    assert predictor(TEXTS, batch_size=7) == expected
    assert predictor(TEXTS[:20], batch_size=1) == expected[:20]
