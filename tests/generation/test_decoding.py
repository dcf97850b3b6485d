"""The three loops against transformers, whose blocks are made to skip by hooks."""

import itertools
import math
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from eexit.generation import loop
from eexit.generation.loop import ORDERS, Copier, Decoding, Sampling
from eexit.generation.modes import AdaptiveDecoding, DraftRule, ExactDecoding, TokenExitTest
from eexit.generation.signals import SIGNALS, MarginSignal
from eexit.models.flops import count
from tests import tiny_decoders as tiny

PROMPTS = [[5], [9, 3, 9, 3, 9], list(range(20, 43)), [7, 7], [30, 2, 11, 30, 2, 11, 30, 2]]
NEW = 20
families = pytest.mark.parametrize("family", tiny.FAMILIES)


def tokens_of(decoding):
    return [row.new_tokens for row in decoding.finish().rows]


@families
def test_full_depth_equals_transformers_singly_and_in_a_batch(family, pair, generator, monkeypatch):
    monkeypatch.setattr(loop, "PROMPT_CHUNK", 7)
    stock, model = pair(family)[0], generator(family).model
    expected = [
        stock.generate(torch.tensor([prompt]), max_new_tokens=NEW, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in PROMPTS
    ]
    assert tokens_of(Decoding(model, PROMPTS, NEW)) == expected
    assert [tokens_of(Decoding(model, [prompt], NEW))[0] for prompt in PROMPTS] == expected
    ids = torch.tensor([PROMPTS[2]])
    torch.testing.assert_close(model.decoder(ids), stock(ids).logits, atol=1e-4, rtol=1e-4)


@families
@pytest.mark.parametrize(("depth", "length", "gate"), [(0, 5, 0.0), (1, 1, -1.0), (2, 3, 0.2), (3, 7, -1.0)])
def test_exact_greedy_equals_full_depth(family, depth, length, gate, generator):
    rule = DraftRule(generator(family).draft, depth, length, gate)
    expected = tokens_of(Decoding(rule.signal.model, PROMPTS, NEW))
    batch = ExactDecoding(rule, PROMPTS, NEW)
    assert tokens_of(batch) == expected
    singly = [ExactDecoding(rule, [prompt], NEW).finish().rows[0] for prompt in PROMPTS]
    assert [(row.new_tokens, row.accepted) for row in singly] == [
        (row.new_tokens, row.accepted) for row in batch.rows
    ]
    assert 0 < sum(row.accepted for row in singly) < sum(row.drafted for row in singly)


@pytest.mark.parametrize(("family", "depth"), [("gpt2", 0), ("gpt_neox", 1), ("llama", 2)])
def test_exact_sampling_has_the_full_models_distribution(family, depth, pair, prepare):
    stock, model = pair(family, vocab_size=4)
    draft = prepare(model, short_list=3, calibration_prompts=0).draft
    prompt, draws, sampling = [1, 2, 3, 1], 1500, Sampling(temperature=1.5)
    endings = torch.tensor(list(itertools.product(range(4), repeat=4)))
    logits = stock(torch.cat([torch.tensor(prompt).expand(256, -1), endings], 1)).logits[:, 3:-1]
    chances = (logits.double() / 1.5).softmax(-1).gather(2, endings[..., None]).prod(1)[:, 0]
    law = Counter()
    for tokens, chance in zip(endings.tolist(), chances.tolist(), strict=True):
        law[tuple(tokens[: tokens.index(tiny.END) + 1] if tiny.END in tokens else tokens)] += chance

    decoding = ExactDecoding(DraftRule(draft, depth, 2, 0.0), [prompt] * draws, 4, sampling)
    seen = Counter(map(tuple, tokens_of(decoding)))
    common = [tokens for tokens in law if law[tokens] * draws >= 8]
    found, expected = [seen[tokens] for tokens in common], [law[tokens] * draws for tokens in common]
    assert chisquare([*found, draws - sum(found)], [*expected, draws - sum(expected)]).pvalue > 0.01
    accepted, drafted = (sum(getattr(row, name) for row in decoding.rows) for name in ("accepted", "drafted"))
    assert len(common) > 10 and accepted > 100 and drafted - accepted > 100


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7), Sampling(1.0, 5), Sampling(1.3, None, 0.8), Sampling(2, 40, 0.5)]
)
def test_sampling_filters_equal_transformers(sampling):
    expected = logits = 3 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0)).double()
    for warper in (
        TemperatureLogitsWarper(float(sampling.temperature)),
        TopKLogitsWarper(sampling.top_k or 300),
        TopPLogitsWarper(sampling.top_p or 1.0),
    ):
        expected = warper(None, expected)
    torch.testing.assert_close(sampling.probabilities(logits[0]), expected[0].softmax(0))


def skipping_pass(stock, tokens, depths):
    """Blocks pass on the state of a token that has left. Gives each block's output, and the cache."""
    states = []

    def skip(block, arguments, output):
        states.append(torch.where(torch.tensor(depths)[:, None] > len(states), output, arguments[0])[0])
        return states[-1][None]

    with ExitStack() as hooks:
        for block in tiny.blocks_of(stock):
            hooks.enter_context(block.register_forward_hook(skip))
        return states, stock(torch.tensor([tokens]), use_cache=True).past_key_values


def slow_confidence(name, model, weights, states, depth):
    if name == "margin":
        ordered = model.exit_logits(depth - 1, states[depth - 1]).softmax(-1).sort(-1).values
        return ordered[:, -1] - ordered[:, -2]
    if name == "saturation":
        return F.cosine_similarity(states[depth - 1], states[depth - 2]) * (depth > 1)
    normed = F.layer_norm(states[depth - 1], (tiny.WIDTH,))
    return (normed @ weights["classifier.weight"][0] + weights["classifier.bias"]).sigmoid()


