"""Shorthands for the readers."""

from eexit.data.roles import load_fresh
from eexit.data.unlabelled import scan_inputs
from eexit.errors import EexitError


def load_held_out(settings, label_names, columns, role):
    """The rows on which a run would be evaluated or recalibrated, and the notices."""
    roles = load_fresh(settings, label_names, columns, [role])
    return roles.rows[role], roles.notices


def read_inputs(path, columns, **options):
    """The rows of `scan_inputs`, with the first bad one's error raised in its turn."""
    for row in scan_inputs(path, columns, **options):
        if isinstance(row.input, EexitError):
            raise row.input
        yield row
