"""A user's module and Trainers. test_own_trainer.py also runs this file, in a folder, on forked processes."""

import json
import os
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import eexit


class TwoExits(lightning.LightningModule):
    """Its third epoch spoils it. Each process keeps batch norm statistics of its own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.heads = nn.ModuleList([nn.Linear(4, 3), nn.Linear(8, 3)])

    def forward(self, values):
        return torch.stack([self.heads[0](values), self.heads[1](self.block(values))], dim=1)

    def loss(self, batch):
        return sum(nn.functional.cross_entropy(logits, batch[1]) for logits in self(batch[0]).unbind(1))

    def training_step(self, batch):
        return self.loss(batch) * (-1 if self.current_epoch == 2 else 1)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def split(seed=0):
    """Train, validation, calibration and test rows."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(500, 4, generator=generator)
    labels = (values[:, :3] + 0.5 * torch.randn(500, 3, generator=generator)).argmax(1)
    return random_split(TensorDataset(values, labels), [240, 60, 101, 99], generator.manual_seed(seed))


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 3, "num_sanity_val_steps": 0}
    return lightning.Trainer(callbacks=list(callbacks), **quiet | defaults | options)


def fit_two_exits(module, out, *callbacks, **options):
    train, validation, calibration, test = split()
    certify = eexit.Certify(out, calibration, design=validation, test=test, batch_size=16, alpha=0.2)
    trainer(certify, *callbacks, **options).fit(module, DataLoader(train, 16), DataLoader(validation, 16))
    return certify.run


if __name__ == "__main__":
    torch.set_num_threads(1)
    three = {"devices": 3, "strategy": "ddp_fork"}
    fit_two_exits(TwoExits(), "three", ModelCheckpoint("kept", "best", monitor="loss"), **three)
    with pytest.raises(Exception, match="different calibration rows"):
        unseeded = eexit.Certify("unseeded", lambda: split(os.getpid())[2])
        trainer(unseeded, **three).fit(TwoExits(), DataLoader(split()[0]))
    options = json.loads(sys.argv[1])
    for name, batch_size, place in (("lora-three", 4, three), ("lora-one", 12, {})):
        data = eexit.ExitDataModule(None, batch_size=batch_size, **options)
        trainer(eexit.Certify(name), max_epochs=1, **place).fit(eexit.ExitModule(data), data)
    module, logger = TwoExits.load_from_checkpoint("kept/best.ckpt"), WandbLogger(offline=True)
    run = fit_two_exits(module, "one", max_epochs=0, logger=logger)
    print(logger.experiment.summary["certificate"]["threshold"] == run.certificate.threshold)
