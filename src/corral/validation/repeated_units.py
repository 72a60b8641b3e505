"""Finding the columns that identify a unit, such as a patient, which was measured several times."""

import numpy as np

from corral.data.splits import row_hashes
from corral.validation.sample import FEWEST_UNITS, Column, Sample

_LARGEST_UNIT_SHARE = 0.15
_LEAST_REPEATED_SHARE = 0.3
_LEAST_CORRELATION = 0.2
_LEAST_ROUGHNESS = 0.4
_STANDARD_ERRORS = 4
_MOST_PAIRS = 600
_FEWEST_CONSTANT_COLUMNS = 3
_LEAST_AGREEMENT = 0.15
_TIMES_CHANCE = 5


def find_unit_columns(sample: Sample) -> list[Column]:
    """One column that names the unit, or several that are constant within it; none if no units show."""
    keys = [column for column in sample.columns if _could_be_units(column.counts, len(sample.rows))]
    if not keys:
        return []
    candidates = [[key] for key in keys]
    if constant := _constant_together(sample, keys):
        candidates.append(constant)
    correlations = np.array([_unit_effect(each, sample) for each in candidates])
    if correlations.max() < _LEAST_CORRELATION:
        return []
    # A unit's attributes divide the rows much as its identifier does, but the identifier is the one to name.
    near_best = np.flatnonzero(correlations >= 0.8 * correlations.max())
    return candidates[max(near_best, key=lambda at: (_is_identifier(candidates[at]), correlations[at]))]


def units_of(columns: list[Column]) -> np.ndarray:
    """A code for each sampled row: a lone column's levels in their order, or else in no order."""
    if len(columns) == 1:
        return columns[0].levels
    hashes = row_hashes(np.column_stack([column.levels for column in columns]))
    return np.unique(hashes, return_inverse=True)[1]


def _could_be_units(counts: np.ndarray, n_rows: int) -> bool:
    return bool(
        np.count_nonzero(counts > 1) >= FEWEST_UNITS
        and counts.max() <= _LARGEST_UNIT_SHARE * n_rows
        and counts[counts > 1].sum() >= _LEAST_REPEATED_SHARE * n_rows
    )


def _is_identifier(columns: list[Column]) -> bool:
    """Whether it is one column, of categories or of mostly consecutive numbers."""
    steps = np.diff(columns[0].values)
    return len(columns) == 1 and (columns[0].is_category or np.mean(steps < 1.01 * steps.min()) > 0.8)


def _constant_together(sample: Sample, keys: list[Column]) -> list[Column]:
    """Columns in which the rows that share a key's value also agree, far more often than by chance."""
    n_rows = len(sample.rows)
    levels = np.column_stack([column.levels for column in sample.columns])
    chance = np.array([np.sum((column.counts / n_rows) ** 2) for column in sample.columns])
    best, best_strength = [], 0.0
    for key in keys:
        order = np.argsort(key.levels.astype(np.min_scalar_type(-len(key.values))), kind="stable")
        ordered = key.levels[order]
        pairs = np.flatnonzero((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0))
        pairs = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
        # Correlated columns also agree with a row that has the key's next value. A unit's own do not.
        next_value = np.minimum(pairs + key.counts[ordered[pairs]], n_rows - 1)
        first = levels[order[pairs]]
        same, nearby = (
            np.mean((first == levels[order[partners]]) & (first >= 0), axis=0)
            for partners in (pairs + 1, next_value)
        )
        agreement = (same - chance) / (1 - chance)
        agreement[nearby - chance > (same - chance) / 2] = 0
        bar = max(_LEAST_AGREEMENT, 0.8 * np.sort(agreement)[:-1].max(initial=0))
        constant = np.flatnonzero(agreement >= bar)
        strength = agreement[constant] @ -np.log(chance[constant])
        if len(constant) >= _FEWEST_CONSTANT_COLUMNS and strength > best_strength:
            best, best_strength = constant.tolist(), strength
    if not best:
        return []
    columns = [sample.columns[at] for at in best]
    counts = np.bincount(units_of(columns))
    by_chance = chance[best].prod() * n_rows**2
    is_unlikely = counts @ (counts - 1) > _TIMES_CHANCE * by_chance
    one_suffices = len(counts) <= 1.02 * max(len(column.values) for column in columns)
    return columns if is_unlikely and not one_suffices and _could_be_units(counts, n_rows) else []


def _unit_effect(columns: list[Column], sample: Sample) -> float:
    """The residuals' intraclass correlation, if the columns act as labels and not as amounts."""
    units = units_of(columns)
    relabelled = np.append(np.random.default_rng(0).permutation(units.max() + 1), -1)[units]
    in_any_order = _intraclass_correlation(relabelled, sample.residuals)
    if in_any_order < _LEAST_CORRELATION / 2:
        return 0.0
    if in_order := _intraclass_correlation(units, sample.residuals):
        return in_order
    # Units that were numbered cases first and controls last look smooth, but their inputs do not.
    others = [column.ranks for column in sample.columns if column not in columns]
    if others and _intraclass_correlation(units, np.column_stack(others)) >= _LEAST_CORRELATION:
        return in_any_order
    return 0.0


def _intraclass_correlation(units: np.ndarray, values: np.ndarray) -> float:
    """The share of the variance that lies between units, or 0 if chance could explain it.

    It is scaled by the share of rows whose unit has other rows, since only those can be flattered.

    Each unit is compared with the next in order. An amount, such as an age in whole years, has a smooth
    effect, so its neighbouring values differ far less than any two do.
    """
    repeated = (units >= 0) & (np.bincount(units + 1)[units + 1] > 1)
    _, units, sizes = np.unique(units[repeated], return_inverse=True, return_counts=True)
    values = values[repeated]
    means = np.column_stack([np.bincount(units, column) for column in values.T]) / sizes[:, None]
    within = np.sum((values - means[units]) ** 2) / (len(units) - len(sizes))
    weights = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    mean_square = np.mean(weights * np.sum(np.diff(means, axis=0) ** 2, axis=1))
    error = np.sqrt(3 / len(sizes) + 2 / (len(units) - len(sizes)))
    is_smooth = mean_square < _LEAST_ROUGHNESS * np.mean(sizes * np.sum(means**2, axis=1))
    if is_smooth or mean_square <= within * (1 + _STANDARD_ERRORS * error):
        return 0.0
    between = (mean_square - within) / (2 * weights.mean())
    return repeated.mean() * between / (between + within)
