"""What runs of `eexit speedup` on one image classifier save, in FLOPs over draws and in time.

    python benchmarks/first_pass.py MODEL RUN [RUN ...]

Each draw calibrates on as many held-out rows as the run did, and measures on the others. Time is for the
test images, one a call, from PIL images, taking turns with `transformers.pipeline` on MODEL.
"""

import argparse
from dataclasses import replace

import torch
import transformers

import eexit
from eexit.bench import timing
from eexit.conformal.outputs import ExitOutputs, Rows
from eexit.inputs import open_image
from eexit.metrics.routed import row_figures
from eexit.run.certificate import LOGITS
from eexit.run.logits import read_outputs
from eexit.tasks.classification.rows import StoredRoles

DRAWS = 100


def over_draws(run: eexit.Run) -> list[float]:
    """The mean share of the FLOPs, and the mean agreement."""
    stored = read_outputs(run.folder / LOGITS)[0]
    parts = [stored["calibration"].main, stored["test"].main]
    pool = ExitOutputs(
        "the pool",
        torch.cat([chunk.logits for part in parts for chunk in part]),
        torch.cat([part.labels for part in parts]),
        Rows(torch.cat([part.rows.keys for part in parts])),
        parts[0].costs[:1],
    )
    pool, found = replace(pool, label_names=run.label_names), []
    for draw in range(DRAWS):
        drawn = torch.randperm(len(pool), generator=torch.Generator().manual_seed(draw)) < len(parts[0])
        rule = run.method.certify_served(pool.select(drawn), run.certificate.rounding)[0]
        figures = row_figures(rule, pool.select(~drawn))
        found.append([float(figures[name].mean()) for name in ("flops_fraction", "accuracy")])
    return torch.tensor(found).mean(0).tolist()


def compare_times(model: str, runs: dict[str, eexit.Run]) -> None:
    images = StoredRoles(next(iter(runs.values())), {}).roles.rows["test"].inputs
    pipeline = transformers.pipeline("image-classification", model, device="cpu")
    contestants = {name: eexit.load(name, device="cpu") for name in runs}
    contestants["pipeline"] = pipeline
    rows, device = list(map(open_image, images)), torch.device("cpu")
    timing.take_turns(contestants, rows[:2], 1, device)
    seconds = timing.take_turns(contestants, rows, 1, device)
    print(f"The pipeline takes {1000 * seconds['pipeline'].mean():.0f} ms a row.")
    for name, run in runs.items():
        share = seconds[name].sum() / seconds["pipeline"].sum()
        print(f"{name}: {share:.3f} of its time, for {run.metrics.flops_fraction:.3f} of its FLOPs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--only", choices=["draws", "time"])
    options = parser.parse_args()
    runs = {name: eexit.open_run(name) for name in options.runs}
    for name, run in runs.items() if options.only != "time" else ():
        print("{}: {:.3f} of the FLOPs at agreement {:.4f}".format(name, *over_draws(run)))
    if options.only != "draws":
        compare_times(options.model, runs)


if __name__ == "__main__":
    main()
