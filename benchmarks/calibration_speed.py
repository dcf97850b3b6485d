"""Pathwise calibration and evaluation at five budgets, against one float64 log-softmax of the same logits.

OMP_NUM_THREADS=1 python benchmarks/calibration_speed.py
"""

import statistics
import time
from collections.abc import Callable

import torch

from eexit.conformal.draws import position_keys
from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.methods.diagnostics import measure_budgets
from eexit.methods.pathwise import Pathwise
from eexit.methods.settings import MethodSettings

ROWS, EXITS, LABELS, CALIBRATION_ROWS = 10_000, 24, 100, 500
BUDGETS = (1, 2, 4, 8, 16)
REPEATS = 9


def role(name: str, logits: torch.Tensor, labels: torch.Tensor) -> ExitOutputs:
    costs = Costs.cumulative(range(1, EXITS + 1))
    return ExitOutputs(name, logits, labels, Rows(position_keys(len(labels), name)), costs)


def timed(job: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    torch.manual_seed(0)
    labels = torch.randint(LABELS, (ROWS,))
    logits = torch.randn(ROWS, 1, LABELS) + 0.5 * torch.randn(ROWS, EXITS, LABELS)
    logits[torch.arange(ROWS), :, labels] += torch.linspace(2, 6, EXITS)
    wide = logits.double()
    calibration = role("calibration", logits[:CALIBRATION_ROWS], labels[:CALIBRATION_ROWS])
    test = role("test", logits[CALIBRATION_ROWS:], labels[CALIBRATION_ROWS:])
    method = Pathwise(MethodSettings(), tuple(range(EXITS)))
    jobs = {
        "calibrate and evaluate": lambda: measure_budgets(method.calibrate(calibration)[0], test, BUDGETS),
        "float64 log-softmax": lambda: logits.log_softmax(-1, dtype=torch.float64),
        "the same, of a float64 copy": lambda: wide.log_softmax(-1),
    }
    rounds = [[timed(job) for job in jobs.values()] for _ in range(REPEATS + 1)][1:]
    medians = [[*map(statistics.median, zip(*times, strict=True))] for times in zip(*rounds, strict=True)]
    print(f"{ROWS:,} x {EXITS} x {LABELS} float32, {torch.get_num_threads()} threads, median of {REPEATS}")
    for name, (wall, cpu) in zip(jobs, medians, strict=True):
        ratios = f"ours is {medians[0][0] / wall:.2f}x by wall time, {medians[0][1] / cpu:.2f}x by CPU time"
        print(f"{name:<28} wall {wall:.3f} s, CPU {cpu:.3f} s; {ratios}")


if __name__ == "__main__":
    main()
