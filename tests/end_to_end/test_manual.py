"""The manual's commands and examples, run in its order on tiny stand-ins for its models and files."""

import contextlib
import io
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import pytest

import eexit
from eexit.cli import main
from eexit.serving.http import PORT
from tests import tiny, tiny_decoders
from tests.serving.server import running

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [str(page.relative_to(ROOT)) for page in (*sorted(ROOT.glob("*.md")), *MANUAL)]
MODEL = "sentence-transformers/all-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUICK = "--trainer.max_epochs 2 --trainer.accelerator cpu"
QUICK_GENERATION = "--generation.new_tokens 8 --generation.thresholds 2 --training.tokens 2000"
MOST_WORDS = 30_000

pytestmark = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def follow(checkpoint, trained_classifier, tmp_path_factory):
    """Follows a page once, and gives what each step printed, its variables and the server's replies."""
    folder = tmp_path_factory.mktemp("manual")
    for seed, name in enumerate(["tickets", "march"]):
        tiny.write_csv(folder / f"{name}.csv", tiny.sentences(700, seed))
    for seed, name in enumerate(["logs", "fresh", "texts"], 5):
        tiny.write_csv(folder / f"{name}.csv", [(text,) for text, _ in tiny.sentences(300, seed)], ["text"])
    new = [(number, *row) for number, row in enumerate(tiny.sentences(100, seed=3))]
    tiny.write_csv(folder / "new.csv", new, ["id", "text", "truth"])
    tiny.write_csv(folder / "other.csv", [("zzz " * count,) for count in range(1, 9)], ["text"])
    decoder = tiny_decoders.save_checkpoint("gpt2", folder / "decoder")

    def smaller(source):
        """With a tiny model, and levels that so few rows can support."""
        source = re.sub(r"(agreement[ =])0\.9\d", r"\g<1>0.9", source).replace(
            "max_error 0.05", "max_error 0.3"
        )
        return source.replace(CLASSIFIER, str(trained_classifier)).replace(MODEL, checkpoint("bert"))

    def stand_in(command):
        """Other tests run DDP, W&B and the outside baselines."""
        command = re.sub(r"--config (ddp|wandb)|--trainer\.logger\.\w+ \w+", "", smaller(command))
        if "language_model" in command:
            return f"{command} {QUICK} {QUICK_GENERATION} --model.backbone {decoder}"
        more = {
            "speedup": f"{QUICK} --model.exits [1] --model.pooling fixed",
            "fit": f"{QUICK} --model.exits [1,4] --training.head_lr 0.03 --training.batch_size 16",
            "bench": "--outside false --rows 8 --repeats 2",
        }
        return f"{command} {more.get(command.split()[1], '')}"

    followed = {}

    def follow(page):
        if page in followed:
            return followed[page]
        found = SimpleNamespace(printed=[], names={"__name__": "example"}, replies=[])
        blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        with contextlib.ExitStack() as servers, mock.patch("eexit.cli.serve.serve") as serve:
            for language, source in blocks:
                for step in source.replace("\\\n", "").splitlines() if language == "sh" else [source]:
                    text = io.StringIO()
                    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
                        if language == "python":
                            exec(smaller(step), found.names)
                        elif step.startswith("eexit "):
                            assert main(shlex.split(stand_in(step))[1:]) == 0, text.getvalue()
                    found.printed.append(text.getvalue())
                    if step.startswith("eexit serve"):
                        assert serve.call_args.args[2] == PORT
                        client = servers.enter_context(running(eexit.load(step.split()[2])))
                    elif step.startswith("curl"):
                        _, address, _, body = shlex.split(step)
                        reply = client(address.removeprefix(f"localhost:{PORT}"), json.loads(body))
                        found.replies.append(reply.content)
        followed[page] = found
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield follow


