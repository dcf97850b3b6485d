"""The depth that two sets of heads need for the same mean set size.

python -m benchmarks.heads BASELINE/logits.npz OTHER/logits.npz

For each, `auto` is designed at several targets and measured over redrawn calibration rows. Depth is then read
off those points at set sizes that are multiples of the baseline's last exit's.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.auto_tradeoff import figures, pooled
from eexit.methods.search import design_method
from eexit.methods.settings import MethodSettings
from eexit.run.logits import read_outputs

ROWS, DRAWS = 500, 20
TARGETS, COMPARED = (1.0, 1.05, 1.1, 1.2, 1.3, 1.45), (1.05, 1.1, 1.2)


def size_and_depth(path: Path, choices: list[dict]) -> np.ndarray:
    outputs, _ = read_outputs(path)
    design, pool = outputs["design"], pooled(outputs["calibration"], outputs["test"])
    methods = [
        design_method(MethodSettings().updated(**each), design, design.n_exits, ROWS) for each in choices
    ]
    return np.array(sorted(figures(method, pool, ROWS, DRAWS)[1:3, 0].tolist() for method in methods))


def main(baseline: Path, other: Path) -> None:
    last = size_and_depth(baseline, [{"method": "last_exit"}])[0, 0]
    choices = [{"method": "auto", "max_set_size": float(last * factor)} for factor in TARGETS]
    curves = [size_and_depth(path, choices) for path in (baseline, other)]
    for size in last * np.array(COMPARED):
        before, after = (np.interp(size, *curve.T, left=np.nan) for curve in curves)
        print(f"sets of {size:.2f}: depth {before:.3f} against {after:.3f}, {1 - after / before:.0%} less")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
