"""Running the stages of training, each with its own Trainer."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from eexit.callbacks import PathwiseCalibration
from eexit.data.rows import LabelledRows
from eexit.methods.settings import MethodSettings
from eexit.models import MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.models.heads import TokenHeads
from eexit.run.certificate import CHECKPOINTS
from eexit.training.blocks import MemorySaver, add_lora, compiled, listed_blocks, merge_lora
from eexit.training.checkpoints import StageCheckpoints, share_weights
from eexit.training.classifier import ExitClassifier
from eexit.training.data import FeatureData, RawData, ResumableData, TokenData
from eexit.training.features import FeatureCache, TokenCache, token_gib
from eexit.training.settings import Stage, TrainingSettings, freeze_for
from eexit.training.solving import solve_heads
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")


FINE_TUNING_LR = 3e-5
LORA_LR = 5e-4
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

    @cached_property
    def tokens_fit(self) -> bool:
        """Whether the model's heads read tokens, and there is room to cache them."""
        if self.model.settings.pooling != "tokens":
            return False
        needed, limit = token_gib(self.model, self.train, self.design), self.settings.token_cache_gib
        if needed > limit:
            logger.warning(
                "The train and design rows' tokens take %.3g GiB, and --training.token_cache_gib is %g, so "
                "they are not cached. Raise it, or lower --data.train_rows.",
                needed,
                limit,
            )
        return needed <= limit

    def fill_cache(self, root: Path, scratch: Path) -> FeatureCache | None:
        """Run the frozen backbone once on the train and design rows, if the heads can train on the result.

        Features go under `root`. Tokens are large, and go under `scratch`, which the run deletes.
        """
        model, device = self.model, self.trainers.device
        if model.attention and not self.tokens_fit:
            return None
        kind, folder = (TokenCache, scratch) if model.attention else (FeatureCache, root)
        cache = kind(folder, model, device, self.settings.workers)
        model.to(device)
        cache.fill(model, self.train, "train", self.settings.eval_batch_size)
        cache.fill(model, self.design, "design", self.settings.eval_batch_size)
        model.cpu()
        return cache

    def run(self, stage: Stage, cache: FeatureCache | None) -> None:
        """Train or resume one stage, and leave its best epoch's weights in the model."""
        model = self.model
        settings = start_stage(stage, model, self.train, self.settings, self.seed)
        roles = (model, self.train, self.design, settings, self.seed)
        data: RawData
        network: nn.Module
        if cache is None:
            data, network = RawData(*roles), model
            data.dealing = "each" if stage.trains_backbone else "split"
        elif model.attention:
            data, network = (
                TokenData(cache, *roles),
                TokenHeads(model.attention, model.heads, model.fixed_widths),
            )
        else:
            data, network = FeatureData(cache, *roles), model.heads
        if stage.keeps_features:
            data.standardise()
        rate = backbone_lr(stage, settings, model.settings.pretrained, settings.head_lr)
        module = ExitClassifier(network, stage.exit_weights, settings, rate, self.seed)
        if not stage.trains_backbone:
            model.backbone.eval()
        metrics = epoch_metrics(stage, data, self.flops, self.method)
        run_stage(self.trainers, stage, module, data, metrics, model.backbone)
        if isinstance(data, FeatureData) and data.solves and self.trainers.is_main:
            logger.info("Solving the heads' output layers.")
            solve_heads(data, self.trainers.device)
        share_weights(model)


def start_stage(
    stage: Stage, model: MultiExitModel, train: LabelledRows, settings: TrainingSettings, seed: int
) -> TrainingSettings:
    """Make the model ready to train, and give the settings with this stage's defaults."""
    if stage.lora:
        add_lora(model.backbone, settings, seed)
    freeze_for(stage, model)
    if stage.keeps_features:
        counts = train.labels.bincount(minlength=model.n_labels).float()
        model.heads.start_at_label_shares(counts, keeps_last=model.settings.keep_head)
    if stage.trains_backbone:
        return settings
    return (
        settings if settings.distillation is not None else replace(settings, distillation=FROZEN_DISTILLATION)
    )


def backbone_lr(stage: Stage, settings: TrainingSettings, pretrained: bool, from_scratch: float) -> float:
    return settings.backbone_lr or (LORA_LR if stage.lora else FINE_TUNING_LR if pretrained else from_scratch)


def epoch_metrics(
    stage: Stage, data: RawData, flops: FlopsModel, method: MethodSettings
) -> PathwiseCalibration:
    model = data.model
    lengths, rows = model.lengths(data.design.inputs).sort(stable=True)
    return PathwiseCalibration(
        rows.tolist(),
        method,
        flops.costs(lengths),
        256 if type(data) is FeatureData else data.settings.eval_batch_size,
        data.design_batch,
        stage.exit_weights,
        dimension=model.backbone.token_width or model.heads.widths[-1],
        train=range(len(data.train)),
        train_collate_fn=data.plain_train_batch,
        details=data.settings.details,
        n_train=len(data.train),
    )


def run_stage(
    trainers: Trainers,
    stage: Stage,
    module: ExitClassifier,
    data: ResumableData,
    metrics: PathwiseCalibration,
    backbone: nn.Module,
) -> None:
    """Fit or resume, load the best epoch's weights, and merge any adapters."""
    settings, compiles = module.settings, module.settings.compile and stage.trains_backbone
    checkpoints = StageCheckpoints(trainers.folder / CHECKPOINTS / stage.name)
    saving = [MemorySaver(backbone, settings)] if stage.trains_backbone else []
    callbacks = [metrics, *saving, *checkpoints.callbacks(settings.patience)]
    trainer = trainers.make(callbacks, stage.epochs, checkpoints.folder)
    resume = checkpoints.resume_path()
    if resume:
        logger.info("Resuming from %s.", resume)
    if stage.trains_backbone:
        each = settings.batch_size
        processes = trainers.layout.processes
        batches = trainer.accumulate_grad_batches
        logger.info(
            "The global batch is %d rows: batch_size %d x %d processes x %d accumulated.",
            each * processes * batches,
            each,
            processes,
            batches,
        )
    try:
        with compiled(listed_blocks(backbone, "compile")) if compiles else nullcontext():
            trainers.fit(trainer, module, data, resume)
        checkpoints.load_best(module)
    finally:  # The backbone may be the user's own object.
        if stage.lora:
            merge_lora(backbone)
