"""A part is one study's measurements on one cell and seed. Workers import this, and no training library."""

import inspect
import json
import logging
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import torch

from eexit.config import PACKAGE
from eexit.files import fingerprint_file, fingerprint_value, write_text
from eexit.progress import progress
from eexit.run.certificate import read_json
from eexit.study.base import Study, Tables
from eexit.study.cells import SeedOutputs, Source
from eexit.study.options import located

logger = logging.getLogger("eexit")

Paths = dict[tuple[str, int], Path]
"""By cell and seed."""


@dataclass(frozen=True)
class SeedWork:
    """The parts that one cell and seed still lack."""

    cell: str
    seed: int
    load: Callable[[], SeedOutputs]
    parts: Mapping[str, tuple[Study, Path]]


@cache
def package_fingerprint() -> str:
    return fingerprint_value([fingerprint_file(path) for path in sorted(PACKAGE.rglob("*.py"))])


def part_paths(
    folder: Path, plan: Mapping[str, Study], sources: Mapping[str, Source], seeds: Sequence[int]
) -> dict[str, Paths]:
    """By study, cell and seed. A part is named by all that it depends on, so a stale one is never read."""
    paths: dict[str, Paths] = {name: {} for name in plan}
    for name, study in plan.items():
        options = study.model_dump_json(exclude={"title", "cells", "level"})
        recipe = [package_fingerprint(), options, *map(code_fingerprint, study.code())]
        for cell in study.cells or ():
            for seed in seeds:
                key = fingerprint_value(
                    [recipe, sources[cell].identity(seed), sources[cell].cell.roles, seed]
                )
                paths[name][cell, seed] = folder / f"{key[:32]}.json"
    return paths


def code_fingerprint(kind: type) -> list[str]:
    """A class with no file, as in a notebook, counts as new each time that it is defined."""
    file = Path(getattr(inspect.getmodule(kind), "__file__", None) or "")
    return [kind.__qualname__, fingerprint_file(file) if file.is_file() else str(id(kind))]


def complete(
    paths: Mapping[str, Paths], plan: Mapping[str, Study], sources: Mapping[str, Source], workers: int
) -> None:
    """Train what the missing parts need, then measure them."""
    missing: dict[tuple[str, int], dict[str, tuple[Study, Path]]] = {}
    for name, study in plan.items():
        for place, path in paths[name].items():
            if not path.exists():
                missing.setdefault(place, {})[name] = study, path
    tasks = []
    for number, ((cell, seed), parts) in enumerate(progress(missing.items(), desc="training", unit="fit"), 1):
        logger.info("Exit outputs %d/%d: %s, seed %d.", number, len(missing), cell, seed)
        with located(f"cells.{cell}"):
            tasks.append(SeedWork(cell, seed, sources[cell].prepare(seed), parts))
    done = progress(
        measured(tasks, min(workers, len(tasks))), total=len(tasks), desc="measuring", unit="part"
    )
    for number, (cell, seed) in enumerate(done, 1):
        logger.info("Measured %d/%d: %s, seed %d.", number, len(tasks), cell, seed)


def measured(tasks: Sequence[SeedWork], workers: int) -> Iterator[tuple[str, int]]:
    if workers <= 1:
        yield from map(measure, tasks)
        return
    with ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        yield from pool.map(measure, tasks)


def measure(task: SeedWork) -> tuple[str, int]:
    heads = task.load()
    for name, (study, path) in task.parts.items():
        with located(f"studies.{name}, on the cell {task.cell}"):
            tables = study.measure(heads)
        write_text(path, json.dumps({key: table.to_dict("list") for key, table in tables.items()}))
    return task.cell, task.seed


def read_parts(paths: Paths) -> Tables:
    pieces: dict[str, list[pd.DataFrame]] = {}
    for (cell, seed), path in paths.items():
        for name, columns in read_json(path).items():
            pieces.setdefault(name, []).append(pd.DataFrame({"cell": cell, "seed": seed} | columns))
    return {name: pd.concat(frames, ignore_index=True) for name, frames in pieces.items()}
