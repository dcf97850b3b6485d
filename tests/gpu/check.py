"""`make gpu`: run eexit on this machine's GPU, with no download, and print one table of pass or fail."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from eexit.devices import choose_device
from eexit.errors import EexitError

ROOT = Path(__file__).parents[2]
PARTS = ("commands", "tests", "bench")
ROWS, NEW_ROWS = 3000, 200


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list
    """Python's."""
    device: str | None = None
    """The kind that it must name."""
    problem: Callable[[str], str | None] | None = None
    """Reads its standard output, which is otherwise shown."""


def write_inputs(folder):
    """Labelled texts, new ones, and random weights in the shape of all-MiniLM-L6-v2."""
    import transformers

    from tests import tiny

    rows = tiny.sentences(ROWS + NEW_ROWS, seed=0)
    tiny.write_csv(folder / "rows.csv", rows[:ROWS])
    tiny.write_csv(folder / "new.csv", rows[ROWS:])
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    transformers.BertModel(transformers.BertConfig(vocab_size=80, **sizes)).save_pretrained(folder / "bert")
    tiny.tokenizer("bert").save_pretrained(folder / "bert")
    return [label for _, label in rows[ROWS:]]


def command_steps(folder, device, named):
    """No command is told the device, unless it was `named`."""
    labels = write_inputs(folder)
    run, digits = folder / "run", folder / "digits"
    training = ["--trainer.accelerator", device.type] if named else []
    serving = ["--device", str(device)] if named else []

    def uncertified(run):
        certificate = json.loads((run / "certificate.json").read_text())
        if not certificate["certified"] or certificate["device"] != device.type:
            return f"no certificate for {device.type}"
        return None

    def poor_sets(output):
        sets = [json.loads(line)["set"] for line in output.splitlines()]
        covered = sum(label in found for label, found in zip(labels, sets, strict=True)) / len(sets)
        size = sum(map(len, sets)) / len(sets)
        return None if covered >= 0.8 and size <= 2 else f"coverage {covered:.2f}, set size {size:.2f}"

    def other_coverage(output):
        found, fitted = (
            json.loads(text)["coverage"] for text in (output, (run / "metrics.json").read_text())
        )
        return None if abs(found - fitted) <= 0.01 else f"coverage {found:.3f}, but {fitted:.3f} in the fit"

    fit = ["-m", "eexit", "fit", *training, "--cache", folder / "cache"]
    texts = ["--data.path", folder / "rows.csv", "--model.backbone", folder / "bert", "--out", run]
    predict = ["-m", "eexit", "predict", run, folder / "new.csv"]
    return [
        Step("fit", [*fit, *texts], device.type, lambda _: uncertified(run)),
        Step("predict", [*predict, *serving], device.type, poor_sets),
        Step("evaluate", ["-m", "eexit", "evaluate", run, "--json", *serving], device.type, other_coverage),
        Step("predict on the CPU", [*predict, "--device", "cpu"], "cpu", poor_sets),
        Step(
            "fit a whole ViT",
            [*fit, "--config", "demo", "--out", digits],
            device.type,
            lambda _: uncertified(digits),
        ),
    ]


def pytest_steps():
    workers = ["--numprocesses", "auto", "--maxprocesses", "6", "--dist", "loadgroup"]
    return [Step("tests/gpu", ["-m", "pytest", "tests/gpu", *workers])]


def bench_steps(models):
    options = [
        "--flops_fraction",
        "0.5",
        "--engine",
        "graphs-bf16",
        "--batch_size",
        "[1,64]",
        "--device",
        "cuda",
    ]
    steps = []
    for model in models:
        steps.append(Step(f"launches, {model}", ["benchmarks/gpu_time.py", model]))
        steps.append(Step(f"bench, {model}", ["-m", "eexit", "bench", "--replay", model, *options], "cuda"))
    return steps


def problem_of(step):
    """Run the step. None if it passes."""
    done = subprocess.run(
        [sys.executable, *map(str, step.arguments)],
        cwd=ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE if step.problem else None,
        stderr=subprocess.PIPE,
        text=True,
    )
    print(done.stderr[-4000:], file=sys.stderr, flush=True)
    if done.returncode:
        return f"exit status {done.returncode}"
    if step.device and f"Device: {step.device}" not in done.stderr:
        return f"it did not run on {step.device}"
    try:
        return step.problem and step.problem(done.stdout)
    except (ValueError, KeyError, OSError) as error:
        return f"unreadable result: {error!r}"


def run_steps(steps, title):
    """Run them all, even after a failure, and print the table. Gives the exit status."""
    lines, failed = [f"{'Step':<24}{'Result':<8}{'Seconds':>8}"], False
    for step in steps:
        print(f"== {step.name}", flush=True)
        start = time.perf_counter()
        problem = problem_of(step)
        seconds = time.perf_counter() - start
        lines.append(
            f"{step.name:<24}{'FAIL' if problem else 'pass':<8}{seconds:>8.1f}  {problem or ''}".rstrip()
        )
        failed |= bool(problem)
    print("", title, *lines, sep="\n")
    return int(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="*", default=["bert-base", "vit-large"], help="Those to time.")
    parser.add_argument("--device", default="auto", help="cpu tries this script on a machine with no GPU.")
    options = parser.parse_args()
    try:
        device = choose_device(options.device)
    except EexitError as error:
        return str(error)
    named = options.device != "auto"
    if device.type == "cpu" and not named:
        return "This needs a GPU."
    if device.type != "cuda" and "commands" not in options.parts:
        return "This needs a CUDA GPU."
    cuda = device.type == "cuda"
    title = f"{torch.cuda.get_device_name(device) if cuda else device.type}, torch {torch.__version__}"
    with tempfile.TemporaryDirectory() as folder:
        steps = command_steps(Path(folder), device, named) if "commands" in options.parts else []
        steps += pytest_steps() if cuda and "tests" in options.parts else []
        steps += bench_steps(options.models) if cuda and "bench" in options.parts else []
        return run_steps(
            steps, title if cuda else f"{title}. The graphs engines need CUDA, and were not run."
        )


if __name__ == "__main__":
    sys.exit(main())
