"""Distances between tangent planes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NUMBERS_AT_ONCE = 2**21

_LEAST_RIDGE = {torch.float32: 1e-5, torch.float64: 1e-12}  # two planes may share a direction
_RANK_TOLERANCE = 1e-10


class Planes(NamedTuple):
    """Points with their tangents.

    Attributes:
        vectors: ``[B, 1 + J, features]``: each point, and then an orthonormal basis of its tangents.
        own: ``[B, 1 + J]``: the inner products of these with the point.
    """

    vectors: Tensor
    own: Tensor

    @classmethod
    def through(cls, points: Tensor, tangents: Tensor | None) -> "Planes":
        vectors = points.reshape(len(points), 1, -1)
        if tangents is not None:
            vectors = torch.cat([vectors, _orthonormal(tangents.flatten(2))], 1)
        return cls(vectors, (vectors * vectors[:, :1]).sum(2))


def squared_distances(queries: Planes, stored: Planes, near: Tensor, ridge: float) -> Tensor:
    """``[B, C]``: from each query to the stored planes that ``near`` (``[B, C]``) names."""
    products = _inner_products(queries.vectors, stored.vectors, near)
    own_query, own_stored = queries.own[:, None], stored.own[near]
    euclidean = own_query[..., 0] + own_stored[..., 0] - 2 * products[..., 0, 0]
    diagonal = 1 + max(ridge, _LEAST_RIDGE[products.dtype])
    along_query = products[..., 0, 1:] - own_query[..., 1:]
    one_sided = euclidean - along_query.square().sum(-1) / diagonal
    cosines = products[..., 1:, 1:]
    if not cosines.numel():
        return one_sided
    # What the second plane adds comes from the Schur complement of the first.
    rest = (
        own_stored[..., 1:] - products[..., 1:, 0] - (cosines * along_query[..., None, :]).sum(-1) / diagonal
    )
    schur = (
        diagonal * torch.eye(cosines.shape[-2], dtype=cosines.dtype, device=cosines.device)
        - cosines @ cosines.mT / diagonal
    )
    return one_sided - (rest * torch.linalg.solve(schur, rest[..., None])[..., 0]).sum(-1)


def _inner_products(queries: Tensor, stored: Tensor, near: Tensor) -> Tensor:
    """``[B, C, stored vectors, query vectors]``, gathering few enough planes at a time to stay in cache."""
    products = queries.new_empty(*near.shape, stored.shape[1], queries.shape[1])
    planes = max(NUMBERS_AT_ONCE // stored[0].numel(), 1)
    step = max(planes // near.shape[1], 1)
    for rows in (slice(start, start + step) for start in range(0, len(near), step)):
        for block, found in zip(near[rows].split(planes, 1), products[rows].split(planes, 1), strict=True):
            others = stored.index_select(0, block.flatten()).view(len(block), -1, stored.shape[2])
            found.copy_((others @ queries[rows].mT).view(found.shape))
    return products


def _orthonormal(tangents: Tensor) -> Tensor:
    """Orthonormal rows with the span of those of ``[B, J, features]``, and zero rows for any missing rank."""
    units = F.normalize(tangents.double(), dim=2, eps=1e-30)
    values, vectors = torch.linalg.eigh(units @ units.mT)
    scales = values.rsqrt().where(values > _RANK_TOLERANCE, 0)
    return ((vectors * scales[:, None]).mT @ units).to(tangents.dtype)
