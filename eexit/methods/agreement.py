"""The promise of agreement: a row gets the label that a reference model would give it.

Each early exit has a gate, which gives a row a confidence. The row leaves at the first gate where that is
strictly above one threshold. A calibration row's score is its greatest confidence at a gate that disagrees
with the reference, so a row whose score is at most the threshold cannot leave with another label.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from scipy.optimize import minimize
from torch import Tensor

from eexit.conformal.outputs import Chunk, Costs, ExitOutputs, Rows
from eexit.conformal.ranks import high_probability_rank, order_statistic, rows_needed
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.methods.base import Answer, Rule, State, first_true
from eexit.methods.method import Method, with_probability
from eexit.records import Claim, Metrics, Record

LEAST_LOGIT = -1e4
"""Stands for -inf, which cannot be weighted."""


class Gate(Record):
    """Turns an exit's logits, and those of the exits before it, into a belief about the reference's label."""

    carry: float = 0.0
    """The weight of the previous gate's belief."""
    weight: float = 1.0
    offset: float = 0.0
    """The logarithm of the cost that leaving here saves. More doubt is accepted where more is saved."""
    own_head: bool = False
    """Whether it reads the reference's own head, in cheaper arithmetic or on fewer tokens."""

    def belief(self, previous: Tensor | None, logits: Tensor) -> Tensor:
        own = self.weight * logits.float().clamp(min=LEAST_LOGIT)
        return own if previous is None else own + self.carry * previous

    def confidence(self, belief: Tensor) -> Tensor:
        """[rows] float64: the log-odds of the best label, plus the offset."""
        best, label = belief.max(-1, keepdim=True)
        others = (belief - best).scatter(1, label, LEAST_LOGIT)
        second = others.amax(-1, keepdim=True)
        return self.offset - (second[:, 0] + (others - second).exp().sum(-1).log()).double()


def beliefs(gates: Sequence[Gate], schedule: Sequence[int], logits: Tensor) -> Iterator[tuple[Gate, Tensor]]:
    """Each gate with its belief [rows, labels], from logits [rows, exits, labels]."""
    belief = None
    for gate, exit_index in zip(gates, schedule, strict=False):
        belief = gate.belief(belief, logits[:, exit_index])
        yield gate, belief


class AgreementRule(Rule):
    name = "agreement"
    calibrated = ("threshold",)
    gives_sets = False
    follows_model = True
    sections = "eexit.report.agreement:AgreementSections"

    gates: tuple[Gate, ...]
    """One for each scheduled exit but the last."""
    threshold: float

    def start(self, rows: Rows) -> State:
        return {}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        if position == len(self.gates):
            return {"belief": logits.float()}, torch.ones_like(logits[:, 0], dtype=torch.bool)
        gate = self.gates[position]
        belief = gate.belief(state.get("belief"), logits)
        return {"belief": belief}, gate.confidence(belief) > self.threshold

    def answer(self, state: State) -> Answer:
        label = state["belief"].argmax(-1)
        sets = label[:, None] == torch.arange(state["belief"].shape[1])
        return Answer(sets, label, torch.zeros_like(label, dtype=torch.bool))

    def probabilities(self, state: State, position: int, logits: Tensor) -> Tensor:
        """The reference's own probabilities at its head, and before that the chances of its label."""
        at_head = position == len(self.gates) or self.gates[position].own_head
        return (logits if at_head else state["belief"]).softmax(-1, dtype=torch.float32)

    def widened(self, rounding: float) -> Self:
        """Each gate's offset is lowered by as much as rounding can raise its confidence."""
        gates, gain = [], 0.0
        for gate in self.gates:
            gain = gate.carry * gain + gate.weight
            gates.append(gate.model_copy(update={"offset": gate.offset - gain * rounding}))
        return self.model_copy(update={"gates": tuple(gates)})

    def summarised(self, metrics: Metrics, labels: Tensor, outputs: ExitOutputs) -> Metrics:
        """What other rules call accuracy is agreement here. Accuracy is measured on rows that have labels."""
        renamed = {"accuracy": "agreement", "accuracy_by_exit": "agreement_by_exit"}
        about_sets = ("coverage", "set_size", "singleton_rate", "empty_rate")
        found = Metrics(
            {renamed.get(name, name): each for name, each in metrics.items() if name not in about_sets}
        )
        for group in (found.groups or {}).values():
            group["agreement"] = group.pop("coverage")
            del group["set_size"]
        rows = outputs.labels.bincount(minlength=outputs.n_labels).tolist()
        agreeing = labels[labels == outputs.labels].bincount(minlength=outputs.n_labels).tolist()
        found["classes"] = {
            name: {"n_test": count, "agreement": same / count}
            for name, count, same in zip(names_of(outputs), rows, agreeing, strict=True)
            if count
        }
        if outputs.truths is not None and (known := outputs.truths != UNSEEN).any():
            found["n_labelled"] = int(known.sum())
            found["accuracy"] = float((labels == outputs.truths)[known].double().mean())
            found["reference_accuracy"] = float((outputs.labels == outputs.truths)[known].double().mean())
        return found


