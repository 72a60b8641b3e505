"""What the image transforms share: finding the images, and the targets that lie on their pixels."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from corral.core import Batch, Labels, Noise, Regularizer
from corral.core.losses import IGNORED_LABEL
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError

Padding = Literal["border", "zeros", "reflection"]
PADDINGS = get_args(Padding)
Move = Callable[[Tensor], Tensor]


def first_image(part: Regularizer, x: Tree) -> Tensor:
    """The first input of shape ``[K, B, C, H, W]``."""
    for values in tensors(x):
        if values.ndim == 5:
            return values
    shapes = [list(values.shape[1:]) for values in tensors(x)]
    raise CorralError(
        f"{part!r} needs images of shape [batch, channels, height, width], but got {shapes}. "
        f"Add a channel axis, and let the model do any flattening."
    )


def map_planes(part: Regularizer, move: Move, tree: Tree, size: torch.Size) -> Tree:
    """Apply ``move`` to each tensor whose last axes have the image's ``size``, as ``[K, B, C, H, W]``."""

    def move_plane(values: Tensor) -> Tensor:
        if values.ndim > 3 and values.shape[-2:] == size:
            planes = values if values.ndim == 5 else values.reshape(*values.shape[:2], -1, *size)
            return in_layout_of(planes, move(planes)).view(values.shape)
        if values.ndim > 3 and values.shape[-2] * size[1] == values.shape[-1] * size[0]:
            raise CorralError(
                f"{part!r} moves maps of the image's own size {list(size)} with it, but one has shape "
                f"{list(values.shape[1:])}. Resize it, or move it yourself with Augment(targets=True)."
            )
        return values

    return map_tensors(move_plane, tree)


def move_batch(part: Regularizer, batch: Batch, move: Move, move_target: Move | None = None) -> Batch:
    """Move the images, and with them every input and target that has a value for each pixel."""
    size = first_image(part, batch.x).shape[-2:]
    labels = (Labels(map_planes(part, move_target or move, y, size), weight) for y, weight in batch.labels)
    return Batch(map_planes(part, move, batch.x, size), tuple(labels))


def mark_missing(target: Tensor, outside: Tensor) -> Tensor:
    """Mark the target as missing where no pixel of the image landed."""
    if target.is_floating_point():
        return target.masked_fill(outside, torch.nan)
    return target.long().masked_fill(outside, IGNORED_LABEL)


def is_channels_last(images: Tensor) -> bool:
    return images.ndim == 5 and images.stride(2) == 1 and images.shape[2] > 1


def in_layout_of(original: Tensor, moved: Tensor) -> Tensor:
    if is_channels_last(original):
        return moved.movedim(2, -1).contiguous().movedim(-1, 2)
    return moved


def random_boxes(images: Tensor, side: Tensor, noise: Noise) -> Tensor:
    """``[K, B, 1, H, W]``: for each example, a box whose sides are ``side`` (``[K]``) of the image's."""
    centres = noise.uniform((*images.shape[:2], 2, 1))
    spans = []
    for axis, length in enumerate(images.shape[-2:]):
        positions = (torch.arange(length, device=images.device) + 0.5) / length
        spans.append((positions - centres[:, :, axis]).abs() < side[:, None, None] / 2)
    return spans[0][:, :, None, :, None] & spans[1][:, :, None, None, :]
