"""What each exit costs: FLOPs, counted once, and seconds, measured one row at a time.

A multiply-add of a matrix product or convolution, attention included, counts two.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from eexit.conformal.outputs import Costs, ExitOutputs, Rows
from eexit.devices import evaluating, serving, unfused_layers
from eexit.inputs import Input, probe_inputs
from eexit.methods.pathwise import PathwiseRule
from eexit.models.backbone import Hidden
from eexit.models.model import MultiExitModel


def count(function: Callable[[], object]) -> int:
    # The counter is blind to fused attention on the CPU, so run it as plain matrix products.
    with unfused_layers(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


class FlopsModel:
    """Counts one row through the stages once. Each count is a quadratic in the row's tokens."""

    def __init__(self, model: MultiExitModel) -> None:
        self.depths, self.chained, backbone = model.depths, model.heads.chained, model.backbone
        with evaluating(model), serving(model.device):
            hidden = backbone.embed(model.on_device(probe_inputs(model.kind)[:1]))
            blocks, heads = [embedding_counts(model, hidden.lengths is not None)], list[list[int]]()
            for depth in range(backbone.n_blocks + 1):
                if depth:
                    blocks.append(counts(partial(model.run, start=depth - 1, stop=depth), hidden))
                    hidden, before = model.run(hidden, depth - 1, depth), hidden
                if depth in self.depths:
                    heads.append(counts(partial(model.exit_logits, len(heads)), hidden))
            whole = (
                counts(partial(backbone.block, depth - 1), before) if model.settings.keep_head else blocks[-1]
            )
        self.blocks = torch.tensor(blocks, dtype=torch.float64).cumsum(0)  # [1 + blocks, 3]
        self.heads = torch.tensor(heads, dtype=torch.float64)  # [exits, 3]
        self.unread = torch.tensor(whole, dtype=torch.float64) - torch.tensor(blocks[-1], dtype=torch.float64)
        """What the plain model computes in its last block, and a kept head never reads."""
        self.first_pass = first_pass_flops(model) if model.first_pass else None

    def costs(self, lengths: Tensor) -> Costs:
        """For rows of these lengths, unpadded."""
        t = lengths.double()
        lagrange = torch.stack([(t - 2) * (t - 3) / 2, -(t - 1) * (t - 3), (t - 1) * (t - 2) / 2], dim=1)
        cumulative = lagrange @ self.blocks.T  # [rows, 1 + blocks]
        by_length = bool((self.heads.diff() != 0).any())
        heads = lagrange @ self.heads.T if by_length else self.heads[:, 0]
        costs = exit_costs(self.depths, cumulative, heads, self.chained, lagrange @ self.unread)
        return costs.with_first_pass(*self.first_pass) if self.first_pass else costs


def first_pass_flops(model: MultiExitModel) -> tuple[int, int]:
    """Of the embedding, and of the rest of the first pass with its head and any detector."""
    with evaluating(model), serving(model.device):
        batch = model.on_device(probe_inputs(model.kind)[:1])
        return count(partial(model.embed, batch)), count(partial(model.run_first_pass, model.embed(batch)))


def exit_costs(
    depths: tuple[int, ...], blocks: Tensor, heads: Tensor, chained: bool, unread: Tensor | float = 0.0
) -> Costs:
    """From the cumulative cost of the embeddings and blocks [rows, 1 + blocks], and that of each head.

    `heads` is [exits] or [rows, exits]. Chained heads run whether scheduled or not.
    """
    backbone, full = blocks[:, list(depths)], blocks[:, -1] + heads[..., -1] + unread
    if chained:
        backbone, heads = backbone + heads.cumsum(-1), heads.new_zeros(len(depths))
    if heads.ndim == 1:
        return Costs(depths, blocks.shape[1] - 1, backbone, heads, full)
    return Costs(depths, blocks.shape[1] - 1, backbone, heads.mean(0), full, row_heads=heads)


