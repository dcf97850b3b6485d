import json

import pytest
import torch

import eexit
from eexit.cli import main
from eexit.run.folder import open_run
from eexit.run.logits import read_outputs
from eexit.serving.engines import choice
from eexit.serving.engines.eager import EagerBf16
from eexit.tasks.classification.engines import plan_engines
from eexit.tasks.classification.rows import StoredRoles
from tests import tiny

pytestmark = pytest.mark.xdist_group("engines")
TEXTS = [text for text, _ in tiny.sentences(60, seed=1)]


@pytest.fixture(scope="module")
def run(text_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("engines") / "run"
    assert main(["certify", str(text_run.folder), "--engines", "[eager-bf16]", "--out", str(out)]) == 0
    return open_run(out)


def test_an_engines_threshold_is_the_rank_of_its_own_scores_on_the_same_rows(run, text_run):
    predictor = eexit.load(run.folder, engine="eager-bf16")
    rows = StoredRoles(run, read_outputs(run.folder / "logits.npz")[0]).role("calibration")
    logits, scoring = predictor.engine.logits(list(rows.inputs)), text_run.rule.scoring
    scores = torch.stack([scoring.at_exit({}, logits[:, index], index) for index in range(tiny.BLOCKS)])
    expected = (
        scores.amax(0)[torch.arange(len(rows)), rows.labels].sort().values[text_run.certificate.rank - 1]
    )
    certificate = predictor.certificate
    assert certificate.threshold == pytest.approx(float(expected), abs=1e-4)
    assert 0 < predictor.run.rule.threshold - certificate.threshold < 2 * certificate.rounding
    predictor(["cat " * 200])
    assert predictor.truncated == 1
    assert abs(certificate.threshold - text_run.certificate.threshold) > 1e-4
    assert (certificate.engine, certificate.precision, certificate.bounds) == ("eager-bf16", "bfloat16", ())
    assert predictor.run.rule.scoring == scoring


def test_the_general_engine_is_unchanged_and_the_report_lists_both(run, text_run):
    assert (run.rule, run.certificate.bounds) == (text_run.rule, text_run.certificate.bounds)
    assert eexit.load(run.folder)(TEXTS) == eexit.load(text_run.folder)(TEXTS)
    assert "eager-bf16" in (run.folder / "report.html").read_text()
    measured = eexit.evaluate(run.folder, engine="eager-bf16")
    assert measured["set_size"] == run.metrics["engines"]["eager-bf16@cpu"]["set_size"]


def test_fit_and_recalibration_give_the_same_threshold_as_adding_it(run, fit_text, role_files, tmp_path):
    fitted = fit_text(tmp_path / "fit", trainer={"max_epochs": 6}, engines=["eager-bf16"])
    again = eexit.recalibrate(run.folder, role_files["calibration"], tmp_path / "again")
    for other in (fitted, again):
        [claim] = other.certificate.engines
        assert claim.threshold == pytest.approx(run.certificate.engines[0].threshold, abs=1e-2)


def test_an_uncalibrated_engine_is_refused_and_an_unavailable_one_gives_way(text_run, caplog):
    with pytest.raises(eexit.EexitError, match=r"no threshold for the eager-bf16 engine.*--engines"):
        eexit.load(text_run.folder, engine="eager-bf16", device="cpu")
    predictor = eexit.load(text_run.folder, engine="graphs", device="cpu")
    assert predictor.certificate == text_run.certificate
    assert "graphs engine cannot run" in caplog.text and "Using eager" in caplog.text


def test_a_gpu_is_never_served_the_cpus_threshold_and_the_cpu_always_gets_one(text_run, monkeypatch):
    monkeypatch.setattr(choice, "choose_device", lambda device: torch.device("cuda"))
    assert choice.choose_engine(text_run, "eager", "auto")[1].type == "cpu"
    with pytest.raises(eexit.EexitError, match="no threshold for the eager engine on cuda"):
        choice.choose_engine(text_run, "eager", "cuda")
    assert [plan.device.type for plan in plan_engines([], torch.device("cuda"))] == ["cpu"]


def test_changed_arithmetic_is_refused(run, monkeypatch):
    probe = EagerBf16.probe
    monkeypatch.setattr(EagerBf16, "probe", lambda engine: probe(engine) * 1.2)
    with pytest.raises(eexit.EexitError, match="differ by up to"):
        eexit.load(run.folder, engine="eager-bf16")


def test_the_command_says_which_engine_it_uses(run, tmp_path, capsys):
    (tmp_path / "rows.txt").write_text("\n".join(TEXTS))
    assert main(["predict", str(run.folder), str(tmp_path / "rows.txt"), "--engine", "eager-bf16"]) == 0
    printed = capsys.readouterr()
    assert "eager-bf16, in bfloat16 on cpu" in printed.err
    expected = eexit.load(run.folder, engine="eager-bf16")(TEXTS)
    assert list(map(json.loads, printed.out.splitlines())) == [
        {"row": row} | vars(each) for row, each in enumerate(expected, 1)
    ]
