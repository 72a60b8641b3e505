"""Temperature scaling, and the choice of where to stop a run.

Label smoothing and overfitting shift confidence more than they shift accuracy, so runs are compared after
calibration (Guo et al., "On calibration of modern neural networks", 2017; arXiv 2501.19195). Both choices
are made from each row's loss on a grid of temperatures, so nobody has to store logits.
"""

import numpy as np
from torch import Tensor

from corral.validation.estimates import cross_fitting_parts, standard_error

INVERSE_TEMPERATURES = 2.0 ** (np.arange(-6, 7) / 3)
"""The factors to try on logits, from 0.25 to 4."""

UNCALIBRATED = np.ones(1)
"""The grid for outputs that are not logits."""

_PRIOR_PRECISION = 2.0  # of log temperature around 0, so that a few rows cannot make it extreme
_INTERPOLATED_POINTS = 5
_MOST_EXCESS = 0.3  # a later stop is never preferred if its loss is higher by this share


def log_losses(logits: Tensor, labels: Tensor) -> np.ndarray:
    """``[temperatures, rows]`` on ``INVERSE_TEMPERATURES``, from logits ``[rows, classes]``."""
    margins = (logits - logits.gather(1, labels[:, None])).T.contiguous()
    return np.stack([(margins * factor).logsumexp(0).numpy() for factor in INVERSE_TEMPERATURES.tolist()])


def grid_of(losses: np.ndarray) -> np.ndarray:
    """The inverse temperatures that losses ``[..., temperatures, rows]`` were taken at."""
    return UNCALIBRATED if losses.shape[-2] == 1 else INVERSE_TEMPERATURES


def best_temperature(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For losses ``[..., temperatures, rows]``, the index ``[...]`` of the best point of the grid."""
    return _penalised_totals(losses, weights).argmin(-1)


def fit_inverse_temperature(losses: np.ndarray, weights: np.ndarray) -> float:
    """The best factor on the logits, interpolated between the points of the grid."""
    totals, logs = _penalised_totals(losses, weights), np.log(grid_of(losses))
    nearest = np.argsort(abs(logs - logs[totals.argmin()]), kind="stable")[:_INTERPOLATED_POINTS]
    if len(nearest) == 1:
        return 1.0
    curve = np.polynomial.Polynomial.fit(logs[nearest], totals[nearest], len(nearest) - 1)
    between = np.linspace(logs[nearest[:3]].min(), logs[nearest[:3]].max(), 401)
    return float(np.exp(between[curve(between).argmin()]))


def choose_stop(losses: np.ndarray, weights: np.ndarray, patience: float = 1.0) -> tuple[int, int]:
    """From losses ``[snapshots, temperatures, rows]``, the indices of a snapshot and of its temperature.

    It is the last snapshot that the best one does not beat by ``patience`` paired standard errors.
    """
    temperatures = best_temperature(losses, weights)
    if not weights.any():
        return len(losses) - 1, int(temperatures[-1])
    calibrated = losses[np.arange(len(losses)), temperatures]
    best = calibrated[(calibrated @ weights).argmin()]
    excess, most = calibrated - best, _MOST_EXCESS * abs(np.average(best, weights=weights))
    margins = [min(patience * standard_error(each, weights), most) for each in excess]
    stop = int(np.flatnonzero(np.average(excess, axis=1, weights=weights) <= margins)[-1])
    return stop, int(temperatures[stop])


def cross_fitted_stops(
    losses: np.ndarray, weights: np.ndarray, units: np.ndarray, patience: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the snapshot and the temperature that ``choose_stop`` takes without its unit."""
    parts = cross_fitting_parts(units)
    chosen = [choose_stop(losses, weights * (parts != part), patience) for part in range(parts.max() + 1)]
    stops, temperatures = np.array(chosen)[parts].T
    return stops, temperatures


def _penalised_totals(losses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    prior = _PRIOR_PRECISION / 2 * np.log(grid_of(losses)) ** 2
    return losses @ (weights * np.count_nonzero(weights) / (weights.sum(dtype=float) or 1)) + prior
