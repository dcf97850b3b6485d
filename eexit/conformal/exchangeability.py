"""Checks of the guarantee's one assumption. They can raise a doubt; they can never confirm it.

It needs no torch, so that an export can be monitored.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from eexit.errors import EexitError

LEVEL = 0.01
BIN_EDGES = np.linspace(-12, 20, 1023)
STAKES = np.array([-0.9, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 0.9])


def confidence(logits: ArrayLike) -> np.ndarray:
    """The log-odds of the likeliest label: a score that needs no label. [..., labels] -> [...]."""
    ordered = np.partition(np.asarray(logits, dtype=np.float64), -1)
    best, others = ordered[..., -1], ordered[..., :-1]
    second = np.nan_to_num(others.max(-1), neginf=0.0)
    with np.errstate(divide="ignore"):  # Every other label may be ruled out.
        return best - second - np.log(np.exp(others - second[..., None]).sum(-1))


def label_free_scores(confidences: ArrayLike, first_costs: ArrayLike) -> np.ndarray:
    """[rows, scores]: these confidences [rows, exits], and a score for the size of each row.

    That is the log of the first exit's cost [rows or 1], which follows a text's length. It is shifted into
    the range of the monitor's bins, and rounded so that equal costs tie.
    """
    confidences = np.asarray(confidences, dtype=np.float64)
    size = (np.log(np.asarray(first_costs, dtype=np.float64)) - 15).round(4)
    return np.column_stack([confidences, np.broadcast_to(size, len(confidences))])


def two_sample_p(first: ArrayLike, second: ArrayLike) -> float:
    """Kolmogorov-Smirnov on each column of scores [rows, columns], with Bonferroni's correction."""
    from scipy.stats import ks_2samp

    p_values = ks_2samp(np.asarray(first), np.asarray(second)).pvalue
    return min(1.0, len(p_values) * float(p_values.min()))


def coverage_p(covered: int, n_test: int, n_calibration: int, rank: int) -> float:
    """The chance of so few covered test rows. One calibrated score covers a beta-binomial number of them."""
    from scipy.stats import betabinom

    return float(betabinom.cdf(covered, n_test, rank, n_calibration + 1 - rank))


class DriftMonitor:
    """Tests whether a stream is exchangeable with the calibration rows. It may be read at any time.

    Each score of a row is ranked among all before it, ties broken at random. Under exchangeability
    one score's ranks are independent and uniform, so betting on them gives a martingale, which ever reaches c
    with probability at most 1 / c (Ville's inequality). The scores share the level. Row t starts fresh bets
    with a share 1 / (t (t + 1)) of the capital, so a late change is still caught. Scores are counted in fixed
    bins, so memory is constant.
    """

    def __init__(self, reference: ArrayLike, level: float = LEVEL, seed: int = 0) -> None:
        if not 0 < level < 1:
            raise EexitError(
                f"The monitor's level must lie strictly between 0 and 1, such as 0.01; got {level}."
            )
        self.level = float(level)
        self.random = np.random.default_rng(seed)
        places = BIN_EDGES.searchsorted(np.asarray(reference)).T
        self.counts = np.stack([np.bincount(column, minlength=len(BIN_EDGES) + 1) for column in places])
        self.capital, self.peak, self.rows = np.zeros((len(places), 2, len(STAKES))), 1.0, 0

    @property
    def p_value(self) -> float:
        return 1 / self.peak

    @property
    def alarm(self) -> bool:
        """Once raised, it stays raised."""
        return self.p_value <= self.level

    def update(self, scores: ArrayLike) -> None:
        """Take scores [rows, scores], like the reference, in the order in which the rows arrived."""
        for places in BIN_EDGES.searchsorted(np.asarray(scores)):
            self.rows += 1
            ranks = np.array([self.rank(*each) for each in zip(self.counts, places, strict=True)])
            shifted_or_spread = np.stack([2 * ranks - 1, 4 * abs(ranks - 0.5) - 1], axis=1)
            fresh = 1 / (self.rows * (self.rows + 1))
            self.capital = np.minimum(
                (self.capital + fresh) * (1 + shifted_or_spread[..., None] * STAKES), 1e300
            )
            best = self.capital.mean((1, 2)).max() + 1 / (self.rows + 1)
            self.peak = max(self.peak, best / len(places))

    def rank(self, counts: np.ndarray, place: int) -> float:
        counts[place] += 1
        return float((counts[:place].sum() + self.random.random() * counts[place]) / counts.sum())


ROWS_BETWEEN_FALSE_ALARMS = 1_000_000
WORSE = 5
"""The detector is quickest for disagreements that have become this many times as common as promised."""


class DisagreementDetector:
    """Notices when rows agree less often than promised: the Shiryaev-Roberts procedure, a relative of CUSUM.

    Its statistic sums, over every row at which a change may have begun, the likelihood ratio of the rows
    since. While each row agrees with at least the promised probability, that grows by at most 1 a row in
    expectation. So the mean number of rows until it reaches `rows_between_false_alarms` is at least as many.
    """

    def __init__(
        self, agreement: float, rows_between_false_alarms: float = ROWS_BETWEEN_FALSE_ALARMS
    ) -> None:
        if not rows_between_false_alarms >= 1:
            raise EexitError(f"rows_between_false_alarms must be 1 or more; got {rows_between_false_alarms}.")
        self.agreement = agreement
        self.threshold = rows_between_false_alarms
        promised = 1 - agreement
        changed = min(WORSE * promised, (1 + promised) / 2)
        self.ratios = ((1 - changed) / agreement, changed / promised)
        self.statistic = 0.0

    def update(self, differs: Iterable[bool]) -> list[int]:
        """Take whether each row differs. The result has the places of those that raised an alarm."""
        alarms = []
        for place, differed in enumerate(differs):
            self.statistic = (self.statistic + 1) * self.ratios[differed]
            if self.statistic >= self.threshold:
                alarms.append(place)
                self.statistic = 0.0
        return alarms
