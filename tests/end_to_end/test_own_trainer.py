"""`Certify`, on a user's own module and on eexit's, in a user's own Trainer."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import ChainDataset, DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

import eexit
from eexit.callbacks import PathwiseCalibration
from eexit.pipeline.callback import loaded_rows
from tests import tiny
from tests.end_to_end import own_trainers
from tests.end_to_end.own_trainers import TwoExits, fit_two_exits, split, trainer
from tests.end_to_end.test_ddp import without_dropout

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_and_three_processes_give_one_certificate_and_wandb_gets_it(checkpoint, tmp_path):
    options = tiny.write_roles(tmp_path, sizes=(37, 11, 21, 5))
    options |= {"model": without_dropout(checkpoint("bert"), tmp_path / "bert"), "dropout": 0, "plain": True}
    options |= {"regime": "lora", "optimizer": "sgd", "head_lr": 0.03, "backbone_lr": 0.03}
    homes = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | homes | {"WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, own_trainers.__file__, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert (done.returncode, done.stdout.split()[:1]) == (0, ["True"]), done.stderr
    one, three = map(eexit.open_run, ("one", "three"))
    assert (three.certificate, three.metrics) == (one.certificate, one.metrics)
    assert (three.certificate.n_calibration, three.metrics["n_test"]) == (101, 99)
    assert torch.load("kept/best.ckpt")["epoch"] < 2
    weights = [load_file(f"lora-{count}/weights.safetensors") for count in ("one", "three")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def test_the_best_checkpoint_is_certified_and_left_in_the_module():
    module, kept = TwoExits(), ModelCheckpoint("kept", monitor="loss", save_last=True)
    run = fit_two_exits(module, "run", kept)
    best = TwoExits.load_from_checkpoint(kept.best_model_path).eval()
    torch.testing.assert_close(module.state_dict(), best.state_dict())
    values, labels = split()[2][:]
    stored = np.load(run.folder / "logits.npz")
    np.testing.assert_allclose(stored["calibration_logits"], best(values).detach(), atol=1e-6)
    assert stored["calibration_labels"].tolist() == labels.tolist()
    assert run.certificate.certified and run.metrics["coverage"] > 0.7


@pytest.mark.parametrize(
    "precision, recorded", [("bf16-true", "bfloat16"), ("64-true", "float64"), ("bf16-mixed", "float32")]
)
def test_the_certificate_names_the_precision_in_which_the_module_was_calibrated(precision, recorded):
    train, _, calibration, _ = split()
    certify = eexit.Certify("run", calibration)
    trainer(certify, precision=precision).fit(TwoExits(), DataLoader(train, 40))
    assert eexit.open_run("run").certificate.precision == recorded


def test_calibration_rows_that_anything_else_reads_are_refused():
    train, validation, calibration, _ = split()
    leaky = train.indices + calibration.indices[:3]
    samplers = (
        leaky,
        SubsetRandomSampler(leaky),
        WeightedRandomSampler(torch.tensor(leaky).bincount(minlength=500), 50),
        DistributedSamplerWrapper(SubsetRandomSampler(leaky), num_replicas=2, rank=0),
    )
    cases = [
        ("60 of .* validation", validation, DataLoader(train, 16), []),
        ("7 of .* train", calibration, DataLoader(train + Subset(calibration, range(7)), 19), []),
        *(("^3 of .* train", calibration, DataLoader(train.dataset, 16, sampler=s), []) for s in samplers),
        ("101 of .* train", calibration, DataLoader(train.dataset, batch_sampler=[leaky]), []),
        (r"must be \(inputs, labels\)", [{"x": 1.0, "y": 0}] * 20, DataLoader(train, 16), []),
        (
            "101 of .* PathwiseCalibration",
            calibration,
            DataLoader(train, 16),
            [PathwiseCalibration(calibration)],
        ),
        ("is a DataLoader", DataLoader(calibration), DataLoader(train, 16), []),
        ("at least 9", lambda: Subset(calibration, range(8)), DataLoader(train, 16), []),
        ("needs `calibration`", None, DataLoader(train, 16), []),
    ]
    for message, rows, loader, callbacks in cases:
        with pytest.raises(eexit.EexitError, match=message):
            trainer(eexit.Certify("run", rows), *callbacks).fit(
                TwoExits(), loader, DataLoader(validation, 16)
            )
    assert not Path("run").exists()
    assert loaded_rows(DataLoader(ChainDataset([]), 16)) == []  # A stream has no rows to compare.


def test_a_checkpoint_that_was_trained_on_another_split_is_refused():
    kept = ModelCheckpoint("kept", monitor="loss")

    def fit(out, seed, epochs, resume=None):
        train, validation, calibration, _ = split(seed)
        loaders = DataLoader(train, 60), DataLoader(validation, 60)
        trainer(eexit.Certify(out, calibration), kept, max_epochs=epochs).fit(
            TwoExits(), *loaders, ckpt_path=resume
        )

    fit("first", 0, 1)
    with pytest.raises(eexit.EexitError, match=r"to resume .* other calibration rows"):
        fit("moved", 1, 2, kept.best_model_path)
    fit("resumed", 0, 2, kept.best_model_path)
    with pytest.raises(eexit.EexitError, match=r"best checkpoint.* other calibration rows"):
        fit("next fold", 1, 1)


def test_a_hook_that_calibration_skips_is_named(caplog):
    class Scaling(TwoExits):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] / 255, batch[1]

    with pytest.raises(eexit.EexitError, match="also train rows"):
        trainer(eexit.Certify("run", rows := split()[2])).fit(Scaling(), DataLoader(rows))
    assert "does not call Scaling.on_after_batch_transfer" in caplog.text


TRAINING = {"regime": "lora", "head_lr": 0.03, "backbone_lr": 0.003}


def test_eexits_module_in_ones_own_trainer_gives_the_run_that_fit_gives(fit_text, checkpoint, role_files):
    def fit(out, resume=None, **changes):
        data = eexit.ExitDataModule(None, checkpoint("bert"), **role_files | TRAINING | changes)
        kept = ModelCheckpoint(f"{out}-kept", "{epoch}", monitor="design/loss", save_top_k=-1)
        trainer(eexit.Certify(out), kept).fit(eexit.ExitModule(data), data, ckpt_path=resume)
        with pytest.raises(eexit.EexitError, match="has merged"):
            trainer(eexit.Certify("again")).fit(eexit.ExitModule(data), data)
        return eexit.load(out)

    expected, texts = eexit.load(fit_text("fit", training=TRAINING).folder), ["the cat", "a very red fig"]
    for found in (fit("own"), fit("resumed", "own-kept/epoch=0.ckpt")):
        assert (found.certificate, found(texts)) == (expected.certificate, expected(texts))
    with pytest.raises(eexit.EexitError, match="other train and design rows"):
        fit(
            "moved", "own-kept/epoch=0.ckpt", train=role_files["calibration"], calibration=role_files["train"]
        )


def test_eexits_module_is_certified_only_on_its_own_rows(checkpoint, role_files):
    data = eexit.ExitDataModule(None, checkpoint("bert"), **role_files)
    with pytest.raises(eexit.EexitError, match="trains on its own rows"):
        trainer(eexit.Certify("run")).fit(eexit.ExitModule(data), data.train_dataloader())
    with pytest.raises(eexit.EexitError, match="options to ExitDataModule"):
        trainer(eexit.Certify("run", alpha=0.2)).fit(eexit.ExitModule(data), data)
    with pytest.raises(eexit.EexitError, match="got bf16-true"):
        rounded = copy.deepcopy(data)
        trainer(eexit.Certify("run"), precision="bf16-true").fit(eexit.ExitModule(rounded), rounded)
    trainer(certify := eexit.Certify("run"), max_epochs=1).fit(eexit.ExitModule(data), data)
    assert certify.run.certificate.frozen_backbone
