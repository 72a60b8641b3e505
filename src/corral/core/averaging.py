"""A running mean of a model's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from corral.core.members import per_member
from corral.core.network import Network


class RunningMean(nn.Module):
    """Means of the trainable weights and the buffers, kept as plain tensors in float32 or wider."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network = network
        layers = network.layers
        names = [name for name, weight in layers.named_parameters() if weight.requires_grad]
        saved = layers.state_dict(keep_vars=True)
        names += [name for name, _ in layers.named_buffers() if name in saved]
        self._owners = [
            (layers.get_submodule(path), leaf) for path, _, leaf in (n.rpartition(".") for n in names)
        ]
        self._keys = [name.replace(".", "/") for name in names]
        for key, (owner, leaf) in zip(self._keys, self._owners, strict=True):
            live = getattr(owner, leaf).detach()
            wide = torch.promote_types(live.dtype, torch.float32) if live.is_floating_point() else live.dtype
            self.register_buffer(key, live.to(wide, copy=True))

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for key, (owner, leaf) in zip(self._keys, self._owners, strict=True):
            yield self._buffers[key], getattr(owner, leaf)  # type: ignore[misc]

    def blend(self, share: Tensor) -> None:
        """Give the live tensors ``share`` (``[K]``) of the mean. Counters are copied."""
        for mean, live in self._pairs():
            if mean.is_floating_point():
                weight = per_member(share, mean) if self._network.stacked else share[0]
                mean.lerp_(live.to(mean.dtype), weight.to(mean.dtype))
            else:
                mean.copy_(live)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the means in the model for a block, then put back exactly what was there."""
        pairs = list(self._pairs())
        originals = [live.detach().clone() for _, live in pairs]
        _overwrite([live for _, live in pairs], [mean for mean, _ in pairs])
        try:
            yield
        finally:
            _overwrite([live for _, live in pairs], originals)


@torch.no_grad()
def _overwrite(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
    torch.clear_autocast_cache()  # or an enclosing autocast would keep using the old weights
