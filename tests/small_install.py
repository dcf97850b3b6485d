"""Check the small install. Its own Python runs this, so there is no pytest: `make test-small`.

python -I tests/small_install.py [EXPORT]
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

MOST_MEGABYTES, MOST_SECONDS = 450, 5
CHECKOUT, VENV = Path(__file__).resolve().parents[1], Path(sys.prefix).resolve()
FIXTURES = CHECKOUT / "tests/fixtures/format_1"
EEXIT = VENV / "bin/eexit"
TEXT = "the red owl was very good"


def check_installation() -> None:
    assert not VENV.is_relative_to(CHECKOUT)
    assert Path(importlib.util.find_spec("eexit").origin).resolve().is_relative_to(VENV)
    assert not any(map(importlib.util.find_spec, ("torch", "transformers", "lightning")))
    subprocess.run([sys.executable, "-m", "pip", "check"], check=True)
    megabytes = sum(path.lstat().st_blocks * 512 for path in VENV.rglob("*")) / 1e6
    print(f"The venv takes {megabytes:.0f} MB.")
    assert megabytes < MOST_MEGABYTES


def check_serving(export: Path, folder: str) -> None:
    started = time.perf_counter()
    command = [EEXIT, "serve", export, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder) as server:
        try:
            while not (line := server.stderr.readline()).startswith("Serving on "):
                assert line, "The server ended."
                print(line, end="")
            url = line.split()[-1]
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            served = json.load(fetch(f"{url}/predictions", json.dumps({"inputs": TEXT}).encode()))
            seconds = time.perf_counter() - started
            for page in ("health", "info", "metrics", "docs", "openapi.json"):
                assert fetch(f"{url}/{page}").read()
        finally:
            server.terminate()
    print(f"The first answer came {seconds:.2f} s after the start.")
    assert server.returncode == 0 and seconds < MOST_SECONDS

    import eexit

    assert served == vars(eexit.load(export)(TEXT))


def check_refusals(export: Path, folder: str) -> None:
    """All that it cannot do names the full install, with no traceback."""
    import eexit
    from eexit.cli import COMMANDS

    commands = [[name, export, "new.csv"] for name in COMMANDS.keys() - {"serve", "push", "generate"}]
    commands += [["generate", FIXTURES / "language", TEXT], ["serve", FIXTURES / "finished"]]
    for command in commands:
        done = subprocess.run([EEXIT, *command], capture_output=True, text=True, cwd=folder, timeout=60)
        assert done.returncode == 2 and "`pip install .`" in done.stderr, (command, done.stderr)
    predictor = eexit.load(export)
    for call in (
        lambda: eexit.fit,
        lambda: predictor.run,
        lambda: predictor.to_frame([TEXT]),
        lambda: predictor(FIXTURES / "rows.csv"),
    ):
        try:
            call()
        except eexit.EexitError as error:
            assert "`pip install .`" in str(error)
        else:
            raise AssertionError("A call that needs the full install worked.")
    print(f"{len(commands)} commands name the full install.")


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)  # The commands must find the installed package.
    given = Path(sys.argv[1]).resolve() if sys.argv[1:] else FIXTURES / "export_int8"
    with tempfile.TemporaryDirectory() as scratch:
        check_installation()
        check_serving(given, scratch)
        check_refusals(given, scratch)
