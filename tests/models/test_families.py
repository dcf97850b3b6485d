"""Every family, on tiny random checkpoints, against its own library. Also relatives, and the attach check."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import eexit
from eexit import EexitError, ModelSettings
from eexit.data.frames import stored_cell
from eexit.inputs import EncodedImage
from eexit.models import MultiExitModel, storage
from eexit.models.adapters import load_backbone
from eexit.models.decoders import load_decoder
from eexit.models.families import FAMILIES, encoders
from eexit.models.families.layout import key_mask, positions
from eexit.models.flops import FlopsModel, count
from eexit.serving.engines.onnx import OnnxEngine
from eexit.serving.engines.onnx.writing import write_stages
from eexit.training.settings import Stage, freeze_for
from tests import tiny, tiny_decoders

EVERY = (*tiny.TEXT_CONFIGS, *tiny.IMAGE_CONFIGS, "timm")
RELATIVES = {"camembert": "roberta", "mistral": "llama"}
TRACED_AS_ANOTHER = ("xlm-roberta", "camembert", "mistral")
ONE_TOKEN_LAST = (
    "bert",
    "distilbert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "electra",
    "gpt2",
    "vit",
    "timm",
)
LONGEST = 94
TEXTS = [" ".join(text for text, _ in tiny.sentences(count, seed=count)) for count in (1, 40, 3)]
TEXTS += ["owl", ("a fig", "the red owl")]
PIXELS = np.random.default_rng(0).integers(256, size=(3, 23, 31, 4), dtype="u1")
IMAGES = [Image.fromarray(PIXELS[0]), *map(Image.fromarray, PIXELS[1:, ..., :3])]  # One has alpha.


def attach(folder, kind="text", **options):
    settings = ModelSettings(str(folder), **options)
    backbone = load_backbone(settings)
    return MultiExitModel(backbone, settings, len(backbone.trained_labels) or 2, kind).eval()


def stored_again(model, folder, n_exits=None):
    (folder / "stored.json").write_text(storage.tokenizer_json(model.backbone) or "")
    description = json.loads(json.dumps(storage.describe(model)))
    return storage.restore(description, storage.weights(model), folder / "stored.json", None, n_exits)


def library_logits(family, folder, inputs):
    """One row at a time, by the library's own preprocessing, classifier and plain attention."""
    if family not in tiny.TEXT_CONFIGS:
        inputs = [image.convert("RGB") for image in inputs]
    if family == "timm":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack([transform(image) for image in inputs]))
    if family in tiny.IMAGE_CONFIGS:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            folder, attn_implementation="eager"
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        return model(**processor(inputs, return_tensors="pt")).logits
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"truncation": True, "max_length": LONGEST, "return_tensors": "pt"}
    rows = [row if isinstance(row, tuple) else (row,) for row in inputs]
    return torch.cat([model(**tokenizer(*row, **options)).logits for row in rows])


def close(found, expected, tolerance=1e-4):
    """As a share of the largest value."""
    torch.testing.assert_close(found, expected, atol=tolerance * float(expected.abs().max()), rtol=0)


def test_no_family_is_left_out_of_the_test():
    assert {name.removesuffix("_vision_model") for name in FAMILIES} == set(EVERY) - {"timm", *RELATIVES}


