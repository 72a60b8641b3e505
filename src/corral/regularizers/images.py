"""Label-preserving changes to images, drawn afresh for each example (section 7.4).

Images are ``[batch, channels, height, width]``. A target with a value for each pixel moves with its
image; where ``padding="zeros"`` brings in blank pixels, it is marked as missing.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core import Batch, BatchTransform, Noise, per_member
from corral.core.precision import full_precision
from corral.core.regularizer import Strength
from corral.core.trees import map_features
from corral.regularizers.pixels import (
    PADDINGS,
    Padding,
    first_image,
    in_layout_of,
    mark_missing,
    move_batch,
    random_boxes,
)


@dataclass(frozen=True)
class Mirror(BatchTransform):
    """Flips each image left to right with probability p. Not for characters: b would become d.

    Args:
        vertical: Flip top to bottom instead.
    """

    strength: Strength = 0.5
    vertical: bool = False

    allowed = "[0, 1]"
    rank = 20

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        images = first_image(self, batch.x)
        flipped = per_member(noise.uniform(images.shape[:2]) < strength[:, None], images)
        return move_batch(self, batch, lambda x: torch.where(flipped, x.flip(-2 if self.vertical else -1), x))


@dataclass(frozen=True)
class Shift(BatchTransform):
    """Moves each image by whole pixels, up to the strength along each axis. Nothing is blurred.

    Args:
        padding: What comes in at the edge: ``"border"``, ``"zeros"`` or ``"reflection"``.

    Example:
        >>> corral.Shift(2).apply(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 3, 32, 32])
    """

    padding: Padding = "border"

    rank = 25

    def check(self) -> None:
        self.require_choice("padding", PADDINGS)

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        members, examples, _, height, width = first_image(self, batch.x).shape
        draws = noise.uniform((members, examples, 2, 1)) - 0.5
        offsets = (draws * per_member(2 * strength + 1, draws) + 0.5).floor().long()
        rows, outside_rows = self._sources(offsets[:, :, 0], height)
        columns, outside_columns = self._sources(offsets[:, :, 1], width)
        sources = (rows[..., None] * width + columns[..., None, :]).flatten(2)

        def gather(x: Tensor) -> Tensor:
            pixels = x.flatten(3)
            return pixels.gather(3, sources[:, :, None].expand_as(pixels)).view(x.shape)

        if self.padding != "zeros":
            return move_batch(self, batch, gather)
        outside = outside_rows[:, :, None, :, None] | outside_columns[:, :, None, None, :]
        return move_batch(
            self,
            batch,
            lambda x: gather(x).masked_fill_(outside, 0),
            lambda y: mark_missing(gather(y), outside),
        )

    def _sources(self, offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Along one axis, where each pixel comes from, and whether that is beyond the edge."""
        wanted = torch.arange(length, device=offsets.device) - offsets
        if self.padding == "reflection" and length > 1:
            sources = length - 1 - (wanted % (2 * length - 2) - (length - 1)).abs()
        else:
            sources = wanted.clamp(0, length - 1)
        return sources, sources != wanted


@dataclass(frozen=True)
class Affine(BatchTransform):
    """Rotates, scales, shears and shifts each image, with bilinear interpolation.

    Each amount is uniform within ± its limit below, times the strength.

    Args:
        degrees: Rotation.
        scale: The logarithm of the zoom.
        shear: Horizontal shear, as a slope.
        shift: Movement, as a share of the side.
        padding: What comes in at the edge: ``"border"``, ``"zeros"`` or ``"reflection"``.

    Simard et al., "Best practices for convolutional neural networks", 2003.
    """

    strength: Strength = 1.0
    degrees: float = 15.0
    scale: float = 0.1
    shear: float = 0.1
    shift: float = 0.1
    padding: Padding = "border"

    rank = 30

    def check(self) -> None:
        self.require_choice("padding", PADDINGS)
        for name in ("degrees", "scale", "shear", "shift"):
            self.require_within(name, "[0, inf)")

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        members, examples, _, height, width = first_image(self, batch.x).shape
        limits = [math.radians(self.degrees), self.scale, self.shear, 2 * self.shift, 2 * self.shift]
        draws = (noise.uniform((members, examples, 5)) * 2 - 1) * strength[:, None, None]
        angle, log_zoom, shear, right, down = (draws * draws.new_tensor(limits)).flatten(0, 1).unbind(1)
        cos, sin = angle.cos() * log_zoom.exp(), angle.sin() * log_zoom.exp()
        aspect = height / width  # so that a rotation is one in pixels
        entries = [cos, (shear * cos - sin) * aspect, right, sin / aspect, shear * sin + cos, down]
        return _warp_batch(self, batch, entries, strength, self.padding)


