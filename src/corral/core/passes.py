"""Running the model with a recipe's activation transforms switched on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor, nn

from corral.core.bound import Bound
from corral.core.hooks import Hooks
from corral.core.network import Network
from corral.core.noise import Noise
from corral.core.raw_input import WeightTracer
from corral.core.selectors import Side
from corral.core.trees import Tree
from corral.errors import CorralError

Edit = Callable[[Tensor], Tensor]


class Passes:
    """Owns the hooks. Each ``run`` is one forward pass."""

    def __init__(self, network: Network, parts: Sequence[Bound]) -> None:
        self.network = network
        self.parts = [bound for bound in parts if bound.activation_sites]
        self.hooks = Hooks(site for bound in self.parts for site in bound.activation_sites)
        self.surveyed = not self.parts
        self._index_sites()

    def run(
        self,
        x: Tree,
        substitutes: Mapping[str, Tensor],
        noises: Mapping[Bound, Noise],
        edits: Mapping[Bound, Edit],
    ) -> Tree:
        """Run the model. Transforms draw from ``noises``; ``edits`` act at the sites of other parts."""
        if not self.parts:
            return self.network(x, substitutes)
        transforms: dict[Bound, Edit] = {
            bound: partial(bound.part.apply, strength=bound.strength, noise=noise)
            for bound, noise in noises.items()
        }
        transforms.update(edits)
        try:
            if not self.surveyed:
                return self._survey(x, substitutes, transforms)
            self.hooks.relay.listener = partial(self._listen, transforms)
            return self.network(x, substitutes)
        finally:
            self.hooks.relay.listener = None

    def _listen(
        self, transforms: Mapping[Bound, Edit], layer: nn.Module, side: Side, activation: Tensor
    ) -> Tensor:
        for bound in self._parts_at.get((layer, side), ()):
            if bound in transforms:
                activation = self.network.across_members(transforms[bound], activation)
        return activation

    def _survey(self, x: Tree, substitutes: Mapping[str, Tensor], transforms: Mapping[Bound, Edit]) -> Tree:
        """The first pass also drops default sites on the raw input, and refuses parts that never ran."""
        reached: set[tuple[nn.Module, Side]] = set()

        def listen(layer: nn.Module, side: Side, activation: Tensor) -> Tensor:
            if side == "input" and (layer, side) not in reached and tracer.is_raw(activation):
                for bound in self._parts_at.pop((layer, side), ()):
                    bound.activation_sites = [
                        site for site in bound.activation_sites if site.layer is not layer
                    ]
            reached.add((layer, side))
            return self._listen(transforms, layer, side, activation)

        self.hooks.relay.listener = listen
        with WeightTracer(self.network.layers, self.network.stacked) as tracer:
            output = self.network(x, substitutes)
        for bound in self.parts:
            if not any((site.layer, site.side) in reached for site in bound.activation_sites):
                raise CorralError(
                    f"{bound.part!r} would do nothing: the model called none of its hidden layers "
                    f"{bound.site_names()}. Choose others with on=, and build the objective before compiling."
                )
        self.surveyed = True
        return output

    def _index_sites(self) -> None:
        self._parts_at: dict[tuple[nn.Module, Side], list[Bound]] = defaultdict(list)
        for bound in self.parts:
            for site in bound.activation_sites:
                self._parts_at[site.layer, site.side].append(bound)
