"""The base that validates every group of options, and the recipes that `--config` names."""

import math
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, get_type_hints

import numpy as np
import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from eexit.errors import EexitError, did_you_mean

PACKAGE = Path(__file__).parent
# A wheel holds the recipes inside the package, and a checkout beside it.
RECIPES = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
STUDIES = "studies/"


@dataclass
class Settings:
    """A group of options. Each value is checked against its field's type, from Python as from a command."""

    prefix: ClassVar[str] = "--"
    """How these options begin on the command line, for messages."""
    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def __post_init__(self) -> None:
        for name, adapter in field_types(type(self)).items():  # type: ignore[arg-type]
            setattr(self, name, validated(self.prefix + name, adapter, getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Refuse values that have the right types, but are out of range or do not go together."""

    @classmethod
    def option_names(cls) -> list[str]:
        return [each.name for each in fields(cls)]

    @classmethod
    def of(cls, given: "Settings | Mapping[str, Any] | None") -> Self:
        """A checked copy of settings, or settings from a mapping of options."""
        return cls().updated(**(vars(given) if isinstance(given, Settings) else given or {}))

    def updated(self, **options: Any) -> Self:
        """A checked copy. A group of options, such as `score`, takes a mapping of those that change."""
        refuse_unknown(options, self.option_names(), self.prefix)
        values = vars(self) | options
        for name, group in vars(self).items():
            if isinstance(group, Settings) and isinstance(given := values[name], Mapping | Settings):
                values[name] = group.updated(**given) if isinstance(given, Mapping) else given.updated()
        return type(self)(**values)


Group = TypeVar("Group", bound=Settings)


@cache
def field_types(kind: Any) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(kind)
    return {name: TypeAdapter(hints[name]) for name in kind.option_names()}


def validated(option: str, adapter: TypeAdapter[Any], given: Any) -> Any:
    """The value in its field's type. A NumPy number left in a checkpoint would make it unsafe to load."""
    try:
        value = adapter.validate_python(builtin(given))
    except ValidationError as error:
        problems = error.errors()
        if isinstance(cause := problems[0].get("ctx", {}).get("error"), EexitError):
            raise cause from None
        if isinstance(given, Mapping) and len(place := problems[0]["loc"]) == 1 and place[0] in given:
            option, given = f"{option}.{place[0]}", given[place[0]]  # One option of a group.
        wanted = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in problems)
        hint = did_you_mean(str(given), re.findall(r"'(\w+)'", " ".join(wanted)))
        raise EexitError(
            f"{option} must be {' or '.join(wanted)}; got {reprlib.repr(given)}.{hint}"
        ) from None
    if isinstance(given, bool) and not isinstance(value, bool):
        raise EexitError(f"{option} is no switch; got {given}.")
    return value


def builtin(value: Any) -> Any:
    """The value with its paths as text, and its NumPy numbers and arrays as Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, list | tuple | range | np.ndarray):
        return [builtin(each) for each in value]
    return {key: builtin(each) for key, each in value.items()} if isinstance(value, Mapping) else value


def with_options(settings: Group, options: dict[str, Any]) -> Group:
    """The settings under those keywords that are theirs, which are moved out of `options`."""
    return settings.updated(
        **{name: options.pop(name) for name in settings.option_names() if name in options}
    )


def refuse_unknown(given: Iterable[str], known: Sequence[str], prefix: str = "") -> None:
    for name in given:
        if name not in known:
            hint = did_you_mean(str(name), {each: prefix + each for each in known})
            raise EexitError(f"There is no option {prefix}{name}.{hint}")


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        wanted = f"between {low:g} and {high:g}" if math.isfinite(high) else f"finite and at least {low:g}"
        raise EexitError(f"{name} must be {wanted}; got {value}.")


def explain(error: ValidationError) -> str:
    """The first problem that pydantic found, with the name of the option."""
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), EexitError):
        return str(cause)
    return f"{'.'.join(map(str, problem['loc'][:2]))}: {problem['msg']}; got {problem['input']!r}."


def cache_root(cache: str | Path | None = None) -> Path:
    """The folder that keeps frozen features, and copies of the data and models that were given in memory."""
    import platformdirs  # An export is served without it.

    return Path(cache or os.environ.get("EEXIT_CACHE") or platformdirs.user_cache_path("eexit")).expanduser()


def load_plugins() -> None:
    """Import the installed packages that add methods or engines, by their entry points "eexit.plugins"."""
    for plugin in entry_points(group="eexit.plugins"):
        plugin.load()


def check_name_is_free(new: Any, registered: Mapping[str, Any]) -> None:
    """Refuse a class that has another's `name`. A notebook may define the same class again."""
    taken = registered.get(new.name, new)
    if (taken.__module__, taken.__qualname__) != (new.__module__, new.__qualname__):
        raise EexitError(f"{taken.__name__} is called {new.name}. Give {new.__name__} a `name` of its own.")


def shipped(studies: bool = False) -> dict[str, Path]:
    """The recipes of `eexit fit`, or those of `eexit study`."""
    paths = sorted(RECIPES.rglob("*.yaml"))
    named = {path.relative_to(RECIPES).with_suffix("").as_posix(): path for path in paths}
    return {name.removeprefix(STUDIES): named[name] for name in named if name.startswith(STUDIES) == studies}


def find_config(name: str, studies: bool = False) -> str:
    if Path(name).exists() and not Path(name).is_dir():
        if Path(name).is_file():  # A pipe can be read only once.
            check_config(Path(name))
        return name
    recipes = shipped(studies)
    if recipe := recipes.get(name.removeprefix("configs/").removeprefix(STUDIES).removesuffix(".yaml")):
        return str(recipe)
    hint = did_you_mean(name, list(recipes)) or f" The recipes: {', '.join(recipes)}."
    raise EexitError(f"--config {name} is neither a file nor a shipped recipe.{hint}")


def check_config(path: Path) -> None:
    """Name the file and the line of a slip. A repeated key would otherwise lose its first value silently."""
    try:
        root = yaml.compose(path.read_text(encoding="utf-8"), yaml.SafeLoader)
    except (UnicodeError, yaml.YAMLError) as error:
        raise EexitError(f"--config {path} is not YAML in UTF-8: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise EexitError(f"--config {path} holds no options. Write them as `name: value`, one a line.")
    groups = [root]
    for group in groups:
        names = [key.value for key, _ in group.value]
        for place, (key, value) in enumerate(group.value):
            if key.value in names[:place]:
                raise EexitError(
                    f"--config {path} line {key.start_mark.line + 1} repeats {key.value}. Merge the two."
                )
            if isinstance(value, yaml.MappingNode) and value not in groups:
                groups.append(value)
