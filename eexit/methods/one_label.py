"""Methods that return one label: risk control ("Fast yet Safe", NeurIPS 2024), and the exit rules of
arXiv 2604.15764 with its Algorithm 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.bounds import published
from eexit.bounds.depth import exit_entropy, expected_depth
from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.risk_control import control_risk
from eexit.conformal.scores import UNSEEN, at_label
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Decisions, Rule, State
from eexit.methods.method import FROZEN, INDEPENDENT, NOT_STORED, ON_AVERAGE, Method, with_probability
from eexit.methods.settings import ExitRuleSettings, MethodSettings, RiskName, SignalKind
from eexit.methods.signals import Confidence, Router, Signal, StoredSignal, fit_router, plain_signal

RISKS: dict[RiskName, tuple[str, float]] = {
    "error": ("error rate of the returned label", 1.0),
    "gap": ("returned label's error rate minus the last scheduled exit's", 1.0),
    "brier_gap": ("Brier score at the exit taken minus the last scheduled exit's", 2.0),
    "consistency": ("rate at which the returned label differs from the last scheduled exit's", 1.0),
    "brier_consistency": ("excess Brier score against the last scheduled exit's label", 2.0),
    "hellinger": ("mean Hellinger distance from the last scheduled exit's probabilities", 1.0),
}
"""What each risk is, and the most that one row's loss can be."""
BINARY_ONCE_CLIPPED = ("error", "gap", "consistency")


def exit_losses(risk: RiskName, logits: Tensor, labels: Tensor) -> Tensor:
    """[rows, exits]: the loss of leaving at each exit. Every risk but `error` is 0 at the last one."""
    if risk == "hellinger":
        roots = logits.softmax(-1, dtype=torch.float64).sqrt()
        return ((roots - roots[:, -1:]).norm(dim=-1) / math.sqrt(2)).clamp(max=1)
    target = logits[:, -1].argmax(-1) if risk.endswith("consistency") else labels
    if risk.startswith("brier"):
        probability = logits.softmax(-1, dtype=torch.float64)
        hit = at_label(probability, target).masked_fill((target == UNSEEN)[:, None], 0)
        losses = (probability.square().sum(-1) - 2 * hit + 1).clamp(0, 2)
    else:
        losses = (logits.argmax(-1) != target[:, None]).double()
    return losses if risk == "error" else losses - losses[:, -1:]


class SignalRule(Rule):
    """Return the top label of the first exit whose signal is above the threshold."""

    name: ClassVar[str] = "signal"
    gives_sets: ClassVar[bool] = False
    calibrated: ClassVar[tuple[str, ...]] = ("threshold",)

    signal: StoredSignal = Confidence()
    threshold: float
    risk: RiskName = "error"

    def start(self, rows: Rows) -> State:
        return self.signal.start(rows) | {"logits": torch.empty(len(rows), 0)}

    def step(self, state: State, position: int, logits: Tensor) -> tuple[State, Tensor]:
        state, value = self.signal.step(state, position, logits)
        return state | {"logits": logits}, value > self.threshold

    def answer(self, state: State) -> Answer:
        label = state["logits"].argmax(-1)
        sets = torch.arange(state["logits"].shape[-1]) == label[:, None]
        return Answer(sets, label, torch.zeros_like(label, dtype=torch.bool))

    def observe(self, chunk: Chunk, decisions: Decisions) -> dict[str, Tensor]:
        losses = exit_losses(self.risk, chunk.logits[:, : self.schedule[-1] + 1], chunk.labels)
        return {"risk": losses.gather(1, decisions.exit[:, None]).squeeze(1)}

    def widened(self, rounding: float) -> Self:
        """The threshold is from a fixed grid, and needs no room."""
        return self

    def exit_chances(self, chunk: Chunk) -> Tensor:
        """[rows, scheduled exits]: P(D = k | x), over a sampled router's draws."""
        leaving = self.signal.leaving_chances(chunk, self.schedule, self.threshold)
        arriving = torch.cat([torch.ones_like(leaving[:, :1]), (1 - leaving[:, :-1]).cumprod(1)], 1)
        return arriving * leaving


