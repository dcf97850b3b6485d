"""A language model's side of a fit."""

import logging
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from eexit import distributed
from eexit.data.near_copies import near_copy_warning
from eexit.data.repeats import FITTED
from eexit.data.rows import ROLES
from eexit.errors import EexitError
from eexit.files import fingerprint_value
from eexit.generation.prepare import check_generation, prepare_generation
from eexit.models.backbone import ModelSettings
from eexit.models.decoders import ExitDecoder, load_decoder
from eexit.models.decoders.decoder import Decoder
from eexit.models.storage import tensors_fingerprint
from eexit.run.certificate import Scope
from eexit.run.folder import RowHashes
from eexit.run.models import save_decoder
from eexit.tasks import Evidence, Fit, Request
from eexit.tasks.language.corpus import read_corpus, sample_states
from eexit.tasks.language.documents import describe_documents, fitted_hashes, load_documents
from eexit.tasks.language.evidence import LanguageEvidence, distinct_tokens, document_population
from eexit.tasks.language.positions import Context
from eexit.tasks.language.task import check_language_method, generation_settings
from eexit.tasks.language.training import LanguageTraining, plan_language_stages, token_limit
from eexit.tasks.scope import say
from eexit.training.settings import LanguageTrainingSettings, Stage
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

DEFAULT_LENGTH = 256
HEAD_OPTIONS = ("image_size", "head", "pooling", "dropout")


class LanguageFit(Fit):
    """Deals the request's documents, and attaches next-token exits to a decoder."""

    model: ExitDecoder

    def __init__(self, request: Request, trainers: Trainers) -> None:
        self.request = request
        self.trainers = trainers
        self.generation = generation_settings(request, {})
        training, method = LanguageTrainingSettings.of(request.training), request.method
        for name in HEAD_OPTIONS:
            if getattr(request.model, name) != getattr(ModelSettings, name):
                raise EexitError(
                    f"--model.{name} is for classifiers. A language model's exits share its own head."
                )
        self.roles = load_documents(request.data)
        documents = self.roles.documents
        logger.info("%s", describe_documents(self.roles))
        distributed.check_same(lambda: [each.keys.tolist() for each in documents.values()], "documents")
        try:
            method.check_rows(len(documents["calibration"]))
        except EexitError as error:
            raise EexitError(
                f"{error} Here a row is a document, and by default about one in six calibrates."
            ) from error
        torch.manual_seed(request.seed)
        self.model = ExitDecoder(load_decoder(request.model), request.model.exits, training.adapters)
        self.stages = plan_language_stages(self.model, training, request.model.pretrained)
        context = context_of(self.model.decoder, request.model)
        limits = {"train": token_limit(training, self.stages)}
        corpora = {
            role: read_corpus(self.model, documents[role], context, request.data.seed, limits.get(role))
            for role in ROLES
        }
        self.seen = {role: corpora[role].token_keys for role in FITTED}
        self.corpora, overlap = distinct_tokens(corpora, self.seen)
        self.scope = self.scope_with(overlap)
        check_language_method(method, self.model, len(self.corpora["calibration"]))
        check_generation(self.model, self.generation)
        train, design = corpora["train"], corpora["design"]
        self.job = LanguageTraining(
            self.model,
            self.stages,
            train,
            design,
            training,
            method,
            trainers,
            request.seed,
            request.model.pretrained,
        )

    def scope_with(self, overlap: dict[str, int]) -> Scope:
        documents, cluster = self.roles.documents, self.roles.columns.cluster
        warning = near_copy_warning(documents["calibration"].texts, documents["train"].texts, "documents")
        warnings = (warning,) if warning else ()
        say(self.model.decoder.warnings, warnings)
        return Scope(
            population=document_population(cluster),
            overlap=overlap,
            notices=self.roles.notices,
            model_warnings=self.model.decoder.warnings,
            data_warnings=warnings,
            cluster_column=cluster,
            fitted_cluster_column=cluster,
        )

    def identity(self) -> dict[str, Any]:
        keys = [self.roles.documents[role].keys.tolist() for role in FITTED]
        return {
            "--task": "language_model",
            "set of train and design rows": fingerprint_value(keys),
            "backbone": tensors_fingerprint(self.model.decoder.stored_weights()),
        }

    def options(self) -> dict[str, Any]:
        return {"task": "language_model", "generation": asdict(self.generation)}

    def train(self, stage: Stage) -> None:
        self.job.run(stage)

    def score(self) -> Evidence | None:
        """Calibration is on the CPU, so that the run serves anywhere."""
        job, documents, device = self.job, self.roles.documents, self.trainers.device
        model = self.model.to(device).eval().requires_grad_(False)
        others = {"train": job.fitted, "design": job.design, "test": self.corpora["test"]}
        samples = sample_states(model, others, job.settings.eval_batch_size)
        samples |= sample_states(
            model.cpu(), {"calibration": self.corpora["calibration"]}, job.settings.eval_batch_size
        )
        if not self.trainers.is_main:
            return None
        tokens = {role: corpus.tokens for role, corpus in self.corpora.items()}
        generation = prepare_generation(
            model.to(device), tokens, self.generation, job.seed, self.scope.population
        )
        described = {
            "columns": asdict(self.roles.columns),
            "n_fitted": len(job.fitted),
            "max_length": job.train.context.length,
            "document_start": self.request.data.document_start,
        }
        keys = {role: each.keys for role, each in documents.items()}
        return LanguageEvidence.of(
            model.cpu(),
            samples,
            scope=self.scope,
            known_rows=RowHashes(keys, self.seen, fitted_hashes(documents["train"], documents["design"])),
            n_fitted=len(job.fitted),
            frozen_backbone=self.frozen_backbone,
            test=self.corpora["test"],
            generation=generation,
            save_model=partial(save_decoder, model=model, extra=described),
        )


def context_of(decoder: Decoder, settings: ModelSettings) -> Context:
    length = min(DEFAULT_LENGTH, decoder.context) if settings.max_length is None else settings.max_length
    if not 2 <= length <= decoder.context:
        raise EexitError(
            f"--model.max_length must be from 2 to {decoder.context} for this model; got {length}."
        )
    return Context(length, decoder.shape.start_token)
