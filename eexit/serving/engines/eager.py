"""The eager engines: plain PyTorch in float32, and with the backbone in bfloat16."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from eexit.conformal.exchangeability import confidence
from eexit.conformal.outputs import Rows
from eexit.devices import evaluating, serving
from eexit.inputs import Input, input_key, probe_inputs
from eexit.methods.base import Rule, State, select
from eexit.metrics.routed import drift_scores
from eexit.models.backbone import Backbone, Batch, Hidden, plain_preprocessor
from eexit.models.flops import FlopsModel
from eexit.models.model import MultiExitModel, length_batches
from eexit.models.outputs import loading_threads
from eexit.models.token_merging import BlockParts
from eexit.preprocessing import TextPreprocessor, TextSpec
from eexit.run import DEFAULT_ENGINE
from eexit.run.certificate import LOGITS, REFERENCE, Arithmetic
from eexit.run.folder import Run
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.serving.engines import (
    ActiveRows,
    Call,
    Engine,
    InputRows,
    StageResult,
    Stopped,
    all_finite,
    not_finite,
    room_for,
)

PADDING_PER_THREAD, LEAST_PADDING = 32, 64
"""In tokens. Running a block once more costs a CPU about as much as this many tokens do."""


@dataclass(frozen=True)
class ActiveBatch:
    """Rows between two stages."""

    ids: Tensor
    hidden: Hidden
    state: State
    logits: Tensor | None = None
    """The last exit's, where the next head builds on them."""

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        logits = None if self.logits is None else self.logits[rows]
        return type(self)(self.ids[rows], self.hidden.select(rows), select(self.state, rows), logits)

    @property
    def tokens(self) -> int:
        """In each row, with its padding. Images count as none."""
        return 0 if self.hidden.lengths is None else self.hidden.values.shape[1]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        state = {name: torch.cat([part.state[name] for part in parts]) for name in parts[0].state}
        logits = [part.logits for part in parts if part.logits is not None]
        ids, hidden = torch.cat([part.ids for part in parts]), Hidden.join([part.hidden for part in parts])
        return cls(ids, hidden, state, torch.cat(logits) if logits else None)


class UnhashedRows(Rows):
    """Rows whose inputs are hashed only if a rule reads their keys."""

    inputs: Sequence[Input]

    def __init__(self, inputs: Sequence[Input], groups: Sequence[str] | None = None) -> None:
        vars(self).update(inputs=inputs, groups=groups)

    @cached_property
    def keys(self) -> Tensor:
        return torch.tensor([input_key(value) for value in self.inputs])

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.inputs[rows], None if self.groups is None else self.groups[rows])


