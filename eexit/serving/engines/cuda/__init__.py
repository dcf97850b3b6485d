"""Compiled stages replayed as CUDA graphs, with a fused exit test. Not yet run on a GPU."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.models.backbone import Batch
from eexit.models.model import MultiExitModel
from eexit.serving.engines import Call, InputRows, StageResult
from eexit.serving.engines.cuda.device import missing
from eexit.serving.engines.eager import EagerBf16, EagerEngine, in_bfloat16


class Graphs(EagerEngine):
    """Each shape is compiled and captured when a row first needs it.

    It pools rows on the GPU, so to the scheduler it is one stage that takes all the rows of an `add`.
    """

    name = "graphs"
    device_type = "cuda"
    runs_first_pass = False

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__(model)
        self.start_runner()

    def start_runner(self) -> None:
        from eexit.serving.engines.cuda.runner import Runner  # It imports Triton.

        self.runner = Runner(self.model)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runner"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.start_runner()

    @classmethod
    def unavailable(cls, device: torch.device, rule: Rule | None = None) -> str | None:
        return missing(device)

    def logits(self, inputs: Sequence[Input]) -> Tensor:
        return self.runner.record(inputs).logits

    def logits_and_strangeness(self, inputs: Sequence[Input]) -> Tensor:
        recorder = self.runner.record(inputs)
        return torch.cat([recorder.logits, recorder.strangeness[..., None]], dim=-1)

    def served_probe(self) -> Tensor:
        """The same graphs calibrate and serve."""
        return self.probe()

    def n_stages(self, call: Call) -> int:
        return 1

    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        return [range(len(rows))]

    def load(self, rows: InputRows) -> Batch:
        return {}

    def enter(self, rows: InputRows, loaded: Batch, call: Call) -> InputRows:
        return rows

    def room(self, queue: Sequence[Any], call: Call) -> tuple[int, bool]:
        return len(queue[0]), True

    def advance(self, position: int, parts: Sequence[Any], call: Call) -> StageResult:
        rows: InputRows = parts[0]
        decider = self.runner.run(
            rows.tokens, self.known(rows), call.policy, call.batch_size, rows.ids, call.monitored
        )
        ids = np.array(rows.ids)
        found = [replace(part, ids=ids[part.ids]) for part in decider.stopped]
        confidences = decider.confidences and [decider.confidences[place] for place in range(len(rows))]
        return StageResult(found, None, confidences or None)

    def computing(self) -> AbstractContextManager[Any]:
        """The runner sets its own modes."""
        return nullcontext()


class GraphsBf16(Graphs):
    """The same, with the backbone in bfloat16."""

    name = "graphs-bf16"
    precision = EagerBf16.precision
    rounding = EagerBf16.rounding
    tolerance = EagerBf16.tolerance

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__(in_bfloat16(model))
