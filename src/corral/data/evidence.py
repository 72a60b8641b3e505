"""Tests of how a column relates to the others, for what its own cells cannot show."""

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows

_SIGNIFICANCE = 1e-4  # strict, as a table has many columns to test
_TREND_ROWS = 5_000
_TREND_DEGREE = 12
_MAX_COVARIATES = 200
_MAX_INDICATORS = 6


def as_matrix(frame: pd.DataFrame) -> np.ndarray:
    """Standardised [rows, d]: the numeric columns, and indicators of the other columns' commonest values."""
    parts = [np.empty((len(frame), 0))]
    for _, cells in frame.iloc[:, spread_rows(frame.shape[1], _MAX_COVARIATES)].items():
        if cells.dtype.kind in "iufb":
            parts.append(cells.to_numpy(np.float64, na_value=np.nan).clip(-1e100, 1e100)[:, None])
        else:
            codes = pd.factorize(cells.astype(str) if cells.dtype == object else cells)[0] + 1
            parts.append(codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:_MAX_INDICATORS])
    matrix = pd.DataFrame(np.hstack(parts))
    matrix = matrix.loc[:, matrix.std() > 0]
    return ((matrix - matrix.mean()) / matrix.std()).fillna(0).to_numpy()


def differs_by(groups: np.ndarray, outcomes: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
    """Whether each outcome differs between groups, by an F test; or between those that share `within`."""
    fine, n_fine = _unexplained(groups, outcomes)
    coarse, n_coarse = _unexplained(np.zeros(len(groups)) if within is None else within, outcomes)
    p_values = _p_values(coarse - fine, n_fine - n_coarse, fine, len(groups) - n_fine)
    return p_values * outcomes.shape[1] < _SIGNIFICANCE


def is_unordered(values: np.ndarray, outcomes: np.ndarray) -> bool:
    """Whether numbers act as names: each value's mean outcome is far from those of the two beside it."""
    present = np.isfinite(values)
    values, outcomes = values[present], outcomes[present]
    levels, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if len(levels) < 3 or not (outcomes := outcomes[:, differs_by(groups, outcomes)]).size:
        return False
    means = pd.DataFrame(outcomes).groupby(groups).mean().to_numpy()
    spare_rows = len(values) - len(levels)
    noise = np.sum((outcomes - means[groups]) ** 2) / spare_rows
    weights = 1 / (1 / sizes[:-2] + 4 / sizes[1:-1] + 1 / sizes[2:])
    bends = weights @ np.sum(np.diff(means, 2, axis=0) ** 2, axis=1)
    # Two estimates of the variance of the means. They agree if the order is arbitrary.
    local = (bends - len(weights) * noise) / (6 * weights.sum())
    overall = (outcomes.var(axis=0).sum() - noise) / (1 - np.sum((sizes / len(values)) ** 2))
    # Neighbouring bends overlap, so each counts for half a degree of freedom.
    p_value = _p_values(bends / 2, len(weights) / 2, noise * spare_rows, spare_rows)
    return bool(local > 0.4 * overall and p_value < 10 * _SIGNIFICANCE)


def is_measurement(values: np.ndarray, targets: pd.DataFrame, others: pd.DataFrame) -> bool:
    """Whether the targets follow distinct whole numbers in a way that the file's order does not explain."""
    rows = np.flatnonzero(np.isfinite(values))
    rows = rows[spread_rows(len(rows), _TREND_ROWS)]
    values, targets, others = values[rows], targets.iloc[rows], others.iloc[rows]
    in_order = abs(np.sign(np.diff(values)).sum()) == len(values) - 1
    outcomes, covariates = as_matrix(targets), as_matrix(others)[:, : len(rows) // 4]
    if in_order:
        steps = np.sign(np.diff(covariates, axis=0))
        n_steps = np.abs(steps).sum(axis=0)
        ranks_another = np.any((n_steps > 10) & (np.abs(steps.sum(axis=0)) == n_steps))
        if ranks_another or any(_was_sorted(cells, values) for _, cells in targets.items()):
            return False
    position = 2 * (values - values.min()) / np.ptp(values) - 1
    curve = np.polynomial.legendre.legvander(position, min(_TREND_DEGREE, 1 + len(rows) // 15))
    before, after = (
        outcomes - basis @ np.linalg.lstsq(basis, outcomes, rcond=None)[0]
        for basis in (np.c_[covariates, curve[:, 0]], np.c_[covariates, curve])
    )
    total, left = np.sum(before**2, axis=0), np.sum(after**2, axis=0)
    spare_rows = len(rows) - covariates.shape[1] - curve.shape[1]
    p_values = _p_values(total - left, curve.shape[1] - 1, left, spare_rows) * outcomes.shape[1]
    if not in_order:
        return bool(np.any(p_values < 0.01))
    # Rows in the order of collection drift a little, or wander as a random walk does.
    wanders = (_autocorrelation(after) > 0.5) & (_autocorrelation(np.diff(after, axis=0)) < 0.3)
    return bool(np.any((p_values < 0.001) & (left < 0.9 * total) & ~(wanders & (left > 1e-3 * total))))


def _was_sorted(target: pd.Series, counter: np.ndarray) -> bool:
    """Whether a target comes in blocks, or climbs by the uneven steps of a sorted sample."""
    codes, levels = pd.factorize(target)
    runs = np.diff(np.flatnonzero(np.diff(codes, prepend=-2, append=-2)))
    if runs.min() >= 3 or len(runs) == len(levels) <= len(codes) / 2:
        return True
    if target.dtype.kind != "f":
        return False
    steps = np.diff(target.to_numpy())
    steps *= np.sign(np.sign(steps).sum())
    restarts = steps < -target.std()  # as where the file is sorted within groups
    slopes = (steps / np.abs(np.diff(counter)))[~restarts]
    climbs = restarts.mean() < 0.1 and slopes.min() >= 0
    return bool(climbs and np.abs(np.diff(slopes)).mean() > 0.65 * slopes.mean())


def _unexplained(groups: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, int]:
    """Each outcome's sum of squares within the groups, and the number of groups."""
    grouped = pd.DataFrame(outcomes).groupby(groups, dropna=False)
    return np.sum((outcomes - grouped.transform("mean").to_numpy()) ** 2, axis=0), grouped.ngroups


def _p_values(explained: np.ndarray, df: float, residual: np.ndarray, residual_df: float) -> np.ndarray:
    from scipy.special import fdtrc

    if df <= 0 or residual_df <= 0:
        return np.ones_like(explained)
    return fdtrc(df, residual_df, np.maximum(explained, 0) / df / np.maximum(residual / residual_df, 1e-12))


def _autocorrelation(series: np.ndarray) -> np.ndarray:
    return np.sum(series[1:] * series[:-1], axis=0) / np.maximum(np.sum(series**2, axis=0), 1e-300)
