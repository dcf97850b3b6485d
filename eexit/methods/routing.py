"""Drive a rule over logits that are already computed."""

import torch
from torch import Tensor

from eexit.conformal.outputs import Rows
from eexit.methods.base import Decisions, Rule, State, select

__all__ = ["Decisions", "route"]


def route(rule: Rule, logits: Tensor, rows: Rows, scored: bool = False) -> Decisions:
    """What the live predictor would return for these logits [rows, exits, labels].

    `scored` adds each row's score, and whether it is answered.
    """
    state, alive = rule.start(rows), torch.arange(len(rows))
    answers, notes = [], []
    for position, exit_index in enumerate(rule.schedule):
        own = logits[:, exit_index].index_select(0, alive)
        strangeness = None if rows.strangeness is None else rows.strangeness[alive, exit_index]
        state, stop = rule.advance(state, position, own, strangeness)
        if len(alive) and not stop.any():
            continue
        stopped, where = select(state, stop), alive[stop]
        answer = rule.answer(stopped)
        answers.append(vars(answer) | {"exit": torch.full_like(where, exit_index), "row": where})
        if scored:
            probabilities = rule.probabilities(stopped, position, own[stop])
            answers[-1]["score"] = probabilities.gather(1, answer.label[:, None])[:, 0]
            answers[-1] |= rule.verdicts(stopped, answer)
        notes.append(rule.notes(stopped))
        state, alive = select(state, ~stop), alive[~stop]
        if not len(alive):
            break
    joined = join(answers)
    order = joined.pop("row").argsort()
    return Decisions(**select(joined, order), notes=select(join(notes), order))


def join(parts: list[State]) -> State:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
