"""Layers for small maps that need fewer multiplications than torch's on a CPU in float32.

A 3 × 3 convolution takes a quarter of the multiplications if each 4 × 4 tile of its output is a product
at 6 × 6 points (Lavin and Gray, "Fast algorithms for convolutional neural networks", 2016). With the
positions first in memory, every step of that is one matrix product. The layers take and give the usual
``[B, C, H, W]``, and hand that layout on to each other. Elsewhere they are torch's own.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TILE, _POINTS = 4, 6
_FEWEST_CHANNELS = 24  # with fewer inputs, the transforms cost what they save
_NODES = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round less than small integers do


class Convolution(nn.Conv2d):
    """3 × 3, padded to keep the size, with no bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        if not _pays(maps) or self.in_channels < _FEWEST_CHANNELS:
            return super().forward(maps)
        return _swapped(_convolve(_swapped(maps), self.weight))


class MaxPool(nn.MaxPool2d):
    """The largest of each 2 × 2 positions. An odd edge is kept."""

    def __init__(self) -> None:
        super().__init__(2, ceil_mode=True)

    def forward(self, maps: Tensor) -> Tensor:
        if not _swapped(maps).is_contiguous():
            return super().forward(maps)
        as_one_image = _swapped(maps).flatten(2)[None].permute(0, 3, 1, 2)
        pooled = F.max_pool2d(as_one_image, 2, ceil_mode=True).permute(0, 2, 3, 1)
        return _swapped(pooled.reshape(*pooled.shape[1:3], *maps.shape[:2]))


class Normalisation(nn.BatchNorm2d):
    def forward(self, maps: Tensor) -> Tensor:
        if not _swapped(maps).is_contiguous():
            return super().forward(maps)
        # Its statistics pool rows, columns and examples alike, so it may take any of them for the batch.
        return super().forward(maps.permute(2, 1, 3, 0)).permute(3, 1, 0, 2)


def mean_over_positions(maps: Tensor) -> Tensor:
    """``[B, C]``. Its gradient has the layout of ``maps``, as mixing layouts slows the layers below."""
    if _swapped(maps).is_contiguous():
        return _swapped(maps).mean((0, 1))
    return maps.movedim(1, -1).mean((1, 2))


def _pays(maps: Tensor) -> bool:
    """bfloat16 is too coarse for the transforms, and a GPU has its own."""
    return maps.is_cpu and maps.element_size() >= 4 and not torch.is_autocast_enabled("cpu")


def _swapped(maps: Tensor) -> Tensor:
    """Between ``[B, C, H, W]`` and ``[H, W, B, C]``."""
    return maps.permute(2, 3, 0, 1)


def _convolve(maps: Tensor, filters: Tensor) -> Tensor:
    """``conv2d`` with a padding of 1, of maps ``[H, W, B, C]`` by filters ``[O, C, 3, 3]``."""
    height, width, batch, _ = maps.shape
    (rows_in, rows_out), (columns_in, columns_out) = (_along(n, maps.dtype) for n in (height, width))
    spread = torch.bmm(columns_in.expand(height, -1, -1), maps.reshape(height, width, -1))
    spread = torch.bmm(rows_in.expand(_POINTS, -1, -1), spread.view(height, _POINTS, -1).transpose(0, 1))
    taps = _for_filters(filters.dtype) @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    products = torch.bmm(
        spread.view(_POINTS**2, -1, filters.shape[1]), taps.view(_POINTS**2, -1, len(filters))
    )
    joined = torch.bmm(rows_out.expand(_POINTS, -1, -1), products.view(_POINTS, rows_out.shape[1], -1))
    joined = joined.transpose(0, 1).reshape(height, columns_out.shape[1], -1)
    return torch.bmm(columns_out.expand(height, -1, -1), joined).view(height, width, batch, -1)


def _evaluation(terms: int) -> Tensor:
    """``[points, terms]``: from a polynomial's coefficients to its values at the nodes."""
    rows = [[node**power for power in range(terms)] for node in _NODES] + [[0.0] * (terms - 1) + [1.0]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


@cache
@torch.inference_mode(False)
def _for_filters(dtype: torch.dtype) -> Tensor:
    """``[36, 9]``, with the points of the columns first, as the maps have them."""
    taps = _evaluation(3)
    return torch.einsum("ir,jc->jirc", taps, taps).reshape(_POINTS**2, 9).to(dtype)


@cache
@torch.inference_mode(False)
def _along(length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For one axis, from positions to each point of each tile, and back."""
    tiles = math.ceil(length / _TILE)
    forth = torch.zeros(_POINTS, tiles, _TILE * tiles + 2, dtype=torch.float64, device="cpu")
    back = torch.zeros_like(forth)
    for tile, start in enumerate(range(0, length, _TILE)):
        forth[:, tile, start : start + _POINTS] = _evaluation(_POINTS).inverse().T
        back[:, tile, start : start + _TILE] = _evaluation(_TILE)
    forth, back = forth.flatten(0, 1)[:, 1 : length + 1], back.flatten(0, 1)[:, :length].T
    return forth.to(dtype).contiguous(), back.to(dtype).contiguous()
