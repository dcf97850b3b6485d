"""Failures from outside a run, turned into a message and an end."""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from eexit import distributed
from eexit.errors import EexitError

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
