"""What a run of `eexit speedup` saves at several levels, over draws of its held-out rows.

    python benchmarks/agreement.py RUN MODEL

Each draw calibrates on some of the run's calibration and test rows, and measures on the others. Agreement
is counted against `transformers.pipeline` on MODEL, the classifier that the run was made from.
"""

import argparse
from dataclasses import replace

import pandas as pd
import torch
import transformers

import eexit
from eexit.conformal.outputs import MAIN, SECOND, ExitOutputs, Rows
from eexit.methods.search import design_method
from eexit.metrics.routed import row_figures
from eexit.models.flops import FlopsModel
from eexit.run.certificate import LOGITS
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.tasks.classification.rows import StoredRoles


def held_out(run: eexit.Run, stored: dict[str, ExitOutputs]) -> tuple[ExitOutputs, list[str]]:
    """The calibration and test rows as one pool, with their texts."""
    parts = [stored["calibration"], stored["test"]]
    texts = [text for rows in StoredRoles(run, stored).held_out().values() for text in rows.inputs]
    model = load_model(run, "cpu")
    plain = [torch.full((len(part),), MAIN | SECOND, dtype=torch.uint8) for part in parts]
    pool = ExitOutputs(
        "the pool",
        torch.cat([chunk.logits for part in parts for chunk in part]),
        torch.cat([part.labels for part in parts]),
        Rows(torch.cat([part.rows.keys for part in parts])),
        FlopsModel(model).costs(model.lengths(texts)),
        run.label_names,
        torch.cat(
            [usual if part.marks is None else part.marks for part, usual in zip(parts, plain, strict=True)]
        ),
    )
    return pool, texts


def pipeline_labels(model: str, texts: list[str], names: tuple[str, ...]) -> torch.Tensor:
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    pipeline = transformers.pipeline("text-classification", model, device="cpu")
    answers = pipeline([texts[row] for row in order], batch_size=32, truncation=True)
    return torch.tensor([names.index(each["label"]) for each in answers])[torch.tensor(order).argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("model")
    parser.add_argument("--levels", type=float, nargs="+", default=[0.99, 0.98, 0.95])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--calibration_rows", type=int, default=1000)
    options = parser.parse_args()
    run = eexit.open_run(options.run)
    stored = read_outputs(run.folder / LOGITS)[0]
    pool, texts = held_out(run, stored)
    answers = pipeline_labels(options.model, texts, run.label_names)
    differing = int((answers != pool.labels).sum())
    print(f"The run's reference differs from the pipeline on {differing} of {len(pool)} rows.")
    found = []
    for level in options.levels:
        settings = run.settings.updated(agreement=level)
        method = design_method(settings, stored["design"], pool.n_exits, options.calibration_rows)
        for draw in range(options.draws):
            drawn = (
                torch.randperm(len(pool), generator=torch.Generator().manual_seed(draw))
                < options.calibration_rows
            )
            assert pool.marks is not None
            rule, claim = method.certify_served(
                replace(pool.select(drawn), marks=pool.marks[drawn]), run.certificate.rounding
            )
            figures = row_figures(rule, replace(pool, labels=answers).select(~drawn))
            agreement, flops = (float(figures[name].mean()) for name in ("accuracy", "flops_fraction"))
            found.append(
                {
                    "level": level,
                    "flops": flops,
                    "agreement": agreement,
                    "certified": claim.certified,
                    "below": agreement < level,
                }
            )
        print(f"At {level}, the exits are after these blocks: {method.search['depths']}.")
    print(pd.DataFrame(found).groupby("level").mean().round(4).to_string())


if __name__ == "__main__":
    main()
