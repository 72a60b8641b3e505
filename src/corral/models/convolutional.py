"""The built-in network for images, after Jordan, "94% on CIFAR-10 in 3.29 seconds on a single GPU", 2024."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.models.winograd import Convolution, MaxPool, Normalisation, mean_over_positions

# Each convolution's filters at a width factor of 1, and whether its map is then halved.
_LAYERS = ((32, True), (64, False), (64, True), (96, False), (96, False))
_HEAD_GAIN = 1.5
_DIRECTIONS = 16
_WHITENING_FLOOR = 5e-3
_LARGEST_MAP = 40


class ImageNetwork(nn.Module):
    """Fixed filters that whiten patches, five convolutions, and a linear head.

    A large image's whitened patches are pooled, which keeps the fine texture that a stride would skip.
    For ``on=``, its parts are ``stages.*`` and ``head``.

    Args:
        patches: The whitening filters, from ``whitening_filters``.
        width_factor: A factor on the number of filters.
    """

    patches: Tensor

    def __init__(self, patches: Tensor, classes: int, width_factor: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("patches", patches.clone())
        self.stages, inputs = nn.Sequential(), len(patches)
        for usual, halved in _LAYERS:
            filters = 16 * max(round(usual * width_factor / 16), 1)
            self.stages.extend(_unit(inputs, filters, halved))
            inputs = filters
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patches.shape[-1]
        images = images.to(self.patches.dtype).contiguous(memory_format=torch.channels_last)
        whitened = F.conv2d(images, self.patches, None, size // 2, max(size // 4, 1))
        whitened = whitened.contiguous(memory_format=torch.channels_last)
        if max(whitened.shape[2:]) > _LARGEST_MAP:
            whitened = F.max_pool2d(whitened, 2, ceil_mode=True)
        hidden = self.stages(F.silu(whitened))
        return self.head(mean_over_positions(hidden) * _HEAD_GAIN)


def to_channels_last(model: nn.Module) -> nn.Module:
    """The layout in which convolutions and pooling are fastest."""
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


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
    return [convolution, MaxPool(), norm, nn.SiLU()] if halved else [convolution, norm, nn.SiLU()]
