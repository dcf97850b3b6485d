"""Measuring a language model's run again."""

import logging
from dataclasses import replace
from typing import Any

import torch

from eexit.data.documents import NO_HASHES, Documents, load_held_out_documents, mostly_seen
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.files import plain
from eexit.jobs.language.assessment import measure_test
from eexit.jobs.language.corpus import read_corpus, sample_states
from eexit.run.folder import STATES, Run
from eexit.run.states import read_states
from eexit.runtime.decoder_loading import load_exit_decoder
from eexit.runtime.loading import read_columns, read_description, rule_under
from eexit.runtime.next_token import certified_device, read_context

logger = logging.getLogger("eexit")


def evaluate_language_model(
    run: Run, data: DataSettings | None = None, *, device: str = "auto", batch_size: int = 32, **policy: Any
) -> dict[str, Any]:
    """The metrics on the run's stored test states, or on `data`. `eexit.evaluate` describes the arguments."""
    rule, samples = rule_under(run, policy), read_states(run.folder / STATES)
    if data is None and "test" not in samples:
        raise EexitError(f"{run.folder} has no test documents. Give some with --data.path.")
    keys, documents = run.keys_by_role(), None if data is None else held_out_documents(run, data, "test")
    model, own = load_exit_decoder(run, certified_device(run, device)), keys.pop("test", NO_HASHES)
    if data is not None and documents is not None:
        corpus = read_corpus(model, documents, read_context(run, model), data.seed)
        logger.info("Measuring on %d documents of %s.", len(corpus), documents.origin)
        samples, own = samples | sample_states(model, {"test": corpus}, batch_size), corpus.keys
    overlap = {role: int(torch.isin(own, others).sum()) for role, others in sorted(keys.items())}
    for role, count in overlap.items():
        if count:
            logger.warning(
                "%d of these %d documents are also %s documents of the run.", count, len(own), role
            )
    n_fitted = read_description(run)["n_fitted"]
    metrics = measure_test(model, rule, run.certificate, samples, n_fitted, run.settings.delta)
    if (documents is not None and is_related(documents, run)) or any(overlap.values()):
        for row in metrics["by_position"].values():
            row["error_bound"] = None
    return metrics | {"overlap": overlap, "certificate": plain(run.certificate.scope)}


def is_related(documents: Documents, run: Run) -> bool:
    fitted = run.fitted_clusters()
    seen = torch.isin(documents.keys, mostly_seen(documents.texts, fitted))
    if count := int((seen | torch.isin(documents.clusters, fitted)).sum()):
        logger.warning("%d documents share a cluster, or most of their text, with train or design.", count)
    return bool(count)


def as_the_run_read(run: Run, data: DataSettings) -> DataSettings:
    """Documents are divided and clustered as the run's own were, unless `data` says otherwise."""
    start = read_description(run)["document_start"] if data.document_start is None else data.document_start
    return replace(
        data, document_start=start, cluster_column=data.cluster_column or read_columns(run).cluster
    )


def held_out_documents(
    run: Run, data: DataSettings, role: str, taken: torch.Tensor = NO_HASHES, noticed: list[str] | None = None
) -> Documents:
    documents, notices = load_held_out_documents(as_the_run_read(run, data), read_columns(run), role, taken)
    for notice in notices:
        logger.warning("%s", notice)
    if noticed is not None:
        noticed += notices
    return documents
