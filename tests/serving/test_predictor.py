import itertools
import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import eexit
from eexit.conformal.outputs import Rows
from eexit.inputs import input_key
from eexit.methods.routing import route
from eexit.models.flops import measure_latency
from eexit.run.models import load_model
from eexit.serving.engines import eager
from tests import tiny

TEXTS = [text for text, _ in tiny.sentences(157, seed=1)]


@pytest.fixture
def predictor(text_run):
    return eexit.load(text_run.folder, device="cpu")


def watch_blocks(predictor):
    """The shape [rows, tokens] of every call of each block."""
    calls = [[] for _ in predictor.model.backbone.stages]
    for block, shapes in zip(predictor.model.backbone.stages, calls, strict=True):
        block.register_forward_pre_hook(lambda _, args, shapes=shapes: shapes.append(args[0].shape[:2]))
    return calls


def offline(run, rule):
    model, names = load_model(run, "cpu"), run.label_names
    routed = route(rule, model(model.prepare(TEXTS)), Rows(torch.tensor([input_key(text) for text in TEXTS])))
    return [
        eexit.Prediction([names[i] for i in members.nonzero()], names[label], model.depths[exit_index])
        for members, label, exit_index in zip(routed.sets, routed.label, routed.exit, strict=True)
    ]


@pytest.mark.parametrize("budget", [1, 2])
def test_batched_equals_one_at_a_time_equals_offline_routing(predictor, budget):
    expected = offline(predictor.run, predictor.run.rule.with_policy(budget=budget))
    assert len({prediction.exit for prediction in expected}) > 1
    assert [predictor([text], budget=budget)[0] for text in TEXTS] == expected
    for options in ({"batch_size": 1}, {"batch_size": 7, "window": 50}, {"max_wait": 0}, {}):
        assert predictor(TEXTS, budget=budget, **options) == expected


@pytest.mark.parametrize("top_k", [1, 2, None])
def test_scores_are_the_probabilities_at_the_exit_of_the_best_labels_and_the_set(predictor, top_k):
    model, names = predictor.model, list(predictor.labels)
    found = predictor(TEXTS, budget=2, top_k=top_k)
    assert {each.answered for each in found} == {True, False}
    for each, path in zip(found, model(model.prepare(TEXTS)), strict=True):
        scaled = path[each.exit - 1] / predictor.run.rule.head_temperatures[each.exit - 1]
        expected = dict(zip(names, scaled.softmax(0).tolist(), strict=True))
        ranked = sorted(names, key=expected.get, reverse=True)
        assert list(each.scores) == [name for name in ranked if name in ranked[:top_k] + each.set]
        assert each.scores == pytest.approx({name: expected[name] for name in each.scores}, abs=1e-5)
        assert each.score == each.scores[each.label]
        assert each.answered == (len(each.set) == 1 and not each.empty)
        assert json.loads(json.dumps(vars(each))) == vars(each)
    with pytest.raises(eexit.EexitError, match="top_k"):
        predictor(TEXTS, top_k=0)


def test_blocks_after_a_rows_exit_never_run_and_survivors_fill_batches(predictor):
    calls = watch_blocks(predictor)
    exits = Counter(prediction.exit for prediction in predictor(TEXTS, batch_size=8))
    assert len(exits) > 1
    for block, shapes in enumerate(calls):
        full, rest = divmod(sum(count for depth, count in exits.items() if depth > block), 8)
        assert [rows for rows, _ in shapes] == [8] * full + [rest] * bool(rest)


def test_texts_are_grouped_by_length(predictor):
    calls = watch_blocks(predictor)
    predictor(TEXTS, batch_size=8)
    lengths = sorted(len(text.split()) + 2 for text in TEXTS)
    assert [tokens for _, tokens in calls[0]] == [max(lengths[i : i + 8]) for i in range(0, len(TEXTS), 8)]


def test_an_endless_stream_is_read_one_window_at_a_time(predictor):
    read = []
    stream = predictor(
        (read.append(text) or text for text in itertools.cycle(TEXTS)), batch_size=4, window=12
    )
    assert list(itertools.islice(stream, 13)) == predictor(TEXTS[:13])
    assert len(read) == 24


