"""`eexit bound`."""

import sys
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any

from eexit.cli.parsing import Parser
from eexit.errors import EexitError
from eexit.jobs.bound import bound
from eexit.jobs.bound_inputs import BoundSettings
from eexit.methods.settings import MethodSettings
from eexit.report.summary import closing_table

USAGE = "eexit bound RUN --out NEW"


def build_parser() -> Parser:
    parser = Parser(
        prog="eexit bound", description=f"{USAGE}. The run keeps the settings that no flag changes."
    )
    parser.add_argument("run", nargs="?", help="A run that was fitted with a frozen backbone.")
    parser.add_argument("--out", type=str | None, help="The run folder to write.")
    parser.add_argument("--cache", type=str | None, help="Where frozen features are kept.")
    parser.add_argument("--trainer", type=dict[str, Any], help="Options of the Trainer that fits the prior.")
    parser.add_argument(
        "--cpu_threshold", type=bool, default=True, help="On a GPU, also calibrate on the CPU."
    )
    parser.add_class_arguments(BoundSettings, "bound")
    parser.add_class_arguments(MethodSettings)
    return parser


def main(args: list[str]) -> None:
    given = build_parser().parse_args(args, defaults=False).as_dict()
    if not given.get("run") or not given.get("out"):
        raise EexitError(f"Give a run and a new folder: {USAGE}.")
    options = {field.name: given[field.name] for field in fields(MethodSettings) if field.name in given}
    options |= {name: given[name] for name in ("cache", "trainer", "cpu_threshold") if name in given}
    with redirect_stdout(sys.stderr):  # Lightning's progress bar writes to standard output.
        run = bound(given["run"], given["out"], BoundSettings(**given.get("bound", {})), **options)
        print(closing_table(run))
