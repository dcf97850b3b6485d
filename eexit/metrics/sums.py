"""The torchmetrics classes: for sets, exits and depth, and for the quantities of arXiv 2604.15764."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from eexit.bounds import published
from eexit.bounds.depth import exit_entropy, exit_shares, expected_depth, in_bits, row_entropies
from eexit.bounds.reliability import BINS, overconfidence
from eexit.conformal.scores import UNSEEN, at_label, holds_label, negative_log_probability
from eexit.methods.routing import Decisions


class SumMetric(Metric):
    full_state_update = False
    is_differentiable = False

    def add_sums(self, *names: str, shape: tuple[int, ...] = (), dtype: torch.dtype = torch.int64) -> None:
        for name in names:
            self.add_state(name, torch.zeros(shape, dtype=dtype), dist_reduce_fx="sum")


class SetMetrics(SumMetric):
    """Selected coverage, mean set size, singleton and empty rates, and the accuracy of `label`."""

    rows: Tensor
    covered: Tensor
    size: Tensor
    singletons: Tensor
    empty: Tensor
    correct: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_sums("rows", "covered", "size", "singletons", "empty", "correct")

    def update(self, decisions: Decisions, labels: Tensor) -> None:
        sizes = decisions.sets.sum(-1)
        self.rows += len(labels)
        self.covered += holds_label(decisions.sets, labels).sum().to(self.device)
        self.size += sizes.sum().to(self.device)
        self.singletons += (sizes == 1).sum().to(self.device)
        self.empty += decisions.empty.sum().to(self.device)
        self.correct += (decisions.label == labels).sum().to(self.device)

    def compute(self) -> dict[str, Tensor]:
        rows = self.rows.double()
        return {
            "coverage": self.covered / rows,
            "set_size": self.size / rows,
            "singleton_rate": self.singletons / rows,
            "empty_rate": self.empty / rows,
            "accuracy": self.correct / rows,
        }


class MeanByExit(SumMetric):
    rows: Tensor
    total: Tensor

    def __init__(self, n_exits: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_sums("rows")
        self.add_sums("total", shape=(n_exits,), dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        self.rows += len(values)
        self.total += values.sum(0).to(self.device)

    def compute(self) -> Tensor:
        return (self.total / self.rows).view(-1)


class ExitAccuracy(MeanByExit):
    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.add(logits.argmax(-1) == labels[:, None])


class ExitLoss(MeanByExit):
    """Cross-entropy, over the rows whose label the model has."""

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.add(at_label(negative_log_probability(logits), labels)[labels != UNSEEN])


class ExitCalibrationError(SumMetric):
    """ECE, in equal bins of the top probability."""

    rows: Tensor
    excess: Tensor

    def __init__(self, n_exits: int, bins: int = BINS, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_sums("rows")
        self.add_sums("excess", shape=(n_exits, bins), dtype=torch.float64)

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.rows += len(labels)
        self.excess += overconfidence(logits, labels, self.excess.shape[1]).to(self.device)

    def compute(self) -> Tensor:
        return self.excess.abs().sum(1) / self.rows


class ExitDepth(SumMetric):
    """E[D] in blocks and as a share of the full model, H(D) in nats, and the rows at each exit.

    Args:
        depths: Blocks run by each exit.
        n_blocks: Blocks of the full model; by default the last exit's.
    """

    counts: Tensor

    def __init__(self, depths: Sequence[int], n_blocks: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.depths, self.n_blocks = tuple(depths), n_blocks or depths[-1]
        self.add_sums("counts", shape=(len(depths),))

    def update(self, exits: Tensor) -> None:
        self.counts += exits.bincount(minlength=len(self.depths)).to(self.device)

    def compute(self) -> dict[str, Tensor]:
        depth = expected_depth(self.counts, self.depths)
        return {
            "expected_depth": depth,
            "depth_fraction": depth / self.n_blocks,
            "exit_entropy": exit_entropy(self.counts),
            "exit_counts": self.counts.clone(),
        }


class ExitInformation(SumMetric):
    """H(D), H(D | X) and I(D; X), in nats and in bits."""

    mass: Tensor
    entropy: Tensor

    def __init__(self, n_exits: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_sums("mass", shape=(n_exits,), dtype=torch.float64)
        self.add_sums("entropy", dtype=torch.float64)

    def update(self, exits: Tensor) -> None:
        """Take each row's exit [rows], or for a policy that samples, its chance of each [rows, exits]."""
        chances = exits if exits.ndim == 2 else torch.nn.functional.one_hot(exits, len(self.mass))
        self.mass += chances.double().sum(0).to(self.device)
        self.entropy += row_entropies(chances).sum().to(self.device)

    def compute(self) -> dict[str, Tensor]:
        marginal, conditional = exit_entropy(self.mass), self.entropy / self.mass.sum()
        nats = {
            "exit_entropy": marginal,
            "conditional_exit_entropy": conditional,
            "exit_information": (marginal - conditional).clamp(min=0),
        }
        return nats | {f"{name}_bits": in_bits(value) for name, value in nats.items()}


