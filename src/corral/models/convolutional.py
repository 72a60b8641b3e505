"""The built-in network for images, after Jordan, "94% on CIFAR-10 in 3.29 seconds on a single GPU", 2024."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FILTERS = (64, 96)  # in each stage, at a breadth of 1
_DIRECTIONS = 16
_WHITENING_FLOOR = 5e-3
_HEAD_GAIN = 0.5


class ImageNetwork(nn.Module):
    """Fixed filters that whiten patches, two stages of two convolutions, and a linear head.

    The patches stride so that the stages see about 16 × 16 positions, whatever the size of the image.
    For ``on=``, its parts are ``stages.*`` and ``head``.

    Args:
        patches: The whitening filters, from ``whitening_filters``.
        breadth: A factor on the number of filters.
    """

    patches: Tensor

    def __init__(self, patches: Tensor, classes: int, breadth: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("patches", patches.clone())
        self.stages, inputs = nn.Sequential(), len(patches)
        for filters in (16 * max(round(each * breadth / 16), 1) for each in _FILTERS):
            self.stages.extend([*_unit(inputs, filters, pool=True), *_unit(filters, filters)])
            inputs = filters
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patches.shape[-1]
        whitened = F.conv2d(images.to(self.patches.dtype), self.patches, None, size // 2, max(size // 4, 1))
        hidden = self.stages(F.silu(whitened).contiguous(memory_format=torch.channels_last))
        return self.head(F.adaptive_max_pool2d(hidden, 1).flatten(1) * _HEAD_GAIN)


def whitening_filters(images: Tensor) -> Tensor:
    """The leading principal directions of the images' patches at unit variance, each with both signs."""
    side = max(images.shape[2:])
    size = 3 if side <= 20 else 4 if side <= 40 else 8
    patches = F.unfold(images.double(), size, stride=size // 2).transpose(1, 2).flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances.clamp_min(0) + _WHITENING_FLOOR).sqrt()).T.flip(0)
    filters = filters[: _DIRECTIONS * (2 if size == 8 else 1)].reshape(-1, images.shape[1], size, size)
    return torch.cat([filters, -filters]).float()


def _unit(inputs: int, outputs: int, pool: bool = False) -> list[nn.Module]:
    """It starts as the identity on as many channels as it can."""
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    norm = nn.BatchNorm2d(outputs, momentum=0.3)
    norm.weight.requires_grad_(False)
    return [convolution, *[nn.MaxPool2d(2, ceil_mode=True)] * pool, norm, nn.SiLU()]
