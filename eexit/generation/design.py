"""The choices of both modes, made on the design prompts: adaptive mode's rule and exact mode's drafts.

Estimates follow the full model's generations. A wrong token is taken to spoil the rest of its generation.
What filled caches spoil cannot be seen there, so the best rules are also run. Nothing here is certified.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, product
from operator import attrgetter
from statistics import fmean

import numpy as np
import torch

from eexit.generation.fitting import Outcomes, PromptTrial, Trace
from eexit.generation.loop import Decoding, best
from eexit.generation.modes import DraftRule, ExactDecoding, TokenExitTest, decay
from eexit.generation.plan import AdaptiveChoice, ExactChoice, ThresholdEstimate
from eexit.generation.settings import GenerationSettings, SignalName
from eexit.generation.signals import Draft, TokenSignal

CURVE_POINTS = 100
AIMS = (0.2, 0.4, 0.7)
"""Shares of the design's level at which rules are compared. Passing the test takes about the last."""
LEAST_GAIN = 0.01
"""The share of the FLOPs that one more exit must save."""
COST = attrgetter("cost")
PILOT_AIM, MOST_PILOTS = 0.3, 3
LADDER = (0.15, 0.8)
"""Tested thresholds aim from this share of the lowest level to this share of the highest."""


@dataclass(frozen=True)
class ExitCandidate:
    signal: SignalName
    exits: tuple[int, ...]
    decay: bool
    curve: tuple[ThresholdEstimate, ...]
    cost: float


@dataclass(frozen=True)
class ExitSearch:
    """Over the rules of one signal."""

    name: SignalName
    signal: TokenSignal
    outcomes: Mapping[int, Outcomes]
    trace: Trace
    settings: GenerationSettings

    def finalists(self) -> list[ExitCandidate]:
        """The best rule, and the best that tests only after the first block and the last.

        Those exits harm the caches least: the last fills none, and the first takes tokens in long runs.
        """
        n_blocks = self.signal.model.decoder.n_blocks
        ends = {depth: each for depth, each in self.outcomes.items() if depth in (1, n_blocks)}
        searches = [self, replace(self, outcomes=ends)] if ends and not self.settings.exits else [self]
        return list(dict.fromkeys(search.best() for search in searches))

    def best(self) -> ExitCandidate:
        decays = (False, True) if self.settings.decay is None else (self.settings.decay,)
        given = tuple(self.outcomes) if self.settings.exits else None
        found = [self.judge(given, each) if given else self.grow(each) for each in decays]
        return min(found, key=lambda candidate: candidate.cost)

    def grow(self, decaying: bool, best: ExitCandidate | None = None) -> ExitCandidate:
        """Add the most useful exit for as long as that pays."""
        kept = best.exits if best else ()
        wider = [self.judge(tuple(sorted({*kept, depth})), decaying) for depth in self.outcomes]
        found = min(wider, key=lambda candidate: candidate.cost)
        return best if best and found.cost > best.cost - LEAST_GAIN else self.grow(decaying, found)

    def judge(self, exits: tuple[int, ...], decaying: bool) -> ExitCandidate:
        curve = self.curve(self.rule(exits, decaying, 1.0))
        return ExitCandidate(self.name, exits, decaying, curve, self.cost(curve))

    def rule(self, exits: tuple[int, ...], decaying: bool, threshold: float) -> TokenExitTest:
        return TokenExitTest(self.signal, exits, threshold, self.settings.new_tokens if decaying else None)

    def cost(self, curve: Sequence[ThresholdEstimate]) -> float:
        return fmean(boldest(curve, aim * self.settings.disagreement).flops_fraction for aim in AIMS)

    def piloted(self, candidate: ExitCandidate, trial: PromptTrial) -> ExitCandidate:
        """Run it at one threshold. Any disagreement beyond the estimate is taken to grow with the saving."""
        point, most = boldest(candidate.curve, PILOT_AIM * self.settings.disagreement), candidate.curve[0]
        if (saving := most.flops_fraction - point.flops_fraction) <= 0:
            return candidate
        found = trial.measure(self.rule(candidate.exits, candidate.decay, point.threshold))
        slope = max(0.0, found.disagreement - point.disagreement) / saving
        losses = (
            each.disagreement + slope * (most.flops_fraction - each.flops_fraction)
            for each in candidate.curve
        )
        curve = tuple(
            each.model_copy(update={"disagreement": min(1.0, loss)})
            for each, loss in zip(candidate.curve, accumulate(losses, max), strict=True)
        )
        return replace(candidate, curve=curve, cost=self.cost(curve))

    def curve(self, rule: TokenExitTest) -> tuple[ThresholdEstimate, ...]:
        at_exits, lengths = [self.outcomes[depth] for depth in rule.exits], self.trace.lengths[:, None]
        confidence = torch.stack([each.confidence for each in at_exits], -1)  # [prompts, steps, exits]
        agrees = torch.stack([*(each.agrees for each in at_exits), torch.ones_like(at_exits[0].agrees)], -1)
        steps = torch.arange(confidence.shape[1])
        factors = torch.tensor([[decay(step, rule.horizon)] for step in steps.tolist()], dtype=torch.float64)
        reached = (confidence / factors).cummax(-1).values
        thresholds = thresholds_among(reached[..., -1][self.trace.cells].numpy())
        bars = torch.tensor(thresholds, dtype=torch.float64).expand(*reached.shape[:2], -1).contiguous()
        leaves = torch.searchsorted(reached, bars)  # [prompts, steps, thresholds]: the exit taken
        spoilt = ((~agrees.gather(2, leaves)).cumsum(1) > 0) & (steps < lengths)[..., None]
        losses = (spoilt.sum(1) / lengths).mean(0).cummax(0).values
        flops = torch.tensor([rule.flops_fraction(depth) for depth in (*rule.exits, None)])
        costs = flops[leaves[self.trace.cells]].mean(0).nan_to_num(1.0)
        return tuple(
            ThresholdEstimate(threshold=threshold, disagreement=loss, flops_fraction=cost)
            for threshold, loss, cost in zip(thresholds, losses.tolist(), costs.tolist(), strict=True)
        )


