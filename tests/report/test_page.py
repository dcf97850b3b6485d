import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from eexit.pipeline.certify import certify_logits
from eexit.report.coverage import size_range
from eexit.report.run_page import input_cell
from eexit.report.sections import interval
from tests import tiny
from tests.guarantees.synthetic import arrays

HOSTILE = '<img src=x onerror="alert(1)">{{ 7 * 7 }}$x^$'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((run.folder / "report.html").read_text())
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_guarantee_comes_first_and_the_figures_are_the_runs(text_run):
    page, metrics = Page(text_run), text_run.metrics
    order = [
        "What is guaranteed",
        text_run.certificate.statement,
        "It assumes",
        "What it saves",
        "By true label",
    ]
    order += ["Where rows stop", "Set sizes", "NOT CERTIFIED", "Examples", "How it was made"]
    places = [page.text.index(part) for part in order]
    assert places == sorted(places)
    assert f"{1 - metrics['flops_fraction']:.0%} of the full model's compute is saved" in page.text
    assert f"{metrics['coverage']:.3f} (" in page.text


def test_the_page_fetches_nothing(text_run):
    tags = Page(text_run).tags
    assert not {"script", "link", "iframe"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert sources and all(source.startswith("data:image/") for source in sources)


def test_the_breakdowns_add_up_to_the_whole(text_run):
    metrics = text_run.metrics
    for parts in text_run.diagnostics["test"].values():
        assert sum(part["n_test"] for part in parts) == metrics["n_test"]
        covered = sum(part["n_test"] * part["coverage"] for part in parts)
        assert covered == pytest.approx(metrics["coverage"] * metrics["n_test"])


@pytest.mark.parametrize("examples", [0, 3])
def test_examples_stay_text_and_can_be_left_out(fit_text, tmp_path, examples):
    rows = [(f"{text} {HOSTILE}", label) for text, label in tiny.sentences(20, seed=7)]
    data = {"test": str(tiny.write_csv(tmp_path / "test.csv", rows))}
    page = Page(fit_text(tmp_path / "run", data=data, trainer={"max_epochs": 1}, examples=examples))
    assert page.text.count(HOSTILE) == examples
    assert not any("onerror" in attributes for _, attributes in page.tags)


def test_an_uncertified_run_promises_nothing(tmp_path):
    text = Page(certify_logits(arrays(), tmp_path, method="naive")).text
    assert "Not certified" in text and not re.search("What is guaranteed|promised", text)


def test_an_image_is_shown_small_and_without_its_metadata():
    image = Image.fromarray(np.zeros((500, 300, 3), dtype=np.uint8))
    image.info["icc_profile"] = bytes(range(256)) * 40
    assert input_cell(image).uri.startswith("data:image/png") and len(input_cell(image).uri) < 400


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (88, 99), (50, 50)])
def test_intervals_are_scipys_exact_ones(hits, n):
    assert interval(hits / n, n) == pytest.approx(tuple(binomtest(hits, n).proportion_ci()), abs=1e-9)


def test_set_sizes_share_ranges_that_double():
    assert [size_range(size) for size in (5, 6, 10, 11, 20, 21)] == [
        "5",
        *["6 to 10"] * 2,
        *["11 to 20"] * 2,
        "21 to 40",
    ]