class FlopsFraction(SumMetric):
    """All the work done, over the work that the plain full model would do on the same rows."""

    spent: Tensor
    full: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_sums("spent", "full", dtype=torch.float64)

    def update(self, spent: Tensor, full: Tensor) -> None:
        self.spent += spent.sum().to(self.device)
        self.full += full.expand_as(spent).sum().to(self.device)

    def compute(self) -> Tensor:
        return self.spent / self.full


class PublishedBounds(SumMetric):
    """Equations (2) and (8) on the error of `label`, Theorem 4's term and Theorem 5's gap.

    Args:
        depths: Blocks run by each exit.
        delta: The failure probability in the formulas.
        dimension: The paper's d, the complexity that one block adds.
        n_train: The n of Theorems 4 and 5; by default the rows seen.
        complexities: Each exit's Rademacher complexity; by default sqrt(depth * d / n).
    """

    counts: Tensor
    errors: Tensor

    def __init__(
        self,
        depths: Sequence[int],
        delta: float = 0.05,
        dimension: int = 1,
        n_train: int | None = None,
        complexities: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.depths, self.delta, self.dimension = tuple(depths), delta, dimension
        self.n_train, self.complexities = n_train, complexities
        self.add_sums("counts", shape=(len(depths),))
        self.add_sums("errors")

    def update(self, decisions: Decisions, labels: Tensor) -> None:
        self.counts += decisions.exit.bincount(minlength=len(self.depths)).to(self.device)
        self.errors += (decisions.label != labels).sum().to(self.device)

    def compute(self) -> dict[str, Tensor]:
        n = int(self.counts.sum())
        n_train, error = self.n_train or n, int(self.errors) / n
        depth, entropy = float(expected_depth(self.counts, self.depths)), float(exit_entropy(self.counts))
        complexities = self.complexities or [
            published.depth_complexity(blocks, self.dimension, n_train) for blocks in self.depths
        ]
        values = {
            "equation_2": error + published.deterministic_gap(entropy, n, self.delta),
            "equation_8": error + published.explicit_gap(entropy, len(self.depths), n, self.delta),
            "theorem_4": published.depth_weighted_complexity(exit_shares(self.counts).tolist(), complexities),
            "theorem_5": published.sample_complexity_gap(depth, entropy, self.dimension, n_train, self.delta),
        }
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


class ObservedGap(SumMetric):
    """The error on held-out rows less that on train rows, and how many times that equations (2) and (8) add.

    The equations take the train rows' H(D). Their ratios are NaN unless the gap is positive.

    Args:
        n_exits: The paper's K.
        delta: The failure probability in the formulas.
        n_train: Their n; by default the train rows seen, which may be only a sample.
    """

    counts: Tensor
    errors: Tensor

    def __init__(self, n_exits: int, delta: float = 0.05, n_train: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n_exits, self.delta, self.n_train = n_exits, delta, n_train
        self.add_sums("counts", shape=(2, n_exits))  # Held-out rows, then train rows.
        self.add_sums("errors", shape=(2,))

    def update(self, decisions: Decisions, labels: Tensor, train: bool) -> None:
        self.counts[int(train)] += decisions.exit.bincount(minlength=self.n_exits).to(self.device)
        self.errors[int(train)] += (decisions.label != labels).sum().to(self.device)

    def compute(self) -> dict[str, Tensor]:
        held_out, train = (self.errors.double() / self.counts.sum(1)).tolist()
        n, entropy = self.n_train or int(self.counts[1].sum()), float(exit_entropy(self.counts[1]))
        gap = published.observed_gap(held_out, train)
        terms = {
            "equation_2": published.deterministic_gap(entropy, n, self.delta),
            "equation_8": published.explicit_gap(entropy, self.n_exits, n, self.delta),
        }
        values = {"train_error": train, "observed_gap": gap} | {
            f"tightness/{name}": published.tightness(term, gap) for name, term in terms.items()
        }
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
