"""The parts of a rule that are fitted on the design role: maps of the scores, schedule and policy."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.conformal.ranks import conformal_rank, order_statistic
from eexit.conformal.scores import set_sizes
from eexit.errors import EexitError
from eexit.methods.base import first_true, is_eligible
from eexit.methods.pathwise import PathRule
from eexit.methods.scoring import ScoreMap, Scoring
from eexit.methods.settings import MethodSettings, OnEmpty, ScheduleSettings
from eexit.methods.temperatures import fit_temperatures

MOST_KNOTS = 256
LEAST_SPREAD = 1e-12
IDENTITY = ScoreMap(knots=(0.0,), levels=(0.0,), slope=1.0)


def base_scoring(settings: MethodSettings) -> Scoring:
    """The score that the settings name, with no map."""
    score = settings.score
    if score.kind == "log_loss":
        return Scoring()
    return Scoring(
        kind=score.kind,
        randomised=score.randomised,
        penalty=score.penalty if score.kind == "raps" else 0.0,
        free_ranks=score.free_ranks,
        seed=settings.draw_seed,
    )


def lenient(scoring: Scoring, depths: tuple[int, ...], slope: float) -> Scoring:
    """Lower each exit's scores by `slope` times the share of the blocks that come after it."""
    return scoring.model_copy(update={"offsets": tuple(slope * (1 - depth / depths[-1]) for depth in depths)})


def design_scoring(settings: MethodSettings, design: ExitOutputs | None) -> Scoring:
    score, scoring = settings.score, base_scoring(settings)
    if score.map in ("auto", "none") or design is None:
        return scoring
    if score.map == "temperature":
        return scoring.model_copy(update={"temperatures": fit_temperatures(design)})
    fit = affine_map if score.map == "affine" else cdf_map
    columns = scoring.of_true_labels(design, range(design.n_exits)).T
    return scoring.model_copy(update={"maps": tuple(fit(column[column.isfinite()]) for column in columns)})


def affine_map(scores: Tensor) -> ScoreMap:
    """Standardise one exit's true-label scores to mean 0 and deviation 1."""
    if len(scores) < 2 or scores.std() < LEAST_SPREAD:
        return IDENTITY
    return ScoreMap(knots=(float(scores.mean()),), levels=(0.0,), slope=1 / float(scores.std()))


def cdf_map(scores: Tensor) -> ScoreMap:
    """Their empirical CDF, interpolated and continued past both ends so that it creates no ties."""
    if not len(scores):
        return IDENTITY
    ordered = np.sort(scores.numpy())
    knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, MOST_KNOTS).round().astype(int)])
    knots = knots[np.diff(knots, append=np.inf) > LEAST_SPREAD]
    levels = np.searchsorted(ordered, knots, side="right") / len(ordered)
    return ScoreMap(knots=tuple(knots.tolist()), levels=tuple(levels.tolist()), slope=1.0)


Schedule = tuple[int, ...]
DEFAULT_EVEN_COUNT = 4


