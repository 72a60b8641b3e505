"""Finding rows that differ by a slight jitter.

Among ordinary rows, however dense, the number of neighbours grows at least in proportion to the distance.
Jittered copies break that rule: many rows have a neighbour within some small radius, and few have one in the
ring around it.
"""

import numpy as np

from corral.data.cells import spread_rows
from corral.data.splits import row_hashes

_DIMENSIONS = 10  # of the projection that neighbours are looked up in; a k-d tree is slow with many more
_STRETCH = 1.6  # how much longer a distance can come out in that projection
_MOST_COLUMNS = 1024
_SCALE_ROWS = 1000
_PROBES = 400
_MOST_NEIGHBOURS = 100
_LARGEST_RADIUS = 0.15  # as a share of the distance between two random rows
_RING = 3  # the ring's outer radius, in inner radii
_LEAST_EVIDENCE = 12  # probes with a copy, less twice those with a neighbour in the ring
_BLOCK_CELLS = 1_000_000


def jittered_pairs(
    numbers: np.ndarray, codes: np.ndarray, rows: np.ndarray, largest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of the distinct ``rows`` with equal codes and nearly equal numbers, in sets up to ``largest``."""
    numbers = numbers[:, spread_rows(numbers.shape[1], _MOST_COLUMNS)]
    centre, weights = _standardisation(numbers[rows[spread_rows(len(rows), _SCALE_ROWS)]])
    if not weights.any():
        return rows[:0], rows[:0]
    index = _NeighbourIndex(numbers, codes, rows, centre, weights)
    probes = np.arange(len(rows))[spread_rows(len(rows), _PROBES)]
    if np.sum(index.nearest(probes, 1, _STRETCH * _LARGEST_RADIUS)[1] <= _LARGEST_RADIUS) < _LEAST_EVIDENCE:
        return rows[:0], rows[:0]
    distances = np.sort(index.nearest(probes, min(largest, _MOST_NEIGHBOURS), _RING * _LARGEST_RADIUS)[1])
    if (radius := _radius_of_copies(distances)) is None:
        return rows[:0], rows[:0]

    n_copies = np.count_nonzero(distances[distances[:, -1] > radius] <= radius, axis=1).max()
    firsts, seconds = [], []
    for block in _blocks(index.tree.indices, n_copies):  # in the tree's order, which is kind to the cache
        neighbours, distances = index.nearest(block, n_copies + 1, _STRETCH * radius)
        firsts.append(block[np.nonzero(distances <= radius)[0]])
        seconds.append(neighbours[distances <= radius])
    return rows[np.concatenate(firsts)], rows[np.concatenate(seconds)]


def _radius_of_copies(distances: np.ndarray) -> float | None:
    """From each probe's sorted distances to other rows: the radius with the clearest empty ring, if any."""
    radii = _LARGEST_RADIUS / 1.3 ** np.arange(40)
    evidence = []
    for radius in radii:
        crowded = distances[:, -1] <= _RING * radius
        in_ring = np.any((distances > radius) & (distances <= _RING * radius), axis=1)
        evidence.append(np.sum((distances[:, 0] <= radius) & ~crowded) - 2 * np.sum(in_ring | crowded))
    if max(evidence) < _LEAST_EVIDENCE:
        return None
    # A wide radius is slow to search, and the narrowest misses the copies that no probe has.
    clearest = radii[np.array(evidence) == max(evidence)]
    return min(clearest.max(), 1.5 * clearest.min())


class _NeighbourIndex:
    """Looks up neighbours in a random projection, and measures their distances in all the columns."""

    def __init__(
        self,
        numbers: np.ndarray,
        codes: np.ndarray,
        rows: np.ndarray,
        centre: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        from scipy.spatial import KDTree

        self.numbers, self.rows = numbers, rows
        self.centre, self.weights = centre, weights
        width = len(self.weights)
        gaussian = np.random.default_rng(0).normal(size=(width, _DIMENSIONS))
        directions = np.linalg.qr(gaussian)[0] * np.sqrt(max(width / _DIMENSIONS, 1))
        points = np.vstack(
            [self._scaled(block) @ directions for block in _blocks(np.arange(len(rows)), width)]
        )
        # One more axis puts rows with different codes far apart.
        points = np.c_[points, row_hashes(codes)[rows] >> np.uint64(24)]
        self.tree = KDTree(points, balanced_tree=False, compact_nodes=False)

    def nearest(self, queries: np.ndarray, count: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours and distances, ``[queries, count]``. The distance is infinite where none is in reach."""
        ranks = list(range(2, count + 2))  # the nearest is the row itself
        distances, neighbours = self.tree.query(self.tree.data[queries], ranks, distance_upper_bound=reach)
        if len(self.weights) > _DIMENSIONS:
            for found in _blocks(np.flatnonzero(np.isfinite(distances)), len(self.weights)):
                differences = self._scaled(queries[found // count]) - self._scaled(neighbours.flat[found])
                distances.flat[found] = np.linalg.norm(differences, axis=1)
        return neighbours, distances

    def _scaled(self, positions: np.ndarray) -> np.ndarray:
        scaled = (self.numbers[self.rows[positions]] - self.centre) * self.weights
        scaled[~np.isfinite(scaled)] = 0
        return scaled


def _standardisation(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's centre and weight, such that two random rows lie about 1 apart."""
    ordered = np.sort(np.where(np.isfinite(sample), sample, np.nan).astype(float), axis=0)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=0) - 1, 0)
    positions = (np.array([[0.01], [0.5], [0.99]]) * last).round().astype(int)
    low, centre, high = np.nan_to_num(np.take_along_axis(ordered, positions, axis=0))
    ordered = np.where(np.isnan(ordered), centre, ordered)
    spread = ordered.clip(low, high).std(axis=0)
    if not np.any(high > low):
        return centre, np.zeros(len(centre))
    # Without a floor, a column that holds nothing but the jitter would count as much as any.
    weights = 1 / np.maximum(spread, np.quantile(spread[high > low], 0.75, method="lower") / 2)
    # Serial numbers, which differ between copies, rise along a straight line when sorted.
    line = np.linspace(ordered[0], ordered[-1], len(ordered))
    is_serial = np.abs(ordered - line).max(axis=0) < 0.05 * (ordered[-1] - ordered[0])
    if is_serial.sum() <= min(2, np.sum(high > low) / 4):
        weights[is_serial] = 0
    return centre, weights / (np.sqrt(2) * np.linalg.norm(spread * weights))


def _blocks(items: np.ndarray, cells_each: int) -> list[np.ndarray]:
    return np.array_split(items, 1 + len(items) * cells_each // _BLOCK_CELLS)
