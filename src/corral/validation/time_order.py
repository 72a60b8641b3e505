"""Finding an order of the rows in which neighbours have similar inputs and similar targets."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from corral.validation.sample import FEWEST_ROWS, Column, Sample

_LEAST_AUTOCORRELATION = 0.3
_STANDARD_ERRORS = 4
_FEWEST_TIMES = 20
_MOST_UNEVENNESS = 0.1
_MOST_SORTED_RUNS = 50


class TimeOrder(NamedTuple):
    """The column that gives the order, or ``None`` if only the rows' positions do."""

    column: Column | None


def find_time_order(sample: Sample, units: np.ndarray | None, dates: Collection[int]) -> TimeOrder | None:
    """Try the rows' own order, then each column's. Neighbours within one of the ``units`` prove nothing."""
    n_rows = len(sample.rows)
    unevenness = {column: -1 if column.index in dates else _unevenness(column) for column in sample.columns}
    candidates = [column for column in sample.columns if unevenness[column] < _MOST_UNEVENNESS]
    candidates.sort(key=unevenness.__getitem__)
    monotone = next((column for column in candidates if _is_monotone(column.levels)), None)
    blocks = _sorted_blocks(sample)
    if not _is_sorted_by_target(sample.targets, blocks):
        if _is_serial(sample, np.arange(n_rows), blocks, units):
            return TimeOrder(monotone)
    elif monotone and monotone.index in dates:  # as with a running total
        return TimeOrder(monotone)

    shuffled = np.random.default_rng(0).permutation(n_rows)  # ties must not keep the rows' order
    for column in candidates:
        order = shuffled[np.argsort(column.levels[shuffled], kind="stable")]
        if _is_serial(sample, order, np.zeros(n_rows, int), units):
            return TimeOrder(column)
    return None


def is_serial_within_classes(sample: Sample) -> bool:
    """Whether the rows are sorted by class, and neighbours within a class have similar inputs."""
    blocks = _sorted_blocks(sample)
    if not _is_sorted_by_target(sample.targets, blocks):
        return False
    continues = (np.diff(blocks) == 0) & (np.diff(sample.targets[:, 0]) == 0)
    runs, pairs = np.r_[0, np.cumsum(~continues)], np.flatnonzero(continues)
    ranks = np.column_stack([column.ranks for column in sample.columns])
    products, squares = _lagged_sums(_detrended(ranks, runs), pairs)
    # One column that the rows are also sorted by must not decide it.
    n_serial = np.count_nonzero(products > _least_autocorrelation(len(pairs)) * squares)
    return bool(n_serial > max(len(sample.columns) / 2, 1))


def _least_autocorrelation(n_pairs: int) -> float:
    return max(_LEAST_AUTOCORRELATION, _STANDARD_ERRORS / np.sqrt(max(n_pairs, 1)))


def _unevenness(column: Column) -> float:
    """From 0 for a column that fills its range evenly, as times do, to 1 for one that cannot hold times."""
    values = column.values
    if column.is_category or len(values) < _FEWEST_TIMES or np.mean(column.levels < 0) > 0.01:
        return 1
    if not np.isfinite(span := values[-1] - values[0]):
        return 1
    share_below = np.cumsum(column.counts) / column.counts.sum()
    return np.abs((values - values[0]) / span - share_below).max()


def _is_monotone(levels: np.ndarray) -> bool:
    steps = np.diff(levels[levels >= 0])
    return bool(np.all(steps >= 0) or np.all(steps <= 0))


def _sorted_blocks(sample: Sample) -> np.ndarray:
    """A code for each run of rows over which the columns that the table is sorted by stay the same."""
    starts = np.zeros(len(sample.rows) - 1, bool)
    for column in sample.columns:
        changes = column.levels[1:] != column.levels[:-1]
        if np.count_nonzero(changes) < min(_MOST_SORTED_RUNS, len(sample.rows) / 10):
            starts |= changes
    return np.r_[0, np.cumsum(starts)]


def _is_sorted_by_target(targets: np.ndarray, blocks: np.ndarray) -> bool:
    """Whether, within blocks, each value of the target comes in one run, and amounts run one way."""
    values, same_block = targets[:, 0], blocks[1:] == blocks[:-1]
    steps = np.diff(values)[same_block]
    if targets.shape[1] == 1:
        return min(np.sum(steps > 0), np.sum(steps < 0)) <= 0.02 * np.count_nonzero(steps)
    n_runs = np.count_nonzero(steps) + blocks[-1] + 1
    return n_runs <= 2 * len(np.unique(values + 1j * blocks))


def _is_serial(sample: Sample, order: np.ndarray, blocks: np.ndarray, units: np.ndarray | None) -> bool:
    """Whether the target's residuals and some input are autocorrelated, beyond a trend within each block."""
    pairs = np.arange(len(order) - 1) if units is None else np.flatnonzero(np.diff(units[order]))
    if len(pairs) < FEWEST_ROWS / 2:
        return False
    bar = _least_autocorrelation(len(pairs))
    residuals = _detrended(sample.residuals[order], blocks)
    products, squares = _lagged_sums(residuals, pairs)
    if products.sum() <= bar * squares.sum():
        return False
    ranks = np.column_stack([column.ranks[order] for column in sample.columns])
    products, squares = _lagged_sums(_detrended(ranks, blocks), pairs)
    # What the order itself all but fixes, such as the column that the rows are sorted by, is no evidence.
    is_free = squares > 0.05 * len(pairs) * ranks.var(axis=0)
    return bool(np.any(is_free & (products > bar * squares)))


def _detrended(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """``[rows, k]`` less each block's mean, and less one straight line through all the blocks."""
    values = np.c_[np.arange(len(values)), values]
    sizes = np.bincount(blocks)
    values -= (np.add.reduceat(values, np.cumsum(sizes) - sizes) / sizes[:, None])[blocks]
    position, values = values[:, :1], values[:, 1:]
    return values - position * (position.T @ values) / max(np.sum(position**2), 1)


def _lagged_sums(values: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numerator and denominator of each column's correlation between rows ``pairs`` and the next."""
    first, second = values[pairs], values[pairs + 1]
    return np.sum(first * second, axis=0), np.sum(first**2 + second**2, axis=0) / 2
