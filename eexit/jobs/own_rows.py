"""A finished run's held-out rows, read again from its data and checked against what the run stored."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import torch

from eexit.conformal.outputs import ExitOutputs
from eexit.data.roles import load_roles
from eexit.data.rows import LabelledRows
from eexit.data.settings import DataSettings
from eexit.errors import EexitError
from eexit.jobs.recalibrate import fresh_roles
from eexit.run.folder import CONFIG, Run


class OwnRows:
    """`moved` holds the data options that have changed since the run, such as the path."""

    def __init__(
        self, run: Run, stored: Mapping[str, ExitOutputs], moved: DataSettings | None = None
    ) -> None:
        self.stored, config = stored, run.config
        defaults = asdict(DataSettings())
        given = asdict(moved.absolute()) if moved else defaults
        changes = {name: value for name, value in given.items() if value != defaults[name]}
        try:
            # A run that does not record literal_labels took every label as a class.
            self.settings = replace(DataSettings(**{"literal_labels": True} | config["data"]), **changes)
        except (KeyError, TypeError) as error:
            raise EexitError(f"{run.folder / CONFIG} does not say where the run's data is.") from error
        try:
            self.rows, self.new_inputs_only = (
                (load_roles(self.settings).rows, False)
                if "model" in config or "bound" in config
                else fresh_roles(run, self.settings)
            )
        except (EexitError, OSError) as error:
            raise EexitError(
                f"The run's data cannot be read: {error} If it has moved, correct its path in "
                f"{run.folder / CONFIG}."
            ) from error

    def role(self, name: str) -> LabelledRows:
        if name not in self.stored:
            raise EexitError(f"The run has no {name} rows.")
        rows, stored = self.rows.get(name), self.stored[name]
        same = rows is not None and torch.equal(rows.keys, stored.rows.keys)
        if rows is None or not same or not torch.equal(rows.labels, stored.labels):
            raise EexitError(
                f"The run's data has changed: its {name} rows are no longer the same. Restore it, or "
                "recalibrate on fresh rows with `eexit certify`."
            )
        return replace(rows, groups=stored.rows.groups)

    def held_out(self) -> dict[str, LabelledRows]:
        return {name: self.role(name) for name in ("calibration", "test") if name in self.stored}
