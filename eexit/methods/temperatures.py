"""Temperature scaling: one divisor of the logits for each exit, fitted on the design role."""

from functools import partial

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.conformal.scores import at_label

TEMPERATURE_LIMIT = 100.0
MOST_NEWTON_STEPS = 30


def loss_derivatives(inverse: Tensor, smoothing: float, chunk: Chunk) -> Tensor:
    """[rows, 2, exits]: the slope and curvature of cross-entropy in each exit's inverse temperature."""
    logits = chunk.logits.double()
    probability = (logits * inverse[:, None]).softmax(-1)
    possible = logits.where(probability > 0, 0.0)
    mean, true = (probability * possible).sum(-1), at_label(logits, chunk.labels)
    variance = (probability * (possible - mean[..., None]).square()).sum(-1)
    target = (
        true.lerp(logits.where(logits.isfinite(), torch.nan).nanmean(-1), smoothing) if smoothing else true
    )
    return torch.stack([mean - target, variance], 1).where(true.isfinite()[:, None], 0.0)


def fit_temperatures(design: ExitOutputs, smoothing: float = 0.0) -> tuple[float, ...]:
    """Minimise each exit's cross-entropy: bracketed Newton steps for all exits, one pass a step.

    `smoothing` is the share of each row's target that is spread over all labels.
    """
    inverse = torch.ones(design.n_exits, dtype=torch.float64)
    low, high = inverse / TEMPERATURE_LIMIT, inverse * TEMPERATURE_LIMIT
    for _ in range(MOST_NEWTON_STEPS):
        slope, curvature = design.gather(partial(loss_derivatives, inverse, smoothing)).sum(0)
        low, high = inverse.where(slope <= 0, low), inverse.where(slope >= 0, high)
        newton = inverse - slope / curvature
        previous, inverse = inverse, newton.where((low <= newton) & (newton <= high), (low * high).sqrt())
        if torch.allclose(previous, inverse, rtol=1e-4):
            break
    return tuple((1 / inverse).tolist())


def head_temperatures(design: ExitOutputs) -> tuple[float, ...]:
    """The temperatures of the scores that predictions report. A user's own head keeps its probabilities.

    Targets are smoothed by one row's worth, or design rows without an error would make every score 1.
    """
    fitted = fit_temperatures(design, 1 / (len(design) + 2))
    return (*fitted[:-1], 1.0) if design.own_last_exit else fitted
