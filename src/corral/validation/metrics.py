"""Metrics on a model's raw outputs, each with its name and direction.

The named ones are plain NumPy: a bootstrap calls them hundreds of times, and scikit-learn's checks of
its arguments would take most of that time.
"""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from corral.core.losses import IGNORED_LABEL, main_tensor
from corral.core.precision import widen
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError
from corral.validation.predictions import Predictions, class_axis, classified, regressed


@dataclass(frozen=True)
class Metric:
    """A figure to judge a model by. ``as_metric`` makes one.

    Attributes:
        function: ``function(outputs, targets, weights)``, on tensors that are on the CPU.
        reads_only_classes: Whether the predicted classes will do in place of the logits.
    """

    name: str
    higher_is_better: bool
    function: Callable[[Tree, Tree, Tensor | None], Any]
    reads_only_classes: bool = False

    def __call__(self, outputs: Tree, targets: Tree, weights: Tensor | None = None) -> float:
        """The metric over many rows. It is NaN where undefined, as ROC AUC is for a single class."""
        return float(self.function(*map_tensors(_on_cpu, (outputs, targets, weights))))

    def as_loss(self, value: Any) -> Any:
        """A value of this metric, signed so that lower is better."""
        return -value if self.higher_is_better else value

    def condensed(self, outputs: Tree, targets: Tree) -> Tree:
        """What to keep of a batch's outputs, on the CPU. A vocabulary's logits may shrink to one class."""
        if self.reads_only_classes and isinstance(targets, Tensor):
            outputs = main_tensor(outputs)
            axis = class_axis(outputs, targets)
            if axis is not None and outputs.shape[axis] > 2:
                predicted = outputs.argmax(axis).masked_fill(outputs.amax(axis).isnan(), IGNORED_LABEL)
                outputs = predicted.view(targets.shape)
        return map_tensors(_on_cpu, outputs)


MetricSpec: TypeAlias = str | Metric | Callable[..., Any]


def as_metric(spec: MetricSpec) -> Metric:
    """The metric that a name, a scikit-learn scorer or metric, or a plain function stands for.

    A plain ``function(outputs, targets)`` is lower-is-better, and is not given the rows' weights.
    """
    if isinstance(spec, Metric):
        return spec
    if isinstance(spec, str):
        return _named(spec)
    if not callable(spec):
        raise CorralError(
            f"metric must be one of {list(_NAMED)}, a scikit-learn scorer or a function, but got {spec!r}."
        )
    function = spec.func if isinstance(spec, partial) else spec
    if (getattr(function, "__module__", None) or "").startswith("sklearn.metrics"):
        from corral.validation.scorers import read_scorer

        return Metric(*read_scorer(spec))
    name = getattr(function, "__name__", "<unnamed>")
    return Metric(name if name.isidentifier() else "metric", False, partial(_without_weights, spec))


def _named(name: str) -> Metric:
    if name not in _NAMED:
        spelled = name.lower()
        close = [known for known in _NAMED if spelled in known.split("_")]
        close = close or difflib.get_close_matches(spelled, _NAMED, n=1, cutoff=0.4)
        suggestion = f" Did you mean {close[0]!r}?" if close else ""
        raise CorralError(
            f"A metric's name must be one of {list(_NAMED)}, but got {name!r}.{suggestion} For any other, "
            f"pass a function or sklearn.metrics.get_scorer(name)."
        )
    return _NAMED[name]


def _on_cpu(values: Tensor) -> Tensor:
    return widen(values.detach().cpu())


def _without_weights(function: Callable[..., Any], outputs: Tree, targets: Tree, _: Tensor | None) -> Any:
    return function(outputs, targets)


def _measure(
    read: Callable[..., Predictions], formula: Callable[[Predictions], float], *arguments: Any
) -> float:
    predictions = read(*arguments)
    return formula(predictions) if predictions.usable else math.nan


