"""Multiplicative noise (section 7.12)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from corral.core import ActivationTransform, LossTerm, Noise, View, WeightTransform, per_member
from corral.core.trees import tensors
from corral.errors import CorralError
from corral.regularizers.anchors import Anchored
from corral.regularizers.pixels import is_channels_last


@dataclass(frozen=True)
class Dropout(ActivationTransform):
    """Zeroes each activation with probability p, and scales the rest by 1 / (1 − p).

    By default it acts on the input of each hidden linear layer. In a transformer it acts on the output of
    each residual branch but the last attention, and before the head's last layer.

    Args:
        shared: The axes of the activation along which one mask is repeated; the batch is axis 0.
            ``1`` on ``[batch, time, units]`` gives one mask a sequence. ``"spatial"`` drops whole
            channels. ``"example"`` drops everything, which on a residual branch is stochastic depth.
        gaussian: Multiply by N(1, p / (1 − p)) instead, which has the same mean and variance.

    Srivastava et al., "Dropout", 2014.

    Example:
        >>> corral.Dropout(0.1, on=nn.Conv2d, shared="spatial")
        corral.Dropout(0.1, on=nn.Conv2d, shared='spatial')
    """

    shared: int | Sequence[int] | Literal["spatial", "example"] = ()
    gaussian: bool = False

    allowed = "[0, 1)"
    rank = 80

    def check(self) -> None:
        axes = self.shared if isinstance(self.shared, tuple) else (self.shared,)
        if self.shared not in ("spatial", "example") and not all(type(axis) is int for axis in axes):
            raise CorralError(f"shared must be axes, 'spatial' or 'example', but got {self.shared!r}.")

    def apply(self, activation: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        if self.shared != ():
            return activation * self._mask(self._shape(activation), activation, strength, noise)
        if is_channels_last(activation):  # a mask in another layout would be read out of order
            shape = activation.movedim(2, -1).shape
            return activation * self._mask(shape, activation, strength, noise).movedim(-1, 2)
        return activation * self._mask(activation.shape, activation, strength, noise)

    def _mask(self, shape: Sequence[int], like: Tensor, drop: Tensor, noise: Noise) -> Tensor:
        if not self.gaussian:
            return scaled_mask(shape, like, drop, noise)
        deviation = per_member((drop / (1 - drop)).sqrt().to(like.dtype), like)
        return noise.normal(shape, like.dtype).mul_(deviation).add_(1)

    def _shape(self, activation: Tensor) -> list[int]:
        members, *sizes = activation.shape
        if isinstance(self.shared, str):
            axes: Sequence[int] = range(2 if self.shared == "spatial" else 1, len(sizes))
        else:
            axes = (self.shared,) if isinstance(self.shared, int) else self.shared
        for axis in axes:
            if not -len(sizes) <= axis < len(sizes):
                raise CorralError(f"{self!r} shares axis {axis}, but the activation has shape {sizes}.")
            sizes[axis] = 1
        return [members, *sizes]


@dataclass(frozen=True)
class DropConnect(Anchored, WeightTransform):
    """Zeroes each weight with probability p, and scales the rest. One mask serves a batch.

    On a recurrent layer, ``on="*weight_hh*"`` gives the weight-dropped LSTM of Merity et al., 2017.

    Args:
        anchor: Drop entries of w − w₀ instead, for a w₀ as in ``L2``. That is the Mixout of Lee et al., 2020.

    Wan et al., "Regularization of neural networks using DropConnect", 2013.
    """

    allowed = "[0, 1)"
    rank = 80

    def perturb(self, weight: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        return weight * scaled_mask(weight.shape, weight, strength, noise)


class RDrop(LossTerm):
    """Adds α·½[KL(p ‖ q) + KL(q ‖ p)] between the predictions under two dropout masks.

    For regression it is the squared difference. The masks are those of the recipe and of the model.

    Liang et al., "R-Drop: regularized dropout for neural networks", 2021.
    """

    rank = 40

    def term(self, view: View, strength: Tensor) -> Tensor:
        second = view.forward(fresh=True)
        if (
            view.is_first_call
            and not view.has_noise
            and all(map(Tensor.equal, tensors(view.output), tensors(second)))
        ):
            raise CorralError(f"{self!r} compares two noisy passes, but the model has no noise. Add Dropout.")
        return strength / 2 * (view.divergence(view.output, second) + view.divergence(second, view.output))


def scaled_mask(shape: Sequence[int], like: Tensor, drop: Tensor, noise: Noise) -> Tensor:
    """0 with probability ``drop`` and 1 / (1 − drop) otherwise."""
    # Multiplying 0 or 1 by the factor's bits gives the same as in half precision, four times as fast.
    work = torch.int16 if like.element_size() == 2 else like.dtype
    keep, factor = noise.keep_mask(shape, drop, work), (1 - drop).reciprocal_().to(like.dtype)
    return keep.mul_(per_member(factor.view(work), keep)).view(like.dtype)
