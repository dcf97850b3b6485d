"""Tokens a second, in turns on the same prompts: stock `generate` and prompt lookup, and our modes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch

from eexit.bench import timing
from eexit.bench.classifier import aligned
from eexit.data.settings import DataSettings
from eexit.devices import serving
from eexit.errors import EexitError
from eexit.generation import fitting as prompts
from eexit.generation.fitting import disagreement
from eexit.generation.generator import Generator
from eexit.generation.plan import stored_prompts
from eexit.generation.settings import GenerateOptions, GenerationSettings
from eexit.models.adapters.hub import quiet
from eexit.models.decoders import tokenise
from eexit.models.decoders.stock import to_stock
from eexit.run.folder import Run
from eexit.run.models import load_exit_decoder
from eexit.tasks.language.task import held_out_documents

STOCK, LOOKUP, FULL, EXACT = "stock generate", "prompt lookup", "full depth", "exact"
DEFAULT_ROWS = 8
LOOKUP_TOKENS = 10
"""The most tokens that prompt lookup copies at once."""
LOOKUP_ALONE = "transformers' prompt lookup takes one prompt at a time, whatever the batch size."
COLUMNS = ("", "tokens/s", "times full depth", "times stock", "times lookup", "disagreement")
KEY = (
    "Times include reading the prompts. Brackets are 95% intervals for timing noise on these prompts; others "
    "may gain more or less.\nDisagreement is the mean token edit distance from full depth on these prompts."
)

Tokens = list[list[int]]


def bench_generation(
    run: Run,
    *,
    device: str | torch.device = "auto",
    batch_size: int = 1,
    rows: int | None = None,
    repeats: int = 3,
    max_new_tokens: int | None = None,
    data: DataSettings | None = None,
) -> dict[str, Any]:
    """Greedy decoding, from the run's stored test prompts or from the openings of `data`'s documents."""
    GenerateOptions(max_new_tokens=max_new_tokens, batch_size=batch_size)
    model = load_exit_decoder(run, device)
    generator, stock = Generator.of(run, model), to_stock(model.decoder)
    timed = timed_prompts(run, generator, rows or max(DEFAULT_ROWS, batch_size), data)
    length = min(max_new_tokens or generator.new_tokens, model.decoder.context - max(map(len, timed)))
    contestants, notices = our_contestants(generator, length)
    if generator.plan and length != generator.new_tokens:
        notices.append(f"The levels are certified for {generator.new_tokens} new tokens, not for {length}.")
    contestants = {
        STOCK: partial(stock_generate, stock, length),
        LOOKUP: partial(prompt_lookup, stock, length),
    } | contestants
    turns = [timed[first : first + batch_size] for first in range(0, len(timed), batch_size)]
    if len(turns[0]) > 1:
        notices.append(LOOKUP_ALONE)
    outputs: dict[str, dict[int, Tokens]] = {name: {} for name in contestants}

    def play(name: str, turn: int) -> None:
        outputs[name][turn] = contestants[name](turns[turn])

    for name in contestants:
        play(name, 0)
    players = {name: partial(play, name) for name in contestants}
    seconds = timing.take_turns(players, range(len(turns)), repeats, model.device)
    tokens = {name: list(chain.from_iterable(found.values())) for name, found in outputs.items()}
    return timing.machine(model.device) | {
        "prompts": len(timed),
        "batch_size": len(turns[0]),
        "max_new_tokens": length,
        "repeats": repeats,
        "contestants": [figures(name, tokens, seconds) for name in contestants],
        "notices": notices,
    }


def timed_prompts(run: Run, generator: Generator, rows: int, data: DataSettings | None) -> Tokens:
    if data is None:
        if stored := stored_prompts(generator.weights)[:rows]:
            return stored
        raise EexitError(f"{run.folder} holds no test prompts. Give documents with --data.path.")
    decoder = generator.model.decoder
    longest = min((generator.plan or GenerationSettings).prompt_tokens, decoder.context - 1)
    documents = list(tokenise(decoder.tokenizer, held_out_documents(run, data).texts[:rows]))
    return prompts.openings(documents, rows, prompts.lengths(longest, "test", data.seed))


def our_contestants(
    generator: Generator, length: int
) -> tuple[dict[str, Callable[[Tokens], Tokens]], list[str]]:
    """Adaptive mode runs at each certified level. The notices say what is missing, and why."""

    def generate(asked: GenerateOptions, batch: Tokens) -> Tokens:
        return [row.new_tokens for row in generator.begin(generator.route(asked), batch, asked).finish().rows]

    levels, options = (
        generator.plan.levels if generator.plan else (),
        partial(GenerateOptions, max_new_tokens=length),
    )
    asked = {FULL: options("full"), EXACT: options("exact")} | {
        f"adaptive at {level.disagreement:g}": options("adaptive", disagreement=level.disagreement)
        for level in levels
        if level.certified
    }
    notices = [
        generator.route(asked[EXACT]).notice,
        *(level.statement for level in levels if not level.certified),
    ]
    return {name: partial(generate, each) for name, each in asked.items()}, list(filter(None, notices))


def stock_generate(stock: Any, length: int, batch: Tokens, **options: Any) -> Tokens:
    width, ends = max(map(len, batch)), stock.generation_config.eos_token_id or []
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device=stock.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch]).to(ids)
    with serving(stock.device), quiet():
        found = stock.generate(
            ids, attention_mask=mask, max_new_tokens=length, do_sample=False, pad_token_id=0, **options
        )
    return [up_to_end(tokens, ends) for tokens in found[:, width:].tolist()]


def prompt_lookup(stock: Any, length: int, batch: Tokens) -> Tokens:
    """Stock `generate` with drafts that are copied from the context, as exact mode's may be.

    It drafts in full until two tokens are left. So drafts are shorter where they would overrun the positions.
    """
    found = []
    for prompt in batch:
        room = stock.config.max_position_embeddings - (len(prompt) + length - 2)
        found += stock_generate(stock, length, [prompt], prompt_lookup_num_tokens=min(LOOKUP_TOKENS, room))
    return found


def up_to_end(tokens: list[int], ends: Sequence[int]) -> list[int]:
    return next((tokens[: number + 1] for number, token in enumerate(tokens) if token in ends), tokens)


def figures(name: str, tokens: dict[str, Tokens], seconds: dict[str, timing.Seconds]) -> dict[str, Any]:
    """A continuation may end sooner in one mode than in another, so each counts its own tokens."""
    counts = {each: sum(map(len, tokens[each])) for each in (name, FULL, STOCK, LOOKUP)}

    def speedup(rival: str) -> timing.TimeEstimate:
        return timing.ratio(seconds[rival] / counts[rival], seconds[name] / counts[name])

    return {
        "name": name,
        "tokens": counts[name],
        "tokens_per_second": timing.rate(counts[name], seconds[name]),
        "speedup_over_full_depth": speedup(FULL),
        "speedup_over_stock": speedup(STOCK),
        "speedup_over_prompt_lookup": speedup(LOOKUP),
        "disagreement": fmean(map(disagreement, tokens[name], tokens[FULL])),
    }


def as_text(result: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    rows = [
        [
            row["name"],
            timing.show(row["tokens_per_second"], 1),
            timing.show(row["speedup_over_full_depth"]),
            timing.show(row["speedup_over_stock"]),
            timing.show(row["speedup_over_prompt_lookup"]),
            f"{row['disagreement']:.3f}",
        ]
        for row in result["contestants"]
    ]
    heading = (
        "{prompts} prompts, {batch_size} at a time, up to {max_new_tokens} new tokens, {repeats} repeats"
    )
    lines = [heading.format(**result), f"{result['device']}, {result['threads']} threads; {versions}", ""]
    return "\n".join([*lines, *aligned([list(COLUMNS), *rows]), "", *result["notices"], KEY])
