"""Pushing a run or an export to the Hugging Face Hub, with a model card made from its certificate."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from eexit.errors import EexitError, naming_full_install
from eexit.files import to_json
from eexit.run.certificate import (
    CERTIFICATE,
    CONFIG,
    DIAGNOSTICS,
    EMBEDDING,
    GENERATION_WEIGHTS,
    MANIFEST,
    METRICS,
    MODEL,
    ORIGIN,
    PROMPT_TENSORS,
    PUBLISHED,
    REPORT,
    RESERVED,
    START,
    Certificate,
    check_files,
    read_certificate,
    read_json,
    read_sealed,
    sealed,
    without_evidence,
)
from eexit.run.hub import FILE_NAME, HubAddress, explained

CARD = "README.md"
OWN_FILE = re.compile(
    "|".join([*map(re.escape, (*RESERVED, MANIFEST, START, EMBEDDING)), r"stage_\d+\.onnx"])
)
"""Those that an earlier push may have left."""
FIGURES = {
    "agreement": "Agreement with the original model",
    "coverage": "Sets that hold the true label",
    "set_size": "Mean set size",
    "answered_rate": "Rows answered",
    "answered_error": "Error among answered rows",
    "accuracy": "Accuracy",
    "flops_fraction": "Share of the full model's FLOPs",
}


def push(
    run: str | os.PathLike[str],
    address: str,
    *,
    public: bool = False,
    examples: bool = False,
    evidence: bool = False,
) -> str:
    """Upload a run or an export in one commit, for `eexit.load(address)`. The result is the commit's link.

    The token is that of `hf auth login`, or HF_TOKEN.

    Args:
        run: The folder, or a `Run`.
        address: hf://owner/name. The repository is new, empty, or holds an earlier push.
        public: Make a new repository public. One that exists stays as it is.
        examples: Keep the test rows that report.html shows, and a language model's test prompts.
        evidence: Add what measuring and recalibrating read: the logits, the hashes of the rows, and the
            options, with the paths of your data. A language model's also holds its held-out tokens.
    """
    folder, target = Path(run).expanduser(), HubAddress.parse(address)
    if target.revision:
        raise EexitError(f"A push goes to the main branch. Leave out @{target.revision}.")
    files = files_to_push(folder, address, examples, evidence)
    with explained(f"{folder} cannot be pushed to {address}"):
        hub = HfApi()
        hub.create_repo(target.repository, private=not public, exist_ok=True)
        present = set(hub.list_repo_files(target.repository))
        if CERTIFICATE not in present and present - {".gitattributes"}:
            raise EexitError(f"{address} holds files, and no run. Name a new repository.")
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        stale = [CommitOperationDelete(name) for name in present - files.keys() if OWN_FILE.fullmatch(name)]
        commit = hub.create_commit(
            target.repository, [*added, *stale], commit_message="Push a certified predictor"
        )
    return commit.commit_url


def files_to_push(folder: Path, address: str, examples: bool, evidence: bool) -> dict[str, Path | bytes]:
    """By name, each file's path or contents. Checkpoints and logs are never among them."""
    certificate = read_certificate(folder)
    if certificate.kind == "logits":
        raise EexitError(f"{folder} was certified from logits, so it has no model to share.")
    checked = sorted(
        name for name in certificate.fingerprints if name != "certificate" and FILE_NAME.fullmatch(name)
    )
    checked = checked if evidence else without_evidence(checked)
    check_files(folder, certificate.fingerprints, checked)
    others = [METRICS, DIAGNOSTICS, PUBLISHED, REPORT, *([ORIGIN, CONFIG] if evidence else [])]
    names = [CERTIFICATE, *checked, *(name for name in others if (folder / name).exists())]
    files: dict[str, Path | bytes] = {name: folder / name for name in names}
    if REPORT in files and not examples:
        files[REPORT] = report_without_examples(folder).encode()
    if GENERATION_WEIGHTS in files and not examples:
        files[GENERATION_WEIGHTS], stored = without_prompts(folder)
        files[CERTIFICATE], certificate = to_json(stored).encode(), Certificate.model_validate(stored)
    return files | {CARD: model_card(folder, certificate, address).encode()}


def report_without_examples(folder: Path) -> str:
    with naming_full_install("Writing a run's report"):
        from eexit.report.run_page import run_page
        from eexit.run.folder import open_run

    return run_page(open_run(folder, evidence=False))


def without_prompts(folder: Path) -> tuple[bytes, dict[str, Any]]:
    """A language model's generation weights without the test prompts, and its certificate tied to those."""
    with naming_full_install("Leaving out a run's prompts"):
        import safetensors.torch

    weights = safetensors.torch.load_file(folder / GENERATION_WEIGHTS)
    content = safetensors.torch.save({name: weights[name] for name in weights.keys() - set(PROMPT_TENSORS)})
    stored = read_sealed(folder)
    files = {name: value for name, value in stored["fingerprints"].items() if name != "certificate"}
    return content, sealed(stored, files | {GENERATION_WEIGHTS: hashlib.sha256(content).hexdigest()})


def model_card(folder: Path, certificate: Certificate, address: str) -> str:
    description = read_json(folder / (MANIFEST if certificate.kind == "export" else MODEL))
    metrics = read_json(folder / METRICS) if (folder / METRICS).exists() else {}
    task = "image-classification" if description["columns"]["kind"] == "image" else "text-classification"
    header = {
        "library_name": "eexit",
        "pipeline_tag": "text-generation" if certificate.kind == "language_model" else task,
        "tags": ["early-exit", *(["onnx"] if certificate.kind == "export" else [])],
    }
    blocks = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {as_text(HubAddress.parse(address).repository)}",
        "This model stops early on easy inputs. It was made with eexit, which also runs it:",
        f'```python\nimport eexit\n\npredictor = eexit.load("{address}")\n```',
        *promise_blocks(certificate),
        *measured_blocks(metrics),
    ]
    return "\n\n".join(blocks) + "\n"


def promise_blocks(certificate: Certificate) -> Iterator[str]:
    yield "## What is guaranteed" if certificate.certified else "## Not certified"
    yield as_text(certificate.statement)
    facts = {
        "Population": certificate.population,
        "Reference model": certificate.reference,
        "Method": certificate.method,
        "Calibration rows": f"{certificate.n_calibration:,}",
        "Arithmetic": f"{certificate.engine}, {certificate.precision}, {certificate.device}",
        "Fingerprint of certificate.json": certificate.fingerprints["certificate"],
    }
    yield "\n".join(f"- {name}: {as_text(value)}" for name, value in facts.items() if value)
    for title, items in (("It assumes", certificate.assumptions), ("Warnings", certificate.warnings)):
        if items:
            yield f"### {title}"
            yield "\n".join(f"- {as_text(item)}" for item in items)
    if certificate.certified:
        yield "The guarantee does not extend to other data, which needs a calibration of its own."


def measured_blocks(metrics: dict[str, Any]) -> Iterator[str]:
    if metrics.get("n_test"):
        yield "## Measured"
        yield f"On {metrics['n_test']:,} test rows. These figures are not guaranteed."
        rows = [
            f"| {title} | {metrics[name]:.3f} |"
            for name, title in FIGURES.items()
            if metrics.get(name) is not None
        ]
        yield "\n".join(["| Figure | Value |", "| --- | --- |", *rows])


def as_text(text: str) -> str:
    """The text on one line, with nothing that Markdown would take for markup."""
    return re.sub(r"[\\`*_\[\]<>|#&~$!:@]", r"\\\g<0>", " ".join(text.split()))
