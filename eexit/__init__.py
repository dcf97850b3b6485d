"""Multi-exit models with certified prediction sets.

Names are imported on first use, so that predicting never loads the training libraries. Type checkers and
editors read the same names below.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from eexit.errors import naming_full_install

__version__ = "0.1.0"

# Otherwise ONNX Runtime reports its use to Microsoft, from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from eexit.bench import BenchSettings as BenchSettings
    from eexit.bench.job import benchmark as benchmark
    from eexit.data.settings import DataSettings as DataSettings
    from eexit.errors import EexitError as EexitError
    from eexit.generation.generator import Generation as Generation
    from eexit.generation.settings import GenerationCalibration as GenerationCalibration
    from eexit.generation.settings import GenerationSettings as GenerationSettings
    from eexit.methods import register_method as register_method
    from eexit.methods.base import Rule as Rule
    from eexit.methods.method import Method as Method
    from eexit.methods.settings import MethodSettings as MethodSettings
    from eexit.models.backbone import Backbone as Backbone
    from eexit.models.backbone import Hidden as Hidden
    from eexit.models.backbone import ModelSettings as ModelSettings
    from eexit.models.backbone import PreparedBackbone as PreparedBackbone
    from eexit.pac_bayes.job import BoundSettings as BoundSettings
    from eexit.pac_bayes.job import bound as bound
    from eexit.pipeline.callback import Certify as Certify
    from eexit.pipeline.certify import certify_logits as certify_logits
    from eexit.pipeline.certify import recalibrate as recalibrate
    from eexit.pipeline.engines import add_engines as add_engines
    from eexit.pipeline.engines import export as export
    from eexit.pipeline.evaluate import evaluate as evaluate
    from eexit.pipeline.fit import fit as fit
    from eexit.pipeline.fit import fit_language_model as fit_language_model
    from eexit.pipeline.fit import speedup as speedup
    from eexit.pipeline.own_trainer import ExitDataModule as ExitDataModule
    from eexit.pipeline.own_trainer import ExitModule as ExitModule
    from eexit.preprocessing import ImageSpec as ImageSpec
    from eexit.preprocessing import TextPreprocessor as TextPreprocessor
    from eexit.preprocessing import TextSpec as TextSpec
    from eexit.records import Claim as Claim
    from eexit.records import Metrics as Metrics
    from eexit.run.certificate import Certificate as Certificate
    from eexit.run.folder import Run as Run
    from eexit.run.folder import open_run as open_run
    from eexit.run.sharing import push as push
    from eexit.serving.engines.choice import register_engine as register_engine
    from eexit.serving.engines.eager import EagerEngine as EagerEngine
    from eexit.serving.predictor import Predictor as Predictor
    from eexit.serving.predictor import load as load
    from eexit.serving.rows import Prediction as Prediction
    from eexit.study.runner import run_study as run_study
    from eexit.tasks.language.serving import LanguageModel as LanguageModel
    from eexit.training.settings import LanguageTrainingSettings as LanguageTrainingSettings
    from eexit.training.settings import TrainingSettings as TrainingSettings

HOMES = {
    "Backbone": "eexit.models.backbone",
    "BenchSettings": "eexit.bench",
    "BoundSettings": "eexit.pac_bayes.job",
    "Certificate": "eexit.run.certificate",
    "Certify": "eexit.pipeline.callback",
    "Claim": "eexit.records",
    "DataSettings": "eexit.data.settings",
    "EagerEngine": "eexit.serving.engines.eager",
    "EexitError": "eexit.errors",
    "ExitDataModule": "eexit.pipeline.own_trainer",
    "ExitModule": "eexit.pipeline.own_trainer",
    "Generation": "eexit.generation.generator",
    "GenerationCalibration": "eexit.generation.settings",
    "GenerationSettings": "eexit.generation.settings",
    "Hidden": "eexit.models.backbone",
    "ImageSpec": "eexit.preprocessing",
    "LanguageModel": "eexit.tasks.language.serving",
    "LanguageTrainingSettings": "eexit.training.settings",
    "Method": "eexit.methods.method",
    "MethodSettings": "eexit.methods.settings",
    "Metrics": "eexit.records",
    "ModelSettings": "eexit.models.backbone",
    "Prediction": "eexit.serving.rows",
    "Predictor": "eexit.serving.predictor",
    "PreparedBackbone": "eexit.models.backbone",
    "Rule": "eexit.methods.base",
    "Run": "eexit.run.folder",
    "TextPreprocessor": "eexit.preprocessing",
    "TextSpec": "eexit.preprocessing",
    "TrainingSettings": "eexit.training.settings",
    "add_engines": "eexit.pipeline.engines",
    "benchmark": "eexit.bench.job",
    "bound": "eexit.pac_bayes.job",
    "certify_logits": "eexit.pipeline.certify",
    "evaluate": "eexit.pipeline.evaluate",
    "export": "eexit.pipeline.engines",
    "fit": "eexit.pipeline.fit",
    "fit_language_model": "eexit.pipeline.fit",
    "load": "eexit.serving.predictor",
    "open_run": "eexit.run.folder",
    "push": "eexit.run.sharing",
    "recalibrate": "eexit.pipeline.certify",
    "register_engine": "eexit.serving.engines.choice",
    "register_method": "eexit.methods",
    "run_study": "eexit.study.runner",
    "speedup": "eexit.pipeline.fit",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.
    __all__ = list(HOMES)

    def __getattr__(name: str) -> Any:
        if name not in HOMES:
            raise AttributeError(f"module 'eexit' has no attribute {name!r}")
        with naming_full_install(f"eexit.{name}"):
            return getattr(importlib.import_module(HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*HOMES, "__version__"]
