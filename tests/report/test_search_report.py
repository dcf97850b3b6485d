import json
from itertools import pairwise

import numpy as np

from eexit.pipeline.certify import certify_logits
from eexit.report.sections import frontier_sections, ranges
from eexit.report.summary import as_text, summary
from tests.guarantees.synthetic import arrays


def text_of(run):
    return " ".join(f"{summary(run)}\n{as_text(frontier_sections(run.diagnostics))}".split())


def test_the_search_and_frontier_read_only_the_design_rows(tmp_path):
    data = arrays()
    other = data | {name: np.roll(data[name], 1) for name in ("calibration_labels", "test_labels")}
    first, second = (certify_logits(d, tmp_path / str(n), method="auto") for n, d in enumerate((data, other)))
    assert first.certificate.details == second.certificate.details
    assert first.diagnostics["frontier"] == second.diagnostics["frontier"]
    assert first.rule.threshold != second.rule.threshold
    assert "frontier" not in json.loads((first.folder / "certificate.json").read_text())
    assert "Coverage is guaranteed. Set size and cost are estimates" in text_of(first)


def test_a_default_run_saves_a_frontier_for_every_method(tmp_path):
    methods = certify_logits(arrays(), tmp_path).diagnostics["frontier"]["methods"]
    assert set(methods) >= {
        "single_exit",
        "pathwise",
        "plain pathwise",
        "tight",
        "stop_then_calibrate",
        "hybrid",
    }
    for cheaper, dearer in (pair for points in methods.values() for pair in pairwise(points)):
        assert cheaper["estimated_cost"] < dearer["estimated_cost"]
        assert cheaper["estimated_set_size"] > dearer["estimated_set_size"]


def test_the_table_says_when_one_exit_would_do_and_when_early_exit_does_not_pay(tmp_path):
    equal, late = arrays(), arrays(labels=20, strength=(0.0, 2.0))
    for role in ("design", "calibration", "test"):
        equal[f"{role}_logits"][:] = equal[f"{role}_logits"][:, 1:2]
    cases = {"equal": equal, "late": late, "rising": arrays(strength=(2.0, 3.0), exits=8, labels=2)}
    texts = {name: text_of(certify_logits(data, tmp_path / name)) for name, data in cases.items()}
    assert "A single exit would do as well: block 1 alone" in texts["equal"]
    assert "Early exit does not pay" in texts["late"] and "does not pay" not in texts["rising"]


def test_an_unreachable_target_is_named(tmp_path):
    text = text_of(certify_logits(arrays(strength=(0.5, 1.0)), tmp_path, method="auto", max_set_size=1.0))
    assert "UNREACHABLE" in text and "nearest reachable point: sets of about" in text


def test_ranges():
    assert ranges([1, 2, 3, 6, 8, 9]) == "1-3, 6, 8-9"
