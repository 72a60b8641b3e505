"""A pretrained model that is loaded once, and copied for each trial without its frozen weights."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from corral.errors import CorralError


@dataclass(frozen=True, eq=False)
class Template:
    """The model as the user's factory gave it.

    Attributes:
        new: The names of the parameters that are not pretrained, such as a head's or an adapter's.
        looks_untrained: Whether it may come from a factory that seeds itself, and not be pretrained at all.
    """

    model: nn.Module
    new: frozenset[str]
    looks_untrained: bool = False

    @cached_property
    def tunable(self) -> frozenset[str]:
        """The pretrained parameters that the user lets train. With adapters there are none."""
        trainable = {name for name, weight in self.model.named_parameters() if weight.requires_grad}
        return frozenset(trainable - self.new)

    def __call__(self, frozen: Collection[str] = ()) -> nn.Module:
        """A copy in which ``frozen`` are frozen too. Frozen weights share the template's memory."""
        shared: dict[int, nn.Parameter] = {}
        for name, weight in self.model.named_parameters():
            if type(weight) is nn.Parameter and (name in frozen or not weight.requires_grad):
                # A parameter of its own, so that moving the copy to another device leaves the template.
                shared[id(weight)] = nn.Parameter(weight.data, requires_grad=False)
            elif not weight.requires_grad:
                shared[id(weight)] = weight  # a quantized weight carries more than its values
        try:
            model = copy.deepcopy(self.model, shared)
        except (RuntimeError, TypeError) as error:
            raise CorralError(
                f"A pretrained model is copied for each trial, but copy.deepcopy fails on this one: {error}. "
                f"Remove what cannot be copied, or pass pretrained=False."
            ) from error
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)
        return model
