import json

import pytest
import torch

from eexit.errors import EexitError
from eexit.models import ModelSettings
from eexit.models.decoders import ExitDecoder, load_decoder
from eexit.models.decoders.decoder import Block
from eexit.models.decoders.stock import from_stock, to_stock
from eexit.models.flops import count
from eexit.run.models import read_decoder, save_decoder
from tests import tiny_decoders as tiny

IDS = torch.randint(tiny.VOCABULARY, (3, 40), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = [
    *((family, {}) for family in tiny.FAMILIES),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": YARN}),
    ("qwen2", {}),
    ("mistral", {}),
]


def converted(stock):
    return from_stock(stock, tiny.tokenizer().backend_tokenizer)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_logits_equal_transformers_and_the_weights_convert_back(family, options):
    stock = tiny.stock_model(family, **options)
    decoder = converted(stock)
    torch.testing.assert_close(decoder(IDS), stock(IDS).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(to_stock(decoder).state_dict(), stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_survives_its_folder(family, tmp_path):
    decoder = load_decoder(ModelSettings(str(tiny.save_checkpoint(family, tmp_path / "hub"))))
    model = ExitDecoder(decoder, [1, 3])
    torch.nn.init.normal_(model.adapters[0].weight)
    save_decoder(tmp_path, model)
    loaded = read_decoder(tmp_path, "cpu")
    assert loaded.depths == (1, 3, 4)
    assert torch.equal(loaded(IDS), model(IDS))
    assert torch.equal(loaded.decoder.head(loaded(IDS)[:, :, -1].contiguous()), decoder(IDS))
    assert loaded.decoder.tokenizer.decode(decoder.tokenizer.encode("naïve 猫").ids) == "naïve 猫"

    description = json.loads((tmp_path / "model.json").read_text())
    description["architecture"]["activation"] = "relu"
    (tmp_path / "model.json").write_text(json.dumps(description))
    with pytest.raises(EexitError, match="certificate is void"):
        read_decoder(tmp_path, "cpu")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_flops_equal_torchs_count_and_every_weight_gets_a_gradient(family):
    model = ExitDecoder(converted(tiny.stock_model(family)))
    decoder, tokens = model.decoder, IDS.shape[1]
    blocks = tiny.BLOCKS * decoder.block_flops(tokens)
    assert count(lambda: decoder(IDS[:1])) == tokens * (blocks + decoder.head_flops)
    assert count(lambda: model.exit_logits(0, torch.ones(1, tiny.WIDTH))) == model.exit_flops(0)
    decoder.head(model.train()(IDS)).square().mean().backward()
    assert all(value.grad is not None for value in model.parameters())


def test_other_families_wrong_stages_and_wrong_exits_are_refused(checkpoint, tmp_path, monkeypatch):
    with pytest.raises(EexitError, match="of type bert"):
        load_decoder(ModelSettings(checkpoint("bert")))
    settings = ModelSettings(str(tiny.save_checkpoint("llama", tmp_path)))
    with pytest.raises(EexitError, match="from 1 to 4"):
        ExitDecoder(load_decoder(settings), [5])
    monkeypatch.setattr(Block, "mlp", lambda self, normed: normed)
    with pytest.raises(EexitError, match="do not reproduce"):
        load_decoder(settings)
