import pytest
import torch

from eexit.errors import EexitError
from eexit.training.blocks import compiled


def test_blocks_are_compiled_only_while_they_train(fit_text, tmp_path):
    graphs = []

    def recording(graph, inputs):
        graphs.append(torch.is_grad_enabled())
        return graph.forward

    options = {"trainer": {"max_epochs": 1, "limit_train_batches": 2}, "model": {"exits": [2, 4]}}
    plain = fit_text(tmp_path / "plain", training={"regime": "joint"}, **options)
    with torch.compiler.set_stance(force_backend=recording):
        run = fit_text(tmp_path / "compiled", training={"regime": "joint", "compile": True}, **options)
    assert True in graphs
    assert run.certificate.threshold == pytest.approx(plain.certificate.threshold, rel=1e-5)


def test_a_failing_compiler_is_one_message_and_leaves_the_block_eager():
    def failing(graph, inputs):
        raise RuntimeError("no compiler")

    block, values = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()), torch.ones(1, 2)
    block.forward = lambda values: block[1](block[0](values))
    with torch.compiler.set_stance(force_backend=failing):
        with pytest.raises(EexitError, match="leave it out"), compiled([block]):
            block(values)
        assert block(values).shape == (1, 2)
