"""Label-free signals that say how ready a row is to leave with one label, and the fitting of a router."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from eexit.conformal.draws import uniform
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.errors import EexitError
from eexit.methods.base import Record, State
from eexit.methods.settings import SignalKind

NO_LABEL = -1


class Signal(Record, ABC):
    """A row leaves at the first exit where its signal is above a threshold."""

    default: ClassVar[float] = 0.5

    def grid(self) -> Tensor:
        """The thresholds to try, falling. No signal is ever above the first."""
        return torch.arange(100, -1, -1, dtype=torch.float64) / 100

    def threshold_for(self, setting: float) -> float:
        """The threshold for a setting in the signal's usual terms, such as nats or exits of patience."""
        return setting

    def setting_of(self, threshold: float) -> float:
        return threshold

    def start(self, rows: Rows) -> State:
        return {}

    @abstractmethod
    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        """The updated state, and the signal [rows] in float64."""

    def values(self, chunk: Chunk, schedule: Sequence[int]) -> Tensor:
        """[rows, scheduled exits]. The last is infinite, since every row leaves there."""
        state = self.start(chunk.rows)
        values = torch.full((len(chunk.labels), len(schedule)), torch.inf, dtype=torch.float64)
        for position, exit_index in enumerate(schedule[:-1]):
            state, values[:, position] = self.step(state, position, chunk.logits[:, exit_index])
        return values

    def first_above(self, chunk: Chunk, schedule: Sequence[int], grid: Tensor | None = None) -> Tensor:
        """[rows, grid]: the position at which each threshold is first passed; the last if it never is."""
        values = self.values(chunk, schedule)
        thresholds = (self.grid() if grid is None else grid).expand(len(values), -1).contiguous()
        return torch.searchsorted(values.cummax(1).values, thresholds, right=True)

    def leaving_chances(self, chunk: Chunk, schedule: Sequence[int], threshold: float) -> Tensor:
        """[rows, scheduled exits]: the chance of leaving, for a row that gets that far."""
        return (self.values(chunk, schedule) > threshold).double()


def probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=torch.float64)


def entropy(probability: Tensor) -> Tensor:
    return -torch.xlogy(probability, probability).sum(-1)  # torch 2.11 cannot export `special.entr`.


def agreement(state: State, logits: Tensor) -> State:
    """How many exits in a row have repeated the label of the one before."""
    label = logits.argmax(-1)
    return state | {"last_label": label, "repeats": (state["repeats"] + 1) * (label == state["last_label"])}


def no_agreement(rows: Rows) -> State:
    return {"last_label": torch.full((len(rows),), NO_LABEL), "repeats": torch.zeros(len(rows)).long()}


class Confidence(Signal):
    """The top probability."""

    kind: Literal["confidence"] = "confidence"

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        return state, probabilities(logits).amax(-1)


class Margin(Signal):
    """The top probability less the second."""

    kind: Literal["margin"] = "margin"

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        first, second = probabilities(logits).topk(2).values.unbind(-1)
        return state, first - second


class Entropy(Signal):
    """Leave when the entropy, in nats, is below the setting (BranchyNet, DeeBERT)."""

    kind: Literal["entropy"] = "entropy"
    n_labels: int

    def grid(self) -> Tensor:
        return (super().grid() - 1) * math.log(self.n_labels)

    def threshold_for(self, setting: float) -> float:
        return -setting

    def setting_of(self, threshold: float) -> float:
        return abs(threshold)

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        return state, -entropy(probabilities(logits))


class Patience(Signal):
    """PABEE: with a patience of t, leave once t + 1 exits in a row give the same label."""

    default: ClassVar[float] = 3
    kind: Literal["patience"] = "patience"
    n_exits: int

    def grid(self) -> Tensor:
        return torch.arange(self.n_exits - 1, -1, -1, dtype=torch.float64)

    def threshold_for(self, setting: float) -> float:
        return setting - 1

    def setting_of(self, threshold: float) -> float:
        return threshold + 1

    def start(self, rows: Rows) -> State:
        return no_agreement(rows)

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        state = agreement(state, logits)
        return state, state["repeats"].double()


