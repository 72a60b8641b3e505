"""Multiplicative noise (section 7.12)."""

from torch import Tensor

from corral.core import ActivationTransform, Noise, per_member


class Dropout(ActivationTransform):
    """Zeroes each activation with probability p, and scales the rest by 1 / (1 − p).

    Srivastava et al., "Dropout", 2014.
    """

    allowed = "[0, 1)"
    rank = 80

    def apply(self, activation: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        keep = noise.keep_mask(activation.shape, strength, activation.dtype)
        return activation * keep.mul_(per_member((1 / (1 - strength)).to(keep.dtype), keep))
