"""The names of a folder's files, and the certificate that is tied to them. It needs no torch."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from eexit.errors import EexitError
from eexit.files import fingerprint_file, fingerprint_value, to_json, write_text
from eexit.records import Bound, Claim, Record
from eexit.run import KindName

FORMAT_VERSION = 2
CERTIFICATE = "certificate.json"
MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
CONFIG = "config.yaml"
DETECTORS = "detectors.safetensors"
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
TIMING = "timing.json"
TOKENIZER = "tokenizer.json"
UNFINISHED = "unfinished.json"
WEIGHTS = "weights.safetensors"
ORIGIN = "origin.json"
START = "start.npz"
EMBEDDING = "embedding.onnx"
REFERENCE = "reference.npz"

MODEL_FILES = (WEIGHTS, MODEL, TOKENIZER)
EVIDENCE = (ROWS, LOGITS, STATES)
"""What measuring and recalibrating read. Serving does not, and works without them."""
FINGERPRINTED = (*MODEL_FILES, DETECTORS, RULE, REFERENCE, *EVIDENCE, GENERATION, GENERATION_WEIGHTS)
PROMPT_TENSORS = ("prompts", "prompt_lengths")
"""Those in GENERATION_WEIGHTS that hold the user's test prompts. Only `bench` reads them."""
RESERVED = (
    *FINGERPRINTED,
    CHECKPOINTS,
    CONFIG,
    DIAGNOSTICS,
    LOGS,
    METRICS,
    ORIGIN,
    PUBLISHED,
    REPORT,
    TIMING,
)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise EexitError(f"{path} is cut off or damaged: {error}") from error


def sealed(certificate: dict[str, Any], files: Mapping[str, str]) -> dict[str, Any]:
    """The certificate with these fingerprints of files, and one of itself."""
    stored = json.loads(to_json(certificate | {"fingerprints": dict(files)}))
    stored["fingerprints"]["certificate"] = fingerprint_value(stored)
    return stored


def write_sealed(folder: Path, certificate: dict[str, Any], names: Iterable[str]) -> None:
    """Write the certificate with a fingerprint of each of these files that exists, and one of itself."""
    files = {name: fingerprint_file(folder / name) for name in names if (folder / name).exists()}
    if not (folder / ".gitattributes").exists():  # Git could take a small binary file for text.
        write_text(folder / ".gitattributes", "* -text\n")
    write_text(folder / CERTIFICATE, to_json(sealed(certificate, files)))


