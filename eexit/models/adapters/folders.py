"""Where a checkpoint keeps its weights, its adapter and its tokenizer, in a folder or on the hub."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

from eexit.errors import EexitError
from eexit.models.backbone import ModelSettings

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = tuple(
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
)
PREPROCESSING_FILES = (
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
)


@dataclass(frozen=True)
class Source:
    """A local folder, or a repository on the hub at one commit."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name

    def file(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        if try_to_load_from_cache(self.name, file, revision=self.revision) is _CACHED_NO_EXIST:
            return None  # No wait if the hub is out of reach.
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except EntryNotFoundError:
            return None

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file, or nothing if there is none."""
        return read_json(path) if (path := self.file(file)) else {}

    def has_any(self, files: tuple[str, ...]) -> bool:
        return any(map(self.file, files))


def read_json(path: Path, kind: Any = dict) -> Any:
    try:
        return kind(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EexitError(f"--model.backbone needs a readable {path}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def pinned(
    name: str, revision: str | None, what: str, marks: tuple[str, ...] = (CONFIG, ADAPTER_CONFIG)
) -> Source:
    """The source, at the commit that `revision` names now. It is found by any one of the files `marks`."""
    if Path(name).is_dir():
        return Source(name)
    errors: list[Exception] = []
    for mark in marks:
        try:
            return Source(name, Path(hf_hub_download(name, mark, revision=revision)).parent.name)
        except RevisionNotFoundError as error:
            raise EexitError(f"{what} {name} has no revision {revision} on the hub.") from error
        except EntryNotFoundError as error:
            errors.append(error)
        except (OSError, ValueError) as error:
            errors.append(error)
            break
    at = f" at revision {revision}" if revision else ""
    raise EexitError(
        f"{what} {name} is neither a local folder nor a model that the hub could supply{at} "
        f"({first_line(errors[0])}). Check the name and the connection."
    ) from errors[0]


@dataclass(frozen=True)
class Checkpoint:
    """The parts of what `--model.backbone` names."""

    named: Source
    weights: Source
    config: dict[str, Any]
    adapter: Source | None = None
    preprocessing: Source | None = None
    """Where the tokenizer or image processor is, if not in `named`."""
    warnings: tuple[str, ...] = ()
    has_files: bool = True
    """False for the bare name of an architecture."""

    @property
    def name(self) -> str:
        return self.named.name

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", "unknown"))

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each repository on the hub that is read."""
        sources = (self.named, self.weights, self.preprocessing)
        return {each.name: each.revision for each in sources if each and each.revision}


def find_checkpoint(settings: ModelSettings) -> Checkpoint:
    name = str(settings.backbone)
    if settings.revision and Path(name).is_dir():
        raise EexitError(f"--model.revision is for a model on the hub, and {name} is a local folder.")
    named = pinned(name, settings.revision, "--model.backbone")
    own = transformer_module(named)
    adapter = own if own.file(ADAPTER_CONFIG) else None
    if not adapter and (stray := next(Path(own.name).glob("adapter_model.*"), None)):
        raise EexitError(f"{name} holds a PEFT adapter's {stray.name}, and lacks its {ADAPTER_CONFIG}.")
    weights = base_of(adapter) if adapter else own
    config = read_json(own.file(CONFIG) or weights.file(CONFIG) or Path(weights.name, CONFIG))
    checkpoint = Checkpoint(named, weights, config, adapter)
    if settings.tokenizer:
        given = pinned(settings.tokenizer, None, "--model.tokenizer", PREPROCESSING_FILES)
        return replace(checkpoint, preprocessing=given)
    return with_preprocessing(checkpoint, own)


def transformer_module(source: Source) -> Source:
    """Older sentence-transformers folders keep the model in a folder of its own, such as 0_Transformer."""
    modules = Path(source.name, "modules.json")
    if modules.is_file() and not source.has_any((CONFIG, ADAPTER_CONFIG)):
        first = next(iter(read_json(modules, list)), None)
        inner = Path(source.name, Path(str(first.get("path", ""))).name) if isinstance(first, dict) else None
        if inner and inner.is_dir():
            return Source(str(inner))
    return source


def base_of(adapter: Source) -> Source:
    """The model beside the adapter, or else the one that it names: a folder, a sibling or the hub's."""
    if adapter.file(CONFIG) and adapter.has_any(WEIGHT_FILES):
        return adapter
    stated = adapter.read(ADAPTER_CONFIG)
    if not (name := stated.get("base_model_name_or_path")):
        raise EexitError(
            f"The PEFT adapter in {adapter} names no base model. Set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG}."
        )
    sibling = Path(adapter.name).absolute().parent / name
    if Path(adapter.name).is_dir() and not Path(name).is_dir() and sibling.is_dir():
        return Source(str(sibling))
    return pinned(
        name, stated.get("revision"), f"The base model of the PEFT adapter in {adapter},", (CONFIG,)
    )


def with_preprocessing(checkpoint: Checkpoint, own: Source) -> Checkpoint:
    """Find the tokenizer or image processor of an adapter, or of a checkpoint that a Trainer saved."""
    in_training = re.fullmatch(r"checkpoint-\d+", Path(own.name).absolute().name) is not None
    if not (checkpoint.adapter or in_training) or own.has_any(PREPROCESSING_FILES):
        return replace(checkpoint, preprocessing=own)
    for other in likely_sources(checkpoint, in_training):
        if other.has_any(PREPROCESSING_FILES):
            warning = (
                f"{checkpoint.name} has no tokenizer or image processor, so that of {other} is used. "
                "--model.tokenizer names another."
            )
            warnings = () if other == checkpoint.weights else (warning,)
            return replace(checkpoint, preprocessing=other, warnings=warnings)
    return checkpoint


def likely_sources(checkpoint: Checkpoint, in_training: bool) -> Iterator[Source]:
    """The Trainer's output folder, an adapter's base, and the model from which training started."""
    if in_training:
        yield Source(str(Path(checkpoint.name).absolute().parent))
    yield checkpoint.weights
    if started_from := checkpoint.config.get("_name_or_path"):
        with suppress(EexitError):
            yield pinned(str(started_from), None, "The model", (CONFIG,))
