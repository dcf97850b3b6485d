"""`eexit fit` and `eexit speedup`."""

import re
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import ClassVar

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from eexit.cli.parsing import ENGINES_HELP, FLAGS, Parser, given_option, with_recipes
from eexit.data.settings import DataSettings
from eexit.distributed import has_process_group
from eexit.errors import EexitError
from eexit.generation.settings import GenerationSettings
from eexit.methods.settings import MethodSettings
from eexit.models import ModelSettings
from eexit.pipeline.fit import DEFAULT_AGREEMENT, SPEEDUP_TRAINER, TASKS, fit
from eexit.run.folder import Run
from eexit.tasks import EXAMPLES, task_of
from eexit.training.launchers import explained_faults, tied_to_launcher
from eexit.training.settings import LanguageTrainingSettings, TrainingSettings
from eexit.training.trainers import TRAINER_DEFAULTS, as_list, quiet_lightning

CLASSIFICATION, LANGUAGE = TASKS
SPEEDUP_USAGE = "eexit speedup MODEL DATA --agreement 0.99 --out RUN"
TASK_HELP = "Each task has some options of its own: see `eexit fit --task language_model --help-all`."


RECORDED = {"regime", "eval_batch_size", "head_epochs", "freeze_batch_norm", "workers"}
"""Training options that a run's config.yaml always has, and that a config written by hand hardly would."""


def as_recorded(args: list[str]) -> list[str]:
    """A run of format 1 did not solve its heads. Its config.yaml cannot say so, and must repeat the run."""
    found: list[str] = []
    for previous, arg in zip(["", *args], args, strict=False):
        found.append(arg)
        if previous in FLAGS and Path(arg).is_file():
            training = yaml.load(Path(arg).read_bytes(), yaml.BaseLoader).get("training")
            if isinstance(training, dict) and training.keys() >= RECORDED and "solve_heads" not in training:
                found.append("--training.solve_heads=false")
    return found


class FitParser(Parser, LightningArgumentParser):
    pass


class FitCLI(LightningCLI):
    """Parses the options. The module and its Trainer are built later, once for each stage."""

    described: ClassVar[dict[str, str]] = {
        "prog": "eexit fit",
        "description": "Train, calibrate, certify and test.",
    }

    def __init__(self, args: list[str]) -> None:
        args = [
            re.sub(r"^--on_error(?==|$)", "--data.on_error", arg) for arg in as_recorded(with_recipes(args))
        ]
        args = ["--training.details=true" if arg == "--details" else arg for arg in args]
        self.task = LANGUAGE if given_option(args, "task") == LANGUAGE else CLASSIFICATION
        with warnings.catch_warnings(), quiet_lightning():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            super().__init__(
                args=args,
                run=False,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_class=FitParser,
                parser_kwargs=dict(self.described),
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--out", type=str | None, help="The run folder. An unfinished run in it is resumed."
        )
        parser.add_argument(
            "--task", choices=(CLASSIFICATION, LANGUAGE), default=CLASSIFICATION, help=TASK_HELP
        )
        parser.add_argument("--examples", type=int, default=EXAMPLES, help="Test rows shown in report.html.")
        parser.add_class_arguments(MethodSettings, as_group=False)
        parser.add_class_arguments(DataSettings, "data")
        parser.add_class_arguments(ModelSettings, "model")
        if self.task == LANGUAGE:
            parser.add_class_arguments(LanguageTrainingSettings, "training")
            parser.add_class_arguments(GenerationSettings, "generation")
        else:
            parser.add_argument("--cache", type=str | None, help="Where frozen features are kept.")
            parser.add_argument("--engines", type=list[str], default=[], help=ENGINES_HELP)
            parser.add_argument(
                "--cpu_threshold", type=bool, default=True, help="On a GPU, also calibrate on the CPU."
            )
            parser.add_class_arguments(TrainingSettings, "training")
        parser.add_lightning_class_args(Trainer, "trainer")
        defaults = TRAINER_DEFAULTS | dict(task_of(TASKS[self.task]).trainer_defaults)
        parser.set_defaults({f"trainer.{name}": value for name, value in defaults.items()})

    def _set_seed(self) -> None:
        """`fit` checks and applies the seed. Only "true", for a random one, is left to Lightning."""
        if self.config.seed_everything is True:
            super()._set_seed()

    def before_instantiate_classes(self) -> None:
        if not self.config.out:
            raise EexitError("--out is required: the folder to write the run to.")
        if self.config.task != self.task:  # A pipe can be read only once, so it was not searched.
            raise EexitError(f"Give --task {self.config.task} on the command line too.")
        self.recorded = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        del self.recorded["out"]
        for logger in as_list(self.config.trainer.logger):
            if logger.init_args.get("save_dir") == ".":
                logger.init_args.save_dir = self.config.out

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate(self.config)

    def run(self) -> Run:
        options = self.config_init
        method = MethodSettings(**{field.name: options[field.name] for field in fields(MethodSettings)})
        language = self.task == LANGUAGE
        names = ("generation",) if language else ("cache", "engines", "cpu_threshold")
        own = {name: options[name] for name in names}
        return fit(
            Path(options.out),
            options.data,
            options.model,
            options.training,
            method,
            task=options.task,
            trainer=vars(options.trainer),
            seed=int(options.seed_everything),
            examples=options.examples,
            config=self.recorded,
            **own,
        )


class SpeedupCLI(FitCLI):
    """The options of `fit`, with the model and the data first, and defaults for following that model."""

    described: ClassVar[dict[str, str]] = {
        "prog": "eexit speedup",
        "description": f"{SPEEDUP_USAGE}. Add exits to a classifier, and certify that they give its labels.",
    }

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        parser.add_argument("MODEL", nargs="?", help="A trained classifier: a hub name or a folder.")
        parser.add_argument("DATA", nargs="?", help="A file or folder of inputs, with or without labels.")
        trainer = {f"trainer.{name}": value for name, value in SPEEDUP_TRAINER.items()}
        parser.set_defaults({"model.pooling": "auto", "model.keep_head": True} | trainer)

    def before_instantiate_classes(self) -> None:
        config = self.config
        config.model.backbone = config.pop("MODEL") or config.model.backbone
        config.data.path = config.pop("DATA") or config.data.path
        if not config.model.backbone or not (config.data.path or config.data.train):
            raise EexitError(f"Give a model and some inputs: {SPEEDUP_USAGE}.")
        if config.max_error is not None or self.task == LANGUAGE:
            raise EexitError("This command follows a classifier. For --max_error or --task, use `eexit fit`.")
        if config.agreement is None and config.max_accuracy_loss is None:
            config.agreement = DEFAULT_AGREEMENT
        super().before_instantiate_classes()


def fit_command(args: list[str]) -> None:
    run_and_print(FitCLI(args))


def speedup_command(args: list[str]) -> None:
    run_and_print(SpeedupCLI(args))


def run_and_print(cli: FitCLI) -> None:
    # Lightning's progress bar writes to standard output.
    with redirect_stdout(sys.stderr), tied_to_launcher(), explained_faults():
        run = cli.run()
        if not has_process_group() or torch.distributed.get_rank() == 0:
            print(run.summary(cli.config.training.details))
