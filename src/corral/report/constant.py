"""The constant predictor that a model must beat, for any loss and any form of output."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corral.core import Labels
from corral.core.network import call
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, stack, tensors
from corral.families.evaluation import row_losses
from corral.families.module import ModuleFamily, by_row
from corral.families.profile import has_classes
from corral.training.batches import Examples, for_members

_SOLVER_STEPS = 25
_MOST_FITTED_VALUES = 2**24  # of outputs, which for a language model are a vocabulary for each token


def constant_outputs(
    family: ModuleFamily, training_rows: np.ndarray, batches: Sequence[Examples]
) -> list[Tree]:
    """For each of ``batches``, the one output that suits ``training_rows`` best, whatever the loss."""
    criterion, model = Criterion(family.loss), family.build(0).eval()

    @torch.no_grad()
    def zeros_for(batch: Examples) -> Tree:
        return map_tensors(
            lambda each: each.new_zeros(()).float().expand_as(each), by_row(call(model, batch.x))
        )

    training: list[tuple[Examples, Tree]] = []
    for batch in family.data.batches(training_rows, family.setup.batch_size):
        if sum(each.numel() for _, zeros in training for each in tensors(zeros)) < _MOST_FITTED_VALUES:
            training.append((batch, zeros_for(batch)))
    row_losses(criterion, stack([training[0][1]]), training[0][0])  # finds the axis of the classes
    axis = getattr(criterion.tasks.get(""), "class_axis", None) or -1

    def one_value(like: Tensor) -> Tensor:
        kept = [size if 0 < index == axis % like.ndim else 1 for index, size in enumerate(like.shape)]
        return like.new_zeros(kept).requires_grad_()

    constants = [one_value(like) for like in tensors(training[0][1])]

    def filled(zeros: Tree) -> Tree:
        values = iter(constants)
        return map_tensors(lambda like: next(values).expand_as(like), zeros)

    # It keeps the logit of an absent class finite.
    decay = 0.04 / len(training_rows) if has_classes(family.loss) else 0.0

    @torch.enable_grad()
    def closure() -> Tensor:
        optimizer.zero_grad()
        total = decay * torch.stack([each.square().sum() for each in constants]).sum()
        for batch, zeros in training:
            losses = criterion(stack([filled(zeros)]), [for_members(Labels(batch.y, batch.weight), 1)])
            total = total + torch.cat(list(losses.values())).sum() / len(training)
        total.backward()
        return total

    optimizer = torch.optim.LBFGS(constants, max_iter=_SOLVER_STEPS, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    return [map_tensors(Tensor.detach, filled(zeros_for(batch))) for batch in batches]
