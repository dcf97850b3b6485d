"""The out-of-scope test with a real model: fitted, served, exported, recalibrated and measured."""

import random

import pytest
import torch

import eexit
from eexit.cli import main
from eexit.methods.routing import route
from eexit.models import ModelSettings, MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.models.strangeness import fit_detectors
from eexit.run.logits import read_outputs
from eexit.serving.engines.choice import ENGINES
from tests import tiny

pytestmark = pytest.mark.xdist_group("out_of_scope")

TEXTS = [text for text, _ in tiny.sentences(562, seed=0)][-99:]
"""The test role of `role_files`."""


def unknown_words(count, seed):
    """Texts that are mostly words outside the tiny vocabulary."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(["zzz"] * 12 + tiny.FILLER, k=draw.randint(8, 20))) for _ in range(count)]


STRANGE = unknown_words(30, seed=1)


def write_texts(path, texts):
    return str(tiny.write_csv(path, [[text] for text in texts], ["text"]))


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("strange") / "strange.csv", unknown_words(20, seed=0))


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return str(tiny.write_csv(tmp_path_factory.mktemp("fresh") / "fresh.csv", tiny.sentences(150, seed=5)))


@pytest.fixture(scope="module")
def run(fit_text, examples, tmp_path_factory):
    return fit_text(
        tmp_path_factory.mktemp("answers"),
        data={"strange": examples},
        max_error=0.3,
        flag_rate=0.05,
        schedule={"exits": [2, 4]},
        engines=["eager-bf16"],
    )


def check_strange_rows(predictor):
    found = predictor([*STRANGE, " "])
    assert all(each.out_of_scope and not each.answered for each in found)
    assert {each.exit for each in found[:-1]} == {4}


def test_served_rows_are_decided_as_the_calibrated_logits_are(run):
    assert run.certificate.certified
    test = read_outputs(run.folder / "logits.npz")[0]["test"]
    expected = route(run.rule, torch.cat([chunk.logits for chunk in test]), test.rows, True)
    found = sorted((each.exit, each.answered, each.out_of_scope) for each in eexit.load(run)(TEXTS))
    columns = (expected.exit + 1, expected.answered, expected.out_of_scope)
    assert found == sorted(zip(*(each.tolist() for each in columns), strict=True))
    assert {depth for depth, *_ in found} == {2, 4} and run.metrics.answered_rate > 0.2
    assert run.metrics.out_of_scope_rate < run.certificate.details["out_of_scope"]["flag_rate_bound"] < 0.2


@pytest.mark.parametrize("engine", ["eager", "eager-bf16"])
def test_strange_rows_run_to_the_end_and_are_not_answered(run, engine, tmp_path):
    check_strange_rows(eexit.load(run, engine=engine))
    measured = eexit.evaluate(run, engine=engine, strange=write_texts(tmp_path / "other.csv", STRANGE))
    assert (measured.strange["n_test"], measured.strange["answered_rate"], measured.n_test) == (30, 0, 99)
    assert "of 10 examples, 1.000 are flagged and 0.000 are answered" in " ".join(str(run).split())


def test_an_export_holds_the_test_and_gives_the_same_scores(run, examples, tmp_path):
    exported = eexit.export(run, tmp_path / "export")
    check_strange_rows(exported)
    found = exported(TEXTS)
    measured = eexit.evaluate(exported.folder, strange=examples)
    assert measured.strange["out_of_scope_rate"] == 1 and "out_of_scope" in exported.certificate.details
    own = eexit.evaluate(run, strange=examples).strange
    assert own["n_test"] == measured.strange["n_test"] == 10  # The other ten fitted the test.
    assert measured.answered_rate == pytest.approx(sum(each.answered for each in found) / len(found))
    assert measured.flops_fraction == pytest.approx(exported.run.metrics.flops_fraction)
    for each, eager in zip(found, eexit.load(run)(TEXTS), strict=True):
        assert (each, each.answered, each.out_of_scope) == (eager, eager.answered, eager.out_of_scope)
        assert each.scores == pytest.approx(eager.scores, abs=1e-4)


def test_a_benchmark_gives_the_promised_figures_and_no_coverage(run, capsys):
    options = ["--batch_size", "8", "--rows", "8", "--repeats", "2", "--outside", "false", "--device", "cpu"]
    assert main(["bench", str(run.folder), *options]) == 0
    said, metrics = capsys.readouterr().out, run.metrics
    assert f"It answers {metrics.answered_rate:.3f} of {metrics.n_test} test rows" in said
    assert f"{metrics.answered_error:.3f} of those wrongly" in said and "Coverage" not in said


def test_a_pipeline_says_that_its_labels_are_outside_the_promise(run, caplog):
    eexit.load(run).as_pipeline()
    assert "only about the answered rows" in caplog.text


def test_a_recalibration_keeps_drops_or_refits_the_test(run, fresh, tmp_path):
    kept = eexit.recalibrate(run, fresh, tmp_path / "kept", engines=[])
    assert kept.rule.scope_test == run.rule.scope_test
    check_strange_rows(eexit.load(kept))
    dropped = eexit.recalibrate(run, fresh, tmp_path / "dropped", engines=[], alpha=0.2)
    assert not (dropped.folder / "detectors.safetensors").exists()
    assert eexit.load(dropped)(STRANGE[0]).out_of_scope is None
    options = {"alpha": 0.2, "out_of_scope": True, "strange": write_texts(tmp_path / "other.csv", STRANGE)}
    sets = eexit.recalibrate(run, fresh, tmp_path / "sets", engines=[], **options)
    assert len({each.certificate.fingerprints["detectors.safetensors"] for each in (run, kept, sets)}) == 2
    assert sets.metrics.strange["out_of_scope_rate"] == 1
    check_strange_rows(eexit.load(sets))
    with pytest.raises(eexit.EexitError, match="train and design rows, which cannot be read"):
        eexit.recalibrate(dropped, fresh, tmp_path / "late", out_of_scope=True)


def test_calibration_rows_never_serve_as_examples(run, fit_text, role_files, tmp_path):
    upper = write_texts(tmp_path / "own.csv", [*STRANGE, TEXTS[0].upper()])
    with pytest.raises(eexit.EexitError, match=r"1 examples in strange .* are also labelled rows"):
        fit_text(tmp_path / "a", data={"strange": upper}, max_error=0.3)
    with pytest.raises(eexit.EexitError, match="Add out_of_scope true"):
        fit_text(tmp_path / "a", data={"strange": upper})
    rows = [*tiny.sentences(150, seed=5), *((text, "fruit") for text in unknown_words(20, seed=0))]
    later = eexit.recalibrate(run, tiny.write_csv(tmp_path / "rows.csv", rows), tmp_path / "b", engines=[])
    assert later.certificate.overlap["calibration_in_design"] >= 10


def test_a_kept_head_and_learned_pools_serve_the_strangeness_that_is_calibrated(trained_classifier):
    settings = ModelSettings(str(trained_classifier), keep_head=True, exits=[0, 2], pooling="tokens")
    model = MultiExitModel(load_backbone(settings), settings, 3, "text").eval().requires_grad_(False)
    features = model.fixed_features(model.prepare(TEXTS[:50]))
    model.detectors = fit_detectors(features, torch.arange(50) % 3, features[:0], model.fixed_widths)
    batch = model.prepare([TEXTS[0], *STRANGE[:3]])
    served = torch.stack([model.strangeness(*state) for state in enumerate(model.at_exits(batch))], 1)
    torch.testing.assert_close(model.outputs(model.features(batch))[..., -1], served)
    assert served[0].abs().max() < 1e-3 < served[1:].min()  # A train row is its own prototype.


def test_an_engine_that_gives_only_logits_is_refused(run, tmp_path, monkeypatch):
    class OnlyLogits(eexit.EagerEngine):
        name = "only-logits"

        def logits(self, inputs):
            return super().logits(inputs)

    monkeypatch.setitem(ENGINES, OnlyLogits.name, OnlyLogits)
    with pytest.raises(eexit.EexitError, match="only-logits engine cannot run the out-of-scope test"):
        eexit.add_engines(run, OnlyLogits.name, tmp_path / "run")
