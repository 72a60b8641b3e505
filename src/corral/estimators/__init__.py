"""scikit-learn estimators, and saving and loading them."""

from corral.estimators.base import load
from corral.estimators.images import CorralImageClassifier
from corral.estimators.manifold import ManifoldTangentClassifier
from corral.estimators.tables import CorralClassifier, CorralRegressor, CorralTableModel
from corral.estimators.tangent_distance import TangentDistanceClassifier

__all__ = [
    "CorralClassifier",
    "CorralImageClassifier",
    "CorralRegressor",
    "CorralTableModel",
    "ManifoldTangentClassifier",
    "TangentDistanceClassifier",
    "load",
]
