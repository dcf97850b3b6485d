"""The studies of "Selection-Safe Conformal Early Exit" (arXiv 2610.20773)."""

from eexit.study.base import Study
from eexit.study.paper1.paired import Comparison
from eexit.study.paper1.sweeps import Frontier, Grid, GroupShift
from eexit.study.paper1.theorems import Floors, PathCost

STUDIES: dict[str, type[Study]] = {
    "comparison": Comparison,
    "frontier": Frontier,
    "grid": Grid,
    "floors": Floors,
    "group_shift": GroupShift,
    "path_cost": PathCost,
}
