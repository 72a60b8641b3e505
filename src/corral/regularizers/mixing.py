"""Training on blends of two examples (section 7.4)."""

import torch
from torch import Tensor

from corral.core import Batch, BatchTransform, Labels, Noise, per_member
from corral.core.members import take_rows
from corral.core.trees import map_tensors, tensors
from corral.regularizers.inputs import map_float_inputs


class Mixup(BatchTransform):
    """Trains on λ·x + (1 − λ)·x′ with the loss λ·L(y) + (1 − λ)·L(y′), for λ ~ Beta(α, α).

    One λ serves a batch. Integer inputs stay those of the example with the larger share.

    Zhang et al., "mixup: beyond empirical risk minimization", 2018.
    """

    rank = 60

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        share = noise.symmetric_beta(strength)
        partners = noise.permutation(*next(tensors(batch.x)).shape[:2])

        def blend(x: Tensor) -> Tensor:
            return x.lerp(take_rows(x, partners), per_member((1 - share).to(x.dtype), x))

        return Batch(
            map_float_inputs(self, blend, batch.x), mix_labels(batch.labels, partners, share[:, None])
        )


def mix_labels(labels: tuple[Labels, ...], partners: Tensor, share: Tensor) -> tuple[Labels, ...]:
    """Give each example ``share`` of its own labels, and the rest from its partner's."""
    mixed = []
    for y, weight in labels:
        weight = torch.ones_like(partners, dtype=share.dtype) if weight is None else weight
        other = map_tensors(lambda values: take_rows(values, partners), y)
        mixed += [Labels(y, weight * share), Labels(other, take_rows(weight, partners) * (1 - share))]
    return tuple(mixed)
