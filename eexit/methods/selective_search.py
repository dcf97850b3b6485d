"""The error promise's choices on the design role: answer as many rows as possible, then spend the least.

Nothing here bears on the guarantee. It only decides how much the calibration rows will be able to certify.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import bdtr, bdtrik
from torch import Tensor

from eexit.conformal.outputs import Chunk, Costs, ExitOutputs
from eexit.conformal.ranks import rows_needed
from eexit.methods.confidence import LEVELS, MOST_ODDS, Confidences, Gate, answering_positions
from eexit.methods.method import Method
from eexit.methods.out_of_scope import ScopeTest
from eexit.methods.settings import MethodSettings

MOST_ROWS = 4000
STRIDE = 3
"""The search looks at every third of `LEVELS`."""
CAUTIONS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GIVEN_UP = (0.0025, 0.005, 0.01, 0.02, 0.04)
"""The shares of the rows that would be answered later, and that giving up may lose at one exit."""
SHARE_TOLERANCE = 0.015
"""Candidates that are estimated to answer this much fewer rows than the best count as its equals."""
CLEAR_LEAD = 0.1
"""The share by which an exit must beat the last, to end a path. Of many, one often leads a little by luck."""
EXIT_PRICE = 0.002
"""In full models: the least that an exit must save, since each costs time that FLOPs do not show."""
OBSERVED_WEIGHT = 0.2
"""Of a row's own error, beside its fitted chance of one. The fit is steadier, and misses wrong labels."""
START_SHARES = (0.45, 0.45, 0.1)
"""Of delta, for the three places at which testing starts."""
SURE_ERRORS = 0.16
"""The part of --max_error that the second start expects to lose to errors at full confidence."""
LIKELY = 0.8
OUTLOOK_LEVELS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
OUTLOOK_FACTORS = (1.5, 2, 3, 5, 10, 20, 50)


def default_starts() -> dict[int, float]:
    """With no design role, testing starts at several confidences with an equal share of delta."""
    odds = (12.0, 8.0, 6.0, 4.5, 3.0, 2.0, 1.0, 0.0)
    return {int((each < LEVELS).sum()): 1 / len(odds) for each in odds}


@cache
def allowed_errors(n_rows: int, error: float, delta: float) -> Tensor:
    """[n_rows + 1]: the most errors with which so many answered rows pass the binomial test, or -1."""
    answered = np.arange(n_rows + 1)
    allowed = np.nan_to_num(bdtrik(delta, answered, error)).astype(int)
    return torch.from_numpy(allowed - (bdtr(allowed, answered, error) > delta))


