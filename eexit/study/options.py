"""Checking a study's options, and reading them from YAML files that build on each other."""

import inspect
import pkgutil
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from eexit.config import find_config
from eexit.errors import EexitError

Count = Annotated[int, Field(ge=1, le=10**7)]
Share = Annotated[float, Field(gt=0, lt=1)]
Subclass = TypeVar("Subclass")

MOST_VALUES = 100_000


def rising(values: tuple[float, ...]) -> tuple[float, ...]:
    if not values or list(values) != sorted(set(values)):
        raise EexitError(f"list one value or more, in rising order; got {list(values)}.")
    return values


Rising = AfterValidator(rising)


class Options(BaseModel):
    """A part of a config. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in the config an error arose, as in `cells.rte.data.train_rows`."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join([place, *map(str, problem["loc"])]).strip(".")
        cause = problem.get("ctx", {}).get("error")
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            cause = "there is no such option."
        elif problem["type"] == "missing":
            cause = "it is required."
        words = cause or f"{problem['msg']}; got {reprlib.repr(problem['input'])}."
        raise EexitError(f"{where}: {words}") from None
    except EexitError as error:
        raise EexitError(f"{place}: {error}" if place else str(error)) from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge at every depth. Any other value replaces the base's, and null removes it."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merged(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        else:
            result[key] = value
    return result


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        options = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (UnicodeError, yaml.YAMLError) as error:
        raise EexitError(f"{path} is not plain YAML in UTF-8: {error}") from error
    if not isinstance(options, dict):
        raise EexitError(f"{path} holds no options. Write them as `name: value`, one a line.")
    values: list[Any] = [options]
    for value in values:  # Aliases can make a short file endless.
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > MOST_VALUES:
            raise EexitError(f"{path} holds over {MOST_VALUES:,} values once its aliases are expanded.")
    return options


def with_bases(config: str | Path | Mapping[str, Any], children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A config laid over the one that its `base` names: a file beside it, or a shipped config."""
    if not isinstance(config, Mapping):
        path = Path(find_config(str(Path(config).expanduser()), studies=True)).absolute()
        if path.resolve() in map(Path.resolve, children):
            raise EexitError(f"{path} is its own base.")
        config, children = read_yaml(path), (*children, path)
    options = dict(config)
    if (base := options.pop("base", None)) is None:
        return merged({}, options)
    beside = children[-1].parent / str(base) if children else Path(str(base))
    return merged(with_bases(beside if beside.is_file() else str(base), children), options)


def subclass_at(class_path: str, base: type[Subclass]) -> type[Subclass]:
    """Import a class that a config names as `package.module.Class`."""
    try:
        found = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise EexitError(
            f"{class_path} cannot be imported ({error}). Install its package, or add it to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        raise EexitError(f"{class_path} is not a complete subclass of {base.__module__}.{base.__name__}.")
    return found