def thresholds_among(confidences: np.ndarray) -> list[float]:
    """Falling, and rounded so that none sits on a confidence that many tokens share."""
    found = np.quantile(confidences, np.linspace(1, 0, CURVE_POINTS + 1)) if len(confidences) else np.ones(1)
    return sorted({round(value + 1e-6, 6) for value in found.clip(min=0).tolist()}, reverse=True)


def boldest(curve: Sequence[ThresholdEstimate], disagreement: float) -> ThresholdEstimate:
    return next((each for each in reversed(curve) if each.disagreement <= disagreement), curve[0])


def choose_rule(
    signals: Mapping[SignalName, TokenSignal], trace: Trace, settings: GenerationSettings
) -> AdaptiveChoice:
    searches, whole = dict[SignalName, ExitSearch](), dict[int, torch.Tensor]()
    for name, signal in signals.items():
        known = {} if isinstance(signal, Draft) else whole  # CALM's signals share the exit's logits.
        depths = sorted(set(settings.exits or signal.depths(signal.model)))
        outcomes = {depth: trace.outcomes(signal, depth, known.get(depth)) for depth in depths}
        known |= {depth: each.agrees for depth, each in outcomes.items()}
        searches[name] = ExitSearch(name, signal, outcomes, trace, settings)
    finalists = sorted((each for search in searches.values() for each in search.finalists()), key=COST)
    trial = PromptTrial(signal.model, trace.prompts, "design", settings)
    trial.full, piloted = trace.generations, list[ExitCandidate]()
    for candidate in finalists[:MOST_PILOTS]:
        if all(candidate.cost < each.cost for each in piloted):  # A pilot can only raise a cost.
            piloted.append(searches[candidate.signal].piloted(candidate, trial))
    best = min(piloted, key=COST)
    rivals = {str(name): min(each.cost for each in finalists if each.signal == name) for name in signals}
    return AdaptiveChoice(
        signal=best.signal, exits=best.exits, decay=best.decay, curve=best.curve, rivals=rivals
    )


def ladder(curve: Sequence[ThresholdEstimate], settings: GenerationSettings) -> list[float]:
    """The thresholds to test, safest first."""
    aims = np.geomspace(LADDER[0] * settings.levels[0], LADDER[1] * settings.levels[-1], settings.thresholds)
    return sorted({boldest(curve, aim).threshold for aim in aims.tolist()}, reverse=True)


