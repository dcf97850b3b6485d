import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from eexit.conformal.outputs import Costs
from eexit.conformal.scores import UNSEEN
from eexit.errors import EexitError
from eexit.pipeline.certify import certify_logits
from eexit.run.logits import read_outputs, write_outputs
from tests.guarantees.synthetic import arrays, simulate


def logits_of(outputs):
    return torch.cat([chunk.logits for chunk in outputs])


def test_written_outputs_read_back_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("eexit.conformal.outputs.CHUNK_ELEMENTS", 150)
    backbone = torch.rand(30, 4, dtype=torch.float64).cumsum(1)
    costs = Costs((2, 4, 6, 8), 9, backbone, torch.ones(4).double(), backbone[:, -1] + 2)
    rows = replace(simulate(30, 0, hard_share=0.5), costs=costs)
    rows.labels[3] = UNSEEN
    write_outputs(tmp_path / "a.npz", {"calibration": rows}, list("abcdé"))
    outputs, names = read_outputs(tmp_path / "a.npz")
    read = outputs["calibration"]
    assert (list(outputs), names, read.rows.groups) == (["calibration"], tuple("abcdé"), rows.rows.groups)
    assert [len(chunk.labels) for chunk in read] == [7, 7, 7, 7, 2]
    assert torch.equal(logits_of(read), rows.logits)
    assert torch.equal(read.labels, rows.labels) and torch.equal(read.rows.keys, rows.rows.keys)
    assert torch.equal(read.costs.fractions([0, 3]), costs.fractions([0, 3]))
    assert (read.costs.depths, read.costs.n_blocks) == ((2, 4, 6, 8), 9)
    assert np.array_equal(np.load(tmp_path / "a.npz")["calibration_logits"], rows.logits)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(np.longdouble)]
)
def test_every_layout_reads_the_same(tmp_path, save, layout):
    given = arrays()
    save(tmp_path / "a.npz", **given | {"test_logits": layout(given["test_logits"])})
    assert np.array_equal(logits_of(read_outputs(tmp_path / "a.npz")[0]["test"]), given["test_logits"])


def with_entry(index, value):
    def change(values):
        values[index] = value
        return values

    return change


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("calibration_logits", None, "has no array"),
        ("test_labels", None, "has no array"),
        ("calibration_logits", lambda x: x[:, 0], "[rows, exits, labels]"),
        ("calibration_logits", lambda x: x[:0], "at least one row"),
        ("test_logits", lambda x: x[:, :3], "the same model"),
        ("test_logits", lambda x: x.astype(int), "must hold floats"),
        ("test_labels", lambda x: x[:-1], "not [200]"),
        ("test_labels", lambda x: x + 0.5, "must hold integers"),
        ("design_labels", with_entry(7, -1), "row 7 holds -1"),
        ("calibration_labels", with_entry(9, 5), "row 9 holds 5"),
        ("design_logits", with_entry((5, 1, 2), math.nan), "row 5 holds NaN"),
        ("test_logits", with_entry((6, 0, 0), math.inf), "row 6 holds NaN, +inf"),
        ("test_logits", with_entry((8, 2), -math.inf), "only -inf"),
        ("calibration_logits", lambda x: softmax(x, -1).astype(np.float16), "holds probabilities"),
        ("test_logits", with_entry((slice(None), 3), 0.2), "probabilities at exit 4"),
        ("design_labels", lambda x: x.astype(object), "pickle"),
        ("costs", lambda _: [1, 3, 2, 4], "cumulative"),
        ("costs", lambda _: [1, 2, math.nan, 4], "finite"),
        ("costs", lambda _: [1, 2], "one for each exit"),
        ("test_groups", lambda _: ["a"], "not [200]"),
        ("label_names", lambda _: list("abcda"), "twice"),
    ],
)
@pytest.mark.parametrize("on_disk", [True, False])
def test_bad_arrays_are_refused_by_name_and_nothing_is_written(tmp_path, name, change, cause, on_disk):
    given = arrays()
    original = given.pop(name, None)
    given |= {name: change(original)} if change else {}
    np.savez(tmp_path / "a.npz", **given)
    with pytest.raises(EexitError, match=re.escape(cause)) as error:
        certify_logits(tmp_path / "a.npz" if on_disk else given, tmp_path / "run")
    assert name in str(error.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", [lambda x: x[:9000], lambda x: b"", lambda x: x[:9000] + b"?!" + x[9002:]])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = tmp_path / "a.npz"
    np.savez(path, **arrays())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(EexitError, match=r"a\.npz is cut off"):
        certify_logits(path, tmp_path / "run")


def test_design_rows_that_are_the_calibration_rows_are_refused(tmp_path):
    given = arrays()
    given |= {f"design_{part}": given[f"calibration_{part}"] for part in ("logits", "labels")}
    with pytest.raises(EexitError, match="design_logits is the same as calibration_logits"):
        certify_logits(given, tmp_path / "run", score={"map": "cdf"})


def test_a_misspelt_array_is_reported(caplog):
    read_outputs(arrays() | {"cost": [1, 2, 3, 4]})
    assert "does not read: cost" in caplog.text


def test_the_limit_on_an_array_read_whole_is_adjustable(tmp_path, monkeypatch):
    np.savez(
        tmp_path / "a.npz", calibration_logits=np.zeros((20, 2, 3)), calibration_labels=np.zeros(20, int)
    )
    monkeypatch.setenv("EEXIT_MAX_ARRAY_BYTES", "159")
    with pytest.raises(EexitError, match=r"calibration_labels.*160 bytes.*EEXIT_MAX_ARRAY_BYTES"):
        read_outputs(tmp_path / "a.npz")
    monkeypatch.setenv("EEXIT_MAX_ARRAY_BYTES", "160")
    assert len(read_outputs(tmp_path / "a.npz")[0]["calibration"]) == 20
