"""The errors that eexit raises on purpose, and their wording."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import ClassVar

FLAG = re.compile(r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|(?<![^\s(])--(?P<name>[a-z]\w*(?:\.\w+)*)(?![\w/-])""")
"""A flag, or else a command or a user's text in quotes, which is left as it is."""
ARGUMENTS = {"data.path": "data", "data.seed": "DataSettings.seed", "model.backbone": "model"}
ARGUMENTS |= {"seed_everything": "seed", "data.revision": "DataSettings.revision"}
ARGUMENTS |= {"model.revision": "ModelSettings.revision"}
KEYWORD_GROUPS = re.compile(r"^(data|model|training|bound)\.")
"""The options of these groups are keywords in Python."""


class EexitError(ValueError):
    """Something the caller can put right. Commands print the message and no traceback.

    Write a message with flags, such as --data.label_column. Outside a command it reads label_column.
    """

    in_command: ClassVar[bool] = False

    def __str__(self) -> str:
        message = super().__str__()
        return message if self.in_command else FLAG.sub(as_argument, message)


def as_argument(found: re.Match[str]) -> str:
    name = found["name"]
    return ARGUMENTS.get(name, KEYWORD_GROUPS.sub("", name)) if name else found[0]


@contextmanager
def naming_flags() -> Iterator[None]:
    """While a command runs, errors name its flags, in every thread."""
    before, EexitError.in_command = EexitError.in_command, True
    try:
        yield
    finally:
        EexitError.in_command = before


def did_you_mean(given: str, known: Collection[str]) -> str:
    """A sentence with the closest known name, or nothing. A mapping gives each name's full spelling."""
    close = get_close_matches(given.lower(), list(known), n=1)
    return f" Did you mean {known[close[0]] if isinstance(known, Mapping) else close[0]}?" if close else ""


class NeedsFullInstall(EexitError, ImportError):
    """The small install was asked for something that only the full one does."""


ONLY_IN_FULL_INSTALL = {
    *("datasets", "jinja2", "lightning", "matplotlib", "onnx", "onnxscript", "openpyxl", "pandas"),
    *("peft", "platformdirs", "psutil", "pyarrow", "rapidfuzz", "safetensors", "scipy"),
    *("sentencepiece", "sklearn", "timm", "torch", "torchmetrics", "torchvision", "transformers", "wandb"),
}


@contextmanager
def naming_full_install(job: str) -> Iterator[None]:
    """Turn the absence of a library that the small install leaves out into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (library := (error.name or "").partition(".")[0]) not in ONLY_IN_FULL_INSTALL:
            raise
        raise NeedsFullInstall(
            f"{job} needs {library}, which the small install leaves out. That one serves exports, and its "
            "extra [tables] adds `eexit predict`. For the full install, run `pip install .` in a clone of "
            "eexit, in an environment of its own."
        ) from error
