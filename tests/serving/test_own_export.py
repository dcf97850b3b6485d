"""Exports of runs on a user's own backbone."""

import pytest
import torch
from tokenizers import Tokenizer
from torch import nn

import eexit
from eexit.models import MultiExitModel
from eexit.serving.engines.onnx.writing import write_stages
from tests import tiny

TEXTS = [text for text, _ in tiny.sentences(40, seed=1)] + ["the red owl " * 30]


class Encoder(eexit.PreparedBackbone):
    n_blocks = 2

    def __init__(self):
        tokenizer = Tokenizer.from_str(tiny.tokenizer("bert").backend_tokenizer.to_str())
        super().__init__(eexit.TextPreprocessor(tokenizer, eexit.TextSpec(max_length=48, pad_id=0)))
        torch.manual_seed(0)
        self.table = nn.Embedding(80, 16)
        self.stages = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True) for _ in range(2))

    def embed(self, batch):
        return eexit.Hidden(self.table(batch["input_ids"]), batch["attention_mask"].sum(1))

    def block(self, index, hidden):
        mask = hidden.mask
        return self.stages[index](hidden.values, src_key_padding_mask=None if mask is None else ~mask)

    def pool(self, index, hidden):
        return hidden.mean()

    def forward(self, batch):
        return self.run(self.embed(batch), 0, 2).mean()


class Letters(eexit.Backbone):
    """It prepares texts by its own code, and never cuts one."""

    modality, n_blocks = "text", 2

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def prepare(self, inputs):
        rows = [torch.tensor(list(text.encode())) for text in inputs]
        return {"letters": nn.utils.rnn.pad_sequence(rows, batch_first=True)}

    def lengths(self, inputs):
        return [len(text.encode()) for text in inputs]

    def embed(self, batch):
        return eexit.Hidden(self.table(batch["letters"]), (batch["letters"] > 0).sum(1))

    def block(self, index, hidden):
        return self.layers[index](hidden.values + hidden.mean()[:, None]).tanh()

    def pool(self, index, hidden):
        return hidden.mean()

    def forward(self, batch):
        return self.run(self.embed(batch), 0, 2).mean()


def fit(folder, role_files, backbone, **options):
    trainer = {"max_epochs": 2, "enable_progress_bar": False, "accelerator": "cpu"}
    data = eexit.DataSettings(**role_files)
    return eexit.fit(folder, data, backbone, head_lr=0.03, trainer=trainer, **options)


def test_a_prepared_backbones_export_is_served_without_its_code(role_files, tmp_path):
    run = fit(tmp_path / "run", role_files, Encoder(), regime="lora", backbone_lr=0.02, batch_size=16)
    eexit.export(run.folder, tmp_path / "export", backbone=Encoder())
    expected = eexit.load(run.folder, backbone=Encoder())(TEXTS)
    exported = eexit.load(tmp_path / "export")
    assert exported(TEXTS) == exported(TEXTS, batch_size=1) == expected
    assert [each.score for each in exported(TEXTS)] == pytest.approx([e.score for e in expected], abs=1e-4)


def test_an_export_that_prepares_by_own_code_asks_for_that_code(role_files, tmp_path):
    torch.manual_seed(0)
    # Solved heads magnify int8's rounding on so narrow a model.
    run = fit(tmp_path / "run", role_files, Letters(), solve_heads=False)
    eexit.export(run.folder, tmp_path / "export", int8=True, backbone=Letters())
    exported = eexit.load(tmp_path / "export", backbone=Letters())
    expected = eexit.load(run.folder, backbone=Letters())(TEXTS)
    assert exported(TEXTS) == exported(TEXTS, batch_size=1)
    # In int8, a row near a threshold may stop elsewhere, and then has another head's score.
    gaps = [
        abs(a.score - b.score) for a, b in zip(exported(TEXTS), expected, strict=True) if a.exit == b.exit
    ]
    assert len(gaps) >= 0.9 * len(TEXTS)
    assert max(gaps) < 0.05
    measured = eexit.evaluate(tmp_path / "export", backbone=Letters())
    assert measured["flops_fraction"] == pytest.approx(run.metrics["flops_fraction"], abs=0.05)

    class Shouted(Letters):
        def prepare(self, inputs):
            return super().prepare([text.upper() for text in inputs])

    for backbone, message in [(None, r"backbone=Letters\("), (Shouted(), "certificate is void")]:
        with pytest.raises(eexit.EexitError, match=message):
            eexit.load(tmp_path / "export", backbone=backbone)


class ByValue(Letters):
    def block(self, index, hidden):
        values = super().block(index, hidden)
        return values if values.abs().max() <= 1 else values.sign()


class ByLength(Letters):
    def embed(self, batch):
        hidden = super().embed(batch)
        long = torch.compiler.is_exporting() or batch["letters"].shape[1] < 300
        return (
            hidden
            if long
            else eexit.Hidden(hidden.values * (hidden.lengths < 300)[:, None, None], hidden.lengths)
        )


@pytest.mark.parametrize(("backbone", "message"), [(ByValue, "ONNX"), (ByLength, "do not reproduce")])
def test_stages_that_do_not_trace_faithfully_are_refused(backbone, message, tmp_path):
    model = MultiExitModel(backbone(), eexit.ModelSettings(exits=[1]), 2, "text").eval()
    with pytest.raises(eexit.EexitError, match=message):
        write_stages(tmp_path, model, [0], int8=False)
