"""Policy-tight calibration: pathwise sets, with the threshold calibrated for one budget's own stops."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.conformal.scores import at_label
from eexit.methods.base import Claim, Rule, State
from eexit.methods.pathwise import PathRule, Pathwise
from eexit.methods.settings import CAPS


def overflow_points(path_score: Tensor, budget: int) -> Tensor:
    """h_l, the least threshold at which a set exceeds the budget: [..., labels] -> [...]."""
    if budget >= path_score.shape[-1]:
        return torch.full_like(path_score[..., 0], torch.inf)
    return path_score.kthvalue(budget + 1).values


def tight_scores(true_score: Tensor, overflow: Tensor) -> Tensor:
    """S, the top of the thresholds at which a row misses, for the path cut after each position.

    Both arguments and the result are [..., positions]. At threshold q a row stops at l when
    h_{l-1} <= q < h_l, and misses when q < A_l(x, y). Where the path is cut, h is infinite.
    """
    nothing = torch.full_like(overflow[..., :1], -torch.inf)
    reached = torch.cat([nothing, overflow[..., :-1]], -1)
    top = torch.minimum(overflow, true_score)
    on_the_way = top.where(top > reached, -torch.inf).cummax(-1).values
    return torch.maximum(on_the_way, true_score.where(true_score > reached, -torch.inf))


class TightRule(PathRule):
    """It stops and answers as the pathwise rule does, but covers under its own budget alone."""

    name: ClassVar[str] = "tight"
    calibrated: ClassVar[tuple[str, ...]] = ("threshold",)

    threshold: float

    def limit(self, state: State) -> float:
        return self.threshold

    def with_policy(self, **policy: Any) -> Self:
        return Rule.with_policy(self, **policy)


class Tight(Pathwise):
    name = "tight"
    rule_type = TightRule
    options = ("budget", "score", "schedule", "guarantee", "plain", *CAPS)

    def scores(self, chunk: Chunk) -> Tensor:
        path_score = self.scoring.of_chunk(chunk, self.schedule).cummax(1).values
        overflow = overflow_points(path_score, self.settings.budget)
        return tight_scores(at_label(path_score, chunk.labels), overflow)[:, -1]

    def calibrate(self, calibration: ExitOutputs) -> tuple[PathRule, Claim]:
        scope = f", at budget {self.settings.budget} only"
        threshold, claim = self.split_conformal(calibration, calibration.gather(self.scores), scope)
        return self.rule(TightRule, calibration.costs.depths, threshold=threshold), claim
