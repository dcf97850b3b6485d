"""Solving the output layers of frozen heads, which a few epochs on a few rows leave far from their optimum.

Each layer is fitted as a logistic regression on the train rows, under ever weaker L2 penalties. The design
rows choose the penalty, and then how much of that solution and of the trained layer the head keeps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from eexit.data.rows import LabelledRows
from eexit.devices import evaluating, serving
from eexit.models.heads import cascade_share, output_layers
from eexit.progress import progress
from eexit.training.data import FeatureData

PENALTIES = tuple(4.0**power for power in range(6, -3, -1))
"""Beside the summed loss of the rows, for features of variance 1. Each is 1 / C in scikit-learn."""
MOST_STEPS, HISTORY = 15, 5
"""Of L-BFGS, for each penalty. It starts from the solution for the penalty before."""
LOSS_TOLERANCE = 1e-4
LEAST_VARIANCE = 1e-6
"""As a share of the largest, or of 1 if that is more. Along other axes the features hold only rounding."""
LEAST_SPREAD = 1e-2
"""Features that vary less are not scaled up further, which would magnify their rounding error."""
BIAS_SCALE = 10.0
"""The bias has the penalty of a feature of this size: slight, but it stays finite for a label with no row."""
MOST_SHARE = 100.0
MOST_VALUES = 2**26
"""Of one exit's features, or of its logits. Further train rows are left to the epochs."""


def solve_heads(data: FeatureData, device: torch.device) -> None:
    """Improve the output layer of each head that trains, in order, since chained heads build on others."""
    model = data.model
    heads, share = model.heads, cascade_share(model.heads)
    most_rows = MOST_VALUES // max(*heads.widths, model.n_labels)
    train, design = (rows.select(torch.arange(len(rows)) < most_rows) for rows in (data.train, data.design))
    targets = smoothed(design.labels, model.n_labels).to(device)

    def read(exit_index: int, rows: LabelledRows) -> Tensor:
        *layers, _ = heads[exit_index].children()
        return nn.Sequential(*layers)(data.exit_features(exit_index, rows)).to(device)

    with evaluating(model), serving(device):
        logits, first = torch.zeros_like(targets), 0
        for exit_index, output in enumerate(progress(output_layers(heads), desc="solving", unit="head")):
            judge = DesignRows(with_ones(read(exit_index, design)), share * logits, targets)
            layer = torch.cat([output.weight.T, output.bias[None]]).to(device)
            if output.weight.requires_grad:
                rows = read(exit_index, train), train.labels.to(device)
                solved, place = judge.best(regressions(*rows, model.n_labels, PENALTIES[first:]))
                layer = judge.mixture([layer, solved])[0]
                first = max(0, first + place - 1)  # Neighbouring exits want much the same penalty.
                output.weight.copy_(layer[:-1].T)
                output.bias.copy_(layer[-1])
            logits = judge.inputs @ layer + judge.carried


def smoothed(labels: Tensor, n_labels: int) -> Tensor:
    """Targets with one row's worth of doubt, or rows without an error would make a head infinitely sure."""
    doubt = 1 / (len(labels) + 2)
    return nn.functional.one_hot(labels, n_labels) * (1 - doubt) + doubt / n_labels


