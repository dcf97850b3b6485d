"""The out-of-scope test: limits on how unlike the train rows a row may be, fixed on the design role.

The model measures a row's strangeness at each exit. Calibration sees the rule with the test in place, and
only bounds how many ordinary rows it flags.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from eexit.bounds.valid import clopper_pearson
from eexit.conformal.outputs import ExitOutputs
from eexit.errors import EexitError
from eexit.records import Claim, Record

HELD_PER_FLAGGED, MOST_HELD = 5, 0.5
"""The test is weak at early exits, so this many times as many ordinary rows are held back as are flagged."""
STRANGENESS_ROUNDING = 0.1
"""As a share of the logits' rounding. Strangeness is a cosine, on about a tenth of their scale."""
LAPSES = (
    "Strange rows are outside the promise, which lapses as they enter the traffic. The out-of-scope test "
    "catches only some of them: how many can be measured on examples, and is never guaranteed."
)
NOT_MEASURED = (
    "The out-of-scope test needs each row's strangeness, which a model fitted with that test gives. "
    "In a logits file it is ROLE_strangeness, for every role."
)


class ScopeTest(Record):
    """Both limits have an entry for each of the model's exits."""

    flag_above: tuple[float, ...]
    """A row that stops with more strangeness than this is not answered."""
    hold_above: tuple[float, ...] = ()
    """A row with more than this does not leave early. With none, the test changes no row's exit."""

    @classmethod
    def on_design(cls, design: ExitOutputs, flag_rate: float, schedule: Sequence[int], holds: bool) -> Self:
        """Limits that flag about `flag_rate` of the design rows.

        If rows are not held, any scheduled exit may flag them, so the exits share that rate.
        """
        strangeness = strangeness_of(design)
        allowed = math.floor(flag_rate * (len(design) + 1)) - 1
        if holds:
            held = math.floor(min(MOST_HELD, HELD_PER_FLAGGED * flag_rate) * len(design))
            return cls(
                flag_above=limits(strangeness, allowed), hold_above=limits(strangeness, max(allowed, held))
            )
        places = strangeness[:, list(schedule)].argsort(0, descending=True).argsort(0).amin(1)
        return cls(flag_above=limits(strangeness, int(places.sort().values[max(0, allowed)])))

    def applied(
        self, exit_index: int, strangeness: Tensor, stop: Tensor, final: bool
    ) -> tuple[Tensor, Tensor]:
        """Which rows are flagged at this exit, and which of those that would stop may do so."""
        flagged = ~(strangeness <= self.flag_above[exit_index])  # NaN is strange too.
        if self.hold_above and not final:
            stop = stop & (strangeness <= self.hold_above[exit_index])
        return flagged, stop

    def can_flag(self, outputs: ExitOutputs, exits: Sequence[int], rounding: float) -> Tensor:
        """[rows] bool: whether some threshold or rounding would flag the row. `exits` are those in use."""
        flagging = list(exits[-1:] if self.hold_above else exits)
        safe = torch.tensor(self.flag_above) - rounding * STRANGENESS_ROUNDING
        return ~(strangeness_of(outputs) <= safe)[:, flagging].all(1)

    def flag_bound(
        self, calibration: ExitOutputs, exits: Sequence[int], delta: float, rounding: float
    ) -> float:
        """With probability 1 - delta, the most ordinary rows that are flagged, in any of the samples.

        It counts every row that could be flagged, since the same rows choose the threshold.
        """
        bounds = []
        for sample in filter(None, [calibration.main, calibration.second]):
            flagged = self.can_flag(sample, exits, rounding)
            flagged = flagged if sample.leaked is None else flagged | sample.leaked
            bounds.append(clopper_pearson(int(flagged.sum()), len(sample), delta))
        return max(bounds)

    def added_to(
        self, claim: Claim, calibration: ExitOutputs, exits: Sequence[int], delta: float, rounding: float
    ) -> Claim:
        """The claim with the bound on the flag rate, which has its own chance of failing."""
        bound = math.ceil(1000 * self.flag_bound(calibration, exits, delta, rounding)) / 1000
        details = claim.details | {"out_of_scope": {"flag_rate_bound": bound, "delta": delta}}
        assumptions = (*claim.assumptions, LAPSES) if claim.certified else ()
        return claim.model_copy(update={"details": details, "assumptions": assumptions})


def strangeness_of(outputs: ExitOutputs) -> Tensor:
    if outputs.rows.strangeness is None:
        raise EexitError(f"{outputs.name} came without strangeness. {NOT_MEASURED}")
    return outputs.rows.strangeness


def limits(strangeness: Tensor, allowed: int) -> tuple[float, ...]:
    """For each exit, a limit that at most `allowed` rows exceed.

    It lies midway between two rows, so that rounding moves no input across it, however common.
    """
    found = []
    for column in strangeness.float().T:
        inside = column.sort(descending=True).values[min(max(0, allowed), len(column) - 1)]
        outside = column[column > inside]
        spread = (inside - column.median()).clamp(min=0.01)
        found.append(float((inside + outside.min()) / 2 if len(outside) else inside + spread / 4))
    return tuple(found)
