"""The fused exit test against the plain rule. With no GPU it runs in Triton's interpreter."""

import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from eexit.serving.engines.cuda.exits import covers

pytest.importorskip("triton", reason="Triton is not installed")

from eexit.conformal.outputs import Rows
from eexit.methods.hybrid import HybridRule
from eexit.methods.mondrian import LabelMondrianRule
from eexit.methods.pathwise import PathwiseRule, TightRule
from eexit.methods.scoring import ScoreMap, Scoring
from eexit.models.heads import Heads
from eexit.serving.engines.cuda import device as cuda
from eexit.serving.engines.cuda.exits import NOT_FINITE, RUN_ON, STOP, VERDICTS, Exits, Reports

SLOTS, TICKET, ALL = [4, 0, -1, 2, 5, 1], 7, (0, 1, 2)
REAL = [row for row, slot in enumerate(SLOTS) if slot >= 0]
USED = [SLOTS[row] for row in REAL]


def score_map(knots):
    places = torch.linspace(0.1, 3, knots, dtype=torch.float64)
    return ScoreMap(knots=tuple(places.tolist()), levels=tuple(places.sqrt().tolist()), slope=0.5)


DESIGNED = Scoring(
    temperatures=(0.7, 1.0, 1.9), maps=tuple(map(score_map, (1, 256, 7))), offsets=(0.3, -0.1, 0.0)
)
BY_LABEL = {"a": 0.5, "b": math.inf, "c": 1.0}
CASES = {
    "two labels": (2, 40, PathwiseRule(schedule=ALL, threshold=1.2)),
    "maps": (5, 40, TightRule(schedule=ALL, threshold=1.2, budget=2, scoring=DESIGNED)),
    "empty sets run on": (3, 40, PathwiseRule(schedule=ALL, threshold=0.6, on_empty="all_labels")),
    "by label": (3, 40, LabelMondrianRule(schedule=ALL, thresholds=BY_LABEL)),
    "an exit left out, many tiles": (77, 200, PathwiseRule(schedule=(0, 2), threshold=3.5, budget=8)),
    "a head too large to fuse": (1000, 140, PathwiseRule(schedule=ALL, threshold=4.5, budget=6)),
}


class Rig:
    def __init__(self, device, n_labels, width):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(width, n_labels)) for _ in ALL]
        self.heads = Heads(layers, [width] * 3, chained=True).requires_grad_(False).to(device)
        self.features = 2 * torch.randn(3, len(SLOTS), width).to(device)
        self.header = torch.tensor([[1] * len(SLOTS), SLOTS, [TICKET] * len(SLOTS)], device=device)
        self.gpu = cuda.Cuda(device)
        with self.gpu.active():
            self.exits = Exits(self.gpu, SimpleNamespace(heads=self.heads, n_labels=n_labels, depths=ALL), 6)
        self.reports = Reports.allocate(self.gpu, 6, n_labels)

    def launch(self, rule, index, watched=None):
        with self.gpu.active():
            self.exits.load(rule, watched)
            self.exits.launch(index, rule.schedule, self.features[index], self.header, self.reports)
            self.gpu.mark()()
        return self.reports.flags[USED] - TICKET * VERDICTS


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_is_the_plain_rule(device, case):
    n_labels, width, rule = CASES[case]
    rig, state, seen = Rig(device, n_labels, width), rule.start(Rows(torch.tensor(USED))), []
    expected = rig.heads(torch.cat(list(rig.features), 1))[REAL].cpu()
    assert covers(rule)
    for index in ALL:
        verdicts = rig.launch(rule, index)
        logits = rig.exits.last_logits[USED].cpu()
        torch.testing.assert_close(logits, expected[:, index])
        if index in rule.schedule:
            state, stop = rule.step(state, rule.schedule.index(index), logits)
            seen += stop.tolist()
            stop |= index == ALL[-1]
            assert verdicts.tolist() == [STOP if stops else RUN_ON for stops in stop]
            assert rig.exits.running[USED].tolist() == (~stop).tolist()
            sent = rig.reports.scores[USED][stop]
            torch.testing.assert_close(sent, state["path_score"][stop], rtol=0, atol=1e-12)
    assert set(seen) == {False, True}
    assert rig.reports.flags[3] == 0  # The slot that no row has.


def test_a_score_at_the_threshold_is_in_the_set(device):
    rig = Rig(device, 3, 8)
    with rig.gpu.active():
        rig.heads[0][0].bias[0] = 1000  # Its score rounds to exactly 0.
    rule = PathwiseRule(schedule=ALL, threshold=0.0, on_empty="all_labels")
    assert rig.launch(rule, 0).tolist() == [STOP] * len(USED)
    assert rig.reports.scores[USED, 0].tolist() == [0.0] * len(USED)


def test_logits_that_are_not_finite_are_flagged_and_watched_ones_are_sent(device):
    rig = Rig(device, 3, 8)
    with rig.gpu.active():
        rig.features[0, 0, 0], rig.features[0, 1, 0] = torch.nan, torch.inf
    verdicts = rig.launch(PathwiseRule(schedule=ALL, threshold=math.inf), 0, watched=0)
    assert verdicts.tolist() == [NOT_FINITE, NOT_FINITE, RUN_ON, RUN_ON, RUN_ON]
    torch.testing.assert_close(rig.reports.logits[USED[2:]], rig.heads[0](rig.features[0, 3:]).cpu())


def test_rules_that_stop_or_score_in_other_ways_are_not_covered():
    plain = PathwiseRule(schedule=ALL, threshold=1.0)
    others = [
        plain.with_policy(slack=0.1),
        plain.model_copy(update={"scoring": Scoring(kind="aps")}),
        plain.model_copy(update={"scoring": Scoring(maps=(score_map(512),) * 3)}),
        HybridRule(schedule=ALL, threshold=1.0, gate=0.9),
    ]
    assert covers(plain.with_policy(budget=2))
    assert not any(map(covers, others))


def test_the_kernels_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-m", "tests.gpu.compile_kernels"], Path(__file__).parents[2]
    ptx = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert ptx.returncode == 0, ptx.stderr
    assert ".target sm_90" in ptx.stdout
    assert "atom.global.sys.release.exch.b64" in ptx.stdout
    assert "ex2.approx" not in ptx.stdout  # The exponential of float32, which would round the scores.
