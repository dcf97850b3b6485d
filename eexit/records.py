"""The typed records that every layer shares: claims, bounds and results. It needs no torch."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """Plain, unchanging data that a run folder stores as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def __getitem__(self, name: str) -> Any:
        """A field by its name, as in the JSON file."""
        if name not in type(self).model_fields:
            raise KeyError(name)
        return getattr(self, name)


class CoverageFloor(Record):
    """With probability 1 - delta over the calibration rows, coverage is at least each floor."""

    delta: float
    beta: float
    dkw: float


class Claim(Record):
    """The statistical part of a certificate."""

    method: str
    certified: bool
    statement: str
    assumptions: tuple[str, ...]
    alpha: float
    n_calibration: int
    rank: int | None = None
    threshold: float | None = None
    coverage_floor: CoverageFloor | None = None
    warnings: tuple[str, ...] = ()
    details: dict[str, Any] = {}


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


class Results(dict[str, Any]):
    """Results that eexit reads as typed attributes, and that callers may read and store as a plain dict.

    An attribute that a result lacks is None.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle needs no eexit, so `torch.load` takes it as it takes a dict."""
        return OrderedDict, (), None, None, iter(self.items())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in type(self).__annotations__:
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            return self.get(name)


class Metrics(Results):
    """What was measured on the test rows. docs/reference/formats.md explains each figure."""

    n_test: int
    """With no test rows, this is the only figure."""
    coverage: float
    set_size: float
    singleton_rate: float
    empty_rate: float
    accuracy: float
    accuracy_by_exit: list[float]
    score_ece: float | None
    answered_rate: float | None
    answered_error: float | None
    """None if no row is answered."""
    out_of_scope_rate: float | None
    strange: dict[str, float] | None
    """What became of the user's examples of strange rows."""
    undercovered: list[dict[str, Any]] | None
    """The labels that fall far short of the promise. Under the error promise, on their answered rows."""
    expected_depth: float
    depth_fraction: float
    flops_fraction: float
    exit_entropy: float
    exit_depths: list[int]
    exit_counts: list[int]
    first_pass_flops: float | None
    """Where the first exit ends a cheap pass over the model: that pass's share of the full model's FLOPs."""
    agreement: float
    """For a run that follows a reference model. Its `accuracy` is on the `n_labelled` rows with labels."""
    classes: dict[str, dict[str, float]]
    n_labelled: int
    reference_accuracy: float
    milliseconds: dict[str, float] | None
    exchangeability: dict[str, Any] | None
    groups: dict[str, dict[str, float]] | None
    engines: dict[str, dict[str, Any]] | None
    """The same figures for each further engine."""
    by_position: dict[str, dict[str, Any]] | None
    """For a language model."""
    overlap: dict[str, int] | None
    """From `evaluate`: how many of the rows the run has in each of its other roles."""


class Diagnostics(Results):
    """Figures about a run's rule that certify nothing."""

    test: dict[str, list[dict[str, Any]]] | None
    """The test rows by label, exit and set size."""
    answers: dict[str, Any] | None
    """The test rows by score, and their commonest confusions."""
    theorem_2: dict[str, Any] | None
    budgets: list[dict[str, float]] | None
    frontier: dict[str, Any] | None
    single_exits: dict[str, Any] | None
    answer_curves: dict[str, list[dict[str, float]]] | None
    """The share of test rows answered, and their error, over all thresholds."""
