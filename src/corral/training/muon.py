"""Muon for the filters of an ordinary convolutional network."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from corral.training.optimizer import orthogonalize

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
    matrix = filters.reshape(1, len(filters), -1)
    return orthogonalize(matrix, _NEWTON_SCHULZ_STEPS).reshape(filters.shape).movedim(-1, 1)
