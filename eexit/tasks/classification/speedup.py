"""A fit whose exits learn the answers of the checkpoint's own classifier, so that its rows need no labels."""

import logging
from dataclasses import replace

import torch

from eexit import distributed
from eexit.bounds.results import Complexity
from eexit.config import cache_root
from eexit.conformal.outputs import ExitOutputs
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import HELD_OUT
from eexit.data.rows import LabelledRows, Roles
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import probe_inputs
from eexit.methods.agreement import class_numbers
from eexit.methods.search import design_method
from eexit.methods.settings import ScheduleSettings
from eexit.models.backbone import Backbone, ModelSettings
from eexit.models.flops import FlopsModel, with_latency
from eexit.models.model import MultiExitModel
from eexit.models.outputs import exit_outputs
from eexit.run.certificate import Scope
from eexit.tasks import Request
from eexit.tasks.classification.first_pass import asked_passes, has_asked_pass
from eexit.tasks.classification.fit import ClassifierFit
from eexit.tasks.classification.reference import reference_name, with_answers, with_reference
from eexit.tasks.scope import main_rows
from eexit.training.settings import Stage
from eexit.training.stages import Training
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

ROWS_AT_ONCE = 256


class SpeedupFit(ClassifierFit):
    """Trains one set of heads for each pooling that is offered, and keeps the best on the design role.

    The backbone runs once on the train rows, however many sets there are. `model` has fixed pooling.
    """

    def __init__(
        self, request: Request, trainers: Trainers, model: MultiExitModel, roles: Roles, scope: Scope
    ) -> None:
        check_request(request, roles)
        name = reference_name(request.model.backbone or "your model", request.model.max_length)
        scope = scope.model_copy(update={"reference": name})
        super().__init__(request, trainers, model, roles, scope)
        self.plain = self.job
        self.offers = self.offered()
        weights = self.stages[0].exit_weights
        self.stages = [Stage(pooling, weights, trains_backbone=False) for pooling in self.offers]
        self.estimates: dict[str, float] = {}

    @classmethod
    def first_model(cls, request: Request, backbone: Backbone) -> ModelSettings:
        """By default there is an exit on the embeddings too, unless a first pass may take its place."""
        exits = request.model.exits
        if not exits:
            exits = backbone.default_exits()
            exits = exits if asked_passes(request, backbone, exits) else [0, *exits]
        return replace(request.model, exits=exits, pooling="fixed")

    def offered(self) -> dict[str, Training]:
        """The training of each kind of pooling that is to be tried."""
        pooling, model = self.request.model.pooling, self.model
        if pooling == "fixed" or (pooling == "auto" and not has_tokens(model)):
            return {"fixed": self.job}
        settings = replace(model.settings, pooling="tokens" if pooling == "auto" else pooling)
        attending = MultiExitModel(model.backbone, settings, model.n_labels, model.kind)
        job = replace(self.job, model=attending, flops=FlopsModel(attending))
        if pooling != "auto":
            return {pooling: job}
        return {"fixed": self.job} | ({"tokens": job} if job.tokens_fit else {})

    def train(self, stage: Stage) -> None:
        if self.features is None:
            self.run_backbone()
        job = self.offers[stage.name]
        logger.info("Training heads with %s pooling.", stage.name)
        job.run(stage, self.features if job.tokens_fit or not job.model.attention else None)

    def run_backbone(self) -> None:
        """Fill the cache, and label the train and design rows by the kept head."""
        job = next((job for job in self.offers.values() if job.tokens_fit), self.plain)
        cache = job.fill_cache(cache_root(self.request.cache), self.scratch)
        assert cache is not None
        head, width = self.model.heads[-1], self.model.fixed_widths[-1]

        def answered(rows: LabelledRows) -> LabelledRows:
            with torch.no_grad():
                logits = [head(cache(keys)[:, -width:]) for keys in rows.keys.split(ROWS_AT_ONCE)]
            return with_answers(rows, torch.cat(logits))

        train, design = answered(job.train), answered(job.design)
        self.offers = {name: replace(each, train=train, design=design) for name, each in self.offers.items()}
        self.features = cache

    def choose(self) -> ExitOutputs:
        """Keep the heads that are cheapest on the design role, and give their outputs there."""
        method, size = self.request.method, self.request.training.eval_batch_size
        if has_asked_pass(self.request.model):  # The schedule counts that pass, which is not there yet.
            method = replace(method, schedule=ScheduleSettings())
        n_calibration, found = len(main_rows(self.roles.rows["calibration"])), {}
        for pooling, job in self.offers.items():
            model = job.model.to(self.trainers.device)
            design = exit_outputs(
                model, job.design, "design", size, None if model.attention else self.features, job.flops
            )
            design = replace(design, label_names=self.roles.label_names)
            found[pooling] = with_latency(design, model, job.design.inputs) if method.needs_timing else design
            designed = design_method(method, found[pooling], design.n_exits, n_calibration)
            self.estimates[pooling] = designed.search["estimates"][0]["cost"]
        self.estimates = distributed.gather(self.estimates)[0]  # Each process has timings of its own.
        self.choices |= {"heads": self.estimates} if len(self.estimates) > 1 else {}
        best = min(self.estimates, key=self.estimates.__getitem__)
        self.job, self.model = self.offers[best], self.offers[best].model
        return found[best]

    def role_outputs(self) -> dict[str, ExitOutputs]:
        outputs, size = (
            {"design": self.choose_first_pass(self.choose())},
            self.request.training.eval_batch_size,
        )
        self.features = None
        held_out = {role: with_reference(self.model, self.roles.rows[role], role, size) for role in HELD_OUT}
        self.roles = replace(self.roles, rows=self.roles.rows | held_out)
        return outputs | {role: self.outputs_of(rows, role) for role, rows in held_out.items()}

    def complexity(self) -> Complexity:
        """No bound on the error is issued, so none of its terms is needed."""
        return Complexity()


def has_tokens(model: MultiExitModel) -> bool:
    with evaluating(model), serving(model.device):
        return model.backbone.embed(model.on_device(probe_inputs(model.kind)[:1])).values.ndim == 3


def check_request(request: Request, roles: Roles) -> None:
    """Refuse, before any training, what cannot follow the checkpoint's own classifier."""
    if request.training.regime not in (None, "frozen"):
        raise EexitError(
            f"--training.regime {request.training.regime} would change the model that the run is to follow. "
            "Leave it out."
        )
    class_numbers(request.method.classes, roles.label_names)
    calibration = roles.rows["calibration"]
    if request.method.max_accuracy_loss is not None and (calibration.labels == UNSEEN).all():
        raise EexitError(
            f"--max_accuracy_loss needs rows with the model's labels, and {calibration.origin} has "
            "none. Set --data.label_column, or ask for --agreement."
        )
