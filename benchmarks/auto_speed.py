"""The time that `--method auto` spends searching, as the design role grows.

Usage: python benchmarks/auto_speed.py [--rows 500 1000 2000 4000] [--exits 24] [--labels 100]
"""

import argparse
import time
from dataclasses import replace

import torch

from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings


def synthetic(rows: int, exits: int, labels: int, head_share: float) -> ExitOutputs:
    """Exits that share most of their noise, and whose true label stands out more with depth."""
    torch.manual_seed(0)
    truth, logits = (
        torch.randint(labels, (rows,)),
        torch.randn(rows, 1, labels) + torch.randn(rows, exits, labels) / 2,
    )
    logits[torch.arange(rows), :, truth] += torch.linspace(1.5, 3.3, exits)
    costs = Costs.cumulative(range(1, exits + 1))
    costs = replace(costs, heads=torch.full_like(costs.heads, head_share), full=costs.full + head_share)
    return ExitOutputs("design_logits", 2 * logits, truth, Rows(torch.arange(rows)), costs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 1000, 2000, 4000])
    parser.add_argument("--exits", type=int, default=24)
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--head_share", type=float, default=0.0, help="A head's cost, in blocks.")
    parser.add_argument("--method", default="auto")
    options = parser.parse_args()
    for rows in options.rows:
        design = synthetic(rows, options.exits, options.labels, options.head_share)
        wall, cpu = time.perf_counter(), time.process_time()
        search = design_method(MethodSettings(method=options.method), design, options.exits, 500).search
        print(
            f"{rows} rows: {time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU, "
            f"{search['candidates']} candidates",
            flush=True,
        )
