"""The rows behind the out-of-scope test: train rows, and the user's examples of strange ones."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor, nn

from eexit import distributed
from eexit.conformal.outputs import ExitOutputs
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import seen_in
from eexit.data.rows import Columns, LabelledRows
from eexit.data.settings import DataSettings
from eexit.data.unlabelled import scan_inputs
from eexit.devices import evaluating, serving
from eexit.errors import EexitError
from eexit.inputs import Input, input_key
from eexit.methods import method_type
from eexit.methods.settings import MethodSettings
from eexit.models.model import MultiExitModel, length_batches
from eexit.models.outputs import batches_on_device, collect, exit_outputs
from eexit.models.strangeness import fit_detectors
from eexit.run.folder import Run
from eexit.serving.rows import is_blank
from eexit.tasks.classification.rows import fitted_roles
from eexit.tasks.scope import with_seen

logger = logging.getLogger("eexit")

CACHED_ROWS, UNCACHED_ROWS = 8192, 4096
"""The most train rows that fit the detectors."""
MOST_FEATURES = 2**26
MOST_STRANGE_ROWS = 2000
NO_TRAIN_ROWS = (
    "The out-of-scope test is fitted on the run's train and design rows, which cannot be read. Start from "
    "the run that `eexit fit` wrote, with its data in place."
)


def strange_rows(data: DataSettings, columns: Columns) -> LabelledRows | None:
    """The distinct examples of --data.strange, in the order of their hashes. None if it names no file."""
    if (path := data.given("strange")) is None:
        return None
    found: dict[int, Input] = {}
    try:
        for row in scan_inputs(
            path, replace(columns, group=None), encoding=data.encoding, limits=data.limits
        ):
            if isinstance(row.input, EexitError):
                if data.on_error == "stop":
                    raise row.input
            elif not is_blank(row.input):
                found[input_key(row.input)] = row.input
    except EexitError as error:
        raise EexitError(f"--data.strange: {error}") from error
    if len(keys := sorted(found)[:MOST_STRANGE_ROWS]) < 2:
        raise EexitError(f"--data.strange {path} needs two different rows or more, and has {len(keys)}.")
    groups = None if columns.group is None else [""] * len(keys)
    labels = torch.full((len(keys),), UNSEEN)
    return LabelledRows([found[key] for key in keys], labels, torch.tensor(keys), path, groups)


def strange_halves(
    data: DataSettings,
    columns: Columns,
    tests_scope: bool,
    model: MultiExitModel,
    roles: Mapping[str, LabelledRows],
) -> tuple[LabelledRows, LabelledRows] | tuple[None, None]:
    """The examples that fit the detectors, and those that measure them.

    None may be a row of the `roles`. A calibration row that was picked as strange would be flagged, and its
    error would go uncounted.
    """
    if data.strange is not None and not tests_scope:
        raise EexitError("--data.strange is for the out-of-scope test. Add --out_of_scope true.")
    if (rows := strange_rows(data, columns)) is None:
        return None, None
    rows = with_seen(model, rows)
    if (shared := torch.isin(seen_in(rows), seen_in(*roles.values()))).any():
        first = rows.inputs[int(shared.nonzero()[0])]
        such = f", such as {str(first)[:60]!r}" if model.kind != "image" else ""
        raise EexitError(
            f"{int(shared.sum()):,} examples in --data.strange {rows.origin} are also labelled rows"
            f"{such}. The certificate is void if its own rows shape the out-of-scope test. Give examples "
            "from elsewhere."
        )
    even = torch.arange(len(rows)) % 2 == 0
    return rows.select(even), rows.select(~even)


def with_examples(seen: Mapping[str, Tensor], fitting: LabelledRows | None) -> dict[str, Tensor]:
    """The hashes that a run keeps. Its examples count as design rows, so that none calibrates it later.

    Those of their raw inputs are kept too, by which `unseen_examples` knows them without a model.
    """
    if fitting is None or "design" not in seen:
        return dict(seen)
    return {**seen, "design": torch.cat([seen["design"], seen_in(fitting), fitting.keys])}


def unseen_examples(run: Run, data: DataSettings) -> LabelledRows | None:
    """The examples of --data.strange, less any that fitted the run's test, which would flatter it."""
    if (rows := strange_rows(data, run.columns)) is None:
        return None
    used = torch.isin(rows.keys, run.hashes.seen.get("design", rows.keys[:0]))
    if used.all():
        raise EexitError(f"Every row of --data.strange {rows.origin} fitted the run's test. Give others.")
    if used.any():
        logger.warning(
            "Left out %d of the %d rows of %s: they fitted the out-of-scope test.",
            int(used.sum()),
            len(rows),
            rows.origin,
        )
    return rows.select(~used)


def add_detectors(
    model: MultiExitModel,
    train: LabelledRows,
    strange: LabelledRows | None,
    batch_size: int,
    cache: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Fit them on the first train rows, which are in random order. Under DDP every process must call this."""
    count = min(CACHED_ROWS if cache else UNCACHED_ROWS, MOST_FEATURES // sum(model.fixed_widths))
    train = train.select(torch.arange(len(train)) < count)
    logger.info("Fitting the out-of-scope test on %s train rows.", f"{len(train):,}")
    features = cache(train.keys) if cache else fixed_features(model, train, "train", batch_size)
    examples = fixed_features(model, strange, "strange", batch_size) if strange else features[:0]

    def fitted() -> nn.ModuleList:
        with serving(features.device):
            return fit_detectors(features, train.labels, examples, model.fixed_widths)

    model.detectors = distributed.broadcast(fitted).to(model.device)


def fixed_features(model: MultiExitModel, rows: LabelledRows, name: str, batch_size: int) -> Tensor:
    batches = length_batches(model.lengths(rows.inputs), batch_size)
    prepared = batches_on_device(model, rows.inputs, distributed.shard(batches))
    with closing(prepared), evaluating(model), serving(model.device):
        return collect(lambda _: model.fixed_features(next(prepared)).cpu(), batches, name)


def redo_detectors(
    run: Run,
    model: MultiExitModel,
    stored: Mapping[str, ExitOutputs],
    settings: MethodSettings,
    strange: LabelledRows | None,
    batch_size: int,
) -> dict[str, ExitOutputs]:
    """Keep, drop or fit a finished run's detectors, as new settings ask.

    Gives its `stored` train and design outputs as that model would.
    """
    if not method_type(settings.method).tests_scope(settings):
        model.detectors = nn.ModuleList()
        return {
            role: replace(each, rows=replace(each.rows, strangeness=None)) for role, each in stored.items()
        }
    if model.detectors and strange is None:
        return dict(stored)
    if (fitted := fitted_roles(run)) is None:
        if strange or settings.out_of_scope:
            raise EexitError(NO_TRAIN_ROWS)
        logger.warning(NO_TRAIN_ROWS)
        return dict(stored)
    add_detectors(model, fitted.rows["train"], strange, batch_size)
    outputs = {}
    for role, each in stored.items():
        again = exit_outputs(model, fitted.rows[role], role, batch_size)
        outputs[role] = replace(
            each, rows=replace(each.rows, strangeness=again.rows.strangeness), costs=again.costs
        )
    return outputs
