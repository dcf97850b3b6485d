"""Means over cells, seeds and draws, with intervals that respect how those are nested.

A sample is an array [seeds, units] of one figure, or of a paired difference between two methods. Its units
are a seed's role draws, or its test rows where the roles are fixed. [seeds] stands for one unit each. A list
of arrays, one a cell, stands for their macro average. A family's intervals or tests hold all at once.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from eexit.errors import EexitError

MACRO = "macro average"
"""Stands in the column `cell` for the mean over cells."""

PartKey = tuple[Any, ...]
"""A cell, the values of the swept options, a method and a metric."""


def means_by(replicates: pd.DataFrame, keys: Sequence[str], macro: bool) -> pd.DataFrame:
    """Every numeric column's mean for each cell, and for the cells with equal weight."""
    figures = replicates.drop(columns=["seed", "draw"])
    means = figures.groupby(["cell", *keys], sort=False).mean(numeric_only=True).reset_index()
    if not macro:
        return means
    overall = means.groupby(list(keys), sort=False).mean(numeric_only=True).reset_index()
    return pd.concat([means, overall.assign(cell=MACRO)], ignore_index=True)


def samples_of(units: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str]) -> dict[PartKey, np.ndarray]:
    """Arrays [seeds, units]. The table lists each seed's units together, in one order."""
    samples = {}
    for key, rows in units.groupby(["cell", *keys], sort=False):
        for metric in (metric for metric in metrics if metric in rows and rows[metric].notna().all()):
            samples[(*key, metric)] = rows[metric].to_numpy(float).reshape(rows["seed"].nunique(), -1)
    return samples


def paired(samples: Mapping[PartKey, np.ndarray], reference: str) -> dict[PartKey, np.ndarray]:
    """Each method minus the reference, wherever the two were measured alike."""
    return {
        key: sample - samples[partner]
        for key, sample in samples.items()
        if key[-2] != reference and (partner := (*key[:-2], reference, key[-1])) in samples
    }


Sample = np.ndarray | Sequence[np.ndarray]


def with_macro(samples: Mapping[PartKey, np.ndarray]) -> dict[PartKey, Sample]:
    cells, gathered = {key[0] for key in samples}, dict[PartKey, list[np.ndarray]]()
    for key, sample in samples.items():
        gathered.setdefault((MACRO, *key[1:]), []).append(sample)
    return {**samples, **{key: parts for key, parts in gathered.items() if len(parts) == len(cells)}}


def interval_table(
    samples: Mapping[PartKey, Sample], keys: Sequence[str], level: float, familywise: bool
) -> pd.DataFrame:
    """Both kinds of interval. A family is one method and metric over all cells and swept values.

    The macro averages are a family of their own.
    """
    families: dict[Hashable, dict[PartKey, Sample]] = {}
    for key, sample in samples.items():
        families.setdefault((key[0] == MACRO, *key[-2:]) if familywise else key, {})[key] = sample
    rows = {}
    for family in families.values():
        resampled = bootstrap_intervals(family, level)
        for key, found in t_intervals(family, level).items():
            bounds = (found.low, found.high, resampled[key].low, resampled[key].high)
            rows[key] = (*key, found.estimate, *bounds, len(family))
    figures = ["estimate", "low", "high", "bootstrap_low", "bootstrap_high", "family_size"]
    return pd.DataFrame([rows[key] for key in samples], columns=["cell", *keys, "metric", *figures])


def worded(intervals: pd.DataFrame, bootstrap: bool = False) -> pd.DataFrame:
    """For a reader: one column a metric, holding "0.901 [0.897, 0.905]"."""
    names = list(intervals.columns[: intervals.columns.get_loc("metric")])
    rows: dict[PartKey, dict[str, str]] = {}
    for row in intervals.to_dict("records"):
        texts = rows.setdefault(tuple(row[name] for name in names), {})
        texts[row["metric"]] = f"{row['estimate']:.3f} {bracket(row['low'], row['high'])}".strip()
        if bootstrap:
            texts[f"{row['metric']}, bootstrap"] = bracket(row["bootstrap_low"], row["bootstrap_high"])
    return pd.DataFrame([dict(zip(names, key, strict=True)) | texts for key, texts in rows.items()])


def bracket(low: float, high: float) -> str:
    return "" if np.isnan(low) else f"[{low:.3f},\N{NO-BREAK SPACE}{high:.3f}]"


Key = TypeVar("Key", bound=Hashable)

RESAMPLES = 2_000
CHUNK_ELEMENTS = 2**20
ROUNDING = 1e-12
"""A spread below this share of the values is rounding error."""


