"""The experiments behind a table's report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from corral.families.evaluation import DIVERGED
from corral.families.table import TableFamily
from corral.models.heads import Classification, Task
from corral.report.ablation import RUNS_ON_HALVES, SWEPT_PARTS, Ablation, variants
from corral.trials.dataset import shuffled
from corral.trials.runner import TrialRunner
from corral.trials.types import TrialConfig
from corral.validation.calibration import log_losses
from corral.validation.splits import Split

FOLDS = 5
"""One more than the most networks in an arm, so that some rows are in every network's training."""

_MARKS = (0.08, 0.2, 0.35, 0.55, 0.8, 1.0)
_FEWEST_ROWS, _MOST_ROWS = 300, 3000
_MOST_OUTPUTS = 40_000
_JOBS = 2  # the arms train as this many populations, whatever the cores


@dataclass(frozen=True, eq=False)
class TableReader:
    """Reads the head of one target."""

    family: TableFamily
    index: int

    @property
    def task(self) -> Task:
        return self.family.tasks[self.index]

    @property
    def has_classes(self) -> bool:
        return isinstance(self.task, Classification)

    def losses(self, outputs: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        output, target = outputs[str(self.index)], self.family.targets[self.index][rows]
        present = self.task.present(target)
        if self.has_classes:
            losses = log_losses(output, target.clamp_min(0))
        else:
            losses = (output.T - target).square().numpy()
        losses = np.where(present.numpy(), np.nan_to_num(losses, nan=DIVERGED, posinf=DIVERGED), 0)
        return losses, self.family.weights[rows] * present.numpy()

    def constant(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, weights = self.losses(
            {str(self.index): self.task.constant_output().expand(len(rows), -1)}, rows
        )
        return losses[len(losses) // 2], weights  # the middle of the grid is no calibration

    def truth(self, rows: np.ndarray) -> np.ndarray:
        return self.family.values[self.index][rows]

    def vectors(self, outputs: Any) -> np.ndarray:
        return outputs[str(self.index)].numpy()

    def to_amounts(self, outputs: np.ndarray) -> np.ndarray:
        return self.task.predict(torch.from_numpy(outputs)).numpy()


def table_ablation(
    family: TableFamily,
    config: TrialConfig,
    splits: Sequence[Split],
    units: np.ndarray,
    allowed_cost: float,
    seed: int,
    workers: int,
) -> tuple[Ablation, Ablation]:
    """The whole ablation, and the one that ``allowed_cost`` affords. Its readers are ``TableReader``s."""
    recipes = len(variants(config.recipe))
    affordable = allowed_cost / family.cost(config) / (recipes + SWEPT_PARTS + RUNS_ON_HALVES / 2)
    members = min(max(int(affordable), 2), FOLDS - 1)
    # Forward in time, or with few groups, too few splits leave rows that all networks train on.
    splits = splits[:members] if len(splits) >= FOLDS else [splits[-1]] * members
    outputs = sum(len(task.constant_output()) for task in family.tasks)
    rows = np.unique(np.concatenate([split.validation for split in splits]))
    rows = shuffled(rows, 0)[: min(max(_MOST_OUTPUTS // outputs, _FEWEST_ROWS), _MOST_ROWS)]
    splits = [split._replace(validation=np.intersect1d(split.validation, rows)) for split in splits]
    family = replace(family, stack_size=members * -(-recipes // _JOBS))
    readers = [TableReader(family, int(name)) for name in family.heads]
    readers = [each for each in readers if each.constant(rows)[1].any()]
    whole = Ablation(TrialRunner(family, workers), config, splits, units, readers, _MARKS, seed)
    return whole, whole.shortened(affordable / members)
