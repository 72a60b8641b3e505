"""The results of an ablation: for each recipe an arm of networks, compared row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from corral.core import Recipe
from corral.validation.calibration import choose_stop, cross_fitted_stops
from corral.validation.estimates import Interval, standard_error


class Reader(Protocol):
    """Reads a family's outputs for one target. Losses are ``[temperatures, rows]``, with row weights."""

    @property
    def has_classes(self) -> bool: ...

    def losses(self, outputs: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def constant(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The losses ``[rows]`` of the best constant prediction, and the rows' weights."""

    def truth(self, rows: np.ndarray) -> np.ndarray | None:
        """Each row's class or amount; ``None`` if a row has several."""

    def vectors(self, outputs: Any) -> np.ndarray:
        """``[rows, k]``, where ``truth`` has a value."""


@dataclass(frozen=True)
class Rows:
    """The validation rows of one target.

    Attributes:
        units: For each row, a code that rows which may err together share.
        validated: ``[members, rows]``: whether a member was validated on the row.
        constant: Each row's loss under the best constant prediction.
    """

    weights: np.ndarray
    units: np.ndarray
    validated: np.ndarray
    constant: np.ndarray

    def out_of_fold(self, values: np.ndarray) -> np.ndarray:
        """From ``[members, ..., rows]``, each row's mean over the members that were validated on it."""
        return np.einsum("m...r,mr->...r", values, self.validated / self.validated.sum(0))

    def mean(self, values: np.ndarray) -> np.ndarray:
        return values @ (self.weights / self.weights.sum())


@dataclass(frozen=True)
class Arm:
    """The networks that one recipe trained, for one target.

    Attributes:
        losses: ``[members, snapshots, temperatures, rows]``.
        training: ``[snapshots, temperatures]``: the mean loss on training rows.
        of_mean: ``[snapshots, temperatures, rows]``: the loss of the members' mean output, if it was kept.
        outputs: ``[members, snapshots, rows, k]``, if the output is one vector for each row.
        separates: Whether the networks end up with every training row's class right.
    """

    rows: Rows
    steps: Sequence[int]
    losses: np.ndarray
    training: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    of_mean: np.ndarray | None = None
    outputs: np.ndarray | None = None
    separates: bool = False

    @cached_property
    def out_of_fold(self) -> np.ndarray:
        return self.rows.out_of_fold(self.losses)

    @cached_property
    def choice(self) -> tuple[int, int]:
        """The best snapshot and its temperature."""
        return choose_stop(self.out_of_fold, self.rows.weights, patience=0)

    @cached_property
    def stopped(self) -> np.ndarray:
        """``[members, rows]``: each row's loss, stopped and calibrated by what other rows show.

        Stopping before the first step counts as predicting the constant, or else on labels that are
        noise, a recipe would seem to gain by learning more slowly.
        """
        untrained = np.broadcast_to(self.rows.constant, self.losses[:, :1].shape)
        return self._cross_fitted(np.concatenate([untrained, self.losses], 1))

    @cached_property
    def ended(self) -> np.ndarray:
        """The same without early stopping."""
        return self._cross_fitted(self.losses[:, -1:])

    def _cross_fitted(self, losses: np.ndarray) -> np.ndarray:
        rows = self.rows
        stops, temperatures = cross_fitted_stops(
            rows.out_of_fold(losses), rows.weights, rows.units, patience=0
        )
        return losses[:, stops, temperatures, np.arange(len(stops))]


Arms = Mapping[Recipe, Arm]


def paired(rows: Rows, without: np.ndarray, with_it: np.ndarray) -> Interval:
    """The mean of ``without − with_it``. Its margin covers the rows or the members, whichever vary more."""
    gains = without - with_it
    error = standard_error(rows.out_of_fold(gains), rows.weights, rows.units)
    members = zip(gains, rows.validated * rows.weights, strict=True)
    means = [np.average(own, weights=weights) for own, weights in members if weights.any()]
    if len(means) > 1:
        error = max(error, float(np.std(means, ddof=1)) / len(means) ** 0.5)
    mean = float(rows.mean(rows.out_of_fold(gains)))
    return Interval(mean, mean - 2 * error, mean + 2 * error)
