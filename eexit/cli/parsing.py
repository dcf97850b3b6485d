"""What the commands share: a parser whose errors are one message, and `--config` with shipped recipes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, get_loader, set_loader

from eexit.cli.mistakes import explained
from eexit.config import find_config
from eexit.errors import EexitError

ENGINES_HELP = "Engines to calibrate besides eager, each with its own threshold, such as [eager-bf16,graphs]."

NOT_POLICY = {"run", "data", "inputs", "groups", "monitor", "audit", "backbone", "engine", "device"}
NOT_POLICY |= {"batch_size", "window", "max_wait", "on_error"}

NAMES = re.compile(r"\.out|.*\.data\.(path|name|train|design|calibration|test|strange)|.*_columns?")
"""Options whose values name a file, a split or a column."""
YAML_TAG = "tag:yaml.org,2002:"

read_yaml = get_loader("yaml")


def scalars(node: yaml.Node, key: str, seen: set[int]) -> Iterator[tuple[str, yaml.ScalarNode]]:
    """Each value once, in the order of the text, with its option's dotted name."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        yield key, node
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from scalars(value, f"{key}.{name.value}", seen)
    else:
        for value in node.value:
            yield from scalars(value, key, seen)


def as_meant(text: str) -> str:
    """Respell what YAML would misread: 010 is ten and not eight, and a column called no or 007 is text."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # The loader says what is wrong.
        return text
    for key, node in reversed(list(scalars(root, "", set())) if root else []):
        kind = node.tag.removeprefix(YAML_TAG)
        padded = re.fullmatch(r"[-+]?0\d+", node.value)
        listed_word = isinstance(root, yaml.SequenceNode) and node.value.lower() in ("yes", "no", "on", "off")
        if node.style or not (padded or kind in ("bool", "int", "float")):
            continue
        if NAMES.fullmatch(key) or listed_word or (padded and node is root):
            meant = f'"{node.value}"'
        elif padded:
            meant = str(int(node.value))
        else:
            continue
        end = node.end_mark.index
        text = text[: end - len(node.value)] + meant + text[end:]
    return text


def read_value(text: str) -> Any:
    """YAML reads '# Title', '---' and '~' as null, which would drop a pattern or a column's name unseen."""
    value = read_yaml(as_meant(text))
    return text if value is None and "\n" not in text and text.strip().lower() != "null" else value


set_loader("yaml", read_value, exceptions=(yaml.YAMLError,))


class Parser(ArgumentParser):
    def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
        problem = explained(message, self._option_string_actions)
        raise EexitError(f"{problem}\n`{self.prog} --help` lists the usual options, and --help-all the rest.")

    def add_details(self) -> None:
        self.add_argument(
            "--details", action="store_true", help="Add the papers' figures to the closing table."
        )


def run_parser(command: str, description: str) -> Parser:
    """The options of a command that runs a finished run's model."""
    parser = Parser(prog=f"eexit {command}", description=description)
    parser.add_argument("run", type=str, help="The run folder.")
    parser.add_argument("--budget", type=int | None, help="Stop at sets of at most this many labels.")
    parser.add_argument("--policy", type=dict[str, Any], default={}, help="Other changes to when rows stop.")
    parser.add_argument("--batch_size", type=int, default=32, help="Rows that run through a block together.")
    parser.add_argument("--engine", type=str | None, help="One that the run calibrated; by default eager.")
    parser.add_argument(
        "--device", type=str, default="auto", help="Where the model runs, such as cpu or cuda:1."
    )
    parser.add_argument("--threads", type=int, default=0, help="CPU threads; by default one for each core.")
    return parser


def policy_of(options: Any) -> dict[str, Any]:
    if clash := sorted(options.policy.keys() & NOT_POLICY):
        raise EexitError(f"{clash[0]} is not a policy option.")
    return options.policy | ({} if options.budget is None else {"budget": options.budget})


FLAGS = ("--config", "-c")


def given_option(args: list[str], name: str) -> str | None:
    """The last value that flags or config files give a top-level option, before any parser has run."""
    value = None
    for previous, arg in zip(["", *args], args, strict=False):
        if previous == f"--{name}" or arg.startswith(f"--{name}="):
            value = arg.removeprefix(f"--{name}=")
        elif previous in FLAGS and Path(arg).is_file():
            root = yaml.compose(Path(arg).read_text(encoding="utf-8"), yaml.SafeLoader)
            entries = root.value if isinstance(root, yaml.MappingNode) else []
            value = next((str(given.value) for key, given in entries if key.value == name), value)
    return value


def with_recipes(args: list[str]) -> list[str]:
    resolved = []
    for previous, arg in zip(["", *args], args, strict=False):
        if arg.startswith("--config="):
            resolved += ["--config", find_config(arg.removeprefix("--config="))]
        else:
            resolved.append(find_config(arg) if previous in FLAGS else arg)
    return resolved
