"""`eexit generate`, its Python call and `eexit bench`, as a user meets them."""

import io
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

import eexit
from eexit.bench.generation import prompt_lookup, stock_generate
from eexit.cli import main
from eexit.errors import EexitError
from eexit.generation.generator import Transcript
from tests import tiny_decoders as tiny


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    (folder / "lines.txt").write_text("\n".join(f"{row * 7919 % 1000} cats sat {row}" for row in range(80)))
    sizes = {"design_rows": 8, "calibration_rows": 30, "test_rows": 6}
    eexit.fit_language_model(
        folder / "run",
        eexit.DataSettings(str(folder / "lines.txt"), **sizes),
        eexit.ModelSettings(str(tiny.save_checkpoint("llama", folder / "hub")), max_length=16),
        method=eexit.MethodSettings().updated(plain=True),
        generation=eexit.GenerationSettings(
            new_tokens=8, prompt_tokens=10, train_prompts=16, thresholds=2, draft_exit=3, signal="draft"
        ),
        trainer={"max_epochs": 1, "enable_progress_bar": False, "accelerator": "cpu"},
    )
    return str(folder / "run")


@pytest.fixture(scope="module")
def model(run):
    return eexit.load(run, device="cpu")


def test_the_command_prints_the_continuation_alone(run, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a: [b"))
    for prompt, text in (
        ("null", "null"),
        ("007", "007"),
        ("-", "a: [b"),
        ("", ""),
        ("- x ${y}", "- x ${y}"),
    ):
        assert main(["generate", run, "--max_new_tokens", "15", prompt]) == 0
        assert capsys.readouterr().out == model.generate(text, mode="full", max_new_tokens=15).text + "\n"
    assert main(["generate", run, "cats", "--mode", "adaptive", "--disagreement", "0.7"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{model.generate('cats', mode='adaptive', disagreement=0.5)}\n"
    assert "at least 0.9 over the 30 calibration prompts" in printed.err and "at most 0.5" in printed.err


def test_a_file_of_prompts_gives_json_lines_in_order(run, model, tmp_path, capsys):
    prompts = ["1 cat", "naïve 猫 sat there", "x"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    options = ["--top_k", "9", "--seed", "3", "--batch_size", "2"]
    assert main(["generate", run, "--from_file", str(tmp_path / "prompts.txt"), *options]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line.pop("row") for line in lines] == list(range(1, len(prompts) + 1))
    assert lines == [vars(model.generate(text, top_k=9, seed=3 + row)) for row, text in enumerate(prompts)]
    assert lines[0]["tokens"] != model.generate(prompts[0]).tokens
    assert model.generate("x", temperature=2).tokens != model.generate("x", temperature=2).tokens


@pytest.mark.parametrize("mode", ["exact", "adaptive", "full"])
def test_a_stream_is_the_same_text_in_pieces(mode, model):
    pieces = list(model.stream("9 cats", mode=mode, max_new_tokens=40))
    found = model.generate("9 cats", mode=mode, max_new_tokens=40)
    assert len(pieces) > 3 and "".join(pieces) == found.text == tiny.tokenizer().decode(
        found.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def test_text_waits_for_whole_characters_and_keeps_leading_spaces():
    def pieces(tokenizer, prompt, tokens):
        transcript = Transcript(
            SimpleNamespace(tokenizer=tokenizer, shape=SimpleNamespace(end_tokens=())), prompt
        )
        return [transcript.add([token], last=False) for token in tokens]

    single_bytes = tiny.tokenizer().backend_tokenizer
    assert pieces(single_bytes, [40], single_bytes.encode("猫a").ids) == ["", "", "猫", "a"]
    words = Tokenizer(models.WordLevel({"▁the": 0, "▁cat": 1, "s": 2}))
    words.decoder = decoders.Metaspace()
    assert pieces(words, [0], [1, 2, 0]) == [" cat", "s", " the"]


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [
        ("cats", {"threshold": 0.9}, "the threshold is your own"),
        ("cats", {"disagreement": 0.5, "top_p": 0.9}, "sampling was not calibrated"),
        ("cats", {"disagreement": 0.5, "max_new_tokens": 9}, "the calibrated length is 8"),
        ("cats " * 3, {"disagreement": 0.5}, "had at most 10 tokens"),
    ],
)
def test_only_what_was_calibrated_is_called_certified(prompt, options, reason, model):
    assert model.generate("cats", mode="adaptive", disagreement=0.5).certified_disagreement == 0.5
    found = model.generate(prompt, mode="adaptive", **options)
    assert found.certified_disagreement is None and found.mode == "adaptive"
    assert [reason in notice and "not certified" in notice for notice in found.notices] == [True]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "b" * 129], {}, "Prompt 2 has 129 tokens, and the model's context holds 128"),
        ("b" * 10**6, {}, "The prompt has 1,000,000 characters"),
        (["a", None], {}, "Prompt 2 must be text"),
        ("a\udcff", {}, "not valid Unicode"),
        ("a", {"mode": "fast"}, "mode must be"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_p": 0}, "top_p must be"),
        ("a", {"threshold": 0.5}, "an option of adaptive mode"),
        ("a", {"mode": "adaptive", "disagreement": 0.01}, "lowest level of disagreement is 0.1"),
        ("a", {"do_sample": True}, "do_sample is no option"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_bad_requests_are_refused(prompts, options, message, model):
    with pytest.raises(EexitError, match=message):
        model.generate(prompts, **options)


def test_the_command_refuses_clearly_and_warns_of_a_full_context(run, tmp_path, capsys):
    edited = shutil.copytree(run, tmp_path / "edited") / "generation.json"
    edited.write_text(edited.read_text().replace('"threshold": ', '"threshold":  '))
    for args, message in (
        ([run, "b" * 200], "context holds 128 tokens"),
        ([run, "absent.txt", "--from_file"], "absent.txt does not exist"),
        ([str(edited.parent), "a"], "generation.json is not the file that was certified"),
    ):
        assert main(["generate", *args]) == 2
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out
    assert main(["generate", run, "b" * 127, "--max_new_tokens", str(10**12)]) == 0
    assert "context of 128 tokens is full" in capsys.readouterr().err


def test_generating_imports_no_training_library(run):
    script = f"from eexit.cli import main; import sys; main(['generate', {run!r}, 'a']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    assert b"torch" in modules and not {b"lightning", b"datasets", b"wandb", b"transformers"} & set(modules)


def test_bench_times_every_mode_on_the_same_prompts(run, model, capsys, tmp_path):
    assert main(["bench", run, "--json", "--repeats", "2", "--batch_size", "3", "--max_new_tokens", "8"]) == 0
    result = json.loads(capsys.readouterr().out)
    rows = {row["name"]: row for row in result["contestants"]}
    levels = {
        f"adaptive at {each.disagreement:g}": each for each in model.generator.plan.levels if each.certified
    }
    exact = ["stock generate", "prompt lookup", "full depth", "exact"]
    assert list(rows) == [*exact, *levels] and result["prompts"] == 6
    assert {(rows[name]["disagreement"], rows[name]["tokens"]) for name in exact} == {
        (0, rows["full depth"]["tokens"])
    }
    assert rows["exact"]["speedup_over_prompt_lookup"]["value"] == pytest.approx(
        rows["exact"]["tokens_per_second"]["value"] / rows["prompt lookup"]["tokens_per_second"]["value"]
    )
    assert [rows[name]["disagreement"] for name in levels] == [
        each.test.disagreement for each in levels.values()
    ]

    (tmp_path / "more.txt").write_text("one cat\ntwo cats")
    assert (
        main(
            [
                "bench",
                run,
                "--repeats",
                "2",
                "--max_new_tokens",
                "2",
                "--data.path",
                str(tmp_path / "more.txt"),
            ]
        )
        == 0
    )
    assert "2 prompts, 1 at a time" in capsys.readouterr().out


def test_prompt_lookup_fills_the_context_without_drafting_past_it(tmp_path):
    stock = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_checkpoint("gpt2", tmp_path))
    stock.generation_config.eos_token_id = None
    for length in (2, 3, 12):
        prompt = ([5, 6, 7, 8] * stock.config.n_positions)[: stock.config.n_positions - length]
        assert prompt_lookup(stock, length, [prompt]) == stock_generate(stock, length, [prompt])


@pytest.mark.parametrize(("name", "signal"), [("generation", None), ("paper2/gpt2_calm", "margin")])
def test_the_recipes_parse(name, signal, tmp_path):
    from eexit.cli.fit import FitCLI

    options = FitCLI(["--config", name, "--data.path=texts.txt", f"--out={tmp_path}"]).config_init
    assert options.generation.signal == signal
