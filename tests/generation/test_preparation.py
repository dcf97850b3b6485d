"""Choices on the design role, and the certificate of adaptive mode."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from eexit.errors import EexitError
from eexit.generation import design as drafting
from eexit.generation import fitting as prompts
from eexit.generation.design import ExitSearch, choose_rule
from eexit.generation.fitting import Outcomes, PromptTrial, Trace, disagreement, trace
from eexit.generation.modes import AdaptiveDecoding, DraftRule, ExactDecoding, TokenExitTest, decay
from eexit.generation.plan import Measurement, stored_prompts
from eexit.generation.prepare import certify_level, check_generation, in_sequence
from eexit.generation.settings import GenerationSettings
from eexit.models.decoders import ExitDecoder
from eexit.models.decoders.stock import from_stock
from eexit.report.page import render
from eexit.tasks.language.report import generation_blocks, generation_sections
from tests import tiny_decoders as tiny

QUICK = {"signal": "draft", "exits": [3], "decay": False, "thresholds": 2}


def test_disagreement_is_the_edit_distance_over_the_longer_length():
    assert disagreement([*map(ord, "kitten")], [*map(ord, "sitting")]) == 3 / 7
    assert (disagreement([5, 50000], [5, 50000]), disagreement([1], [2, 3])) == (0, 1)


def test_a_level_is_wrongly_certified_in_at_most_delta_of_the_draws():
    """The risks are not monotone, and several lie just above a level."""
    risks, n = [0.02, 0.101, 0.08, 0.2, 0.251, 0.252, 0.253, 0.254, 0.1, 0.501, 0.502, 0.9, 0.1], 96
    settings, draws, outcomes = GenerationSettings(), np.random.default_rng(0), []
    others = dict.fromkeys(("identical_rate", "early_exit_rate", "expected_depth", "flops_fraction"), 0)

    def measure(index):
        assert index < len(risks) - 1
        return Measurement(
            threshold=index, prompts=n, disagreement=draws.binomial(n, risks[index]) / n, **others
        )

    for _ in range(1000):
        tested = in_sequence(measure, range(len(risks)), n, settings)
        levels = [certify_level(level, tested, n, settings) for level in settings.levels]
        outcomes.append([risks[int(level.threshold)] if level.certified else 0 for level in levels])
    wrong = (np.array(outcomes) > settings.levels).mean(0)
    assert wrong.max() <= settings.delta and wrong.min() > 0
    assert (np.array(outcomes).mean(0) > [0.01, 0.08, 0.1]).all()


def test_what_was_calibrated_is_what_is_served(generator, documents):
    ours = generator("llama")
    plan, level = ours.plan, ours.plan.levels[-1]
    cut = prompts.openings(documents(2), 32, prompts.lengths(10, "calibration", 0))
    assert level.certified and plan.n_calibration == len(cut) and len(set(map(len, cut))) > 5
    texts = [ours.model.decoder.tokenizer.decode(prompt) for prompt in cut]
    adaptive = ours.generate(texts, mode="adaptive", disagreement=0.5, batch_size=5)
    losses = [disagreement(a.tokens, b.tokens) for a, b in zip(adaptive, ours.generate(texts), strict=True)]
    (tested,) = (each for each in plan.tested if each.threshold == level.threshold)
    assert 0 < np.mean(losses) == pytest.approx(tested.disagreement)
    assert np.mean([depth for each in adaptive for depth in each.depths]) == pytest.approx(
        tested.expected_depth
    )


def test_calibration_and_test_documents_change_no_choice(pair, prepare, documents):
    model = pair("gpt2")[1]
    first = prepare(model, signal="draft")
    other = prepare(model, {"calibration": documents(8), "test": documents(9)}, signal="draft")
    assert first.plan.adaptive == other.plan.adaptive and first.plan.tested != other.plan.tested
    assert first.plan.tested[0].threshold == other.plan.tested[0].threshold
    assert all(
        torch.equal(first.weights[name], other.weights[name]) for name in first.weights if name != "prompts"
    )
    assert [prompt[0] for prompt in stored_prompts(other.weights)] == [
        int(each[0]) for each in documents(9)[:8]
    ]


def test_estimates_equal_real_decoding_where_they_can(generator, documents):
    """Leaving at the last block fills no cache, and the first wrong token shows in both."""
    ours, cut = generator("gpt2"), [each[:6].tolist() for each in documents(5, 12)]
    traced, draft = trace(ours.model, cut, 12, 5, "design"), ours.draft
    search = ExitSearch(
        "draft", draft, {4: traced.outcomes(draft, 4)}, traced, GenerationSettings(new_tokens=12)
    )
    curve, full = search.curve(TokenExitTest(draft, (4,), 1, 12)), traced.table(traced.chosen, -1)[:, 1:]
    assert decay(0, 12) == 1 and curve[0].disagreement == 0 < curve[60].disagreement
    rows = AdaptiveDecoding(TokenExitTest(draft, (4,), curve[60].threshold, 12), cut, 12).finish().rows
    spoilt = [
        next((1 - step / end for step in range(1, end) if row.new_tokens[step] != tokens[step - 1]), 0)
        for row, tokens, end in zip(rows, full.tolist(), traced.lengths.tolist(), strict=True)
    ]
    assert np.mean(spoilt) == pytest.approx(curve[60].disagreement)

    replayed = list(drafting.replay(traced.outcomes(draft, 2), traced.lengths.tolist(), 3, -1, 12))
    decoding = ExactDecoding(DraftRule(draft, 2, 3, -1), cut, 12).finish()
    assert sum(replayed) == sum(row.drafted for row in decoding.rows)


def test_a_rule_whose_filled_caches_do_harm_loses_to_one_at_the_ends(generator, documents, monkeypatch):
    ours, settings = generator("gpt2"), GenerationSettings(new_tokens=12, disagreement=0.01)
    traced = trace(ours.model, [each[:6].tolist() for each in documents(5, 24)], 12, 24, "design")

    outcomes = Trace.outcomes

    def flattering(self, signal, depth, known):
        confidence, agrees = outcomes(self, signal, depth)
        return Outcomes(confidence, torch.full_like(agrees, depth == 2))

    monkeypatch.setattr(Trace, "outcomes", flattering)

    def inner_exits(harm):
        def measure(self, rule):
            return SimpleNamespace(disagreement=harm * (2 in rule.exits))

        monkeypatch.setattr(PromptTrial, "measure", measure)
        return {2, 3} & set(choose_rule({"draft": ours.draft}, traced, settings).exits)

    assert inner_exits(0.0) and not inner_exits(1.0)


@pytest.mark.parametrize(("draft_cost", "pays"), [(0.01, True), (5.0, False)])
def test_exact_mode_drafts_only_where_the_times_say_it_pays(draft_cost, pays, pair, prepare, monkeypatch):
    def costs(signal, depths, counts, settings):
        return {depth: 1 + np.array(counts) * (draft_cost if depth == 3 else 5) for depth in depths}

    monkeypatch.setattr(drafting, "round_costs", costs)
    ours = prepare(pair("gpt2")[1], draft_exit=None, draft_length=None, calibration_prompts=0, **QUICK)
    found = ours.generate("abc")
    assert (found.mode, found.drafted > 0) == ("exact" if pays else "full", pays)
    assert ours.plan.exact.exit == 3 if pays else "Drafting does not pay" in found.notices[0]
    assert [(each.tokens, each.drafted) for each in ours.generate(["abc"] * 4)] == [(found.tokens, 0)] * 4


def test_few_documents_and_a_short_context_certify_nothing_and_say_so(pair, prepare, documents):
    model = pair("gpt_neox", max_position_embeddings=6)[1]
    roles = {role: documents(0, 3) for role in ("train", "design", "calibration")}
    ours = prepare(model, roles | {"test": None}, draft_exit=None)
    assert (ours.plan.new_tokens, ours.plan.prompt_tokens, ours.plan.tested) == (3, 3, ())
    found = ours.generate("ab", mode="adaptive")
    assert (found.mode, found.certified_disagreement, found.tokens) == (
        "full",
        None,
        ours.generate("ab").tokens,
    )
    assert "needs at least 9 calibration prompts, one a document, and there are 3" in found.notices[0]
    stored = type(ours.plan).model_validate_json(ours.plan.model_dump_json())
    for text in (render("", generation_blocks(stored)), str(generation_sections(stored))):
        assert "0.25 is not certified" in text and "With probability" not in text


def test_a_model_that_ends_every_text_at_once_is_prepared(pair, prepare):
    stock = tiny.stock_model("gpt2")
    stock.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY))
    model = ExitDecoder(from_stock(stock, tiny.tokenizer().backend_tokenizer))
    assert prepare(model).generate("ab", mode="adaptive").stop == "end"


def test_recalibration_keeps_the_choices(pair, prepare, documents, tmp_path):
    model, fresh = pair("gpt2")[1], {"train": None, "design": None, "calibration": documents(7, 25)}
    old, new = (
        prepare(model, None, tmp_path, **QUICK),
        prepare(model, fresh, tmp_path, disagreement=0.4, **QUICK),
    )
    assert (new.plan.adaptive, new.plan.exact) == (old.plan.adaptive, old.plan.exact)
    assert new.plan.n_calibration == 25 and [level.disagreement for level in new.plan.levels] == [
        0.1,
        0.4,
        0.5,
    ]
    with pytest.raises(EexitError, match="decay was settled on the train and design roles"):
        prepare(model, fresh, tmp_path, **QUICK | {"decay": True})
    assert "decodes plainly" in prepare(model, fresh, tmp_path, enabled=False).generate("a").notices[0]
    with pytest.raises(EexitError, match="fitted without generation"):
        prepare(model, fresh, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disagreement": 1.0}, "disagreement must lie between 0 and 1"),
        ({"other_disagreements": [float("nan")]}, "other_disagreements must lie"),
        ({"new_tokens": 1}, "new_tokens must be 2 or more"),
        ({"draft_length": 0}, "draft_length must be from 1"),
        ({"draft_exit": 4}, r"draft_exit must be one of \[0, 1, 2, 3\]"),
        ({"signal": "margin", "exits": [4]}, r"margin signal can be read after blocks \[1, 2, 3\]"),
    ],
)
def test_bad_settings_are_refused(settings, message, pair):
    with pytest.raises(EexitError, match=message):
        check_generation(pair("gpt2")[1], GenerationSettings(**settings))
