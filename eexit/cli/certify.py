"""`eexit certify`, `eexit bound` and `eexit export`: the commands that certify a given model."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict, fields
from typing import Any

import eexit
from eexit.cli.parsing import ENGINES_HELP, Parser, with_recipes
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.generation.settings import GenerationSettings
from eexit.methods.settings import MethodSettings
from eexit.run.folder import Run

USAGE = (
    "eexit certify --logits FILE.npz --out RUN, eexit certify RUN --data.path PATH --out NEW, "
    "or eexit certify RUN --engines LIST --out NEW"
)


def build_parser() -> Parser:
    parser = Parser(
        prog="eexit certify", description=f"{USAGE}. A run keeps the settings that no flag changes."
    )
    parser.add_argument("run", nargs="?", help="The run to recalibrate.")
    parser.add_argument("--logits", type=str | None, help="An .npz file of any multi-exit model's logits.")
    parser.add_argument("--out", type=str | None, help="The run folder to write.")
    parser.add_argument("--config", action="config", help="A YAML file of these options.")
    parser.add_argument("--device", type=str, default="auto", help="Where the run's model computes.")
    parser.add_argument("--batch_size", type=int, default=32, help="Rows in one forward pass.")
    parser.add_argument(
        "--engines", type=list[str], help=f"{ENGINES_HELP} With no data, on the run's own rows."
    )
    parser.add_argument(
        "--cpu_threshold", type=bool, default=True, help="On a GPU, also calibrate on the CPU."
    )
    parser.add_details()
    parser.add_argument("--examples", type=int, help="Test rows shown in report.html.")
    parser.add_class_arguments(MethodSettings)
    parser.add_class_arguments(GenerationSettings, "generation")
    parser.add_class_arguments(DataSettings, "data")
    return parser


def certify_given(given: dict[str, Any], device: str, batch_size: int) -> Run:
    """`given` holds only the options that the user set."""
    options = {field.name: given[field.name] for field in fields(MethodSettings) if field.name in given}
    run, logits, out = given.get("run"), given.get("logits"), given.get("out")
    data = DataSettings(**given.get("data", {}))
    has_data = asdict(data) != asdict(DataSettings(repeats=data.repeats))
    of_model: dict[str, Any] = {
        name: given[name] for name in ("engines", "examples", "generation") if name in given
    }
    if not out or bool(run) == bool(logits) or (logits and (has_data or of_model)):
        raise EexitError(f"Give one of these: {USAGE}.")
    if logits:
        return eexit.certify_logits(logits, out, repeats=data.repeats, **options)
    if not has_data and not options and list(of_model) == ["engines"]:
        return eexit.add_engines(str(run), given["engines"], out, device=device, batch_size=batch_size)
    of_model["cpu_threshold"] = given.get("cpu_threshold", True)
    return eexit.recalibrate(str(run), data, out, device=device, batch_size=batch_size, **options | of_model)


def certify_command(args: list[str]) -> None:
    given = build_parser().parse_args(with_recipes(args), defaults=False).as_dict()
    run = certify_given(given, given.get("device", "auto"), given.get("batch_size", 32))
    print(run.summary(given.get("details", False)), file=sys.stderr)


BOUND_USAGE = "eexit bound RUN --out NEW"


def bound_parser() -> Parser:
    parser = Parser(
        prog="eexit bound", description=f"{BOUND_USAGE}. The run keeps the settings that no flag changes."
    )
    parser.add_argument("run", nargs="?", help="A run that was fitted with a frozen backbone.")
    parser.add_argument("--out", type=str | None, help="The run folder to write.")
    parser.add_argument("--cache", type=str | None, help="Where frozen features are kept.")
    parser.add_argument("--trainer", type=dict[str, Any], help="Options of the Trainer that fits the prior.")
    parser.add_argument(
        "--cpu_threshold", type=bool, default=True, help="On a GPU, also calibrate on the CPU."
    )
    parser.add_details()
    parser.add_class_arguments(eexit.BoundSettings, "bound")
    parser.add_class_arguments(MethodSettings)
    return parser


def bound_command(args: list[str]) -> None:
    given = bound_parser().parse_args(args, defaults=False).as_dict()
    if not given.get("run") or not given.get("out"):
        raise EexitError(f"Give a run and a new folder: {BOUND_USAGE}.")
    options = {field.name: given[field.name] for field in fields(MethodSettings) if field.name in given}
    options |= {name: given[name] for name in ("cache", "trainer", "cpu_threshold") if name in given}
    with redirect_stdout(sys.stderr):  # Lightning's progress bar writes to standard output.
        run = eexit.bound(
            given["run"], given["out"], eexit.BoundSettings(**given.get("bound", {})), **options
        )
        print(run.summary(given.get("details", False)))


def export_command(args: list[str]) -> None:
    parser = Parser(prog="eexit export", description="Write a run as ONNX stages, with their own threshold.")
    parser.add_argument("run", type=str, help="The run folder.")
    parser.add_argument("--out", type=str, required=True, help="A new folder.")
    parser.add_argument("--int8", action="store_true", help="Compute the blocks' linear layers in int8.")
    parser.add_argument("--batch_size", type=int, default=32, help="Rows in one forward pass.")
    parser.add_class_arguments(DataSettings, "data")
    options = parser.instantiate(parser.parse_args(args))
    eexit.export(
        options.run, options.out, int8=options.int8, data=options.data, batch_size=options.batch_size
    )
    print(eexit.open_run(options.out, or_export=True), file=sys.stderr)
