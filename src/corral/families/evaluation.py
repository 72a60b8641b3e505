"""Evaluating a user's model: each row's loss on the grid of temperatures, and the user's metric."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corral.core import Labels
from corral.core.losses import CallableLoss
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, stack, tensors
from corral.training.batches import Examples, for_members, take
from corral.training.evaluation import concatenated
from corral.validation.calibration import UNCALIBRATED
from corral.validation.estimates import jackknife_blocks
from corral.validation.metrics import Metric

DIVERGED = 1e30  # stands for a loss that is not finite, so that arithmetic on losses stays defined
FINITE_BELOW = 1e24  # a mean loss above this holds a row that diverged

_VALUES_AT_ONCE = 2**21


def row_losses(
    criterion: Criterion, output: Tree, batch: Examples, grid: np.ndarray = UNCALIBRATED
) -> tuple[np.ndarray, np.ndarray]:
    """Losses ``[K, temperatures, B]`` of outputs ``[K, B, ...]`` on one batch, and row weights ``[B]``."""
    first = next(values for values in tensors(output) if values.ndim > 1)
    members, rows = first.shape[:2]
    # A user's function may squeeze, so it is never shown a batch of one.
    copies = 2 if any(isinstance(loss, CallableLoss) for loss in criterion.tasks.values()) else 1

    def rows_as_members(values: Tensor) -> Tensor:
        return (
            values.flatten(0, 1)[:, None].expand(-1, copies, *values.shape[2:]) if values.ndim > 1 else values
        )

    def at(factors: list[float]) -> tuple[Tensor, Tensor]:
        def scaled(values: Tensor) -> Tensor:
            return values if factors == [1] else torch.cat([values * factor for factor in factors])

        labels = for_members(Labels(batch.y, batch.weight), len(factors) * members)
        scored = criterion.totals(
            map_tensors(rows_as_members, map_tensors(scaled, output)), [map_tensors(rows_as_members, labels)]
        )
        totals, counts = map(torch.stack, zip(*scored.values(), strict=True))
        weights = counts.amax(0).cpu().double()
        return (totals.sum(0).cpu() / weights).where(weights > 0, 0).view(-1, members, rows), weights[:rows]

    step = max(_VALUES_AT_ONCE // first.numel(), 1)
    losses, weights = zip(
        *(at(grid[start : start + step].tolist()) for start in range(0, len(grid), step)), strict=True
    )
    return torch.cat(losses).transpose(0, 1).nan_to_num(DIVERGED, DIVERGED).numpy(), weights[
        0
    ].numpy() / copies


class MetricRows:
    """One network's outputs on some rows, with their targets, ready for a metric."""

    def __init__(
        self,
        metric: Metric,
        outputs: Sequence[Tree],
        batches: Sequence[Examples],
        inverse_temperature: float = 1.0,
    ) -> None:
        self.metric = metric
        self.outputs = map_tensors(
            lambda each: each * inverse_temperature if each.is_floating_point() else each,
            concatenated(outputs),
        )
        self.labels = concatenated([(batch.y, batch.weight) for batch in batches], missing=True)

    @staticmethod
    def mixed(several: Sequence["MetricRows"], choices: np.ndarray) -> "MetricRows":
        """With each row's output from the one of ``several`` that ``choices`` names."""
        mixed, picks = (
            copy.copy(several[0]),
            (torch.from_numpy(choices), torch.from_numpy(np.arange(len(choices)))),
        )
        mixed.outputs = map_tensors(lambda values: values[picks], stack([each.outputs for each in several]))
        return mixed

    def value(self, rows: np.ndarray | None = None) -> float:
        """The metric, signed so that lower is better; NaN where it is undefined or the outputs diverged."""
        outputs, (y, weights) = self.outputs, self.labels
        if rows is not None:
            outputs, y, weights = (_picked(each, rows) for each in (outputs, y, weights))
        if not all(values.isfinite().all() for values in tensors(outputs)):
            return math.nan
        return self.metric.as_loss(self.metric(outputs, y, weights))

    def blocks(self, units: np.ndarray) -> np.ndarray:
        return np.nan_to_num(jackknife_blocks(self.value, units), nan=DIVERGED, posinf=DIVERGED)


def _picked(tree: Tree, rows: np.ndarray) -> Tree:
    return map_tensors(lambda values: take(values, torch.from_numpy(rows).to(values.device)), tree)
