"""eexit's DataModule and LightningModule, for a Trainer that the user sets up."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer

from eexit import distributed
from eexit.data.settings import Data
from eexit.errors import EexitError
from eexit.methods.settings import MethodSettings
from eexit.models.flops import FlopsModel
from eexit.pipeline.fit import request_of, run_fit
from eexit.run.folder import Run
from eexit.tasks.classification.first_pass import asked_passes
from eexit.tasks.classification.fit import ClassifierFit, fitted_fingerprint
from eexit.training.blocks import MemorySaver, lora_layers, merge_lora
from eexit.training.classifier import ExitClassifier
from eexit.training.data import RawData
from eexit.training.settings import Stage, TrainingSettings, plan_stages
from eexit.training.stages import backbone_lr, epoch_metrics, start_stage
from eexit.training.trainers import Trainers, check_training

INSTEAD = {
    "patience": 'Give your Trainer an EarlyStopping on "design/loss".',
    "compile": "Call `compile()` on each of `data.model.backbone.stages`, or use `eexit.fit`.",
}
"""For the training options that set up eexit's own Trainer."""


class ExitDataModule(RawData):
    """Reads the data, deals its four roles, and attaches exits to the model. A Trainer gets the train role.

    The arguments are those of `eexit.fit`, less `out` and `trainer`. The model is needed here because two
    inputs count as one if it sees the same tokens or pixels.
    """

    def __init__(
        self,
        data: Data,
        model: Any = None,
        training: TrainingSettings | Mapping[str, Any] | None = None,
        method: MethodSettings | Mapping[str, Any] | str | None = None,
        **options: Any,
    ) -> None:
        request = request_of(data, model, training, method, task="classification", **options)
        if request.method.follows_model:
            raise EexitError("Agreement with a classifier trains no backbone. Use `eexit.speedup`.")
        if request.training.regime == "two_stage":
            raise EexitError("The regime two_stage needs two Trainers. Use `eexit.fit`, or another regime.")
        for name, advice in INSTEAD.items():
            if getattr(request.training, name):
                raise EexitError(f"The option {name} is for eexit's own Trainer. {advice}")
        self.request, attached, self.roles, self.scope = ClassifierFit.attach(request)
        asked_passes(self.request, attached.backbone, attached.depths)  # So that it refuses before training.
        self.flops = FlopsModel(attached)
        [self.stage] = plan_stages(attached, request.training)
        train, design = self.roles.rows["train"], self.roles.rows["design"]
        settings = start_stage(self.stage, attached, train, request.training, request.seed)
        super().__init__(attached, train, design, settings, request.seed)
        if not self.stage.trains_backbone:
            self.dealing = "split"
        if self.stage.keeps_features:
            self.standardise()


class ExitModule(ExitClassifier):
    """Trains the exits of an `ExitDataModule`'s model, and logs the epoch metrics under `design/`.

    Subclass it to change the loss or the optimiser. `Certify` then writes a run that predicts.
    """

    def __init__(self, data: ExitDataModule) -> None:
        model, settings, stage = data.model, data.settings, data.stage
        rate = backbone_lr(stage, settings, model.settings.pretrained, settings.head_lr)
        super().__init__(model, stage.exit_weights, settings, rate, data.seed)
        self.data = data
        self.saver = MemorySaver(model.backbone, settings)
        self.fitted_rows = fitted_fingerprint(data.train, data.design, model.n_labels)
        if not stage.trains_backbone:
            model.backbone.eval()

    def configure_callbacks(self) -> list[Callback]:
        data = self.data
        return [epoch_metrics(data.stage, data, data.flops, data.request.method), self.saver]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["fitted_rows"] = self.fitted_rows

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("fitted_rows") != self.fitted_rows:
            raise EexitError(
                "This checkpoint was trained on other train and design rows, so it may have seen today's "
                "calibration rows. Give the data and the options that it was trained with."
            )

    def check_ready(self, trainer: Trainer, trainers: Trainers) -> None:
        """Refuse, before training, what would fail or void the certificate after it."""
        data = self.data
        if trainer.datamodule is not data:  # type: ignore[attr-defined]
            raise EexitError(
                "An ExitModule is certified only if it trains on its own rows: trainer.fit(module, data)."
            )
        check_training(trainer)
        if data.stage.lora and not lora_layers(data.model.backbone):
            raise EexitError("Certify has merged this model's adapters. To train again, make new modules.")
        distributed.check_same(lambda: [rows.keys.tolist() for rows in data.roles.rows.values()], "rows")
        TrainedFit.check(data.request, trainers)

    def certify(self, trainers: Trainers) -> Run:
        """Merge any adapters, and finish as `eexit.fit` does."""
        data = self.data
        if data.stage.lora:
            merge_lora(data.model.backbone)
        return run_fit(
            trainers, lambda: TrainedFit(data.request, trainers, data.model, data.roles, data.scope), "fit"
        )


class TrainedFit(ClassifierFit):
    def train(self, stage: Stage) -> None:
        """The user's Trainer has done it."""
