"""Losses example by example, and the calibration that the controls and Optuna get, as the search does."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

IGNORED = -100


def mean_loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return F.mse_loss(output, y)
    return F.cross_entropy(output.flatten(0, -2), y.flatten())


def score(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[list[float], float | None]:
    """From outputs and targets: each example's loss and, for classes, the percentage of errors.

    A sequence counts by its labelled tokens, so the mean of the losses is the mean over tokens.
    """
    totals, wrong, targets = [], [], 0
    for output, y in batches:
        if y.is_floating_point():
            losses = F.mse_loss(output, y, reduction="none")
            targets += y.numel()
        else:
            losses = F.cross_entropy(output.flatten(0, -2), y.flatten(), reduction="none")
            wrong.append((output.argmax(-1) != y)[y != IGNORED])
            targets += len(wrong[-1])
        totals += losses.view(len(y), -1).sum(1).tolist()
    error = 100 * torch.cat(wrong).float().mean().item() if wrong else None
    return [total * len(totals) / targets for total in totals], error


def calibrate(output: Tensor, y: Tensor) -> tuple[float, float]:
    """The lowest mean loss over temperatures, and that temperature. A regression is left as it is."""

    def loss_at(log_temperature: float) -> float:
        return mean_loss(output / math.exp(log_temperature), y).item()

    if not torch.isfinite(output).all():
        return math.inf, 1.0
    if y.is_floating_point():
        return loss_at(0), 1.0
    best = minimize_scalar(loss_at, bounds=(-3, 3), options={"xatol": 0.01})
    return float(best.fun), math.exp(best.x)
