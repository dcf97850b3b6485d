"""The whole job: data, roles, training, design, calibration, certificate, test."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Trainer

from eexit.config import refuse_unknown, with_options
from eexit.data.frames import as_frame, is_frame
from eexit.data.settings import Data, DataSettings, as_data
from eexit.errors import EexitError
from eexit.files import plain
from eexit.generation.settings import GenerationSettings
from eexit.methods import method_type
from eexit.methods.settings import PROMISES, MethodSettings, as_method
from eexit.models.adapters.loaded import check_same_classifier, checkpoint_of
from eexit.models.backbone import Backbone, ModelSettings
from eexit.pipeline.certify import assess, write_run
from eexit.run import KINDS, KindName
from eexit.run.folder import Command, Run
from eexit.run.writing import check_out, write_origin
from eexit.tasks import EXAMPLES, Evidence, Fit, Request, task_of
from eexit.training.settings import TrainingSettings
from eexit.training.tracking import publish, start_tracking
from eexit.training.trainers import Trainers

TaskName = Literal["classification", "language_model"]
TASKS: dict[str, KindName] = {"classification": "classifier", "language_model": "language_model"}
SCHEDULE_OPTIONS = ("max_epochs", "max_steps", "accumulate_grad_batches")
SPEED_OPTIONS = ("workers", "compile", "eval_batch_size", "gradient_checkpointing", "details")
"""The training options that may change when a run resumes, since they do not change what is trained."""


def fit(
    out: str | os.PathLike[str],
    data: Data,
    model: Any = None,
    training: TrainingSettings | Mapping[str, Any] | None = None,
    method: MethodSettings | Mapping[str, Any] | str | None = None,
    *,
    task: TaskName = "classification",
    tokenizer: Any = None,
    backbone: Backbone | None = None,
    generation: GenerationSettings | Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    seed: int = 0,
    cache: str | Path | None = None,
    engines: Sequence[str] = (),
    cpu_threshold: bool = True,
    examples: int = EXAMPLES,
    config: dict[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Train, certify and test, resuming if `out` holds this job unfinished. Every process gets the run.

    Args:
        out: The run folder.
        data: A path, a DataFrame, a Dataset, a DatasetDict, or a `DataSettings`.
        model: A hub name, a folder, a loaded transformers or timm model, a `Backbone`, or a `ModelSettings`.
        training: The regime and the optimiser.
        method: What to certify: a method's name, or its `MethodSettings`.
        task: classification, or language_model for next-token exits.
        tokenizer: For a loaded transformers model, its tokenizer or image processor; by default the one that
            lies where the model was loaded from. For a named model, the hub name or folder that has it.
        backbone: A backbone of your own, in place of `model.backbone`.
        generation: For a language model, how generation is prepared, and what is certified of it.
        trainer: Arguments for Lightning's Trainer.
        seed: Seeds the weights, the batches and dropout. The roles follow `data.seed`.
        cache: Where frozen features are kept; by default $EEXIT_CACHE, or else the user's cache folder.
        engines: Those to calibrate besides eager, each with its own threshold.
        cpu_threshold: On a GPU, also calibrate on the CPU, so that the run can be served without one.
        examples: How many test rows report.html shows. With 0, the run holds none of your texts or images.
        config: What config.yaml and the loggers record; by default the plain values of these arguments.
        options: Any option of the method, the data, the model or the training, such as `alpha=0.05`,
            `label_column="intent"` or `regime="joint"`.
    """
    options.update(tokenizer=tokenizer, backbone=backbone, generation=generation, seed=seed, cache=cache)
    options.update(engines=engines, cpu_threshold=cpu_threshold, examples=examples)
    request = request_of(data, model, training, method, task=task, **options)
    own_task = task_of(TASKS[task])
    trainers = Trainers(Path(out).expanduser(), {**own_task.trainer_defaults, **(trainer or {})})
    run = run_fit(trainers, partial(own_task.start_fit, request, trainers), "fit", config)
    if trainers.is_main:
        publish(trainers.loggers, run)
    return run


def request_of(
    data: Data,
    model: Any,
    training: TrainingSettings | Mapping[str, Any] | None,
    method: MethodSettings | Mapping[str, Any] | str | None,
    *,
    task: TaskName,
    tokenizer: Any = None,
    backbone: Backbone | None = None,
    generation: GenerationSettings | Mapping[str, Any] | None = None,
    seed: int = 0,
    cache: str | Path | None = None,
    engines: Sequence[str] = (),
    cpu_threshold: bool = True,
    examples: int = EXAMPLES,
    **options: Any,
) -> Request:
    """The arguments of `fit`, checked, and sorted into their settings."""
    if task not in TASKS:
        raise EexitError(f"task must be one of {', '.join(TASKS)}; got {task!r}.")
    if isinstance(model, Backbone):
        backbone, model = model, None
    if not isinstance(backbone, Backbone | None):
        raise EexitError("`backbone` takes an eexit.Backbone. Pass a name or a loaded model as `model`.")
    KINDS[TASKS[task]].check_options(backbone=backbone, engines=engines, generation=generation)
    own_task = task_of(TASKS[task])
    is_named = isinstance(model, str | os.PathLike | ModelSettings | Mapping)
    if is_named and isinstance(tokenizer, str | os.PathLike):
        options["tokenizer"], tokenizer = tokenizer, None
    loaded = None if is_named else model
    if not isinstance(model, ModelSettings | Mapping | None):
        model = ModelSettings(checkpoint_of(model, tokenizer, cache))
    elif tokenizer is not None:
        raise EexitError("`tokenizer` is for a loaded transformers model. Leave it out.")
    if "revision" in options:
        raise EexitError(
            "`revision` could be the model's or the data's. Give it in a ModelSettings or a DataSettings."
        )
    groups = (MethodSettings, DataSettings, ModelSettings, own_task.training_settings)
    known = [name for group in groups for name in group.option_names()]
    if name := min((options.keys() - known) & inspect.signature(Trainer).parameters.keys(), default=None):
        raise EexitError(f"{name} is an argument of Lightning's Trainer. Write trainer={{{name!r}: ...}}.")
    refuse_unknown(options, known)
    request = Request(
        data=as_data(data, options, cache),
        model=with_options(ModelSettings.of(model), options),
        training=with_options(own_task.training_settings.of(training), options),
        method=as_method(method, options),
        generation=generation,
        backbone=backbone,
        seed=int(seed),
        cache=cache,
        engines=engines,
        cpu_threshold=cpu_threshold,
        examples=examples,
    )
    method_type(request.method.method)  # A mistyped one is refused before any data is read.
    if loaded is not None and (request.model.keep_head or request.method.follows_model):
        check_same_classifier(loaded, str(request.model.backbone))
    return request


