"""A classifier's side of a fit, and what the theorems of arXiv 2604.15764 need to know of its heads."""

import logging
import math
import shutil
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from eexit import distributed
from eexit.bounds.published import gaussian_kl, layer_rademacher
from eexit.bounds.results import Complexity
from eexit.config import cache_root
from eexit.conformal.outputs import ExitOutputs, path_depths
from eexit.data.repeats import FITTED, HELD_OUT, seen_in
from eexit.data.roles import describe_roles, load_roles
from eexit.data.rows import LabelledRows, Roles
from eexit.devices import evaluating, serving
from eexit.files import fingerprint_value
from eexit.methods import method_type
from eexit.methods.search import check_method
from eexit.methods.settings import MethodSettings
from eexit.models.adapters import load_backbone
from eexit.models.backbone import Backbone, ModelSettings
from eexit.models.flops import FlopsModel, with_latency
from eexit.models.model import MultiExitModel
from eexit.models.outputs import exit_outputs, report_truncated
from eexit.models.storage import weights_fingerprint
from eexit.run.certificate import CHECKPOINTS, Scope
from eexit.run.folder import RowHashes
from eexit.run.models import save_model
from eexit.serving.engines.eager import EagerEngine
from eexit.tasks import Evidence, Fit, Request
from eexit.tasks.classification.engines import announce_cpu_pass, check_engines, engine_outputs, plan_engines
from eexit.tasks.classification.first_pass import Offer, asked_passes, has_asked_pass, with_first_pass
from eexit.tasks.classification.out_of_scope import add_detectors, strange_halves, with_examples
from eexit.tasks.classification.reference import time_rule
from eexit.tasks.classification.rows import clusters_of
from eexit.tasks.scope import keep_apart, main_rows
from eexit.training.features import FeatureCache
from eexit.training.settings import Stage, plan_stages
from eexit.training.stages import Training
from eexit.training.trainers import Trainers

logger = logging.getLogger("eexit")

SAMPLE_ROWS = 256


def head_complexity(
    model: MultiExitModel, train: LabelledRows, cache: FeatureCache | None, batch_size: int
) -> Complexity:
    """The Rademacher estimate falls as the root of the rows, so a sample's is scaled to the whole role."""
    with evaluating(model), serving(model.device):
        features = sample_features(model, train, cache, batch_size)
        parts, scale = features.split(model.heads.widths, dim=1), math.sqrt(len(features) / len(train))
        rademacher = [scale * output_rademacher(*pair) for pair in zip(model.heads, parts, strict=True)]
        kls = [head_kl(head) for head in model.heads]
    return Complexity(kls, rademacher, model.backbone.token_width or model.heads.widths[-1])


def sample_features(
    model: MultiExitModel, train: LabelledRows, cache: FeatureCache | None, batch_size: int
) -> Tensor:
    """The role is already in random order."""
    if cache is not None:
        return cache(train.keys[:SAMPLE_ROWS]).to(model.device)
    batches = torch.arange(min(SAMPLE_ROWS, len(train))).split(batch_size)
    return torch.cat(
        [model.features(model.on_device([train.inputs[row] for row in rows.tolist()])) for rows in batches]
    )


def output_rademacher(head: nn.Module, features: Tensor) -> float:
    """Of the head's output layer, with the layers before it taken as fixed."""
    *layers, output = head.children()
    assert isinstance(output, nn.Linear)
    return layer_rademacher(nn.Sequential(*layers)(features).cpu(), output.weight.cpu(), output.bias.cpu())


def head_kl(head: nn.Module) -> float:
    """At the paper's variances, from a prior centred on zero."""
    weights = nn.utils.parameters_to_vector(head.parameters())
    return gaussian_kl(float(weights.square().sum()), len(weights))


MEASURED_TRAIN_ROWS = 10_000
UNCACHED_TRAIN_ROWS = 1_000


