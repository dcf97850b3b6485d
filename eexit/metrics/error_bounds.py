"""Bounds on the error of the routed predictor's label, and the paper's results on each role."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from eexit.bounds import published
from eexit.bounds.results import Complexity, Observed, PublishedResult, as_published
from eexit.bounds.valid import clopper_pearson
from eexit.conformal.outputs import LEAKED, MAIN, SECOND, ExitOutputs, same_rows
from eexit.methods.base import Rule
from eexit.metrics.routed import row_figures
from eexit.records import Bound

LOSS = "0-1 error of the best label"
ANSWERED = "clopper_pearson_answered"
IN_CERTIFICATE = ("equation_2", "equation_8")
FITTED = "These rows fitted the weights. A network that memorises random labels would get a small value too."
CALIBRATED = "These rows set the predictor's threshold, so they are not held out from it."
REUSED = "All or most of these rows are also rows of a role that shaped the predictor."
POLICY_FIELDS = ("schedule", "budget", "on_empty", "threshold", "policy", "fresh_draws")


class Sample(NamedTuple):
    """Where some rows stopped, and whether their labels were wrong."""

    exits: Tensor
    wrong: Tensor
    answered: Tensor
    leaked: int = 0
    """Further rows, whose inputs fitted the model. They count as errors, at whichever exit is bounded."""

    def tally(self, exit_index: int | None) -> tuple[int, int]:
        """The rows that stop at this exit, or all rows, and their errors."""
        wrong = self.wrong if exit_index is None else self.wrong[self.exits == exit_index]
        return len(wrong) + self.leaked, int(wrong.sum()) + self.leaked


@dataclass(frozen=True)
class Routed:
    """How the predictor did on a role."""

    role: str
    samples: tuple[Sample, ...]
    """One for each reading of the repeated inputs, the main one first."""
    choices: int = 1
    """How many predictors, all fixed without these rows, they chose among."""
    doubt: str | None = None
    """Why no bound holds on these rows."""

    def upper_bound(self, exit_index: int | None, delta: float) -> tuple[float, int, int]:
        """The largest of the samples' bounds, with its rows and their errors."""
        tallies = [sample.tally(exit_index) for sample in self.samples]
        return max((clopper_pearson(errors, n, delta / self.choices), n, errors) for n, errors in tallies)

    def among_answered(self) -> "Routed":
        """The same for the answered rows alone."""
        samples = (
            Sample(exits[answered], wrong[answered], answered[answered], leaked)
            for exits, wrong, answered, leaked in self.samples
        )
        return replace(self, samples=tuple(samples))

    def proven(self, delta: float) -> float | str:
        return self.doubt or self.upper_bound(None, delta)[0]


def fresh_rows(keys: Tensor, used: list[Tensor]) -> Tensor:
    first = torch.zeros(len(keys), dtype=torch.bool)
    first[np.unique(keys.numpy(), return_index=True)[1]] = True
    return first & ~torch.isin(keys, torch.cat([keys[:0], *used]))


def route_role(
    role: str, rule: Rule, outputs: Mapping[str, ExitOutputs], keys: Mapping[str, Tensor], choices: int | None
) -> Routed:
    """`choices` is how many predictors the calibration rows chose among, or None if there is no such list."""
    rows, earlier = outputs[role], [other for other in keys if other not in (role, "test")]
    figures = row_figures(rule, rows, own=False)
    parts = (figures["exit"].long(), 1 - figures["accuracy"].long(), figures["answered"].bool())
    main, leaked = rows.marked(MAIN), rows.marked(LEAKED)
    if rows.marks is None:
        second = fresh_rows(rows.rows.keys, [keys[other] for other in earlier])
    else:
        second = rows.marked(SECOND) & ~leaked if rows.marked(SECOND).any() else main
    samples = tuple(
        Sample(parts[0][kept], parts[1][kept], parts[2][kept], further)
        for kept, further in ((main, 0), (second, int(leaked.sum())))
    )
    routed = Routed(role, samples)
    if role == "train":
        return replace(routed, doubt=FITTED)
    if role == "calibration" and choices is None:
        return replace(routed, doubt=CALIBRATED)
    copied = rows.marks is None and any(
        same_rows(rows, outputs[name], second) for name in earlier if name in outputs
    )
    if copied or second.sum() <= leaked.sum():
        return replace(routed, doubt=REUSED)
    return replace(routed, choices=choices or 1) if role == "calibration" else routed


