"""`eexit generate`."""

import io
import json
import sys
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from eexit.cli.parsing import Parser
from eexit.cli.rows import Answering, add_reading
from eexit.errors import EexitError
from eexit.portable.streams import ReadAhead, answers, read_ahead
from eexit.runtime.generation.options import GenerateOptions

if TYPE_CHECKING:
    from eexit.runtime.generation.generator import Generation, Generator


def parse(args: list[str]) -> Any:
    parser = Parser(prog="eexit generate", description="Print the continuation of a prompt as it comes.")
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("prompt", help="The text to continue, or - for standard input.")
    parser.add_argument(
        "--from_file",
        action="store_true",
        help="The prompt names a table or a file of lines. Implies --json.",
    )
    add_reading(parser, ("text_columns", "encoding", "max_row_length", "max_unpacked_bytes"))
    parser.add_argument("--json", action="store_true", help="Print one line of JSON for each prompt.")
    parser.add_argument("--device", default="auto", help="Where the model runs, such as cpu or cuda:1.")
    parser.add_class_arguments(GenerateOptions)
    return parser.parse_args(args)


def main(args: list[str]) -> None:
    given = parse(args)
    options = asdict(GenerateOptions(**{field.name: given[field.name] for field in fields(GenerateOptions)}))

    from eexit.run.folder import open_run
    from eexit.runtime.generation.generator import load_generator
    from eexit.runtime.loading import read_columns

    run = open_run(given.run)
    generator = load_generator(run, given.device)
    if given.from_file:
        continue_rows(generator, Answering(given.prompt, read_columns(run), given), options)
        return
    prompt = standard_input(generator.read.most_characters) if given.prompt == "-" else given.prompt
    if given.json:
        print(json.dumps(vars(generator.generate(prompt, **options))), flush=True)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe gets every character; a terminal those it can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    for piece in generator.stream(prompt, **options):
        print(piece, end="", flush=True)
    print()


def continue_rows(generator: "Generator", answering: Answering, options: dict[str, Any]) -> None:
    """A row's seed depends on its place alone, so mending a bad row changes no other row's text."""

    def continuations(rows: ReadAhead) -> list["Generation"]:
        seed = None if options["seed"] is None else options["seed"] + rows.first_row
        return generator.generate(list(map(str, rows.inputs)), **options | {"seed": seed})

    generator.generate([], **options)  # Options that the run cannot serve are no row's fault.
    prompts = (row.input for row in answering.rows())
    windows = read_ahead(prompts, None, options["batch_size"], options["batch_size"])
    answering.print_all(answers(windows, "text", continuations, answering.on_error))


def standard_input(most: int) -> str:
    try:
        text = sys.stdin.read(most + 1)
    except UnicodeDecodeError as error:
        raise EexitError(f"Standard input is not {error.encoding} text.") from error
    if len(text) > most:
        raise EexitError(f"Standard input has over {most:,} characters, more than the model's context holds.")
    return text
