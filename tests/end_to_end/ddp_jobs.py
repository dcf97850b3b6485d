"""Run by test_ddp.py as `ddp_jobs.py JOBS.json PROCESSES`. All jobs share one start of the processes."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy

import eexit
import eexit.pipeline.fit


class Record(Callback):
    """Notes how much weight this process gave to rows, and the epoch metrics as it saw them."""

    def __init__(self, path):
        self.path, self.rows, self.epochs = path, 0, []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.path.endswith("gradients"):
            self.rows += len(batch[0]["input_ids"].unique(dim=0)) * (batch[2] > 0)

    def on_train_end(self, trainer, module):
        metrics = {k: float(v) for k, v in trainer.callback_metrics.items() if k.startswith("design/")}
        note(self.path, rows=self.rows, metrics=metrics, epochs=self.epochs, steps=trainer.global_step)


class SpoilLastEpoch(Callback):
    """Makes an earlier epoch the best one."""

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.current_epoch == trainer.max_epochs - 1:
            module.network.heads[0][-1].bias.data[0] += 50


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def note(path, **values):
    Path(f"{path}.{rank()}").write_text(json.dumps(values))


def fit(job):
    """With "apart", each process has its own run folder and cache, as machines with local disks have."""
    trainer = {"accelerator": "cpu", "devices": int(sys.argv[2]), "enable_progress_bar": False}
    trainer |= {"strategy": DDPStrategy()} if trainer["devices"] == 2 else {}
    callbacks = [Record(job["out"]), *[SpoilLastEpoch()] * job.get("spoil", 0)]
    out = f"{job['out']}-{rank()}" if job.get("apart") else job["out"]
    return eexit.fit(
        out,
        eexit.DataSettings(**job["data"] | (job.get("other_data", {}) if rank() else {})),
        eexit.ModelSettings(**job["model"]),
        eexit.TrainingSettings(**job["training"]),
        job.get("method"),
        trainer=trainer | job["trainer"] | {"callbacks": callbacks},
        cache=f"{out}-cache",
    )


def go_on(job, run):
    """What a script does next: everywhere, and then in one process alone."""
    labels = [each.label for each in eexit.load(run.folder, device="cpu")(["the cat", "a very red fig"])]
    coverage = eexit.evaluate(run.folder, device="cpu")["coverage"]
    note(f"{job['out']}.together", threshold=run.certificate.threshold, labels=labels, coverage=coverage)
    if rank() == int(sys.argv[2]) - 1:
        alone = fit(
            job
            | {"out": f"{job['out']}-alone", "trainer": job["trainer"] | {"devices": 1, "strategy": "auto"}}
        )
        note(f"{job['out']}.alone", coverage=eexit.evaluate(alone.folder, device="cpu")["coverage"])


def fail(job):
    with mock.patch.object(eexit.pipeline.fit, "write_run", side_effect=OSError("the disk is full")):
        try:
            fit(job)
        except (eexit.EexitError, OSError) as error:
            note(f"{job['out']}.error", message=str(error))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if job.get("fails"):
            fail(job)
        elif job.get("goes_on"):
            go_on(job, fit(job))
        else:
            fit(job)
