"""How many processes a fit uses, from the user's options and from what torchrun or SLURM has started."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from eexit.errors import EexitError

logger = logging.getLogger("eexit")


@dataclass(frozen=True)
class Layout:
    devices: int
    """Processes on each machine."""
    nodes: int

    @property
    def processes(self) -> int:
        return self.devices * self.nodes


def started_by_launcher() -> Layout | None:
    """The processes that torchrun or srun has started. A single SLURM task counts as none."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return Layout(devices, int(os.environ["WORLD_SIZE"]) // devices)
    if not under_srun():
        return None
    tasks = int(os.environ["SLURM_NTASKS"])
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    layout = Layout(max(1, tasks // nodes), nodes)
    if layout.processes != tasks or "SLURM_NTASKS_PER_NODE" not in os.environ:
        raise EexitError(f"SLURM must be told the tasks of each node. {advice(layout)}")
    return layout


def under_srun() -> bool:
    """A batch script has its job's variables too, but is one process, outside any step."""
    in_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and not in_batch_script and SLURMEnvironment.detect()


def advice(layout: Layout) -> str:
    """The command line that starts this layout."""
    devices = layout.devices
    if "SLURM_JOB_ID" in os.environ and not TorchElasticEnvironment.detect():
        return (
            f"Use `srun --nodes={layout.nodes} --ntasks-per-node={devices} --gpus-per-node={devices} "
            "eexit fit ...`, without --gpus-per-task."
        )
    return f"Use `torchrun --nnodes={layout.nodes} --nproc-per-node={devices} -m eexit fit ...`."


def check_gpus(started: Layout) -> None:
    """Lightning gives a machine's nth process its nth GPU, so each process must see them all."""
    visible = torch.cuda.device_count()
    if visible < started.devices:
        usable = started if under_srun() else Layout(visible, started.nodes)
        raise EexitError(
            f"{started.devices} processes were started on this machine, and this one sees {visible} of its "
            f"GPUs. {advice(usable)}"
        )


def check_layout(asked: Layout, started: Layout | None) -> None:
    """Refuse processes that would wait for others that never come."""
    if started and asked != started:
        raise EexitError(
            f"--trainer.devices {asked.devices} and --trainer.num_nodes {asked.nodes} do not match the "
            f"processes that were started: {started.devices} on each of {started.nodes} machines. Leave "
            f"both options out, or start other processes. {advice(asked)}"
        )
    alone_in_slurm = "SLURM_JOB_ID" in os.environ and not {"NODE_RANK", "GROUP_RANK"} & set(os.environ)
    if not started and asked.nodes > 1 and alone_in_slurm:
        raise EexitError(f"Only one task was started, for {asked.nodes} machines. {advice(asked)}")


@contextmanager
def requeueing(plugins: Sequence[Any], is_main: bool) -> Iterator[None]:
    """In a SLURM job, SIGUSR1 requeues it. Lightning does so only between its first and last step."""
    own = next((plugin for plugin in plugins if isinstance(plugin, SLURMEnvironment)), None)
    wanted = "SLURM_JOB_ID" in os.environ and (own is None or own.auto_requeue)
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield
        return
    number = (own and own.requeue_signal) or signal.SIGUSR1
    if signal.getsignal(number) != signal.SIG_DFL:  # The script handles it.
        yield
        return
    pid = os.getpid()  # Forked workers inherit the handler.
    signal.signal(number, lambda *_: requeue() if is_main and os.getpid() == pid else None)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL)


def requeue() -> None:
    """SLURM then ends the job, and later repeats its command, which resumes."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    logger.warning("Requeueing SLURM job %s.", job)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("The job was not requeued: %s", error)
