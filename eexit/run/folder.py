"""Starting, sealing and opening a run folder."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import filelock
import safetensors.torch
import torch
import yaml
from torch import Tensor

from eexit.errors import EexitError
from eexit.files import atomic, leftovers, to_json, write_text
from eexit.methods import METHODS, RULES
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.methods.settings import SETTINGS, MethodSettings
from eexit.methods.stochastic import StochasticRule
from eexit.run.certificate import Bound, Certificate
from eexit.run.sealing import CERTIFICATE, check_files, is_export, read_json, read_sealed, write_sealed

CHECKPOINTS = "checkpoints"
CLUSTERS = "clusters"
"""In the rows file, beside the roles: the clusters of the train and design rows."""
SEEN = "seen."
"""In the rows file, before a role's name: the hashes of what the model saw of its rows."""
CONFIG = "config.yaml"
DIAGNOSTICS = "diagnostics.json"
GENERATION = "generation.json"
GENERATION_WEIGHTS = "generation.safetensors"
LOGITS = "logits.npz"
LOGS = "logs"
METRICS = "metrics.json"
MODEL = "model.json"
PUBLISHED = "published.json"
REPORT = "report.html"
ROWS = "rows.safetensors"
RULE = "rule.json"
STATES = "states.safetensors"
TOKENIZER = "tokenizer.json"
UNFINISHED = "unfinished.json"
WEIGHTS = "weights.safetensors"

MODEL_FILES = (WEIGHTS, MODEL, TOKENIZER)
FINGERPRINTED = (*MODEL_FILES, RULE, ROWS, LOGITS, STATES, GENERATION, GENERATION_WEIGHTS)
RESERVED = (*FINGERPRINTED, CHECKPOINTS, CONFIG, DIAGNOSTICS, LOGS, METRICS, PUBLISHED, REPORT)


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


def write_rows(
    folder: Path,
    keys_by_role: dict[str, Tensor],
    clusters: Tensor | None = None,
    seen: Mapping[str, Tensor] | None = None,
) -> None:
    stored = keys_by_role | ({CLUSTERS: clusters} if clusters is not None and len(clusters) else {})
    stored |= {SEEN + role: keys.unique() for role, keys in (seen or {}).items()}
    with atomic(folder / ROWS) as scratch:
        scratch.write_bytes(safetensors.torch.save({role: keys.clone() for role, keys in stored.items()}))


@dataclass(frozen=True)
class EngineRule:
    rule: Rule
    probe_logits: list[Any]
    """What the engine gave for two fixed inputs when it was calibrated."""


def stored_rule(rule: Rule) -> dict[str, Any]:
    """Here an infinity is the string "Infinity", so that it reads back."""
    return {"name": rule.name, "rule": json.loads(rule.model_dump_json())}


def write_rule(
    folder: Path,
    rule: Rule,
    label_names: Sequence[str],
    settings: MethodSettings,
    engines: Mapping[str, EngineRule] | None = None,
    method: Method | None = None,
) -> None:
    stored = stored_rule(rule) | {
        "labels": list(label_names),
        "settings": json.loads(SETTINGS.dump_json(settings)),
        "method": method and {"name": method.name, "choices": method.stored()},
        "engines": {
            key: stored_rule(each.rule) | {"probe_logits": each.probe_logits}
            for key, each in (engines or {}).items()
        },
    }
    write_text(folder / RULE, to_json(stored))


def seal(folder: Path, certificate: Certificate) -> None:
    """Fingerprint the predictor's files and write the certificate, which marks the run finished."""
    write_sealed(folder, certificate.model_dump(), FINGERPRINTED)
    (folder / UNFINISHED).unlink(missing_ok=True)


