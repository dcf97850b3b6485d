"""Offering a fit the cheap first passes of its ViT, and keeping the one that the design role chooses."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from eexit import distributed
from eexit.conformal.outputs import ExitOutputs, JoinedLogits
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import Input, probe_inputs
from eexit.methods.search.first_pass import best_first_pass, check_comparable, numbers_exits
from eexit.methods.settings import PROMISES
from eexit.models.attach import agree
from eexit.models.backbone import Backbone, ModelSettings
from eexit.models.flops import first_pass_flops, first_pass_seconds
from eexit.models.model import MultiExitModel, length_batches
from eexit.models.outputs import batches_on_device, collect, split_outputs
from eexit.models.token_merging import MergedTokens, merge_schedule, merging_blocks
from eexit.serving.engines.choice import engine_type
from eexit.tasks import Request
from eexit.tasks.classification.engines import check_first_pass

PACES = (1.0, 1.25, 1.5)
"""Of the offered passes. At a pace of 1 the tokens last exactly to the last block."""
LEAST_TOKENS = 32
"""With fewer, no pass is offered unless it is asked for."""


def has_asked_pass(settings: ModelSettings) -> bool:
    """Whether the model gets a first pass whatever the design role says, so that the options count it."""
    return settings.merge_tokens not in (None, 0, "auto")


def asked_passes(request: Request, backbone: Backbone, exits: Sequence[int]) -> list[int]:
    """For each pass that the request offers, the tokens that a block merges. `exits` are the model's."""
    asked, method = request.model.merge_tokens, request.method
    engines = [engine_type(name) for name in request.engines or ()]
    if asked is None:
        wanted = method.method in PROMISES.values() and not numbers_exits(method) and 0 not in exits
        possible = wanted and all(each.runs_first_pass for each in engines)
        return paced(mergeable_tokens(backbone, LEAST_TOKENS) if possible else 0, max(exits))
    if not asked:
        return []
    check_first_pass(engines)
    if asked == "auto":
        check_comparable(method)
    if 0 in exits:
        raise EexitError("--model.merge_tokens cannot go with an exit on the embeddings. Leave out exit 0.")
    if not (tokens := mergeable_tokens(backbone, 2)):
        raise EexitError(
            "--model.merge_tokens needs a ViT, DeiT, DINOv2, CLIP or SigLIP with standard blocks, and two "
            "patches or more."
        )
    if asked != "auto" and asked > tokens // 2:
        raise EexitError(
            f"--model.merge_tokens is {asked}, and a block can merge at most half of its {tokens} patches."
        )
    return paced(tokens, max(exits)) if asked == "auto" else [asked]


def paced(tokens: int, n_blocks: int) -> list[int]:
    return sorted(
        {min(max(1, round(pace * tokens / merging_blocks(n_blocks))), tokens // 2) for pace in PACES} - {0}
    )


def mergeable_tokens(backbone: Backbone, least: int) -> int:
    """The backbone's patches. 0 with fewer than `least`, or if its blocks are more than their parts."""
    if (protected := backbone.summary_tokens) is None:
        return 0
    with evaluating(backbone), serving(torch.device("cpu")):
        hidden = backbone.embed(backbone.prepare(probe_inputs("image")[:1]))
        if (count := hidden.values.shape[1] - protected) < least:
            return 0
        tokens = MergedTokens.of(hidden.values, protected)
        try:
            for index in range(backbone.n_blocks):
                tokens = tokens.through(backbone.block_parts(index), 0)
        except (AttributeError, RuntimeError, ValueError):  # A relative of the family has other layers.
            return 0
        return count if agree(tokens.values, backbone.run(hidden, 0, backbone.n_blocks).values) else 0


@dataclass(frozen=True)
class Offer:
    """A model, and its outputs on the design rows."""

    model: MultiExitModel
    design: ExitOutputs

    def merging(self, count: int, inputs: Sequence[Input], batch_size: int) -> Self:
        """With a first pass. `inputs` are the design rows'. Under DDP every process must call this."""
        model = self.model.with_first_pass(merge_schedule(count, self.model.depths[-1]))
        batches = length_batches(model.lengths(inputs), batch_size)
        prepared = batches_on_device(model, inputs, distributed.shard(batches))
        with closing(prepared), evaluating(model), serving(model.device):
            found = collect(
                lambda _: model.first_outputs(next(prepared)).cpu(), batches, f"design, merging {count}"
            )
        logits, strangeness = split_outputs(found, bool(model.detectors))
        rows, costs = self.design.rows, self.design.costs
        if strangeness is not None and rows.strangeness is not None:
            rows = replace(rows, strangeness=torch.cat([strangeness, rows.strangeness], 1))
        latency = costs.latency and costs.latency.with_first_pass(*first_pass_seconds(model, inputs))
        costs = replace(costs.with_first_pass(*first_pass_flops(model)), latency=latency)
        design = replace(self.design, logits=JoinedLogits(logits, self.design.logits), rows=rows, costs=costs)
        return type(self)(model, design)


def with_first_pass(
    plain: Offer, counts: Sequence[int], inputs: Sequence[Input], request: Request, n_calibration: int
) -> tuple[Offer, dict[str, Any]]:
    """The offer to keep, and the record of any choice. Of the calibration role, it knows only the size."""
    offers = {count: plain.merging(count, inputs, request.training.eval_batch_size) for count in counts}
    if not offers or isinstance(request.model.merge_tokens, int):
        return next(iter(offers.values()), plain), {}
    designs = {count: offer.design for count, offer in offers.items()}
    best, prices = distributed.broadcast(
        lambda: best_first_pass(request.method, plain.design, designs, n_calibration)
    )
    record = {"offered": list(counts), "merged": best, "prices": {str(key): prices[key] for key in prices}}
    return offers.get(best, plain), {"first_pass": record}
