"""Coverage, set size, depth and FLOPs of the methods that search, over redrawn calibration rows.

Usage: python benchmarks/auto_tradeoff.py LOGITS.npz [LOGITS.npz ...] [--draws 20] [--rows 500]

Each method is designed once on a file's design role. Its calibration and test rows are pooled and split anew
for every draw. A standard error counts both the draws and the finite pool.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.methods.method import Method
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from eexit.metrics.routed import row_figures
from eexit.run.logits import read_outputs

FIGURES = ("coverage", "set_size", "depth_fraction", "flops_fraction")
CONTENDERS: dict[str, dict[str, Any]] = {
    "last exit": {"method": "last_exit"},
    "single_exit": {"method": "single_exit"},
    "pathwise, plain": {"plain": True},
    "pathwise": {},
    "pathwise, plain, budget 4": {"plain": True, "budget": 4},
    "pathwise, budget 4": {"budget": 4},
    "tight": {"method": "tight"},
    **{
        f"gate {gate}": {"method": "stop_then_calibrate", "stop": {"gate": gate}}
        for gate in ("confidence", "by_exit", "learned")
    },
    "auto": {"method": "auto"},
}


def pooled(first: ExitOutputs, second: ExitOutputs) -> ExitOutputs:
    """Two roles as one. Every row is given the first role's mean costs, which is exact for images."""
    logits = torch.cat([chunk.logits for role in (first, second) for chunk in role]).float()
    labels, keys = torch.cat([first.labels, second.labels]), torch.cat([first.rows.keys, second.rows.keys])
    costs = replace(
        first.costs[:1],
        backbone=first.costs.backbone.mean(0, keepdim=True),
        full=first.costs.full.mean(0, keepdim=True),
        row_heads=None,
    )
    return replace(first, logits=logits, labels=labels, rows=Rows(keys), costs=costs)


def part(pool: ExitOutputs, rows: Tensor) -> ExitOutputs:
    assert isinstance(pool.logits, Tensor)
    return replace(pool, logits=pool.logits[rows], labels=pool.labels[rows], rows=Rows(pool.rows.keys[rows]))


def one_draw(method: Method, pool: ExitOutputs, n_calibration: int, seed: int) -> Tensor:
    """[test rows, 4]: covered, set size, depth fraction and FLOPs fraction."""
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
    rule = method.calibrate(part(pool, order[:n_calibration]))[0]
    found = row_figures(rule, part(pool, order[n_calibration:]), own=False)
    return torch.stack([found[name] for name in FIGURES], 1)


def figures(method: Method, pool: ExitOutputs, n_calibration: int, draws: int) -> Tensor:
    """[4, 2]: the mean and standard error of each of FIGURES."""
    results = torch.stack([one_draw(method, pool, n_calibration, seed) for seed in range(draws)])
    between = results.mean(1).var(0)
    # The pool is one sample of rows, and it moves the threshold as a calibration role of its size would.
    variance = between / draws + (results.var(1).mean(0) + between * n_calibration) / len(pool)
    variance[0] = between[0] / draws + results[..., 0].var() / len(pool)
    return torch.stack([results.mean((0, 1)), variance.sqrt()], 1)


def rivals_that_win(auto: Tensor, pool: ExitOutputs, n_calibration: int, draws: int) -> list[str]:
    """The single exits and plain paths whose mean size and depth are both below auto's, by any amount."""
    rivals: dict[str, dict[str, Any]] = {
        f"budget {b}": {"budget": b} for b in (1, 2, 4, 8) if b < pool.n_labels
    }
    for number, depth in enumerate(pool.costs.depths, 1):
        if depth / pool.costs.n_blocks < auto[2, 0]:
            rivals[f"exit {number}"] = {"method": "single_exit", "schedule": {"exits": [number]}}
    methods = {
        name: design_method(MethodSettings().updated(**each), None, pool.n_exits)
        for name, each in rivals.items()
    }
    return [
        name
        for name, each in methods.items()
        if (figures(each, pool, n_calibration, draws) < auto)[1:3, 0].all()
    ]


def report(path: Path, names: list[str], n_calibration: int, draws: int, max_flops: float | None) -> None:
    outputs, _ = read_outputs(path)
    design, pool = outputs["design"], pooled(outputs["calibration"], outputs["test"])
    print(f"\n{path}: {len(design)} design rows, a pool of {len(pool)}, {design.n_labels} labels")
    print("| method | coverage | set size | depth | FLOPs | search CPU s | chosen |")
    for name in names:
        settings = MethodSettings().updated(**CONTENDERS[name], max_flops=max_flops)
        start = time.process_time()
        if settings.budget < design.n_labels:
            method = design_method(settings, design, design.n_exits, n_calibration)
            seconds, chosen = time.process_time() - start, method.search.get("chosen", {})
            choice = " ".join(f"{v:.3f}" if isinstance(v, float) else str(v) for v in chosen.values())
            found = figures(method, pool, n_calibration, draws)
            cells = [name, *(f"{mean:.3f} ± {error:.3f}" for mean, error in found), f"{seconds:.1f}", choice]
            print(f"| {' | '.join(cells)} |", flush=True)
            if name == "auto":
                print("Smaller and cheaper than auto:", rivals_that_win(found, pool, n_calibration, draws))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--rows", type=int, default=500, help="Calibration rows in a draw.")
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--max_flops", type=float, help="A cap for the methods that search.")
    options = parser.parse_args()
    for file in options.files:
        report(file, options.only, options.rows, options.draws, options.max_flops)
