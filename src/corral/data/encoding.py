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
_FLAGS_IN_ALL = 512
_FEWEST_FLAGS, _MOST_FLAGS = 4, 64  # for one column
_SAMPLE_ROWS = 50_000
_BLOCK_CELLS = 1_000_000


class Encoded(NamedTuple):
    """Rows for a network, as arrays or tensors.

    Attributes:
        numbers: float32: softly clipped and standardised, with the median for a missing value. The
            columns that have a position come first.
        positions: float32: for each column of more than two values, the middle of the value's
            bin, on a scale from -1 to 1.
        flags: bool: one for each column that had missing values in training, and for each common category.
        codes: int32: the categorical columns that have too many levels for flags alone.
    """

    numbers: Any
    positions: Any
    flags: Any
    codes: Any


class Layout(NamedTuple):
    """What a network must know of an ``Encoded``: two widths, the bins, and each code's levels."""

    numbers: int
    flags: int
    bin_counts: list[int]
    bin_ranks: np.ndarray
    level_counts: list[int]


@dataclass(frozen=True, eq=False)
class Encoder:
    """What encoding learns from the training rows. Every field is an array.

    Attributes:
        order: The numeric columns, those with bins first.
        centre, scale: Standardise each of them after clipping.
        edges: For each binned column, the edges between its bins, padded with infinity.
        ranks: For each of its bins, the normal quantile of the rank of its rows, standardised.
        incomplete: The numeric columns that get a flag for missing values.
        flagged: [2, flags]: the categorical column and the code of each other flag.
        embedded: [2, columns]: the index and the number of codes of each column with many levels.
    """

    order: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    edges: np.ndarray
    ranks: np.ndarray
    incomplete: np.ndarray
    flagged: np.ndarray
    embedded: np.ndarray

    @classmethod
    def fit(cls, features: Features, cardinalities: list[int]) -> "Encoder":
        sample = features.numbers[spread_rows(len(features), _SAMPLE_ROWS)]
        found = [_bins(column[~np.isnan(column)]) for column in np.sort(sample.T, axis=1)]
        order = np.argsort([each is None for each in found], kind="stable")
        binned = [each for each in found if each is not None]
        most = max((len(ranks) for _, ranks in binned), default=1)
        edges, ranks = np.full((len(binned), most - 1), np.inf), np.zeros((len(binned), most), np.float32)
        for column, (own_edges, own_ranks) in enumerate(binned):
            edges[column, : len(own_edges)], ranks[column, : len(own_ranks)] = own_edges, own_ranks
        clipped = _soft_clip(np.nan_to_num(sample[:, order]))
        scale = _SPREAD / np.maximum(clipped.std(axis=0), _LEAST_DEVIATION)
        incomplete = np.flatnonzero(np.isnan(features.numbers).any(axis=0))
        return cls(
            order,
            clipped.mean(axis=0),
            scale,
            edges,
            ranks,
            incomplete,
            *_split_levels(features, cardinalities),
        )

    @cached_property
    def layout(self) -> Layout:
        bin_counts = np.isfinite(self.edges).sum(axis=1) + 1
        flags = len(self.incomplete) + self.flagged.shape[1]
        return Layout(len(self.order), flags, bin_counts.tolist(), self.ranks, self.embedded[1].tolist())

    @cached_property
    def _bin_counts(self) -> np.ndarray:
        return np.array(self.layout.bin_counts)

    @cached_property
    def _flag_of_code(self) -> np.ndarray:
        """[categorical columns, codes]: the flag that each code raises. The last code stands for the rest."""
        columns, codes = self.flagged
        flags = np.full((columns.max(initial=-1) + 1, codes.max(initial=0) + 2), self.layout.flags)
        flags[columns, codes] = len(self.incomplete) + np.arange(len(codes))
        return flags

    def apply(self, features: Features) -> Encoded:
        """Encode rows, each on its own."""
        rows, layout = len(features), self.layout
        numbers = np.empty((rows, layout.numbers), np.float32)
        positions = np.empty((rows, len(self.edges)), np.float32)
        flags = np.empty((rows, layout.flags), bool)
        step = max(_BLOCK_CELLS // (1 + layout.numbers + layout.flags), 1000)
        for block in (slice(start, start + step) for start in range(0, rows, step)):
            missing = np.isnan(features.numbers[block])
            values = np.where(missing, 0, features.numbers[block])[:, self.order]
            numbers[block] = (_soft_clip(values) - self.centre) * self.scale
            positions[block] = self._positions(values[:, : len(self.edges)])
            flags[block] = self._flags(missing, features.codes[block])
        return Encoded(numbers, positions, flags, np.ascontiguousarray(features.codes[:, self.embedded[0]]))

    def _positions(self, values: np.ndarray) -> np.ndarray:
        """A binary search of every column at once, whose steps have no branch to mispredict."""
        count, edges = self._search_table.shape[1], self._search_table.ravel()
        starts = np.arange(len(self.edges)) * count
        found = np.broadcast_to(starts, values.shape).copy()
        for stride in count >> np.arange(1, count.bit_length()):
            found += (edges[stride - 1 :].take(found) < values) * stride
        return (2 * (found - starts) + 1) / self._bin_counts - 1

    @cached_property
    def _search_table(self) -> np.ndarray:
        """The edges, padded to a power of two."""
        missing = 2 ** self.edges.shape[1].bit_length() - self.edges.shape[1]
        return np.pad(self.edges, ((0, 0), (0, missing)), constant_values=np.inf)

    def _flags(self, missing: np.ndarray, codes: np.ndarray) -> np.ndarray:
        columns, limit = self._flag_of_code.shape
        raised = self._flag_of_code[np.arange(columns), np.minimum(codes[:, :columns], limit - 1)]
        flags = np.zeros((len(codes), self.layout.flags + 1), bool)  # the spare one takes codes with no flag
        flags[np.arange(len(codes))[:, None], raised] = True
        flags[:, : len(self.incomplete)] = missing[:, self.incomplete]
        return flags[:, :-1]


def _soft_clip(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(1 + np.square(values / _SOFT_LIMIT))


def _bins(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A column's edges and ranks, if it has more than two values.

    Edges lie midway between values. Half split the rows evenly, and half the distinct values,
    which gives rare values bins of their own in a column that is mostly one value.
    """
    from scipy.special import ndtri

    distinct = np.unique(ordered).astype(np.float64)
    if len(distinct) <= 2:
        return None
    upper = np.arange(1, len(distinct))
    if len(distinct) > _BINS:
        shares = np.arange(1, _BINS // 2) / (_BINS // 2)
        by_rows = distinct.searchsorted(ordered[(shares * len(ordered)).astype(int)])
        upper = np.union1d(by_rows[by_rows > 0], (shares * len(distinct)).astype(int))
    edges = (distinct[upper - 1] + distinct[upper]) / 2
    shares = np.diff(ordered.searchsorted(distinct[upper]), prepend=0, append=len(ordered)) / len(ordered)
    ranks = ndtri((shares.cumsum() - shares / 2).clip(1e-3, 1 - 1e-3))
    ranks -= shares @ ranks
    return edges, ranks * _SPREAD / max((shares @ ranks**2) ** 0.5, _LEAST_DEVIATION)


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
