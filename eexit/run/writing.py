"""The only writer of run folders: beginning one, recording its options, and sealing its results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.torch
import yaml
from pydantic import BaseModel

from eexit.errors import EexitError
from eexit.files import atomic, leftovers, plain, to_json, write_text
from eexit.methods import RULES
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.records import Diagnostics, Metrics
from eexit.report.page import Block
from eexit.report.run_page import run_page
from eexit.run.certificate import (
    CERTIFICATE,
    CHECKPOINTS,
    CONFIG,
    DIAGNOSTICS,
    FINGERPRINTED,
    METRICS,
    ORIGIN,
    PUBLISHED,
    REFERENCE,
    REPORT,
    RESERVED,
    ROWS,
    RULE,
    TIMING,
    UNFINISHED,
    read_json,
    write_sealed,
)
from eexit.run.folder import CLUSTERS, SEEN, Command, Origin, RowHashes, Run, open_run


def check_out(folder: Path) -> None:
    """Refuse an output folder where writing would destroy something."""
    if folder.exists() and not folder.is_dir():
        raise EexitError(f"--out {folder} is a file. Name a new folder.")
    if (folder / CERTIFICATE).exists():
        raise EexitError(f"--out {folder} holds a finished run. Name a new folder, or delete this one.")
    clashes = [name for name in RESERVED if (folder / name).exists()]
    if clashes and not (folder / UNFINISHED).exists():
        raise EexitError(
            f"--out {folder} holds {clashes[0]}, which a run would overwrite. Name a new folder."
        )


def begin(folder: Path, identity: dict[str, Any] | None = None) -> None:
    """Mark the folder as an unfinished run. Its checkpoints are resumed only under the same `identity`."""
    check_out(folder)
    wanted = json.loads(to_json(identity or {}))
    if any((folder / CHECKPOINTS).rglob("*.ckpt")):
        found = read_json(folder / UNFINISHED)
        # An option that the run's release of eexit did not have is not in `found`, and is no change.
        if changed := sorted(key for key in found or wanted if wanted.get(key) != found.get(key)):
            raise EexitError(
                f"--out {folder} holds an unfinished run with another {', '.join(changed)}. "
                "Repeat its command to resume it, or name a new folder."
            )
    write_text(folder / UNFINISHED, to_json(wanted))
    for stale in (*(folder / name for name in FINGERPRINTED), *leftovers(folder)):
        stale.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder while this one writes to it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise EexitError(f"Another run is writing to --out {folder}.") from None
    with held:
        yield


@contextmanager
def new_run(folder: Path) -> Iterator[None]:
    """Hold and begin a folder, for a job that has nothing to resume."""
    with sole_writer(folder):
        begin(folder)
        yield


def write_origin(folder: Path, command: Command, options: Mapping[str, Any]) -> None:
    """Record how the run was made: for eexit in origin.json, and for `--config` in config.yaml."""
    origin = Origin(command=command, options=plain(options))
    write_text(folder / ORIGIN, to_json(origin))
    write_text(folder / CONFIG, yaml.safe_dump(origin.options, sort_keys=False, allow_unicode=True))


def write_rows(folder: Path, hashes: RowHashes) -> None:
    stored = dict(hashes.keys) | {SEEN + role: keys.unique() for role, keys in hashes.seen.items()}
    if len(hashes.clusters):
        stored[CLUSTERS] = hashes.clusters
    with atomic(folder / ROWS) as scratch:
        scratch.write_bytes(safetensors.torch.save({name: keys.clone() for name, keys in stored.items()}))


def write_monitor_scores(folder: Path, scores: np.ndarray) -> None:
    """Keep what a monitor needs of the calibration rows, so that it never reads their logits.

    `scores` has a column for every exit, since engines may differ in their first, and then one for the size.
    """
    with atomic(folder / REFERENCE) as scratch, scratch.open("wb") as file:
        np.savez(file, scores_by_exit=scores)


def stored_rule(rule: Rule) -> dict[str, Any]:
    """The rule as rule.json holds it. One that would read back as another rule is refused."""
    fields = json.loads(rule.model_dump_json())  # Here an infinity is the string "Infinity".
    if RULES.get(rule.name) is not type(rule) or parts_of(type(rule).model_validate(fields)) != parts_of(
        rule
    ):
        raise EexitError(
            f"The rule {type(rule).__name__} would be loaded as another rule. Give it a `name` of its own, "
            "make it the `rule_type` of its registered method, and declare each field with its exact class."
        )
    return {"name": rule.name, "rule": fields}


def parts_of(value: Any) -> Any:
    """The classes of a record and of the records within it."""
    if isinstance(value, BaseModel):
        return type(value), [parts_of(getattr(value, name)) for name in type(value).model_fields]
    return [parts_of(part) for part in value] if isinstance(value, list | tuple) else None


def write_rule(run: Run, method: Method | None) -> None:
    stored = stored_rule(run.rule) | {
        "labels": list(run.label_names),
        "settings": asdict(run.settings),
        "method": method and {"name": method.name, "choices": method.stored()},
        "engines": {
            key: stored_rule(each.rule) | {"probe_logits": each.probe_logits}
            for key, each in run.engines.items()
        },
    }
    write_text(run.folder / RULE, to_json(stored))


@dataclass(frozen=True)
class Assessment:
    """All that a run folder says of its predictor, before any of it is written."""

    run: Run
    """Its folder is not yet finished, so only its fields can be read."""
    method: Method | None
    metrics: Metrics
    diagnostics: Diagnostics
    published: dict[str, Any]
    examples: Sequence[Block] = ()
    milliseconds: dict[str, float] | None = None


def finish(assessment: Assessment) -> Run:
    """Write the results beside the model's files, and seal the folder, which marks the run finished."""
    run, folder = assessment.run, assessment.run.folder
    write_rule(run, assessment.method)
    write_text(folder / METRICS, to_json(assessment.metrics))
    write_text(folder / DIAGNOSTICS, to_json(assessment.diagnostics))
    write_text(folder / PUBLISHED, to_json(assessment.published))
    if assessment.milliseconds:
        write_text(folder / TIMING, to_json(assessment.milliseconds))
    write_text(folder / REPORT, run_page(run, assessment.examples))
    write_sealed(folder, run.certificate.model_dump(), FINGERPRINTED)
    (folder / UNFINISHED).unlink(missing_ok=True)
    return open_run(folder)
