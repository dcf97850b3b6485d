"""From prompts to continuations, with what is certified of each."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Self, overload

import torch

from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.generation.loop import Decoding, Row, Sampling, Stop, for_decoding
from eexit.generation.modes import AdaptiveDecoding, DraftRule, ExactDecoding, TokenExitTest
from eexit.generation.plan import Level, Plan, read_plan, read_weights
from eexit.generation.settings import GenerateOptions, GenerationSettings, Mode
from eexit.generation.signals import SIGNALS, Draft, TokenSignal, Weights
from eexit.models.decoders import Decoder, ExitDecoder, tokenise
from eexit.run.folder import Run
from eexit.run.models import load_exit_decoder

logger = logging.getLogger("eexit")

UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class PromptReader:
    def __init__(self, decoder: Decoder) -> None:
        self.tokenizer, self.context, self.start = (
            decoder.tokenizer,
            decoder.context,
            decoder.shape.start_token,
        )

    @cached_property
    def most_characters(self) -> int:
        """No longer text fits the context, so it is refused without tokenising."""
        return self.context * max(map(len, self.tokenizer.get_vocab()))

    def __call__(self, prompt: object, name: str) -> list[int]:
        """The tokens, as fitting reads a document. An empty prompt is the start of a text."""
        if not isinstance(prompt, str):
            raise EexitError(f"{name} must be text; got {type(prompt).__name__}.")
        if len(prompt) > self.context and len(prompt) > self.most_characters:
            raise self.too_long(name, f"{len(prompt):,} characters")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise EexitError(f"{name} is not valid Unicode at character {error.start}.") from error
        tokens = next(tokenise(self.tokenizer, [prompt])).tolist()
        if len(tokens) > self.context:
            raise self.too_long(name, f"{len(tokens):,} tokens")
        if not tokens and self.start is None:
            raise EexitError(f"{name} is empty, and this model has no token that starts a text.")
        return tokens or [self.start]

    def too_long(self, name: str, size: str) -> EexitError:
        return EexitError(
            f"{name} has {size}, and the model's context holds {self.context:,} tokens. Shorten it."
        )


class Transcript:
    """Decodes new tokens after the ones before them, since those can decide a leading space."""

    def __init__(self, decoder: Decoder, prompt: Sequence[int]) -> None:
        self.decode, self.end_tokens = decoder.tokenizer.decode, decoder.shape.end_tokens
        self.shown, self.waiting = list(prompt), list[int]()

    def add(self, tokens: Sequence[int], last: bool) -> str:
        """The text that these tokens complete. Part of a character waits for the rest."""
        self.waiting += [token for token in tokens if token not in self.end_tokens]
        text = self.decode(self.shown + self.waiting)[len(self.decode(self.shown)) :]
        if not last and (not text or text.endswith(UNFINISHED_CHARACTER)):
            return ""
        self.shown, self.waiting = self.waiting, []
        return text


UNPREPARED = "This run was fitted with --generation.enabled false, so it decodes plainly, at full depth."


@dataclass(frozen=True)
class Generation:
    text: str
    """The continuation, without the prompt."""
    tokens: list[int]
    """Its ids. A token that ends the text is among them."""
    stop: Stop
    mode: Mode
    """What really ran: full, where the mode asked for was not to be had."""
    depths: list[int]
    """The blocks that ran for each token."""
    drafted: int
    accepted: int
    certified_disagreement: float | None
    """In adaptive mode, the level whose certificate covers these options, for prompts from its source."""
    notices: list[str]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Route:
    """How a call is served."""

    mode: Mode
    start: Callable[..., Decoding]
    """Takes the arguments of `Decoding` that follow the model."""
    level: Level | None = None
    notice: str | None = None


class Generator:
    """Options are those of `GenerateOptions`. Each distinct notice is also logged, once."""

    def __init__(self, model: ExitDecoder, plan: Plan | None, weights: Weights) -> None:
        self.model, self.plan, self.weights = for_decoding(model), plan, weights
        self.read, self.said = PromptReader(self.model.decoder), set[str]()
        self.new_tokens = plan.new_tokens if plan else GenerationSettings.new_tokens

    @classmethod
    def of(cls, run: Run, model: ExitDecoder) -> Self:
        return cls(model, read_plan(run.folder), read_weights(run.folder, model.device))

    @overload
    def generate(self, prompts: str, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompts: Iterable[str], **options: Any) -> list[Generation]: ...
    def generate(self, prompts: str | Iterable[str], **options: Any) -> Generation | list[Generation]:
        """The continuation of one prompt, or a list with that of each."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable) or isinstance(prompts, bytes):
            return next(self.each([prompts], **options))
        return list(self.each(prompts, **options))

    def each(self, prompts: Iterable[str], **options: Any) -> Iterator[Generation]:
        """Continuations in order, a batch at a time. Every prompt is checked before the first."""
        asked, texts = parsed(options), list(prompts)
        names = (
            [f"Prompt {number + 1}" for number in range(len(texts))] if len(texts) != 1 else ["The prompt"]
        )
        route, tokens = self.route(asked), list(map(self.read, texts, names))
        for first in range(0, len(tokens), asked.batch_size):
            decoding = self.begin(route, tokens[first : first + asked.batch_size], asked, first).finish()
            yield from (self.result(row, route, asked) for row in decoding.rows)

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """Pieces of the continuation as they come. The prompt and the options are checked at once."""
        asked, tokens = parsed(options), self.read(prompt, "The prompt")
        route = self.route(asked)
        self.say(self.claim(route, asked, tokens)[1])
        return self.pieces(self.begin(route, [tokens], asked))

    def pieces(self, decoding: Decoding) -> Iterator[str]:
        (row,) = decoding.rows
        transcript, seen = Transcript(self.model.decoder, row.tokens), row.n_prompt
        for _ in decoding.steps():
            if piece := transcript.add(row.tokens[seen:], last=row.stop is not None):
                yield piece
            seen = len(row.tokens)
        self.say(self.ending(row))

    def begin(
        self, route: Route, prompts: Sequence[list[int]], asked: GenerateOptions, first: int = 0
    ) -> Decoding:
        seed = secrets.randbits(62) if asked.seed is None else int(asked.seed)
        return route.start(prompts, asked.max_new_tokens or self.new_tokens, Sampling.of(asked), seed + first)

    def result(self, row: Row, route: Route, asked: GenerateOptions) -> Generation:
        text = Transcript(self.model.decoder, row.tokens[: row.n_prompt]).add(row.new_tokens, last=True)
        level, notices = self.claim(route, asked, row.tokens[: row.n_prompt])
        self.say(notices := [*notices, *self.ending(row)])
        assert row.stop
        return Generation(
            text, row.new_tokens, row.stop, route.mode, row.depths, row.drafted, row.accepted, level, notices
        )

    def route(self, asked: GenerateOptions) -> Route:
        if asked.mode == "full" or self.plan is None:
            return self.decode_plainly(None if asked.mode == "full" else UNPREPARED)
        return (self.decode_exactly if asked.mode == "exact" else self.decode_adaptively)(self.plan, asked)

    def decode_plainly(self, notice: str | None) -> Route:
        return Route("full", partial(Decoding, self.model), notice=notice)

    def decode_exactly(self, plan: Plan, asked: GenerateOptions) -> Route:
        choice = plan.exact
        if not choice.drafting:
            return self.decode_plainly(
                f"Drafting does not pay for this model (at best {choice.estimated_speedup:.2f} times as fast "
                "on the design prompts), so exact mode decodes plainly."
            )
        rule = DraftRule(self.draft, choice.exit, choice.length, choice.gate)
        if plan.settings["draft_exit"] is None:
            rule = rule.cautious(Sampling.of(asked).greedy)
        return Route("exact", partial(ExactDecoding, rule))

    def decode_adaptively(self, plan: Plan, asked: GenerateOptions) -> Route:
        level = None if asked.threshold is not None else level_within(plan, asked.disagreement)
        threshold = level.threshold if level else asked.threshold
        if threshold is None:
            return self.decode_plainly(level.statement if level else None)
        rule = TokenExitTest(
            self.signal, plan.adaptive.exits, threshold, plan.new_tokens if plan.adaptive.decay else None
        )
        return Route("adaptive", partial(AdaptiveDecoding, rule), level)

    @cached_property
    def draft(self) -> Draft:
        return Draft(self.model, self.weights)

    @cached_property
    def signal(self) -> TokenSignal:
        assert self.plan
        name = self.plan.adaptive.signal
        return self.draft if name == "draft" else SIGNALS[name](self.model, self.weights)

    def claim(
        self, route: Route, asked: GenerateOptions, prompt: list[int]
    ) -> tuple[float | None, list[str]]:
        """The certified level that applies, if any, and what the user must know."""
        if route.mode != "adaptive" or self.plan is None:
            return None, [route.notice] if route.notice else []
        plan, length = self.plan, asked.max_new_tokens or self.new_tokens
        departures = {
            "the threshold is your own": route.level is None,
            "sampling was not calibrated": not Sampling.of(asked).greedy,
            f"the calibrated length is {plan.new_tokens} new tokens": length != plan.new_tokens,
            f"the calibration prompts had at most {plan.prompt_tokens} tokens": len(prompt)
            > plan.prompt_tokens,
            "the prompt is empty": prompt == [self.read.start],
            f"the thresholds were tested on {plan.device}": self.model.device.type != plan.device,
        }
        if reasons := [reason for reason, applies in departures.items() if applies]:
            return None, [f"This adaptive generation is not certified: {'; '.join(reasons)}."]
        assert route.level
        return route.level.disagreement, [route.level.statement]

    def ending(self, row: Row) -> list[str]:
        full = f"The continuation stops early: the model's context of {self.read.context:,} tokens is full."
        return [full] if row.stop == "context" else []

    def say(self, notices: Sequence[str]) -> None:
        certified = {level.statement for level in self.plan.levels if level.certified} if self.plan else set()
        for notice in notices:
            if notice not in self.said:
                logger.log(logging.INFO if notice in certified else logging.WARNING, "%s", notice)
                self.said.add(notice)


