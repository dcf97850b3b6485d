"""Running the stages of training, each with its own Trainer."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

from eexit.callbacks import PathwiseCalibration
from eexit.data.rows import LabelledRows
from eexit.errors import EexitError
from eexit.methods.settings import MethodSettings
from eexit.models import MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.run.certificate import CHECKPOINTS
from eexit.training.checkpoints import StageCheckpoints, share_weights
from eexit.training.classifier import ExitClassifier
from eexit.training.data import FeatureData, RawData, ResumableData
from eexit.training.features import FeatureCache
from eexit.training.settings import Stage, TrainingSettings, freeze_for
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")


@contextmanager
def compiled(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Blocks of one class share their code. They are eager again afterwards, as calibration needs them."""
    if not blocks:
        raise EexitError("--training.compile needs the backbone's blocks as modules, in a tuple `stages`.")
    for block in blocks:
        block.compile()
    try:
        yield
    except BackendCompilerFailed as error:
        cause = str(error).strip().partition("\n")[0]
        raise EexitError(f"--training.compile failed here, so leave it out. {cause}") from error
    finally:
        for block in blocks:
            block._compiled_call_impl = None  # Module.compile has no inverse.


FINE_TUNING_LR = 3e-5
FROZEN_DISTILLATION = 2.0


@dataclass(frozen=True)
class Training:
    """Trains a classifier's stages. It is handed the train and design roles only."""

    model: MultiExitModel
    flops: FlopsModel
    train: LabelledRows
    design: LabelledRows
    settings: TrainingSettings
    method: MethodSettings
    trainers: Trainers
    seed: int

    def run(self, stage: Stage, cache_root: Path) -> FeatureCache | None:
        """Train or resume one stage, and leave its best epoch's weights in the model."""
        model, settings = self.model, self.settings
        if settings.distillation is None and not stage.trains_backbone:
            settings = replace(settings, distillation=FROZEN_DISTILLATION)
        freeze_for(stage, model)
        if not stage.trains_backbone:
            model.heads.start_at_label_shares(self.train.labels.bincount(minlength=model.n_labels).float())
        roles = (model, self.train, self.design, settings, self.seed)
        cached = not (stage.trains_backbone or model.attention)
        data = FeatureData(cache_root, *roles) if cached else RawData(*roles)
        if not (cached or stage.trains_backbone):
            data.dealing = "split"
            data.standardise()
        backbone_lr = settings.backbone_lr or (
            FINE_TUNING_LR if model.settings.pretrained else settings.head_lr
        )
        network = model.heads if cached else model
        module = ExitClassifier(network, stage.exit_weights, settings, backbone_lr, self.seed)
        if not stage.trains_backbone:
            model.backbone.eval()
        blocks = getattr(model.backbone, "stages", ()) if settings.compile and stage.trains_backbone else None
        run_stage(self.trainers, stage, module, data, self.epoch_metrics(stage, data), blocks)
        share_weights(model)
        return data.cache if isinstance(data, FeatureData) else None

    def epoch_metrics(self, stage: Stage, data: RawData) -> PathwiseCalibration:
        lengths, rows = self.model.lengths(self.design.inputs).sort(stable=True)
        return PathwiseCalibration(
            rows.tolist(),
            self.method,
            self.flops.costs(lengths),
            256 if isinstance(data, FeatureData) else self.settings.eval_batch_size,
            data.design_batch,
            stage.exit_weights,
            dimension=self.model.backbone.token_width or self.model.heads.widths[-1],
            train=range(len(self.train)),
            train_collate_fn=data.plain_train_batch,
            n_train=len(self.train),
        )


def run_stage(
    trainers: Trainers,
    stage: Stage,
    module: ExitClassifier,
    data: ResumableData,
    epoch_metrics: PathwiseCalibration,
    to_compile: Sequence[nn.Module] | None,
) -> None:
    checkpoints = StageCheckpoints(trainers.folder / CHECKPOINTS / stage.name)
    callbacks = [epoch_metrics, *checkpoints.callbacks(module.settings.patience)]
    trainer = trainers.make(callbacks, stage.epochs, checkpoints.folder)
    resume = checkpoints.resume_path()
    if resume:
        logger.info("Resuming from %s.", resume)
    if stage.trains_backbone:
        each = module.settings.batch_size
        processes = trainers.layout.processes
        batches = trainer.accumulate_grad_batches
        logger.info(
            "The global batch is %d rows: batch_size %d x %d processes x %d accumulated.",
            each * processes * batches,
            each,
            processes,
            batches,
        )
    with nullcontext() if to_compile is None else compiled(to_compile):
        trainers.fit(trainer, module, data, resume)
    checkpoints.load_best(module)
