"""Penalties that set weights to exactly zero (section 7.1.2)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from corral.core import LossTerm, Update, View, member_sum, per_member
from corral.core.regularizer import Kind
from corral.core.steps import Step


@dataclass(frozen=True)
class L1(Update, LossTerm):
    """Penalises α‖w‖₁. After each step, w ← sign(w)·max(|w| − α·step, 0).

    Args:
        proximal: If false, add the penalty to the loss instead. That suits any optimizer, but
            weights then hover around zero rather than reach it.
    """

    proximal: bool = True

    rank = 20
    needs_step_size = True

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        return Kind.UPDATE if self.proximal else Kind.LOSS_TERM

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        threshold = (per_member(strength, weight) * step.size).to(weight.dtype)
        return weight.sub_(weight.clamp(-threshold, threshold))

    def term(self, view: View, strength: Tensor) -> Tensor:
        return strength * torch.stack([member_sum(weight.abs()) for weight in view.weights.values()]).sum(0)
