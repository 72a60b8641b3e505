"""Muon for the filters of an ordinary convolutional network."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from corral.training.optimizer import NEWTON_SCHULZ

_NEWTON_SCHULZ_STEPS = 3


class FilterMuon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized for each bank of filters and normalised for every other tensor.

    ``torch.optim.Muon`` takes matrices only, and leaves the rest to a second optimizer.

    Args:
        other_share: The root mean square step of the other tensors, as a share of ``lr``.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float = 0.75, other_share: float = 0.1
    ) -> None:
        parameters = list(parameters)
        groups: list[dict[str, Any]] = [
            {"params": [each for each in parameters if each.ndim == 4]},
            {"params": [each for each in parameters if each.ndim != 4], "lr": lr * other_share},
        ]
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                if not state:
                    state["mean"] = torch.zeros_like(parameter)
                state["mean"].lerp_(parameter.grad, 1 - group["momentum"])
                direction = parameter.grad.lerp(state["mean"], group["momentum"])
                parameter.sub_(_unit_step(direction), alpha=group["lr"])


def _unit_step(direction: Tensor) -> Tensor:
    if direction.ndim != 4:
        return direction / (direction.square().mean().sqrt() + 1e-12)
    filters = direction.movedim(1, -1)  # contiguous for channels-last weights
    return _orthogonalized(filters.reshape(len(filters), -1)).reshape(filters.shape).movedim(-1, 1)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Newton–Schulz iteration on the Gram matrix, which halves the work for one as wide as a filter bank."""
    a, b, c = NEWTON_SCHULZ
    gram = matrix @ matrix.T
    square_norm = gram.trace() + 1e-24
    gram, factors = gram / square_norm, []
    for remaining in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factors.append(torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal().add_(a)
        if remaining:
            gram = factors[-1] @ gram @ factors[-1]
    return (reduce(torch.mm, reversed(factors)) * square_norm.rsqrt()) @ matrix
