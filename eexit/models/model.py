"""A backbone with exit heads."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from eexit.conformal.outputs import path_depths
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import EncodedImage, Input, InputKind, open_image, probe_inputs
from eexit.models.attach import check_kept_head, check_stages
from eexit.models.backbone import Backbone, Batch, Hidden, ModelSettings
from eexit.models.heads import POOLS, Heads, kept_head, make_head, make_pool, normalised
from eexit.models.token_merging import MergedTokens
from eexit.progress import progress


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise EexitError(f"The batch size must be 1 or more; got {batch_size}.")


def length_batches(lengths: Tensor, batch_size: int) -> list[Tensor]:
    """Row numbers, shortest rows first. The plan depends on the lengths alone, never on the processes."""
    return list(lengths.argsort(stable=True).split(batch_size)) if len(lengths) else []


TOKENISED_AT_ONCE = 1024


FIRST_PASS_TOLERANCE = 5e-2
"""How far other arithmetic may move a first pass's logits, as a share of the largest. Where two matches
nearly tie, it merges other tokens."""


@dataclass(frozen=True)
class Restart(Hidden):
    """The embedding, from which rows go on after the first pass."""

    strangeness: Tensor | None = None
    """[rows]: at the end of that pass, if the model has detectors."""


class MultiExitModel(nn.Module):
    """Attaching checks the backbone's stages against its own forward pass, and refuses a mismatch.

    A row's path has a step for each exit, after one for any first pass. `forward`, `path_outputs`, `advance`
    and `strangeness` count those steps. All else counts the heads' exits.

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
        self.first_pass: tuple[int, ...] = ()
        """The tokens that each block merges in a cheap pass to the last exit, if rows begin with one."""

    def with_first_pass(self, counts: Sequence[int]) -> Self:
        """The same modules under another first pass."""
        model = copy.copy(self)
        model._modules = dict(self._modules)
        model.first_pass = tuple(counts)
        return model

    def path_depths(self, schedule: Sequence[int] = (0,)) -> tuple[int, ...]:
        """The blocks run by each step, over all passes. A schedule may leave out the first pass."""
        return path_depths(self.depths, schedule[0] == 0) if self.first_pass else self.depths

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
        """Logits [rows, steps, labels]."""
        logits = self.heads(self.features(batch))
        if not self.first_pass:
            return logits
        return torch.cat([self.first_outputs(batch)[..., : self.n_labels], logits], dim=1)

    def path_outputs(self, batch: Batch, features: Tensor | None = None) -> Tensor:
        """`outputs` for every step. The batch's `features` may be known already."""
        outputs = self.outputs(self.features(batch) if features is None else features)
        return torch.cat([self.first_outputs(batch), outputs], dim=1) if self.first_pass else outputs

    def first_outputs(self, batch: Batch) -> Tensor:
        """`outputs` for the first pass alone."""
        restart, logits = self.run_first_pass(self.embed(batch))
        strangeness = [] if restart.strangeness is None else [restart.strangeness[:, None]]
        return torch.cat([logits, *strangeness], dim=1)[:, None]

    def embed(self, batch: Batch) -> Hidden:
        """Before a first pass, rows are embedded one at a time, for the reason that they run it so."""
        if not self.first_pass:
            return self.backbone.embed(batch)
        rows = zip(*(value.split(1) for value in batch.values()), strict=True)
        return Hidden.join([self.backbone.embed(dict(zip(batch, row, strict=True))) for row in rows])

    def run_first_pass(self, embedded: Hidden) -> tuple[Restart, Tensor]:
        """What rows go on from, and the last exit's logits on merged tokens.

        Rows run one at a time. A batch's size moves the last digits, and those decide between matches that
        nearly tie. An exported graph is traced on all rows, and its engine gives it one at a time.
        """
        rows = [embedded.values] if torch.compiler.is_exporting() else embedded.values.split(1)
        ends, logits = zip(*map(self.merging, rows), strict=True)
        last = len(self.depths) - 1
        strangeness = (
            self.detectors[last](self.fixed_pool(last, Hidden.join(ends))) if self.detectors else None
        )
        return Restart(embedded.values, strangeness=strangeness), torch.cat(logits)

    def merging(self, values: Tensor) -> tuple[Hidden, Tensor]:
        """The last exit's activations and logits, with each token standing for all that merged into it."""
        tokens, logits = MergedTokens.of(values, self.backbone.summary_tokens or 0), None
        for depth, count in enumerate(self.first_pass, 1):
            tokens = tokens.through(self.backbone.block_parts(depth - 1), count)
            if depth == self.depths[-1] or (self.heads.chained and depth in self.depths):
                hidden = Hidden(tokens.unmerged())
                logits = self.exit_logits(self.depths.index(depth), hidden, logits)
        assert logits is not None
        return hidden, logits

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

    def strangeness(self, step: int, hidden: Hidden) -> Tensor:
        """[rows]: how unlike the train rows these are, from what `advance` gave at one step."""
        if isinstance(hidden, Restart) and hidden.strangeness is not None:
            return hidden.strangeness
        exit_index = step - bool(self.first_pass)
        return self.detectors[exit_index](self.fixed_pool(exit_index, hidden))

    def exit_logits(self, exit_index: int, hidden: Hidden, previous: Tensor | None = None) -> Tensor:
        return self.heads.logits(exit_index, self.pool(exit_index, hidden), previous)

    def advance(self, hidden: Hidden, logits: Tensor | None, start: int, stop: int) -> tuple[Hidden, Tensor]:
        """From just after step `start` (-1: the embedding) to the logits of step `stop`.

        Chained heads build on `logits`, and those in between run too. Other heads in between are skipped.
        """
        if self.first_pass:
            if stop == 0:
                return self.run_first_pass(hidden)
            logits = logits if start > 0 else None
            start, stop = max(start - 1, -1), stop - 1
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
