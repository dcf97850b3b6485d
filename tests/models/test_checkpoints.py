"""Model folders as people save them: eexit follows what they say, warns, or refuses by name."""

import json
import random
import shutil

import numpy as np
import pytest
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import eexit
from eexit import EexitError, ModelSettings
from eexit.models import MultiExitModel, storage
from eexit.models.adapters import load_backbone
from eexit.models.decoders import load_decoder
from eexit.preprocessing import ImageSpec, TextPreprocessor, TextSpec
from tests import tiny, tiny_decoders

LONG = "the red fox " * 400 + "a green pear " * 400
NOISE = Image.fromarray(np.random.default_rng(1).integers(256, size=(45, 71, 3), dtype=np.uint8))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda family: shutil.copytree(checkpoint(family), tmp_path / family)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def attach(folder, kind="text", **options):
    settings = ModelSettings(str(folder), **options)
    return MultiExitModel(load_backbone(settings), settings, 2, kind).eval()


def stored_again(model, folder):
    (folder / "stored.json").write_text(storage.tokenizer_json(model.backbone) or "")
    description = json.loads(json.dumps(storage.describe(model)))
    return storage.restore(description, storage.weights(model), folder / "stored.json", None)


def ids(model, row):
    return model.prepare([row])["input_ids"][0].tolist()


def test_the_tokenizers_side_and_length_are_followed_and_stored(copy_of):
    folder = copy_of("bert")
    edit(folder / "tokenizer_config.json", truncation_side="left", model_max_length=20)
    theirs, model = transformers.AutoTokenizer.from_pretrained(folder), attach(folder)
    for each in (model, stored_again(model, folder)):
        assert ids(each, LONG) == theirs(LONG, truncation=True).input_ids
        assert ids(each, ("owl", LONG)) == theirs("owl", LONG, truncation=True).input_ids
    assert len(ids(attach(folder, max_length=40), LONG)) == 40


def test_tokenizer_json_comes_before_the_steps_of_a_tokenizer_class(copy_of):
    folder = copy_of("bert")
    edit(folder / "tokenizer.json", normalizer=None)
    (folder / "tokenizer_config.json").unlink()
    model = attach(folder)
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("The cat").ids
    assert ids(model, "The cat") == expected != ids(model, "the cat")
    assert "follows the file" in model.backbone.warnings[-1]


def test_tokenizer_files_that_disagree_are_read_as_by_transformers_with_a_warning(copy_of):
    folder = copy_of("bert")
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    model = attach(folder)
    assert ids(model, "The cat") == transformers.AutoTokenizer.from_pretrained(folder)("The cat").input_ids
    assert "do_lower_case" in model.backbone.warnings[-1]


def test_a_blank_text_runs_with_a_tokenizer_that_adds_no_tokens(copy_of):
    folder = copy_of("bert")
    edit(folder / "tokenizer.json", post_processor=None)
    model = attach(folder)
    assert model(model.prepare([" ", "the cat"])).isfinite().all()


def test_settings_of_a_models_outputs_change_nothing(copy_of, checkpoint):
    folder = copy_of("bert")
    edit(folder / "config.json", output_attentions=True, return_dict=False, chunk_size_feed_forward=7)
    plain, model = attach(checkpoint("bert")), attach(folder)
    assert torch.equal(*(each.features(each.prepare(["a red fig"])) for each in (plain, model)))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"intermediate_size": 8}, r"intermediate.dense.bias of shape \[24\].*\[8\]"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config.json", {"extra_special_tokens": [f"<{n}>" for n in range(70)]}, "93 tokens.*80"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(copy_of, file, changes, message):
    edit((folder := copy_of("bert")) / file, **changes)
    with pytest.raises(EexitError, match=message):
        attach(folder)


def test_a_tokenizer_that_is_python_code_is_refused(copy_of):
    folder = copy_of("bert")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    with pytest.raises(EexitError, match="ByT5Tokenizer, which runs only as Python"):
        attach(folder)


