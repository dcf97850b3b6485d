"""Signals that say whether a token may leave early, and the drafts that one of them makes.

There are two candidates: the token that the context suggests copying, and the exit's best on a short list of
frequent tokens. A linear map for each depth gives the odds of each against neither. Nothing here projects
onto the whole vocabulary, and where the model has no exit the copy is the only candidate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eexit.generation.loop import ORDERS, Copy
from eexit.generation.settings import SignalName
from eexit.models.decoders import ExitDecoder

Weights = dict[str, Tensor]
"""The contents of generation.safetensors."""


class ExitReading(NamedTuple):
    confidence: Tensor
    """[tokens], from -1 to 1."""
    logits: Callable[[list[int]], Tensor]
    """The exit's logits [chosen, vocabulary] for some of the tokens. Often they are computed only now."""


class TokenSignal(ABC):
    """Depths count the blocks that have run."""

    def __init__(self, model: ExitDecoder, weights: Weights) -> None:
        self.model, self.weights = model, weights

    @staticmethod
    def depths(model: ExitDecoder) -> tuple[int, ...]:
        """Where it can be read."""
        return model.depths[:-1]

    @abstractmethod
    def read(
        self, depth: int, hidden: Tensor, previous: Tensor | None, copies: Sequence[Copy]
    ) -> ExitReading:
        """`hidden` is [tokens, width]. `previous` is the same at the model's exit before this one."""

    def test_flops(self, depth: int) -> int:
        return 2 * self.model.decoder.width

    def leaving_flops(self, depth: int) -> int:
        """Of the logits, where the test has not paid for them."""
        return self.model.exit_flops(self.model.depths.index(depth))

    def exit_logits(self, depth: int, hidden: Tensor) -> Tensor:
        return self.model.exit_logits(self.model.depths.index(depth), hidden)


class MarginSignal(TokenSignal):
    """The largest probability less the second. Each test projects onto the whole vocabulary."""

    def read(
        self, depth: int, hidden: Tensor, previous: Tensor | None, copies: Sequence[Copy]
    ) -> ExitReading:
        logits = self.exit_logits(depth, hidden)
        first, second = logits.softmax(-1).topk(2).values.unbind(-1)
        return ExitReading(first - second, lambda chosen: logits[chosen])

    def test_flops(self, depth: int) -> int:
        return super().leaving_flops(depth)

    def leaving_flops(self, depth: int) -> int:
        return 0


class Saturation(TokenSignal):
    """The cosine between the states at this exit and at the one before; 0 at the first."""

    def read(
        self, depth: int, hidden: Tensor, previous: Tensor | None, copies: Sequence[Copy]
    ) -> ExitReading:
        cosine = F.cosine_similarity(hidden, torch.zeros_like(hidden) if previous is None else previous)
        return ExitReading(cosine, lambda chosen: self.exit_logits(depth, hidden[chosen]))


class Classifier(TokenSignal):
    """One linear map for all exits: will the last block choose the same token?"""

    def read(
        self, depth: int, hidden: Tensor, previous: Tensor | None, copies: Sequence[Copy]
    ) -> ExitReading:
        odds = F.linear(unit(hidden), self.weights["classifier.weight"], self.weights["classifier.bias"])
        return ExitReading(odds[:, 0].sigmoid(), lambda chosen: self.exit_logits(depth, hidden[chosen]))


def unit(hidden: Tensor) -> Tensor:
    """States grow with depth, so linear maps read them at one scale."""
    return F.layer_norm(hidden, hidden.shape[-1:])


COPIED, LISTED, NEITHER = range(3)
"""Whose token the full model chooses."""
LOG_RATIO_RANGE, N_EVIDENCE = (-10.0, 3.0), len(ORDERS) + 2


class Candidates(NamedTuple):
    features: Tensor
    """[tokens, width + a few]: the state, then the evidence."""
    tokens: Tensor
    """[tokens, 2]: the copy and the short list's best; -1 where there is none."""
    listed: Tensor | None
    """[tokens, short list]: logits."""


class Draft(TokenSignal):
    def __init__(self, model: ExitDecoder, weights: Weights) -> None:
        super().__init__(model, weights)
        self.short_list, self.head = weights["short_list"], model.decoder.head.weight.detach()
        self.short_head = self.head[self.short_list].T.contiguous()

    @staticmethod
    def depths(model: ExitDecoder) -> tuple[int, ...]:
        """At the last block, a token that leaves skips only the projection."""
        return tuple(sorted({1, *model.depths}))

    @staticmethod
    def drafting_depths(model: ExitDecoder) -> tuple[int, ...]:
        """A draft is checked and leaves nothing in the cache, so it may come before any block."""
        return (0, *model.depths[:-1])

    def candidates(self, depth: int, hidden: Tensor, copies: Sequence[Copy]) -> Candidates:
        copied = self.short_list.new_tensor([copy.token if copy.matched else -1 for copy in copies])
        features = [unit(hidden), hidden.new_tensor([*map(evidence, copies)]).view(-1, N_EVIDENCE)]
        if depth not in self.model.depths:
            return Candidates(torch.cat(features, 1), F.pad(copied[:, None], (0, 1), value=-1), None)
        state = self.model.exit_state(self.model.depths.index(depth), hidden)
        listed = state @ self.short_head
        (top, places), total = listed.topk(2), listed.logsumexp(1)
        best, margin = self.short_list[places[:, 0]], top[:, 0] - top[:, 1]
        ratio = ((state * self.head[copied]).sum(1) - total).clamp(*LOG_RATIO_RANGE) * (copied >= 0)
        same = (best == copied).float()
        features.append(torch.stack([same, ratio, margin, margin * same, top[:, 0] - total, total], 1))
        return Candidates(torch.cat(features, 1), torch.stack([copied, best], 1), listed)

    def read(
        self, depth: int, hidden: Tensor, previous: Tensor | None, copies: Sequence[Copy]
    ) -> ExitReading:
        found = self.candidates(depth, hidden, copies)
        weight, bias = self.weights[f"draft.{depth}.weight"], self.weights[f"draft.{depth}.bias"]
        chances = F.pad(F.linear(found.features, weight, bias), (0, 1)).softmax(1)[:, :NEITHER]
        confidence, source = chances.masked_fill(found.tokens < 0, -1).max(1)

        def logits(chosen: list[int]) -> Tensor:
            spread = hidden.new_full((len(chosen), len(self.head)), -torch.inf)
            for own, number in zip(spread, chosen, strict=True):
                if found.listed is not None and source[number] == LISTED:
                    own[self.short_list] = found.listed[number]
                else:
                    own[copies[number].token] = 0
            return spread

        return ExitReading(confidence, logits)

    def test_flops(self, depth: int) -> int:
        flops = 2 * self.weights[f"draft.{depth}.weight"].numel()
        if depth not in self.model.depths:
            return flops
        adapter = self.model.exit_flops(self.model.depths.index(depth)) - self.model.decoder.head_flops
        return flops + adapter + 2 * self.short_head.numel()

    def leaving_flops(self, depth: int) -> int:
        return 0


def evidence(copy: Copy) -> list[bool]:
    return [*(copy.matched > count for count in range(len(ORDERS))), copy.from_prompt, copy.contested]


SIGNALS: dict[SignalName, type[TokenSignal]] = {
    "draft": Draft,
    "margin": MarginSignal,
    "saturation": Saturation,
    "classifier": Classifier,
}