LENGTHS, GATES = (1, 3, 5, 7, 11), (0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
LEAST_SPEEDUP, REPEATS = 1.05, 7
ALWAYS = -1.0


def choose_drafting(signal: Draft, trace: Trace, settings: GenerationSettings) -> ExactChoice:
    """`settings` has its lengths cut to the model's context."""
    forced = settings.draft_exit
    depths = Draft.drafting_depths(signal.model) if forced is None else (forced,)
    lengths = (settings.draft_length,) if settings.draft_length else LENGTHS
    counts = sorted({0, *(min(length, settings.new_tokens - 1) for length in (1, *lengths))})
    costs, totals = round_costs(signal, depths, counts, settings), {}
    for depth in depths:
        outcomes = trace.outcomes(signal, depth)
        for length, gate in product(lengths, GATES):
            drafted = list(replay(outcomes, trace.lengths.tolist(), length, gate, settings.new_tokens))
            totals[depth, length, gate] = float(np.interp(drafted, counts, costs[depth]).sum())
    depth, length, gate = min(totals, key=totals.__getitem__)
    speedup = len(trace.chosen) / totals[depth, length, gate] if len(trace.chosen) else 1.0
    return ExactChoice(
        exit=depth,
        length=length,
        gate=gate,
        estimated_speedup=speedup,
        drafting=forced is not None or speedup >= LEAST_SPEEDUP,
        device=signal.model.device.type,
    )


def replay(outcomes: Outcomes, ends: Sequence[int], length: int, gate: float, limit: int) -> Iterator[int]:
    """How many tokens each greedy round drafts. After a wrong one it is taken to draft as many as it may."""
    rows = zip((outcomes.confidence >= gate).tolist(), outcomes.agrees.tolist(), ends, strict=True)
    for sure, agrees, end in rows:
        step = 1
        while step < end:
            room, accepted = min(length, limit - step - 1, end - step), 0
            while accepted < room and sure[step + accepted] and agrees[step + accepted]:
                accepted += 1
            yield room if accepted == room or sure[step + accepted] else accepted
            step += accepted + 1


def round_costs(
    signal: Draft, depths: Sequence[int], counts: Sequence[int], settings: GenerationSettings
) -> dict[int, np.ndarray]:
    """By exit: the time, in plain steps, of a round that drafts each of `counts` tokens, the first being 0.

    A round is put together from its parts, which are fewer and so can be timed more often.
    """
    ends = signal.model.decoder.shape.end_tokens
    token = next(token for token in count() if token not in ends)
    arguments = ([[token] * settings.prompt_tokens], settings.new_tokens)

    def blocks(depth: int, decoding: Decoding) -> None:
        float(decoding.cache.run(*decoding.enter(decoding.rows), 0, depth).sum())

    def test(depth: int, decoding: Decoding) -> None:
        state = signal.head.new_ones(1, signal.model.decoder.width)
        best(signal.read(depth, state, None, [decoding.rows[0].copier.find()]).logits([0])[0])

    def once() -> list[float]:
        plain = partial(Decoding, signal.model, *arguments)
        checks = [ExactDecoding(DraftRule(signal, 0, each, ALWAYS), *arguments) for each in counts[1:]]
        return [
            *(seconds(lambda decoding: decoding.step(decoding.rows), each) for each in (plain(), *checks)),
            *(seconds(partial(part, depth), plain()) for part in (blocks, test) for depth in depths),
        ]

    times = np.median([once() for _ in range(1 + REPEATS)][1:], axis=0)
    checking, shares, tests = np.split(times / times[0], [len(counts), len(counts) + len(depths)])
    passes = np.array(counts) + 1
    return {
        depth: passes * (share + cost) + (1 - share) * checking
        for depth, share, cost in zip(depths, shares.clip(max=1), tests, strict=True)
    }


def seconds(work: Callable[[Decoding], None], decoding: Decoding) -> float:
    """`work` must read a result back, which waits for the device. On a CPU, other programs do not count."""
    clock = time.thread_time if decoding.model.device.type == "cpu" else time.perf_counter
    decoding.rows[0].copier.catch_up()
    start = clock()
    decoding.advance(lambda rows: work(decoding), decoding.rows)
    return max(clock() - start, 1e-9)
