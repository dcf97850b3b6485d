"""A transformers model as a backbone, run by its family's entry, and the choice of that entry."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.models.adapters import hub, unsupported
from eexit.models.adapters.folders import first_line
from eexit.models.attach import check_kept_head, check_stages
from eexit.models.backbone import Hidden, StoredBackbone
from eexit.models.families import FAMILIES, Family, listed_type
from eexit.models.families.images import unit_scale
from eexit.preprocessing import ImageSpec, TextPreprocessor


class TransformersBackbone(StoredBackbone):
    """`whole` is a bare model, or a classifier whose head is kept. A relative must be given its `family`."""

    probe_tokens = 160

    def __init__(self, whole: Any, preprocessor: TextPreprocessor | ImageSpec, family: Family | None) -> None:
        super().__init__(preprocessor)
        self.model = whole
        self.listed_as = listed_type(family) if family else whole.config.model_type
        base = self.base
        if self.family.setup:
            self.family.setup(base)
        norm = base.get_submodule(self.family.norm) if self.family.norm else None
        # A tuple keeps these out of the module tree, where they would be stored and trained a second time.
        self.aside = (norm, getattr(base, "pooler", None))
        self.stages = tuple(self.family.blocks_of(base))
        self.n_blocks = len(self.stages)
        self.token_width = base.config.hidden_size if isinstance(self.family.blocks, str) else None
        if self.pretrained_pooler() and not self.has_head:
            base.pooler = None

    @property
    def family(self) -> Family:
        """Looked up, since a family's functions cannot be pickled."""
        return FAMILIES[self.listed_as]

    @property
    def base(self) -> Any:
        return hub.base_of(self.model)

    @property
    def has_head(self) -> bool:
        return self.base is not self.model

    def block(self, index: int, hidden: Hidden) -> Tensor:
        return self.family.call(self.base, self.stages[index], index, hidden)

    def pool(self, index: int, hidden: Hidden) -> Tensor:
        norm, values = self.aside[0], hidden.values
        if norm is not None:
            width = values.shape[-1:]
            values = norm(values) if getattr(norm, "normalized_shape", width) == width else unit_scale(values)
        return self.family.summary(Hidden(values, hidden.lengths))

    def output_layer(self) -> nn.Linear | None:
        return self.model.get_submodule(self.family.head.output) if self.has_head else None

    def head_features(self, hidden: Hidden) -> Tensor:
        return self.family.head.features(self.model, hidden)

    def last_block(self, hidden: Hidden) -> Hidden:
        one_token = self.family.head.last_block
        return Hidden(one_token(self.stages[-1], hidden)) if one_token else super().last_block(hidden)

    def pretrained_pooler(self) -> nn.Linear | None:
        return getattr(self.aside[1], "dense", None)

    def describe(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string(use_diff=False))
        kept = {"classifier": True} if self.has_head else {}
        relative = {} if config["model_type"] in FAMILIES else {"family": self.listed_as}
        return {"library": "transformers", "config": hub.plain_settings(config)} | kept | relative

    def stored_weights(self) -> dict[str, Tensor]:
        """Under the hub's names, which every release of transformers reads; its module names change."""
        with tempfile.TemporaryDirectory() as folder:
            hub.save_pretrained(self.model, Path(folder))
            return safetensors.torch.load((Path(folder) / "model.safetensors").read_bytes())


Adapted = TypeVar("Adapted", bound=TransformersBackbone)


def adapted(model: Any, families: list[Family], build: Callable[[Family], Adapted], name: str) -> Adapted:
    """A listed model's backbone. For a relative, that of the first family that passes the attach check."""
    if model.config.model_type in FAMILIES:
        return build(families[0])
    problems = []
    for family in families:
        pooler = getattr(model, "pooler", None)
        try:
            backbone = build(family)
            with evaluating(backbone), serving(torch.device("cpu")):
                check_stages(backbone, family.modality)
                if output := backbone.output_layer():
                    probe = backbone.prepare(probe_inputs(family.modality))
                    hidden = backbone.last_block(
                        backbone.run(backbone.embed(probe), 0, backbone.n_blocks - 1)
                    )
                    check_kept_head(backbone, probe, output(backbone.head_features(hidden)))
            return backbone
        except Exception as error:  # Another family's steps can fail on it in any way.
            problems.append(f"Run as {family.title}: {first_line(error).rstrip('.')}.")
            model.pooler = pooler
    raise unsupported(name, model.config.model_type, problems[0])


def check_runs(backbone: TransformersBackbone, inputs: list[Any], name: str) -> None:
    """Refuse a model whose own forward pass fails on eexit's inputs, as on images below a window's size."""
    try:
        with evaluating(backbone), torch.no_grad():
            backbone(backbone.prepare(inputs))
    except (RuntimeError, ValueError) as error:
        raise EexitError(f"--model.backbone {name} does not run at this size: {first_line(error)}") from error