def parsed(options: dict[str, Any]) -> GenerateOptions:
    known = [field.name for field in fields(GenerateOptions)]
    if unknown := sorted(options.keys() - set(known)):
        raise EexitError(f"{unknown[0]} is no option of generation. Those are {', '.join(known)}.")
    return GenerateOptions(**options)


def level_within(plan: Plan, disagreement: float | None) -> Level:
    """The highest of the run's levels that is no higher than the one asked for."""
    most = plan.settings["disagreement"] if disagreement is None else disagreement
    if within := [level for level in plan.levels if level.disagreement <= most]:
        return within[-1]
    raise EexitError(
        f"The run's lowest level of disagreement is {plan.levels[0].disagreement:g}, so it cannot promise "
        f"{most:g}. Use exact mode, or recalibrate with --generation.disagreement {most:g}."
    )


def generating_device(run: Run, device: str | torch.device) -> torch.device:
    """The device to generate on. "auto" gives way to the CPU if the thresholds were tested there."""
    best, cpu = choose_device(device), torch.device("cpu")
    if device != "auto" or best == cpu or not (plan := read_plan(run.folder)) or plan.device != cpu.type:
        return best
    logger.warning("Using the CPU, where generation was calibrated. `--device %s` overrides this.", best.type)
    return cpu


def load_generator(run: Run, device: str | torch.device = "auto") -> Generator:
    target = generating_device(run, device)
    announce(target)
    return Generator.of(run, load_exit_decoder(run, target))
