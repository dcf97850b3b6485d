"""What `--max_error` answers and saves on Banking77, and what becomes of rows that are out of scope.

    python benchmarks/answers.py BANKING77 SST2 OUT

BANKING77 is a folder with train.parquet and test.parquet, and SST2 a Parquet file of sentences. One run is
fitted on all intents, and one without every fifth. Runs that OUT already holds are used again.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

import eexit
from eexit.conformal.outputs import ExitOutputs
from eexit.data.settings import DataSettings
from eexit.methods.base import Rule
from eexit.methods.search import design_method
from eexit.metrics.routed import measure, strange_figures
from eexit.models.outputs import exit_outputs
from eexit.run.certificate import CERTIFICATE, LOGITS
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.tasks.classification.out_of_scope import strange_rows

MODEL = "sentence-transformers/all-MiniLM-L12-v2"
LEVELS = (0.05, 0.02)
CHANGES = {"": {}, ", last exit alone": {"schedule": {"exits": [12]}}, ", no test": {"out_of_scope": False}}
ERRORS = {f"{level}{name}": {"max_error": level} | CHANGES[name] for level in LEVELS for name in CHANGES}
SETS = {
    "sets": {},
    "sets, least probability": {"policy": {"min_probability": 0.9}},
    "sets, test": {"out_of_scope": True},
}
FIGURES = ("answered_rate", "answered_error", "flops_fraction", "depth_fraction", "out_of_scope_rate")


def fitted(folder: Path, data: Path) -> eexit.Run:
    if (folder / CERTIFICATE).exists():
        return eexit.open_run(folder)
    quiet = {"enable_progress_bar": False}
    return eexit.fit(folder, data, MODEL, max_length=128, max_error=LEVELS[0], trainer=quiet)


def hold_out_intents(source: Path, folder: Path) -> Path:
    """Write the data without every fifth intent, and give a file of those intents' test rows."""
    splits = {name: pd.read_parquet(source / f"{name}.parquet") for name in ("train", "test")}
    held = sorted(splits["train"].label.unique())[::5]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        kept = rows[~rows.label.isin(held)]
        kept.assign(label="intent " + kept.label.astype(str)).to_parquet(
            folder / f"{name}.parquet", index=False
        )
    path = folder.with_name("other_intents.parquet")
    splits["test"][splits["test"].label.isin(held)][["text"]].to_parquet(path, index=False)
    return path


def pooled(parts: list[ExitOutputs]) -> ExitOutputs:
    """Several roles' rows as one."""

    def joined(owners: list, *names: str) -> dict[str, torch.Tensor]:
        return {name: torch.cat([getattr(each, name) for each in owners]) for name in names}

    first = parts[0]
    return replace(
        first,
        logits=torch.cat([chunk.logits for part in parts for chunk in part]),
        labels=torch.cat([part.labels for part in parts]),
        rows=replace(first.rows, **joined([part.rows for part in parts], "keys", "strangeness")),
        costs=replace(first.costs, **joined([part.costs for part in parts], "backbone", "full")),
        marks=torch.cat([part.marks for part in parts]),
    )


def figures_of(rule: Rule, test: ExitOutputs, strange: ExitOutputs) -> dict[str, float | None]:
    metrics = measure(rule, test)
    return {name: metrics.get(name) for name in FIGURES} | {
        "strange_answered": strange_figures(rule, strange)["answered_rate"]
    }


def redrawn(pool: ExitOutputs, n_calibration: int, seed: int) -> tuple[ExitOutputs, ExitOutputs]:
    """New calibration and test rows. Inputs that also fitted the model stay marked, and count as errors."""
    chosen = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed)) < n_calibration
    return replace(pool.select(chosen), marks=pool.marks[chosen]), pool.select(~chosen)


def compare(run: eexit.Run, examples: Path, variants: dict[str, dict], draws: int) -> None:
    """Each variant on the run's own roles, and its mean over draws of the calibration and test rows."""
    stored = read_outputs(run.folder / LOGITS)[0]
    rows = strange_rows(DataSettings(strange=str(examples)), run.columns)
    strange = exit_outputs(load_model(run, "cpu"), rows, "strange")
    own = stored["calibration"], stored["test"]
    pool, size = pooled(list(own)), len(own[0].main)
    splits = [own, *(redrawn(pool, size, seed) for seed in range(draws))]
    found = []
    for name, options in variants.items():
        method = design_method(
            eexit.MethodSettings().updated(**options), stored["design"], pool.n_exits, size
        )
        method = method.with_scope_test(stored["design"])
        for draw, (calibration, test) in enumerate(splits):
            for repeats, sample in (("unknown", calibration), ("traffic", calibration.main)):
                rule, claim = method.certify_served(sample, run.certificate.rounding)
                keys = {"roles": "drawn" if draw else "own", "repeats": repeats, "variant": name}
                found.append(keys | {"certified": claim.certified} | figures_of(rule, test, strange))
    print(f"\n{run.folder.name}, against {len(strange):,} rows of {examples.name}, with {draws} draws:")
    table = pd.DataFrame(found).set_index(["roles", "repeats", "variant"]).astype(float)
    print(table.groupby(level=table.index.names).mean().round(3).to_string())


def compare_export(run: eexit.Run, folder: Path, texts: list[str]) -> None:
    exported = eexit.load(folder) if (folder / CERTIFICATE).exists() else eexit.export(run, folder)
    pairs = list(zip(eexit.load(run)(texts, top_k=None), exported(texts, top_k=None), strict=True))
    same = [(own, other) for own, other in pairs if (own, own.answered) == (other, other.answered)]
    gap = max(abs(score - other.scores[name]) for own, other in same for name, score in own.scores.items())
    print(
        f"\nEager and ONNX decide {len(same)} of {len(pairs)} rows alike. Scores differ by {gap:.1e} at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("banking77", "sst2", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--draws", type=int, default=30)
    options = parser.parse_args()
    out = options.out
    run = fitted(out / "all_intents", options.banking77)
    compare(run, options.sst2, ERRORS | SETS, options.draws)
    others = hold_out_intents(options.banking77, out / "data")
    compare(fitted(out / "fewer_intents", out / "data"), others, ERRORS, options.draws)
    texts = pd.read_parquet(options.banking77 / "test.parquet").text[::6]
    compare_export(run, out / "export", list(texts))


if __name__ == "__main__":
    main()
