"""A study's cells: each seed's exit outputs and role draws, from a logits file or a simulation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from eexit.bounds.results import Complexity
from eexit.config import find_config
from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.files import fingerprint_file, fingerprint_value
from eexit.models import ModelSettings
from eexit.models.outputs import on_disk
from eexit.run.logits import read_outputs, screen
from eexit.study.options import Count, Options, merged, read_yaml
from eexit.training.settings import TrainingSettings

RoleMode = Literal["redrawn", "subsampled", "fixed"]


@dataclass(frozen=True)
class Shape:
    """What is known of a cell before anything is trained."""

    rows: Mapping[str, int]
    """By role. Only calibration and test are always there."""
    depths: tuple[int, ...]
    n_labels: int
    has_groups: bool


@dataclass(frozen=True)
class Draw:
    """Disjoint rows for the two roles. The calibration rows are in random order, so their prefixes nest."""

    number: int
    seed: int
    """For the draws of a randomised method."""
    calibration: ExitOutputs
    test: ExitOutputs


@dataclass(frozen=True)
class SeedOutputs:
    """All that a study sees of one cell and seed."""

    seed: int
    outputs: Mapping[str, ExitOutputs]
    """By role, as the cell divides them. Those of the train role may be a sample, or absent."""
    roles: RoleMode = "redrawn"
    n_train: int | None = None
    complexity: Complexity | None = None

    @property
    def n_exits(self) -> int:
        return self.outputs["calibration"].n_exits

    @cached_property
    def design(self) -> ExitOutputs | None:
        """The design role, quick to read many times."""
        return joined([self.outputs["design"]]) if "design" in self.outputs else None

    @cached_property
    def pool(self) -> ExitOutputs:
        """The calibration rows, then the test rows."""
        return joined([self.outputs["calibration"], self.outputs["test"]])

    def draws(
        self, count: int, calibration_rows: int | None = None, test_rows: int | None = None
    ) -> Iterator[Draw]:
        """Each depends on the seed and its number alone, so studies pair up and seeds are independent."""
        n_calibration = len(self.outputs["calibration"])
        for number in range(1 if self.roles == "fixed" else count):
            generator, order = np.random.default_rng([self.seed, number]), np.arange(len(self.pool))
            generator.shuffle(order[: {"fixed": 0, "subsampled": n_calibration, "redrawn": None}[self.roles]])
            calibration, test = torch.from_numpy(order).tensor_split([n_calibration])
            yield Draw(
                number,
                int(generator.integers(2**62)),
                take(self.pool, calibration[:calibration_rows]),
                take(self.pool, test[:test_rows]),
            )


@dataclass(frozen=True)
class LogitsView:
    """Some rows and exits of logits, which are copied only a chunk at a time."""

    logits: Tensor
    rows: Tensor
    exits: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.exits), self.logits.shape[2]

    def split(self, rows: int, /) -> Iterator[Tensor]:
        for part in self.rows.split(rows):
            logits = self.logits.index_select(0, part)
            yield logits if len(self.exits) == logits.shape[1] else logits.index_select(1, self.exits)


def joined(parts: Sequence[ExitOutputs]) -> ExitOutputs:
    """The rows of several roles as one float32 array that the system can page out."""
    first, filled = parts[0], 0
    logits = on_disk((sum(map(len, parts)), first.n_exits, first.n_labels))
    for chunk in chain.from_iterable(parts):
        logits[filled : filled + len(chunk.labels)] = chunk.logits
        filled += len(chunk.labels)
    grouped = all(part.rows.groups is not None for part in parts)
    groups = [group for part in parts for group in part.rows.groups or ()] if grouped else None
    costs = replace(
        first.costs,
        backbone=torch.cat([part.costs.backbone.expand(len(part), -1) for part in parts]),
        full=torch.cat([part.costs.full.expand(len(part)) for part in parts]),
    )
    return replace(
        first,
        logits=LogitsView(logits, torch.arange(filled), torch.arange(first.n_exits)),
        labels=torch.cat([part.labels for part in parts]),
        rows=Rows(torch.cat([part.rows.keys for part in parts]), groups),
        costs=costs,
    )


def take(outputs: ExitOutputs, rows: Tensor) -> ExitOutputs:
    """Some rows of a pool or a draw."""
    assert isinstance(outputs.logits, LogitsView)
    groups = outputs.rows.groups and [outputs.rows.groups[row] for row in rows.tolist()]
    return replace(
        outputs,
        logits=replace(outputs.logits, rows=outputs.logits.rows[rows]),
        labels=outputs.labels[rows],
        rows=Rows(outputs.rows.keys[rows], groups),
        costs=outputs.costs[rows],
    )


def at_exits(outputs: ExitOutputs, exits: Sequence[int]) -> ExitOutputs:
    """A pool, draw or design role as if the model had only these exits, numbered from 0."""
    assert isinstance(outputs.logits, LogitsView)
    logits = replace(outputs.logits, exits=outputs.logits.exits[list(exits)])
    return replace(outputs, logits=logits, costs=costs_at(outputs.costs, list(exits)))


def costs_at(costs: Costs, exits: list[int]) -> Costs:
    return replace(
        costs,
        depths=tuple(costs.depths[index] for index in exits),
        backbone=costs.backbone[:, exits],
        heads=costs.heads[exits],
        row_heads=None if costs.row_heads is None else costs.row_heads[:, exits],
        latency=costs.latency and costs_at(costs.latency, exits),
    )


GROUPS = {"easy": (0.45, 5.0), "medium": (0.4, 3.5), "hard": (0.15, 2.0)}
"""Each group's share of the rows, and the lead of its true label's logit at the last exit."""
FIRST_LEAD = 0.4
"""The lead before the first block, as a share of the last exit's."""
EXIT_NOISE = 0.5
MOST_LOGITS = 2**26


