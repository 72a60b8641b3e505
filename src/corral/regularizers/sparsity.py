"""Sparse representations (section 7.10)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from corral.core import ActivationTransform, LossTerm, Noise, OnActivations, View, member_sum, per_member
from corral.core.layout import Layout
from corral.core.precision import full_precision, widen
from corral.core.selectors import ActivationSite
from corral.errors import CorralError


class OnHiddenUnits(OnActivations):
    """In a transformer, acts by default on the feed-forward layers' hidden units, which can be sparse."""

    def traced_sites(self, layout: Layout) -> list[ActivationSite]:
        return layout.feed_forward or layout.hidden


@dataclass(frozen=True)
class SparseActivations(OnHiddenUnits, LossTerm):
    """Adds α·Ω(h), summed over units and averaged over examples, before any noise is put on h.

    A network can dodge it by shrinking h and growing the next layer, so decay or bound that layer.

    Args:
        penalty: ``"l1"`` is Σ|h|. ``"student_t"`` is Σ log(1 + h²/scale²). ``"kl"`` is
            Σ KL(target ‖ the unit's mean over the batch), for activations between 0 and 1.

    Olshausen and Field, "Emergence of simple-cell receptive field properties", 1996.
    """

    penalty: Literal["l1", "student_t", "kl"] = "l1"
    scale: float = 1.0
    target: float = 0.05

    rank = 30

    def check(self) -> None:
        self.require_choice("penalty", ("l1", "student_t", "kl"))
        self.require_within("scale", "(0, inf)")
        self.require_within("target", "(0, 1)")

    def term(self, view: View, strength: Tensor) -> Tensor:
        return strength * sum(self._penalty(view, widen(activation)) for activation in view.activations)

    def _penalty(self, view: View, activation: Tensor) -> Tensor:
        if self.penalty == "l1":
            return view.mean(activation.abs())
        if self.penalty == "student_t":
            return view.mean((activation / self.scale).square().log1p())
        if view.is_first_call and ((activation < 0) | (activation > 1)).any():
            raise CorralError(
                f"{self!r} needs activations between 0 and 1, but they run from {activation.min():.3g} to "
                f"{activation.max():.3g}. Use on=nn.Sigmoid, or penalty='l1'."
            )
        shares = view.shares(activation).expand(*activation.shape[:-1], 1)
        totals = shares.sum(1)
        means = ((activation * shares).sum(1) / totals.clamp_min(1e-30)).clamp(1e-6, 1 - 1e-6)
        target, rest = self.target, 1 - self.target
        return member_sum(
            (target * (target / means).log() + rest * (rest / (1 - means)).log()) * (totals > 0)
        )


@dataclass(frozen=True)
class TopK(OnHiddenUnits, ActivationTransform):
    """Keeps the k activations of largest magnitude along an axis, and zeroes the rest.

    Like every regularizer it is off in eval mode. For codes that are sparse there too, call ``top_k``.

    Args:
        axis: The axis of the units; 1 for the channels of a convolution.

    Makhzani and Frey, "k-sparse autoencoders", 2014.
    """

    axis: int = -1

    off = math.inf
    allowed = "[1, inf]"
    rank = 20

    def check(self) -> None:
        self.require_within("axis", "(-inf, inf)", whole=True)

    def apply(self, activation: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        if not -activation.ndim < self.axis < activation.ndim - 1:
            raise CorralError(
                f"{self!r} needs that axis, but the activation is {list(activation.shape[1:])}."
            )
        axis = self.axis + 1 if self.axis >= 0 else self.axis + activation.ndim  # past the member axis
        # The largest k comes from the description, as reading it off the tensor would stall the device.
        most = max(math.inf if callable(each) else each for each in self.member_strengths)
        count = int(min(most, activation.shape[axis]))
        alike = isinstance(self.strength, float)
        order = activation.detach().abs().topk(count, axis, sorted=not alike).indices
        kept = activation.gather(axis, order)
        if not alike:
            places = torch.arange(1, count + 1, device=order.device).view(-1, *[1] * (order.ndim - axis - 1))
            kept = kept * (places <= per_member(strength, kept))
        return torch.zeros_like(activation).scatter_(axis, order, kept)


def top_k(values: Tensor, k: int, axis: int = -1) -> Tensor:
    """``TopK`` as a function, for use inside a model.

    Example:
        >>> corral.top_k(torch.tensor([[1.0, -3.0, 2.0]]), 2)
        tensor([[ 0., -3.,  2.]])
    """
    return TopK(k, axis).apply(
        values[None], values.new_full((1,), k, dtype=torch.float32), Noise(values.device)
    )[0]


def orthogonal_matching_pursuit(x: Tensor, dictionary: Tensor, k: int) -> Tensor:
    """OMP-k: codes h with at most k non-zeros for which ``h @ dictionary.T`` is close to ``x``.

    k times, it adds the atom that is best correlated with the residual, then refits all those chosen.

    Args:
        x: ``[..., features]``, all coded at once.
        dictionary: ``[features, atoms]``. Atoms need not have unit length.

    Pati et al., "Orthogonal matching pursuit", 1993.
    """
    if dictionary.ndim != 2 or x.shape[-1:] != dictionary.shape[:1] or not 1 <= k <= dictionary.shape[1]:
        raise CorralError(
            f"Expected x [..., features], a dictionary [features, atoms] and 1 <= k <= atoms, but got "
            f"{list(x.shape)}, {list(dictionary.shape)} and k={k}. Atoms are the dictionary's columns."
        )
    signals = widen(x).reshape(-1, x.shape[-1])
    lengths = dictionary.to(signals).norm(dim=0).clamp_min(1e-30)
    atoms = (dictionary.to(signals) / lengths).T
    floor = 32 * torch.finfo(signals.dtype).eps * signals.norm(dim=1, keepdim=True)
    chosen = signals.new_empty((len(signals), 0), dtype=torch.long)
    used, residuals = chosen.bool(), signals
    with full_precision(x.device):
        for _ in range(k):
            best, atom = (residuals @ atoms.T).abs().scatter(1, chosen, -1.0).max(1, keepdim=True)
            # Once a signal is explained, further atoms would make its system singular: they get 0.
            chosen, used = torch.cat([chosen, atom], 1), torch.cat([used, best > floor], 1)
            basis = atoms[chosen] * used[..., None]
            gram = basis @ basis.mT + (~used).to(basis.dtype).diag_embed()
            coefficients = torch.linalg.solve_ex(gram, basis @ signals[..., None]).result
            residuals = signals - (coefficients.mT @ basis)[:, 0]
    codes = signals.new_zeros(len(signals), len(atoms)).scatter(1, chosen, coefficients[..., 0])
    return (codes / lengths).view(*x.shape[:-1], -1)
