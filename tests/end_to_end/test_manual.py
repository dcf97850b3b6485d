"""The manual's commands and examples, run in its order on tiny stand-ins for its models and files."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import eexit
from eexit.cli import main
from tests import tiny, tiny_decoders
from tests.guarantees.synthetic import arrays

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
TOO_LARGE = re.compile("cifar|cuda|intents-gpu|--config (ddp|wandb)")
"""These need a download or a GPU. Other tests parse every recipe, and run DDP and W&B."""
MODEL = "sentence-transformers/all-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUICK = "--trainer.max_epochs 2 --trainer.accelerator cpu --trainer.enable_progress_bar false"
QUICK_GENERATION = "--generation.new_tokens 8 --generation.thresholds 2 --training.tokens 2000"

pytestmark = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def follow(checkpoint, trained_classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for seed, name in enumerate(["intents", "reviews", "new", "march", "fresh", "old", "recent", "texts"]):
        tiny.write_csv(folder / f"{name}.csv", tiny.sentences(400, seed))
    texts = [text for text, _ in tiny.sentences(240, seed=9)]
    (folder / "texts.txt").write_text("\n".join(texts))
    tiny.write_csv(folder / "texts.csv", [(text,) for text in texts], ["text"])
    tiny.write_csv(folder / "logs.csv", [(text,) for text, _ in tiny.sentences(400, seed=8)], ["text"])
    tiny.write_csv(folder / "tickets.csv", list(enumerate(texts[:20])), ["id", "text"])
    tiny.write_csv(folder / "other.csv", [("zzz " * count,) for count in range(1, 9)], ["text"])
    (folder / "articles").mkdir()
    for place, split in enumerate(["train", "validation", "test"]):
        lines = (f" = Article {n} = \n{texts[n]}\n" for n in range(place, len(texts), 3))
        (folder / f"articles/{split}.txt").write_text("".join(lines))
    for name in ("logits", "mine"):
        np.savez(folder / name, **arrays())
    decoder = tiny_decoders.save_checkpoint("gpt2", folder / "decoder")

    def looser(source):
        """With a tiny classifier, and a level that so few rows can support."""
        return re.sub(r"(agreement[ =])0\.9\d", r"\g<1>0.9", source).replace(
            CLASSIFIER, str(trained_classifier)
        )

    def stand_ins(command):
        if command.startswith("eexit speedup"):
            return f"{looser(command)} {QUICK} --model.exits [1] --model.pooling fixed"
        if not command.startswith("eexit fit"):
            return command.replace("FOLDER", "articles").replace(
                "calibration_rows 1000", "calibration_rows 40"
            )
        if "wikitext" in command:
            return f"{command} {QUICK} --data.path articles --data.name null --model.backbone {decoder}"
        if "language_model" in command:
            return f"{command} {QUICK} {QUICK_GENERATION} --model.backbone {decoder}"
        data = "" if "--data." in command else "--data.path reviews.csv"
        return f"{command} {QUICK} {data} --model.backbone {checkpoint('bert')} --model.max_length 32"

    def follow(page, examples):
        done = 0
        for language, source in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if language == "python" and examples:
                exec(looser(source).replace(MODEL, str(checkpoint("bert"))), {"eexit": eexit})
                done += 1
            for command in source.replace("\\\n", "").splitlines() if language == "sh" else ():
                if command.startswith("eexit ") and not TOO_LARGE.search(command):
                    words = shlex.split(stand_ins(command.partition(" > ")[0].partition(" # ")[0]))
                    assert main(words[1:]) == 0, command
                    done += 1
        return done

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert follow("README.md", examples=True) and follow("docs/training.md", examples=True)
        assert (folder / "runs/intents/report.html").exists()
        yield follow


@pytest.mark.parametrize(
    "page",
    [
        "python",
        "speedup",
        "answers",
        "predicting",
        "speed",
        "data",
        "bounds",
        "exit-rules",
        "auto",
        "language-models",
        "generation",
    ],
)
def test_a_pages_commands_and_examples_run(follow, page):
    assert follow(f"docs/{page}.md", examples=True)


@pytest.mark.parametrize("page", ["guarantees", "logits"])
def test_the_commands_run_of_pages_whose_examples_stand_alone(follow, page):
    assert follow(f"docs/{page}.md", examples=False)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
