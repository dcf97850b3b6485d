import json

import pytest

from eexit.errors import EexitError
from eexit.pipeline.certify import certify_logits
from eexit.run.folder import open_run
from eexit.run.writing import begin, sole_writer
from tests.guarantees.synthetic import arrays


@pytest.fixture
def folder(tmp_path):
    return certify_logits(arrays(), tmp_path / "run").folder


@pytest.mark.parametrize("name", ["rule.json", "logits.npz", "rows.safetensors"])
def test_a_changed_or_missing_file_is_refused_by_name(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    with pytest.raises(EexitError, match=f"{name} is not the file that was certified"):
        open_run(folder)
    (folder / name).unlink()
    with pytest.raises(EexitError, match=f"{name} is missing"):
        open_run(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 0.01}, "was edited"),
        ({"fingerprints": [1]}, "was edited"),
        ({"format_version": 9}, "version 9"),
    ],
)
def test_an_edited_certificate_is_refused(folder, change, message):
    path = folder / "certificate.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(EexitError, match=rf"certificate\.json .*{message}"):
        open_run(folder)


def test_an_unfinished_run_is_refused_and_can_be_repeated(tmp_path):
    with pytest.raises(EexitError, match="not a run folder"):
        open_run(tmp_path)
    begin(tmp_path)
    with pytest.raises(EexitError, match=f"{tmp_path.name} is an unfinished run"):
        open_run(tmp_path)
    assert certify_logits(arrays(), tmp_path).certificate.certified


def test_nothing_is_overwritten(folder):
    before = (folder / "logits.npz").read_bytes()
    with pytest.raises(EexitError, match="holds a finished run"):
        certify_logits(arrays(), folder)
    (folder / "certificate.json").rename(folder / "unfinished.json")
    with pytest.raises(EexitError, match="would overwrite"):
        certify_logits(folder / "logits.npz", folder)
    assert (folder / "logits.npz").read_bytes() == before


def test_a_folder_that_another_run_is_writing_is_refused(tmp_path):
    with sole_writer(tmp_path), pytest.raises(EexitError, match="Another run is writing"):
        certify_logits(arrays(), tmp_path)


def test_an_interrupted_fit_keeps_its_checkpoints(tmp_path):
    begin(tmp_path, {"seed": 1})
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "last.ckpt").write_text("weights")
    with pytest.raises(EexitError, match="unfinished run with another seed"):
        certify_logits(arrays(), tmp_path)
