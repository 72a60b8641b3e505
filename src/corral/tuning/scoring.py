"""Losses row by row, at several temperatures, and the choice of where to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.core import Labels
from corral.core.losses import CallableLoss
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, tensors
from corral.training.batches import Examples, for_members

SHARPNESS = (1.0, 0.35, 0.5, 0.65, 0.8, 0.9, 1.12, 1.25, 1.55, 1.9, 2.4, 3.0)
"""Factors to try on logits. Label smoothing and overfitting shift confidence more than they shift
accuracy, so recipes are compared after calibration (arXiv 2501.19195)."""

DIVERGED = 1e30  # stands for a loss that is not finite, so that arithmetic on losses stays defined
WORKABLE = 1e24  # a mean loss above this holds a row that diverged

_PULL_TO_ONE = 0.75
_PATIENCE, _TOLERANCE = 1.0, 0.3  # an earlier stop must win by these standard errors, or by this share


def row_losses(
    criterion: Criterion, output: Tree, batch: Examples, sharpness: Sequence[float] = (1.0,)
) -> tuple[np.ndarray, np.ndarray]:
    """Losses ``[K, sharpness, B]`` of outputs ``[K, B, ...]`` on one batch, and each row's weight ``[B]``."""
    members, rows = next(tensors(output)).shape[:2]
    # A user's function may squeeze, so it is never shown a batch of one.
    copies = 2 if any(isinstance(loss, CallableLoss) for loss in criterion.tasks.values()) else 1

    def rows_as_members(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[:, None].expand(-1, copies, *values.shape[2:])

    output = map_tensors(lambda values: rows_as_members(values) if values.ndim > 1 else values, output)
    labels = map_tensors(rows_as_members, for_members(Labels(batch.y, batch.weight), members))
    losses = []
    for factor in sharpness:
        scaled = output if factor == 1 else map_tensors(lambda values: values * factor, output)  # noqa: B023
        totals, counts = map(torch.stack, zip(*criterion.totals(scaled, [labels]).values(), strict=True))
        weights = counts.amax(0).cpu().double()
        losses.append((totals.sum(0).cpu() / weights).where(weights > 0, 0).view(members, rows))
    return torch.stack(losses, 1).nan_to_num(DIVERGED, DIVERGED).numpy(), weights[:rows].numpy() / copies


def standard_error(values: np.ndarray, weights: np.ndarray, units: np.ndarray | None = None) -> float:
    """Of a weighted mean. Rows of one unit may err together."""
    shares = weights / weights.sum()
    deviations = shares * (values - shares @ values)
    return float(np.linalg.norm(deviations if units is None else np.bincount(units, deviations)))


def choose_stop(
    losses: np.ndarray, weights: np.ndarray, sharpness: Sequence[float], patience: float = _PATIENCE
) -> tuple[int, int]:
    """From losses ``[checkpoints, sharpness, rows]``: the last near-best checkpoint, and its sharpness."""
    if not weights.any():
        return len(losses) - 1, 0
    means = losses @ (weights / weights.sum())
    factors = (means + _PULL_TO_ONE / np.count_nonzero(weights) * np.log(sharpness) ** 2).argmin(1)
    calibrated = losses[np.arange(len(losses)), factors]
    best = calibrated[(calibrated @ weights).argmin()]
    excess, tolerance = calibrated - best, _TOLERANCE * abs(np.average(best, weights=weights))
    margins = [min(patience * standard_error(each, weights), tolerance) for each in excess]
    near = np.average(excess, axis=1, weights=weights) <= margins
    stop = int(np.flatnonzero(near)[-1])
    return stop, int(factors[stop])


def cross_fitted(
    losses: np.ndarray,
    weights: np.ndarray,
    sharpness: Sequence[float],
    units: np.ndarray,
    patience: float = _PATIENCE,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the checkpoint and the sharpness that other rows choose."""
    parts = np.unique(units, return_inverse=True)[1] % 5
    chosen = np.array(
        [choose_stop(losses, weights * (parts != part), sharpness, patience) for part in range(5)]
    )
    return chosen[parts, 0], chosen[parts, 1]


@dataclass
class Outcome:
    """One network's training, as seen at its checkpoints. Lists have an entry for each.

    Attributes:
        held, seen: Losses ``[sharpness, rows]`` on held-out rows and on some training rows.
        metrics: The user's metric on those two, if there is one.
        outputs: The batches of outputs on those two, if they were asked for.
        states: The weights at the best checkpoint or, if asked for, at all.
        pace: Seconds for one step, and for one checkpoint.
        patience: The standard errors by which an earlier stop must win.
    """

    sharpness: Sequence[float]
    steps: list[int] = field(default_factory=list)
    held: list[np.ndarray] = field(default_factory=list)
    seen: list[np.ndarray] = field(default_factory=list)
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    seen_weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    metrics: list[tuple[float, float]] = field(default_factory=list)
    outputs: list[tuple[list[Tree], list[Tree]]] = field(default_factory=list)
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    pace: tuple[float, float] = (0.0, 0.0)
    patience: float = _PATIENCE

    def choice(self) -> tuple[int, int]:
        """The checkpoint to stop at, and the index of its sharpness."""
        if not self.metrics:
            return choose_stop(np.stack(self.held), self.weights, self.sharpness, self.patience)
        stop = min(reversed(range(len(self.metrics))), key=lambda index: self.metrics[index][0])
        return stop, choose_stop(self.held[stop][None], self.weights, self.sharpness)[1]

    def scores(self, stop: int, factor: int) -> tuple[float, float]:
        """The metric, or else the loss, on held-out rows and on training rows."""
        if self.metrics:
            return self.metrics[stop]
        return (
            float(np.average(self.held[stop][factor], weights=self.weights)),
            float(self.seen[stop][factor] @ self.seen_weights / (self.seen_weights.sum() or 1)),
        )
