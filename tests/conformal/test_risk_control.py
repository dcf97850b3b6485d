import math

import pytest
import torch
from scipy.optimize import brentq

from eexit.conformal import risk_control as control
from eexit.conformal.risk_control import log_wealth

TENTHS = (torch.arange(1, 101) % 10 == 0).double()


def betting_upper_bound(losses, delta, bound=1.0):
    """The WSR bound on the risk. The losses [rows] must be in random order, never sorted."""

    def surplus(risk):
        return max(log_wealth(losses, risk, delta, bound), 0.0) + math.log(delta)

    if surplus(0.0) > 0:
        return 0.0
    return float(brentq(surplus, 0.0, bound)) if surplus(bound) > 0 else bound


def test_the_betting_bound_on_known_sequences():
    assert betting_upper_bound(0 * TENTHS, 0.1) == pytest.approx(0.02380, abs=5e-6)
    assert betting_upper_bound(TENTHS, 0.1) == pytest.approx(0.19243, abs=5e-6)
    assert betting_upper_bound(TENTHS.sort().values, 0.1) == pytest.approx(0.0265, abs=5e-5)
    assert betting_upper_bound(torch.ones(3, dtype=torch.float64), 0.1) == 1


def test_sorted_rows_are_shuffled_before_betting():
    losses = TENTHS.sort().values[:, None]
    assert control.control_risk(losses, "ucb", 0.05, 0.1) is None
    assert control.control_risk(losses, "ucb", 0.3, 0.1) == 0


def test_p_values():
    assert control.hoeffding_bentkus_p_value(5, 100, 0.1) == pytest.approx(0.15651, abs=5e-6)
    assert control.binomial_p_value(5, 100, 0.1) == pytest.approx(0.05758, abs=5e-6)
    assert control.hoeffding_bentkus_p_value(0, 100, 0.1) == pytest.approx(0.9**100)
    seven = control.hoeffding_bentkus_p_value(7, 100, 0.2)
    assert control.hoeffding_bentkus_p_value(100 * 0.07, 100, 0.2) == pytest.approx(seven)


@pytest.mark.parametrize(("tolerance", "rows"), [(0.1, 22), (0.05, 45), (0.01, 230)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float64])
def test_even_no_loss_needs_enough_rows(tolerance, rows, dtype):
    assert control.control_risk(torch.zeros(rows, 1, dtype=dtype), "ltt", tolerance, 0.1) == 0
    assert control.control_risk(torch.zeros(rows - 1, 1, dtype=dtype), "ltt", tolerance, 0.1) is None


def test_each_search_picks_its_own_threshold():
    losses = torch.arange(99)[:, None] < torch.tensor([0, 2, 9, 30, 2, 9, 10])
    chosen = {name: control.control_risk(losses, name, 0.1, 0.1) for name in ("ltt", "monotone_crc", "crc")}
    assert chosen == {"ltt": 1, "monotone_crc": 2, "crc": 5}
    assert control.control_risk(torch.zeros(8, 2), "crc", 0.1, 0.1) is None
