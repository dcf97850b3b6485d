"""Cells that are trained as `eexit fit` trains. Their exit outputs are kept in the cache, one file a seed."""

import gc
import platform
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from eexit.bounds.results import Complexity
from eexit.conformal.outputs import Costs
from eexit.data.roles import load_roles
from eexit.data.rows import ROLES, Roles
from eexit.data.settings import DataSettings
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.files import atomic, fingerprint_value, plain, to_json, write_text
from eexit.models import MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.flops import measure_latency
from eexit.models.storage import feature_fingerprint
from eexit.pipeline.fit import train_and_score
from eexit.run.certificate import read_json
from eexit.run.logits import write_outputs
from eexit.study.cells import Cell, SeedOutputs, Shape, Source, read_heads
from eexit.tasks import Request
from eexit.tasks.classification.fit import ClassifierFit
from eexit.training.launchers import requeueing
from eexit.training.settings import TrainingSettings, plan_stages
from eexit.training.trainers import Trainers

OUTPUTS_VERSION = 3
"""Raise this when the same options would train other heads."""
TRAINER_DEFAULTS = {"devices": 1, "logger": False, "enable_progress_bar": False}
SPEED_OPTIONS = ("devices", "accelerator", "enable_progress_bar", "logger", "log_every_n_steps")


@dataclass(frozen=True)
class Trained(Source):
    data: DataSettings
    cache: Path
    folder: Path
    """In the cache, named by a hash of the rows, the backbone's weights and the options."""
    latency: Costs | None

    def identity(self, seed: int) -> str:
        seconds = self.latency and [self.latency.backbone.tolist(), self.latency.heads.tolist()]
        return fingerprint_value([self.folder.name, seconds])

    def prepare(self, seed: int) -> Callable[[], SeedOutputs]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder / f"{seed}.lock"):
            if not (self.folder / f"{seed}.npz").exists():
                with requeueing(plugins=(), is_main=True):
                    self.train(seed, self.folder / f"{seed}.training")
                gc.collect()  # A Trainer and its model refer to each other, so backbones would pile up.
        known = {
            "n_train": self.shape.rows["train"],
            "complexity": Complexity(**read_json(self.folder / f"{seed}.json")),
        }
        return partial(read_heads, self.folder / f"{seed}.npz", seed, self.cell.roles, self.latency, **known)

    def train(self, seed: int, scratch: Path) -> None:
        """Checkpoints stay in `scratch` until the outputs are written, so a stopped study resumes them."""
        roles, training = load_roles(self.data), self.cell.training or TrainingSettings()
        request = Request(training=training, seed=seed, cache=self.cache, cpu_threshold=False)
        model, trainers = attached(self.cell, roles, seed), trainers_for(self.cell, scratch)
        evidence = train_and_score(
            ClassifierFit(request, trainers, model, roles, train_sample=self.cell.train_sample)
        )
        assert evidence is not None
        write_text(self.folder / f"{seed}.json", to_json(asdict(evidence.complexity)))
        write_outputs(self.folder / f"{seed}.npz", evidence.outputs, roles.label_names)
        shutil.rmtree(scratch, ignore_errors=True)


def trained(cell: Cell, data_folder: Path | None, cache: Path, latency: bool) -> Source:
    assert cell.data is not None
    if cell.model and cell.model.merge_tokens:
        raise EexitError("A study's cells have no first pass. Leave out merge_tokens.")
    data = cell.data if data_folder is None else within(cell.data, data_folder)
    device = trainers_for(cell, cache).device
    announce(device)
    roles = load_roles(data)
    model = attached(cell, roles, seed=0)
    plan_stages(model, cell.training or TrainingSettings())
    folder = cache / f"exits-v{OUTPUTS_VERSION}-{fingerprint_value(inputs_of(cell, roles, model))[:32]}"
    sizes = {role: len(rows) for role, rows in roles.rows.items()}
    shape = Shape(sizes, model.depths, model.n_labels, roles.columns.group is not None)
    seconds = cached_latency(model.to(device), roles, folder) if latency else None
    return Trained(cell, shape, data, cache, folder, seconds, notices=roles.notices)


def within(data: DataSettings, folder: Path) -> DataSettings:
    """The path is looked up in the folder. So are the roles' own files, if there is no path."""
    names = ["path"] if data.path is not None else [role for role in ROLES if data.given(role)]
    paths: dict[str, Any] = {name: folder / Path(str(data.given(name))).expanduser() for name in names}
    for path in paths.values():
        if not path.exists():
            raise EexitError(f"{path} does not exist. Set --data_folder to the folder with {path.name}.")
    return replace(data, **paths)


def attached(cell: Cell, roles: Roles, seed: int) -> MultiExitModel:
    assert cell.model is not None
    torch.manual_seed(seed)
    return MultiExitModel(load_backbone(cell.model), cell.model, len(roles.label_names), roles.columns.kind)


def trainers_for(cell: Cell, folder: Path) -> Trainers:
    options: Mapping[str, Any] = TRAINER_DEFAULTS | cell.trainer
    devices = options["devices"]
    if (len(devices) if isinstance(devices, list) else devices) != 1 or options.get("num_nodes", 1) != 1:
        raise EexitError(
            "A study trains on one device. For several, run one study a device with the same cache, "
            "or train with `eexit fit` and list the runs' logits.npz files."
        )
    return Trainers(folder, options)


def inputs_of(cell: Cell, roles: Roles, model: MultiExitModel) -> Any:
    """All that the outputs depend on, besides the seed. An option left at its default is left out."""
    options = cell.model_dump(include={"model", "training", "train_sample"}, exclude_defaults=True)
    options.get("model", {}).pop("backbone", None)
    trainer = {name: value for name, value in cell.trainer.items() if name not in SPEED_OPTIONS}
    rows = [[role.keys.tolist(), role.labels.tolist(), role.groups] for role in roles.rows.values()]
    return plain([options, trainer, rows, roles.label_names, feature_fingerprint(model)])


def cached_latency(model: MultiExitModel, roles: Roles, folder: Path) -> Costs:
    """Timed once for each machine and device. The time does not depend on what the heads have learned."""
    machine = fingerprint_value([platform.node(), str(model.device), torch.get_num_threads()])
    path = folder / f"latency-{machine[:16]}.safetensors"
    if not path.exists():
        costs = measure_latency(model, roles.rows["design"].inputs)
        parts = {name: getattr(costs, name).clone() for name in ("backbone", "heads", "full")}
        with atomic(path) as scratch:
            scratch.write_bytes(safetensors.torch.save(parts))
    stored = safetensors.torch.load(path.read_bytes())
    return Costs(model.depths, model.backbone.n_blocks, stored["backbone"], stored["heads"], stored["full"])