def read_sealed(folder: Path) -> dict[str, Any]:
    path = folder / CERTIFICATE
    if not path.exists() and folder.parts[:1] == ("hf:",):
        raise EexitError(
            f"This needs a folder, and a hub address only predicts. Fetch a run that was pushed with "
            f"--evidence by `hf download {'/'.join(folder.parts[1:3])} --local-dir FOLDER`."
        )
    if not path.exists():
        raise EexitError(f"{folder} is not a run folder: it has no {CERTIFICATE}.")
    stored = read_json(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise EexitError(f"{path} has format version {version}, and this eexit reads 1 to {FORMAT_VERSION}.")
    files = dict(stored["fingerprints"]) if isinstance(stored.get("fingerprints"), dict) else {}
    if files.pop("certificate", None) != fingerprint_value(stored | {"fingerprints": files}):
        raise EexitError(f"{path} was edited after it was issued. Restore it, or certify again.")
    return stored


def has_other_line_ends(path: Path, fingerprints: Mapping[str, str]) -> bool:
    """Whether this is the certified JSON file but for its line ends, which git may convert either way."""
    if path.suffix != ".json":
        return False
    text = path.read_bytes().replace(b"\r\n", b"\n")
    forms = (text, text.replace(b"\n", b"\r\n"))
    return fingerprints.get(path.name) in [hashlib.sha256(form).hexdigest() for form in forms]


def check_files(folder: Path, fingerprints: Mapping[str, str], names: Iterable[str]) -> None:
    for name in names:
        found = fingerprint_file(folder / name) if (folder / name).exists() else None
        if found != fingerprints.get(name) and not (
            found and has_other_line_ends(folder / name, fingerprints)
        ):
            problem = "is not the file that was certified" if found else "is missing"
            raise EexitError(f"{folder / name} {problem}. Restore it, or fit and certify again.")


def without_evidence(names: Iterable[str]) -> list[str]:
    """Those of these files that serving reads."""
    return [name for name in names if name not in EVIDENCE]


def check_export(folder: Path, fingerprints: Mapping[str, str], evidence: bool = True) -> None:
    names = sorted({MANIFEST, *fingerprints} - {"certificate"})
    check_files(folder, fingerprints, names if evidence else without_evidence(names))


class Arithmetic(Record):
    """One engine, in one precision, on one kind of device. Each has its own threshold."""

    engine: str
    """What computed the calibrated logits; "external" for a logits file."""
    precision: str
    device: str = "cpu"
    rounding: float = 0.0
    """The served threshold is raised to allow for logits that move by this much."""

    @field_validator("engine")
    @classmethod
    def known_name(cls, engine: str) -> str:
        return "eager" if engine == "torch" else engine

    @property
    def key(self) -> str:
        return engine_key(self.engine, self.device)


class EngineClaim(Arithmetic, Claim):
    """A claim about the logits that one arithmetic gives."""


def engine_key(engine: str, device: str) -> str:
    return f"{engine}@{device}"


SAME_SOURCE = "New rows from the same source as the calibration rows."
NARROWED = re.compile(r"(A row here is|This is for inputs).*")
"""How a statement of format 1 names its population."""
KIND_BY_FILE = {MANIFEST: "export", STATES: "language_model", MODEL: "classifier"}
"""The file that shows the kind of a folder of format 1."""


class Scope(Record):
    """The rows that a certificate is about, and what was noticed in the data."""

    population: str = SAME_SOURCE
    overlap: dict[str, int] = Field(default_factory=dict)
    """Under a name such as "calibration_in_train", how many rows of one role had an input of another."""
    notices: tuple[str, ...] = ()
    """What was noticed while the data was read and dealt."""
    model_warnings: tuple[str, ...] = ()
    data_warnings: tuple[str, ...] = ()
    """Reasons to doubt an assumption, in the checkpoint and in the data. Both are among `warnings` too."""
    repeats: Literal["unknown", "traffic", "copies"] = "unknown"
    """What the user said that repeated inputs are."""
    reserved: tuple[float, int] | None = None
    """The share of all inputs that was kept out of the train and design roles, and the seed that picked
    it.
    """
    cluster_column: str | None = None
    """If set, the calibration rows are one of each cluster."""
    fitted_cluster_column: str | None = None
    """The column of the train and design rows' clusters, which the run stores."""
    reference: str | None = None
    """If set, the rows' labels are not true ones, but the answers of the model that this names."""

    @property
    def scope(self) -> "Scope":
        """These fields alone."""
        return Scope(**{name: getattr(self, name) for name in Scope.model_fields})

    def narrowing(self, claim: Claim) -> Claim:
        """The claim with the warnings about the data, and with the population at the end of its statement."""
        narrowed = claim.certified and self.population != SAME_SOURCE
        statement = f"{claim.statement} {self.population}" if narrowed else claim.statement
        return claim.model_copy(
            update={
                "statement": statement,
                "warnings": claim.warnings + self.model_warnings + self.data_warnings,
            }
        )


class Certificate(Scope, EngineClaim):
    """What is claimed of one exact predictor, on one population of rows."""

    format_version: int = FORMAT_VERSION
    kind: KindName = "classifier"
    engines: tuple[EngineClaim, ...] = ()
    """The same method on the same calibration rows, in other arithmetic. The bounds do not extend to them."""
    frozen_backbone: bool = False
    """Whether `fit` wrote this run and left its backbone as it found it."""
    bounds: tuple[Bound, ...] = ()
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """SHA-256 of each file that defines the predictor, and under "certificate" of all other fields."""

    @model_validator(mode="before")
    @classmethod
    def from_format_1(cls, stored: Any) -> Any:
        """Format 1 had the population only in the statement, one cluster column, and no kind."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        narrowed = NARROWED.search(stored["statement"])
        files = stored.get("fingerprints", {})
        return {
            "population": narrowed.group() if narrowed else SAME_SOURCE,
            "fitted_cluster_column": stored.get("cluster_column"),
            "kind": next((kind for name, kind in KIND_BY_FILE.items() if name in files), "logits"),
        } | stored


def read_certificate(folder: Path) -> Certificate:
    """The certificate of a finished run or an export, checked against its own fingerprint."""
    if (folder / UNFINISHED).exists() and not (folder / CERTIFICATE).exists():
        raise EexitError(f"{folder} is an unfinished run. Repeat the command that started it.")
    return Certificate.model_validate(read_sealed(folder))
