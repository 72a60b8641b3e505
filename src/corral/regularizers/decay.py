"""Shrinking weights in proportion to their size (section 7.1.1)."""

import torch
from torch import Tensor

from corral.core import LossTerm, OnWeights, Update, View, member_sum, per_member
from corral.core.losses import widen
from corral.core.steps import Step


class L2(OnWeights, LossTerm):
    """Adds ½α‖w‖² to the loss, as the ``weight_decay`` of SGD and Adam does.

    Example:
        >>> corral.L2(1e-3, on=nn.Linear)
        corral.L2(0.001, on=nn.Linear)
    """

    rank = 10
    decays = True

    def term(self, view: View, strength: Tensor) -> Tensor:
        squares = [member_sum(widen(weight).square()) for weight in view.weights.values()]
        return strength / 2 * torch.stack(squares).sum(0)


class WeightDecay(Update):
    """Multiplies weights by 1 − lr·α at each step, outside the optimizer's statistics, as AdamW does.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """

    rank = 10
    decays = True
    before_step = True

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        return weight.mul_(1 - step.rate * per_member(strength, weight))
