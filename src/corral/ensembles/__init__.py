"""Combining models (section 7.11)."""

from corral.ensembles.bagging import bag
from corral.ensembles.boosting import boost
from corral.ensembles.combined import Ensemble
from corral.ensembles.selection import greedy_shares, select_models
from corral.ensembles.stacking import stack_models

__all__ = ["Ensemble", "bag", "boost", "greedy_shares", "select_models", "stack_models"]
