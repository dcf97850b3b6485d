"""A finished run: opening its folder, and reading what it holds."""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import safetensors.torch
import torch
import yaml
from torch import Tensor

from eexit.data.rows import Columns
from eexit.errors import EexitError
from eexit.files import atomic
from eexit.methods import method_type, rule_type
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.methods.settings import MethodSettings
from eexit.records import Bound, Diagnostics, Metrics, Record, Results
from eexit.run import KindName
from eexit.run.certificate import (
    CONFIG,
    DIAGNOSTICS,
    FINGERPRINTED,
    MANIFEST,
    METRICS,
    MODEL,
    ORIGIN,
    PUBLISHED,
    ROWS,
    RULE,
    TIMING,
    Certificate,
    check_export,
    check_files,
    read_certificate,
    read_json,
    without_evidence,
)

CLUSTERS = "clusters"
"""In the rows file, beside the roles: the clusters of the train and design rows."""
SEEN = "seen."
"""In the rows file, before a role's name: the hashes of what the model saw of its rows."""

Command = Literal["fit", "bound", "recalibrate", "certify_logits", "export"]

for dumper in (yaml.SafeDumper, yaml.Dumper):  # Results are written as the dicts that they are.
    dumper.add_multi_representer(Results, yaml.SafeDumper.represent_dict)


class Origin(Record):
    """How a run was made."""

    command: Command
    options: dict[str, Any]
    """As config.yaml first recorded them."""


@dataclass(frozen=True)
class RowHashes:
    """What a run keeps of its rows, to know them again."""

    keys: Mapping[str, Tensor]
    """By role, a hash of each row's input."""
    seen: Mapping[str, Tensor] = field(default_factory=dict)
    """By role, the hashes of the tokens or pixels that the model saw. Format 1 did not store them."""
    clusters: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))
    """Those of the train and design rows."""


@dataclass(frozen=True)
class EngineRule:
    """The rule that was calibrated for a further engine."""

    rule: Rule
    probe_logits: list[Any]
    """What the engine gave for two fixed inputs when it was calibrated."""


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run whose files match its certificate.

    It prints as its summary, and stands for its folder.
    """

    folder: Path
    certificate: Certificate
    rule: Rule
    label_names: tuple[str, ...]
    settings: MethodSettings
    """As they were asked for, before any choice on the design role."""
    engines: Mapping[str, EngineRule] = field(default_factory=dict)
    """By the key of each of `certificate.engines`."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return self.summary()

    def summary(self, details: bool = False) -> str:
        """The closing table. `details` adds what the design chose, and the papers' figures."""
        from eexit.report.summary import summary  # It reads runs.

        return summary(self, details)

    @property
    def milliseconds(self) -> dict[str, float] | None:
        """The time of one raw input in the "run" and in the "reference", where the run was made."""
        timing = self.folder / TIMING
        return read_json(timing) if timing.exists() else self.metrics.milliseconds

    @property
    def kind(self) -> KindName:
        return self.certificate.kind

    @property
    def has_model(self) -> bool:
        return MODEL in self.certificate.fingerprints

    @property
    def is_posterior(self) -> bool:
        """Whether `eexit bound` made it. A shared run may have nothing but its certificate to tell by."""
        return any(bound.name == "pac_bayes_kl" for bound in self.certificate.bounds)

    def check_has_model(self) -> None:
        if self.kind == "logits":
            raise EexitError(f"{self.folder} was certified from logits, so it has no model to run on inputs.")

    def checked(self, name: str) -> Path:
        """The path of a file that `open_run` may have passed over, checked against the certificate."""
        check_files(self.folder, self.certificate.fingerprints, [name])
        return self.folder / name

    @property
    def description(self) -> dict[str, Any]:
        """The contents of model.json, or of an export's manifest."""
        self.check_has_model()
        return read_json(self.folder / (MANIFEST if self.kind == "export" else MODEL))

    @property
    def columns(self) -> Columns:
        return Columns.restored(self.description["columns"])

    @property
    def method(self) -> Method | None:
        """The method as the design role left it. Format 1 did not store it."""
        stored = read_json(self.folder / RULE).get("method")
        return stored and method_type(stored["name"]).restored(stored["choices"])

    @property
    def metrics(self) -> Metrics:
        metrics = Metrics(read_json(self.folder / METRICS))
        return Metrics((metrics.engines or {}).get(self.certificate.key, metrics))

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics({} if self.kind == "export" else read_json(self.folder / DIAGNOSTICS))

    @property
    def published(self) -> dict[str, Any]:
        return read_json(self.folder / PUBLISHED)

    @property
    def config(self) -> dict[str, Any]:
        """The contents of config.yaml: a record for people, which the certificate does not cover."""
        try:
            return dict(yaml.safe_load((self.folder / CONFIG).read_bytes()))
        except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
            raise EexitError(f"{self.folder / CONFIG} cannot be read: {error}") from error

    @property
    def origin(self) -> Origin:
        if (self.folder / ORIGIN).exists():
            return Origin.model_validate(read_json(self.folder / ORIGIN))
        options = self.config  # Format 1 has them nowhere else, and only a fit's include the model.
        command: Command = "fit" if "model" in options else "recalibrate"
        if self.is_posterior:
            command = "bound"
        return Origin(command="certify_logits" if self.kind == "logits" else command, options=options)

    @property
    def hashes(self) -> RowHashes:
        if ROWS not in self.certificate.fingerprints:  # An export of format 1.
            return RowHashes({})
        stored = safetensors.torch.load_file(self.checked(ROWS))
        clusters = stored.pop(CLUSTERS, torch.empty(0, dtype=torch.int64))
        seen = {name.removeprefix(SEEN): keys for name, keys in stored.items() if name.startswith(SEEN)}
        return RowHashes(
            {role: keys for role, keys in stored.items() if not role.startswith(SEEN)}, seen, clusters
        )

    def keys_by_role(self) -> dict[str, Tensor]:
        return dict(self.hashes.keys)

    def served_by(self, key: str) -> Self | None:
        """The run with that engine's claim and rule in place of its own; None if it was not calibrated."""
        if key == self.certificate.key:
            return self
        for claim in self.certificate.engines:
            if claim.key == key:
                certificate = self.certificate.model_copy(update=dict(claim) | {"bounds": (), "engines": ()})
                return replace(self, certificate=certificate, rule=self.engines[key].rule)
        return None

    def bounds_under(self, rule: Rule) -> tuple[Bound, ...]:
        """The certified bounds that are in force for this rule: none, if its policy is not the run's."""
        return rule.bounds_in_force(
            self.rule, [bound for bound in self.certificate.bounds if bound.certified]
        )


