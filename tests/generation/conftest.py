import functools

import pytest
import torch

from eexit.generation.generator import Generator
from eexit.generation.plan import read_plan, read_weights, write_plan
from eexit.generation.prepare import prepare_generation
from eexit.generation.settings import GenerationSettings
from eexit.models.decoders import ExitDecoder
from eexit.models.decoders.stock import from_stock
from tests import tiny_decoders as tiny

SMALL = {"new_tokens": 12, "prompt_tokens": 10, "train_prompts": 16, "design_prompts": 16, "test_prompts": 8}
SMALL |= {"calibration_prompts": 32, "thresholds": 3, "short_list": 100, "draft_exit": 2, "draft_length": 3}


def with_exits(stock):
    model = ExitDecoder(from_stock(stock, tiny.tokenizer().backend_tokenizer), [1, 2, 3])
    for adapter in model.adapters:
        torch.nn.init.normal_(adapter.weight, std=0.02)
    return model.requires_grad_(False)


@pytest.fixture(scope="session")
def pair():
    """Gives a family's stock model and ours. The last blocks do little, so that exits often agree."""

    @functools.cache
    def build(family, **options):
        stock = tiny.stock_model(family, **options).requires_grad_(False)
        for block in tiny.blocks_of(stock)[2:]:
            for value in block.mlp.parameters():
                value *= 0.5
        return stock, with_exits(stock)

    return build


@pytest.fixture(scope="session")
def documents():
    def draw(seed, count=40, vocabulary=tiny.VOCABULARY):
        generator = torch.Generator().manual_seed(seed)
        return list(torch.randint(1, min(vocabulary, 40), (count, 20), generator=generator))

    return draw


@pytest.fixture(scope="session")
def prepare(documents, tmp_path_factory):
    """Prepares a model for generation, and gives its generator. `tokens` replaces roles, or drops them."""

    def run(model, tokens=None, folder=None, **settings):
        roles = ("train", "design", "calibration", "test")
        drawn = {role: documents(seed, 40, model.decoder.vocabulary) for seed, role in enumerate(roles)}
        given = {role: found for role, found in (drawn | (tokens or {})).items() if found is not None}
        folder = folder or tmp_path_factory.mktemp("generation")
        earlier = folder if any(folder.iterdir()) else None
        prepared = prepare_generation(
            model, given, GenerationSettings(**SMALL | settings), 0, earlier=earlier
        )
        if prepared:
            write_plan(folder, *prepared)
        else:
            (folder / "generation.json").unlink(missing_ok=True)
        return Generator(model, read_plan(folder), read_weights(folder, model.device))

    return run


@pytest.fixture(scope="session")
def generator(pair, prepare):
    """Gives a family's prepared generator."""
    return functools.cache(lambda family: prepare(pair(family)[1]))
