"""What a checkpoint holds besides a backbone: an adapter, a task's head, or weights that go unused."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from eexit.errors import EexitError

MERGE_FIRST = (
    "Merge it into its base model, as with PEFT's merge_and_unload(), and save that to a new folder."
)


@dataclass(frozen=True)
class Notes:
    """What loading found, for the attributes of the same names of a `Backbone` or `Decoder`."""

    warnings: tuple[str, ...] = ()
    trained_labels: tuple[str, ...] = ()

    def add_to(self, network: Any) -> None:
        network.warnings += self.warnings
        network.trained_labels += self.trained_labels


def find_file(name: str, file: str) -> Path | None:
    """A file of a local folder or of a hub model, if it has one."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if try_to_load_from_cache(name, file) is _CACHED_NO_EXIST:  # No wait if the hub is out of reach.
        return None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def refuse_adapter(name: str) -> None:
    if found := find_file(name, "adapter_config.json") or next(Path(name).glob("adapter_model.*"), None):
        raise EexitError(
            f"--model.backbone {name} holds a PEFT adapter such as LoRA ({found.name}), which eexit does not "
            f"apply. {MERGE_FIRST}"
        )


def check_weights(name: str, missing: Collection[str], unused: Collection[str]) -> tuple[str, ...]:
    """Refuse a checkpoint that lacks weights or holds an adapter's, and warn of other weights left over."""
    if adapted := sorted(key for key in unused if re.search(r"(^|\.)(lora_|ia3_|adapters?[._])", key)):
        raise EexitError(
            f"{name} holds the weights of an adapter such as LoRA ({adapted[0]}), which eexit does not "
            f"apply. {MERGE_FIRST}"
        )
    if missing:
        instead = f" It holds {len(unused)} under other names, such as {min(unused)}." if unused else ""
        raise EexitError(
            f"{name} lacks {len(missing)} of the backbone's weights, such as {min(missing)}.{instead}"
        )
    if not unused:
        return ()
    return (
        f"The backbone does not use {len(unused)} of the weights in {name}, such as {min(unused)}, "
        "so its features may differ from those of the model that was saved.",
    )


def classifier_notes(name: str, labels: Any) -> Notes:
    """For a checkpoint with a classifier's head. `labels` is a list, a mapping from numbers, or None."""
    names: Iterable[Any] = labels or ()
    if isinstance(labels, dict):
        names = (labels[number] for number in sorted(labels, key=int))
    warning = (
        f"The checkpoint {name} is a trained classifier. Its own head is dropped, and new heads are trained. "
        "If it was trained on any of the calibration or test rows, the certificate is false."
    )
    return Notes((warning,), tuple(map(str, names)))
