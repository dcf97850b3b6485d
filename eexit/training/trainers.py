"""Lightning's Trainer, set up as eexit needs it, and the processes that run it."""

import copy
import logging
import os
import shutil
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from eexit import distributed
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.files import plain
from eexit.progress import progress
from eexit.run.certificate import CERTIFICATE, CHECKPOINTS, LOGS, RESERVED, UNFINISHED
from eexit.run.folder import Run, open_run
from eexit.run.writing import begin, sole_writer
from eexit.training import launchers
from eexit.training.checkpoints import AtomicCheckpointIO, share_weights
from eexit.training.launchers import Layout
from eexit.training.tracking import keep_wandb_id

logger = logging.getLogger("eexit")

TRAINER_DEFAULTS: dict[str, Any] = {"max_epochs": 10, "enable_model_summary": False, "log_every_n_steps": 20}
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
NEEDLESS_ADVICE = (
    "many workers",
    "exists and is not empty",
    "smaller than the logging",
    "LeafSpec",
    "in eval mode",
)
LAUNCHER_LOG = "lightning.fabric.strategies.launchers.subprocess_script"
"""It says which process died, just before it ends the others."""


def as_list(value: Any) -> list[Any]:
    """Lightning's options take one object, several, or a flag."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


class Trainers:
    """Makes a Trainer for each stage from the user's options. They share the loggers."""

    joined: ClassVar[Layout | None] = None
    """The processes that an earlier fit of this script has joined. They all run the rest of it."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        self.folder = folder
        self.options = TRAINER_DEFAULTS | dict(options)
        local = [] if self.options.get("logger") is False else [CSVLogger(folder, name=LOGS)]
        self.loggers: list[Logger] = [*local, *as_list(self.options.get("logger"))]
        self.children: list[Any] = []
        started = processes_at_hand(self.options)
        self.placement = placement(self.options, started)
        # A single task starts any further processes itself, as it would outside SLURM.
        self.ignores_slurm = (
            "SLURM_NTASKS" in os.environ
            and not (started and launchers.under_srun())
            and not TorchElasticEnvironment.detect()
            and getattr(self.options.get("strategy"), "cluster_environment", None) is None
        )
        self.probe = self.make([], None, folder)
        check_trainer(self.probe)
        self.layout = Layout(self.probe.num_devices, self.probe.num_nodes)
        launchers.check_layout(self.layout, started)
        self.is_main = self.probe.is_global_zero
        self.device = self.probe.strategy.root_device
        by_default = self.options.get("devices", "auto") == "auto" and self.layout.processes == 1
        self.idle_gpus = torch.cuda.device_count() - 1 if by_default and self.device.type == "cuda" else 0

    def make(self, callbacks: list[Any], epochs: int | None, root: Path) -> Trainer:
        options: dict[str, Any] = (
            self.options | self.placement | ({} if epochs is None else {"max_epochs": epochs})
        )
        callbacks, plugins = [*callbacks, *as_list(options.get("callbacks"))], as_list(options.get("plugins"))
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if options.get("enable_progress_bar") is not False and not has_bar:
            callbacks.append(TrainingBar())
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
        if self.ignores_slurm and not has_environment:
            plugins.append(LightningEnvironment())
        fixed: dict[str, Any] = {
            "use_distributed_sampler": False,
            "enable_checkpointing": True,
            "default_root_dir": root,
            "strategy": copy.deepcopy(options.get("strategy", "auto")),  # A Trainer changes the one it gets.
            "callbacks": callbacks,
            "plugins": plugins,
            "logger": self.loggers,
        }
        try:
            with quiet_lightning():
                return Trainer(**options | fixed)
        except Exception as error:  # Lightning's MisconfigurationException derives from Exception alone.
            raise EexitError(f"--trainer: {error}") from error

    @contextmanager
    def running(self) -> Iterator[None]:
        """Name the device, and start and join the processes. Each of them runs the block."""
        if self.is_main:
            announce(self.device, self.layout.processes)
        if self.idle_gpus:
            logger.info("This machine has %d GPUs. To use them all, add --config ddp.", self.idle_gpus + 1)
        with launchers.requeueing(as_list(self.options.get("plugins")), self.is_main), self.logged_once():
            self.join()
            try:
                with distributed.sharing(self.layout.processes):
                    yield
            except BaseException:
                self.children.clear()  # Or Lightning would kill this process when a child ends as it does.
                raise

    def join(self) -> None:
        """Lightning would start its processes at the first step, and wait only so long for their data."""
        strategy = self.probe.strategy
        if not isinstance(strategy, DDPStrategy):
            return
        needs_nccl = self.device.type == "cuda" and strategy.process_group_backend in (None, "nccl")
        if needs_nccl and not torch.distributed.is_nccl_available():
            raise EexitError(
                "This torch lacks NCCL, as on Windows. For several GPUs add "
                "--trainer.strategy DDPStrategy --trainer.strategy.process_group_backend gloo."
            )
        launcher: Any = strategy.launcher
        if not distributed.has_process_group():
            Trainers.joined = self.layout
        elif (existing := torch.distributed.get_world_size()) != self.layout.processes:
            raise EexitError(
                f"This script has a process group of {existing}, and --trainer asks for "
                f"{self.layout.processes} processes."
            )
        with quiet_lightning():
            launcher.launch(strategy.setup_environment)
        self.children = launcher.procs

    @contextmanager
    def logged_once(self) -> Iterator[None]:
        def shown(record: logging.LogRecord) -> bool:
            return self.is_main or record.levelno >= logging.ERROR

        logger.addFilter(shown)
        try:
            yield
        finally:
            logger.removeFilter(shown)

    @contextmanager
    def writing(self, model: torch.nn.Module, identity: dict[str, Any]) -> Iterator[None]:
        """Begin or resume the run, with the first process's weights in every process."""
        options = {name: value for name, value in identity.items() if name.startswith("--")}
        distributed.check_same(lambda: plain(options), "options")
        share_weights(model)
        with sole_writer(self.folder) if self.is_main else nullcontext():
            if self.is_main:
                begin(self.folder, identity)
                keep_wandb_id(self.loggers, self.folder)
            distributed.gather(None)
            marks = [path.name for path in self.folder.glob(UNFINISHED)]
            distributed.copy_files(self.folder, marks)  # To machines with a folder of their own.
            yield

    def fit(
        self, trainer: Trainer, module: LightningModule, data: LightningDataModule, resume: Path | None
    ) -> None:
        """`trainer.fit`, but Ctrl-C raises KeyboardInterrupt. Lightning exits, and then ignores Ctrl-C."""
        launcher: Any = trainer.strategy.launcher
        if launcher:
            launcher.procs = self.children  # It passes signals on to them.
        handler = signal.getsignal(signal.SIGINT)
        try:
            with quiet_lightning(), distributed.on_lightnings_group():
                trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
        except SystemExit as error:
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, handler)
            raise error.__context__ from None

    def shared_run(self, run: Run | None) -> Run:
        """The first process's finished run, in every process. A machine that cannot see it gets a copy."""
        distributed.gather(None)
        names = [name for name in (*RESERVED, CERTIFICATE) if (self.folder / name).is_file()]
        distributed.copy_files(self.folder, names if CERTIFICATE in names else [])
        distributed.gather(None)
        if run:
            return run
        shutil.rmtree(self.folder / CHECKPOINTS / "features", ignore_errors=True)
        (self.folder / UNFINISHED).unlink(missing_ok=True)
        return open_run(self.folder)


