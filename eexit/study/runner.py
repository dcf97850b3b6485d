"""Running a study over its cells, seeds and draws, and logging its tables."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.loggers import WandbLogger

from eexit.config import cache_root
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.run.certificate import REPORT
from eexit.study.base import Study
from eexit.study.cells import Source, logits_files, simulated
from eexit.study.config import StudyConfig
from eexit.study.folder import PARTS, Section, claimed, describe_cells, write_results
from eexit.study.options import located
from eexit.study.parts import complete, part_paths, read_parts
from eexit.study.trained import trained
from eexit.training.launchers import explained_faults
from eexit.training.tracking import start_tracking

logger = logging.getLogger("eexit")


def start(config: StudyConfig, folder: Path) -> WandbLogger | None:
    """Before any training, so that a missing login costs nothing."""
    if config.wandb is None:
        return None
    defaults: dict[str, Any] = {"project": "eexit", "save_dir": folder, "job_type": "study"}
    logger = WandbLogger(**defaults | config.wandb)
    try:
        start_tracking([logger], config.model_dump(mode="json", exclude_unset=True, exclude={"wandb"}))
    except TypeError as error:
        raise EexitError(f"wandb takes the arguments of Lightning's WandbLogger: {error}") from error
    return logger


def publish(logger: WandbLogger | None, folder: Path, sections: Sequence[Section]) -> None:
    """Each summary table as STUDY/TABLE, and the page. The files are written by now."""
    if logger is None:
        return
    import wandb

    with explained_faults():
        tables = {
            f"{section.name}/{name}": wandb.Table(dataframe=table)
            for section in sections
            for name, table in section.results.items()
        }
        page = wandb.Html((folder / REPORT).read_text(encoding="utf-8"), inject=False)
        logger.experiment.log(tables | {"report": page})
        logger.experiment.finish()


def run_study(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    studies: str | Sequence[str] | None = None,
    cells: str | Sequence[str] | None = None,
    cache: str | Path | None = None,
    workers: int = 1,
    **changes: Any,
) -> dict[str, dict[str, pd.DataFrame]]:
    """Run a config's studies, resuming whatever `out` already holds. Gives each study's tables by name.

    Args:
        config: A YAML file, the name of a shipped config, or a mapping of the same options.
        out: The folder for the tables, plots and report.html.
        studies: Run only these.
        cells: Run only on these.
        cache: Where features and exit outputs are kept; by default as for `fit`.
        workers: Processes that measure. With more than one, a script needs `if __name__ == "__main__"`.
        changes: Options laid over the config's, such as `seeds` or `data_folder`.
    """
    if workers < 1:
        raise EexitError(f"--workers must be at least 1; got {workers}.")
    settings, folder = StudyConfig.load(config, **changes), Path(out).expanduser()
    plan = settings.plan(*([names] if isinstance(names, str) else names for names in (studies, cells)))
    with claimed(folder):
        sources = open_cells(settings, plan, cache_root(cache))
        tracker = start(settings, folder)
        paths = part_paths(folder / PARTS, plan, sources, settings.seeds)
        complete(paths, plan, sources, workers)
        described, sections = describe_cells(sources), []
        for name, study in plan.items():
            measured = read_parts(paths[name])
            findings = study.summarise(measured, described.loc[list(study.cells or ())])
            sections.append(Section(name, study, measured, findings))
        write_results(folder, settings, sources, sections)
    publish(tracker, folder, sections)
    return {section.name: section.tables for section in sections}


def open_cells(config: StudyConfig, plan: Mapping[str, Study], cache: Path) -> dict[str, Source]:
    """Read every cell's data and backbone, so that a slip shows before hours of training."""
    sources, data_folder = {}, config.data_folder and config.data_folder.expanduser()
    used = [config.cells[name] for study in plan.values() for name in study.cells or ()]
    if all(cell.simulation or cell.logits for cell in used):  # A trained cell names its own device.
        announce(choose_device("cpu"))
    for name, cell in config.cells.items():
        if not (users := {key: study for key, study in plan.items() if name in (study.cells or ())}):
            continue
        logger.info("Checking %s.", name)
        with located(f"cells.{name}"):
            if cell.simulation:
                sources[name] = simulated(cell, cell.simulation)
            elif cell.logits:
                sources[name] = logits_files(cell, data_folder or Path(), config.seeds)
            else:
                sources[name] = trained(cell, data_folder, cache, config.latency)
        for key, study in users.items():
            with located(f"studies.{key}, on the cell {name}"):
                study.check(sources[name].shape)
    return sources
