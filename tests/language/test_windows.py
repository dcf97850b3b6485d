import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from eexit.conformal.floors import beta_floor
from eexit.conformal.ranks import conformal_rank, conformal_threshold
from eexit.models.decoders import tokenise
from eexit.tasks.language import positions as windows
from eexit.tasks.language.positions import Context, TokenPositions
from eexit.tasks.language.report import error_bound

DOCUMENTS = [100 * number + torch.arange(length) for number, length in enumerate((2, 8, 9, 30))]


@pytest.mark.parametrize("length", [2, 7, 8])
def test_a_row_reads_the_tokens_just_before_its_label(length):
    context, document = Context(length), torch.arange(30)
    places = TokenPositions.at([document], context, torch.arange(1, 30)[None])
    ids, window, column = places.batch()
    assert places.labels.tolist() == list(range(1, 30))
    for position, (own, last) in enumerate(zip(window, column, strict=True), 1):
        first = next(start for start in range(0, 30, length // 2) if position - start <= length)
        assert ids[own, : last + 1].tolist() == list(range(first, position))


def test_a_start_token_stays_in_front():
    places = TokenPositions.at([torch.arange(30)], Context(8, start_token=0), torch.tensor([[19]]))
    assert places.batch().ids.tolist() == [[0, *range(13, 19)]]


def test_only_leading_special_tokens_are_added():
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert next(tokenise(tokenizer, ["a a"])).tolist() == [0, 2, 2]


@pytest.mark.parametrize("length", [7, 8])
def test_every_draw_is_uniform_over_the_document_and_shares_a_window(length):
    count = 4000
    places = windows.anywhere([torch.arange(23)] * count, torch.arange(count), Context(length), 0, draws=3)
    for positions in places.position.view(count, 3).T:
        assert chisquare(positions.bincount(minlength=23)[1:]).pvalue > 1e-3 and positions.max() == 22
    assert len(places.windows()[0]) == count


def test_bands_divide_the_first_window():
    found = [
        windows.in_band([torch.arange(50)], torch.arange(1), Context(16), 0, 200, band)
        .position.unique()
        .tolist()
        for band in windows.BANDS
    ]
    assert found == [[1, 2, 3, 4], list(range(5, 13)), [13, 14, 15, 16]]


def test_training_reads_every_token_once_and_openings_first():
    everything = windows.every_position(windows.training_windows(DOCUMENTS, Context(8), None))
    assert sorted(everything.labels.tolist()) == torch.cat([tokens[1:] for tokens in DOCUMENTS]).tolist()
    batches = everything.batches(most_windows=3, most_tokens=16)
    assert sorted(torch.cat(batches).tolist()) == list(range(len(everything)))
    assert all(everything[batch].batch().ids.numel() <= 16 for batch in batches)
    assert list(map(len, windows.covered(windows.training_windows(DOCUMENTS, Context(8), 20)))) == [
        2,
        8,
        9,
        9,
    ]


def test_one_position_a_document_keeps_the_floor_that_all_tokens_break():
    """A document's scores share a level, and rise along it. Their law at a uniform position is known."""
    random, n, length, trials = np.random.default_rng(0), 29, 41, 600
    rise = np.linspace(0, 0.3, length - 1)
    results = []
    for trial in range(trials):
        scores = torch.from_numpy(random.uniform(size=(n, 1)) + rise)
        places = windows.anywhere([torch.arange(length)] * n, torch.arange(n) + n * trial, Context(8), 0)
        units = (scores[places.document, places.position - 1], scores.flatten())
        results.append([np.clip(conformal_threshold(each, 0.1) - rise, 0, 1).mean() for each in units])
    by_document, by_token = np.array(results).T
    assert by_document.mean() == pytest.approx(0.9, abs=3 * by_document.std() / trials**0.5)
    assert (by_document < beta_floor(n, conformal_rank(n, 0.1), 0.05)).mean() < 0.05 + 0.025
    tokens = n * (length - 1)
    assert (by_token < beta_floor(tokens, conformal_rank(tokens, 0.1), 0.05)).mean() > 0.2


def test_the_error_bound_holds_when_a_documents_positions_all_agree():
    errors = np.random.default_rng(0).binomial(40, 0.6, size=2000) / 40
    bounds = {error: error_bound({"error": error, "documents": 40}, 0.1) for error in set(errors)}
    assert 0 < np.mean([bounds[error] < 0.6 for error in errors]) <= 0.1
