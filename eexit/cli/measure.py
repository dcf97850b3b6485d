"""`eexit evaluate`, `eexit bench` and `eexit study`: the commands that only measure."""

import pkgutil
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path

import eexit
from eexit.bench import BenchSettings
from eexit.cli.parsing import Parser, policy_of, run_parser
from eexit.config import shipped
from eexit.data.settings import DataSettings
from eexit.devices import use_threads
from eexit.files import to_json
from eexit.report.summary import evaluation_summary
from eexit.run.certificate import REPORT
from eexit.run.folder import open_run
from eexit.serving.predictor import check_threads

TIMING_TABLES = {
    "classifier": "eexit.bench.classifier:as_text",
    "language_model": "eexit.bench.generation:as_text",
}


def evaluate_command(args: list[str]) -> None:
    parser = run_parser("evaluate", "Measure a run or an export on its test role, or on --data.path.")
    parser.add_argument("--json", action="store_true", help="Print the metrics as JSON.")
    parser.add_class_arguments(DataSettings, "data")
    options = parser.instantiate(parser.parse_args(args))
    check_threads(options.threads)
    use_threads(options.threads)
    metrics = eexit.evaluate(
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
        print(evaluation_summary(open_run(options.run, or_export=True), metrics))


def bench_command(args: list[str]) -> None:
    parser = Parser(prog="eexit bench", description="Time a run against its baselines, on the same rows.")
    parser.add_argument("run", nargs="?", help="The run folder, or an export.")
    parser.add_argument("--json", action="store_true", help="Print the timings as JSON.")
    parser.add_class_arguments(BenchSettings)
    parser.add_class_arguments(DataSettings, "data")
    options = parser.instantiate(parser.parse_args(args))
    settings = BenchSettings(**{field.name: options[field.name] for field in fields(BenchSettings)})
    result = eexit.benchmark(
        options.run, settings, data=None if options.data == DataSettings() else options.data
    )
    as_text = pkgutil.resolve_name(TIMING_TABLES[result.kind])
    sys.stdout.write(to_json(result) if options.json else as_text(result) + "\n")


def study_parser() -> Parser:
    parser = Parser(prog="eexit study", description="Run experiments over cells, seeds and role draws.")
    parser.add_argument(
        "--config",
        type=str,
        required=True,
        help=f"A YAML file, or one of: {', '.join(shipped(studies=True))}.",
    )
    parser.add_argument(
        "--out", type=str, required=True, help="The folder of results. A study in it resumes."
    )
    parser.add_argument("--data_folder", type=str, help="Where the cells' data and logits files lie.")
    parser.add_argument("--cache", type=str, help="Where features and exit outputs are kept.")
    parser.add_argument(
        "--studies", type=list[str] | str, help="Run only this study, or a list such as [a,b]."
    )
    parser.add_argument("--cells", type=list[str] | str, help="Run only on this cell, or a list of them.")
    parser.add_argument("--seeds", type=list[int], help="In place of the config's, such as [0,1].")
    parser.add_argument(
        "--draws", type=int, help="Role draws a seed, for studies that set none of their own."
    )
    parser.add_argument("--latency", type=bool, help="Whether to time each trained cell's blocks and heads.")
    parser.add_argument("--workers", type=int, default=1, help="Processes that measure.")
    parser.add_argument("--wandb", type=str, help="Log the tables to this Weights & Biases project.")
    return parser


def study_command(args: list[str]) -> None:
    options = study_parser().parse_args(args).as_dict()
    options["wandb"] = options["wandb"] and {"project": options["wandb"]}
    from eexit.study.runner import run_study
    from eexit.training.launchers import explained_faults

    with redirect_stdout(sys.stderr), explained_faults():
        run_study(**options)
    print(Path(options["out"]).expanduser() / REPORT)