def _accuracy(rows: Predictions) -> float:
    return float(np.average(rows.predicted == rows.targets, weights=rows.weights))


def _mean_absolute_error(rows: Predictions) -> float:
    return float(np.average(np.abs(rows.outputs - rows.targets), weights=rows.weights))


class _Confusion(NamedTuple):
    """For each class, the weight of the rows that are of it, that are predicted as it, and that are both."""

    actual: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> "_Confusion":
        count = partial(np.bincount, minlength=max(targets.max(), predicted.max(), 1) + 1)
        correct = weights * (targets == predicted)
        return cls(count(targets, weights), count(predicted, weights), count(targets, correct))


def _confusions(rows: Predictions) -> list[_Confusion]:
    """One for each label, if a row has several."""
    columns = zip(rows.targets.T, rows.predicted.T, rows.weights.T, strict=True)
    return [_Confusion.of(*column) for column in columns]


def _balanced_accuracy(rows: Predictions) -> float:
    return _defined_mean([_defined_mean(_ratio(each.correct, each.actual)) for each in _confusions(rows)])


def _f1(rows: Predictions) -> float:
    by_class = [_ratio(2 * each.correct, each.actual + each.predicted) for each in _confusions(rows)]
    return _defined_mean([scores[1] for scores in by_class] if rows.binary else by_class[0])


def _one_against_rest(area: Callable[[np.ndarray, np.ndarray], float], rows: Predictions) -> float:
    """The mean of ``area`` over the labels, or over the classes that occur."""
    if rows.binary:
        problems = list(zip(rows.outputs.T, rows.targets.T == 1, rows.weights.T, strict=True))
    else:
        scores, targets = torch.from_numpy(rows.outputs).log_softmax(1).numpy(), rows.targets[:, 0]
        problems = [(scores[:, each], targets == each, rows.weights[:, 0]) for each in np.unique(targets)]
    return _defined_mean([area(*_positives_above(*problem)) for problem in problems])


def _positives_above(
    scores: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weight of the true and of the false positives at each threshold, from the highest down."""
    order = np.argsort(-scores)
    scores, positive, weights = scores[order], positive[order], weights[order]
    last_of_ties = np.append(scores[1:] != scores[:-1], True)
    return np.cumsum(weights * positive)[last_of_ties], np.cumsum(weights * ~positive)[last_of_ties]


def _area_under_roc(true: np.ndarray, false: np.ndarray) -> float:
    area = np.trapezoid(np.append(0, true), np.append(0, false))
    return float(_ratio(area, true[-1] * false[-1]))


def _average_precision(true: np.ndarray, false: np.ndarray) -> float:
    precision = np.nan_to_num(_ratio(true, true + false))
    return float(_ratio(np.diff(true, prepend=0) @ precision, true[-1]))


def _ratio(numerator: Any, denominator: Any) -> Any:
    """NaN for 0 / 0, which marks a class or a label that the rows say nothing about."""
    with np.errstate(invalid="ignore"):
        return np.divide(numerator, denominator)


def _defined_mean(values: Any) -> float:
    defined = np.asarray(values)[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def _of_classes(name: str, formula: Callable[[Predictions], float]) -> Metric:
    return Metric(name, True, partial(_measure, classified, formula), reads_only_classes=True)


def _of_ranking(name: str, area: Callable[[np.ndarray, np.ndarray], float]) -> Metric:
    return Metric(name, True, partial(_measure, classified, partial(_one_against_rest, area)))


_NAMED = {
    metric.name: metric
    for metric in (
        _of_classes("accuracy", _accuracy),
        _of_ranking("roc_auc", _area_under_roc),
        _of_ranking("average_precision", _average_precision),
        _of_classes("f1", _f1),
        _of_classes("balanced_accuracy", _balanced_accuracy),
        Metric("mae", False, partial(_measure, regressed, _mean_absolute_error)),
    )
}