def router_inputs(state: State, logits: Tensor) -> tuple[State, Tensor]:
    """[rows, 5]: a constant, confidence, margin, entropy over its largest, and agreement so far."""
    state, probability = agreement(state, logits), probabilities(logits)
    first, second = probability.topk(2).values.unbind(-1)
    spread = entropy(probability) / math.log(logits.shape[-1])
    inputs = [torch.ones_like(first), first, first - second, spread, state["repeats"].double().log1p()]
    return state, torch.stack(inputs, 1)


class Router(Signal):
    """A learned chance that the exit's label is right.

    A sampled router adds logistic noise to its log-odds, so at a threshold of 0.5 a row leaves with
    exactly that chance.
    """

    kind: Literal["router"] = "router"
    weights: tuple[tuple[float, ...], ...]
    """A logistic regression on `router_inputs`, for each scheduled exit but the last."""
    sampled: bool = False
    seed: int = 0

    def start(self, rows: Rows) -> State:
        return no_agreement(rows) | ({"keys": rows.keys} if self.sampled else {})

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        if position == len(self.weights):
            return state, torch.ones(logits.shape[0], dtype=torch.float64)
        state, inputs = router_inputs(state, logits)
        odds = (inputs * inputs.new_tensor(self.weights[position])).sum(1)
        if self.sampled:
            odds += uniform(state["keys"], self.seed, f"router {position}")[:, 0].logit()
        return state, odds.sigmoid()

    def leaving_chances(self, chunk: Chunk, schedule: Sequence[int], threshold: float) -> Tensor:
        if not self.sampled:
            return super().leaving_chances(chunk, schedule, threshold)
        learned = self.model_copy(update={"sampled": False}).values(chunk, schedule)[:, :-1]
        chances = (learned.logit(1e-15) - learned.new_tensor(threshold).logit()).sigmoid()
        return torch.cat([chances, chances.new_ones(len(chances), 1)], 1)


StoredSignal = Annotated[Confidence | Margin | Entropy | Patience | Router, Field(discriminator="kind")]
"""The signals that a run folder can hold."""


ROUTERS = ("router", "sampled_router")


def plain_signal(kind: SignalKind, n_exits: int, n_labels: int) -> StoredSignal:
    """A signal that needs no fitting."""
    known: dict[str, StoredSignal] = {
        "confidence": Confidence(),
        "margin": Margin(),
        "entropy": Entropy(n_labels=n_labels),
        "patience": Patience(n_exits=n_exits),
    }
    return known[kind]


def fit_router(
    kind: SignalKind | None, schedule: Sequence[int], design: ExitOutputs | None, seed: int
) -> Router | None:
    """None unless `kind` is a router."""
    if kind not in ROUTERS:
        return None
    if design is None:
        raise EexitError(f"--exit_rule.signal {kind} is learned on the design role, and there is none.")
    table = design.gather(partial(examples, schedule))
    weights = tuple(fit_exit(rows[:, :-1], rows[:, -1]) for rows in table.unbind(1)[:-1])
    return Router(weights=weights, sampled=kind == "sampled_router", seed=seed)


def examples(schedule: Sequence[int], chunk: Chunk) -> Tensor:
    """[rows, scheduled exits, the router's inputs and then whether the exit is right]."""
    state, parts = no_agreement(chunk.rows), []
    for exit_index in schedule:
        state, inputs = router_inputs(state, chunk.logits[:, exit_index])
        parts.append(torch.cat([inputs, (state["last_label"] == chunk.labels)[:, None]], 1))
    return torch.stack(parts, 1)


def fit_exit(inputs: Tensor, right: Tensor) -> tuple[float, ...]:
    """Two rows of zeros, one of each class, change no weight and let an exit be always right or wrong."""
    from sklearn.linear_model import LogisticRegression  # Slow to import, and not needed to load a run.

    inputs = torch.cat([inputs, inputs.new_zeros(2, inputs.shape[1])])
    right = torch.cat([right, right.new_tensor([0, 1])])
    fitted = LogisticRegression(fit_intercept=False, max_iter=1000).fit(inputs.numpy(), right.numpy())
    return tuple(fitted.coef_[0].tolist())