class EagerEngine(Engine):
    """Runs every model and rule on every device. A new engine for torch models is a subclass of it.

    Args:
        model: In eval mode and on its device. The engine never changes it. One that it cannot compute is
            refused with an EexitError.
    """

    name = DEFAULT_ENGINE
    precision = "float32"
    rounding = 1e-3
    """How far the batch, the device or a library may move the difference between two logits."""
    tolerance = 2e-3
    """How far its probe logits may be from those that it was calibrated with, as a share of the largest."""
    device_type: ClassVar[str | None] = None
    """The only kind of device that it runs on, if there is one."""
    runs_first_pass: ClassVar[bool] = True
    """Whether it can run a model that begins with a pass on merged tokens."""
    most_tokens = math.inf
    """In one batch, padding included."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.device
        self.kind = model.kind
        self.loading_threads = loading_threads(model)

    @classmethod
    def unavailable(cls, device: torch.device, rule: Rule | None = None) -> str | None:
        """Why it cannot run here, as a clause such as "Triton is not installed"; None if it can."""
        if cls.device_type in (None, device.type):
            return None
        return "it runs on the CPU only" if cls.device_type == "cpu" else "it needs a CUDA GPU"

    @classmethod
    def arithmetic(cls, device: torch.device) -> Arithmetic:
        return Arithmetic(engine=cls.name, precision=cls.precision, device=device.type, rounding=cls.rounding)

    def logits(self, inputs: Sequence[Input]) -> Tensor:
        """[rows, exits, labels], float32 on the CPU: one batch, in the arithmetic that it serves in."""
        with evaluating(self.model), serving(self.device):
            return self.model(self.model.on_device(inputs)).cpu()

    def logits_and_strangeness(self, inputs: Sequence[Input]) -> Tensor:
        """`logits` with one more column, for a model that has detectors."""
        with evaluating(self.model), serving(self.device):
            return self.model.path_outputs(self.model.on_device(inputs)).cpu()

    @classmethod
    def measures_strangeness(cls) -> bool:
        """Whether it can run the out-of-scope test. With its own `logits`, it needs its own strangeness."""
        methods = next(
            vars(each) for each in cls.__mro__ if {"logits", "logits_and_strangeness"} & vars(each).keys()
        )
        return "logits_and_strangeness" in methods

    def outputs(self, inputs: Sequence[Input]) -> Tensor:
        """What it is calibrated on: `MultiExitModel.path_outputs` in its own arithmetic."""
        return self.logits_and_strangeness(inputs) if self.model.detectors else self.logits(inputs)

    def probe(self) -> Tensor:
        """The logits of two fixed inputs, by which a later load knows the same arithmetic."""
        return self.logits(probe_inputs(self.kind))

    def served_probe(self) -> Tensor:
        """The probe's logits by the steps that serve rows, which must agree with `logits`."""
        inputs = probe_inputs(self.kind)
        with self.computing():
            hidden = self.embed(self.model.on_device(inputs))
            batch, path = ActiveBatch(torch.arange(len(inputs)), hidden, {}), []
            for stop in range(len(self.model.path_depths())):
                batch, logits = self.run_blocks(batch, stop - 1, stop)
                path.append(logits.cpu())
        return torch.stack(path, 1)

    def float32_model(self, run: Run) -> MultiExitModel:
        return self.model if self.precision == "float32" else load_model(run, self.device)

    def full_model(self, run: Run) -> Callable[[Sequence[Input]], Tensor]:
        """Gives the logits of the run's kept classifier, in float32 and as its own library runs it."""
        return self.float32_model(run).reference

    def monitor_scores(self, run: Run) -> ArrayLike:
        """The calibration rows' scores at the first scheduled exit, which every row reaches."""
        if REFERENCE in run.certificate.fingerprints:  # A run of format 1 has only its logits.
            with np.load(run.folder / REFERENCE) as stored:
                return stored["scores_by_exit"][:, [run.rule.schedule[0], -1]]
        return drift_scores(read_outputs(run.checked(LOGITS))[0]["calibration"].main, run.rule.schedule[:1])

    @property
    def text_spec(self) -> TextSpec | None:
        backbone = self.model.backbone
        preprocessor = plain_preprocessor(backbone.inner if isinstance(backbone, Bf16Backbone) else backbone)
        return preprocessor.spec if isinstance(preprocessor, TextPreprocessor) else None

    def n_stages(self, call: Call) -> int:
        return len(call.policy.schedule)

    def tokenised(self, inputs: Sequence[Input]) -> Sequence[Any]:
        return self.model.tokenised(inputs)

    def count_truncated(self, tokens: Sequence[Any]) -> int:
        return self.model.count_truncated(tokens)

    @cached_property
    def flops(self) -> FlopsModel:
        return FlopsModel(self.model)

    def first_costs(self, tokens: Sequence[Any]) -> ArrayLike:
        return self.flops.costs(self.model.lengths(tokens)).sizes

    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        if len(rows) <= call.batch_size:
            return [range(len(rows))]
        return [batch.tolist() for batch in length_batches(self.model.lengths(rows.tokens), call.batch_size)]

    def load(self, rows: InputRows) -> Batch:
        batch = self.model.prepare(rows.tokens)
        return (
            {name: value.pin_memory() for name, value in batch.items()}
            if self.device.type == "cuda"
            else batch
        )

    def known(self, rows: InputRows) -> Rows:
        """What a rule may know of these rows."""
        return UnhashedRows(rows.inputs, rows.groups)

    def enter(self, rows: InputRows, loaded: Batch, call: Call) -> ActiveRows:
        state = call.policy.start(self.known(rows))
        pinned = self.device.type == "cuda"
        batch = {name: value.to(self.device, non_blocking=pinned) for name, value in loaded.items()}
        return ActiveBatch(torch.tensor(rows.ids), self.embed(batch), state)

    def embed(self, batch: Batch) -> Hidden:
        return self.model.embed(batch)

    def run_blocks(self, batch: ActiveBatch, start: int, stop: int) -> tuple[ActiveBatch, Tensor]:
        """Take a batch from after exit `start`, or from -1, to exit `stop`. Also gives that exit's logits."""
        hidden, logits = self.model.advance(batch.hidden, batch.logits, start, stop)
        return ActiveBatch(
            batch.ids, hidden, batch.state, logits if self.model.heads.chained else None
        ), logits

    def advance(self, position: int, parts: Sequence[ActiveBatch], call: Call) -> StageResult:
        rule: Rule = call.policy
        start, stop = (-1, *rule.schedule)[position : position + 2]
        batch, logits = self.run_blocks(ActiveBatch.join(parts), start, stop)
        logits = logits.cpu()
        if not all_finite(logits.numpy()):
            raise not_finite(int(batch.ids[~logits.isfinite().all(-1)][0]))
        strangeness = self.model.strangeness(stop, batch.hidden).cpu() if rule.scope_test else None
        state, stops = rule.advance(batch.state, position, logits, strangeness)
        batch = ActiveBatch(batch.ids, batch.hidden, state, batch.logits)
        confidences = confidence(logits) if call.monitored and position == 0 else None
        depth, stopping = self.depth(rule, stop), sum(stops.tolist())
        if stopping == len(batch):
            return StageResult([stopped(rule, position, depth, batch.ids, state, logits)], None, confidences)
        if not stopping:
            return StageResult([], batch, confidences)
        found = stopped(rule, position, depth, batch.ids[stops], select(state, stops), logits[stops])
        return StageResult([found], batch[~stops], confidences)

    def depth(self, rule: Rule, step: int) -> int:
        """The blocks that a row has run when it stops at this step."""
        return self.model.path_depths(rule.schedule)[step]

    def room(self, queue: Sequence[ActiveBatch], call: Call) -> tuple[int, bool]:
        """Later rows do not join a batch if they would add too much padding to it."""
        if len(queue) == 1 or call.batch_size == 1:  # Nothing would be padded.
            rows = min(len(queue[0]), call.batch_size)
            return rows, rows == call.batch_size
        on_cpu = max(LEAST_PADDING, PADDING_PER_THREAD * torch.get_num_threads())
        most_padding = on_cpu if self.device.type == "cpu" else math.inf
        shapes = ((len(part), part.tokens) for part in queue)
        return room_for(shapes, call.batch_size, most_padding, self.most_tokens)

    def computing(self) -> AbstractContextManager[Any]:
        return inferring(self.device)


