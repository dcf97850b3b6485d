"""Checks that only a GPU can make: BERT-base and ViT-L/16 on random weights, and a run from fit to sets."""

import gc
from functools import partial

import psutil
import pytest
import torch

import eexit
from eexit.bench.contestants import RowWindow, stopped_rows
from eexit.bench.workloads import Replay, spread
from eexit.conformal.outputs import Rows
from eexit.conformal.scores import negative_log_probability
from eexit.methods.routing import route
from eexit.serving.engines.choice import engine_type
from eexit.serving.engines.eager import EagerEngine
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")

DEVICE, ROWS, BATCH = "cuda:0", 256, 32
DISTANCE = {"graphs": 1e-3, "graphs-bf16": 0.1}
"""A row with a score this near the threshold, at an exit that it reaches, may get another set."""
CASES = [("bert-base", "graphs"), ("bert-base", "graphs-bf16"), ("vit-large", "graphs-bf16")]
HOST_SLACK = 64 * 2**20


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id="-".join(case), marks=pytest.mark.xdist_group("-".join(case))) for case in CASES
    ],
)
def served(request):
    """The replay, the engine, its rule, and the logits that a calibration would see."""
    model, name = request.param
    replay = Replay(model, ROWS, partial(spread, fraction=0.5), torch.device(DEVICE))
    engine = engine_type(name)(replay.model)
    return replay, engine, *replay.rule(engine.logits)


def sets_and_exits(engine, inputs, rule, batch_size):
    stopped = stopped_rows(engine, rule, RowWindow(inputs, None), batch_size)
    rows, order = torch.cat([torch.from_numpy(part.ids) for part in stopped]).sort()
    assert rows.tolist() == list(range(len(inputs)))
    exits = torch.cat([torch.full((len(part.ids),), part.depth - 1) for part in stopped])
    return torch.cat([torch.from_numpy(part.sets) for part in stopped])[order], exits[order]


def test_logits_are_near_the_general_engines(served):
    replay, engine, _, logits = served
    expected = EagerEngine(replay.model).logits(replay.inputs[:BATCH])
    error = (logits[:BATCH] - expected).norm() / expected.norm()
    assert error < (1e-3 if engine.precision == "float32" else 0.3)


@pytest.mark.parametrize("batch_size", [1, BATCH])
def test_sets_are_those_of_the_plain_rule_except_near_the_threshold(served, batch_size):
    replay, engine, rule, logits = served
    expected = route(rule, logits, Rows(torch.arange(ROWS)))
    sets, exits = sets_and_exits(engine, replay.inputs, rule, batch_size)
    scores = negative_log_probability(logits) - torch.tensor(rule.scoring.offsets)[:, None]
    margins = (
        (scores - rule.threshold).abs().amin(-1).cummin(1).values.gather(1, expected.exit[:, None])[:, 0]
    )
    differ = (sets != expected.sets).any(1) | (exits != expected.exit)
    assert len(exits.unique()) > 5
    assert (margins[differ] <= DISTANCE[engine.name]).all()
    assert differ.float().mean() < (0.02 if engine.precision == "float32" else 0.5)


def test_one_row_is_served_on_exactly_its_own_logits(served):
    """With many labels every row is near the threshold, so this leaves no room for rounding."""
    replay, engine, rule, _ = served
    inputs = replay.inputs[:64]
    expected = route(
        rule, torch.cat([engine.logits([row]) for row in inputs]), Rows(torch.arange(len(inputs)))
    )
    sets, exits = sets_and_exits(engine, inputs, rule, 1)
    assert torch.equal(sets, expected.sets)
    assert torch.equal(exits, expected.exit)


@pytest.mark.parametrize("batch_size", [1, BATCH])
def test_ten_times_the_rows_give_the_same_sets_in_the_same_memory(served, batch_size):
    replay, engine, rule, _ = served
    first, peaks = sets_and_exits(engine, replay.inputs, rule, batch_size), []
    for windows in (2, 20):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(windows):
            assert all(map(torch.equal, first, sets_and_exits(engine, replay.inputs, rule, batch_size)))
        gc.collect()
        peaks.append((torch.cuda.max_memory_allocated(), psutil.Process().memory_info().rss))
    (device_before, host_before), (device_after, host_after) = peaks
    assert device_after <= 1.02 * device_before
    assert host_after <= 1.1 * host_before + HOST_SLACK


def test_a_run_is_calibrated_and_served_by_each_graphs_engine(fit_text, tmp_path):
    run = fit_text(tmp_path, trainer={"accelerator": "gpu", "devices": 1}, engines=list(DISTANCE))
    texts = [text for text, _ in tiny.sentences(200, seed=1)]
    expected = eexit.load(run.folder, device=DEVICE)(texts)
    for name, share in (("graphs", 0.99), ("graphs-bf16", 0.9)):
        predictor = eexit.load(run.folder, engine=name, device=DEVICE)
        assert predictor.engine.name == predictor.certificate.engine == name
        for batch_size in (1, 16):
            found = predictor(texts, batch_size=batch_size)
            assert sum(a.set == b.set for a, b in zip(found, expected, strict=True)) >= share * len(texts)