def test_a_budget_holds_for_one_call_only(predictor):
    before = predictor(TEXTS)
    assert {p.exit for p in predictor(TEXTS, budget=3)} == {
        predictor.model.depths[predictor.run.rule.schedule[0]]
    }
    assert predictor(TEXTS) == before


def test_the_callers_precision_does_not_reach_the_scores(predictor):
    logits = []
    predictor.model.heads[predictor.run.rule.schedule[0]].register_forward_hook(
        lambda *a: logits.append(a[2])
    )
    predictor(TEXTS[:32])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            predictor(TEXTS[:32])
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(*logits)


def test_no_rows_give_no_predictions(predictor):
    assert predictor([]) == []


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (b"the cat", {}, "Pass a list"),
        ({"text": ["the cat"]}, {}, "Pass a list"),
        (["the cat", None], {}, "Input 1 is a NoneType"),
        ([("the cat", "a dog")], {}, "Input 0 is a tuple, and this model takes a text"),
        (["\ud83d"], {}, "Input 0 is not valid Unicode"),
        (["the cat"], {"max_wait": -1}, "max_wait"),
        (["the cat"], {"budget": 0}, "budget"),
        (["the cat"], {"batch_size": 0}, "batch size"),
    ],
)
def test_bad_calls_are_refused(predictor, inputs, options, message):
    with pytest.raises(eexit.EexitError, match=message):
        predictor(inputs, **options)


def test_nan_logits_give_no_set(predictor):
    predictor.model.backbone.model.embeddings.word_embeddings.weight[tiny.tokenizer("bert").vocab["owl"]] = (
        torch.nan
    )
    with pytest.raises(eexit.EexitError, match="Input 1 gives NaN"):
        predictor(["the cat", "the owl"])


@pytest.mark.parametrize("head", ["cascade", "linear"])
def test_a_sparse_schedule_gives_the_offline_answers_and_loads_no_later_block(fit_text, tmp_path, head):
    method = eexit.MethodSettings().updated(schedule={"exits": [1, 3]})
    run = fit_text(tmp_path, model={"head": head}, method=method)
    predictor = eexit.load(run.folder, device="cpu")
    assert predictor.model.backbone.n_blocks == 3
    assert predictor(TEXTS, batch_size=7) == offline(run, run.rule)
    assert {prediction.exit for prediction in predictor(TEXTS)} == {1, 3}


def test_latency_is_the_time_of_the_steps_that_an_exit_needs(text_run, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("eexit.models.flops.time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    costs = measure_latency(load_model(text_run, "cpu"), TEXTS[:2])
    # One tick for the embedding, each block and each head.
    assert (costs.spent((0, 1, 2, 3), torch.arange(4)).tolist(), costs.full.tolist()) == ([3, 5, 7, 9], [6])


def test_a_monitor_is_quiet_on_like_rows_and_warns_once_on_others(predictor, caplog):
    monitor, again = predictor.monitor(), predictor.monitor()
    predictor(TEXTS, monitor=monitor)
    predictor(TEXTS, monitor=again, batch_size=1, budget=2)
    assert (monitor.rows, monitor.alarm) == (157, False)
    assert np.array_equal(monitor.capital, again.capital)  # Rows count in input order, under any policy.
    for _ in range(2):
        predictor(["words that it never met"] * 150, monitor=monitor)
    assert monitor.alarm
    assert caplog.text.count("do not look like the calibration rows") == 1


def test_truncated_texts_are_counted(predictor):
    predictor(["cat " * 94, "cat " * 95, "cat " * 500, "cat"])
    assert predictor.truncated == 2


def test_inputs_are_hashed_only_for_a_rule_that_draws(text_run, monkeypatch):
    hashed, predictor = [], eexit.load(text_run.folder)
    monkeypatch.setattr(eager, "input_key", lambda value: hashed.append(value) or 0)
    predictor(["red fox", "the den"])
    assert hashed == []
    predictor(["red fox", "the den"], continuation=0.5)
    assert sorted(hashed) == ["red fox", "the den"]
