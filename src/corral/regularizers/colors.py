"""Changing the colours of images, with one operation for each (section 7.4)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import Batch, BatchTransform, Noise, per_member
from corral.core.members import take_rows
from corral.core.regularizer import Strength
from corral.errors import CorralError
from corral.regularizers.inputs import replace_input
from corral.regularizers.pixels import first_image, in_layout_of

_LUMA = (0.299, 0.587, 0.114)
_LEVELS = 256
_MOST_BITS_LOST = 6
_TINY = 1e-6


@dataclass(frozen=True)
class Recolor(BatchTransform):
    """Gives each image one of TrivialAugment's colour operations, by a random amount up to the strength.

    They change brightness, contrast, saturation or sharpness, posterize, solarize, stretch or equalize the
    histogram, or do nothing. Targets and further inputs stay as they are.

    Args:
        mean: With ``std``, what the images were normalised by, as one number a channel. Without them,
            black is 0 and white is 1, or an image's own extremes where it goes beyond those.

    Müller and Hutter, "TrivialAugment: tuning-free yet state-of-the-art data augmentation", 2021.

    Example:
        >>> corral.Recolor(0.5).apply(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    strength: Strength = 1.0
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    allowed = "[0, 1]"
    rank = 35

    def check(self) -> None:
        if self.mean is None and self.std is None:
            return
        paired = isinstance(self.mean, tuple) and isinstance(self.std, tuple)
        if not paired or len(self.mean or ()) != len(self.std or ()) or min(self.std or [0]) <= 0:
            raise CorralError(
                f"Recolor needs lists mean and std of one length, with std above 0, but got {self.mean!r} "
                f"and {self.std!r}. Give one number a channel in each, or neither."
            )

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        images = first_image(self, batch.x)
        pixels = images.to(torch.promote_types(strength.dtype, images.dtype))
        black, span = self._range(pixels)
        changed = _change_each((pixels - black) / span, strength, noise).clamp(0, 1) * span + black
        changed = changed if images.is_floating_point() else changed.round()
        result = in_layout_of(
            images, changed.to(images.dtype).where(per_member(strength > 0, images), images)
        )
        return batch._replace(x=replace_input(batch.x, images, result))

    def _range(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The value of black, and the distance from there to white."""
        if self.mean is None or self.std is None:
            black = pixels.amin((2, 3, 4), keepdim=True).clamp(max=0)
            return black, pixels.amax((2, 3, 4), keepdim=True).clamp(min=1) - black
        if len(self.mean) not in (1, pixels.shape[2]):
            raise CorralError(f"{self!r} needs a mean and std for each of {pixels.shape[2]} channel(s).")
        mean, std = (pixels.new_tensor(each)[:, None, None] for each in (self.mean, self.std))
        return -mean / std, 1 / std


def _change_each(images: Tensor, strength: Tensor, noise: Noise) -> Tensor:
    """Deal the images out to the operations, in piles of one size so that nothing is read off the device."""
    members, examples = images.shape[:2]
    order = noise.permutation(members, math.ceil(examples / len(OPERATIONS)) * len(OPERATIONS))
    amounts = per_member((noise.uniform(order.shape) * 2 - 1) * strength[:, None], images).to(images.dtype)
    piles = take_rows(images, order % examples).chunk(len(OPERATIONS), 1)
    changed = [
        operation(pile, amount)
        for operation, pile, amount in zip(OPERATIONS, piles, amounts.chunk(len(OPERATIONS), 1), strict=True)
    ]
    return take_rows(torch.cat(changed, 1), order.argsort(1)[:, :examples])


# Each operation takes images [K, B, C, H, W] within [0, 1], and amounts [K, B, 1, 1, 1] within [−1, 1].


def identity(images: Tensor, amount: Tensor) -> Tensor:
    return images


def brightness(images: Tensor, amount: Tensor) -> Tensor:
    return images * (1 + amount)


def contrast(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp(_grey(images).mean((3, 4), keepdim=True), -amount)


def saturation(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp(_grey(images), -amount)


def sharpness(images: Tensor, amount: Tensor) -> Tensor:
    padded = F.pad(images.flatten(0, 1), (1, 1, 1, 1), mode="replicate")
    neighbours = F.avg_pool2d(padded, 3, stride=1).view(images.shape)
    return images.lerp((9 * neighbours + 4 * images) / 13, -amount)  # Pillow's smoothing kernel


def posterize(images: Tensor, amount: Tensor) -> Tensor:
    levels, step = _levels(images), 2 ** (amount.abs() * _MOST_BITS_LOST).round()
    return images - levels % step / (_LEVELS - 1)


def solarize(images: Tensor, amount: Tensor) -> Tensor:
    return images.where(images <= 1 - amount.abs(), 1 - images)


def autocontrast(images: Tensor, amount: Tensor) -> Tensor:
    return images.lerp(_stretched(images, images), amount.abs())


def equalize(images: Tensor, amount: Tensor) -> Tensor:
    levels = _levels(images).nan_to_num().long().clamp(0, _LEVELS - 1).flatten(3)
    counts = images.new_zeros(*levels.shape[:3], _LEVELS).scatter_add(
        3, levels, torch.ones_like(levels).to(images)
    )
    ranks = counts.cumsum(3).gather(3, levels).view(images.shape)
    return images.lerp(_stretched(ranks, images), amount.abs())


OPERATIONS = (
    identity,
    brightness,
    contrast,
    saturation,
    sharpness,
    posterize,
    solarize,
    autocontrast,
    equalize,
)


def _grey(images: Tensor) -> Tensor:
    if images.shape[2] != len(_LUMA):
        return images.mean(2, keepdim=True)
    return (images * images.new_tensor(_LUMA)[:, None, None]).sum(2, keepdim=True)


def _levels(images: Tensor) -> Tensor:
    return (images * (_LEVELS - 1)).round()


def _stretched(values: Tensor, otherwise: Tensor) -> Tensor:
    """Each channel of ``values`` scaled to run from 0 to 1, or ``otherwise`` where it is flat."""
    low, high = values.amin((3, 4), keepdim=True), values.amax((3, 4), keepdim=True)
    return ((values - low) / (high - low).clamp_min(_TINY)).where(high > low, otherwise)
