"""`eexit predict` and `eexit generate`: a file's rows in, and a line for each row out."""

import io
import json
import logging
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from eexit.cli.parsing import Parser, policy_of, run_parser
from eexit.data.rows import Columns
from eexit.data.tables import Limits
from eexit.data.unlabelled import InputRow, estimated_rows, scan_inputs
from eexit.errors import EexitError
from eexit.generation.settings import GenerateOptions
from eexit.progress import progress
from eexit.run.hub import serving_folder
from eexit.serving.predictor import load
from eexit.serving.results import Line, Write, check_out, json_line, kept_names, results_file
from eexit.serving.rows import Prediction, as_input, read_ahead

logger = logging.getLogger("eexit")

READING = {
    "text_columns": (list[str | int] | str | None, None, "The column of texts, or two for pairs."),
    "image_column": (str | None, None, "The column of images, or of their paths."),
    "group_column": (str | None, None, "The column that gives each row's group."),
    "encoding": (str, "utf-8", "The encoding of a text file."),
} | {field.name: (int, field.default, "A limit on the input, as in `eexit fit`.") for field in fields(Limits)}


def add_reading(parser: Parser, names: Iterable[str] = READING) -> None:
    for name in names:
        kind, default, summary = READING[name]
        parser.add_argument(f"--{name}", f"--data.{name}", type=kind, default=default, help=summary)
    parser.add_argument(
        "--on_error",
        "--data.on_error",
        choices=("stop", "skip"),
        default="stop",
        help="At a bad row, stop; or print a line with its row and error, and go on.",
    )


class Answering:
    """Gives each row's answer or error as a line, in the order in which `rows` gave them."""

    def __init__(self, file: str, columns: Columns, options: Any, keep: Sequence[str] = ()) -> None:
        reading = {name: options[name] for name in READING if name in options}
        limits = {field.name: reading.pop(field.name, field.default) for field in fields(Limits)}
        for name, limit in limits.items():
            if not 0 < limit < 2**62:
                raise EexitError(f"--{name} must be from 1 to {2**62 - 1}; got {limit}.")
        if (texts := reading["text_columns"]) is not None:
            reading["text_columns"] = [texts] if isinstance(texts, str) else list(map(str, texts))
        self.file = file
        self.scanned = scan_inputs(file, columns, limits=Limits(**limits), keep=keep, **reading)
        self.kept_names = kept_names(keep)
        for column, name in zip(keep, self.kept_names, strict=True):
            if name != column:
                logger.warning("Note: the answers have their own %r, so yours is called %r.", column, name)
        self.skip = options.on_error == "skip"
        self.has_sources = columns.kind == "image"
        self.waiting: deque[tuple[int, str, tuple[Any, ...]]] = deque()
        """Each unanswered row's number, name and kept cells. With --max_wait another thread adds to it."""
        self.deliver: Write = print_line
        self.last = 0
        self.done = 0
        self.failed = 0
        self.advice = ""

    def rows(self) -> Iterator[InputRow]:
        for row in self.scanned:
            self.waiting.append((row.number, row.name, row.kept))
            yield row
            if isinstance(row.input, EexitError) and not self.skip:
                return

    def on_error(self, error: EexitError) -> None:
        """Take the error of the next row. The model knows a row only by its place in the stream."""
        name = self.waiting[0][1]
        message = re.sub(r"^(Input \d+|The prompt)(?= )", lambda _: name, str(error))
        message = message if name in message or self.file in message else f"{name}: {message}"
        if not self.skip:
            self.advice = " With --on_error skip, a bad row gets a line with its error, and the rest go on."
            raise EexitError(message) from error
        self.failed += 1
        self.deliver(self.line({"error": message}))

    def line(self, content: Line) -> Line:
        """The next row's whole line."""
        self.last, name, kept = self.waiting.popleft()
        self.done += 1
        source = {"source": name} if self.has_sources else {}
        return {"row": self.last} | dict(zip(self.kept_names, kept, strict=True)) | content | source

    def print_all(self, answers: Iterable[Any]) -> None:
        """Print each line. A bar shows the time left if they go to a file, where nobody sees them come."""
        to_file = sys.stdout.seekable() and not sys.stdout.isatty()
        total = estimated_rows(self.file) if to_file else None
        try:
            with progress(total=total, desc="answering", unit="row", disable=not total, delay=1) as bar:
                for answer in answers:
                    print_line(self.line(vars(answer)))
                    bar.update(self.done - bar.n)
        except EexitError as error:
            if not (self.done or self.advice):
                raise
            where = f"The output stops after row {self.last}." if self.done else "No row was answered."
            raise EexitError(f"{error}\n{where}{self.advice}") from error
        self.conclude()

    def write_all(self, answers: Iterable[Prediction], path: Path, columns: Sequence[str]) -> None:
        """Write a file, whole or not at all. `columns` are those of the answers."""
        columns = ["row", *self.kept_names, *columns, *["source"] * self.has_sources, *["error"] * self.skip]
        try:
            with (
                results_file(path, columns) as write,
                progress(total=estimated_rows(self.file), desc="predicting", unit="row") as bar,
            ):
                self.deliver = write
                for answer in answers:
                    write(self.line(vars(answer)))
                    bar.update(self.done - bar.n)
        except EexitError as error:
            raise EexitError(f"{error}\nNothing was written to {path}.{self.advice}") from error
        self.conclude()
        logger.info("Wrote %s rows to %s.", f"{self.done:,}", path)

    def conclude(self) -> None:
        if self.failed:
            logger.warning("%d of %d rows were skipped. Their lines have an error.", self.failed, self.done)
        if not self.done:
            logger.warning("%s has no rows.", "Standard input" if self.file == "-" else self.file)


