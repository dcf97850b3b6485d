"""From torch functions to ONNX graphs, and from those to int8."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from eexit.errors import EexitError
from eexit.models import MultiExitModel
from eexit.serving.engines.onnx import NEXT

OPSET = 20


def search_sorted(knots: Any, values: Any, out_int32: bool = False, right: bool = False) -> Any:
    """ONNX has no binary search, so count the knots that come first."""
    passed = (op.LessOrEqual if right else op.Less)(knots, op.Unsqueeze(values, [-1]))
    return op.ReduceSum(op.Cast(passed, to=onnx.TensorProto.INT64), [-1], keepdims=0)


def bools_as_bytes(flags: Any, dtype: int) -> Any:
    if flags.dtype != onnx.TensorProto.BOOL:
        raise NotImplementedError("ONNX cannot reinterpret the bits of a tensor.")
    return op.Cast(flags, to=dtype)


def stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by the lower index."""
    return op.TopK(values, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)


def exact_scalar(
    value: Any,
    dtype: int = onnx.TensorProto.FLOAT,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> Any:
    """The exporter's own translation rounds a threshold to float32 on its way to float64."""
    if isinstance(value, float):
        value = op.Constant(value=onnx.helper.make_tensor("scalar", onnx.TensorProto.DOUBLE, [], [value]))
    return op.Cast(value, to=dtype)


def softmax(values: Any, dim: int, dtype: int = -1) -> Any:
    """torch casts before it computes, and the exporter's own translation after."""
    return op.Softmax(values if dtype == -1 else op.Cast(values, to=dtype), axis=dim)


def log_softmax(values: Any, dim: int, dtype: int = -1) -> Any:
    return op.LogSoftmax(values if dtype == -1 else op.Cast(values, to=dtype), axis=dim)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.softmax.int: softmax,
    torch.ops.aten.log_softmax.int: log_softmax,
    torch.ops.aten.scalar_tensor.default: exact_scalar,
    torch.ops.aten.sort.stable: stable_sort,
    torch.ops.aten.searchsorted.Tensor: search_sorted,
    torch.ops.aten.view.dtype: bools_as_bytes,
}


Named = dict[str, Tensor]


class Traced(nn.Module):
    def __init__(self, function: Callable[[Named], Named], names: list[str], owner: nn.Module | None) -> None:
        super().__init__()
        self.function, self.names, self.owner = function, names, owner

    def forward(self, values: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.function(dict(zip(self.names, values, strict=True))).values())


def trace_graph(
    function: Callable[[Named], Named], example: Named, owner: nn.Module | None = None, text: bool = False
) -> tuple[onnx.ModelProto, Named]:
    """The graph, for any number of rows, and what the function gives for the example.

    `owner` holds the weights that the function reads. With `text`, the tokens of its inputs may vary too.
    """
    with torch.no_grad():
        results = function(example)
        axes = [{0: "rows"} | ({1: "tokens"} if text and name != "logits" else {}) for name in example]
        try:
            with quiet():
                program = torch.onnx.export(
                    Traced(function, list(example), owner).eval(),
                    ([value.clone() for value in example.values()],),
                    input_names=list(example),
                    output_names=[NEXT + name for name in results],
                    dynamic_shapes=(axes,),
                    opset_version=OPSET,
                    custom_translation_table=TRANSLATIONS,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise EexitError(f"This run cannot be written as ONNX: {cause}") from error
    assert program is not None
    return without_notes(program.model_proto), results


def without_notes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter notes each node's stack trace, and with it the paths of the machine."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    return model


@contextmanager
def quiet() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


WEIGHT_LEVELS = 64
"""Without VNNI, x86 adds two products in 16 bits. 2 x 255 x 64 fits, so the sum is always exact."""
INPUT_LEVELS, ZERO = 127, 128


class Int8Linear(nn.Module):
    weight: Tensor
    scales: Tensor
    zero: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [inputs, outputs]."""
        super().__init__()
        scales = weight.abs().amax(0).clamp(min=1e-30) / WEIGHT_LEVELS
        self.register_buffer("weight", (weight / scales).round().to(torch.int8).contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("zero", torch.tensor(ZERO, dtype=torch.uint8))
        self.bias = bias

    def forward(self, values: Tensor) -> Tensor:
        tokens = values.flatten(0, -2)
        steps = torch.maximum(tokens.amax(-1), -tokens.amin(-1)).clamp(min=1e-30) / INPUT_LEVELS
        result = self.product(tokens, steps) * steps[:, None]
        return (result if self.bias is None else result + self.bias).view(*values.shape[:-1], -1)

    def product(self, tokens: Tensor, steps: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return (tokens / steps[:, None]).round() @ self.weight.float() * self.scales
        inputs = [tokens, steps, self.zero.expand(steps.shape)]
        rounded = torch.onnx.ops.symbolic(
            "QuantizeLinear", inputs, {"axis": 0}, dtype=torch.uint8, shape=tokens.shape, version=OPSET
        )
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            [rounded, self.weight, self.zero],
            dtype=torch.int32,
            shape=(tokens.shape[0], self.weight.shape[1]),
            version=OPSET,
        )
        return sums.float() * self.scales


def in_int8(model: MultiExitModel) -> MultiExitModel:
    """A copy with its blocks' linear layers in int8. Embeddings, attention and heads stay as they are."""
    shared = {id(value): value for value in model.parameters()}
    model, changed = copy.deepcopy(model, shared), 0
    for parent in [part for block in getattr(model.backbone, "stages", ()) for part in block.modules()]:
        for name, layer in parent.named_children():
            is_linear = type(layer) is nn.Linear
            if is_linear or type(layer).__name__ == "Conv1D":  # GPT-2's linear layer.
                weight, bias = layer.get_parameter("weight").detach(), getattr(layer, "bias", None)
                setattr(parent, name, Int8Linear(weight.T if is_linear else weight, bias))
                changed += 1
    if not changed:
        raise EexitError("--int8 is for the linear layers of transformers, and this backbone has none.")
    return model
