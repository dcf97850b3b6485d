"""One label a row, with one exit threshold under risk control ("Fast yet Safe", NeurIPS 2024)."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from eexit.conformal.outputs import Chunk, ExitOutputs, Rows
from eexit.conformal.risk_control import control_risk
from eexit.conformal.scores import UNSEEN, at_label
from eexit.errors import EexitError
from eexit.methods.base import Answer, Claim, Decisions, Rule, State
from eexit.methods.label_settings import ExitRuleSettings, SignalKind
from eexit.methods.label_signals import fit_router, plain_signal
from eexit.methods.method import FROZEN, INDEPENDENT, ON_AVERAGE, Method, with_probability
from eexit.methods.settings import RiskName
from eexit.methods.signals import Confidence, Router, Signal, StoredSignal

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
