"""The `eexit` command. Each subcommand is a function of its arguments, imported only when it is run."""

import logging
import os
import pkgutil
import re
import sys

from eexit.cli.help import short_help
from eexit.errors import EexitError, did_you_mean, naming_flags, naming_full_install

COMMANDS = {
    "speedup": ("fit", "Make a trained classifier faster, with the same labels. It needs no labelled rows."),
    "fit": ("fit", "Train exits on labelled rows, and certify their answers or sets."),
    "predict": ("predict", "Answer each row of a file."),
    "export": ("certify", "Write a run as ONNX graphs that need no torch."),
    "serve": ("serve", "Answer HTTP requests with a run or an export."),
    "push": ("serve", "Upload a run or an export to the Hugging Face Hub."),
    "evaluate": ("measure", "Measure a run or an export on its test rows, or on other data."),
    "bench": ("measure", "Time a run beside the stock model and plain int8."),
    "certify": ("certify", "Calibrate a run again on fresh rows, or certify any model's logits."),
    "generate": ("predict", "Continue a prompt with a language model's run."),
    "bound": ("certify", "Prove a PAC-Bayes bound from the train rows of a frozen run."),
    "study": ("measure", "Run the papers' experiments, or your own."),
}
"""Each command's module, and what it does, in the order of use."""


def usage() -> str:
    lines = [f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(
        [
            "usage: eexit COMMAND [options]",
            "",
            *lines,
            "",
            "eexit COMMAND --help gives an example and the usual options.",
        ]
    )


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a file's name cannot command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@naming_flags()
def main(argv: list[str] | None = None) -> int:
    command, *args = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("help", "-h", "--help", "--help-all"):
        print(short_help(args[0]) if args and args[0] in COMMANDS else usage())
        return 0
    if command not in COMMANDS:
        problem = f"eexit: error: There is no command {command}.{did_you_mean(command, list(COMMANDS))}\n\n"
        print(printable(problem) * bool(command) + usage(), file=sys.stderr)
        return 2
    flags = args[: args.index("--")] if "--" in args else args
    if "-h" in flags or "--help" in flags:
        print(short_help(command))
        return 0
    args = ["--help" if arg == "--help-all" else arg for arg in flags] + args[len(flags) :]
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
