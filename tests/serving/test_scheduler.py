import itertools
import threading
from types import SimpleNamespace

import pytest
import torch

from eexit.bench.contestants import RowWindow, stopped_rows
from eexit.errors import EexitError
from eexit.methods.pathwise import PathwiseRule
from eexit.models import Hidden
from eexit.models.outputs import prefetched
from eexit.serving.engines import Call
from eexit.serving.engines.eager import LEAST_PADDING, EagerEngine
from eexit.serving.rows import BATCHES_PER_WINDOW, Prediction, timely_windows
from eexit.serving.scheduler import Scheduler

TEXT_MODEL = SimpleNamespace(kind="text")
PATIENCE = 30


class Scripted:
    """A model of three exits whose inputs say how long they are and where they stop."""

    kind, device, depths = "text", torch.device("cpu"), (1, 2, 3)
    heads = SimpleNamespace(chained=False)

    def path_depths(self, schedule=None):
        return self.depths

    def __init__(self):
        self.backbone, self.batches = self, [[], [], []]

    def tokenised(self, inputs):
        return [tuple(map(int, text.split())) for text in inputs]

    def lengths(self, inputs):
        return torch.tensor([length for length, _ in inputs])

    def prepare(self, inputs):
        return {"rows": torch.tensor(inputs)}

    def embed(self, batch):
        lengths, stops = batch["rows"].unbind(1)
        return Hidden(stops.float()[:, None, None].repeat(1, int(lengths.max()), 1), lengths)

    def advance(self, hidden, logits, start, stop):
        self.batches[stop].append(tuple(hidden.values.shape[:2]))
        return hidden, (hidden.values[:, 0] == stop + 1) * torch.tensor([9.0, 0.0])


def batches_of(inputs):
    model = Scripted()
    rule, texts = (
        PathwiseRule(schedule=(0, 1, 2), threshold=1.0),
        [f"{length} {stop}" for length, stop in inputs],
    )
    stopped = stopped_rows(EagerEngine(model), rule, RowWindow(texts, None), 4)
    depths = sorted((row, part.depth) for part in stopped for row in part.ids.tolist())
    assert depths == [(row, depth) for row, (_, depth) in enumerate(inputs)]
    return model.batches


def test_survivors_share_a_batch_unless_it_would_pad_them_too_much():
    def rows(length):
        return [(length, 1), (length, 1), (length, 3), (length, 2)]

    near, far = 5 + LEAST_PADDING // 2, 6 + LEAST_PADDING // 2
    assert batches_of(rows(near) + rows(5))[1:] == [[(4, near)], [(2, near)]]
    assert batches_of(rows(far) + rows(5))[1:] == [[(2, 5), (2, far)], [(2, far)]]


def test_the_next_batch_loads_while_one_is_in_use_and_no_more_do():
    loaded = [threading.Event() for _ in range(4)]
    results = prefetched(lambda task: loaded[task].set() or -task, range(4), TEXT_MODEL)
    assert next(results) == 0
    assert loaded[1].wait(PATIENCE)
    assert not loaded[2].is_set()
    assert list(results) == [-1, -2, -3]


def test_a_batch_that_cannot_be_loaded_raises_in_its_turn():
    def load(task):
        if task == 1:
            raise EexitError("unreadable")
        return task

    results = prefetched(load, range(3), TEXT_MODEL)
    assert next(results) == 0
    with pytest.raises(EexitError, match="unreadable"):
        next(results)


def test_a_stalled_stream_holds_back_no_row():
    answered = threading.Event()

    def stalling():
        yield 0
        assert answered.wait(PATIENCE)
        yield 1

    windows = timely_windows(stalling(), 100, max_wait=0.01)
    assert next(windows) == [0]
    answered.set()
    assert list(windows) == [[1]]


def test_a_quick_stream_fills_its_windows_and_its_error_comes_after_its_rows():
    def failing():
        yield from range(5)
        raise EexitError("line 6 is cut off")

    windows = timely_windows(failing(), 2, max_wait=float("inf"))
    assert list(itertools.islice(windows, 3)) == [[0, 1], [2, 3], [4]]
    with pytest.raises(EexitError, match="line 6"):
        next(windows)


def test_an_abandoned_stream_is_read_no_further():
    rows = itertools.count()
    windows = timely_windows(rows, 3, PATIENCE)
    assert next(windows) == [0, 1, 2]
    readers = [thread for thread in threading.enumerate() if thread.name == "eexit-reading"]
    windows.close()
    for reader in readers:
        reader.join(PATIENCE)
        assert not reader.is_alive()
    assert next(rows) <= 8


def scheduler_of(model, **options):
    rule = PathwiseRule(schedule=(0, 1, 2), threshold=1.0)
    return Scheduler(EagerEngine(model), Call(rule, batch_size=2, **options), ["yes", "no"])


def test_rows_join_at_any_time_and_an_answer_does_not_wait_for_deeper_rows():
    scheduler = scheduler_of(model := Scripted())
    assert scheduler.add(["5 3", "5 1"]) == range(2)
    assert scheduler.step() == {1: Prediction(["yes"], "yes", 1)} and model.batches[1] == []
    assert scheduler.add(["5 2"]) == range(2, 3)
    assert list(scheduler.step()) == [2] and model.batches[1] == [(2, 5)]
    assert scheduler.step()[0].exit == 3 and not scheduler.busy and scheduler.step() == {}


def test_a_deep_row_is_not_starved_by_a_stream_of_shallow_ones():
    scheduler = scheduler_of(Scripted())
    scheduler.add(["5 3", "5 1"])
    for _ in range(3 * BATCHES_PER_WINDOW):
        scheduler.add(["5 1", "5 1"])
        if 0 in scheduler.step():
            return
    pytest.fail("The first row was never answered.")


def test_each_bad_row_fails_alone_wherever_it_fails():
    class Fragile(Scripted):
        def prepare(self, inputs):
            if (7, 1) in inputs:
                raise EexitError("cannot be loaded")
            return super().prepare(inputs)

        def advance(self, hidden, logits, start, stop):
            hidden, logits = super().advance(hidden, logits, start, stop)
            return hidden, logits.masked_fill((hidden.values[:, 0] == 9) & (stop == 1), torch.nan)

    scheduler, results = scheduler_of(Fragile()), {}
    scheduler.add(["5 1", None, "5 3", "no number", "7 1", "7 2", "5 9", "5 2"])
    while scheduler.busy:
        results |= scheduler.step()
    assert {row: results[row].exit for row in (0, 2, 5, 7)} == {0: 1, 2: 3, 5: 2, 7: 2}
    for row, words in {
        1: "Input 1 is a NoneType",
        3: "invalid literal",
        4: "cannot be loaded",
        6: "Input 6 gives NaN",
    }.items():
        assert words in str(results[row])
