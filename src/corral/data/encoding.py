"""From scaled numbers and codes to the bounded inputs that a network reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from corral.data.cells import spread_rows
from corral.data.features import Features

_BINS = 128
_SOFT_LIMIT = 3.0
_SPREAD, _LEAST_DEVIATION = 0.8, 0.4
_FLAGS_IN_ALL, _FEWEST_FLAGS, _MOST_FLAGS = 512, 4, 64
_SAMPLE_ROWS = 50_000
_BLOCK_CELLS = 1_000_000


class Encoded(NamedTuple):
    """Rows for a network, as arrays or tensors.

    Attributes:
        numbers: float32: softly clipped and standardised, with the median for a gap. The columns
            that have a position come first.
        positions: float32: for each column of more than two values, where a value lies among the
            column's bins, from -1 to 1. It is close to the rank.
        flags: bool: one for each column that had gaps in training, and for each common category.
        codes: int32: the categorical columns that have too many levels for flags alone.
    """

    numbers: Any
    positions: Any
    flags: Any
    codes: Any


class Layout(NamedTuple):
    """The sizes of an ``Encoded``: two widths, each position's bins and each code's levels."""

    numbers: int
    flags: int
    bin_counts: list[int]
    level_counts: list[int]


@dataclass(frozen=True, eq=False)
class Encoder:
    """What encoding learns from the training rows. Every field is an array.

    Attributes:
        order: The numeric columns, those with bins first.
        centre, scale: Standardise each of them after clipping.
        knots: For each binned column, its least value, bin edges and greatest value; NaN pads the rest.
        gappy: The numeric columns that get a flag for gaps.
        flagged: [2, flags]: the categorical column and the code of each other flag.
        embedded: [2, columns]: the index and the number of codes of each column with many levels.
    """

    order: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    knots: np.ndarray
    gappy: np.ndarray
    flagged: np.ndarray
    embedded: np.ndarray

    @classmethod
    def fit(cls, features: Features, cardinalities: list[int]) -> "Encoder":
        sample = features.numbers[spread_rows(len(features), _SAMPLE_ROWS)]
        found = [_knots(column[~np.isnan(column)]) for column in np.sort(sample.T, axis=1)]
        order = np.argsort([each is None for each in found], kind="stable")
        binned = [each for each in found if each is not None]
        knots = np.full((len(binned), _BINS + 1), np.nan)
        for row, each in zip(knots, binned, strict=True):
            row[: len(each)] = each
        clipped = _soft_clip(np.nan_to_num(sample[:, order]))
        scale = _SPREAD / np.maximum(clipped.std(axis=0), _LEAST_DEVIATION)
        gappy = np.flatnonzero(np.isnan(features.numbers).any(axis=0))
        return cls(order, clipped.mean(axis=0), scale, knots, gappy, *_split_levels(features, cardinalities))

    @cached_property
    def layout(self) -> Layout:
        bin_counts = (~np.isnan(self.knots)).sum(axis=1) - 1
        flags = len(self.gappy) + self.flagged.shape[1]
        return Layout(len(self.order), flags, bin_counts.tolist(), self.embedded[1].tolist())

    @cached_property
    def _curves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        counts = self.layout.bin_counts
        return [(row[: n + 1], np.linspace(-1, 1, n + 1)) for row, n in zip(self.knots, counts, strict=True)]

    def apply(self, features: Features) -> Encoded:
        """Encode rows, each on its own."""
        rows, layout = len(features), self.layout
        numbers = np.empty((rows, layout.numbers), np.float32)
        positions = np.empty((rows, len(self.knots)), np.float32)
        flags = np.empty((rows, layout.flags), bool)
        step = max(_BLOCK_CELLS // (1 + layout.numbers + layout.flags), 1000)
        for block in (slice(start, start + step) for start in range(0, rows, step)):
            gaps = np.isnan(features.numbers[block])
            values = np.where(gaps, 0, features.numbers[block])[:, self.order]
            numbers[block] = (_soft_clip(values) - self.centre) * self.scale
            for column, curve in enumerate(self._curves):
                positions[block, column] = np.interp(values[:, column], *curve)
            flags[block, : len(self.gappy)] = gaps[:, self.gappy]
            flags[block, len(self.gappy) :] = features.codes[block][:, self.flagged[0]] == self.flagged[1]
        return Encoded(numbers, positions, flags, np.ascontiguousarray(features.codes[:, self.embedded[0]]))


def _soft_clip(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(1 + np.square(values / _SOFT_LIMIT))


def _knots(ordered: np.ndarray) -> np.ndarray | None:
    """Edges lie midway between values. Half split the rows evenly, and half the distinct values.

    The second half gives rare values bins of their own in a column that is mostly one value.
    """
    distinct = np.unique(ordered).astype(np.float64)
    if len(distinct) <= 2:
        return None
    upper = np.arange(1, len(distinct))
    if len(distinct) > _BINS:
        shares = np.arange(1, _BINS // 2) / (_BINS // 2)
        by_rows = distinct.searchsorted(ordered[(shares * len(ordered)).astype(int)])
        upper = np.union1d(by_rows[by_rows > 0], (shares * len(distinct)).astype(int))
    return np.concatenate([distinct[:1], (distinct[upper - 1] + distinct[upper]) / 2, distinct[-1:]])


def _split_levels(features: Features, cardinalities: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's commonest levels get flags; a column with more than that is embedded as well."""
    counts = [np.bincount(column) for column in features.codes.T]
    recurring = [np.argsort(-each, kind="stable")[: np.count_nonzero(each > 1)] for each in counts]
    most = _MOST_FLAGS
    while most > _FEWEST_FLAGS and sum(min(len(codes), most) for codes in recurring) > _FLAGS_IN_ALL:
        most //= 2
    flagged = [(column, code) for column, codes in enumerate(recurring) for code in codes[:most].tolist()]
    embedded = [
        (column, cardinalities[column]) for column, codes in enumerate(recurring) if len(codes) > most
    ]
    return np.array(flagged, np.int64).reshape(-1, 2).T, np.array(embedded, np.int64).reshape(-1, 2).T
