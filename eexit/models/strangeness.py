"""How unlike the train rows a row is at each exit, for the out-of-scope test.

Features are standardised, and shrunk along the directions in which rows of one class vary most. Strangeness
is one minus the cosine to the nearest prototype of the train rows.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from eexit.models.heads import Standardise

DIRECTIONS, PROTOTYPES, STRANGE_PROTOTYPES = 128, 512, 128
CLUSTERING_STEPS = 5
EXAMPLE_WEIGHT = 2.0
"""Of the amount by which a row is nearer to an example of a strange row than to any train row."""


class Detector(nn.Module):
    """One exit's features [rows, width] -> strangeness [rows]. It has buffers only, and is never trained."""

    mean: Tensor
    scale: Tensor
    directions: Tensor
    """[directions, width], each as long as takes the right amount off a row's squared length."""
    prototypes: Tensor
    """[prototypes, width], with the shrinking folded in."""
    strange: Tensor
    """The same for the examples of strange rows. There may be none."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values.float().contiguous().clone())

    @classmethod
    def fitted(cls, features: Tensor, labels: Tensor, strange: Tensor) -> Self:
        """From train rows in random order, and any examples of strange rows."""
        scaling = Standardise(features.shape[1])
        scaling.fit(features)
        rows = scaling(features)
        directions, kept = class_directions(rows, labels)

        def shrunk(values: Tensor) -> Tensor:
            return values - (values @ directions.T * (1 - kept)) @ directions

        return cls(
            mean=scaling.mean,
            scale=scaling.scale,
            directions=directions * (1 - kept.square()).sqrt()[:, None],
            prototypes=shrunk(centres(normalize(shrunk(rows)), PROTOTYPES)),
            strange=shrunk(centres(normalize(shrunk(scaling(strange))), STRANGE_PROTOTYPES)),
        )

    def forward(self, features: Tensor) -> Tensor:
        rows = (features - self.mean) * self.scale
        squared = rows.square().sum(-1) - (rows @ self.directions.T).square().sum(-1)
        length, nearest = squared.clamp(min=1e-6).sqrt(), (rows @ self.prototypes.T).amax(-1)
        if len(self.strange):
            nearest = nearest - EXAMPLE_WEIGHT * ((rows @ self.strange.T).amax(-1) - nearest).relu()
        return 1 - nearest / length

    @property
    def flops(self) -> int:
        return 2 * (self.directions.numel() + self.prototypes.numel() + self.strange.numel())


def class_directions(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The directions of most variance within classes, and the factors that level them with the next one."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    means = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, classes, rows) / counts[:, None]
    within = rows - means[classes]
    variances, vectors = torch.linalg.eigh((within.T @ within).double() / len(rows))
    count = max(1, min(DIRECTIONS, rows.shape[1] // 4, len(rows) // 4))
    variances = variances.clamp(min=1e-3 * float(variances[-1]) + 1e-12)
    kept = (variances[max(0, len(variances) - count - 1)] / variances[-count:]).sqrt()
    return vectors[:, -count:].T.float(), kept.float()


def centres(rows: Tensor, count: int) -> Tensor:
    """Spherical k-means on rows of length 1, from the first of them."""
    found = rows[:count]
    for _ in range(CLUSTERING_STEPS if len(rows) > count else 0):
        nearest = (rows @ found.T).argmax(1)
        found = normalize((1e-3 * found).index_add_(0, nearest, rows))
    return found


def fit_detectors(features: Tensor, labels: Tensor, strange: Tensor, widths: Sequence[int]) -> nn.ModuleList:
    """One for each exit, from every exit's features side by side."""
    parts = zip(features.split(list(widths), 1), strange.split(list(widths), 1), strict=True)
    return nn.ModuleList(Detector.fitted(own, labels, examples) for own, examples in parts)


def restore_detectors(tensors: Mapping[str, Tensor], n_exits: int) -> nn.ModuleList:
    """The first so many, from the `state_dict` of all."""
    return nn.ModuleList(
        Detector(
            **{name.partition(".")[2]: each for name, each in tensors.items() if name.startswith(f"{at}.")}
        )
        for at in range(n_exits)
    )
