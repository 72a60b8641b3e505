"""Bounds on the size of weights (section 7.2)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from corral.core import LossTerm, OnWeights, Projection, State, View, WeightSite, per_member
from corral.core.precision import full_precision, widen
from corral.regularizers.anchors import Anchored
from corral.regularizers.decay import half_squares
from corral.regularizers.lasso import soft_threshold


@dataclass(frozen=True)
class MaxNorm(Anchored, Projection):
    """After each step, shortens each unit's incoming weights to an L2 norm of at most the strength.

    A unit is a row of a ``Linear`` or an ``Embedding``, or an output channel of a convolution,
    transposed or not.

    Args:
        anchor: Bound each unit's distance from w₀ instead, for a w₀ as in ``L2``.

    Srivastava et al., "Dropout", 2014.
    """

    rank = 10

    def project(self, weight: Tensor, strength: Tensor, site: WeightSite) -> Tensor:
        norms = site.sum_per_unit(widen(weight).square()).sqrt_()
        return weight.mul_((per_member(strength, weight) / norms).clamp_(max=1))


@dataclass(frozen=True)
class NormBall(Anchored, Projection):
    """After each step, moves each weight tensor to the nearest point whose norm is at most the strength.

    Args:
        norm: ``"l2"`` rescales. ``"l1"`` soft-thresholds, which gives exact zeros. ``"spectral"``
            clips the singular values, of a convolution's kernel as a matrix with one row a filter.
        anchor: The ball's centre, as for ``L2``. By default it is zero.

    Duchi et al., "Efficient projections onto the l1-ball for learning in high dimensions", 2008.
    """

    norm: Literal["l1", "l2", "spectral"] = "l2"

    rank = 20

    def check(self) -> None:
        super().check()
        self.require_choice("norm", ("l1", "l2", "spectral"))

    def project(self, weight: Tensor, strength: Tensor, site: WeightSite) -> Tensor:
        flat, radius = widen(weight).reshape(len(weight), -1), strength[:, None]
        if self.norm == "l2":
            return weight.mul_(per_member((radius / flat.norm(dim=1, keepdim=True)).clamp_(max=1), weight))
        if self.norm == "l1":
            sums = flat.abs().sort(descending=True).values.cumsum(1)
            counts = torch.arange(1, flat.shape[1] + 1, device=flat.device)
            return soft_threshold(weight, per_member(((sums - radius) / counts).amax(1).clamp_min(0), weight))
        matrices = site.unit_rows(widen(weight))
        with full_precision(weight.device):
            # One diverged member must not make the decomposition fail for all.
            left, values, right = torch.linalg.svd(matrices.nan_to_num(0, 0, 0), full_matrices=False)
            excess = (left * (values - radius).clamp_min(0)[:, None]) @ right
        return weight.sub_(site.from_unit_rows(excess, weight).to(weight.dtype))


@dataclass(frozen=True)
class NormBudget(OnWeights, LossTerm):
    """Keeps Ω = ½‖w‖², over all its weights, within a budget k by finding the L2 strength α that does.

    It adds αΩ to the loss, and after each step α ← max(0, α + rate·min(Ω/k − 1, 1)). Read α from
    ``objective.state["NormBudget"].multiplier``, which has one entry a member.

    Args:
        rate: The most that α moves in one step.
    """

    rate: float = 1e-3

    off = math.inf
    allowed = "(0, inf]"
    rank = 15
    decays = True

    def check(self) -> None:
        self.require_within("rate", "(0, inf)")

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State:
        return State(multiplier=widen(next(iter(weights.values())).new_zeros(members)))

    def term(self, view: View, strength: Tensor) -> Tensor:
        # A copy, as DDP overwrites buffers before a later call, while this graph may still be wanted.
        return view.state.multiplier.clone() * half_squares(view.weights.values())

    def advance(self, state: Any, weights: dict[WeightSite, Tensor], strength: Tensor) -> None:
        excess = (half_squares(weights.values()) / strength - 1).clamp_(max=1)
        state.multiplier.add_(excess, alpha=self.rate).clamp_(min=0)
