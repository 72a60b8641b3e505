"""Finding the copies of a row: exact ones, and those that differ in a serial number or by a slight jitter."""

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows
from corral.data.splits import row_hashes
from corral.validation.jitter import jittered_pairs
from corral.validation.targets import target_vectors

_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 2_000_000
_MOST_SERIAL_COLUMNS = 2
_FEWEST_SHARED_COLUMNS = 4  # rows that share fewer are one category, not copies
_SERIAL_DISTINCT_SHARE = 0.95
_FEWEST_SERIAL_COPIES = 5
_TIMES_CHANCE = 10  # how many times as often as by chance rows must coincide to count as copies
_MOST_TARGET_DIFFERENCE = 0.1  # between near copies, as a share of that between any two rows


def find_copies(
    numbers: np.ndarray, codes: np.ndarray, targets: np.ndarray | None, classes: bool, n_folds: int
) -> np.ndarray:
    """A code from 0 up for each row, shared by the copies that must be validated together."""
    n_rows = len(numbers)
    exact = pd.factorize(row_hashes(numbers, codes))[0]
    n_distinct = exact.max(initial=-1) + 1
    if n_distinct < 2 * n_folds or (n_distinct < n_rows and _repeats_are_natural(numbers, codes)):
        return np.arange(n_rows)
    # A row that makes up much of the table, such as all zeros, will be as common in new data.
    largest = max(20, int(0.02 * n_rows))
    units = _split_large(exact, np.arange(n_rows), largest)

    distinct = _last_rows(exact)
    for first, second in (
        _serial_pairs(numbers, codes, distinct),
        jittered_pairs(numbers, codes, distinct, largest),
    ):
        if len(first) and _targets_agree(targets, classes, first, second):
            joined = _split_large(_link(units, first, second), units, largest)
            if joined.max() + 1 >= 2 * n_folds:
                units = joined
    return units


def merge_units(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Codes from 0 up that join the rows which share a code in either array, and so on in chains."""
    return _link(first, np.arange(len(first)), _last_rows(second)[second])


def _link(units: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The units after joining that of each row in ``first`` with that of its partner in ``second``."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_units = units.max() + 1
    links = coo_array((np.ones(len(first), bool), (units[first], units[second])), shape=(n_units, n_units))
    return connected_components(links, directed=False)[1][units].astype(int)


def _last_rows(units: np.ndarray) -> np.ndarray:
    rows = np.empty(units.max() + 1, int)
    rows[units] = np.arange(len(units))
    return rows


def _split_large(units: np.ndarray, finer: np.ndarray, largest: int) -> np.ndarray:
    """The units, with each that has more than ``largest`` rows broken up into its ``finer`` ones."""
    large = (np.bincount(units) > largest)[units]
    return pd.factorize(np.where(large, len(units) + finer, units))[0] if large.any() else units


def _repeats_are_natural(numbers: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the columns' values combine in so few ways that rows must coincide by chance."""
    sample = spread_rows(len(numbers), _SAMPLE_ROWS)
    combinations = 1
    for column in (*numbers.T, *codes.T):
        combinations *= len(np.unique(column[sample]))
        if combinations > 4 * len(numbers):
            return False
    return True


def _serial_pairs(numbers: np.ndarray, codes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs among ``rows`` that agree but for columns with a value for each row, far more than by chance."""
    sample = rows[spread_rows(len(rows), max(_SAMPLE_CELLS // (numbers.shape[1] + codes.shape[1]), 100))]
    counts = np.r_[_count_distinct(numbers[sample]), _count_distinct(codes[sample])]
    candidates = np.flatnonzero(counts[: numbers.shape[1]] >= _SERIAL_DISTINCT_SHARE * len(sample))
    if len(sample) < len(rows):  # copies seldom meet in a sample, so every measurement looks like a serial
        counts[candidates] = [_count_distinct(numbers[:, column][rows]) for column in candidates]
    most_varied = np.argsort(-counts, kind="stable").tolist()

    for n_serial in range(
        1, min(len(candidates), _MOST_SERIAL_COLUMNS, len(counts) - _FEWEST_SHARED_COLUMNS) + 1
    ):
        serial, witness = most_varied[:n_serial], most_varied[n_serial]
        if counts[witness] == len(rows):
            continue
        sets = pd.factorize(row_hashes(numbers, codes, ignored=serial)[rows])[0]
        if len(rows) - sets.max() - 1 < max(_FEWEST_SERIAL_COPIES, 0.005 * len(rows)):
            continue
        # Where rows coincide by chance, many more agree in all but one further column.
        n_pairs = _count_pairs(sets)
        near_misses = _count_pairs(row_hashes(numbers, codes, ignored=[*serial, witness])[rows]) - n_pairs
        column = numbers[:, witness] if witness < numbers.shape[1] else codes[:, witness - numbers.shape[1]]
        equal = _count_pairs(row_hashes(column[rows, None])) / (len(rows) * (len(rows) - 1) / 2)
        if n_pairs * (1 - equal) > _TIMES_CHANCE * near_misses * equal:
            partners = rows[_last_rows(sets)[sets]]
            return rows[rows != partners], partners[rows != partners]
    return rows[:0], rows[:0]


def _count_distinct(table: np.ndarray) -> np.ndarray:
    """For each column. Missing values count as one."""
    ordered = np.sort(table.T)
    return 1 + np.count_nonzero(ordered[..., 1:] > ordered[..., :-1], axis=-1)


def _count_pairs(keys: np.ndarray) -> int:
    """How many pairs of rows share a key."""
    sizes = np.unique(keys, return_counts=True)[1]
    return int(sizes @ (sizes - 1)) // 2


def _targets_agree(targets: np.ndarray | None, classes: bool, first: np.ndarray, second: np.ndarray) -> bool:
    """Near copies share their target. Rows that do not are different cases, however alike their inputs."""
    vectors = None if targets is None else target_vectors(targets, classes)
    if vectors is None:
        return True
    differences = np.sum((vectors[first] - vectors[second]) ** 2, axis=1) / 2
    return np.nansum(differences) <= _MOST_TARGET_DIFFERENCE * np.count_nonzero(~np.isnan(differences))
