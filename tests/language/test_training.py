import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from eexit import EexitError, ModelSettings
from eexit.models.decoders import ExitDecoder, exit_states, hidden_at, load_decoder
from eexit.tasks.language import training as ridge
from eexit.tasks.language import training as vocabulary_loss
from eexit.tasks.language.training import LanguageTraining


class Stop(Exception):
    pass


class StopInSecondEpoch(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            raise Stop


@pytest.fixture
def model(decoder_folder):
    return ExitDecoder(load_decoder(ModelSettings(decoder_folder("gpt_neox"))))


def weights_of(folder):
    return load_file(folder / "weights.safetensors")


@pytest.mark.parametrize("distillation", [0.0, 2.0])
@pytest.mark.parametrize("weights", [[0.2, 0.3, 0.5], [0.4, 0.6, 0.0]])
def test_the_loss_and_its_gradients_equal_autograds(monkeypatch, weights, distillation):
    monkeypatch.setattr(vocabulary_loss, "LOGITS_AT_ONCE", 60)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((7, 3, 5), (20, 5))]
    labels, weights = torch.randint(20, (7,)), torch.tensor(weights)
    logs = (inputs[0] @ inputs[1].T).log_softmax(-1)
    teacher = logs[:, -1:].detach()
    losses = -logs[torch.arange(7), :, labels] + distillation * (teacher.exp() * (teacher - logs)).sum(-1)
    found, expected = (
        vocabulary_loss.vocabulary_loss(*inputs, labels, weights, distillation),
        losses.sum(0) @ weights,
    )
    torch.testing.assert_close(
        *([loss, *torch.autograd.grad(3 * loss, inputs)] for loss in (found, expected))
    )


@torch.no_grad()
def test_adapters_start_at_the_ridge_solution(monkeypatch, model):
    monkeypatch.setattr(ridge, "ROWS_AT_ONCE", 50)
    hidden = torch.stack(list(model.at_exits(torch.randint(257, (4, 30)))), 2).flatten(0, 1)
    plain = model.decoder.norm(hidden)
    ridge.fit_adapters(model, hidden)
    inputs = StandardScaler().fit_transform(F.rms_norm(hidden[:, 1], (32,)).numpy())
    fitted = Ridge(ridge.PENALTY * 32).fit(inputs, (plain[:, -1] - plain[:, 1]).numpy()).predict(inputs)
    torch.testing.assert_close(
        exit_states(model, hidden)[:, 1], plain[:, 1] + torch.tensor(fitted), atol=1e-3, rtol=0
    )


@torch.no_grad()
def test_layer_dropout_follows_layerskips_schedule(model):
    torch.manual_seed(0)
    rows = torch.arange(4000)
    hidden = hidden_at(model, torch.ones(4000, 1).long(), rows, 0 * rows, layer_dropout=0.5)
    skipped = (hidden[:, 1:] == hidden[:, :-1]).all(-1).double().mean(0)
    assert skipped.tolist() == pytest.approx([0.5 * (2 ** (j / 3) - 1) for j in (1, 2, 3)], abs=0.03)


def test_joint_training_lowers_the_loss_and_logs_the_epoch_metrics(trained_run):
    epochs = pd.read_csv(next(trained_run.folder.rglob("metrics.csv"))).dropna(subset="design/loss")
    assert len(epochs) == 3 and epochs["design/loss"].iloc[-1] < 3  # Guessing gives ln 260 = 5.6.
    for name in ("coverage", "expected_depth", "exit_entropy", "observed_gap", "bounds/equation_2"):
        assert epochs[f"design/{name}"].notna().all()
    assert not trained_run.certificate.frozen_backbone


def test_a_frozen_fit_moves_only_adapters_and_held_out_text_moves_nothing(
    fit_lines, write_lines, model, tmp_path
):
    other = {"calibration": write_lines(29, 8), "test": write_lines(9, 9)}
    options = {"method": {}, "trainer": {"max_epochs": 1}, "model": {"exits": [2]}}
    runs = [
        fit_lines(tmp_path / str(n), "gpt_neox", data=data, **options) for n, data in enumerate(({}, other))
    ]
    first, second = (weights_of(run.folder) for run in runs)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert runs[0].rule.threshold != runs[1].rule.threshold
    assert runs[0].rule == runs[1].rule.model_copy(update={"threshold": runs[0].rule.threshold})
    assert all(
        torch.equal(first[f"decoder.{name}"], value) for name, value in model.decoder.named_parameters()
    )
    saved = torch.load(runs[0].folder / "checkpoints/heads/last.ckpt")["state_dict"]
    assert len(saved) == 2 and first["adapters.0.weight"].any() and runs[0].certificate.frozen_backbone


