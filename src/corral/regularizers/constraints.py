"""Bounds on the size of weights (section 7.2)."""

from torch import Tensor

from corral.core import Projection, per_member
from corral.core.losses import widen
from corral.core.selectors import WeightSite


class MaxNorm(Projection):
    """After each step, shortens each unit's incoming weights to an L2 norm of at most the strength.

    Srivastava et al., "Dropout", 2014.
    """

    rank = 10

    def project(self, weight: Tensor, strength: Tensor, site: WeightSite) -> Tensor:
        norms = site.sum_per_unit(widen(weight).square()).sqrt_()
        return weight.mul_((per_member(strength, weight) / norms).clamp_(max=1))
