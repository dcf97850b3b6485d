"""A new certificate for a language model, from fresh documents."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from eexit.data.documents import Documents, hashes_of
from eexit.data.settings import DataSettings
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.files import atomic, to_json, write_text
from eexit.jobs.certification import EXAMPLES, write_config
from eexit.jobs.generation import check_generation, prepare_generation
from eexit.jobs.language.assessment import (
    Provenance,
    certify_states,
    check_language_method,
    distinct_tokens,
    population_of,
    storable,
)
from eexit.jobs.language.corpus import read_corpus, sample_states
from eexit.jobs.language.evaluate import as_the_run_read, held_out_documents
from eexit.jobs.recalibrate import copy_model, inherited
from eexit.jobs.scope import vouched_clusters
from eexit.run import folder as run_folder
from eexit.run.certificate import Scope
from eexit.run.states import read_states
from eexit.runtime.decoder_loading import load_exit_decoder
from eexit.runtime.engines.choice import serving_device
from eexit.runtime.generation.settings import GenerationSettings
from eexit.runtime.loading import read_columns, read_description
from eexit.runtime.next_token import read_context

FITTED = ("train", "design")


def recalibrate_language_model(
    old: run_folder.Run,
    data: DataSettings,
    out: str | Path,
    *,
    device: str = "auto",
    batch_size: int = 32,
    generation: Mapping[str, Any] | None = None,
    examples: int = EXAMPLES,
    **options: Any,
) -> run_folder.Run:
    """The same model and design positions, calibrated on `data`. `eexit.recalibrate` describes the arguments.

    The new threshold is for the kind of `device`; by default the old one's, if that is here.
    """
    target = serving_device(old, device)
    announce(target)
    folder, data = Path(out).expanduser(), as_the_run_read(old, data)
    settings, generating = (
        inherited(old.settings, options),
        storable(inherited_generation(old, generation or {}), examples),
    )
    warnings, notices = vouched_clusters(old, data), list[str]()
    documents = fresh_documents(old, data, notices)
    model = load_exit_decoder(old, target)
    corpora = {
        role: read_corpus(model, documents[role], read_context(old, model), data.seed) for role in documents
    }
    corpora, overlap = distinct_tokens(corpora, old.seen_by_role())
    check_language_method(settings, model, len(corpora["calibration"]))
    check_generation(model, generating)
    stored = read_states(old.folder / run_folder.STATES)
    samples = {name: states for name, states in stored.items() if name.startswith(FITTED)}
    samples |= sample_states(model, corpora, batch_size)
    keys = {role: old.keys_by_role()[role] for role in FITTED} | {
        role: documents[role].keys for role in documents
    }
    scope = Scope(
        population=population_of(data.given("cluster_column"), new_lines_only=True),
        overlap=overlap,
        notices=tuple(dict.fromkeys(notices)),
        model_warnings=old.certificate.model_warnings,
        data_warnings=tuple(warnings),
        cluster_column=data.given("cluster_column"),
        fitted_cluster_column=old.certificate.fitted_cluster_column,
    )
    n_fitted, frozen = read_description(old)["n_fitted"], old.certificate.frozen_backbone
    origin = Provenance(keys, old.fitted_clusters(), scope, n_fitted, frozen, old.seen_by_role())
    with run_folder.sole_writer(folder):
        run_folder.begin(folder)
        copy_run(old, folder, data)
        write_config(
            folder, settings, data=asdict(data.absolute()), generation=asdict(generating), examples=examples
        )
        tokens = {role: corpus.tokens for role, corpus in corpora.items()}
        prepare_generation(folder, model, tokens, generating, data.seed, scope.population)
        return certify_states(folder, model, settings, samples, origin, corpora.get("test"), examples)


def fresh_documents(run: run_folder.Run, data: DataSettings, notices: list[str]) -> dict[str, Documents]:
    """Without the run's train and design documents, and those that share a cluster with them."""
    fitted = torch.cat([*(run.keys_by_role()[role] for role in FITTED), run.fitted_clusters()])
    roles = {"calibration": held_out_documents(run, data, "calibration", fitted, notices)}
    if data.test:
        roles["test"] = held_out_documents(
            run, data, "test", torch.cat([fitted, hashes_of(*roles.values())]), notices
        )
    return roles


def inherited_generation(run: run_folder.Run, changes: Mapping[str, Any]) -> GenerationSettings:
    prepared = run_folder.GENERATION in run.certificate.fingerprints
    stored = (
        run_folder.read_json(run.folder / run_folder.GENERATION)["settings"]
        if prepared
        else {"enabled": False}
    )
    if unknown := set(changes) - set(asdict(GenerationSettings())):
        raise EexitError(f"--generation.{min(unknown)} is no option.")
    return GenerationSettings(**stored | dict(changes))


def copy_run(run: run_folder.Run, folder: Path, data: DataSettings) -> None:
    """The new run remembers how `data` is divided, so that later files are read the same way."""
    copy_model(run, folder, replace(read_columns(run), cluster=data.given("cluster_column")))
    description = run_folder.read_json(folder / run_folder.MODEL)
    write_text(folder / run_folder.MODEL, to_json(description | {"document_start": data.document_start}))
    for name in (run_folder.GENERATION, run_folder.GENERATION_WEIGHTS):
        if name in run.certificate.fingerprints:
            with atomic(folder / name) as scratch:
                shutil.copyfile(run.folder / name, scratch)
