"""Layers with a member axis, for the built-in populations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from corral.core import Noise


class StackedLinear(nn.Linear):
    """One ``nn.Linear`` for each member, as a batched product: ``[K, B, in] -> [K, B, out]``."""

    def __init__(
        self, members: int, in_features: int, out_features: int, noise: Noise, gain: float = 1.0
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        bound = gain * max(in_features, 1) ** -0.5
        # Laid out as [in, out], the layout in which the gradient arrives, to save a copy at each step.
        self.weight = nn.Parameter(_uniform(noise, (members, in_features, out_features), bound).mT)
        self.bias = nn.Parameter(_uniform(noise, (members, out_features), bound))

    def forward(self, input: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], input, self.weight.mT)


class InputLayer(StackedLinear):
    """A ``StackedLinear`` on ``input * scale`` and ``more`` side by side, which it never joins.

    The scale goes into the weights, so ``input`` needs no gradient, and with a member axis of 1 it
    is shared by all the members.
    """

    def forward(self, input: Tensor, scale: Tensor, more: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        first, *others = self.weight.mT.split([each.shape[2] for each in (input, *more)], 1)
        if input.shape[1] < self.out_features:  # so few rows are quicker to scale than the weights
            input = input * scale[:, None]
        else:
            input, first = input.expand(len(scale), -1, -1), first * scale[..., None]
        output = torch.baddbmm(self.bias[:, None], input, first)
        for values, weight in zip(more, others, strict=True):
            output = torch.baddbmm(output, values, weight)
        return output


def _uniform(noise: Noise, shape: Sequence[int], bound: float) -> Tensor:
    return noise.uniform(shape).mul_(2).sub_(1).mul_(bound)
