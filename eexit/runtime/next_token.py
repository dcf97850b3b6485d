"""The certified predictor of a text's next token."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eexit.conformal.exchangeability import LEVEL, DriftMonitor, confidence, label_free_scores
from eexit.conformal.outputs import Rows, check_logits
from eexit.data.windows import Context, Places, tokenise
from eexit.devices import announce, choose_device
from eexit.errors import EexitError
from eexit.methods.base import Answer, Rule, select
from eexit.models.decoders import ExitDecoder
from eexit.models.next_token import next_token_costs
from eexit.models.precision import serving
from eexit.portable.streams import OnError, Prediction, ReadAhead, Streaming, answers, read_ahead
from eexit.run.folder import STATES, Run
from eexit.run.states import read_states
from eexit.runtime.decoder_loading import load_exit_decoder
from eexit.runtime.loading import read_columns, read_description, rule_under
from eexit.runtime.predictor import checked_monitor, watch

TOKENS_AT_ONCE = 4096


class NextTokenPredictor(Streaming):
    """Gives each text a set of tokens that may come next, running only the blocks that it needs.

    `labels` holds each token's text, by its id.
    """

    def __init__(self, run: Run, model: ExitDecoder) -> None:
        certified_device(run, model.device)
        self.run, self.model, self.context = run, model, read_context(run, model)
        self.certificate, self.labels, self.columns = run.certificate, run.label_names, read_columns(run)
        self.truncated = 0
        """How many texts so far were longer than the window. The guarantee covers them too."""

    def monitor(self, level: float = LEVEL) -> DriftMonitor:
        """A check of later texts against the calibration positions, to pass to calls as `monitor`."""
        calibration = read_states(self.run.folder / STATES)["calibration"].outputs(self.model, "calibration")
        confidences = calibration.gather(
            lambda chunk: confidence(chunk.logits[:, [self.run.rule.schedule[0]]])
        )
        return DriftMonitor(label_free_scores(confidences, calibration.costs), level)

    def stream(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = 32,
        window: int | None = None,
        max_wait: float | None = None,
        groups: Iterable[str | None] | None = None,
        monitor: DriftMonitor | None = None,
        on_error: OnError | None = None,
        **policy: Any,
    ) -> Iterator[Prediction]:
        """Yield a prediction for each text, in order. The options are those of `Predictor.stream`."""
        ahead = read_ahead(inputs, groups, batch_size, window, max_wait)
        rule = rule_under(self.run, policy)
        predict = partial(self.predict, rule=rule, batch_size=batch_size, monitor=checked_monitor(monitor))
        return answers(ahead, "text", predict, on_error)

    def predict(
        self, rows: ReadAhead, rule: Rule, batch_size: int, monitor: DriftMonitor | None
    ) -> list[Prediction]:
        places, found = self.ends_of(rows), dict[int, Prediction]()
        confidences = torch.empty(len(places), 1, dtype=torch.float64) if monitor else None
        with serving(self.model.device):
            for batch in places.batches(batch_size, TOKENS_AT_ONCE):
                found |= self.run_batch(places, batch, rule, confidences)
        self.truncated += int((places.start > 0).sum())
        if monitor and confidences is not None:
            watch(monitor, label_free_scores(confidences, next_token_costs(self.model, places.lengths)))
        return [found[row] for row in range(len(places))]

    def ends_of(self, rows: ReadAhead) -> Places:
        """An empty text is read as the start token alone."""
        prompts = list(tokenise(self.model.decoder.tokenizer, list(map(str, rows.inputs))))
        for row in (row for row, prompt in enumerate(prompts) if not len(prompt)):
            if self.context.start_token is None:
                raise EexitError(f"Input {rows.first_row + row} is empty, and this model has no start token.")
            prompts[row] = torch.tensor([self.context.start_token])
        return Places.at(prompts, self.context, torch.tensor([[len(prompt)] for prompt in prompts]))

    def run_batch(
        self, places: Places, rows: Tensor, rule: Rule, confidences: Tensor | None
    ) -> dict[int, Prediction]:
        """A row leaves the batch at the exit where it stops. `confidences` gets those of the first exit."""
        model, state, found = self.model, rule.start(Rows(places[rows].keys)), dict[int, Prediction]()
        ids, window, column = (part.to(model.device) for part in places[rows].batch())
        positions, depth = torch.arange(ids.shape[1], device=model.device), 0
        hidden = model.decoder.embed(ids[window], positions)
        for position, exit_index in enumerate(rule.schedule):
            for index in range(depth, depth := model.depths[exit_index]):
                hidden = model.decoder.block(index, hidden, positions)
            logits = model.exit_logits(exit_index, hidden[torch.arange(len(rows)), column]).cpu()
            check_logits(logits[:, None], "The logits of a batch")
            if confidences is not None and not position:
                confidences[rows, 0] = confidence(logits)
            state, stop = rule.step(state, position, logits)
            stop = stop | (exit_index == rule.schedule[-1])
            if stop.any():
                found |= zip(
                    rows[stop].tolist(), self.named(rule.answer(select(state, stop)), depth), strict=True
                )
                rows, state, hidden, column = rows[~stop], select(state, ~stop), hidden[~stop], column[~stop]
            if not len(rows):
                break
        return found

    def named(self, answer: Answer, depth: int) -> Iterator[Prediction]:
        for members, best in zip(answer.sets.numpy(), answer.label.tolist(), strict=True):
            yield Prediction(
                [self.labels[token] for token in members.nonzero()[0].tolist()], self.labels[best], depth
            )


def read_context(run: Run, model: ExitDecoder) -> Context:
    return Context(read_description(run)["max_length"], model.decoder.shape.start_token)


def certified_device(run: Run, device: str | torch.device) -> torch.device:
    """Sets are served only on the kind of device that scored the calibration positions."""
    target = choose_device(run.certificate.device if device == "auto" else device)
    if target.type != run.certificate.device:
        raise EexitError(
            f"{run.folder} has a threshold for next-token sets on {run.certificate.device} only. "
            f"`eexit certify RUN --data.path PATH --device {target.type} --out NEW` makes another."
        )
    return target


def load_next_token_predictor(run: Run, device: str | torch.device = "auto") -> NextTokenPredictor:
    if not run.certificate.certified:
        logging.getLogger("eexit").warning("%s is not certified. %s", run.folder, run.certificate.statement)
    target = certified_device(run, device)
    announce(target)
    return NextTokenPredictor(run, load_exit_decoder(run, target))
