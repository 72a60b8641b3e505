"""Finding copies of a row, which must be validated together."""

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows
from corral.data.features import Features
from corral.data.splits import row_hashes


def find_copies(numbers: np.ndarray, codes: np.ndarray, n_folds: int) -> np.ndarray:
    """A code from 0 up for each row, shared by the copies that must stay together."""
    n_rows = len(numbers)
    units = pd.factorize(row_hashes(Features(numbers, codes)))[0]
    sizes = np.bincount(units)
    if len(sizes) == n_rows or len(sizes) < 2 * n_folds or _repeats_are_natural(numbers, codes):
        return np.arange(n_rows)
    # A row that makes up much of the table, such as all zeros, will be as common in new data.
    common = (sizes > max(20, 0.02 * n_rows))[units]
    return pd.factorize(np.where(common, n_rows + np.arange(n_rows), units))[0] if common.any() else units


def merge_units(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Codes from 0 up that join the rows which share a code in either array, and so on in chains."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_units = first.max() + 1
    representative = np.empty(second.max() + 1, int)
    representative[second] = first
    links = coo_array((np.ones(len(first), bool), (first, representative[second])), shape=(n_units, n_units))
    return connected_components(links, directed=False)[1][first].astype(int)


def _repeats_are_natural(numbers: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the columns' values combine in so few ways that rows must coincide by chance."""
    sample = spread_rows(len(numbers), 10_000)
    combinations = 1
    for column in (*numbers[sample].T, *codes[sample].T):
        combinations *= len(pd.unique(column))
        if combinations > 4 * len(numbers):
            return False
    return True
