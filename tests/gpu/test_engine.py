"""The graphs engines against the general one: on a GPU if there is one, and otherwise in simulation."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

from eexit.bench.contestants import RowWindow, stopped_rows
from eexit.serving.engines.eager import EagerBf16, EagerEngine

pytest.importorskip("triton", reason="Triton is not installed")

from eexit.conformal.outputs import Rows
from eexit.errors import EexitError
from eexit.methods import agreement
from eexit.methods.out_of_scope import ScopeTest
from eexit.methods.pathwise import PathwiseRule
from eexit.methods.routing import route
from eexit.methods.scoring import Scoring
from eexit.methods.stopping import Gate, GatedRule
from eexit.models.strangeness import fit_detectors
from eexit.serving.engines.cuda import Graphs, GraphsBf16, pooled
from eexit.serving.engines.cuda import device as cuda
from eexit.serving.engines.cuda.runner import LAUNCH_VARIABLE, LAUNCHES
from tests import tiny

SHORT = [text for text, _ in tiny.sentences(21, seed=1)]
TEXTS = [" ".join([text] * 4) if row % 5 == 2 else text for row, text in enumerate(SHORT)]
PIXELS = np.random.default_rng(0).integers(256, size=(5, 3, 3, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]
RULE = PathwiseRule(schedule=(0, 1, 2, 3), threshold=3.0)


def rows_of(inputs):
    return Rows(torch.arange(len(inputs)))


class Scores(list):
    """Stands in for a monitor, and keeps each row's confidence."""

    alarm = False

    def __bool__(self):
        return True

    def update(self, scores):
        self += scores[:, 0].tolist()


def answers(engine, inputs, rule, batch_size, watched=False):
    monitor = Scores() if watched else None
    found = [
        (row, part.depth, members, (label, empty, answered, scores))
        for part in stopped_rows(engine, rule, RowWindow(inputs, None), batch_size, monitor)
        for row, members, label, empty, answered, scores in zip(
            *(
                each.tolist()
                for each in (part.ids, part.sets, part.labels, part.empty, part.answered, part.probabilities)
            ),
            strict=True,
        )
    ]
    return sorted(found), monitor and dict(enumerate(monitor))


def check(engine, inputs, rule, batch_size):
    expected, _ = answers(EagerEngine(engine.model), inputs, rule, 4)
    for found, wanted in zip(answers(engine, inputs, rule, batch_size)[0], expected, strict=True):
        assert found == (*wanted[:3], (*wanted[3][:3], pytest.approx(wanted[3][3], abs=1e-3)))
    return {depth for _, depth, _, _ in expected}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_one_row_at_a_time_gives_the_general_answers(build, device, monkeypatch, launch):
    if launch == "conditional" and not cuda.has_conditional_nodes():
        pytest.skip("this torch has no conditional graph nodes")
    monkeypatch.setenv(LAUNCH_VARIABLE, launch)
    engine = Graphs(build("bert", device))
    assert len(check(engine, TEXTS[:8], RULE, 1)) > 2
    runners_up = -EagerEngine(engine.model).logits(TEXTS[3:7])[:, 1].log_softmax(-1).median(-1).values
    sparse = PathwiseRule(schedule=(1, 3), threshold=float(runners_up.quantile(0.5)))
    assert check(engine, TEXTS[3:7], sparse, 1) == {2, 4}
    check(engine, TEXTS[:2], RULE.with_policy(continuation=0.5), 1)


def test_pooled_batches_give_the_general_answers_and_are_full(build, device, monkeypatch):
    sizes, launch = [[] for _ in RULE.schedule], pooled.PooledRunner.launch

    def counted(self, position, slots, *batch):
        sizes[position].append(len(slots))
        launch(self, position, slots, *batch)

    monkeypatch.setattr(pooled.PooledRunner, "launch", counted)
    engine = Graphs(build("bert", device))
    assert len(check(engine, TEXTS, RULE, 2)) > 2
    assert engine.runner.pool.n_slots < len(TEXTS)  # So slots were used again.
    assert all(set(stage[:-1]) <= {2} for stage in sizes)


@pytest.mark.parametrize(
    "rule",
    [
        GatedRule(schedule=(0, 2, 3), threshold=1.0, gate=Gate(levels=(0.75, 0.8))),
        PathwiseRule(schedule=(1, 3), threshold=0.9, scoring=Scoring(kind="aps", randomised=True)),
    ],
)
def test_other_rules_are_stepped_on_the_host(build, device, rule):
    assert len(check(Graphs(build("bert", device)), TEXTS[:10], rule, 3)) > 1


def test_the_out_of_scope_test_runs_on_the_strangeness_that_the_graphs_send(build, device):
    model, inputs = copy.deepcopy(build("bert", device)), SHORT[:5]
    with torch.no_grad():
        features = model.fixed_features(
            model.on_device([text for text, _ in tiny.sentences(40, seed=0)])
        ).cpu()
    model.detectors = fit_detectors(features, torch.zeros(40), features[:0], model.fixed_widths).to(device)
    engine, expected = Graphs(model), EagerEngine(model).outputs(inputs)
    torch.testing.assert_close(engine.outputs(inputs[:2]), expected[:2], atol=2e-4, rtol=2e-4)
    limits = tuple(expected[..., -1].sort(0).values[2:4].mean(0).tolist())
    test = ScopeTest(flag_above=limits, hold_above=limits)
    rule = PathwiseRule(schedule=(1, 3), threshold=0.0, on_empty="best_label", scope_test=test)
    assert check(engine, inputs, rule, 1) == check(engine, inputs, rule, 3) == {2, 4}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("roberta", {"head": "pooler"}),
        ("distilbert", {"head": "mlp", "pooling": "attention"}),
        ("gpt2", {"head": "linear"}),
        ("vit", {}),
        ("resnet56", {}),
    ],
)
def test_logits_are_the_models_own(build, device, family, options):
    model = build(family, device, **options)
    engine, inputs = Graphs(model), IMAGES[:2] if model.kind == "image" else TEXTS[1:3]
    expected = EagerEngine(model).logits(inputs)
    torch.testing.assert_close(engine.logits(inputs), expected, atol=2e-4, rtol=2e-4)
    torch.testing.assert_close(engine.logits(inputs[:1]), expected[:1], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("family", "batch_size"), [("bert", 1), ("gpt2", 2)])
