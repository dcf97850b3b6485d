"""Pooled features of a frozen backbone, computed once and kept on disk.

A cache folder is named by the kind of device and a hash of the backbone, its preprocessing and the exits.
Inside it, rows are found by the hash of their input, so other seeds, role draws and data sets reuse what is
there. Each segment file is named by its checksum and appears whole or not at all, so runs may share a folder.

Heads that attend over the tokens train on a `TokenCache`, which holds those as well.
"""

import hashlib
import logging
import math
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eexit import distributed
from eexit.data.rows import LabelledRows
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.files import atomic, fingerprint_file
from eexit.inputs import probe_inputs
from eexit.models import MultiExitModel
from eexit.models.backbone import Batch
from eexit.models.heads import normalised
from eexit.models.model import length_batches
from eexit.models.outputs import batches_on_device
from eexit.models.storage import feature_fingerprint
from eexit.progress import progress

logger = logging.getLogger("eexit")

FEATURE_VERSION = 2
"""Raise this when an adapter's preprocessing or pooling changes."""
BATCHES_PER_SEGMENT = 16
SEGMENT_NAME = re.compile(r"(?P<rows>[0-9]+)-(?P<checksum>[0-9a-f]{64})\.features")


class FeatureCache:
    """A segment holds its rows' int64 keys, then their float32 features."""

    batches_per_segment = BATCHES_PER_SEGMENT

    def __init__(
        self, root: Path, model: MultiExitModel, device: torch.device | None = None, workers: int = 0
    ) -> None:
        name = distributed.gather(feature_fingerprint(model))[0]
        self.folder = root / f"v{FEATURE_VERSION}-{(device or model.device).type}-{name[:32]}"
        self.width = sum(model.fixed_widths)
        self.workers = workers
        self.index: dict[int, tuple[Path, int, int]] = {}
        """For each key, the row's file, and its offset and size there."""
        self.damaged: set[Path] = set()

    def __call__(self, keys: Tensor) -> Tensor:
        """[rows, features]. Rows are read as needed, so memory does not grow with the data."""
        return self.part(keys, 0, self.width)

    def part(self, keys: Tensor, start: int, width: int) -> Tensor:
        """[rows, width]: the features from `start` on, without reading the others."""
        features = np.empty((len(keys), width), dtype="<f4")
        for row, key in zip(features, keys.tolist(), strict=True):
            self.read(key, row, 4 * start)
        return torch.from_numpy(features)

    def read(self, key: int, into: np.ndarray, skipped: int = 0) -> None:
        """Fill an array from a row's bytes, after the first `skipped`."""
        path, offset, _ = self.index[key]
        with path.open("rb", buffering=0) as file:
            file.seek(offset + skipped)
            if file.readinto(into.data) != into.nbytes:
                raise EexitError(f"The cached features in {path} are cut off. Delete that file.")

    def offsets(self, path: Path, rows: int) -> np.ndarray:
        """[rows + 1]: where each row of a segment starts, and where the last one ends."""
        return 8 * rows + 4 * self.width * np.arange(rows + 1)

    def contents(self, model: MultiExitModel, batches: Iterator[Batch]) -> list[np.ndarray]:
        """What a segment holds after its keys."""
        return [model.features(batch).cpu().numpy().astype("<f4") for batch in batches]

    def scan(self, wanted: set[int]) -> None:
        """Index the segments that hold any of these keys, once their checksums are found to match."""
        wanted = wanted - self.index.keys()
        for path in sorted(self.folder.glob("*.features")):
            if not wanted:
                return
            if not (name := SEGMENT_NAME.fullmatch(path.name)) or not path.is_file():
                continue
            rows = int(name["rows"])
            offsets = self.offsets(path, rows).tolist() if rows < path.stat().st_size else [-1]
            whole = path.stat().st_size == offsets[-1]
            keys = np.fromfile(path, dtype="<i8", count=rows).tolist() if whole else []
            if wanted.isdisjoint(keys) and len(set(keys)) == rows:
                continue
            if whole and fingerprint_file(path) == name["checksum"]:
                for key, (start, end) in zip(keys, pairwise(offsets), strict=True):
                    self.index.setdefault(key, (path, start, end - start))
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
        step = self.batches_per_segment * distributed.world_size()
        prepared = batches_on_device(model, rows.inputs, distributed.shard(batches), self.workers)
        bar = progress(total=len(todo), desc=f"{name} features", unit="row", disable=distributed.rank() > 0)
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
            features = self.contents(model, islice(prepared, len(keys)))
        stored = torch.cat(keys).numpy().astype("<i8")
        contents = b"".join(part.tobytes() for part in (stored, *features))
        with atomic(
            self.folder / f"{len(stored)}-{hashlib.sha256(contents).hexdigest()}.features"
        ) as scratch:
            scratch.write_bytes(contents)
        return len(stored)