@dataclass(frozen=True)
class Interval:
    """Its ends are NaN with one seed, or if a value of the sample is not finite."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class PairedTest:
    """A two-sided t-test that a difference has mean zero. With no spread between seeds there is no test."""

    difference: float
    t: float
    p: float
    adjusted_p: float
    """Bonferroni's: p times the size of the family, at most 1."""
    cohens_d: float
    """The mean difference over the standard deviation of the differences, often written d_z."""


def t_intervals(family: Mapping[Key, Sample], level: float = 0.95) -> dict[Key, Interval]:
    """The default: Student's intervals on seed means, which share 1 - `level` by Bonferroni.

    They cover only what varies from seed to seed, so each seed needs role draws of its own.
    """
    check_level(level)
    intervals = {}
    for key, sample in family.items():
        means = seed_means(sample)
        critical = stdtrit(len(means) - 1, 1 - (1 - level) / (2 * len(family)))
        intervals[key] = around(float(means.mean()), critical * spread(means) / math.sqrt(len(means)))
    return intervals


def bootstrap_intervals(
    family: Mapping[Key, Sample], level: float = 0.95, resamples: int = RESAMPLES, seed: int = 0
) -> dict[Key, Interval]:
    """The hierarchical paired bootstrap of arXiv 2610.20773, with its studentised maximum.

    It resamples seeds, then units within each. With few seeds its intervals are too short.
    """
    check_level(level)
    estimates = {key: float(seed_means(sample).mean()) for key, sample in family.items()}
    replicates = {key: resampled(sample, resamples, seed) for key, sample in family.items()}
    errors = {key: spread(values) for key, values in replicates.items()}
    ratios = [abs(replicates[key] - estimates[key]) / errors[key] for key in family if errors[key] > 0]
    critical = float(np.quantile(np.max(ratios, axis=0), level)) if ratios else 0.0
    return {key: around(estimates[key], critical * errors[key]) for key in family}


def paired_tests(differences: Mapping[Key, Sample]) -> dict[Key, PairedTest]:
    """The protocol of arXiv 2604.15764: paired t-tests over seeds, with Bonferroni, and Cohen's d."""
    tests = {}
    for key, sample in differences.items():
        means = seed_means(sample)
        effect = float(means.mean()) / (spread(means) or math.nan)
        t = effect * math.sqrt(len(means))
        p = float(2 * stdtr(len(means) - 1, -abs(t)))
        tests[key] = PairedTest(float(means.mean()), t, p, float(np.minimum(p * len(differences), 1)), effect)
    return tests


def seed_means(sample: Sample) -> np.ndarray:
    return np.mean([cell.mean(1) for cell in cells_of(sample)], axis=0)


def resampled(sample: Sample, resamples: int, seed: int) -> np.ndarray:
    """[resamples]: the mean of each. All cells get the same seeds, and equal shapes the same units too."""
    cells = cells_of(sample)
    if len(cells[0]) < 2:
        return np.full(resamples, math.nan)
    return np.mean([resampled_cell(cell, resamples, seed) for cell in cells], axis=0)


def resampled_cell(cell: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    generator, (n_seeds, n_units) = np.random.default_rng(seed), cell.shape
    seeds, step = generator.integers(n_seeds, size=(resamples, n_seeds)), max(1, CHUNK_ELEMENTS // cell.size)
    means = []
    for chosen in np.split(seeds, range(step, resamples, step)):
        units = generator.integers(n_units, size=(*chosen.shape, n_units))
        means.append(cell.take(chosen[..., None] * n_units + units).mean((1, 2)))
    return np.concatenate(means)


def cells_of(sample: Sample) -> list[np.ndarray]:
    """Arrays [seeds, units], with NaN for whatever is not finite."""
    cells = [sample] if isinstance(sample, np.ndarray) else sample
    shapes = [np.shape(cell) for cell in cells]
    if len({shape[:1] for shape in shapes}) != 1 or any(len(s) not in (1, 2) or 0 in s for s in shapes):
        raise EexitError(
            "A sample is an array [seeds] or [seeds, units], or a list of them with as many seeds each. "
            f"Got shapes {shapes}."
        )
    arrays = [np.asarray(cell, dtype=float).reshape(len(cell), -1) for cell in cells]
    return [np.where(np.isfinite(array), array, math.nan) for array in arrays]


def spread(values: np.ndarray) -> float:
    """The sample standard deviation."""
    deviation = float(values.std(ddof=1)) if len(values) > 1 else math.nan
    return 0.0 if deviation <= ROUNDING * abs(values).max() else deviation


def around(estimate: float, half_width: float) -> Interval:
    return Interval(estimate, float(estimate - half_width), float(estimate + half_width))


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise EexitError(f"The level of an interval must be between 0 and 1; got {level}.")
