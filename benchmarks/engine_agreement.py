"""How far batching and each engine move a score, which sets change, and whether memory stays flat.

python benchmarks/engine_agreement.py RUN --exports '[FOLDER, ...]'

The reference is the eager engine, one row at a time, on a pathwise run's test rows. A row's distance is that
of its nearest path score, at any exit, from the reference threshold.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from jsonargparse import auto_cli

import eexit
from eexit.bench.timing import peak_bytes
from eexit.run.logits import read_outputs
from eexit.tasks.classification.rows import StoredRoles

BATCH, WINDOW = 32, 128


def path_scores(rule: Any, logits: torch.Tensor) -> torch.Tensor:
    """From the logits of the scheduled exits."""
    scores = [rule.scoring.at_exit({}, logits[:, place], index) for place, index in enumerate(rule.schedule)]
    return torch.stack(scores, 1).cummax(1).values


def batched(
    logits: Callable[[Sequence[Any]], torch.Tensor], inputs: Sequence[Any], size: int
) -> torch.Tensor:
    return torch.cat([logits(inputs[first : first + size]) for first in range(0, len(inputs), size)])


def scheduled_logits(predictor: Any, inputs: Sequence[Any]) -> torch.Tensor:
    if predictor.certificate.kind == "export":
        return torch.from_numpy(predictor.logits(inputs))
    return predictor.engine.logits(inputs)[:, list(predictor.run.rule.schedule)]


def streaming_memory(predictor: Any, inputs: Sequence[Any], rows: int) -> float:
    """MiB. The same inputs repeat, so that both lengths of stream meet the same longest row."""
    stream = predictor(islice(cycle(inputs[:WINDOW]), rows), window=WINDOW)
    return peak_bytes(lambda: sum(1 for _ in stream), torch.device("cpu")) / 2**20


def main(run: str, engines: tuple[str, ...] = (), exports: tuple[str, ...] = (), rows: int = 256) -> None:
    eager = eexit.load(run, device="cpu")
    test = StoredRoles(eager.run, read_outputs(eager.run.folder / "logits.npz")[0]).role("test")
    inputs, rule = [test.inputs[row] for row in range(min(rows, len(test)))], eager.run.rule
    reference = path_scores(rule, batched(partial(scheduled_logits, eager), inputs, 1))
    distances, expected = (reference - rule.threshold).abs().amin((1, 2)), eager(inputs, batch_size=1)
    others = [partial(eexit.load, run, engine=name) for name in engines]
    for load in [lambda: eager, *others, *(partial(eexit.load, folder) for folder in exports)]:
        predictor = load()
        logits = partial(scheduled_logits, predictor)
        alone = reference if predictor is eager else path_scores(rule, batched(logits, inputs, 1))
        together = path_scores(rule, batched(logits, inputs, BATCH))
        changed = torch.tensor([one != other for one, other in zip(predictor(inputs), expected, strict=True)])
        memory = [streaming_memory(predictor, inputs, WINDOW * times) for times in (1, 10)]
        shift = predictor.certificate.threshold - eager.certificate.threshold
        print(
            f"{predictor.certificate.engine}: threshold {shift:+.1e}; "
            f"batching moves a score by at most {(together - alone).abs().max():.1e}, the engine by "
            f"{(alone - reference).abs().max():.1e}; {int(changed.sum())} of {len(inputs)} rows change "
            f"their set or exit, within {(distances * changed).max():.1e} of the threshold; "
            f"{memory[0]:.0f} MiB for {WINDOW} rows, {memory[1]:.0f} MiB for {10 * WINDOW}",
            flush=True,
        )


if __name__ == "__main__":
    auto_cli(main)
