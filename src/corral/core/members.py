"""The member axis: every value that a regularizer sees has the K members first."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Population(nn.Module):
    """K networks of one shape. Parameters are ``[K, ...]``, inputs and outputs ``[K, B, ...]``.

    An ordinary module needs no wrapper: ``Objective`` views it as a population of one.
    """

    size: int

    @property
    def layers(self) -> nn.Module:
        """The module in which ``on=`` looks for names."""
        return self

    def across_members(self, function: Callable[[Tensor], Tensor], activation: Tensor) -> Tensor:
        """Apply ``function``, which expects the member axis, to what a layer's hook sees."""
        return function(activation)


def per_member(values: Tensor, like: Tensor) -> Tensor:
    """Give ``values`` (``[K]`` or ``[K, B]``) trailing axes, so that it broadcasts against ``like``."""
    return values.view(*values.shape, *(1,) * (like.ndim - values.ndim))


def member_sum(values: Tensor) -> Tensor:
    """Sum ``[K, ...]`` to ``[K]``, in float32 or wider."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    return values.sum(tuple(range(1, values.ndim)), dtype=dtype) if values.ndim > 1 else values.to(dtype)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Pick rows ``[K, R]`` out of each member's batch ``[K, B, ...]``."""
    members, batch = values.shape[:2]
    offsets = torch.arange(members, device=rows.device)[:, None] * batch
    return values.flatten(0, 1).index_select(0, (rows + offsets).flatten()).unflatten(0, rows.shape)
