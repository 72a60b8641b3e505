"""The constant predictor that a model must beat, for any loss and any form of output."""

import numpy as np
import torch
from torch import Tensor

from corral.core import Labels
from corral.core.network import call
from corral.core.scoring import Criterion
from corral.core.trees import Tree, map_tensors, stack, tensors
from corral.training.batches import Examples, for_members
from corral.tuning.lab import Lab
from corral.tuning.material import Fold, shuffled
from corral.tuning.scoring import row_losses
from corral.tuning.traits import has_classes


def constant_losses(lab: Lab, fold: Fold) -> np.ndarray:
    """Each held-out row's loss under the one output that suits the training rows best, whatever the loss."""
    criterion = Criterion(lab.loss)
    training = lab.material.batches(shuffled(fold.train, 0)[: 4 * len(fold.units)], 2 * lab.batch_size)
    model = lab.build(0).eval()
    with torch.no_grad():
        shapes = {
            id(batch): map_tensors(lambda v: v.new_zeros(()).float().expand_as(v), call(model, batch.x))
            for batch in (*training, *fold.held)
        }
    row_losses(criterion, stack([shapes[id(training[0])]]), training[0])  # finds the axis of the classes
    axis = getattr(criterion.tasks.get(""), "class_axis", None) or -1

    def one_value(like: Tensor) -> Tensor:
        kept = [size if 0 < index == axis % like.ndim else 1 for index, size in enumerate(like.shape)]
        return like.new_zeros(kept).requires_grad_()

    constants = [one_value(like) for like in tensors(shapes[id(training[0])])]

    def output_for(batch: Examples) -> Tree:
        values = iter(constants)
        return stack([map_tensors(lambda like: like + next(values), shapes[id(batch)])])

    pull = 0.01 * has_classes(lab.loss) / len(fold.units)  # keeps the logit of an absent class finite

    @torch.enable_grad()
    def closure() -> Tensor:
        optimizer.zero_grad()
        total = pull * torch.stack([each.square().sum() for each in constants]).sum()
        for batch in training:
            losses = criterion(output_for(batch), [for_members(Labels(batch.y, batch.weight), 1)])
            total = total + torch.cat(list(losses.values())).sum() / len(training)
        total.backward()
        return total

    optimizer = torch.optim.LBFGS(constants, max_iter=25, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    with torch.no_grad():
        return np.hstack([row_losses(criterion, output_for(batch), batch)[0][0, 0] for batch in fold.held])