def print_line(line: Line) -> None:
    print(json_line(line), flush=True)


def kept_columns(given: Sequence[str]) -> list[str]:
    """The names in --keep id, --keep id,date and --keep '[id, "last, first"]'."""
    names: list[str] = []
    for value in given:
        try:
            listed = yaml.load(value, yaml.BaseLoader) if value.startswith("[") else value.split(",")
        except yaml.YAMLError:
            listed = [value]
        names += [str(name).strip() for name in listed]
    return list(dict.fromkeys(names))


def predict_command(args: list[str]) -> None:
    parser = run_parser("predict", "Answer each row, in input order: as lines of JSON, or in a file.")
    parser.add_argument("file", type=str, help="A table, a text file, an image, a folder of images, or -.")
    parser.add_argument(
        "--keep", action="append", help="Columns to copy beside the answers, such as id or id,date."
    )
    parser.add_argument("--out", help="Write a .csv, .jsonl or .parquet file, in place of printing.")
    add_reading(parser)
    parser.add_argument(
        "--monitor", action="store_true", help="Warn if the inputs drift from the calibration rows."
    )
    parser.add_argument(
        "--audit", type=float, default=0.0, help="For a speedup, the share to check with the full model."
    )
    parser.add_argument("--window", type=int | None, help="Rows read ahead; by default 64 batches.")
    parser.add_argument("--max_wait", type=float | None, help="Seconds that a row may wait for its window.")
    options = parser.parse_args(args)
    out = None if options.out is None else Path(options.out).expanduser()
    if out:
        check_out(out, Path(options.file).expanduser())
    predictor = load(options.run, engine=options.engine, device=options.device, threads=options.threads)
    audit = predictor.audit(options.audit) if options.audit else None
    answering = Answering(options.file, predictor.columns, options, kept_columns(options.keep or ()))
    inputs, groups = tee(answering.rows())
    predictions = predictor.predictions(
        (row.input for row in inputs),
        batch_size=options.batch_size,
        window=options.window,
        max_wait=options.max_wait,
        groups=(row.group for row in groups),
        monitor=predictor.monitor() if options.monitor else None,
        audit=audit,
        on_error=answering.on_error,
        **policy_of(options),
    )
    try:
        if out:
            answering.write_all(predictions, out, predictor.answer_columns)
        else:
            answering.print_all(predictions)
    finally:
        if audit:
            logger.info("%d of %d audited rows differ from the full model.", audit.disagreements, audit.rows)
        if predictor.truncated:
            logging.getLogger("eexit").warning(
                "%d input texts were cut to the model's length.", predictor.truncated
            )


if TYPE_CHECKING:
    from eexit.generation.generator import Generation, Generator


def parse_generate(args: list[str]) -> Any:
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


def generate_command(args: list[str]) -> None:
    given = parse_generate(args)
    options = asdict(GenerateOptions(**{field.name: given[field.name] for field in fields(GenerateOptions)}))

    from eexit.generation.generator import load_generator
    from eexit.run.folder import open_run

    run = open_run(serving_folder(given.run), evidence=False)
    generator = load_generator(run, given.device)
    if given.from_file:
        continue_rows(generator, Answering(given.prompt, run.columns, given), options)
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

    def continuations(prompts: list[Any], first: int) -> Iterator["Generation"]:
        """If the prompts fail together, each is tried alone."""
        seed = None if options["seed"] is None else options["seed"] + first
        try:
            texts = [str(as_input(prompt, "text", first)) for prompt in prompts]
            found: Iterable[Generation] = generator.generate(texts, **options | {"seed": seed})
        except EexitError as error:
            if len(prompts) == 1:
                answering.on_error(error)
                return
            found = (
                each for at, prompt in enumerate(prompts) for each in continuations([prompt], first + at)
            )
        yield from found

    generator.generate([], **options)  # Options that the run cannot serve are no row's fault.
    size = options["batch_size"]
    windows = enumerate(read_ahead((row.input for row in answering.rows()), None, size, size))
    answering.print_all(
        each for number, rows in windows for each in continuations([row[0] for row in rows], number * size)
    )


def standard_input(most: int) -> str:
    try:
        text = sys.stdin.read(most + 1)
    except UnicodeDecodeError as error:
        raise EexitError(f"Standard input is not {error.encoding} text.") from error
    if len(text) > most:
        raise EexitError(f"Standard input has over {most:,} characters, more than the model's context holds.")
    return text
