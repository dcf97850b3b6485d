"""Risk control by simulation. Failure counts may reach the 99.9% point of their binomial law."""

import pytest
import torch
from scipy.stats import binom

from eexit.conformal.risk_control import control_risk
from eexit.methods.one_label import exit_losses
from tests.guarantees.synthetic import calibrate, decide, simulate


def chosen_risks(control, risks, draws):
    """The true risk of the chosen threshold, for independent 0-1 losses with known means."""
    generator, chosen = torch.Generator().manual_seed(0), []
    for _ in range(draws):
        index = control_risk(torch.rand(100, len(risks), generator=generator) < risks, control, 0.1, 0.1)
        chosen.append(risks[index or 0])
    return torch.stack(chosen)


@pytest.mark.parametrize("control", ["ltt", "ucb", "empirical"])
def test_ltt_and_ucb_pass_the_tolerance_in_at_most_delta_of_draws(control):
    chosen = chosen_risks(control, torch.tensor([0, 0.01, 0.105, 0.11, 0.02, 0.12, 0.2]), 400)
    assert ((chosen > 0.1).sum() <= binom.ppf(0.999, 400, 0.1)) == (control != "empirical")
    assert (chosen > 0).double().mean() > 0.8


@pytest.mark.parametrize("control", ["monotone_crc", "crc"])
def test_crc_holds_on_losses_that_are_not_monotone_only_once_monotonised(control):
    chosen = chosen_risks(control, torch.tensor([0, 0.02] + [0.13] * 100), 200)
    tolerance = 3 * chosen.std() / 200**0.5
    assert (chosen.mean() <= 0.1 + tolerance) == (control == "monotone_crc")


@pytest.mark.parametrize("loss", ["error", "gap", "brier_consistency"])
def test_fast_yet_safe_keeps_the_served_rule_within_its_risk(loss):
    data, draws = {"strength": (1.0, 4.0)}, 40
    pool = simulate(5000, -1, **data)
    losses = exit_losses(loss, pool.logits, pool.labels)

    def failures(control):
        options = {"method": "fast_yet_safe", "risk": {"loss": loss, "control": control}}
        rules = [calibrate(simulate(200, draw, **data), **options)[0] for draw in range(draws)]
        return sum(losses.gather(1, decide(rule, pool).exit[:, None]).mean() > 0.1 for rule in rules)

    assert failures("ltt") <= binom.ppf(0.999, draws, 0.05) < failures("empirical")
