"""Every released name, parameter, default, flag and recipe stays. More may be added.

fixtures/public_names.json is the record of the first release. fixtures/released_values.json has what its
parsers made of each flag: the default, every choice, and a value of each type. Never take anything out of
either.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest

import eexit
from eexit.cli import main
from eexit.cli.parsing import Parser
from eexit.run.folder import open_run

FIXTURES = Path(__file__).parent / "fixtures/format_1"
RECORD = json.loads((FIXTURES.parent / "public_names.json").read_text())
VALUES = json.loads((FIXTURES.parent / "released_values.json").read_text())
NEEDED = {
    "evaluate": ["run"],
    "predict": ["run", "file"],
    "generate": ["run", "prompt"],
    "export": ["run", "--out=o"],
    "study": ["--config=c", "--out=o"],
}
"""The arguments without which a command's flags do not parse."""
REQUIRED, COMPUTED = "<required>", "<computed>"
TEXTS = ["the cat", "a red fig"]


def default_of(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    if parameter.default is None or isinstance(parameter.default, int | float | str):
        return parameter.default
    return COMPUTED


def parameters_of(function):
    """The defaults by name, in order, of the positional and the keyword-only parameters."""
    found = {"positional": {}, "keyword": {}, "more": []}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found["more"].append(parameter.kind.name)
        else:
            kinds = {parameter.POSITIONAL_OR_KEYWORD: "positional", parameter.KEYWORD_ONLY: "keyword"}
            found[kinds[parameter.kind]][name] = default_of(parameter)
    return found


def breaks(released, function):
    """The ways in which a call that fitted the released parameters could now fail or mean something else."""
    found = parameters_of(function)
    old = released["positional"] | released["keyword"]
    new = found["positional"] | found["keyword"]
    problems = [f"{name} is gone" for name in old if name not in new]
    problems += [f"{kind} is gone" for kind in released["more"] if kind not in found["more"]]
    if list(found["positional"])[: len(released["positional"])] != list(released["positional"]):
        problems.append("the positions changed")
    for name, default in new.items():
        before = old.get(name, COMPUTED)
        if default == REQUIRED != before:
            problems.append(f"{name} is now required")
        elif before not in (REQUIRED, COMPUTED, default):
            problems.append(f"the default of {name} changed")
    return problems


def printed(*args):
    """A command's exit status and all that it wrote."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            status = main(list(args))
        except SystemExit as stopped:
            status = stopped.code
    return status or 0, text.getvalue()


def help_of(command):
    status, text = printed(*command.split(), "--help-all")
    if status:
        status, text = printed(*command.split(), "--help")
    assert status == 0, text
    return text


def parser_of(command):
    """The parser that a command builds. The command ends there."""
    stop = mock.patch.object(Parser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse:
        printed(*command.split())
    return parse.call_args.args[0]


def load_objects():
    """What users are handed, by the names that the record has for them."""
    classifier = eexit.load(FIXTURES / "finished", device="cpu")
    language = eexit.load(FIXTURES / "language", device="cpu")
    return {
        "classifier": classifier,
        "language": language,
        "export": eexit.load(FIXTURES / "export_float32"),
        "run": open_run(FIXTURES / "finished"),
        "monitor": classifier.monitor(),
        "prediction": classifier(TEXTS)[0],
        "generation": language.generate(TEXTS[0]),
    }


@pytest.fixture(scope="module")
def objects():
    return load_objects()


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, *, c=2, **more: 0, []),
        (lambda a=0, b=1, d=3, *, c=2, e=4, **options: 0, []),
        (lambda a, d=3, b=1, *, c=2, **more: 0, ["the positions changed"]),
        (lambda a, *, b=1, c=2, **more: 0, ["the positions changed"]),
        (lambda a, b, *, c=2, **more: 0, ["b is now required"]),
        (lambda a, b=1, *, c=2, d, **more: 0, ["d is now required"]),
        (lambda a, b=1, *, c=3, **more: 0, ["the default of c changed"]),
        (lambda a, b=1, **more: 0, ["c is gone"]),
        (lambda a, b=1, *, c=2: 0, ["VAR_KEYWORD is gone"]),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(changed, expected):
    assert breaks(parameters_of(lambda a, b=1, *, c=2, **more: 0), changed) == expected


def test_the_package_lists_its_released_names():
    assert set(RECORD["all"]) <= set(eexit.__all__) & set(dir(eexit))
    assert all(callable(getattr(eexit, name)) for name in eexit.__all__ if name in RECORD["all"])


@pytest.mark.parametrize("path", RECORD["names"])
def test_a_name_keeps_its_path_and_parameters(path):
    value, released = pkgutil.resolve_name(path), RECORD["names"][path]
    assert value is not None
    assert not released or breaks(released, value) == []


@pytest.mark.parametrize("path", RECORD["abstract"])
def test_a_subclass_has_nothing_more_to_implement(path):
    assert pkgutil.resolve_name(path).__abstractmethods__ <= set(RECORD["abstract"][path])


@pytest.mark.parametrize("name", RECORD["settings"])
def test_settings_keep_their_fields_and_defaults(name):
    settings, released = getattr(eexit, name)(), RECORD["settings"][name]
    assert json.loads(json.dumps({field: attrgetter(field)(settings) for field in released})) == released


def test_the_methods_stay_registered():
    registered = pkgutil.resolve_name("eexit.methods:REGISTERED")
    assert set(RECORD["methods"]) <= {method.name for method in registered}


@pytest.mark.parametrize("kind", RECORD["members"])
def test_a_loaded_object_keeps_its_members(objects, kind):
    for name, released in RECORD["members"][kind].items():
        member = attrgetter(name)(objects[kind])
        assert not released or breaks(released, member) == [], name


def test_loaded_objects_are_of_the_public_classes(objects):
    assert isinstance(objects["classifier"], eexit.Predictor)
    assert isinstance(objects["language"], eexit.LanguageModel)
    assert isinstance(objects["prediction"], eexit.Prediction)
    assert isinstance(objects["generation"], eexit.Generation)


@pytest.mark.parametrize("kind", ["classifier", "language", "export"])
def test_a_predictors_call_keeps_its_keywords(objects, kind):
    predictor = objects[kind]
    options = {"batch_size": 1, "window": 2, "max_wait": 1.0, "groups": None, "budget": None}
    assert predictor(TEXTS, **options) == predictor(TEXTS)
    assert list(predictor(iter(TEXTS))) == predictor(TEXTS)


def test_a_classifiers_call_keeps_its_monitor_and_policy_keywords(objects):
    predictor = objects["classifier"]
    monitor = predictor.monitor()
    assert predictor(TEXTS, monitor=monitor, **dict.fromkeys(RECORD["policy"])) == predictor(TEXTS)
    assert monitor.rows == len(TEXTS)
    assert [each.exit for each in predictor(TEXTS, max_depth=1)] == [1, 1]


def test_generating_keeps_its_keywords_and_their_defaults(objects):
    model, expected = objects["language"], objects["generation"]
    assert model.generate(TEXTS[0], **RECORD["generate"]) == expected
    assert "".join(model.stream(TEXTS[0], **RECORD["generate"])) == expected.text


def test_the_usage_lists_the_commands():
    status, text = printed("--help")
    assert status == 0
    assert {command.split()[0] for command in RECORD["flags"]} <= set(text.split())


@pytest.mark.parametrize("command", RECORD["flags"])
def test_a_command_keeps_its_flags(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    found = re.findall(r"(?<![\w-])--?\w+(?:[.-]\w+)*\+?", help_of(command))
    assert set(RECORD["flags"][command]) - set(found) == set()


@pytest.mark.parametrize("command", RECORD["flags"])
def test_a_flag_keeps_its_default_and_reads_the_same_values(command):
    parser, needed = parser_of(command), NEEDED.get(command, [])
    defaults = parser.parse_args(needed)

    def behaviour(flag, texts):
        name = parser._option_string_actions[flag].dest
        given = {text: [*needed, f"{flag}={text}" if text else flag] for text in texts}
        values = {text: parser.parse_args(args, defaults=False).get(name) for text, args in given.items()}
        return json.loads(json.dumps({"default": defaults.get(name), "values": values}))

    groups = [group["flags"] for group in VALUES if command in group["commands"]]
    released = {flag: entry for flags in groups for flag, entry in flags.items()}
    assert released
    assert {flag: behaviour(flag, entry["values"]) for flag, entry in released.items()} == released


@pytest.mark.parametrize("command", RECORD["recipes"])
def test_the_recipes_stay(command, tmp_path):
    status, text = printed(command, "--config", "no_such_recipe", "--out", str(tmp_path / "out"))
    assert status == 2
    assert set(RECORD["recipes"][command]) - set(re.findall(r"[\w/]+", text)) == set()


def test_the_cache_follows_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("EEXIT_CACHE", str(tmp_path / "cache"))
    data, model = eexit.DataSettings(FIXTURES / "rows.csv"), eexit.ModelSettings(str(FIXTURES / "bert"))
    trainer = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    eexit.fit(tmp_path / "run", data, model, trainer=trainer)
    assert any((tmp_path / "cache").iterdir())


def test_the_limit_on_arrays_follows_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("EEXIT_MAX_ARRAY_BYTES", "8")
    with pytest.raises(eexit.EexitError, match="EEXIT_MAX_ARRAY_BYTES"):
        eexit.certify_logits(FIXTURES / "from_logits/logits.npz", tmp_path / "run")


def test_the_variable_of_the_graphs_engine_stays():
    """It has an effect only on a GPU, so it is looked for in the source."""
    sources = Path(eexit.__file__).parent.rglob("*.py")
    assert any(b"EEXIT_GRAPHS_LAUNCH" in path.read_bytes() for path in sources)