@dataclass(frozen=True)
class SignalMethod(Method):
    """A method whose rule is the signal that --exit_rule.signal names, and one threshold."""

    rule_type = SignalRule
    default_signal: ClassVar[SignalKind]

    router: Router | None = None

    @property
    def signal_kind(self) -> SignalKind:
        return self.settings.exit_rule.signal or self.default_signal

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        return replace(
            self, router=fit_router(self.signal_kind, self.schedule, design, self.settings.draw_seed)
        )

    def signal(self, n_labels: int) -> StoredSignal:
        return self.router or plain_signal(self.signal_kind, len(self.schedule), n_labels)

    def grid(self, signal: Signal) -> Tensor:
        """Every threshold that the rule can end up with."""
        return signal.grid()

    @classmethod
    def one_threshold(cls) -> bool:
        return cls.rule_type is SignalRule

    def threshold_grid(self, design: ExitOutputs) -> Tensor:
        return self.grid(self.signal(design.n_labels))


class FastYetSafe(SignalMethod):
    name = "fast_yet_safe"
    options = ("schedule", "risk", "exit_rule")
    default_signal = "confidence"

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        super().check(n_calibration, depths)
        if replace(self.settings.exit_rule, signal=None) != ExitRuleSettings():
            raise EexitError(
                "--method fast_yet_safe chooses the threshold itself, so of --exit_rule it reads only "
                "the signal. Leave out the rest, or use --method exit_rule."
            )

    def losses(self, signal: Signal, chunk: Chunk) -> Tensor:
        """[rows, grid]."""
        by_exit = exit_losses(self.settings.risk.loss, chunk.logits[:, list(self.schedule)], chunk.labels)
        losses = by_exit.gather(1, signal.first_above(chunk, self.schedule))
        return chunk.worst_if_leaked(losses, RISKS[self.settings.risk.loss][1])

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        settings, risk, signal = self.settings, self.settings.risk, self.signal(calibration.n_labels)
        losses = calibration.gather(partial(self.losses, signal))
        tested = losses > 0 if risk.control == "ltt" and risk.loss in BINARY_ONCE_CLIPPED else losses
        index = control_risk(
            tested, risk.control, settings.alpha, settings.delta, RISKS[risk.loss][1], settings.draw_seed
        )
        # The full model has none of a relative risk, so only the error rate can be out of reach.
        feasible = index is not None or risk.loss != "error"
        threshold, observed = float(signal.grid()[index or 0]), float(losses[:, index or 0].mean())
        doubt = self.doubt() if feasible else self.infeasible(observed)
        rule = SignalRule(schedule=self.schedule, signal=signal, threshold=threshold, risk=risk.loss)
        return rule, self.claim(
            calibration,
            certified=doubt is None,
            statement=self.statement() if doubt is None else f"Nothing is certified: {doubt}.",
            assumptions=(INDEPENDENT, FROZEN, ON_AVERAGE) if doubt is None else (),
            threshold=signal.setting_of(threshold) if feasible else None,
            warnings=() if index else ("No early threshold passed, so every row runs to the last exit.",),
            details={"signal": self.signal_kind}
            | vars(risk)
            | {"status": "feasible" if feasible else "infeasible", "calibration_risk": observed},
        )

    def statement(self) -> str:
        settings, risk = self.settings, self.settings.risk
        averaged = risk.control == "monotone_crc"
        opening = "On average over calibration draws" if averaged else with_probability(settings.delta)
        caveat = "" if risk.loss == "error" else " This says nothing about coverage."
        return f"{opening}, the {RISKS[risk.loss][0]} is at most {settings.alpha:g}.{caveat}"

    def doubt(self) -> str | None:
        """Why this pair of risk and control has no guarantee."""
        risk = self.settings.risk
        if risk.control == "empirical":
            return "the threshold only meets the target on the calibration rows"
        if risk.control == "crc":
            return "plain CRC assumes a monotone loss, and early-exit losses are not monotone"
        if risk.control == "monotone_crc" and risk.loss == "error":
            return "CRC needs a threshold with no loss, and the full model makes errors. Use ltt or ucb"
        return None

    def infeasible(self, error: float) -> str:
        return (
            f"the target is infeasible. The last exit errs on {error:.3f} of the calibration rows, which "
            f"does not show an error rate within {self.settings.alpha:g}"
        )


NOT_CERTIFIED = (
    "No coverage or risk target is certified: this rule returns one label and does not read --alpha. "
    "Its error has bounds of its own. To meet a target, use --method fast_yet_safe."
)

Gap = Callable[[float, int, int, float], float]