def names_of(outputs: ExitOutputs) -> Sequence[str]:
    return outputs.label_names or [str(number) for number in range(outputs.n_labels)]


def class_numbers(given: Sequence[str | int], names: Sequence[str]) -> dict[str, int]:
    classes = list(map(str, given))
    if unknown := [name for name in classes if name not in names]:
        some = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        raise EexitError(f"--classes names {unknown[0]!r}, and the model's labels are {some}.")
    return {name: names.index(name) for name in classes}


MOST_FITTED_LOGITS = 2**25


def fit_gate(previous: Tensor | None, logits: Tensor, labels: Tensor) -> Gate:
    """The gate whose belief has the least cross-entropy against the reference's labels.

    Targets are smoothed by one row's worth, or rows without a disagreement would make it infinitely sure.
    """
    logits = logits.float().clamp(min=LEAST_LOGIT)
    parts = torch.stack([logits, torch.zeros_like(logits) if previous is None else previous], -1)
    parts = parts - parts.mean(1, keepdim=True)
    scales = parts.abs().mean((0, 1)).clamp(min=1e-6)  # The fit then works alike on logits of any size.
    parts = parts / scales

    def loss(values: Any) -> tuple[float, Any]:
        weights = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            value = torch.nn.functional.cross_entropy(
                parts @ weights, labels, label_smoothing=1 / (len(labels) + 2)
            )
        return value.item(), torch.autograd.grad(value, weights)[0].double().numpy()

    best = minimize(loss, [1.0, 0.0], jac=True, bounds=[(1e-3, 1e3), (0.0, 1e3)]).x
    weight, carry = best / scales.numpy()
    return Gate(carry=carry, weight=weight)