class OwnTrainer(Trainers):
    """The processes of a Trainer that the user has set up and started, for the work that follows training."""

    def __init__(self, folder: Path, trainer: Trainer) -> None:
        self.folder = folder
        self.options = {"max_epochs": trainer.max_epochs, "precision": trainer.precision}
        self.loggers = list(trainer.loggers)
        self.layout = Layout(trainer.num_devices, trainer.num_nodes)
        self.is_main = trainer.is_global_zero
        self.device = trainer.strategy.root_device

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.logged_once(), distributed.sharing(self.layout.processes):
            yield


def asks_for_ddp(options: Mapping[str, Any]) -> bool:
    return options.get("strategy", "auto") != "auto" or options.get("num_nodes", 1) > 1


def processes_at_hand(options: Mapping[str, Any]) -> Layout | None:
    """The processes that already run this script, unless this one is to work alone."""
    devices = options.get("devices", "auto")
    one_device = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    has_own_group = distributed.has_process_group() and Trainers.joined is None
    if not asks_for_ddp(options) and (one_device or (devices == "auto" and has_own_group)):
        return None
    return (Trainers.joined if distributed.has_process_group() else None) or launchers.started_by_launcher()


def placement(options: Mapping[str, Any], started: Layout | None) -> dict[str, Any]:
    """The Trainer's accelerator, devices and nodes: one device, unless more were asked for or started."""
    accelerator = options.get("accelerator", "auto")
    if accelerator in ("auto", "cpu", "cuda", "mps"):
        accelerator = choose_device(accelerator).type
    elif accelerator == "gpu":
        accelerator = "mps" if choose_device().type == "mps" else choose_device("cuda").type
    devices = options.get("devices", "auto")
    nodes = options.get("num_nodes", 1)
    if started:
        if accelerator == "cuda":
            launchers.check_gpus(started)
        devices = started.devices if str(devices) in ("auto", "-1") else devices
        nodes = started.nodes if nodes == 1 else nodes
    elif devices == "auto" and not asks_for_ddp(options):
        devices = 1
    return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}


