"""SIGKILL fits at random moments, repeat each command, and compare with the unbroken run's certificate.

python -m benchmarks.kills --kills 20 [--only REGIME]

Moments are drawn from the time between the run folder's first file and its certificate, since a kill during
start-up leaves nothing behind. Under DDP the victim is either process.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from jsonargparse import auto_cli

from eexit.errors import EexitError
from eexit.run.folder import open_run
from tests import tiny

JOBS = (
    ("frozen", 1),
    ("two_stage", 1),
    ("joint", 1),
    ("lora", 1),
    ("frozen", 2),
    ("two_stage", 2),
    ("lora", 2),
)


def start(options: list[str], folder: Path) -> subprocess.Popen:
    """Returns once the run has begun to write."""
    args = [sys.executable, "-m", "eexit", "fit", *options, f"--out={folder}", f"--cache={folder}-cache"]
    process = subprocess.Popen(args, stderr=Path(f"{folder}.log").open("a"), start_new_session=True)  # noqa: SIM115
    while not folder.exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def members(process: subprocess.Popen) -> list[int]:
    found = subprocess.run(
        ["pgrep", "--session", str(process.pid), "--runstates", "R,S,D"], capture_output=True
    )
    return [int(pid) for pid in found.stdout.split()]


def unbroken(options: list[str], folder: Path) -> tuple[float, dict]:
    process, began = start(options, folder), time.time()
    if process.wait():
        sys.exit(Path(f"{folder}.log").read_text())
    certificate = folder / "certificate.json"
    return certificate.stat().st_mtime - began, json.loads(certificate.read_text())


def kill_and_repeat(options: list[str], folder: Path, delay: float, draw: random.Random) -> str:
    process = start(options, folder)
    time.sleep(delay)
    victim = draw.choice(members(process) or [process.pid])
    with suppress(ProcessLookupError):
        os.kill(victim, signal.SIGKILL)
    process.wait(timeout=120)
    deadline = time.time() + 120
    while members(process):
        if time.time() > deadline:
            sys.exit("A process outlived the kill by two minutes.")
        time.sleep(0.2)
    left = sorted(str(path.relative_to(folder)) for path in folder.glob("checkpoints/*/last.ckpt"))
    try:
        open_run(folder)
    except EexitError:
        start(options, folder).wait()
        which = "main" if victim == process.pid else "other"
        return f"{which} process killed, leaving {left or 'no checkpoint'}"
    shutil.rmtree(folder)  # The kill came too late to test anything.
    return kill_and_repeat(options, folder, delay * draw.random(), draw)


def main(kills: int = 20, seed: int = 0, only: str | None = None) -> None:
    draw, same = random.Random(seed), 0
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        common = [f"--data.{role}={path}" for role, path in tiny.write_roles(root).items()]
        common += [
            f"--model.backbone={tiny.save_checkpoint('bert', root / 'bert')}",
            "--trainer.accelerator=cpu",
        ]
        common += ["--trainer.max_epochs=5", "--training.head_epochs=5", "--training.patience=2"]
        jobs = [job for job in JOBS if only in (None, job[0])]
        for number, (regime, processes) in enumerate(jobs):
            options = [*common, f"--training.regime={regime}", f"--trainer.devices={processes}"]
            duration, expected = unbroken(options, root / f"unbroken-{number}")
            for kill in range(number, kills, len(jobs)):
                folder = root / f"killed-{kill}"
                outcome = kill_and_repeat(options, folder, draw.random() * duration, draw)
                open_run(folder)
                equal = json.loads((folder / "certificate.json").read_text()) == expected
                same += equal
                print(
                    f"{regime} on {processes}: {outcome}; same certificate: {equal}",
                    flush=True,
                )
    print(f"{same} of {kills} ended with the unbroken run's certificate")


if __name__ == "__main__":
    auto_cli(main)
