"""Methods: ways to turn exit logits into a stopping decision and a set."""

from typing import TypeVar

from eexit.config import check_name_is_free, load_plugins
from eexit.errors import EexitError, did_you_mean
from eexit.methods.agreement import Agreement
from eexit.methods.base import Rule
from eexit.methods.baselines import AVCS, Bonferroni, MinSE, Naive
from eexit.methods.hybrid import Hybrid
from eexit.methods.method import Method
from eexit.methods.mondrian import GroupMondrian, LabelMondrian
from eexit.methods.one_label import ExitRuleMethod, FastYetSafe
from eexit.methods.pathwise import LastExit, Pathwise, Tight
from eexit.methods.selective import Selective
from eexit.methods.stochastic import StochasticRule
from eexit.methods.stopping import Auto, SingleExit, StopThenCalibrate

REGISTERED: tuple[type[Method], ...] = (
    Pathwise,
    Auto,
    Tight,
    StopThenCalibrate,
    SingleExit,
    LabelMondrian,
    GroupMondrian,
    Hybrid,
    LastExit,
    Naive,
    Bonferroni,
    MinSE,
    AVCS,
    FastYetSafe,
    ExitRuleMethod,
    Agreement,
    Selective,
)
"""eexit's own methods."""
METHODS = {method.name: method for method in REGISTERED}
"""Everything that --method can name."""
RULES: dict[str, type[Rule]] = {each.rule_type.name: each.rule_type for each in REGISTERED}
"""Every rule that a run folder can name."""
RULES[StochasticRule.name] = StochasticRule

OwnMethod = TypeVar("OwnMethod", bound=type[Method])


def register_method(method: OwnMethod) -> OwnMethod:
    """Let `method=` name a method of your own, and let runs that hold its rule be loaded.

    It is a decorator.
    """
    rule = method.rule_type
    check_name_is_free(method, METHODS)
    check_name_is_free(rule, RULES)
    METHODS[method.name] = method
    RULES[rule.name] = rule
    return method


def method_type(name: str) -> type[Method]:
    if name not in METHODS:
        load_plugins()
    if name not in METHODS:
        hint = did_you_mean(name, list(METHODS))
        raise EexitError(f"--method {name} is unknown.{hint} Choose from: {', '.join(METHODS)}.")
    return METHODS[name]


def rule_type(name: str, where: str) -> type[Rule]:
    if name not in RULES:
        load_plugins()
    if name not in RULES:
        raise EexitError(
            f"{where} names the method {name!r}, which this eexit lacks. If it is your own, import the "
            "module that registers it first."
        )
    return RULES[name]
