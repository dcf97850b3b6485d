"""Checks on the values in a user's logits, which must pass before anything is certified."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs
from eexit.errors import EexitError
from eexit.run.logits import BinaryLogits

SUM_TOLERANCE = 0.02
"""Wide enough for probabilities that were rounded to bfloat16."""
HASHED_VALUES = 512
LEAST_ROWS = 9
"""With fewer, logits may lie between 0 and 1 by chance."""


def screen(outputs: Mapping[str, ExitOutputs], refuse_repeats: bool = True) -> None:
    """Refuse NaN, probabilities in place of logits, and calibration rows that are another role's again."""
    for rows in outputs.values():
        refuse_probabilities(rows)
    calibration = outputs["calibration"]
    for role in ("train", "design") if refuse_repeats else ():
        if role in outputs and same_rows(outputs[role], calibration):
            raise EexitError(
                f"{outputs[role].name} is the same as {calibration.name}, wholly or mostly. Rows that "
                f"make the choices cannot also calibrate them. Give other {role} rows, or none."
            )


def looks_like_probabilities(logits: Tensor) -> Tensor:
    """[exits] bool: in every row the values are at least 0 and add up to 1."""
    return (logits.amin((0, 2)) >= 0) & (
        (logits.sum(-1, dtype=torch.float32) - 1).abs() <= SUM_TOLERANCE
    ).all(0)


def within_unit_interval(logits: Tensor) -> Tensor:
    """[exits] bool: every value is from 0 to 1, as after a sigmoid."""
    return (logits.amin((0, 2)) >= 0) & (logits.amax((0, 2)) <= 1)


def refuse_probabilities(outputs: ExitOutputs) -> None:
    one_column = isinstance(outputs.logits, BinaryLogits)
    softmax, sigmoid = torch.ones(2, outputs.n_exits, dtype=torch.bool)
    for chunk in outputs:  # Iterating also checks every row for NaN.
        if softmax.any() or sigmoid.any():
            softmax &= looks_like_probabilities(chunk.logits)
            sigmoid &= within_unit_interval(chunk.logits.diff() if one_column else chunk.logits)
    if softmax.any():
        where = "" if softmax.all() else f" at exit {int(softmax.nonzero()[0]) + 1}"
        raise EexitError(
            f"{outputs.name} holds probabilities{where}: every row is at least 0 and adds up to 1. "
            "Pass logits, or the logarithm of the probabilities."
        )
    if sigmoid.all() and len(outputs) >= LEAST_ROWS:
        raise EexitError(
            f"{outputs.name} seems to hold probabilities: every value is from 0 to 1. Pass the logits from "
            "before the sigmoid. If these are logits, subtract 1 from all of them."
        )


def row_hashes(chunk: Chunk) -> Tensor:
    values = chunk.logits.flatten(1)
    sample = values[:, :: max(1, values.shape[1] // HASHED_VALUES)].float().numpy()
    return torch.tensor(
        [hash((row.tobytes(), label)) for row, label in zip(sample, chunk.labels.tolist(), strict=True)]
    )


def same_rows(first: ExitOutputs, second: ExitOutputs, among: Tensor | slice = slice(None)) -> bool:
    """Whether the roles are equal, or one is mostly a copy of rows of the other, in any order.

    Saturated or coarse logits tie by chance, so only rows that are unique within their own role count.
    `among` limits the first role to the rows that are not already known to be repeats.
    """
    hashes = [first.gather(row_hashes)[among], second.gather(row_hashes)]
    singles = [values[counts == 1] for values, counts in (each.unique(return_counts=True) for each in hashes)]
    shared = int(torch.isin(singles[0], singles[1]).sum())
    return torch.equal(hashes[0], hashes[1]) or shared > min(map(len, hashes)) / 2


def logit_keys(outputs: ExitOutputs) -> Tensor | None:
    """Hashes that stand in for the rows' inputs. None if the logits are so coarse that rows tie by chance."""
    first = next(iter(outputs)).logits
    distinct = first.flatten(1).unique(dim=0)
    fine = len(distinct.unique()) >= max(LEAST_ROWS, min(distinct.numel() / 4, 1000))
    return outputs.gather(row_hashes) if fine and first[0].numel() > 2 else None
