"""What a backbone's blocks get while they train: LoRA, checkpointed activations, bfloat16 and compilation.

All of it is undone before calibration, so a run stores and serves plain float32 layers.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

from eexit.errors import EexitError
from eexit.models.backbone import blocks_of
from eexit.training.settings import TrainingSettings


def listed_blocks(backbone: nn.Module, option: str) -> Sequence[nn.Module]:
    blocks = blocks_of(backbone)
    if backbone in blocks:
        raise EexitError(f"--training.{option} needs the backbone's blocks as modules, in a tuple `stages`.")
    return blocks


@contextmanager
def compiled(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Blocks of one class share their code. They are eager again afterwards, as calibration needs them."""
    for block in blocks:
        block.compile()
    try:
        yield
    except BackendCompilerFailed as error:
        cause = str(error).strip().partition("\n")[0]
        raise EexitError(f"--training.compile failed here, so leave it out. {cause}") from error
    finally:
        for block in blocks:
            block._compiled_call_impl = None  # Module.compile has no inverse.


def takes_lora(layer: nn.Module) -> bool:
    """A subclass may compute something else, as timm's convolutions that pad their input do."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros" and layer.dilation == (1, 1)
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer.


def add_lora(backbone: nn.Module, settings: TrainingSettings, seed: int) -> None:
    """Give the blocks' linear and convolutional layers an adapter each, and freeze all other weights."""
    import peft

    layers = {layer for block in blocks_of(backbone) for layer in block.modules() if takes_lora(layer)}
    names = [name for name, layer in backbone.named_modules() if layer in layers]
    if not names:
        raise EexitError("--training.regime lora found no linear or convolutional layer in the blocks.")
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        lora_dropout=settings.lora_dropout,
        target_modules="|".join(map(re.escape, names)),  # In a list, a name would match any that ends so.
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer, and says so.
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, backbone)
    for layer in lora_layers(backbone).values():
        layer.register_forward_pre_hook(stay_unfused)


def stay_unfused(layer: nn.Module, inputs: Any) -> None:
    """In eval mode torch's transformer layers read their submodules' weights, unless one has a hook."""


def lora_layers(backbone: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in backbone.named_modules() if hasattr(layer, "lora_A")}


def merge_lora(backbone: nn.Module) -> None:
    """Add each adapter to its layer's weights, and put the plain layer back."""
    for name, layer in lora_layers(backbone).items():
        layer.merge()
        backbone.set_submodule(name, layer.get_base_layer())
    del backbone.peft_config


class MemorySaver(Callback):
    """Checkpoints the blocks' activations, if asked. In bf16-mixed, holds the weights under LoRA in bfloat16.

    Mixed precision would round those weights at every use, so this changes no result. The float32 weights
    wait on the CPU, and the adapters are merged into them.
    """

    def __init__(self, backbone: nn.Module, settings: TrainingSettings) -> None:
        self.backbone = backbone
        asked = settings.gradient_checkpointing
        self.blocks = listed_blocks(backbone, "gradient_checkpointing") if asked else ()
        self.float32: dict[Tensor, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo()
        for block in self.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if trainer.precision == "bf16-mixed":
            for layer in lora_layers(self.backbone).values():
                weight = layer.get_base_layer().weight
                self.float32.setdefault(weight, weight.data.cpu())
                weight.data = weight.data.bfloat16()

    def undo(self) -> None:
        for block in self.blocks:
            vars(block).pop("forward", None)
        while self.float32:
            weight, exact = self.float32.popitem()
            weight.data = exact.to(weight.device)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.undo()
