"""The real client, offline."""

import json
import os
import struct
import subprocess
import sys

import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.xdist_group("wandb")

FITS = """
import sys, psutil, wandb
from lightning.pytorch import Callback
from eexit.cli import main

class KillWandb(Callback):
    def on_train_epoch_start(self, trainer, module):
        services = [child for child in psutil.Process().children(recursive=True) if "wandb" in child.name()]
        for service in services if trainer.current_epoch == 1 else []:
            service.kill()
            service.wait()

class PressCtrlC(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

main([*sys.argv[1:], "--out=resumed", "--trainer.callbacks+=__main__.PressCtrlC"])
wandb.finish()  # As the end of its process would.
main([*sys.argv[1:], "--out=resumed"])
for extra in (["--out=run"], ["--out=again"], ["--out=broken", "--trainer.callbacks+=__main__.KillWandb"]):
    print(main([*sys.argv[1:], *extra]))
"""


@pytest.fixture(scope="module")
def fits(checkpoint, role_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    (folder / "config.yaml").write_text("trainer:\n  max_epochs: 3\n  accelerator: cpu\n")
    homes = {f"WANDB_{name}_DIR": str(folder / name) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | homes | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    args = ["fit", "--config=config.yaml", "--config=wandb", f"--model.backbone={checkpoint('bert')}"]
    args += [f"--data.{role}={path}" for role, path in role_files.items()]
    options = {"env": environment, "cwd": folder, "capture_output": True, "text": True, "timeout": 300}
    return folder, subprocess.run([sys.executable, "-c", FITS, *args], **options)


def test_two_fits_in_one_folder_finish_and_leave_the_users_config(fits):
    folder, done = fits
    assert done.stdout.split()[:2] == ["0", "0"], done.stderr
    assert (folder / "config.yaml").read_text().startswith("trainer:")
    assert len(list(folder.glob("again/wandb/offline-*"))) == 1


def test_a_dead_service_ends_the_run_with_a_message_and_its_checkpoint(fits):
    folder, done = fits
    assert done.stdout.split()[2] == "2"
    assert "W&B failed" in done.stderr and "Traceback" not in done.stderr
    assert torch.load(folder / "broken/checkpoints/heads/last.ckpt")["epoch"] in (0, 1)


def test_a_resumed_fit_continues_its_wandb_run_and_another_fit_does_not(fits):
    folder, done = fits
    assert "Resuming from resumed" in done.stderr and (folder / "resumed/certificate.json").exists()
    first, second = (path.name for path in folder.glob("resumed/wandb/offline-*/*.wandb"))
    (other,) = (path.name for path in folder.glob("run/wandb/offline-*/*.wandb"))
    assert first == second != other


def log_entries(path):
    """W&B's offline log is LevelDB's: blocks of 32 KiB, in which each fragment has a header of 7 bytes."""
    data, position, entry = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, position + 4)
        entry += data[position + 7 : position + 7 + length]
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if kind in (1, 4):  # A whole entry, or the last fragment of one.
            yield entry
            entry = b""


def test_it_gets_the_config_metrics_histogram_certificate_and_artifact(fits):
    folder, _ = fits
    records = [Record.FromString(data) for data in log_entries(next(folder.glob("run/wandb/off*/*.wandb")))]

    def items(kind, field):
        found = [item for record in records for item in getattr(getattr(record, kind), field)]
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in found}

    config, history, summary = items("config", "update"), items("history", "item"), items("summary", "update")
    assert (config["alpha"], config["trainer"]["max_epochs"], config["model"]["head"]) == (0.1, 3, "cascade")
    assert {"design/coverage", "design/bounds/equation_8"} <= set(history)
    assert history["design/exits._type"] == history["test/exits._type"] == "histogram"
    assert summary["certificate"] == json.loads((folder / "run/certificate.json").read_text())
    files = {entry.path for record in records for entry in record.artifact.manifest.contents}
    assert {"certificate.json", *summary["certificate"]["fingerprints"]} - {"certificate"} <= files
