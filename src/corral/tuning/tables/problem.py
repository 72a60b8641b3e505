"""A table ready to train on, and the rows that each member trains on and is judged by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.data.encoding import Encoded, Layout
from corral.tuning.tables.tasks import Task

_JUDGED_ROWS, _JUDGED_CELLS = 100_000, 3_000_000


class Split(NamedTuple):
    """One member's rows. A member that does not ``serve`` only judges, and makes no final prediction."""

    train: np.ndarray
    held: np.ndarray
    serves: bool = True


def by_folds(folds: np.ndarray, members: int | None = None) -> list[Split]:
    """A member for each fold, or for the first few. Rows of fold -1 are always trained on."""
    held = range(folds.max() + 1)[:members]
    return [Split(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in held]


def by_validation_set(training_rows: int, all_rows: int, members: int) -> list[Split]:
    """Every member trains on the first rows and is judged on the rest."""
    return [Split(np.arange(training_rows), np.arange(training_rows, all_rows))] * members


def forward_in_time(blocks: np.ndarray, serving: int) -> list[Split]:
    """The later blocks are each judged by a member that saw only their past; others train on all rows."""
    later = range((blocks.max() + 1) // 2, blocks.max() + 1)
    judges = [Split(np.flatnonzero(blocks < k), np.flatnonzero(blocks == k), serves=False) for k in later]
    return judges + [Split(np.arange(len(blocks)), np.arange(0))] * serving


@dataclass(frozen=True, eq=False)
class Problem:
    """Inputs as tensors on the training device, with each target's task and values.

    Attributes:
        values: Each target as class indices (-1 for a gap) or as float64 (NaN for a gap).
        weights: Each row's weight, with a mean of about 1.
        unlabelled: The inputs of the rows that have no target, if there are any.
    """

    inputs: Encoded
    layout: Layout
    tasks: Sequence[Task]
    values: Sequence[np.ndarray]
    weights: np.ndarray
    splits: Sequence[Split]
    unlabelled: Encoded | None = None

    @property
    def device(self) -> torch.device:
        return self.inputs.numbers.device

    @cached_property
    def learned(self) -> dict[str, Task]:
        """The tasks that need a head, by the name of that head, which is the target's position."""
        return {str(index): task for index, task in enumerate(self.tasks) if not task.constant}

    @cached_property
    def targets(self) -> list[Tensor]:
        return [task.encode(values) for task, values in zip(self.tasks, self.values, strict=True)]

    @property
    def training_rows(self) -> int:
        """How many rows a member trains on, at most."""
        return max(len(split.train) for split in self.splits)

    @cached_property
    def judged(self) -> np.ndarray:
        """The held-out rows that selection and scores use: all of them, unless there are very many."""
        held = np.unique(np.concatenate([split.held for split in self.splits]))
        most = min(_JUDGED_ROWS, _JUDGED_CELLS // sum(len(task.default_opinion()) for task in self.tasks))
        return (
            held if len(held) <= most else np.sort(np.random.default_rng(0).choice(held, most, replace=False))
        )

    @cached_property
    def judged_by(self) -> list[np.ndarray]:
        """For each member, the places in ``judged`` of the rows that it holds out."""
        return [np.flatnonzero(np.isin(self.judged, split.held)) for split in self.splits]
