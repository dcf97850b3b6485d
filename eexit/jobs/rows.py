"""Taking some of a role's rows, and listing its clusters."""

import torch
from torch import Tensor

from eexit.data.rows import LabelledRows


def clusters_of(*roles: LabelledRows) -> Tensor:
    """The distinct clusters of these roles; none, if the data has no cluster column."""
    found = [rows.clusters for rows in roles if rows.clusters is not None]
    return torch.cat([torch.empty(0, dtype=torch.int64), *found]).unique()
