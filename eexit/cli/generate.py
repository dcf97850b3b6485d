"""`eexit generate`."""

import json
import sys
from dataclasses import asdict, fields
from typing import Any

from eexit.cli.parsing import Parser
from eexit.errors import EexitError
from eexit.runtime.generation.options import GenerateOptions


def parse(args: list[str]) -> Any:
    parser = Parser(prog="eexit generate", description="Print the continuation of a prompt as it comes.")
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("prompt", help="The text to continue, or - for standard input.")
    parser.add_argument(
        "--from_file",
        action="store_true",
        help="The prompt names a table or a file of lines. Implies --json.",
    )
    parser.add_argument("--text_columns", type=list[str] | None, help="For --from_file, the prompts' column.")
    parser.add_argument("--encoding", default="utf-8", help="For --from_file, the file's encoding.")
    parser.add_argument("--json", action="store_true", help="Print one line of JSON for each prompt.")
    parser.add_argument("--device", default="auto", help="Where the model runs, such as cpu or cuda:1.")
    parser.add_class_arguments(GenerateOptions)
    return parser.parse_args(args)


def main(args: list[str]) -> None:
    given = parse(args)
    options = asdict(GenerateOptions(**{field.name: given[field.name] for field in fields(GenerateOptions)}))

    from eexit.data.unlabelled import read_inputs
    from eexit.run.folder import open_run
    from eexit.runtime.generation.generator import load_generator
    from eexit.runtime.loading import read_columns

    run = open_run(given.run)
    generator = load_generator(run, given.device)
    if given.from_file:
        rows = read_inputs(
            given.prompt, read_columns(run), text_columns=given.text_columns, encoding=given.encoding
        )
        prompts = [str(row.input) for row in rows]
    else:
        prompts = [standard_input(generator.read.most_characters) if given.prompt == "-" else given.prompt]
    if given.from_file or given.json:
        for generation in generator.each(prompts, **options):
            print(json.dumps(vars(generation)), flush=True)
        return
    for piece in generator.stream(prompts[0], **options):
        print(piece, end="", flush=True)
    print()


def standard_input(most: int) -> str:
    try:
        text = sys.stdin.read(most + 1)
    except UnicodeDecodeError as error:
        raise EexitError(f"Standard input is not {error.encoding} text.") from error
    if len(text) > most:
        raise EexitError(f"Standard input has over {most:,} characters, more than the model's context holds.")
    return text
