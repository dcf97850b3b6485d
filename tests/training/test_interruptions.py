"""Damaged caches and checkpoints, Ctrl-C, and SLURM's requeue."""

import os
import shutil
import signal
import zipfile

import pytest
from lightning.pytorch import Callback

import eexit
import eexit.tasks.classification.fit
from eexit.cli import main
from eexit.training.classifier import ExitClassifier
from eexit.training.features import FeatureCache


class Stop(Exception):
    pass


class StopInThirdEpoch(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            raise Stop


def signal_before(monkeypatch, owner, name, number):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **options: signal.raise_signal(number) or original(*args, **options)
    )


def test_damaged_segments_are_named_and_computed_again_and_other_files_ignored(fit_text, tmp_path, caplog):
    first = fit_text(tmp_path / "first", cache=tmp_path)
    segments = [next(tmp_path.glob(f"v2-cpu-*/{rows}-*.features")) for rows in (101, 99, 61)]
    for segment, kept in zip(segments, (4096, 0, 8), strict=True):
        segment.write_bytes(segment.read_bytes()[:kept].ljust(segment.stat().st_size, b"\0"))
    for stray in (f"._{segments[0].name}", "notes.features", f"101-{'a' * 32}.features"):
        shutil.copy(segments[0], segments[0].with_name(stray))
    segments[0].with_name(f"5-{'0' * 64}.features").mkdir()
    assert fit_text(tmp_path / "second", cache=tmp_path).certificate == first.certificate
    assert [caplog.text.count(f"{segment} are damaged") for segment in segments] == [1, 1, 1]
    assert caplog.text.count("damaged,") == 3


@pytest.fixture(scope="module")
def unfinished(fit_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfinished")
    with pytest.raises(Stop):
        fit_text(folder, trainer={"callbacks": [StopInThirdEpoch()]})
    return folder


def with_a_zeroed_tensor(path):
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    return path.read_bytes().replace(tensor, bytes(len(tensor)))


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
@pytest.mark.parametrize(
    "damage",
    [lambda path: b"", lambda path: path.read_bytes()[: path.stat().st_size // 2], with_a_zeroed_tensor],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_checkpoint_is_refused_by_name(fit_text, unfinished, tmp_path, name, damage):
    path = shutil.copytree(unfinished, tmp_path / "run") / "checkpoints/heads" / name
    path.write_bytes(damage(path))
    with pytest.raises(eexit.EexitError, match=f"{name} is damaged. Delete its folder"):
        fit_text(tmp_path / "run")


@pytest.mark.parametrize(("owner", "name"), [(FeatureCache, "fill"), (ExitClassifier, "training_step")])
def test_ctrl_c_exits_130_and_says_how_to_resume(
    checkpoint, role_files, tmp_path, monkeypatch, capsys, owner, name
):
    args = ["fit", f"--out={tmp_path}", f"--model.backbone={checkpoint('bert')}", "--trainer.accelerator=cpu"]
    args += [f"--data.{role}={path}" for role, path in role_files.items()]
    signal_before(monkeypatch, owner, name, signal.SIGINT)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        assert main(args) == 130
    finally:
        left = signal.signal(signal.SIGINT, inherited)
    assert left is signal.default_int_handler
    assert "Repeat the command to resume" in capsys.readouterr().err


def test_slurms_signal_requeues_the_job_in_every_phase(fit_text, tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": "71", "NTASKS": "1", "NTASKS_PER_NODE": "1", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    signal_before(monkeypatch, eexit.tasks.classification.fit, "load_roles", signal.SIGUSR1)
    signal_before(monkeypatch, FeatureCache, "__init__", signal.SIGUSR1)
    signal_before(monkeypatch, ExitClassifier, "on_train_start", signal.SIGUSR1)
    signal_before(monkeypatch, eexit.tasks.classification.fit, "save_model", signal.SIGUSR1)
    fit_text(tmp_path / "run")
    assert (tmp_path / "calls").read_text().splitlines() == ["requeue 71"] * 4
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
