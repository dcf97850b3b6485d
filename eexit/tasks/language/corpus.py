"""A role's documents as tokens, and the positions at which they are measured."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from eexit import distributed
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.models.decoders import ExitDecoder, exit_states, hidden_at, tokenise
from eexit.models.model import check_batch_size
from eexit.models.outputs import collect
from eexit.tasks.language.documents import Documents
from eexit.tasks.language.positions import (
    BANDS,
    Context,
    ExitStates,
    TokenPositions,
    anywhere,
    in_band,
    tokens_key,
)

logger = logging.getLogger("eexit")

TOKENS_AT_ONCE = 1024
MOST_DRAWS = 16
DESIGN_ROWS, TABLE_ROWS = 256, 512
TABLE_DOCUMENTS = {"train": 128, "test": 512}
STRATA = (*BANDS, "anywhere")


@dataclass(frozen=True)
class Corpus:
    """Documents that have a next token to predict."""

    tokens: list[Tensor]
    keys: Tensor
    context: Context
    seed: int

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def token_keys(self) -> Tensor:
        """A hash of each document's tokens."""
        return torch.tensor([tokens_key(ids) for ids in self.tokens])

    def drawn(self, stratum: str = "anywhere", rows: int = 1, documents: int | None = None) -> TokenPositions:
        """About so many positions, equally many and at least one in each of the first documents."""
        tokens, keys = self.tokens[:documents], self.keys[:documents]
        arguments = (tokens, keys, self.context, self.seed, min(MOST_DRAWS, max(1, rows // len(tokens))))
        return anywhere(*arguments) if stratum == "anywhere" else in_band(*arguments, stratum)

    def samples(self, role: str) -> dict[str, TokenPositions]:
        """Under the role's own name, what its statistics read. Only design has several rows a document."""
        most = TABLE_DOCUMENTS.get(role)
        own = self.drawn(
            rows=DESIGN_ROWS if role == "design" else 1, documents=most if role == "train" else None
        )
        table = {f"{role}/{stratum}": self.drawn(stratum, TABLE_ROWS, most) for stratum in STRATA if most}
        return {role: own} | table


def read_corpus(
    model: ExitDecoder, documents: Documents, context: Context, seed: int, enough: int | None = None
) -> Corpus:
    """With `enough`, only as many documents as have that many tokens in their first windows."""
    kept, short, count = dict[int, Tensor](), 0, 0
    for number, tokens in enumerate(tokenise(model.decoder.tokenizer, documents.texts)):
        if len(tokens) < 2:
            short += 1
            continue
        kept[number], count = tokens, count + min(len(tokens) - 1, context.length)
        if enough is not None and count >= enough:
            break
    if not kept:
        raise EexitError(f"No document drawn from {documents.origin} has two tokens. Give longer texts.")
    if short and distributed.rank() == 0:
        logger.info("%s: %d documents of a single token are left out.", documents.origin, short)
    return Corpus(list(kept.values()), documents.keys[list(kept)], context, seed)


def read_hidden(model: ExitDecoder, batch_size: int, places: TokenPositions, name: str) -> Tensor:
    """[rows, exits, width], in the arithmetic that serving uses. Under DDP every process must call this."""

    def compute(rows: Tensor) -> Tensor:
        ids, window, column = (part.to(model.device) for part in places[rows].batch())
        return hidden_at(model, ids, window, column).cpu()

    check_batch_size(batch_size)
    with evaluating(model), serving(model.device):
        return collect(compute, places.batches(batch_size, TOKENS_AT_ONCE), name)


def sample_states(
    model: ExitDecoder, corpora: Mapping[str, Corpus], batch_size: int
) -> dict[str, ExitStates]:
    """Every sample of these roles. A window that several samples read is run once."""
    found = {}
    for role, corpus in corpora.items():
        samples = corpus.samples(role)
        hidden = read_hidden(model, batch_size, reduce(add, samples.values()), role)
        parts = hidden.split([len(places) for places in samples.values()])
        for (name, places), part in zip(samples.items(), parts, strict=True):
            with serving(model.device):
                states = exit_states(model, part.to(model.device)).cpu()
            columns = (states, places.labels, places.keys, places.lengths)
            found[name] = ExitStates(*(each.unflatten(0, (len(places.documents), -1)) for each in columns))
    return found
