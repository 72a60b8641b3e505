"""From a model's output and a batch's labels to one data loss for each member."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from corral.core.batch import Labels
from corral.core.checks import DeferredCheck
from corral.core.losses import CallableLoss, Loss, LossSpec, ModelLoss, Target, as_loss
from corral.core.members import member_sum, per_member
from corral.core.outputs import main_tensor
from corral.core.precision import widen
from corral.core.trees import Tree
from corral.errors import CorralError

_TINY = torch.finfo(torch.float32).tiny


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
        if not self.tasks:
            raise CorralError("A dict of losses needs at least one task, but it is empty.")
        self._weight_check = DeferredCheck()

    @property
    def reads_own_loss(self) -> bool:
        """Whether the model computes the loss, from labels among its inputs."""
        return isinstance(self.tasks.get(""), ModelLoss)

    def check_output(self, output: Tree) -> None:
        """Refuse an output that would train badly in silence."""
        for task, loss in self.tasks.items():
            loss.check_output(self.output_of(output, task))

    def check_weight(self, weight: object) -> None:
        """Refuse what cannot be examples' weights, such as targets that came third in a data set."""
        if self.reads_own_loss:
            raise CorralError("A model's own loss cannot weight examples. Name a loss, or leave weight out.")
        if not isinstance(weight, Tensor):
            raise CorralError(f"weight must be a tensor, but got {type(weight).__name__}.")
        if self._weight_check.failed((weight >= 0) & weight.isfinite()):
            raise CorralError(
                "weight must be finite and not negative, but some of it is not. A third tensor in the data "
                "is read as the weights; for a model with two inputs, give ((a, b), y)."
            )

    def shortcut(self, output: Tree, y: Tree) -> Tensor | None:
        """One network's unweighted loss by the quickest route, or ``None`` if there is none."""
        # Finding out whether it met a missing value reads a value, which would stall any other device.
        if "" not in self.tasks or not isinstance(y, Tensor) or not y.is_cpu:
            return None
        if isinstance(self.tasks[""], CallableLoss):
            return None
        loss = self.tasks[""].shortcut(widen(main_tensor(output)), y)
        return None if loss is None or math.isnan(loss.item()) else loss

    def __call__(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None = None
    ) -> dict[str, Tensor]:
        """Each task's weighted mean loss ``[K]`` over the targets that are present."""
        if rescore is None and len(labels) == 1 and labels[0].weight is None:
            y = labels[0].y
            alone = isinstance(output, Tensor) and isinstance(y, Tensor) and y.shape[0] == 1
            if alone and (loss := self.shortcut(output.squeeze(0), y[0])) is not None:
                return {"": loss.unsqueeze(0)}
        return {
            task: total / (count.clamp_min(_TINY) if isinstance(count, Tensor) else max(count, 1))
            for task, (total, count) in self._sums(output, labels, rescore).items()
        }

    def totals(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None = None
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """Each task's weighted sum of losses and sum of weights, which add up across batches."""
        return {
            task: (total, count if isinstance(count, Tensor) else torch.full_like(total, count))
            for task, (total, count) in self._sums(output, labels, rescore).items()
        }

    def _sums(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None
    ) -> dict[str, tuple[Tensor, Tensor | int]]:
        totals: dict[str, tuple[Tensor, Tensor | int]] = {}
        count: Tensor | int
        for task, losses, counted in self._scores(output, labels, rescore):
            if counted is None:
                total, count = member_sum(losses), losses.shape[1:].numel()
            else:
                total, count = member_sum(losses.where(counted != 0, 0) * counted), member_sum(counted)
            if task in totals:
                total, count = total + totals[task][0], count + totals[task][1]
            totals[task] = total, count
        return totals

    def counts(self, output: Tree, labels: Sequence[Labels]) -> dict[str, Tensor]:
        """The weight of each of a task's losses, which is 0 where the target is missing."""
        counts: dict[str, Tensor] = {}
        for task, losses, counted in self._scores(output, labels, None):
            counts[task] = (torch.ones_like(losses) if counted is None else counted) + counts.get(task, 0)
        return counts

    def output_of(self, output: Tree, task: str) -> Tree:
        """A task's output. A lone task needs no name for it."""
        unnamed = len(self.tasks) == 1 and not (isinstance(output, Mapping) and task in output)
        return output if unnamed else of_task(output, task, "output")

    def predictions(self, output: Tree) -> list[Tensor]:
        """Each task's raw output."""
        return [main_tensor(self.output_of(output, task), member_axis=True) for task in self.tasks]

    def _scores(
        self, output: Tree, labels: Sequence[Labels], rescore: Rescore | None
    ) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """Each task's losses against each set of labels, and their weights unless all are 1."""
        for task, loss in self.tasks.items():
            prediction = loss.prepare(self.output_of(output, task), _target(labels[0].y, task, loss))
            for y, weight in labels:
                target = loss.read(prediction, _target(y, task, loss))
                score = Score(loss, prediction, target.values, loss.score(prediction, target.values))
                losses = rescore(score).losses if rescore else score.losses
                if weight is None and losses.is_cpu and target.present.all():
                    yield task, losses, None
                elif weight is None:
                    yield task, losses, _counted(target, losses)
                elif weight.shape == losses.shape[: weight.ndim] and weight.ndim > 1:
                    yield task, losses, _counted(target, losses) * per_member(weight, losses)
                else:
                    raise CorralError(
                        f"weight needs one value for each of {losses.shape[1]} examples, but has shape "
                        f"{list(weight.shape[1:])}. For class weights, pass class_weights[y]."
                    )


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


def _target(y: Tree, task: str, loss: Loss) -> Tree:
    target = of_task(y, task, "target")
    if not isinstance(target, Tensor) and not isinstance(loss, CallableLoss):
        raise CorralError(
            f"A target must be a tensor, but got {type(target).__name__}. For several, give a dict of losses."
        )
    return target


def _counted(target: Target, losses: Tensor) -> Tensor:
    """1 where a loss counts and 0 where its target is missing, in the shape of the losses."""
    present = target.present
    if present.shape != losses.shape:
        # A loss per example covers all of its targets: it can skip padding, but not a filled-in NaN.
        by_example = present.reshape(*present.shape[:2], -1)
        has_nans = isinstance(target.values, Tensor) and target.values.is_floating_point()
        present = by_example.all(2) if has_nans else by_example.any(2)
        present = per_member(present, losses).expand_as(losses)
    return present.to(losses.dtype)
