"""Measuring weights from an anchor, such as the pretrained weights, rather than from zero (section 7.9)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from torch import Tensor, nn

from corral.core import OnWeights, State, WeightSite
from corral.core.precision import widen
from corral.errors import CorralError

Anchor: TypeAlias = Literal["initial"] | nn.Module | Mapping[str, Tensor] | None


@dataclass(frozen=True)
class Anchored(OnWeights):
    """Adds ``anchor=``, with which the part acts on w − w₀ in place of w.

    Args:
        anchor: w₀. ``"initial"`` for the weights as they are when the objective is built, or a module or
            ``state_dict`` with the same names. The selected weights are copied, and the copy never moves.
    """

    anchor: Anchor = field(default=None, kw_only=True)

    def check(self) -> None:
        if not isinstance(self.anchor, nn.Module | Mapping | None) and not is_initial(self.anchor):
            found = repr(self.anchor) if isinstance(self.anchor, str) else type(self.anchor).__name__
            raise CorralError(f"anchor must be 'initial', a module or a state_dict, but got {found}.")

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

    def offset(self, weight: Tensor, site: WeightSite, state: nn.Module | None) -> Tensor:
        """w − w₀."""
        return weight if state is None else weight - getattr(state, site.key)

    def change_weight(
        self, change: Callable[[Tensor], Tensor], weight: Tensor, site: WeightSite, state: nn.Module | None
    ) -> Tensor:
        if state is None:
            return change(weight)
        offset = self.offset(weight, site, state)
        # Adding the difference, rather than adding w₀ back, leaves an unchanged weight exactly as it was.
        return (weight + (change(offset.clone()) - offset)).to(weight.dtype)


def is_initial(value: object) -> bool:
    return isinstance(value, str) and value == "initial"
