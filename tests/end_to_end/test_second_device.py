"""Every command on a simulated Apple GPU, which "auto" chooses. To cover a command, add it to COMMANDS."""

import json
import shlex
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import pytest
import torch

import eexit
from eexit.cli import COMMANDS as SUBCOMMANDS
from eexit.cli import main
from eexit.models import Hidden
from eexit.models.heads import Heads
from eexit.run.folder import open_run
from tests import tiny, tiny_decoders
from tests.second_device import GPU, second_device

pytestmark = pytest.mark.xdist_group("second device")

ROLES = "--data.train {train} --data.design {design} --data.calibration {calibration} --data.test {test}"
QUIET = "--trainer.max_epochs 2 --trainer.enable_progress_bar false"
CLASSIFIER = f"{ROLES} {QUIET} --model.backbone {{bert}} --model.exits [2,4] --training.head_lr 0.03"
GENERATION = (
    "{{new_tokens: 4, prompt_tokens: 8, train_prompts: 8, design_prompts: 8, test_prompts: 4, thresholds: 1, "
    "calibration_prompts: 24, short_list: 50, draft_exit: 2, draft_length: 2, disagreement: 0.5}}"
)
DECODER = f"{ROLES} {QUIET} --model.backbone {{llama}} --model.exits [2,4] --model.max_length 32"
IMAGES = (
    "--data.train_rows 40 --data.design_rows 20 --data.calibration_rows 20 --data.test_rows 10 --plain true "
    "--model.exits [2,4] --model.pooling attention --training.regime two_stage"
)
TIMING = "--rows 2 --repeats 2 --batch_size 2"

COMMANDS = {
    "fitted": f"fit {CLASSIFIER} --out {{out}}",
    "joint": f"fit {CLASSIFIER} --training.regime joint --plain true --cpu_threshold false --out {{out}}",
    "images": f"fit --data.path sklearn:digits {IMAGES} {QUIET} --model.backbone {{vit}} --out {{out}}",
    "faster": f"speedup {{classifier}} {ROLES} {QUIET} --model.exits [0,2] --agreement 0.9 --out {{out}}",
    "predict faster": "predict {faster} {test}",
    "evaluate faster": "evaluate {faster}",
    "evaluate images": "evaluate {images}",
    "predict": "predict {fitted} {test}",
    "evaluate": "evaluate {fitted} --json",
    "recalibrated": "certify {fitted} --data.path {calibration} --cpu_threshold false --out {out}",
    "engines": "certify {fitted} --engines [eager-bf16] --out {out}",
    "bounded": "bound {fitted} --bound.steps 3 --bound.draws 100 --out {out}",
    "predict bounded": "predict {bounded} {test}",
    "bench": f"bench {{fitted}} {TIMING} --json",
    "language": f"fit --task language_model {DECODER} --plain true --training.tokens 500 "
    f"--generation '{GENERATION}' --out {{out}}",
    "generate": "generate {language} 'the cat' --json",
    "generate adaptively": "generate {language} 'the cat' --mode adaptive --json",
    "sample": "generate {language} 'the cat' --temperature 0.8 --top_p 0.9 --seed 0",
    "bench generation": f"bench {{language}} {TIMING}",
    "studied": "study --config {study} --cells trained --out {out}",
}
"""Those that compute on the device. {NAME} is the --out of the command with that name, which runs first."""

ON_THE_CPU = {
    "predict tokens": "predict {language} {test}",
    "evaluate tokens": "evaluate {language}",
    "logits": "certify --logits {fitted}/logits.npz --plain true --out {out}",
    "predict exported": "predict {exported} {test}",
    "simulated": "study --config {study} --cells simulated --out {out}",
}
"""Those that keep to the CPU though the device is there."""


@dataclass
class Result:
    status: int
    out: str
    err: str
    operations: int
    """How many ran on the device."""

    @property
    def devices(self):
        return [line for line in self.err.splitlines() if line.startswith("Device: ")]

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Machine:
    """Runs commands. Each of the named ones runs once."""

    def __init__(self, folder, files):
        self.folder, self.files, self.results = folder, files, {}

    def __getitem__(self, name):
        if name in self.files:
            return self.files[name]
        self.result(name)
        return self.folder / name

    def result(self, name):
        if name not in self.results:
            command = (COMMANDS | ON_THE_CPU)[name]
            self.results[name] = self.run(command.replace("{out}", shlex.quote(str(self.folder / name))))
        assert self.results[name].status == 0, self.results[name].err
        return self.results[name]

    def run(self, command, gpu=True):
        words = [word.format_map(self) for word in shlex.split(command)]
        out, err = StringIO(), StringIO()
        with second_device() if gpu else nullcontext() as device, redirect_stdout(out), redirect_stderr(err):
            status = main(words)
        return Result(status, out.getvalue(), err.getvalue(), device.operations if gpu else 0)


