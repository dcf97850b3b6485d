"""A model's linear layers in int8, as an export traces them."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from eexit.devices import evaluating, unfused_layers
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.models import MultiExitModel
from eexit.models.backbone import blocks_of
from eexit.serving.engines.onnx.tracing import OPSET

WEIGHT_LEVELS = 64
"""Without VNNI, x86 adds two products in 16 bits. 2 x 255 x 64 fits, so the sum is always exact."""
INPUT_LEVELS, ZERO = 127, 128


class Int8Linear(nn.Module):
    """A linear layer with one scale for each output and one for each token. None is taken across tokens."""

    weight: Tensor
    scales: Tensor
    step: Tensor
    zero: Tensor
    damping: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, damping: Tensor | None = None) -> None:
        """`weight` is [inputs, outputs]. `damping` multiplies each input, and divides its weights."""
        super().__init__()
        self.register_buffer("damping", damping)
        weight = weight if damping is None else weight / damping[:, None]
        scales = weight.abs().amax(0).clamp(min=1e-30) / WEIGHT_LEVELS
        self.register_buffer("weight", (weight / scales).round().to(torch.int8).contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("step", torch.tensor(1 / INPUT_LEVELS))
        self.register_buffer("zero", torch.tensor(ZERO, dtype=torch.uint8))
        self.bias = bias

    def forward(self, values: Tensor) -> Tensor:
        """A token of zeros is divided by 0. Whatever that rounds to, the product is multiplied by 0 again."""
        values = values if self.damping is None else values * self.damping
        largest = values.abs().amax(-1, keepdim=True)
        result = self.product(values / largest) * largest
        return result if self.bias is None else result + self.bias

    def product(self, units: Tensor) -> Tensor:
        """Round values from -1 to 1, and multiply them by the weights."""
        if not torch.onnx.is_in_onnx_export():
            return (units.nan_to_num() / self.step).round() @ self.weight.float() * (self.step * self.scales)
        rounded = torch.onnx.ops.symbolic(
            "QuantizeLinear",
            [units, self.step, self.zero],
            dtype=torch.uint8,
            shape=units.shape,
            version=OPSET,
        )
        return torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            [rounded, self.weight, self.step, self.scales, self.zero],
            dtype=torch.float32,
            shape=(*units.shape[:-1], self.weight.shape[1]),
            version=1,
        )


def dampings(model: MultiExitModel, layers: Sequence[nn.Module]) -> dict[nn.Module, Tensor]:
    """For each layer that runs, a factor for each input that shrinks the large ones (arXiv 2211.10438).

    A few inputs are far larger than the rest for any row, and would leave the rest few levels. So the fixed
    probes find them, and no row of any role is read.
    """
    largest: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes = inputs[0].abs().flatten(0, -2).amax(0)
        largest[layer] = torch.maximum(sizes, largest.get(layer, sizes))

    with ExitStack() as hooks, evaluating(model), torch.no_grad(), unfused_layers():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for row in probe_inputs(model.kind):
            model.features(model.on_device([row]))
    found = {
        layer: (sizes / sizes.mean()).nan_to_num().clamp(min=1).rsqrt() for layer, sizes in largest.items()
    }
    # Layers that read one input share one tensor, so that the graph rounds that input once.
    shared: dict[tuple[float, ...], Tensor] = {}
    return {layer: shared.setdefault(tuple(each.tolist()), each) for layer, each in found.items()}


def in_int8(model: MultiExitModel) -> MultiExitModel:
    """A copy with its blocks' linear layers in int8. Embeddings, attention and heads stay as they are."""
    model = copy.deepcopy(model, {id(value): value for value in model.parameters()})
    places = {
        (parent, name): layer
        for block in blocks_of(model.backbone)
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer.
    }
    if not places:
        raise EexitError("--int8 is for the linear layers of transformers, and this backbone has none.")
    # The probe images are so unlike real ones that their factors made a ViT's rounding worse.
    factors = {} if model.kind == "image" else dampings(model, list(places.values()))
    for (parent, name), layer in places.items():
        weight, bias = layer.get_parameter("weight").detach(), getattr(layer, "bias", None)
        weight = weight.T if type(layer) is nn.Linear else weight
        setattr(parent, name, Int8Linear(weight, bias, factors.get(layer)))
    return model
