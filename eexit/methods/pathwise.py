"""Selection-safe early exit with one conformal rank (section 3 of arXiv 2610.20773), and its tight form."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import ValidationError
from torch import Tensor

from eexit.config import explain
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.scores import at_label, negative_log_probability, set_sizes
from eexit.errors import EexitError, did_you_mean
from eexit.methods.base import Answer, Claim, Rule, State, fill_empty, is_eligible
from eexit.methods.method import Method
from eexit.methods.policy import Policy, Prefix
from eexit.methods.scoring import ScoredRule
from eexit.methods.settings import CAPS, OnEmpty, check_budget

POLICY_KEYWORDS = ("budget", *Policy.model_fields)
ANY_POLICY = ", whichever exit a row stops at and under any budget"


def terminal_scores(logits: Tensor, labels: Tensor) -> Tensor:
    """A_L(x, y), the true label's worst score along the path: [rows, exits, labels] -> [rows]."""
    return at_label(negative_log_probability(logits), labels).amax(1)


class PathRule(ScoredRule):
    """Keep the labels whose worst score so far, A_l of equation (1), is within their threshold."""

    calibrated: ClassVar[tuple[str, ...]] = ("threshold",)
    free_policy: ClassVar[bool] = True
    plain_path: ClassVar[bool] = False
    """Whether this very class stops as `PathRule` does, by thresholds that are the same for every row."""

    budget: int = 1
    on_empty: OnEmpty = "best_label"
    policy: Policy | None = None
    """None is first-eligible stopping."""
    depths: tuple[int, ...] = ()
    """Blocks run by each scheduled exit; by default there is an exit after every block."""
    seed: int = 0

    def limit(self, state: State) -> Tensor | float:
        """The threshold, broadcast against [rows, labels]."""
        raise NotImplementedError

    def start(self, rows: Rows) -> State:
        state = {"path_score": torch.full((len(rows), 1), -torch.inf, dtype=torch.float64)}
        return state | self.scoring.start(rows) | ({} if self.policy is None else {"keys": rows.keys})

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        scores = self.scoring.at_exit(state, logits, self.schedule[position])
        state = state | {"path_score": torch.maximum(state["path_score"], scores)}
        if self.policy is None:
            size = set_sizes(state["path_score"] <= self.limit(state))
            return state, is_eligible(size, self.budget, self.on_empty)
        if least := self.policy.min_probability:
            members = self.probabilities(state, position, logits) * self.answer(state).sets
            state = state | {"likely": members.sum(-1) >= least}
        if position == self.last_position:
            return state, torch.ones(logits.shape[0], dtype=torch.bool)
        stop = self.policy.stops(self.prefix(state, position), self.budget, self.on_empty, self.seed)
        return state, stop & state["likely"] if least else stop

    def answered(self, state: State, answer: Answer) -> Tensor:
        """A single label that is less likely than the policy asks is not answered, even at the last exit."""
        answered = super().answered(state, answer)
        return answered & state["likely"] if "likely" in state else answered

    def answer(self, state: State) -> Answer:
        return fill_empty(state["path_score"] <= self.limit(state), state["path_score"], self.on_empty)

    def prefix(self, state: State, position: int) -> Prefix:
        path_score, limit = state["path_score"].clone(), self.limit(state)
        sets = path_score <= limit
        slack = (limit - path_score).masked_fill_(~sets | path_score.isinf(), torch.inf).amin(-1)
        depth = self.scheduled_depths[position]
        return Prefix(position, depth, sets, sets.sum(-1), slack, path_score, state["keys"].clone())

    @property
    def scheduled_depths(self) -> tuple[int, ...]:
        return self.depths or tuple(index + 1 for index in self.schedule)

    @property
    def last_position(self) -> int:
        """The deepest position that the depth cap allows."""
        cap = None if self.policy is None else self.policy.max_depth
        return sum(cap is None or depth <= cap for depth in self.scheduled_depths) - 1

    @property
    def randomised(self) -> bool:
        return self.scoring.randomised or bool(self.policy and self.policy.continuation)

    @property
    def free_budget(self) -> bool:
        return self.free_policy and self.policy is None

    @property
    def stops_by_set_size(self) -> bool:
        """A subclass may stop in its own way, so it does not inherit `plain_path`."""
        return bool(vars(type(self)).get("plain_path")) and self.policy is None and not self.scope_test

    def with_policy(self, **policy: Any) -> Self:
        return self.stopping_by(**policy) if self.free_policy else super().with_policy(**policy)

    def stopping_by(self, **policy: Any) -> Self:
        """Change any of `POLICY_KEYWORDS` and keep the rest. None takes one back to its default."""
        if unknown := [name for name in policy if name not in POLICY_KEYWORDS]:
            raise EexitError(
                f"{unknown[0]} is not a policy option.{did_you_mean(unknown[0], POLICY_KEYWORDS)} "
                f"Choose from: {', '.join(POLICY_KEYWORDS)}."
            )
        budget = self.budget if policy.get("budget") is None else policy["budget"]
        check_budget(budget)
        merged = dict(self.policy or Policy()) | policy | {"budget": None}
        for name in ("slack", "continuation"):
            if isinstance(merged[name], Real):
                merged[name] = (merged[name],) * len(self.schedule) if merged[name] else ()
        try:
            changed = Policy(**{name: value for name, value in merged.items() if value is not None})
        except ValidationError as error:
            raise EexitError(explain(error)) from None
        changed.check(self.scheduled_depths, budget)
        return self.model_copy(
            update={"budget": int(budget), "policy": None if changed == Policy() else changed}
        )


