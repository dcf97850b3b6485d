"""The checks that a backbone's stages compute what its own forward pass does."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eexit.errors import EexitError
from eexit.inputs import InputKind, probe_inputs
from eexit.models.backbone import Backbone, Batch, Hidden

WINDOW_SETTINGS = re.compile(r"window|local_attention|attention_chunk|position_buckets|max_distance")
"""The settings of a transformers model that say how far attention reaches, in tokens."""
BEYOND_WINDOW = 32
SHORTEST_PROBE = 32
WORDS = "the a of and was very not but cat dog red green film bank card good dull late 3 No".split()  # noqa: SIM905


def agree(found: Tensor, expected: Tensor) -> bool:
    """Equal up to float32 rounding through a deep network."""
    tolerance = 1e-3 * float(expected.abs().mean()) + 1e-6
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-3, atol=tolerance)


def check_stages(backbone: Backbone, kind: InputKind, long_texts: bool = True) -> None:
    """Refuse a backbone whose stages differ from its forward pass. It must be in eval mode, on the CPU."""
    inputs = probe_inputs(kind)
    check_rows(backbone, inputs, backbone(backbone.prepare(inputs)), "a padded batch")
    if long_texts and (probe := long_probe(backbone, kind)):
        check_rows(backbone, *probe, "long texts. Check each block's window, mask and positions")


def check_rows(backbone: Backbone, inputs: Sequence[Any], expected: Tensor, what: str) -> None:
    """Run the rows together, each without the others from the middle block on, and the first alone."""
    middle, last = backbone.n_blocks // 2, backbone.n_blocks

    def finish(hidden: Hidden, start: int) -> Tensor:
        return backbone.pool(last - 1, backbone.run(hidden, start, last))

    embedded = backbone.embed(backbone.prepare(inputs))
    halfway = backbone.run(embedded, 0, middle)
    stepped = finish(halfway, middle)
    if not stepped.isfinite().all():
        raise EexitError(f"The backbone gives NaN or infinite features on {what}. Check its weights.")
    if not agree(stepped, expected):
        raise EexitError(f"The backbone's stages do not reproduce its own forward pass on {what}.")
    dropped = torch.cat([finish(halfway.select(slice(row, row + 1)), middle) for row in range(len(inputs))])
    alone = finish(backbone.embed(backbone.prepare(inputs[:1])), 0)
    if not (agree(alone, stepped[:1]) and agree(dropped, stepped)):
        raise EexitError("The backbone's features for a row depend on the other rows of its batch.")
    if embedded.lengths is not None and embedded.lengths.tolist() != list(backbone.lengths(inputs)):
        raise EexitError("The backbone's `lengths` must give the lengths that `embed` puts in `Hidden`.")


def long_probe(backbone: Backbone, kind: InputKind) -> tuple[Sequence[Any], Tensor] | None:
    """A text that is longer than every window and a shorter one, with what the forward pass gives for them.

    A backbone that does not cut its texts may fail on so long a one. It is then given shorter ones.
    """
    tokens = 0 if kind == "image" else probe_length(backbone)
    while tokens >= SHORTEST_PROBE:
        texts = [text_of(backbone, tokens // 4), text_of(backbone, tokens)]
        inputs = texts if kind == "text" else [(text, "No.") for text in texts]
        try:
            return inputs, backbone(backbone.prepare(inputs))
        except Exception:  # A user's code may refuse it in any way, such as by an assertion.
            tokens //= 2
    return None


def probe_length(backbone: Backbone) -> int:
    """In tokens. A window that no text can exceed, since texts are cut before it, does not count."""
    configs = {id(part.config): part.config for part in backbone.modules() if hasattr(part, "config")}
    windows = {window for config in configs.values() for window in windows_in(config)}
    beyond = [
        window + BEYOND_WINDOW
        for window in windows
        if not 1 < backbone.lengths([words(window + BEYOND_WINDOW)])[0] <= window // 2
    ]
    return max([backbone.probe_tokens, *beyond])


def windows_in(config: Any) -> list[int]:
    settings = getattr(config, "__dict__", {})
    values = [value for name, value in settings.items() if WINDOW_SETTINGS.search(name)]
    flat = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [value for value in flat if type(value) is int and value > 0]


def words(count: int) -> str:
    return " ".join(random.Random(count).choices(WORDS, k=count))


def text_of(backbone: Backbone, tokens: int) -> str:
    """A text of about so many tokens, or as many as the backbone keeps. A word may be several."""
    found = backbone.lengths([words(tokens)])[0]
    return words(tokens if found <= tokens else math.ceil(tokens * tokens / found) + 2)


def check_kept_head(backbone: Backbone, probe: Batch, found: Tensor) -> None:
    """Refuse a last exit whose logits for the probe are not those of the library's own classifier."""
    if not agree(found, backbone.classify(probe)):
        raise EexitError("eexit cannot reproduce the logits of this checkpoint's own classifier.")
