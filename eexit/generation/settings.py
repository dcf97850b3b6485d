"""The options of generation: how it is prepared and certified, and how one call generates."""

from dataclasses import dataclass, field
from typing import Literal

from eexit.config import Settings
from eexit.errors import EexitError

SignalName = Literal["draft", "margin", "saturation", "classifier"]
MAX_DRAFT_LENGTH = 32
LEAST = {"new_tokens": 2, "prompt_tokens": 1, "short_list": 2, "thresholds": 1, "batch_size": 1}
LEAST |= {"train_prompts": 1, "design_prompts": 1, "calibration_prompts": 0, "test_prompts": 0}
CHOICES = ("signal", "exits", "decay", "short_list", "draft_exit", "draft_length")
"""The options that are settled on the train and design roles."""


@dataclass
class GenerationSettings(Settings):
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

    prefix = "--generation."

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

    def check(self) -> None:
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


Mode = Literal["exact", "adaptive", "full"]


@dataclass
class GenerateOptions(Settings):
    """How to continue a prompt. Decoding is greedy unless temperature, top_k or top_p is given.

    Args:
        mode: exact gives the full model's output, drafting where that pays. adaptive lets tokens leave early,
            so its output may differ. full runs every block for one token at a time.
        max_new_tokens: The most tokens to add; by default the calibrated length, which is usually 64.
        disagreement: The mean disagreement with the full model that adaptive mode may have; by default the
            level that the run was designed for.
        threshold: Your own threshold for adaptive mode. It is never certified.
        temperature: Sample at this temperature; 0 is greedy.
        top_k: Sample among so many of the likeliest tokens.
        top_p: Sample among the fewest tokens that have this much probability.
        seed: Makes sampling repeatable. The second prompt of a call uses the seed plus 1, and so on.
        batch_size: Prompts that generate together.
    """

    prefix = ""

    mode: Mode = "exact"
    max_new_tokens: int | None = None
    disagreement: float | None = None
    threshold: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    batch_size: int = 16

    def check(self) -> None:
        for name, least in {"max_new_tokens": 1, "top_k": 1, "batch_size": 1, "seed": 0}.items():
            value = getattr(self, name)
            if value is not None and not least <= value < 2**62:
                raise EexitError(f"{name} must be a whole number, {least} or more; got {value!r}.")
        for name in ("disagreement", "top_p"):
            if (value := getattr(self, name)) is not None and not 0 < value <= 1:
                raise EexitError(f"{name} must be above 0 and at most 1; got {value}.")
        for name in ("temperature", "threshold"):
            if (value := getattr(self, name)) is not None and not 0 <= value < float("inf"):
                raise EexitError(f"{name} must be 0 or more; got {value}.")
        given = [name for name in ("disagreement", "threshold") if getattr(self, name) is not None]
        if given and self.mode != "adaptive":
            raise EexitError(f"{given[0]} is an option of adaptive mode, and the mode is {self.mode}.")
        if len(given) > 1:
            raise EexitError("Give a disagreement or a threshold, not both.")


GenerationCalibration = GenerationSettings
"""A name that sets it apart from the options of one call."""