@dataclass(frozen=True)
class Sweep:
    """What each candidate threshold does on one role."""

    counts: Tensor
    """[candidates, scheduled exits]."""
    errors: list[int]
    depths: list[float]
    n: int

    @classmethod
    def over(cls, rows: ExitOutputs, signal: Signal, schedule: tuple[int, ...], grid: Tensor) -> Self:
        counts, errors = torch.zeros(len(grid), len(schedule)).long(), torch.zeros(len(grid)).long()
        for chunk in rows:
            positions = signal.first_above(chunk, schedule, grid)
            wrong = chunk.logits.argmax(-1)[:, list(schedule)] != chunk.labels[:, None]
            errors += wrong.gather(1, positions).sum(0)
            counts.scatter_add_(1, positions.T, torch.ones_like(positions.T))
        blocks = [rows.costs.depths[index] for index in schedule]
        return cls(counts, errors.tolist(), [float(expected_depth(row, blocks)) for row in counts], len(rows))

    def bounds(self, gap: Gap, delta: float) -> list[float]:
        """B(tau), line 4 of Algorithm 1."""
        return [
            errors / self.n + gap(float(exit_entropy(counts)), len(counts), self.n, delta)
            for errors, counts in zip(self.errors, self.counts, strict=True)
        ]

    def least(self, values: list[float] | list[int]) -> int:
        """Ties go to the shallower candidate."""
        return min(range(len(values)), key=lambda index: (values[index], self.depths[index]))


@dataclass(frozen=True)
class ExitRuleMethod(SignalMethod):
    name = "exit_rule"
    options = ("schedule", "exit_rule")
    default_signal = "entropy"

    design: ExitOutputs | None = field(default=None, metadata=NOT_STORED)
    train: ExitOutputs | None = field(default=None, metadata=NOT_STORED)

    def with_roles(self, train: ExitOutputs | None, design: ExitOutputs | None) -> Self:
        return replace(self, design=design, train=train)

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        self.settings.exit_rule.check_selection()

    def designed(self, design: ExitOutputs | None, n_calibration: int | None = None) -> Self:
        return replace(super().designed(design), design=design)

    def grid(self, signal: Signal) -> Tensor:
        chosen = self.settings.exit_rule
        if chosen.selection != "fixed" and chosen.candidates is None:
            return signal.grid()
        settings = chosen.candidates or [signal.default if chosen.threshold is None else chosen.threshold]
        return torch.tensor([signal.threshold_for(value) for value in settings], dtype=torch.float64)

    def selecting_rows(self, calibration: ExitOutputs) -> ExitOutputs:
        selection = self.settings.exit_rule.selection
        role = {"validation": "design", "bound": "train", "sound_bound": "calibration"}[selection]
        if (rows := {"design": self.design, "train": self.train, "calibration": calibration}[role]) is None:
            raise EexitError(
                f"--exit_rule.selection {selection} reads the {role} role's logits, and there are none. "
                f"Use it in `eexit fit`, add {role}_logits to the logits file, or choose sound_bound."
            )
        return rows

    def select(self, signal: Signal, calibration: ExitOutputs) -> tuple[float, dict[str, float]]:
        """The threshold, and the figure that chose it."""
        selection, grid = self.settings.exit_rule.selection, self.grid(signal)
        if selection == "fixed":
            return float(grid[0]), {}
        sweep = Sweep.over(self.selecting_rows(calibration), signal, self.schedule, grid)
        if selection == "validation":
            best = sweep.least(sweep.errors)
            return float(grid[best]), {"design_error": sweep.errors[best] / sweep.n}
        gap = published.selection_gap if selection == "bound" else published.explicit_gap
        values = sweep.bounds(gap, self.settings.delta)
        return float(grid[sweep.least(values)]), {"objective": min(values)}

    def calibrate(self, calibration: ExitOutputs) -> tuple[Rule, Claim]:
        signal = self.signal(calibration.n_labels)
        threshold, figures = self.select(signal, calibration)
        return SignalRule(schedule=self.schedule, signal=signal, threshold=threshold), self.claim(
            calibration,
            certified=False,
            statement=NOT_CERTIFIED,
            threshold=signal.setting_of(threshold),
            details={
                "signal": self.signal_kind,
                "selection": self.settings.exit_rule.selection,
                "setting": float(signal.setting_of(threshold)),
            }
            | figures,
        )

    @classmethod
    def needs_train(cls, settings: MethodSettings) -> bool:
        return settings.exit_rule.selection == "bound"

    def calibration_choices(self, n_labels: int) -> int:
        reads_them = self.settings.exit_rule.selection == "sound_bound"
        return len(self.grid(self.signal(n_labels))) if reads_them else 1