@dataclass(frozen=True)
class DesignRows:
    """Judges output layers [features + 1, labels] of one exit by their cross-entropy."""

    inputs: Tensor
    carried: Tensor
    """[rows, labels]: what the exit before adds to the logits."""
    targets: Tensor

    def mixture(self, layers: Sequence[Tensor]) -> tuple[Tensor, float]:
        """The weighted sum of the layers that has the least loss, and that loss."""
        parts = torch.stack([(self.inputs @ layer).flatten() for layer in layers])

        def loss(shares: Any) -> tuple[float, Any]:
            logits = (parts.new_tensor(shares) @ parts).view_as(self.carried) + self.carried
            slopes = parts @ (logits.softmax(-1) - self.targets).flatten() / len(logits)
            return float(cross_entropy(logits, self.targets)), slopes.cpu().double().numpy()

        start, limits = [1 / len(layers)] * len(layers), [(0.0, MOST_SHARE)] * len(layers)
        best = minimize(loss, start, jac=True, bounds=limits, tol=LOSS_TOLERANCE / 10)
        return torch.stack(list(layers), -1) @ parts.new_tensor(best.x), best.fun

    def best(self, layers: Iterator[Tensor]) -> tuple[Tensor, int]:
        """The last layer before the loss rises, and its place. Each is judged at its own best scale."""
        (best, least), place = self.mixture([next(layers)]), 0
        for layer in layers:
            scaled, loss = self.mixture([layer])
            if loss > least + LOSS_TOLERANCE:
                break
            best, least, place = scaled, loss, place + 1
        return best, place


def principal_axes(centred: Tensor) -> Tensor:
    """[features, axes]: an orthonormal basis of the rows, from the smaller of their two Gram matrices."""
    few_rows = len(centred) < centred.shape[1]
    gram = centred @ centred.T if few_rows else centred.T @ centred
    values, vectors = (part.to(gram.device) for part in torch.linalg.eigh(gram.cpu()))
    kept = values > LEAST_VARIANCE * values[-1].clamp(min=len(centred))
    return centred.T @ (vectors[:, kept] / values[kept].sqrt()) if few_rows else vectors[:, kept]


def regressions(
    features: Tensor, labels: Tensor, n_labels: int, penalties: Sequence[float] = PENALTIES
) -> Iterator[Tensor]:
    """The solution under each penalty in turn, as a layer [features + 1, labels] with its bias last.

    It is found along the features' principal axes, where the loss curves about as their variances say.
    The bias starts at the labels' shares.
    """
    mean = features.mean(0)
    axes = principal_axes(features - mean)
    axes = axes / features.var(0, correction=0).mean().sqrt().clamp(min=LEAST_SPREAD)
    inputs = nn.functional.pad((features - mean) @ axes, (0, 1), value=BIAS_SCALE)
    targets = nn.functional.one_hot(labels, n_labels).float()
    shares = targets.sum(0).log1p().log_softmax(0)
    weights, variances = inputs.new_zeros(inputs.shape[1], n_labels), inputs.square().mean(0)
    for penalty in penalties:
        weights = minimised(inputs, targets, shares, weights, variances, penalty / len(inputs))
        slopes = axes @ weights[:-1]
        yield torch.cat([slopes, (shares + BIAS_SCALE * weights[-1] - mean @ slopes)[None]])


def minimised(
    inputs: Tensor, targets: Tensor, bias: Tensor, start: Tensor, variances: Tensor, penalty: float
) -> Tensor:
    """The weights with the least mean cross-entropy plus `penalty` times half their squared norm."""
    chances = torch.addmm(bias, inputs, start).softmax(-1)
    steps = ((chances * (1 - chances)).mean() * variances + penalty).rsqrt()[:, None]
    scaled = start / steps
    optimizer = torch.optim.LBFGS(
        [scaled],
        max_iter=MOST_STEPS,
        history_size=HISTORY,
        tolerance_change=LOSS_TOLERANCE,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        weights = scaled * steps
        logits = torch.addmm(bias, inputs, weights)
        errors = logits.softmax(-1) - targets
        scaled.grad = steps * torch.addmm(weights, inputs.T, errors, beta=penalty, alpha=1 / len(inputs))
        return cross_entropy(logits, targets) + penalty / 2 * weights.square().sum()

    optimizer.step(loss)
    return scaled * steps


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return -logits.log_softmax(-1).flatten() @ targets.flatten() / len(logits)


def with_ones(features: Tensor) -> Tensor:
    return nn.functional.pad(features, (0, 1), value=1.0)
