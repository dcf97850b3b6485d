"""Which command made a run. Format 1 does not say, and the roles that it measured do not show it."""

import json
import shutil
from pathlib import Path

import pytest

import eexit

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("finished", "fit"),
        ("recalibrated", "recalibrate"),
        ("bounded", "bound"),
        ("from_logits", "certify_logits"),
    ],
)
@pytest.mark.parametrize("roles", [["calibration", "test"], ["train", "calibration", "test"]])
def test_an_old_run_knows_its_command_whether_or_not_it_measured_train_rows(tmp_path, name, command, roles):
    """A recalibration under `--exit_rule.selection bound` measures them."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    (folder / "published.json").write_text(json.dumps({"roles": {role: {} for role in roles}}))
    assert eexit.open_run(folder).origin.command == command
