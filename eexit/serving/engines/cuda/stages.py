"""A model as compiled steps of fixed shape, which read nothing back from the GPU and so can be captured."""

import copy
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from eexit.devices import serving
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.models import Hidden, MultiExitModel
from eexit.models.backbone import Backbone, Batch, StoredBackbone
from eexit.models.heads import FixedLength
from eexit.serving.engines.cuda.device import Cuda

TOKEN_BUCKETS = tuple(sorted(size << power for size in (32, 48) for power in range(10)))
FEWEST_ROWS = 8
MOST_LABELS = 2**15
MASK = "attention_mask"

IDLE = (1, -1, 0)
"""A header's length, slot and ticket for a row of padding. The kernels pass over it."""


def row_bucket(rows: int) -> int:
    return max(FEWEST_ROWS, 1 << (rows - 1).bit_length())


def idle_header(rows: int) -> Tensor:
    return torch.tensor(IDLE)[:, None].repeat(1, rows)


@dataclass(frozen=True)
class Bucket:
    """The buffers from which the graphs of one shape read."""

    header: Tensor
    """[3, rows]: each row's length, slot and ticket."""
    batch: Batch
    tokens: int
    """1 for images."""


@dataclass(frozen=True)
class Flow(Hidden):
    """Activations after `depth` blocks, with their lengths on the GPU and one mask for all the blocks."""

    mask: Tensor | None = None
    depth: int = 0


def embed(model: MultiExitModel, batch: Batch) -> Tensor:
    return model.backbone.embed(batch).values.contiguous()


def last_block(backbone: Backbone, flow: Flow) -> tuple[Tensor, Tensor | None]:
    hidden = backbone.last_block(flow)
    return hidden.values, hidden.lengths


def summarise(
    model: MultiExitModel, index: int, layers: tuple[nn.Module, ...], values: Tensor, lengths: Tensor | None
) -> Tensor:
    features = model.pool(index, Hidden(values, lengths))
    for layer in layers:
        features = layer(features)
    return features


def strangeness(model: MultiExitModel, index: int, values: Tensor, lengths: Tensor | None) -> Tensor:
    return model.strangeness(index, Hidden(values, lengths))


def token_mask(lengths: Tensor, tokens: int) -> Tensor:
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


class CompiledStages:
    """Blocks are compiled one at a time. Like blocks then share their code, under every schedule."""

    def __init__(self, gpu: Cuda, model: MultiExitModel) -> None:
        self.gpu, self.model, self.is_text = gpu, model, model.kind != "image"
        # A bfloat16 backbone leaves its blocks to the one inside it. The copy shares the weights.
        self.uncompiled: Backbone = getattr(model.backbone, "inner", model.backbone)
        self.backbone: Any = copy.copy(self.uncompiled)
        if not isinstance(self.backbone, StoredBackbone):
            raise EexitError(
                "The graphs engines cannot capture a backbone of your own. Use the eager engine."
            )
        if model.n_labels > MOST_LABELS:
            raise EexitError(f"The graphs engines take at most {MOST_LABELS:,} labels. Use the eager engine.")
        backbone: Any = self.backbone
        backbone.stages = tuple(map(gpu.compile, backbone.stages))
        self.longest: int = backbone.preprocessor.spec.max_length if self.is_text else 1
        self.embed, self.summarise = gpu.compile(embed), gpu.compile(summarise)
        self.token_mask = gpu.compile(token_mask)
        self.last_block = gpu.compile(last_block)
        self.strangeness = gpu.compile(strangeness)
        self.example = model.prepare(probe_inputs(model.kind)[:1])

    def token_bucket(self, length: int) -> int:
        """It never passes the model's own limit, where its table of positions ends."""
        sizes = (*TOKEN_BUCKETS, max(self.longest, TOKEN_BUCKETS[-1]))
        return min(sizes[bisect_left(sizes, length)], self.longest)

    def length(self, batch: Batch) -> int:
        return batch[MASK].shape[1] if self.is_text else 1

    def bucket(self, rows: int, tokens: int) -> Bucket:
        batch = {
            name: torch.zeros(
                (rows, tokens) if self.is_text else (rows, *value.shape[1:]),
                dtype=value.dtype,
                device=self.gpu.device,
            )
            for name, value in self.example.items()
            if name != MASK
        }
        return Bucket(idle_header(rows).to(self.gpu.device), batch, tokens)

    def row_layouts(self) -> dict[int, Tensor]:
        """By depth: an empty tensor of the type and shape of a token's activations, or of an image's."""
        backbone, layouts = self.model.backbone, {}
        with serving(self.gpu.device):
            hidden = backbone.embed({name: value.to(self.gpu.device) for name, value in self.example.items()})
            for depth in range(self.model.depths[-1] + 1):
                hidden = backbone.run(hidden, max(0, depth - 1), depth)
                shape = hidden.values.shape[2 if self.is_text else 1 :]
                layouts[depth] = torch.empty(shape, dtype=hidden.values.dtype, device="meta")
        return layouts

    def start(self, bucket: Bucket) -> Flow:
        # The adapters' `embed` reads the mask only for lengths on the CPU, and the header replaces those.
        rows = bucket.header.shape[1]
        mask = {MASK: torch.ones(rows, bucket.tokens, dtype=torch.int64)} if self.is_text else {}
        return self.resume(bucket, self.embed(self.model, bucket.batch | mask), 0)

    def resume(self, bucket: Bucket, values: Tensor, depth: int) -> Flow:
        if not self.is_text:
            return Flow(values, depth=depth)
        return Flow(values, bucket.header[0], self.token_mask(bucket.header[0], bucket.tokens), depth)

    def run(self, flow: Flow, depth: int) -> Flow:
        for index in range(flow.depth, depth):
            if self.model.settings.keep_head and index + 1 == self.model.depths[-1]:
                flow = Flow(*self.last_block(self.uncompiled, flow), depth=index + 1)
            else:
                flow = replace(flow, values=self.backbone.block(index, flow), depth=index + 1)
        return flow

    def reach(
        self, flow: Flow, schedule: tuple[int, ...], position: int, head: Callable[[int, Flow], None]
    ) -> Flow:
        """Run on to a scheduled exit, calling `head` for each chained head that lies before it."""
        if self.model.heads.chained:
            for index in range(schedule[position - 1] + 1 if position else 0, schedule[position]):
                flow = self.run(flow, self.model.depths[index])
                head(index, flow)
        return self.run(flow, self.model.depths[schedule[position]])

    def features(self, index: int, flow: Flow) -> Tensor:
        """What the output layer of an exit's head reads."""
        *layers, output = self.model.heads[index].children()
        features = self.summarise(self.model, index, tuple(layers), flow.values, flow.lengths)
        return output.scaled(features) if isinstance(output, FixedLength) else features
