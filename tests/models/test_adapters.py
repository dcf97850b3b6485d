"""What new heads read, and the `--model` options, against upstream's preprocessing and forward pass."""

import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from eexit import EexitError, ModelSettings
from eexit.models import MultiExitModel, storage
from eexit.models.adapters import load_backbone
from tests import tiny

TEXTS = ["the cat", "a very red fig and a plum of the fox", "owl was grey"]
PAIRS = [("the cat", "a fig"), ("a very red fig and a plum", "the fox was grey")]


def images():
    """Smooth, so that libraries which resample differently still agree."""
    draw = np.random.default_rng(0)
    coarse = [Image.fromarray(draw.integers(60, 200, (3, 3, 3), dtype=np.uint8)) for _ in range(3)]
    sizes = [(40, 40), (60, 40), (40, 80)]
    return [image.resize(size, Image.Resampling.BICUBIC) for image, size in zip(coarse, sizes, strict=True)]


def attach(name, kind, **options):
    settings = ModelSettings(name, **options)
    return MultiExitModel(load_backbone(settings), settings, 3, kind).eval()


def last_features(model, inputs):
    return model.pooled(model.prepare(inputs))[-1]


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES)
@pytest.mark.parametrize("inputs", [TEXTS, PAIRS], ids=["texts", "pairs"])
def test_padded_stages_equal_upstream_on_each_row_alone(checkpoint, family, inputs):
    model = attach(checkpoint(family), "text" if inputs is TEXTS else "text_pair")
    upstream = transformers.AutoModel.from_pretrained(checkpoint(family), attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(family))
    assert not model.prepare(inputs)["attention_mask"].all()
    for row, found in zip(inputs, last_features(model, inputs), strict=True):
        parts = [row] if inputs is TEXTS else [tokenizer.eos_token.join(row)] if family == "gpt2" else row
        tokens = upstream(**tokenizer(*parts, return_tensors="pt")).last_hidden_state[0]
        expected = torch.cat([tokens[-1 if family == "gpt2" else 0], tokens.mean(0)])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.IMAGE_FAMILIES)
def test_image_stages_and_preprocessing_equal_upstream(checkpoint, family):
    model = attach(checkpoint(family), "image")
    pixels = model.prepare(images())["pixel_values"]
    if family == "timm":
        upstream = timm.create_model(f"local-dir:{checkpoint(family)}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(upstream))
        expected_pixels, tokens = (
            torch.stack([transform(i) for i in images()]),
            upstream.forward_features(pixels),
        )
    else:
        expected_pixels = tiny.image_processor(family)(images(), return_tensors="pt").pixel_values
        tokens = transformers.AutoModel.from_pretrained(checkpoint(family))(pixels).last_hidden_state
    torch.testing.assert_close(pixels, expected_pixels, atol=0.02, rtol=0)
    expected = torch.cat([tokens[:, 0], tokens.mean(1)], dim=1)
    torch.testing.assert_close(last_features(model, images()), expected, atol=1e-4, rtol=1e-4)


def test_middle_exits_read_upstreams_hidden_states(checkpoint):
    model = attach(checkpoint("bert"), "text", exits=[3, 1])
    batch = model.prepare(TEXTS[:1])
    states = transformers.AutoModel.from_pretrained(checkpoint("bert"))(**batch, output_hidden_states=True)
    assert model.depths == (1, 3)
    for depth, found in zip(model.depths, model.pooled(batch), strict=True):
        torch.testing.assert_close(found[:, : tiny.WIDTH], states.hidden_states[depth][:, 0])


@pytest.mark.parametrize(("family", "head"), [("bert", "pooler"), ("vit", "pooler"), ("timm", "mlp")])
def test_a_stored_model_comes_back_the_same(checkpoint, tmp_path, family, head):
    text = family in tiny.TEXT_FAMILIES
    model = attach(checkpoint(family), "text" if text else "image", head=head, image_size=None if text else 8)
    (tmp_path / "tokenizer.json").write_text(storage.tokenizer_json(model.backbone) or "")
    restored = storage.restore(
        storage.describe(model), storage.weights(model), tmp_path / "tokenizer.json", None
    )
    inputs = TEXTS if text else images()
    assert torch.equal(restored(restored.prepare(inputs)), model(model.prepare(inputs)))


def test_a_pooler_head_starts_from_the_pretrained_pooler(checkpoint):
    model = attach(checkpoint("bert"), "text", head="pooler")
    batch = model.prepare(TEXTS)
    expected = transformers.AutoModel.from_pretrained(checkpoint("bert"))(**batch).pooler_output
    torch.testing.assert_close(model.heads[-1][0](model.pooled(batch)[-1]), expected)


def test_a_bf16_checkpoint_is_run_in_float32(checkpoint, tmp_path):
    shutil.copytree(checkpoint("bert"), tmp_path, dirs_exist_ok=True)
    transformers.AutoModel.from_pretrained(tmp_path).bfloat16().save_pretrained(tmp_path)
    assert {p.dtype for p in load_backbone(ModelSettings(str(tmp_path))).parameters()} == {torch.float32}


def test_a_folder_without_its_tokenizer_is_refused(checkpoint, tmp_path):
    shutil.copytree(
        checkpoint("bert"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("token*", "vocab*")
    )
    with pytest.raises(EexitError, match="tokenizer"):
        load_backbone(ModelSettings(str(tmp_path)))


@pytest.mark.parametrize(
    ("family", "kind", "options", "message"),
    [
        ("bert", "text", {"options": {"num_hidden_layers": 5}}, r"lacks \d+ of the backbone's weights"),
        ("bert", "text", {"options": {"layers": 2}}, "no setting 'layers'"),
        ("bert", "text", {"options": {"is_decoder": True}}, "do not reproduce its own forward"),
        ("bert", "text", {"exits": [0, 2]}, "from 1 to 4"),
        ("bert", "text", {"max_length": 97}, "from 8 to 96"),
        ("bert", "image", {}, "reads texts, and the data holds images"),
        ("vit", "image", {"image_size": 10}, "multiple of 4"),
        ("timm", "image", {"options": {"checkpoint_path": "x"}}, "no setting 'checkpoint_path'"),
    ],
)
def test_settings_that_cannot_work_are_refused(checkpoint, family, kind, options, message):
    with pytest.raises(EexitError, match=message):
        attach(checkpoint(family), kind, **options)


def test_a_very_long_pair_gives_upstreams_tokens_without_pairing_every_piece(checkpoint):
    model, pair = attach(checkpoint("bert"), "text_pair"), ("the cat " * 2000, "a red fig " * 2000)
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint("bert"))(
        pair[0][:800], pair[1][:1000], truncation=True, max_length=96
    )
    assert model.prepare([pair])["input_ids"].tolist() == [expected.input_ids]
    assert 0 < len(model.backbone.preprocessor.encode([pair])[0].overflowing) < 20
