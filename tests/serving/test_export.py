import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from tokenizers import Tokenizer

import eexit
from eexit.bench.contestants import RowWindow, predict
from eexit.cli import main
from eexit.conformal.outputs import Rows
from eexit.inputs import probe_inputs
from eexit.methods.pathwise import PathwiseRule
from eexit.methods.routing import route
from eexit.methods.search import design_method
from eexit.models import MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.backbone import blocks_of
from eexit.run.logits import read_outputs
from eexit.serving.engines.onnx import Graph, OnnxEngine
from eexit.serving.engines.onnx import writing as rules
from eexit.serving.engines.onnx.int8 import Int8Linear, in_int8
from eexit.serving.engines.onnx.tracing import trace_graph
from eexit.serving.engines.onnx.writing import write_stages
from eexit.tasks.classification.rows import StoredRoles
from tests import tiny

pytestmark = pytest.mark.xdist_group("export")
TEXTS = [text for text, _ in tiny.sentences(157, seed=1)]
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "lightning", "transformers", "onnx", "scipy", "datasets"]))
import onnxruntime
if hasattr(onnxruntime, "set_global_thread_pool_sizes"):  # Every session of such a program must use its pool.
    onnxruntime.set_global_thread_pool_sizes(1, 1)
from eexit.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def exports(text_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    assert main(["export", str(text_run.folder), "--out", str(folder / "float32")]) == 0
    eexit.export(text_run.folder, folder / "int8", int8=True)
    return folder


@pytest.fixture(scope="module")
def stored(text_run):
    return read_outputs(text_run.folder / "logits.npz")[0]


@pytest.mark.parametrize("budget", [1, 2])
def test_an_export_returns_the_runs_own_predictions(exports, text_run, budget):
    expected, exported = eexit.load(text_run.folder)(TEXTS, budget=budget), eexit.load(exports / "float32")
    assert len({each.exit for each in expected}) > 1
    assert exported(TEXTS, budget=budget) == exported(TEXTS, budget=budget, batch_size=1) == expected
    for found, wanted in zip(exported(TEXTS, budget=budget), expected, strict=True):
        assert (found.empty, found.answered) == (wanted.empty, wanted.answered)
        assert found.scores == pytest.approx(wanted.scores, abs=1e-4)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_threshold_is_the_rank_of_the_exports_own_scores(exports, text_run, stored, precision):
    exported, rows = eexit.load(exports / precision), StoredRoles(text_run, stored).role("calibration")
    logits, scoring = torch.from_numpy(exported.logits(list(rows.inputs))), text_run.rule.scoring
    scores = torch.stack([scoring.at_exit({}, logits[:, index], index) for index in range(tiny.BLOCKS)])
    expected = (
        scores.amax(0)[torch.arange(len(rows)), rows.labels].sort().values[text_run.certificate.rank - 1]
    )
    assert exported.certificate.threshold == pytest.approx(float(expected), abs=1e-5)
    assert exported.manifest["threshold"] == exported.certificate.threshold
    assert (exported.certificate.precision, exported.certificate.bounds) == (precision, ())
    moved = abs(exported.certificate.threshold - text_run.certificate.threshold) > 1e-4
    assert moved == (precision == "int8")


def watch_batches(predictor):
    """The lengths of the texts in each batch that any of its stages is given from now on."""
    seen = []
    for graph in predictor.engine.graphs:
        run = graph.session.run
        graph.session.run = lambda names, feed, run=run: seen.append(feed["lengths"]) or run(names, feed)
    return seen


def test_texts_of_unequal_length_share_a_batch_and_int8_scores_ignore_it(exports):
    exported = eexit.load(exports / "int8")
    np.testing.assert_allclose(exported.logits(TEXTS, 32), exported.logits(TEXTS, 1), atol=1e-4)
    alone, seen = exported(TEXTS, batch_size=1), watch_batches(exported)
    for found, wanted in zip(exported(TEXTS), alone, strict=True):
        assert found == wanted and found.scores == pytest.approx(wanted.scores, abs=1e-4)
    assert any(len(set(lengths)) > 1 for lengths in seen) == exported.engine.ignores_padding()
    assert eexit.load(exports / "float32").engine.ignores_padding()


def test_where_padding_moves_a_logit_only_texts_of_one_length_share_a_batch(exports):
    exported = eexit.load(exports / "int8")
    session = exported.engine.graphs[0].session
    session.run = lambda names, feed, run=session.run: run(names, feed | {"lengths": np.array([99])})
    seen = watch_batches(exported)
    del exported.engine.most_padding
    assert exported.engine.most_padding == 0
    seen.clear()
    exported(TEXTS)
    assert {len(set(lengths)) for lengths in seen} == {1} and max(map(len, seen)) > 1


def test_the_graphs_can_be_driven_by_hand_with_no_lengths(exports):
    folder, texts = exports / "int8", ["the a of", "a very was"]
    ids = np.array(
        [each.ids for each in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)]
    )
    table = {"input_ids": ids, "token_type_ids": 0 * ids, "budget": np.ones(2, np.int32)}
    table |= {name: value[[-1, -1]] for name, value in np.load(folder / "start.npz").items()}
    for file in sorted(folder.glob("stage_*.onnx")):
        session = onnxruntime.InferenceSession(file)
        results = session.run(None, {each.name: table[each.name] for each in session.get_inputs()})
        table |= {each.name[5:]: value for each, value in zip(session.get_outputs(), results, strict=True)}
    np.testing.assert_allclose(table["logits"], eexit.load(folder).logits(texts)[:, -1], atol=0.05)


