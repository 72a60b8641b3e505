"""A running mean of a model's tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from corral.core.members import per_member
from corral.core.modes import evaluating, in_modes
from corral.core.network import Network
from corral.core.precision import widen
from corral.core.sharding import local_shard
from corral.core.trees import Tree, tensors
from corral.errors import CorralError


class RunningMean(nn.Module):
    """Means of the trainable weights and the buffers, kept as plain tensors in float32 or wider."""

    def __init__(self, network: Network, of_buffers: bool) -> None:
        super().__init__()
        self._network, self._of_buffers = network, of_buffers
        self._sources: dict[str, tuple[nn.Module, str]] = {}
        self.cover_model()

    def cover_model(self) -> None:
        """Start a mean for each tensor that lacks one, such as a weight that was frozen until now."""
        layers = self._network.layers
        names = [name for name, weight in layers.named_parameters() if weight.requires_grad]
        saved = layers.state_dict(keep_vars=True) if self._of_buffers else {}
        for name in names + [name for name, _ in layers.named_buffers() if name in saved]:
            if (key := name.replace(".", "/")) not in self._sources:
                path, _, leaf = name.rpartition(".")
                self._sources[key] = layers.get_submodule(path), leaf
                self.register_buffer(key, widen(getattr(*self._sources[key]).detach()).clone())

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        means = dict(self.named_buffers())
        pairs = [(means[key], getattr(*source)) for key, source in self._sources.items()]
        return (
            [(local_shard(mean), local_shard(live)) for mean, live in pairs]
            if self._network.sharded
            else pairs
        )

    def blend(self, share: Tensor) -> None:
        """Give the live tensors ``share`` (``[K]``) of the mean. Counters are copied."""
        shaped: dict[int, Tensor] = {}
        for mean, live in self._pairs():
            if not mean.is_floating_point():
                mean.copy_(live)
                continue
            axes = mean.ndim if self._network.stacked else 0
            if axes not in shaped:
                shaped[axes] = per_member(share, mean) if axes else share[0]
            mean.lerp_(live if live.dtype == mean.dtype else live.to(mean.dtype), shaped[axes])

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the means in the model for a block, then put back exactly what was there."""
        self._network.reshard()
        with torch.no_grad():
            means, live = zip(*self._pairs(), strict=True)
        with restored(live):
            _overwrite(live, means)
            try:
                yield
            finally:
                self._network.reshard()


@contextmanager
def restored(values: Iterable[Tensor]) -> Iterator[None]:
    """Whatever a block writes into these tensors is undone after it."""
    values = list(values)
    originals = [each.detach().clone() for each in values]
    try:
        yield
    finally:
        _overwrite(values, originals)


@torch.no_grad()
def recalibrate(network: Network, batches: Iterable[Tree]) -> None:
    """Measure batch norm's statistics anew on batches of inputs, with dropout off as it is at test time."""
    norms = [layer for layer in network.batch_norms if layer.track_running_stats]
    momenta, seen = [layer.momentum for layer in norms], 0
    try:
        with evaluating(network.model), in_modes(dict.fromkeys(norms, True)):
            for x in map(network.with_members, batches):
                examples = next(tensors(x)).shape[1]
                seen += examples
                for layer in norms:
                    layer.momentum = examples / seen
                network(x)
    finally:
        torch.clear_autocast_cache()
        for layer, momentum in zip(norms, momenta, strict=True):
            layer.momentum = momentum
    if not (norms and seen):
        raise CorralError(
            f"recalibrate= needs batch-norm layers and inputs, but got {len(norms)} layers and {seen} "
            f"examples. Pass an iterable of input batches, or leave it out."
        )


@torch.no_grad()
def _overwrite(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
    torch.clear_autocast_cache()  # or an enclosing autocast would keep using the old weights
