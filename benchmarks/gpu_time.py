"""The time of the graphs engine over its own full model's, under each launch, against the targets.

python benchmarks/gpu_time.py bert-base

Rows are tokenised or resized beforehand, since that can take the host longer than the model takes the GPU.
The copy to the GPU, the heads, the set tests and the making of the sets are all timed. `eexit bench` times
the same from the raw inputs.
"""

import copy
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jsonargparse import auto_cli

from eexit.bench import timing
from eexit.bench.contestants import ONE_EXIT, RowWindow, one_exit, stopped_rows
from eexit.bench.workloads import Replay, spread
from eexit.devices import choose_device
from eexit.methods.base import Rule
from eexit.models import MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.serving.engines import Stopped
from eexit.serving.engines.choice import engine_type
from eexit.serving.engines.cuda import device as cuda
from eexit.serving.engines.cuda.runner import LAUNCH_VARIABLE, LAUNCHES
from eexit.serving.engines.eager import EagerEngine

OVER_FLOPS_ALONE, OVER_FLOPS_POOLED, WITH_NO_EXIT = 0.10, 0.07, 1.15

Inputs = Sequence[Any]


def remembered(function: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
    results = {}

    def lookup(inputs: Inputs) -> Any:
        if (key := tuple(map(id, inputs))) not in results:
            results[key] = function(inputs)
        return results[key]

    return lookup


def prepared(model: MultiExitModel, inputs: Inputs) -> dict[str, torch.Tensor]:
    pinned = model.device.type == "cuda"
    return {name: value.pin_memory() if pinned else value for name, value in model.prepare(inputs).items()}


def answer(engine: EagerEngine, rule: Rule, batch_size: int, inputs: Inputs) -> list[Stopped]:
    return stopped_rows(engine, rule, RowWindow(list(inputs), None), batch_size)


def verdict(figure: timing.TimeEstimate, target: float | None) -> str:
    if target is None:
        return timing.show(figure, 3)
    return (
        f"{timing.show(figure, 3)}, target {target:.3f}: {'met' if figure['value'] <= target else 'MISSED'}"
    )


class Contest:
    def __init__(self, replay: Replay, kind: type[EagerEngine]) -> None:
        model = self.model = replay.model
        memory = {"prepare": remembered(partial(prepared, model)), "lengths": remembered(model.lengths)}

        def start(network: MultiExitModel, launch: str) -> EagerEngine:
            os.environ[LAUNCH_VARIABLE] = launch
            engine = kind(copy.copy(network))
            vars(engine.model).update(memory)
            return engine

        launches = [each for each in LAUNCHES if each != "conditional" or cuda.has_conditional_nodes()]
        self.engines = {launch: start(model, launch) for launch in launches}
        self.full = start(one_exit(model, model.backbone.n_blocks), LAUNCHES[0])
        self.rule, _ = replay.rule(self.engines[LAUNCHES[0]].logits)
        self.without_stops = self.rule.model_copy(update={"threshold": math.inf})

    def flops_fraction(self, racer: Callable[[Inputs], list[Stopped]], turns: list[Inputs]) -> float:
        """A replay has an exit after every block, and rows of one length."""
        depths = [part.depth for turn in turns for part in racer(turn) for _ in part.ids]
        costs = FlopsModel(self.model).costs(self.model.lengths(turns[0][:1]).expand(len(depths)))
        return float(costs.spent(self.rule.schedule, torch.tensor(depths) - 1).sum() / costs.full.sum())

    def race(self, turns: list[Inputs], batch_size: int, repeats: int) -> None:
        alone, racers = batch_size == 1, {"full": partial(answer, self.full, ONE_EXIT, batch_size)}
        engines = self.engines if alone else {"pooled": self.engines[LAUNCHES[0]]}
        for name, engine in engines.items():
            racers[name] = partial(answer, engine, self.rule, batch_size)
            racers[f"{name}, no exit"] = partial(answer, engine, self.without_stops, batch_size)
        flops = {name: self.flops_fraction(racer, turns) for name, racer in racers.items()}  # And warms up.
        seconds = timing.take_turns(racers, turns, repeats, self.model.device)
        print(f"Batch size {batch_size}: the full model takes {1000 * seconds['full'].mean():.3f} ms a call.")
        for name in engines:
            early, without_stops = (
                timing.ratio(seconds[key], seconds["full"]) for key in (name, f"{name}, no exit")
            )
            target = flops[name] + (OVER_FLOPS_ALONE if alone else OVER_FLOPS_POOLED)
            print(f"  {name}: FLOPs {flops[name]:.3f}, time {verdict(early, target)}")
            print(
                f"    when no row exits: {verdict(without_stops, WITH_NO_EXIT if alone else None)}",
                flush=True,
            )


def main(
    model: str,
    engine: str = "graphs-bf16",
    batch_size: int = 64,
    batches: int = 64,
    single_rows: int = 256,
    repeats: int = 7,
    device: str = "cuda",
) -> None:
    replay = Replay(model, batch_size * batches, partial(spread, fraction=0.5), choose_device(device))
    print(f"{replay.title}, {engine}: {timing.machine(replay.model.device)}")
    contest = Contest(replay, engine_type(engine))
    contest.race([[row] for row in replay.inputs[:single_rows]], 1, repeats)
    contest.race([replay.inputs], batch_size, repeats)


if __name__ == "__main__":
    auto_cli(main)
