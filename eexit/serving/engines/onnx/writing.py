"""Writing a model as ONNX stages, with a calibrated rule traced into the end of each."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from eexit.conformal.outputs import Rows
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import check_probe, probe_inputs
from eexit.methods.base import Rule, State
from eexit.methods.routing import route
from eexit.models import Hidden, MultiExitModel
from eexit.models.attach import agree, long_probe
from eexit.models.backbone import Backbone, StoredBackbone, plain_preprocessor
from eexit.models.model import FIRST_PASS_TOLERANCE
from eexit.preprocessing import Arrays, ImageSpec
from eexit.progress import progress
from eexit.run.certificate import EMBEDDING, START, TOKENIZER
from eexit.run.writing import stored_rule
from eexit.serving.engines.eager import reported
from eexit.serving.engines.onnx import OnnxEngine
from eexit.serving.engines.onnx.graphs import BATCH, LENGTHS, NEXT, STRANGENESS, Graph, OnnxBatch, run_graph
from eexit.serving.engines.onnx.int8 import in_int8
from eexit.serving.engines.onnx.tracing import Named, trace_graph

EXAMPLE_ROWS = 3


def stage(model: MultiExitModel, start: int, stop: int, last: bool, values: Named) -> Named:
    """From just after exit `start` to exit `stop`."""
    lengths = values.get(LENGTHS)
    if "hidden" not in values:
        # The adapters' `embed` reads the mask only for the lengths, which are given.
        unread = {"attention_mask": torch.ones_like(values["input_ids"])} if "input_ids" in values else {}
        values = {"hidden": model.backbone.embed(values | unread).values}
    hidden, logits = model.advance(Hidden(values["hidden"], lengths), values.get("logits"), start, stop)
    results = {"logits": logits} | ({STRANGENESS: model.strangeness(stop, hidden)} if model.detectors else {})
    return results if last else results | {"hidden": hidden.values}


def embedding(backbone: Backbone, values: Named) -> Named:
    hidden = backbone.embed({name.removeprefix(BATCH): value for name, value in values.items()})
    lengths = {} if hidden.lengths is None else {LENGTHS: hidden.lengths.long().clone()}
    return {"hidden": hidden.values.clone()} | lengths


def write_stages(
    folder: Path, model: MultiExitModel, schedule: Sequence[int], int8: bool, fallback: bool = False
) -> dict[str, Any]:
    """Write graphs that end at the logits, and return the part of the manifest that `OnnxEngine` reads.

    With `fallback`, one more stage follows the int8 ones. It starts again from the input, and runs the whole
    model in float32.
    """
    depths = model.path_depths(schedule)
    last = len(depths) - 1
    if fallback and not (int8 and schedule[-1] == last):
        raise EexitError("A float32 stage can follow only int8 stages that end at the model's last exit.")
    manifest: dict[str, Any] = write_preprocessing(folder, model)
    passes = [(in_int8(model) if int8 else model, schedule), *([(model, [last])] if fallback else [])]
    stages: list[dict[str, Any]] = []
    example = model.prepare(probe_inputs(model.kind)[1:] * EXAMPLE_ROWS)
    if not isinstance(model.backbone, StoredBackbone):
        manifest["backbone"] = type(model.backbone).__qualname__
        example = {BATCH + name: value for name, value in example.items()}
        graph, example = trace_graph(partial(embedding, model.backbone), example, model, any_shape=True)
        save(graph, folder / EMBEDDING)
    elif model.kind != "image":
        example[LENGTHS] = example.pop("attention_mask").sum(1)
    for number, (converted, exits) in enumerate(passes):
        for graph, stop in zip(trace_stages(converted, exits, example), exits, strict=True):
            name = f"stage_{len(stages) + 1:02}.onnx"
            save(graph, folder / name)
            blocks = number * depths[last] + model.path_depths(exits)[stop]
            merges = {"single_rows": True} if model.first_pass and stop == 0 else {}
            stages.append({"file": name, "blocks": blocks} | merges)
    manifest["stages"] = stages
    exits = list(passes[-1][1])
    check_logits(folder, manifest | {"stages": stages[-len(exits) :]}, model, exits, fallback or not int8)
    return manifest


def check_logits(
    folder: Path, manifest: dict[str, Any], model: MultiExitModel, exits: list[int], exact: bool
) -> None:
    """Refuse graphs that fail on other shapes than were traced, or that are `exact` and give other logits."""
    with evaluating(model), serving(model.device):
        long = long_probe(model.backbone, model.kind)
        inputs = [*probe_inputs(model.kind), *(long[0] if long else ())]
        expected = torch.cat([model(model.on_device([row])) for row in inputs]).cpu()[:, exits]
    try:
        engine = OnnxEngine(folder, manifest, backbone=model.backbone)
        found = [torch.from_numpy(engine.logits(inputs * size, size)) for size in (1, 2)]
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise EexitError(f"The ONNX graphs do not run on inputs of every shape: {cause}") from error
    merged = int(bool(model.first_pass) and exits[0] == 0)
    for logits in (each[: len(inputs)] for each in found if exact):
        if merged:
            check_probe(
                logits[:, 0], expected[:, 0], FIRST_PASS_TOLERANCE, "The first graph's", "the model's."
            )
        if not agree(logits[:, merged:], expected[:, merged:]):
            raise EexitError(
                "The ONNX graphs do not reproduce the model's logits. A stage may branch on its input's "
                "shape."
            )


def trace_stages(model: MultiExitModel, schedule: Sequence[int], values: Named) -> Iterator[onnx.ModelProto]:
    """The graphs of one pass, from an example of the first one's input."""
    lengths = {LENGTHS: values[LENGTHS]} if LENGTHS in values else {}
    for start, stop in progress(list(pairwise((-1, *schedule))), desc="export", unit="stage"):
        function = partial(stage, model, start, stop, stop == schedule[-1])
        graph, values = trace_graph(function, values | lengths, model, bool(lengths))
        values.pop(STRANGENESS, None)
        if not model.heads.chained:
            del values["logits"]
        yield graph