@families
@pytest.mark.parametrize("name", ["margin", "saturation", "classifier"])
def test_adaptive_exits_tokens_and_filled_caches_equal_a_slow_reference(family, name, pair, generator):
    (stock, model), ours = pair(family), generator(family)
    clean, _ = skipping_pass(stock, PROMPTS[2], [tiny.BLOCKS] * len(PROMPTS[2]))
    threshold = float(slow_confidence(name, model, ours.weights, clean, 2).quantile(0.8)) + 1e-3
    rule = TokenExitTest(SIGNALS[name](ours.model, ours.weights), (1, 2, 3), threshold, NEW)
    decoding = AdaptiveDecoding(rule, PROMPTS, NEW).finish()
    for index in range(tiny.BLOCKS):
        decoding.advance(lambda rows, index=index: decoding.fill(index), [])
    assert len({depth for row in decoding.rows for depth in row.depths[1:]}) > 1
    for row in decoding.rows:
        first, length = row.n_prompt - 1, len(row.tokens) - 1
        states, cache = skipping_pass(stock, row.tokens[:-1], [tiny.BLOCKS] * first + row.depths)
        for index, layer in enumerate(cache.layers):
            for found, expected in ((decoding.cache.keys, layer.keys), (decoding.cache.values, layer.values)):
                torch.testing.assert_close(
                    found[index][row.index, :, :length], expected[0], atol=1e-4, rtol=1e-4
                )
        confidence = {
            depth: slow_confidence(name, model, ours.weights, states, depth) for depth in rule.exits
        }
        for step, (token, depth) in enumerate(zip(row.new_tokens, row.depths, strict=True)):
            bar = threshold * (0.9 + 0.1 * math.exp(-4 * step / NEW))
            sure = [each for each in rule.exits if step and confidence[each][first + step] >= bar]
            assert depth == min(sure, default=tiny.BLOCKS)
            assert token == model.exit_logits(depth - 1, states[depth - 1][first + step]).argmax()


@families
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, 20)])
def test_a_batch_equals_its_prompts_run_singly(family, sampling, generator):
    draft = generator(family).draft
    for kind, rule in (
        (AdaptiveDecoding, TokenExitTest(draft, (1, 3, 4), 0.3, NEW)),
        (ExactDecoding, DraftRule(draft, 2, 3, 0.1)),
    ):
        batch = kind(rule, PROMPTS, NEW, sampling, 7).finish().rows
        singly = [
            kind(rule, [prompt], NEW, sampling, 7 + at).finish().rows[0] for at, prompt in enumerate(PROMPTS)
        ]
        assert [(row.tokens, row.depths) for row in batch] == [(row.tokens, row.depths) for row in singly]
        assert any(row.accepted or min(row.depths) < tiny.BLOCKS for row in batch)


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("threshold", [-2.0, 2.0])
def test_flops_equal_torchs_count(name, threshold, pair, generator):
    model = pair("llama")[1]
    rule = TokenExitTest(SIGNALS[name](model, generator("llama").weights), (2, 3), threshold, None)
    decoding = AdaptiveDecoding(rule, [[4, 5]], 3)
    decoding.read_prompts(decoding.rows)
    counted = count(lambda: (decoding.step(decoding.rows), [decoding.fill(index) for index in range(4)]))
    (left,), decoder = decoding.left, model.decoder
    attention = (left or tiny.BLOCKS) * (decoder.block_flops(3) - decoder.block_flops())
    assert left == (2 if threshold < 0 else None)
    assert counted - attention == pytest.approx(rule.flops(left), rel=0.005)


def test_every_mode_stops_at_the_end_token_and_at_the_context(pair):
    stock, model = pair("gpt2")
    end = tokens_of(Decoding(model, [PROMPTS[2]], NEW))[0][6]
    ending, signal = pair("gpt2", eos_token_id=end)[1], MarginSignal(model, {})
    expected = stock.generate(torch.tensor([PROMPTS[2]]), max_new_tokens=NEW, eos_token_id=end)[0].tolist()
    (row,) = ExactDecoding(DraftRule(MarginSignal(ending, {}), 3, 5, -1), [PROMPTS[2]], NEW).finish().rows
    assert (row.tokens, row.stop) == (expected, "end")

    long = [[3] * tiny.CONTEXT, [3] * (tiny.CONTEXT - 4), [3]]
    for decoding in (
        Decoding(model, long, 8),
        ExactDecoding(DraftRule(signal, 2, 7, -1), long, 8),
        AdaptiveDecoding(TokenExitTest(signal, (2,), 0.0, None), long, 8),
    ):
        stops = [(len(row.new_tokens), row.stop) for row in decoding.finish().rows]
        assert stops == [(1, "context"), (5, "context"), (8, "max_new_tokens")]


def test_a_copy_follows_the_latest_of_the_longest_matches():
    text = torch.randint(2, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    text += text[40:80]
    tokens = text[:3]
    copier = Copier(tokens)
    for token in text[3:]:
        matches = [
            (number + 1, after)
            for number, order in enumerate(ORDERS)
            for after in range(order, len(tokens))
            if tokens[after - order : after] == tokens[-order:]
        ]
        matched, after = max(matches, default=(0, None))
        assert copier.find()[:2] == (tokens[after] if matched else 0, matched)
        tokens.append(token)
    assert matched == len(ORDERS)
