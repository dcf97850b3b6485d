"""What a language model shows on its roles, and how that is measured and worded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from torch import Tensor

from eexit.conformal.outputs import ExitOutputs
from eexit.data.repeats import HELD_OUT, count_overlap
from eexit.data.rows import ROLES
from eexit.errors import EexitError
from eexit.generation.plan import Plan, write_plan
from eexit.generation.signals import Weights
from eexit.methods.base import Rule
from eexit.methods.method import Method
from eexit.methods.settings import MethodSettings
from eexit.metrics.error_bounds import fresh_rows
from eexit.metrics.routed import examples
from eexit.models.decoders import ExitDecoder, token_names
from eexit.records import Bound, Claim, Diagnostics, Metrics
from eexit.report.page import Block
from eexit.report.run_page import example_blocks
from eexit.run.certificate import STATES
from eexit.run.folder import RowHashes
from eexit.tasks import Evidence
from eexit.tasks.language.corpus import STRATA, Corpus
from eexit.tasks.language.positions import ExitStates, write_states
from eexit.tasks.language.report import early_exit_rate, error_bound, gap_figures, routed_figures
from eexit.tasks.language.serving import NextTokenEngine

SHOWN_TOKENS = 40
SCOPE = (
    "A row here is a new document cut at a uniformly random position, and its label is the next token. "
    "Calibration used one position in each of {n:,} documents. This covers one token after a document's own "
    "text: not a whole sequence, and not text that the model generated."
)
POPULATION = (
    "A repeated document counts once. A new one has two tokens or more, and is no train or design one."
)
PROMPTS = "A prompt is not empty, and ends where a token of its document ends: not on the next word's space."


@dataclass(frozen=True, kw_only=True)
class LanguageEvidence(Evidence):
    """The logits are over a vocabulary, so they are kept as states. A document is the unit of every draw."""

    scales_heads = False  # Every exit ends in the model's own head.

    model: ExitDecoder
    samples: Mapping[str, ExitStates]
    n_fitted: int
    """The train documents that training read."""
    test: Corpus | None = None
    generation: tuple[Plan, Weights] | None = None
    related: bool = False
    """Whether the test documents share text or clusters with other roles, so that no bound holds on them."""

    @classmethod
    def of(cls, model: ExitDecoder, samples: Mapping[str, ExitStates], **parts: Any) -> "LanguageEvidence":
        return cls(
            kind="language_model",
            outputs={role: samples[role].outputs(model, role) for role in ROLES if role in samples},
            label_names=token_names(model.decoder),
            arithmetic=NextTokenEngine.arithmetic(model.device),
            model=model,
            samples=samples,
            **parts,
        )

    @property
    def hashes(self) -> RowHashes:
        """Those of the documents, and not of their positions."""
        return self.known_rows

    def without_design(self) -> Evidence:
        """Design positions are not independent, and a search of other methods on them would take minutes."""
        outputs = {role: rows for role, rows in self.outputs.items() if role != "design"}
        return Evidence(outputs=outputs, label_names=self.label_names, arithmetic=self.arithmetic)

    def calibrate(self, method: Method, calibration: ExitOutputs, rounding: float) -> tuple[Rule, Claim]:
        rule, claim = super().calibrate(method, calibration, rounding)
        if not claim.certified:
            return rule, claim
        statement = (
            claim.statement.replace("true label", "true next token")
            + " "
            + SCOPE.format(n=claim.n_calibration)
        )
        assumptions = (*claim.assumptions, self.scope.population, PROMPTS)
        return rule, claim.model_copy(update={"statement": statement, "assumptions": assumptions})

    def bounds(self, rule: Rule, method: Method, delta: float) -> tuple[list[Bound], dict[str, Any]]:
        return self.without_design().bounds(rule, method, delta)

    def diagnose(self, rule: Rule, claim: Claim, method: Method, delta: float) -> Diagnostics:
        diagnostics = self.without_design().diagnose(rule, claim, method, delta)
        if diagnostics.test:
            del diagnostics.test["by_label"]
        return diagnostics

    def measure(self, rule: Rule, claim: Claim, delta: float) -> Metrics:
        """The usual figures, and those by position. The strata's bounds share delta."""

        def figures(name: str) -> dict[str, Any]:
            return routed_figures(rule, self.samples[name].outputs(self.model, name), len(self.samples[name]))

        metrics, table = super().measure(rule, claim, delta), {}
        if not metrics.n_test:
            return metrics
        for stratum in STRATA:
            held_out, each = figures(f"test/{stratum}"), delta / len(STRATA)
            bound = {
                "error_bound": None if self.related else error_bound(held_out, each),
                "error_bound_delta": each,
            }
            table[stratum] = (
                held_out | bound | gap_figures(held_out, figures(f"train/{stratum}"), self.n_fitted, delta)
            )
        return Metrics(metrics, early_exit_rate=early_exit_rate(metrics.exit_counts), by_position=table)

    def example_blocks(self, rule: Rule, count: int) -> list[Block]:
        """The first test documents, since their order is random. Tokens are quoted, so that spaces show."""
        if not count or self.test is None:
            return []
        first = self.samples["test"][:count].outputs(self.model, "test")
        texts = []
        for tokens, end in zip(
            self.test.tokens, self.test.drawn(documents=count).position.tolist(), strict=False
        ):
            text = self.model.decoder.tokenizer.decode(tokens[:end][-SHOWN_TOKENS:].tolist())
            texts.append(f"…{text}" if end > SHOWN_TOKENS else text)
        return example_blocks(examples(rule, first, list(map(repr, self.label_names)), count), texts)

    def save(self, folder: Path, settings: MethodSettings) -> None:
        assert self.save_model is not None
        self.save_model(folder)
        write_states(folder / STATES, self.samples)
        if self.generation:
            write_plan(folder, *self.generation)


def document_population(cluster_column: str | None, new_lines_only: bool = False) -> str:
    """Which documents the calibration documents stand for."""
    parts = [POPULATION]
    if new_lines_only:
        parts.append("Most of its text is not lines of theirs.")
    if cluster_column is not None:
        parts.append(f"It is drawn at random from a new cluster of the column {cluster_column!r}.")
    return " ".join(parts)


def distinct_tokens(
    corpora: dict[str, Corpus], seen: dict[str, Tensor]
) -> tuple[dict[str, Corpus], dict[str, int]]:
    """The held-out roles without documents whose tokens an earlier one has, and the counts of those.

    `seen` has the hashes of the train and design documents' tokens.
    """
    keys = seen | {role: corpora[role].token_keys for role in HELD_OUT if role in corpora}
    kept, earlier = dict(corpora), list(seen.values())
    for role in (role for role in HELD_OUT if role in corpora):
        new = fresh_rows(keys[role], earlier)
        if not new.any():
            raise EexitError(
                f"Every {role} document has the same tokens as one of another role. Give fresh ones."
            )
        tokens = list(compress(corpora[role].tokens, new.tolist()))
        kept[role] = replace(corpora[role], tokens=tokens, keys=corpora[role].keys[new])
        earlier.append(keys[role])
    return kept, count_overlap(keys)
