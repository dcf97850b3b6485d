"""Score Parquet files with Ray Data, on this machine or on the cluster that RAY_ADDRESS names.

python deploy/ray_parquet.py RUN_OR_EXPORT SOURCE OUT --keep '[id]'
"""

import sys
from collections.abc import Sequence
from typing import Any

import pyarrow
import ray.data
from jsonargparse import auto_cli

import eexit
from eexit.serving.results import kept_names


class Scorer:
    """Gives a batch's answers. Each worker loads the predictor, and so checks it on its own processor."""

    def __init__(self, run: str, keep: Sequence[str], threads: int) -> None:
        self.predictor = eexit.load(run, device="cpu", threads=threads)
        self.keep = keep

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        if missing := [name for name in self.keep if name not in batch.column_names]:
            raise eexit.EexitError(f"--keep names {missing[0]!r}, and the files have no such column.")
        answers = self.predictor.to_arrow(batch.to_pandas(), on_error=lambda error: None)
        kept = dict(zip(kept_names(self.keep), batch.select(self.keep).columns, strict=True))
        return pyarrow.table(kept | dict(zip(answers.column_names, answers.columns, strict=True)))


def score(run: str, source: str, out: str, keep: Sequence[str] = (), threads: int = 1) -> None:
    """Write a row of answers for each row of `source`, in any order. A bad row gets an `error`.

    Args:
        run: A folder that every worker can read, or hf://owner/name@revision.
        source: A Parquet file or a folder of them, with the columns that the run was fitted on.
        out: A new folder.
        keep: Columns to copy beside the answers.
        threads: The cores of each worker.
    """
    options: dict[str, Any] = {"run": run, "keep": list(keep), "threads": threads}
    scorer, rows = Scorer(**options), ray.data.read_parquet(source)
    scorer(rows.schema().base_schema.empty_table())  # A missing column is refused before any worker starts.
    answers = rows.map_batches(
        Scorer, fn_constructor_kwargs=options, batch_format="pyarrow", batch_size=2048, num_cpus=threads
    )
    answers.write_parquet(out, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    try:
        auto_cli(score)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
