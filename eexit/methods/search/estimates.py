"""What a candidate's mean set size and cost will be once it is calibrated, estimated on the design role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from eexit.conformal.outputs import Chunk, Costs, ExitOutputs, Rows
from eexit.conformal.ranks import exact_level, rank_for
from eexit.conformal.scores import at_label
from eexit.methods.scoring import Scoring
from eexit.methods.search.choices import base_scoring, returned_sizes
from eexit.methods.settings import MethodSettings

MOST_ROWS = 4096
FEW_ROWS = 256
MOST_LOGITS = 2**25
ROWS_TO_SEARCH = 30
MISSES_TO_SEARCH = 3


def rows_to_search(alpha: float) -> int:
    """With fewer design rows, too few of them miss to tell candidates apart."""
    return max(ROWS_TO_SEARCH, math.ceil(MISSES_TO_SEARCH / exact_level(alpha)))


def shuffled(n: int) -> torch.Tensor:
    return torch.randperm(n, generator=torch.Generator().manual_seed(0))


def sample(design: ExitOutputs, alpha: float, most_logits: int = MOST_LOGITS) -> ExitOutputs:
    """All the rows if they are few, and otherwise a fixed random choice, without their groups."""
    width = design.n_exits * design.n_labels
    room = min(MOST_ROWS, MOST_LOGITS // width, max(FEW_ROWS, most_logits // width))
    kept = shuffled(len(design)) < max(room, rows_to_search(alpha))
    logits, filled = torch.empty(int(kept.sum()), design.n_exits, design.n_labels), 0
    for chunk, wanted in zip(design, kept.split(design.chunk_rows), strict=True):
        part = chunk.logits[wanted]
        logits = logits.to(torch.promote_types(logits.dtype, part.dtype))
        logits[filled : filled + len(part)] = part
        filled += len(part)
    rows = Rows(design.rows.keys[kept])
    return replace(design, logits=logits, labels=design.labels[kept], rows=rows, costs=design.costs[kept])


EXACT_SIZES = 40
SIZE_STEP = 1.05


@cache
def kept_ranks(n_labels: int) -> Tensor:
    """Every rank up to `EXACT_SIZES`, and then ranks 5% apart."""
    ranks = list(range(1, min(n_labels, EXACT_SIZES) + 1))
    while ranks[-1] < n_labels:
        ranks.append(min(n_labels, int(ranks[-1] * SIZE_STEP)))
    return torch.tensor(ranks)


@dataclass(frozen=True)
class ScoreTable:
    true: Tensor
    """[rows, positions]: the true label's score."""
    ordered: Tensor
    """[rows, positions, kept ranks]: all labels' scores, rising."""
    n_labels: int

    @classmethod
    def of(cls, design: ExitOutputs, scoring: Scoring, schedule: Sequence[int], along_path: bool) -> Self:
        """Of path scores, or of each exit's own."""

        def of_chunk(chunk: Chunk) -> Tensor:
            scores = scoring.of_chunk(chunk, schedule)
            for earlier, later in pairwise(scores.unbind(1) if along_path else ()):
                later.clamp_(min=earlier)
            ordered = np.sort(scores.numpy()).take(kept_ranks(design.n_labels).numpy() - 1, -1)
            return torch.cat([at_label(scores, chunk.labels)[..., None], torch.from_numpy(ordered)], -1)

        table = design.gather(of_chunk)
        return cls(table[..., 0], table[..., 1:], design.n_labels)

    def overflow(self, budget: int) -> Tensor:
        """[rows, positions]: the least threshold at which the set exceeds the budget."""
        column = int((kept_ranks(self.n_labels) <= budget).sum())
        if column == self.ordered.shape[-1]:
            return torch.full_like(self.true, torch.inf)
        return self.ordered[..., column].contiguous()

    def sizes(self, positions: Tensor, thresholds: Tensor) -> Tensor:
        """The size of each row's set at `positions` [rows, n] under `thresholds` [n].

        A row's positions are laid end to end on one rising scale, so that one binary search serves all.
        """
        finite = thresholds.nan_to_num(posinf=0.0)
        low, high = float(finite.min()) - 1, float(finite.max()) + 1
        starts = torch.arange(self.true.shape[1], dtype=torch.float64) * (high - low + 1)
        scale = self.ordered.clamp(low, high).add_(starts[:, None]).flatten(1)
        found = torch.searchsorted(scale, thresholds.clamp(max=high) + starts[positions], right=True)
        ranks = kept_ranks(self.n_labels).double()
        midpoints = torch.cat([ranks.new_zeros(1), (ranks[:-1] + ranks[1:] - 1) / 2, ranks[-1:]])
        return midpoints[found - positions * len(ranks)]


