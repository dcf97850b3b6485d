"""The audit's detector on simulated rows: its false alarms, and how soon it notices a fall.

python benchmarks/audit.py
"""

import numpy as np
from jsonargparse import auto_cli

from eexit.conformal.exchangeability import DisagreementDetector

CHUNK = 1_000_000


def simulate(
    promised: float = 0.99,
    fallen: float = 0.95,
    quiet_rows: int = 300_000_000,
    runs: int = 2000,
    healthy_rows: int = 20_000,
    within: int = 500,
) -> None:
    """Rows agree independently. Healthy ones agree exactly as often as promised, which is the worst case.

    Args:
        promised: The certificate's agreement.
        fallen: The agreement after the fall.
        quiet_rows: Healthy rows on which false alarms are counted.
        runs: Falls.
        healthy_rows: Audited rows before each fall.
        within: Audited rows in which a fall should be noticed.
    """
    random = np.random.default_rng(0)

    def alarms(detector: DisagreementDetector, agreement: float, rows: int) -> list[int]:
        return detector.update((random.random(rows) >= agreement).tolist())

    detector, chunks = DisagreementDetector(promised), quiet_rows // CHUNK
    count = sum(len(alarms(detector, promised, CHUNK)) for _ in range(chunks))
    print(f"{count} false alarms in {chunks * CHUNK:,} rows. Stated: at most one in {detector.threshold:,}.")

    delays, early = [], 0
    for _ in range(runs):
        detector = DisagreementDetector(promised)
        early += bool(alarms(detector, promised, healthy_rows))
        delays.append(min(alarms(detector, fallen, 10 * within), default=np.inf) + 1)
    print(
        f"Of {runs:,} falls, {np.mean(np.array(delays) <= within):.3f} were noticed within {within} rows, "
        f"and half within {np.median(delays):.0f}. {early} runs had a false alarm before."
    )


if __name__ == "__main__":
    auto_cli(simulate)
