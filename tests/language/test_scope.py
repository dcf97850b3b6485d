from pathlib import Path

import pytest

import eexit
from tests import tiny
from tests.language.conftest import sentences


def test_copies_of_train_documents_do_not_calibrate_and_near_copies_get_a_warning(fit_lines, lines, tmp_path):
    train = [f"{one} {two}" for one, two in zip(sentences(40, 7), sentences(40, 8), strict=True)]
    calibration = (
        [f"{text} " for text in train[:10]] + [f"{text} ok" for text in train[10:]] + sentences(12, 9)
    )
    (tmp_path / "a.txt").write_text("\n".join(train))
    (tmp_path / "b.txt").write_text("\n".join(calibration))
    run = fit_lines(
        tmp_path / "run", data={"train": str(tmp_path / "a.txt"), "calibration": str(tmp_path / "b.txt")}
    )
    certificate = run.certificate
    assert certificate.n_calibration == 42 and any(
        "10 documents are left out" in note for note in certificate.notices
    )
    assert any("near-copies" in warning for warning in certificate.warnings)
    assert "counts once" in certificate.population in (run.folder / "report.html").read_text()
    assert eexit.evaluate(run.folder)["certificate"]["population"] == certificate.population


def test_one_source_is_divided_and_an_unknown_cluster_column_is_refused(trained_run, write_lines, tmp_path):
    path = write_lines(40, 11)
    run = eexit.recalibrate(trained_run.folder, eexit.DataSettings(path, test=path), tmp_path / "new")
    assert (run.certificate.n_calibration, run.metrics["n_test"]) == (20, 20)
    table = tiny.write_csv(
        tmp_path / "a.csv", [(text, at // 2) for at, text in enumerate(sentences(40, 12))], ("text", "author")
    )
    with pytest.raises(eexit.EexitError, match="cannot tell which clusters of 'author'"):
        eexit.recalibrate(
            trained_run.folder, eexit.DataSettings(str(table), cluster_column="author"), tmp_path / "other"
        )


def test_generation_calibrates_on_whole_prompts(fit_lines, lines, tmp_path):
    generation = eexit.GenerationSettings(
        whole_prompts=True, prompt_tokens=20, new_tokens=4, thresholds=2, disagreement=0.9
    )
    run = fit_lines(tmp_path / "run", generation=generation)
    loaded = eexit.load(run.folder)
    short = {
        role: [text for text in Path(lines[role]).read_text().splitlines() if len(text) <= 20]
        for role in lines
    }
    plan = loaded.generator.plan
    assert 0 < plan.n_calibration == len(short["calibration"]) < 29
    assert "whole, and have at most 20 tokens" in plan.levels[-1].statement
