"""A sample of a table, prepared for the tests of repeated units and of time order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corral.data.features import FIRST_LEVEL_CODE

FEWEST_ROWS = 40
FEWEST_UNITS = 10

_MOST_ROWS = 50_000
_MOST_CELLS = 2_000_000
_RUNS = 20
_MOST_COLUMNS = 192
_MOST_REGRESSORS = 20


@dataclass(frozen=True, eq=False)
class Column:
    """One input column over the sampled rows.

    Attributes:
        index: Its position among the numbers and then the codes.
        levels: Each row's index into ``values``; -1 where it is missing.
        values: The distinct values in ascending order.
        counts: How many rows have each value.
    """

    index: int
    is_category: bool
    levels: np.ndarray
    values: np.ndarray
    counts: np.ndarray

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each row's rank from -0.5 to 0.5, with ties averaged and missing values in the middle."""
        middles = (np.cumsum(self.counts) - self.counts / 2) / self.counts.sum() - 0.5
        return np.append(middles, 0)[self.levels]


@dataclass(frozen=True, eq=False)
class Sample:
    """Runs of consecutive labelled rows, with the columns that vary.

    Attributes:
        rows: Their indices in the table.
        targets: Their targets as vectors, ``[rows, k]``.
        residuals: What a linear model on the columns' ranks leaves of ``targets``.
    """

    rows: np.ndarray
    columns: list[Column]
    targets: np.ndarray
    residuals: np.ndarray


def take_sample(numbers: np.ndarray, codes: np.ndarray, targets: np.ndarray) -> Sample | None:
    """``None`` if there is too little to test. ``targets`` are vectors, NaN for a row without a label."""
    indices = np.arange(numbers.shape[1] + codes.shape[1])
    if len(indices) > _MOST_COLUMNS:  # identifiers and times are mostly at either end
        third = _MOST_COLUMNS // 3
        middle = np.linspace(third, len(indices) - third - 1, third).astype(int)
        indices = np.r_[indices[:third], middle, indices[-third:]]
    rows = np.flatnonzero(~np.isnan(targets[:, 0]))
    if len(rows) > (most := min(_MOST_ROWS, _MOST_CELLS // max(len(indices), 1))):
        rows = np.concatenate([run[: most // _RUNS] for run in np.array_split(rows, _RUNS)])

    columns = []
    for index in indices.tolist():
        cells = read_column(numbers, codes, index, rows)
        values, levels, counts = np.unique(cells, return_inverse=True, return_counts=True)
        n_present = np.count_nonzero(~np.isnan(values))
        if n_present > 1:
            levels[levels >= n_present] = -1
            is_category = index >= numbers.shape[1]
            columns.append(Column(index, is_category, levels, values[:n_present], counts[:n_present]))
    if len(rows) < FEWEST_ROWS or not columns:
        return None
    return Sample(rows, columns, targets[rows], _residuals(columns, targets[rows]))


def read_column(
    numbers: np.ndarray, codes: np.ndarray, index: int, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """A column of the numbers and then the codes as float64. Missing and rare categories are NaN."""
    if index < numbers.shape[1]:
        return numbers[rows, index].astype(float)
    cells = codes[rows, index - numbers.shape[1]]
    return np.where(cells >= FIRST_LEVEL_CODE, cells, np.nan)


def _residuals(columns: list[Column], targets: np.ndarray) -> np.ndarray:
    """Categories with many levels are left out of the model: they are the candidates for units."""
    targets = targets - targets.mean(axis=0)
    regressors = [column.ranks for column in columns if not column.is_category]
    for column in columns:
        if column.is_category and len(column.values) < FEWEST_UNITS:
            regressors.extend(column.levels == np.arange(len(column.values))[:, None])
    if not regressors:
        return targets
    design = np.array(regressors, float)
    design -= design.mean(axis=1, keepdims=True)
    design /= np.linalg.norm(design, axis=1, keepdims=True)
    strongest = np.argsort(-np.linalg.norm(design @ targets, axis=1))
    design = design[strongest[: min(_MOST_REGRESSORS, len(targets) // 10)]]
    ridge = 1e-3 * np.eye(len(design))
    return targets - design.T @ np.linalg.solve(design @ design.T + ridge, design @ targets)
