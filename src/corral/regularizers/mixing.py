"""Training on blends of two examples (section 7.4)."""

import torch
from torch import Tensor

from corral.core import Batch, BatchTransform, Labels, Noise, per_member
from corral.core.members import take_rows
from corral.core.trees import map_tensors, tensors
from corral.regularizers.inputs import map_float_inputs
from corral.regularizers.pixels import first_image, move_batch, random_boxes


class Mixup(BatchTransform):
    """Trains on λ·x + (1 − λ)·x′ with the loss λ·L(y) + (1 − λ)·L(y′), for λ ~ Beta(α, α).

    One λ serves a batch. Integer inputs stay those of the example with the larger share.

    Zhang et al., "mixup: beyond empirical risk minimization", 2018.
    """

    rank = 60
    needs_labels = True

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        share = noise.symmetric_beta(strength)
        partners = noise.permutation(*next(tensors(batch.x)).shape[:2])

        def blend(x: Tensor) -> Tensor:
            return x.lerp(take_rows(x, partners), per_member((1 - share).to(x.dtype), x))

        return Batch(
            map_float_inputs(self, blend, batch.x), mix_labels(batch.labels, partners, share[:, None])
        )


class CutMix(BatchTransform):
    """Pastes a box from another image into each, and mixes their losses by area.

    Before the edge clips it, the box covers a share λ ~ Beta(α, α) of the image. A target with a
    value for each pixel is pasted too.

    Yun et al., "CutMix", 2019.
    """

    rank = 50
    needs_labels = True

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        images = first_image(self, batch.x)
        larger = noise.symmetric_beta(strength)
        area = larger.where((noise.uniform(larger.shape) < 0.5) & (strength > 0), 1 - larger)
        partners = noise.permutation(*images.shape[:2])
        boxes = random_boxes(images, area.sqrt(), noise)
        pasted = move_batch(self, batch, lambda x: torch.where(boxes, take_rows(x, partners), x))
        share = 1 - boxes.flatten(2).sum(2).to(strength.dtype) / images.shape[-2:].numel()
        return Batch(pasted.x, mix_labels(pasted.labels, partners, share, settled=images.shape[-2:]))


def mix_labels(
    labels: tuple[Labels, ...], partners: Tensor, share: Tensor, settled: torch.Size | None = None
) -> tuple[Labels, ...]:
    """Give each example ``share`` of its own labels, and the rest from its partner's.

    Targets whose last axes are ``settled`` have been mixed pixel by pixel already.
    """

    def borrow(values: Tensor) -> Tensor:
        return values if values.ndim > 3 and values.shape[-2:] == settled else take_rows(values, partners)

    mixed = []
    for y, weight in labels:
        weight = torch.ones_like(partners, dtype=share.dtype) if weight is None else weight
        other = map_tensors(borrow, y)
        mixed += [Labels(y, weight * share), Labels(other, take_rows(weight, partners) * (1 - share))]
    return tuple(mixed)
