"""A regularizer bound to one model: its sites, its current strength and its random streams."""

import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corral.core.network import Network
from corral.core.noise import Noise
from corral.core.recipe import Recipe
from corral.core.regularizer import Kind
from corral.core.selectors import WeightSite
from corral.core.weights import LazyWeights, read_weight, sites_of
from corral.errors import CorralError, CorralWarning


class BoundRegularizer:
    """What the objective knows about one part of its recipe."""

    def __init__(self, part: Any, name: str, network: Network, seeds: Sequence[int] | None) -> None:
        if isinstance(part.strength, tuple) and len(part.strength) != network.members:
            raise CorralError(
                f"{part!r} has {len(part.strength)} strengths for {network.members} member(s). "
                f"Give one for each member; for one per layer, use several instances with on=."
            )
        self.part, self.name, self.members = part, name, network.members
        self.kind, self.seeds = part.kind, seeds
        self.weight_sites: list[WeightSite] = sites_of(part, network.layers, network.stacked)
        self.activation_sites = part.activation_sites(network.layers)
        weights = LazyWeights(self.weight_sites)
        self.state = part.initial_state(weights if network.sharded else dict(weights), self.members)
        if network.sharded and not part.is_off:
            self._check_shardable()
        if self.state is not None:  # now, or a checkpoint loaded before the first call would be rounded
            like = network.first_parameter()
            self.state.to(like.device, torch.promote_types(like.dtype, torch.float32))
        self.scheduled = any(map(callable, part.member_strengths))
        self.strength = torch.empty(0)
        # Named by what it is rather than by position, so a part draws alike in any recipe.
        self.stream = zlib.crc32(f"{type(part).__name__} {self.site_names()}".encode())

    def _check_shardable(self) -> None:
        is_term = self.kind is Kind.LOSS_TERM
        if self.kind is Kind.WEIGHTS or (is_term and self.weight_sites):
            reason = "it uses whole weights within a call"
        elif is_term and self.part.takes_gradients:
            reason = "it takes gradients within a call"
        elif is_term and self.state is not None:
            reason = "its state would differ between processes"
        else:
            return
        raise CorralError(
            f"{self.part!r} cannot act on a sharded model, as {reason}. Remove it, or use "
            f"DistributedDataParallel. Updates such as WeightDecay work, as do bounds, averages and dropout."
        )

    def select_weights_again(self, network: Network) -> None:
        """Take in weights that have been unfrozen since."""
        sites = sites_of(self.part, network.layers, network.stacked)
        if self.state is None:
            self.weight_sites = sites
        elif added := [site.name for site in sites if site not in self.weight_sites]:
            warnings.warn(
                f"{self.part!r} does not cover {added}, which were frozen when the objective was built. "
                f"Build a new objective to include them.",
                CorralWarning,
                stacklevel=2,
            )

    def site_names(self) -> list[str]:
        return [site.name for site in self.weight_sites] + list(map(str, self.activation_sites))

    def weights(self) -> dict[WeightSite, Tensor]:
        """The selected weights, each ``[K, ...]``. Another model's are copied if it is on another device."""
        return {site: read_weight(site).to(self.strength.device) for site in self.weight_sites}

    def set_strength(self, step: int, like: Tensor) -> None:
        self.strength = member_strengths(self.part, step, self.members, like)

    def noise(self, *occasion: int) -> Noise:
        """The same ``occasion`` gives the same draws, so replaying and resuming need no state."""
        seeds = self.seeds
        if seeds is not None:
            seeds = [hash((seed, self.stream, *occasion)) % 2**63 for seed in seeds]
        return Noise(self.strength.device, seeds)


def member_strengths(part: Any, step: int, members: int, like: Tensor) -> Tensor:
    """``[K]``: the part's strength for each member at ``step``."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    values = torch.tensor(part.strengths_at(step), dtype=dtype, device="cpu").expand(members).contiguous()
    # On MPS, a copy that does not wait may read a temporary that has been freed.
    return values.to(like.device, non_blocking=like.device.type != "mps")


def bind(recipe: Recipe, network: Network, seeds: Sequence[int] | None) -> list[BoundRegularizer]:
    """Bind every part, so that a bad selector is refused even when off; keep those that act."""
    names: Counter[str] = Counter()
    streams: Counter[int] = Counter()
    acting = []
    for part in recipe:
        name = type(part).__name__
        names[name] += 1
        bound = BoundRegularizer(part, name if names[name] == 1 else f"{name}_{names[name]}", network, seeds)
        streams[bound.stream] += 1
        bound.stream += streams[bound.stream]
        if not part.is_off:
            acting.append(bound)
    return acting
