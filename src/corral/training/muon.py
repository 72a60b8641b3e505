"""Muon for the filters of an ordinary convolutional network."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from corral.training.optimizer import orthogonalize

_NEWTON_SCHULZ_STEPS = 3
_MOMENTUM = 0.85
_RELATIVE_STEP = 0.5  # the root mean square of a filter's step, as a share of the rate
_FEWEST_CHANNELS = 8
_MOST_FILTERS = 256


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
                direction = _nesterov(parameter, self.state[parameter], group["momentum"])
                parameter.sub_(_unit_step(direction), alpha=group["lr"])


class MuonAdam(torch.optim.Optimizer):
    """Muon for the filters of hidden convolutions, and Adam for the rest, at one of Adam's usual rates.

    The search takes it for a convolutional network that trains from scratch. Jordan et al., "Muon: an
    optimizer for hidden layers in neural networks", 2024.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
        >>> [len(group["params"]) for group in corral.MuonAdam(model.parameters(), 0.005).param_groups]
        [1, 3]
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float = 1e-3) -> None:
        parameters = list(parameters)
        filters = [each for each in parameters if suits_muon(each)]
        others = [each for each in parameters if not suits_muon(each)]
        super().__init__([{"params": filters}, {"params": others}], {"lr": lr})
        # It shares the group and the state, so that schedules and checkpoints reach it.
        self._adam = torch.optim.Adam([self.param_groups[1]], fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        filters, others = self.param_groups
        self._adam.param_groups, self._adam.state = [others], self.state
        self._adam.step()
        for parameter in (each for each in filters["params"] if each.grad is not None):
            direction = _nesterov(parameter, self.state[parameter], _MOMENTUM)
            size = _RELATIVE_STEP * max(len(parameter), parameter[0].numel()) ** 0.5
            parameter.sub_(_orthogonalized(direction), alpha=filters["lr"] * size)


def suits_muon(parameter: Tensor) -> bool:
    """A bank of filters that reads several channels, and is small enough to orthogonalize cheaply."""
    return parameter.ndim == 4 and parameter.shape[1] >= _FEWEST_CHANNELS and len(parameter) <= _MOST_FILTERS


def _nesterov(parameter: Any, state: dict[str, Tensor], momentum: float) -> Tensor:
    if not state:
        state["mean"] = torch.zeros_like(parameter)
    return parameter.grad.lerp(state["mean"].lerp_(parameter.grad, 1 - momentum), momentum)


def _unit_step(direction: Tensor) -> Tensor:
    if direction.ndim != 4:
        return direction / (direction.square().mean().sqrt() + 1e-12)
    return _orthogonalized(direction)


def _orthogonalized(direction: Tensor) -> Tensor:
    filters = direction.movedim(1, -1)  # contiguous for channels-last weights
    matrix = filters.reshape(1, len(filters), -1)
    return orthogonalize(matrix, _NEWTON_SCHULZ_STEPS).reshape(filters.shape).movedim(-1, 1)