@pytest.mark.parametrize("family", EVERY)
@torch.no_grad()
def test_a_family(family, checkpoint, tmp_path):
    is_text, folder = family in tiny.TEXT_CONFIGS, checkpoint(family)
    inputs, kind = (TEXTS, "text") if is_text else (IMAGES, "image")
    model = attach(folder, kind, keep_head=True, exits=[0, 2], max_length=LONGEST if is_text else None)
    batch, lengths = model.prepare(inputs), model.lengths(inputs)
    logits = model(batch)
    assert not is_text or lengths.max() == LONGEST > 10 * lengths.min()
    assert storage.describe(model)["backbone"].get("family") == RELATIVES.get(family)

    expected = library_logits(family, folder, inputs)
    close(logits[:, -1], expected)
    # A pipeline resamples with torchvision, whose pixels differ from Pillow's by a step or so.
    close(model.reference(inputs), expected, 1e-4 if is_text else 0.1)
    close(logits, torch.cat([model(model.prepare([row])) for row in inputs]))
    if not is_text:
        stored = EncodedImage(stored_cell(inputs[0])["bytes"], "stored")
        assert torch.equal(model.reference([stored]), model.reference(inputs[:1]))
        with pytest.raises(EexitError, match="more than 8 bits"):
            model.prepare([Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257)])

    row = model.prepare(inputs[1:2])
    costs = FlopsModel(model).costs(lengths[1:2])
    assert costs.spent((0, 1, 2), torch.tensor([2])) == count(lambda: model(row))
    model.requires_grad_(False)  # The counter fails on DeBERTa's slices of trainable weights.
    if family == "siglip":  # Its forward pass also runs a pooling head, which the classifier never reads.
        model.backbone.base.use_head = False
    assert costs.full == pytest.approx(count(lambda: model.backbone.classify(row)), rel=0.02)
    assert (costs.backbone[0, -1] < 0.9 * costs.full) == (family in ONE_TOKEN_LAST)

    restored = stored_again(model, tmp_path)
    assert torch.equal(pickle.loads(pickle.dumps(restored))(restored.prepare(inputs)), logits)
    shortened = stored_again(model, tmp_path, n_exits=2)
    assert torch.equal(shortened(batch), logits[:, :2])
    held = [sum(map(torch.numel, each.backbone.parameters())) for each in (shortened, model)]
    later = sum(value.numel() for block in model.backbone.stages[2:] for value in block.parameters())
    assert held[0] <= held[1] - later

    if family not in TRACED_AS_ANOTHER:
        engine = OnnxEngine(tmp_path, write_stages(tmp_path, restored, [2], int8=False))
        engine.most_padding = 1000
        for batch_size in (1, len(inputs)):
            close(torch.from_numpy(engine.logits(inputs, batch_size))[:, 0], logits[:, -1])

    new = attach(folder, kind)
    assert not is_text or new(new.prepare(["", "cat " * 500])).isfinite().all()
    batch = new.prepare(inputs)
    assert torch.equal(stored_again(new, tmp_path)(batch), new(batch))
    with torch.enable_grad():
        freeze_for(Stage("joint", [1.0] * tiny.BLOCKS, trains_backbone=True), new)
        new.train()(batch).square().sum().backward()
    assert all(value.grad.isfinite().all() for value in new.parameters() if value.requires_grad)
    assert all(value.requires_grad for block in new.backbone.stages for value in block.parameters())


def without_window(base, block, index, hidden):
    rotation = base.rotary_emb(hidden.values, positions(hidden)[None], base.config.layer_types[index])
    return block(hidden.values, attention_mask=key_mask(hidden), position_embeddings=rotation)


@pytest.mark.parametrize("window", [128, 1024])
def test_an_entry_that_forgets_a_window_is_refused(checkpoint, monkeypatch, window):
    options = {"options": {"local_attention": window, "max_position_embeddings": 2048}}
    attach(checkpoint("modernbert"), **options)
    monkeypatch.setitem(FAMILIES, "modernbert", replace(encoders.MODERNBERT, call=without_window))
    with pytest.raises(EexitError, match=r"long texts.*window"):
        attach(checkpoint("modernbert"), **options)


