"""Figures about the labels that people act on: their error, their scores, and what they are mistaken for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eexit.bounds.valid import clopper_pearson
from eexit.conformal.scores import UNSEEN
from eexit.methods.confidence import curve

SCORE_BINS = 10
LISTED_CONFUSIONS = 10
SHORTFALL, FALSE_ALARM = 0.1, 0.05
"""A label is undercovered if it is this far below the promise, by more than luck would do to any label."""


def name_of(label: int, names: Sequence[str]) -> str | None:
    return None if label == UNSEEN else names[label]


def answered_figures(answered: Tensor, right: Tensor) -> dict[str, float | None]:
    """The share of rows that are answered, and their error, which is None if there are none."""
    error = 1 - float(right[answered].mean()) if answered.any() else None
    return {"answered_rate": float(answered.double().mean()), "answered_error": error}


def by_score(scores: Tensor, right: Tensor) -> list[dict[str, Any]]:
    """For each equal range of the score that has rows: its start, their count, mean score and accuracy."""
    bins = (scores * SCORE_BINS).long().clamp(max=SCORE_BINS - 1)
    return [
        {
            "from": each / SCORE_BINS,
            "n_test": int((bins == each).sum()),
            "score": float(scores[bins == each].mean()),
            "accuracy": float(right[bins == each].mean()),
        }
        for each in bins.unique().tolist()
    ]


def calibration_error(scores: Tensor, right: Tensor) -> float:
    """The expected calibration error: how far scores lie from accuracy, on average over `by_score`."""
    gaps = (row["n_test"] * abs(row["score"] - row["accuracy"]) for row in by_score(scores, right))
    return sum(gaps) / len(scores)


def curve_by_score(scores: Tensor, right: Tensor, n: int) -> list[dict[str, float]]:
    """The share of `n` rows answered and its error, as ever lower scores are accepted. Ties go together."""
    _, place, counts = (-scores).unique(return_inverse=True, return_counts=True)
    return curve(counts.cumsum(0), place[~right.bool()].bincount(minlength=len(counts)).cumsum(0), n)


def confusions(truth: Tensor, label: Tensor, answered: Tensor, names: Sequence[str]) -> list[dict[str, Any]]:
    """The commonest pairs of a true label and a wrong one, with how many of their rows are answered."""
    wrong = truth != label
    if not wrong.any():
        return []
    pairs, place, counts = torch.stack([truth, label], 1)[wrong].unique(
        dim=0, return_inverse=True, return_counts=True
    )
    acted_on = place[answered[wrong]].bincount(minlength=len(pairs))
    order = (counts * (len(truth) + 1) + acted_on).argsort(descending=True, stable=True)
    return [
        {
            "truth": name_of(int(pairs[at, 0]), names),
            "label": names[int(pairs[at, 1])],
            "n_test": int(counts[at]),
            "answered": int(acted_on[at]),
        }
        for at in order[:LISTED_CONFUSIONS].tolist()
    ]


def undercovered(truth: Tensor, covered: Tensor, promised: float) -> list[dict[str, Any]]:
    """The labels, by their numbers, that are covered far less than all rows are promised. Worst first."""
    labels, place, counts = truth.unique(return_inverse=True, return_counts=True)
    hits = place[covered.bool()].bincount(minlength=len(labels))
    short = [
        {"label": label, "n_test": n, "coverage": hit / n}
        for label, n, hit in zip(labels.tolist(), counts.tolist(), hits.tolist(), strict=True)
        if label != UNSEEN
        and hit / n < promised - SHORTFALL
        and clopper_pearson(hit, n, FALSE_ALARM / len(labels)) < promised
    ]
    return sorted(short, key=lambda row: row["coverage"])
