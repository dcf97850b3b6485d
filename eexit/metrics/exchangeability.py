"""Whether a run's test rows look like its calibration rows."""

from typing import Any

from eexit.conformal.exchangeability import LEVEL, confidence, coverage_p, label_free_scores, two_sample_p
from eexit.conformal.outputs import BY_ROW, LEAKED, SECOND, ExitOutputs
from eexit.methods.base import Claim, Rule
from eexit.metrics.routed import measure

CHIEF_FIGURES = ("n_test", "coverage", "set_size", "accuracy", "flops_fraction")


def check_exchangeability(
    claim: Claim, calibration: ExitOutputs, test: ExitOutputs, coverage: float
) -> dict[str, Any]:
    """Two tests that share `LEVEL`. Coverage has a known law only where the claim has floors."""
    exits = sorted({0, calibration.n_exits // 2, calibration.n_exits - 1})
    scores = [
        role.gather(lambda chunk: label_free_scores(confidence(chunk.logits[:, exits]), chunk.costs))
        for role in (calibration, test)
    ]
    p_values = {"scores": two_sample_p(*scores)}
    if claim.coverage_floor and claim.rank:
        p_values["coverage"] = coverage_p(
            round(coverage * len(test)), len(test), len(calibration), claim.rank
        )
    failed = [name for name, p_value in p_values.items() if p_value <= LEVEL / len(p_values)]
    return {"level": LEVEL, "p_values": p_values, "failed": failed}


def measure_and_check(
    rule: Rule, claim: Claim, calibration: ExitOutputs, test: ExitOutputs
) -> dict[str, Any]:
    """The figures of the test role's main sample, the check, and the chief figures of its other samples."""
    metrics = measure(rule, test)
    metrics["exchangeability"] = check_exchangeability(
        claim, calibration.main, test.main, metrics["coverage"]
    )
    others = {"new_inputs": test.marked(SECOND) & ~test.marked(LEAKED), "by_row": test.marked(BY_ROW)}
    for name, kept in others.items():
        if kept.any():
            figures = measure(rule, test.select(kept))
            metrics[name] = {key: figures[key] for key in CHIEF_FIGURES}
    return metrics
