"""The lora regime, and what saves memory while a backbone trains."""

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import eexit
from eexit.models import MultiExitModel, storage
from eexit.run.models import load_model
from eexit.training.blocks import add_lora, lora_layers, merge_lora
from eexit.training.settings import Stage, freeze_for
from tests import tiny
from tests.models.test_families import IMAGES, TEXTS, attach, close
from tests.serving.test_own_export import Encoder

LORA = {"regime": "lora", "lora_rank": 2, "backbone_lr": 0.02, "lora_dropout": 0.1}


@pytest.mark.parametrize(
    "family", ["bert", "deberta-v2", "gpt2", "qwen3", "convnext", "swin", "resnet", "timm"]
)
@torch.no_grad()
def test_merging_keeps_the_adapted_logits_and_leaves_the_plain_layers(checkpoint, family):
    is_image = family in ("convnext", "swin", "resnet", "timm")
    model = attach(checkpoint(family), "image" if is_image else "text")
    batch, names = model.prepare(IMAGES if is_image else TEXTS), set(storage.weights(model))
    before = model(batch)
    add_lora(model.backbone, eexit.TrainingSettings(regime="lora"), seed=0)
    for value in model.backbone.parameters():
        value += 0.1 * torch.randn_like(value) * value.requires_grad
    adapted = model.eval()(batch)
    merge_lora(model.backbone)
    assert not torch.allclose(adapted, before, atol=1e-4)
    close(model(batch), adapted, 1e-3)
    assert set(storage.weights(model)) == names


def test_adapters_in_torchs_own_transformer_layers_train_and_count_in_eval_mode():
    model = MultiExitModel(Encoder(), eexit.ModelSettings(), 2, "text").eval()
    add_lora(model.backbone, eexit.TrainingSettings(regime="lora"), seed=0)
    freeze_for(Stage("lora", [1.0, 1.0], trains_backbone=True, lora=True), model)
    adapters = [value for value in model.backbone.parameters() if value.requires_grad]
    assert len(adapters) == 8
    with torch.no_grad():
        for value in adapters:
            value += torch.randn_like(value)
        adapted = model(batch := model.prepare(TEXTS))
        merge_lora(model.backbone)
        close(model(batch), adapted, 1e-3)


class Watch(Callback):
    """Notes the types of the weights under the adapters, and the values kept for each backward pass."""

    def on_train_batch_start(self, trainer, module, batch, index):
        self.types = {layer.base_layer.weight.dtype for layer in lora_layers(module).values()}
        self.kept = 0
        self.counting = torch.autograd.graph.saved_tensors_hooks(self.count, lambda value: value)
        self.counting.__enter__()

    def count(self, value):
        self.kept += value.numel()
        return value.detach()

    def on_before_backward(self, trainer, module, loss):
        self.counting.__exit__()


def fit(fit_text, folder, trainer=None, **training):
    watch = Watch()
    trainer = {"max_epochs": 2, "callbacks": [watch]} | (trainer or {})
    return fit_text(folder, training=LORA | training, trainer=trainer), watch


def assert_changed_by_rank_2(run, original):
    before, after = (each.backbone.state_dict() for each in (attach(original), load_model(run, "cpu")))
    ranks = {
        name: torch.linalg.matrix_rank(torch.atleast_2d(after[name] - before[name]), 1e-5) for name in before
    }
    assert ranks == {name: 2 * (".layer." in name and value.ndim == 2) for name, value in before.items()}


def test_lora_changes_the_blocks_matrices_by_its_rank_and_nothing_else(fit_text, checkpoint, tmp_path):
    run, plain = fit(fit_text, tmp_path / "plain")
    assert_changed_by_rank_2(run, checkpoint("bert"))
    assert not run.certificate.frozen_backbone
    saved = torch.load(run.folder / "checkpoints/lora/last.ckpt")["state_dict"]
    assert all("lora_" in name for name in saved if "backbone" in name)

    again, lean = fit(fit_text, tmp_path / "lean", gradient_checkpointing=True)
    assert again.certificate == run.certificate
    assert lean.kept < plain.kept / 5


def test_a_base_in_bfloat16_trains_as_a_float32_one_and_is_stored_exactly(
    fit_text, checkpoint, tmp_path, monkeypatch
):
    run, watch = fit(fit_text, tmp_path / "held", {"precision": "bf16-mixed"})
    assert watch.types == {torch.bfloat16}
    assert_changed_by_rank_2(run, checkpoint("bert"))
    monkeypatch.setattr("eexit.training.blocks.MemorySaver.setup", lambda *args, **options: None)
    other, watch = fit(fit_text, tmp_path / "rounded", {"precision": "bf16-mixed"})
    assert watch.types == {torch.float32}
    torch.testing.assert_close(*(load_file(each.folder / "weights.safetensors") for each in (run, other)))


def test_the_first_deberta_is_refused_in_mixed_precision(checkpoint):
    model = attach(checkpoint("deberta"))
    with pytest.raises(eexit.EexitError, match="only in float32"), torch.autocast("cpu"):
        model(model.prepare(TEXTS[:1]))


def test_lora_scales_the_new_heads_and_starts_from_a_kept_one(fit_text, trained_classifier, tmp_path):
    model = {"backbone": str(trained_classifier), "keep_head": True, "exits": [2]}
    run = fit_text(tmp_path, model=model, training={"regime": "lora"}, trainer={"max_epochs": 0})
    found, original = load_model(run, "cpu"), attach(trained_classifier, keep_head=True)
    torch.testing.assert_close(found.heads[-1].state_dict(), original.heads[-1].state_dict())
    texts = [text for text, _ in tiny.sentences(200, seed=5)]
    scaled = found.heads[0][0](found.pooled(found.prepare(texts))[0])
    assert scaled.mean(0).abs().max() < 0.4 and scaled.std(0).median() == pytest.approx(1, abs=0.2)


def test_options_of_lora_are_refused_without_it():
    with pytest.raises(eexit.EexitError, match="lora_rank needs regime lora"):
        eexit.TrainingSettings(lora_rank=4)
