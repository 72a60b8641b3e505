"""Estimates of the score on new data, with intervals that allow for groups of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from corral.models.heads import Task

_CROSS_FITTING_PARTS = 4
_BLOCKS = 20


class Interval(NamedTuple):
    """A value with two standard errors down and up."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """The estimated loss on new rows, beside that of always predicting the training average.

    Attributes:
        loss_name: ``"log loss"`` or ``"RMSE"``.
        interval: The loss, two standard errors down and up.
        skill_name: ``"accuracy"`` or ``"R²"``.
        rows: How many validation rows the estimate rests on.
    """

    loss_name: str
    loss: float
    interval: tuple[float, float]
    constant_loss: float
    skill_name: str
    skill: float
    constant_skill: float
    rows: int


def standard_error(values: np.ndarray, weights: np.ndarray, units: np.ndarray | None = None) -> float:
    """Of a weighted mean. Rows that share a code in ``units`` may err together."""
    weights = weights / weights.sum()
    deviations = weights * (values - weights @ values)
    if units is None:
        return float(np.linalg.norm(deviations))
    count = int(np.count_nonzero(np.bincount(units, weights)))
    return float(np.linalg.norm(np.bincount(units, deviations)) * (count / max(count - 1, 1)) ** 0.5)


def mean_interval(losses: np.ndarray, weights: np.ndarray, units: np.ndarray) -> Interval:
    """The mean loss. The interval does not go below zero unless a loss does."""
    mean, margin = float(np.average(losses, weights=weights)), 2 * standard_error(losses, weights, units)
    return Interval(mean, max(mean - margin, min(float(losses.min()), 0.0)), mean + margin)


def cross_fitting_parts(units: np.ndarray) -> np.ndarray:
    """A part for each row. Each part is scored by what the other parts choose, so no row scores itself."""
    return _dealt(units, _CROSS_FITTING_PARTS)


def block_means(losses: np.ndarray, weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A few independent estimates, whose mean is the mean loss. Two runs' blocks compare in pairs."""
    sums = np.bincount(_dealt(units, _BLOCKS), losses * weights)
    return sums * len(sums) / weights.sum()


def jackknife_blocks(statistic: Callable[[np.ndarray], float], units: np.ndarray) -> np.ndarray:
    """``block_means`` for a statistic of many rows at once, which is given the indices of those rows."""
    blocks, whole = _dealt(units, _BLOCKS), statistic(np.arange(len(units)))
    if not blocks.any() or not np.isfinite(whole):
        return np.full(blocks.max() + 1, whole)
    without = np.array([statistic(np.flatnonzero(blocks != block)) for block in range(blocks.max() + 1)])
    without[~np.isfinite(without)] = whole  # as when a block holds the only example of a class
    return whole + (len(without) - 1) * (without.mean() - without)


def block_error(blocks: np.ndarray) -> float:
    """The standard error of the mean of ``blocks``."""
    return float(blocks.std() / max(len(blocks) - 1, 1) ** 0.5)


def score_predictions(
    task: Task, predictions: np.ndarray, values: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> Score:
    """Score predictions on rows that all have the target."""
    weights = weights / weights.sum()
    constant = task.predict(task.constant_output().expand(len(values), -1)).numpy()
    loss, low, high = map(
        task.from_mean_loss, mean_interval(task.row_losses(predictions, values), weights, units)
    )
    return Score(
        task.loss_name,
        loss,
        (low, high),
        task.from_mean_loss(float(weights @ task.row_losses(constant, values))),
        task.skill_name,
        task.skill(predictions, values, weights),
        task.skill(constant, values, weights),
        len(values),
    )


def _dealt(units: np.ndarray, count: int) -> np.ndarray:
    return np.unique(units, return_inverse=True)[1] % count
