"""One training regime's accuracy, FLOPs fraction, time a step and peak memory. Run it once for each.

python benchmarks/regimes.py BACKBONE DATA --regime lora --options '{train_rows: 8000}'

The step time is the median over the whole fit. Peak memory is the whole process's when the last step ends, or
the GPU's. A frozen fit has no steps on the backbone.
"""

import resource
import statistics
import tempfile
import time
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import Callback, Trainer

import eexit
from eexit.devices import synchronise


class Meter(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        synchronise(trainer.strategy.root_device)
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        synchronise(trainer.strategy.root_device)
        self.seconds.append(time.perf_counter() - self.start)
        self.peak = peak_bytes()


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(
    backbone: str,
    data: str,
    regime: str,
    options: dict[str, Any] | None = None,
    trainer: dict[str, Any] | None = None,
) -> None:
    meter = Meter()
    trainer = {"callbacks": [meter], "enable_progress_bar": False} | (trainer or {})
    with tempfile.TemporaryDirectory() as out:
        metrics = eexit.fit(out, data, backbone, regime=regime, trainer=trainer, **options or {}).metrics
    by_exit = ", ".join(f"{value:.3f}" for value in metrics["accuracy_by_exit"])
    print(f"{regime}: accuracy {metrics['accuracy']:.3f}, by exit {by_exit}")
    print(f"coverage {metrics['coverage']:.3f}")
    print(f"set size {metrics['set_size']:.2f}, FLOPs fraction {metrics['flops_fraction']:.2f}")
    if meter.seconds:
        print(f"{1000 * statistics.median(meter.seconds):.0f} ms a step, peak {meter.peak / 2**20:,.0f} MiB")


if __name__ == "__main__":
    auto_cli(main)