def test_a_kept_head_follows_an_exit_on_the_embeddings(build, device, family, batch_size):
    model = build(family, device, 2, keep_head=True, exits=(0, 2), pooling="tokens")
    engine, gates = Graphs(model), (agreement.Gate(), agreement.Gate(carry=0.5))
    torch.testing.assert_close(engine.logits(TEXTS[:2])[:, -1], model.reference(TEXTS[:2]), atol=2e-4, rtol=0)
    middle = float(gates[0].confidence(EagerEngine(model).logits(TEXTS[:6])[:, 0]).quantile(0.5))
    rule = agreement.AgreementRule(schedule=(0, 1, 2), gates=gates, threshold=middle)
    assert {0} < check(engine, TEXTS[:6], rule, batch_size)
    rounded = GraphsBf16(model).logits(TEXTS[:1])[:, -1]
    torch.testing.assert_close(rounded, model.reference(TEXTS[:1]), atol=0.1, rtol=0)
    torch.testing.assert_close(EagerBf16(model).logits(TEXTS[:1])[:, -1], rounded, atol=0.1, rtol=0)


def test_bfloat16_serves_the_logits_that_it_is_calibrated_on(build, device):
    model = build("bert", device)
    engine, inputs = GraphsBf16(model), SHORT[:4]
    logits = torch.cat([engine.logits([text]) for text in inputs])
    assert 1e-4 < (logits - EagerEngine(model).logits(inputs)).abs().max() < 0.2 * logits.std()
    # One row's first score is just within the threshold, and then just outside it.
    score = float(-logits[0, 0].double().log_softmax(0).sort().values[-2])
    for threshold in (score + 1e-9, score - 1e-9):
        rule = PathwiseRule(schedule=RULE.schedule, threshold=threshold)
        routed = route(rule, logits, rows_of(inputs))
        found, _ = answers(engine, inputs, rule, 1)
        assert [(depth - 1, members) for _, depth, members, _ in found] == list(
            zip(routed.exit.tolist(), routed.sets.tolist(), strict=True)
        )
        assert (found[0][1] == 1) == (threshold < score)


def test_a_model_with_one_exit_is_one_graph_and_another_rule_needs_no_capture(build, device):
    engine = Graphs(build("vit", device, exits=(4,)))
    for threshold in (0.5, 2.0):
        assert check(engine, IMAGES[:2], PathwiseRule(schedule=(0,), threshold=threshold), 1) == {4}
    assert len(engine.runner.gpu.graphs) == 1
    assert check(engine, IMAGES, PathwiseRule(schedule=(0,), threshold=1.0), 2) == {4}


@pytest.mark.parametrize("batch_size", [1, 2])
def test_watched_rows_report_their_confidence(build, device, batch_size):
    model, rule = build("bert", device), PathwiseRule(schedule=(1, 2), threshold=3.0)
    found, expected = (
        answers(kind(model), SHORT[:3], rule, batch_size, watched=True) for kind in (Graphs, EagerEngine)
    )
    assert found[1] == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_nan_logits_name_their_row_and_leave_nothing_behind(build, device, batch_size):
    model = copy.deepcopy(build("bert", device))
    model.backbone.model.embeddings.word_embeddings.weight.data[tiny.tokenizer("bert").vocab["owl"]] = (
        torch.nan
    )
    engine, rule = Graphs(model), PathwiseRule(schedule=(0, 1), threshold=9.0)
    with pytest.raises(EexitError, match="Input 11 gives NaN"):
        answers(engine, ["the cat"] * 11 + ["the cat and the owl"], rule, batch_size)
    check(engine, ["a fig", "the red red red dog"], rule, batch_size)


def test_a_bank_grows_for_longer_texts_and_no_rows_need_none(build, device):
    engine, rule = Graphs(build("bert", device)), PathwiseRule(schedule=(0, 1), threshold=9.0)
    assert answers(engine, [], rule, 2) == ([], None)
    for texts, tokens in ((["cat", "a dog"], 32), (["cat", "dog " * 200], 96), (["fig", "red"], 96)):
        check(engine, texts, rule, 2)
        assert engine.runner.pool.tokens == tokens


def test_an_unknown_launch_is_refused(build, device, monkeypatch):
    monkeypatch.setenv(LAUNCH_VARIABLE, "quick")
    with pytest.raises(EexitError, match="Choose from: second_stream"):
        Graphs(build("bert", device))


def test_what_is_missing_is_named(monkeypatch):
    gpu = torch.device("cuda")
    assert Graphs.unavailable(torch.device("cpu")) == "it needs a CUDA GPU"
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler" in Graphs.unavailable(gpu)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert GraphsBf16.unavailable(gpu) == "Triton is not installed"
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 5))
    assert "compute capability" in Graphs.unavailable(gpu)
