"""How many processes a fit plans, and its workers. test_ddp.py runs several."""

import multiprocessing
import threading

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

import eexit
from eexit.models import MultiExitModel
from eexit.training import trainers
from eexit.training.trainers import Trainers

TORCHRUN = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "RANK": 3, "LOCAL_RANK": 1}
DDP = {"accelerator": "gpu", "devices": -1, "strategy": "ddp"}


def srun(nodes, tasks, **changes):
    """As the last task sees it."""
    sizes = {"NNODES": nodes, "NTASKS": nodes * tasks, "NTASKS_PER_NODE": tasks, "JOB_ID": 7, "STEP_ID": 0}
    places = {"PROCID": nodes * tasks - 1, "LOCALID": tasks - 1, "NODEID": nodes - 1}
    named = {f"SLURM_{name}": value for name, value in (sizes | places | changes).items()}
    return {name: value for name, value in named.items() if value is not None} | {"ENVIRONMENT": "BATCH"}


@pytest.fixture
def plan(monkeypatch, tmp_path):
    """Plans a fit on a machine that reports so many GPUs. Nothing is run on them."""

    def make(gpus, environment, options):
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(rank_zero_only, "rank", 0)  # A Trainer sets it.
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(trainers, "choose_device", lambda name="auto": torch.device("cuda"))
        return Trainers(tmp_path, options)

    return make


@pytest.mark.parametrize(
    ("gpus", "environment", "options", "processes", "gpu"),
    [
        (8, {}, {}, 1, 0),
        (8, {}, DDP, 8, 0),
        (8, {}, {"devices": 2}, 2, 0),
        (8, TORCHRUN, {}, 4, 1),
        (8, TORCHRUN, DDP, 4, 1),
        (8, TORCHRUN, {"devices": 1}, 1, 0),
        (4, srun(2, 4), {}, 8, 3),
        (4, srun(2, 4), DDP, 8, 3),
        (1, srun(2, 1), {}, 2, 0),
        (4, srun(1, 1), {}, 1, 0),
        (4, srun(1, 1), DDP, 4, 0),
        (4, srun(1, 4, STEP_ID=None, PROCID=0, LOCALID=0), {}, 1, 0),
        (4, srun(1, 4, STEP_ID=None, PROCID=0, LOCALID=0), DDP, 4, 0),
    ],
)
def test_several_devices_are_used_only_when_asked_for_or_started(
    plan, gpus, environment, options, processes, gpu
):
    planned = plan(gpus, environment, options)
    assert (planned.probe.world_size, planned.device) == (processes, torch.device("cuda", gpu))
    if launcher := planned.probe.strategy.launcher:
        launcher.cluster_environment.validate_settings(launcher.num_processes, launcher.num_nodes)
        assert launcher.cluster_environment.creates_processes_externally == (not planned.is_main)


@pytest.mark.parametrize(
    ("gpus", "environment", "options", "line"),
    [
        (1, srun(1, 4), {}, "srun --nodes=1 --ntasks-per-node=4 --gpus-per-node=4"),
        (1, srun(1, 4), DDP, "without --gpus-per-task"),
        (4, srun(2, 4, NTASKS_PER_NODE=None), {}, "srun --nodes=2 --ntasks-per-node=4"),
        (4, srun(1, 2), {"devices": 4}, "srun --nodes=1 --ntasks-per-node=4"),
        (4, srun(1, 4), {"devices": 2}, "srun --nodes=1 --ntasks-per-node=2"),
        (4, srun(1, 1), DDP | {"num_nodes": 2}, "srun --nodes=2 --ntasks-per-node=4"),
        (8, TORCHRUN, {"devices": 8}, "torchrun --nnodes=2 --nproc-per-node=8"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_line_to_use(plan, gpus, environment, options, line):
    with pytest.raises(eexit.EexitError, match=line):
        plan(gpus, environment, options)


def test_a_default_fit_says_that_more_gpus_are_there(plan, monkeypatch, caplog):
    caplog.set_level("INFO", "eexit")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    with plan(8, {}, {}).running():
        assert "cuda:0" in caplog.messages[0]
        assert "has 8 GPUs" in caplog.messages[1]


def test_a_fit_names_its_device_first_and_the_global_batch_of_a_backbone(fit_text, tmp_path, caplog):
    caplog.set_level("INFO", "eexit")
    fit_text(tmp_path, training={"regime": "joint"}, trainer={"max_epochs": 1, "accumulate_grad_batches": 2})
    assert caplog.messages[0] == "Device: cpu."
    assert "The global batch is 128 rows" in caplog.text


def test_spawned_workers_and_threads_give_the_run_that_none_give(checkpoint, tmp_path, monkeypatch):
    def fit(workers):
        return eexit.fit(
            tmp_path / str(workers),
            eexit.DataSettings(
                "sklearn:digits", train_rows=20, design_rows=8, calibration_rows=12, test_rows=8
            ),
            eexit.ModelSettings(checkpoint("dinov2"), exits=[1, 2]),
            eexit.TrainingSettings(
                regime="two_stage",
                head_epochs=1,
                augment="crop",
                batch_size=8,
                eval_batch_size=2,
                workers=workers,
            ),
            trainer={"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False},
        )

    threads = []
    prepare = MultiExitModel.prepare
    monkeypatch.setattr(
        MultiExitModel,
        "prepare",
        lambda *args: threads.append(threading.current_thread().name) or prepare(*args),
    )
    default = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        with_workers = fit(1)
    finally:
        multiprocessing.set_start_method(default, force=True)
    assert sum(name.startswith("eexit-loading") for name in threads) == (20 + 8 + 12 + 8) / 2
    assert with_workers.certificate == fit(0).certificate