def fixed_schedule(settings: ScheduleSettings, n_exits: int) -> Schedule:
    """The exits from 0. For a designed schedule, those that it may choose from."""
    if settings.count is not None and settings.count > n_exits:
        raise EexitError(f"--schedule.count is {settings.count}, and the model has {n_exits} exits.")
    if settings.exits == "even":
        count = settings.count or min(DEFAULT_EVEN_COUNT, n_exits)
        return tuple((step * n_exits - 1) // count for step in range(1, count + 1))
    if isinstance(settings.exits, str):
        return tuple(range(n_exits))
    listed = list(settings.exits)
    if not listed or listed != sorted(set(listed)) or listed[0] < 1 or listed[-1] > n_exits:
        raise EexitError(
            f"--schedule.exits must list exits from 1 to {n_exits} in rising order; got {listed}."
        )
    return tuple(number - 1 for number in listed)


def returned_sizes(sizes: Tensor, n_labels: int, on_empty: OnEmpty) -> Tensor:
    return sizes.masked_fill(sizes == 0, n_labels if on_empty == "all_labels" else 1)


def objectives(
    settings: MethodSettings, scoring: Scoring, design: ExitOutputs, thresholds: dict[Schedule, float]
) -> Tensor:
    """Mean cost + weight * size of pathwise sets under each schedule, in one pass over the design rows."""

    def of_chunk(chunk: Chunk) -> Tensor:
        scores, values = scoring.of_chunk(chunk, range(design.n_exits)).transpose(0, 1).contiguous(), []
        for schedule, threshold in thresholds.items():
            inside, by_exit = torch.ones_like(scores[0], dtype=torch.bool), []
            for exit_index in schedule:
                by_exit.append(set_sizes(inside.logical_and_(scores[exit_index] <= threshold)))
            sizes = torch.stack(by_exit, 1)
            size = returned_sizes(sizes, design.n_labels, settings.on_empty)
            stop = first_true(is_eligible(sizes, settings.budget, settings.on_empty))
            values.append(
                (chunk.costs.fractions(schedule) + settings.size_weight * size).gather(1, stop[:, None])
            )
        return torch.cat(values, 1)

    return design.gather(of_chunk).mean(0)


def design_schedule(settings: MethodSettings, scoring: Scoring, design: ExitOutputs) -> Schedule:
    """Start from the last exit, and keep adding the exit that lowers the objective most."""
    exits = range(design.n_exits)
    scores = scoring.of_true_labels(design, exits)
    rank = min(len(design), conformal_rank(len(design), settings.alpha))
    chosen: Schedule = (exits[-1],)
    while len(chosen) < (settings.schedule.count or len(exits)):
        candidates = [chosen, *(tuple(sorted((*chosen, new))) for new in exits if new not in chosen)]
        thresholds = {each: order_statistic(scores[:, list(each)].amax(1), rank) for each in candidates}
        best = candidates[int(objectives(settings, scoring, design, thresholds).argmin())]
        if best == chosen:
            break
        chosen = best
    return chosen


SWEEPS = 3


def path_table(rule: PathRule, size_weight: float, chunk: Chunk) -> Tensor:
    """[rows, 3, positions]: the set's size, its slack, and the objective of stopping there."""
    state, sizes, slacks = rule.start(chunk.rows) | {"keys": chunk.rows.keys}, [], []
    positions = range(rule.last_position + 1)
    for position in positions:
        state, _ = rule.step(state, position, chunk.logits[:, rule.schedule[position]])
        prefix = rule.prefix(state, position)
        sizes.append(prefix.size.double())
        slacks.append(prefix.slack)
    size = torch.stack(sizes, 1)
    cost = chunk.costs.fractions(rule.schedule[: len(positions)])
    objective = cost + size_weight * returned_sizes(size, chunk.logits.shape[-1], rule.on_empty)
    return torch.stack([size, torch.stack(slacks, 1), objective], 1)


def best_slack(slack: Tensor, gain: Tensor) -> float | None:
    """The least slack to ask of rows that gain this much by stopping; None if they had best all run on."""
    if not len(slack):
        return 0.0
    levels, level_of = slack.unique(return_inverse=True)
    totals = torch.zeros_like(levels).index_add_(0, level_of, gain).flip(0).cumsum(0).flip(0)
    best = int(totals.argmax())
    if totals[best] < 0:
        return None
    return float(levels[best].clamp(max=torch.finfo(torch.float64).max)) if best else 0.0


def design_policy(rule: PathRule, design: ExitOutputs, size_weight: float) -> dict[str, list[float]]:
    """Improve one exit at a time, deepest first, from first-eligible stopping.

    The objective is linear in each continuation probability, so the fitted ones are 0 or 1.
    """
    size, slack, objective = design.gather(partial(path_table, rule, size_weight)).unbind(1)
    eligible = is_eligible(size, rule.budget, rule.on_empty)
    stops, least = eligible.clone(), dict[int, float | None]()
    for position in [*reversed(range(size.shape[1] - 1))] * SWEEPS:
        later = position + 1 + first_true(stops[:, position + 1 :])
        gain = objective[:, position].neg() + objective.gather(1, later[:, None]).squeeze(1)
        empty = size[:, position] == 0
        deciding = eligible[:, position] & ~empty & ~stops[:, :position].any(1)
        least[position] = wanted = best_slack(slack[deciding, position], gain[deciding])
        stops[:, position] = eligible[:, position] & (
            empty if wanted is None else slack[:, position] >= wanted
        )
    chosen = [least.get(position, 0.0) for position in range(len(rule.schedule))]
    return {
        "slack": [wanted or 0.0 for wanted in chosen],
        "continuation": [float(wanted is None) for wanted in chosen],
    }
