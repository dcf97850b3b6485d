"""A finished run's rows, read again from its data and checked against what the run stored."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.conformal.scores import UNSEEN
from eexit.data.repeats import FITTED
from eexit.data.roles import load_fresh, load_roles
from eexit.data.rows import LabelledRows, Roles
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.inputs import Input
from eexit.run.folder import CONFIG, Run
from eexit.runtime.loading import read_columns


def fresh_roles(run: Run, data: DataSettings) -> Roles:
    """The calibration rows that `data` offers a finished run, and its test rows if it names any."""
    columns = read_columns(run)
    # Rows that support a claim must name their clusters, if the run's did.
    data = replace(data, cluster_column=data.cluster_column or columns.cluster)
    roles = ["calibration", "test"] if data.test else ["calibration"]
    return load_fresh(data, run.label_names, columns, roles, set(run.fitted_clusters().tolist()))


def fitted_roles(run: Run) -> Roles | None:
    """The run's train and design rows. None if its data is gone, has changed, or is not what fitted it."""
    try:
        own = OwnRows(run, {})
        return replace(own.roles, rows={role: own.fitted(role) for role in FITTED})
    except EexitError:
        return None


class OwnRows:
    """`moved` holds the data options that have changed since the run, such as the path."""

    def __init__(
        self, run: Run, stored: Mapping[str, ExitOutputs], moved: DataSettings | None = None
    ) -> None:
        self.run, self.stored, config = run, stored, run.config
        defaults = asdict(DataSettings())
        given = asdict(moved.absolute()) if moved else defaults
        changes = {name: value for name, value in given.items() if value != defaults[name]}
        try:
            # A run that does not record literal_labels took every label as a class.
            self.settings = replace(DataSettings(**{"literal_labels": True} | config["data"]), **changes)
        except (KeyError, TypeError) as error:
            raise EexitError(f"{run.folder / CONFIG} does not say where the run's data is.") from error
        try:
            was_fitted = "model" in config or "bound" in config
            self.roles = load_roles(self.settings) if was_fitted else fresh_roles(run, self.settings)
        except (EexitError, OSError) as error:
            raise EexitError(
                f"The run's data cannot be read: {error} If it has moved, correct its path in "
                f"{run.folder / CONFIG}. `eexit export` takes the new one as --data.path."
            ) from error

    def changed(self, role: str) -> EexitError:
        return EexitError(
            f"The run's data has changed: its {role} rows have changed since {self.run.folder} was made. "
            "Restore them, or recalibrate on fresh rows with `eexit certify`."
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
        wanted = list(zip(stored.rows.keys.tolist(), stored.labels.tolist(), strict=True))
        if name not in self.roles.rows or not inputs.keys() >= set(wanted):
            raise self.changed(name)
        found, origin = [inputs[row] for row in wanted], self.roles.rows[name].origin
        return LabelledRows(
            found, stored.labels, stored.rows.keys, origin, stored.rows.groups, marks=stored.marks
        )

    def held_out(self) -> dict[str, LabelledRows]:
        return {name: self.role(name) for name in ("calibration", "test") if name in self.stored}
