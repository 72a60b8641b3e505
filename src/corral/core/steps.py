"""How far an optimizer moves each coordinate for a unit of gradient."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from corral.core.precision import widen
from corral.core.selectors import WeightSite
from corral.core.sharding import gathered, is_sharded
from corral.errors import CorralError


@runtime_checkable
class StepSource(Protocol):
    """Reports an optimizer's steps. Values broadcast against the parameter."""

    def learning_rate(self, parameter: Tensor) -> Tensor | float: ...

    def step_size(self, parameter: Tensor) -> Tensor | float: ...

    def moves(self, parameter: Tensor) -> bool:
        """Whether this step changes ``parameter``."""
        ...


class Step(NamedTuple):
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
        self._sizes: list[int] = []
        self.index_parameters()

    def index_parameters(self) -> None:
        """Find each parameter's group, again if the optimizer has gained some."""
        groups = self.optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) != self._sizes:
            self._sizes = sizes
            self._group_of = {id(p): index for index, group in enumerate(groups) for p in group["params"]}

    def group(self, parameter: Tensor) -> dict[str, Any] | None:
        """The parameter group that holds ``parameter``, if any does."""
        index = self._group_of.get(id(parameter))
        return None if index is None else self.optimizer.param_groups[index]

    def moves(self, parameter: Tensor) -> bool:
        return parameter.grad is not None and id(parameter) in self._group_of

    def learning_rate(self, parameter: Tensor) -> Tensor | float:
        return self.optimizer.param_groups[self._group_of[id(parameter)]]["lr"]

    def step_size(self, parameter: Tensor) -> Tensor | float:
        optimizer = self.optimizer
        group = optimizer.param_groups[self._group_of[id(parameter)]]
        rate = group["lr"]
        if isinstance(optimizer, torch.optim.SGD):
            return rate * (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else rate
        state = optimizer.state[parameter]
        if is_sharded(parameter):
            state = {name: gathered(values) for name, values in state.items() if name != "exp_avg"}
        if isinstance(optimizer, torch.optim.Adam):
            second_moment = widen(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
            bias = group["betas"][1] ** state["step"].to(second_moment.dtype)
            return adam_step_size(rate, second_moment, bias, group["eps"])
        if isinstance(optimizer, torch.optim.RMSprop):
            variance = state["square_avg"] - (state["grad_avg"].square() if group["centered"] else 0)
            return rate / (1 - group["momentum"]) / (variance.clamp_min(0).sqrt() + group["eps"])
        if isinstance(optimizer, torch.optim.Adagrad):
            return rate / (1 + (state["step"] - 1) * group["lr_decay"]) / (state["sum"].sqrt() + group["eps"])
        raise self.unknown_step_size()

    def knows_step_size(self) -> bool:
        known = (torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad)
        return isinstance(self.optimizer, known)

    def unknown_step_size(self) -> CorralError:
        return CorralError(
            f"A proximal step needs the optimizer's step for each coordinate, which is known for SGD, Adam, "
            f"AdamW, RMSprop and Adagrad, not {type(self.optimizer).__name__}. "
            f"Pass proximal=False for a plain penalty."
        )


def adam_step_size(
    rate: Tensor | float, second_moment: Tensor, bias: Tensor | float, epsilon: float
) -> Tensor:
    """lr / (√v̂ + ε), where v̂ = v / (1 − bias) and ``bias`` is β₂ to the power of the step."""
    correction = (1 - bias) ** 0.5
    return second_moment.sqrt().add_(epsilon * correction).reciprocal_().mul_(rate * correction)
