import csv

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import Callback
from safetensors.torch import load_file

import eexit
from eexit.run.logits import read_outputs
from eexit.run.models import load_model
from eexit.training.classifier import ExitClassifier, exit_losses, warmup_cosine
from tests import tiny


class Stop(Exception):
    pass


class Interrupt(Callback):
    """Fails like a pre-empted machine: inside the given epoch, counted over all stages."""

    def __init__(self, epoch):
        self.left = epoch

    def on_train_batch_start(self, trainer, module, batch, index):
        self.left -= index == 2
        if self.left < 0:
            raise Stop


class InterruptAtEnd(Callback):
    def on_fit_end(self, trainer, module):
        raise Stop


def logged(run, key):
    rows = [
        row for path in sorted(run.folder.glob("logs/*/metrics.csv")) for row in csv.DictReader(path.open())
    ]
    return [float(row[key]) for row in rows if row.get(key)]


def backbone_moved(run, original):
    stored = load_file(run.folder / "weights.safetensors")
    weights = transformers.AutoModel.from_pretrained(original, add_pooling_layer=False).state_dict()
    return any(not torch.equal(stored[f"backbone.{name}"], value) for name, value in weights.items())


@pytest.mark.parametrize("regime", ["frozen", "joint", "two_stage"])
def test_each_regime_learns_at_every_exit(fit_text, checkpoint, tmp_path, regime):
    run = fit_text(tmp_path, training={"regime": regime, "batch_size": 16}, trainer={"max_epochs": 4})
    assert min(eexit.evaluate(run.folder)["accuracy_by_exit"]) > 0.45  # Chance is a third.
    assert backbone_moved(run, checkpoint("bert")) == (regime != "frozen")


def test_the_second_stage_leaves_the_backbone_and_the_last_head(fit_text, tmp_path):
    run = fit_text(tmp_path, training={"regime": "two_stage", "head_epochs": 2})
    first = torch.load(tmp_path / "checkpoints/backbone/best.ckpt")["state_dict"]
    final = eexit.load(run.folder, device="cpu").model.state_dict()
    moved = {name for name, value in final.items() if not torch.equal(value, first[f"network.{name}"])}
    assert {name[: len("heads.heads.0")] for name in moved} == {f"heads.heads.{index}" for index in range(3)}


def test_a_pretrained_backbone_trains_in_train_mode_and_mixed_precision(fit_text, tmp_path):
    seen = []

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            layer = module.network.backbone.stages[0].intermediate.dense
            layer.register_forward_hook(
                lambda m, _, out: seen.append((m.training, torch.is_grad_enabled(), out.dtype))
            )

    run = fit_text(
        tmp_path, training={"regime": "joint"}, trainer={"callbacks": [Watch()], "precision": "bf16-mixed"}
    )
    assert {entry for entry in seen if entry[1]} == {(True, True, torch.bfloat16)}
    assert not any(training for training, gradients, _ in seen if not gradients)
    assert (seen[-1][2], run.certificate.precision) == (torch.float32, "float32")


