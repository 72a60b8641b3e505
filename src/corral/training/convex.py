"""Minimising a convex function of one tensor, on all rows at once.

``torch.optim.LBFGS`` takes no preconditioner, without which collinear inputs need thousands of steps.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

Differentiable = Callable[[Tensor], tuple[float, Tensor]]
"""Gives a function's value and its gradient."""

_HISTORY = 5
_MOST_STEPS = 50
_MOST_HALVINGS = 12
_LEAST_GAIN = 3e-4  # as a share of the value
_SUFFICIENT_DECREASE = 1e-4
_L1_TOLERANCE = 0.1  # of the gradient, as a share of the L1 strength


def minimize_smooth(
    function: Differentiable,
    point: Tensor,
    precondition: Callable[[Tensor], Tensor],
    stop: Callable[[], bool],
    least_gain: float = _LEAST_GAIN,
) -> Tensor:
    """L-BFGS (Nocedal, 1980), with ``precondition`` as its first guess at the inverse Hessian."""
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY)
    (value, gradient), scale = function(point), 1.0
    for _ in range(_MOST_STEPS):
        direction, factors = -gradient, []
        for move, change, curvature in reversed(history):
            factors.append(_dot(move, direction) / curvature)
            direction.sub_(change, alpha=factors[-1])
        direction = precondition(direction).mul_(scale)
        for (move, change, curvature), factor in zip(history, reversed(factors), strict=True):
            direction.add_(move, alpha=factor - _dot(change, direction) / curvature)
        slope = _dot(gradient, direction)
        if not -slope > least_gain * value:
            break
        for _ in range(_MOST_HALVINGS):
            moved = point + direction
            new_value, new_gradient = function(moved)
            if new_value <= value + _SUFFICIENT_DECREASE * slope:
                break
            direction, slope = direction / 2, slope / 2
        else:
            break
        change = new_gradient - gradient
        if (curvature := _dot(direction, change)) > 0:
            history.append((direction, change, curvature))
            scale = curvature / _dot(change, precondition(change))
        point, value, gradient = moved, new_value, new_gradient
        if stop():
            break
    return point


def minimize_with_l1(
    function: Differentiable, point: Tensor, strengths: Tensor, stop: Callable[[], bool]
) -> Tensor:
    """Minimise ``function`` + Σ strengths·|point| by proximal steps of Barzilai and Borwein's length.

    Wright et al., "Sparse reconstruction by separable approximation", 2009.
    """

    def penalised(at: Tensor) -> tuple[float, Tensor]:
        value, gradient = function(at)
        return value + float((strengths * at.abs()).sum()), gradient

    value, gradient = penalised(point)
    recent, length, tolerance = deque([value], _HISTORY), 0.5, _L1_TOLERANCE * float(strengths.max())
    for _ in range(_MOST_STEPS):
        for _ in range(_MOST_HALVINGS):
            moved, threshold = point.sub(gradient, alpha=length), length * strengths
            moved -= moved.clamp(-threshold, threshold)
            value, new_gradient = penalised(moved)
            if value <= max(recent):
                break
            length /= 2
        else:
            break
        move = moved - point
        curvature = _dot(move, new_gradient - gradient)
        point, gradient = moved, new_gradient
        if float(move.abs().max()) < tolerance * length or curvature <= 0 or stop():
            break
        recent.append(value)
        length = _dot(move, move) / curvature
    return point


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.reshape(-1), second.reshape(-1)))
