"""certificate.json: a claim about one exact predictor."""

import re
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from eexit.methods.base import Claim, Record
from eexit.run.sealing import FORMAT_VERSION


class Bound(Record):
    """An upper bound on an error rate. It lapses when the policy or the predictor changes."""

    name: str
    role: str
    value: float
    certified: bool
    reason: str | None = None
    """Why it is not certified."""
    loss: str
    exit: int | None = None
    """If given, the bound is on the rows that stop after this many blocks."""
    rows: int
    delta: float
    """The chance that this one bound fails."""
    policy: dict[str, Any]
    details: dict[str, Any] = Field(default_factory=dict)


class EngineClaim(Claim):
    """A claim about the logits of one engine, in one precision, on one kind of device."""

    engine: str
    """What computed the calibrated logits; "external" for a logits file."""
    precision: str
    device: str = "cpu"
    rounding: float = 0.0
    """The served threshold is raised to allow for logits that move by this much."""

    @field_validator("engine")
    @classmethod
    def known_name(cls, engine: str) -> str:
        return "eager" if engine == "torch" else engine

    @property
    def key(self) -> str:
        return engine_key(self.engine, self.device)


def engine_key(engine: str, device: str) -> str:
    return f"{engine}@{device}"


SAME_SOURCE = "New rows from the same source as the calibration rows."
NARROWED = re.compile(r"(A row here is|This is for inputs).*")
"""How a statement of format 1 names its population."""


class Scope(Record):
    """The rows that a certificate is about, and what was noticed in the data."""

    population: str = SAME_SOURCE
    overlap: dict[str, int] = Field(default_factory=dict)
    """Under a name such as "calibration_in_train", how many rows of one role had an input of another."""
    notices: tuple[str, ...] = ()
    """What was noticed while the data was read and dealt."""
    model_warnings: tuple[str, ...] = ()
    data_warnings: tuple[str, ...] = ()
    """Reasons to doubt an assumption, in the checkpoint and in the data. Both are among `warnings` too."""
    repeats: Literal["unknown", "traffic", "copies"] = "unknown"
    """What the user said that repeated inputs are."""
    reserved: tuple[float, int] | None = None
    """The share of all inputs that was kept out of the train and design roles, and the seed that picked
    it.
    """
    cluster_column: str | None = None
    """If set, the calibration rows are one of each cluster."""
    fitted_cluster_column: str | None = None
    """The column of the train and design rows' clusters, which the run stores."""

    @property
    def scope(self) -> "Scope":
        """These fields alone."""
        return Scope(**{name: getattr(self, name) for name in Scope.model_fields})

    def narrowing(self, claim: Claim) -> Claim:
        """The claim with the warnings about the data, and with the population at the end of its statement."""
        narrowed = claim.certified and self.population != SAME_SOURCE
        statement = f"{claim.statement} {self.population}" if narrowed else claim.statement
        return claim.model_copy(
            update={
                "statement": statement,
                "warnings": claim.warnings + self.model_warnings + self.data_warnings,
            }
        )


class Certificate(Scope, EngineClaim):
    format_version: int = FORMAT_VERSION
    engines: tuple[EngineClaim, ...] = ()
    """The same method on the same calibration rows, in other arithmetic. The bounds do not extend to them."""
    frozen_backbone: bool = False
    """Whether `fit` wrote this run and left its backbone as it found it."""
    bounds: tuple[Bound, ...] = ()
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """SHA-256 of each file that defines the predictor, and under "certificate" of all other fields."""

    @model_validator(mode="before")
    @classmethod
    def from_format_1(cls, stored: Any) -> Any:
        """Format 1 had the population only in the statement, and one cluster column."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        narrowed = NARROWED.search(stored["statement"])
        population = narrowed.group() if narrowed else SAME_SOURCE
        return {"population": population, "fitted_cluster_column": stored.get("cluster_column")} | stored
