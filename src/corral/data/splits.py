"""Assigning rows to folds and to blocks of time, so that validation rows are really new."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import distinct_texts, level_key, spread_rows
from corral.data.dates import day_first_shown, read_clock, read_dates
from corral.data.features import Features
from corral.data.inference import guess_kind
from corral.data.numerals import decimal_shown, read_numbers
from corral.data.spelling import Spelling
from corral.errors import CorralError

_PLACED_ONE_BY_ONE = 1000


def assign_folds(
    features: Features, *, n_folds: int, seed: int, strata: Any = None, groups: Any = None
) -> np.ndarray:
    """Each row's fold, from 0 up with none empty. There are fewer folds if there are too few rows or groups.

    Rows of one group share a fold, and so do copies of one row, unless the columns allow so few different
    rows that new data will repeat them too. Integer `strata` are spread evenly over the folds.
    """
    n_rows = len(features)
    strata = np.zeros(n_rows, int) if strata is None else pd.factorize(_per_row(strata, n_rows, "strata"))[0]
    units = _copies(features, n_folds)
    if groups is not None:
        units = _join(group_codes(_per_row(groups, n_rows, "groups")), units, n_folds)
    sizes = np.bincount(units)
    unit_strata = np.empty(len(sizes), int)
    unit_strata[units] = strata
    return _deal(sizes, unit_strata, min(n_folds, len(sizes)), np.random.default_rng(seed))[units]


def forward_blocks(times: Any, n_blocks: int, *, day_first: bool | None = None) -> np.ndarray:
    """Each row's block, from 0 for the earliest, in near-equal sizes. Rows of one time share a block.

    `times` holds numbers or dates, typed or as text. Too few distinct times give fewer blocks.
    """
    _, index, counts = np.unique(
        time_values(times, day_first=day_first), return_inverse=True, return_counts=True
    )
    middles = np.cumsum(counts) - counts / 2
    blocks = np.arange(len(counts)) if len(counts) <= n_blocks else middles * n_blocks // len(index)
    return np.unique(blocks, return_inverse=True)[1][index]


def time_values(times: Any, *, day_first: bool | None = None) -> np.ndarray:
    """A time column as float64 in the order of time. Every row must have a time."""
    return as_seconds(read_times(times, day_first=day_first))


def as_seconds(times: np.ndarray) -> np.ndarray:
    """Dates and durations as float64 seconds. Numbers stay as they are."""
    return times.astype(np.int64) / 1e6 if times.dtype.kind in "Mm" else times


def read_times(times: Any, *, day_first: bool | None = None) -> np.ndarray:
    """A time column, typed or as text, as datetime64[us], timedelta64[us] or float64."""
    cells = pd.Series(times)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    kind = guess_kind(cells, Spelling())
    if kind == "date":
        parsed = read_dates(
            cells, Spelling(day_first=day_first_shown(cells) if day_first is None else day_first)
        )
    elif kind == "time":
        parsed = read_clock(cells, Spelling())
    else:
        parsed = read_numbers(cells, Spelling(decimal=decimal_shown(cells.iloc[:2000])))
    if len(lost := np.flatnonzero(np.isnan(parsed.values))):
        raise CorralError(
            f"The time column needs a date or a number in every row, but row {lost[0] + 1:,} has "
            f"{str(cells.iloc[lost[0]])!r}. Fill it in, or remove the row."
        )
    if kind in ("date", "time"):
        microseconds = np.round(parsed.values * 1e6).astype(np.int64)
        return microseconds.astype("datetime64[us]" if kind == "date" else "timedelta64[us]")
    return parsed.values


def group_codes(groups: Any) -> np.ndarray:
    """A code from 0 up for each group. Case and spaces are forgiven; a row without a group stands alone."""
    cells = pd.Series(groups)
    if cells.dtype.kind in "iufbMm":
        codes = pd.factorize(cells)[0]
    else:
        index, texts = distinct_texts(cells)
        codes = pd.factorize(np.array([level_key(text) or None for text in texts], object))[0][index]
    alone = codes < 0
    codes[alone] = codes.max() + 1 + np.arange(alone.sum())
    return codes


def _per_row(values: Any, n_rows: int, name: str) -> pd.Series:
    if np.shape(values) not in ((n_rows,), (n_rows, 1)):
        raise CorralError(
            f"{name} needs one value for each of {n_rows:,} rows, but has shape {np.shape(values)}."
        )
    return values if isinstance(values, pd.Series) else pd.Series(np.asarray(values).ravel())


def _copies(features: Features, n_folds: int) -> np.ndarray:
    """A code from 0 up for each row, shared by the copies that must stay together."""
    n_rows = len(features)
    codes = pd.factorize(row_hashes(features.numbers, features.codes))[0]
    sizes = np.bincount(codes)
    if len(sizes) == n_rows or len(sizes) < 2 * n_folds or _repeats_are_natural(features):
        return np.arange(n_rows)
    # A row that makes up much of the table, such as all zeros, will be as common in new data.
    common = (sizes > max(20, 0.02 * n_rows))[codes]
    return pd.factorize(np.where(common, n_rows + np.arange(n_rows), codes))[0] if common.any() else codes


def row_hashes(*tables: np.ndarray, ignored: Sequence[int] = ()) -> np.ndarray:
    """A 64-bit hash of each row of the tables side by side, leaving out the ``ignored`` columns."""
    width = sum(table.shape[1] for table in tables)
    weights = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | np.uint64(1)
    weights[list(ignored)] = 0
    hashes = np.empty(len(tables[0]), np.uint64)
    step = 1 + 100_000 // (width + 1)
    for start in range(0, len(hashes), step):
        bits = np.hstack([_bits(table[start : start + step]) for table in tables], dtype=np.uint64)
        hashes[start : start + step] = bits @ weights
    return hashes


def _bits(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.uint32)
    values = values.astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0
    values[np.isnan(values)] = np.nan  # and every NaN the same bits
    return values.view(np.uint32)


def _repeats_are_natural(features: Features) -> bool:
    """Whether the columns' values combine in so few ways that rows must coincide by chance."""
    sample = features[spread_rows(len(features), 10_000)]
    combinations = 1
    for column in (*sample.numbers.T, *sample.codes.T):
        combinations *= len(pd.unique(column))
        if combinations > 4 * len(features):
            return False
    return True


