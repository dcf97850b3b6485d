"""`eexit fit`."""

import re
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from eexit.cli.parsing import ENGINES_HELP, Parser, given_option, with_recipes
from eexit.data.settings import DataSettings
from eexit.distributed import has_process_group
from eexit.errors import EexitError
from eexit.generation.settings import GenerationSettings
from eexit.methods.settings import MethodSettings
from eexit.models import ModelSettings
from eexit.pipeline.fit import TASKS, fit
from eexit.run.folder import Run
from eexit.tasks import EXAMPLES, task_of
from eexit.training.launchers import explained_faults, tied_to_launcher
from eexit.training.settings import LanguageTrainingSettings, TrainingSettings
from eexit.training.trainers import TRAINER_DEFAULTS, as_list, quiet_lightning

CLASSIFICATION, LANGUAGE = TASKS
TASK_HELP = "Each task has some options of its own: see `eexit fit --task language_model --help`."


class FitParser(Parser, LightningArgumentParser):
    pass


class FitCLI(LightningCLI):
    """Parses the options. The module and its Trainer are built later, once for each stage."""

    def __init__(self, args: list[str]) -> None:
        args = [re.sub(r"^--on_error(?==|$)", "--data.on_error", arg) for arg in with_recipes(args)]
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
                parser_kwargs={"prog": "eexit fit", "description": "Train, calibrate, certify and test."},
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


def fit_command(args: list[str]) -> None:
    cli = FitCLI(args)
    # Lightning's progress bar writes to standard output.
    with redirect_stdout(sys.stderr), tied_to_launcher(), explained_faults():
        run = cli.run()
        if not has_process_group() or torch.distributed.get_rank() == 0:
            print(run)
