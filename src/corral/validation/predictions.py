"""A model's raw outputs and their targets, read as rows of arrays for a metric."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from corral.core.losses import IGNORED_LABEL, main_tensor
from corral.core.trees import Tree
from corral.errors import CorralError


@dataclass(frozen=True)
class Predictions:
    """Rows that have a target. Each token or pixel is a row of its own.

    Attributes:
        outputs: ``[N, L]`` for ``L`` numbers or binary labels; ``[N, C]`` logits for ``C`` classes, or
            else the predicted classes ``[N, 1]`` as integers.
        targets: ``[N, L]``, or ``[N, 1]`` for classes.
        weights: Of each target, and 0 where it is missing.
        binary: Whether each output is the logit of a binary label.
    """

    outputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    binary: bool = False

    @property
    def usable(self) -> bool:
        """Whether there is a row to score, and the model has not diverged."""
        failed = self.outputs == IGNORED_LABEL if self.outputs.dtype.kind == "i" else np.isnan(self.outputs)
        return bool(self.weights.any() and not failed.any())

    @cached_property
    def predicted(self) -> np.ndarray:
        """The most probable classes, in the shape of the targets."""
        if self.binary:
            return (self.outputs > 0).astype(np.int64)
        return self.outputs if self.outputs.dtype.kind == "i" else self.outputs.argmax(1, keepdims=True)


def class_axis(logits: Tensor, targets: Tensor) -> int | None:
    """The axis of ``logits`` that ``targets`` index, or ``None`` if there is a target for each output."""
    if logits.numel() == targets.numel():
        return None
    for axis in (-1, 1):
        if logits.ndim > 1 and _same_shape(logits.select(axis, 0), targets):
            return axis
    raise _mismatch(logits, targets)


def classified(outputs: Tree, targets: Tree, weights: Tensor | None) -> Predictions:
    """Logits of one binary label, of several, or of classes, against hard or soft labels."""
    logits, labels = main_tensor(outputs), _sole_target(targets)
    present = ~labels.isnan() & (labels.double() != IGNORED_LABEL)
    if not logits.is_floating_point():
        return _rows(logits.long(), labels.long(), present, weights, columns=1)
    axis = class_axis(logits, labels)
    if axis is None:
        labels = labels.where(present, 0).double()
        if ((labels < 0) | (labels > 1)).any():
            raise CorralError(
                f"With a target for each output, a metric of classes needs targets from 0 to 1, but they run "
                f"from {labels.min():g} to {labels.max():g}. For regression, use metric='mae'."
            )
        axis = _distribution_axis(labels, present)
        if axis is None:
            return _rows(logits, (labels > 0.5).long(), present, weights, _columns(labels), binary=True)
        labels, present = labels.argmax(axis), present.all(axis)
    logits, labels = logits.movedim(axis, -1), labels.where(present, 0).long()
    if labels.numel() and (labels.min() < 0 or labels.max() >= logits.shape[-1]):
        raise CorralError(
            f"Class labels must run from 0 to {logits.shape[-1] - 1}, but they run from {int(labels.min())} "
            f"to {int(labels.max())}. Renumber them or widen the last layer."
        )
    if logits.shape[-1] == 2:
        return _rows(logits[..., 1] - logits[..., 0], labels, present, weights, columns=1, binary=True)
    return _rows(logits, labels, present, weights, columns=1)


def regressed(outputs: Tree, targets: Tree, weights: Tensor | None) -> Predictions:
    """One predicted number for each target."""
    values, targets = main_tensor(outputs), _sole_target(targets)
    if not _same_shape(values, targets):
        raise _mismatch(values, targets)
    present = ~targets.isnan()
    return _rows(values.double(), targets.double().where(present, 0), present, weights, _columns(targets))


def _rows(
    outputs: Tensor,
    targets: Tensor,
    present: Tensor,
    weights: Tensor | None,
    columns: int,
    binary: bool = False,
) -> Predictions:
    counted = present.double()
    if weights is not None:
        weights = torch.as_tensor(weights)
        counted = counted * weights.view(*weights.shape, *[1] * (counted.ndim - weights.ndim))
    counted = counted.reshape(-1, columns)
    kept = counted.any(1)
    outputs, targets = outputs.reshape(len(kept), -1)[kept], targets.reshape(-1, columns)[kept]
    return Predictions(outputs.numpy(), targets.numpy(), counted[kept].numpy(), binary)


def _columns(targets: Tensor) -> int:
    """A matrix has a column for each label or number. The entries of any other shape are pooled."""
    return targets.shape[1] if targets.ndim == 2 else 1


def _distribution_axis(labels: Tensor, present: Tensor) -> int | None:
    """The axis along which every target sums to 1, as one-hot and soft labels of classes do."""
    for axis in (-1, 1):
        if labels.ndim > 1 and labels.shape[axis] > 1:
            totals = labels.sum(axis)[present.any(axis)]
            if ((totals - 1).abs() < 1e-2).all():
                return axis
    return None


def _sole_target(targets: Tree) -> Tensor:
    if not isinstance(targets, Tensor):
        raise CorralError(
            f"This metric needs the targets as one tensor, but got {type(targets).__name__}. For several "
            f"tasks, pass a function of (outputs, targets)."
        )
    return targets


def _same_shape(first: Tensor, second: Tensor) -> bool:
    return first.squeeze().shape == second.squeeze().shape


def _mismatch(outputs: Tensor, targets: Tensor) -> CorralError:
    return CorralError(
        f"This metric cannot compare outputs of shape {list(outputs.shape)} with targets of shape "
        f"{list(targets.shape)}. Check that it suits the task, or pass a function of (outputs, targets)."
    )
