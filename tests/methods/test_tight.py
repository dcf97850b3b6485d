import math
from dataclasses import replace

import pytest
import torch

from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from tests.guarantees.synthetic import calibrate, covered, simulate


def awkward(seed, exits, labels, ties):
    """Rows with ruled-out labels, true ones among them, and one label that the model lacks."""
    rows = simulate(24, seed, exits=exits, labels=labels, ties=ties)
    rows.logits[:6, -1, 0] = rows.logits[4:9, 0, 0] = -math.inf
    return replace(rows, labels=rows.labels.index_fill(0, torch.tensor(23), UNSEEN))


def swept_score(path, label, budget):
    """Walk the rule at every threshold where anything changes; the least from which it always covers."""

    def covers(threshold):
        sets = [[y for y, score in enumerate(scores) if score <= threshold] for scores in path]
        return label in next((members for members in sets if len(members) <= budget), sets[-1])

    least = math.inf
    for threshold in sorted({score for scores in path for score in scores}, reverse=True):
        if not covers(threshold):
            break
        least = threshold
    return least


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("exits", "labels"), [(1, 3), (3, 2), (4, 5), (6, 8)])
@pytest.mark.parametrize("budget", [1, 2, 3, 8])
def test_scores_match_a_sweep_of_thresholds_and_never_exceed_the_pathwise_ones(exits, labels, budget, ties):
    rows = awkward(budget, exits, labels, ties)
    paths = (-rows.logits.double().log_softmax(-1)).cummax(1).values.tolist()
    swept = [
        swept_score(path, label, budget) for path, label in zip(paths, rows.labels.tolist(), strict=True)
    ]
    method = design_method(MethodSettings(method="tight", budget=budget), None, exits)
    scores = rows.gather(method.scores)
    assert scores.tolist() == pytest.approx(swept, abs=1e-12)
    assert (scores <= method.terminal_scores(rows)).all()
    assert method.calibrate(rows)[1].threshold == pytest.approx(sorted(swept)[22], abs=1e-12)


@pytest.mark.parametrize("on_empty", ["best_label", "all_labels"])
@pytest.mark.parametrize("score", [{}, {"kind": "aps"}])
def test_the_served_rule_covers_every_row_whose_score_is_within_the_threshold(on_empty, score):
    settings = MethodSettings().updated(method="tight", budget=2, alpha=0.3, on_empty=on_empty, score=score)
    method, test = design_method(settings, simulate(100, 0), 4), simulate(500, 2)
    rule, _ = method.calibrate(simulate(100, 1))
    within = test.gather(method.scores) <= rule.threshold
    assert within.sum() > 250 and covered(rule, test)[within].all()


@pytest.mark.parametrize("design", [None, simulate(200, 9, labels=10, strength=(2, 2))])
def test_the_threshold_is_never_above_the_pathwise_one_and_often_below(design):
    pairs = [
        [
            calibrate(simulate(99, seed, labels=10, strength=(2, 2)), design, method=name, budget=seed)[0]
            for name in ("tight", "pathwise")
        ]
        for seed in range(1, 7)
    ]
    gaps = [pathwise.threshold - tight.threshold for tight, pathwise in pairs]
    assert min(gaps) >= 0 and max(gaps) > 0


@pytest.mark.parametrize("policy", [{"budget": 1}, {"budget": 3}, {"max_depth": 2}, {"slack": 0.1}])
def test_another_policy_is_refused(policy):
    rule, _ = calibrate(simulate(99, 0), method="tight", budget=2)
    assert rule.with_policy(budget=2) == rule
    with pytest.raises(EexitError, match="Recalibrate"):
        rule.with_policy(**policy)
