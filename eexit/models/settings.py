"""The `--model.*` options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from eexit.errors import EexitError
from eexit.files import plain

HeadKind = Literal["cascade", "linear", "mlp", "pooler"]
MAX_IMAGE_SIZE = 4096


@dataclass
class ModelSettings:
    """The backbone and its exits.

    Args:
        backbone: A hub name, a timm name, a local folder, resnet56 or msdnet.
        pretrained: Whether to load the backbone's weights. If not, `backbone` may be a bare family: vit.
        options: Changes to the backbone's own configuration, such as {num_hidden_layers: 6}.
        max_length: Tokens kept of each text; by default as many as the backbone and its tokenizer take.
        image_size: The side that images are scaled to; by default the backbone's own.
        exits: The blocks, counted from 1, that get a head; by default all, or four for resnet56.
        head: The kind of exit head. cascade is linear, plus a share of the previous exit's logits.
        pooling: attention adds a learned mean of the tokens to what a head reads. Its features cannot be
            cached, so a frozen backbone then runs in every epoch.
        dropout: Dropout inside the heads.
    """

    backbone: str | None = None
    pretrained: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    max_length: int | None = None
    image_size: int | None = None
    exits: list[int] | None = None
    head: HeadKind = "cascade"
    pooling: Literal["fixed", "attention"] = "fixed"
    dropout: float = 0.1

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        if self.backbone and self.backbone.startswith("~"):
            self.backbone = str(Path(self.backbone).expanduser())
        if not 0 <= self.dropout < 1:
            raise EexitError(f"--model.dropout must be at least 0 and below 1; got {self.dropout}.")
        if self.image_size is not None and not 1 <= self.image_size <= MAX_IMAGE_SIZE:
            raise EexitError(f"--model.image_size must be from 1 to {MAX_IMAGE_SIZE}; got {self.image_size}.")
