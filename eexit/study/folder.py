"""A study's folder: its tables, its figures and the page that shows them."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import yaml

from eexit.data.rows import ROLES
from eexit.errors import EexitError
from eexit.files import leftovers, spreadsheet_text, write_text
from eexit.report.page import Block, Bullets, Folded, Heading, Paragraph, Picture, Table, render
from eexit.run.certificate import CONFIG, REPORT
from eexit.run.writing import sole_writer
from eexit.study.base import Finding, Plot, Result, Study, Tables
from eexit.study.cells import Source
from eexit.study.config import StudyConfig

MOST_ROWS = 400
SCOPE = (
    "These are measurements, not certificates. Intervals cover what varies from seed to seed: the trained "
    "heads and the draws of the roles. Seeds share real rows, so intervals say little of other rows."
)


def opening_blocks(config: StudyConfig, cells: pd.DataFrame, notices: Sequence[str]) -> list[Block]:
    seeds = f"Seeds: {', '.join(map(str, config.seeds))}."
    return [
        *([Paragraph(config.description)] if config.description else []),
        Paragraph(f"{seeds} {SCOPE if len(config.seeds) > 1 else 'One seed gives no intervals.'}", "note"),
        Heading("Cells"),
        table_block(cells),
        *([Folded("Notes on the cells", [Bullets(notices)])] if notices else []),
    ]


def study_blocks(name: str, study: Study, findings: Sequence[Finding]) -> list[Block]:
    blocks: list[Block] = [Heading(study.title or name), *([Paragraph(study.about)] if study.about else [])]
    for found in findings:
        if isinstance(found, Result):
            blocks += result_blocks(found, f"{name}/{found.name}.csv")
        elif isinstance(found, Plot):
            blocks.append(
                Picture(f"data:image/svg+xml;base64,{base64.b64encode(found.svg).decode()}", found.caption)
            )
        else:
            blocks.append(found)
    return blocks


def result_blocks(result: Result, file: str) -> list[Block]:
    shown = result.table if result.shown is None else result.shown
    source = f"From {file}." if len(shown) <= MOST_ROWS else f"The first {MOST_ROWS} rows. {file} has all."
    table: list[Block] = [table_block(shown.head(MOST_ROWS)), Paragraph(source, "note")]
    return [Folded(result.caption, table)] if result.folded else [Heading(result.caption, 3), *table]


def table_block(table: pd.DataFrame) -> Table:
    columns = [str(column).replace("_", " ") for column in table.columns]
    return Table(columns, [list(map(as_shown, row)) for row in table.itertuples(index=False)])


def as_shown(value: object) -> str:
    """Three decimals; one from 100 up, and two figures for a number too small for three."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.0005 else f"{value:,.{3 if abs(value) < 100 else 1}f}"
    return str(value)


PARTS = ".parts"
"""The measurements of each study, cell and seed. It also marks the folder as a study's."""


@dataclass(frozen=True)
class Section:
    """One study's part of the results."""

    name: str
    study: Study
    measured: Tables
    findings: Sequence[Finding]

    @property
    def results(self) -> dict[str, pd.DataFrame]:
        return {found.name: found.table for found in self.findings if isinstance(found, Result)}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {**self.measured, **self.results}


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Refuse a folder that holds anything but a study, and keep other studies out of it."""
    if folder.exists() and not (folder / PARTS).is_dir() and (folder.is_file() or any(folder.iterdir())):
        raise EexitError(f"--out {folder} is neither empty nor a study's folder. Name a new folder.")
    (folder / PARTS).mkdir(parents=True, exist_ok=True)
    with sole_writer(folder):
        for stale in leftovers(folder):
            stale.unlink()
        yield


def describe_cells(sources: Mapping[str, Source]) -> pd.DataFrame:
    described = {}
    for name, source in sources.items():
        cell, shape = source.cell, source.shape
        described[name] = {
            "task": cell.task or name,
            "model": cell.model_name or (cell.model and cell.model.backbone) or "",
            "roles": cell.roles,
            "exits": len(shape.depths),
            "labels": shape.n_labels,
        } | {f"{role}_rows": shape.rows.get(role, 0) for role in ROLES}
    return pd.DataFrame.from_dict(described, orient="index").rename_axis("cell")


def write_results(
    folder: Path, config: StudyConfig, sources: Mapping[str, Source], sections: Sequence[Section]
) -> None:
    cells = describe_cells(sources).reset_index()
    notices = [f"{name}: {notice}" for name, source in sources.items() for notice in source.notices]
    blocks = opening_blocks(config, cells, notices)
    write_csv(folder / "cells.csv", cells)
    for section in sections:
        for name, table in section.tables.items():
            write_csv(folder / section.name / f"{name}.csv", table)
        for plot in (found for found in section.findings if isinstance(found, Plot)):
            write_text(folder / section.name / f"{plot.name}.svg", plot.svg.decode())
        blocks += study_blocks(section.name, section.study, section.findings)
    options = config.model_dump(mode="json", exclude_defaults=True)
    write_text(folder / CONFIG, yaml.safe_dump(options, sort_keys=False, allow_unicode=True))
    write_text(folder / REPORT, render(config.title, blocks))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """A text that a spreadsheet would take for a formula gets an apostrophe before it."""
    safe = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        safe[column] = table[column].map(as_text)
    write_text(path, safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n"))


def as_text(value: object) -> object:
    return spreadsheet_text(value) if isinstance(value, str) else value
