"""From a trained model to generation.json. Each step reads only its own role, and the thresholds are
certified by learn then test (arXiv 2110.01052) on whole generations.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from eexit.conformal.risk_control import hoeffding_bentkus_p_value, last_of_leading
from eexit.devices import serving
from eexit.errors import EexitError
from eexit.generation import fitting as prompts
from eexit.generation.design import choose_drafting, choose_rule, ladder
from eexit.generation.fitting import (
    PromptTrial,
    Trace,
    fit_classifier,
    fit_drafts,
    short_list,
    trace,
)
from eexit.generation.loop import for_decoding
from eexit.generation.modes import TokenExitTest
from eexit.generation.plan import (
    AdaptiveChoice,
    ExactChoice,
    Level,
    Measurement,
    Plan,
    read_plan,
    read_weights,
    with_prompts,
)
from eexit.generation.settings import CHOICES, GenerationSettings, SignalName
from eexit.generation.signals import SIGNALS, Draft, Weights
from eexit.models.decoders import ExitDecoder

logger = logging.getLogger("eexit")

STATEMENT = (
    "With probability at least {confidence:g} over the {n} calibration prompts, adaptive mode's mean "
    "disagreement with this run's full model is at most {level:g}. Disagreement is the token edit distance "
    "between two greedy continuations of up to {settings.new_tokens} tokens, over the longer one's length. "
    "The mean is over new prompts that are {prompts} independent documents from the calibration documents' "
    "source. Nothing is promised of one continuation, of other prompts or lengths, or of sampling."
)
OPENINGS = "the first 1 to {tokens} tokens, at random, of"
WHOLE = "whole, and have at most {tokens} tokens:"


def p_value(found: Measurement, level: float) -> float:
    return hoeffding_bentkus_p_value(found.disagreement * found.prompts, found.prompts, level)


def enough(n: int, level: float, delta: float) -> bool:
    """Whether so many prompts could pass, even if no generation differed."""
    return n > 0 and hoeffding_bentkus_p_value(0, n, level) <= delta


def in_sequence(
    measure: Callable[[float], Measurement], thresholds: Iterable[float], n: int, settings: GenerationSettings
) -> list[Measurement]:
    """Up to the first threshold that fails the highest level, and so all of them."""
    tested, highest = list[Measurement](), settings.levels[-1]
    for threshold in thresholds if enough(n, highest, settings.delta) else ():
        tested.append(measure(threshold))
        if p_value(tested[-1], highest) > settings.delta:
            break
    return tested


def certify_level(
    level: float, tested: Sequence[Measurement], n: int, settings: GenerationSettings, population: str = ""
) -> Level:
    """Each level takes the last threshold before its own first failure, and spends delta by itself."""
    index = last_of_leading([p_value(found, level) <= settings.delta for found in tested])
    if index is None:
        return Level(disagreement=level, certified=False, statement=refusal(level, tested, n, settings.delta))
    prompts = (WHOLE if settings.whole_prompts else OPENINGS).format(tokens=settings.prompt_tokens)
    statement = STATEMENT.format(
        confidence=1 - settings.delta, n=n, level=level, settings=settings, prompts=prompts
    )
    return Level(
        disagreement=level,
        certified=True,
        statement=f"{statement} {population}".strip(),
        threshold=tested[index].threshold,
        p_value=p_value(tested[index], level),
    )


def refusal(level: float, tested: Sequence[Measurement], n: int, delta: float) -> str:
    if enough(n, level, delta):
        reason = (
            f"the safest threshold gave {tested[0].disagreement:.3f} on {n} prompts, which proves too little"
        )
    else:
        needed = math.ceil(math.log(delta) / math.log1p(-level))
        reason = f"that needs at least {needed} calibration prompts, one a document, and there are {n}"
    return (
        f"A disagreement of {level:g} is not certified: {reason}. Adaptive mode runs at full depth instead."
    )


Tokens = Mapping[str, Sequence[Tensor]]


class Choices(NamedTuple):
    exact: ExactChoice
    adaptive: AdaptiveChoice
    weights: Weights


def prepare_generation(
    model: ExitDecoder,
    tokens: Tokens,
    settings: GenerationSettings,
    seed: int,
    population: str = "",
    earlier: Path | None = None,
) -> tuple[Plan, Weights] | None:
    """The contents of generation.json and generation.safetensors. None if generation is not enabled.

    `tokens` has each role's documents, in random order; those of calibration and test must be independent.
    With the folder of an `earlier` run, its choices are kept and only the thresholds are tested anew.
    `population` ends each statement, and says which documents those are.
    """
    if not settings.enabled:
        return None
    check_generation(model, settings)
    model, fitted = for_decoding(model), within_context(settings, model.decoder.context)
    with serving(model.device):
        choices = stored_choices(earlier, model, settings) if earlier else choose(model, tokens, fitted, seed)
    calibration, test = (trial(model, tokens, role, fitted, seed) for role in ("calibration", "test"))
    adaptive, n = choices.adaptive, len(calibration.prompts)
    signal = SIGNALS[adaptive.signal](model, choices.weights)

    def rule(threshold: float) -> TokenExitTest:
        return TokenExitTest(signal, adaptive.exits, threshold, fitted.new_tokens if adaptive.decay else None)

    tested = in_sequence(
        lambda each: calibration.measure(rule(each)), ladder(adaptive.curve, fitted), n, fitted
    )
    on_test = cache(lambda each: test.measure(rule(each)) if test.prompts and each is not None else None)
    levels = [certify_level(level, tested, n, fitted, population) for level in settings.levels]
    plan = Plan(
        settings=asdict(settings),
        new_tokens=fitted.new_tokens,
        prompt_tokens=fitted.prompt_tokens,
        n_blocks=model.decoder.n_blocks,
        device=model.device.type,
        exact=choices.exact,
        adaptive=adaptive,
        n_calibration=n,
        tested=tuple(tested),
        levels=tuple(level.model_copy(update={"test": on_test(level.threshold)}) for level in levels),
    )
    return plan, with_prompts(choices.weights, test.prompts)


def check_generation(model: ExitDecoder, settings: GenerationSettings) -> None:
    """Refuse options that do not fit the model. It is quick, so call it before training."""
    if not settings.enabled:
        return
    if model.decoder.context < 3:
        raise EexitError("The model's context is too short to generate. Set --generation.enabled false.")
    if settings.draft_exit not in (None, *(allowed := Draft.drafting_depths(model))):
        raise EexitError(
            f"--generation.draft_exit must be one of {list(allowed)}; got {settings.draft_exit}."
        )
    if not usable_signals(model, settings):
        name = settings.signal or "draft"
        raise EexitError(
            f"The {name} signal can be read after blocks {list(SIGNALS[name].depths(model))} of this model. "
            "Change --generation.exits, --generation.signal or --model.exits."
        )


def usable_signals(model: ExitDecoder, settings: GenerationSettings) -> list[SignalName]:
    depths = {
        name: set(kind.depths(model)) for name, kind in SIGNALS.items() if settings.signal in (None, name)
    }
    return [name for name in depths if depths[name] and depths[name].issuperset(settings.exits or ())]


def within_context(settings: GenerationSettings, context: int) -> GenerationSettings:
    new_tokens = min(settings.new_tokens, max(2, context // 2))
    return replace(
        settings, new_tokens=new_tokens, prompt_tokens=min(settings.prompt_tokens, context - new_tokens)
    )


def choose(model: ExitDecoder, tokens: Tokens, settings: GenerationSettings, seed: int) -> Choices:
    def traced(role: str) -> Trace:
        most, longest = getattr(settings, f"{role}_prompts"), settings.prompt_tokens
        sizes = repeat(longest) if settings.whole_prompts else prompts.lengths(longest, role, seed)
        start = model.decoder.shape.start_token
        cut = prompts.passages(tokens[role], most, sizes, longest, start)
        logger.info("Generating from %d %s prompts.", len(cut), role)
        return trace(model, cut, settings.new_tokens, settings.batch_size, role)

    names = usable_signals(model, settings)
    weights = fit_signals(model, traced("train"), tokens["train"], settings.short_list, "classifier" in names)
    design = traced("design")
    adaptive = choose_rule({name: SIGNALS[name](model, weights) for name in names}, design, settings)
    return Choices(choose_drafting(Draft(model, weights), design, settings), adaptive, weights)


def fit_signals(
    model: ExitDecoder, train: Trace, documents: Sequence[Tensor], size: int, classifier: bool
) -> Weights:
    weights = fit_drafts(model, train, short_list(documents, train, size, model.decoder.vocabulary))
    return weights | fit_classifier(model, train) if classifier else weights


def stored_choices(folder: Path, model: ExitDecoder, settings: GenerationSettings) -> Choices:
    plan = read_plan(folder)
    if plan is None:
        raise EexitError("This run was fitted without generation, which needs the train role. Fit it again.")
    for name in CHOICES:
        if getattr(settings, name) != plan.settings[name]:
            raise EexitError(
                f"--generation.{name} was settled on the train and design roles. Fit again to change it."
            )
    return Choices(plan.exact, plan.adaptive, read_weights(folder, model.device))


def trial(
    model: ExitDecoder, tokens: Tokens, role: str, settings: GenerationSettings, seed: int
) -> PromptTrial:
    documents, most = tokens.get(role, ()), getattr(settings, f"{role}_prompts")
    if not settings.whole_prompts:
        cut = prompts.openings(documents, most, prompts.lengths(settings.prompt_tokens, role, seed))
        return PromptTrial(model, cut, role, settings)
    short = [document.tolist() for document in documents if len(document) <= settings.prompt_tokens]
    if left_out := len(documents) - len(short):
        logger.warning(
            "%d of the %d %s prompts have over %d tokens, and are left out. See --generation.prompt_tokens.",
            *(left_out, len(documents), role, settings.prompt_tokens),
        )
    return PromptTrial(model, short[:most], role, settings)
