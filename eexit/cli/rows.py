"""What `eexit predict` and `eexit generate --from_file` share: a file's rows in, a line of JSON a row out."""

import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from eexit.cli.parsing import Parser
from eexit.data.rows import Columns
from eexit.data.tables import Limits
from eexit.data.unlabelled import InputRow, scan_inputs
from eexit.errors import EexitError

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
    """Prints each row's answer or error, in the order in which `rows` gave them."""

    def __init__(self, file: str, columns: Columns, options: Any) -> None:
        reading = {name: options[name] for name in READING if name in options}
        limits = {field.name: reading.pop(field.name, field.default) for field in fields(Limits)}
        for name, limit in limits.items():
            if not 0 < limit < 2**62:
                raise EexitError(f"--{name} must be from 1 to {2**62 - 1}; got {limit}.")
        if (texts := reading["text_columns"]) is not None:
            reading["text_columns"] = [texts] if isinstance(texts, str) else list(map(str, texts))
        self.file = file
        self.scanned = scan_inputs(file, columns, limits=Limits(**limits), **reading)
        self.skip = options.on_error == "skip"
        self.has_sources = columns.kind == "image"
        self.waiting: deque[tuple[int, str]] = deque()
        """Each unanswered row's number and name. With --max_wait another thread adds to it."""
        self.last = 0
        self.printed = 0
        self.failed = 0
        self.advice = ""

    def rows(self) -> Iterator[InputRow]:
        for row in self.scanned:
            self.waiting.append((row.number, row.name))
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
        self.print_line({"error": message})

    def print_all(self, answers: Iterable[Any]) -> None:
        try:
            for answer in answers:
                self.print_line(vars(answer))
        except EexitError as error:
            if not (self.printed or self.advice):
                raise
            where = f"The output stops after row {self.last}." if self.printed else "No row was answered."
            raise EexitError(f"{error}\n{where}{self.advice}") from error
        if self.failed:
            logger.warning(
                "%d of %d rows were skipped. Their lines have an error.", self.failed, self.printed
            )
        if not self.printed:
            logger.warning("%s has no rows.", "Standard input" if self.file == "-" else self.file)

    def print_line(self, content: dict[str, Any]) -> None:
        self.last, name = self.waiting.popleft()
        source = {"source": name} if self.has_sources else {}
        print(json.dumps({"row": self.last} | content | source), flush=True)
        self.printed += 1