@dataclass(frozen=True)
class Run:
    """A finished run whose files match its certificate."""

    folder: Path
    certificate: Certificate
    rule: Rule
    label_names: tuple[str, ...]
    settings: MethodSettings
    """As they were asked for, before any choice on the design role."""
    engines: Mapping[str, EngineRule] = field(default_factory=dict)
    """By the key of each of `certificate.engines`."""

    @property
    def method(self) -> Method | None:
        """The method as the design role left it. Format 1 did not store it."""
        stored = read_json(self.folder / RULE).get("method")
        return stored and METHODS[stored["name"]].restored(stored["choices"])

    def served_by(self, key: str) -> Self | None:
        """The run with that engine's claim and rule in place of its own; None if it was not calibrated."""
        if key == self.certificate.key:
            return self
        for claim in self.certificate.engines:
            if claim.key == key:
                certificate = self.certificate.model_copy(update=dict(claim) | {"bounds": (), "engines": ()})
                return replace(self, certificate=certificate, rule=self.engines[key].rule)
        return None

    @property
    def has_model(self) -> bool:
        return MODEL in self.certificate.fingerprints

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = read_json(self.folder / METRICS)
        return metrics.get("engines", {}).get(self.certificate.key, metrics)

    @property
    def config(self) -> dict[str, Any]:
        """As plain data. The certificate does not cover it."""
        try:
            return dict(yaml.safe_load((self.folder / CONFIG).read_bytes()))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise EexitError(f"{self.folder / CONFIG} cannot be read: {error}") from error

    @property
    def diagnostics(self) -> dict[str, Any]:
        return read_json(self.folder / DIAGNOSTICS)

    @property
    def published(self) -> dict[str, Any]:
        return read_json(self.folder / PUBLISHED)

    def bounds_under(self, rule: Rule) -> tuple[Bound, ...]:
        """The certified bounds that are in force for this rule: none, if its policy is not the run's."""
        fresh = isinstance(rule, StochasticRule) and rule.fresh_draws
        if (rule.with_policy(fresh_draws=False) if fresh else rule) != self.rule:
            return ()
        certified = [bound for bound in self.certificate.bounds if bound.certified]
        return tuple(bound for bound in certified if bound.policy.get("fresh_draws", False) == fresh)

    def keys_by_role(self) -> dict[str, Tensor]:
        stored = safetensors.torch.load_file(self.folder / ROWS)
        return {role: keys for role, keys in stored.items() if role != CLUSTERS and SEEN not in role}

    def seen_by_role(self) -> dict[str, Tensor]:
        """The hashes of the tokens or pixels of each role's rows. Format 1 did not store them."""
        stored = safetensors.torch.load_file(self.folder / ROWS)
        return {role.removeprefix(SEEN): keys for role, keys in stored.items() if SEEN in role}

    def fitted_clusters(self) -> Tensor:
        return safetensors.torch.load_file(self.folder / ROWS).get(
            CLUSTERS, torch.empty(0, dtype=torch.int64)
        )


def open_run(path: str | Path) -> Run:
    folder = Path(path).expanduser()
    certificate = read_certificate(folder)
    check_files(folder, certificate.fingerprints, FINGERPRINTED)
    stored = read_json(folder / RULE)
    engines = {
        key: EngineRule(read_rule(folder, each), each["probe_logits"])
        for key, each in stored.get("engines", {}).items()
    }
    rule, settings = read_rule(folder, stored), SETTINGS.validate_python(stored["settings"])
    return Run(folder, certificate, rule, tuple(stored["labels"]), settings, engines)


def read_rule(folder: Path, stored: dict[str, Any]) -> Rule:
    rules = RULES | {StochasticRule.name: StochasticRule}
    if stored["name"] not in rules:
        raise EexitError(f"{folder / RULE} names the method {stored['name']!r}, which this eexit lacks.")
    return rules[stored["name"]].model_validate(stored["rule"])


def read_certificate(folder: Path) -> Certificate:
    if (folder / UNFINISHED).exists() and not (folder / CERTIFICATE).exists():
        raise EexitError(f"{folder} is an unfinished run. Repeat the command that started it.")
    if is_export(folder):
        raise EexitError(f"{folder} is an export, which only predicts. Give the run that it was made from.")
    return Certificate.model_validate(read_sealed(folder))
