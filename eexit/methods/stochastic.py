"""The predictor of a PAC-Bayes bound: it draws its heads' output weights for each row.

Each output layer reads a vector of fixed length, so Gaussian weights add Gaussian noise of one fixed
scale to its logits. Drawing that noise is drawing the weights, and the model need hold only their mean.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods.base import Answer, Record, Rule, State
from eexit.methods.one_label import SignalRule
from eexit.methods.pathwise import PathwiseRule
from eexit.records import Bound


class WeightNoise(Record):
    scale: float
    """The standard deviation that one head's weights give each of its logits."""
    share: float = 0.0
    """How much of the previous exit's logits, and so of their noise, each exit adds to its own."""
    seed: int = 0

    def at_exit(self, keys: Tensor, exit_index: int, before: Tensor) -> Tensor:
        """[rows, labels], from the noise of the exit before."""
        draws = uniform(keys, self.seed, f"weights {exit_index}", before.shape[1])
        return self.scale * torch.special.ndtri(draws) + self.share * before

    def added_to(self, logits: Tensor, keys: Tensor) -> Tensor:
        """Logits [rows, exits, labels] of the drawn weights, from those of their mean."""
        noise, drawn = torch.zeros(len(keys), logits.shape[2]), []
        for exit_index, mean in enumerate(logits.unbind(1)):
            noise = self.at_exit(keys, exit_index, noise)
            drawn.append(mean + noise.to(mean))
        return torch.stack(drawn, 1)

    def drawn(self, outputs: ExitOutputs) -> ExitOutputs:
        return replace(
            outputs, logits=outputs.gather(lambda part: self.added_to(part.logits, part.rows.keys))
        )


class StochasticRule(Rule):
    """Another rule, run on the logits of drawn weights."""

    name: ClassVar[str] = "stochastic"

    rule: PathwiseRule | SignalRule
    noise: WeightNoise
    fresh_draws: bool = False
    """Draw anew on every call. Otherwise each distinct input has one draw, a hash of it and the seed."""

    def start(self, rows: Rows) -> State:
        if self.fresh_draws:
            keys = torch.from_numpy(np.random.default_rng().integers(2**63, size=len(rows)))
            rows = Rows(keys, rows.groups, rows.strangeness)
        return self.rule.start(rows) | {"weight_keys": rows.keys, "noise": torch.zeros(len(rows), 1)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        noise = state["noise"].expand_as(logits)
        for exit_index in range(
            self.schedule[position - 1] + 1 if position else 0, self.schedule[position] + 1
        ):
            noise = self.noise.at_exit(state["weight_keys"], exit_index, noise)
        return self.rule.step(state | {"noise": noise}, position, logits + noise.to(logits))

    def answer(self, state: State) -> Answer:
        return self.rule.answer(state)

    def probabilities(self, state: State, position: int, logits: Tensor) -> Tensor:
        return self.rule.probabilities(state, position, logits + state["noise"].to(logits))

    def answered(self, state: State, answer: Answer) -> Tensor:
        return self.rule.answered(state, answer)

    @property
    def abstains(self) -> bool:
        return self.rule.abstains

    def with_policy(self, **policy: Any) -> Self:
        fresh = policy.pop("fresh_draws", self.fresh_draws)
        if not isinstance(fresh, bool):
            raise EexitError(f"fresh_draws must be true or false; got {fresh!r}.")
        rule = self.rule.with_policy(**policy) if policy else self.rule
        return self.model_copy(update={"rule": rule, "fresh_draws": fresh})

    def bounds_in_force(self, calibrated: Rule, bounds: Sequence[Bound]) -> tuple[Bound, ...]:
        """Some bounds are about fresh draws, and the others about the draws that are hashes."""
        same = self.with_policy(fresh_draws=False) == calibrated
        return tuple(
            each for each in bounds if same and each.policy.get("fresh_draws", False) == self.fresh_draws
        )

    def widened(self, rounding: float) -> Self:
        return self.model_copy(update={"rule": self.rule.widened(rounding)})
