import csv
import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from eexit import EexitError
from eexit.cli import main
from eexit.run.logits import read_outputs
from eexit.study.cells import SeedOutputs, Simulation
from eexit.study.config import StudyConfig
from eexit.study.runner import open_cells, run_study
from eexit.study.trained import Trained
from tests import tiny
from tests.study import own

SMALL = {"exits": 4, "labels": 3, "design_rows": 60, "calibration_rows": 50, "test_rows": 70}
FIRST_LABELS = {"firsts": {"class_path": "tests.study.own.FirstLabels"}}


def config(**changes):
    cells = {"a": {"simulation": SMALL}}
    return {"seeds": [0, 1, 2], "draws": 2, "cells": cells, "studies": FIRST_LABELS} | changes


def comparing(methods, **options):
    return config(studies={"comparison": {"methods": methods, **options}})


@pytest.fixture(autouse=True)
def forget():
    own.MEASURED.clear()
    own.FAILING_SEEDS.clear()


@pytest.fixture
def text_cell(checkpoint, role_files):
    return {
        "data": role_files,
        "model": {"backbone": checkpoint("bert")},
        "training": {"head_lr": 0.03, "solve_heads": False},
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    }


def keys(outputs):
    return outputs.rows.keys.tolist()


@pytest.mark.parametrize("roles", ["redrawn", "subsampled", "fixed"])
def test_draws_divide_only_the_calibration_and_test_rows(roles):
    outputs = Simulation(**SMALL).outputs(0)
    logits_of = {k: row for o in outputs.values() for k, row in zip(keys(o), o.logits, strict=True)}
    draws = list(SeedOutputs(0, outputs, roles).draws(3))
    assert len({tuple(keys(draw.calibration)) for draw in draws}) == (1 if roles == "fixed" else 3)
    for draw, nested in zip(draws, SeedOutputs(0, outputs, roles).draws(3, calibration_rows=20), strict=True):
        assert sorted(keys(draw.calibration) + keys(draw.test)) == sorted(
            keys(outputs["calibration"]) + keys(outputs["test"])
        )
        assert (keys(draw.test) == keys(outputs["test"])) == (roles != "redrawn")
        assert keys(nested.calibration) == keys(draw.calibration)[:20]
        expected = torch.stack([logits_of[key] for key in keys(draw.test)])
        assert torch.equal(draw.test.gather(lambda chunk: chunk.logits), expected)
    other_seed = next(SeedOutputs(1, outputs, roles).draws(1))
    assert (keys(other_seed.calibration) == keys(draws[0].calibration)) == (roles == "fixed")


def test_a_cell_is_trained_as_fit_trains_and_only_once(text_cell, fit_text, tmp_path, monkeypatch):
    settings = StudyConfig.load(config(seeds=[7], cells={"a": text_cell}, latency=True))
    source = open_cells(settings, settings.plan(), tmp_path / "cache")["a"]
    heads, run = source.prepare(7)(), fit_text(tmp_path / "run", seed=7, trainer={"max_epochs": 2})
    for role, expected in read_outputs(run.folder / "logits.npz")[0].items():
        found = heads.outputs[role]
        assert torch.equal(found.labels, expected.labels)
        torch.testing.assert_close(found.logits.read(), expected.logits.read())
    assert (heads.n_train, len(heads.outputs["train"]), len(heads.complexity.kls)) == (301, 301, 4)

    monkeypatch.setattr(Trained, "train", lambda *_: pytest.fail("trained again"))
    again = comparing({"last_exit": {}}) | {"seeds": [7], "cells": {"renamed": text_cell}, "latency": True}
    means = run_study(again, tmp_path / "out", cache=tmp_path / "cache")["comparison"]["means"]
    assert means[["flops_fraction", "latency_fraction"]].iloc[0].tolist() == pytest.approx([1, 1], abs=0.5)

    rows = list(csv.reader(Path(text_cell["data"]["test"]).read_text().splitlines()))[1:]
    relabelled = tiny.write_csv(tmp_path / "test.csv", [[rows[0][0], "other"], *rows[1:]])
    for change in ({"data": text_cell["data"] | {"test": str(relabelled)}}, {"trainer": {"max_epochs": 3}}):
        settings = StudyConfig.load(config(cells={"a": text_cell | change}))
        assert open_cells(settings, settings.plan(), tmp_path / "cache")["a"].folder != source.folder


