"""Penalties that set weights to exactly zero (section 7.1.2)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from corral.core import LossTerm, Step, Update, View, WeightSite, member_sum, per_member
from corral.core.precision import widen
from corral.core.regularizer import Kind

_NEWTON_STEPS = 4
_SETTLED = 3e-3  # after so small a relative change, the error in a weight is about its cube
_TINY = 1e-18


@dataclass(frozen=True)
class SparsePenalty(Update, LossTerm):
    """A penalty with a corner at zero: a proximal update, or else a plain term of the loss."""

    proximal: bool = True

    needs_step_size = True

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        return Kind.UPDATE if self.proximal else Kind.LOSS_TERM

    def check(self) -> None:
        self.require_choice("proximal", (True, False))

    def magnitudes(self, weight: Tensor, site: WeightSite) -> Tensor:
        """Values whose sum is the penalty on ``weight``."""
        raise NotImplementedError

    def term(self, view: View, strength: Tensor) -> Tensor:
        sums = [member_sum(self.magnitudes(weight, site)) for site, weight in view.weights.items()]
        return strength * torch.stack(sums).sum(0)


class L1(SparsePenalty):
    """Penalises α‖w‖₁. After each step, w ← sign(w)·max(|w| − α·step, 0).

    The step is the optimizer's own for each coordinate, so the penalised optimum is reached under
    SGD, momentum, Adam, RMSprop and Adagrad alike.

    Args:
        proximal: If false, add the penalty to the loss instead. That suits any optimizer, but
            weights then hover around zero rather than reach it.

    Tibshirani, "Regression shrinkage and selection via the lasso", 1996.
    """

    rank = 20

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        return soft_threshold(weight, per_member(strength, weight) * step.size)

    def magnitudes(self, weight: Tensor, site: WeightSite) -> Tensor:
        return weight.abs()


@dataclass(frozen=True)
class GroupLasso(SparsePenalty):
    """Penalises α·Σ‖w_g‖₂ over groups g, so that whole groups become exactly zero.

    Args:
        over: A group is the weights into one of the ``"units"``, or out of one of the ``"inputs"``.
        proximal: As for ``L1``.

    Yuan and Lin, "Model selection and estimation in regression with grouped variables", 2006.
    """

    over: Literal["units", "inputs"] = "units"

    rank = 30

    def check(self) -> None:
        super().check()
        self.require_choice("over", ("units", "inputs"))

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        """With a threshold t for each coordinate, w ← w·r/(r + t), where r is the group's new norm.

        That norm solves ‖w/(r + t)‖ = 1. Newton's method on the reciprocal is exact in one step
        where t is uniform, and approaches from below elsewhere.
        """
        group_sum, wide, size = self._group_sum(step.site), widen(weight), step.size
        thresholds = per_member(strength, weight) * size
        norms = group_sum(wide.square()).sqrt_()
        uniform = not isinstance(size, Tensor) or size.shape[-1:] != weight.shape[-1:]
        unsettled = None
        for _ in range(1 if uniform else _NEWTON_STEPS):
            divisors = norms.clamp_min(_TINY) + thresholds
            squares = (wide / divisors).square_()
            total = group_sum(squares)
            reach = (total / group_sum(squares.div_(divisors))).nan_to_num_(0, 0)
            moved = norms.addcmul(total.sqrt_().sub_(1), reach).relu_()
            before, norms = norms, moved if unsettled is None else moved.where(unsettled, norms)
            unsettled = (norms - before).abs_() > _SETTLED * norms
            if norms.is_cpu and not unsettled.any():
                break
        divisors = norms.clamp_min(_TINY) + thresholds
        return weight.mul_(torch.div(norms, divisors, out=divisors))

    def magnitudes(self, weight: Tensor, site: WeightSite) -> Tensor:
        squares = widen(weight).square()
        return squares * self._group_sum(site)(squares).clamp_min(_TINY).rsqrt()

    def _group_sum(self, site: WeightSite) -> Callable[[Tensor], Tensor]:
        return site.sum_per_unit if self.over == "units" else site.sum_per_input


def soft_threshold(weight: Tensor, threshold: Tensor) -> Tensor:
    """Move ``weight`` towards zero by ``threshold``, in place, stopping there."""
    threshold = threshold.to(weight.dtype)
    return weight.sub_(weight.clamp(-threshold, threshold))