@pytest.mark.parametrize("load", [load_backbone, load_decoder])
def test_extra_weights_are_reported_and_adapters_refused(tmp_path, load):
    settings = ModelSettings(str(tiny_decoders.save_checkpoint("gpt2", tmp_path)))
    change_weights(tmp_path, lambda old: old | {"transformer.h.0.attn.masked_bias": torch.ones(())})
    assert load(settings).warnings == ()
    change_weights(tmp_path, lambda old: old | {"transformer.h.1.gate.weight": torch.ones(2)})
    (warning,) = load(settings).warnings
    assert "1 of the weights" in warning and "h.1.gate.weight" in warning
    change_weights(tmp_path, lambda old: old | {"transformer.h.1.mlp.c_fc.lora_A.weight": torch.ones(2)})
    with pytest.raises(EexitError, match=r"LoRA.*lora_A"):
        load(settings)
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "config.json").unlink()
    with pytest.raises(EexitError, match=r"PEFT adapter.*adapter_config.json"):
        load(settings)


def test_a_language_model_follows_its_tokenizer_json(tmp_path):
    tiny_decoders.save_checkpoint("llama", tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    edit(tmp_path / "tokenizer.json", normalizer={"type": "Lowercase"})
    found = load_decoder(ModelSettings(str(tmp_path))).tokenizer.encode("A Fig").ids
    assert found == tiny_decoders.tokenizer()("a fig").input_ids


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES + tiny.IMAGE_FAMILIES)
def test_a_trained_classifier_gets_one_warning_and_keeps_its_label_names(copy_of, family):
    folder = copy_of(family)
    edit(folder / "config.json", id2label={"1": "spam", "0": "ham"})
    backbone = load_backbone(ModelSettings(str(folder)))
    (warning,) = backbone.warnings
    assert "trained classifier" in warning and "certificate is false" in warning
    assert backbone.trained_labels == ("ham", "spam")


def test_a_pretrained_encoder_gets_no_warning_unless_it_is_setfit(copy_of):
    folder = copy_of("bert")
    transformers.AutoModelForMaskedLM.from_pretrained(folder).save_pretrained(folder)
    assert load_backbone(ModelSettings(str(folder))).warnings == ()
    (folder / "config_setfit.json").write_text('{"labels": ["ham", "spam"]}')
    backbone = load_backbone(ModelSettings(str(folder)))
    assert "trained classifier" in backbone.warnings[0]
    assert backbone.trained_labels == ("ham", "spam")


@pytest.mark.parametrize(
    "changes",
    [
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60},
        {"rescale_factor": 1 / 127.5, "do_normalize": False},
        {"size": {"height": 12, "width": 20}},
        {"size": {"shortest_edge": 21}, "do_center_crop": True, "crop_size": {"height": 12, "width": 16}},
    ],
)
def test_an_image_processor_is_followed_and_stored(copy_of, changes):
    edit((folder := copy_of("vit")) / "preprocessor_config.json", **changes)
    expected = transformers.AutoImageProcessor.from_pretrained(folder)(NOISE, return_tensors="pt")
    found = stored_again(attach(folder, "image"), folder).prepare([NOISE])
    torch.testing.assert_close(found["pixel_values"], expected.pixel_values, atol=0.02, rtol=0)


def test_a_vit_that_is_not_square_runs_at_its_own_size_only(tmp_path):
    config = transformers.ViTConfig(**tiny.SIZES, intermediate_size=8, image_size=(8, 16), patch_size=4)
    (theirs := transformers.ViTModel(config).eval()).save_pretrained(tmp_path)
    model = attach(tmp_path, "image")
    batch = model.prepare([NOISE])
    torch.testing.assert_close(model.pooled(batch)[-1][:, : tiny.WIDTH], theirs(**batch)[0][:, 0])
    assert "no preprocessor_config.json" in model.backbone.warnings[0]
    with pytest.raises(EexitError, match="not square"):
        attach(tmp_path, "image", image_size=8)


def test_other_image_steps_are_refused(copy_of):
    folder = copy_of("vit")
    transformers.MobileViTImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained(folder)
    with pytest.raises(EexitError, match="pixels of the MobileViT"):  # It reverses the colours.
        attach(folder, "image")
    config = (folder := copy_of("timm")) / "config.json"
    edit(config, pretrained_cfg=json.loads(config.read_text())["pretrained_cfg"] | {"crop_mode": "border"})
    with pytest.raises(EexitError, match="crop_mode is border"):
        attach(folder, "image")