class TrainingBar(ProgressBar):
    """One bar over all epochs, so that its estimate is of the whole training."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = progress(
            total=trainer.estimated_stepping_batches,
            initial=trainer.global_step,
            desc="training",
            unit="step",
            disable=not trainer.is_global_zero,
            bar_format="{l_bar}{bar}| {elapsed}, {remaining} left{postfix}",
        )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.set_description(f"epoch {trainer.current_epoch + 1}", refresh=False)
        self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
        figures = ", ".join(f"{name}={value:.3g}" for name, value in trainer.progress_bar_metrics.items())
        logger.info("After epoch %d, on the design rows: %s.", trainer.current_epoch, figures)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    def disable(self) -> None:
        """Lightning calls it in all processes but the first. Their bars are hidden anyway."""

    def enable(self) -> None:
        """See `disable`."""


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    plain_ddp = (
        isinstance(strategy, DDPStrategy)
        and strategy._start_method == "popen"
        and not hasattr(strategy, "zero_stage_3")
    )
    if not (plain_ddp or isinstance(strategy, SingleDeviceStrategy)):
        raise EexitError("--trainer.strategy must be auto or ddp.")
    check_training(trainer)


def check_training(trainer: Trainer) -> None:
    """A run is stored and served in float32, so its weights must be calibrated in float32 too."""
    if trainer.precision not in PRECISIONS:
        raise EexitError(
            f"--trainer.precision must be one of {', '.join(PRECISIONS)}; got {trainer.precision}."
        )
    if trainer.max_epochs in (None, -1) and trainer.max_steps == -1:
        raise EexitError("Set --trainer.max_epochs or --trainer.max_steps: the learning rate needs an end.")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Leave out Lightning's banners, and its advice on things that are so by design."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [each.level for each in loggers]
    with warnings.catch_warnings():
        for advice in NEEDLESS_ADVICE:
            warnings.filterwarnings("ignore", f".*{advice}")
        try:
            logging.getLogger(LAUNCHER_LOG).setLevel(logging.INFO)
            for each in loggers:
                each.setLevel(logging.WARNING)
            yield
        finally:
            for each, level in zip(loggers, levels, strict=True):
                each.setLevel(level)