def fitting_rows(design: ExitOutputs) -> tuple[Tensor, Tensor]:
    """The logits and labels of as many design rows as fit in memory at once."""
    size = max(1, MOST_FITTED_LOGITS // (design.n_exits * design.n_labels))
    logits = next(iter(design.logits.split(size)))
    return logits, design.labels[: len(logits)]


def mean_costs(costs: Costs, schedule: Sequence[int]) -> Tensor:
    """[scheduled exits]: the cost of stopping at each, as a share of the full model's, over all rows."""
    return (costs.fractions(schedule) * costs.full[:, None]).mean(0) / costs.full.mean()


LEAST_GAIN = 0.005
"""Of the full model's cost. An exit that saves less is dropped, which merges the stages beside it."""
FLOAT32_COST = 2.5
"""What a pass in float32 takes, over one in int8."""
INT8_WEIGHT = 3.0
"""For the gate on int8's last exit, where no design rows are at hand to fit it."""
MORE_ROWS = (1, 4, 16)
NO_GAIN = (
    "On the design rows, early exits do not pay at this level, so every row runs the whole model. "
    "More rows, or a lower level, may let exits pay. `eexit export --int8` still speeds up a transformer."
)
RARE_CLASS = (
    "The class {name!r} is so rare on the design rows that about {rows:,} calibration rows will have it, and "
    "it needs {needed:,}. So no early exit is kept. Give more rows, or leave it out of --classes."
)
LEAST_KAPPA = 0.2
"""Cohen's kappa between the labels and the reference's answers."""
UNRELATED = (
    "The model is right on the labelled calibration rows little more often than by chance, so they are taken "
    "as unlabelled. Check --data.label_column, and that ids count from 0."
)
UNTIMED = "No timings came with these logits, so --choose_by time takes their costs to be measured time."


@dataclass(frozen=True)
class Agreement(Method):
    name = "agreement"
    rule_type = AgreementRule
    options = ("schedule", "classes", "choose_by")

    gates: tuple[Gate, ...] = ()

    @property
    def rank_delta(self) -> float:
        """The named classes and the whole share delta equally."""
        return self.settings.delta / (1 + len(set(self.settings.classes)))

    @property
    def needed(self) -> int:
        """The fewest calibration rows, in all and of each named class, that can support the promise."""
        return rows_needed(self.settings.tolerance, self.rank_delta)

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        settings = self.settings
        if settings.classes and settings.agreement is None:
            raise EexitError("--classes is for --agreement. Leave it out.")
        if settings.schedule.exits == "designed":
            raise EexitError(
                "Under this promise, --schedule.exits auto chooses the exits on the design role."
            )
        if n_calibration < self.needed:
            raise EexitError(
                f"The calibration role has {n_calibration:,} rows, and this level with probability "
                f"{1 - settings.delta:g} needs at least {self.needed:,}. Give more rows, raise "
                "--data.calibration_rows, or ask for a looser level."
            )

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        """Fit the gates, and drop the exits that do not pay. Every path ends at the model's last exit."""
        if design is None:
            raise EexitError("The gates are fitted on the design role, and there is none.")
        by_time = self.settings.choose_by == "time"
        costs = design.costs.latency if by_time and design.costs.latency else design.costs
        n = n_calibration or len(design)
        exits = sorted({*self.schedule, design.n_exits - 1})
        method = self.with_gates(exits, design, costs)
        if self.settings.schedule.exits == "auto":
            paths = [method, *([self.with_gates(exits[1:], design, costs)] if method.has_pass(costs) else [])]
            paths = [self.with_gates(each.paying_exits(design, costs, n), design, costs) for each in paths]
            method = min(paths, key=lambda each: each.likely_costs(design, costs, [n])[0])
        warnings = [
            *([] if method.gates else [self.why_no_exits(design, n)]),
            *([UNTIMED] if by_time and costs is design.costs else []),
        ]
        sizes = [n * factor for factor in MORE_ROWS]
        estimates = [
            {"rows": rows, "cost": cost}
            for rows, cost in zip(sizes, method.likely_costs(design, costs, sizes), strict=True)
        ]
        search = {
            "design_rows": len(design),
            "cost_unit": "time" if by_time else "flops",
            "depths": [costs.under(method.schedule).depths[index] for index in method.schedule],
            "exit_costs": mean_costs(costs, method.schedule).tolist(),
            "estimates": estimates,
        }
        return replace(method, warnings=(*self.warnings, *warnings), search=search)

    def has_pass(self, costs: Costs) -> bool:
        return costs.first_pass and self.schedule[0] == 0

    def likely_costs(self, design: ExitOutputs, costs: Costs, sizes: Sequence[int]) -> list[float]:
        """About the share of the full model's cost that is spent, for each number of calibration rows."""
        confidences, scores = self.confidences_and_scores(design)
        thresholds = (self.likely_threshold(scores, design, rows) for rows in sizes)
        return [cost_of(confidences > threshold, self.schedule, costs) for threshold in thresholds]

    def price(self, design: ExitOutputs) -> float:
        return self.search["estimates"][0]["cost"]

    def why_no_exits(self, design: ExitOutputs, n_calibration: int) -> str:
        for name, sample in self.samples(design.labels, design).items():
            if name is not None and (rows := n_calibration * len(sample) // len(design)) < self.needed:
                return RARE_CLASS.format(name=name, rows=rows, needed=self.needed)
        return NO_GAIN

    def scaled(self, design: ExitOutputs | None) -> Self:
        """The gates' beliefs are already scaled."""
        return self

    def with_gates(self, schedule: Sequence[int], design: ExitOutputs, costs: Costs) -> Self:
        logits, labels = fitting_rows(design)
        spent = mean_costs(costs, schedule)
        gates, belief = [], None
        for exit_index, saved in zip(schedule[:-1], (spent[-1] - spent).tolist(), strict=False):
            gate = fit_gate(belief, logits[:, exit_index], labels)
            own_head = costs.first_pass and exit_index == 0
            gates.append(
                gate.model_copy(update={"offset": math.log(max(saved, LEAST_GAIN)), "own_head": own_head})
            )
            belief = gate.belief(belief, logits[:, exit_index])
        return replace(self, schedule=tuple(schedule), gates=tuple(gates))

    def paying_exits(self, design: ExitOutputs, costs: Costs, n_calibration: int) -> list[int]:
        """Drop the exit that saves least, until each one left saves `LEAST_GAIN`.

        The threshold is held fixed. It rests on a few rows, so a search that moved it would follow noise.
        Instead a row that leaves is charged for its chance of disagreeing, at the price that the threshold
        sets: the gates let a row go where the saving exceeds exp(threshold) times its odds of that.

        A first pass stays. It takes nearly all the disagreement allowed, so no such price holds without it.
        """
        confidences, scores = self.confidences_and_scores(design)
        threshold = self.likely_threshold(scores, design, n_calibration)
        leaves, offsets = confidences > threshold, torch.tensor([gate.offset for gate in self.gates])
        charges = (threshold + (offsets - confidences).sigmoid().log()).exp()

        def cost(kept: list[int]) -> float:
            taken = leaves[:, kept] & (leaves[:, kept].cumsum(1) == 1)
            spent = cost_of(taken, [self.schedule[place] for place in (*kept, -1)], costs)
            return spent + float(charges[:, kept][taken].sum()) / len(taken)

        kept, staying = list(range(len(self.gates))), int(self.has_pass(costs))
        while kept[staying:]:
            fewer = min(
                ([place for place in kept if place != dropped] for dropped in kept[staying:]), key=cost
            )
            if cost(fewer) >= cost(kept) + LEAST_GAIN:
                break
            kept = fewer
        return [self.schedule[place] for place in (*kept, -1)]

    @property
    def merges_by_time(self) -> bool:
        """Whether an export times these exits again, and drops those that do not pay there."""
        settings = self.settings
        return bool(self.gates) and settings.choose_by == "time" and settings.schedule.exits == "auto"

    def never_leaving(self) -> Rule:
        """A rule that does every gate's work and lets no row leave, for timing."""
        return AgreementRule(schedule=self.schedule, gates=self.gates, threshold=math.inf)

    def with_float32_after(self, design: ExitOutputs | None) -> Self:
        """The method for int8 stages, where rows that their last exit is unsure of run again in float32.

        `design` has the design rows' logits in int8, if those rows can still be read.
        """
        gate = Gate(weight=INT8_WEIGHT)
        if design is not None:
            logits, labels = fitting_rows(design)
            gate = fit_gate(None, logits[:, self.schedule[-1]], labels)
        saved = FLOAT32_COST * self.search["exit_costs"][-1]
        gate = gate.model_copy(update={"offset": math.log(saved), "own_head": True})
        return replace(self, schedule=(*self.schedule, self.schedule[-1] + 1), gates=(*self.gates, gate))

    def confidences_and_scores(self, outputs: ExitOutputs) -> tuple[Tensor, Tensor]:
        """Each row's confidence at each gate [rows, gates], and its score [rows]."""
        results = (replace(outputs, truths=None) if self.doubts_labels(outputs) else outputs).gather(
            self.of_chunk
        )
        return results[:, 1:], results[:, 0]

    def doubts_labels(self, outputs: ExitOutputs) -> bool:
        """Whether --max_accuracy_loss has labels that the reference matches little more often than by chance.

        Doing without them can only raise the threshold, so the promise holds if they are true after all.
        """
        if self.settings.max_accuracy_loss is None or outputs.truths is None:
            return False
        known = outputs.truths != UNSEEN
        truths, answers = outputs.truths[known], outputs.labels[known]
        shares = [each.bincount(minlength=outputs.n_labels) / len(each) for each in (truths, answers)]
        chance = float(shares[0] @ shares[1])
        return float((truths == answers).double().mean()) < chance + LEAST_KAPPA * (1 - chance)

    def of_chunk(self, chunk: Chunk) -> Tensor:
        """[rows, 1 + gates]. No threshold helps a row on which even the last step differs: its score is +inf.

        Under --max_accuracy_loss, a row that the reference gets wrong has nothing to lose.
        """
        differs = chunk.logits[:, self.schedule[-1]].argmax(-1) != chunk.labels
        score, confidences = torch.where(differs, torch.inf, -torch.inf).double(), []
        for gate, belief in beliefs(self.gates, self.schedule, chunk.logits):
            confidences.append(gate.confidence(belief))
            score = score.where(belief.argmax(-1) == chunk.labels, score.maximum(confidences[-1]))
        if self.settings.max_accuracy_loss is not None and chunk.truths is not None:
            score[(chunk.truths != UNSEEN) & (chunk.truths != chunk.labels)] = -torch.inf
        if chunk.leaked is not None:
            score[chunk.leaked] = torch.inf
        return torch.stack([score, *confidences], 1)

    def samples(self, scores: Tensor, outputs: ExitOutputs) -> dict[str | None, Tensor]:
        """The scores of all rows, and of the rows to which the reference gives each named class."""
        named = class_numbers(self.settings.classes, names_of(outputs))
        return {None: scores} | {name: scores[outputs.labels == number] for name, number in named.items()}

    def rank(self, n: int) -> int:
        return high_probability_rank(n, self.settings.tolerance, self.rank_delta)

    def likely_threshold(self, scores: Tensor, design: ExitOutputs, n_calibration: int) -> float:
        """About where so many calibration rows will put the threshold, from the design rows' scores."""
        thresholds = []
        for sample in self.samples(scores, design).values():
            n = n_calibration * len(sample) // len(scores)
            rank = min(len(sample), math.ceil(self.rank(n) / (n + 1) * len(sample)))
            thresholds.append(order_statistic(sample, rank) if n >= self.needed else math.inf)
        return max(thresholds)

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        samples = self.samples(self.confidences_and_scores(calibration)[1], calibration)
        thresholds = {name: order_statistic(each, self.rank(len(each))) for name, each in samples.items()}
        threshold = max(thresholds.values())
        failed = [name for name, each in thresholds.items() if each == math.inf]
        n = len(calibration)
        details = {
            "rows_needed": self.needed,
            "allowed_misses": max(0, n - self.rank(n)),
            "class_rows": {name: len(each) for name, each in samples.items() if name is not None},
        }
        claim = self.claim(
            calibration,
            certified=not failed,
            statement=self.failure(failed[0], samples[failed[0]]) if failed else self.statement(),
            alpha=self.settings.tolerance,
            threshold=threshold,
            details=details,
            warnings=(UNRELATED,) if self.doubts_labels(calibration) else (),
        )
        return AgreementRule(schedule=self.schedule, gates=self.gates, threshold=threshold), claim

    def statement(self) -> str:
        settings, sure = self.settings, with_probability(self.settings.delta)
        if settings.agreement is None:
            return f"{sure}, the accuracy is at most {settings.tolerance:.12g} below the reference model's."
        classes = ", ".join(map(repr, dict.fromkeys(settings.classes)))
        also = (
            f" So it is among the rows that the model labels {classes}, for each on its own."
            if classes
            else ""
        )
        return (
            f"{sure}, the label is the reference model's on at least {100 * settings.agreement:.12g}% of "
            f"rows.{also}"
        )

    def failure(self, name: str | None, scores: Tensor) -> str:
        rows = f"{len(scores):,} calibration rows" + ("" if name is None else f" of the class {name!r}")
        if len(scores) < self.needed:
            reason = f"there are {rows}, and the promise needs {self.needed:,}"
        else:
            reason = (
                f"on {int(scores.isposinf().sum()):,} of the {rows}, even the last step differs from the "
                "reference model, or the input is also a train or design input. The level allows "
                f"{len(scores) - self.rank(len(scores)):,}"
            )
        return f"Nothing is certified, and every row runs to the end: {reason}."


def cost_of(leaves: Tensor, schedule: Sequence[int], costs: Costs) -> float:
    """The share of the full model's cost spent when rows leave at the first of the gates that is flagged."""
    places = first_true(torch.cat([leaves, leaves.new_ones(len(leaves), 1)], 1))
    return float(costs.spent(schedule, torch.tensor(schedule)[places]).mean() / costs.full.mean())


def against_last_exit(outputs: ExitOutputs) -> ExitOutputs:
    """Labelled outputs, with their last exit as the reference model."""
    answers = outputs.gather(lambda chunk: chunk.logits[:, -1].argmax(-1))
    return replace(outputs, labels=answers, truths=outputs.labels)