class Simulation(Options):
    """Independent rows from three groups. Every seed draws its own."""

    exits: Count = 12
    labels: Annotated[int, Field(ge=2)] = 10
    design_rows: Count = 500
    calibration_rows: Count = 1000
    test_rows: Count = 2000

    @property
    def rows(self) -> dict[str, int]:
        return {"design": self.design_rows, "calibration": self.calibration_rows, "test": self.test_rows}

    def model_post_init(self, context: object) -> None:
        if (size := sum(self.rows.values()) * self.exits * self.labels) > MOST_LOGITS:
            raise EexitError(f"It would hold {size:,} logits, over the limit of {MOST_LOGITS:,}.")

    def outputs(self, seed: int) -> dict[str, ExitOutputs]:
        generator = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
        return {role: self.role(role, rows, generator) for role, rows in self.rows.items()}

    def role(self, name: str, n: int, generator: np.random.Generator) -> ExitOutputs:
        """A row's noise is shared by its exits, and each exit adds some of its own."""
        shares, leads = np.array(list(GROUPS.values())).T
        groups, labels = generator.choice(len(GROUPS), n, p=shares), generator.integers(self.labels, size=n)
        logits = EXIT_NOISE * generator.standard_normal((n, self.exits, self.labels), dtype=np.float32)
        logits += generator.standard_normal((n, 1, self.labels), dtype=np.float32)
        logits[np.arange(n), :, labels] += (
            leads[groups, None] * np.linspace(FIRST_LEAD, 1, self.exits + 1)[1:]
        )
        rows = Rows(torch.from_numpy(generator.integers(2**63, size=n)), np.array([*GROUPS])[groups].tolist())
        costs = Costs.cumulative(range(1, self.exits + 1))
        return ExitOutputs(
            f"The {name} rows", torch.from_numpy(logits), torch.from_numpy(labels), rows, costs
        )


FIT_GROUPS = ("data", "model", "training", "trainer")


