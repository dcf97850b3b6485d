"""The reference model of a run that follows one: its name, its answers, and its time beside the run's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from eexit.data.rows import LabelledRows
from eexit.devices import serving, take_turns
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.models.model import MultiExitModel, length_batches
from eexit.models.outputs import collect
from eexit.serving.engines import Call
from eexit.serving.engines.eager import EagerEngine
from eexit.serving.scheduler import Scheduler

TIMED_ROWS, WARM_UP_ROWS = 64, 2


def reference_name(model: str, max_length: int | None) -> str:
    return f"{model}, with texts cut to {max_length} tokens" if max_length else model


def with_answers(rows: LabelledRows, logits: Tensor) -> LabelledRows:
    """The rows with a reference's answers as their labels, from its logits [rows, labels]."""
    return replace(rows, labels=logits.argmax(-1), truths=rows.labels)


def with_reference(model: MultiExitModel, rows: LabelledRows, name: str, batch_size: int) -> LabelledRows:
    """The rows, labelled by the kept classifier as its own library runs it. All processes must call this."""

    def compute(batch: Tensor) -> Tensor:
        return model.reference([rows.inputs[row] for row in batch.tolist()])

    batches = length_batches(model.lengths(rows.inputs), batch_size)
    return with_answers(rows, collect(compute, batches, f"{name}, original model"))


def milliseconds(
    model: MultiExitModel, predict: Callable[[Input], object], inputs: Sequence[Input]
) -> dict[str, float]:
    """The mean time of one raw input in the run and in the reference, taking turns on the first few rows."""
    rows = [inputs[row] for row in range(min(TIMED_ROWS, len(inputs)))]

    def stock(row: Input) -> None:
        """Without a head of its own, the reference is the backbone's own forward pass."""
        if model.settings.keep_head:
            model.reference([row])
            return
        with serving(model.device):
            model.backbone(model.on_device([row]))

    contestants = {"run": predict, "reference": stock}
    take_turns(contestants, rows[:WARM_UP_ROWS], 1, model.device)
    return {
        name: 1000 * float(each.mean())
        for name, each in take_turns(contestants, rows, 1, model.device).items()
    }


def time_rule(model: MultiExitModel, inputs: Sequence[Input], rule: Rule) -> dict[str, float]:
    """`milliseconds` for a rule on the eager engine."""
    labels = [str(number) for number in range(model.n_labels)]
    scheduler = Scheduler(EagerEngine(model.eval()), Call(rule, 1), labels, None, lambda count: None)

    def predict(row: Input) -> None:
        scheduler.add([row], [None])
        while not scheduler.step():
            pass

    return milliseconds(model, predict, inputs)
