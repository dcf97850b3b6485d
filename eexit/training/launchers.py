"""Running under a launcher such as SLURM, and turning failures from outside a run into a message."""

import logging
import os
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from eexit import distributed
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


LAUNCHER = "EEXIT_LAUNCHER_PID"
RESUME = "The last checkpoint is intact; repeat the command to resume"
LOST_PEER = ("gloo", "NCCL", "Connection closed", "Connection reset")


def raised_in_wandb(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.partition(".")[0] == "wandb" for name in modules)


def abandon_wandb() -> None:
    """Left connected, the client would fail again at exit, with a traceback."""
    import wandb

    with suppress(Exception):
        wandb.teardown(exit_code=1)


@contextmanager
def explained_faults() -> Iterator[None]:
    try:
        yield
    except SIGTERMException:  # Left alone, it would exit with the status of success.
        logging.getLogger("eexit").error("The run was told to stop. %s.", RESUME)
        raise SystemExit(128 + signal.SIGTERM) from None
    except MisconfigurationException as error:
        raise EexitError(f"--trainer: {error}") from error
    except Exception as error:
        if raised_in_wandb(error):
            abandon_wandb()
            raise EexitError(f"W&B failed ({error!r}). {RESUME}, with or without W&B.") from error
        lost = isinstance(error, RuntimeError) and any(sign in str(error) for sign in LOST_PEER)
        if lost and distributed.has_process_group():
            raise EexitError(f"Another process of this run cannot be reached ({error}). {RESUME}.") from error
        raise


@contextmanager
def tied_to_launcher() -> Iterator[None]:
    """End the processes that Lightning starts if this one is killed. They might wait for half an hour."""
    if (launcher := os.environ.get(LAUNCHER)) and "LOCAL_RANK" in os.environ:
        threading.Thread(target=exit_without, args=(int(launcher),), daemon=True).start()
        yield
        return
    os.environ[LAUNCHER] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[LAUNCHER]


def exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