def with_detectors(costs: Costs, model: MultiExitModel) -> Costs:
    """The costs with any detectors, which run at every scheduled exit and not in the plain model."""
    if not model.detectors:
        return costs
    counted = [0] if model.first_pass else []
    added = torch.tensor([*counted, *(detector.flops for detector in model.detectors)], dtype=torch.float64)
    row_heads = None if costs.row_heads is None else costs.row_heads + added
    return replace(costs, heads=costs.heads + added, row_heads=row_heads)


def embedding_counts(model: MultiExitModel, by_token: bool) -> list[int]:
    """At 1, 2 and 3 tokens, on the line through the two probes. ELECTRA's embedding projects each token."""
    probes = probe_inputs(model.kind)
    short, long = (count(partial(model.backbone.embed, model.on_device([row]))) for row in probes)
    few, many = model.lengths(probes).tolist()
    each = (long - short) // (many - few) if by_token and many != few else 0
    return [short + each * (tokens - few) for tokens in (1, 2, 3)]


def counts(function: Callable[[Hidden], object], hidden: Hidden) -> list[int]:
    return [count(partial(function, part)) for part in samples(hidden)]


def samples(hidden: Hidden) -> list[Hidden]:
    """The row at 1, 2 and 3 tokens. A row of fixed shape has "length" 1, so the other two are never read."""
    if hidden.lengths is None:
        return [hidden] * 3
    return [Hidden(hidden.values[:, :1].repeat(1, tokens, 1), torch.tensor([tokens])) for tokens in (1, 2, 3)]


TIMED_ROWS, REPEATS = 24, 3


def with_latency(outputs: ExitOutputs, model: MultiExitModel, inputs: Sequence[Input]) -> ExitOutputs:
    return replace(outputs, costs=replace(outputs.costs, latency=measure_latency(model, inputs)))


def measure_latency(model: MultiExitModel, inputs: Sequence[Input]) -> Costs:
    """The mean over the first few rows of each step's median time. A head's time includes one set test."""
    with evaluating(model), serving(model.device), torch.inference_mode():
        rows = [inputs[row] for row in range(min(TIMED_ROWS, len(inputs)))]
        times = torch.stack([torch.stack([time_row(model, row) for row in rows]) for _ in range(REPEATS)])
    blocks, heads = times.median(0).values.mean(0).split([1 + model.backbone.n_blocks, len(model.depths)])
    costs = exit_costs(model.depths, blocks.cumsum(0)[None], heads, model.heads.chained)
    return costs.with_first_pass(*first_pass_seconds(model, inputs)) if model.first_pass else costs


def first_pass_seconds(model: MultiExitModel, inputs: Sequence[Input]) -> tuple[float, float]:
    """As `first_pass_flops`, with preprocessing. All images take as long, so these are medians over a few."""
    times = []
    with evaluating(model), serving(model.device), torch.inference_mode():
        for row in range(min(TIMED_ROWS, len(inputs))):
            clock = Stopwatch(model.device)
            hidden = model.embed(model.on_device([inputs[row]]))
            embedding = clock.lap()
            model.run_first_pass(hidden)
            times.append([embedding, clock.lap()])
    embedding, rest = torch.tensor(times).median(0).values.tolist()
    return embedding, rest


def time_row(model: MultiExitModel, row: Input) -> Tensor:
    """Seconds for preprocessing and embedding, then for each block, then for each head."""
    rule = PathwiseRule(schedule=tuple(range(len(model.depths))), threshold=1.0)
    state, logits, clock = rule.start(Rows(torch.zeros(1, dtype=torch.int64))), None, Stopwatch(model.device)
    hidden = model.backbone.embed(model.on_device([row]))
    blocks, heads = [clock.lap()], list[float]()
    for depth in range(model.backbone.n_blocks + 1):
        if depth:
            hidden = model.run(hidden, depth - 1, depth)
            blocks.append(clock.lap())
        if depth in model.depths:
            logits = model.exit_logits(len(heads), hidden, logits)
            state, _ = rule.step(state, len(heads), logits.cpu())
            heads.append(clock.lap())
    return torch.tensor(blocks + heads, dtype=torch.float64)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.last = device, time.perf_counter()

    def lap(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        start, self.last = self.last, time.perf_counter()
        return self.last - start