def test_lora_moves_only_the_blocks_matrices_and_resumes(fit_lines, model, tmp_path):
    training = {"regime": "lora", "lora_rank": 2, "backbone_lr": 0.02, "gradient_checkpointing": True}
    options = {"training": training, "model": {"exits": [2]}}
    trainer = {"max_epochs": 2, "precision": "bf16-mixed"}
    with pytest.raises(Stop):
        fit_lines(
            tmp_path / "broken", "gpt_neox", trainer=trainer | {"callbacks": [StopInSecondEpoch()]}, **options
        )
    runs = [fit_lines(tmp_path / out, "gpt_neox", trainer=trainer, **options) for out in ("whole", "broken")]
    assert runs[0].certificate == runs[1].certificate
    stored = weights_of(runs[0].folder)
    for name, value in model.decoder.named_parameters():
        rank = torch.linalg.matrix_rank(torch.atleast_2d(stored[f"decoder.{name}"] - value.detach()), 1e-5)
        assert rank == 2 * (name.startswith("blocks.") and value.ndim == 2), name


def test_a_resumed_run_equals_an_unbroken_one(fit_lines, write_lines, tmp_path):
    options = {
        "training": {"regime": "two_stage", "layer_dropout": 0.3, "epoch_tokens": 200},
        "model": {"exits": [2]},
    }
    broken, trainer = tmp_path / "broken", {"max_epochs": 1}  # So the break comes in the adapters' stage.
    with pytest.raises(Stop):
        fit_lines(broken, trainer=trainer | {"callbacks": [StopInSecondEpoch()]}, **options)
    with pytest.raises(EexitError, match="another set of train and design rows"):
        fit_lines(broken, data={"train": write_lines(24, 7)}, trainer=trainer, **options)
    runs = [fit_lines(out, trainer=trainer, **options) for out in (tmp_path / "whole", broken)]
    torch.testing.assert_close(*(weights_of(run.folder) for run in runs), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": {"layer_dropout": 0.1}}, "needs regime"),
        ({"training": {"tokens": 0}}, "must be above 0"),
        ({"model": {"max_length": 129}}, "from 2 to 128"),
        ({"model": {"head": "mlp"}}, "for classifiers"),
        ({"method": {"method": "mondrian_label"}}, "not for language models"),
        ({"method": {"alpha": 0.01}}, "at least 99"),
    ],
)
def test_refusals_come_before_anything_is_written(fit_lines, tmp_path, options, message):
    with pytest.raises(EexitError, match=message):
        fit_lines(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.xdist_group("ddp")
def test_two_processes_give_the_run_that_one_gives(fit_lines, decoder_folder, lines, tmp_path, monkeypatch):
    training = {
        "regime": "two_stage",
        "optimizer": "sgd",
        "backbone_lr": 0.05,
        "head_lr": 0.05,
        "head_epochs": 1,
    }
    model, trainer = {"exits": [2], "max_length": 16}, {"max_epochs": 1, "accelerator": "cpu"}
    config = {
        "task": "language_model",
        "plain": True,
        "data": lines,
        "training": training | {"batch_size": 5},
    }
    config |= {"model": model | {"backbone": decoder_folder("llama")}, "trainer": trainer | {"devices": 2}}
    (tmp_path / "job.yaml").write_text(json.dumps(config | {"generation": {"enabled": False}}))
    command = [
        sys.executable,
        "-m",
        "eexit",
        "fit",
        "--config",
        tmp_path / "job.yaml",
        "--out",
        tmp_path / "two",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert done.returncode == 0 and not done.stdout, done.stderr
    settings_for = LanguageTraining.settings_for

    def with_global_batch(job, stage):
        """A second process doubles the batch only while the backbone trains."""
        return replace(settings_for(job, stage), batch_size=10 if stage.trains_backbone else 5)

    monkeypatch.setattr(LanguageTraining, "settings_for", with_global_batch)
    one = fit_lines(tmp_path / "one", "llama", model=model, training=training, trainer=trainer)
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(one.folder), atol=1e-4, rtol=0)
    two = json.loads((tmp_path / "two/certificate.json").read_text())
    assert (two["n_calibration"], two["threshold"]) == (
        29,
        pytest.approx(one.certificate.threshold, abs=1e-3),
    )