def test_the_user_sets_the_threads(exports, text_run, monkeypatch, capsys):
    graphs = eexit.load(exports / "int8", threads=3).engine.graphs
    assert {graph.session.get_session_options().intra_op_num_threads for graph in graphs} == {3}
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    eexit.load(text_run.folder)
    eexit.load(text_run.folder, threads=5)
    assert main(["evaluate", str(text_run.folder), "--threads", "7"]) == 0 and asked == [5, 7]
    assert main(["predict", str(exports / "int8"), "-", "--threads", "-1"]) == 2
    assert "threads must be a whole number" in capsys.readouterr().err


def test_a_token_of_zeros_gives_the_bias_in_int8():
    layer = Int8Linear(torch.randn(8, 4), torch.arange(4.0))
    graph = trace_graph(lambda values: {"y": layer(values["x"])}, {"x": torch.randn(3, 8)}, layer)[0]
    found = Graph(graph.SerializeToString())({"x": np.zeros((2, 8), np.float32)})["y"]
    assert found.tolist() == layer(torch.zeros(2, 8)).tolist() == [[0, 1, 2, 3]] * 2


def test_an_outsize_input_leaves_the_others_their_precision_in_int8(checkpoint, monkeypatch):
    torch.manual_seed(0)
    settings = eexit.ModelSettings(checkpoint("gpt2"), exits=[1], head="linear")
    model = MultiExitModel(load_backbone(settings), settings, 3, "text").eval().requires_grad_(False)
    block = blocks_of(model.backbone)[0]
    block.ln_2.bias[0], block.mlp.c_fc.weight[0] = 100.0, 0.0
    batch = model.prepare(TEXTS[:20])

    def error():
        return (in_int8(model).features(batch) - model.features(batch)).abs().mean()

    damped = error()
    monkeypatch.setattr("eexit.serving.engines.onnx.int8.dampings", lambda *_: {})
    assert damped < error() / 2


