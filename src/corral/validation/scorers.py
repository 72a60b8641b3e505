"""scikit-learn's scorers and metric functions, applied to a model's raw outputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names, make_scorer
from torch import Tensor

from corral.core.losses import IGNORED_LABEL, main_tensor
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.validation.predictions import Predictions, class_axis, classified, regressed


def read_scorer(spec: Any) -> tuple[str, bool, Callable[[Tree, Tree, Tensor | None], float]]:
    """The name of a scorer or of a metric function, whether higher is better, and how to compute it."""
    # A scorer has no public way to tell its function, its sign or what it asks of an estimator.
    if hasattr(spec, "_score_func"):
        name = getattr(_unwrapped(spec._score_func), "__name__", "score")
        return name if spec._sign > 0 else f"neg_{name}", True, partial(_score, spec)
    function = _unwrapped(spec)
    for known in map(get_scorer, get_scorer_names()):
        if known._score_func is function:
            scorer = make_scorer(spec, response_method=known._response_method)
            return function.__name__, known._sign > 0, partial(_score, scorer)
    raise CorralError(
        f"A metric from scikit-learn must say whether higher is better, but {spec!r} does not. "
        f"Wrap it in sklearn.metrics.make_scorer, with greater_is_better=."
    )


def _unwrapped(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def _score(scorer: Any, outputs: Tree, targets: Tree, weights: Tensor | None) -> float:
    regression = _is_regression(_unwrapped(scorer._score_func), outputs, targets)
    rows = (regressed if regression else classified)(outputs, targets, weights)
    complete = rows.weights.all(1)  # scikit-learn has no missing targets
    rows = Predictions(rows.outputs[complete], rows.targets[complete], rows.weights[complete], rows.binary)
    if not rows.usable or (regression and np.isinf(rows.outputs).any()):
        return math.nan
    weighted = {} if weights is None else {"sample_weight": rows.weights[:, 0]}
    estimator = _Regressor(rows) if regression else _Classifier(rows)
    return scorer(estimator, rows.outputs, _squeezed(rows.targets), **weighted)


def _is_regression(function: Any, outputs: Tree, targets: Tree) -> bool:
    """scikit-learn's own functions say by their module. For a user's, the targets do."""
    module = getattr(function, "__module__", None) or ""
    if module.startswith("sklearn.metrics"):
        return module.endswith("regression")
    if not isinstance(targets, Tensor) or class_axis(main_tensor(outputs), targets) is not None:
        return False
    return not np.isin(targets.nan_to_num().numpy(), (0, 1, IGNORED_LABEL)).all()


def _squeezed(columns: np.ndarray) -> np.ndarray:
    return columns[:, 0] if columns.shape[1] == 1 else columns


class _Regressor(RegressorMixin, BaseEstimator):
    """Hands a scorer the predictions that were already made."""

    def __init__(self, rows: Predictions) -> None:
        self.rows = rows

    def predict(self, _: Any) -> np.ndarray:
        return _squeezed(self.rows.outputs)


class _Classifier(ClassifierMixin, BaseEstimator):
    """Hands a scorer the predictions that were already made."""

    def __init__(self, rows: Predictions) -> None:
        self.rows = rows
        self.classes_ = np.arange(max(rows.outputs.shape[1], 2))
        if rows.targets.shape[1] > 1:  # scikit-learn's form for several labels
            self.classes_ = np.tile([0, 1], (rows.targets.shape[1], 1))

    def predict(self, _: Any) -> np.ndarray:
        return _squeezed(self.rows.predicted)

    def predict_proba(self, _: Any) -> np.ndarray:
        logits = self.rows.outputs.astype(np.float64)
        if not self.rows.binary:
            return softmax(logits, 1)
        return expit(np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits)