def save(graph: onnx.ModelProto, path: Path) -> None:
    if sum(len(weight.raw_data) for weight in graph.graph.initializer) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise EexitError(
            "One stage holds more than the 2 GiB of an ONNX file. Schedule more exits. Under a promise about "
            "your own model, also leave out --int8, whose float32 step is one stage."
        )
    onnx.save(graph, path)


def write_preprocessing(folder: Path, model: MultiExitModel) -> dict[str, Any]:
    preprocessor = plain_preprocessor(model.backbone)
    if preprocessor is None:
        return {"kind": model.kind}
    if isinstance(preprocessor, ImageSpec):
        return {"kind": model.kind, "image": asdict(preprocessor)}
    preprocessor.tokenizer.save(str(folder / TOKENIZER))
    return {"kind": model.kind, "text": asdict(preprocessor.spec)}


STATE, EXIT_LOGITS, EXIT_STRANGENESS = "state.", "exit_logits", "exit_strangeness"
FROM_STAGE = {EXIT_LOGITS: "logits", EXIT_STRANGENESS: STRANGENESS}
"""The inputs of an exit test that its own stage gives."""
CHECKED_ROWS = 256


def check_exportable(rule: Rule) -> None:
    """A draw is a hash of the input, which no graph can compute."""
    if rule.randomised:
        raise EexitError(
            "This run's rule makes random draws, which an export cannot. Recalibrate it with no randomised "
            "score, continuation or method."
        )


def named(state: State) -> Named:
    return {STATE + name: value for name, value in state.items()}


def exit_test(rule: Rule, position: int, values: Named) -> Named:
    if "budget" in values:
        rule = rule.model_copy(update={"budget": values["budget"]})
    state = {name.removeprefix(STATE): value for name, value in values.items() if name.startswith(STATE)}
    state, stop = rule.advance(state, position, values[EXIT_LOGITS], values.get(EXIT_STRANGENESS))
    results = {"stop": stop} | reported(rule, position, state, values[EXIT_LOGITS])
    results |= {} if position + 1 == len(rule.schedule) else named(state)
    return {name: value.clone() for name, value in results.items()}  # One tensor cannot have two names.


def first_values(rule: Rule, rows: Rows) -> Named:
    budget = torch.full((len(rows),), getattr(rule, "budget", 1), dtype=torch.int32)
    return named(rule.start(rows)) | ({"budget": budget} if rule.free_budget else {})


