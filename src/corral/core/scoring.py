"""From a model's output and a batch's labels to one data loss for each member."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from corral.core.batch import Labels
from corral.core.losses import Loss, LossSpec, Target, as_loss
from corral.core.members import member_sum, per_member
from corral.core.trees import Tree
from corral.errors import CorralError


class Score(NamedTuple):
    """One task's losses ``[K, B, ...]``, with what they were computed from."""

    loss: Loss
    prediction: Tree
    target: Tensor
    losses: Tensor


Rescore = Callable[[Score], Score]


class Criterion:
    """One loss, or a dict of them for several tasks; a single task is named ``""``."""

    def __init__(self, loss: LossSpec | Mapping[str, LossSpec]) -> None:
        specs = loss if isinstance(loss, Mapping) else {"": loss}
        self.tasks = {task: as_loss(spec) for task, spec in specs.items()}

    def __call__(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None = None
    ) -> dict[str, Tensor]:
        """Each task's weighted mean loss ``[K]`` over the targets that are present."""
        means = {}
        for task, (total, count) in self.totals(output, labels, rescore).items():
            means[task] = total / count.clamp_min(torch.finfo(torch.float32).tiny)
        return means

    def totals(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None = None
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Each task's weighted sum of losses and sum of weights, which add up across batches."""
        totals: dict[str, tuple[Tensor, Tensor]] = {}
        for task, loss in self.tasks.items():
            prediction = loss.prepare(of_task(output, task, "output"), _target(labels[0].y, task))
            for y, weight in labels:
                target = loss.read(prediction, _target(y, task))
                score = Score(loss, prediction, target.values, loss.score(prediction, target.values))
                losses = rescore(score).losses if rescore else score.losses
                counted = _counted(target, losses)
                if weight is not None:
                    counted = counted * per_member(weight, counted)
                total, count = member_sum(losses.where(counted != 0, 0) * counted), member_sum(counted)
                if task in totals:
                    total, count = total + totals[task][0], count + totals[task][1]
                totals[task] = total, count
        return totals


def of_task(tree: Tree, task: str, role: str) -> Tree:
    """The entry of a dict of outputs or targets that belongs to ``task``."""
    if not task:
        return tree
    if not isinstance(tree, Mapping) or task not in tree:
        found = list(tree) if isinstance(tree, Mapping) else type(tree).__name__
        raise CorralError(
            f"With a dict of losses, the {role} must be a dict with {task!r}, but it is {found}."
        )
    return tree[task]


def _target(y: Tree, task: str) -> Tensor:
    target = of_task(y, task, "target")
    if not isinstance(target, Tensor):
        raise CorralError(
            f"A target must be a tensor, but got {type(target).__name__}. For several, give a dict of losses."
        )
    return target


def _counted(target: Target, losses: Tensor) -> Tensor:
    """1 where a loss counts and 0 at a gap, in the shape of the losses."""
    present = target.present
    if present.shape != losses.shape:
        # A loss per example covers all of its targets: it can skip padding, but not a filled-in NaN.
        by_example = present.reshape(*present.shape[:2], -1)
        present = by_example.all(2) if target.values.is_floating_point() else by_example.any(2)
        present = per_member(present, losses).expand_as(losses)
    return present.to(losses.dtype)
