"""The studies of "When Do Early-Exit Networks Generalize?" (arXiv 2604.15764)."""

from eexit.study.base import Study
from eexit.study.paper2.gaps import GapEntropy, Tightness
from eexit.study.paper2.policies import PolicyAblation, ThresholdSelection

STUDIES: dict[str, type[Study]] = {
    "tightness": Tightness,
    "gap_entropy": GapEntropy,
    "policy_ablation": PolicyAblation,
    "threshold_selection": ThresholdSelection,
}
