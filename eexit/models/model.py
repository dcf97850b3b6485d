"""A backbone with exit heads."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, InputKind, open_image, probe_inputs
from eexit.models.attach import check_kept_head, check_stages
from eexit.models.backbone import Backbone, Batch, Hidden, ModelSettings
from eexit.models.heads import POOLS, Heads, kept_head, make_head, make_pool, normalised
from eexit.progress import progress


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise EexitError(f"The batch size must be 1 or more; got {batch_size}.")


def length_batches(lengths: Tensor, batch_size: int) -> list[Tensor]:
    """Row numbers, shortest rows first. The plan depends on the lengths alone, never on the processes."""
    return list(lengths.argsort(stable=True).split(batch_size)) if len(lengths) else []


TOKENISED_AT_ONCE = 1024


class MultiExitModel(nn.Module):
    """Attaching checks the backbone's stages against its own forward pass, and refuses a mismatch.

    Args:
        checked: Whether this backbone was attached before, so that the check on long texts can be left out.
    """

    def __init__(
        self,
        backbone: Backbone,
        settings: ModelSettings,
        n_labels: int,
        kind: InputKind,
        checked: bool = False,
    ) -> None:
        super().__init__()
        if (backbone.modality == "image") != (kind == "image"):
            raise EexitError(
                f"--model.backbone reads {backbone.modality}s, and the data holds {kind.replace('_', ' ')}s."
            )
        self.backbone, self.settings, self.kind = backbone.float().cpu(), settings, kind
        self.depths, self.n_labels = exit_depths(backbone, settings), n_labels
        output = backbone.output_layer() if settings.keep_head else None
        if settings.keep_head and output is None:
            raise EexitError("--model.keep_head needs a trained classifier from transformers or timm.")
        if settings.pooling == "auto":
            raise EexitError("--model.pooling auto is for --agreement. Choose fixed, attention or tokens.")
        n_new = len(self.depths) - settings.keep_head
        with evaluating(backbone), serving(torch.device("cpu")):
            check_stages(backbone, kind, long_texts=not checked)
            probe = self.prepare(probe_inputs(kind))
            reached = list(self.at_exits(probe))
            attended = reached[:n_new] if settings.pooling in POOLS else ()
            self.attention = nn.ModuleList(make_pool(settings.pooling, hidden) for hidden in attended)
            states = list(enumerate(reached))
            features = [self.pool(*state) for state in states]
            self.fixed_widths = [self.fixed_pool(*state).shape[1] for state in states]
            if output is not None:
                check_kept_head(backbone, probe, output(features[-1]))
        widths = [part.shape[1] for part in features]
        heads = [
            make_head(settings.head, width, n_labels, settings.dropout, backbone) for width in widths[:n_new]
        ]
        heads += [] if output is None else [kept_head(output)]
        self.heads = Heads(heads, widths, chained=settings.head == "cascade" and output is None)
        self.detectors = nn.ModuleList()
        """For the out-of-scope test: none, or one for each exit. They are fitted after the heads."""

    @property
    def device(self) -> torch.device:
        return next(self.heads.parameters()).device

    def prepare(self, inputs: Sequence[Input]) -> Batch:
        return self.backbone.prepare(opened(inputs, self.backbone.plain_rgb))

    def reference(self, inputs: Sequence[Input]) -> Tensor:
        """[rows, labels] on the CPU: the logits of the kept classifier, as its own library runs it."""
        with evaluating(self.backbone), serving(self.device):
            batch = self.backbone.library_batch(opened(inputs, self.backbone.plain_rgb))
            return self.backbone.classify(
                {name: value.to(self.device) for name, value in batch.items()}
            ).cpu()

    def on_device(self, inputs: Sequence[Input]) -> Batch:
        device = self.device
        return {name: value.to(device) for name, value in self.prepare(inputs).items()}

    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        """Stand-ins for the inputs, which the other methods take without tokenising again."""
        return self.backbone.tokenised(inputs)

    def input_keys(self, inputs: Sequence[Input]) -> Tensor:
        """[rows] int64: a hash of the tokens or pixels that the model sees of each input."""
        rows = (
            inputs if self.kind == "image" else (x for part in chunks(inputs) for x in self.tokenised(part))
        )
        rows = progress(rows, total=len(inputs), desc="finding repeats", unit="row", delay=1)
        return torch.tensor([batch_key(self.prepare([row])) for row in rows], dtype=torch.int64)

    def lengths(self, inputs: Sequence[Input]) -> Tensor:
        """[rows]: tokens in each text; ones for images."""
        if self.kind == "image":
            return torch.ones(len(inputs), dtype=torch.int64)
        return torch.tensor(
            [length for part in chunks(inputs) for length in self.backbone.lengths(part)], dtype=torch.int64
        )

    def count_truncated(self, inputs: Sequence[Input]) -> int:
        return 0 if self.kind == "image" else sum(map(self.backbone.count_truncated, chunks(inputs)))

    def at_exits(self, batch: Batch) -> Iterator[Hidden]:
        hidden = self.backbone.embed(batch)
        for start, depth in zip((0, *self.depths), self.depths, strict=False):
            hidden = self.run(hidden, start, depth)
            yield hidden

    def run(self, hidden: Hidden, start: int, stop: int) -> Hidden:
        """Blocks `start` to `stop`. Before a kept head, the last block computes only what that head reads."""
        if self.settings.keep_head and start < stop == self.depths[-1]:
            return self.backbone.last_block(self.backbone.run(hidden, start, stop - 1))
        return self.backbone.run(hidden, start, stop)

    def fixed_pool(self, exit_index: int, hidden: Hidden) -> Tensor:
        """The part of an exit's features that no training changes while the backbone is frozen."""
        if self.settings.keep_head and exit_index == len(self.depths) - 1:
            return self.backbone.head_features(hidden)
        return self.backbone.pool(self.depths[exit_index] - 1, hidden)

    def pool(self, exit_index: int, hidden: Hidden) -> Tensor:
        features = self.fixed_pool(exit_index, hidden)
        if exit_index >= len(self.attention):
            return features
        return torch.cat([features, self.attention[exit_index](normalised(hidden), hidden.mask)], dim=1)

    def pooled(self, batch: Batch) -> list[Tensor]:
        return [self.pool(exit_index, hidden) for exit_index, hidden in enumerate(self.at_exits(batch))]

    def features(self, batch: Batch) -> Tensor:
        """[rows, features]: every exit's features side by side, as `heads` takes them."""
        return torch.cat(self.pooled(batch), dim=1)

    def forward(self, batch: Batch) -> Tensor:
        """Logits [rows, exits, labels]."""
        return self.heads(self.features(batch))

    def fixed_features(self, batch: Batch) -> Tensor:
        """[rows, features]: every exit's `fixed_pool` side by side, as the detectors are fitted on them."""
        return torch.cat([self.fixed_pool(*state) for state in enumerate(self.at_exits(batch))], dim=1)

    def outputs(self, features: Tensor) -> Tensor:
        """The logits of these `features`. With detectors, one more column follows: the strangeness."""
        logits = self.heads(features)
        if not self.detectors:
            return logits
        parts = zip(self.detectors, features.split(self.heads.widths, dim=1), self.fixed_widths, strict=True)
        strangeness = torch.stack([detector(part[:, :width]) for detector, part, width in parts], dim=1)
        return torch.cat([logits, strangeness[..., None]], dim=-1)

    def strangeness(self, exit_index: int, hidden: Hidden) -> Tensor:
        """[rows]: how unlike the train rows these are at one exit."""
        return self.detectors[exit_index](self.fixed_pool(exit_index, hidden))

    def exit_logits(self, exit_index: int, hidden: Hidden, previous: Tensor | None = None) -> Tensor:
        return self.heads.logits(exit_index, self.pool(exit_index, hidden), previous)

    def advance(self, hidden: Hidden, logits: Tensor | None, start: int, stop: int) -> tuple[Hidden, Tensor]:
        """From just after exit `start` (-1: the embedding) to the logits of exit `stop`.

        Chained heads build on `logits`, and those in between run too. Other heads in between are skipped.
        """
        depth = self.depths[start] if start >= 0 else 0
        for exit_index in range(start + 1 if self.heads.chained else stop, stop + 1):
            hidden, depth = self.run(hidden, depth, self.depths[exit_index]), self.depths[exit_index]
            logits = self.exit_logits(exit_index, hidden, logits)
        assert logits is not None
        return hidden, logits


def opened(inputs: Sequence[Input], plain: bool) -> list[Any]:
    return [
        open_image(value, plain) if isinstance(value, EncodedImage | Image.Image) else value
        for value in inputs
    ]


def batch_key(batch: Batch) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for name, value in sorted(batch.items()):
        digest.update(f"{name}{list(value.shape)}".encode())
        digest.update(value.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return int.from_bytes(digest.digest(), "little", signed=True)


def chunks(inputs: Sequence[Input]) -> Iterator[list[Input]]:
    rows = iter(inputs)
    return iter(lambda: list(islice(rows, TOKENISED_AT_ONCE)), [])


def exit_depths(backbone: Backbone, settings: ModelSettings) -> tuple[int, ...]:
    exits = backbone.default_exits() if settings.exits is None else settings.exits
    first, last = int(backbone.output_layer() is None), backbone.n_blocks
    if not exits or not all(first <= depth <= last for depth in exits):
        raise EexitError(f"--model.exits must list blocks from {first} to {last}; got {exits}.")
    if settings.keep_head and set(exits) == {last}:
        raise EexitError(f"--model.exits needs a block before {last}, where the checkpoint's own head is.")
    return tuple(sorted({*exits, last} if settings.keep_head else set(exits)))
