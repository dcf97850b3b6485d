"""From exit states to a finished run: design, calibrate once, measure, seal."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eexit.bounds.results import Complexity
from eexit.data.repeats import HELD_OUT, count_overlap
from eexit.data.rows import ROLES
from eexit.design import check_method, design_method
from eexit.errors import EexitError
from eexit.files import to_json, write_text
from eexit.jobs.error_bounds import bound_errors, fresh_rows
from eexit.jobs.language.corpus import STRATA, Corpus
from eexit.methods.base import Claim, Rule
from eexit.methods.label_rules import calibration_choices
from eexit.methods.rounding import allowing_rounding
from eexit.methods.settings import MethodSettings
from eexit.metrics import breakdown, positions
from eexit.metrics.diagnostics import diagnose
from eexit.metrics.exchangeability import measure_and_check
from eexit.models.decoders import ExitDecoder
from eexit.models.next_token import token_names
from eexit.models.precision import ENGINE, PRECISION
from eexit.report.examples import example_blocks
from eexit.report.language import language_page
from eexit.report.page import Block
from eexit.run import folder as run_folder
from eexit.run.certificate import Certificate, Scope
from eexit.run.states import ExitStates, write_states
from eexit.runtime.generation.settings import GenerationSettings

logger = logging.getLogger("eexit")

ROUNDING = 0.05
"""More than a classifier's: in float32, the batch alone moves pythia-70m's scores by 0.01."""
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


@dataclass(frozen=True)
class Provenance:
    """What is known of a run's documents and weights besides their states."""

    keys: dict[str, Tensor]
    """Of each role's documents."""
    clusters: Tensor | None
    """Those of the train and design documents, and the hashes of their lines."""
    scope: Scope
    n_fitted: int
    """The train documents that training read."""
    frozen_backbone: bool = False
    seen: Mapping[str, Tensor] = field(default_factory=dict)
    """The hashes of the train and design documents' tokens."""


def population_of(cluster_column: str | None, new_lines_only: bool = False) -> str:
    """Which documents the calibration documents stand for."""
    parts = [POPULATION]
    if new_lines_only:
        parts.append("Most of its text is not lines of theirs.")
    if cluster_column is not None:
        parts.append(f"It is drawn at random from a new cluster of the column {cluster_column!r}.")
    return " ".join(parts)


def token_keys(corpus: Corpus) -> Tensor:
    digests = (
        hashlib.blake2b(ids.numpy().astype("<i8").data, digest_size=8).digest() for ids in corpus.tokens
    )
    return torch.tensor([int.from_bytes(digest, "little", signed=True) for digest in digests])


def distinct_tokens(
    corpora: dict[str, Corpus], seen: dict[str, Tensor]
) -> tuple[dict[str, Corpus], dict[str, int]]:
    """The held-out roles without documents whose tokens an earlier one has, and the counts of those.

    `seen` has the hashes of the train and design documents' tokens.
    """
    keys = seen | {role: token_keys(corpora[role]) for role in HELD_OUT if role in corpora}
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


def check_language_method(settings: MethodSettings, model: ExitDecoder, n_calibration: int) -> None:
    if settings.method.startswith("mondrian"):
        raise EexitError(f"--method {settings.method} is not for language models. Try pathwise or auto.")
    if settings.max_latency is not None:
        raise EexitError("--max_latency is not for language models. Use --max_flops.")
    check_method(settings, len(model.depths), 1, n_calibration, depths=model.depths)


def storable(generation: GenerationSettings, examples: int) -> GenerationSettings:
    """A run with no examples holds none of the user's texts, and so no test prompts."""
    if examples < 0:
        raise EexitError(f"--examples must be 0 or more; got {examples}.")
    return generation if examples else replace(generation, test_prompts=0)


def calibrate(
    model: ExitDecoder, settings: MethodSettings, samples: Mapping[str, ExitStates], origin: Provenance
) -> tuple[Rule, Certificate, dict[str, Any]]:
    """The rule, its certificate, and published.json."""
    outputs = {role: samples[role].outputs(model, role) for role in ROLES if role in samples}
    design, calibration = outputs.pop("design"), outputs["calibration"]
    method = design_method(settings, design, calibration.n_exits, len(calibration))
    method = method.with_roles(outputs | {"design": design})
    logger.info("Calibrating %s on one position in each of %s documents.", settings.method, len(calibration))
    rule, claim = method.certify(calibration)
    rule = allowing_rounding(rule, ROUNDING)
    keys = {role: rows.rows.keys for role, rows in outputs.items()}
    choices = calibration_choices(method, calibration.n_labels)
    bounds, published = bound_errors(rule, outputs, keys, choices, Complexity(), settings.delta)
    certificate = Certificate(
        **dict(about_tokens(claim, origin)),
        engine=ENGINE,
        precision=PRECISION,
        rounding=ROUNDING,
        device=model.device.type,
        frozen_backbone=origin.frozen_backbone,
        **dict(origin.scope),
        bounds=tuple(bounds),
    )
    return rule, certificate, published