NODES = 7
"""The thresholds over which an estimate is averaged."""
SIZE_ALLOWANCE = 1.10
"""The default target, over the last exit's mean set size."""


@dataclass(frozen=True)
class Estimate:
    size: float
    cost: float
    """Over the full model's, heads included."""
    size_error: float
    cost_error: float
    excess_error: float
    """The standard error of size less the default target, which is estimated from the same rows."""


def mean_and_influence(values: Tensor, missed: Tensor, coverage_range: float) -> tuple[Tensor, Tensor]:
    """From [rows, candidates, nodes]: the means, and each row's part in their error [rows, candidates].

    A row counts through its own value, and through the rise of the threshold if it misses.
    """
    by_node = values.mean(0)
    slope = (by_node[:, -1] - by_node[:, 0]) / coverage_range
    return by_node.mean(-1), values.mean(-1) + slope * missed


def standard_error(influence: Tensor) -> Tensor:
    return (influence - influence.mean(0)).square().mean(0).sqrt() / math.sqrt(len(influence))


@dataclass(frozen=True)
class Estimator:
    """Of the calibration role it knows only the size."""

    settings: MethodSettings
    design: ExitOutputs
    n_calibration: int

    @property
    def costs(self) -> Costs:
        timed = self.design.costs.latency if self.settings.max_latency is not None else None
        return timed or self.design.costs

    @property
    def cost_unit(self) -> str:
        return "FLOPs" if self.settings.max_latency is None else "time"

    @cached_property
    def coverages(self) -> np.ndarray:
        """Quantiles of the Beta law of the calibrated threshold's coverage.

        It is never narrower than the design rows can resolve.
        """
        n, settings = self.n_calibration, self.settings
        delta = settings.delta if settings.guarantee == "high_probability" else None
        mean, weight = min(n, rank_for(n, settings.alpha, delta)) / (n + 1), min(n, len(self.design)) + 1
        return betaincinv(mean * weight, (1 - mean) * weight, (np.arange(NODES) + 0.5) / NODES)

    def thresholds(self, scores: Tensor) -> Tensor:
        """[rows, candidates] -> [candidates, nodes]."""
        ranks = (self.coverages * (len(scores) + 1)).round().astype(int).clip(1, len(scores))
        return torch.from_numpy(np.sort(scores.T.numpy())[:, ranks - 1])

    def spent(self, schedule: Sequence[int]) -> Tensor:
        """[rows, positions]: the cost of stopping at each, over the full model's mean."""
        costs = self.costs
        shares = costs.fractions(schedule) * (costs.full / costs.full.mean())[:, None]
        return shares.expand(len(self.design), -1)

    def outcomes(
        self, table: ScoreTable, scores: Tensor, thresholds: Tensor, positions: Tensor, spent: Tensor
    ) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """`mean_and_influence` of size and of cost."""
        shape = (len(scores), *thresholds.shape)
        sizes = table.sizes(positions.expand(shape).flatten(1), thresholds.flatten()).view(shape)
        sizes = returned_sizes(sizes, table.n_labels, self.settings.on_empty)
        missed = (scores[..., None] > thresholds).sum(-1) / NODES
        width = max(float(np.ptp(self.coverages)), 1 / len(scores))
        return mean_and_influence(sizes, missed, width), mean_and_influence(spent, missed, width)

    @cached_property
    def last_exit(self) -> tuple[Tensor, Tensor]:
        """`mean_and_influence` of the last exit's own sets, with no map."""
        table = ScoreTable.of(self.design, base_scoring(self.settings), [self.design.n_exits - 1], False)
        zeros = torch.zeros(len(self.design), 1, 1)
        return self.outcomes(table, table.true, self.thresholds(table.true), zeros.long(), zeros)[0]

    @property
    def last_exit_size(self) -> float:
        return float(self.last_exit[0])

    def estimate(
        self, table: ScoreTable, scores: Tensor, thresholds: Tensor, positions: Tensor, spent: Tensor
    ) -> list[Estimate]:
        """`scores` [rows, candidates] would be calibrated, to about `thresholds`.

        `positions` and `spent` [rows, candidates, nodes or 1] say where each row stops, and at what cost.
        """
        (size, on_size), (cost, on_cost) = self.outcomes(table, scores, thresholds, positions, spent)
        on_cost = on_cost - cost * (self.costs.full / self.costs.full.mean())[:, None]
        errors = map(standard_error, (on_size, on_cost, on_size - SIZE_ALLOWANCE * self.last_exit[1]))
        return [Estimate(*row) for row in torch.stack([size, cost, *errors], 1).tolist()]
