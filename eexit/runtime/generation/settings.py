"""The `--generation.*` options."""

from dataclasses import dataclass, field
from typing import Literal

from eexit.errors import EexitError
from eexit.files import plain

SignalName = Literal["draft", "margin", "saturation", "classifier"]
MAX_DRAFT_LENGTH = 32
LEAST = {"new_tokens": 2, "prompt_tokens": 1, "short_list": 2, "thresholds": 1, "batch_size": 1}
LEAST |= {"train_prompts": 1, "design_prompts": 1, "calibration_prompts": 0, "test_prompts": 0}
CHOICES = ("signal", "exits", "decay", "short_list", "draft_exit", "draft_length")
"""The options that are settled on the train and design roles."""


@dataclass
class GenerationSettings:
    """How `eexit generate` is prepared. Most of the time goes into generating from the prompts.

    Args:
        enabled: Whether to prepare the exact and adaptive modes. If not, the run generates at full depth.
        disagreement: The mean disagreement with the full model that adaptive mode is designed for, and
            serves by default. It is the token edit distance, scaled to [0, 1].
        other_disagreements: Further levels to certify.
        delta: The chance that one level's certificate is wrong.
        new_tokens: The length of the generations that are compared; at most half the model's context.
        prompt_tokens: A prompt is a document's opening, of a length drawn from 1 to this.
        signal: What lets a token leave early; by default chosen on the design role.
        exits: The blocks after which adaptive mode tests a token; by default chosen on the design role.
        decay: Whether the threshold falls along a generation; by default chosen on the design role.
        thresholds: The most thresholds tested. Each costs one generation from every calibration prompt.
        short_list: How many frequent train tokens a draft chooses among.
        draft_exit: The blocks that exact mode runs for a draft, or 0 for drafts copied from the context; by
            default chosen by measured time. If set, exact mode drafts even where that does not pay.
        draft_length: The most tokens drafted at once; by default chosen by measured time.
        train_prompts: The most prompts on which the signals are fitted.
        design_prompts: The most prompts on which choices are made.
        calibration_prompts: The most prompts on which thresholds are tested, one a document.
        test_prompts: The most prompts on which the certified thresholds are measured, one a document. The
            run stores their tokens for `eexit bench`.
        batch_size: Prompts that generate together.
        whole_prompts: Whether each document is one whole prompt, as your users would send it. Those of over
            `prompt_tokens` tokens are left out. By default a prompt is a document's opening.
    """

    enabled: bool = True
    disagreement: float = 0.25
    other_disagreements: list[float] = field(default_factory=lambda: [0.1, 0.5])
    delta: float = 0.1
    new_tokens: int = 64
    prompt_tokens: int = 48
    signal: SignalName | None = None
    exits: list[int] | None = None
    decay: bool | None = None
    thresholds: int = 7
    short_list: int = 2048
    draft_exit: int | None = None
    draft_length: int | None = None
    train_prompts: int = 64
    design_prompts: int = 48
    calibration_prompts: int = 96
    test_prompts: int = 32
    batch_size: int = 48
    whole_prompts: bool = False

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        shares = {name: [getattr(self, name)] for name in ("disagreement", "delta")}
        for name, values in (shares | {"other_disagreements": self.other_disagreements}).items():
            if not all(0 < value < 1 for value in values):
                raise EexitError(f"--generation.{name} must lie between 0 and 1; got {getattr(self, name)}.")
        for name, least in LEAST.items():
            if (value := getattr(self, name)) < least:
                raise EexitError(f"--generation.{name} must be {least} or more; got {value}.")
        if self.draft_length is not None and not 1 <= self.draft_length <= MAX_DRAFT_LENGTH:
            raise EexitError(
                f"--generation.draft_length must be from 1 to {MAX_DRAFT_LENGTH}; got {self.draft_length}."
            )

    @property
    def levels(self) -> list[float]:
        return sorted({self.disagreement, *self.other_disagreements})
