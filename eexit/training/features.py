"""Pooled features of a frozen backbone, computed once and kept on disk.

A cache folder is named by the kind of device and a hash of the backbone, its preprocessing and the exits.
Inside it, rows are found by the hash of their input, so other seeds, role draws and data sets reuse what is
there. Each segment file is named by its checksum and appears whole or not at all, so runs may share a folder.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from eexit import distributed
from eexit.data.rows import LabelledRows
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.files import atomic, fingerprint_file
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch
from eexit.models.model import length_batches
from eexit.models.outputs import batches_on_device
from eexit.models.storage import feature_fingerprint

logger = logging.getLogger("eexit")

FEATURE_VERSION = 2
"""Raise this when an adapter's preprocessing or pooling changes."""
BATCHES_PER_SEGMENT = 16
SEGMENT_NAME = re.compile(r"(?P<rows>[0-9]+)-(?P<checksum>[0-9a-f]{64})\.features")


class FeatureCache:
    """A segment holds its rows' int64 keys, then their float32 features."""

    def __init__(
        self, root: Path, model: MultiExitModel, device: torch.device | None = None, workers: int = 0
    ) -> None:
        name = distributed.gather(feature_fingerprint(model))[0]
        self.folder = root / f"v{FEATURE_VERSION}-{(device or model.device).type}-{name[:32]}"
        self.width = sum(model.heads.widths)
        self.workers = workers
        self.index: dict[int, tuple[Path, int]] = {}
        self.damaged: set[Path] = set()

    def __call__(self, keys: Tensor) -> Tensor:
        """[rows, features]. Rows are read as needed, so memory does not grow with the data."""
        features = np.empty((len(keys), self.width), dtype="<f4")
        for row, key in zip(features, keys.tolist(), strict=True):
            path, offset = self.index[key]
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                if file.readinto(row.data) != row.nbytes:
                    raise EexitError(f"The cached features in {path} are cut off. Delete that file.")
        return torch.from_numpy(features)

    def scan(self, wanted: set[int]) -> None:
        """Index the segments that hold any of these keys, once their checksums are found to match."""
        wanted = wanted - self.index.keys()
        for path in sorted(self.folder.glob("*.features")):
            if not wanted:
                return
            if not (name := SEGMENT_NAME.fullmatch(path.name)) or not path.is_file():
                continue
            rows = int(name["rows"])
            whole = path.stat().st_size == rows * (8 + 4 * self.width)
            keys = np.fromfile(path, dtype="<i8", count=rows).tolist() if whole else []
            if wanted.isdisjoint(keys) and len(set(keys)) == rows:
                continue
            if whole and fingerprint_file(path) == name["checksum"]:
                for row, key in enumerate(keys):
                    self.index.setdefault(key, (path, 8 * rows + 4 * self.width * row))
                wanted.difference_update(keys)
            elif path not in self.damaged:
                self.damaged.add(path)
                logger.warning("The cached features in %s are damaged, and are not used.", path)

    def missing(self, keys: Tensor) -> list[int]:
        """The first row of each key that is not cached."""
        self.scan(set(keys.tolist()))
        first_rows: dict[int, int] = {}
        for row, key in enumerate(keys.tolist()):
            if key not in self.index:
                first_rows.setdefault(key, row)
        return list(first_rows.values())

    def fill(self, model: MultiExitModel, rows: LabelledRows, name: str, batch_size: int) -> None:
        """Run the backbone on the rows not yet cached. Under DDP every process must call this."""
        todo = torch.tensor(
            distributed.gather_results(partial(self.missing, rows.keys))[0], dtype=torch.int64
        )
        lengths = model.lengths([rows.inputs[row] for row in todo.tolist()])
        batches = [todo[batch] for batch in length_batches(lengths, batch_size)]
        step = BATCHES_PER_SEGMENT * distributed.world_size()
        quiet = distributed.rank() > 0 or None
        prepared = batches_on_device(model, rows.inputs, distributed.shard(batches), self.workers)
        bar = tqdm(total=len(todo), desc=f"{name} features", unit="row", leave=False, disable=quiet)
        with closing(prepared), bar:
            for start in range(0, len(batches), step):
                keys = [rows.keys[batch] for batch in distributed.shard(batches[start : start + step])]
                bar.update(sum(distributed.gather_results(partial(self.write, model, keys, prepared))))
        if any(distributed.gather(bool(self.missing(rows.keys)))):  # Machines with a folder of their own.
            used = {self.index[key][0].name for key in rows.keys.tolist() if key in self.index}
            distributed.copy_files(self.folder, sorted(used))
            if any(distributed.gather(bool(self.missing(rows.keys)))):
                raise EexitError(
                    f"Features written to {self.folder} cannot be read back. Set --cache elsewhere."
                )
        logger.info(
            "Features of the %s rows: %d computed, %d reused.", name, len(todo), len(rows) - len(todo)
        )

    def write(self, model: MultiExitModel, keys: list[Tensor], prepared: Iterator[Batch]) -> int:
        """Write a segment from the next batches of `prepared`, whose rows have these keys."""
        if not keys:
            return 0
        with evaluating(model), serving(model.device):
            features = [model.features(next(prepared)).cpu().numpy().astype("<f4") for _ in keys]
        stored = torch.cat(keys).numpy().astype("<i8")
        contents = b"".join(part.tobytes() for part in (stored, *features))
        with atomic(
            self.folder / f"{len(stored)}-{hashlib.sha256(contents).hexdigest()}.features"
        ) as scratch:
            scratch.write_bytes(contents)
        return len(stored)
