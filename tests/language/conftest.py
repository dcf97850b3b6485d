import functools
import random

import pytest

import eexit
from eexit.pipeline.fit import fit_language_model
from eexit.training.settings import LanguageTrainingSettings
from tests import tiny_decoders

WORDS = ["the", "cat", "sat", "on", "a", "mat", "<b>", "dog", "ran"]
SIZES = {"train": 24, "design": 12, "calibration": 29, "test": 16}


def sentences(count, seed):
    """Distinct lines of ASCII, so a token is a character. Many are longer than a window of 16."""
    draw = random.Random(seed)
    return [f"{' '.join(draw.choices(WORDS, k=draw.randint(1, 10)))} {seed}.{row}" for row in range(count)]


@pytest.fixture(scope="session")
def write_lines(tmp_path_factory):
    def write(count, seed):
        path = tmp_path_factory.mktemp("lines") / "lines.txt"
        path.write_text("\n".join(sentences(count, seed)))
        return str(path)

    return write


@pytest.fixture(scope="session")
def lines(write_lines):
    return {role: write_lines(count, seed) for seed, (role, count) in enumerate(SIZES.items())}


@pytest.fixture(scope="session")
def decoder_folder(tmp_path_factory):
    return functools.cache(
        lambda name: str(tiny_decoders.save_checkpoint(name, tmp_path_factory.mktemp(name)))
    )


@pytest.fixture(scope="session")
def fit_lines(decoder_folder, lines):
    """Fits a tiny decoder. Keywords replace or extend the arguments of `fit_language_model`."""

    def fit(
        out, family="gpt2", *, data=None, model=None, training=None, method=None, trainer=None, **options
    ):
        return fit_language_model(
            out,
            eexit.DataSettings(**lines | (data or {})),
            eexit.ModelSettings(decoder_folder(family), **{"max_length": 16} | (model or {})),
            LanguageTrainingSettings(**training or {}),
            eexit.MethodSettings().updated(**{"plain": True} if method is None else method),
            trainer={"enable_progress_bar": False, "accelerator": "cpu"} | (trainer or {}),
            **{"generation": eexit.GenerationSettings(enabled=False)} | options,
        )

    return fit


@pytest.fixture(scope="session")
def trained_run(fit_lines, tmp_path_factory):
    """A jointly trained Llama, whose rows stop at several exits. No test may change it."""
    training = {"regime": "joint", "backbone_lr": 0.01, "layer_dropout": 0.1, "distillation": 0.5}
    folder, method = tmp_path_factory.mktemp("runs") / "joint", {"plain": True, "alpha": 0.3, "budget": 6}
    return fit_lines(
        folder, "llama", training=training | {"batch_size": 4}, method=method, trainer={"max_epochs": 3}
    )