def describe_policy(rule: Rule) -> dict[str, Any]:
    """For the reader. The whole rule is in rule.json, which the certificate fingerprints."""
    stored = rule.model_dump(mode="json")
    stored |= stored.get("rule", {})
    return {"rule": rule.name} | {name: stored[name] for name in POLICY_FIELDS if name in stored}


def binomial_bounds(routed: Routed, rule: Rule, depths: tuple[int, ...], delta: float) -> list[Bound]:
    """One on all rows, one for each exit that rows reach, and one on the answered rows if there are any.

    The scheduled exits share one delta.
    """

    def bound(
        name: str, exit_index: int | None, level: float, rows: Routed = routed, loss: str = LOSS
    ) -> Bound:
        value, n, errors = rows.upper_bound(exit_index, level)
        return Bound(
            name=name,
            role=routed.role,
            value=value,
            certified=True,
            loss=loss,
            exit=None if exit_index is None else depths[exit_index],
            rows=n,
            delta=level,
            policy=policy,
            details={"errors": errors, "candidates": routed.choices},
        )

    policy, each = describe_policy(rule), delta / len(rule.schedule)
    reached = routed.samples[0].exits.unique().tolist()
    bounds = [
        bound("clopper_pearson", None, delta),
        *(bound("clopper_pearson_at_exit", at, each) for at in reached),
    ]
    if rule.abstains and routed.samples[0].answered.any():
        bounds.append(bound(ANSWERED, None, delta, routed.among_answered(), f"{LOSS}, on the answered rows"))
    return bounds


def observe(routed: Routed, rule: Rule, depths: tuple[int, ...], n: int, delta: float) -> Observed:
    main = routed.samples[0]
    counts = main.exits.bincount(minlength=len(depths))[list(rule.schedule)]
    scheduled, error = [depths[index] for index in rule.schedule], float(main.wrong.double().mean())
    return Observed(routed.role, scheduled, counts, error, n, routed.proven(delta))


def as_bound(result: PublishedResult, seen: Observed, rule: Rule, delta: float) -> Bound:
    return Bound(
        name=result.name,
        role=result.role,
        value=min(1.0, seen.error + result.term),
        certified=result.certified,
        reason=result.reason,
        loss=LOSS,
        rows=seen.n,
        delta=delta,
        policy=describe_policy(rule),
        details={"error": seen.error},
    )


def scheduled(model: Complexity, rule: Rule, role: str) -> Complexity:
    """The figures of the exits that the rule reads. Rademacher complexities are those of the train rows."""
    kls, rademacher = (
        values and [values[index] for index in rule.schedule] for values in (model.kls, model.rademacher)
    )
    return replace(model, kls=kls, rademacher=rademacher if role == "train" else None)


def summarise(seen: Mapping[str, Observed], results: list[PublishedResult]) -> dict[str, Any]:
    """The contents of published.json."""
    roles = {
        role: {"rows": rows.n, "measured_rows": int(rows.counts.sum()), "error": rows.error}
        for role, rows in seen.items()
    }
    listed = [asdict(result) for result in results]
    if not {"train", "test"} <= seen.keys():
        return {"roles": roles, "results": listed}
    gap = published.observed_gap(seen["test"].error, seen["train"].error)
    listed = [result | {"tightness": published.tightness(result["term"], gap)} for result in listed]
    return {"roles": roles, "observed_gap": gap, "results": listed}


def bound_errors(
    rule: Rule,
    outputs: Mapping[str, ExitOutputs],
    keys: Mapping[str, Tensor],
    choices: int | None,
    model: Complexity,
    delta: float,
) -> tuple[list[Bound], dict[str, Any]]:
    """The certificate's bounds, and published.json. `keys` has all of each role's rows."""
    depths, seen, bounds, results = outputs["calibration"].costs.depths, {}, [], []
    for role in (role for role in ("test", "calibration", "train") if role in outputs):
        routed = route_role(role, rule, outputs, keys, choices)
        seen[role] = observe(routed, rule, depths, len(keys[role]), delta)
        found = as_published(seen[role], scheduled(model, rule, role), delta)
        bounds += [] if routed.doubt else binomial_bounds(routed, rule, depths, delta)
        bounds += [as_bound(one, seen[role], rule, delta) for one in found if one.name in IN_CERTIFICATE]
        results += found
    return bounds, summarise(seen, results)
