"""A parser's complaints in plain words: a mistyped flag or value gets a suggestion, and no list of types."""

import re
from argparse import Action
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from eexit.cli.help import PAGES
from eexit.errors import did_you_mean

WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a text",
    list: "a list, such as [1,2]",
    dict: "a mapping, such as '{name: 1}'",
}
A_CLASS = "a class's name or import path"
MAIN_OPTIONS = {"model": "--model.backbone", "data": "--data.path"}
"""What people mean when they give a value to the whole group."""


def explained(message: str, flags: Mapping[str, Action]) -> str:
    """`message` is jsonargparse's, and `flags` are the parser's."""
    if found := re.match(r"unrecognized arguments:.*? --?([a-z][\w.-]*)", message, re.IGNORECASE):
        return unknown_flag(found[1], flags)
    if found := re.match(r"(?:Group '(.+)' does not accept option|Option) '(.+?)'", message):
        return unknown_flag(".".join(filter(None, found.groups())), flags)
    if found := re.match(r'(?s).*Parser key "([\w.]+)":.*(?:Given|Got) value: ([^\n]*)', message):
        return wrong_value(found[1], found[2], flags.get(f"--{found[1]}"), message)
    if found := re.match(r"argument (--[\w.]+)\S*: invalid choice: '(.*)' \(choose from", message):
        return wrong_value(found[1].removeprefix("--"), found[2], flags[found[1]], message)
    if found := re.match(r"argument (--[\w.]+)\S*: expected one argument", message):
        is_switch = set(alternatives(getattr(flags[found[1]], "_typehint", Any))) - {NoneType} == {bool}
        return f"{found[1]} must be followed by {WORDS[bool] if is_switch else 'a value'}."
    if found := re.match(r'Parser key "(model|data)":\s+Unable to load config', message):
        return f"--{found[1]} takes a YAML file of options. Did you mean {MAIN_OPTIONS[found[1]]}?"
    if found := re.match(r"the following arguments are required: (.+)", message):
        names = [f"--{name}" if f"--{name}" in flags else name.upper() for name in found[1].split(", ")]
        return f"Give {' and '.join(names)}."
    return message


def unknown_flag(name: str, flags: Mapping[str, Action]) -> str:
    """People leave out a flag's group, or give the wrong one, as often as they misspell it."""
    known = [flag for flag in flags if re.fullmatch(r"--[\w.]+", flag) and not flag.endswith(".help")]
    if name.startswith("generation.") and "--task" in known and "--generation" not in known:
        return f"--{name} needs --task language_model."
    last = name.replace("-", "_").rpartition(".")[2]
    same = [flag for flag in known if re.split(r"--|\.", flag)[-1] == last]
    longer = [flag for flag in known if flag.endswith(f"_{last}")]  # As --trainer.max_epochs for --epochs.
    usual = [flag for flag in longer if any(f"  {flag} " in page for page in PAGES)]
    if meant := same or usual or longer:
        return f"There is no option --{name}. Did you mean {' or '.join(meant)}?"
    by_end = {re.split(r"--|\.", flag)[-1]: flag for flag in reversed(known)}
    hint = did_you_mean(f"--{name}", known) if "." in name else did_you_mean(last, by_end)
    return f"There is no option --{name}.{hint}"


def wrong_value(name: str, value: str, action: Action | None, message: str) -> str:
    listed = getattr(action, "choices", None)
    kinds = [] if listed else list(alternatives(getattr(action, "_typehint", Any)))
    choices = [str(each) for kind in kinds if get_origin(kind) is Literal for each in get_args(kind)]
    choices += listed or []
    others = [in_words(kind) for kind in kinds if get_origin(kind) is not Literal and kind is not NoneType]
    wanted = [*([f"one of {', '.join(dict.fromkeys(choices))}"] if choices else []), *dict.fromkeys(others)]
    if A_CLASS in wanted:  # The fault may lie in the class, or in one of its own options.
        causes = re.findall(
            r"^ *- (?!Does not validate|Expected (?:a )?(?:<class|path))(.+)", message, re.MULTILINE
        )
        return f"--{name} needs {A_CLASS}, with options that it has. {next(iter(causes), '')}".strip()
    return f"--{name} must be {' or '.join(wanted)}; got {value}.{did_you_mean(value, choices)}"


def alternatives(kind: Any) -> Iterator[Any]:
    if get_origin(kind) in (Union, UnionType):
        for each in get_args(kind):
            yield from alternatives(each)
    else:
        yield kind


def in_words(kind: Any) -> str:
    if get_origin(kind) is list and str in alternatives(get_args(kind)[0]):
        return "a list, such as [a,b]"
    is_lightnings = getattr(kind, "__module__", "").startswith("lightning")
    return WORDS.get(get_origin(kind) or kind, A_CLASS if is_lightnings else "another kind of value")
