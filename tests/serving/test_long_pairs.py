"""Shortening a pair first leaves the tokens that the tokenizer keeps of the whole pair."""

import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from eexit.preprocessing import TextPreprocessor, TextSpec
from tests import tiny


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [16, 17])
def test_the_longer_of_two_long_texts_keeps_the_odd_token(side, length):
    draw, saved = random.Random(0), tiny.tokenizer("bert").backend_tokenizer.to_str()
    texts = [" ".join(draw.choices(tiny.FILLER, k=count)) for count in (1, 6, 7, 8, 17, 30, 45, 45, 90, 400)]
    pairs = [(first, second) for first in texts for second in texts]
    whole, spec = Tokenizer.from_str(saved), TextSpec(length, 0, truncation_side=side, compare_pairs=True)
    whole.enable_truncation(length, direction=side)

    def kept(encodings):
        return [(each.ids, each.type_ids, bool(each.overflowing)) for each in encodings]

    expected = kept(whole.encode_batch(pairs))
    assert kept(TextPreprocessor(Tokenizer.from_str(saved), spec).encode(pairs)) == expected
    released = TextPreprocessor(Tokenizer.from_str(saved), replace(spec, compare_pairs=False))
    assert (kept(released.encode(pairs)) == expected) == (length == 17)
