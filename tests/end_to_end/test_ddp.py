"""Real processes on the CPU, joined by gloo."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import eexit
from eexit.data.roles import load_roles
from tests import tiny

pytestmark = pytest.mark.xdist_group("ddp")

PROCESSES = (1, 2, 4)
TRAINING = {"head_lr": 0.03, "backbone_lr": 0.003, "solve_heads": True}


class Stop(Exception):
    pass


class StopBeforeCalibration(Callback):
    def on_fit_end(self, trainer, module):
        raise Stop


class StopInSecondEpoch(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            raise Stop


def without_dropout(source, folder):
    config = shutil.copytree(source, folder) / "config.json"
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config.write_text(json.dumps(read(config) | rates))
    return str(folder)


@pytest.fixture(scope="module")
def runs(fit_text, checkpoint, trained_classifier, role_files, tmp_path_factory):
    root = tmp_path_factory.mktemp("ddp")
    trained = {"frozen": TRAINING, "joint": TRAINING | {"regime": "joint"}}
    for name, training in trained.items():
        with pytest.raises(Stop):
            fit_text(root / name, training=training, trainer={"callbacks": [StopBeforeCalibration()]})
    with pytest.raises(Stop):
        fit_text(
            root / "2/resumed-0", training=trained["joint"], trainer={"callbacks": [StopInSecondEpoch()]}
        )
    steady = without_dropout(checkpoint("bert"), root / "bert")
    # Fewer rows than processes, in the last training step and in each half of the design role.
    few = tiny.write_roles(root, sizes=(33, 3, 11, 1))
    for processes in PROCESSES:
        folder = root / str(processes)
        jobs = {name: {"training": training} for name, training in trained.items()}
        for name in trained:
            shutil.copytree(root / name, folder / name)
        steps = {"batch_size": 8 // processes}
        jobs["gradients"] = {
            "data": few,
            "training": steps | {"regime": "joint", "optimizer": "sgd", "head_lr": 0.03, "backbone_lr": 0.01},
            "model": {"dropout": 0, "backbone": steady},
        }
        jobs["recipe"] = {"training": TRAINING, "goes_on": processes == 2}
        jobs["attention"] = {
            "data": few,
            "training": {"batch_size": 8, "head_lr": 0.01},
            "model": {"pooling": "attention", "dropout": 0},
        }
        if processes < 4:
            lora = {"regime": "lora", "gradient_checkpointing": True}
            jobs["lora"] = jobs["gradients"] | {"training": jobs["gradients"]["training"] | lora}
            jobs["attention"]["method"] = {"out_of_scope": True}
            jobs["speedup"] = {
                "training": TRAINING,
                "model": {"backbone": str(trained_classifier), "pooling": "auto"},
                "method": {"agreement": 0.9},
            }
        if processes == 2:
            jobs["failing"] = {"data": few, "training": {}, "fails": True}
            jobs["unlike"] = {"training": {}, "other_data": {"test_rows": 50}, "fails": True}
            jobs["resumed"] = {"training": trained["joint"], "apart": True, "spoil": 1}
            jobs["apart"] = {"training": TRAINING, "apart": True}
        jobs["two_stage"] = {
            "data": few,
            "training": steps | {"regime": "two_stage", "head_epochs": 3, "eval_batch_size": 1},
            "model": {"backbone": checkpoint("dinov2"), "exits": [1, 3]},
        }
        jobs["two_stage"]["data"] = {"path": "sklearn:digits"} | {f"{role}_rows": 13 for role in few}
        for name, job in jobs.items():
            job["model"] = {"backbone": checkpoint("bert")} | job.get("model", {})
            job |= {
                "out": str(folder / name),
                "data": job.get("data", role_files),
                "trainer": {"max_epochs": 3},
            }
        (folder / "jobs.json").write_text(json.dumps(list(jobs.values())))
        args = [sys.executable, Path(__file__).with_name("ddp_jobs.py"), folder / "jobs.json", str(processes)]
        done = subprocess.run(args, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stderr
    return root


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("regime", ["frozen", "joint"])
def test_the_same_weights_give_the_same_certificate_on_any_number_of_processes(runs, regime):
    for name in ("certificate.json", "metrics.json"):
        one, two, four = (read(runs / str(processes) / regime / name) for processes in PROCESSES)
        assert one == two == four
    assert (read(runs / "4" / regime / "certificate.json")["n_calibration"], one["n_test"]) == (101, 99)


@pytest.mark.parametrize("processes", PROCESSES[1:])
def test_training_on_uneven_and_empty_shards_equals_training_in_one_process(runs, processes):
    ranks = [read(runs / str(processes) / f"gradients.{rank}") for rank in range(processes)]
    assert sum(rank["rows"] for rank in ranks) == 3 * 33
    for rank in ranks:
        assert rank["metrics"] == pytest.approx(read(runs / "1/gradients.0")["metrics"], rel=1e-3)
    one, many = (load_file(runs / str(count) / "gradients/weights.safetensors") for count in (1, processes))
    torch.testing.assert_close(many, one, atol=1e-4, rtol=1e-3)


def test_lora_gives_the_same_weights_on_two_processes(runs):
    one, two = (load_file(runs / count / "lora/weights.safetensors") for count in "12")
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("processes", PROCESSES)
def test_each_rows_features_are_computed_once(runs, processes):
    segments = (runs / str(processes)).glob("frozen-cache/*/*.features")
    assert sum(int(path.name.partition("-")[0]) for path in segments) == 301 + 61 + 101 + 99


@pytest.mark.parametrize("processes", PROCESSES)
def test_two_stages_finish_with_unused_blocks_and_tokens(runs, processes):
    certificate = read(runs / str(processes) / "two_stage/certificate.json")
    assert (certificate["certified"], certificate["n_calibration"]) == (True, 13)


@pytest.mark.parametrize("processes", PROCESSES[1:])
@pytest.mark.parametrize(("job", "steps"), [("recipe", 3 * 5), ("attention", 3 * 5)])
def test_a_frozen_backbone_gets_the_same_heads_on_any_number_of_processes(runs, job, steps, processes):
    one, many = (load_file(runs / str(count) / job / "weights.safetensors") for count in (1, processes))
    torch.testing.assert_close(many, one, atol=1e-5 if job == "recipe" else 1e-3, rtol=1e-3)
    assert read(runs / str(processes) / f"{job}.0")["steps"] == steps


def test_two_processes_fit_the_same_out_of_scope_test(runs):
    one, two = (eexit.open_run(runs / str(count) / "attention").rule.scope_test for count in (1, 2))
    assert two.flag_above == pytest.approx(one.flag_above, abs=1e-3)


def test_speedup_gives_the_same_run_on_two_processes(runs):
    one, two = (eexit.open_run(runs / str(count) / "speedup") for count in (1, 2))
    assert two.certificate.certified and two.certificate.threshold == pytest.approx(one.certificate.threshold)
    assert (two.metrics.agreement, two.metrics.exit_counts) == (
        one.metrics.agreement,
        one.metrics.exit_counts,
    )


def test_after_a_fit_every_process_has_the_run_and_any_may_work_alone(runs):
    first, second = (read(runs / f"2/recipe.together.{rank}") for rank in range(2))
    assert first == second
    assert first["threshold"] == read(runs / "2/recipe/certificate.json")["threshold"]
    stored = read(runs / "2/recipe/metrics.json")["coverage"]
    assert first["coverage"] == read(runs / "2/recipe.alone.1")["coverage"] == pytest.approx(stored)


@pytest.mark.parametrize(("job", "message"), [("failing", "the disk is full"), ("unlike", "different rows")])
def test_an_error_reaches_every_process(runs, job, message):
    for rank in range(2):
        assert message in read(runs / f"2/{job}.error.{rank}")["message"]
    assert not (runs / "2" / job / "certificate.json").exists()


@pytest.mark.parametrize("job", ["resumed", "apart"])
def test_processes_with_separate_folders_certify_the_saved_weights(runs, role_files, job):
    first, second = (eexit.load(runs / f"2/{job}-{rank}", device="cpu") for rank in range(2))
    assert first.certificate == second.certificate
    rows = load_roles(eexit.DataSettings(**role_files)).rows["calibration"]
    with torch.no_grad():
        expected = second.model(second.model.prepare(rows.inputs))
    stored = torch.from_numpy(np.load(runs / f"2/{job}-0/logits.npz")["calibration_logits"])
    torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)


def test_processes_with_separate_folders_resume_together_and_take_the_best_epoch(runs):
    assert [read(runs / f"2/resumed.{rank}")["epochs"] for rank in range(2)] == [[1, 2], [1, 2]]
    assert torch.load(runs / "2/resumed-0/checkpoints/joint/best.ckpt")["epoch"] < 2


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a CUDA GPU")
@pytest.mark.parametrize("regime", ["frozen", "two_stage"])
def test_a_run_fitted_on_gpus_measures_the_same_on_the_cpu(checkpoint, role_files, tmp_path, regime):
    options = [f"--data.{role}={path}" for role, path in role_files.items()]
    options += [f"--model.backbone={checkpoint('bert')}", f"--training.regime={regime}", f"--out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "eexit", "fit", "--config", "ddp", *options], check=True, timeout=200
    )
    stored, again = read(tmp_path / "metrics.json"), eexit.evaluate(tmp_path, device="cpu")
    assert again["coverage"] == pytest.approx(stored["coverage"], abs=0.011)
    assert len(eexit.load(tmp_path, device="cuda")(["the cat", "a very red fig"])) == 2