class ClassifierFit(Fit):
    """Trains a model's heads on these roles.

    `train_sample` is how many train rows are measured afterwards.
    """

    model: MultiExitModel

    def __init__(
        self,
        request: Request,
        trainers: Trainers,
        model: MultiExitModel,
        roles: Roles,
        scope: Scope | None = None,
        train_sample: int | None = None,
    ) -> None:
        self.request = request
        self.trainers = trainers
        self.model = model
        self.roles = roles
        self.scope = scope or Scope()
        self.train_sample = train_sample
        self.planned = plan_engines(request.engines or (), trainers.device, request.cpu_threshold)
        self.tests_scope = method_type(request.method.method).tests_scope(request.method)
        check_engines(self.planned, self.tests_scope)
        self.strange = strange_halves(request.data, roles.columns, self.tests_scope, model, roles.rows)
        self.stages = plan_stages(model, request.training)
        self.merged_counts = asked_passes(request, model.backbone, model.depths)
        self.choices: dict[str, Any] = {}
        """What the fit itself chose on the design role."""
        train, design = roles.rows["train"], roles.rows["design"]
        self.job = Training(
            model, FlopsModel(model), train, design, request.training, request.method, trainers, request.seed
        )
        self.features: FeatureCache | None = None
        self.scratch = trainers.folder / CHECKPOINTS / "features"
        """For a fine-tuned backbone's features, which serve this run alone."""
        announce_cpu_pass(self.planned, model, roles.rows["calibration"])

    @classmethod
    def on_data(cls, request: Request, trainers: Trainers) -> Self:
        cls.check(request, trainers)
        request, model, roles, scope = cls.attach(request)
        return cls(request, trainers, model, roles, scope)

    @staticmethod
    def check(request: Request, trainers: Trainers) -> None:
        """Refuse an engine that cannot run here."""
        plan_engines(request.engines or (), trainers.device)

    @classmethod
    def attach(cls, request: Request) -> tuple[Request, MultiExitModel, Roles, Scope]:
        """Deal the request's data, attach new heads, and keep apart the inputs that the model sees as one."""
        method, backbone, classes = request.method, request.backbone, tuple[str, ...]()
        if method.follows_model:
            request = replace(request, model=request.model.updated(keep_head=True))
        if request.model.keep_head:  # Its labels are those that the data's are matched to.
            backbone = backbone or load_backbone(request.model)
            classes = backbone.trained_labels
        dealt = load_roles(request.data, classes, needs_labels=not method.follows_model)
        logger.info("%s", describe_roles(dealt))
        distributed.check_same(lambda: [rows.keys.tolist() for rows in dealt.rows.values()], "rows")
        method.check_rows(len(dealt.rows["calibration"]))
        torch.manual_seed(request.seed)
        backbone = backbone or load_backbone(request.model)
        model = MultiExitModel(
            backbone, cls.first_model(request, backbone), len(dealt.label_names), dealt.columns.kind
        )
        roles, scope = keep_apart(dealt, model, request.data, method)
        if roles.label_names != dealt.label_names:
            model = MultiExitModel(backbone, request.model, len(roles.label_names), roles.columns.kind)
        check_fits(method, model, roles)
        for role in FITTED:
            report_truncated(model.count_truncated(roles.rows[role].inputs), role)
        return request, model, roles, scope

    @classmethod
    def first_model(cls, request: Request, backbone: Backbone) -> ModelSettings:
        """The settings of the model that is attached before any training."""
        return request.model

    def identity(self) -> dict[str, Any]:
        return {
            "set of train and design rows": fitted_fingerprint(
                self.job.train, self.job.design, self.model.n_labels
            ),
            "backbone": weights_fingerprint(self.model.backbone),
        }

    def options(self) -> dict[str, Any]:
        request = self.request
        return {
            "cache": request.cache,
            "engines": list(request.engines or ()),
            "cpu_threshold": request.cpu_threshold,
        }

    def train(self, stage: Stage) -> None:
        root = cache_root(self.request.cache) if self.frozen_backbone else self.scratch
        cache = None if stage.trains_backbone else self.job.fill_cache(root, self.scratch)
        self.job.run(stage, cache)
        self.features = None if self.model.attention else cache

    def outputs_of(self, rows: LabelledRows, name: str) -> ExitOutputs:
        """The final model's logits, from cached features where there are any."""
        settings, model = self.request.training, self.model.to(self.trainers.device)
        if self.features is not None and name != "design":
            self.features.fill(model, rows, name, settings.eval_batch_size)
        return exit_outputs(
            model,
            rows,
            name,
            settings.eval_batch_size,
            self.features,
            self.job.flops,
            workers=settings.workers,
        )

    def measured_train_rows(self) -> LabelledRows:
        """The train error is only reported, so a sample will do, unless these rows choose the threshold."""
        train, method = self.roles.rows["train"], self.request.method
        cached = self.features and not self.model.first_pass
        size = self.train_sample or (MEASURED_TRAIN_ROWS if cached else UNCACHED_TRAIN_ROWS)
        return (
            train
            if method_type(method.method).needs_train(method)
            else train.select(torch.arange(len(train)) < size)
        )

    def role_outputs(self) -> dict[str, ExitOutputs]:
        rows = self.roles.rows
        design = self.outputs_of(rows["design"], "design")
        if self.request.method.needs_timing and self.trainers.is_main:
            design = with_latency(design, self.model, rows["design"].inputs)
        outputs = {"design": self.choose_first_pass(design)}
        outputs |= {role: self.outputs_of(rows[role], role) for role in HELD_OUT}
        return outputs | {"train": self.outputs_of(self.measured_train_rows(), "train")}

    def choose_first_pass(self, design: ExitOutputs) -> ExitOutputs:
        """Give the model any first pass that is asked for or pays, and give its design outputs."""
        if not self.merged_counts:
            return design
        rows, plain = self.roles.rows, Offer(self.model, replace(design, label_names=self.roles.label_names))
        best, record = with_first_pass(
            plain,
            self.merged_counts,
            rows["design"].inputs,
            self.request,
            len(main_rows(rows["calibration"])),
        )
        self.model = best.model
        self.job = replace(self.job, flops=FlopsModel(best.model))
        self.choices |= record
        return best.design

    def complexity(self) -> Complexity:
        """The theorems give each exit a head of its own, which a first pass lacks."""
        if self.model.first_pass:
            return Complexity()
        batch_size = self.request.training.eval_batch_size
        return head_complexity(self.model, self.roles.rows["train"], self.features, batch_size)

    def score(self) -> Evidence | None:
        batch_size = self.request.training.eval_batch_size
        fitting, measuring = self.strange
        if self.tests_scope:
            train = self.roles.rows["train"]
            add_detectors(self.model.to(self.trainers.device), train, fitting, batch_size, self.features)
        outputs = self.role_outputs()
        rows = self.roles.rows  # A fit that follows a model has just given them its answers as labels.
        strange = self.outputs_of(measuring, "strange") if measuring else None
        engines = engine_outputs(self.model, self.planned, rows, batch_size, self.job.flops)
        if not self.trainers.is_main:
            return None
        complexity = self.complexity()
        shutil.rmtree(self.scratch, ignore_errors=True)
        seen = {
            role: seen_in(main_rows(each))
            for role, each in rows.items()
            if role != "test" and each.seen is not None
        }
        clusters = clusters_of(*(rows[role] for role in FITTED if self.scope.cluster_column))
        return Evidence(
            kind="classifier",
            outputs=outputs,
            label_names=self.roles.label_names,
            arithmetic=EagerEngine.arithmetic(self.trainers.device),
            scope=self.scope,
            known_rows=RowHashes({"train": rows["train"].keys}, with_examples(seen, fitting), clusters),
            engines=engines,
            complexity=complexity,
            frozen_backbone=self.frozen_backbone,
            test_inputs=main_rows(rows["test"]).inputs,
            time_rule=partial(time_rule, self.model, main_rows(rows["test"]).inputs),
            strange=strange,
            choices=self.choices,
            save_model=partial(save_model, model=self.model, columns=self.roles.columns),
        )


def fitted_fingerprint(train: LabelledRows, design: LabelledRows, n_labels: int) -> str:
    return fingerprint_value(
        [[(role.keys.tolist(), role.labels.tolist()) for role in (train, design)], n_labels]
    )


def check_fits(method: MethodSettings, model: MultiExitModel, roles: Roles) -> None:
    """Refuse, before any training, a method that cannot work with these exits and roles."""
    has_pass = has_asked_pass(model.settings)
    depths = path_depths(model.depths) if has_pass else model.depths
    sizes = (len(depths), len(roles.rows["design"]), len(main_rows(roles.rows["calibration"])))
    check_method(method, *sizes, roles.columns.group is not None, depths, has_pass)
