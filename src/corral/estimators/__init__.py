"""scikit-learn estimators, and saving and loading them."""

from corral.estimators.base import load
from corral.estimators.tables import CorralClassifier, CorralRegressor, CorralTableModel

__all__ = ["CorralClassifier", "CorralRegressor", "CorralTableModel", "load"]