def test_the_best_epoch_is_certified_and_the_last_is_kept_for_resuming(fit_text, tmp_path):
    class Spoil(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            if trainer.current_epoch >= 2:
                module.network[0][-1].bias.data[0] += 50

    run = fit_text(
        tmp_path,
        training={"patience": 2},
        trainer={"max_epochs": 9, "callbacks": [Spoil()]},
    )
    best, last = (torch.load(tmp_path / f"checkpoints/heads/{name}.ckpt") for name in ("best", "last"))
    assert (best["epoch"], last["epoch"], len(logged(run, "design/loss"))) == (1, 3, 4)
    stored = load_file(run.folder / "weights.safetensors")
    assert all(
        torch.equal(stored[name.replace("network", "heads")], v) for name, v in best["state_dict"].items()
    )


@pytest.mark.parametrize(
    ("training", "interruption"),
    [
        ({"regime": "frozen", "head_lr": np.float64(0.03), "batch_size": np.int64(64)}, Interrupt(2)),
        ({"regime": "joint", "workers": 1}, Interrupt(1)),
        ({"regime": "two_stage", "head_epochs": 3}, Interrupt(6)),
        ({"regime": "lora", "lora_dropout": 0.1}, Interrupt(2)),
        (
            {"regime": "frozen", "patience": 1, "head_lr": 3.0, "warmup": 0.9, "solve_heads": True},
            InterruptAtEnd(),
        ),
    ],
)
def test_a_resumed_run_gives_the_unbroken_runs_certificate(fit_text, tmp_path, training, interruption):
    options = {"max_epochs": 5}
    unbroken = fit_text(tmp_path / "unbroken", training=training, trainer=options)
    with pytest.raises(Stop):
        fit_text(tmp_path / "run", training=training, trainer=options | {"callbacks": [interruption]})
    with pytest.raises(eexit.EexitError, match="unfinished"):
        eexit.load(tmp_path / "run")
    resumed = fit_text(tmp_path / "run", training=training, trainer=options)
    assert resumed.certificate == unbroken.certificate
    assert logged(resumed, "design/loss") == logged(unbroken, "design/loss")


def test_a_checkpoint_is_not_resumed_under_other_roles(fit_text, role_files, tmp_path):
    with pytest.raises(Stop):
        fit_text(tmp_path, trainer={"callbacks": [Interrupt(1)]})
    with pytest.raises(eexit.EexitError, match="another set of train and design rows"):
        fit_text(tmp_path, data={"train": role_files["calibration"], "calibration": role_files["train"]})


def test_the_loss_is_the_weighted_mean_over_exits():
    logits, labels = torch.randn(5, 2, 3), torch.tensor([0, 1, 2, 1, 0])
    module = ExitClassifier(torch.nn.Identity(), [1.0, 3.0], eexit.TrainingSettings(), 0.0, 0)
    module.log = lambda *args, **kwargs: None
    first, second = (torch.nn.functional.cross_entropy(logits[:, index], labels) for index in (0, 1))
    torch.testing.assert_close(module.training_step((logits, labels, 1 / 5)), 0.25 * first + 0.75 * second)


def test_the_learning_rate_rises_then_falls_to_zero():
    assert [warmup_cosine(step, 2, 6) for step in (0, 1, 2, 4, 6)] == pytest.approx([0.5, 1, 1, 0.5, 0])


def test_distillation_is_a_softened_divergence_from_a_fixed_last_exit():
    logits, labels = torch.randn(5, 2, 3, requires_grad=True), torch.tensor([0, 1, 2, 1, 0])
    extra = exit_losses(logits, labels, 2.0) - exit_losses(logits, labels, 0.0)
    student, teacher = (torch.distributions.Categorical(logits=logits[:, index] / 3) for index in (0, 1))
    torch.testing.assert_close(extra[:, 0], 2 * 9 * torch.distributions.kl_divergence(teacher, student))
    assert torch.autograd.grad(extra.sum(), logits)[0][:, 1].abs().max() < 1e-6


@pytest.mark.parametrize("regime", ["frozen", "two_stage"])
def test_attention_pooling_learns_and_ignores_padding(fit_text, checkpoint, tmp_path, regime):
    modes = []

    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, *args):
            modes.append(module.network.backbone.stages[0].training)

    options = {"model": {"pooling": "attention"}, "training": {"regime": regime, "head_epochs": 2}}
    run = fit_text(tmp_path, **options, trainer={"callbacks": [Watch()]})
    assert (modes[-1], backbone_moved(run, checkpoint("bert"))) == (False, regime != "frozen")
    model = load_model(run, "cpu")
    assert all(pool.query.any() for pool in model.attention)
    texts = ["the cat", "a very red fig and a plum of the fox"]
    torch.testing.assert_close(
        model(model.prepare(texts))[:1], model(model.prepare(texts[:1])), atol=1e-4, rtol=1e-4
    )
    assert len(eexit.load(tmp_path)(texts)) == 2


@pytest.mark.parametrize("head", ["cascade", "linear"])
def test_frozen_heads_know_the_labels_shares_after_very_few_steps(fit_text, tmp_path, head):
    rows = [
        (text, "rare" if row % 10 == 0 else "common") for row, (text, _) in enumerate(tiny.sentences(400, 4))
    ]
    data = dict.fromkeys(["train", "design", "calibration", "test"]) | {
        "path": str(tiny.write_csv(tmp_path / "a.csv", rows))
    }
    run = fit_text(
        tmp_path / "run",
        data=data,
        model={"head": head},
        training={"head_lr": 1e-3},
        trainer={"max_epochs": 1},
    )
    logits = next(iter(read_outputs(run.folder / "logits.npz")[0]["test"])).logits
    assert logits.softmax(-1)[..., run.label_names.index("common")].mean(0).tolist() == pytest.approx(
        [0.9] * 4, abs=0.04
    )
