"""What deploy/ holds. tests/small_install.py checks the small install itself."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import eexit
from eexit.errors import ONLY_IN_FULL_INSTALL
from tests import tiny

ROOT = Path(__file__).parents[2]
EXPORT = ROOT / "tests/fixtures/format_1/export_int8"


def test_the_small_install_has_the_full_ones_ranges():
    full, small = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "deploy/small")
    )
    extras = small["optional-dependencies"]
    assert {*small["dependencies"], *extras["tables"]} < set(full["dependencies"])
    assert extras["ray"] == full["optional-dependencies"]["ray"]
    assert (small["requires-python"], small["scripts"]) == (full["requires-python"], full["scripts"])
    left_out = {re.match(r"[\w-]+", each)[0] for each in {*full["dependencies"]} - {*small["dependencies"]}}
    assert left_out - ONLY_IN_FULL_INSTALL == {"scikit-learn", "filelock"}  # As sklearn; through the hub.


@pytest.fixture
def local_ray(tmp_path):
    """The environment for a new Ray that stays on loopback."""
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # The path of a socket is limited.
        yield os.environ | {
            "HOME": str(tmp_path),
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, 0 makes the node's address loopback.
        }


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is optional: pip install '.[ray]'")
def test_ray_scores_parquet_files_as_the_predictor_does(local_ray, tmp_path):
    texts = [text for text, _ in tiny.sentences(600, seed=4)]
    table = pyarrow.table({"id": range(601), "text": [*texts, None], "label": ["mine"] * 601})
    (tmp_path / "rows").mkdir()
    for first in (0, 250, 500):
        pyarrow.parquet.write_table(table[first : first + 250], tmp_path / f"rows/{first}.parquet")
    folders = [EXPORT, tmp_path / "rows", tmp_path / "answers"]
    command = [sys.executable, ROOT / "deploy/ray_parquet.py", *folders, "--keep", "[id,label]"]
    done = subprocess.run(command, env=local_ray, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    *rows, bad = pyarrow.parquet.read_table(tmp_path / "answers").sort_by("id").to_pylist()
    assert [eexit.Prediction(row["set"], row["label"], row["exit"]) for row in rows] == eexit.load(EXPORT)(
        texts
    )
    assert (bad["id"], bad["label"], bad["input_label"]) == (600, None, "mine") and bad["error"]
