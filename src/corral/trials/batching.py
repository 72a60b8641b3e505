"""Batches of rows of like lengths, which need little padding."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from torch.utils.data import Sampler

_BATCHES_IN_A_POOL = 16


class LengthGroupedBatches(Sampler[list[int]]):
    """Shuffles the rows, sorts each pool of them by length, and shuffles the batches that this gives.

    Args:
        by_length: Sorts some rows. It is called a pool at a time, so a short run reads only what it needs.
        fixed: Keep each row in the same batch, in every epoch and for every seed.
    """

    def __init__(
        self,
        rows: np.ndarray,
        by_length: Callable[[np.ndarray], np.ndarray],
        batch_size: int,
        seed: int,
        fixed: bool,
    ) -> None:
        self.rows, self.by_length, self.batch_size, self.fixed = rows, by_length, batch_size, fixed
        self.random = np.random.default_rng(seed)

    def __len__(self) -> int:
        """Batch norm cannot train on one row, so no batch is left with one unless all are."""
        most = len(self.rows) if self.batch_size == 1 else max(len(self.rows) // 2, 1)
        return min(math.ceil(len(self.rows) / self.batch_size), most)

    def __iter__(self) -> Iterator[list[int]]:
        rows = (np.random.default_rng(0) if self.fixed else self.random).permutation(self.rows)
        batches = np.array_split(rows, len(self))
        pools = np.array_split(np.arange(len(self)), math.ceil(len(self) / _BATCHES_IN_A_POOL))
        for pool in self.random.permutation(len(pools)):
            members = np.concatenate([batches[index] for index in pools[pool]])
            grouped = np.array_split(self.by_length(members), len(pools[pool]))
            for index in self.random.permutation(len(grouped)):
                yield grouped[index].tolist()
