"""Every result of the paper on one role's rows, each with whether it is certified there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from eexit.bounds import published
from eexit.bounds.depth import exit_entropy, exit_shares, expected_depth

NO_CONSTANT = "The paper gives only an order of growth, so its constant is a guess."
NO_RISK = "It is a complexity, not an error rate, and equation (4) fails for some policies."
REPEATS = "Too many of these rows repeat an input for the formula's n to count."


@dataclass(frozen=True)
class Complexity:
    """What the theorems need to know about the model. Those whose inputs are missing are left out."""

    kls: Sequence[float] | None = None
    """KL(Q_k || P_k) of each exit. Their sum is KL(Q || P)."""
    rademacher: Sequence[float] | None = None
    """Each exit's empirical Rademacher complexity on the role's rows."""
    dimension: int | None = None
    """The paper's d, the complexity that one block adds."""
    constant: float = 1.0
    """For the orders of growth in Theorems 5 and 6."""
    epsilon: float = 0.0
    """Assumption 3's. It is 0 for any policy that reads only the input."""


@dataclass(frozen=True)
class PublishedResult:
    name: str
    role: str
    term: float
    """What the formula adds to the observed error; for Theorem 4, the complexity."""
    value: float | None
    """The observed error plus that, where the formula is of this form."""
    certified: bool
    reason: str | None
    """Why it is not certified."""


@dataclass(frozen=True)
class Observed:
    """A predictor's record on one role."""

    role: str
    depths: Sequence[int]
    counts: Tensor
    """Rows at each exit. Only their shares matter."""
    error: float
    n: int
    proven: float | str
    """A bound that holds on these rows at the same delta, or why none does."""


def explicit_terms(seen: Observed, model: Complexity, delta: float) -> dict[str, float]:
    entropy, n_exits, n = float(exit_entropy(seen.counts)), len(seen.depths), seen.n
    terms = {
        "equation_2": published.deterministic_gap(entropy, n, delta),
        "equation_8": published.explicit_gap(entropy, n_exits, n, delta),
    }
    if model.kls is None:
        return terms
    kl = sum(model.kls)
    return terms | {
        "theorem_1": published.main_gap(kl, entropy, n, delta),
        "theorem_3": published.weighted_gap(exit_shares(seen.counts).tolist(), model.kls, n, delta),
        "theorem_7": published.approximate_gap(kl, entropy, model.epsilon, n_exits, n, delta),
        "depth_unaware": published.depth_unaware_gap(kl, n_exits, n, delta),
    }


def complexity_terms(seen: Observed, rademacher: Sequence[float]) -> dict[str, float]:
    shares, depth = exit_shares(seen.counts).tolist(), float(expected_depth(seen.counts, seen.depths))
    return {
        "theorem_4": published.depth_weighted_complexity(shares, rademacher),
        "theorem_4_right": published.expected_depth_complexity(depth, seen.depths, rademacher),
    }


def growth_terms(seen: Observed, dimension: int, constant: float, delta: float) -> dict[str, float]:
    """Theorem 6's easy rows are those that stop by some exit; the exit that gives the least is taken."""
    depth, entropy = float(expected_depth(seen.counts, seen.depths)), float(exit_entropy(seen.counts))
    easy = zip(accumulate(exit_shares(seen.counts).tolist()), seen.depths, strict=True)
    return {
        "theorem_5": published.sample_complexity_gap(depth, entropy, dimension, seen.n, delta, constant),
        "theorem_6": min(
            published.easy_hard_gap(share, blocks, seen.depths[-1], dimension, seen.n, constant)
            for share, blocks in easy
        ),
    }


def judged(name: str, term: float, seen: Observed) -> PublishedResult:
    """A published value is certified only by being at least a bound that is proven."""
    value = seen.error + term
    reason = seen.proven if isinstance(seen.proven, str) else None if value >= seen.proven else REPEATS
    return PublishedResult(name, seen.role, term, value, reason is None, reason)


def as_published(seen: Observed, model: Complexity, delta: float) -> list[PublishedResult]:
    results = [judged(name, term, seen) for name, term in explicit_terms(seen, model, delta).items()]
    if model.rademacher is not None:
        terms = complexity_terms(seen, model.rademacher)
        results += [
            PublishedResult(name, seen.role, term, None, False, NO_RISK) for name, term in terms.items()
        ]
    if model.dimension is not None:
        terms = growth_terms(seen, model.dimension, model.constant, delta)
        results += [
            PublishedResult(name, seen.role, term, seen.error + term, False, NO_CONSTANT)
            for name, term in terms.items()
        ]
    return results
