"""The best and the last checkpoint of a stage, and picking up where a stopped run left off."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from eexit import distributed
from eexit.errors import EexitError
from eexit.files import atomic
from eexit.models.storage import tensors_fingerprint

MONITOR = "design/loss"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the system's temporary folder, and a move across disks can be cut."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        contents = io.BytesIO()  # Writing to a full disk, torch.save hides the cause.
        torch.save(checkpoint, contents)
        with atomic(Path(path)) as scratch:
            scratch.write_bytes(contents.getbuffer())

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """The first process reads it for all, since the others may not see its folder."""
        contents = distributed.broadcast(Path(path).read_bytes)
        return torch.load(io.BytesIO(contents), "cpu", weights_only=True)


class ResumableEarlyStopping(EarlyStopping):
    """Stays stopped when it is resumed from the epoch at which it stopped."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = trainer.should_stop or self.wait_count >= self.patience


class MovableCheckpoint(ModelCheckpoint):
    """Keeps the best score so far when an unfinished run was moved; Lightning forgets it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        path, score = str(Path(str(self.dirpath)) / f"{self.filename}.ckpt"), state_dict["best_model_score"]
        paths = dict.fromkeys(("best_model_path", "kth_best_model_path"), path)
        scores = {} if score is None else {path: score}
        super().load_state_dict(state_dict | paths | {"dirpath": self.dirpath, "best_k_models": scores})


class StageCheckpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best = folder / "best.ckpt"
        self.last = folder / "last.ckpt"

    def callbacks(self, patience: int | None) -> list[Callback]:
        """Two checkpoint callbacks: with a monitor, `save_last` copies the best epoch and not the last."""
        shared: dict[str, Any] = {"save_on_train_epoch_end": True, "enable_version_counter": False}
        stopping = (
            [ResumableEarlyStopping(MONITOR, patience=patience, check_on_train_epoch_end=True)]
            if patience
            else []
        )
        return [
            *stopping,
            MovableCheckpoint(self.folder, "best", monitor=MONITOR, save_weights_only=True, **shared),
            MovableCheckpoint(self.folder, "last", **shared),
        ]

    def resume_path(self) -> Path | None:
        """The first process's last checkpoint, if it has one. Every process must call this."""
        return distributed.broadcast(self.checked_last)

    def checked_last(self) -> Path | None:
        if not self.last.exists():
            return None
        check_checkpoint(self.last)
        if self.best.exists():
            check_checkpoint(self.best)
        return self.last

    def load_best(self, module: LightningModule) -> None:
        """In the first process. With no epoch run there is no best one, and the weights stay as they are."""
        if distributed.rank() > 0:
            return
        if self.best.exists():
            check_checkpoint(self.best)
            module.load_state_dict(torch.load(self.best, "cpu", weights_only=True)["state_dict"])
        elif self.last.exists():
            logging.getLogger("eexit").warning(
                "%s is missing, so the last epoch's weights are used.", self.best
            )


def check_checkpoint(path: Path) -> None:
    """A checkpoint is a zip file, whose checksums `torch.load` does not read."""
    with path.open("rb") as file:
        try:
            whole = zipfile.ZipFile(file).testzip() is None
        except Exception:  # What zipfile raises depends on where the damage is.
            whole = False
    if not whole:
        raise EexitError(
            f"The checkpoint {path} is damaged. Delete its folder and repeat the command, "
            "and that stage of training starts again."
        )


def share_weights(model: torch.nn.Module) -> None:
    """Give every process the first one's weights and buffers, and check that they then have them."""
    if not distributed.is_running():
        return

    def fingerprint() -> str:
        return tensors_fingerprint(model.state_dict())

    if len(set(distributed.gather(fingerprint()))) > 1:
        state = distributed.broadcast(
            lambda: {name: value.cpu() for name, value in model.state_dict().items()}
        )
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        if shapes == {name: value.shape for name, value in state.items()}:
            model.load_state_dict(state)
        distributed.check_same(fingerprint, "models")
