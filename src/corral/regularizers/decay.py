"""Shrinking weights in proportion to their size (section 7.1.1)."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from corral.core import LossTerm, Step, Update, View, member_sum, per_member
from corral.core.precision import widen
from corral.regularizers.anchors import Anchor, Anchored


@dataclass(frozen=True)
class L2(Anchored, LossTerm):
    """Adds ½α‖w − w₀‖² to the loss. With w₀ = 0 this is the ``weight_decay`` of SGD and Adam.

    Args:
        anchor: w₀. ``"initial"`` for the weights as they are when the objective is built, or a module
            or ``state_dict`` with the same names. It is copied, and never moves.

    Li et al., "Explicit inductive bias for transfer learning with convolutional networks", 2018.

    Example:
        >>> corral.L2(1e-3, anchor="initial", on=nn.Linear)
        corral.L2(0.001, on=nn.Linear, anchor='initial')
    """

    anchor: Anchor = None

    rank = 10
    decays = True

    def term(self, view: View, strength: Tensor) -> Tensor:
        return strength * half_squares(self.offset(w, site, view.state) for site, w in view.weights.items())


@dataclass(frozen=True)
class WeightDecay(Anchored, Update):
    """Multiplies weights by 1 − lr·α at each step, outside the optimizer's statistics, as AdamW does.

    Args:
        anchor: Decay w − w₀ instead, for a w₀ as in ``L2``. Over a run that shrinks it by about
            exp(−α·Σlr), so at the small rates of fine-tuning α must be large to matter.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """

    rank = 10
    decays = True
    before_step = True
    elementwise = True

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        return weight.mul_(1 - step.rate * per_member(strength, weight))


def half_squares(weights: Iterable[Tensor]) -> Tensor:
    """``[K]``: ½‖w‖² over all of ``weights``."""
    return torch.stack([member_sum(wide * wide) for wide in map(widen, weights)]).sum(0) / 2
