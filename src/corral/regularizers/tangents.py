"""The directions in which small transforms move an input (section 7.14)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.core.modes import evaluating
from corral.core.precision import full_precision
from corral.errors import CorralError

IMAGE_TANGENTS = ("shift_x", "shift_y", "rotation", "scale", "stretch", "shear", "thickness")


def image_tangents(images: Tensor, names: Sequence[str] = IMAGE_TANGENTS, blur: float = 0.75) -> Tensor:
    """Tangents ``[B, len(names), C, H, W]`` of images ``[B, C, H, W]``.

    With u and v in pixels from the centre, rightward and downward, they are I_u, I_v, v·I_u − u·I_v,
    u·I_u + v·I_v, u·I_u − v·I_v, v·I_u + u·I_v and I_u² + I_v².

    Args:
        names: Which of ``"shift_x"``, ``"shift_y"``, ``"rotation"``, ``"scale"``, ``"stretch"``,
            ``"shear"`` and ``"thickness"``, in the order of the formulas.
        blur: The standard deviation, in pixels, of the smoothing that comes first.

    Simard et al., "Transformation invariance in pattern recognition", 1998.
    """
    if images.ndim != 4 or not names or not set(names) <= set(IMAGE_TANGENTS):
        raise CorralError(
            f"Image tangents need images [batch, channels, height, width] and names from {IMAGE_TANGENTS}, "
            f"but got {list(images.shape)} and {names}. For other inputs, pass tangents= or transform=."
        )
    height, width = images.shape[2:]
    (smooth_down, slope_down), (smooth_across, slope_across) = (
        _filters(n, blur, images) for n in (height, width)
    )
    with full_precision(images.device):
        along_u, along_v = smooth_down @ images @ slope_across.T, slope_down @ images @ smooth_across.T
    u = torch.arange(width, device=images.device) - (width - 1) / 2
    v = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2
    factors: list[tuple[Any, Any]] = [(1, 0), (0, 1), (v, -u), (u, v), (u, -v), (v, u), (along_u, along_v)]
    chosen = (factors[IMAGE_TANGENTS.index(name)] for name in names)
    return torch.stack([first * along_u + second * along_v for first, second in chosen], 1)


def blur_images(images: Tensor, blur: float) -> Tensor:
    """Images ``[B, C, H, W]`` under the smoothing that ``image_tangents`` starts with."""
    (down, _), (across, _) = (_filters(n, blur, images) for n in images.shape[2:])
    return down @ images @ across.T


def encoder_tangents(encoder: nn.Module, x: Tensor, count: int, batch_size: int = 256) -> Tensor:
    """``[B, count, ...]``: for each input, the orthonormal directions to which its code is most sensitive.

    They are the leading right singular vectors of the encoder's Jacobian. A contractive encoder is
    sensitive only along the data's manifold.

    Rifai et al., "The manifold tangent classifier", 2011.

    Example:
        >>> corral.encoder_tangents(nn.Linear(6, 4), torch.randn(10, 6), 2).shape
        torch.Size([10, 2, 6])
    """
    tangents = x.new_empty(len(x), max(count, 0), *x.shape[1:])
    jacobian = torch.vmap(torch.func.jacrev(lambda one: encoder(one[None]).flatten()))
    with evaluating(encoder), torch.no_grad():
        for batch, found in zip(x.split(batch_size), tangents.split(batch_size), strict=True):
            directions = torch.linalg.svd(jacobian(batch).flatten(2), full_matrices=False).Vh
            if not 1 <= count <= directions.shape[1]:
                raise CorralError(
                    f"count must be from 1 to {directions.shape[1]}, the smaller of the code's and the "
                    f"input's size, but got {count}."
                )
            found.copy_(directions[:, :count].reshape(found.shape))
    return tangents


def transform_tangents(transform: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """``[B, 1, ...]``: the derivative of ``transform(x, t)`` at the scalar t = 0."""
    zero = x.new_zeros(())
    with full_precision(x.device):
        _, tangent = torch.autograd.functional.jvp(lambda t: transform(x, t), zero, zero + 1)
    if tangent.shape != x.shape or (x.is_cpu and x.any() and not tangent.any()):
        raise CorralError(
            f"transform(x, t) must keep the shape {list(x.shape)} and be differentiable in t, but its "
            f"derivative has shape {list(tangent.shape)} or is zero. Compute it from t with torch operations."
        )
    return tangent[:, None]


def _filters(length: int, blur: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices that blur a line of pixels, and that take central differences of the blurred line."""
    reach = math.ceil(4 * blur)
    offsets = torch.arange(-reach, reach + 1, device=like.device)
    kernel = (-0.5 * (offsets.to(like.dtype) / max(blur, 1e-6)).square()).softmax(0)
    sources = (torch.arange(-1, length + 1, device=like.device)[:, None] + offsets).clamp(0, length - 1)
    smooth = (F.one_hot(sources, length) * kernel[:, None]).sum(1)
    return smooth[1:-1], (smooth[2:] - smooth[:-2]) / 2