def test_a_stopped_study_resumes_and_a_changed_one_measures_again(tmp_path):
    unbroken = run_study(config(), tmp_path / "unbroken")["firsts"]["firsts"]
    own.FAILING_SEEDS.add(2)
    with pytest.raises(KeyboardInterrupt):
        run_study(config(), tmp_path / "out")
    own.FAILING_SEEDS.clear()
    own.MEASURED.clear()
    pd.testing.assert_frame_equal(run_study(config(), tmp_path / "out")["firsts"]["firsts"], unbroken)
    assert own.MEASURED == [2]
    run_study(tmp_path / "out/config.yaml", tmp_path / "out", seeds=[0, 1, 2, 3])
    assert own.MEASURED == [2, 3]
    assert len(run_study(config(draws=3), tmp_path / "out")["firsts"]["firsts"]) == 9


def test_an_edited_method_is_measured_again(tmp_path, monkeypatch):
    module = tmp_path / "edited_method.py"
    module.write_text("from eexit.methods.pathwise import Pathwise\nclass Mine(Pathwise): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = comparing({"mine": {"class_path": "edited_method.Mine"}}) | {"seeds": [0]}
    for parts in (1, 2):
        run_study(settings, tmp_path / "out")
        assert len(list((tmp_path / "out/.parts").iterdir())) == parts
        module.write_text(module.read_text() + "# Edited.\n")


def test_a_method_of_ones_own_is_paired_with_the_others_in_any_number_of_processes(tmp_path):
    mine = {"class_path": "tests.study.own.SkipsShallowExits", "init_args": {"skipped": 2}}
    settings = comparing(
        {"pathwise": {"plain": True, "schedule": {"exits": [3, 4]}}, "mine": mine, "minse": {}}
    )
    tables = run_study(settings, tmp_path / "one")["comparison"]
    differences = tables["differences"].set_index("method")
    assert (differences.loc["mine", ["estimate", "low", "high"]] == 0).all(axis=None)
    assert set(tables["replicates"]["calibrated"]) == {"pathwise", "skips_shallow_exits", "minse"}
    run_study(settings, tmp_path / "two", workers=2)
    assert (tmp_path / "two/report.html").read_text() == (tmp_path / "one/report.html").read_text()


def test_the_command_lays_a_config_over_its_base(tmp_path, capsys):
    outputs = Simulation(**SMALL).outputs(0)
    arrays = {
        f"{r}_{part}": getattr(o, part).numpy() for r, o in outputs.items() for part in ("logits", "labels")
    }
    np.savez(tmp_path / "own.npz", **arrays)
    (tmp_path / "base.yaml").write_text(yaml.safe_dump(config()))
    (tmp_path / "top.yaml").write_text("base: base.yaml\ncells: {a: null, b: {logits: own.npz}}")
    args = ["--config", f"{tmp_path}/top.yaml", "--out", f"{tmp_path}/out", "--data_folder", str(tmp_path)]
    assert (
        main(["study", *args, "--seeds", "[4,5]", "--draws", "3", "--studies", "firsts", "--cells", "[b]"])
        == 0
    )
    printed = capsys.readouterr()
    assert printed.out == f"{tmp_path}/out/report.html\n"
    assert "Measured 2/2: b, seed 5." in printed.err
    table = pd.read_csv(tmp_path / "out/firsts/firsts.csv")
    assert table[["cell", "seed"]].to_numpy().tolist() == [["b", 4]] * 3 + [["b", 5]] * 3
    assert "Every seed has the same logits" in (tmp_path / "out/report.html").read_text()


def test_recipes_apply_in_order():
    cell = {"recipes": ["paper2/bert", "paper2/sst2"], "trainer": {"max_epochs": 1}}
    found = StudyConfig.load(config(cells={"a": cell})).cells["a"]
    assert (found.model.head, found.data.name, found.trainer) == ("pooler", "sst2", {"max_epochs": 1})


def test_names_stay_text(tmp_path):
    name = "=1+<script>$x^$"
    settings = comparing({name: {"method": "naive"}}) | {
        "title": name,
        "cells": {name: {"simulation": SMALL}},
    }
    run_study(settings, tmp_path)
    assert "<script>" not in (tmp_path / "report.html").read_text()
    assert "=1+&lt;script&gt;$x^$" in (tmp_path / "comparison/coverage.svg").read_text()
    for file in tmp_path.rglob("*.csv"):
        assert set(pd.read_csv(file)["cell"]) == {f"'{name}"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(seed=1), "seed: there is no such option"),
        (config(seeds=[1, 1]), "repeated seed"),
        (config(draws=0), "draws: Input should be greater"),
        (config(base="nowhere"), "neither a file nor a shipped recipe"),
        (config(cells={"a": {}}), "cells.a: A cell needs exactly one"),
        (config(cells={"a": {"data": {"pth": 1}, "model": {}}}), "cells.a.data.pth: there is no such"),
        (config(cells={"a": {"logits": ["x.npz", "y.npz"]}}), "2 files for 3 seeds"),
        (config(cells={"a": {"logits": "x.npz"}}), "cells.a: The logits file x.npz does not exist"),
        (config(cells={"a": {"simulation": {"test_rows": 10**7}}}), "over the limit"),
        (config(cells={"a": {"recipes": ["demo"], "trainer": {"devices": 2}}}), "one device"),
        (config(cells={"a": {"recipes": ["sst2_bert"]}}, data_folder="absent"), "Set data_folder"),
        (config(studies={"../up": {}}), "lower-case letters"),
        (config(studies={"tables": {}}), "studies.tables: kind: tables is unknown"),
        (config(studies={"floors": {"cells": ["b"]}}), "cells: b is unknown"),
        (config(studies={"floors": {"deltas": [0.1, 0.05]}}), "studies.floors.deltas: list one value"),
        (config(studies={"grid": {"methods": {"naive": {}}}}), "on the cell a: exits goes up to 24"),
        (comparing({"pathwize": {}}), "methods.pathwize: method pathwize is unknown"),
        (comparing({"naive": {"minse": {"eta": 1}}}), "does not read minse"),
        (comparing({"naive": {}}, reference="tight"), "tight is not one of its methods"),
        (comparing({"naive": {}}, calibration_rows=51), "needs 51 calibration rows"),
        (comparing({"mine": {"class_path": "absent.Mine"}}), "absent.Mine cannot be imported"),
        (comparing({"mine": {"class_path": "pathlib.Path"}}), "not a complete subclass"),
        (
            comparing({"mine": {"class_path": "tests.study.own.SkipsShallowExits", "init_args": {"x": 1}}}),
            "It has: skipped",
        ),
    ],
)
def test_a_slip_is_named_before_anything_is_measured(settings, message, tmp_path):
    with pytest.raises(EexitError, match=re.escape(message)):
        run_study(settings, tmp_path)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("text", "message"), [("base: own.yaml", "its own base"), ("cells: &a {b: *a}", "aliases are expanded")]
)
def test_an_endless_config_is_refused(text, message, tmp_path):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(EexitError, match=message):
        run_study(tmp_path / "own.yaml", tmp_path / "out")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(EexitError, match="neither empty nor a study's folder"):
        run_study(config(), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_tables_reach_wandb(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        means = run_study(comparing({"naive": {}}), tmp_path / "out", wandb={"project": "p"})["comparison"][
            "means"
        ]
    finally:
        wandb.teardown()
    logged = json.loads(
        next((tmp_path / "out/wandb").glob("offline*/files/media/table/*/means*")).read_text()
    )
    assert dict(zip(logged["columns"], logged["data"][0], strict=True))["coverage"] == means["coverage"][0]


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/research/studies.md").read_text()
    module = types.ModuleType("my_methods")
    monkeypatch.setitem(sys.modules, "my_methods", module)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    assert module.tables["means"]["exits_read"].tolist() == [12, 12, 8]
    extended = StudyConfig.load(yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]))
    assert extended.plan()["selection"].arms()[-1].kind is module.LateStart
