"""torchmetrics classes. Their states are fixed-shape sums, so uneven and empty shards count right."""

from eexit.metrics.routed import RoutedMetrics
from eexit.metrics.sums import (
    ExitAccuracy,
    ExitCalibrationError,
    ExitDepth,
    ExitInformation,
    ExitLoss,
    FlopsFraction,
    ObservedGap,
    PublishedBounds,
    SetMetrics,
)

__all__ = [
    "ExitAccuracy",
    "ExitCalibrationError",
    "ExitDepth",
    "ExitInformation",
    "ExitLoss",
    "FlopsFraction",
    "ObservedGap",
    "PublishedBounds",
    "RoutedMetrics",
    "SetMetrics",
]