@pytest.fixture(scope="module")
def machine(checkpoint, trained_classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second_device")
    roles = tiny.write_roles(folder, sizes=(64, 32, 40, 24))
    files = roles | {
        "bert": checkpoint("bert"),
        "llama": tiny_decoders.save_checkpoint("llama", folder / "llama"),
    }
    files |= {
        "exported": Path(__file__).parents[1] / "fixtures/format_1/export_float32",
        "study": folder / "study.yaml",
    }
    files["vit"] = checkpoint("vit")
    files["classifier"] = str(trained_classifier)
    trained = {
        "data": roles,
        "model": {"backbone": files["bert"], "exits": [2, 4]},
        "trainer": {"max_epochs": 1},
    }
    cells = {"trained": trained, "simulated": {"simulation": {"exits": 2, "labels": 3, "test_rows": 50}}}
    studies = {"firsts": {"class_path": "tests.study.own.FirstLabels"}}
    files["study"].write_text(json.dumps({"seeds": [0, 1], "draws": 1, "cells": cells, "studies": studies}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EEXIT_CACHE", str(folder / "cache"))
        yield Machine(folder, files)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_names_the_device_first_and_runs_on_it(machine, name):
    result = machine.result(name)
    said = [line for line in result.err.splitlines() if not line.startswith("Checking ")]  # A study's cell.
    assert result.devices == said[:1]
    assert result.devices[0] in ("Device: mps.", "Device: mps:0.")
    assert result.operations > 50


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_command_that_keeps_to_the_cpu_says_so(machine, name):
    result = machine.result(name)
    assert result.devices == ["Device: cpu."] and result.operations == 0


def test_export_names_the_cpu_before_it_opens_the_run(machine, tmp_path):
    assert machine.run(f"export {tmp_path}/absent --out {tmp_path}/out").devices == ["Device: cpu."]


def test_every_command_is_covered():
    covered = {command.split()[0] for command in (COMMANDS | ON_THE_CPU).values()}
    # serve loads as predict does, and push computes nothing.
    assert covered | {"export", "serve", "push"} >= set(SUBCOMMANDS)


@pytest.mark.parametrize("name", ["fitted", "bounded"])
def test_a_run_is_served_with_its_bounds_where_it_was_fitted_and_also_on_a_cpu(machine, name):
    run = open_run(machine[name])
    assert [claim.key for claim in (run.certificate, *run.certificate.engines)] == ["eager@mps", "eager@cpu"]
    with second_device():
        assert eexit.load(run.folder).certificate.bounds == run.certificate.bounds != ()
    here = machine.run(f"predict {{{name}}} {{test}}")
    there = machine.run(f"predict {{{name}}} {{test}} --device cpu", gpu=False)
    assert there.devices == ["Device: cpu."] and len(there.rows) == 24 and there.rows == here.rows


def test_the_cpus_threshold_says_its_cost_before_training_and_can_be_added_later(machine):
    said = machine.result("fitted").err
    assert "over the 40 calibration rows" in said and said.index("TFLOP") < said.index("Calibrating")
    for name in ("joint", "recalibrated"):
        assert "TFLOP" not in machine.result(name).err and not open_run(machine[name]).certificate.engines
    refusal = machine.run("predict {joint} {test} --device cpu", gpu=False)
    assert refusal.status == 2 and "--engines '[eager]' --device cpu" in refusal.err
    assert machine.run("certify {joint} --engines [eager] --device cpu --out {joint}-cpu").status == 0
    assert len(machine.run("predict {joint}-cpu {test} --device cpu", gpu=False).rows) == 24


def test_a_run_with_a_threshold_for_the_cpu_alone_is_served_there(machine, text_run):
    for command in (f"predict {text_run.folder} {{test}}", f"evaluate {text_run.folder}"):
        result = machine.run(command)
        assert (result.status, result.devices, result.operations) == (0, ["Device: cpu."], 0)
        assert result.err.count("no threshold for mps") == 1


def test_generation_runs_where_its_thresholds_were_tested(machine):
    assert "were tested on" not in machine.result("generate adaptively").err
    again = "certify {language} --data.path {calibration} --device cpu --out {language}-cpu"
    assert machine.run(again, gpu=False).status == 0
    result = machine.run("generate {language}-cpu 'the cat' --mode adaptive")
    assert result.devices == ["Device: cpu."] and "were tested on" not in result.err


def test_the_bench_does_not_call_the_device_a_cpu(machine):
    assert json.loads(machine.result("bench").out)["device"].startswith("mps")


FAULTS = {
    "mixed devices in add": lambda there, here: there + here,
    "mixed devices in cat": lambda there, here: torch.cat([there.exp()[:2], here]),
    "mixed devices in linear": lambda there, here: torch.nn.Linear(3, 3).to(GPU)(here),
    "mixed devices in add_": lambda there, here: here.sum().add_(there.sum()),
    "mixed devices in __getitem__": lambda there, here: here[there > 0],
    "mixed devices in __setitem__": lambda there, here: there.__setitem__(here > 0, here),
    "float64": lambda there, here: there.double(),
    "float64.": lambda there, here: here.double().to(GPU),
    "refuses float64": lambda there, here: there.sum(dtype=torch.float64),
    "NumPy": lambda there, here: there.numpy(),
    "generator": lambda there, here: there.multinomial(1, generator=torch.Generator()),
    "nobody waits": lambda there, here: here.to(GPU, non_blocking=True),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_device_refuses_what_a_real_one_does(message):
    with second_device(), pytest.raises(pytest.fail.Exception, match=message):
        FAULTS[message](torch.ones(3, device=GPU), torch.ones(3))


def test_faults_that_no_cpu_would_show_fail_a_command(machine, monkeypatch):
    machine.result("fitted")
    mask, forward = Hidden.mask.fget, Heads.forward
    faults = {
        "mixed devices": (Hidden, "mask", property(lambda h: None if mask(h) is None else mask(h).cpu())),
        "float64": (Heads, "forward", lambda *args: forward(*args).double().float()),
    }
    for message, fault in faults.items():
        monkeypatch.setattr(*fault)
        assert machine.run("evaluate {fitted} --device cpu", gpu=False).status == 0
        with pytest.raises(pytest.fail.Exception, match=message):
            machine.run("evaluate {fitted}")
        monkeypatch.undo()
