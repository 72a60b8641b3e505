"""How far an optimizer moves each coordinate for a unit of gradient."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from corral.core.selectors import WeightSite
from corral.errors import CorralError


@runtime_checkable
class StepSource(Protocol):
    """Reports an optimizer's steps. Values broadcast against the parameter."""

    def learning_rate(self, parameter: Tensor) -> Tensor | float: ...

    def step_size(self, parameter: Tensor) -> Tensor | float: ...

    def moves(self, parameter: Tensor) -> bool:
        """Whether this step changes ``parameter``."""
        ...


@dataclass(frozen=True)
class Step:
    """One optimizer step on one weight, as an ``Update`` sees it."""

    site: WeightSite
    source: StepSource

    @property
    def rate(self) -> Tensor | float:
        """The learning rate."""
        return self.source.learning_rate(self.site.parameter)

    @property
    def size(self) -> Tensor | float:
        """The effective step: lr / (1 − momentum) under SGD, lr / (√v̂ + ε) under Adam."""
        return self.source.step_size(self.site.parameter)


class TorchSteps:
    """Reads the steps of a ``torch.optim`` optimizer from its groups and state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._group_of = {
            id(parameter): index
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }

    def group(self, parameter: Tensor) -> dict[str, Any] | None:
        """The parameter group that holds ``parameter``, if any does."""
        index = self._group_of.get(id(parameter))
        return None if index is None else self.optimizer.param_groups[index]

    def moves(self, parameter: Tensor) -> bool:
        return parameter.grad is not None and id(parameter) in self._group_of

    def learning_rate(self, parameter: Tensor) -> Tensor | float:
        return self.optimizer.param_groups[self._group_of[id(parameter)]]["lr"]

    def step_size(self, parameter: Tensor) -> Tensor | float:
        group, state = (
            self.optimizer.param_groups[self._group_of[id(parameter)]],
            self.optimizer.state[parameter],
        )
        rate = group["lr"]
        if isinstance(self.optimizer, torch.optim.SGD):
            return rate * (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else rate
        if isinstance(self.optimizer, torch.optim.Adam):
            second_moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
            steps = state["step"].to(torch.promote_types(second_moment.dtype, torch.float32))
            return adam_step_size(rate, second_moment, group["betas"][1] ** steps, group["eps"])
        raise self.unknown_step_size()

    def knows_step_size(self) -> bool:
        return isinstance(self.optimizer, torch.optim.SGD | torch.optim.Adam)

    def unknown_step_size(self) -> CorralError:
        return CorralError(
            f"A proximal step needs the optimizer's step for each coordinate, which is known for SGD, Adam "
            f"and AdamW, not {type(self.optimizer).__name__}. Pass proximal=False for a plain penalty."
        )


def adam_step_size(
    rate: Tensor | float, second_moment: Tensor, bias: Tensor | float, epsilon: float
) -> Tensor:
    """lr / (√v̂ + ε), where v̂ = v / (1 − bias) and ``bias`` is β₂ to the power of the step."""
    return (second_moment / (1 - bias)).sqrt_().add_(epsilon).reciprocal_().mul_(rate)