def test_speeding_up_a_model(follow, trained_classifier):
    import transformers

    found, texts = follow("docs/guides/speed-up.md"), pd.read_csv("new.csv").text.tolist()
    original = [
        each["label"] for each in transformers.pipeline("text-classification", str(trained_classifier))(texts)
    ]
    assert (pd.read_csv("labels.csv").label == original).mean() >= 0.9
    for folder in ("runs/fast", "exports/fast", "runs/fast-98"):
        predictor = eexit.load(folder)
        assert predictor.certificate.certified
        assert pd.Series([each.label for each in predictor(texts)]).eq(original).mean() >= 0.9
    table = found.printed[0]
    assert re.search(r"time +[\d.]+ ms a row .* beside [\d.]+ ms", table)
    assert "eexit predict runs/fast FILE" in table and "eexit export runs/fast --int8" in table


def test_routing_tickets(follow):
    found = follow("docs/guides/route-tickets.md")
    answers, new = pd.read_csv("answers.csv"), pd.read_csv("new.csv")
    assert answers.id.tolist() == new.id.tolist()
    assert answers.answered.mean() > 0.5
    assert (answers.label != new.truth)[answers.answered].mean() <= 0.3
    assert found.names["answers"].answered.tolist() == answers.answered.tolist()
    assert re.search(r"strange rows +of 8 examples", found.printed[-1])


def test_prediction_sets(follow):
    follow("docs/guides/sets.md")
    sets, truths = pd.read_json("sets.jsonl", lines=True), pd.read_csv("new.csv").truth
    assert sum(truth in members for truth, members in zip(truths, sets["set"], strict=True)) >= 85
    assert set(sets["exit"]) == {1}  # A budget of 3 takes every label.
    cheap = eexit.open_run("runs/cheap")
    assert cheap.certificate.certified and cheap.certificate.details["search"]["asked"] == "auto"


def test_training_with_lora(follow):
    [log] = follow("docs/guides/gpus.md").printed
    run = eexit.open_run("runs/lora")
    assert run.certificate.certified and not run.certificate.frozen_backbone
    assert len(re.findall(r"\w+=", re.search(r"After epoch 2.*", log)[0])) == 5


def test_deploying(follow):
    follow("docs/guides/route-tickets.md")
    ranked, whole = follow("docs/guides/deploy.md").replies
    expected = eexit.load("exports/router")("my card has not arrived")
    assert (whole["label"], whole["answered"]) == (expected.label, expected.answered)
    assert ranked[0]["label"] == (expected.label if expected.answered else "UNANSWERED")
    old, new = (eexit.open_run(f"runs/{name}").certificate for name in ("router", "router-march"))
    assert new.certified and new.n_calibration > old.n_calibration


def test_own_modules_and_logits(follow):
    found = follow("docs/guides/own-model.md")
    assert eexit.open_run("runs/mine").metrics.coverage > 0.87
    assert eexit.open_run("runs/mine-answers").certificate.method == "selective"
    assert eexit.open_run("runs/own").certificate.n_calibration == 397
    new = pd.read_csv("new.csv")
    answers = eexit.load("runs/my-trainer")(new.text.tolist())
    assert sum(truth in each.set for truth, each in zip(new.truth, answers, strict=True)) >= 80
    assert eexit.evaluate("runs/mlp", backbone=found.names["TinyMlp"]())["accuracy"] > 0.8


def test_generating(follow):
    found = follow("docs/guides/generate.md")
    full = found.names["model"].generate("The harbour was built in", mode="full").text
    assert full and found.printed[-1].endswith(full)


@pytest.mark.parametrize(
    ("page", "run"),
    [
        ("README.md", "tickets"),
        ("docs/reference/python.md", "from-frame"),
        ("docs/reference/engines.md", "sets-bf16"),
        ("docs/reference/methods.md", "patient"),
        ("docs/research/bounds.md", "sets-bound"),
    ],
)
def test_the_other_pages(follow, page, run):
    for needed in ("sets", "own-model"):
        follow(f"docs/guides/{needed}.md")
    follow(page)
    assert eexit.open_run(f"runs/{run}").certificate.certified == (run != "patient")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in links(ROOT / page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_the_manual_stays_short():
    assert set(MANUAL) <= {target for target, _ in links(ROOT / "README.md")}
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS
