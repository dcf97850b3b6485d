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
from eexit.devices import evaluating, serving
from eexit.inputs import Input, probe_inputs
from eexit.methods.pathwise import PathwiseRule
from eexit.models.backbone import Hidden
from eexit.models.model import MultiExitModel


def count(function: Callable[[], object]) -> int:
    # The counter is blind to fused attention on the CPU, so run it as plain matrix products.
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            function()
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return counter.get_total_flops()


class FlopsModel:
    """Counts one row through the stages once. A block's count is a quadratic in the row's tokens."""

    def __init__(self, model: MultiExitModel) -> None:
        self.depths, self.chained, backbone = model.depths, model.heads.chained, model.backbone
        with evaluating(model), serving(model.device):
            batch = model.on_device(probe_inputs(model.kind)[:1])
            self.embedding, hidden = count(partial(backbone.embed, batch)), backbone.embed(batch)
            blocks, heads = [], list[int]()
            for index in range(backbone.n_blocks):
                blocks.append([count(partial(backbone.block, index, part)) for part in samples(hidden)])
                hidden = backbone.run(hidden, index, index + 1)
                if index + 1 in self.depths:
                    heads.append(count(partial(model.exit_logits, len(heads), hidden)))
        self.blocks = torch.tensor(blocks, dtype=torch.float64).cumsum(0)  # [blocks, 3]
        self.heads = torch.tensor(heads, dtype=torch.float64)

    def costs(self, lengths: Tensor) -> Costs:
        """For rows of these lengths, unpadded."""
        t = lengths.double()
        lagrange = torch.stack([(t - 2) * (t - 3) / 2, -(t - 1) * (t - 3), (t - 1) * (t - 2) / 2], dim=1)
        cumulative = self.embedding + lagrange @ self.blocks.T  # [rows, blocks]
        return exit_costs(self.depths, cumulative, self.heads, self.chained)


def exit_costs(depths: tuple[int, ...], blocks: Tensor, heads: Tensor, chained: bool) -> Costs:
    """From the cumulative cost of the blocks [rows, blocks]. Chained heads run whether scheduled or not."""
    backbone, full = blocks[:, [depth - 1 for depth in depths]], blocks[:, -1] + heads[-1]
    if chained:
        backbone, heads = backbone + heads.cumsum(0), torch.zeros_like(heads)
    return Costs(depths, blocks.shape[1], backbone, heads, full)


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
    return exit_costs(model.depths, blocks.cumsum(0)[None, 1:], heads, model.heads.chained)


def time_row(model: MultiExitModel, row: Input) -> Tensor:
    """Seconds for preprocessing and embedding, then for each block, then for each head."""
    rule = PathwiseRule(schedule=tuple(range(len(model.depths))), threshold=1.0)
    state, logits, clock = rule.start(Rows(torch.zeros(1, dtype=torch.int64))), None, Stopwatch(model.device)
    hidden = model.backbone.embed(model.on_device([row]))
    blocks, heads = [clock.lap()], list[float]()
    for index in range(model.backbone.n_blocks):
        hidden = model.backbone.run(hidden, index, index + 1)
        blocks.append(clock.lap())
        if index + 1 in model.depths:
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
