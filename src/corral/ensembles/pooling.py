"""Choosing ensemble weights from out-of-fold outputs, and a score for that choice that does not flatter."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.ensembles.selection import greedy_shares
from corral.models.heads import Classification, Task
from corral.validation.calibration import INVERSE_TEMPERATURES, fit_inverse_temperature, log_losses
from corral.validation.estimates import Score, cross_fitting_parts, score_predictions, standard_error

_ROUNDS = 8
_SOFTENING = INVERSE_TEMPERATURES[INVERSE_TEMPERATURES <= 1][:0:-1]
_SECOND_GROUP_WEIGHTS = (0.25, 0.5, 0.75)


class ValidationRows(NamedTuple):
    """The validation rows that have one target: their values, sample weights and independent units."""

    task: Task
    values: np.ndarray
    weights: np.ndarray
    units: np.ndarray


class EnsembleSelector:
    """Greedy selection among ``outputs`` ``[candidates, rows, k]``, of which the first is the constant's.

    Each candidate's logits are first softened as far as that helps it. Otherwise an overconfident network
    would either be passed over or drown the others out.

    Args:
        free: How many of the first candidates add nothing to the time of a prediction.
        most_kept: How many of the others may get a weight.
    """

    def __init__(
        self, rows: ValidationRows, outputs: Tensor, most_kept: int = _ROUNDS, free: int = 1
    ) -> None:
        self.rows, self.outputs, self.most_kept, self.free = rows, outputs, most_kept, free
        self._target, self._weights = rows.task.encode(rows.values), torch.from_numpy(rows.weights).float()
        self._has_logits = isinstance(rows.task, Classification)
        factors = _SOFTENING.tolist() if self._has_logits else [1.0]
        self._factors = torch.tensor(factors, dtype=torch.float64, device="cpu")
        self._margins = torch.stack([rows.task.margins(outputs * each, self._target) for each in factors])

    def select(self, rows: np.ndarray | slice = slice(None)) -> tuple[Tensor, float]:
        """Each candidate's ensemble weight, and the ensemble's inverse temperature, by ``rows`` alone."""
        row_weights = self._weights[rows]
        if not len(row_weights):
            return F.one_hot(torch.tensor(0, device="cpu"), len(self.outputs)).double(), 1.0

        def loss(margins: Tensor) -> Tensor:
            return self.rows.task.margin_loss(margins) @ row_weights

        margins = self._margins[:, :, rows]
        best = loss(margins).argmin(0)
        softened = margins[best, np.arange(len(best))]
        weights = greedy_shares(softened, loss, _ROUNDS)
        if weights[self.free :].count_nonzero() > self.most_kept:
            heaviest = weights[self.free :].argsort(descending=True, stable=True)[: self.most_kept]
            kept = torch.cat([torch.arange(self.free, device="cpu"), heaviest + self.free])
            weights = torch.zeros_like(weights).index_copy(
                0, kept, greedy_shares(softened[kept], loss, _ROUNDS)
            )
        weights *= self._factors[best]
        weights /= weights.sum()
        if weights[0] == 1 or not self._has_logits:
            return weights, 1.0
        losses = log_losses(self._mean(weights, rows), self._target[rows])
        return weights, fit_inverse_temperature(losses, self.rows.weights[rows])

    @cached_property
    def cross_fitted(self) -> Tensor:
        """An output for each row, from an ensemble that was chosen and calibrated without its unit."""
        output, parts = torch.empty_like(self.outputs[0]), cross_fitting_parts(self.rows.units)
        for part in np.unique(parts):
            weights, inverse_temperature = self.select(parts != part)
            output[parts == part] = self._mean(weights, parts == part) * inverse_temperature
        return output

    def row_losses(self, output: Tensor) -> np.ndarray:
        return self.rows.task.row_losses(self.rows.task.predict(output).numpy(), self.rows.values)

    def score(self, output: Tensor) -> Score | None:
        """``None`` if no validation row has this target."""
        task, values, weights, units = self.rows
        return (
            score_predictions(task, task.predict(output).numpy(), values, weights, units)
            if len(values)
            else None
        )

    def _mean(self, weights: Tensor, rows: np.ndarray | slice) -> Tensor:
        used = weights.nonzero().flatten().tolist()
        return torch.stack([self.outputs[each, rows] * float(weights[each]) for each in used]).sum(0)


class Selected(NamedTuple):
    """Each candidate's ensemble weight, the constant's first, and what goes with them."""

    weights: Tensor
    inverse_temperature: float
    score: Score | None


def select_weights(first: EnsembleSelector, second: EnsembleSelector | None = None) -> Selected:
    """The ensemble of ``first``. That of ``second`` joins it only if it helps by two standard errors.

    With few labels, one selection over both would follow the noise in the validation rows.
    """
    weights, inverse_temperature = first.select()
    unused = 0 if second is None else len(second.outputs) - 1
    alone = Selected(F.pad(weights, (0, unused)), inverse_temperature, first.score(first.cross_fitted))
    if second is None or alone.score is None:
        return alone
    rows, losses = first.rows, first.row_losses(first.cross_fitted)

    def sure_gain(weight: float) -> float:
        gains = losses - first.row_losses(first.cross_fitted.lerp(second.cross_fitted, weight))
        gain = float(np.average(gains, weights=rows.weights))
        return gain if gain > 2 * standard_error(gains, rows.weights, rows.units) else 0.0

    weight = max(_SECOND_GROUP_WEIGHTS, key=sure_gain)
    if not sure_gain(weight):
        return alone
    others, their_inverse_temperature = second.select()
    own, others = weights * inverse_temperature * (1 - weight), others * their_inverse_temperature * weight
    weights = torch.cat([own[:1] + others[:1], own[1:], others[1:]])
    score = first.score(first.cross_fitted.lerp(second.cross_fitted, weight))
    return Selected(weights / weights.sum(), float(weights.sum()), score)
