"""Running the stages of training, each with its own Trainer."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

from eexit.callbacks import PathwiseCalibration
from eexit.data.rows import LabelledRows
from eexit.errors import EexitError
from eexit.methods.settings import MethodSettings
from eexit.models import MultiExitModel
from eexit.models.flops import FlopsModel
from eexit.models.heads import TokenHeads
from eexit.run.certificate import CHECKPOINTS
from eexit.training.checkpoints import StageCheckpoints, share_weights
from eexit.training.classifier import ExitClassifier
from eexit.training.data import FeatureData, RawData, ResumableData, TokenData
from eexit.training.features import FeatureCache, TokenCache, token_gib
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
        model, settings = self.model, self.settings
        if settings.distillation is None and not stage.trains_backbone:
            settings = replace(settings, distillation=FROZEN_DISTILLATION)
        freeze_for(stage, model)
        if not stage.trains_backbone:
            model.heads.start_at_label_shares(self.train.labels.bincount(minlength=model.n_labels).float())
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
        if not stage.trains_backbone:
            data.standardise()
        backbone_lr = settings.backbone_lr or (
            FINE_TUNING_LR if model.settings.pretrained else settings.head_lr
        )
        module = ExitClassifier(network, stage.exit_weights, settings, backbone_lr, self.seed)
        if not stage.trains_backbone:
            model.backbone.eval()
        blocks = getattr(model.backbone, "stages", ()) if settings.compile and stage.trains_backbone else None
        run_stage(self.trainers, stage, module, data, self.epoch_metrics(stage, data), blocks)
        share_weights(model)

    def epoch_metrics(self, stage: Stage, data: RawData) -> PathwiseCalibration:
        lengths, rows = self.model.lengths(self.design.inputs).sort(stable=True)
        return PathwiseCalibration(
            rows.tolist(),
            self.method,
            self.flops.costs(lengths),
            256 if type(data) is FeatureData else self.settings.eval_batch_size,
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