class Bytes(eexit.Backbone):
    """Each token is mixed with the mean of those within `window` of it. The model's own window is 200."""

    modality, n_blocks = "text", 2

    def __init__(self, window=200):
        super().__init__()
        self.table, self.window = torch.nn.Embedding(256, 8), window

    def prepare(self, inputs):
        rows = [torch.tensor(list(text.encode())) for text in inputs]
        return {"ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)}

    def lengths(self, inputs):
        return [len(text.encode()) for text in inputs]

    def embed(self, batch):
        return eexit.Hidden(self.table(batch["ids"]), (batch["ids"] > 0).sum(1))

    def block(self, index, hidden, window=None):
        near = (positions(hidden)[:, None] - positions(hidden)).abs() <= (window or self.window)
        near = near if hidden.mask is None else near & hidden.mask[:, None]
        return hidden.values + near.float() @ hidden.values.tanh() / near.sum(-1, keepdim=True).clamp(min=1)

    def pool(self, index, hidden):
        return hidden.values[:, 0]

    def forward(self, batch):
        hidden = self.embed(batch)
        for index in range(2):
            hidden = eexit.Hidden(Bytes.block(self, index, hidden, 200), hidden.lengths)
        return hidden.values[:, 0]


class KeepsItsFirstMask(Bytes):
    def embed(self, batch):
        self.first = super().embed(batch)
        return self.first

    def block(self, index, hidden):
        lengths = self.first.lengths[-len(hidden) :].clamp(max=hidden.values.shape[1] - 3)
        return super().block(
            index, hidden if len(hidden) == len(self.first) else replace(hidden, lengths=lengths)
        )


@pytest.mark.parametrize(
    ("backbone", "message"), [(Bytes(window=400), "long texts"), (KeepsItsFirstMask(), "other rows")]
)
def test_a_backbone_of_ones_own_is_probed_on_long_texts_and_with_rows_dropped(backbone, message):
    MultiExitModel(Bytes(), ModelSettings(), 2, "text")
    with pytest.raises(EexitError, match=message):
        MultiExitModel(backbone, ModelSettings(), 2, "text")


def test_a_backbone_that_refuses_long_texts_is_probed_on_shorter_ones():
    class Short(Bytes):
        def embed(self, batch):
            assert batch["ids"].shape[1] <= 400
            return super().embed(batch)

    MultiExitModel(Short(), ModelSettings(), 2, "text")
    with pytest.raises(EexitError, match="long texts"):
        MultiExitModel(Short(window=400), ModelSettings(), 2, "text")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("albert", r"type albert\. Supported families: BERT, .*ModernBERT.*Swin"),
        ("t5", "type t5"),
        ("bloom", "type bloom"),
        ("mixtral", "type mixtral.*mixture of experts"),
        ("granite", "type granite. Run as Llama.*do not reproduce"),
    ],
)
def test_other_models_are_refused_by_name(kind, message, tmp_path):
    options = tiny.GROUPED | {"embedding_multiplier": 3.0}
    config = transformers.AutoConfig.for_model(kind, **options if kind == "granite" else {})
    (transformers.AutoModel.from_config(config) if kind == "granite" else config).save_pretrained(tmp_path)
    tiny.tokenizer("llama").save_pretrained(tmp_path)
    with pytest.raises(EexitError, match=message):
        load_backbone(ModelSettings(str(tmp_path)))


def test_other_timm_models_are_refused_by_name():
    with pytest.raises(EexitError, match=r"swin_tiny.*Supported families"):
        load_backbone(ModelSettings("swin_tiny_patch4_window7_224", pretrained=False))


def test_a_language_models_context_ends_with_its_window(tmp_path):
    assert load_decoder(ModelSettings(str(tiny_decoders.save_checkpoint("mistral", tmp_path)))).context == 48


@pytest.mark.parametrize("known", [True, False])
def test_a_checkpoints_own_code_is_never_run(checkpoint, tmp_path, known):
    folder = shutil.copytree(checkpoint("bert"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = {
        "config.json": {
            "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
            "model_type": "bert" if known else "own-bert",
        },
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}},
    }
    for name, more in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | more))
    if known:
        assert "code of its own, which is not run" in attach(folder).backbone.warnings[-1]
    with pytest.raises(EexitError, match="code of its own"):
        attach(folder, keep_head=known)
    assert not (tmp_path / "ran").exists()
