"""What exit heads and the epoch metrics add to plain fine-tuning, and what each speed option gives.

python benchmarks/training_speed.py BACKBONE DATA

Each variant takes turns at whole optimiser steps on the same rows. Plain fine-tuning is transformers' own
classifier. The epoch metrics are timed inside a real `fit`, against that fit's own steps.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from jsonargparse import auto_cli
from lightning.pytorch import Callback, Trainer

import eexit
from eexit.bench import timing
from eexit.data.roles import load_roles
from eexit.data.rows import Roles
from eexit.devices import choose_device
from eexit.models import MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.model import length_batches
from eexit.training.classifier import exit_losses
from eexit.training.data import BATCHES_PER_POOL

Step = Callable[[torch.Tensor], None]


def stepper(model: MultiExitModel, network: Any, loss: Callable, roles: Roles, bf16: bool = False) -> Step:
    rows, optimizer = roles.rows["train"], torch.optim.AdamW(network.train().parameters(), 1e-5, fused=True)

    def step(batch: torch.Tensor) -> None:
        inputs = model.on_device([rows.inputs[row] for row in batch.tolist()])
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            value = loss(inputs, rows.labels[batch].to(model.device))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_heads(name: str, roles: Roles, device: torch.device, option: str) -> tuple[MultiExitModel, Step]:
    settings = eexit.ModelSettings(name)
    model = MultiExitModel(load_backbone(settings), settings, len(roles.label_names), roles.columns.kind)
    for block in model.to(device).backbone.stages if option == "compile" else ():
        block.compile()

    def loss(inputs: Any, labels: torch.Tensor) -> torch.Tensor:
        return exit_losses(model(inputs).float(), labels, 0).mean()

    return model, stepper(model, model, loss, roles, bf16=option == "bf16")


def compare_steps(
    name: str, roles: Roles, size: int, steps: int, options: Sequence[str], device: torch.device
) -> None:
    model, heads = with_heads(name, roles, device, "")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=model.n_labels)
    plain = stepper(
        model, stock.to(device), lambda inputs, labels: stock(**inputs, labels=labels).loss, roles
    )
    lengths = model.lengths([roles.rows["train"].inputs[row] for row in range(size * BATCHES_PER_POOL)])
    pairs = zip(length_batches(lengths, size), torch.arange(len(lengths)).split(size), strict=True)
    stride = BATCHES_PER_POOL // steps
    turns = list(pairs)[stride // 2 :: stride]
    grouped = {"plain fine-tuning": plain, "with exit heads": heads}
    grouped |= {f"heads, {option}": with_heads(name, roles, device, option)[1] for option in options}
    variants = {label: lambda turn, step=step: step(turn[0]) for label, step in grouped.items()}
    variants["heads, no length grouping"] = lambda turn: heads(turn[1])
    for variant in variants.values():
        for turn in turns[:3]:
            variant(turn)
    seconds = timing.take_turns(variants, turns, 3, device)
    for label, times in seconds.items():
        print(f"{label:<28}{timing.show(timing.ratio(times, seconds['plain fine-tuning']), 3)}")


class Clock(Callback):
    """It runs after the epoch metrics' callback."""

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        timing.synchronise(trainer.strategy.root_device)
        self.last_step = time.perf_counter()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.metrics = time.perf_counter() - self.last_step
        self.steps = self.last_step - self.start


def time_epoch_metrics(name: str, data: eexit.DataSettings, size: int, device: torch.device) -> None:
    clock, training = Clock(), eexit.TrainingSettings("joint", batch_size=size)
    options = {"max_epochs": 1, "callbacks": [clock], "enable_progress_bar": False, "devices": 1}
    with tempfile.TemporaryDirectory() as out:
        eexit.fit(
            out, data, eexit.ModelSettings(name), training, trainer=options | {"accelerator": device.type}
        )
    print(f"epoch metrics: {clock.metrics:.1f} s, {clock.metrics / clock.steps:.1%} of the epoch's steps")


def main(
    backbone: str,
    data: str,
    batch_size: int = 32,
    steps: int = 8,
    options: tuple[str, ...] = ("compile", "bf16"),
    epoch: bool = True,
    device: str = "auto",
) -> None:
    settings, target = eexit.DataSettings(data), choose_device(device)
    roles = load_roles(settings)
    print({role: len(rows) for role, rows in roles.rows.items()}, timing.machine(target))
    compare_steps(backbone, roles, batch_size, steps, options, target)
    if epoch:
        time_epoch_metrics(backbone, settings, batch_size, target)


if __name__ == "__main__":
    auto_cli(main)
