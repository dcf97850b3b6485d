"""Which rows a certificate may rest on, and the population that it is then about."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

import torch
from torch import Tensor

from eexit import distributed
from eexit.conformal.outputs import LEAKED, MAIN, SECOND, ExitOutputs
from eexit.conformal.ranks import high_probability_rank, rows_needed
from eexit.conformal.scores import UNSEEN
from eexit.data import repeats
from eexit.data.near_copies import near_copy_warning
from eexit.data.repeats import FEW_LEAKS, FITTED, HELD_OUT, SAY_WHICH, Reserve, count_overlap, seen_in
from eexit.data.roles import with_labels_of
from eexit.data.rows import LabelledRows, Roles
from eexit.data.settings import DataSettings
from eexit.data.tables import fold
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.methods.agreement import against_last_exit
from eexit.methods.settings import PROMISES, MethodSettings
from eexit.models import MultiExitModel
from eexit.run.certificate import SAME_SOURCE, Scope
from eexit.run.folder import Run
from eexit.run.logits import logit_keys

logger = logging.getLogger("eexit")

POPULATIONS = {
    "traffic": "This is for traffic in which inputs repeat as they do in the data. You said that its repeats "
    "are real traffic; if they are copies, nothing is certified.",
    "copies": "This is for inputs that are not among the run's train and design rows. You said that repeats "
    "are copies, so each input counts once.",
    "both": "Inputs repeat in the data. If they are copies, this is for inputs that are not among the run's "
    "train and design rows. If they are real traffic, it is for all of that traffic.",
}
NEW_CLUSTERS = "You said that no cluster of the column {column!r} has rows that trained or designed the run."
UNCOMPARED = (
    "The run's own data could not be read, and it stores only hashes of its raw inputs. So a fresh row that "
    "differs from a train row only in case, spacing or file format was not recognised."
)


def population_of(marks: Tensor | None, n_rows: int, reading: str, cluster_column: str | None) -> str:
    """The population that calibration rows with these marks stand for."""
    parts = []
    if cluster_column is not None:
        clusters = n_rows if marks is None else int((marks & MAIN).count_nonzero())
        parts.append(
            f"A row here is one drawn at random from a new cluster of the column {cluster_column!r}: "
            f"calibration used one row from each of {clusters:,} clusters."
        )
    if reading != "unknown":
        parts.append(POPULATIONS[reading])
    elif marks is not None:
        parts.append(POPULATIONS["both"])
    return " ".join(parts) or SAME_SOURCE


def main_rows(rows: LabelledRows) -> LabelledRows:
    return rows if rows.marks is None else rows.select((rows.marks & MAIN) > 0)


def with_seen(model: MultiExitModel, rows: LabelledRows) -> LabelledRows:
    return replace(rows, seen=model.input_keys(rows.inputs))


def say(notices: Sequence[str], warnings: Sequence[str] = ()) -> None:
    if distributed.rank() == 0:
        for text in (*notices, *warnings):
            logger.warning("%s", text)


def trained_on_these_labels(model: MultiExitModel, label_names: Sequence[str], labelled: bool) -> list[str]:
    """A sharper warning for a checkpoint whose own head has the labels of this data."""
    if not labelled or {fold(name) for name in model.backbone.trained_labels} != set(map(fold, label_names)):
        return []
    return [
        "The checkpoint's own labels are those of this data, so it may well have been trained on these rows."
    ]


def keep_apart(
    roles: Roles, model: MultiExitModel, data: DataSettings, method: MethodSettings
) -> tuple[Roles, Scope]:
    """A new run's roles with the samples that repeated inputs call for, and the certificate's scope."""
    dealt = {role: with_seen(model, rows) for role, rows in roles.rows.items()}
    rows, reserve = repeats.separate(dealt, data.repeats, method.tolerance, data.seed)
    calibration, notices = rows["calibration"], []
    if reserve:
        lost = sum(len(dealt[role]) - len(rows[role]) for role in FITTED)
        notices.append(
            f"Many calibration inputs are also train or design inputs. So that the certificate holds even if "
            f"they are copies, {reserve.share:.0%} of the distinct inputs ({lost:,} rows) are kept out of "
            f"train and design. {SAY_WHICH} That uses the data better."
        )
    elif calibration.marks is not None and (leaked := int((calibration.marks & LEAKED).count_nonzero())):
        notices.append(
            f"{leaked:,} calibration inputs are also train or design inputs, and count as misses. {SAY_WHICH}"
        )
    if data.repeats == "unknown" and calibration.marks is not None:
        check_enough(calibration.marks, method, calibration.origin)
    rows["test"] = repeats.with_all_rows(rows["test"], roles.test_by_row)
    kept = with_labels_of(replace(roles, rows=rows, test_by_row=None), *(rows[role] for role in FITTED))
    labelled = bool((rows["train"].labels != UNSEEN).any())
    of_model = [*model.backbone.warnings, *trained_on_these_labels(model, roles.label_names, labelled)]
    warnings = near_copies(calibration, rows["train"].inputs, seen_in(rows["train"]))
    say(notices, [*of_model, *warnings])
    return kept, Scope(
        population=population_of(calibration.marks, len(calibration), data.repeats, roles.columns.cluster),
        overlap=count_overlap({role: seen_in(each) for role, each in dealt.items()}),
        notices=(*roles.notices, *notices),
        model_warnings=tuple(of_model),
        data_warnings=tuple(warnings),
        repeats=data.repeats,
        reserved=astuple(reserve) if reserve else None,
        cluster_column=roles.columns.cluster,
        fitted_cluster_column=roles.columns.cluster,
    )


def near_copies(calibration: LabelledRows, train: Sequence[Input], train_seen: Tensor) -> list[str]:
    """A warning about the calibration inputs that are no exact copies, if many are near ones."""
    others = calibration.select(~torch.isin(seen_in(calibration), train_seen))
    return list(filter(None, [near_copy_warning(others.inputs, train)]))


def check_enough(marks: Tensor, method: MethodSettings, origin: str) -> None:
    """Refuse calibration rows whose repeats would leave nothing certified, before any training."""
    distinct, leaked = (int((marks & mark).count_nonzero()) for mark in (SECOND, LEAKED))
    alpha, is_promise = method.tolerance, method.method in PROMISES.values()
    same = f"Two inputs are the same if the model sees the same tokens or pixels. {SAY_WHICH}"
    if distinct < (needed := rows_needed(alpha, method.delta if is_promise else None)):
        wanted = "This level needs" if is_promise else f"Sets at alpha {alpha:g} need"
        raise EexitError(
            f"Inputs repeat so often in {origin} that, if they are copies, only {distinct} are left to "
            f"calibrate on. {wanted} {needed}. {same}"
        )
    if method.follows_model and leaked > distinct - high_probability_rank(distinct, alpha, method.delta):
        raise EexitError(
            f"{leaked:,} of the {distinct:,} calibration inputs in {origin} are also train or design inputs. "
            f"If they are copies, they count as misses, and that is more than this level allows. {same}"
        )


def vouched_clusters(run: Run, data: DataSettings) -> list[str]:
    """Refuse a cluster column unless the run knows which of its clusters it was fitted on.

    Gives any warning.
    """
    column = data.given("cluster_column") or run.certificate.cluster_column
    known = run.certificate.fitted_cluster_column if len(run.hashes.clusters) else None
    if column is None or (known is not None and fold(column) == fold(known)):
        return []
    if data.new_clusters:
        return [NEW_CLUSTERS.format(column=column)]
    had = "no cluster column" if known is None else f"the cluster column {known!r}"
    raise EexitError(
        f"{run.folder} was fitted with {had}, so it cannot tell which clusters of {column!r} trained it. Fit "
        f"again with --data.cluster_column {column!r}. If every cluster in these rows is new to the run, say "
        "so with --data.new_clusters true."
    )


def fresh_scope(
    run: Run, roles: Roles, model: MultiExitModel, data: DataSettings, alpha: float, fitted: Roles | None
) -> tuple[dict[str, LabelledRows], Scope, dict[str, Tensor]]:
    """Fresh roles for a fitted model, their scope, and what the model saw of train and design.

    `fitted` has the run's own train and design rows, if they can still be read.
    """
    warnings = vouched_clusters(run, data)
    seen = {role: keys for role, keys in run.hashes.seen.items() if role in FITTED}
    if not seen and fitted:
        seen = {role: model.input_keys(fitted.rows[role].inputs) for role in FITTED}
    if not seen:
        warnings.append(UNCOMPARED)
    raw = torch.cat([keys for role, keys in run.keys_by_role().items() if role in FITTED])
    known = torch.cat([raw[:0], *seen.values()])
    offered = {role: with_seen(model, rows) for role, rows in roles.rows.items()}
    rows, notices, taken = {}, list(roles.notices), run.hashes.clusters
    for role, each in offered.items():
        rows[role] = of_new_clusters(each, taken, notices)
        taken = taken if each.clusters is None else torch.cat([taken, each.clusters])
    chosen = {role: repeats.representatives(rows, role, data.seed)[role] for role in rows}
    for role, each in rows.items():
        leaked = torch.isin(each.keys, raw) | torch.isin(seen_in(each), known)
        if role == "test" and each.origin != rows["calibration"].origin:
            leaked |= torch.isin(seen_in(each), seen_in(rows["calibration"]))
        if run.certificate.reserved and leaked[chosen[role]].double().mean() > FEW_LEAKS * alpha:
            # What is left of a file with copies would be its least copied rows. The reserve is a fair sample.
            leaked |= ~Reserve(*run.certificate.reserved).holds(seen_in(each))
        rows[role] = with_fresh_marks(each, chosen[role], leaked, role, data.repeats, notices)
    calibration = rows["calibration"]
    if "test" in rows and roles.test_by_row is not None:
        assert roles.test_by_row.clusters is not None and rows["test"].clusters is not None
        by_row = roles.test_by_row.select(torch.isin(roles.test_by_row.clusters, rows["test"].clusters))
        rows["test"] = repeats.with_all_rows(rows["test"], by_row)
    if fitted:
        warnings += near_copies(calibration, fitted.rows["train"].inputs, known)
    say(notices, warnings)
    column = data.given("cluster_column") or run.certificate.cluster_column
    overlap = count_overlap(
        {role: run.keys_by_role()[role] for role in FITTED} | {r: o.keys for r, o in offered.items()}
    )
    overlap |= count_overlap(seen | {role: seen_in(each) for role, each in offered.items()})
    scope = Scope(
        population=population_of(calibration.marks, len(calibration), data.repeats, column),
        overlap=overlap,
        notices=tuple(notices),
        model_warnings=run.certificate.model_warnings,
        data_warnings=tuple(warnings),
        repeats=data.repeats,
        reserved=run.certificate.reserved,
        cluster_column=column,
        fitted_cluster_column=run.certificate.fitted_cluster_column if len(run.hashes.clusters) else None,
        reference=run.certificate.reference,
    )
    return rows, scope, seen


def of_new_clusters(rows: LabelledRows, taken: Tensor, notices: list[str]) -> LabelledRows:
    """The rows whose cluster no other role has."""
    if rows.clusters is None or not (used := torch.isin(rows.clusters, taken)).any():
        return rows
    if used.all():
        raise EexitError(f"All the clusters of {rows.origin} already have another role. Give fresh rows.")
    notices.append(
        f"Left out {int(used.sum())} of the {len(rows)} clusters of {rows.origin}: another role has them."
    )
    return rows.select(~used)


def with_fresh_marks(
    rows: LabelledRows, chosen: Tensor, leaked: Tensor, role: str, reading: str, notices: list[str]
) -> LabelledRows:
    marks = repeats.marks_for_fresh(chosen, leaked, role, reading)
    if marks is None:
        return rows
    if not (n_main := int((marks & MAIN).count_nonzero())):
        raise EexitError(
            f"All the rows of {rows.origin} are already train or design rows. Give fresh rows. If they are "
            "fresh, and only their inputs repeat, say so with --data.repeats traffic."
        )
    if n_main < len(rows):
        second = (
            " All the rows are calibrated on as well, and the higher threshold counts." if marks.all() else ""
        )
        notices.append(
            f"Left out {len(rows) - n_main} of the {len(rows)} rows of {rows.origin}: they repeat train, "
            f"design or other rows.{second}"
        )
    return replace(rows, marks=marks).select(marks > 0)


def for_promise(
    outputs: Mapping[str, ExitOutputs], scope: Scope, settings: MethodSettings, reference: str
) -> tuple[dict[str, ExitOutputs], Scope]:
    """Stored outputs with the labels that the promise is about.

    If it follows a model and they have true labels, their last exit becomes the model, named `reference`.
    """
    if scope.reference and not settings.follows_model:
        raise EexitError(
            f"This run holds the answers of {scope.reference} in place of labels, so it takes --agreement or "
            "--max_accuracy_loss. For another promise, use `eexit fit --model.keep_head true`."
        )
    if scope.reference or not settings.follows_model:
        return dict(outputs), scope
    answered = {role: against_last_exit(rows) for role, rows in outputs.items()}
    return answered, scope.model_copy(update={"reference": reference})


def scope_of_logits(
    outputs: Mapping[str, ExitOutputs], reading: str, alpha: float, known: Scope
) -> tuple[dict[str, ExitOutputs], Scope]:
    """Anyone's logits with the samples that repeated rows call for.

    Equal keys, or equal logits, are a repeat.
    """
    keys = {role: rows.rows.keys for role, rows in outputs.items()}
    if len(joined := torch.cat(list(keys.values()))) == len(joined.unique()):
        hashed = {role: logit_keys(rows) for role, rows in outputs.items()}
        keys = {role: keys[role] if found is None else found for role, found in hashed.items()}
    fitted = torch.cat([joined[:0], *(keys[role] for role in FITTED if role in keys)])
    marked = dict(outputs)
    for role in (role for role in HELD_OUT if role in outputs):
        chosen, leaked = repeats.one_of_each(keys[role], 0), torch.isin(keys[role], fitted)
        if role == "test":
            leaked |= torch.isin(keys[role], keys["calibration"])
        if reading == "unknown" and leaked[chosen].double().mean() <= FEW_LEAKS * alpha:
            marks = repeats.marks_for_leaks(chosen, leaked)
        else:
            marks = repeats.marks_for_fresh(chosen, leaked, role, reading)
        marked[role] = replace(outputs[role], marks=marks)
        if not marked[role].marked(MAIN).any():
            raise EexitError(f"Every row of {outputs[role].name} repeats a row of another role. {SAY_WHICH}")
    calibration, overlap = marked["calibration"], count_overlap(keys)
    population = population_of(calibration.marks, len(calibration), reading, None)
    if known.population != SAME_SOURCE:
        population = f"{known.population} {population}".removesuffix(f" {SAME_SOURCE}")
    warnings = []
    if left_out := int((~calibration.marked(MAIN)).sum()):
        warnings.append(
            f"{left_out:,} of the {len(calibration):,} calibration rows repeat train, design or other "
            "calibration rows. If they are copies, the rest may be no fair sample. Deal the roles by input."
        )
    changes = {
        "population": population,
        "overlap": overlap,
        "repeats": reading,
        "data_warnings": tuple(warnings),
    }
    return marked, known.model_copy(update=changes)