def open_run(path: str | os.PathLike[str], *, or_export: bool = False, evidence: bool = True) -> Run:
    """Open a finished run, after checking its files against its certificate.

    Without `evidence`, the files that serving does not read, such as the logits, need not be there.
    """
    folder = Path(path).expanduser()
    certificate = read_certificate(folder)
    if certificate.kind == "export":
        if not or_export:
            raise EexitError(
                f"{folder} is an export, which only predicts and is measured. Give the run that it was made "
                "from."
            )
        return open_export(folder, certificate, evidence)
    check_files(
        folder, certificate.fingerprints, FINGERPRINTED if evidence else without_evidence(FINGERPRINTED)
    )
    stored = read_json(folder / RULE)

    def rule_of(entry: dict[str, Any]) -> Rule:
        return rule_type(entry["name"], str(folder / RULE)).model_validate(entry["rule"])

    engines = {
        key: EngineRule(rule_of(each), each["probe_logits"])
        for key, each in stored.get("engines", {}).items()
    }
    return Run(
        folder,
        certificate,
        rule_of(stored),
        tuple(stored["labels"]),
        MethodSettings.of(stored["settings"]),
        engines,
    )


def open_export(folder: Path, certificate: Certificate, evidence: bool) -> Run:
    check_export(folder, certificate.fingerprints, evidence)
    manifest = read_json(folder / MANIFEST)
    rule = method_type(certificate.method).rule_type.model_validate(manifest["rule"])
    settings = MethodSettings.of(
        manifest.get("settings") or {"alpha": certificate.alpha, "method": certificate.method}
    )
    return Run(folder, certificate, rule, tuple(manifest["labels"]), settings)


def copy_files(run: Run, folder: Path, names: Iterable[str]) -> None:
    """Copy those of these files that the run has."""
    for name in names:
        if (run.folder / name).exists():
            with atomic(folder / name) as scratch:
                shutil.copyfile(run.folder / name, scratch)
