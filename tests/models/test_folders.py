"""PEFT adapters, Trainer checkpoints, sentence-transformers folders and revisions on the hub."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import sentencepiece
import torch
import transformers

from eexit import EexitError, ModelSettings
from eexit.models import storage
from eexit.models.adapters.loaded import checkpoint_of
from eexit.models.decoders import load_decoder
from tests import tiny, tiny_decoders
from tests.models.test_families import IMAGES, TEXTS, attach, close, stored_again

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(fan_in_fan_out|config file|save_embedding|tie_word_embeddings)"
)


def lora(model, **options):
    """With random adapters, and a head that differs from the base's."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
    for value in model.parameters():
        if value.requires_grad:
            value.data += 0.3 * torch.randn_like(value)
    return model


@torch.no_grad()
def assert_same_logits(folder, theirs, kind="text"):
    model = attach(folder, kind, keep_head=True)
    batch = model.prepare(TEXTS[:1] if kind == "text" else IMAGES)
    close(model(batch)[:, -1], theirs(batch["input_ids" if kind == "text" else "pixel_values"]).logits)


@pytest.fixture
def base(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("bert"), tmp_path / "base")


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside its base"])
def test_an_adapter_is_merged_with_its_own_head(base, tmp_path, beside):
    transformers.AutoModel.from_pretrained(base).save_pretrained(base)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    theirs, folder = (
        lora(classifier, task_type="SEQ_CLS", use_dora=beside),
        base if beside else tmp_path / "a",
    )
    theirs.save_pretrained(folder)
    assert_same_logits(folder, theirs)
    assert_same_logits(checkpoint_of(theirs, None, tmp_path), theirs)
    model = attach(folder)
    shutil.rmtree(base)
    batch = model.prepare(TEXTS[:1])
    expected = theirs(**batch, output_hidden_states=True).hidden_states[-1][:, 0].detach()
    close(stored_again(model, tmp_path).pooled(batch)[-1][:, : tiny.WIDTH], expected)
    assert "trained classifier" in model.backbone.warnings[0]


def test_an_image_classifiers_adapter_is_merged(checkpoint, tmp_path):
    classifier = transformers.AutoModelForImageClassification.from_pretrained(checkpoint("vit"))
    theirs = lora(classifier, target_modules="all-linear", modules_to_save=["classifier"])
    theirs.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, theirs.base_model.model, "image")