class PathwiseRule(PathRule):
    """One threshold for every row and label."""

    name: ClassVar[str] = "pathwise"
    plain_path: ClassVar[bool] = True

    threshold: float

    def limit(self, state: State) -> float:
        return self.threshold


R = TypeVar("R", bound=PathRule)


class Pathwise(Method):
    name = "pathwise"
    rule_type: ClassVar[type[Rule]] = PathwiseRule
    options: ClassVar[tuple[str, ...]] = (
        "budget",
        "score",
        "schedule",
        "policy",
        "guarantee",
        "plain",
        *CAPS,
    )
    scope: ClassVar[str] = ANY_POLICY

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        super().check(n_calibration)
        # Where the depths are not known yet, the first exit is given the least that it can have.
        self.rule(PathwiseRule, depths or (1,) * (self.schedule[-1] + 1), threshold=math.inf)

    def rule(self, kind: type[R], depths: tuple[int, ...], **thresholds: Any) -> R:
        settings, policy = self.settings, self.settings.policy
        rule = kind(
            schedule=self.schedule,
            budget=settings.budget,
            on_empty=settings.on_empty,
            scoring=self.scoring,
            depths=tuple(depths[index] for index in self.schedule),
            seed=settings.draw_seed,
            **thresholds,
        )
        return rule.stopping_by(
            slack=policy.slack,
            continuation=policy.continuation,
            max_depth=policy.max_depth,
            min_probability=policy.min_probability,
        )

    def terminal_scores(self, outputs: ExitOutputs) -> Tensor:
        return self.scoring.of_true_labels(outputs, self.schedule).amax(1)

    @classmethod
    def one_threshold(cls) -> bool:
        return cls.rule_type is PathwiseRule

    def threshold_grid(self, design: ExitOutputs) -> Tensor:
        """The design rows' scores, and steps of 5% from 0.01 to 800 on both sides of zero between them."""
        steps = 0.01 * torch.sinh(torch.arange(-240, 241, dtype=torch.float64) / 20)
        return torch.cat([self.terminal_scores(design), steps, steps.new_tensor([math.inf])])

    def calibrate(self, calibration: ExitOutputs) -> tuple[PathRule, Claim]:
        threshold, claim = self.split_conformal(calibration, self.terminal_scores(calibration), self.scope)
        return self.rule(PathwiseRule, calibration.costs.depths, threshold=threshold), claim


class LastExit(Pathwise):
    """Split conformal on the last exit alone: a path of one."""

    name = "last_exit"
    options = ("score", "guarantee")
    scope = ". Every row runs to the last exit"

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        return replace(self, schedule=self.schedule[-1:])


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
    free_policy: ClassVar[bool] = False
    plain_path: ClassVar[bool] = True

    threshold: float

    def limit(self, state: State) -> float:
        return self.threshold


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
