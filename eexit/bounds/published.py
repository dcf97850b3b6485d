"""The paper's formulas as printed. Entropies are in nats, and a gap is what is added to the observed error.

Equations (2) and (8) have no term for the weights, so they bound the error only on rows that
influenced nothing in the predictor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PRIOR_VARIANCE, POSTERIOR_VARIANCE = 0.1, 0.01
"""The paper's "PAC-Bayes hyperparameters", both read as variances."""


def main_gap(kl: float, entropy: float, n: float, delta: float) -> float:
    """Equation (1), Theorem 1."""
    return math.sqrt((kl + entropy + math.log(2 * math.sqrt(n) / delta)) / (2 * n))


def deterministic_gap(entropy: float, n: int, delta: float) -> float:
    """Equation (2), Corollary 2."""
    return main_gap(0.0, entropy, n, delta)


def depth_unaware_gap(kl: float, n_exits: int, n: int, delta: float) -> float:
    """The baseline: equation (1) with ln K, the price of any of K depths, in place of H(D)."""
    return main_gap(kl, math.log(n_exits), n, delta)


def weighted_gap(shares: Sequence[float], kls: Sequence[float], n: int, delta: float) -> float:
    """Equation (3), Theorem 3. An exit that no row takes adds nothing."""
    return sum(
        share * main_gap(kl, 0.0, share * n, delta / len(shares))
        for share, kl in zip(shares, kls, strict=True)
        if share
    )


def approximate_gap(kl: float, entropy: float, epsilon: float, n_exits: int, n: int, delta: float) -> float:
    """Equation (7), Theorem 7. Epsilon is exactly 0 for any policy that reads only the input."""
    return epsilon * n_exits + main_gap(kl, entropy, n, delta)


def explicit_gap(entropy: float, n_exits: int, n: int, delta: float) -> float:
    """Equation (8), Proposition 8."""
    return math.sqrt(2 * entropy / n) + depth_unaware_gap(0.0, n_exits, n, delta)


def selection_gap(entropy: float, n_exits: int, n: int, delta: float) -> float:
    """Line 4 of Algorithm 1. It puts nats where equation (8) has bits, so its entropy term is smaller."""
    return explicit_gap(entropy * math.log(2), n_exits, n, delta)


def gaussian_kl(
    squared_distance: float,
    size: int,
    prior_variance: float = PRIOR_VARIANCE,
    posterior_variance: float = POSTERIOR_VARIANCE,
) -> float:
    """KL(Q || P) between isotropic Gaussians on `size` weights, whose means are this far apart."""
    ratio = posterior_variance / prior_variance
    return size * (ratio - 1 - math.log(ratio)) / 2 + squared_distance / (2 * prior_variance)


def depth_weighted_complexity(shares: Sequence[float], complexities: Sequence[float]) -> float:
    """The middle term of equation (4), Theorem 4: each exit's complexity, weighted by its share of rows."""
    return sum(share * complexity for share, complexity in zip(shares, complexities, strict=True))


def expected_depth_complexity(depth: float, depths: Sequence[int], complexities: Sequence[float]) -> float:
    """The right side of equation (4): E[D] times the largest complexity of a block."""
    pairs = zip(depths, complexities, strict=True)
    return depth * max(complexity / max(blocks, 1) for blocks, complexity in pairs)


def sample_complexity(
    depth: float, entropy: float, dimension: int, gap: float, delta: float, constant: float = 1.0
) -> float:
    """Equation (5), Theorem 5: the rows needed for this gap. The paper gives only the order of growth."""
    return constant * (depth * dimension + entropy + math.log(1 / delta)) / gap**2


def sample_complexity_gap(
    depth: float, entropy: float, dimension: int, n: int, delta: float, constant: float = 1.0
) -> float:
    """Equation (5) solved for the gap."""
    return math.sqrt(sample_complexity(depth, entropy, dimension, 1.0, delta, constant) / n)


def depth_complexity(depth: int, dimension: int, n: int, constant: float = 1.0) -> float:
    """B_k = sqrt(k d / n) of Theorem 6. The paper gives only the order of growth."""
    return constant * math.sqrt(depth * dimension / n)


def easy_hard_gap(
    easy_share: float, easy_depth: int, full_depth: int, dimension: int, n: int, constant: float = 1.0
) -> float:
    """Equation (6), Theorem 6. Its advantage over fixed depth is `depth_complexity(full_depth)` less this."""
    easy, hard = (depth_complexity(depth, dimension, n, constant) for depth in (easy_depth, full_depth))
    return easy_share * easy + (1 - easy_share) * hard


def observed_gap(held_out_error: float, train_error: float) -> float:
    return held_out_error - train_error


def tightness(bound_gap: float, observed: float) -> float:
    """A bound's gap over the observed one. It is NaN unless the observed gap is positive."""
    return bound_gap / observed if observed > 0 else math.nan


def linear_rademacher(inputs: Tensor, norm: float, draws: int = 64, seed: int = 0) -> float:
    """R_n of the linear functions of `inputs` [rows, features] whose weights have at most this norm.

    For each draw of signs the supremum is exact: norm * |sum of sign * input| / n.
    """
    signs = torch.randint(2, (draws, len(inputs)), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return norm * float((signs.double() @ inputs.double()).norm(dim=1).mean()) / len(inputs)


def layer_rademacher(inputs: Tensor, weight: Tensor, bias: Tensor) -> float:
    """The same for one logit of an output layer, whose weights may be as long as its longest."""
    norm = float(torch.cat([weight, bias[:, None]], 1).norm(dim=1).max())
    return linear_rademacher(torch.cat([inputs, torch.ones(len(inputs), 1)], 1), norm)
