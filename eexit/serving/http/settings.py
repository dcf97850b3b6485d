"""The server's options and limits, and the refusal of a request that passes one."""

import os
from dataclasses import dataclass
from typing import Literal

from eexit.config import Settings, check_range
from eexit.errors import EexitError
from eexit.inputs import InputKind
from eexit.serving.predictor import MOST_THREADS

API_KEY = "EEXIT_API_KEY"
TEXT_BODY_BYTES, IMAGE_BODY_BYTES = 2_000_000, 16_000_000
BODIES_HELD = 32
"""The bodies of all requests under way may together be as large as this many at the limit."""


@dataclass
class ServerSettings(Settings):
    """How requests are answered.

    Args:
        batch_size: Rows that run through a block together.
        workers: Batches that run at once. For the most rows a second, give one a core, and --threads 1.
        budget: Stop at sets of at most this many labels, unless a request names another budget.
        overload_budget: For pathwise, a higher budget to use while the queue is over half full.
        unanswered_label: The label that leads an unanswered row, in the formats that cannot abstain.
        monitor: Watch whether the inputs drift from the calibration rows.
        audit: For a run of speedup, the share of rows that also go through the full model, such as 0.01.
        max_body_bytes: The largest body; by default 2 MB for texts and 16 MB for images.
        max_rows: The most rows in one request.
        max_pixels: The most pixels in all the images of one request.
        max_queue: The most rows that may wait or run at once.
        read_timeout: The seconds in which a request's headers must arrive, and then its body.
    """

    batch_size: int = 32
    workers: int = 1
    budget: int | None = None
    overload_budget: int | None = None
    unanswered_label: str = "UNANSWERED"
    monitor: bool = True
    audit: float = 0.0
    max_body_bytes: int | None = None
    max_rows: int = 128
    max_pixels: int = 50_000_000
    max_queue: int = 1024
    read_timeout: float = 30.0

    def check(self) -> None:
        for name in ("batch_size", "max_body_bytes", "max_rows", "max_pixels", "max_queue"):
            check_range(f"--{name}", getattr(self, name), 1)
        check_range("--workers", self.workers, 1, MOST_THREADS)
        check_range("--audit", self.audit, 0, 1)
        check_range("--read_timeout", self.read_timeout, 0.001)
        if not self.unanswered_label.strip():
            raise EexitError("--unanswered_label must not be blank.")

    @property
    def most_rows(self) -> int:
        """In one request. More than the queue holds could never be admitted."""
        return min(self.max_rows, self.max_queue)

    def body_limit(self, kind: InputKind) -> int:
        return self.max_body_bytes or (IMAGE_BODY_BYTES if kind == "image" else TEXT_BODY_BYTES)


def api_key() -> str | None:
    """The key in the environment. An empty one is more likely a missing secret than a wish for none."""
    key = os.environ.get(API_KEY)
    if key is not None and not key.strip():
        raise EexitError(f"{API_KEY} is set, but empty. Give it a key, or unset it to serve without one.")
    return key and key.strip()


ErrorType = Literal["Validation", "Overloaded", "Backend", "Unhealthy"]
"""As text-embeddings-inference spells them."""


class Refusal(EexitError):
    """A request that gets another status than 422, which is that of any other `EexitError`."""

    def __init__(self, status: int, message: str, error_type: ErrorType = "Validation") -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type


def overloaded(what: str) -> Refusal:
    return Refusal(429, f"The server is overloaded: {what}. Try again shortly.", "Overloaded")
