"""Repeated inputs, with a simulated model that knows its train inputs by heart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binom

import eexit
from eexit.bounds.results import Complexity
from eexit.conformal.draws import uniform
from eexit.conformal.outputs import SelectedLogits
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import separate
from eexit.data.rows import ROLES, LabelledRows
from eexit.methods.search import design_method
from eexit.metrics.error_bounds import bound_errors
from tests.guarantees.synthetic import EVERY_METHOD, covered, decide, outputs_of, simulate

ROWS, DRAWS, DELTA = 1200, 40, 0.1


def label_of(inputs):
    return (uniform(inputs, 0, "label")[:, 0] ** 2 * 5).long()


def logits_of(inputs, train):
    """Rare labels are hard, and so are stock phrases, which have the numbers below 100.

    Train inputs are easy.
    """
    labels = label_of(inputs)
    logits = torch.special.ndtri(uniform(inputs, 0, "noise", 10)).view(-1, 2, 5)
    strength = torch.where(inputs < 100, 0.0, 3.0 - 0.6 * labels) + 6 * torch.isin(inputs, train) * (
        inputs >= 100
    )
    logits[torch.arange(len(inputs)), :, labels] += strength[:, None]
    return logits


def new_inputs(n, random):
    return torch.from_numpy(random.integers(100, 2**62, n))


def traffic(n, random):
    stock = torch.from_numpy(random.zipf(1.3, n).clip(max=99))
    return stock.where(torch.from_numpy(random.random(n) < 0.4), new_inputs(n, random))


def tripled(n, random):
    return new_inputs(n // 3, random).repeat(3)


def oversampled(n, random):
    inputs = new_inputs(n // 3, random)
    return inputs.repeat_interleave(1 + label_of(inputs) * 2)


WORLDS = {
    "traffic": (traffic, traffic),
    "tripled": (tripled, new_inputs),
    "oversampled": (oversampled, new_inputs),
}


def certified(world, reading, draw, **options):
    """The true coverage and error of a certified predictor, its floor and its bound on the error."""
    random, (file, future) = np.random.default_rng(draw), WORLDS[world]
    inputs = file(ROWS, random)
    parts = inputs[random.permutation(len(inputs))].tensor_split(
        [int(len(inputs) * cut) for cut in (0.5, 0.64, 0.82)]
    )
    dealt = {
        role: LabelledRows([""] * len(keys), label_of(keys), keys, "file")
        for role, keys in zip(ROLES, parts, strict=True)
    }
    rows = separate(dealt, reading, 0.1, draw)[0]

    def outputs(keys, marks=None):
        return replace(
            outputs_of(logits_of(keys, rows["train"].keys), label_of(keys), keys=keys), marks=marks
        )

    held_out = {role: outputs(rows[role].keys, rows[role].marks) for role in ("calibration", "test")}
    settings = eexit.MethodSettings(delta=DELTA).updated(**options)
    rule, claim = design_method(settings, None, 2).certify(held_out["calibration"])
    keys = {role: each.keys for role, each in rows.items()}
    bound = bound_errors(rule, held_out, keys, None, Complexity(), DELTA)[0][0]
    assert claim.certified and bound.certified and bound.name == "clopper_pearson"
    later = outputs(future(4000, random))
    error = float((decide(rule, later).label != later.labels).double().mean())
    return float(covered(rule, later).mean()), error, claim.coverage_floor.beta, bound.value


def holds(world, reading, **options):
    coverage, error, floor, bound = np.array(
        [certified(world, reading, draw, **options) for draw in range(DRAWS)]
    ).T
    allowed = binom.ppf(0.999, DRAWS, DELTA)
    return {
        "coverage": bool(coverage.mean() >= 0.9 - 3 * coverage.std() / np.sqrt(DRAWS)),
        "floor": bool((coverage < floor).sum() <= allowed),
        "bound": bool((error > bound).sum() <= allowed),
    }


@pytest.mark.parametrize(
    ("world", "reading", "method"),
    [
        ("traffic", "unknown", "pathwise"),
        ("tripled", "unknown", "pathwise"),
        ("oversampled", "unknown", "pathwise"),
        ("tripled", "unknown", "tight"),
        ("traffic", "traffic", "pathwise"),
        ("oversampled", "copies", "pathwise"),
    ],
)
def test_coverage_floors_and_error_bounds_hold(world, reading, method):
    assert all(holds(world, reading, method=method).values())


@pytest.mark.parametrize(("world", "reading"), [("tripled", "traffic"), ("traffic", "copies")])
def test_the_wrong_reading_fails(world, reading):
    """Taking copies for traffic is dealing rows by position, with nothing else done."""
    assert not any(holds(world, reading).values())


def test_a_few_repeats_change_no_role_and_count_as_misses():
    keys = torch.arange(2000)
    keys[[1400, 1401]] = torch.tensor([5, 1100])
    origins = ("old", "old", "new", "later")
    dealt = {
        role: LabelledRows([""] * len(part), part * 0, part, origin)
        for role, part, origin in zip(ROLES, keys.tensor_split([1000, 1280, 1640]), origins, strict=True)
    }
    rows, reserve = separate(dealt, "unknown", 0.1, 0)
    assert reserve is None and all(torch.equal(rows[role].keys, dealt[role].keys) for role in ROLES)
    calibration = simulate(360, 0)
    rule, claim = design_method(eexit.MethodSettings(), None, 4).certify(
        replace(calibration, marks=rows["calibration"].marks)
    )
    scores = -calibration.logits.log_softmax(-1, dtype=torch.float64)[
        torch.arange(360), :, calibration.labels
    ].amin(1)
    scores[[120, 121]] = torch.inf
    assert rule.threshold == claim.threshold == float(scores.sort().values[324])


@pytest.mark.parametrize("options", EVERY_METHOD, ids=str)
def test_every_method_is_at_least_as_strict_as_on_either_sample(options):
    both, design = simulate(900, 0, hard_share=0.3), simulate(200, 1, hard_share=0.3)
    method = design_method(eexit.MethodSettings().updated(**options), design, 4, 500)
    both = replace(both, marks=torch.tensor([1] * 400 + [3] * 100 + [2] * 400, dtype=torch.uint8))
    rule, claim = method.certify(both)
    for sample in (both.main, both.second) if claim.certified else (both.main,):
        own = method.calibrate(sample)[0]
        assert len(sample) == 500 and rule.stricter(own) == rule
    assert type(method).restored(method.stored()).certify(both)[0] == rule


def test_selected_logits_come_in_whole_chunks():
    logits, kept = torch.randn(50, 2, 3), torch.arange(50) % 3 > 0
    parts = list(SelectedLogits(logits, kept).split(7))
    assert [len(part) for part in parts] == [7, 7, 7, 7, 5] and torch.equal(torch.cat(parts), logits[kept])


@pytest.mark.parametrize("method", ["last_exit", "bonferroni", "hybrid"])
@pytest.mark.parametrize(("n", "share"), [(50, 0.12), (180, 0.11)])
def test_with_labels_that_the_model_lacks_a_false_certificate_is_rare(method, n, share):
    """No threshold covers 0.9 here, so every certificate is false. The plain rank is the broken variant."""
    designed, issued = design_method(eexit.MethodSettings(method=method), None, 1), np.zeros(2)
    for draw in range(150):
        rows = simulate(n, draw, exits=1)
        rows.labels[torch.from_numpy(np.random.default_rng(draw).random(n) < share)] = UNSEEN
        issued += [designed.certify(rows)[1].certified, designed.calibrate(rows)[1].certified]
    allowed = binom.ppf(0.999, 150, 0.05)
    assert issued[0] <= allowed and (issued[1] > allowed or method == "hybrid")
