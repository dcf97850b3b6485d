import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import entropy

import eexit
from eexit.conformal.outputs import Rows
from eexit.methods.routing import route
from eexit.metrics.routed import measure
from tests import tiny
from tests.guarantees.synthetic import arrays, calibrate, decide, simulate

ROWS = simulate(300, 0, exits=6)
LEAVES = {
    "entropy": lambda seen, setting: entropy(seen[-1]) < setting,
    "confidence": lambda seen, setting: seen[-1].max() > setting,
    "margin": lambda seen, setting: np.diff(np.sort(seen[-1]))[-1] > setting,
    "patience": lambda seen, t: len(seen) > t and len(set(seen[-t - 1 :].argmax(1))) == 1,
}


def by_hand(rows, signal, setting):
    """Each row's exit and label, one row at a time."""
    answers = []
    for path in rows.logits.double().softmax(-1).numpy():
        leaving = [k for k in range(len(path)) if LEAVES[signal](path[: k + 1], setting)]
        stop = min(leaving, default=len(path) - 1)
        answers.append((stop, path[stop].argmax()))
    return np.array(answers).T


def exit_rule(design=None, **options):
    return calibrate(ROWS, design, method="exit_rule", exit_rule=options)


@pytest.mark.parametrize(
    ("signal", "setting"),
    [
        ("entropy", 0.9),
        ("confidence", 0.7),
        ("margin", 0.4),
        ("patience", 1),
        ("patience", 3),
        ("patience", 6),
    ],
)
def test_each_rule_matches_its_definition(signal, setting):
    rule, claim = exit_rule(signal=signal, threshold=setting)
    decisions, (exits, labels) = decide(rule, ROWS), by_hand(ROWS, signal, setting)
    assert decisions.exit.tolist() == exits.tolist() and decisions.label.tolist() == labels.tolist()
    assert (decisions.sets.sum(1) == 1).all() and (claim.threshold, claim.certified) == (setting, False)


def test_the_default_is_an_entropy_of_one_half():
    assert decide(exit_rule()[0], ROWS).exit.tolist() == by_hand(ROWS, "entropy", 0.5)[0].tolist()


@pytest.mark.parametrize(
    ("selection", "role", "factor"),
    [("validation", "design", 0), ("bound", "train", 2 * math.log(2)), ("sound_bound", "calibration", 2)],
)
def test_each_selection_minimises_its_objective_on_its_own_role(selection, role, factor):
    candidates, roles = [0.05, 0.3, 0.6, 0.9, 1.2, 1.7], ("train", "design", "calibration")
    outputs = {name: simulate(80, seed, strength=(2.5, 3.0)) for seed, name in enumerate(roles)}

    def objective(setting):
        exits, labels = by_hand(outputs[role], "entropy", setting)
        error = np.mean(labels != outputs[role].labels.numpy())
        return error + math.sqrt(factor * entropy(np.bincount(exits)) / 80), exits.mean()

    options = {"selection": selection, "candidates": candidates}
    settings = eexit.MethodSettings().updated(method="exit_rule", exit_rule=options)
    claim = tiny.certificate_of(settings, outputs, "abcde")
    assert claim.threshold == min(candidates, key=objective)
    if factor:
        rest = math.sqrt((math.log(4) + math.log(2 * math.sqrt(80) / 0.05)) / 160)
        assert claim.details["objective"] == pytest.approx(objective(claim.threshold)[0] + rest)


def test_a_router_learns_which_exits_are_right():
    design, test = simulate(600, 1, exits=6), simulate(2000, 2, exits=6)
    rule = exit_rule(design, signal="router", threshold=0.8)[0]
    decisions = decide(rule, test)
    early = decisions.exit < 5
    assert early.double().mean() > 0.8 and (decisions.label == test.labels)[early].double().mean() > 0.8
    assert measure(rule, test)["conditional_exit_entropy"] == 0
    perfect = replace(design, logits=design.logits + 50 * torch.eye(5)[design.labels][:, None])
    assert (decide(exit_rule(perfect, signal="router")[0], perfect).exit == 0).all()


@pytest.mark.parametrize("threshold", [0.5, 0.8])
def test_a_sampled_router_leaves_with_the_chances_that_it_reports(threshold):
    rule = exit_rule(simulate(200, 1, exits=6), signal="sampled_router", threshold=threshold)[0]
    chances = rule.exit_chances(next(iter(ROWS)))
    for row in range(3):
        exits = route(rule, ROWS.logits[row].expand(5000, -1, -1), Rows(torch.arange(5000))).exit
        torch.testing.assert_close(
            exits.bincount(minlength=6).double() / 5000, chances[row], atol=0.025, rtol=0
        )
    assert measure(rule, ROWS)["conditional_exit_entropy"] == pytest.approx(entropy(chances, axis=1).mean())
    alone = [int(route(rule, ROWS.logits[row : row + 1], ROWS.rows[row : row + 1]).exit) for row in range(20)]
    assert alone == decide(rule, ROWS).exit[:20].tolist()


@pytest.mark.parametrize("signal", [*LEAVES, "router", "sampled_router"])
def test_fast_yet_safe_calibrates_any_signal_and_the_run_keeps_it(tmp_path, signal):
    options = {"method": "fast_yet_safe", "exit_rule": {"signal": signal}, "risk": {"loss": "gap"}}
    roles, given = [simulate(200, seed, strength=(2.0, 4.0)) for seed in range(3)], {}
    for role, rows in zip(("design", "calibration", "test"), roles, strict=True):
        rows.logits[rows.labels != 0, :, 0] = -math.inf
        given |= {f"{role}_logits": rows.logits, f"{role}_labels": rows.labels}
    run = eexit.certify_logits(given, tmp_path, alpha=0.15, **options)
    assert run.certificate.certified and run.metrics["expected_depth"] < 3
    assert run.rule.signal == calibrate(roles[1], roles[0], alpha=0.15, **options)[0].signal
    assert run.metrics["risk"] < 0.15


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("exit_rule", {"signal": "patience", "threshold": 0.5}, "whole number"),
        ("exit_rule", {"signal": "margin", "selection": "validation", "candidates": [2]}, "between 0 and 1"),
        ("exit_rule", {"threshold": math.nan}, "finite"),
        ("exit_rule", {"selection": "validation", "candidates": []}, "is empty"),
        ("exit_rule", {"candidates": [0.1]}, "needs exit_rule.selection"),
        ("exit_rule", {"selection": "sound_bound", "threshold": 0.1}, "chooses the threshold"),
        ("exit_rule", {"selection": "validation"}, "design role's logits"),
        ("exit_rule", {"selection": "bound"}, "add train_logits"),
        ("exit_rule", {"signal": "router"}, "learned on the design role"),
        ("fast_yet_safe", {"threshold": 0.1}, "chooses the threshold itself"),
        ("pathwise", {"signal": "margin"}, "does not read exit_rule"),
    ],
)
def test_bad_options_are_refused(tmp_path, method, options, message):
    given = {name: values for name, values in arrays().items() if "design" not in name}
    with pytest.raises(eexit.EexitError, match=message):
        eexit.certify_logits(given, tmp_path / "run", method=method, exit_rule=options)
    assert not (tmp_path / "run").exists()
