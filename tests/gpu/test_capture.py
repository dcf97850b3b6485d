"""What capture demands of the stages, checked on the meta device, whose tensors cannot be read back."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from eexit.errors import EexitError
from eexit.serving.engines.cuda.device import compiling
from eexit.serving.engines.cuda.stages import CompiledStages, row_bucket
from eexit.serving.engines.eager import in_bfloat16
from tests import tiny

META = torch.device("meta")


class NoTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outputs = operation(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, outputs)) if torch.is_tensor(leaf) and leaf.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{operation} copies to or from the host."
        return outputs


def on_meta(model, compile=lambda function: function):
    return CompiledStages(
        SimpleNamespace(device=META, compile=compile), in_bfloat16(copy.deepcopy(model).to(META))
    )


def walk(stages, bucket):
    flow = stages.start(bucket)
    for index, depth in enumerate(stages.model.depths):
        flow = stages.run(flow, depth)
        features = stages.features(index, flow)
    return features


@pytest.mark.parametrize("family", [*tiny.TEXT_FAMILIES, *tiny.IMAGE_FAMILIES])
def test_no_stage_reads_from_the_device_or_copies_to_it(build, family):
    stages = on_meta(build(family, "cpu", pooling="attention", exits=(1,)))
    bucket = stages.bucket(8, stages.token_bucket(20))
    with torch.no_grad(), NoTransfers():
        assert walk(stages, bucket).shape == (8, 3 * tiny.WIDTH)


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_stages_trace_whole_and_like_blocks_are_compiled_once(build, family):
    traced = []

    def backend(graph, _):
        traced.append("scaled_dot_product_attention" in graph.code)
        return graph

    model = build(family, "cpu", exits=(2, 4))
    stages = on_meta(model, lambda part: torch.compile(part, backend=backend, dynamic=False, fullgraph=True))
    with compiling(torch.device("cpu")):
        assert walk(stages, stages.bucket(1, stages.token_bucket(20))).dtype == torch.float32
    assert sum(traced) == 1


def test_buckets_hold_their_rows_and_stop_at_the_models_length(build):
    stages = on_meta(build("roberta", "cpu"))
    assert [stages.token_bucket(length) for length in (1, 32, 33, 49, 65, 94)] == [32, 32, 48, 64, 94, 94]
    assert [row_bucket(rows) for rows in (2, 8, 9, 64)] == [8, 8, 16, 64]


def test_a_backbone_of_ones_own_is_refused():
    with pytest.raises(EexitError, match="backbone of your own"):
        CompiledStages(None, SimpleNamespace(kind="image", backbone=torch.nn.Identity()))