@dataclass(frozen=True)
class ResizedCrop(BatchTransform):
    """Cuts a random box out of each image, and stretches it to the image's size.

    The box keeps between 1 − strength and all of the area, so ImageNet's customary crop is 0.92.

    Args:
        ratio: The most by which the box may be wider, or taller, than the image's own proportions.

    Szegedy et al., "Going deeper with convolutions", 2015.
    """

    strength: Strength = 0.5
    ratio: float = 4 / 3

    allowed = "[0, 1)"
    rank = 28

    def check(self) -> None:
        self.require_within("ratio", "[1, inf)")

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        draws = noise.uniform((*first_image(self, batch.x).shape[:2], 4)).to(strength.dtype)
        log_area = (-draws[..., 0] * strength[:, None]).log1p().flatten()
        stretch, right, down = (draws[..., 1:] * 2 - 1).flatten(0, 1).unbind(1)
        # A large box is stretched less, so that every draw fits and none need be made again.
        log_ratio = stretch * (-log_area).clamp(max=math.log(self.ratio))
        width, height = ((log_area + log_ratio) / 2).exp(), ((log_area - log_ratio) / 2).exp()
        zero = torch.zeros_like(width)
        entries = [width, zero, right * (1 - width), zero, height, down * (1 - height)]
        return _warp_batch(self, batch, entries, strength, "border")


@dataclass(frozen=True)
class Cutout(BatchTransform):
    """Blanks one box in each image. The strength is its side, as a share of the image's.

    Args:
        fill: The value to blank with.

    DeVries and Taylor, "Improved regularization of convolutional neural networks with cutout", 2017.
    """

    fill: float = 0.0

    allowed = "[0, 1]"
    rank = 40

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        images = first_image(self, batch.x)
        boxes = random_boxes(images, strength, noise)

        def blank(x: Tensor) -> Tensor:
            if x.ndim != 5 or x.shape[-2:] != images.shape[-2:]:
                return x
            return in_layout_of(x, torch.where(boxes, x.new_full((), self.fill), x))

        return batch._replace(x=map_features(blank, batch.x))


def _warp_batch(
    part: BatchTransform, batch: Batch, entries: list[Tensor], strength: Tensor, padding: Padding
) -> Batch:
    """Resample each image through an affine map, given as the six entries ``[K·B]`` of its matrix."""
    images = first_image(part, batch.x)
    grid = _affine_grid(entries, *images.shape[3:])
    active = per_member(strength > 0, images)

    def warp(x: Tensor, padding: str = padding) -> Tensor:
        mode = "bilinear" if x.is_floating_point() else "nearest"
        warped = F.grid_sample(x.flatten(0, 1).to(grid.dtype), grid, mode, padding, align_corners=False)
        return warped.view(x.shape).to(x.dtype).where(active, x)

    def warp_target(y: Tensor) -> Tensor:
        if padding != "zeros":
            return warp(y)
        outside = (grid.abs() > 1).any(-1).view(*y.shape[:2], 1, *y.shape[3:])
        return mark_missing(warp(y, "border"), outside)

    return move_batch(part, batch, warp, warp_target)


def _affine_grid(entries: list[Tensor], height: int, width: int) -> Tensor:
    """``[K·B, H, W, 2]``: where each output pixel is read, from −1 to 1."""
    like = entries[0]
    rows, columns = ((torch.arange(n, device=like.device).to(like) * 2 + 1) / n - 1 for n in (height, width))
    pixels = torch.stack(torch.broadcast_tensors(columns, rows[:, None], rows.new_ones(())))
    with full_precision(like.device):
        grid = torch.stack(entries, 1).view(-1, 3) @ pixels.view(3, -1)
    return grid.view(-1, 2, height, width).movedim(1, -1)