@pytest.mark.parametrize("targets", [None, ["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_a_language_models_adapter_is_merged(tmp_path, targets):
    """The base is in shards, and its head is tied to its embeddings."""
    stock, folder = tiny_decoders.stock_model("qwen3", tie_word_embeddings=True), tmp_path / "base"
    stock.generation_config.eos_token_id = [0, 5]
    stock.to(torch.bfloat16).save_pretrained(folder, max_shard_size="40KB")
    tiny_decoders.tokenizer().save_pretrained(folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = lora(stock, task_type="CAUSAL_LM", target_modules=targets)
    theirs.save_pretrained(tmp_path / "a", save_embedding_layers=False)
    ids = torch.arange(20)[None]
    for name in (str(tmp_path / "a"), checkpoint_of(theirs, None, tmp_path)):
        decoder = load_decoder(ModelSettings(name))
        close(decoder(ids).detach(), theirs(ids).logits.detach())
        assert (decoder.shape.tied, list(decoder.shape.end_tokens)) == (not targets, [0, 5])


def test_a_loaded_adapter_that_keeps_its_weights_tied_is_merged(tmp_path):
    stock = tiny_decoders.stock_model("qwen3", tie_word_embeddings=True)
    theirs = lora(stock, task_type="CAUSAL_LM", target_modules=["embed_tokens"], ensure_weight_tying=True)
    ids = torch.arange(20)[None]
    decoder = load_decoder(ModelSettings(checkpoint_of(theirs, tiny_decoders.tokenizer(), tmp_path)))
    close(decoder(ids).detach(), theirs(ids).logits.detach())


@pytest.mark.parametrize("family", ["clip", "siglip"])
@torch.no_grad()
def test_a_model_with_two_towers_gives_its_image_tower(family, tmp_path):
    text = tiny.TEXT | {"bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, vision_config=tiny.TOWER, text_config=text)
    folder, processor = tmp_path / "base", tiny.image_processor(family)
    for part in (transformers.AutoModel.from_config(config), processor, tiny.tokenizer("roberta")):
        part.save_pretrained(folder)
    theirs = lora(transformers.AutoModel.from_pretrained(folder), target_modules=["q_proj", "v_proj"])
    theirs.save_pretrained(tmp_path / "a")
    pixels = attach(folder, "image").prepare(IMAGES)["pixel_values"]
    expected = theirs.vision_model(pixels).last_hidden_state
    for name in (tmp_path / "a", checkpoint_of(theirs, None, tmp_path)):
        model = attach(name, "image")
        assert torch.equal(model.prepare(IMAGES)["pixel_values"], pixels) and not model.backbone.warnings
        close(model.backbone.base(pixels).last_hidden_state, expected)


def test_a_tokenizer_that_is_only_a_sentencepiece_model_is_read(checkpoint, tmp_path):
    """As DeBERTa-v3 is published."""
    folder = shutil.copytree(checkpoint("deberta-v2"), tmp_path / "v3", ignore=shutil.ignore_patterns("tok*"))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text, _ in tiny.sentences(100, seed=0)),
        model_prefix=str(folder / "spm"),
        vocab_size=40,
        minloglevel=2,
        **{f"{name}_id": number for number, name in enumerate(special)},
        **{f"{name}_piece": piece for name, piece in special.items()},
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spm.model")).encode(TEXTS[0])
    for kept in (False, True):
        assert attach(folder, keep_head=kept).prepare(TEXTS[:1])["input_ids"].tolist() == [[1, *pieces, 2]]


def test_adapters_that_cannot_be_merged_or_kept_are_refused_by_name(base, tmp_path):
    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained(base)

    prompt = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    peft.get_peft_model(classifier(), prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(EexitError, match="PROMPT_TUNING"):
        attach(tmp_path / "prompt")
    lora(classifier(), task_type="SEQ_CLS").save_pretrained(tmp_path / "a")
    transformers.AutoModel.from_pretrained(base, num_hidden_layers=2).save_pretrained(base)
    with pytest.raises(EexitError, match=r"does not fit its base.*layer\.2"):
        attach(tmp_path / "a")
    (tmp_path / "a/adapter_model.safetensors").unlink()
    with pytest.raises(EexitError, match=r"lacks its adapter_model\.safetensors"):
        attach(tmp_path / "a")


def test_a_trainers_checkpoint_finds_or_is_given_its_tokenizer(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "out/checkpoint-40", ignore=shutil.ignore_patterns("token*"))
    expected = attach(base).prepare(TEXTS)["input_ids"]
    with pytest.raises(EexitError, match=r"tokenizer"):
        attach(folder)
    assert torch.equal(attach(folder, tokenizer=str(base)).prepare(TEXTS)["input_ids"], expected)
    tiny.tokenizer("bert").save_pretrained(folder.parent)
    model = attach(folder)
    assert torch.equal(model.prepare(TEXTS)["input_ids"], expected)
    assert f"that of {folder.parent} is used" in model.backbone.warnings[-1]


def test_an_older_setfit_folder_gives_its_body_and_its_pickle_stays_shut(base, tmp_path):
    folder = tmp_path / "setfit"
    shutil.copytree(base, folder / "0_Transformer")
    (folder / "modules.json").write_text(json.dumps([{"path": "0_Transformer"}, {"path": "1_Pooling"}]))
    (folder / "model_head.pkl").write_text("no pickle")
    assert storage.weights_fingerprint(attach(folder).backbone) == storage.weights_fingerprint(
        attach(base).backbone
    )
    with pytest.raises(EexitError, match=r"SetFit.*pickle"):
        attach(folder, keep_head=True)


def test_a_revision_is_read_and_recorded(base, tmp_path, monkeypatch):
    """In the hub's own cache, offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "hub/models--org--model", {"main": "a" * 40, "v1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for blocks, (name, commit) in zip((3, 2), commits.items(), strict=True):
        (repository / "refs" / name).write_text(commit)
        folder = shutil.copytree(base, repository / "snapshots" / commit)
        transformers.AutoModel.from_pretrained(base, num_hidden_layers=blocks).save_pretrained(folder)
    for revision, blocks in ((None, 3), ("v1", 2)):
        model = stored_again(attach("org/model", revision=revision), tmp_path)
        assert model.backbone.n_blocks == blocks
        assert storage.describe(model)["revisions"] == {"org/model": commits[revision or "main"]}
    with pytest.raises(EexitError, match="at revision v9"):
        attach("org/model", revision="v9")
    with pytest.raises(EexitError, match="is a local folder"):
        attach(base, revision="v1")