SPEEDUP_TRAINER = {"max_epochs": 5}
DEFAULT_AGREEMENT = 0.99


def speedup(
    out: str | os.PathLike[str],
    data: Any,
    model: Any,
    *,
    trainer: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Add exits to a trained classifier, and certify that they give its labels. The rows need no labels.

    Args:
        out: The run folder.
        data: Inputs like those that will be served: a list of texts, pairs or images, or what `fit` takes.
        model: A trained classifier: a hub name, a folder, or a loaded transformers or timm model.
        trainer: Arguments for Lightning's Trainer.
        options: The promise, `agreement=0.99` by default or `max_accuracy_loss`, and any option of `fit`.
    """
    if isinstance(data, Iterable) and not (isinstance(data, str | Mapping) or is_frame(data)):
        data = as_frame(data)
    defaults: dict[str, Any] = {} if isinstance(model, ModelSettings | Mapping) else {"pooling": "auto"}
    method = options.get("method")
    given = (
        vars(method) if isinstance(method, MethodSettings) else method if isinstance(method, Mapping) else {}
    )
    asked = [name for name in PROMISES if options.get(name, given.get(name)) is not None]
    if not asked:
        options["agreement"] = DEFAULT_AGREEMENT
    if "max_error" in asked:
        raise EexitError("max_error needs labels. Use `fit`, with keep_head=True.")
    return fit(out, data, model, trainer=SPEEDUP_TRAINER | dict(trainer or {}), **defaults | options)


def fit_language_model(
    out: str | os.PathLike[str],
    data: Data,
    model: Any,
    training: TrainingSettings | Mapping[str, Any] | None = None,
    method: MethodSettings | Mapping[str, Any] | str | None = None,
    generation: GenerationSettings | Mapping[str, Any] | None = None,
    *,
    trainer: Mapping[str, Any] | None = None,
    seed: int = 0,
    examples: int = EXAMPLES,
    config: dict[str, Any] | None = None,
    **options: Any,
) -> Run:
    """`fit` with the task language_model: it trains and certifies next-token exits."""
    options.update(generation=generation, trainer=trainer, seed=seed, examples=examples, config=config)
    return fit(out, data, model, training, method, task="language_model", **options)


def run_fit(
    trainers: Trainers, start: Callable[[], Fit], command: Command, config: Mapping[str, Any] | None = None
) -> Run:
    """Drive one fit to a finished run, in every process. `config` adds to the record of its options."""
    folder, run = trainers.folder, None
    with trainers.running():
        check_out(folder)
        job = start()
        with trainers.writing(job.model, identity(job)):
            if trainers.is_main:
                options = recorded_options(job, config or {})
                write_origin(folder, command, options)
                start_tracking(trainers.loggers, options)
            if evidence := train_and_score(job):
                assessment = assess(folder, job.request.method, evidence, job.request.examples)
                run = write_run(assessment, evidence)
        return trainers.shared_run(run)


def train_and_score(job: Fit) -> Evidence | None:
    """Train every stage, and only then read the held-out roles."""
    for stage in job.stages:
        job.train(stage)
    return job.score()


def identity(job: Fit) -> dict[str, Any]:
    """All that a checkpoint depends on. If the roles moved, its weights may have seen calibration rows."""
    request = job.request
    groups = {
        "model": asdict(request.model) | dict.fromkeys(("backbone", "revision")),
        "training": asdict(request.training)
        | {name: getattr(TrainingSettings, name) for name in SPEED_OPTIONS},
        "trainer": {name: job.trainers.options.get(name) for name in SCHEDULE_OPTIONS},
    }
    options = {f"--{group}.{name}": value for group in groups for name, value in groups[group].items()}
    return options | {"--seed_everything": request.seed} | job.identity()


def recorded_options(job: Fit, parsed: Mapping[str, Any]) -> dict[str, Any]:
    """The options as `eexit fit --config` reads them."""
    request = job.request
    trainer = {
        name: value for name, value in job.trainers.options.items() if isinstance(value, int | float | str)
    }
    first = {
        "seed_everything": request.seed,
        "trainer": trainer,
        **asdict(request.method),
        "examples": request.examples,
    }
    groups = {"model": request.model, "training": request.training, "data": request.data.absolute()}
    return plain(
        first | dict(parsed) | job.options() | {name: asdict(group) for name, group in groups.items()}
    )
