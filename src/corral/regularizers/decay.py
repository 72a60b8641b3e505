"""Shrinking weights in proportion to their size (section 7.1.1)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from corral.core import LossTerm, OnWeights, State, Step, Update, View, WeightSite, member_sum, per_member
from corral.core.precision import widen
from corral.errors import CorralError


@dataclass(frozen=True)
class L2(OnWeights, LossTerm):
    """Adds ½α‖w − w₀‖² to the loss. With w₀ = 0 this is the ``weight_decay`` of SGD and Adam.

    Args:
        anchor: w₀. ``"initial"`` for the weights as they are when the objective is built, or a module
            or ``state_dict`` with the same names. It is copied, and never moves.

    Li et al., "Explicit inductive bias for transfer learning with convolutional networks", 2018.

    Example:
        >>> corral.L2(1e-3, anchor="initial", on=nn.Linear)
        corral.L2(0.001, on=nn.Linear, anchor='initial')
    """

    anchor: Literal["initial"] | nn.Module | Mapping[str, Tensor] | None = None

    rank = 10
    decays = True

    def check(self) -> None:
        if not isinstance(self.anchor, nn.Module | Mapping | None) and not _is_initial(self.anchor):
            raise CorralError(
                f"anchor must be 'initial', a module or a state_dict, but got {type(self.anchor).__name__}."
            )

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State | None:
        if self.anchor is None:
            return None
        given = self.anchor.state_dict() if isinstance(self.anchor, nn.Module) else self.anchor
        anchors = {}
        for site, weight in weights.items():
            anchor = weight if isinstance(given, str) else given.get(site.name)
            if anchor is None or anchor.shape not in (weight.shape, weight.shape[1:]):
                raise CorralError(
                    f"The anchor needs {site.name!r} of shape {list(weight.shape[1:])}, but has "
                    f"{anchor if anchor is None else list(anchor.shape)}. Leave that weight out with on=."
                )
            anchors[site.key] = widen(anchor.detach()).to(weight.device, copy=True)
        return State(**anchors)

    def term(self, view: View, strength: Tensor) -> Tensor:
        if view.state is None:
            return strength * half_squares(view.weights.values())
        return strength * half_squares(w - getattr(view.state, site.key) for site, w in view.weights.items())


class WeightDecay(Update):
    """Multiplies weights by 1 − lr·α at each step, outside the optimizer's statistics, as AdamW does.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """

    rank = 10
    decays = True
    before_step = True

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        return weight.mul_(1 - step.rate * per_member(strength, weight))


def half_squares(weights: Iterable[Tensor]) -> Tensor:
    """``[K]``: ½‖w‖² over all of ``weights``."""
    return torch.stack([member_sum(wide * wide) for wide in map(widen, weights)]).sum(0) / 2


def _is_initial(anchor: object) -> bool:
    return isinstance(anchor, str) and anchor == "initial"