def _join(groups: np.ndarray, copies: np.ndarray, n_folds: int) -> np.ndarray:
    """Merge groups that share a copied row, unless that chains too much of the table together."""
    if copies.max() + 1 == len(copies):
        return groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_groups = groups.max() + 1
    group_of_copy = np.empty(copies.max() + 1, int)
    group_of_copy[copies] = groups
    links = coo_array(
        (np.ones(len(groups), bool), (groups, group_of_copy[copies])), shape=(n_groups, n_groups)
    )
    n_joined, labels = connected_components(links, directed=False)
    joined = labels[groups]
    largest_allowed = max(np.bincount(groups).max(), len(groups) / n_folds)
    fits = n_joined >= min(n_folds, n_groups) and np.bincount(joined).max() <= largest_allowed
    return joined if fits else groups


def _deal(sizes: np.ndarray, strata: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each unit's fold: the largest go where their stratum is scarcest, and the rest are dealt like cards."""
    order = rng.permutation(len(sizes))
    folds = np.empty(len(sizes), int)
    n_placed = 0
    if sizes.max() > 1:
        order = order[np.argsort(-sizes[order], kind="stable")]
        n_placed = min(len(sizes), _PLACED_ONE_BY_ONE)
        loads, totals = np.zeros((strata.max() + 1, n_folds)), np.zeros(n_folds)
        for unit in order[:n_placed].tolist():
            fold = np.lexsort((totals, loads[strata[unit]], totals > 0))[0]
            folds[unit] = fold
            loads[strata[unit], fold] += sizes[unit]
            totals[fold] += sizes[unit]
    rest = order[n_placed:]
    narrow = strata.astype(np.min_scalar_type(strata.max()))  # narrow integers get a radix sort
    folds[rest[np.argsort(narrow[rest], kind="stable")]] = np.arange(len(rest)) % n_folds
    return folds