def about_tokens(claim: Claim, origin: Provenance) -> Claim:
    if claim.certified:
        parts = [
            claim.statement.replace("true label", "true next token"),
            SCOPE.format(n=claim.n_calibration),
        ]
        assumptions = (*claim.assumptions, origin.scope.population, PROMPTS)
        claim = claim.model_copy(update={"statement": " ".join(parts), "assumptions": assumptions})
    return origin.scope.narrowing(claim)


def measure_test(
    model: ExitDecoder,
    rule: Rule,
    claim: Claim,
    samples: Mapping[str, ExitStates],
    n_fitted: int,
    delta: float,
) -> dict[str, Any]:
    """metrics.json. The strata's bounds share delta."""

    def figures(name: str) -> dict[str, Any]:
        return positions.routed_figures(rule, samples[name].outputs(model, name), len(samples[name]))

    calibration, test = (samples[role].outputs(model, role) for role in ("calibration", "test"))
    metrics, table = measure_and_check(rule, claim, calibration, test), {}
    for stratum in STRATA:
        held_out, each = figures(f"test/{stratum}"), delta / len(STRATA)
        bound = {"error_bound": positions.error_bound(held_out, each), "error_bound_delta": each}
        table[stratum] = (
            held_out | bound | positions.gap_figures(held_out, figures(f"train/{stratum}"), n_fitted, delta)
        )
    return metrics | {
        "early_exit_rate": positions.early_exit_rate(metrics["exit_counts"]),
        "by_position": table,
    }


def examples_of(
    model: ExitDecoder, rule: Rule, states: ExitStates, test: Corpus, names: Sequence[str], count: int
) -> list[Block]:
    """The first test documents, since their order is random. Tokens are quoted, so that spaces show."""
    if not count:
        return []
    shown = breakdown.examples(rule, states[:count].outputs(model, "test"), list(map(repr, names)), count)
    ends = test.drawn(documents=count).position.tolist()
    texts = [
        "…" * (end > SHOWN_TOKENS) + model.decoder.tokenizer.decode(tokens[:end][-SHOWN_TOKENS:].tolist())
        for tokens, end in zip(test.tokens, ends, strict=False)
    ]
    return example_blocks(shown, texts)


def certify_states(
    folder: Path,
    model: ExitDecoder,
    settings: MethodSettings,
    samples: Mapping[str, ExitStates],
    origin: Provenance,
    test: Corpus | None,
    examples: int,
) -> run_folder.Run:
    """Finish a folder that `begin` has opened, and that holds the model and what generation needs."""
    settings, names = settings.updated(), token_names(model.decoder)
    rule, certificate, published = calibrate(model, settings, samples, origin)
    # Without the design role, no frontier of other methods is searched: over a vocabulary that takes minutes.
    held_out = {
        role: samples[role].outputs(model, role) for role in ("calibration", "test") if role in samples
    }
    metrics, diagnostics, shown = {"n_test": 0}, diagnose(rule, certificate, held_out, settings.delta), []
    if test is not None:
        logger.info("Measuring on %s test documents.", len(test))
        metrics = measure_test(model, rule, certificate, samples, origin.n_fitted, settings.delta)
        diagnostics["test"] = breakdown.break_down(rule, held_out["test"], names)
        del diagnostics["test"]["by_label"]
        shown = examples_of(model, rule, samples["test"], test, names, examples)
    run_folder.write_rows(folder, origin.keys, origin.clusters, origin.seen)
    run_folder.write_rule(folder, rule, names, settings)
    write_states(folder / run_folder.STATES, samples)
    write_text(folder / run_folder.METRICS, to_json(metrics))
    write_text(folder / run_folder.DIAGNOSTICS, to_json(diagnostics))
    write_text(folder / run_folder.PUBLISHED, to_json(published))
    write_text(folder / run_folder.REPORT, language_page(folder, certificate, metrics, diagnostics, shown))
    run_folder.seal(folder, certificate)
    return run_folder.open_run(folder)
