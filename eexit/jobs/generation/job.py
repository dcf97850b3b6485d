"""The steps from a trained model to generation.json, each with the one role that it may read."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from eexit.errors import EexitError
from eexit.jobs.generation import prompts
from eexit.jobs.generation.calibration import Trial, certify_level, in_sequence
from eexit.jobs.generation.design import choose_rule, ladder
from eexit.jobs.generation.drafting import choose_drafting
from eexit.jobs.generation.fitting import fit_classifier, fit_drafts, short_list
from eexit.jobs.generation.traces import Trace, trace
from eexit.models.decoders import ExitDecoder
from eexit.models.precision import serving
from eexit.run.folder import GENERATION, GENERATION_WEIGHTS
from eexit.runtime.generation.adaptive import ExitRule
from eexit.runtime.generation.drafts import SIGNALS, Draft
from eexit.runtime.generation.kernels import for_decoding
from eexit.runtime.generation.plan import (
    AdaptiveChoice,
    ExactChoice,
    Plan,
    read_plan,
    with_prompts,
    write_plan,
)
from eexit.runtime.generation.settings import CHOICES, GenerationSettings, SignalName
from eexit.runtime.generation.signals import Weights

logger = logging.getLogger("eexit")

Tokens = Mapping[str, Sequence[Tensor]]


class Choices(NamedTuple):
    exact: ExactChoice
    adaptive: AdaptiveChoice
    weights: Weights


def prepare_generation(
    folder: Path,
    model: ExitDecoder,
    tokens: Tokens,
    settings: GenerationSettings,
    seed: int,
    population: str = "",
) -> None:
    """Write generation.json and generation.safetensors, before the certificate that fingerprints them.

    `tokens` has each role's documents, in random order; those of calibration and test must be independent.
    Without a train role, the choices already in the folder are kept and only the thresholds are tested anew.
    `population` ends each statement, and says which documents those are.
    """
    if not settings.enabled:
        for name in (GENERATION, GENERATION_WEIGHTS):
            (folder / name).unlink(missing_ok=True)
        return
    check_generation(model, settings)
    model, fitted = for_decoding(model), within_context(settings, model.decoder.context)
    with serving(model.device):
        choices = choose(model, tokens, fitted, seed) if "train" in tokens else kept(folder, model, settings)
    calibration, test = (trial(model, tokens, role, fitted, seed) for role in ("calibration", "test"))
    adaptive, n = choices.adaptive, len(calibration.prompts)
    signal = SIGNALS[adaptive.signal](model, choices.weights)

    def rule(threshold: float) -> ExitRule:
        return ExitRule(signal, adaptive.exits, threshold, fitted.new_tokens if adaptive.decay else None)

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
    write_plan(folder, plan, with_prompts(choices.weights, test.prompts))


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


def kept(folder: Path, model: ExitDecoder, settings: GenerationSettings) -> Choices:
    plan, weights = read_plan(folder, model.device)
    if plan is None:
        raise EexitError("This run was fitted without generation, which needs the train role. Fit it again.")
    for name in CHOICES:
        if getattr(settings, name) != plan.settings[name]:
            raise EexitError(
                f"--generation.{name} was settled on the train and design roles. Fit again to change it."
            )
    return Choices(plan.exact, plan.adaptive, weights)


def trial(model: ExitDecoder, tokens: Tokens, role: str, settings: GenerationSettings, seed: int) -> Trial:
    documents, most = tokens.get(role, ()), getattr(settings, f"{role}_prompts")
    if not settings.whole_prompts:
        cut = prompts.openings(documents, most, prompts.lengths(settings.prompt_tokens, role, seed))
        return Trial(model, cut, role, settings)
    short = [document.tolist() for document in documents if len(document) <= settings.prompt_tokens]
    if left_out := len(documents) - len(short):
        logger.warning(
            "%d of the %d %s prompts have over %d tokens, and are left out. See --generation.prompt_tokens.",
            *(left_out, len(documents), role, settings.prompt_tokens),
        )
    return Trial(model, short[:most], role, settings)
