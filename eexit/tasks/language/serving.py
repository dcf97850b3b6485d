"""Serving a language model: the engine of its next-token sets, and the predictor that also generates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eexit.conformal.outputs import Rows
from eexit.devices import announce, choose_device, use_threads
from eexit.errors import EexitError
from eexit.generation.generator import Generator, load_generator
from eexit.inputs import Input
from eexit.methods.base import Rule
from eexit.metrics.routed import drift_scores
from eexit.models.backbone import Batch, Hidden
from eexit.models.decoders import ExitDecoder, next_token_costs, tokenise
from eexit.run.certificate import STATES
from eexit.run.folder import Run, open_run
from eexit.run.models import load_exit_decoder
from eexit.serving.engines import Call, InputRows
from eexit.serving.engines.eager import ActiveBatch, EagerEngine
from eexit.serving.predictor import Loading, Predictor
from eexit.serving.rows import as_rows
from eexit.tasks.language.positions import Context, batches_within, read_states, tokens_key


class Prompt(NamedTuple):
    """The window that the model reads at the end of a text."""

    ids: Tensor
    truncated: bool


class NextTokenEngine(EagerEngine):
    """The eager engine on a decoder. A row is a text, and its labels are the tokens that may come next.

    The weights are loaded when a row first needs them, since a caller may only generate.
    """

    kind = "text"
    rounding = 0.05
    """More than a classifier's: in float32, the batch alone moves pythia-70m's scores by 0.01."""
    most_tokens = 4096

    def __init__(self, run: Run, device: str | torch.device) -> None:
        self.run = run
        self.asked_device = device

    @cached_property
    def device(self) -> torch.device:
        return certified_device(self.run, self.asked_device)

    @cached_property
    def model(self) -> ExitDecoder:
        return load_exit_decoder(self.run, self.device)

    @cached_property
    def context(self) -> Context:
        return read_context(self.run, self.model)

    def depth(self, rule: Rule, step: int) -> int:
        return self.model.depths[step]

    def tokenised(self, inputs: Sequence[Input]) -> list[Prompt]:
        """An empty text is read as the start token alone."""
        prompts, first = [], self.context.start_token
        for tokens in tokenise(self.model.decoder.tokenizer, list(map(str, inputs))):
            ids = tokens if len(tokens) or first is None else torch.tensor([first])
            start = int(self.context.starts(torch.tensor(len(ids))))
            prompts.append(Prompt(self.context.window(ids, start, len(ids)), start > 0))
        return prompts

    def count_truncated(self, tokens: Sequence[Prompt]) -> int:
        return sum(prompt.truncated for prompt in tokens)

    def first_costs(self, tokens: Sequence[Prompt]) -> ArrayLike:
        lengths = torch.tensor([len(prompt.ids) for prompt in tokens])
        return next_token_costs(self.model, lengths).backbone[:, 0]

    def batches(self, rows: InputRows, call: Call) -> Sequence[Sequence[int]]:
        lengths = torch.tensor([max(1, len(prompt.ids)) for prompt in rows.tokens])
        return batches_within(lengths, call.batch_size, self.most_tokens)

    def load(self, rows: InputRows) -> Batch:
        for row, prompt in zip(rows.ids, rows.tokens, strict=True):
            if not len(prompt.ids):
                raise EexitError(f"Input {row} is empty, and this model has no start token.")
        return {"ids": pad_sequence([prompt.ids for prompt in rows.tokens], batch_first=True)}

    def enter(self, rows: InputRows, loaded: Batch, call: Call) -> ActiveBatch:
        state = call.policy.start(Rows(torch.tensor([tokens_key(prompt.ids) for prompt in rows.tokens])))
        ids = loaded["ids"].to(self.device)
        values = self.model.decoder.embed(ids, torch.arange(ids.shape[1], device=self.device))
        lengths = torch.tensor([len(prompt.ids) for prompt in rows.tokens])
        return ActiveBatch(torch.tensor(rows.ids), Hidden(values, lengths), state)

    def run_blocks(self, batch: ActiveBatch, start: int, stop: int) -> tuple[ActiveBatch, Tensor]:
        values, lengths = batch.hidden.values, batch.hidden.lengths
        assert lengths is not None
        positions = torch.arange(values.shape[1], device=self.device)
        for index in range(0 if start < 0 else self.model.depths[start], self.model.depths[stop]):
            values = self.model.decoder.block(index, values, positions)
        logits = self.model.exit_logits(stop, values[torch.arange(len(batch)), lengths - 1])
        return replace(batch, hidden=Hidden(values, lengths)), logits

    def monitor_scores(self, run: Run) -> np.ndarray:
        calibration = read_states(run.checked(STATES))["calibration"].outputs(self.model, "calibration")
        return drift_scores(calibration, run.rule.schedule[:1])


class LanguageModel(Predictor):
    """Called on texts, it gives a set of next tokens for each. It also generates.

    `labels` holds each token's text, by its id.
    """

    def __init__(self, run: Run, device: str | torch.device = "auto") -> None:
        choose_device(device)
        self.device = device
        super().__init__(run, NextTokenEngine(run, device))

    def __getstate__(self) -> dict[str, Any]:
        """The generator's packed weights cannot be pickled, so a copy loads its own."""
        return {name: value for name, value in vars(self).items() if name != "generator"}

    def policy(self, changes: Mapping[str, Any]) -> Rule:
        _ = self.engine.context  # A device that has no threshold is the call's fault, and no row's.
        return super().policy(changes)

    @cached_property
    def predictor(self) -> Predictor:
        """One for the sets alone, whose `stream` yields predictions as a classifier's does."""
        self.policy({})
        return Predictor(self.run, self.engine)

    @cached_property
    def generator(self) -> Generator:
        return load_generator(self.run, self.device)

    def __call__(self, texts: Any, **options: Any) -> Any:  # type: ignore[override]
        """A set of next tokens for each text."""
        return super().__call__(texts, **options)

    def generate(self, prompts: Any, **options: Any) -> Any:
        """The continuation of one prompt, or a list with that of each prompt of a list, a frame or a file."""
        return self.generator.generate(as_rows(prompts, None, self.columns)[0], **options)

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:  # type: ignore[override]
        """Pieces of one prompt's continuation, as they come. For a stream of sets, use `predictions`."""
        return self.generator.stream(prompt, **options)


def load_language_model(folder: Path, options: Loading) -> Predictor:
    use_threads(options.threads)
    return LanguageModel(open_run(folder, evidence=False), options.device)


def read_context(run: Run, model: ExitDecoder) -> Context:
    return Context(run.description["max_length"], model.decoder.shape.start_token)


def certified_device(run: Run, device: str | torch.device) -> torch.device:
    """Sets are served only on the kind of device that scored the calibration positions."""
    target = choose_device(run.certificate.device if device == "auto" else device)
    if target.type != run.certificate.device:
        raise EexitError(
            f"{run.folder} has a threshold for next-token sets on {run.certificate.device} only. "
            f"`eexit certify RUN --data.path PATH --device {target.type} --out NEW` makes another."
        )
    announce(target)
    return target
