"""The `eexit` command. Each subcommand is a function of its arguments, imported only when it is run."""

import logging
import os
import pkgutil
import re
import sys

from eexit.errors import EexitError, naming_full_install

COMMANDS = {
    "speedup": ("fit", "Add exits to a trained classifier, from unlabelled rows."),
    "fit": ("fit", "Train exit heads, calibrate, certify and test."),
    "evaluate": ("measure", "Measure a run or an export on its test role, or on other data."),
    "certify": ("certify", "Certify any model's logits, or recalibrate a run on fresh data."),
    "bound": ("certify", "Prove a PAC-Bayes bound from the train rows of a frozen run."),
    "predict": ("predict", "Print a certified set for each row of a file."),
    "generate": ("predict", "Continue a prompt with a language model that skips layers."),
    "bench": ("measure", "Time a run against its baselines."),
    "export": ("certify", "Write a run as ONNX stages that need no torch."),
    "serve": ("serve", "Answer HTTP requests with a run or an export."),
    "push": ("serve", "Upload a run or an export to the Hugging Face Hub."),
    "study": ("measure", "Run an experiment over cells, seeds and role draws."),
}
"""Each command's module, and what it does."""


def usage() -> str:
    lines = [f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(
        ["usage: eexit COMMAND [options]", "", *lines, "", "eexit COMMAND --help lists its options."]
    )


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a file's name cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(argv: list[str] | None = None) -> int:
    command, *args = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(usage())
        return 0
    if command not in COMMANDS:
        print(usage(), file=sys.stderr)
        return 2
    logger, handler = logging.getLogger("eexit"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(PrintableFormatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with naming_full_install("This command"):
            pkgutil.resolve_name(f"eexit.cli.{COMMANDS[command][0]}:{command}_command")(args)
    except BrokenPipeError:  # The reader, such as `head`, has gone.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if command in ("predict", "generate") else 141
    except (EexitError, OSError) as error:
        print(printable(f"eexit {command}: error: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resume = " Repeat the command to resume." if command in ("speedup", "fit", "study") else ""
        print(f"eexit {command}: interrupted.{resume}", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
