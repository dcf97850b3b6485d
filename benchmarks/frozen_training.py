"""What a whole frozen fit costs, against one pass of the stock backbone over all roles.

python benchmarks/frozen_training.py --config banking77_minilm --data.path FOLDER --out RUN --cache EMPTY

The fit runs as its own process, from start-up to certificate. The stock pass is timed with the model
already loaded, in batches of 32 sorted by length, on every tenth batch of the same rows.
"""

import resource
import subprocess
import sys
import time

import torch

from eexit.cli.fit import FitCLI
from eexit.data.roles import load_roles
from eexit.models import MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.model import length_batches

EVERY = 10


@torch.inference_mode()
def stock_pass(args: list[str]) -> float:
    """Seconds for all the rows, scaled up by tokens from the batches timed."""
    options = FitCLI(args).config_init
    roles = load_roles(options.data)
    model = MultiExitModel(load_backbone(options.model), options.model, 2, roles.columns.kind).eval()
    inputs = [rows.inputs[row] for rows in roles.rows.values() for row in range(len(rows))]
    lengths = model.lengths(inputs)
    batches = length_batches(lengths, 32)[EVERY // 2 :: EVERY]
    start = time.perf_counter()
    for batch in batches:
        model.backbone(model.prepare([inputs[row] for row in batch]))
    return (time.perf_counter() - start) * float(lengths.sum() / lengths[torch.cat(batches)].sum())


def main(args: list[str]) -> None:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "eexit", "fit", *args], check=True)
    fit = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20  # Linux reports KiB.
    one_pass = stock_pass(args)
    print(f"fit {fit:.0f} s, peak {peak:.2f} GiB; one pass {one_pass:.0f} s; ratio {fit / one_pass:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
