"""Whether a path begins with a cheap first pass, and with which. The design role decides."""

from collections.abc import Mapping

from eexit.conformal.outputs import ExitOutputs
from eexit.errors import EexitError
from eexit.methods import method_type
from eexit.methods.search import design_method
from eexit.methods.settings import PROMISES, MethodSettings

LEAST_GAIN = 0.02
"""Of the full model's cost. Of several passes, one often leads a little by luck."""


def numbers_exits(settings: MethodSettings) -> bool:
    """Whether some option counts exits or blocks, and so would mean something else after a first pass."""
    lists = (settings.schedule.exits, settings.policy.slack, settings.policy.continuation)
    return any(isinstance(each, list) for each in lists) or settings.policy.max_depth is not None


def check_comparable(settings: MethodSettings) -> None:
    """Refuse settings under which paths with and without a first pass cannot be compared."""
    advice = "Give --model.merge_tokens a number."
    if numbers_exits(settings):
        raise EexitError(
            "A first pass is one more exit, so --model.merge_tokens auto cannot go with a list in "
            f"--schedule or --policy, or with --policy.max_depth. {advice}"
        )
    if not (method_type(settings.method).rule_type.gives_sets or settings.method in PROMISES.values()):
        raise EexitError(f"--method {settings.method} cannot judge a first pass. {advice}")


def best_first_pass(
    settings: MethodSettings, plain: ExitOutputs, offers: Mapping[int, ExitOutputs], n_calibration: int
) -> tuple[int, dict[int, float]]:
    """The key of the offer whose predictor is best, or 0 for none, and the price of each that was compared.

    Args:
        plain: The design rows' outputs without a first pass.
        offers: The same rows' with each pass. One whose designed path leaves it out is not compared.
    """
    prices = {}
    for key, design in {0: plain, **offers}.items():
        method = design_method(settings, design, design.n_exits, n_calibration)
        if not key or method.schedule[0] == 0:
            prices[key] = method.price(design)
    return min(prices, key=lambda key: prices[key] + LEAST_GAIN * bool(key)), prices