def trace_rule(rule: Rule, logits: Tensor) -> list[onnx.ModelProto]:
    values, graphs = first_values(rule, rule.example_rows(EXAMPLE_ROWS)), []
    for position, exit_index in enumerate(rule.schedule):
        example = values | {EXIT_LOGITS: logits[:1, exit_index].repeat(EXAMPLE_ROWS, 1)}
        example |= {EXIT_STRANGENESS: torch.zeros(EXAMPLE_ROWS)} if rule.scope_test else {}
        graph, results = trace_graph(partial(exit_test, rule, position), example)
        values |= {name: value for name, value in results.items() if name.startswith(STATE)}
        graphs.append(graph)
    return graphs


def check_graphs(graphs: list[onnx.ModelProto], rule: Rule, logits: Tensor) -> None:
    """Refuse graphs that decide otherwise than the rule. Noise keeps the rows off the threshold itself."""
    generator = torch.Generator().manual_seed(0)
    logits = logits + 0.01 * torch.randn(logits.shape, generator=generator)
    strangeness = torch.rand(logits.shape[:2], generator=generator)
    strangeness *= 1.2 * torch.tensor(rule.scope_test.flag_above) if rule.scope_test else 0
    rows = replace(rule.example_rows(len(logits)), strangeness=strangeness)
    expected, state = route(rule, logits, rows), rule.start(rows)

    def step(graph: Graph, exit_index: int, values: Arrays) -> Arrays:
        own = values["path"][:, exit_index]
        return graph(
            values | {EXIT_LOGITS: own, "logits": own, EXIT_STRANGENESS: values["strange"][:, exit_index]}
        )

    given = first_values(rule, rows) | {"path": logits, "strange": strangeness}
    values = {name: value.numpy() for name, value in given.items()}
    batch: Any = OnnxBatch(np.arange(len(logits)), values)
    for position, (graph, exit_index) in enumerate(zip(graphs, rule.schedule, strict=True)):
        state = rule.advance(state, position, logits[:, exit_index], strangeness[:, exit_index])[0]
        own = reported(rule, position, state, logits[:, exit_index])
        result = run_graph(
            partial(step, Graph(graph.SerializeToString(), threads=1), exit_index), exit_index, batch
        )
        for part in result.stopped:
            pairs: tuple[tuple[Any, Tensor], ...] = (
                (part.sets, expected.sets),
                (part.labels, expected.label),
                (part.depth, expected.exit),
                (part.empty, expected.empty),
                (part.answered, own["answered"]),
                (part.probabilities, own["probabilities"]),
            )
            pairs += ((part.out_of_scope, own["out_of_scope"]),) if rule.scope_test else ()
            if not all(np.allclose(found, wanted.numpy()[part.ids], 0, 1e-4) for found, wanted in pairs):
                raise EexitError(
                    "The ONNX graphs do not reproduce this run's rule, as when many scores tie at its "
                    "threshold. Recalibrate it with another --score."
                )
        if (batch := result.running) is None:
            return


def append(stage: onnx.ModelProto, test: onnx.ModelProto) -> onnx.ModelProto:
    """The stage, with the exit test reading its logits."""
    test = onnx.compose.add_prefix(test, "rule/", rename_inputs=False, rename_outputs=False)
    for name in (each.name for each in test.graph.input if each.name in FROM_STAGE):
        stage.graph.node.append(onnx.helper.make_node("Identity", [NEXT + FROM_STAGE[name]], [name]))
    stage.graph.node.extend(test.graph.node)
    stage.graph.initializer.extend(test.graph.initializer)
    stage.graph.input.extend(each for each in test.graph.input if each.name not in FROM_STAGE)
    stage.graph.output.extend(test.graph.output)
    return stage


def add_rule(folder: Path, manifest: dict[str, Any], rule: Rule, logits: Tensor) -> dict[str, Any]:
    """Put the rule into the written stages, and return its part of the manifest.

    `logits` [rows, exits, labels] only check the result.
    """
    graphs = trace_rule(rule, logits)
    check_graphs(graphs, rule, logits[:CHECKED_ROWS])
    for stage, graph in zip(manifest["stages"], graphs, strict=True):
        save(append(onnx.load(folder / stage["file"]), graph), folder / stage["file"])
    arrays: dict[str, Any] = {
        name: value.numpy() for name, value in named(rule.start_of_each_group()).items()
    }
    np.savez(folder / START, **arrays)
    return {
        "budget": getattr(rule, "budget", None),
        "free_budget": rule.free_budget,
        "groups": rule.groups,
        "rule": stored_rule(rule)["rule"],
    }