@pytest.mark.parametrize("size", [(16, 16), (12, 20)])
def test_timms_crop_is_followed_to_the_pixel(copy_of, size):
    folder = copy_of("timm")
    model = attach(folder, "image", options={"img_size": list(size)})
    data = timm.data.resolve_model_data_config(model.backbone.model) | {"input_size": (3, *size)}
    model = stored_again(model, folder)
    for width in range(60, 71):
        image = NOISE.crop((0, 0, width, 45))
        expected = timm.data.create_transform(**data)(image)
        torch.testing.assert_close(model.prepare([image])["pixel_values"][0], expected, atol=1e-5, rtol=0)


def test_a_stored_spec_that_names_no_rounding_crops_as_it_always_did():
    image = Image.fromarray(np.tile(np.arange(5, dtype=np.uint8), (2, 1)))
    assert ImageSpec(2, 2, True, 0, [0], [1]).pixels(image)[0, 0].tolist() == [1, 2]


def test_timm_weights_are_found_under_transformers_names_and_never_left_random(copy_of):
    folder = copy_of("timm")
    saved = load_file(folder / "model.safetensors")["blocks.0.attn.qkv.weight"].clone()
    change_weights(folder, lambda old: {f"timm_model.{name}": value for name, value in old.items()})
    assert torch.equal(load_backbone(ModelSettings(str(folder))).stages[0].attn.qkv.weight, saved)
    change_weights(folder, lambda old: {f"net.{name}": value for name, value in old.items()})
    with pytest.raises(EexitError, match=r"lacks \d+ of the backbone's weights.*net\."):
        load_backbone(ModelSettings(str(folder)))


def test_keys_tell_inputs_apart_by_what_the_model_sees(checkpoint):
    model = attach(checkpoint("bert"), max_length=8)
    texts = ["the cat", "The  CAT", "the dog", LONG, LONG + "owl"]
    keys = model.input_keys(texts).tolist()
    assert keys[0] == keys[1] != keys[2] != keys[3] == keys[4]
    assert keys == [model.input_keys([text]).item() for text in texts]
    small = NOISE.resize((16, 16), Image.Resampling.BILINEAR)
    keys = attach(checkpoint("vit"), "image").input_keys([NOISE, small, small.rotate(90)]).tolist()
    assert keys[0] == keys[1] != keys[2]


def trained_tokenizer(kind, texts):
    tokenizer = {"pieces": tokenizers.BertWordPieceTokenizer, "bytes": tokenizers.ByteLevelBPETokenizer}[
        kind
    ]()
    tokenizer.train_from_iterator(texts, vocab_size=300, show_progress=False)
    tokenizer.add_tokens(["red fox den"])
    return tokenizer.to_str()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["pieces", "bytes"])
def test_a_long_text_is_cut_first_and_keeps_its_tokens(kind, side):
    draw = random.Random(0)
    parts = [
        "red fox den",
        "red",
        "fox",
        "it's",
        "1234",
        "é",
        "北京",
        "x" * 150,
        " ",
        " ",
        " " * 300,
        "\n",
        ".",
    ]
    texts = ["".join(draw.choices(parts, [draw.random() ** 4 for _ in parts], k=300)) for _ in range(60)]
    texts += ["a" + " " * 5000, " " * 5000 + "a", "ab" * 3000]
    whole, ours = (tokenizers.Tokenizer.from_str(saved) for saved in [trained_tokenizer(kind, texts[:5])] * 2)
    whole.enable_truncation(9, direction=side)
    preprocessor = TextPreprocessor(ours, TextSpec(9, 0, truncation_side=side))
    for found, expected in zip(preprocessor.encode(texts), whole.encode_batch(texts), strict=True):
        assert (found.ids, bool(found.overflowing)) == (expected.ids, bool(expected.overflowing))
    assert len(preprocessor.encode([LONG * 100])[0].overflowing) < 50


def test_predicting_tokenises_each_row_once(text_run, monkeypatch):
    predictor = eexit.load(text_run.folder)
    texts = [text for text, _ in tiny.sentences(9, seed=4)] + [LONG]
    alone = [predictor([text])[0] for text in texts]
    seen, needed = [], TextPreprocessor.needed
    monkeypatch.setattr(TextPreprocessor, "needed", lambda self, row: seen.append(row) or needed(self, row))
    assert predictor(texts, batch_size=4) == alone
    assert seen == texts
    assert predictor.truncated == 2
