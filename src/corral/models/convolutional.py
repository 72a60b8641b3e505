"""The built-in network for images, after Jordan, "94% on CIFAR-10 in 3.29 seconds on a single GPU", 2024."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.models.winograd import Convolution, Halving, Normalisation

DESIGN = 2
"""The form of new networks. Those of design 1, which saved models hold, stride more and pool by maximum."""

_FILTERS = (64, 96)  # in each stage, at a breadth of 1
_DIRECTIONS = 16
_WHITENING_FLOOR = 5e-3
_LARGEST_MAP = 20
_HEAD_GAINS = {1: 0.5, 2: 1.5}


class ImageNetwork(nn.Module):
    """Fixed filters that whiten patches, two stages of two convolutions, and a linear head.

    The whitened patches are pooled so that the stages see about 16 × 16 positions, whatever the size of
    the image. That keeps the strength of fine texture, which a stride would skip.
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
        for filters in (16 * max(round(each * breadth / 16), 1) for each in _FILTERS):
            self.stages.extend([*_unit(inputs, filters, pool=True), *_unit(filters, filters)])
            inputs = filters
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patches.shape[-1]
        images = images.to(self.patches.dtype).contiguous(memory_format=torch.channels_last)
        whitened = F.conv2d(images, self.patches, None, size // 2, max(size // 4, 1))
        whitened = whitened.contiguous(memory_format=torch.channels_last)
        if self.design > 1 and max(whitened.shape[2:]) > _LARGEST_MAP:
            whitened = F.max_pool2d(whitened, 2, ceil_mode=True)
        hidden = self.stages(F.silu(whitened)).permute(2, 3, 0, 1)
        pooled = hidden.mean((0, 1)) if self.design > 1 else hidden.amax((0, 1))
        return self.head(pooled * _HEAD_GAINS[self.design])


def whitening_filters(images: Tensor) -> Tensor:
    """The leading principal directions of the images' patches at unit variance, each with both signs."""
    side = max(images.shape[2:])
    size = 3 if side <= 2 * _LARGEST_MAP else 4
    patches = F.unfold(images.double(), size, stride=2).transpose(1, 2).flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances.clamp_min(0) + _WHITENING_FLOOR).sqrt()).T.flip(0)
    filters = filters[:_DIRECTIONS].reshape(-1, images.shape[1], size, size)
    return torch.cat([filters, -filters]).float()


def _unit(inputs: int, outputs: int, pool: bool = False) -> list[nn.Module]:
    """It starts as the identity on as many channels as it can."""
    convolution = Convolution(inputs, outputs)
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    norm = Normalisation(outputs, momentum=0.3)
    norm.weight.requires_grad_(False)
    return [convolution, *[Halving()] * pool, norm, nn.SiLU()]
