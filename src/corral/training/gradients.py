"""Accumulating and clipping gradients."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from corral.core import per_member
from corral.core.dict_batches import count_labels
from corral.core.losses import SquaredError
from corral.core.precision import widen
from corral.core.scoring import Criterion
from corral.core.trees import map_tensors
from corral.training.batches import Examples


def batch_shares(batches: Sequence[Examples], criterion: Criterion) -> Tensor:
    """Each batch's share of the targets, so that every token counts alike whichever batch it is in."""
    counts = torch.stack([_count_targets(batch, criterion) for batch in batches])
    total = counts.sum()
    return torch.where(total > 0, counts / total, 1 / len(batches))


def _count_targets(batch: Examples, criterion: Criterion) -> Tensor:
    if all(isinstance(loss, SquaredError) for loss in criterion.tasks.values()):
        return count_labels(map_tensors(torch.abs, batch.y), batch.weight)  # −100 is a value like any other
    return count_labels(batch.y, batch.weight)


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor], max_norm: float, members: int | None = None) -> None:
    """Scale the gradients down to a joint norm of ``max_norm``; in a population, each member's apart."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    if members is None:
        norms = torch.nn.utils.get_total_norm(gradients)
    else:
        norms = torch.stack([widen(each).reshape(members, -1).norm(dim=1) for each in gradients]).norm(dim=0)
    factors = (max_norm / (norms + 1e-6)).clamp_max(1.0)
    for gradient in gradients:
        gradient.mul_(factors if members is None else per_member(factors, gradient))
