"""Timing a run against its baselines. This module has the options of `eexit bench`."""

from dataclasses import dataclass

from eexit.config import Settings
from eexit.errors import EexitError
from eexit.serving.predictor import check_threads

EXPORTED = {"onnx": False, "onnx-int8": True}
"""The engines that exist only as exports, and whether each is in int8."""
MOST_ROWS, MOST_REPEATS = 100_000, 1000


@dataclass
class BenchSettings(Settings):
    """What to time.

    Args:
        engine: One or a list: eager, eager-bf16, graphs, graphs-bf16, onnx, onnx-int8. An engine that the
            run has no threshold for is calibrated first, on the run's own rows, and nothing is stored.
        batch_size: One or a list; by default 1 and 32, or 1 for a language model.
        rows: Rows timed at each batch size; by default 8 batches on a CPU and 64 on a GPU, and at least 64.
        repeats: Passes over those rows, after a warm-up.
        device: Where the model runs.
        threads: The threads that compute on the CPU; by default as many as torch has.
        outside: Also time what needs no eexit: the plain model in ONNX Runtime, and for texts with labels a
            TF-IDF regression.
        replay: Time random weights of this shape, with nothing downloaded: bert-base, vit-large or tiny.
        depths: For a replay, the share of rows that stop after each block, such as {3: 0.7, 12: 0.3}. By
            default those of RUN, if one is given.
        flops_fraction: For a replay with neither, exits are spread so that this share of the blocks runs.
        max_new_tokens: For a language model, the tokens for each prompt; by default the calibrated number.
    """

    engine: str | list[str] = "eager"
    batch_size: int | list[int] | None = None
    rows: int | None = None
    repeats: int = 3
    device: str = "auto"
    replay: str | None = None
    depths: dict[int, float] | None = None
    flops_fraction: float | None = None
    max_new_tokens: int | None = None
    threads: int = 0
    outside: bool = True

    def __post_init__(self) -> None:
        self.device = str(self.device)  # It may be a torch.device.
        super().__post_init__()

    def check(self) -> None:
        check_threads(self.threads)
        limits = [("rows", self.rows, 1, MOST_ROWS), ("repeats", self.repeats, 2, MOST_REPEATS)]
        limits += [("batch_size", size, 1, MOST_ROWS) for size in self.batch_sizes([])]
        for name, value, low, high in limits:
            if value is not None and not low <= value <= high:
                raise EexitError(f"--{name} must be from {low} to {high:,}; got {value}.")
        if not self.engines or self.batch_size == []:
            raise EexitError("--engine and --batch_size need at least one entry.")
        spreads = (self.depths is not None) + (self.flops_fraction is not None)
        if spreads > (self.replay is not None):
            raise EexitError("--depths and --flops_fraction are for --replay, which takes one of them.")

    @property
    def engines(self) -> list[str]:
        return [self.engine] if isinstance(self.engine, str) else list(dict.fromkeys(self.engine))

    def batch_sizes(self, default: list[int]) -> list[int]:
        return [self.batch_size] if isinstance(self.batch_size, int) else self.batch_size or default
