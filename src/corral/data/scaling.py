"""Robust scaling of all numeric columns at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corral.data.cells import spread_rows

BLOCK_CELLS = 1_000_000  # columns are scaled in blocks of this size, to bound the float64 copies

_LARGEST_INPUT = np.finfo(np.float64).max / 8  # leaves room for differences and for the far-out bounds
_LARGEST_OUTPUT = 1e6
_QUANTILE_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Scaling:
    """Each column's median, spread and finite range in training."""

    centre: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scaling":
        """Measure float64 [rows, p], ignoring missing values and infinities.

        The spread is the interquartile range. Where that is zero it is the mean distance from the median
        of the values that differ from it, so a rare flag becomes 0 or 1.
        """
        values = np.where(np.isfinite(values), values, np.nan)
        values.clip(-_LARGEST_INPUT, _LARGEST_INPUT, out=values)
        low, high = np.nan_to_num(np.fmin.reduce(values)), np.nan_to_num(np.fmax.reduce(values))
        ordered = np.sort(values[spread_rows(len(values), _QUANTILE_ROWS)], axis=0)
        lower, centre, upper = _quartiles(ordered)
        centre = np.where(np.isnan(centre), low, centre)
        spread = upper - lower
        flat = ~(spread > 1e-12 * np.abs(centre))  # or no more than rounding error
        distances = np.nan_to_num(np.abs(values[:, flat] - centre[flat]))
        spread[flat] = (distances / np.maximum((distances > 0).sum(axis=0), 1)).sum(axis=0)
        return cls(centre, np.where(spread > 0, spread, 1.0), low, high)

    @cached_property
    def scaled_range(self) -> np.ndarray:
        """[2, p]: each column's least and greatest training value, as the features hold them."""
        return self.apply(np.stack([self.low, self.high]), np.arange(len(self.low)))[0].astype(np.float32)

    def apply(self, values: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scale float64 [rows, len(columns)], and count each column's far-out values."""
        low, high, spread = self.low[columns], self.high[columns], self.spread[columns]
        margin = np.maximum(high - low, spread)
        low, high = low - margin, high + margin
        far_out = np.count_nonzero((values < low) | (values > high), axis=0)
        scaled = values.clip(low, high)
        scaled -= self.centre[columns]
        with np.errstate(over="ignore"):
            scaled /= spread
        return scaled.clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT, out=scaled), far_out


def _quartiles(ordered: np.ndarray) -> np.ndarray:
    """[3, p] from columns sorted with NaN last; `np.nanquantile` would loop over the columns."""
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    position = np.array([[0.25], [0.5], [0.75]]) * last
    below = np.take_along_axis(ordered, np.floor(position).astype(int), axis=0)
    above = np.take_along_axis(ordered, np.ceil(position).astype(int), axis=0)
    return below + (above - below) * (position % 1)
