"""Copies of the state that training changes."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from corral.errors import CorralError

if TYPE_CHECKING:
    from corral.core.objective import Objective


def trainable_state(model: nn.Module, device: torch.device | str | None = "cpu") -> dict[str, Any]:
    """A copy of ``model.state_dict()`` without the frozen weights. Tied weights share one copy.

    Args:
        device: Where to keep the copy; ``None`` leaves each tensor on its own device.
    """
    frozen = {id(weight) for weight in model.parameters() if not weight.requires_grad}
    copies: dict[int, Tensor] = {}
    state = {}
    for name, values in model.state_dict(keep_vars=True).items():
        if not isinstance(values, Tensor):
            state[name] = copy.deepcopy(values)
        elif id(values) not in frozen:
            if id(values) not in copies:
                copies[id(values)] = values.detach().to(device or values.device, copy=True)
            state[name] = copies[id(values)]
    return state


def load_trainable_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Put ``state`` into the model, and leave what it does not name as it is."""
    # The rest is not loaded onto itself, which would turn weights that are mapped from a file into memory.
    if unknown := model.load_state_dict(state, strict=False).unexpected_keys:
        raise CorralError(f"The state must come from a model of this form, but this one lacks {unknown[0]}.")
    torch.clear_autocast_cache()  # or an enclosing autocast would keep using the old weights


def keep_average(objective: "Objective") -> None:
    """Leave the averaged weights in the model, if the recipe has any."""
    if objective.average is not None:
        with objective.averaged() as model:
            state = trainable_state(model)
        load_trainable_state(model, state)
