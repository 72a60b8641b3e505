"""The experiments behind a report: one recipe, and the same with a part switched off or rescaled."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corral.core import Recipe, Regularizer
from corral.errors import CorralError
from corral.regularizers import EMA, Mirror
from corral.tuning.scoring import choose_stop, cross_fitted

SWEPT_PARTS = 2
RUNS_ON_HALVES = 2
"""What bias and variance cost: two recipes on two halves of the rows, each for half the steps."""

_FEWEST_ROWS = 1000


@dataclass(frozen=True)
class Rows:
    """The held-out rows of one target.

    Attributes:
        units: For each row, a number that the rows of one group share.
        held: ``[members, rows]``: whether a member was trained without the row.
        constant: Each row's loss under the best constant prediction.
    """

    weights: np.ndarray
    units: np.ndarray
    held: np.ndarray
    constant: np.ndarray

    def pooled(self, values: np.ndarray) -> np.ndarray:
        """From ``[members, ..., rows]``, each row's mean over the members that held it out."""
        return np.einsum("m...r,mr->...r", values, self.held / self.held.sum(0))

    def mean(self, values: np.ndarray) -> np.ndarray:
        return values @ (self.weights / self.weights.sum())


@dataclass(frozen=True)
class Arm:
    """The networks that one recipe trained, for one target.

    Attributes:
        losses: ``[members, checkpoints, sharpness, rows]``.
        training: ``[checkpoints, sharpness]``: the mean loss on training rows.
        averaged: ``[checkpoints, sharpness, rows]``: the loss of the members' mean output, if it was kept.
        outputs: ``[members, checkpoints, rows, k]``, if the output is one vector for each row.
        separates: Whether the networks end up with every training row's class right.
    """

    rows: Rows
    steps: Sequence[int]
    sharpness: Sequence[float]
    losses: np.ndarray
    training: np.ndarray
    averaged: np.ndarray | None = None
    outputs: np.ndarray | None = None
    separates: bool = False

    @cached_property
    def pooled(self) -> np.ndarray:
        return self.rows.pooled(self.losses)

    @cached_property
    def choice(self) -> tuple[int, int]:
        return choose_stop(self.pooled, self.rows.weights, self.sharpness, patience=0)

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
        stops, factors = cross_fitted(
            rows.pooled(losses), rows.weights, self.sharpness, rows.units, patience=0
        )
        return losses[:, stops, factors, np.arange(len(stops))]


Arms = Mapping[Recipe, Arm]
Train = Callable[[Sequence[Recipe]], Sequence[Sequence[Arm]]]
"""Trains recipes on the same rows, from the same seeds and for as many steps: an arm for each target."""


def ablations(recipe: Recipe) -> list[Recipe]:
    """The recipe, none at all, and the recipe less each part."""
    return list(dict.fromkeys([recipe, Recipe(), *(recipe.without(part) for part in recipe)]))


def run_ablation(
    recipe: Recipe, train: Train, mattered: Callable[[Arms], Iterable[Regularizer]]
) -> list[Arms]:
    """For each target, the arms of ``ablations`` and of the sweeps of the parts that mattered most."""
    recipes = ablations(recipe)
    trained = dict(zip(recipes, train(recipes), strict=True))
    first = {each: arms[0] for each, arms in trained.items()}
    swept = [part for part in mattered(first) if sweep(recipe, part)][:SWEPT_PARTS]
    if recipes := [each for part in swept for each in sweep(recipe, part).values()]:
        trained |= zip(recipes, train(recipes), strict=True)
    return [{each: arms[index] for each, arms in trained.items()} for index in range(len(trained[recipe]))]


def sweep(recipe: Recipe, part: Regularizer) -> dict[float, Recipe]:
    """The recipe with ``part`` weaker and stronger, by strength; nothing if that has no meaning."""
    if not isinstance(strength := part.strength, float) or isinstance(part, Mirror):
        return {}
    factors = (1 / 3, 3.0) if strength < 0.15 or "decay" in type(part).__name__.lower() else (0.5, 2.0)
    variants = {}
    for factor in factors:
        if isinstance(part, EMA):
            value = round(1 - (1 - strength) * factor**1.5, 4)
        else:
            value = float(f"{strength * factor:.2g}")
        try:
            variants[value] = Recipe(recipe.without(part), part.at(value))
        except CorralError:
            continue  # past what the regularizer allows
    return variants


def shorten(rows: int, steps: int, share: float) -> tuple[int, int]:
    """Rows and steps for ``share`` of the work. Rows go first, since fewer epochs wrong regularizers."""
    if share >= 1:
        return rows, steps
    return max(min(rows, _FEWEST_ROWS), math.ceil(rows * share)), max(
        math.ceil(steps * share), min(steps, 20)
    )


def method_note(members: int, before: tuple[int, int], after: tuple[int, int], held: int) -> str:
    """How the arms were trained, given rows and steps ``before`` and ``after`` shortening."""
    note = (
        f"Each comparison trains {members} networks a recipe for {after[1]:,} steps on about {after[0]:,} "
        f"rows, and scores them on {held:,} others after early stopping and any calibration."
    )
    if after[0] < before[0]:
        note += (
            f" To save time, that is fewer rows than the {before[0]:,} available, so effects may look larger."
        )
    if after[0] / after[1] > 1.2 * before[0] / before[1]:
        note += (
            f" It is shorter than the {before[1]:,} steps of the fit, so strong regularizers may look worse."
        )
    return note