def test_the_command_predicts_with_no_torch(exports, tmp_path):
    file = tiny.write_csv(tmp_path / "rows.csv", [(text,) for text in TEXTS[:9]], ["text"])
    command = [sys.executable, "-c", WITHOUT_TORCH, "predict", exports / "int8", file, "--threads=1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "onnx-int8" in done.stderr and done.returncode == 0, done.stderr
    expected = [
        {"row": row} | vars(each) for row, each in enumerate(eexit.load(exports / "int8")(TEXTS[:9]), 2)
    ]
    assert list(map(json.loads, done.stdout.splitlines())) == expected
    assert not any(b".py" in file.read_bytes() for file in (exports / "int8").glob("*.onnx"))


@pytest.mark.parametrize("name", ["manifest.json", "stage_02.onnx", "start.npz", "tokenizer.json"])
def test_a_changed_file_is_refused(exports, tmp_path, name):
    folder = shutil.copytree(exports / "float32", tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    with pytest.raises(eexit.EexitError, match=name):
        eexit.load(folder)


def test_refusals_name_the_remedy_and_leave_nothing(exports, text_run, role_files, tmp_path):
    exported = eexit.load(exports / "float32")
    other = tiny.write_csv(tmp_path / "other.csv", tiny.sentences(101, seed=5))
    export = partial(eexit.export, text_run.folder, tmp_path / "out")
    for call, message in [
        (partial(exported, TEXTS, budget=0), "whole number"),
        (partial(exported, TEXTS, max_depth=2), "does not take max_depth"),
        (partial(eexit.export, exports / "int8", tmp_path / "out"), "only predicts"),
        (partial(eexit.export, text_run.folder, exports), "in use"),
        (partial(export, data=eexit.DataSettings(calibration=str(other))), "no longer the same"),
        (partial(export, data=eexit.DataSettings(calibration="absent.csv")), "cannot be read"),
    ]:
        with pytest.raises(eexit.EexitError, match=message):
            call()
    assert list(tmp_path.iterdir()) == [other]


def rule_of(stored, **options):
    settings = eexit.MethodSettings().updated(**{"schedule": {"exits": [2, 4]}} | options)
    calibration = stored["calibration"]
    grouped = Rows(calibration.rows.keys, ["ab"[row % 2] for row in range(len(calibration))])
    method = design_method(settings, stored["design"], tiny.BLOCKS, len(calibration))
    return method.calibrate(type(calibration)(**vars(calibration) | {"rows": grouped}))[0]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "tight", "alpha": 0.5, "score": {"kind": "raps", "randomised": False, "map": "cdf"}},
        {"method": "stop_then_calibrate", "stop": {"gate": "learned"}, "max_flops": 0.8},
        {"method": "mondrian_label", "on_empty": "all_labels", "policy": {"slack": 0.2}},
        {"method": "bonferroni", "score": {"map": "temperature"}},
        {"method": "hybrid"},
        {"method": "fast_yet_safe", "exit_rule": {"signal": "entropy"}},
    ],
    ids=lambda options: options["method"],
)
def test_a_traced_rule_decides_as_the_rule_does(stored, options, monkeypatch):
    rule, logits = rule_of(stored, **options), next(iter(stored["test"])).logits
    rules.check_exportable(rule)
    graphs = rules.trace_rule(rule, logits)
    rules.check_graphs(graphs, rule, logits)
    values = rules.first_values(rule, Rows(torch.arange(len(logits)))) | {
        "exit_logits": logits[:, rule.schedule[0]]
    }
    found = Graph(graphs[0].SerializeToString())({name: value.numpy() for name, value in values.items()})
    for name, expected in rules.exit_test(rule, 0, values).items():
        tolerance = 1e-6 if name == "probabilities" else 1e-12
        np.testing.assert_allclose(found[name].astype(float), expected.double(), atol=tolerance, rtol=0)
    if hasattr(rule, "threshold"):
        assert rule.threshold in [
            onnx.numpy_helper.to_array(each).tolist() for each in graphs[0].graph.initializer
        ]
    monkeypatch.setattr(rules, "route", lambda rule, logits, rows: route(rule, logits.flip(0), rows))
    with pytest.raises(eexit.EexitError, match="do not reproduce"):
        rules.check_graphs(graphs, rule, logits)