class TokenCache(FeatureCache):
    """Also holds each row's normalised tokens at every exit that has a learned pool, in float16.

    A segment has its rows' keys, their sizes in bytes, and then each row's features and tokens. The tokens
    are rounded, so they only train: no certified logit comes from them.
    """

    batches_per_segment = 1

    def __init__(self, root: Path, model: MultiExitModel, *args: Any) -> None:
        super().__init__(root, model, *args)
        self.folder = self.folder.with_name(f"tokens-{self.folder.name}")
        self.n_pools = len(model.attention)
        self.token_width = token_shapes(model)[0][1]

    def offsets(self, path: Path, rows: int) -> np.ndarray:
        sizes = np.fromfile(path, dtype="<i8", count=2 * rows)[rows:]
        return 16 * rows + np.cumsum([0, *sizes])

    def contents(self, model: MultiExitModel, batches: Iterator[Batch]) -> list[np.ndarray]:
        rows = []
        for batch in batches:
            features, tokens = [], []
            for index, hidden in enumerate(model.at_exits(batch)):
                features.append(model.fixed_pool(index, hidden))
                if index < self.n_pools:
                    tokens.append(normalised(hidden).half().cpu())
                    lengths = [None] * len(hidden) if hidden.lengths is None else hidden.lengths.tolist()
            fixed = torch.cat(features, dim=1).cpu().numpy().astype("<f4")
            for own, parts, length in zip(fixed, torch.stack(tokens, 1).numpy(), lengths, strict=True):
                rows.append((own, parts[:, :length].astype("<f2")))
        sizes = np.array([own.nbytes + parts.nbytes for own, parts in rows], dtype="<i8")
        return [sizes, *(part for row in rows for part in row)]

    def batch(self, keys: Tensor) -> Batch:
        """What `TokenHeads` takes: features, tokens [pools, rows, tokens, width], and their mask."""
        tokens, mask = self.tokens(keys, range(self.n_pools))
        return {"features": self(keys), "tokens": tokens, "mask": mask}

    def tokens(self, keys: Tensor, pools: range) -> tuple[Tensor, Tensor]:
        """The tokens of these pools, and their mask."""
        sizes = [self.index[key][2] - 4 * self.width for key in keys.tolist()]
        lengths = torch.tensor(sizes) // (2 * self.n_pools * self.token_width)
        tokens = np.zeros((len(pools), len(keys), int(lengths.max()), self.token_width), dtype="<f2")
        for row, (key, length) in enumerate(zip(keys.tolist(), lengths.tolist(), strict=True)):
            own = np.empty((len(pools), length, self.token_width), dtype="<f2")
            self.read(key, own, 4 * self.width + pools.start * own[0].nbytes)
            tokens[:, row, :length] = own
        return torch.from_numpy(tokens), torch.arange(tokens.shape[2]) < lengths[:, None]


def token_shapes(model: MultiExitModel) -> list[torch.Size]:
    """[tokens, width] of a probe row at each exit that has a learned pool."""
    with evaluating(model), serving(model.device):
        reached = model.at_exits(model.on_device(probe_inputs(model.kind)[:1]))
        return [hidden.values.shape[1:] for hidden in islice(reached, len(model.attention))]


def token_gib(model: MultiExitModel, *roles: LabelledRows) -> float:
    """The space that a `TokenCache` of these rows takes. Infinite if the tokens' shape changes with depth."""
    shapes = token_shapes(model)
    if len(set(shapes)) > 1:
        return math.inf
    each = shapes[0][0] if model.kind == "image" else 1
    tokens = each * sum(int(model.lengths(rows.inputs).sum()) for rows in roles)
    return 2 * tokens * len(shapes) * shapes[0][1] / 2**30
