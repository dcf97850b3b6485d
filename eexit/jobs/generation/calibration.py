"""Learn then test (arXiv 2110.01052) on whole generations, with the loop that later serves them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from statistics import fmean

from rapidfuzz.distance import Levenshtein

from eexit.conformal.risk_control import hoeffding_bentkus_p_value, last_of_leading
from eexit.jobs.generation.prompts import Prompt, batches
from eexit.models.decoders import ExitDecoder
from eexit.runtime.generation.adaptive import AdaptiveDecoding, ExitRule
from eexit.runtime.generation.loop import Decoding
from eexit.runtime.generation.plan import Level, Measurement
from eexit.runtime.generation.settings import GenerationSettings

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


def disagreement(tokens: Sequence[int], full: Sequence[int]) -> float:
    return Levenshtein.normalized_distance(tokens, full)


class Trial:
    """One role's prompts, on which rules are compared with the full model."""

    def __init__(
        self, model: ExitDecoder, prompts: Sequence[Prompt], role: str, settings: GenerationSettings
    ) -> None:
        self.model, self.prompts, self.role = model, prompts, role
        self.new_tokens, self.batch_size = settings.new_tokens, settings.batch_size

    @cached_property
    def full(self) -> list[list[int]]:
        parts = batches(self.prompts, self.batch_size, f"{self.role} prompts at full depth")
        return [
            row.new_tokens
            for part in parts
            for row in Decoding(self.model, part, self.new_tokens).finish().rows
        ]

    def measure(self, rule: ExitRule) -> Measurement:
        generated, depths, left = list[list[int]](), list[int](), Counter[int | None]()
        for part in batches(self.prompts, self.batch_size, f"{self.role} prompts at {rule.threshold:g}"):
            decoding = AdaptiveDecoding(rule, part, self.new_tokens).finish()
            generated += [row.new_tokens for row in decoding.rows]
            depths += [depth for row in decoding.rows for depth in row.depths]
            left.update(decoding.left)
        losses = [disagreement(*pair) for pair in zip(generated, self.full, strict=True)]
        saved = sum(count * (1 - rule.flops_fraction(depth)) for depth, count in left.items())
        found = Measurement(
            threshold=rule.threshold,
            prompts=len(losses),
            disagreement=fmean(losses),
            identical_rate=losses.count(0) / len(losses),
            early_exit_rate=(left.total() - left[None]) / len(depths),
            expected_depth=fmean(depths),
            flops_fraction=1 - saved / len(depths),
        )
        logger.info(
            "Adaptive generation at threshold %g: disagreement %.3f on %d %s prompts, at %.2f of the FLOPs.",
            *(rule.threshold, found.disagreement, len(losses), self.role, found.flops_fraction),
        )
        return found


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
