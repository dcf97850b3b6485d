"""Simulated exit logits, and short ways to calibrate and route them."""

import torch

from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.conformal.scores import holds_label
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings


def outputs_of(logits, labels, groups=None, keys=None):
    keys = torch.arange(len(labels)) if keys is None else keys
    costs = Costs.cumulative(range(1, logits.shape[1] + 1))
    return ExitOutputs("logits", logits, labels, Rows(keys, groups), costs)


def simulate(n, seed, exits=4, labels=5, strength=(1.0, 3.0), hard_share=None, ties=False):
    """Independent rows whose true label stands out more at deeper exits, and less in the group "hard"."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randint(labels, (n,), generator=generator)
    hard = torch.rand(n, generator=generator) < (hard_share or 0)
    logits = torch.randn(n, exits, labels, generator=generator)
    logits[torch.arange(n), :, truth] += torch.linspace(*strength, exits) * torch.where(hard, 0.2, 1)[:, None]
    groups = None if hard_share is None else ["hard" if flag else "easy" for flag in hard.tolist()]
    keys = torch.randint(2**62, (n,), generator=generator)
    return outputs_of((logits / 2).round() if ties else logits, truth, groups, keys)


def calibrate(calibration, design=None, **options):
    settings = MethodSettings().updated(**options)
    return design_method(settings, design, calibration.n_exits, len(calibration)).calibrate(calibration)


def decide(rule, outputs):
    return route(rule, outputs.logits, outputs.rows)


def covered(rule, outputs):
    return holds_label(decide(rule, outputs).sets, outputs.labels).double()


def arrays(**options):
    """A logits file's arrays, with all three roles."""
    contents = {}
    for seed, role in enumerate(("design", "calibration", "test")):
        outputs = simulate(200, seed, **options)
        contents |= {f"{role}_logits": outputs.logits.numpy(), f"{role}_labels": outputs.labels.numpy()}
        if outputs.rows.groups:
            contents[f"{role}_groups"] = outputs.rows.groups
    return contents


EVERY_METHOD = [
    {},
    {"budget": 2, "on_empty": "all_labels", "guarantee": "high_probability"},
    {"score": {"kind": "aps", "map": "cdf"}, "schedule": {"exits": "designed"}},
    {"score": {"kind": "raps", "map": "temperature", "free_ranks": 1}, "schedule": {"exits": [1, 3]}},
    {"score": {"map": "affine"}, "policy": {"fit": True}, "budget": 3},
    {"policy": {"slack": 0.2, "continuation": 0.5, "max_depth": 3}, "budget": 2},
    {"plain": True},
    {"method": "auto"},
    {"method": "tight", "budget": 2},
    {"method": "stop_then_calibrate", "stop": {"gate": "learned"}, "score": {"kind": "aps"}},
    {"method": "single_exit"},
    {"method": "mondrian_label"},
    {"method": "mondrian_group", "policy": {"fit": True}, "budget": 2},
    {"method": "hybrid"},
    {"method": "hybrid", "hybrid": {"control": "ltt", "alpha_point": 0.06}},
    {"method": "last_exit"},
    {"method": "naive"},
    {"method": "bonferroni", "schedule": {"exits": "even", "count": 2}},
    {"method": "minse"},
    {"method": "avcs", "avcs": {"start": -3.0}},
    {"method": "avcs", "avcs": {"variant": "gate"}},
    {"method": "fast_yet_safe", "risk": {"loss": "consistency", "control": "ucb"}},
]
