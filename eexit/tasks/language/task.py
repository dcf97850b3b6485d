"""The task of a language model: a fit, a recalibration and a measurement, each on documents."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from eexit.data.repeats import FITTED, HELD_OUT
from eexit.data.settings import DataSettings
from eexit.devices import announce
from eexit.errors import EexitError
from eexit.generation.plan import read_plan
from eexit.generation.prepare import check_generation, prepare_generation
from eexit.generation.settings import GenerationSettings
from eexit.methods import method_type
from eexit.methods.search import check_method
from eexit.methods.settings import MethodSettings
from eexit.models.decoders import ExitDecoder
from eexit.run.certificate import STATES, Scope
from eexit.run.folder import RowHashes, Run
from eexit.run.models import copy_model, load_exit_decoder
from eexit.serving.engines.choice import serving_device
from eexit.tasks import Evidence, Fit, Request, Task
from eexit.tasks.language.corpus import read_corpus, sample_states
from eexit.tasks.language.documents import (
    NO_HASHES,
    Documents,
    hashes_of,
    load_held_out_documents,
    mostly_seen,
)
from eexit.tasks.language.evidence import LanguageEvidence, distinct_tokens, document_population
from eexit.tasks.language.positions import read_states
from eexit.tasks.language.serving import certified_device, read_context
from eexit.tasks.scope import say, vouched_clusters
from eexit.training.settings import LanguageTrainingSettings

if TYPE_CHECKING:
    from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")


class LanguageModelling(Task):
    training_settings = LanguageTrainingSettings
    trainer_defaults: ClassVar[Mapping[str, Any]] = {"max_epochs": 2}

    def start_fit(self, request: Request, trainers: "Trainers") -> Fit:
        from eexit.tasks.language.fit import LanguageFit  # It imports Lightning.

        return LanguageFit(request, trainers)

    def recalibration_evidence(self, run: Run, request: Request) -> Evidence:
        """Score fresh documents on the request's device; by default on the old run's kind, if present."""
        device = serving_device(run, request.device)
        announce(device)
        data, plan, known = as_the_run_read(run, request.data), read_plan(run.folder), run.hashes
        generation = generation_settings(request, plan.settings if plan else {"enabled": False})
        warnings = vouched_clusters(run, data)
        documents, notices = fresh_documents(run, data)
        model = load_exit_decoder(run, device)
        corpora = {
            role: read_corpus(model, each, read_context(run, model), data.seed)
            for role, each in documents.items()
        }
        corpora, overlap = distinct_tokens(corpora, dict(known.seen))
        check_language_method(request.method, model, len(corpora["calibration"]))
        check_generation(model, generation)
        scope = Scope(
            population=document_population(data.given("cluster_column"), new_lines_only=True),
            overlap=overlap,
            notices=tuple(dict.fromkeys(notices)),
            model_warnings=run.certificate.model_warnings,
            data_warnings=tuple(warnings),
            cluster_column=data.given("cluster_column"),
            fitted_cluster_column=run.certificate.fitted_cluster_column,
        )
        say(scope.notices, warnings)
        stored = {
            name: each for name, each in read_states(run.folder / STATES).items() if name.startswith(FITTED)
        }
        keys = {role: known.keys[role] for role in FITTED} | {
            role: each.keys for role, each in documents.items()
        }
        tokens = {role: corpus.tokens for role, corpus in corpora.items()}
        columns = asdict(replace(run.columns, cluster=scope.cluster_column))
        return LanguageEvidence.of(
            model,
            stored | sample_states(model, corpora, request.batch_size),
            scope=scope,
            known_rows=replace(known, keys=keys),
            n_fitted=run.description["n_fitted"],
            frozen_backbone=run.certificate.frozen_backbone,
            test=corpora.get("test"),
            generation=prepare_generation(model, tokens, generation, data.seed, scope.population, run.folder),
            save_model=partial(copy_model, run, columns=columns, document_start=data.document_start),
            options={"data": asdict(data.absolute()), "generation": asdict(generation)},
        )

    def test_evidence(self, run: Run, request: Request, own_rows: bool) -> tuple[Run, Evidence]:
        """Its own test documents are measured by their stored states."""
        samples, known = read_states(run.folder / STATES), run.hashes
        if own_rows and "test" not in samples:
            raise EexitError(f"{run.folder} has no test documents. Give some with --data.path.")
        device = certified_device(run, request.device)
        documents = None if own_rows else held_out_documents(run, request.data)
        model, keys = load_exit_decoder(run, device), known.keys.get("test", NO_HASHES)
        if documents is not None:
            corpus = read_corpus(model, documents, read_context(run, model), request.data.seed)
            logger.info("Measuring on %d documents of %s.", len(corpus), documents.origin)
            samples |= sample_states(model, {"test": corpus}, request.batch_size)
            keys = corpus.keys
        others = torch.cat([each for role, each in known.keys.items() if role != "test"])
        related = (documents is not None and is_related(documents, run)) or bool(
            torch.isin(keys, others).any()
        )
        n_fitted = run.description["n_fitted"]
        return run, LanguageEvidence.of(
            model, samples, known_rows=RowHashes({"test": keys}), n_fitted=n_fitted, related=related
        )


def generation_settings(request: Request, earlier: Mapping[str, Any]) -> GenerationSettings:
    """The request's settings, or its changes to earlier ones.

    With no examples a run keeps no test prompts.
    """
    given = request.generation
    settings = GenerationSettings.of(
        given if isinstance(given, GenerationSettings) else {**earlier, **(given or {})}
    )
    return settings if request.examples else replace(settings, test_prompts=0)


def check_language_method(settings: MethodSettings, model: ExitDecoder, n_calibration: int) -> None:
    if method_type(settings.method).tests_scope_by_default or settings.out_of_scope:
        raise EexitError("--max_error and --out_of_scope are not for language models.")
    if method_type(settings.method).rule_type.thresholds_by:
        raise EexitError(f"--method {settings.method} is not for language models. Try pathwise or auto.")
    if settings.max_latency is not None:
        raise EexitError("--max_latency is not for language models. Use --max_flops.")
    check_method(settings, len(model.depths), 1, n_calibration, depths=model.depths)


def is_related(documents: Documents, run: Run) -> bool:
    fitted = run.hashes.clusters
    seen = torch.isin(documents.keys, mostly_seen(documents.texts, fitted))
    if count := int((seen | torch.isin(documents.clusters, fitted)).sum()):
        logger.warning("%d documents share a cluster, or most of their text, with train or design.", count)
    return bool(count)


def as_the_run_read(run: Run, data: DataSettings) -> DataSettings:
    """Documents are divided and clustered as the run's own were, unless `data` says otherwise."""
    start = run.description["document_start"] if data.document_start is None else data.document_start
    return replace(data, document_start=start, cluster_column=data.cluster_column or run.columns.cluster)


def held_out_documents(run: Run, data: DataSettings) -> Documents:
    """The documents that `data` offers for measuring a run."""
    documents, notices = load_held_out_documents(as_the_run_read(run, data), run.columns, "test")
    say(notices)
    return documents


def fresh_documents(run: Run, data: DataSettings) -> tuple[dict[str, Documents], list[str]]:
    """Held-out roles without the run's train and design documents or their clusters, and notices."""
    known = run.hashes
    taken = torch.cat([*(known.keys[role] for role in FITTED), known.clusters])
    roles, notices = {}, []
    for role in HELD_OUT if data.test else HELD_OUT[:1]:
        roles[role], more = load_held_out_documents(data, run.columns, role, taken)
        notices += more
        taken = torch.cat([taken, hashes_of(roles[role])])
    return roles, notices
