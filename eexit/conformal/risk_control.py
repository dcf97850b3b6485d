"""Choosing one threshold so that a mean loss stays within a tolerance ("Fast yet Safe", NeurIPS 2024).

Losses are [rows, thresholds], at most `bound`, with the thresholds ordered from safest to boldest.
"""

import math
from typing import Literal

import torch
from scipy.special import bdtr, rel_entr
from torch import Tensor

from eexit.conformal.ranks import Level, exact_level

Control = Literal["ltt", "ucb", "monotone_crc", "crc", "empirical"]


def binomial_p_value(ones: int, n: int, tolerance: float) -> float:
    """The exact test of "the risk exceeds the tolerance" for a loss that is 0 or 1."""
    return float(bdtr(ones, n, tolerance))


def hoeffding_bentkus_p_value(total: float, n: int, tolerance: float) -> float:
    """The same test for any loss in [0, 1], given the sum of the losses."""
    mean = min(total / n, tolerance)
    divergence = rel_entr(mean, tolerance) + rel_entr(1 - mean, 1 - tolerance)
    ones = math.ceil(round(total, 9))  # 100 losses of 0.07 must count as 7, not 8.
    return min(math.exp(-n * divergence), math.e * binomial_p_value(ones, n, tolerance))


def log_wealth(losses: Tensor, risk: float, delta: float, bound: float = 1.0) -> float:
    """W(r) of Waudby-Smith and Ramdas: the best that betting against a risk of r does on losses [rows]."""
    n = len(losses)
    seen = torch.arange(2, n + 2, dtype=torch.float64)
    means = (0.5 + losses.cumsum(0)) / seen
    variances = (0.25 + (losses - means).square().cumsum(0)) / seen
    before = torch.cat([variances.new_tensor([0.25]), variances[:-1]])
    bets = (2 * math.log(1 / delta) / (n * before)).sqrt().clamp(max=1 / bound)
    return float((-bets * (losses - risk)).log1p().cumsum(0).max())


def last_of_leading(passes: list[bool]) -> int | None:
    """Fixed-sequence testing: the last threshold before the first failure."""
    count = [*passes, False].index(False)
    return count - 1 if count else None


def last_passing(passes: list[bool]) -> int | None:
    return max((index for index, passed in enumerate(passes) if passed), default=None)


def control_risk(
    losses: Tensor, control: Control, tolerance: Level, delta: float, bound: float = 1.0, seed: int = 0
) -> int | None:
    """The index of the boldest threshold that `control` accepts, or None when it accepts none.

    Boolean losses get the exact binomial test under "ltt". Other losses are clipped at 0 there.
    """
    n, level, binary = len(losses), exact_level(tolerance), losses.dtype == torch.bool
    losses = losses.double()
    if control == "ucb":
        shuffled = losses[torch.randperm(n, generator=torch.Generator().manual_seed(seed))]
        wealth = [log_wealth(column, float(level), delta, bound) for column in shuffled.T]
        return last_of_leading([value > -math.log(delta) for value in wealth])
    if control == "ltt":
        test = binomial_p_value if binary else hoeffding_bentkus_p_value
        totals = (losses.clamp(min=0).sum(0) / bound).to(torch.int64 if binary else torch.float64).tolist()
        return last_of_leading([test(total, n, float(level) / bound) <= delta for total in totals])
    totals = (losses.cummax(1).values if control == "monotone_crc" else losses).sum(0).tolist()
    if control == "empirical":
        return last_passing([total < level * n for total in totals])
    return last_passing([total + bound <= level * (n + 1) for total in totals])
