"""A backbone as a list of stages, and the `--model.*` options."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from eexit.config import Settings
from eexit.errors import EexitError
from eexit.models.token_merging import BlockParts
from eexit.preprocessing import Arrays, ImageSpec, TextPreprocessor

HeadKind = Literal["cascade", "linear", "mlp", "pooler"]
MAX_IMAGE_SIZE = 4096


@dataclass
class ModelSettings(Settings):
    """The backbone and its exits.

    Args:
        backbone: A hub name, a timm name, a local folder, resnet56 or msdnet.
        pretrained: Whether to load the backbone's weights. If not, `backbone` may be a bare family: vit.
        options: Changes to the backbone's own configuration, such as {num_hidden_layers: 6}.
        max_length: Tokens kept of each text; by default as many as the backbone and its tokenizer take.
        image_size: The side that images are scaled to; by default the backbone's own.
        exits: The blocks, counted from 1, that get a head; by default all, or four for resnet56. With
            `keep_head` the last block is always one, and 0 stands for the embeddings.
        head: The kind of exit head. cascade is linear, plus a share of the previous exit's logits.
        pooling: attention adds a learned mean of the tokens to what a head reads, and tokens a small layer
            on each token with four such means. auto, for --agreement, tries fixed and tokens on the design
            role.
        dropout: Dropout inside the heads.
        keep_head: Make the checkpoint's own classifier the last exit, with its labels and preprocessing.
            The other heads are then not chained, so cascade is linear.
        revision: The branch, tag or commit of a model on the hub. The run records the commit that was read.
        tokenizer: A hub name or folder with the tokenizer or image processor, if the backbone has none.
        merge_tokens: Begin with a cheap pass over a ViT, in which all but the first blocks merge this many
            tokens each. Rows that it is unsure of run again. auto lets the design role choose a number, or no
            pass. That is the default under --agreement, --max_accuracy_loss and --max_error; otherwise 0 is.
    """

    prefix = "--model."

    backbone: str | None = None
    pretrained: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    image_size: int | None = None
    exits: list[int] | None = None
    head: HeadKind = "cascade"
    pooling: Literal["fixed", "attention", "tokens", "auto"] = "fixed"
    dropout: float = 0.1
    keep_head: bool = False
    revision: str | None = field(default=None, kw_only=True)
    tokenizer: str | None = field(default=None, kw_only=True)
    merge_tokens: int | Literal["auto"] | None = field(default=None, kw_only=True)

    def check(self) -> None:
        if self.backbone and self.backbone.startswith("~"):
            self.backbone = str(Path(self.backbone).expanduser())
        if self.tokenizer and self.tokenizer.startswith("~"):
            self.tokenizer = str(Path(self.tokenizer).expanduser())
        if not 0 <= self.dropout < 1:
            raise EexitError(f"--model.dropout must be at least 0 and below 1; got {self.dropout}.")
        if self.image_size is not None and not 1 <= self.image_size <= MAX_IMAGE_SIZE:
            raise EexitError(f"--model.image_size must be from 1 to {MAX_IMAGE_SIZE}; got {self.image_size}.")
        if isinstance(self.merge_tokens, int) and self.merge_tokens < 0:
            raise EexitError(f"--model.merge_tokens must be 0 or more, or auto; got {self.merge_tokens}.")
        if self.keep_head:
            changes = {
                "pretrained": not self.pretrained,
                "options": self.options,
                "image_size": self.image_size,
            }
            if changed := [name for name, given in changes.items() if given]:
                raise EexitError(
                    f"--model.{changed[0]} would change the model whose head is to be kept. Leave it out."
                )


Batch = dict[str, Tensor]


def as_batch(arrays: Arrays) -> Batch:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class Hidden:
    """Activations with rows first. Rows of unequal length are [rows, tokens, width], padded on the right."""

    values: Tensor
    lengths: Tensor | None = None
    """[rows]: the real tokens of each row. None where all rows have one shape. They are on the CPU, except in
    a CUDA graph, which cannot read them back."""

    def __len__(self) -> int:
        return self.values.shape[0]

    @property  # torch.compile cannot trace a cached one.
    def mask(self) -> Tensor | None:
        """[rows, tokens] bool, true at real tokens; None when nothing is padded."""
        tokens = self.values.shape[1]
        traced = torch.compiler.is_exporting()  # An exported graph takes any lengths.
        if self.lengths is None or (
            self.lengths.is_cpu and not traced and min(self.lengths.tolist()) == tokens
        ):
            return None
        mask = torch.arange(tokens, device=self.lengths.device) < self.lengths[:, None]
        return mask.to(self.values.device, non_blocking=self.values.is_cuda)  # Apple GPUs may read it freed.

    def select(self, rows: Tensor | slice) -> Self:
        """These rows, without the padding that only the others needed."""
        if self.lengths is None:
            return type(self)(self.values[rows])
        lengths = self.lengths[rows]
        return type(self)(self.values[rows, : int(lengths.max())].contiguous(), lengths)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if parts[0].lengths is None:
            return cls(torch.cat([part.values for part in parts]))
        tokens = max(part.values.shape[1] for part in parts)
        padded = [nn.functional.pad(part.values, (0, 0, 0, tokens - part.values.shape[1])) for part in parts]
        return cls(torch.cat(padded), torch.cat([part.lengths for part in parts if part.lengths is not None]))

    def mean(self) -> Tensor:
        """[rows, width]: the mean over real tokens."""
        if (mask := self.mask) is None:
            return self.values.mean(1)
        weights = (mask / mask.sum(1, keepdim=True)).to(self.values.dtype)
        return (self.values * weights[..., None]).sum(1)


class Backbone(nn.Module, ABC):
    """A network as stages: embed once, run blocks one at a time, pool wherever there is an exit.

    A row's activations must not depend on the other rows of its batch in eval mode.
    """

    modality: Literal["text", "image"]
    n_blocks: int
    token_width: int | None = None
    """How many leading features are the summary token, which a pooler head reads. None: all of them."""
    warnings: tuple[str, ...] = ()
    """Sentences for the certificate about the checkpoint, such as that it is a trained classifier."""
    trained_labels: tuple[str, ...] = ()
    """The labels that the checkpoint was trained on, if it is a classifier that names them."""
    revisions: Mapping[str, str] = {}
    """The commit of each repository on the hub that it was read from."""
    probe_tokens = 600
    """How long a text the attach check uses. It must exceed every window of attention."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Any]) -> Batch:
        """Tensors on the CPU from texts, pairs of texts, or RGB PIL images."""

    @abstractmethod
    def embed(self, batch: Batch) -> Hidden: ...

    @abstractmethod
    def block(self, index: int, hidden: Hidden) -> Tensor:
        """The activations after block `index`, counted from 0."""

    @abstractmethod
    def pool(self, index: int, hidden: Hidden) -> Tensor:
        """[rows, features] for a head after block `index`."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The last block's pooled features by the model's own forward pass, to check the stages against."""

    def tokenised(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Stand-ins for these texts that spare `prepare`, `lengths` and `count_truncated` their work."""
        return inputs

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        """Tokens in each text. A backbone whose `Hidden` has lengths gives them, for grouping and FLOPs."""
        return [1] * len(inputs)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        """How many of these texts `prepare` cuts short."""
        return 0

    def default_exits(self) -> list[int]:
        """The blocks, counted from 1, that get a head unless the user lists others."""
        return list(range(1, self.n_blocks + 1))

    def pretrained_pooler(self) -> nn.Linear | None:
        """The layer that pooler heads start from, if the checkpoint has one."""
        return None

    def output_layer(self) -> nn.Linear | None:
        """The last layer of the checkpoint's own head, if that head was kept."""
        return None

    def head_features(self, hidden: Hidden) -> Tensor:
        """[rows, features]: what `output_layer` reads, from the activations after the last block."""
        raise NotImplementedError

    def last_block(self, hidden: Hidden) -> Hidden:
        """As much of the last block as `head_features` reads."""
        return self.run(hidden, self.n_blocks - 1, self.n_blocks)

    @property
    def summary_tokens(self) -> int | None:
        """For a backbone with `block_parts`, how many of its leading tokens are no patches."""
        return None

    def block_parts(self, index: int) -> BlockParts:
        """A ViT's block taken apart, so that tokens can merge inside it."""
        raise NotImplementedError

    @property
    def plain_rgb(self) -> bool:
        """Whether images become RGB as the kept classifier's library does it: see `open_image`."""
        return False

    def library_batch(self, inputs: Sequence[Any]) -> Batch:
        """As `prepare`, by the preprocessing of the kept classifier's own library."""
        raise NotImplementedError

    def classify(self, batch: Batch) -> Tensor:
        """[rows, labels]: the kept classifier's logits, by its own forward pass."""
        raise NotImplementedError

    def run(self, hidden: Hidden, start: int, stop: int) -> Hidden:
        for index in range(start, stop):
            hidden = Hidden(self.block(index, hidden), hidden.lengths)
        return hidden


class PreparedBackbone(Backbone):
    """A backbone whose preprocessing is plain data, so that its export is served without its code.

    A batch holds `pixel_values`, or else `input_ids`, `token_type_ids` and `attention_mask`.
    """

    def __init__(self, preprocessor: TextPreprocessor | ImageSpec) -> None:
        super().__init__()
        self.preprocessor: Any = preprocessor
        self.modality = "image" if isinstance(preprocessor, ImageSpec) else "text"

    def prepare(self, inputs: Sequence[Any]) -> Batch:
        return as_batch(self.preprocessor(inputs))

    def tokenised(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.preprocessor.encode(inputs) if self.modality == "text" else inputs

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        return list(map(len, self.tokenised(inputs))) if self.modality == "text" else [1] * len(inputs)

    def count_truncated(self, inputs: Sequence[Any]) -> int:
        return self.preprocessor.count_truncated(inputs) if self.modality == "text" else 0

    @property
    def plain_rgb(self) -> bool:
        return self.modality == "image" and self.preprocessor.plain_rgb


def plain_preprocessor(backbone: Backbone) -> TextPreprocessor | ImageSpec | None:
    """What stands in for the backbone's `prepare`. None if that is code of its own."""
    return backbone.preprocessor if type(backbone).prepare is PreparedBackbone.prepare else None  # type: ignore[return-value]


def blocks_of(network: nn.Module) -> Sequence[nn.Module]:
    """The blocks as modules. A backbone that does not list them in `stages` counts as one."""
    stages = getattr(network, "stages", None)
    return list(stages) if isinstance(stages, tuple | list | nn.ModuleList | nn.Sequential) else [network]


class StoredBackbone(PreparedBackbone):
    """A backbone that a run folder can rebuild from plain data, with no code of the user's."""

    stages: tuple[nn.Module, ...]
    """The blocks. A tuple keeps them from appearing in the module tree a second time."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The architecture and preprocessing, as JSON values. Its "library" names the adapter."""

    def release(self, n_blocks: int) -> None:
        """Free the weights of the blocks after the first `n_blocks`."""
        for block in self.stages[n_blocks:]:
            for parameter in block.parameters():
                parameter.data = torch.empty(0)
        self.stages, self.n_blocks = self.stages[:n_blocks], n_blocks

    def tokenizer_json(self) -> str | None:
        return None

    def stored_weights(self) -> dict[str, Tensor]:
        return self.state_dict()
