"""The split-conformal rank and threshold, in exact arithmetic."""

import math
from bisect import bisect_left
from fractions import Fraction

from scipy.special import bdtr
from torch import Tensor

from eexit.errors import EexitError

Level = float | str | Fraction


def exact_level(level: Level, name: str = "alpha") -> Fraction:
    """Read a level as the decimal that was meant, so 0.15 is 3/20 and 1 - 0.9 is 1/10."""
    if not 0 < float(f"{float(level):.12g}") < 1:
        hint = (
            f" For {level:g}%, write {level / 100:g}." if isinstance(level, float) and 1 < level < 100 else ""
        )
        raise EexitError(f"{name} must lie strictly between 0 and 1; got {level}.{hint}")
    return level if isinstance(level, Fraction) else Fraction(f"{float(str(level)):.12g}")


def conformal_rank(n: int, alpha: Level) -> int:
    """k = ceil((n + 1)(1 - alpha)), equation (2) of arXiv 2610.20773. It is n + 1 when n is too small."""
    return math.ceil((n + 1) * (1 - exact_level(alpha)))


def high_probability_rank(n: int, alpha: Level, delta: float) -> int:
    """The least rank that covers 1 - alpha with probability 1 - delta, and on average too. n + 1 if none."""
    coverage = float(1 - exact_level(alpha))
    lowest = conformal_rank(n, alpha)
    return bisect_left(range(n + 1), True, lo=lowest, key=lambda k: bdtr(k - 1, n, coverage) >= 1 - delta)


def rank_for(n: int, alpha: Level, delta: float | None) -> int:
    """The usual rank, or given a delta the high-probability one."""
    return conformal_rank(n, alpha) if delta is None else high_probability_rank(n, alpha, delta)


def rows_needed(alpha: Level, delta: float | None = None) -> int:
    """The fewest calibration rows for which `rank_for` gives a finite threshold."""
    level = exact_level(alpha)
    for_delta = 0 if delta is None else math.ceil(math.log(delta) / math.log1p(-level))
    return max(math.ceil(1 / level) - 1, for_delta)


def check_rows(n_calibration: int, alpha: Level, delta: float | None = None) -> None:
    """Refuse a calibration role that cannot give a finite threshold."""
    if n_calibration < (needed := rows_needed(alpha, delta)):
        sure = "" if delta is None else f" with probability {1 - delta:g}"
        raise EexitError(
            f"The calibration role has {n_calibration} rows, and sets at alpha {float(alpha):g}{sure} need "
            f"at least {needed}. Give it more rows, or raise --alpha."
        )


def order_statistic(scores: Tensor, rank: int) -> float:
    """The rank-th smallest score, or infinity when there are fewer scores than that."""
    if scores.isnan().any():
        raise EexitError(f"{int(scores.isnan().sum())} calibration scores are NaN, so no threshold exists.")
    return scores.double().kthvalue(rank).values.item() if rank <= len(scores) else math.inf


def conformal_threshold(scores: Tensor, alpha: Level) -> float:
    return order_statistic(scores, conformal_rank(len(scores), alpha))
