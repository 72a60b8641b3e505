"""Finding a recipe, and measuring what each of its parts bought."""

from corral.report import Report
from corral.tuning.found import Found
from corral.tuning.searching import propose_space, search
from corral.tuning.space import Range, Space

__all__ = ["Found", "Range", "Report", "Space", "propose_space", "search"]
