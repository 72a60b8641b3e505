"""scikit-learn estimators, and saving and loading them."""

from corral.estimators.base import load
from corral.estimators.images import CorralImageClassifier
from corral.estimators.tables import CorralClassifier, CorralRegressor, CorralTableModel

__all__ = ["CorralClassifier", "CorralImageClassifier", "CorralRegressor", "CorralTableModel", "load"]
