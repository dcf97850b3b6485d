"""The whole job for a language model: documents, roles, training, calibration, certificate, test."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from eexit import distributed
from eexit.data.documents import DocumentRoles, describe_documents, fitted_hashes, load_documents
from eexit.data.near_copies import near_copy_warning
from eexit.data.repeats import FITTED
from eexit.data.rows import ROLES
from eexit.data.settings import DataSettings
from eexit.data.windows import Context
from eexit.errors import EexitError
from eexit.files import fingerprint_value, plain, write_text
from eexit.jobs.certification import EXAMPLES
from eexit.jobs.fit import SCHEDULE_OPTIONS
from eexit.jobs.generation import check_generation, prepare_generation
from eexit.jobs.language.assessment import (
    Provenance,
    certify_states,
    check_language_method,
    distinct_tokens,
    population_of,
    storable,
    token_keys,
)
from eexit.jobs.language.corpus import Corpus, read_corpus, sample_states
from eexit.jobs.language.training import LanguageTraining, plan_language_stages, token_limit
from eexit.jobs.scope import say
from eexit.methods.settings import MethodSettings
from eexit.models import ModelSettings
from eexit.models.decoders import Decoder, ExitDecoder, load_decoder
from eexit.models.storage import tensors_fingerprint
from eexit.run import folder as run_folder
from eexit.run.certificate import Scope
from eexit.runtime.decoder_loading import TASK, save_decoder
from eexit.runtime.generation.settings import GenerationSettings
from eexit.training.settings import LanguageTrainingSettings, TrainingSettings
from eexit.training.tracking import publish, start_tracking
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

LANGUAGE_TRAINER_DEFAULTS = {"max_epochs": 2}
DEFAULT_LENGTH = 256
HEAD_OPTIONS = ("image_size", "head", "pooling", "dropout")


def fit_language_model(
    out: str | Path,
    data: DataSettings,
    model: ModelSettings,
    training: TrainingSettings | None = None,
    method: MethodSettings | None = None,
    generation: GenerationSettings | None = None,
    *,
    trainer: Mapping[str, Any] | None = None,
    seed: int = 0,
    examples: int = EXAMPLES,
    config: dict[str, Any] | None = None,
) -> run_folder.Run:
    """Train next-token exits, certify and test, resuming an unfinished `out`. Every process gets the run.

    Args:
        out: The run folder.
        data: The documents and their roles.
        model: The backbone, its exits and the length of its window.
        training: The regime and the optimiser, best given as `LanguageTrainingSettings`.
        method: What to certify of the next token.
        generation: How `eexit generate` is prepared, and what is certified of it.
        trainer: Arguments for Lightning's Trainer.
        seed: Seeds the weights, the batches and dropout. Roles and positions follow `data.seed`.
        examples: How many test positions report.html shows. With 0, the run holds none of your texts.
        config: What config.yaml and the loggers record; by default the plain values of these arguments.
    """
    folder, method = Path(out).expanduser(), method or MethodSettings()
    generation = storable(generation or GenerationSettings(), examples)
    settings = LanguageTrainingSettings(**(asdict(training) if training else {}))
    check_options(model, seed)
    trainers = Trainers(folder, LANGUAGE_TRAINER_DEFAULTS | dict(trainer or {}))
    with trainers.running():
        run_folder.check_out(folder)
        roles = load_documents(data)
        logger.info("%s", describe_documents(roles))
        distributed.check_same(lambda: [each.keys.tolist() for each in roles.documents.values()], "documents")
        try:
            method.check_rows(len(roles.documents["calibration"]))
        except EexitError as error:
            raise EexitError(
                f"{error} Here a row is a document, and by default about one in six calibrates."
            ) from error
        torch.manual_seed(seed)
        network = ExitDecoder(load_decoder(model), model.exits, settings.adapters)
        stages, context = (
            plan_language_stages(network, settings, model.pretrained),
            context_of(network.decoder, model),
        )
        limits = {"train": token_limit(settings, stages)}
        corpora = {
            role: read_corpus(network, roles.documents[role], context, data.seed, limits.get(role))
            for role in ROLES
        }
        corpora, scope = keep_apart(network, roles, corpora)
        check_language_method(method, network, len(corpora["calibration"]))
        check_generation(network, generation)
        train, design = corpora["train"], corpora["design"]
        job = LanguageTraining(
            network, stages, train, design, settings, method, trainers, int(seed), model.pretrained
        )
        with trainers.writing(network, identity(job, model, roles)):
            if trainers.is_main:
                groups = {
                    "model": model,
                    "training": settings,
                    "generation": generation,
                    "data": data.absolute(),
                }
                record(job, groups, config or {})
            for stage in stages:
                job.run(stage)
            run = certify(job, roles, corpora, scope, generation, data.document_start, examples)
        run = trainers.shared_run(run)
    if trainers.is_main:
        publish(trainers.loggers, run)
    return run


def keep_apart(
    model: ExitDecoder, roles: DocumentRoles, corpora: dict[str, Corpus]
) -> tuple[dict[str, Corpus], Scope]:
    """The corpora without held-out documents that the model sees as earlier ones, and the scope."""
    kept, overlap = distinct_tokens(corpora, {role: token_keys(corpora[role]) for role in FITTED})
    texts = [roles.documents[role].texts for role in ("calibration", "train")]
    warnings = tuple(filter(None, [near_copy_warning(texts[0], texts[1], "documents")]))
    say(model.decoder.warnings, warnings)
    return kept, Scope(
        population=population_of(roles.columns.cluster),
        overlap=overlap,
        notices=roles.notices,
        model_warnings=model.decoder.warnings,
        data_warnings=warnings,
        cluster_column=roles.columns.cluster,
        fitted_cluster_column=roles.columns.cluster,
    )


def check_options(model: ModelSettings, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise EexitError(f"The seed must be from 0 to {2**32 - 1}; got {seed}.")
    for name in HEAD_OPTIONS:
        if getattr(model, name) != getattr(ModelSettings, name):
            raise EexitError(
                f"--model.{name} is for classifiers. A language model's exits share its own head."
            )


def context_of(decoder: Decoder, settings: ModelSettings) -> Context:
    length = min(DEFAULT_LENGTH, decoder.context) if settings.max_length is None else settings.max_length
    if not 2 <= length <= decoder.context:
        raise EexitError(
            f"--model.max_length must be from 2 to {decoder.context} for this model; got {length}."
        )
    return Context(length, decoder.shape.start_token)


def identity(job: LanguageTraining, model: ModelSettings, roles: DocumentRoles) -> dict[str, Any]:
    """All that a checkpoint depends on. If the roles moved, its weights may have seen calibration text."""
    unimportant = {
        name: getattr(TrainingSettings, name) for name in ("workers", "compile", "eval_batch_size")
    }
    groups = {
        "model": asdict(replace(model, backbone=None)),
        "training": asdict(job.settings) | unimportant,
        "trainer": {name: job.trainers.options.get(name) for name in SCHEDULE_OPTIONS},
    }
    keys = [roles.documents[role].keys.tolist() for role in ("train", "design")]
    return {f"--{group}.{name}": value for group in groups for name, value in groups[group].items()} | {
        "--task": TASK,
        "--seed_everything": job.seed,
        "set of train and design rows": fingerprint_value(keys),
        "backbone": tensors_fingerprint(job.model.decoder.stored_weights()),
    }


def record(job: LanguageTraining, groups: dict[str, Any], parsed: dict[str, Any]) -> None:
    trainer = {
        name: value for name, value in job.trainers.options.items() if isinstance(value, int | float | str)
    }
    first = {"task": TASK, "seed_everything": job.seed, "trainer": trainer}
    config = plain(
        first | asdict(job.method) | parsed | {name: asdict(group) for name, group in groups.items()}
    )
    write_text(
        job.trainers.folder / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    )
    start_tracking(job.trainers.loggers, config)


def certify(
    job: LanguageTraining,
    roles: DocumentRoles,
    corpora: dict[str, Corpus],
    scope: Scope,
    generation: GenerationSettings,
    document_start: str | None,
    examples: int,
) -> run_folder.Run | None:
    """Calibration reads the final weights, on the CPU so that the run serves anywhere."""
    folder, model = job.trainers.folder, job.model.to(job.trainers.device).eval().requires_grad_(False)
    others, batch_size = (
        {"train": job.fitted, "design": job.design, "test": corpora["test"]},
        job.settings.eval_batch_size,
    )
    samples = sample_states(model, others, batch_size)
    samples |= sample_states(model.cpu(), {"calibration": corpora["calibration"]}, batch_size)
    if not job.trainers.is_main:
        return None
    reading = {"max_length": job.train.context.length, "document_start": document_start}
    save_decoder(folder, model, {"columns": asdict(roles.columns), "n_fitted": len(job.fitted)} | reading)
    tokens = {role: corpus.tokens for role, corpus in corpora.items()}
    origin = Provenance(
        {role: documents.keys for role, documents in roles.documents.items()},
        fitted_hashes(roles.documents["train"], roles.documents["design"]),
        scope,
        len(job.fitted),
        seen={role: token_keys(corpora[role]) for role in FITTED},
        frozen_backbone=not any(stage.trains_backbone for stage in job.stages),
    )
    prepare_generation(folder, model.to(job.trainers.device), tokens, generation, job.seed, scope.population)
    return certify_states(folder, model.cpu(), job.method, samples, origin, corpora["test"], examples)
