"""Tying a certificate to the files that it is about. Runs and exports share this, so it needs no torch."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from eexit.errors import EexitError
from eexit.files import fingerprint_file, fingerprint_value, to_json, write_text

FORMAT_VERSION = 2
CERTIFICATE = "certificate.json"
MANIFEST = "manifest.json"


def is_export(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and not (folder / "rule.json").exists()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise EexitError(f"{path} is cut off or damaged: {error}") from error


def write_sealed(folder: Path, certificate: dict[str, Any], names: Iterable[str]) -> None:
    """Write the certificate with a fingerprint of each of these files that exists, and one of itself."""
    files = {name: fingerprint_file(folder / name) for name in names if (folder / name).exists()}
    stored = json.loads(to_json(certificate | {"fingerprints": files}))
    stored["fingerprints"]["certificate"] = fingerprint_value(stored)
    if not (folder / ".gitattributes").exists():  # Git could take a small binary file for text.
        write_text(folder / ".gitattributes", "* -text\n")
    write_text(folder / CERTIFICATE, to_json(stored))


def read_sealed(folder: Path) -> dict[str, Any]:
    path = folder / CERTIFICATE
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
