"""What `eexit speedup` costs, in passes of the model over the same rows, and in memory.

    python benchmarks/speedup_cost.py MODEL TEXTS.txt --pooling fixed

Times are the CPU time of one thread, with an empty feature cache. A pass is `transformers.pipeline` at batch
32, with the rows in their own order and sorted by length. It is timed on a sample, before and after the run.
"""

import argparse
import random
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import eexit

SAMPLE_ROWS = 512


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def one_pass(model: str, texts: list[str]) -> dict[str, float]:
    """The seconds for all the texts, in each order. Sorted batches are drawn from the whole sorted list."""
    pipeline = transformers.pipeline("text-classification", model, device="cpu")
    lengths = dict(zip(texts, map(len, pipeline.tokenizer(texts).input_ids), strict=True))
    pipeline(texts[:32], batch_size=32, truncation=True)
    seconds = {}
    for name, rows in {"own order": texts, "sorted": sorted(texts, key=lengths.get)}.items():
        step = len(rows) // (SAMPLE_ROWS // 32)
        sample = [text for start in range(step // 2, len(rows), step) for text in rows[start : start + 32]]
        spent = cpu_seconds(lambda sample=sample: pipeline(sample, batch_size=32, truncation=True))
        seconds[name] = spent * len(rows) / len(sample)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--pooling", default="auto")
    options = parser.parse_args()
    torch.set_num_threads(1)
    texts = options.texts.read_text().splitlines()
    random.Random(0).shuffle(texts)
    speedup, before = eexit.speedup, one_pass(options.model, texts)  # The lookup imports Lightning.
    with tempfile.TemporaryDirectory() as folder:
        settings = {"pooling": options.pooling, "cache": folder}
        spent = cpu_seconds(lambda: print(speedup(Path(folder, "run"), texts, options.model, **settings)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    after = one_pass(options.model, texts)
    print(f"{len(texts):,} texts: {spent:.0f} s, and at most {peak:.2f} GiB.")
    for name in before:
        passes = 2 * spent / (before[name] + after[name])
        print(f"{name}: a pass takes {before[name]:.0f} s, then {after[name]:.0f} s. That is {passes:.2f}.")


if __name__ == "__main__":
    main()