@pytest.mark.parametrize(
    "options",
    [{"method": "minse"}, {"score": {"kind": "aps", "randomised": True}}, {"policy": {"continuation": 0.5}}],
    ids=str,
)
def test_random_rules_are_refused(stored, options):
    with pytest.raises(eexit.EexitError, match="random draws"):
        rules.check_exportable(rule_of(stored, **options))


def test_groups_keep_their_thresholds_and_an_unknown_one_gets_every_label(text_run, stored, tmp_path):
    rule, model = rule_of(stored, method="mondrian_group"), eexit.load(text_run.folder).model
    manifest, logits = write_stages(tmp_path, model, rule.schedule, False), model(model.prepare(TEXTS))
    manifest |= rules.add_rule(tmp_path, manifest, rule, logits) | {"labels": [0, 1, 2]}
    groups = ["abc"[row % 3] for row in range(len(TEXTS))]
    found = predict(OnnxEngine(tmp_path, manifest), 1, [0, 1, 2], RowWindow(TEXTS, groups), 32)
    expected = route(rule, logits, Rows(torch.arange(len(TEXTS)), groups))
    assert [each.set for each in found] == [row.nonzero()[:, 0].tolist() for row in expected.sets]
    assert {len(each.set) for each in found[2::3]} == {3}


def test_float32_follows_int8_from_the_input_and_a_rule_gives_its_own_scores(text_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        PathwiseRule, "probabilities", lambda _, state, at, logits: (logits / (2 + at)).softmax(-1)
    )
    monkeypatch.setattr(PathwiseRule, "answered", lambda _, state, answer: answer.label == 0)
    model, last = eexit.load(text_run.folder).model, tiny.BLOCKS - 1
    with pytest.raises(eexit.EexitError, match="end at the model's last exit"):
        write_stages(tmp_path, model, [1], int8=True, fallback=True)
    manifest = write_stages(tmp_path, model, [last], int8=True, fallback=True)
    staged = torch.from_numpy(OnnxEngine(tmp_path, manifest).logits(TEXTS))
    exact = model(model.prepare(TEXTS))
    torch.testing.assert_close(staged[:, 1], exact[:, last], atol=1e-4, rtol=0)
    assert (staged[:, 0] - staged[:, 1]).abs().max() > 1e-3

    rule = PathwiseRule(schedule=(last, last + 1), threshold=3.0)
    logits = torch.cat([exact[:, :last], staged], 1)
    manifest |= rules.add_rule(tmp_path, manifest, rule, logits)
    found = predict(OnnxEngine(tmp_path, manifest), 1, [0, 1, 2], RowWindow(TEXTS, None), 32)
    assert {each.exit for each in found} == {tiny.BLOCKS, 2 * tiny.BLOCKS}
    for each, path in zip(found, staged, strict=True):
        position = each.exit // tiny.BLOCKS - 1
        expected = (path[position] / (2 + position)).softmax(0).tolist()
        assert each.score == pytest.approx(expected[each.label], abs=1e-4)
        assert each.answered == (each.label == 0)


@pytest.mark.parametrize("family", ["gpt2", "timm"])
def test_int8_graphs_give_torchs_logits(checkpoint, family, tmp_path):
    settings = eexit.ModelSettings(checkpoint(family), exits=[1], head="linear")
    kind = "text_pair" if family in tiny.TEXT_FAMILIES else "image"
    model, inputs = MultiExitModel(load_backbone(settings), settings, 3, kind).eval(), probe_inputs(kind)
    engine = OnnxEngine(tmp_path, write_stages(tmp_path, model, [0], int8=True))
    engine.most_padding = 1000
    found = engine.logits(inputs, 2)
    with torch.no_grad():
        simulated, exact = (each(model.prepare(inputs)).numpy() for each in (in_int8(model), model))
    np.testing.assert_allclose(found, simulated, atol=1e-3)
    assert 0 < np.abs(found - exact).max() < 0.1 * np.abs(exact).max()
