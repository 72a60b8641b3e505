"""Preferring flat minima (section 7.5)."""

from dataclasses import dataclass

from torch import Tensor

from corral.core import LossTerm, OnWeights, View, per_member
from corral.regularizers.decay import half_squares


@dataclass(frozen=True)
class SharpnessAware(OnWeights, LossTerm):
    """Takes the gradient at w + ρ·∇L/‖∇L‖, the worst weights within the radius ρ to first order.

    It costs a second pass, and needs no special optimizer. Under accumulation or DDP each
    micro-batch finds its own direction.

    Args:
        weight: The share of the data loss that is taken there.

    Foret et al., "Sharpness-aware minimization for efficiently improving generalization", 2021.
    """

    weight: float = 1.0

    rank = 70
    takes_gradients = True
    swaps_weights = True

    def check(self) -> None:
        self.require_within("weight", "(0, 1]")

    @property
    def replaces(self) -> float:
        return self.weight

    def term(self, view: View, strength: Tensor) -> Tensor:
        weights = view.weights
        found = view.data_gradients([site.parameter for site in weights])
        gradients = [site.with_members(each) for site, each in zip(weights, found, strict=True)]
        length = strength / (2 * half_squares(gradients)).sqrt().clamp_min(1e-12)
        shifted = {
            site: weight + (gradient * per_member(length, gradient)).to(weight.dtype)
            for (site, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        del found, gradients  # not needed through the second pass
        return self.weight * view.loss(view.forward(weights=shifted))
