"""From torch functions to ONNX graphs."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from eexit.devices import unfused_layers
from eexit.errors import EexitError
from eexit.serving.engines.onnx.graphs import BY_TOKEN, LENGTHS, NEXT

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


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention in three nodes besides its products. The exporter's own allows for rows with no tokens.

    A single query is doubled. For one row, the product takes a kernel whose sums depend on the padding.
    """
    if enable_gqa or dropout_p:
        raise NotImplementedError("Attention with grouped queries or dropout is not exported.")
    single = query.shape[2] == 1
    if single:
        query = op.Concat(query, query, axis=2)
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, query_scale(key) if scale is None else scale)
    if is_causal:
        attn_mask = op.Trilu(op.Expand(True, op.Shape(scores, start=2)), upper=0)
    if attn_mask is not None:
        is_flags = is_causal or attn_mask.dtype == onnx.TensorProto.BOOL
        scores = op.Add(scores, op.Where(attn_mask, 0.0, -math.inf) if is_flags else attn_mask)
    mixed = op.MatMul(op.Softmax(scores, axis=-1), value)
    return op.Slice(mixed, [0], [1], [2]) if single else mixed


def query_scale(key: Any) -> Any:
    return op.Reciprocal(op.Sqrt(op.Cast(op.Shape(key, start=3), to=onnx.TensorProto.FLOAT)))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.scaled_dot_product_attention.default: attention,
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
    function: Callable[[Named], Named],
    example: Named,
    owner: nn.Module | None = None,
    text: bool = False,
    translations: dict[Any, Any] = TRANSLATIONS,
    any_shape: bool = False,
) -> tuple[onnx.ModelProto, Named]:
    """The graph, for any number of rows, and what the function gives for the example.

    `owner` holds the weights that the function reads. With `text`, the tokens of its inputs may vary too.
    With `any_shape`, so may every axis that the function does not fix.
    """
    axes: list[dict[int, Any]] = [
        dict.fromkeys(range(value.ndim), torch.export.Dim.AUTO)
        if any_shape
        else {0: "rows"} | ({1: "tokens"} if text and name in BY_TOKEN else {})
        for name, value in example.items()
    ]
    with torch.no_grad(), unfused_layers():
        results = function(example)
        try:
            with quiet():
                program = torch.onnx.export(
                    Traced(function, list(example), owner).eval(),
                    ([value.clone() for value in example.values()],),
                    input_names=list(example),
                    output_names=[NEXT + name for name in results],
                    dynamic_shapes=(axes,),
                    opset_version=OPSET,
                    custom_translation_table=translations,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise EexitError(f"This run cannot be written as ONNX: {cause}") from error
    assert program is not None
    return with_optional_lengths(without_notes(program.model_proto)), results


def with_optional_lengths(model: onnx.ModelProto) -> onnx.ModelProto:
    """Let a caller whose texts are not padded leave out their lengths."""
    graph = model.graph
    given = next((each for each in graph.input if each.name == LENGTHS), None)
    if given is None:
        return model
    given.type.tensor_type.shape.dim[0].dim_param = "rows_or_one"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([2**62]), LENGTHS))
    for node in graph.node:
        node.input[:] = ["lengths/filled" if name == LENGTHS else name for name in node.input]
    source = next(each.name for each in graph.input if each.name in BY_TOKEN)
    nodes = [
        onnx.helper.make_node("Shape", [source], ["lengths/rows"], end=1),
        onnx.helper.make_node("Shape", [source], ["lengths/tokens"], start=1, end=2),
        onnx.helper.make_node("Min", [LENGTHS, "lengths/tokens"], ["lengths/capped"]),
        onnx.helper.make_node("Expand", ["lengths/capped", "lengths/rows"], ["lengths/filled"]),
    ]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    return model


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
    logging.root.addHandler(handler := logging.NullHandler())  # Or `logging.info` installs one for good.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(previous)
