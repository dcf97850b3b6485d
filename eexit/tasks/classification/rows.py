"""A finished run's rows, read again from its data and checked against what the run stored."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace

import torch
from torch import Tensor

from eexit.conformal.outputs import ExitOutputs
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import FITTED, with_all_rows
from eexit.data.roles import load_fresh, load_roles
from eexit.data.rows import ROLES, LabelledRows, Roles
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.run.certificate import CONFIG
from eexit.run.folder import Run

logger = logging.getLogger("eexit")


def clusters_of(*roles: LabelledRows) -> Tensor:
    """The distinct clusters of these roles; none, if the data has no cluster column."""
    found = [rows.clusters for rows in roles if rows.clusters is not None]
    return torch.cat([torch.empty(0, dtype=torch.int64), *found]).unique()


def fresh_roles(run: Run, data: DataSettings, follows_model: bool) -> Roles:
    """The calibration rows that `data` offers a finished run, and its test rows if it names any."""
    columns = run.columns
    # Rows that support a claim must name their clusters, if the run's did.
    data = replace(data, cluster_column=data.cluster_column or columns.cluster)
    roles = ["calibration", "test"] if data.test else ["calibration"]
    return load_fresh(
        data, run.label_names, columns, roles, set(run.hashes.clusters.tolist()), not follows_model
    )


def fitted_roles(run: Run) -> Roles | None:
    """The run's train and design rows. None if its data is gone, has changed, or is not what fitted it."""
    try:
        if run.origin.command == "recalibrate":
            return None
        own = StoredRoles(run, {})
        return replace(own.roles, rows={role: own.fitted(role) for role in FITTED})
    except EexitError:
        return None


def data_of(run: Run, moved: DataSettings | None = None) -> DataSettings:
    """The run's data settings.

    `moved` has those that changed since, as does an edited path in config.yaml.
    """
    try:
        recorded = dict(run.origin.options["data"])
        with suppress(EexitError, KeyError, TypeError):
            recorded |= {name: run.config["data"][name] for name in ("path", *ROLES)}
        # A run that does not record literal_labels took every label as a class.
        settings = DataSettings(literal_labels=True).updated(**recorded)
    except (KeyError, TypeError) as error:
        raise EexitError(f"{run.folder / CONFIG} does not say where the run's data is.") from error
    defaults = asdict(DataSettings())
    given = asdict(moved.absolute()) if moved else defaults
    return replace(settings, **{name: value for name, value in given.items() if value != defaults[name]})


class StoredRoles:
    """A run's roles, found again in its data. `stored` has their outputs, and `moved` is as in `data_of`."""

    def __init__(
        self, run: Run, stored: Mapping[str, ExitOutputs], moved: DataSettings | None = None
    ) -> None:
        self.run = run
        self.stored = stored
        self.settings = data_of(run, moved)
        try:
            if run.origin.command == "recalibrate":
                self.roles = fresh_roles(run, self.settings, run.rule.follows_model)
            else:
                classes = run.label_names if run.description.get("keep_head") else ()
                self.roles = load_roles(self.settings, classes, not run.rule.follows_model)
        except (EexitError, OSError) as error:
            raise EexitError(
                f"The run's data cannot be read: {error} If it has moved, correct its path in "
                f"{run.folder / CONFIG}. `eexit export` takes the new one as --data.path."
            ) from error

    def changed(self, role: str) -> EexitError:
        return EexitError(
            f"The run's data has changed: its {role} rows are no longer the same. Files that have changed "
            "since the run cannot stand in. Restore them, or recalibrate on fresh rows with `eexit certify`."
        )

    def fitted(self, role: str) -> LabelledRows:
        """The train or design rows, less any that the run left out."""
        keys, dealt = self.run.keys_by_role()[role], self.roles.rows.get(role)
        rows = None if dealt is None else dealt.select(torch.isin(dealt.keys, keys))
        if rows is None or not torch.equal(rows.keys, keys):
            raise self.changed(role)
        return rows

    def role(self, name: str) -> LabelledRows:
        """A held-out role's rows, found among the data's by their inputs and labels."""
        if name not in self.stored:
            raise EexitError(f"The run has no {name} rows.")
        stored = self.stored[name]
        inputs: dict[tuple[int, int], Input] = {}
        places = {label: place for place, label in enumerate(self.run.label_names)}
        in_run = [*(places.get(label, UNSEEN) for label in self.roles.label_names), UNSEEN]
        for rows in filter(None, [*self.roles.rows.values(), self.roles.test_by_row]):
            labels = (in_run[label] for label in rows.labels.tolist())
            inputs.update(zip(zip(rows.keys.tolist(), labels, strict=True), rows.inputs, strict=True))
        given = stored.labels if stored.truths is None else stored.truths
        wanted = list(zip(stored.rows.keys.tolist(), given.tolist(), strict=True))
        if name not in self.roles.rows or not inputs.keys() >= set(wanted):
            raise self.changed(name)
        found, origin = [inputs[row] for row in wanted], self.roles.rows[name].origin
        return LabelledRows(
            found,
            stored.labels,
            stored.rows.keys,
            origin,
            stored.rows.groups,
            marks=stored.marks,
            truths=stored.truths,
        )

    def held_out(self) -> dict[str, LabelledRows]:
        return {name: self.role(name) for name in ("calibration", "test") if name in self.stored}


def other_rows(run: Run, data: DataSettings) -> LabelledRows:
    """The test rows that `data` offers a finished run."""
    roles = load_fresh(data, run.label_names, run.columns, ["test"], needs_labels=not run.rule.follows_model)
    rows = roles.rows["test"]
    logger.info("%s", "\n".join([f"Measuring on {len(rows)} rows of {rows.origin}.", *roles.notices]))
    return with_all_rows(rows, roles.test_by_row)
