"""An engine that eexit does not have, in one file: registered, calibrated, loaded, measured and timed."""

import copy

import pytest

import eexit
from eexit.serving.engines.choice import ENGINES
from tests import tiny


class HalfWeights(eexit.EagerEngine):
    """The backbone's weights are rounded to float16."""

    name = "half-weights"
    precision = "float16 weights"
    tolerance = 2e-2

    def __init__(self, model):
        rounded = copy.deepcopy(model)
        rounded.backbone.half().float()
        super().__init__(rounded)


@pytest.fixture(autouse=True)
def registered():
    eexit.register_engine(HalfWeights)
    yield
    del ENGINES[HalfWeights.name]


def test_it_gets_its_own_threshold_and_serves_with_it(text_run, tmp_path):
    with pytest.raises(eexit.EexitError, match="no threshold for the half-weights engine"):
        eexit.load(text_run, engine="half-weights")
    run = eexit.add_engines(text_run, ["half-weights"], tmp_path / "run")
    predictor = eexit.load(run, engine="half-weights")
    certificate, own = predictor.certificate, text_run.certificate
    assert isinstance(predictor.engine, HalfWeights) and certificate.precision == "float16 weights"
    assert certificate.certified and 0 < abs(certificate.threshold - own.threshold) < 0.1
    texts = [text for text, _ in tiny.sentences(40, seed=3)]
    assert sum(a == b for a, b in zip(predictor(texts), eexit.load(run)(texts), strict=True)) >= 38
    assert eexit.evaluate(run, engine="half-weights")["coverage"] == predictor.run.metrics["coverage"]
    timings = eexit.benchmark(run, engine="half-weights", batch_size=4, rows=8, repeats=2, outside=False)
    assert "half-weights" in str(timings["batches"])


def test_an_engine_that_serves_other_logits_than_it_is_calibrated_on_is_refused(
    text_run, tmp_path, monkeypatch
):
    def flipped(self, batch, start, stop):
        batch, logits = eexit.EagerEngine.run_blocks(self, batch, start, stop)
        return batch, logits.flip(-1)

    monkeypatch.setattr(HalfWeights, "run_blocks", flipped)
    with pytest.raises(eexit.EexitError, match="As it serves"):
        eexit.add_engines(text_run, "half-weights", tmp_path / "run")
