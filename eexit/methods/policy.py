"""When a pathwise row stops (appendix D.1 of arXiv 2610.20773).

A policy only says "stop" or "run on". The rule builds the set, so no policy can lose coverage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from eexit.config import check_range
from eexit.conformal.draws import uniform
from eexit.errors import EexitError
from eexit.methods.base import Record, is_eligible
from eexit.methods.settings import OnEmpty

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Prefix:
    """The running rows at one exit, as a policy sees them. The tensors are its own copies."""

    position: int
    """In the schedule, from 0."""
    depth: int
    """Blocks run."""
    sets: Tensor
    """[rows, labels] bool."""
    size: Tensor
    """[rows]."""
    slack: Tensor
    """[rows]: s_l, how far the set's worst label is within the threshold. Infinite for an empty set."""
    path_score: Tensor
    """[rows, labels]."""
    keys: Tensor
    """[rows]."""


class Policy(Record):
    """Changes to first-eligible stopping. `slack` and `continuation` have one entry a scheduled exit."""

    slack: tuple[Annotated[float, Field(ge=0)], ...] = ()
    continuation: tuple[Share, ...] = ()
    max_depth: Annotated[int, Field(ge=1, strict=True)] | None = None
    min_probability: Share = 0.0
    """The least probability that the labels of a row's set must have together, for it to stop."""
    busy_budget: Annotated[int, Field(ge=1, lt=2**31, strict=True)] | None = None
    """The budget at full load."""
    load: float | Callable[[], float] = Field(default=0.0, exclude=True)
    """From 0 to 1, or a function that is asked at every exit."""
    stop_when: Callable[[Prefix], Tensor] | None = Field(default=None, exclude=True)
    """The user's own policy, in place of the budget, slack and continuation."""

    def stops(self, prefix: Prefix, budget: int, on_empty: OnEmpty, seed: int) -> Tensor:
        """Load moves the budget towards `busy_budget`, and slack and continuation towards 0."""
        if self.stop_when is not None:
            return checked_stops(self.stop_when, prefix)
        load = self.current_load()
        stop = is_eligible(
            prefix.size, round(budget + load * ((self.busy_budget or budget) - budget)), on_empty
        )
        if self.slack and load < 1:
            stop &= prefix.slack >= self.slack[prefix.position] * (1 - load)
        if self.continuation:
            draws = uniform(prefix.keys, seed, f"continuation {prefix.position}")[:, 0]
            stop &= (draws >= self.continuation[prefix.position] * (1 - load)) | (prefix.size == 0)
        return stop

    def current_load(self) -> float:
        load = float(self.load() if callable(self.load) else self.load)
        check_range("load", load, 0, 1)
        return load

    def check(self, depths: tuple[int, ...], budget: int) -> None:
        """`depths` is the blocks run by each scheduled exit."""
        for name, values in (("slack", self.slack), ("continuation", self.continuation)):
            if len(values) not in (0, len(depths)):
                raise EexitError(
                    f"{name} takes one value, or one for each of the {len(depths)} scheduled exits; "
                    f"got {len(values)}."
                )
        if self.max_depth is not None and self.max_depth < depths[0]:
            raise EexitError(f"max_depth is {self.max_depth}, and the first exit runs {depths[0]} blocks.")
        if self.busy_budget is not None and self.busy_budget < budget:
            raise EexitError(f"busy_budget is {self.busy_budget}, which is below the budget, {budget}.")
        if not callable(self.load):
            check_range("load", self.load, 0, 1)
        if self.load and self.busy_budget is None:
            raise EexitError("load needs busy_budget, the budget at full load.")


def checked_stops(stop_when: Callable[[Prefix], Tensor], prefix: Prefix) -> Tensor:
    rows, stop = len(prefix.keys), stop_when(prefix)
    if isinstance(stop, bool):
        return torch.full((rows,), stop)
    if not isinstance(stop, Tensor) or stop.dtype != torch.bool or stop.shape != (rows,):
        got = f"{stop.dtype} of shape {list(stop.shape)}" if isinstance(stop, Tensor) else type(stop).__name__
        raise EexitError(f"stop_when must return a bool, or a bool tensor of shape [{rows}]; got {got}.")
    return stop.clone()
