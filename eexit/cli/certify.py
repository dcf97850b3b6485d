"""`eexit certify`: a certificate from any model's logits, or a new one for a run from fresh data."""

import sys
from dataclasses import asdict, fields
from typing import Any

from eexit.cli.parsing import ENGINES_HELP, Parser
from eexit.cli.recipes import with_recipes
from eexit.data.settings import DataSettings
from eexit.dispatch import recalibrate
from eexit.errors import EexitError
from eexit.methods.settings import MethodSettings
from eexit.report.language import closing_text
from eexit.report.summary import closing_table
from eexit.run.folder import Run
from eexit.runtime.decoder_loading import is_language_run
from eexit.runtime.generation.settings import GenerationSettings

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
    parser.add_argument("--examples", type=int, help="Test rows shown in report.html.")
    parser.add_class_arguments(MethodSettings)
    parser.add_class_arguments(GenerationSettings, "generation")
    parser.add_class_arguments(DataSettings, "data")
    return parser


def certify(given: dict[str, Any], device: str, batch_size: int) -> Run:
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
        from eexit.jobs.certify_logits import certify_logits

        return certify_logits(logits, out, repeats=data.repeats, **options)
    if not has_data and not options and list(of_model) == ["engines"]:
        from eexit.jobs.add_engines import add_engines

        return add_engines(str(run), given["engines"], out, device=device, batch_size=batch_size)
    of_model["cpu_threshold"] = given.get("cpu_threshold", True)
    return recalibrate(str(run), data, out, device=device, batch_size=batch_size, **options | of_model)


def main(args: list[str]) -> None:
    given = build_parser().parse_args(with_recipes(args), defaults=False).as_dict()
    run = certify(given, given.get("device", "auto"), given.get("batch_size", 32))
    print(closing_text(run) if is_language_run(run) else closing_table(run), file=sys.stderr)
