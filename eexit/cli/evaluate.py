"""`eexit evaluate`."""

import sys

from eexit.cli.parsing import policy_of, run_parser
from eexit.data.settings import DataSettings
from eexit.dispatch import evaluate
from eexit.files import to_json
from eexit.report.language import measured_text
from eexit.report.summary import as_text, measured_sections, scope_section
from eexit.run.certificate import Scope


def main(args: list[str]) -> None:
    parser = run_parser("evaluate", "Measure a run on its test role, or on --data.path.")
    parser.add_argument("--json", action="store_true", help="Print the metrics as JSON.")
    parser.add_class_arguments(DataSettings, "data")
    options = parser.instantiate(parser.parse_args(args))
    metrics = evaluate(
        options.run,
        None if options.data == DataSettings() else options.data,
        engine=options.engine,
        device=options.device,
        batch_size=options.batch_size,
        **policy_of(options),
    )
    if options.json:
        sys.stdout.write(to_json(metrics))
    else:
        print(measured_text(metrics) if "by_position" in metrics else as_text(measured_sections(metrics)))
        print(as_text([scope_section(Scope(**metrics["certificate"]))]))
