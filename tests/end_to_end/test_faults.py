import errno
import resource
import signal
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch import Callback

import eexit
from eexit.run.writing import sole_writer


@contextmanager
def restoring_file_limit():
    """Past the limit on a file's size, writes fail as they do on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_write_names_its_file_and_leaves_the_last_checkpoint(fit_text, text_run, tmp_path):
    class FillDisk(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                limit(2000)

    options = {"max_epochs": 6, "logger": False}
    with restoring_file_limit() as limit, pytest.raises(OSError, match=r"heads/\w+\.ckpt") as caught:
        fit_text(tmp_path, trainer=options | {"callbacks": [FillDisk()]})
    assert caught.value.errno == errno.EFBIG
    assert torch.load(tmp_path / "checkpoints/heads/last.ckpt")["epoch"] == 1
    assert not list(tmp_path.rglob("*.partial"))
    assert fit_text(tmp_path, trainer=options).certificate == text_run.certificate


def test_two_runs_cannot_share_a_folder(fit_text, tmp_path):
    with sole_writer(tmp_path), pytest.raises(eexit.EexitError, match="Another run is writing"):
        fit_text(tmp_path)
