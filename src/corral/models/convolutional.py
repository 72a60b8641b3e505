"""The built-in network for images, after Jordan, "94% on CIFAR-10 in 3.29 seconds on a single GPU", 2024."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.models.winograd import Convolution, Halving, Normalisation, mean_over_positions

DESIGN = 2
"""The form of new networks. Those of design 1, which saved models hold, stride more and pool by maximum."""

# By design, each convolution's filters at a breadth of 1, and whether its map is then halved.
_LAYERS = {
    1: ((64, True), (64, False), (96, True), (96, False)),
    2: ((32, True), (64, False), (64, True), (96, False), (96, False)),
}
_HEAD_GAINS = {1: 0.5, 2: 1.5}
_DIRECTIONS = 16
_WHITENING_FLOOR = 5e-3
_LARGEST_MAP = 40


class ImageNetwork(nn.Module):
    """Fixed filters that whiten patches, five convolutions, and a linear head.

    A large image's whitened patches are pooled, which keeps the fine texture that a stride would skip.
    For ``on=``, its parts are ``stages.*`` and ``head``.

    Args:
        patches: The whitening filters, from ``whitening_filters``.
        breadth: A factor on the number of filters.
    """

    patches: Tensor

    def __init__(self, patches: Tensor, classes: int, breadth: float = 1.0, design: int = DESIGN) -> None:
        super().__init__()
        self.design = design
        self.register_buffer("patches", patches.clone())
        self.stages, inputs = nn.Sequential(), len(patches)
        for usual, halved in _LAYERS[design]:
            filters = 16 * max(round(usual * breadth / 16), 1)
            self.stages.extend(_unit(inputs, filters, halved))
            inputs = filters
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patches.shape[-1]
        images = images.to(self.patches.dtype).contiguous(memory_format=torch.channels_last)
        whitened = F.conv2d(images, self.patches, None, size // 2, max(size // 4, 1))
        whitened = whitened.contiguous(memory_format=torch.channels_last)
        if self.design > 1 and max(whitened.shape[2:]) > _LARGEST_MAP:
            whitened = F.max_pool2d(whitened, 2, ceil_mode=True)
        hidden = self.stages(F.silu(whitened))
        pooled = mean_over_positions(hidden) if self.design > 1 else hidden.amax((2, 3))
        return self.head(pooled * _HEAD_GAINS[self.design])


def whitening_filters(images: Tensor) -> Tensor:
    """The leading principal directions of the images' patches at unit variance, each with both signs."""
    side = max(images.shape[2:])
    size = 3 if side <= _LARGEST_MAP else 4
    patches = F.unfold(images.double(), size, stride=2).transpose(1, 2).flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances.clamp_min(0) + _WHITENING_FLOOR).sqrt()).T.flip(0)
    filters = filters[:_DIRECTIONS].reshape(-1, images.shape[1], size, size)
    return torch.cat([filters, -filters]).float()


def _unit(inputs: int, outputs: int, halved: bool) -> list[nn.Module]:
    """It starts as the identity on as many channels as it can."""
    convolution = Convolution(inputs, outputs)
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    norm = Normalisation(outputs, momentum=0.3)
    norm.weight.requires_grad_(False)
    return [convolution, *[Halving()] * halved, norm, nn.SiLU()]
