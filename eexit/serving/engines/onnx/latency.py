"""What each exit costs in ONNX Runtime, measured one row at a time.

There the blocks are so quick that a stage's fixed cost weighs several times what it does in PyTorch.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eexit.conformal.outputs import Costs, ExitOutputs
from eexit.devices import take_turns
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.models import MultiExitModel
from eexit.models.flops import REPEATS, TIMED_ROWS
from eexit.serving.engines import Call
from eexit.serving.engines.onnx import OnnxEngine
from eexit.serving.engines.onnx.writing import CHECKED_ROWS, add_rule, write_stages
from eexit.serving.scheduler import Scheduler


def exported_latency(
    model: MultiExitModel,
    staged: Rule,
    merged: Rule,
    int8: bool,
    design: ExitOutputs,
    inputs: Sequence[Input],
) -> Costs:
    """Seconds for a mean row. The blocks share one stage's time by their FLOPs, and the exits the rest.

    Args:
        model: What is to be exported.
        staged: A rule with every exit that is offered, under which no row stops before the last.
        merged: The same rule with the last exit alone.
        int8: Whether the stages are in int8.
        design: The design rows' outputs, for their FLOPs.
        inputs: The first few are timed.
    """
    logits = next(iter(design.logits.split(CHECKED_ROWS)))
    rows = [inputs[row] for row in range(min(TIMED_ROWS, len(inputs)))]
    rules = {"staged": staged, "merged": merged}
    if model.first_pass and staged.schedule[0] == 0:
        rules["first"] = merged.model_copy(update={"schedule": (0,)})
    with tempfile.TemporaryDirectory() as scratch:
        contestants = {
            name: partial(answer, written(Path(scratch, name), model, rule, int8, logits))
            for name, rule in rules.items()
        }
        seconds = take_turns(contestants, rows, REPEATS, torch.device("cpu"))
    means = {name: float(np.median(each, 0).mean()) for name, each in seconds.items()}  # No warm-up counts.
    flops = design.costs.backbone.mean(0, keepdim=True)
    blocks = flops * means["merged"] / flops[0, -1]
    heads = torch.zeros_like(flops[0])
    first = int("first" in means)  # A first pass is timed on its own.
    heads[:first] = means.get("first", 0.0)
    tests = means["staged"] - means["merged"] - means.get("first", 0.0)
    heads[first:-1] = max(0.0, tests) / max(1, len(staged.schedule) - 1 - first)
    return replace(
        design.costs, backbone=blocks, heads=heads, full=blocks[:, -1], latency=None, row_heads=None
    )


def written(folder: Path, model: MultiExitModel, rule: Rule, int8: bool, logits: Tensor) -> Scheduler:
    folder.mkdir()
    manifest = write_stages(folder, model, rule.schedule, int8)
    manifest |= add_rule(folder, manifest, rule, logits)
    engine = OnnxEngine(folder, manifest, torch.get_num_threads(), model.backbone)
    return Scheduler(engine, Call(engine.policy({}), 1))


def answer(scheduler: Scheduler, row: Input) -> None:
    scheduler.add([row])
    while scheduler.busy:
        scheduler.work()