def deep_support(temperatures: Tensor, chunk: Chunk) -> Tensor:
    """[rows, exits]: the log-odds that the deeper half of the exits, on average, give each exit's label."""
    probabilities = (chunk.logits.float() / temperatures[:, None]).softmax(-1)
    deep = probabilities[:, len(temperatures) // 2 :].mean(1) + probabilities[:, -1]
    return (deep / 2).gather(1, chunk.logits.argmax(-1)).logit(1e-6)


def error_chances(table: Confidences, support: Tensor) -> Tensor:
    """[rows, exits]: each label's chance of being wrong, by a regression on its own and deeper confidence."""
    from sklearn.linear_model import LogisticRegression  # It takes a second to import.

    wrong = table.wrong.flatten().numpy()
    if wrong.all() or not wrong.any():
        return table.wrong.float()
    inputs = torch.stack([table.odds.clamp(max=MOST_ODDS).asinh(), support.asinh(), support], -1).flatten(
        0, 1
    )
    fitted = LogisticRegression(max_iter=1000).fit(inputs.numpy(), wrong).predict_proba(inputs.numpy())[:, 1]
    return torch.from_numpy(fitted).float().view_as(table.odds).lerp(table.wrong.float(), OBSERVED_WEIGHT)


@dataclass(frozen=True)
class Choice:
    """Exits and a gate, with what the design rows say of each searched level."""

    schedule: tuple[int, ...]
    gate: Gate
    shares: Tensor
    errors: Tensor
    """Among the answered rows."""
    outcome: Tensor
    """The chance that calibration ends at each level. What is left of 1 answers nothing."""
    share: float
    cost: float
    """Both are expected over calibration draws."""

    @property
    def price(self) -> float:
        return self.cost + EXIT_PRICE * len(self.schedule)

    @property
    def likeliest_level(self) -> Tensor:
        return LEVELS[::STRIDE][self.outcome.argmax()]


@dataclass(frozen=True)
class AnswerSearch:
    settings: MethodSettings
    table: Confidences
    chances: Tensor
    costs: Costs
    test: ScopeTest | None
    n_calibration: int

    @classmethod
    def of(cls, method: Method, design: ExitOutputs, n_calibration: int) -> Self:
        order = torch.randperm(len(design), generator=torch.Generator().manual_seed(0))
        design = design.select(order < MOST_ROWS)
        table = Confidences.of(design, method.head_temperatures)
        chances = error_chances(table, design.gather(partial(deep_support, table.temperatures)))
        return cls(method.settings, table, chances, design.costs, method.scope_test, n_calibration)

    def passing(self, shares: Tensor, errors: Tensor, error: float, n_rows: int) -> Tensor:
        """[levels]: the chance of passing the test, allowing for the luck of both roles."""
        answered = (shares * n_rows).round().long()
        allowed = allowed_errors(n_rows, error, self.settings.delta)[answered]
        rate = errors.clamp(min=error / 4, max=0.5)
        spread = (rate * (1 - rate) * (1 / answered + 0.5 / (shares * len(self.table)))).sqrt()
        return torch.special.ndtr(((allowed + 0.5) / answered - errors) / spread).where(allowed >= 0, 0.0)

    def estimate(self, schedule: tuple[int, ...], gate: Gate) -> Choice:
        passed, end = self.table.paths(schedule, gate, self.test)
        positions = answering_positions(passed, LEVELS[::STRIDE])
        answered, stops = positions < len(schedule), torch.minimum(positions, end[:, None])
        counts = answered.sum(0)
        errors = (self.chances[:, list(schedule)].gather(1, stops) * answered).sum(0) / counts.clamp(min=1)
        shares = counts / len(passed)
        spent = (self.costs.fractions(schedule) * self.costs.full[:, None]).expand(len(passed), -1)
        costs = (spent.gather(1, stops).mean(0) / self.costs.full.mean()).float()
        chances = self.passing(shares, errors, self.settings.tolerance, self.n_calibration)
        reached = chances.flip(0).cummax(0).values.flip(0)
        outcome = -reached.diff(append=reached.new_zeros(1))
        cost = outcome @ costs / outcome.sum() if outcome.sum() > 0 else costs[0]
        return Choice(schedule, gate, shares, errors, outcome, float(outcome @ shares), float(cost))

    def cautious(self, schedule: tuple[int, ...]) -> Iterator[Choice]:
        """The schedule under each caution, which fades with depth."""
        depths = [self.costs.depths[index] / max(1, self.costs.depths[schedule[-1]]) for index in schedule]
        for caution in CAUTIONS if len(schedule) > 1 else CAUTIONS[:1]:
            cautions = tuple(caution * math.sqrt(1 - depth) for depth in depths)
            yield self.estimate(schedule, Gate.plain(len(schedule)).model_copy(update={"cautions": cautions}))

    def giving_up(self, choice: Choice) -> Iterator[Choice]:
        """The choice with floors under which few of the rows are answered later."""
        passed = self.table.paths(choice.schedule, choice.gate, self.test)[0]
        positions = answering_positions(passed, choice.likeliest_level[None])[:, 0]
        answered = positions < len(choice.schedule)
        for share in GIVEN_UP:
            floors = []
            for position, exit_index in enumerate(choice.schedule[:-1]):
                later = self.table.odds[answered & (positions > position), exit_index].sort().values
                lost = min(int(share * answered.sum() / len(choice.schedule) ** 0.5), len(later) // 2)
                floors.append(float(later[lost]) - 0.25 if len(later) else -math.inf)
            gate = choice.gate.model_copy(update={"give_up_below": (*floors, -math.inf)})
            yield self.estimate(choice.schedule, gate)

    def thinned(self, choice: Choice) -> Iterator[Choice]:
        """The choice without each of its early exits in turn."""
        for position in range(len(choice.schedule) - 1):
            schedule, cautions, floors = (
                (*each[:position], *each[position + 1 :])
                for each in (choice.schedule, choice.gate.cautions, choice.gate.give_up_below)
            )
            yield self.estimate(schedule, Gate(cautions=cautions, give_up_below=floors))

    def schedules(self, exits: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Stretches of the exits, which end at the last or at one that clearly does better alone."""
        if self.settings.schedule.exits not in ("auto", "designed"):
            return [exits]
        alone = [self.estimate((index,), Gate.plain(1)).share for index in exits]
        ends = {len(exits) - 1, *([alone.index(max(alone))] if max(alone) > alone[-1] + CLEAR_LEAD else [])}
        if self.settings.max_flops:
            ends = set(range(len(exits)))
        return [exits[start : end + 1] for end in sorted(ends) for start in {0, end // 4, end // 2, end}]

    def best(self, exits: tuple[int, ...]) -> Choice:
        """Try cautions on stretches of the exits, then giving up, then leaving exits out."""
        found = [choice for schedule in self.schedules(exits) for choice in self.cautious(schedule)]
        found += [each for choice in self.promising(found) for each in self.giving_up(choice)]
        cap = self.settings.max_flops
        within = [choice for choice in found if cap is None or choice.cost <= cap]
        if not within:
            return min(found, key=lambda choice: choice.cost)
        most = max(choice.share for choice in within)
        if most == 0:  # Every row goes to a person, so give the best guesses that the options allow.
            return max(within, key=lambda choice: (choice.schedule[-1], -len(choice.schedule), choice.cost))
        least = most - min(SHARE_TOLERANCE, most / 10)

        def cheapest(choices: Iterable[Choice]) -> Choice | None:
            equals = (each for each in choices if each.share >= least and (cap is None or each.cost <= cap))
            return min(equals, key=lambda choice: choice.price, default=None)

        chosen = cheapest(within)
        assert chosen is not None
        count = self.settings.schedule.count or len(exits)
        while self.settings.schedule.exits in ("auto", "designed") and len(chosen.schedule) > 1:
            fewer = list(self.thinned(chosen))
            if len(chosen.schedule) > count:
                chosen = cheapest(fewer) or max(fewer, key=lambda choice: choice.share)
            elif (thinner := cheapest(fewer)) and thinner.price < chosen.price:
                chosen = thinner
            else:
                break
        return chosen

    def promising(self, found: list[Choice]) -> list[Choice]:
        """Those that no other beats on both share and cost."""
        kept, most = [], 0.0
        for choice in sorted(found, key=lambda choice: choice.cost):
            if choice.share > most:
                kept.append(choice)
                most = choice.share
        return kept

    def starts(self, choice: Choice) -> dict[int, float]:
        """Where testing starts: at the loosest level that is about as likely to pass as any.

        A second start is found in the same way for a draw with some errors at every level, such as wrong
        labels or repeated inputs. A third and stricter one catches a draw whose error rises sooner.
        """
        error, n, shares = self.settings.tolerance, self.n_calibration, choice.shares
        chances = self.passing(shares, choice.errors, error, n)
        if chances.max() <= 0:
            return default_starts()
        main = int((chances >= chances.max() - 0.01).nonzero().max())
        unlucky = self.passing(shares, choice.errors + SURE_ERRORS * error / shares.clamp(min=1e-3), error, n)
        second = int((unlucky >= 0.99 * unlucky.max()).nonzero().max()) if unlucky.max() > 0 else main
        needed = rows_needed(error, self.settings.delta * START_SHARES[-1])
        strict = int((shares - max(0.6 * float(shares[main]), needed / n)).abs().argmin())
        starts: dict[int, float] = {}
        for place, share in zip((main, second, strict), START_SHARES, strict=True):
            starts[STRIDE * place] = starts.get(STRIDE * place, 0.0) + share
        return starts

    def outlook(self, choice: Choice) -> str:
        """A level that these calibration rows would likely certify, and the rows that this level needs."""
        error, n = self.settings.tolerance, self.n_calibration
        advice = []
        for level in (level for level in OUTLOOK_LEVELS if level > error):
            if (likely := self.passing(choice.shares, choice.errors, level, n) >= LIKELY).any():
                advice.append(f"--max_error {level:g} would answer about {choice.shares[likely].max():.0%}")
                break
        for rows in (int(float(f"{factor * n:.2g}")) for factor in OUTLOOK_FACTORS):
            if (likely := self.passing(choice.shares, choice.errors, error, rows) >= LIKELY).any():
                share = choice.shares[likely].max()
                advice.append(f"about {rows:,} calibration rows would answer {share:.0%} at this level")
                break
        else:
            advice.append("more calibration rows are unlikely to help at this level")
        return f"The {len(self.table):,} design rows suggest that {', and that '.join(advice)}."

    def warnings(self, choice: Choice) -> list[str]:
        cap = self.settings.max_flops
        if cap is None or choice.cost <= cap:
            return []
        return [f"--max_flops {cap:g} is out of reach. The cheapest choice costs about {choice.cost:.2f}."]

    def record(self, choice: Choice) -> dict[str, Any]:
        """For the certificate."""
        chosen = {
            "exits": [index + 1 for index in choice.schedule],
            "gives_up": any(map(math.isfinite, choice.gate.give_up_below)),
            "estimated_answered_rate": choice.share,
            "estimated_cost": choice.cost,
        }
        return {"design_rows": len(self.table), "cost_unit": "FLOPs", "chosen": chosen}
