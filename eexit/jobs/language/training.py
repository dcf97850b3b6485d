"""Runs the stages of a language model's training, each with its own Trainer."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

from eexit.callbacks import PathwiseCalibration
from eexit.data.windows import Places, covered, training_windows
from eexit.errors import EexitError
from eexit.jobs.language.corpus import DESIGN_ROWS, TABLE_DOCUMENTS, Corpus, read_hidden
from eexit.jobs.training import FINE_TUNING_LR, run_stage
from eexit.methods.settings import MethodSettings
from eexit.models.decoders import ExitDecoder
from eexit.models.next_token import next_token_costs
from eexit.training.checkpoints import share_weights
from eexit.training.language_data import StateData, TokenData
from eexit.training.language_model import ExitLanguageModel
from eexit.training.settings import LanguageTrainingSettings
from eexit.training.stages import Stage, stages_of
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

FROZEN_TOKENS, FROZEN_EPOCH_TOKENS, FROZEN_DISTILLATION = 2**15, 2**12, 8.0
FROM_SCRATCH_LR = 1e-3


def plan_language_stages(
    model: ExitDecoder, settings: LanguageTrainingSettings, pretrained: bool
) -> list[Stage]:
    """With no adapter, a frozen backbone leaves nothing to train."""
    regime = settings.regime or ("frozen" if pretrained else "joint")
    if settings.layer_dropout and regime == "frozen":
        raise EexitError("--training.layer_dropout needs --training.regime joint or two_stage.")
    stages = stages_of(regime, settings.weights(model.depths), settings.head_epochs)
    return [stage for stage in stages if stage.trains_backbone or model.adapters]


def token_limit(settings: LanguageTrainingSettings, stages: list[Stage]) -> int | None:
    """The most train tokens that any of these stages reads."""
    return settings.tokens or (None if any(stage.trains_backbone for stage in stages) else FROZEN_TOKENS)


@dataclass(frozen=True)
class LanguageTraining:
    """It holds the train and design roles only."""

    model: ExitDecoder
    stages: list[Stage]
    train: Corpus
    design: Corpus
    settings: LanguageTrainingSettings
    method: MethodSettings
    trainers: Trainers
    seed: int
    pretrained: bool

    def windows(self, tokens: int | None) -> Places:
        return training_windows(self.train.tokens, self.train.context, tokens)

    @cached_property
    def fitted(self) -> Corpus:
        """The parts of the train documents that training reads."""
        tokens = covered(self.windows(token_limit(self.settings, self.stages)))
        return replace(self.train, tokens=tokens, keys=self.train.keys[: len(tokens)])

    def run(self, stage: Stage) -> None:
        """Train or resume one stage, and leave its best epoch's weights in the model."""
        settings = self.settings_for(stage)
        rate = settings.backbone_lr or (FINE_TUNING_LR if self.pretrained else FROM_SCRATCH_LR)
        module = ExitLanguageModel(self.model, stage, settings, rate, self.seed)
        data = self.data(stage, settings)
        if self.trainers.is_main:
            tokens, trained = (
                int(data.lengths.sum()),
                "the model" if stage.trains_backbone else "the adapters",
            )
            logger.info("Training %s on %s tokens.", trained, f"{tokens:,}")
        blocks = self.model.decoder.stages if settings.compile and stage.trains_backbone else None
        run_stage(self.trainers, stage, module, data, self.epoch_metrics(stage, data), blocks)
        share_weights(self.model)

    def settings_for(self, stage: Stage) -> LanguageTrainingSettings:
        settings = self.settings
        if stage.trains_backbone:
            return settings
        return replace(
            settings,
            distillation=FROZEN_DISTILLATION if settings.distillation is None else settings.distillation,
            epoch_tokens=settings.epoch_tokens or FROZEN_EPOCH_TOKENS,
        )

    def data(self, stage: Stage, settings: LanguageTrainingSettings) -> TokenData:
        measured = {
            "design": self.design.drawn(rows=DESIGN_ROWS),
            "train": self.fitted.drawn(rows=DESIGN_ROWS // 2, documents=TABLE_DOCUMENTS["train"] // 4),
        }
        starts = self.pretrained and self.model.adapters and stage.exit_weights[0]
        return (TokenData if stage.trains_backbone else StateData)(
            self.model,
            self.windows(token_limit(settings, [stage])),
            measured,
            self.windows(min(settings.tokens or FROZEN_TOKENS, FROZEN_TOKENS)) if starts else None,
            partial(read_hidden, self.model, settings.eval_batch_size),
            settings,
            self.seed,
        )

    def epoch_metrics(self, stage: Stage, data: TokenData) -> PathwiseCalibration:
        return PathwiseCalibration(
            range(len(data.measured["design"])),
            self.method,
            next_token_costs(self.model, data.measured["design"].lengths),
            self.settings.eval_batch_size,
            partial(data.measured_batch, "design"),
            stage.exit_weights,
            dimension=self.model.decoder.width,
            train=range(len(data.measured["train"])),
            train_collate_fn=partial(data.measured_batch, "train"),
            n_train=len(self.fitted),
        )
