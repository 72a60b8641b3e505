"""What a target asks of a network: its head, its loss, and how its outputs become predictions.

An *output* is what an ensemble averages: the logits of classes, or the standardised value of an amount.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import Loss
from corral.core.losses import IGNORED_LABEL, LossSpec

_LEAST_PROBABILITY = 1e-6
_MOST_LOG_ODDS = -math.log(_LEAST_PROBABILITY)
_LEAST_SPREAD = 1e-300  # training treats denormal numbers as zero


@dataclass(frozen=True)
class Classification:
    """A target of class indices, with each class's share of the training rows."""

    frequencies: tuple[float, ...]

    loss_name: ClassVar[str] = "log loss"
    skill_name: ClassVar[str] = "accuracy"

    @classmethod
    def fit(cls, labels: np.ndarray, weights: np.ndarray, count: int) -> "Classification":
        present = labels >= 0
        totals = np.bincount(labels[present], weights[present], count) + 0.1 * weights[present].mean()
        return cls(tuple((totals / totals.sum()).tolist()))

    @property
    def constant(self) -> bool:
        return len(self.frequencies) == 1

    def encode(self, labels: np.ndarray) -> Tensor:
        return torch.from_numpy(np.where(labels >= 0, labels, IGNORED_LABEL).astype(np.int64))

    def present(self, target: Tensor) -> Tensor:
        return target >= 0

    def constant_output(self) -> Tensor:
        return torch.tensor(self.frequencies, dtype=torch.float32, device="cpu").log()

    def head(self, quantiles: int) -> tuple[Tensor, LossSpec]:
        """The head's initial outputs and its loss."""
        prior = self.constant_output()
        if len(prior) == 2:
            return prior.diff(), "binary_cross_entropy"
        return prior - prior.mean(), "cross_entropy"

    def read_head(self, head: Tensor) -> Tensor:
        return torch.cat([-head, head], -1) / 2 if len(self.frequencies) == 2 else head

    def read_linear(self, head: Tensor) -> Tensor:
        return self.read_head(head)

    def margins(self, outputs: Tensor, target: Tensor) -> Tensor:
        """One number a row for selection to average: the log odds of the true class."""
        true = target.expand(outputs.shape[:-1])[..., None]
        odds = outputs.gather(-1, true).squeeze(-1) - outputs.scatter(-1, true, -torch.inf).logsumexp(-1)
        return odds.clamp_(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)

    def margin_loss(self, margins: Tensor) -> Tensor:
        return F.softplus(-margins)

    def predict(self, output: Tensor) -> Tensor:
        """Probabilities ``[rows, classes]``."""
        probabilities = output.double().softmax(-1)
        return probabilities.lerp(probabilities.new_tensor(self.frequencies), _LEAST_PROBABILITY)

    def row_losses(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return -np.log(predictions[np.arange(len(labels)), labels])

    def from_mean_loss(self, mean: float) -> float:
        return mean

    def skill(self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
        return float(np.average(predictions.argmax(1) == labels, weights=weights))


@dataclass(frozen=True)
class Regression:
    """A numeric target.

    Attributes:
        low, high: The range seen in training, which networks stay within.
        limits: A wider range for linear members, and so for predictions.
    """

    centre: float
    spread: float
    low: float
    high: float
    limits: tuple[float, float] | None = None

    loss_name: ClassVar[str] = "RMSE"
    skill_name: ClassVar[str] = "R²"

    @classmethod
    def fit(cls, values: np.ndarray, weights: np.ndarray) -> "Regression":
        weights, values = weights[~np.isnan(values)], values[~np.isnan(values)]
        unit = np.abs(values).max() or 1.0  # so that squares neither overflow nor vanish
        centre = np.average(values / unit, weights=weights)
        spread = np.average((values / unit - centre) ** 2, weights=weights) ** 0.5
        spread = float(spread * unit) if spread * unit > _LEAST_SPREAD else 1.0
        return cls(float(centre * unit), spread, float(values.min()), float(values.max()))

    @property
    def constant(self) -> bool:
        return self.low == self.high

    def widened(self, below: bool, above: bool) -> "Regression":
        """With room for as much again as the range is wide, as inputs have, but with no change of sign."""
        if not below and not above:
            return self
        width, largest = self.high - self.low, sys.float_info.max
        floor = max(self.low - width, 0.0 if self.low >= 0 else -largest) if below else self.low
        ceiling = min(self.high + width, 0.0 if self.high <= 0 else largest) if above else self.high
        return replace(self, limits=(floor, ceiling))

    def standardised(self, value: float) -> float:
        return (value - self.centre) / self.spread

    def encode(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(((values - self.centre) / self.spread).astype(np.float32))

    def present(self, target: Tensor) -> Tensor:
        return ~target.isnan()

    def constant_output(self) -> Tensor:
        return torch.zeros(1, dtype=torch.float32, device="cpu")

    def head(self, quantiles: int) -> tuple[Tensor, LossSpec]:
        """The head's initial outputs and its loss."""
        return torch.special.ndtri(
            _levels(quantiles, torch.device("cpu"))
        ) / 2, Pinball() if quantiles > 1 else "mse"

    def read_head(self, head: Tensor) -> Tensor:
        return head.mean(-1, keepdim=True).clamp(self.standardised(self.low), self.standardised(self.high))

    def read_linear(self, head: Tensor) -> Tensor:
        return head.clamp(*map(self.standardised, self.limits or (self.low, self.high)))

    def margins(self, outputs: Tensor, target: Tensor) -> Tensor:
        """One number a row for selection to average: the residual."""
        return outputs.squeeze(-1) - target

    def margin_loss(self, margins: Tensor) -> Tensor:
        return margins.square()

    def predict(self, output: Tensor) -> Tensor:
        """Values ``[rows]``."""
        return (output.double()[:, 0] * self.spread + self.centre).clip(*self.limits or (self.low, self.high))

    def row_losses(self, predictions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Squared errors, in units of the target's spread."""
        return ((predictions - values) / self.spread) ** 2

    def from_mean_loss(self, mean: float) -> float:
        return mean**0.5 * self.spread

    def skill(self, predictions: np.ndarray, values: np.ndarray, weights: np.ndarray) -> float:
        centre = np.average((values - self.centre) / self.spread, weights=weights) * self.spread + self.centre
        error, variance = (float(weights @ self.row_losses(guess, values)) for guess in (predictions, centre))
        return 1 - error / variance if variance > 1e-20 else float(error == 0)


Task = Classification | Regression


def head_sizes(tasks: Iterable[Task]) -> list[int]:
    """How many outputs a linear model has for each target. A constant one needs none."""
    return [0 if task.constant else len(task.head(quantiles=1)[0]) for task in tasks]


class Pinball(Loss):
    """Fits evenly spaced quantiles, whose mean is a steadier estimate than squared error gives."""

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        errors = target[..., None] - prediction
        slopes = _levels(prediction.shape[-1], errors.device) - (errors.detach() < 0).to(errors.dtype)
        return (errors * slopes).mean(-1) * 2


def _levels(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, dtype=torch.float32, device=device) + 0.5) / count