class Cell(Options):
    """docs/research/studies.md describes the options."""

    task: str = ""
    model_name: str = ""
    roles: RoleMode = "redrawn"
    data: DataSettings | None = None
    model: ModelSettings | None = None
    training: TrainingSettings | None = None
    trainer: dict[str, bool | int | float | str | list[int]] = Field(default={})
    train_sample: Count = 10_000
    logits: Path | list[Path] | None = None
    simulation: Simulation | None = None

    @model_validator(mode="before")
    @classmethod
    def with_recipes(cls, options: Any) -> Any:
        """`recipes` names configs of `eexit fit`. They apply in order, and the cell's own options last."""
        if not isinstance(options, Mapping):
            return options
        own, shipped = dict(options), dict[str, Any]()
        recipes = own.pop("recipes", [])
        for name in recipes if isinstance(recipes, list) else [recipes]:
            recipe = read_yaml(Path(find_config(str(name))))
            shipped = merged(shipped, {group: recipe[group] for group in FIT_GROUPS if group in recipe})
        return merged(shipped, own)

    def model_post_init(self, context: object) -> None:
        trained = any(getattr(self, group) for group in FIT_GROUPS)
        if trained + bool(self.logits) + bool(self.simulation) != 1 or trained != bool(
            self.data and self.model
        ):
            raise EexitError("A cell needs exactly one of these: data and model, logits, or simulation.")


@dataclass(frozen=True)
class Source(ABC):
    """A cell whose inputs have been checked."""

    cell: Cell
    shape: Shape
    notices: tuple[str, ...] = field(default=(), kw_only=True)

    @abstractmethod
    def identity(self, seed: int) -> str:
        """A hash of all that this seed's outputs depend on."""

    @abstractmethod
    def prepare(self, seed: int) -> Callable[[], SeedOutputs]:
        """Do the slow work, unless it is cached. Gives a function that loads the result in any process."""


@dataclass(frozen=True)
class Simulated(Source):
    simulation: Simulation

    def identity(self, seed: int) -> str:
        return fingerprint_value(self.simulation.model_dump())

    def prepare(self, seed: int) -> Callable[[], SeedOutputs]:
        return partial(self.heads, seed)

    def heads(self, seed: int) -> SeedOutputs:
        return SeedOutputs(seed, self.simulation.outputs(seed), self.cell.roles)


@dataclass(frozen=True)
class LogitsFiles(Source):
    paths: Mapping[int, Path]
    fingerprints: Mapping[Path, str]

    def identity(self, seed: int) -> str:
        return self.fingerprints[self.paths[seed]]

    def prepare(self, seed: int) -> Callable[[], SeedOutputs]:
        return partial(read_heads, self.paths[seed], seed, self.cell.roles)


def read_heads(
    path: Path, seed: int, roles: RoleMode, latency: Costs | None = None, **known: Any
) -> SeedOutputs:
    outputs = {role: rows.main for role, rows in read_outputs(path)[0].items()}
    timed = {
        role: replace(rows, costs=replace(rows.costs, latency=latency)) for role, rows in outputs.items()
    }
    return SeedOutputs(seed, timed, roles, **known)


def simulated(cell: Cell, simulation: Simulation) -> Source:
    depths = tuple(range(1, simulation.exits + 1))
    return Simulated(cell, Shape(simulation.rows, depths, simulation.labels, has_groups=True), simulation)


def logits_files(cell: Cell, folder: Path, seeds: Sequence[int]) -> Source:
    """One file for every seed, or one file a seed."""
    given = cell.logits if isinstance(cell.logits, list) else [cell.logits or Path()]
    paths = [folder / path.expanduser() for path in given]
    if len(paths) not in (1, len(seeds)):
        raise EexitError(f"logits lists {len(paths)} files for {len(seeds)} seeds. Give one, or one a seed.")
    shapes = [checked_shape(path) for path in paths]
    for path, shape in zip(paths, shapes, strict=True):
        if shape != shapes[0]:
            raise EexitError(f"{path} and {paths[0]} differ in their rows, exits or labels.")
    shared = "Every seed has the same logits, so its intervals leave out how training varies."
    return LogitsFiles(
        cell,
        shapes[0],
        {seed: paths[place % len(paths)] for place, seed in enumerate(seeds)},
        {path: fingerprint_file(path) for path in paths},
        notices=(shared,) if len(paths) < len(seeds) else (),
    )


def checked_shape(path: Path) -> Shape:
    outputs = {role: rows.main for role, rows in read_outputs(path)[0].items()}
    screen(outputs)
    if "test" not in outputs:
        raise EexitError(f"{path} has no test_logits, so there is nothing to measure on.")
    has_groups = all(rows.rows.groups is not None for role, rows in outputs.items() if role != "train")
    sizes, test = {role: len(rows) for role, rows in outputs.items()}, outputs["test"]
    return Shape(sizes, test.costs.depths, test.n_labels, has_groups)