@contextmanager
def inferring(device: torch.device) -> Iterator[None]:
    with serving(device), torch.inference_mode():
        yield


def reported(rule: Rule, position: int, state: State, logits: Tensor) -> dict[str, Tensor]:
    """All that rows which stop at this position report, by the names of an export's outputs."""
    answer = rule.answer(state)
    return {
        "sets": answer.sets,
        "label": answer.label,
        "probabilities": rule.probabilities(state, position, logits),
        "empty": answer.empty,
        **rule.verdicts(state, answer),
    }


def stopped(rule: Rule, position: int, depth: int, ids: Tensor, state: State, logits: Tensor) -> Stopped:
    """The answers of rows that all stop at this position."""
    values = reported(rule, position, state, logits)
    return Stopped.of(ids.numpy(), depth, {name: value.numpy() for name, value in values.items()})


class Bf16Backbone(Backbone):
    """A bfloat16 copy of a backbone, which takes float32 inputs and gives float32 features."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.inner = copy.deepcopy(backbone).bfloat16().eval()
        self.modality, self.n_blocks = backbone.modality, backbone.n_blocks
        self.wide = (backbone,)  # For pooling. The tuple keeps it out of the module tree.

    @property
    def plain_rgb(self) -> bool:
        return self.inner.plain_rgb

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return self.inner.prepare(inputs)

    def tokenised(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.inner.tokenised(inputs)

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        return self.inner.lengths(inputs)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return self.inner.count_truncated(inputs)

    def embed(self, batch: Batch) -> Hidden:
        return self.inner.embed(narrowed(batch))

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.inner.block(index, hidden)

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        return self.wide[0].pool(index, Hidden(hidden.values.float(), hidden.lengths))

    def last_block(self, hidden: Hidden) -> Hidden:
        return self.inner.last_block(hidden)

    @property
    def summary_tokens(self) -> int | None:
        return self.inner.summary_tokens

    def block_parts(self, index: int) -> BlockParts:
        return self.inner.block_parts(index)

    def head_features(self, hidden: Hidden) -> Tensor:
        return self.wide[0].head_features(Hidden(hidden.values.float(), hidden.lengths))

    def forward(self, batch: Batch) -> Tensor:
        return self.inner(narrowed(batch)).float()


def narrowed(batch: Batch) -> Batch:
    return {name: value.bfloat16() if value.is_floating_point() else value for name, value in batch.items()}


def in_bfloat16(model: MultiExitModel) -> MultiExitModel:
    """The same heads on a bfloat16 copy of the backbone."""
    return copy.deepcopy(model, {id(model.backbone): Bf16Backbone(model.backbone)}).eval()


class EagerBf16(EagerEngine):
    """The backbone runs in bfloat16. Pooling, heads and scores keep their precision."""

    name = "eager-bf16"
    precision = "bfloat16"
    rounding = 5e-2
    tolerance = 2e-2

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__(in_bfloat16(model))

    @classmethod
    def unavailable(cls, device: torch.device, rule: Rule | None = None) -> str | None:
        if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            return "this GPU has no bfloat16"
        return None
