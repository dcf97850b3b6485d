"""The one progress bar of every long phase, with an estimate of the time left."""

import math
import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

LOGGED_EVERY = 30.0
"""Seconds between a bar's lines where standard error is a file or a pipe."""


class Lines:
    """Writes each update of a bar as a line of its own."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():  # A nested bar moves the cursor up.
            print(line, file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None = None, *, desc: str, unit: str, **options: Any) -> tqdm:
    """A bar that vanishes when its phase ends. In a log, only a phase that proves long leaves any trace."""
    if not sys.stderr.isatty():
        options |= {
            "file": Lines(),
            "delay": LOGGED_EVERY,
            "mininterval": LOGGED_EVERY,
            "maxinterval": math.inf,
        }
    return tqdm(items, desc=desc, unit=unit, leave=False, **options)
