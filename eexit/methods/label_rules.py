"""Exit rules that return one label, and Algorithm 1 of arXiv 2604.15764 to choose their threshold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from eexit.bounds import published
from eexit.bounds.depth import exit_entropy, expected_depth
from eexit.conformal.outputs import ExitOutputs
from eexit.errors import EexitError
from eexit.methods.base import Claim, Rule
from eexit.methods.fast_yet_safe import SignalMethod, SignalRule
from eexit.methods.method import NOT_STORED, Method
from eexit.methods.signals import Signal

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
class ExitRule(SignalMethod):
    name = "exit_rule"
    options = ("schedule", "exit_rule")
    default_signal = "entropy"

    design: ExitOutputs | None = field(default=None, metadata=NOT_STORED)
    train: ExitOutputs | None = field(default=None, metadata=NOT_STORED)

    def with_roles(self, outputs: Mapping[str, ExitOutputs]) -> Self:
        return replace(self, design=outputs.get("design"), train=outputs.get("train"))

    def check(self, n_calibration: int, depths: tuple[int, ...] | None = None) -> None:
        self.settings.exit_rule.check()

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


def calibration_choices(method: Method, n_labels: int) -> int | None:
    """How many predictors, all fixed beforehand, the calibration rows choose among. None if not known."""
    if not isinstance(method, ExitRule):
        return None
    reads_them = method.settings.exit_rule.selection == "sound_bound"
    return len(method.grid(method.signal(n_labels))) if reads_them else 1


LABEL_METHODS: tuple[type[Method], ...] = (ExitRule,)
