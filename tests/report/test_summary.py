from eexit.pipeline.certify import certify_logits
from eexit.report.summary import summary
from tests.guarantees.synthetic import arrays


def text_of(run):
    return summary(run)


def test_users_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "a\x1b[2Jb", "c", "d", "e"]
    run = certify_logits(arrays() | {"label_names": names}, tmp_path, method="mondrian_label")
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert "\x1b" not in text_of(run) and r"a\x1b[2Jb" in text_of(run)


def test_only_a_certified_run_is_called_guaranteed(tmp_path):
    texts = {
        name: text_of(certify_logits(arrays(), tmp_path / name, method=name))
        for name in ("pathwise", "naive")
    }
    assert texts["pathwise"].startswith("Guaranteed") and "covers at least" in " ".join(
        texts["pathwise"].split()
    )
    assert texts["naive"].startswith("NOT CERTIFIED") and "covers" not in texts["naive"]
